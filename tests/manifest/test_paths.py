import json
import os
from pathlib import Path

import pytest
from PIL import Image

import raydecode as rd
from raydecode.errors import ManifestError
from raydecode.manifest import discover, open_manifest
from raydecode.manifest.formats import Format
from raydecode.manifest.formats.in_memory import scan_object
from raydecode.manifest.rows import SIZE, URI
from tests.manifest.reading import columns_of, read, requested, tar_of, write
from tests.support import awkward, sound_and_scenes

AWKWARD_NAMES = ["100%.mp4", "a b.mp4", "a#1.mp4", "a%20b.mp4", "a[1].mp4", "été.mp4"]
# Long columns are resolved by another route than short ones.
both_routes = pytest.mark.parametrize("count", [1, 200])


def names(source):
    return [os.path.basename(uri) for uri in requested(source, "uri")]


@both_routes
@pytest.mark.parametrize(
    ("uri", "root", "expected"),
    [
        ("a.mp4", "/data", "/data/a.mp4"),
        (" ./x//a.mp4 ", "/data/", "/data/x/a.mp4"),
        ("../a.mp4", "/data/x", "/data/a.mp4"),
        ("a.mp4", "/", "/a.mp4"),
        ("/b/a.mp4", "s3://bucket", "/b/a.mp4"),
        ("file:///b/a%20b.mp4", "/data", "/b/a b.mp4"),
        ("file:/b/a.mp4", "/data", "/b/a.mp4"),
        ("a%20b#[1].mp4", "/data", "/data/a%20b#[1].mp4"),
        ("x/a #1.mp4", "s3://bucket/", "s3://bucket/x/a #1.mp4"),
        ("../a.mp4", "s3://bucket/x", "s3://bucket/a.mp4"),
        ("s3://bucket/x//./a.mp4", "/data", "s3://bucket/x//./a.mp4"),
        ("x/a #1%.mp4", "http://127.0.0.1/v", "http://127.0.0.1/v/x/a%20%231%25.mp4"),
        ("http://127.0.0.1/a%20b?s=1", "http://127.0.0.1/v", "http://127.0.0.1/a%20b?s=1"),
    ],
)
def test_a_uri_is_resolved_and_output_as_typed(uri, root, expected, count):
    table = read([uri] * count, root=root)
    assert set(table[URI].to_pylist()) == {expected}
    assert set(table["uri"].to_pylist()) == {uri}


@both_routes
def test_a_tilde_is_the_home_folder(count):
    assert requested(["~/a.mp4"] * count, "uri")[0] == os.path.expanduser("~/a.mp4")


def test_a_relative_uri_is_beside_its_own_manifest_file_unless_root_is_given(tmp_path):
    for part in "ab":
        write(tmp_path / part / "m.csv", "uri\nv.mp4\n")
    assert requested(tmp_path, "uri") == [str(tmp_path / part / "v.mp4") for part in "ab"]
    assert requested(tmp_path, "uri", root="/data") == ["/data/v.mp4"] * 2


def test_the_working_folder_is_the_one_in_which_the_manifest_was_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "m.csv", "uri\nv.mp4\n")
    manifests = [open_manifest("m.csv"), open_manifest(["v.mp4"]), open_manifest("m.csv", root=".")]
    monkeypatch.chdir("/")
    for manifest in manifests:
        assert next(manifest.shards[0].read())[URI].to_pylist() == [str(tmp_path / "v.mp4")]


def test_the_parent_of_a_linked_folder_is_its_target_s_parent(tmp_path):
    video = write(tmp_path / "disk/videos/a.mp4")
    write(tmp_path / "disk/lists/m.csv", "uri\n../videos/a.mp4\n")
    (tmp_path / "link").symlink_to(tmp_path / "disk/lists")
    assert video.samefile(requested(tmp_path / "link/m.csv", "uri")[0])


def test_a_folder_gives_its_videos_in_order_with_their_sizes(tmp_path):
    for name in ["b.MP4", "a/z.webm", "_c.mkv", "._b.MP4", ".cache/d.mp4", "notes.txt", "m.csv"]:
        write(tmp_path / name, name)
    table = read(tmp_path)
    expected = ["_c.mkv", "a/z.webm", "b.MP4"]
    assert table["uri"].to_pylist() == [str(tmp_path / name) for name in expected]
    assert table[SIZE].to_pylist() == [len(name) for name in expected]


