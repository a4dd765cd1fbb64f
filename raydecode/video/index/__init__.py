"""A video's index: its packets, its frames and their times, and which packets a frame needs."""
