import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raydecode.errors import ManifestError
from raydecode.manifest import open_manifest
from raydecode.manifest.rows import FRAME_INDEX, LENGTH, OFFSET, PROBLEM, URI
from tests.manifest.reading import blob_descriptor, frame_descriptor, read, requested

# Written by pypaimon 2.1.
FRAME_0 = bytes.fromhex(
    "014d52464f4544495607000000612e766964656f00000000000000001c0f000000000000"
    "0000000000000000ffffffffffffffff0000000000000000"
)
FRAME_17 = bytes.fromhex(
    "014d52464f4544495607000000612e766964656f1c0f0000000000001514000000000000"
    "1100000000000000a82f0000000000006000000000000000"
)
BLOB = bytes.fromhex("0243534544424f4c4205000000702e74617200060000000000001c0f000000000000")
OPTIONS = {"columns": {"descriptor": "video"}, "root": "/w"}


def requests(source):
    table = read(source, **OPTIONS).select([URI, OFFSET, LENGTH, FRAME_INDEX])
    return [tuple(row.values()) for row in table.to_pylist()]


@pytest.mark.parametrize("kind", [pa.binary(), pa.large_binary(), pa.binary_view()], ids=str)
def test_a_frame_descriptor_gives_the_video_and_the_frame(kind):
    source = pa.table({"video": pa.array([BLOB, FRAME_0, FRAME_17], kind)})[1:]
    assert requests(source) == [("/w/a.video", 0, 3868, [0]), ("/w/a.video", 3868, 5141, [17])]
    assert open_manifest(source, **OPTIONS).wants_frames


def test_a_blob_descriptor_gives_a_whole_video():
    cells = [BLOB, blob_descriptor("s3://b/é", 5, -1), blob_descriptor("file:/x", 1, 2, b"\x01")]
    assert requests(cells) == [
        ("/w/p.tar", 1536, 3868, None),
        ("s3://b/é", 5, None, None),
        ("/x", 1, 2, None),
    ]
    assert not open_manifest(cells, **OPTIONS).wants_frames


def test_a_blob_takes_its_frame_from_another_column():
    assert requests({"video": [BLOB], "frame_index": [4]}) == [("/w/p.tar", 1536, 3868, [4])]


def test_columns_that_a_frame_descriptor_replaces_pass_through(tmp_path):
    others = {"uri": ["x"], "length": [1], "frame_index": [99], "timestamp": [3.0]}
    pq.write_table(pa.table({"video": [FRAME_17], **others}), tmp_path / "m.parquet")
    assert requests(tmp_path) == [("/w/a.video", 3868, 5141, [17])]
    assert read(tmp_path, **OPTIONS).select(list(others)).to_pydict() == others


@pytest.mark.parametrize(
    ("cell", "problem"),
    [
        (None, "video is empty"),
        (b"", "not a Paimon descriptor"),
        (FRAME_0[:-1], "not a Paimon descriptor"),
        (FRAME_0 + b"\0", "not a Paimon descriptor"),
        (b"\x02" + FRAME_0[1:], "not a Paimon descriptor"),
        (FRAME_0.replace(b"a.video", b"\xff.video"), "not a Paimon descriptor"),
        (FRAME_0[:9] + b"\xff" * 4 + FRAME_0[13:], "not a Paimon descriptor"),
        (frame_descriptor("", 0, 1, 0), "URI is empty"),
        (frame_descriptor("a", -1, 1, 0), "offset is -1"),
    ],
)
def test_a_bad_descriptor_fails_only_its_row(cell, problem):
    table = read([cell, FRAME_17], **OPTIONS)
    assert problem in table[PROBLEM][0].as_py()
    assert table[FRAME_INDEX].to_pylist() == [None, [17]]


def test_the_first_descriptor_decides_between_frames_and_blobs():
    assert requested([FRAME_0, BLOB], "problem", **OPTIONS)[1].endswith("blob among video frames")
    assert requested([BLOB, FRAME_0], "problem", **OPTIONS)[1].endswith("frame among blobs")


@pytest.mark.parametrize(
    ("source", "columns", "message"),
    [
        ({"video": [FRAME_0]}, {"uri": "video"}, 'say columns={"descriptor": "video"}'),
        ({"video": ["a.mp4"]}, {"descriptor": "video"}, "must hold binary Paimon descriptors"),
        ({"video": [BLOB], "p": ["a"]}, {"descriptor": "video", "uri": "p"}, "keep one"),
        ({"v": [FRAME_0], "t": [1]}, {"descriptor": "v", "timestamp": "t"}, "name their frames"),
    ],
)
def test_descriptors_named_wrongly_are_refused_with_the_fix(source, columns, message):
    with pytest.raises(ManifestError, match=message):
        open_manifest(source, columns=columns)
