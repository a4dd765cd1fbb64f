import os
import tarfile
from pathlib import Path

import pytest

from raydecode.errors import ManifestError
from raydecode.manifest import open_manifest
from raydecode.manifest.rows import LENGTH, OFFSET, URI
from tests.manifest.reading import columns_of, read, requested, tar_of, write


def contents(source):
    """The bytes that each row's range holds, by the member's name."""
    return {
        row["name"]: Path(row[URI]).read_bytes()[row[OFFSET] :][: row[LENGTH]]
        for row in read(source).to_pylist()
    }


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_each_video_member_is_a_row_with_its_byte_range(tmp_path, form):
    videos = {"b.mp4": b"b" * 700, "é" * 60 + "/a #1.WEBM": b"a" * 512}
    others = {"b.jpg": b"x", "._b.mp4": b"x", "README": b"x"}
    path = write(tmp_path / "s.tar", tar_of({**others, **videos}, format=form))
    assert contents(path) == videos
    assert open_manifest(path).schema.names == ["uri", "offset", "length", "name"]


def test_sidecars_join_their_videos_wherever_they_lie(tmp_path):
    members = {
        "./1.json": b'{"id": "007"}',
        "./1.left.mp4": b"x",
        "./1.right.mp4": b"x",
        "./2.5.mp4": b"x",
        "./2.5.TXT": "café\n".encode(),
        "./2.6.txt": b"another's",
        "./1.cls": b"7\n",
    }
    found = columns_of(write(tmp_path / "s.tar", tar_of(members)))
    assert found["name"] == ["1.left.mp4", "1.right.mp4", "2.5.mp4"]
    assert found["json"] == ['{"id": "007"}', '{"id": "007"}', None]
    assert found["txt"] == [None, None, "café\n"]
    assert found["cls"] == [7, 7, None]


def test_shards_agree_on_their_sidecars_and_the_type_of_a_class(tmp_path):
    write(tmp_path / "0.tar", tar_of({"a.mp4": b"x", "a.cls": b"7"}))
    write(tmp_path / "1.tar", tar_of({"b.mp4": b"x", "b.cls": b"007", "b.txt": b"hi"}))
    write(tmp_path / "2.tar", tar_of({}))
    found = columns_of(tmp_path)
    assert (found["cls"], found["txt"]) == (["7", "007"], [None, "hi"])


def test_a_numbered_range_names_shards_that_must_all_exist(tmp_path):
    for number in range(8, 12):
        write(tmp_path / f"s-{number:03}.tar", tar_of({f"{number}.mp4": b"x"}))
    assert list(contents(f"{tmp_path}/s-{{009..010}}.tar")) == ["9.mp4", "10.mp4"]
    with pytest.raises(ManifestError, match=r"s-012.tar: no such file"):
        open_manifest(f"{tmp_path}/s-{{009..012}}.tar")


def test_a_hard_link_names_the_same_bytes_again(tmp_path):
    os.link(write(tmp_path / "v/a.mp4", b"video"), tmp_path / "v/b.mp4")
    with tarfile.open(tmp_path / "s.tar", "w") as archive:
        archive.add(tmp_path / "v", "v")
    assert contents(tmp_path / "s.tar") == {"v/a.mp4": b"video", "v/b.mp4": b"video"}


def test_a_symbolic_link_gives_its_target_or_fails_its_row(tmp_path, plain, caplog):
    write(tmp_path / "v/z/blob", video := Path(plain).read_bytes())
    write(tmp_path / "v/z/label", "7")
    links = {"a.mp4": "z/blob", "a.cls": "z/label", "b.mp4": "../v/a.mp4", "c.mp4": "/else/c.mp4"}
    for name, target in (links | {"d.mp4": "d.mp4"}).items():
        (tmp_path / "v" / name).symlink_to(target)
    with tarfile.open(path := tmp_path / "s.tar", "w") as archive:
        archive.add(tmp_path / "v", "./v")
    found = contents(path)
    assert [*found] == ["v/a.mp4", "v/b.mp4", "v/c.mp4", "v/d.mp4"]
    assert found["v/a.mp4"] == found["v/b.mp4"] == video
    assert columns_of(path)["cls"] == [7, None, None, None]
    assert [bool(problem) for problem in requested(path, "problem")] == [False, False, True, True]
    assert "a link to 2 of its videos, such as 'v/c.mp4'" in caplog.text


