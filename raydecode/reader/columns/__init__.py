"""The output's columns, and how samples are laid out in them."""
