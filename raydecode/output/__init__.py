"""An extraction's folder: its parts, its errors, and the records that make it exact."""
