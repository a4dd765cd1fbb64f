"""Proxies: small copies of videos that are cheap to seek in, and keep every frame's identity."""
