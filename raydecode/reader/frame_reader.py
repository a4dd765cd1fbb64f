"""`FrameReader`, which reads frames in the caller's process, and `VideoInfo`."""

from __future__ import annotations

import operator
import os
import sys
import threading
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

import numpy as np
import pyarrow as pa

from raydecode.errors import OptionError, VideoError
from raydecode.manifest.rows import ROW_ID, no_rows
from raydecode.manifest.values import resolve_uri
from raydecode.options import validated
from raydecode.options.models import FrameOptions, ReaderKeywords
from raydecode.reader.arrow import shape_of
from raydecode.reader.assembly import mixed_sizes
from raydecode.reader.columns import to_table
from raydecode.reader.engine import Engine
from raydecode.reader.opener import Video, choose_backend
from raydecode.reader.samples import OPEN_END, Batch, Requests, apply_on_error, videos_at
from raydecode.reader.spec import JobSpec, WorkUnit, make_spec, manifest_of
from raydecode.reader.transform import as_torch
from raydecode.sampling import is_whole
from raydecode.stats import Stats
from raydecode.storage import VideoId
from raydecode.video.convert import resized_shape, upright_shape
from raydecode.video.index import CUT_OFF, DAMAGED

if TYPE_CHECKING:
    from torch import Tensor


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
        **options: Which frames (``sample``, ``tolerance``, ``seed``), in what form (``size``,
            ``crop``, ``random_crop``, ``random_flip``, ``transform``), from where (``columns``,
            ``root``, ``storage_options``, ``index``, ``proxies``), and how (``keep_columns``,
            ``on_error``, ``precision``, ``num_threads``, ``backend``, ``device``,
            ``max_open_videos``, ``max_cache_bytes``). See docs/api.md.

    Raises:
        OptionError: An option is unknown, or can't work.
        BackendError: The back end or the device that was asked for doesn't work here.
        RunError: ``index`` holds no index, or ``proxies`` no proxies.
    """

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
        if not hasattr(epoch, "__index__") or not 0 <= (epoch := operator.index(epoch)) < 1 << 64:
            raise OptionError(
                f"epoch must be a whole number from 0 up, and below 2**64, not {epoch!r}"
            )
        spec, table = _opened(rows, self._options)
        if row_ids is not None:
            ids = _row_ids(row_ids, len(table))
            table = table.set_column(table.schema.get_field_index(ROW_ID), ROW_ID, ids)
        unit = WorkUnit(table, epoch)
        outcomes = apply_on_error(self._engine().read(spec, unit), self._options.on_error)
        return to_table(spec, unit, list(outcomes))

    def get_frames_at(
        self,
        uri: str | os.PathLike[str],
        indices: Iterable[int],
        *,
        offset: int = 0,
        length: int | None = None,
    ) -> Tensor:
        """Decodes some frames of one video.

        Args:
            uri: The video's path or URL.
            indices: Frame indices from 0, in any order. They may repeat.
            offset: The video's first byte, if it lies inside a larger file.
            length: Its size in bytes. Default: to the end of the file.

        Returns:
            uint8 ``[N, H, W, 3]`` in the order of ``indices``, on the reader's device.

        Raises:
            VideoError: Any frame failed, whatever ``on_error`` says.
            OptionError: An index is no whole number, or the reader crops or flips at random.
            StorageError: Storage is down, or refuses the credentials.
        """
        import torch

        options = self._options
        if options.random_crop or options.random_flip:
            raise OptionError("random_crop and random_flip go by a row and an epoch; use read")
        try:
            wanted = np.array([operator.index(index) for index in indices], np.int64)
        except (TypeError, OverflowError):
            raise OptionError(
                f"indices must be a list of whole numbers below 2**63, not {indices!r:.80}"
            ) from None
        if not wanted.size:
            info = self.probe(uri, offset=offset, length=length)
            shape = options.crop or resized_shape((info.height, info.width), options.size)
            return torch.empty((0, *shape, 3), dtype=torch.uint8, device=options.device)
        video, size = self._locate(uri, offset, length)
        # A manifest would cost several times the decoding of a small frame, so skip it.
        row, no_time = np.arange(len(wanted)), np.full(len(wanted), np.nan)
        every = np.full(len(wanted), OPEN_END)
        requests = Requests(
            *(video, size, None, None, row, row, no_time, no_time),
            *(wanted[:, None], no_time[:, None], every, every),
        )
        rows = {**_row(uri, offset, length, len(wanted)), "frame_index": wanted, ROW_ID: row}
        unit = WorkUnit(pa.table(rows if options.transform else {}))
        frames: list[Any] = [None] * len(wanted)
        for batch in apply_on_error(self._engine().read(self._by_index, unit, [requests]), "raise"):
            if isinstance(batch, Batch):
                for at, frame in zip(batch.samples.row.tolist(), batch.pixels[0], strict=True):
                    frames[at] = frame
        if len(shapes := {shape_of(frame) for frame in frames}) > 1:
            raise mixed_sizes("the frames", shapes).of(video)
        return as_torch(frames)

    def probe(
        self, uri: str | os.PathLike[str], *, offset: int = 0, length: int | None = None
    ) -> VideoInfo:
        """Describes a video: its frames, its size and codec, and how it will be decoded.

        ``uri``, ``offset`` and ``length`` are as in `get_frames_at`.

        Raises:
            VideoError: The video can't be opened.
            StorageError: Storage is down, or refuses the credentials.
        """
        key, size = self._locate(uri, offset, length)
        opener = self._engine().opener
        try:
            video = opener.take(key, size)
        except VideoError as error:
            raise error.of(key) from None
        info = describe(video)
        opener.put(key, video)
        return info

    def close(self) -> None:
        """Close the open videos. The reader can still be used."""
        self._engine().opener.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in self.__dict__.items() if name != "_by_index"}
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
    def _by_index(self) -> JobSpec:
        """The spec of rows that name a video and a frame's index."""
        plain = {"sample": None, "tolerance": 0, "columns": None, "keep_columns": None}
        empty = {"uri": pa.array([], pa.string()), "frame_index": pa.array([], pa.int64())}
        spec, _ = _opened(pa.table(empty), self._options.model_copy(update=plain))
        return replace(spec, leave_on_device=True)

    def _locate(self, uri: object, offset: int, length: int | None) -> tuple[VideoId, int | None]:
        """The video and its size, as a manifest's row would give them."""
        path = os.fspath(uri) if isinstance(uri, os.PathLike) else uri
        is_range = is_whole(offset) and 0 <= offset < 1 << 62
        is_range &= length is None or (is_whole(length) and 0 < length < 1 << 62)
        if isinstance(path, str) and path.strip() and is_range:
            here, size = os.getcwd(), None if length is None else int(length)
            base = resolve_uri(self._options.root, here) if self._options.root else here
            return VideoId(resolve_uri(path.strip(), base), int(offset), size), size
        for name, value in (("offset", offset), ("length", length)):
            if is_whole(value) and abs(int(value or 0)) >= 1 << 63:
                raise OptionError(f"{name} must be from 0 up, and below 2**63, not {value}")
        # Anything unusual goes through a manifest, which converts it or names the mistake.
        _, rows = _opened(_row(uri, offset, length, 1), self._by_index.options)
        video, size, problem = next(videos_at(rows, np.zeros(1, np.int64)))
        if problem:
            raise VideoError("invalid_row", problem, str(video) if video.uri else "")
        return video, size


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


