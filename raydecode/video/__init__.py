"""Indexes one video and decodes chosen frames of it. It does not use Ray.

Start at `open_video.OpenVideo`, which runs the steps: `probe` builds an `index`, `plan` chooses
packets, `fetch` reads them, and `seek` or `sequential` decodes them. See docs/engine.md.
"""
