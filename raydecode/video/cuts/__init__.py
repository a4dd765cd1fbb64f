"""Finds where one shot ends and the next begins. Start at `finder`."""
