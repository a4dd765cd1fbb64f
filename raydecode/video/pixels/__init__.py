"""Turns a decoded picture into the pixels that were asked for. Start at `spec.PixelSpec`."""