def test_a_video_member_may_have_any_extension(tmp_path, plain):
    video = Path(plain).read_bytes()
    members = {"1.mp4": video, "2.video": video, "2.cls": b"7", "2.npy": b"\x93NUMPY", "3": video}
    found = columns_of(write(tmp_path / "s.tar", tar_of(members | {"README": b"Some text."})))
    assert (found["name"], found["cls"]) == (["1.mp4", "2.video", "3"], [None, 7, None])


def test_an_empty_member_fails_only_its_row(tmp_path):
    path = write(tmp_path / "s.tar", tar_of({"a.mp4": b"", "b.mp4": b"x"}))
    assert [bool(problem) for problem in requested(path, "problem")] == [True, False]


@pytest.mark.parametrize(
    ("name", "mode"), [("s.tar.gz", "w:gz"), ("s.tar", "w:gz"), ("s.tar", "w:xz"), ("s", "w:bz2")]
)
def test_a_compressed_archive_is_told_why_it_cannot_be_used(tmp_path, name, mode):
    with pytest.raises(ManifestError, match=r"compressed archive .* no byte range"):
        open_manifest(write(tmp_path / name, tar_of({"a.mp4": b"x"}, mode=mode)))


WHOLE = tar_of({"a.mp4": b"a" * 1024, "b.mp4": b"b" * 1024})


@pytest.mark.parametrize(
    "content",
    [b"", WHOLE[:1000], WHOLE[:1600], WHOLE[:1536] + b"?" * 8 + WHOLE[1544:]],
    ids=["no bytes", "cut in a video", "cut in a header", "damaged header"],
)
def test_a_damaged_archive_does_not_lose_videos_silently(tmp_path, content):
    with pytest.raises(ManifestError, match=r"s.tar is not a whole tar archive"):
        open_manifest(write(tmp_path / "s.tar", content))


@pytest.mark.parametrize("size", [2**60, 2**80])
def test_a_header_of_absurd_size_is_refused(tmp_path, size):
    header = tarfile.TarInfo("name")
    header.type, header.size = tarfile.GNUTYPE_LONGNAME, size
    with pytest.raises(ManifestError, match="is not a whole tar archive"):
        open_manifest(write(tmp_path / "s.tar", header.tobuf(tarfile.GNU_FORMAT)))


def test_archives_joined_end_to_end_give_all_their_videos(tmp_path):
    joined = tar_of({"a.mp4": b"one"}) + tar_of({"b.mp4": b"two"})
    assert contents(write(tmp_path / "s.tar", joined)) == {"a.mp4": b"one", "b.mp4": b"two"}


def appended(*archives):
    """As ``tar -A`` joins them: with no end mark in between."""
    return b"".join(each[: -(-len(each.rstrip(b"\0")) // 512) * 512] for each in archives)


@pytest.mark.parametrize("join", [lambda *parts: b"".join(parts), appended], ids=["cat", "tar -A"])
def test_videos_of_one_name_in_joined_archives_keep_their_own_sidecars(tmp_path, join):
    first = tar_of({"000.mp4": b"x", "000.cls": b"1", "000.txt": b"one"})
    second = tar_of({"000.txt": b"two", "000.cls": b"2", "000.mp4": b"y"})
    found = columns_of(write(tmp_path / "s.tar", join(first, second) + bytes(1024)))
    assert (found["cls"], found["txt"]) == ([1, 2], ["one", "two"])


def test_a_sidecar_that_is_not_utf8_loses_no_byte(tmp_path):
    path = write(tmp_path / "s.tar", tar_of({"0.mp4": b"x", "0.txt": b"caf\xe9"}))
    assert columns_of(path)["txt"] == ["caf\\xe9"]


def test_a_video_takes_no_sidecar_from_its_namesake(tmp_path):
    first, second = tar_of({"0.mp4": b"x"}), tar_of({"0.mp4": b"y", "0.cls": b"2"})
    assert columns_of(write(tmp_path / "s.tar", first + second))["cls"] == [None, 2]
    with pytest.raises(ManifestError, match=r"2 videos named '0.mp4', but 1 of '0.cls'"):
        open_manifest(write(tmp_path / "s.tar", appended(first, second) + bytes(1024)))


def test_sidecars_may_be_joined_on_in_an_archive_of_their_own(tmp_path):
    joined = tar_of({"0.mp4": b"x"}) + tar_of({"0.cls": b"7"})
    assert columns_of(write(tmp_path / "s.tar", joined))["cls"] == [7]


def test_an_archive_without_videos_is_empty(tmp_path):
    with pytest.raises(ManifestError, match="is empty"):
        open_manifest(write(tmp_path / "s.tar", tar_of({"a.jpg": b"x"})))