def test_awkward_names_work_in_a_folder_alone_and_under_a_glob(tmp_path):
    folder = tmp_path / "take [2] #1"
    for name in AWKWARD_NAMES:
        assert names(write(folder / name)) == [name]
    assert names(folder) == names(f"{folder}/*.mp4") == AWKWARD_NAMES


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.mp4", ["a.mp4"]),
        ("**/*.mp4", ["a.mp4", "c.mp4"]),
        ("**", ["a.mp4", "b.avi", "c.mp4"]),
        ("su*", ["c.mp4"]),
        ("[b-z].*", ["b.avi"]),
    ],
)
def test_a_glob_chooses_files_and_folders(tmp_path, pattern, expected):
    for name in ["a.mp4", "b.avi", "sub/c.mp4"]:
        write(tmp_path / name)
    assert names(f"{tmp_path}/{pattern}") == expected


def test_links_are_followed_but_not_in_circles(tmp_path):
    write(tmp_path / "elsewhere/a.mp4")
    folder = write(tmp_path / "videos/b.mp4").parent
    (folder / "a").symlink_to(tmp_path / "elsewhere")
    (folder / "again").symlink_to(folder)
    (folder / "dangling.mp4").symlink_to(tmp_path / "gone")
    assert names(folder) == ["a.mp4", "b.mp4", "dangling.mp4"]


def test_a_name_that_is_not_utf8_does_not_spoil_its_folder(tmp_path):
    write(tmp_path / "a.mp4")
    write(tmp_path / os.fsdecode(b"caf\xe9.mp4"))
    assert names(tmp_path) == ["a.mp4", "caf\\xe9.mp4"]


@pytest.mark.parametrize(
    ("content", "column"),
    [
        (b"\0\0\0\x20ftypisom", "uri"),
        (tar_of({"a.mp4": b"x"}), "name"),
        (b'{"uri": "a.mp4", "label": 1}', "label"),
        (b"uri,label\na.mp4,1", "label"),
    ],
    ids=["video", "tar", "jsonl", "csv"],
)
def test_a_file_without_an_extension_is_known_by_its_content(tmp_path, content, column):
    assert len(columns_of(write(tmp_path / "download", content))[column]) == 1


class JsonArray(Format):
    generic_extensions = (".json",)

    def recognises(self, head):
        return head.lstrip().startswith(b"[")

    def scan(self, files, columns):
        with files[0].open() as stream:
            return scan_object(json.load(stream), columns)


def test_a_format_is_added_by_listing_its_class_and_may_share_an_extension(tmp_path, monkeypatch):
    monkeypatch.setattr(discover, "FORMATS", (JsonArray(), *discover.FORMATS))
    array = write(tmp_path / "a/m.json", '[{"uri": "a.mp4"}]')
    assert names(array) == names(array.parent) == ["a.mp4"]
    assert names(write(tmp_path / "m.json", '{"uri": "b.mp4"}')) == ["b.mp4"]


def test_a_list_may_name_several_tables(tmp_path):
    files = [write(tmp_path / f"{name}.csv", f"uri\n{name}.mp4\n") for name in "ab"]
    assert names(files) == ["a.mp4", "b.mp4"]
    with pytest.raises(ManifestError, match="different formats"):
        open_manifest([*files, write(tmp_path / "c.jsonl", '{"uri": "c.mp4"}')])


@pytest.mark.parametrize(
    ("files", "source", "message"),
    [
        ([], "missing.csv", "missing.csv: no such file or folder"),
        ([], "", "is empty: it holds no videos"),
        (["a.jpg"], "", "is empty: it holds no videos"),
        (["a.avi"], "*.mp4", "is empty: no file matches"),
        (["a.csv", "b.parquet"], "", "tables of different formats"),
        (["a.xlsx"], "a.xlsx", "save it as CSV or Parquet"),
    ],
)
def test_a_path_that_leads_to_no_manifest_says_why(tmp_path, files, source, message):
    for name in files:
        write(tmp_path / name)
    with pytest.raises(ManifestError, match=message):
        open_manifest(tmp_path / source)


def test_an_empty_path_is_not_the_working_folder():
    with pytest.raises(ManifestError, match="path is empty"):
        open_manifest("")


def test_a_pipe_is_refused_without_waiting_on_it(tmp_path):
    os.mkfifo(tmp_path / "m.csv")
    with pytest.raises(ManifestError, match="can't be a pipe"):
        open_manifest(tmp_path / "m.csv")


