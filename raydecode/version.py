"""The release's number, which stored records carry too."""

__version__ = "0.2.0"
