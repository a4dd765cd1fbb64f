"""Proxies: small copies of videos, which are built once and then decoded in their place."""
