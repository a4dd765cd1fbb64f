import gzip
import io
import random

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raydecode.errors import ManifestError, OptionError, StorageError
from raydecode.manifest import open_manifest
from raydecode.manifest.fingerprint import identify
from raydecode.manifest.rows import LENGTH, OFFSET, SIZE, URI
from tests.manifest.reading import read, requested, table_of, tar_of

CSV = "uri,frame_index\n" + "".join(f"clips/a #1%.mp4,{n}\n" for n in range(30))
JSONL = "".join(f'{{"uri": "clips/a #1%.mp4", "frame_index": {n}}}\n' for n in range(30))


def parquet_of(**columns):
    sink = io.BytesIO()
    pq.write_table(pa.table(columns), sink)
    return sink.getvalue()


TABLES = {
    "m.csv": CSV.encode("utf-16"),
    "m.csv.gz": gzip.compress(CSV.encode()),
    "m.jsonl": JSONL.encode(),
    "m.parquet": parquet_of(uri=["clips/a #1%.mp4"] * 30, frame_index=list(range(30))),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_on_s3_names_the_videos_beside_it(s3, small_shards, name):
    manifest = open_manifest(s3.put(f"set [1]/{name}", TABLES[name]), storage_options=s3.options)
    table = table_of(manifest)
    assert table["frame_index"].to_pylist() == list(range(30))
    assert set(table[URI].to_pylist()) == {s3.url("set [1]/clips/a #1%.mp4")}
    assert (len(manifest.shards) == 1) == name.endswith(".gz")
    assert manifest.local_paths == ()


@pytest.mark.parametrize("name", TABLES)
def test_a_table_on_the_web_names_the_videos_beside_it(web, small_shards, name):
    table = read(web.put(name, TABLES[name]) + "?signature=a/b")
    assert table["frame_index"].to_pylist() == list(range(30))
    assert set(table[URI].to_pylist()) == {web.url("clips/a #1%.mp4")}


def test_videos_on_s3_are_listed_with_their_sizes(s3):
    keys = ["v/a [1] é#%.mp4", "v/sub/b.mkv"]
    for key in [*keys, "v/.hidden/c.mp4", "v/sub/", "v/notes.txt", "v2/d.mp4"]:
        s3.put(key, key.encode())
    for source, expected in {
        "v": keys,
        "v/": keys,
        "v/**": keys,
        "v/*.mp4": keys[:1],
        "v/su*": keys[1:],
        keys[0]: keys[:1],
        "": [*keys, "v2/d.mp4"],
    }.items():
        table = read(s3.url(source), storage_options=s3.options)
        assert table[URI].to_pylist() == [s3.url(key) for key in expected], source
        assert table[SIZE].to_pylist() == [len(key.encode()) for key in expected]


def test_a_folder_of_tables_on_s3_is_one_manifest(s3):
    for number in range(3):
        s3.put(f"m/fold={number}/part.parquet", parquet_of(uri=[f"/{number}.mp4"]))
    s3.put("m/_SUCCESS", b"")
    table = read(s3.url("m/"), storage_options=s3.options)
    assert table.select(["uri", "fold"]).to_pylist() == [
        {"uri": f"/{number}.mp4", "fold": number} for number in range(3)
    ]


def test_tar_shards_on_s3_are_read_without_their_videos(s3):
    video = random.Random(0).randbytes(500_000)
    shard = tar_of({"a.mp4": video, "a.txt": b"first", "b.mp4": video, "b.txt": b"second"})
    for number in range(3):
        s3.put(f"s-{number}.tar", shard)
    table = read(s3.url("s-{1..2}.tar"), storage_options=s3.options)
    assert table[URI].to_pylist() == [s3.url(f"s-{number}.tar") for number in (1, 1, 2, 2)]
    assert table["txt"].to_pylist() == ["first", "second"] * 2
    assert all(shard[row[OFFSET] :][: row[LENGTH]] == video for row in table.to_pylist())
    assert 0 < s3.proxy.traffic().bytes < len(shard) / 10


def test_tar_shards_on_the_web_are_named_by_a_range(web):
    for number in range(2):
        web.put(f"s-{number}.tar", tar_of({f"{number}.mp4": b"x"}))
    assert read(web.url() + "s-{0..1}.tar")["name"].to_pylist() == ["0.mp4", "1.mp4"]


def test_a_video_s_url_is_a_manifest_and_costs_no_request(web):
    url = web.url("watch") + "?v=1"
    assert requested(url, "uri") == [url]
    assert web.proxy.traffic().requests == 0


def test_the_fingerprint_of_a_table_on_s3_follows_its_etag(s3):
    def fingerprint(content):
        manifest = open_manifest(s3.put("m.csv", content), storage_options=s3.options)
        assert not manifest.sample_urls[1:]  # A job reads these in any case.
        s3.proxy.clear()
        return identify(manifest).fingerprint

    assert fingerprint(b"uri\na") == fingerprint(b"uri\na") != fingerprint(b"uri\nb")
    assert s3.proxy.traffic().requests == 0


@pytest.mark.parametrize(
    ("key", "message"),
    [("m.csv", "no such file"), ("*.csv", "is empty"), ("", "is empty"), ("{0..1}.tar", "/0.tar")],
)
def test_what_is_missing_on_s3_is_a_manifest_error(s3, key, message):
    with pytest.raises(ManifestError, match=message):
        open_manifest(s3.url(key), storage_options=s3.options)


@pytest.mark.parametrize("fault", ["short", "cut", "throttle", "ignore_range"])
@pytest.mark.parametrize("name", ["m.csv.gz", "m.parquet", "s.tar"])
@pytest.mark.parametrize("store", ["s3", "web"])
def test_a_fault_at_any_request_leaves_a_manifest_whole(request, store, name, fault):
    server = request.getfixturevalue(store)
    members = {"a.mp4": b"x" * 9000, "a.txt": b"word " * 2000, "a.cls": b"7", "b.mp4": b"y"}
    url = server.put(name, TABLES.get(name) or tar_of(members))
    options = server.options if store == "s3" else None
    server.proxy.clear()
    whole = read(url, storage_options=options)
    reads = [entry for entry in server.proxy.traffic().log if entry[0] == "GET"]
    for after in range(sum(entry[1].endswith(name) for entry in reads)):
        server.proxy.reset()
        server.proxy.fail(fault, times=1, after=after, path=name, method="GET")
        assert read(url, storage_options=options).equals(whole)
    assert server.proxy.traffic().faults == 1


def test_a_token_with_a_line_break_is_refused_at_once(web):
    url = web.put("m.csv", CSV.encode())
    with pytest.raises(OptionError, match="Authorization has a line break") as caught:
        open_manifest(url, storage_options={"headers": {"Authorization": "Bearer SECRET\n"}})
    assert "SECRET" not in str(caught.value)


def test_a_failing_server_is_not_taken_for_a_missing_manifest(web, monkeypatch):
    monkeypatch.setenv("RAYDECODE_STORAGE_PATIENCE", "0.1")
    url = web.put("m.csv", CSV.encode())
    web.proxy.outage()
    with pytest.raises(StorageError) as caught:
        open_manifest(url + "?signature=SECRET")
    assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize("name", ["missing.csv", "missing.parquet", "bad.csv", "bad.parquet", "/"])
def test_errors_leave_out_a_url_s_signature(web, name):
    for bad in ("bad.csv", "bad.parquet"):
        web.put(bad, b"uri,end\nhttp://127.0.0.1/a.mp4?signature=SECRET,1,2\n")
    with pytest.raises(ManifestError) as caught:
        open_manifest(web.url(name) + "?signature=SECRET")
    assert name in str(caught.value)
    assert "SECRET" not in str(caught.value)


def test_a_manifest_s_repr_leaves_out_credentials(s3):
    manifest = open_manifest(s3.put("m.csv", CSV.encode()), storage_options=s3.options)
    assert s3.options["secret"] not in repr(manifest)


def test_any_fsspec_store_can_hold_a_manifest(tmp_path):
    folder = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").pipe(f"{folder}/lists/m.csv", b"uri\n../a.mp4\n")
    assert requested(folder, "uri") == [f"{folder}/a.mp4"]
