"""Zip shards, as the manifest and as its root."""

import itertools
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest

import raydecode as rd
from raydecode.manifest import open_manifest
from raydecode.storage import zip_member
from tests.manifest.reading import columns_of, tar_of, write, zip_of
from tests.support.command import invoke, run
from tests.support.tables import extracted_rows, numbers, pixels

READER = rd.FrameReader(sample=rd.Uniform(8), on_error="keep", backend="pyav")


@pytest.mark.parametrize(("deflated", "streamed", "zip64"), [*itertools.product((0, 1), repeat=3)])
def test_zipped_videos_give_the_frames_and_sound_of_the_unpacked_files(
    awkward_videos, tmp_path, monkeypatch, deflated, streamed, zip64
):
    monkeypatch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 1 if zip64 else 1000)
    monkeypatch.setattr(zip_member, "SMALL_BYTES", 1 if zip64 else 1 << 20)
    paths = [min(awkward_videos.glob(f"h264*.{kind}")) for kind in ("mp4", "mkv", "ts", "avi")]
    members = {f"deep/{path.name}": path.read_bytes() for path in paths}
    data = zip_of(members, deflated=deflated, streamed=streamed, zip64=zip64)
    reader = rd.FrameReader(sample=rd.Uniform(8), audio=8000, on_error="keep")
    found, right = reader.read(write(tmp_path / "a.zip", data)), reader.read(paths)
    assert found["error_kind"].equals(right["error_kind"])
    assert found["error_kind"].null_count >= 24
    for column in ("frame", "audio"):
        np.testing.assert_equal(pixels(found, column), pixels(right, column))


@pytest.mark.parametrize("deflated", [False, True])
def test_sidecars_and_names_are_as_in_a_tar(tmp_path, deflated):
    members = {"a/1.mp4": b"x", "a/1.json": b'{"k": 1}', "a/1.cls": b"7\n", "a/1.txt": b""}
    members |= {"a/": b"", "__MACOSX/a/._1.mp4": b"x", "b\\caf##.mp4": b"y", "b\\caf##.txt": b"hi"}
    data = zip_of(members, deflated=deflated).replace(b"##", "é".encode())
    found = columns_of(write(tmp_path / "a.zip", data))
    assert found["name"] == ["a/1.mp4", "b/café.mp4"]
    assert (found["json"], found["cls"], found["txt"]) == (
        ['{"k": 1}', None],
        [7, None],
        ["", "hi"],
    )


def test_a_range_of_a_stored_members_own_bytes_is_a_video_too(plain, tmp_path):
    video = Path(plain).read_bytes()
    path = write(tmp_path / "a.zip", data := zip_of({"a.mp4": video}))
    row = {"uri": path, "offset": data.index(video), "length": len(video)}
    assert numbers(READER.read([row])) == numbers(READER.read([plain]))


def test_listing_ten_thousand_members_takes_a_few_requests(s3):
    url = s3.put("a.zip", zip_of({f"{n:05d}.mp4": b"x" for n in range(10_000)}))
    assert open_manifest(url, storage_options=s3.options).num_rows == 10_000
    assert s3.proxy.traffic().requests < 10


def test_a_stored_member_on_s3_costs_no_more_bytes_than_from_a_tar(s3, long_video):
    members, costs = {"a.mp4": Path(long_video).read_bytes()}, []
    for name, data in (("a.zip", zip_of(members)), ("a.tar", tar_of(members))):
        s3.proxy.clear()
        reader = rd.FrameReader(sample=rd.Uniform(8), storage_options=s3.options)
        assert len(reader.read(s3.put(name, data))) == 8
        costs.append(s3.proxy.traffic().bytes)
    assert costs[0] <= costs[1] < len(members["a.mp4"]) / 4


def patched(data, signature, at, layout, value):
    data = bytearray(data)
    struct.pack_into(layout, data, data.index(signature) + at, value)
    return bytes(data)


