"""Records the version of each video that a unit reads, and tells later whether it has changed."""

from __future__ import annotations

import base64
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from enum import IntEnum
from functools import cache
from typing import TypeVar

from pyroaring import BitMap64

from raydecode.errors import VideoError
from raydecode.manifest.table_videos import TableReader, TableVideos
from raydecode.output.receipts import Receipt
from raydecode.reader.columns.base import PixelColumn
from raydecode.reader.engine import Decode
from raydecode.reader.requests import Requests, WorkUnit
from raydecode.reader.samples import Event, Selection
from raydecode.reader.spec import JobSpec
from raydecode.reader.versions import WHOLE_BYTES, Version, digest_of, stamp_of, version_of
from raydecode.stats import Stats
from raydecode.storage import ByteSource, Storage, VideoRef
from raydecode.storage.urls import is_local

T = TypeVar("T")
R = TypeVar("R")

_HIDDEN = ("unreadable", "unreachable")
_NOT_OPENED = ("not_found", "empty_file", "bad_byte_range", *_HIDDEN)
_THREADS = 32


class Verdict(IntEnum):
    """How a video compares with the one that gave a row's samples. The highest counts."""

    SAME = 0
    UNSURE = 1
    CHANGED = 2
    MISSING = 3


def versions_in(receipt: Receipt | None, camera: int = 0) -> dict[int, str]:
    """By ``row_id``, as text. The releases before 0.2 recorded none."""
    stored = receipt.versions[camera] if receipt and receipt.versions else {}
    return {
        row_id: version
        for version, rows in stored.items()
        for row_id in BitMap64.deserialize(base64.b64decode(rows))
    }


class VersionLog:
    """The versions for a unit's next receipt: the last one's, and those that are read now."""

    def __init__(self, spec: JobSpec, earlier: Receipt) -> None:
        self._spec = spec
        self._cameras = [versions_in(earlier, n) for n in range(len(spec.pixel_columns))]

    def watching(self, decode: Decode) -> Decode:
        def watched(
            videos: Sequence[Requests], unit: WorkUnit, column: PixelColumn
        ) -> Iterator[Iterator[Event]]:
            pairs = zip(decode(videos, unit, column), videos, strict=True)
            return (self._events(*pair, self._cameras[column.camera or 0]) for pair in pairs)

        return watched

    def _events(
        self, events: Iterator[Event], requests: Requests, known: dict[int, str]
    ) -> Iterator[Event]:
        row_ids, is_open = requests.row_id.tolist(), False
        for row_id in row_ids:
            known.pop(row_id, None)
        try:
            for event in events:
                if isinstance(event, Selection) and event.version:
                    known.update(dict.fromkeys(row_ids, event.version))
                    is_open = True
                yield event
        except VideoError as error:
            if not (is_open or requests.problem or error.kind == "changed"):
                version = Version(0, error.kind)
                if error.kind not in _NOT_OPENED:
                    with closing(Present(self._spec.storage, self._spec.table_videos)) as present:
                        version = present.at_hand(requests.video)
                known.update(dict.fromkeys(row_ids, version.text()))
            raise

    def stored(self, row_ids: Iterable[int]) -> list[dict[str, str]]:
        """As a `Receipt` has them, for these rows."""
        found, wanted = [], set(row_ids)
        for known in self._cameras:
            rows = defaultdict[str, BitMap64](BitMap64)
            for row_id in wanted & known.keys():
                rows[known[row_id]].add(row_id)
            found.append({v: base64.b64encode(rows[v].serialize()).decode() for v in sorted(rows)})
        return found


class Present:
    """A job's videos as they are now. Each file is asked once, and read only if that won't tell."""

    def __init__(self, storage: Storage, tables: TableVideos | None = None) -> None:
        self._storage, self._tables = storage, tables
        self._reader = TableReader(self._tables) if self._tables else None
        self._reading = threading.Lock()
        self._stamp, self.digest = cache(self._look), cache(self._digest)

    def close(self) -> None:
        if self._reader:
            self._reader.close()

    def stamp(self, video: VideoRef) -> Version:
        """Its version without a digest."""
        if self._is_in_table(video):
            return self._stamp(video)
        file = self._stamp(VideoRef(video.uri))
        try:
            if file.size and video.is_in_file:
                return file._replace(size=video.size_within(file.size))
        except VideoError as error:
            return Version(0, error.kind)
        return file

    def at_hand(self, video: VideoRef) -> Version:
        """Its version as a reader would have recorded it."""
        try:
            with closing(self._open(video, None)) as source:
                return version_of(video, source)
        except VideoError as error:
            return Version(0, error.kind)

    def is_hidden(self, video: VideoRef) -> bool:
        """Whether it is forbidden, or its host is down, so that nothing can be said of it."""
        now = self.stamp(video)
        return not now.size and now.modified in _HIDDEN

    def compare(self, read: Version | None, was: VideoRef, video: VideoRef) -> Verdict:
        """``read`` is the version that ``was`` had, if that is known. It may since have moved."""
        if read and read.size and not read.modified and self._is_in_table(video) and was == video:
            return Verdict.SAME  # Its bytes lie in a table, whose own version has been compared.
        now = self.stamp(video)
        if not now.size:
            if now == read or now.modified in _HIDDEN:
                return Verdict.SAME
            if now.modified == "not_found":
                return Verdict.MISSING
        if read is None or (not video.is_in_file and not self._is_in_table(video)):
            return Verdict.UNSURE
        if read.size != now.size or not now.size:
            return Verdict.CHANGED
        is_unmodified = read.modified and (read.modified, was.offset) == (
            now.modified,
            video.offset,
        )
        if is_unmodified and read.touched == now.touched:
            return Verdict.SAME
        if not read.digest:
            is_rewritten = read.modified and was == video and video.length is None
            return Verdict.CHANGED if is_rewritten else Verdict.UNSURE
        if read.digest != self.digest(video):
            return Verdict.CHANGED
        return Verdict.SAME if is_unmodified or now.size <= WHOLE_BYTES else Verdict.UNSURE

    def _is_in_table(self, video: VideoRef) -> bool:
        return bool(not video.is_in_file and self._tables and video.uri in self._tables.tables)

    def _open(self, video: VideoRef, head_bytes: int | None = 1) -> ByteSource:
        if self._reader and self._is_in_table(video):
            with self._reading:
                return self._reader.source(video, Stats())
        return self._storage.open(video, Stats(), head_bytes=head_bytes)

    def _look(self, video: VideoRef) -> Version:
        try:
            with closing(self._open(video)) as source:
                return stamp_of(video, source)
        except VideoError as error:
            return Version(0, error.kind)

    def _digest(self, video: VideoRef) -> str:
        if not video.is_in_file and not self._is_in_table(video):
            return ""
        try:
            with closing(self._open(video)) as source:
                return digest_of(source)
        except VideoError:
            return ""


def for_each(function: Callable[[T], R], items: Sequence[T], uris: Iterable[str]) -> list[R]:
    """Maps over items, on many threads if some of their ``uris`` are remote."""
    if all(map(is_local, uris)):
        return list(map(function, items))
    with ThreadPoolExecutor(_THREADS) as threads:
        batches = (items[at : at + 4096] for at in range(0, len(items), 4096))
        return [each for batch in batches for each in threads.map(function, batch)]
