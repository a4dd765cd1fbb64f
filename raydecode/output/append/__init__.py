"""Brings an extraction into line with a changed manifest and videos. Start at `revision`."""
