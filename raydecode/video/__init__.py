"""One video: its index, the plan for some of its frames, and their decoding. No Ray here."""
