"""Rows with several cameras: topics of the row's log, or columns of paths."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydecode.manifest.extracted import source_time_column
from raydecode.manifest.rows import (
    CLOCK,
    LENGTH,
    OFFSET,
    PROBLEM,
    SIZE,
    SOURCE_TIME,
    TIMESTAMP,
    URI,
    RowLayout,
    of_camera,
)
from raydecode.manifest.schema import Roles, is_list, plain, uri_column
from raydecode.manifest.values import BadCell, resolve_uris, role_numbers, shown
from raydecode.storage.urls import is_whole_log


def camera_roles(cameras: Iterable[str], are_topics: bool, names: Sequence[str]) -> Roles:
    """The columns of each camera's paths, of its offset in time, and of an extraction's times."""
    roles: dict[str, str] = {}
    for number, camera in enumerate(cameras):
        roles |= {} if are_topics else {of_camera("uri", number): uri_column(camera)}
        if f"{camera}_offset" in names:
            roles[of_camera("clock", number)] = f"{camera}_offset"
        if (times := source_time_column(camera if number else None)) in names:
            roles[of_camera("source_time", number)] = times
    return roles


def with_cameras(rows: pa.Table, scanned: pa.Table, layout: RowLayout, base: str) -> pa.Table:
    """A row table, with each camera's request columns. ``scanned`` is what it was made of."""
    columns, nulls = (
        dict(zip(rows.schema.names, rows.columns, strict=True)),
        pa.nulls(len(rows), pa.string()),
    )
    for number, camera in enumerate(layout.cameras):
        own = {URI: plain(rows[URI]), PROBLEM: plain(rows[PROBLEM])}
        if layout.placed and number:
            own = {
                name: plain(scanned[of_camera(name, number)])
                for name in (URI, OFFSET, LENGTH, PROBLEM)
            }
            own[SIZE] = own[LENGTH]
        elif layout.has_topics:
            is_other = [bool(uri) and not is_whole_log(uri) for uri in own[URI].to_pylist()]
            cause = f"cameras names the topic {camera}, but this is no .mcap file"
            own[PROBLEM] = pc.coalesce(
                own[PROBLEM], pc.if_else(pa.array(is_other, pa.bool_()), cause, nulls)
            )
            own[URI] = pc.binary_join_element_wise(own[URI], camera.lstrip("/"), "#/")
        elif number:
            name = layout.roles[of_camera("uri", number)]
            own[URI] = resolve_uris(plain(scanned[name]).cast(pa.string()), base)
            own[PROBLEM] = pc.if_else(own[URI].is_null(), f"{name} is empty", nulls)
        planned = (
            of_camera(CLOCK, number) if of_camera(CLOCK, number) in scanned.schema.names else None
        )
        own[CLOCK] = _offsets(scanned, planned or layout.roles.get(of_camera("clock", number)))
        if times := layout.roles.get(of_camera("source_time", number)):
            own[SOURCE_TIME] = _times(scanned, times)
        if number:
            own[TIMESTAMP] = pa.nulls(len(rows), rows[TIMESTAMP].type)
        columns |= {of_camera(name, number): values for name, values in own.items()}
    return pa.table(
        columns,
        pa.schema(
            [*rows.schema, *((n, c.type) for n, c in columns.items() if n not in rows.schema.names)]
        ),
    )


def _times(table: pa.Table, name: str) -> pa.Array:
    """A column of a frame's or a clip's seconds, as lists."""
    try:
        times = role_numbers(table, {"timestamp": name}, in_text=True)["timestamp"]
    except BadCell as bad:
        raise _no_time(name.removeprefix("source_"), table[name], bad.index) from None
    if not is_list(times.type):
        times = pa.FixedSizeListArray.from_arrays(times, 1)
    return times.cast(pa.list_(pa.float64()))


def _offsets(table: pa.Table, name: str | None) -> pa.Array:
    """A column of seconds, in which an empty cell is 0."""
    if name is None:
        return pa.array(np.zeros(len(table)))
    try:
        seconds = role_numbers(table, {"start": name})["start"].to_numpy(zero_copy_only=False)
        index = int(np.isinf(seconds).argmax()) if np.isinf(seconds).any() else None
    except BadCell as bad:
        index = bad.index
    if index is not None:
        raise _no_time(name, table[name], index)
    return pa.array(np.nan_to_num(seconds))


def _no_time(name: str, cells: pa.ChunkedArray, index: int) -> BadCell:
    return BadCell(index, f"{name} is {shown(cells[index].as_py())}, not a time in seconds")
