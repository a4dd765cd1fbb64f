"""Presets: the frames and sizes that well-known models were trained on, as ordinary options."""

from typing import Any, Literal

from raydecode.sampling import Clips, Fps, Linspace
from raydecode.video.pixels.geometry import Buckets, PixelBudget

Preset = Literal[
    "qwen2.5-vl", "qwen3-vl", "llava-video", "internvl", "wan", "hunyuan-video", "ltx-video"
]

_QWEN_VIDEO_TOKENS = 115_200
"""Nine tenths of its context. A token covers a square of two frames."""


def _qwen(side: int) -> dict[str, Any]:
    """As qwen-vl-utils 0.0.14 reads a video, for tokens of this many pixels a side."""
    return {
        "sample": Fps(2, stack=True, min_frames=4, max_frames=768, multiple_of=2, repeat=False),
        "size": PixelBudget(
            768 * side**2,
            min_pixels=128 * side**2,
            multiple_of=side,
            max_clip_pixels=2 * _QWEN_VIDEO_TOKENS * side**2,
        ),
        "interpolation": "bicubic",
        "max_row_bytes": "1GiB",  # Its budget lets a long video's clip take over 500 MB.
    }


def _diffusion(fps: int, lengths: list[int], area: int, multiple_of: int) -> dict[str, Any]:
    return {
        "sample": Clips(lengths, fps=fps, pad=False),
        "size": Buckets.by_area(area, multiple_of=multiple_of),
        "square_pixels": True,
        "max_row_bytes": "256MB",  # The longest clip takes up to 210 MB.
    }


PRESETS: dict[str, dict[str, Any]] = {
    "qwen2.5-vl": _qwen(28),
    "qwen3-vl": _qwen(32),
    "wan": _diffusion(16, [17, 33, 49, 65, 81], 832 * 480, 16),
    "hunyuan-video": _diffusion(24, [33, 65, 97, 129], 960 * 544, 16),
    "ltx-video": _diffusion(25, [33, 65, 97, 121], 768 * 512, 32),
    # These two follow the `load_video` of their model cards.
    "llava-video": {
        "sample": Linspace(64, stack=True, rule="floor"),
        "size": (384, 384),
        "interpolation": "bicubic",
    },
    "internvl": {
        "sample": Linspace(32, stack=True, rule="middle"),
        "size": (448, 448),
        "interpolation": "bicubic",
    },
}
