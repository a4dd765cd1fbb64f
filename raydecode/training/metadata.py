"""`video_metadata`, which tells a `transformers` processor when a clip's frames were shown."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from raydecode.errors import OptionError

_TICKS = 1000
_SLACK_SECONDS = 0.001


def video_metadata(row: Mapping[str, Any]) -> dict[str, Any]:
    """The ``video_metadata`` of one row's clip.

    >>> processor(text=prompt, videos=[row["clip"]], video_metadata=[video_metadata(row)],
    ...           do_sample_frames=False, do_resize=False)

    A processor takes a frame's time to be its index over ``fps``. Where the frame rate varies,
    that is wrong, so the indices are then milliseconds and ``fps`` is 1000.

    Args:
        row: Has ``clip_frame_index`` and ``clip_frame_time``, each of shape ``[T]``.

    Returns:
        ``fps``, ``frames_indices``, and the ``total_num_frames`` and ``duration`` from the clip's
        first frame to the end of its last.

    Raises:
        OptionError: The row holds no clip.
    """
    indices, times = (_numbers(row, name) for name in ("clip_frame_index", "clip_frame_time"))
    last = int(indices.argmax())
    fps = float(indices[last] / times[last]) if times[last] > 0 else 1.0
    frames = float(np.ptp(indices)) + 1
    if np.abs(indices / fps - times).max() > _SLACK_SECONDS:
        frames = (
            np.ptp(times) + (np.ptp(times) / (frames - 1) if frames > 1 else 1 / fps)
        ) * _TICKS
        fps, indices = float(_TICKS), np.round(times * _TICKS)
    return {
        "total_num_frames": round(frames),
        "fps": fps,
        "duration": round(frames) / fps,
        "frames_indices": indices.astype(np.int64).tolist(),
    }


def _numbers(row: Mapping[str, Any], name: str) -> Any:
    cell = row.get(name)
    values = np.asarray(
        cell.tolist() if cell is not None and hasattr(cell, "tolist") else cell, np.float64
    )
    if values.ndim != 1 or not len(values):
        raise OptionError(
            f"video_metadata takes one row with a clip's {name}, not a batch or a lone frame; "
            "use a sampler with stack=True"
        )
    return values
