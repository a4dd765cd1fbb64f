"""The part of `build_index` that runs in an actor."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np

from raydecode import watchdog
from raydecode.errors import VideoError
from raydecode.indexes import entries
from raydecode.indexes.lookup import StoredIndexes
from raydecode.indexes.writing import write_parts
from raydecode.options import IndexOptions
from raydecode.pipeline.isolation import Handler, Isolated
from raydecode.pipeline.units import Unit
from raydecode.reader.requests import videos_at
from raydecode.stats import Stats, add_counts
from raydecode.storage import VideoId, open_source
from raydecode.storage.folder import Folder
from raydecode.storage.urls import is_local
from raydecode.video.backends import BackendName, build_of
from raydecode.video.open_video import OpenVideo

_THREADS = 8

Wanted = tuple[VideoId, int | None, str | None]


class Indexer:
    def __init__(self, folder: Folder, options: IndexOptions, backend: BackendName) -> None:
        self._folder = folder
        self._timeout = options.hang_timeout
        self._make = partial(_OneVideo, folder, options, backend)
        self._in_process = self._make()
        self._core = threading.Lock()

    def __call__(self, unit: Unit, careful: bool) -> tuple[list[VideoError], Stats]:
        videos = list(videos_at(unit.table, np.arange(unit.videos)))
        threads = 1 if all(is_local(video.uri) for video, *_ in videos) else _THREADS
        with self._core:
            if careful:
                with Isolated(self._make, self._timeout) as guarded:
                    results = [_attempt(guarded, video) for video in videos]
            else:
                with watchdog.watching(self._timeout), ThreadPoolExecutor(threads) as pool:
                    results = list(pool.map(partial(_attempt, self._in_process), videos))
        errors = [result for result in results if isinstance(result, VideoError)]
        stats = Stats(videos=len(videos), errors=len(errors))
        found: list[entries.Entry] = []
        for result in results:
            if not isinstance(result, VideoError):
                add_counts(stats, result[1])
                found += filter(None, [result[0]])
        write_parts(self._folder, found)
        return errors, stats


def _attempt(index: Handler, wanted: Wanted) -> tuple[entries.Entry | None, Stats] | VideoError:
    video, size, problem = wanted
    try:
        if problem:
            raise VideoError("invalid_row", problem)
        ((entry, stats),) = index(video, size)
    except VideoError as error:
        return error.of(video)
    return entry, stats


class _OneVideo:
    """Gives a video's new entry, or None if the stored one still holds."""

    def __init__(self, folder: Folder, options: IndexOptions, backend: BackendName) -> None:
        self._stored = StoredIndexes(folder)
        self._storage_options = options.storage_options
        self._backend = backend
        self._build = build_of(backend)

    def __call__(
        self, video: VideoId, size: int | None
    ) -> Iterator[tuple[entries.Entry | None, Stats]]:
        stats, search = Stats(), self._stored.search(video)
        with closing(open_source(video, stats, self._storage_options, size)) as source:
            entry = search.result()
            known = entries.index_in(entry) if entry and entries.describes(entry, source) else None
            if known and known.counted_by in (None, self._build):
                stats.index_hits, stats.frames = 1, known.num_frames
                yield None, stats
                return
            stats.stale_indexes = int(entry is not None)
            with closing(OpenVideo(source, self._backend, stats)) as opened:
                stats.frames = opened.index.num_frames
                yield entries.entry_of(video, opened), stats
