"""Reads the sound of any span of a video. Start at `track`."""
