"""The packet engine: decodes chosen frames of one video. It knows nothing of Ray.

Start at `open_video.OpenVideo`, which runs the steps: `probe` builds an `index`, `plan` chooses
packets, `fetch` reads them, and `seek` or `sequential` decodes them. See docs/engine.md.
"""
