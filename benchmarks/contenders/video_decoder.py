"""TorchCodec's ``VideoDecoder``, and the fastest resize that gives raydecode's pixels."""

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torchcodec.decoders import VideoDecoder

from benchmarks.contenders.tables import frame_table
from benchmarks.job import SIZE, before_crop, wanted_indices

# Full-size frames are resized a few at a time, while they are in the cache. Larger batches also
# get fresh pages from the kernel at every call.
_BYTES_PER_CALL = 6 * 2**20

torch.set_num_threads(1)


def read_frames(
    path: str, samples: int | None, seek_mode: str
) -> tuple[list[int], NDArray[np.uint8]]:
    """Return the wanted indices and their frames, as ``[N, H, W, 3]``."""
    decoder = VideoDecoder(path, seek_mode=seek_mode, num_ffmpeg_threads=1)
    indices = wanted_indices(len(decoder), samples)
    return indices, frames_at(decoder, indices).numpy()


def frames_at(decoder: VideoDecoder, indices: list[int], is_cropped: bool = False) -> torch.Tensor:
    """The frames stretched or cropped to ``SIZE``, as ``[N, H, W, 3]``. Rising ones are faster."""
    step = max(1, _BYTES_PER_CALL // (decoder.metadata.height * decoder.metadata.width * 3))
    sides = decoder.metadata.height, decoder.metadata.width
    shape, box = before_crop(*sides) if is_cropped else (SIZE, ())
    resized = torch.empty((len(indices), *SIZE, 3), dtype=torch.uint8)
    for start in range(0, len(indices), step):
        # These are uint8 and channels-last in memory, which is torch's vectorised path.
        frames = decoder.get_frames_at(indices[start : start + step]).data
        frames = torch.nn.functional.interpolate(frames, shape, mode="bilinear", antialias=True)
        resized[start : start + step] = frames[..., *box].permute(0, 2, 3, 1)
    return resized


def read_table(paths: list[str], samples: int | None, seek_mode: str, encoding: str) -> pa.Table:
    tables = []
    for path in paths:
        indices, frames = read_frames(path, samples, seek_mode)
        tables.append(frame_table([path] * len(indices), indices, frames, encoding))
    return pa.concat_tables(tables)
