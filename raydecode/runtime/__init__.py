"""Runs a job: plans its work units, and has Ray's actors or this process work through them."""