def _opened(rows: object, options: FrameOptions) -> tuple[JobSpec, pa.Table]:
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


@dataclass(frozen=True)
class VideoInfo:
    """A video as its index sees it. The size is that of the first frame, upright."""

    num_frames: int
    num_keyframes: int
    duration: float
    fps: float
    height: int
    width: int
    codec: str
    container: str
    decode_path: Literal["seeking", "sequential"]
    reason: str
    """Why the video takes that path."""
    damage: str | None
    """Damage that shows without decoding."""


def describe(video: Video) -> VideoInfo:
    index = video.index
    survey = index.survey
    height, width = upright_shape(survey.picture_size, survey.stream)
    counts = {
        "lie past the end of the file": int(index.packets.having(CUT_OFF).sum()),
        "are damaged": int(index.packets.having(DAMAGED).sum()),
    }
    broken = [f"{count} of its packets {state}" for state, count in counts.items() if count]
    return VideoInfo(
        num_frames=index.num_frames,
        num_keyframes=len(index.keyframes),
        duration=index.duration,
        fps=video.timeline.fps,
        height=height,
        width=width,
        codec=survey.stream.codec.name,
        container=survey.stream.container,
        decode_path="sequential" if survey.sequential_reason else "seeking",
        reason=survey.sequential_reason or "its timestamps and keyframes can be trusted",
        damage=survey.loss.cause if survey.loss else ", and ".join(broken) or None,
    )
