import datetime
import decimal
import math

import pandas as pd
import pyarrow as pa
import pytest

from raydecode.errors import ManifestError
from raydecode.manifest import open_manifest
from raydecode.manifest.rows import FRAME_INDEX, LENGTH, OFFSET, PROBLEM, SIZE, TIMESTAMP, URI
from tests.manifest.reading import columns_of, read, requested


def videos(**columns):
    count = len(next(iter(columns.values())))
    return {"uri": ["/a.mp4"] * count, **columns}


def test_a_video_is_a_whole_file_unless_a_byte_range_is_given():
    table = read(videos(offset=[512, 512, None], length=[100, None, None]))
    assert table[OFFSET].to_pylist() == [512, 512, 0]
    assert table[LENGTH].to_pylist() == table[SIZE].to_pylist() == [100, None, None]
    assert table[PROBLEM].null_count == 3


def test_columns_maps_other_names_and_keeps_them_in_the_output():
    source = {"path": ["/a.mp4"], "t": [1.5], "uri": ["elsewhere"]}
    columns = {"uri": "path", "timestamp": "t"}
    assert columns_of(source, columns=columns) == source
    assert requested(source, "uri", columns=columns) == ["/a.mp4"]
    assert requested(source, "timestamp", columns=columns) == [[1.5]]


def test_a_column_that_only_shares_a_name_can_be_passed_through():
    source, columns = videos(length=["long"]), {"length": None}
    assert columns_of(source, columns=columns)["length"] == ["long"]
    assert requested(source, "length", columns=columns) == [None]


def test_one_role_can_take_the_column_that_is_named_for_another():
    manifest = open_manifest(videos(start=[4]), columns={"frame_index": "start"})
    assert manifest.roles == {"uri": "uri", "frame_index": "start"}


@pytest.mark.parametrize(
    ("source", "columns", "message"),
    [
        (videos(length=[9]), None, 'no offset.*columns={"length": None}'),
        ({"id": [1], "video_path": ["a"]}, None, 'no uri column.*{"uri": "video_path"}'),
        (videos(x=[1]), {"uri": "path"}, "no column 'path'.*it has 'uri', 'x'"),
        (videos(x=[1]), {"path": "uri"}, "unknown role 'path'"),
        (videos(x=[1]), {"uri": 0}, "give a name or None"),
        (videos(x=[1]), {"start": "x", "end": "x"}, "one column two roles"),
        (videos(row_id=[1]), None, "'row_id', which raydecode adds"),
        ({"URI": ["a"], "Uri": ["b"]}, None, "'URI' and 'Uri' could both be 'uri'"),
        (pa.table([["a"], [1], [2]], ["uri", "x", "x"]), None, "more than one column named 'x'"),
        (videos(frame_index=[1, 2], timestamp=[None, 1.0]), None, "row 2: both frame_index and"),
        (videos(frame_index=[1, 2.5]), None, "row 2: frame_index is 2.5, which is not a whole"),
        (videos(frame_index=[[1, 2], [3, 4.5]]), None, "row 2: frame_index is 4.5"),
        (videos(frame_index=[True]), None, "row 1: frame_index is True"),
        (videos(frame_index=[[[1]]]), None, r"row 1: frame_index is \[\[1\]\]"),
        (videos(offset=pa.array([2**63], pa.uint64())), None, "row 1: offset is 922"),
        (videos(start=[[1.0]]), None, r"row 1: start is \[1.0\]"),
        (videos(timestamp=[datetime.datetime(2024, 1, 2)]), None, '2024.*{"timestamp": None}'),
    ],
)
def test_columns_that_cannot_work_are_refused_on_opening(source, columns, message):
    with pytest.raises(ManifestError, match=message):
        open_manifest(source, columns=columns)


@pytest.mark.parametrize(
    "cells",
    [[12.0], ["12"], [" 12.0 "], ["1.2e1"], [decimal.Decimal(12)], pa.array([12], pa.uint8())],
    ids=lambda cells: " ".join(str(cells).split()),
)
def test_an_index_is_a_whole_number_of_any_type(cells):
    assert requested(videos(frame_index=cells), "frame_index") == [[12]]