LOCAL, LISTED, END = b"PK\3\4", b"PK\1\2", b"PK\5\6"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: patched(data, LISTED, 8, "<H", 1), "is encrypted"),
        (lambda data: patched(data, END, 4, "<H", 2), "one part of a split zip"),
        (lambda data: b"PK\7\x08" + data[:500], "one part of a split zip"),
        (lambda data: data[:500], "lacks its end"),
        (lambda data: data[500:], "lacks its beginning"),
        (lambda data: data.replace(LISTED, b"????"), "damaged directory"),
        (lambda data: patched(data, LISTED, 20, "<I", 5000), "overlaps"),
        (lambda data: data + data, "members that its directory doesn't list"),
        (lambda data: patched(data, END, 10, "<H", 2), "it lists 1 of 2 members"),
        (lambda data: zip_of({"a/1.jpg": b"x"}), "its archives hold no videos"),
        (lambda data: b"<html>Sign in</html>", "no zip archive"),
    ],
)
def test_a_bad_archive_is_refused_with_its_cause(tmp_path, change, cause):
    with pytest.raises(rd.ManifestError, match=cause):
        open_manifest(write(tmp_path / "a.zip", change(zip_of({"a.mp4": bytes(1000)}))))


@pytest.mark.parametrize(
    ("at", "layout", "value", "kind", "cause"),
    [
        (22, "<I", 3 << 30, "too_large", "the limit is 2,147,483,648"),
        (22, "<I", 100, "damaged", "inflates past its stated 100 bytes"),
        (14, "<I", 1, "damaged", "checksum"),
        (35, "<I", 0xFFFFFFFF, "damaged", "invalid"),
        (0, "<H", 0, "damaged", "no header begins it"),
        (8, "<H", 12, "unreadable", "bzip2"),
    ],
)
def test_a_bad_member_fails_alone(plain, tmp_path, at, layout, value, kind, cause):
    data = zip_of(dict.fromkeys(["a.mp4", "b.mp4"], Path(plain).read_bytes()), deflated=True)
    table = READER.read(write(tmp_path / "a.zip", patched(data, LOCAL, at, layout, value)))
    assert table["error_kind"].to_pylist() == [kind] + [None] * 8
    assert cause in table["error_message"][0].as_py()


