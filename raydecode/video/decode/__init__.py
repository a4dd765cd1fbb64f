"""Decodes chosen frames of a video. Start at `source.FrameSource`."""
