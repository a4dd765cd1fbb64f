"""Reads a file's packets and headers, without decoding it. Start at `probe`."""
