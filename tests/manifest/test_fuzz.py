"""Seeded fuzzing: damage gives rows or a `ManifestError`, and sound input comes back unchanged."""

import contextlib
import csv
import io
import os
import random
import struct

import pyarrow as pa
import pytest

from raydecode.errors import ManifestError
from raydecode.manifest.rows import FRAME_INDEX, LENGTH, OFFSET, PROBLEM, URI
from tests.manifest.reading import (
    blob_descriptor,
    columns_of,
    frame_descriptor,
    read,
    requested,
    tar_of,
    write,
)

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 300))
TOKENS = [
    *"\"',;\t|\n\r\0\x1e\x1f \\/[]{}:.-+eé\ufeff\x85",
    *["uri", "null", "true", "nan", "1e999", "9" * 25, "1:02", "[1, 2]", "\\ud800", "{}", "[]"],
]
SAMPLES = {
    "m.csv": 'Title\nuri,offset,length,frame_index,end,x\na.mp4,0,9,1,0:01.5,7\n"b",9,9,2.0,3,8\n',
    "m.tsv": 'uri;timestamp;x\na.mp4;[1, 2];1,5\nb.mp4;[3 4];"2"\n' * 2,
    "m.txt": 'a.mp4\n"b c.mp4"\n~/d.mp4\nfile:///e%20.mp4\n',
    "m.jsonl": '{"uri": "a.mp4", "frame_index": [1], "x": {"y": [1.5]}}\n{"uri": "b", "z": 1}\n'
    * 2,
}


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(len(data) + 1)
        new = rng.randbytes(1) if rng.random() < 0.1 else rng.choice([*TOKENS, ""]).encode()
        data[at : at + rng.choice([0, 0, 1, 1, 3, 20])] = new
    return bytes(data)


@pytest.mark.parametrize("name", SAMPLES)
def test_damaged_text_gives_rows_or_a_manifest_error(tmp_path, small_shards, name):
    rng, readable = random.Random(name), 0
    for _ in range(ROUNDS):
        path = write(tmp_path / name, damaged(SAMPLES[name].encode(), rng))
        with contextlib.suppress(ManifestError):
            readable += bool(read(path))
    assert readable


def test_a_damaged_tar_gives_ranges_inside_it_or_a_manifest_error(tmp_path):
    whole = tar_of({"a.mp4": b"a" * 600, "a.cls": b"1", "é" * 60 + ".mp4": b"b", "a.json": b"{}"})
    rng, readable = random.Random(0), 0
    for _ in range(ROUNDS):
        data = bytearray(whole)
        start = rng.choice([0, 1536, 2560, 3072, 3584])
        at = start + rng.choice([rng.randrange(160), rng.randrange(124, 136), 156])
        data[at] = rng.choice([rng.randrange(256), *b"01257xgLKS-\x80\xff"])
        if start != 3072:  # A header, which is only looked at if its checksum is right.
            data[start + 148 : start + 156] = b" " * 8
            data[start + 148 : start + 155] = b"%06o\0" % sum(data[start : start + 512])
        data = data[: rng.choice([None, None, rng.randrange(5000)])]
        with contextlib.suppress(ManifestError):
            rows = read(write(tmp_path / "s.tar", data)).to_pylist()
            assert all(row["offset"] + row["length"] <= len(data) for row in rows)
            readable += 1
    assert readable


def test_whatever_a_csv_writer_writes_comes_back(tmp_path, small_shards):
    rng = random.Random(0)
    for _ in range(ROUNDS // 3):
        tokens = [token for token in TOKENS if token != "\r"]
        notes = ["x" + "".join(rng.choices(tokens, k=rng.randrange(12))) for _ in range(20)]
        text = io.StringIO()
        rows = [("uri", "note"), *(("a.mp4", note) for note in notes)]
        csv.writer(text, delimiter=rng.choice(",;\t|")).writerows(rows)
        path = write(tmp_path / "m.csv", text.getvalue().encode(rng.choice(["utf-8", "utf-16"])))
        assert columns_of(path)["note"] == notes


@pytest.mark.parametrize("role", ["offset", "frame_index", "timestamp"])
def test_any_text_in_a_numeric_column_is_a_number_or_a_manifest_error(role):
    rng, readable = random.Random(role), 0
    tokens = [*"0011259.,:+-e ", "inf", "nan", "9" * 20, "9" * 400, "٣", "00:", "\n"]
    for _ in range(ROUNDS):
        cell = "".join(rng.choices(tokens, k=rng.randint(1, 5)))
        with contextlib.suppress(ManifestError):
            readable += bool(read({"uri": ["a.mp4"], role: [cell]}))
    assert readable


@pytest.mark.parametrize("root", ["/", "/data/x", "s3://bucket/x/", "http://127.0.0.1/x"])
def test_a_uri_resolves_alike_in_short_and_long_manifests(root):
    rng = random.Random(root)
    tokens = [*"aé//. ~:%#\0\x1f\x85\n", "..", "s3://", "file:", "file://", "C:\\"]
    uris = ["".join(rng.choices(tokens, k=rng.randrange(6))) for _ in range(10 * ROUNDS)]
    short = [uris[start : start + 100] for start in range(0, len(uris), 100)]
    resolved = [uri for some in short for uri in requested(some, "uri", root=root)]
    long = requested(uris, "uri", root=root)
    assert list(zip(uris, long, strict=True)) == list(zip(uris, resolved, strict=True))


def frame_of(cell):
    """A frame descriptor's fields by a plain reading of the format, or None."""
    if cell[:9] != b"\x01MRFOEDIV" or len(cell) != 53 + int.from_bytes(cell[9:13], "little"):
        return None
    offset, length, frame = struct.unpack("<3q", cell[-40:-16])
    with contextlib.suppress(UnicodeDecodeError):
        if cell[13:-40].decode().strip() and offset >= 0 and length:
            return offset, length if length > 0 else None, [frame]
    return None


def test_damaged_descriptors_are_read_as_the_format_says():
    rng = random.Random(0)
    sound = [frame_descriptor("/é.video", 5, 9, 2), blob_descriptor("/a", 1, 2), b"\x01"]
    cells = [sound[0], *(damaged(rng.choice(sound), rng) for _ in range(20 * ROUNDS))]
    rows = read(pa.table({"v": cells}), columns={"descriptor": "v"}).to_pylist()
    found = [None if row[PROBLEM] else (row[OFFSET], row[LENGTH], row[FRAME_INDEX]) for row in rows]
    assert found == [frame_of(cell) for cell in cells]
    assert all(row[URI] or row[PROBLEM] for row in rows)
