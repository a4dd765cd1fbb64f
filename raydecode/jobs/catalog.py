"""The `catalog` job, which adds each video's size, length and codec to a manifest's rows."""

import math
import operator
import posixpath
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raydecode.errors import OptionError, RunError, VideoError
from raydecode.jobs.per_video import Task
from raydecode.jobs.run import executor_for
from raydecode.manifest import LeRobotManifest, Manifest, Shard
from raydecode.manifest import rows as names
from raydecode.manifest.schema import INTEGER_ROLES, TIME_ROLES, Roles
from raydecode.manifest.secrets import stored_rows
from raydecode.options.models import CatalogOptions
from raydecode.reader.facts import BOX, FACTS, facts_of, timeline_of
from raydecode.reader.requests import WorkUnit, by_video, videos_at
from raydecode.reader.spec import JobSpec, storage_for
from raydecode.runtime.guard import CrashGuard, Protection
from raydecode.stats import Stats
from raydecode.storage import Storage, VideoRef, versioned
from raydecode.storage.folder import Folder
from raydecode.storage.urls import StorageOptions, absolute, is_local
from raydecode.video.decode.backends import BackendName
from raydecode.video.index.timeline import Timeline

_THREADS = 16
_MOST_VIDEOS = 1024
"""Of a unit."""
_ASKING_ROLES = INTEGER_ROLES + TIME_ROLES
_PASSING_KINDS = ("unreachable", "timed_out", "changed")
_Columns = dict[str, pa.ChunkedArray]


def catalog_of(manifest: Manifest, options: CatalogOptions, quiet: bool = False) -> pa.Table:
    """The manifest's rows with their `FACTS`. Paths are made absolute, so it can lie anywhere."""
    facts = facts_by_row(manifest, options, quiet)
    rows = pa.concat_tables(table for shard in manifest.shards for table in shard.read())
    # An earlier catalog's bars may be of a video that has been replaced since.
    stale = {*facts.schema.names, *[BOX.name] * (names.STORED_BYTES in manifest.schema.names)}
    own = [name for name in manifest.schema.names if name not in stale]
    columns = {name: rows[name] for name in own}
    places = {}
    if _gains_places(manifest):
        places = {role: rows[names.PREFIX + role] for role in ("uri", "offset", "length")}
    elif not manifest.placed:
        for camera in range(manifest.num_videos):
            if column := manifest.roles.get(names.of_camera("uri", camera)):
                uris = rows[names.of_camera(names.URI, camera)]
                columns[column] = (
                    pc.replace_substring_regex(uris, "#[^#]*$", "") if manifest.has_topics else uris
                )
    columns = _in_usual_names(columns, manifest.roles, places)
    return pa.table(columns | dict(zip(facts.schema.names, facts.columns, strict=True)))


def _gains_places(manifest: Manifest) -> bool:
    """Whether its catalog gets ``uri``, ``offset`` and ``length``, which its own columns lack."""
    return manifest.placed and manifest.num_videos == 1


def _in_usual_names(columns: _Columns, roles: Roles, places: _Columns) -> _Columns:
    """Names each column by its role, and adds the ``places``. Others make way, as ``listed_``.

    A job would else overlook a span, or take a user's column for one, and give other frames.
    """
    renamed = {roles[role]: role for role in _ASKING_ROLES if role in roles}
    found = {}
    for name, values in columns.items():
        new, is_free = renamed.get(name, name), name in renamed or name not in _ASKING_ROLES
        if not (values.equals(places[new]) if new in places else is_free):
            new = f"listed_{name}"
            while new in columns:
                new = f"listed_{new}"
        found[new] = values
    return found | places


def facts_by_row(manifest: Manifest, options: CatalogOptions, quiet: bool = False) -> pa.Table:
    """Probes the videos in parallel. A bad one has only a ``video_error``."""
    if isinstance(manifest, LeRobotManifest) or manifest.table_videos:
        raise OptionError(
            "only video files, one a row, can be probed, and these lie in a table or a LeRobot "
            "dataset. A Loader needs no probe if size is (height, width), and if the sampler takes "
            "a fixed number of samples"
        )
    step = min(max(math.isqrt(manifest.num_rows), 1), _MOST_VIDEOS)
    sources = [partial(_units, shard, step) for shard in manifest.select(()).shards]
    count = sum(1 for source in sources for _ in source())
    with closing(executor_for(options, manifest, None, quiet, not options.bars)) as executor:
        make = partial(_Prober, options, executor.start(), storage_for(manifest, options))
        worker = partial(_CatalogWorker, make, options, manifest.num_videos)
        with closing(executor.run_units(worker, sources, count)) as results:
            facts = pa.concat_tables(table for _, table in results)
    return facts.sort_by(names.ROW_ID).drop_columns(names.ROW_ID)


