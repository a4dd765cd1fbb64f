"""What a contender's process is told to do. It is timed, so this imports next to nothing."""

import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

Size = tuple[int, int]
SIZE: Size = (224, 224)


@dataclass(frozen=True)
class Job:
    """Write frames of every video in ``folder``, at ``SIZE``, as Parquet in ``output``.

    Attributes:
        frame_counts: Per file name. Only for a peer that has no way to sample without them.
        samples: How many evenly spaced frames a video, or None for every frame.
        encoding: ``tensor``, ``raw`` or ``jpeg``, as in ``raydecode extract``.
        seek_mode: For TorchCodec's ``VideoDecoder``.
    """

    folder: str
    output: str
    frame_counts: dict[str, int]
    samples: int | None
    encoding: str
    seek_mode: str
    cores: int

    @property
    def paths(self) -> list[str]:
        return [str(Path(self.folder, name)) for name in self.frame_counts]

    def batches(self) -> list[list[str]]:
        """Paths in groups large enough to hide a task's cost and small enough to end together."""
        paths, size = self.paths, 4 if self.samples else 1
        return [paths[start : start + size] for start in range(0, len(paths), size)]

    def save(self) -> Path:
        path = Path(self.output).with_suffix(".json")
        path.write_text(json.dumps(asdict(self)))
        return path

    @classmethod
    def from_command_line(cls) -> "Job":
        return cls(**json.loads(Path(sys.argv[1]).read_text()))


def wanted_indices(num_frames: int, samples: int | None) -> list[int]:
    """The frames that ``raydecode.Uniform(samples)`` promises, or every frame."""
    if samples is None:
        return list(range(num_frames))
    return [(2 * k + 1) * num_frames // (2 * samples) for k in range(samples)]


CROPPED: dict[str, Any] = {"size": 256, "crop": 224}
"""The usual recipe for training, as raydecode's options."""


def before_crop(height: int, width: int) -> tuple[Size, tuple[slice, ...]]:
    """The shape that `CROPPED` resizes a frame to, and the rows and columns that it keeps."""
    down, across = (int(CROPPED["size"] * side / min(height, width)) for side in (height, width))
    starts = (round((side - CROPPED["crop"]) / 2) for side in (down, across))
    return (down, across), tuple(slice(start, start + CROPPED["crop"]) for start in starts)
