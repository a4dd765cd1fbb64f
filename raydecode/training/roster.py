"""`Roster`: a manifest as a `Loader` holds it, with its rows at hand and its samples grouped."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydecode.errors import ManifestError, OptionError, VideoError, logger
from raydecode.manifest import Manifest
from raydecode.manifest import rows as names
from raydecode.manifest.fingerprint import Fingerprint
from raydecode.manifest.schema import plain
from raydecode.manifest.secrets import replaced_urls
from raydecode.options.models import LoaderOptions
from raydecode.reader import boxes
from raydecode.reader.census import Census
from raydecode.reader.columns.geometry import Annotations
from raydecode.reader.requests import Form
from raydecode.reader.spec import JobSpec
from raydecode.runtime.buckets import Source, SpillFile
from raydecode.storage import VideoRef, versioned
from raydecode.storage.urls import without_secrets
from raydecode.training.schedule import Group
from raydecode.video.index.model import Floats, Ints
from raydecode.video.index.timeline import Timeline

_HELD_BYTES = 128 << 20
_PAGE_ROWS, _PAGE_BYTES = 1024, 240 << 10
_ERROR = "video_error"


class Probes(Protocol):
    """Finds what the manifest doesn't say of its videos."""

    def facts(self) -> pa.Table:
        """The catalog's columns, for each row."""

    def timeline(self, video: VideoRef) -> Timeline | None:
        """None if the video can't be read."""


class Roster:
    """Reads a manifest once, and refuses what is wrong with its weights and boxes.

    Attributes:
        groups, forms: The samples of each shape, and that shape.
        digest: Differs if the rows ask for other samples, or the groups are others.
        spec: The job, which fails a video that is no longer the one whose samples were counted.
    """

    def __init__(self, manifest: Manifest, spec: JobSpec, probes: Probes) -> None:
        assert isinstance(spec.options, LoaderOptions)
        self._options, self.rows = spec.options, RowStore()
        census, known = Census(spec, manifest), set(manifest.schema.names)
        for option in ("weights", "balance"):
            if (name := getattr(spec.options, option)) and name not in known:
                listed = ", ".join(manifest.schema.names)
                raise OptionError(f"{option} names {name!r}, but the manifest has only {listed}")
        # A catalog of logs doesn't say which topic it describes.
        has_facts = (set() if manifest.has_topics else known).issuperset(census.columns)
        facts = None if has_facts else probes.facts()
        if census.columns:
            spec = spec.checking([names.PROBED_BYTES if facts else names.STORED_BYTES])
        self.spec = spec
        counts, numbers = (np.empty(manifest.num_rows, np.int32) for _ in range(2))
        weights = np.empty(manifest.num_rows if self._options.weights else 0)
        classes = np.empty(manifest.num_rows if self._options.balance else 0, np.int32)
        self._classes: dict[object, int] = {}
        self._first_failure: str | None = None
        fingerprint, first = Fingerprint(pa.schema([]), manifest.roles), 0
        if manifest.table_videos:
            fingerprint.add_facts(manifest.table_videos.versions)
        for rows in self._tables(manifest, census):
            own, first = slice(first, first + len(rows)), first + len(rows)
            self._check_boxes(rows)
            fingerprint.add_rows(_requests_in(rows, manifest))
            kept = spec.without_unused_columns(rows)
            if facts:
                kept = kept.append_column(names.PROBED_BYTES, facts[names.STORED_BYTES][own])
            self.rows.add(kept)
            if name := self._options.weights:
                weights[own] = _weights_in(rows, name)
            if name := self._options.balance:
                classes[own] = self._classes_in(rows, name)
            for name in [*census.columns, _ERROR] if facts else ():
                assert facts
                rows = rows.drop_columns([name] * (name in known)).append_column(
                    name, facts[name][own]
                )
            counts[own], numbers[own] = census.of(rows, probes.timeline)
            counts[own][self._failures(rows, counts[own] < 0)] = -1
        self._report(counts)
        drawn = _draws(counts.clip(0, out=counts), weights, classes)
        digest = hashlib.sha256(fingerprint.hexdigest().encode())
        self.groups: list[Group] = []
        self.forms: list[Form] = []
        for form, number in sorted(census.forms.items(), key=lambda item: repr(item[0])):
            if len(members := np.flatnonzero((numbers == number) & (counts > 0)).astype(np.int32)):
                parts = members, counts[members], None if drawn is None else drawn[members]
                self.groups.append(Group(*parts))  # type: ignore[arg-type]
                self.forms.append(form)
                for part in parts:
                    digest.update(b"" if part is None else part.data)
        self.digest = digest.hexdigest()[:32]
        if not self.groups:
            cause = self._first_failure or "each is too short, or has a weight of 0"
            raise ManifestError(f"no row gives a sample: {cause}")

    def _tables(self, manifest: Manifest, census: Census) -> Iterator[pa.Table]:
        """The manifest's row tables. Each is read while the one before is counted."""
        options, needed = self._options, self.spec.input_columns
        more = filter(None, [*census.columns, _ERROR, options.weights, options.balance])
        shards = manifest.select(needed and {*needed, *more}).shards
        tables = (rows for shard in shards for rows in shard.read() if len(rows))
        with ThreadPoolExecutor(1, "raydecode-roster") as thread:
            coming = thread.submit(next, tables, None)
            while (rows := coming.result()) is not None:
                coming = thread.submit(next, tables, None)
                yield rows

    def _check_boxes(self, rows: pa.Table) -> None:
        columns = [column for column in self.spec.columns if isinstance(column, Annotations)]
        for column, name in ((None, self._options.box_column), *((c, c.name) for c in columns)):
            for at, value in enumerate(map(boxes.parsed, rows[name].to_pylist()) if name else ()):
                try:
                    if column:
                        boxes.check_items(value, column.depth, column.form, column.name)
                    elif value not in (None, []):
                        boxes.checked_box(value, name or "")
                except VideoError as error:
                    raise ManifestError(f"{_row_at(rows, at)}: {error.cause}") from None

    def _classes_in(self, rows: pa.Table, name: str) -> Ints:
        values = plain(rows[name])
        if pa.types.is_nested(values.type):
            raise ManifestError(
                f"column {name!r} is {values.type}, but balance needs one class a row"
            )
        if (missing := values.is_null(nan_is_null=True)).true_count:
            raise ManifestError(f"{_row_at(rows, missing.index(True).as_py())} has no {name}")
        coded, known = values.dictionary_encode(), self._classes
        numbers = [known.setdefault(each, len(known)) for each in coded.dictionary.to_pylist()]
        return np.array(numbers)[coded.indices.to_numpy()]  # type: ignore[no-any-return]

    def _failures(self, rows: pa.Table, has_no_samples: Any) -> Any:
        """Which rows are sure to fail. With ``on_error="raise"``, the first is raised."""
        causes = rows[names.PROBLEM]
        if _ERROR in rows.schema.names:
            causes = pc.coalesce(causes, pc.cast(rows[_ERROR], pa.string()))
        is_bad = np.asarray(pc.not_equal(causes, "").fill_null(False)) | has_no_samples
        if is_bad.any() and not self._first_failure:
            at = int(is_bad.argmax())
            cause = causes[at].as_py() or "its span or its box lies outside its video"
            video = without_secrets(rows[names.URI][at].as_py() or "")
            self._first_failure = f"{_row_at(rows, at)}, {video}: {cause}"
            if self._options.on_error == "raise":
                raise ManifestError(self._first_failure)
        return is_bad

    def _report(self, counts: Any) -> None:
        if bad := np.count_nonzero(counts < 0):
            logger.warning("Leaving out %d bad rows, such as %s", bad, self._first_failure)
        if short := np.count_nonzero(counts == 0):
            logger.warning("Leaving out %d of %d rows as too_short", short, len(counts))