class RankProbes:
    """Probes a `Loader`'s videos, as each of its ranks does.

    It raises for a fault that another rank may not have met, as they would take different steps.
    """

    def __init__(self, manifest: Manifest, spec: JobSpec, ranks: int) -> None:
        self._manifest, self._spec, self._is_alone = manifest, spec, ranks == 1
        shared = {name: each for name, each in spec.options if name in CatalogOptions.model_fields}
        self._options = CatalogOptions.model_construct(**shared)

    def facts(self) -> pa.Table:
        facts = facts_by_row(self._manifest, self._options)
        for error in facts["video_error"].drop_null().to_pylist():
            self._refuse_passing(error, "make a catalog, and give that as the manifest")
        return facts

    def timeline(self, video: VideoRef) -> Timeline | None:
        try:
            return timeline_of(video, self._spec.storage, self._options, self._spec.backend)
        except VideoError as error:
            self._refuse_passing(f"{error.kind}: {error.of(video)}", "try again")
            return None

    def _refuse_passing(self, error: str, remedy: str) -> None:
        if error.startswith(_PASSING_KINDS) and not self._is_alone:
            raise RunError(
                f"a video could not be probed ({error}), though another rank may have read it; "
                f"{remedy}"
            )


def check_destination(path: str, storage_options: StorageOptions | None) -> tuple[Folder, str]:
    """The folder and the name of a catalog's file. It may replace nothing but a catalog."""
    place, name = posixpath.split(absolute(path))
    if not name.lower().endswith(".parquet"):
        raise OptionError(f"a catalog's name must end in .parquet, and {name} doesn't")
    folder = Folder(place, storage_options)
    try:
        with folder.open(name) as file:
            found = versioned.key_values(file, path).get(b"raydecode.format")
    except FileNotFoundError:
        return folder, name
    except versioned.Damaged:
        found = None
    if found != versioned.CATALOG_FORMAT.encode():
        raise RunError(f"{folder}/{name} is there already, and is no catalog; give another name")
    return folder, name


def write_catalog(table: pa.Table, manifest: Manifest, folder: Folder, name: str) -> None:
    """Writes a manifest's catalog without the secrets of its videos' URLs, in any column."""
    uri = "uri" if _gains_places(manifest) else manifest.roles.get("uri")
    rows = stored_rows(table.append_column(names.URI, table[uri]) if uri else table)
    stamp = versioned.stamped(table.schema, versioned.CATALOG_FORMAT).metadata
    sink = pa.BufferOutputStream()
    rows = rows.select(table.schema.names).replace_schema_metadata(stamp)
    pq.write_table(rows, sink, 1 << 16, compression="zstd")
    folder.write_alone(name, sink.getvalue().to_pybytes())


def _units(shard: Shard, step: int) -> Iterator[WorkUnit]:
    """Units of so many videos, each with all the rows of theirs that were read together."""
    for rows in shard.read():
        rows = rows.drop_columns(names.user_columns(rows.schema))
        order, bounds = by_video(rows)
        for positions in np.split(order, bounds[step:-1:step]):
            some = rows.take(positions)
            yield WorkUnit(some, name=str(some[names.ROW_ID][0]))


class _CatalogWorker:
    """Yields a table of each of a unit's rows' facts, found behind the crash guard."""

    def __init__(
        self, make: Callable[[], "_Prober"], options: CatalogOptions, cameras: int
    ) -> None:
        self._cameras = cameras
        self._guard, self._core = CrashGuard(make, options.hang_timeout), threading.Lock()
        self._schema = FACTS.append(BOX) if options.bars else FACTS
        self.close = self._guard.close

    def __call__(self, unit: WorkUnit, protection: Protection) -> Iterator[pa.Table]:
        """The facts are the first camera's, but the error may be any camera's."""
        facts = self._facts(unit.rows, 0, protection)
        for camera in range(1, self._cameras):
            errors = self._facts(unit.rows, camera, protection)["video_error"]
            errors = pc.binary_join_element_wise(errors, f"(camera {camera + 1})", " ")
            at = facts.schema.get_field_index("video_error")
            facts = facts.set_column(at, "video_error", pc.coalesce(facts[at], errors))
        yield facts.append_column(names.ROW_ID, unit.rows[names.ROW_ID])

    def _facts(self, rows: pa.Table, camera: int, protection: Protection) -> pa.Table:
        order, bounds = by_video(rows, camera)
        tasks = [Task(*each) for each in videos_at(rows, order[bounds[:-1]], camera)]
        with self._core:
            found = [
                {"video_error": f"{each.kind}: {each.cause}"}
                if isinstance(each, VideoError)
                else each
                for each in self._guard.one_result_each(protection, tasks)
            ]
        videos = np.repeat(np.arange(len(tasks)), np.diff(bounds))
        return pa.Table.from_pylist(found, self._schema).take(videos[np.argsort(order)])


class _Prober:
    """Yields each task's facts. Remote videos are probed several at a time."""

    def __init__(self, options: CatalogOptions, backend: BackendName, storage: Storage) -> None:
        self._options, self._backend, self._storage = options, backend, storage
        self.stats = Stats()
        # Threads that decode would each hold a decoder and its pictures.
        self._threads = ThreadPoolExecutor(4 if options.bars else _THREADS, "raydecode-catalog")

    def __call__(self, tasks: Sequence[Task]) -> Iterator[Iterator[dict[str, Any]]]:
        calls: list[Callable[[], dict[str, Any]]] = [partial(self._facts, task) for task in tasks]
        if not all(is_local(task.video.uri) for task in tasks):
            calls = [self._threads.submit(call).result for call in calls]
        return (map(operator.call, [call]) for call in calls)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _facts(self, task: Task) -> dict[str, Any]:
        if task.problem:
            raise VideoError("invalid_row", task.problem)
        return facts_of(task.video, self._storage, self._options, self._backend, Stats())