@pytest.mark.parametrize(
    "cells",
    [
        ["62.5"],
        ["62,5"],
        ["1:02.5"],
        ["00:01:02.500"],
        ["00:01:02,500"],
        [datetime.timedelta(seconds=62.5)],
        [datetime.time(0, 1, 2, 500_000)],
        [decimal.Decimal("62.5")],
        pa.array([62.5], pa.float32()),
    ],
    ids=lambda cells: " ".join(str(cells).split()),
)
@pytest.mark.parametrize(("role", "expected"), [("timestamp", [62.5]), ("end", 62.5)])
def test_a_time_is_seconds_however_it_is_written(cells, role, expected):
    assert requested(videos(**{role: cells}), role) == [expected]


def test_a_span_may_be_open_at_either_end():
    source = pd.DataFrame(videos(start=[1, None], end=[None, 2]))
    assert requested(source, "start") == [1.0, None]
    assert requested(source, "end") == [None, 2.0]
    assert requested(source, "problem") == [None, None]
    assert not open_manifest(source).wants_frames


def test_rows_may_name_their_frames_by_index_or_by_time():
    table = read(videos(frame_index=[4, None, 5], timestamp=[None, 0.5, math.nan]))
    assert table[FRAME_INDEX].to_pylist() == [[4], None, [5]]
    assert table[TIMESTAMP].to_pylist() == [None, [0.5], None]
    assert table[PROBLEM].null_count == 3


@pytest.mark.parametrize(
    "kind", [pa.list_(pa.int64()), pa.large_list(pa.int32()), pa.list_(pa.float32(), 2)], ids=str
)
def test_a_list_of_indices_is_a_clip(kind):
    source = pa.table(videos(frame_index=pa.array([[0, 0], None, [5, 3], [1, 1]], kind)))[1:]
    assert open_manifest(source).clip_length == 2
    assert requested(source, "frame_index") == [None, [5, 3], [1, 1]]


def test_single_frames_have_no_clip_length():
    manifest = open_manifest(videos(frame_index=[1]))
    assert (manifest.wants_frames, manifest.clip_length) == (True, None)


@pytest.mark.parametrize(
    ("good", "bad", "problem"),
    [
        ({}, {"uri": None}, "uri is empty"),
        ({}, {"uri": "  "}, "uri is empty"),
        ({}, {"uri": math.nan}, "uri is empty"),
        ({"offset": 1}, {"offset": -1}, "offset is -1, below 0"),
        ({"offset": 1, "length": 5}, {"length": 0}, "length is 0"),
        ({"offset": 1, "length": 5}, {"offset": None}, "length is 5, but offset is empty"),
        ({"frame_index": 1}, {"frame_index": None}, "frame_index is empty"),
        ({"frame_index": 1}, {"frame_index": math.nan}, "frame_index is empty"),
        ({"frame_index": [1, 2]}, {"frame_index": []}, "an empty list"),
        ({"frame_index": [1, 2]}, {"frame_index": [1]}, "the first clip has 2 frames"),
        ({"frame_index": [1, 2]}, {"frame_index": [1, None]}, "an entry that is no number"),
        ({"frame_index": [1, 2]}, {"frame_index": None, "timestamp": 1.0}, "names 1 frame"),
        ({"timestamp": 1.0}, {"timestamp": math.inf}, "timestamp is inf, not a time"),
        ({"start": 1.0}, {"start": math.nan}, "start is nan, not a time"),
    ],
)
def test_a_bad_row_spoils_only_itself(good, bad, problem):
    good = {"uri": "/a.mp4", **good}
    table = read([good, {**good, **bad}, good])
    before, spoilt, after = table.drop_columns("row_id").to_pylist()
    assert problem in spoilt[PROBLEM]
    assert spoilt[OFFSET] == 0
    assert (before[PROBLEM], before[URI]) == (None, "/a.mp4")
    assert before == after


@pytest.mark.parametrize("missing", [None, math.nan])
def test_a_manifest_with_no_uri_at_all_fails_row_by_row(missing):
    assert requested([missing, missing], "problem") == ["uri is empty"] * 2
