"""`FrameReader`, which reads frames in the caller's process."""

from __future__ import annotations

import operator
import os
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import IO, TYPE_CHECKING, Any, Self, Unpack

import numpy as np
import pyarrow as pa

from raydecode.errors import OptionError, VideoError, logger
from raydecode.manifest.rows import ROW_ID, no_rows
from raydecode.manifest.values import resolve_uri
from raydecode.options import validated
from raydecode.options.models import FrameOptions, ReaderKeywords
from raydecode.reader.engine import Engine
from raydecode.reader.opener import choose_backend
from raydecode.reader.requests import OPEN_END, Requests, WorkUnit, videos_at
from raydecode.reader.samples import Batch, apply_on_error
from raydecode.reader.spec import JobSpec, make_spec, manifest_of
from raydecode.reader.stages.clips import mixed_sizes
from raydecode.reader.stages.transform import draws
from raydecode.reader.table import to_table
from raydecode.reader.video_info import VideoInfo, describe
from raydecode.stats import Once, Stats, advise
from raydecode.storage import VideoRef
from raydecode.storage.source import given_video
from raydecode.video.decode.source import FrameSource
from raydecode.video.index.model import Floats, Ints
from raydecode.video.limits import is_whole
from raydecode.video.pixels import images

if TYPE_CHECKING:
    from torch import Tensor

VideoLike = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]

_REMEMBERED_ROWS = 1024
_engines_lock = threading.Lock()
_is_forked = False


