"""`Rows`: a plan's or a manifest's rows, cut down to what append needs to pair them."""

from __future__ import annotations

import hashlib
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydecode.manifest import Manifest
from raydecode.manifest import rows as names
from raydecode.manifest.values import role_numbers
from raydecode.output.append.changes import versions_in
from raydecode.output.append.column_types import comparable, is_from_text
from raydecode.output.commit import errors_of
from raydecode.output.plan import redacted
from raydecode.output.receipts import Receipt
from raydecode.output.retries import removal_in
from raydecode.reader.requests import WorkUnit
from raydecode.reader.versions import Version
from raydecode.storage import VideoRef
from raydecode.storage.folder import Folder
from raydecode.stores import index_store
from raydecode.video.index.model import Ints

_ASKED = (names.FRAME_INDEX, names.TIMESTAMP, names.START, names.END)
_PLACE_ROLES = ("uri", "offset", "length", "descriptor")


class Video(NamedTuple):
    """A row's video."""

    id: VideoRef
    """As it is stored, without secrets."""
    url: VideoRef
    """As it can be fetched."""
    member: str
    """Its name in a tar shard."""
    label: str
    """What the manifest calls it, wherever the manifest lies."""
    size: int | None
    is_valid: bool
    read: Version | None = None
    """The version that gave the row's samples."""
    pin: str | None = None
    """The content version that the plan holds it to."""
    is_looked_up: bool = False
    """Whether its label was looked for in archives, so that it has a place only if one has it."""

    @property
    def name(self) -> str:
        return self.member or posixpath.basename(self.id.uri)

    def __str__(self) -> str:
        return f"{VideoRef(self.id.uri)}: {self.member}" if self.member else str(self.id)


@dataclass(frozen=True)
class Rows:
    """Each array has an entry for each row. Those with a default are of a plan's rows only."""

    sources: Sequence[tuple[Video, ...]]
    """Each has a video for each camera."""
    row_id: Ints
    source: Ints
    request: np.ndarray
    """A digest of the frames that it asks for."""
    values: np.ndarray
    """Likewise of the user's columns that don't say where the video is."""
    place: np.ndarray
    """Likewise of those that do."""
    removal: Any = None
    """As `removal_in` gives it."""
    is_begun: Any = None
    """Whether one of its units is done."""
    has_samples: Any = None
    has_work: Any = None
    """Whether a resume or a retry would read its video."""
    also_read: Any = None
    """The positions of rows whose units read several versions, and those further sources."""


