"""The `build_index` job, which stores the index of each video that is new or has changed."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

from raydecode.errors import RunError, VideoError
from raydecode.jobs.per_video import Result, Task, VideoJob, VideoWorker
from raydecode.options.models import ClusterOptions
from raydecode.output.status import INDEX_ERRORS
from raydecode.reader.opener import frame_source
from raydecode.reader.spec import storage_for
from raydecode.stats import Stats, add_counts
from raydecode.storage import Storage, versioned
from raydecode.storage.folder import Folder
from raydecode.storage.urls import is_local
from raydecode.stores import index_store
from raydecode.stores.index_store import Entry, StoredIndexes
from raydecode.video.decode.backends import BackendName, build_of

_THREADS = 8
_Indexed = tuple[Entry | None, Stats]
"""A video's new entry, or None if the stored one still holds, and what that took."""


class IndexJob(VideoJob):
    def work(self) -> None:
        folder, report, options = self.folder, self.report, self.executor.options
        if (stored := folder.read_json(INDEX_ERRORS)) is not None:  # It will be replaced.
            versioned.check_header(stored, versioned.INDEX_FORMAT, f"{folder}/{INDEX_ERRORS}")
        index_store.update_directory(folder)  # An interrupted build's parts count too.
        report.backend = backend = self.executor.start()
        make = partial(_Indexer, folder, options, backend, storage_for(self.manifest, options))
        worker = partial(
            VideoWorker, make, partial(index_store.write_parts, folder), options.hang_timeout
        )
        rows = self.error_rows(self.run_videos(worker, self.video_units()))
        index_store.update_directory(folder)
        folder.write_json(INDEX_ERRORS, versioned.header(versioned.INDEX_FORMAT) | {"videos": rows})
        sizes = [size for name, size in folder.sizes().items() if index_store.LAYOUT.is_part(name)]
        report.parts, report.bytes_written = len(sizes), sum(sizes)
        if report.errors == report.videos:
            raise RunError(f"no video could be indexed. The first error: {report.first_error}")


class _Indexer:
    """Yields each task's new entry, if any. Remote videos are indexed several at a time."""

    def __init__(
        self, folder: Folder, options: ClusterOptions, backend: BackendName, storage: Storage
    ) -> None:
        self._options, self._backend, self._storage = options, backend, storage
        self.stats = Stats()
        self._stored = StoredIndexes(folder)
        self._build = build_of(backend)
        self._threads = ThreadPoolExecutor(_THREADS, "raydecode-index")

    def __call__(self, tasks: Sequence[Task]) -> Iterator[Iterator[Entry | Result]]:
        calls: list[Callable[[], _Indexed]] = [partial(self._index, task) for task in tasks]
        if not all(is_local(task.video.uri) for task in tasks):
            calls = [self._threads.submit(call).result for call in calls]
        return map(self._items, tasks, calls)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _items(self, task: Task, index: Callable[[], _Indexed]) -> Iterator[Entry | Result]:
        entry, stats = index()
        add_counts(self.stats, stats)
        yield from filter(None, [entry, Result(task.video, stats.frames)])

    def _index(self, task: Task) -> _Indexed:
        if task.problem:
            raise VideoError("invalid_row", task.problem)
        stats, search = Stats(), self._stored.search(task.video)
        with closing(self._storage.open(task.video, stats, task.size)) as source:
            entry = search.result()
            known = index_store.index_for(entry, source)
            if known and known.counted_by in (None, self._build):
                stats.index_hits, stats.frames = 1, known.num_frames
                return None, stats
            stats.stale_indexes = int(entry is not None)
            video = frame_source(task.video, source, self._options, self._backend, stats)
            with closing(video):
                video.prove_keyframes()
                stats.frames = video.index.num_frames
                return index_store.entry_of(task.video, video), stats