class FrameReader:
    """Reads frames without Ray, keeping the videos that it used last open.

    >>> with FrameReader(size=(224, 224)) as reader:
    ...     frames = reader.get_frames_at("a.mp4", [9, 1, 9])  # uint8 [3, 224, 224, 3]
    ...     table = reader.read([{"uri": "a.mp4", "timestamp": 1.5, "label": 3}])

    Threads may share a reader, and it may be pickled or forked at any time: each process opens
    its own videos. There is no crash guard: a video that crashes the decoder ends the process.

    Args:
        **options: Which frames (such as ``sample`` or ``preset``), in what form (``size``,
            ``crop``, ``pixel_format``, ``tone_map``, ``transform``), with what (``audio``,
            ``measure``), from where (``root``, ``uri_template``, ``proxies``), and how
            (``on_error``, ``precision``, ``device``). docs/api.md has them all.

    Raises:
        OptionError: An option is unknown, or can't work.
        BackendError: The back end or the device that was asked for doesn't work here.
        RunError: ``index`` holds no index, or ``proxies`` no proxies.
    """

    _seen: tuple[int, set[int]] = (-1, set())

    def __init__(self, **options: Unpack[ReaderKeywords]) -> None:
        self._options = validated(FrameOptions, options)
        self._backend = choose_backend(self._options)
        self._engines: dict[int, Engine] = {}
        self._engine()

    @property
    def backend(self) -> str:
        """The decoder that was chosen: ``"torchcodec"`` or ``"pyav"``."""
        return self._backend

    @property
    def stats(self) -> Stats:
        """What this reader has done in this process."""
        return self._engine().stats

    def read(
        self, rows: object, *, epoch: int = 0, row_ids: Sequence[int] | None = None
    ) -> pa.Table:
        """Reads the samples of a manifest's rows, decoding each video once.

        Args:
            rows: Any manifest, such as a list of paths or of dicts, or an Arrow table.
            epoch: With the seed and each row's ID, it decides the random choices.
            row_ids: The rows' IDs. Default: their positions.

        Returns:
            A row for each sample, in the order of ``rows``, with ``frame`` (uint8 ``[H, W, 3]``)
            or ``clip`` (uint8 ``[T, H, W, 3]``). All of it is held in memory.

        Raises:
            ManifestError: The manifest is missing or malformed.
            OptionError: The options don't suit the manifest.
            VideoError: A sample failed, and ``on_error`` is ``"raise"``.
            StorageError: Storage is down, or refuses the credentials.
        """
        epoch = checked_epoch(epoch)
        spec, table = opened(rows, self._options)
        if row_ids is not None:
            ids = _row_ids(row_ids, len(table))
            table = table.set_column(table.schema.get_field_index(ROW_ID), ROW_ID, ids)
        if is_random(self._options):
            self._warn_of_repeats(epoch, table[ROW_ID].to_pylist(), row_ids is not None)
        return self._read(spec, table, epoch)

    def get_frames_at(
        self, uri: VideoLike, indices: Iterable[int], *, offset: int = 0, length: int | None = None
    ) -> Tensor:
        """Decodes some frames of one video.

        Args:
            uri: The video's path or URL, its bytes, or a binary file object.
            indices: Frame indices from 0, in any order. They may repeat, and -1 is the last.
            offset: The video's first byte, if it lies inside a larger file.
            length: Its size in bytes. Default: to the end of the file.

        Returns:
            uint8 ``[N, H, W, 3]`` in the order of ``indices``, on the reader's device.

        Raises:
            VideoError: Any frame failed, whatever ``on_error`` says.
            OptionError: An index is no whole number, or the reader's options need `read`.
            StorageError: Storage is down, or refuses the credentials.
        """
        try:
            wanted = np.array([operator.index(index) for index in indices], np.int64)
        except (TypeError, OverflowError):
            raise OptionError(
                f"indices must be a list of whole numbers below 2**63, not {indices!r:.80}"
            ) from None
        video = self._locate(uri, offset, length)
        if (wanted < 0).any():
            with self._open(video) as held:
                count = held.index.num_frames
            wanted[(wanted < 0) & (wanted >= -count)] += count
        return self._frames(uri, video, wanted, np.full(len(wanted), np.nan))

    def get_frames_played_at(
        self,
        uri: VideoLike,
        seconds: Iterable[float],
        *,
        offset: int = 0,
        length: int | None = None,
    ) -> Tensor:
        """As `get_frames_at`, for the frames on screen at these times from the first frame."""
        try:
            times = np.array([float(time) for time in seconds])
        except (TypeError, ValueError, OverflowError):
            times = np.array([np.nan])
        if not np.isfinite(times).all() or isinstance(seconds, str):
            raise OptionError(f"seconds must be a list of numbers, not {seconds!r:.80}")
        video = self._locate(uri, offset, length)
        return self._frames(uri, video, np.zeros(len(times), np.int64), times)

    def probe(self, uri: VideoLike, *, offset: int = 0, length: int | None = None) -> VideoInfo:
        """Describes a video: its frames and their times, its look, and how it will be decoded.

        ``uri``, ``offset`` and ``length`` are as in `get_frames_at`.

        Raises:
            VideoError: The video can't be opened.
            StorageError: Storage is down, or refuses the credentials.
        """
        with self._open(self._locate(uri, offset, length)) as video:
            return describe(video)

    def close(self) -> None:
        """Close the open videos. The reader can still be used."""
        self._engine().opener.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        state = {
            name: value
            for name, value in self.__dict__.items()
            if name not in ("_by_index", "_once", "_seen")
        }
        return {**state, "_engines": {}}

    def _engine(self) -> Engine:
        pid = os.getpid()
        if pid not in self._engines:
            with _engines_lock:
                if pid not in self._engines:
                    # A parent's engine is left alone: its threads and locks didn't come along.
                    if _is_forked and (torch := sys.modules.get("torch")):
                        torch.set_num_threads(1)  # Nor did OpenMP's, and waiting for them hangs.
                    self._engines[pid] = engine = Engine(self._options, self._backend)
                    weakref.finalize(self, _close, engine, pid)
        return self._engines[pid]

    @cached_property
    def _once(self) -> Once:
        return Once()

    @cached_property
    def _by_index(self) -> JobSpec:
        """The spec of rows that name a video and a frame's index."""
        of_manifests = "columns", "keep_columns", "column_names", "delimiter", "uri_template"
        unused = (
            *of_manifests,
            "sample",
            "audio",
            "measure",
            "drop",
            "annotations",
            "cameras",
            "max_skew",
        )
        plain = {**dict.fromkeys(unused), "tolerance": 0}
        empty = {"uri": pa.array([], pa.string()), "frame_index": pa.array([], pa.int64())}
        spec, _ = opened(pa.table(empty), self._options.model_copy(update=plain))
        return replace(spec, leave_on_device=True)

    def _frames(self, uri: VideoLike, video: VideoRef, indices: Ints, times: Floats) -> Tensor:
        import torch

        options, spec = self._options, self._by_index
        if options.random_crop or options.random_flip:
            raise OptionError("random_crop and random_flip go by a row and an epoch; use read")
        if options.random_resized_crop or options.views > 1 or options.drop:
            raise OptionError("random_resized_crop, views and drop go by a row's samples; use read")
        if not indices.size:
            pixels = spec.pixel_columns[0].pixels
            with self._open(video) as held:
                fitted = replace(pixels, fitting=None)
                shape = options.crop or fitted.shape_for(held.index.survey.picture_size, held)
            dtype, channels, _ = pixels.layout
            return torch.from_numpy(np.empty((0, *shape, channels), dtype)).to(options.device)
        # A manifest would cost several times the decoding of a small frame, so skip it.
        row, no_time = np.arange(len(indices)), np.full(len(indices), np.nan)
        every = np.full(len(indices), OPEN_END)
        requests = Requests(
            *(video, video.length, None, None, row, row, no_time, no_time),
            *(indices[:, None], times[:, None], every, every),
        )
        rows = _row(uri if video.is_in_file else video.uri, video.offset, video.length, len(row))
        rows |= {"frame_index": indices, ROW_ID: row}
        unit = WorkUnit(pa.table(rows if options.transform else {}))
        outcomes = apply_on_error(self._engine().read(spec, unit, [requests]), "raise")
        frames = _stacked((each for each in outcomes if isinstance(each, Batch)), len(row), video)
        advise(self.stats, self._once)
        return frames

    @contextmanager
    def _open(self, key: VideoRef) -> Iterator[FrameSource]:
        opener = self._engine().opener
        try:
            video = opener.take(key, key.length)
            try:
                yield video
            finally:
                opener.put(key, video)
        except VideoError as error:
            raise error.of(key) from None

    def _read(self, spec: JobSpec, rows: pa.Table, epoch: int) -> pa.Table:
        unit = WorkUnit(rows, epoch)
        outcomes = list(apply_on_error(self._engine().read(spec, unit), self._options.on_error))
        advise(self.stats, self._once)
        return to_table(spec, unit, outcomes)

    def _warn_of_repeats(self, epoch: int, row_ids: list[int], are_given: bool) -> None:
        """It remembers a few rows of the latest epoch, which is enough to meet one again."""
        seen = self._seen = self._seen if self._seen[0] == epoch else (epoch, set())
        if not seen[1].isdisjoint(row_ids) and self._once("repeats"):
            cause = (
                "Pass a new epoch in each"
                if are_given
                else "Rows count from 0 in each call: pass row_ids"
            )
            logger.warning(
                "read was given the same epoch and row IDs again, so it makes the same random "
                "choices. %s, or use FrameDataset, whose set_epoch reaches persistent workers",
                cause,
            )
        seen[1].update(row_ids[: _REMEMBERED_ROWS - len(seen[1])])

    def _locate(self, uri: object, offset: int, length: int | None) -> VideoRef:
        """The video, as a manifest's row would give it."""
        if given := given_video(uri):
            if offset or length is not None:
                raise OptionError("offset and length are for a path or URL; give just the bytes")
            return given
        path = os.fspath(uri) if isinstance(uri, os.PathLike) else uri
        is_range = is_whole(offset) and 0 <= offset < 1 << 62
        is_range &= length is None or (is_whole(length) and 0 < length < 1 << 62)
        if isinstance(path, str) and path.strip() and is_range:
            here, size = os.getcwd(), None if length is None else int(length)
            base = resolve_uri(self._options.root, here) if self._options.root else here
            return VideoRef(resolve_uri(path.strip(), base), int(offset), size)
        for name, value in (("offset", offset), ("length", length)):
            if is_whole(value) and abs(int(value or 0)) >= 1 << 63:
                raise OptionError(f"{name} must be from 0 up, and below 2**63, not {value}")
        # Anything unusual goes through a manifest, which converts it or names the mistake.
        _, rows = opened(_row(uri, offset, length, 1), self._by_index.options)
        video, _, problem = next(videos_at(rows, np.zeros(1, np.int64)))
        if problem:
            raise VideoError("invalid_row", problem, str(video) if video.uri else "")
        return video