class Keyer:
    """Reads both sides alike, though their columns may differ in order and type."""

    def __init__(self, stored: pa.Schema, manifest: Manifest, cameras: int) -> None:
        self._manifest, self._cameras, self._from_text = manifest, cameras, is_from_text(manifest)
        self._retyped = {f.name for f in stored if f.type != manifest.schema.field(f.name).type}
        self._is_tar = manifest.listed and "name" in stored.names
        self._place = [manifest.roles[role] for role in _PLACE_ROLES if role in manifest.roles]
        self._place += ["name"] * self._is_tar
        self._values = [name for name in stored.names if name not in self._place]

    def given(self) -> Rows:
        sources: dict[tuple[Video, ...], int] = {}
        found = [
            self._keys(redacted(WorkUnit(rows)).rows, rows, sources)
            for shard in self._manifest.shards
            for rows in shard.read()
        ]
        return Rows(list(sources), *map(np.concatenate, zip(*found, strict=True)))

    def planned(
        self, folder: Folder, units: Iterable[WorkUnit], done: Mapping[str, Receipt]
    ) -> Rows:
        """In the order of their IDs, each once, though a long video's lie in many units."""
        sources: dict[tuple[Video, ...], int] = {}
        found = []
        for unit in (unit for unit in units if len(unit.rows)):
            rows, receipt = unit.rows, done.get(unit.name)
            keys = self._keys(rows, rows, sources, lambda n: _versions(unit, receipt, n))  # noqa: B023
            is_done = np.full(len(rows), receipt is not None)
            has_failed, gave_none = _failures(folder, rows, receipt)
            facts = removal_in(rows), is_done, is_done & ~gave_none, has_failed | ~is_done
            found.append((*keys, *facts))
        row_id, source, *others = map(np.concatenate, zip(*found, strict=True))
        order = np.lexsort((~others[4], row_id))
        row_id, source, *others = (each[order] for each in (row_id, source, *others))
        _, firsts, which = np.unique(row_id, return_index=True, return_inverse=True)
        keys = tuple(each[firsts] for each in (row_id, source, *others[:4]))
        arrays = [*keys, *(np.logical_or.reduceat(each, firsts) for each in others[4:])]
        differs = others[4] & (source != source[firsts][which])
        return replace(Rows(list(sources), *arrays), also_read=(which[differs], source[differs]))

    def _keys(
        self,
        rows: pa.Table,
        with_secrets: pa.Table,
        sources: dict[tuple[Video, ...], int],
        versions: Callable[[int], Sequence[Sequence[Any]]] = lambda _: (),
    ) -> tuple[np.ndarray, ...]:
        cameras = range(self._cameras)
        videos = (self._videos(rows, with_secrets, n, versions(n)) for n in cameras)
        source = [sources.setdefault(each, len(sources)) for each in zip(*videos, strict=True)]
        asked = [*_ASKED, *(names.of_camera(names.TIMESTAMP, n) for n in cameras[1:])]
        asked += [names.of_camera(names.PROBLEM, n) for n in cameras]
        if self._manifest.names_members:  # A row whose video is in no archive has no requests.
            numbers = role_numbers(rows, self._manifest.roles)
            asked = [names.PREFIX + role for role in numbers]
            for name, values in zip(asked, numbers.values(), strict=True):
                rows = rows.drop_columns(name).append_column(name, values)
        asked += [name for name in rows.schema.names if name.startswith(names.CLOCK)]
        place = [*self._place, *(names.of_camera(names.URI, n) for n in cameras)]
        return (
            rows[names.ROW_ID].to_numpy(),
            np.array(source, np.int64),
            self._digests(rows, asked),
            self._digests(rows, self._values),
            self._digests(rows, [*place, names.OFFSET, names.LENGTH, names.SIZE]),
        )

    def _videos(
        self, rows: pa.Table, with_secrets: pa.Table, camera: int, versions: Sequence[Sequence[Any]]
    ) -> Iterator[Video]:
        uri, problem = (names.of_camera(name, camera) for name in (names.URI, names.PROBLEM))
        cell = (
            None
            if self._manifest.listed
            else self._manifest.roles.get(names.of_camera("uri", camera))
        )
        extent = (
            names.camera_column(rows, n, camera) for n in (names.OFFSET, names.LENGTH, names.SIZE)
        )
        columns = [rows[uri], with_secrets[uri], *extent, rows[problem].is_null()]
        for name in ("name" if self._is_tar else None, cell):
            columns.append(rows[name] if name else pa.nulls(len(rows)))
        known: dict[tuple[Any, ...], Video] = {}
        for facts in zip(*(each.to_pylist() for each in columns), *versions, strict=True):
            if facts not in known:
                path, url, offset, length, size, is_valid, member, label, *more = facts
                stored = VideoRef(path or "", offset, length)
                url = stored if url == path else VideoRef(url, offset, length)
                label = label or member or posixpath.basename(stored.uri)
                read, pin = (more[0] and Version.parse(more[0]), more[1]) if more else (None, None)
                traits = size, is_valid, read, pin, self._manifest.names_members
                known[facts] = Video(stored, url, member or "", label, *traits)
            yield known[facts]

    def _digests(self, rows: pa.Table, columns: Sequence[str]) -> np.ndarray:
        cells = [
            comparable(rows[n], self._from_text) if n in self._retyped else rows[n].to_pylist()
            for n in columns
        ]
        each = zip(*cells, strict=True) if cells else [()] * len(rows)
        digests = (hashlib.blake2b(repr(row).encode(), digest_size=16).digest() for row in each)
        return np.frombuffer(b"".join(digests), "S16")


def _versions(unit: WorkUnit, receipt: Receipt | None, camera: int) -> Sequence[Sequence[Any]]:
    """For each row: the version that was read, and the one that the plan holds it to."""
    read, entry = versions_in(receipt, camera), index_store.unpack(unit.entry)
    pins = names.content_versions_in(unit.rows, camera).to_pylist()
    return (
        [read.get(row_id) for row_id in unit.rows[names.ROW_ID].to_pylist()],
        [entry["file_version"]] * len(pins) if entry else pins,
    )


def _failures(folder: Folder, rows: pa.Table, receipt: Receipt | None) -> tuple[np.ndarray, ...]:
    """Which rows have failed, and which of those wholly."""
    if not (receipt and receipt.errors):
        return (np.zeros(len(rows), bool),) * 2
    errors = errors_of(folder, receipt).to_pylist()
    whole = [e for e in errors if not e["sample_start"] and e["sample_stop"] is None]
    row_ids = rows[names.ROW_ID].to_numpy()
    return tuple(np.isin(row_ids, [e[names.ROW_ID] for e in some]) for some in (errors, whole))
