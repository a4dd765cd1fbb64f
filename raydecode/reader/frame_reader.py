"""`FrameReader`: the engine in one process."""

from __future__ import annotations

import operator
import os
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import pyarrow as pa

from raydecode.errors import OptionError, VideoError
from raydecode.manifest.rows import ROW_ID, no_rows
from raydecode.options import FrameOptions, takes, validated
from raydecode.reader.arrow import shape_of
from raydecode.reader.assembly import mixed_sizes
from raydecode.reader.columns import to_table
from raydecode.reader.engine import Engine, Work, read_tracks
from raydecode.reader.opener import choose_backend
from raydecode.reader.requests import videos_at
from raydecode.reader.samples import Batch, Outcome, by_policy
from raydecode.reader.spec import make_spec, manifest_of
from raydecode.reader.transform import as_torch
from raydecode.stats import Stats
from raydecode.video.convert import resized_shape, upright_shape
from raydecode.video.index import CUT_OFF, DAMAGED
from raydecode.video.open_video import OpenVideo

if TYPE_CHECKING:
    from torch import Tensor


_making = threading.Lock()
_is_forked = False


class FrameReader:
    """Reads frames without Ray, keeping the videos that it used last open.

    >>> with FrameReader(size=(224, 224)) as reader:
    ...     frames = reader.get_frames_at("a.mp4", [9, 1, 9])  # uint8 [3, 224, 224, 3]
    ...     table = reader.read([{"uri": "a.mp4", "timestamp": 1.5, "label": 3}])

    Threads may share a reader, and it may be pickled or forked at any time: each process opens
    its own videos.
    """

    @takes(FrameOptions)
    def __init__(self, **options: Any) -> None:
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
        """The samples of a manifest's rows, in the order of the rows.

        Random choices depend on the seed, ``epoch`` and each row's ID, which is its position
        unless ``row_ids`` says otherwise.
        """
        if not hasattr(epoch, "__index__") or (epoch := operator.index(epoch)) < 0:
            raise OptionError(f"epoch must be a whole number from 0 up, not {epoch!r}")
        work = self._work(rows, self._options, epoch)
        if row_ids is not None:
            ids = np.asarray(row_ids, np.int64)
            if ids.shape != (len(work.rows),) or (ids < 0).any():
                raise OptionError(f"row_ids must be {len(work.rows)} numbers from 0 up")
            at = work.rows.schema.get_field_index(ROW_ID)
            work = Work(work.spec, work.rows.set_column(at, ROW_ID, pa.array(ids)), epoch)
        outcomes = list(by_policy(self._outcomes(work), self._options.on_error))
        return to_table(work.spec, work.rows, outcomes, epoch)

    def get_frames_at(
        self,
        uri: str | os.PathLike[str],
        indices: Iterable[int],
        *,
        offset: int = 0,
        length: int | None = None,
    ) -> Tensor:
        """uint8 ``[N, H, W, 3]`` in the order asked, on the reader's device. Any failure raises."""
        import torch

        options = self._options
        if options.random_crop or options.random_flip:
            raise OptionError("random_crop and random_flip go by a row and an epoch; use read")
        try:
            wanted = np.array([operator.index(index) for index in indices], np.int64)
        except (TypeError, OverflowError):
            raise OptionError(
                f"indices must be a list of whole numbers, not {indices!r:.80}"
            ) from None
        if not wanted.size:
            info = self.probe(uri, offset=offset, length=length)
            shape = options.crop or resized_shape((info.height, info.width), options.size)
            return torch.empty((0, *shape, 3), dtype=torch.uint8, device=options.device)
        work = self._one_video(uri, offset, length, wanted)
        frames: list[Any] = [None] * len(wanted)
        for batch in by_policy(self._outcomes(work), "raise"):
            if isinstance(batch, Batch):
                for row, frame in zip(batch.samples.row.tolist(), batch.pixels[0], strict=True):
                    frames[row] = frame
        if len(shapes := {shape_of(frame) for frame in frames}) > 1:
            raise mixed_sizes("the frames", shapes).of(
                next(videos_at(work.rows, wanted[:1] * 0))[0]
            )
        return as_torch(frames)

    def probe(
        self, uri: str | os.PathLike[str], *, offset: int = 0, length: int | None = None
    ) -> VideoInfo:
        """What a video holds, and how it will be read."""
        first = np.zeros(1, np.int64)
        key, size, problem = next(
            videos_at(self._one_video(uri, offset, length, first).rows, first)
        )
        if problem:
            raise VideoError("invalid_row", problem)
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
        return {**self.__dict__, "_engines": {}}

    def _engine(self) -> Engine:
        pid = os.getpid()
        if pid not in self._engines:
            with _making:
                if pid not in self._engines:
                    # A parent's engine is left alone: its threads and locks didn't come along.
                    if _is_forked and (torch := sys.modules.get("torch")):
                        torch.set_num_threads(1)  # Nor did OpenMP's, and waiting for them hangs.
                    self._engines[pid] = engine = Engine(self._options, self._backend)
                    weakref.finalize(self, _close, engine, pid)
        return self._engines[pid]

    def _outcomes(self, work: Work) -> Iterator[Outcome]:
        engine = self._engine()
        return read_tracks(engine.outcomes, work, engine.stats)

    def _one_video(self, uri: object, offset: int, length: int | None, frames: Any) -> Work:
        path = os.fspath(uri) if isinstance(uri, os.PathLike) else uri
        count = len(frames)
        rows = {
            "uri": [path] * count,
            "offset": [offset] * count,
            "length": pa.array([length] * count, pa.int64()),
            "frame_index": frames,
        }
        plain = {"sample": None, "tolerance": 0, "columns": None, "keep_columns": None}
        work = self._work(rows, self._options.model_copy(update=plain), 0)
        return Work(work.spec, work.rows, leave_on_device=True)

    def _work(self, rows: object, options: FrameOptions, epoch: int) -> Work:
        manifest = manifest_of(rows, options, allow_empty=True)
        tables = [table for shard in manifest.shards for table in shard.read()]
        table = pa.concat_tables(tables) if tables else no_rows(manifest.schema)
        return Work(make_spec(options, manifest), table, epoch)


def _close(engine: Engine, pid: int) -> None:
    if os.getpid() == pid:
        engine.close()


def _after_fork() -> None:
    global _making, _is_forked
    _making, _is_forked = threading.Lock(), True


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


def describe(video: OpenVideo) -> VideoInfo:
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
        decode_path="sequential" if survey.distrust else "seeking",
        reason=survey.distrust or "its timestamps and keyframes can be trusted",
        damage=survey.loss.cause if survey.loss else ", and ".join(broken) or None,
    )
