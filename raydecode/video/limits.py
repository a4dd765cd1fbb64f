"""Size limits, far above real videos, that reject a file before it exhausts memory."""

import numbers

from raydecode.errors import VideoError

MAX_PIXELS = 1 << 27
"""A frame's pixels: a little above 16K."""
MAX_ROW_BYTES = 1 << 30
"""The most that ``max_row_bytes`` may be: Arrow and Parquet count a cell's bytes in 31 bits."""
MAX_PACKETS = 20_000_000
"""A video's packets, and the frames that one row may ask for: a week at 30 fps."""


def check_pixels(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise VideoError(
            "too_large", f"a frame of {width}x{height} is over the limit of {MAX_PIXELS:,} pixels"
        )


def check_count(count: float, what: str) -> None:
    if count > MAX_PACKETS:
        shown = f"{count:,.0f}" if count < 1e15 else f"{count:.3g}"
        raise VideoError("too_large", f"{shown} {what} are over the limit of {MAX_PACKETS:,}")


def is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)