def test_a_spoiled_byte_of_a_stored_member_gives_no_pixels_and_no_caption(s3, plain, tmp_path):
    video = Path(plain).read_bytes()
    data = bytearray(zip_of({"a.mp4": video, "b.mp4": video, "b.txt": b"a cat"}))
    data[len(video) // 2] ^= 1
    reader = rd.FrameReader(sample="uniform:1", on_error="keep", storage_options=s3.options)
    for path in (write(tmp_path / "a.zip", bytes(data)), s3.put("a.zip", bytes(data))):
        table = reader.read(path)
        assert table["error_kind"].to_pylist() == ["damaged", None]
        assert "checksum" in table["error_message"][0].as_py()
    with pytest.raises(rd.ManifestError, match="checksum"):
        READER.read(write(tmp_path / "b.zip", bytes(data).replace(b"a cat", b"a bat")))


@pytest.mark.parametrize(("suffix", "pack"), [("zip", zip_of), ("tar", tar_of)])
def test_a_tables_names_are_looked_up_in_the_archives_of_root(plain, tmp_path, suffix, pack):
    video, other = Path(plain).read_bytes(), b"no video"
    write(tmp_path / f"1.{suffix}", pack({"mnt/long/a.mp4": video, "x/b.mp4": other}))
    write(tmp_path / f"2.{suffix}", pack({"y/b.mp4": video, "c.mp4": video, "z/c.mp4": other}))
    names = ["a.mp4", " long\\a.mp4", "./y/b.mp4", "/c.mp4", "x/b.mp4", "ong/a.mp4", ""]
    write(tmp_path / "a.csv", "\n".join(["video,n", *(f"{name},1" for name in names)]))
    options = {"root": tmp_path / f"*.{suffix}", "columns": {"uri": "video"}}
    table = rd.FrameReader(sample="uniform:1", on_error="keep", **options).read(tmp_path / "a.csv")
    assert numbers(table) == [50] * 4 + [None] * 3
    assert table["error_kind"].to_pylist()[4:] == ["not_a_video", "invalid_row", "invalid_row"]
    assert "ong/a.mp4 is in none of" in table["error_message"][5].as_py()

    catalog = rd.catalog(tmp_path / "a.csv", num_actors=0, **options)[:4]
    for given in ({}, options):
        assert numbers(rd.FrameReader(sample="uniform:1", **given).read(catalog)) == [50] * 4
    both = rf"/x/b.mp4 in \S+1.{suffix} and as /y/b.mp4 in \S+2.{suffix}"
    with pytest.raises(rd.ManifestError, match=both):
        open_manifest(["b.mp4"], root=options["root"])


def test_a_run_is_not_resumed_once_its_archive_holds_the_videos_elsewhere(plain, tmp_path):
    video, root = Path(plain).read_bytes(), tmp_path / "a.zip"
    options = {"root": root, "sample": "uniform:1", "num_actors": 0}
    write(root, zip_of({"a.mp4": video, "b.mp4": video}))
    rd.extract(["a.mp4"], tmp_path / "out", **options)
    write(root, zip_of({"b.mp4": video, "a.mp4": video}))
    with pytest.raises(rd.RunError, match="the manifest changed"):
        rd.extract(["a.mp4"], tmp_path / "out", **options)
    assert rd.extract(["a.mp4", "b.mp4"], tmp_path / "out", append=True, **options).samples == 2


def test_a_sidecar_with_a_damaged_header_is_no_caption(tmp_path):
    data = patched(zip_of({"a.txt": b"a cat", "a.mp4": b"x"}), LOCAL, 0, "<H", 0)
    with pytest.raises(rd.ManifestError, match="the sidecar at byte 0"):
        READER.read(write(tmp_path / "a.zip", data))


def test_many_sidecars_on_s3_stay_with_their_videos(s3):
    s3.put(
        "a.zip", zip_of({f"{n}.{x}": str(n).encode() for n in range(40) for x in ("mp4", "txt")})
    )
    manifest = open_manifest(s3.url("a.zip"), storage_options=s3.options)
    assert next(manifest.shards[0].read())["txt"].to_pylist() == [*map(str, range(40))]


def test_accents_match_and_a_catalog_that_begins_with_a_missing_name_is_read(plain, tmp_path):
    root = write(tmp_path / "a.zip", zip_of({"cafe\u0301.mp4": Path(plain).read_bytes()}))
    catalog = rd.catalog(["gone.mp4", "caf\xe9.mp4"], root=root, num_actors=0)
    reader = rd.FrameReader(sample="uniform:1", on_error="keep", root=root)
    assert numbers(reader.read(catalog)) == [None, 50]


def test_a_preview_draws_from_every_archive(plain, tmp_path):
    for name in "ab":
        write(tmp_path / f"{name}.zip", zip_of({f"{name}.mp4": Path(plain).read_bytes()}))
    said = invoke("preview", tmp_path / "*.zip", tmp_path / "a.png", "--sample", "uniform:2")
    assert "Drew 4 pictures" in said


def test_probe_takes_a_member_of_an_archive_by_its_range(plain, tmp_path):
    path = write(tmp_path / "a.zip", zip_of({"a.mp4": Path(plain).read_bytes()}))
    assert "`raydecode catalog` describes its videos" in run("probe", path).stderr
    [row] = rd.catalog(path, num_actors=0).to_pylist()
    assert "100" in invoke("probe", path, "--offset", row["offset"], "--length", row["length"])


def test_a_template_takes_any_video_extension_in_an_archive(plain, tmp_path):
    video = Path(plain).read_bytes()
    members = {"x/a.MKV": video, "x/a.json": b"{}", "b.mp4": video, "b.webm": video, "c.txt": b"c"}
    root = write(tmp_path / "a.zip", zip_of(members))
    reader = rd.FrameReader(sample="uniform:1", uri_template="{id}.*", root=root, on_error="keep")
    assert numbers(reader.read({"id": ["a", "x/a", "c"]})) == [50, 50, None]
    with pytest.raises(rd.ManifestError, match=r"two places, as /b.mp4 .* /b.webm"):
        reader.read({"id": ["b"]})


def test_a_zip_in_a_table_of_videos_is_called_a_zip(tmp_path):
    path = write(tmp_path / "a.zip", zip_of({"a.txt": b"a"}))
    with pytest.raises(rd.VideoError, match="a zip archive, which can be the manifest"):
        rd.FrameReader().read([{"uri": str(path)}])


@pytest.mark.parametrize("span", [{}, {"start": 1}])
def test_rows_keep_their_ids_and_samples_as_their_archives_come_and_go(plain, tmp_path, span):
    video, out = Path(plain).read_bytes(), tmp_path / "out"
    rows = [{"uri": f"{name}.mp4", **span} for name in "abc"]
    options = {"root": tmp_path / "*.zip", "sample": "uniform:1", "num_actors": 0, "append": True}

    def appended(present, **more):
        for name in "abc":
            if name not in present:
                (tmp_path / f"{name}.zip").unlink(missing_ok=True)
            elif not (tmp_path / f"{name}.zip").exists():
                write(tmp_path / f"{name}.zip", zip_of({f"{name}.mp4": video}))
        report = rd.extract(rows, out, **options, **more)
        found = [(row["row_id"], row["uri"][0]) for row in extracted_rows(out)]
        return found, report.errors, report.rows_added or 0

    everything = [*enumerate("abc")]
    assert appended("a")[:2] == (everything[:1], 2)
    assert appended("c") == (everything[::2], 1, 0)
    assert rd.extract(rows, out, **options | {"append": False}, retry_errors=True).samples == 2
    assert appended("ab") == (everything, 0, 0)
    assert appended("b", prune=True) == (everything[1:2], 2, 0)
    assert appended("abc") == (everything, 0, 0)


def test_a_time_in_another_spelling_asks_for_the_same_samples(plain, tmp_path):
    root = write(tmp_path / "a.zip", zip_of({"a.mp4": Path(plain).read_bytes()}))
    options = {"root": root, "sample": "uniform:1", "num_actors": 0, "append": True}
    for start in ("0:01", "00:00:01.000"):
        rd.extract([{"uri": "a.mp4", "start": start}], tmp_path / "out", **options)
    assert [row["start"] for row in extracted_rows(tmp_path / "out")] == [start]


def unless_stopped(frames, rows, flag):
    if Path(flag).exists():
        raise KeyboardInterrupt
    return frames


def test_an_unfinished_row_is_not_read_where_another_member_now_lies(plain, tmp_path):
    video, root, flag = Path(plain).read_bytes(), tmp_path / "a.zip", tmp_path / "stop"
    options = {"root": root, "sample": "uniform:1", "num_actors": 0, "append": True}
    options |= {"transform": unless_stopped, "transform_kwargs": {"flag": str(flag)}}
    write(root, zip_of({"a.mp4": video}))
    flag.touch()
    with pytest.raises(KeyboardInterrupt):
        rd.extract(["a.mp4", "c.mp4"], tmp_path / "out", **options)
    flag.unlink()
    write(root, zip_of({"c.mp4": video}))
    assert rd.extract(["a.mp4", "c.mp4"], tmp_path / "out", **options).errors == 1
    assert [row["uri"] for row in extracted_rows(tmp_path / "out")] == ["c.mp4"]


def test_an_append_tells_of_no_video_where_only_a_row_without_one_differs(plain, tmp_path, caplog):
    root = write(tmp_path / "a.zip", zip_of({"a.mp4": Path(plain).read_bytes()}))
    options = {"root": root, "sample": "uniform:1", "num_actors": 0, "append": True}
    for label in ("cat", "dog"):
        rows = [{"uri": "a.mp4", "label": "cow"}, {"uri": "b.mp4", "label": label}]
        report = rd.extract(rows, tmp_path / "out", **options)
    assert report.rows_changed == 1
    assert "videos have" not in caplog.text