@pytest.mark.parametrize("extension", ["dav", "MOD", "tod", "insv", "lrv", "360", "wtv"])
def test_a_folder_gives_the_videos_of_cameras_and_recorders(tmp_path, extension):
    write(tmp_path / "b.mp4")
    assert names(write(tmp_path / f"a.{extension}").parent) == [f"a.{extension}", "b.mp4"]


def test_a_recorders_file_is_read_with_the_rest_of_its_folder(tmp_path):
    sound_and_scenes.recorder_folder(tmp_path)
    report = rd.extract(tmp_path / "recorder", tmp_path / "out", sample="uniform:2", num_actors=0)
    assert (report.videos_whole, report.samples) == (2, 4)


@pytest.mark.parametrize("known", [[], ["a.mp4"]])
@pytest.mark.parametrize("store", ["local", "s3"])
def test_a_folder_gives_videos_of_any_name_and_nothing_else(tmp_path, plain, known, store, request):
    videos = [*known, "b.recording", "c.mp4.bak", "d"]
    for name in videos:
        write(tmp_path / name, Path(plain).read_bytes())
    write(tmp_path / "e.mp4.part", Path(plain).read_bytes()[:2000])
    write(tmp_path / "LICENSE", "Some text.")
    write(tmp_path / "features.npy", b"\x93NUMPY\1\0")
    for name in ("a.jpg", "a.thm", "cover"):
        Image.new("RGB", (16, 16)).save(tmp_path / name, "PNG" if name == "cover" else "JPEG")
    Image.new("RGB", (16, 16)).save(tmp_path / "a.webp")
    awkward.ffmpeg("-f lavfi -i sine=d=0.1", tmp_path / "sound.m4a")
    source, options = tmp_path, None
    if store == "s3":
        s3 = request.getfixturevalue("s3")
        source, options = s3.put("videos/", tmp_path), s3.options
    found = requested(source, "uri", storage_options=options)
    assert [*map(os.path.basename, found)] == videos


def test_an_animation_in_a_folder_of_videos_is_a_row_and_a_still_of_its_kind_is_not(
    tmp_path, plain
):
    write(tmp_path / "a.mp4", Path(plain).read_bytes())
    first, second = (Image.new("RGB", (16, 16), color) for color in ("red", "blue"))
    for extension in ("apng", "webp"):
        first.save(tmp_path / f"moving.{extension}", save_all=True, append_images=[second])
        first.save(tmp_path / f"still.{extension}")
    found = requested(tmp_path, "uri")
    assert [*map(os.path.basename, found)] == ["a.mp4", "moving.apng", "moving.webp"]


def test_a_broken_video_among_those_of_its_unknown_extension_is_a_row(tmp_path, plain):
    for name in ("a.rec", "b.rec"):
        write(tmp_path / name, Path(plain).read_bytes())
    write(tmp_path / "c.rec", bytes(100))
    os.mkfifo(tmp_path / "pipe")
    assert names(tmp_path) == names(f"{tmp_path}/*.rec") == ["a.rec", "b.rec", "c.rec"]


def test_a_video_is_not_taken_again_as_the_blob_that_it_links_to(tmp_path, plain):
    (tmp_path / "a.mp4").symlink_to(write(tmp_path / "blobs/0f3a", Path(plain).read_bytes()))
    assert names(tmp_path) == ["a.mp4"]


@pytest.mark.parametrize("name", [".b.mp4", "more.tar", "sub/more.zip"])
def test_a_folder_of_videos_names_what_else_may_hold_videos(tmp_path, caplog, name):
    for each in ("a.mp4", "._a.mp4", ".git/c.mp4", name):
        write(tmp_path / each)
    assert names(tmp_path) == ["a.mp4"]
    (message,) = caplog.messages
    assert f"{name} is left out." in message


def test_a_glob_may_ask_for_hidden_videos(tmp_path):
    assert names(f"{write(tmp_path / '.a.mp4').parent}/.*") == [".a.mp4"]


def test_proxies_and_indexes_among_their_sources_are_no_part_of_the_manifest(tmp_path, plain):
    write(tmp_path / "0.tar", tar_of({"a.mp4": Path(plain).read_bytes()}))
    rd.build_proxies(tmp_path, tmp_path / "proxies", size=32, num_actors=0)
    rd.build_index(tmp_path, tmp_path / "index", num_actors=0)
    assert names(tmp_path) == ["0.tar"]
