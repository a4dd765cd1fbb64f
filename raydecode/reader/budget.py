"""A worker's memory budget, and how samples are counted against it.

A sample costs its pixels, its copy of the manifest's columns, and its Python objects. A failed
one that is kept costs the same, because a null tensor takes as much room as any other.

Every count is a function of the rows and the videos, never of measured memory, so that a retried
unit gives the same blocks.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from raydecode.errors import VideoError
from raydecode.manifest.row_sizes import row_bytes
from raydecode.options.models import ExtractOptions, FrameOptions
from raydecode.reader.samples import Batch
from raydecode.sampling import Scenes
from raydecode.video import limits, mp4_clip
from raydecode.video.index.model import Ints

WAITING_BYTES = 160 << 20
"""Frames that wait for the rest of their clip, or for their row's other cameras."""
BATCH_BYTES = 32 << 20
"""Finished samples that are passed on together, to a transform or to the output."""
BLOCK_BYTES = 132 << 20
"""A little over Ray's own, so that it passes a full block on without joining it to the next."""
OBJECT_BYTES = 512
"""What even the smallest frame costs in Python objects."""
SCENE_BYTES = 256 << 20
"""Pictures, clips and encoders of the scenes that haven't ended yet."""
ROW_BYTES = 720_000_000
"""All the copies of one sample on its way out. With torch's own 720 MB, that is under 1.5 GB."""
_COPIES = 2.4
"""A sample's frames, and their table or the last sample's frames, with the heap's waste."""
_PARQUET_COPIES = {"tensor": 18, "raw": 5, "audio": 7.2}
"""Parquet encodes a row whole, and widens each byte of a tensor to four."""
_CHUNK_BYTES = 256 << 10


def row_limit(options: FrameOptions, stored_as: str | None = None, reserved: int = 0) -> int:
    """The most bytes that one sample may hold, so that all its copies fit in `ROW_BYTES`.

    The number of copies depends on how it is stored: as the job's pixels, or as ``stored_as``.
    ``reserved`` bytes of that memory are taken by something else.
    """
    copies = _COPIES
    if isinstance(options, ExtractOptions):
        # What a transform leaves to be stored is unknown, and mostly small.
        stored_as = stored_as or ("" if options.transform else options.chosen_encoding)
        copies = _PARQUET_COPIES.get(stored_as, _COPIES)
    usual = round(max(ROW_BYTES - reserved, 0) / copies)
    return min(options.max_row_bytes or usual, limits.MAX_ROW_BYTES)


def check_frames(
    options: FrameOptions, count: int, shape: tuple[int, ...], pixel_bytes: int, reserved: int = 0
) -> None:
    """Raises `VideoError` if a sample of ``count`` frames of this shape is over the limit."""
    if count * shape[0] * shape[1] * pixel_bytes > (limit := row_limit(options, None, reserved)):
        remedies = ["a smaller size"]
        if isinstance(options, ExtractOptions) and limit < row_limit(options, "mp4", reserved):
            lighter = "raw" if options.chosen_encoding == "tensor" else "jpeg, png or mp4"
            remedies.append(f"encoding {lighter}")
        raise _too_large(options, f"{count} frames of {shape[1]}x{shape[0]} are", limit, remedies)


def check_sound(options: FrameOptions, seconds: float, frames_bytes: int) -> None:
    """Raises `VideoError` if this much sound doesn't fit in a row beside the sample's frames."""
    nbytes = 4 * (options.audio or 0) * options.audio_channels * seconds
    limit = row_limit(options, "audio")
    if nbytes and nbytes / limit + frames_bytes / row_limit(options) > 1:
        what = f"a sample with {seconds:,.0f} s of sound is"
        raise _too_large(options, what, limit, ["a shorter span", "a lower audio rate"])


def check_mp4(options: FrameOptions, nbytes: float) -> None:
    if nbytes > (limit := row_limit(options, "raw")):
        raise _too_large(options, "an MP4 is", limit, ["a smaller size", "a lower quality"])


def check_encoder(options: FrameOptions, shape: Sequence[int]) -> None:
    """Raises `VideoError` if an MP4 encoder would take more than a row's copies may."""
    if mp4_clip.encoder_bytes(shape) > max(_COPIES * row_limit(options), ROW_BYTES):
        raise VideoError(
            "too_large",
            f"an MP4 of {shape[1]}x{shape[0]} takes too much memory to encode; give a smaller "
            "size, or a higher max_row_bytes",
        )


def _too_large(options: FrameOptions, what: str, limit: int, remedies: list[str]) -> VideoError:
    if isinstance(options.sample, Scenes) and not options.sample.max_seconds:
        remedies = ["Scenes max_seconds", *remedies]
    if limit < limits.MAX_ROW_BYTES:
        remedies = [*remedies, "a higher max_row_bytes"]
    cause = f"{what} over the limit of {limit:,} bytes a row; give {', or '.join(remedies)}"
    return VideoError("too_large", cause)


def pieces(batch: Batch, by_row: Ints) -> Iterator[Batch]:
    """The batch, cut up if the columns that go with it make it far larger than a batch should be.

    ``by_row`` has the bytes of each of the unit's rows.
    """
    count = len(batch.samples)
    sizes = by_row[batch.samples.row] + batch.nbytes // count
    if sizes.sum() <= 2 * BATCH_BYTES:
        yield batch
        return
    yield from (batch[part] for part in slices(sizes, BATCH_BYTES))


def slices(sizes: Ints, limit: int) -> Iterator[slice]:
    """Cuts items of these sizes into runs that exceed the limit by less than one item."""
    starts = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // limit, prepend=-1))
    return itertools.starmap(slice, itertools.pairwise([*starts.tolist(), len(sizes)]))


def taken(table: pa.Table, positions: Ints) -> Sequence[pa.ChunkedArray]:
    """The columns of ``table.take(positions)``, without a copy of a large value for each repeat.

    A large column comes in small chunks, and a chunk that repeats is held once. That also keeps
    it within the 2 GB that an Arrow array's offsets can span.
    """
    distinct, places, repeats = np.unique(positions, return_inverse=True, return_counts=True)
    if table.get_total_buffer_size() * int(repeats.max(initial=0)) <= BATCH_BYTES:
        return list(table.take(positions).columns)
    if len(distinct) < len(table):
        table = table.filter(np.isin(np.arange(len(table)), distinct))
    return [_repeated(column, places) for column in table.columns]


def _repeated(column: pa.ChunkedArray, places: Ints) -> pa.ChunkedArray:
    sizes = row_bytes(pa.table([column], ["values"]))[places]
    if sizes.sum() <= BATCH_BYTES:
        return column.take(places)
    made: dict[bytes, list[pa.Array]] = {}
    chunks = []
    for part in (places[each] for each in slices(sizes, _CHUNK_BYTES)):
        if (key := part.tobytes()) not in made:
            # `take` joins all the chunks that it is given.
            low, high = int(part.min()), int(part.max())
            made[key] = column[low : high + 1].take(part - low).chunks
        chunks += made[key]
    return pa.chunked_array(chunks, column.type)
