"""Byte ranges of local files and of objects on any fsspec store."""
