"""A damaged folder of proxies costs speed or is named, and building deletes only our own files."""

import json
import random
import shutil
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydecode as rd
from raydecode.stores import key_directory
from raydecode.stores.proxies import store
from raydecode.video import synthetic
from tests.support.tables import pixels

OPTIONS = {"size": (28, 28), "backend": "pyav"}


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "a.mp4").write_bytes(synthetic.encoded("libx264", 12, (48, 80)))
    return path


def build(videos, folder):
    return rd.build_proxies(videos, folder, size=32, num_actors=0)


def read(source, proxies=None):
    with rd.FrameReader(proxies=proxies, **OPTIONS) as reader:
        return np.array(pixels(reader.read([source])))


def spans_of(path):
    """The parts of a file in which a flip could matter."""
    if path.suffix != ".tar":
        return [range(path.stat().st_size)]
    with tarfile.open(path) as tar:
        return [range(each.offset_data, each.offset_data + each.size) for each in tar]


@pytest.mark.parametrize("segment_frames", [320, 8])
@pytest.mark.parametrize("pattern", ["*.tar", "_keys/*", "_proxies.json"])
def test_a_flipped_bit_gives_right_pixels_or_an_error_that_names_the_proxies(
    source, tmp_path, monkeypatch, caplog, pattern, segment_frames
):
    monkeypatch.setattr(store, "SEGMENT_FRAMES", segment_frames)
    build([source], folder := tmp_path / "proxies")
    near, exact, (path,) = read(source, folder), read(source), folder.glob(pattern)
    assert (near != exact).any(axis=(1, 2, 3)).all()
    sound, draw, noticed = path.read_bytes(), random.Random(0), 0
    for at in [draw.choice(span) for span in draw.choices(spans_of(path), k=40)]:
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 1 << draw.randrange(8)]) + sound[at + 1 :])
        caplog.clear()
        try:
            found = read(source, folder)
        except rd.RunError as error:
            message = str(error)
        else:
            is_near, is_exact = ((found == each).all(axis=(1, 2, 3)) for each in (near, exact))
            assert (is_near | is_exact).all(), at
            if is_near.all():
                continue
            message = caplog.text
        assert f"{folder}/{path.relative_to(folder)}" in message, at
        noticed += 1
    assert noticed >= 10


@pytest.mark.parametrize("patterns", [["_keys/*"], ["_keys/*", "proxies-*.parquet"]])
def test_building_again_mends_a_damaged_directory_or_table(source, tmp_path, patterns):
    build([source], folder := tmp_path / "proxies")
    near = read(source, folder)
    for path in (path for pattern in patterns for path in folder.glob(pattern)):
        data = bytearray(path.read_bytes())
        data[40] ^= 4
        path.write_bytes(data)
    assert build([source], folder).stats.frames == (12 if len(patterns) > 1 else 0)
    np.testing.assert_array_equal(read(source, folder), near)


def test_a_lost_shard_of_the_directory_costs_no_proxy(source, tmp_path, monkeypatch):
    monkeypatch.setattr(key_directory, "KEYS_PER_SHARD", 1)
    videos = [shutil.copy(source, tmp_path / f"{n}.mp4") for n in range(6)]
    build(videos, folder := tmp_path / "proxies")
    max(folder.glob("_keys/*"), key=lambda path: pq.read_metadata(path).num_rows).unlink()
    assert build(videos, folder).stats.proxy_hits == 6


@pytest.mark.parametrize("kind", ["proxies", "index"])
def test_a_users_files_stay_whatever_they_are_called(source, tmp_path, kind):
    make = build if kind == "proxies" else lambda *both: rd.build_index(*both, num_actors=0)
    make([source], folder := tmp_path / kind)
    ours = {*folder.glob(f"{kind}-*")}
    endings = ["a.tar", "b.parquet", "c.parquet", "c.tar", "d.parquet"]
    theirs = [folder / f"{kind}-{0:020}-0000000{ending}" for ending in endings]
    theirs += [folder / "_keys/mine.parquet", tmp_path / "outside.parquet"]
    for path in theirs:
        path.write_text("mine")
    pq.write_table(pa.table({"key": pa.array([], pa.binary(16))}), theirs[4])
    record = json.loads((folder / f"_{kind}.json").read_text())
    del record["checksum"]
    record["directory"].append("../outside.parquet")
    (folder / f"_{kind}.json").write_text(json.dumps(record))
    source.write_bytes(synthetic.encoded("libx264", 10, (48, 80)))
    make([source], folder)
    assert [path for path in theirs if not path.exists()] == []
    assert [path for path in ours if path.exists()] == []