def _row_at(rows: pa.Table, at: int) -> str:
    return f"the manifest's row {rows[names.ROW_ID][at].as_py() + 1}"


def _requests_in(rows: pa.Table, manifest: Manifest) -> pa.Table:
    """What the rows ask for, without the secrets of their URLs."""
    uris = replaced_urls(without_secrets, plain(rows[names.URI]))
    asked = names.FRAME_INDEX, names.TIMESTAMP, names.START, names.END
    others = [
        names.OFFSET,
        *(
            name
            for name in asked
            if manifest.wants_frames or manifest.roles.keys() & {"start", "end"}
        ),
    ]
    return rows.select(others).append_column(names.URI, uris)


def _weights_in(rows: pa.Table, name: str) -> Floats:
    try:
        weights: Floats = pc.cast(plain(rows[name]), pa.float64(), safe=False).to_numpy(False)
    except pa.ArrowException as error:
        raise ManifestError(f"column {name!r} must hold weights as numbers: {error}") from None
    if (is_bad := ~np.isfinite(weights) | (weights < 0)).any():
        at = int(is_bad.argmax())
        found = "no weight" if np.isnan(weights[at]) else f"the weight {weights[at]:g}"
        raise ManifestError(f"{_row_at(rows, at)} has {found} in {name!r}; give a number from 0 up")
    return weights


def _draws(counts: Any, weights: Floats, classes: Any) -> Floats | None:
    """How often each row's samples are drawn in an epoch. Rows that never are lose their counts."""
    if not (len(weights) or len(classes)):
        return None
    weights = weights if len(weights) else np.ones(len(counts))
    counts[weights == 0] = 0
    if len(classes):
        totals = np.bincount(classes, weights * counts)
        weights /= np.where(totals, totals, 1)[classes]
    weights *= counts.sum() / (
        (weights * counts).sum() or 1
    )  # BLAS would sum differently on each CPU.
    return weights


class RowStore:
    """Gives any of a manifest's rows by their IDs. Past 128 MB they lie in a temporary file."""

    def __init__(self) -> None:
        self._held: list[pa.Table] = []
        self._nbytes = self._count = 0
        self._pages: list[Source] = []
        self._firsts: list[int] = []
        self._file: SpillFile | None = None

    def add(self, rows: pa.Table) -> None:
        self._held.append(rows)
        self._nbytes += rows.nbytes
        if self._nbytes <= _HELD_BYTES:
            return
        self._file = self._file or SpillFile()
        for table in self._held:
            step = min(max(_PAGE_BYTES * len(table) // table.nbytes, 1), _PAGE_ROWS)
            for first in range(0, len(table), step):
                self._firsts.append(self._count + first)
                self._pages.append(self._file.add([versioned.to_stream(table.slice(first, step))]))
            self._count += len(table)
        self._held = []

    def take(self, row_ids: Ints) -> pa.Table:
        if not self._pages:
            if len(self._held) > 1:
                self._held = [pa.concat_tables(self._held).combine_chunks()]
            return self._held[0].take(row_ids)
        found = []
        for row_id in row_ids.tolist():
            page = bisect_right(self._firsts, row_id) - 1
            found.append(next(self._pages[page]()).slice(row_id - self._firsts[page], 1))
        return pa.concat_tables(found).combine_chunks()