def is_random(options: FrameOptions) -> bool:
    """Whether the options surely give other samples in each epoch."""
    crops = options.random_crop or options.random_resized_crop or options.random_flip
    return crops or getattr(options.sample, "random", False) is True or draws(options.transform)


def checked_epoch(epoch: int) -> int:
    if not hasattr(epoch, "__index__") or not 0 <= (epoch := operator.index(epoch)) < 1 << 64:
        raise OptionError(f"epoch must be a whole number from 0 up, and below 2**64, not {epoch!r}")
    return epoch


def _row_ids(given: Sequence[int], count: int) -> pa.Array:
    with suppress(TypeError, ValueError, OverflowError):
        ids = np.asarray(given, np.int64)
        if ids.shape == (count,) and (ids >= 0).all():
            return pa.array(ids)
    raise OptionError(f"row_ids must be {count} numbers from 0 up, and below 2**63")


def _row(uri: object, offset: int, length: int | None, count: int) -> dict[str, Any]:
    path = os.fspath(uri) if isinstance(uri, os.PathLike) else uri
    lengths = pa.array([length] * count, pa.int64())
    return {"uri": [path] * count, "offset": [offset] * count, "length": lengths}


def opened(rows: object, options: FrameOptions) -> tuple[JobSpec, pa.Table]:
    manifest = manifest_of(rows, options, allow_empty=True)
    spec = make_spec(options, manifest)
    manifest = manifest.select(spec.input_columns)
    tables = [table for shard in manifest.shards for table in shard.read()]
    table = pa.concat_tables(tables) if tables else no_rows(manifest.schema)
    return spec, table


def _close(engine: Engine, pid: int) -> None:
    if os.getpid() == pid:
        engine.close()


def _after_fork() -> None:
    global _engines_lock, _is_forked
    _engines_lock, _is_forked = threading.Lock(), True


os.register_at_fork(after_in_child=_after_fork)


def _stacked(batches: Iterable[Batch], count: int, video: VideoRef) -> Tensor:
    """Each row's frame, in one tensor. They are copied as they come, so none is held for long."""
    import torch

    stacked: Any = None
    for batch in batches:
        if batch.dropped or batch.results:
            raise OptionError("the transform names its results or drops frames; use read")
        for at, frame in zip(batch.samples.row.tolist(), batch.pixels[0], strict=True):
            if stacked is None:
                stacked = images.empty_like(frame, (count, *frame.shape))
            if frame.shape != stacked.shape[1:]:
                raise mixed_sizes("the frames", {frame.shape, stacked.shape[1:]}).of(video)
            images.copy_into(stacked[at, ...], frame)
    return torch.as_tensor(stacked)
