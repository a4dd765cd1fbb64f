import json
import shutil

import pyarrow.parquet as pq
import pytest

import raydecode as rd
from raydecode.storage import VideoRef
from raydecode.storage.folder import Folder
from raydecode.stores import index_store, key_directory
from raydecode.stores.index_store import StoredIndexes
from tests.support.tables import numbers


def test_an_index_changes_no_frame_and_saves_the_counting(awkward_videos, tmp_path, ray_cluster):
    report = rd.build_index(awkward_videos, tmp_path, backend="pyav")
    assert (report.videos, report.errors, report.errors_by_kind["empty_file"]) == (46, 5, 1)
    assert len(pq.read_table(tmp_path)) == 41
    options = {"sample": "uniform:3", "size": (32, 32), "backend": "pyav", "on_error": "skip"}
    bare, indexed = rd.FrameReader(**options), rd.FrameReader(index=tmp_path, **options)
    assert indexed.read(awkward_videos) == bare.read(awkward_videos)
    assert indexed.stats.index_hits == 41
    assert indexed.stats.packets < bare.stats.packets * 0.75


def test_on_s3_a_stale_entry_is_never_used_and_a_rebuild_does_only_what_is_new(
    awkward_videos, plain, s3
):
    uris = [s3.put(f"videos/{number}.mp4", plain) for number in range(4)]
    options = {"storage_options": s3.options, "backend": "pyav"}
    rd.build_index(uris[:3], s3.url("index"), num_actors=0, **options)
    s3.put("videos/0.mp4", awkward_videos / "h264_cut_copy.mp4")

    def read():
        reader = rd.FrameReader(index=s3.url("index"), **options)
        table = reader.read({"uri": uris, "frame_index": [0] * 4})
        return numbers(table), reader.stats.index_hits, reader.stats.stale_indexes

    assert read() == ([15, 0, 0, 0], 2, 1)
    # An interrupted build leaves parts and no directory.
    s3.delete("index/_index.json")
    stats = rd.build_index(uris, s3.url("index"), num_actors=0, **options).stats
    assert (stats.index_hits, stats.stale_indexes) == (2, 1)
    assert read() == ([15, 0, 0, 0], 4, 0)


@pytest.fixture
def many(tmp_path, monkeypatch):
    """An index of 300 made-up entries, in many parts and shards."""
    monkeypatch.setattr(index_store, "PART_BYTES", 2000)
    monkeypatch.setattr(key_directory, "KEYS_PER_SHARD", 50)
    videos = [VideoRef("pack", 10 * number, 10) for number in range(300)]
    folder = Folder(tmp_path / "index", None)
    index_store.write_parts(
        folder, [{"key": index_store.key_of(v), "offset": v.offset} for v in videos]
    )
    assert index_store.update_directory(folder) == 300
    return videos, folder


def test_a_lookup_loads_one_shard_and_one_part(many, monkeypatch):
    videos, folder = many
    stored, read = StoredIndexes(folder), []
    monkeypatch.setattr(folder, "read", lambda name: read.append(name) or Folder.read(folder, name))
    assert stored.search(videos[123]).result()["offset"] == 1230
    assert len(read) == 2
    assert all(stored.search(video).result()["offset"] == video.offset for video in videos)
    assert stored.search(VideoRef("pack", 5, 10)).result() is None


def test_parts_never_evict_the_directory(many, monkeypatch):
    videos, folder = many
    monkeypatch.setattr(index_store, "CACHED_PARTS", 2)
    stored, read = StoredIndexes(folder), []
    monkeypatch.setattr(folder, "read", lambda name: read.append(name) or Folder.read(folder, name))
    assert all(stored.search(video).result()["offset"] == video.offset for video in videos * 2)
    shards = [name for name in read if name.startswith("_keys")]
    assert len(shards) == len(set(shards)) == 6
    assert len(read) > len(set(read))


def test_a_damaged_part_costs_only_speed(many, tmp_path, caplog):
    videos, folder = many
    min((tmp_path / "index").glob("*.parquet")).write_bytes(b"junk")
    assert StoredIndexes(folder).search(videos[0]).result() is None
    assert "is damaged" in caplog.text


def test_an_entry_that_cant_be_used_is_no_hit_and_is_built_again(plain, tmp_path):
    def hits():
        reader = rd.FrameReader(index=tmp_path, backend="pyav")
        assert reader.probe(plain).num_frames == 100
        return reader.stats.index_hits

    rd.build_index([plain], tmp_path, backend="pyav", num_actors=0)
    (part,) = tmp_path.glob("*.parquet")
    pq.write_table(pq.read_table(part).drop_columns("packet_dts"), part)
    assert hits() == 0
    rd.build_index([plain], tmp_path, backend="pyav", num_actors=0)
    assert hits() == 1


def test_a_newer_part_is_refused_and_kept(many, tmp_path):
    videos, folder = many
    part = min((tmp_path / "index").glob("*.parquet"))
    stamp = {"raydecode.format": "raydecode-index", "raydecode.version": "2"}
    pq.write_table(pq.read_table(part).replace_schema_metadata(stamp), part)
    with pytest.raises(rd.RunError, match="format version 2"):
        StoredIndexes(folder).search(videos[0]).result()
    (tmp_path / "index/_index.json").unlink()
    with pytest.raises(rd.RunError, match="format version 2"):
        index_store.update_directory(folder)
    assert part.exists()


def test_a_missing_or_newer_index_is_refused(many, tmp_path):
    record = tmp_path / "index/_index.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"version": 2}))
    with pytest.raises(rd.RunError, match="format version 2"):
        rd.FrameReader(index=record.parent)
    shutil.rmtree(record.parent)
    with pytest.raises(rd.RunError, match="holds no index"):
        rd.read_frames(["a.mp4"], index=record.parent)


def test_a_url_that_is_signed_again_keeps_its_key():
    def key(query):
        return index_store.key_of(VideoRef(f"https://example.invalid/get?{query}"))

    assert key("id=1&X-Amz-Date=1&X-Amz-Signature=a") == key("id=1&X-Amz-Date=2&X-Amz-Signature=b")
    assert key("sku=1&sig=a") != key("sku=2&sig=a")
    for name in ("id", "sku", "st", "token"):
        assert key(f"{name}=1") != key(f"{name}=2")
