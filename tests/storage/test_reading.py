import os
import random
import uuid

import fsspec
import pytest

from raydecode.errors import OptionError, VideoError
from raydecode.storage.filesystems import filesystem
from raydecode.storage.other_stores import _version_of
from raydecode.storage.source import read_ranges

KB = 1 << 10
SCATTERED = [(at, at + 5 * KB) for at in range(200 * KB, 5000 * KB, 400 * KB)]


class Memory:
    def __init__(self):
        self._root = f"memory://{uuid.uuid4().hex}/"

    def url(self, name):
        return self._root + name

    def put(self, name, content):
        fsspec.filesystem("memory").pipe_file(self.url(name), content)
        return self.url(name)


class Disk:
    def __init__(self, folder):
        self._folder = folder
        self._writes = 0

    def url(self, name):
        return str(self._folder / name)

    def put(self, name, content):
        (self._folder / name).write_bytes(content)
        self._writes += 1
        os.utime(self.url(name), (self._writes, self._writes))
        return self.url(name)


@pytest.fixture(params=["s3", "web", "memory", "disk"])
def store(request, tmp_path):
    if request.param in ("s3", "web"):
        return request.getfixturevalue(request.param)
    return Memory() if request.param == "memory" else Disk(tmp_path)


def kind_of(action):
    with pytest.raises(VideoError) as caught:
        action()
    return caught.value.kind


@pytest.mark.parametrize(
    ("offset", "length", "hint"),
    [(0, None, None), (0, None, 4 << 20), (777, None, None), (512, 3 << 20, None), (9, 5000, None)],
)
def test_any_range_gives_the_videos_own_bytes(store, opened, large, offset, length, hint):
    source = opened(store.put("a.bin", large), offset, length, size_hint=hint)
    video, choose = large[offset:][:length], random.Random(0)
    places = [0, 128 * KB, len(video) // 2, len(video) - len(video) // 256, len(video)]
    starts = [max(0, place + choose.randrange(-300, 300)) for place in places * 2]
    ranges = [(start, start + choose.randrange(600)) for start in starts] + [(5, len(video) + 9)]

    assert source.size == len(video)
    assert list(source.read_ahead(ranges)) == [video[slice(*span)] for span in ranges]
    assert [source.read(*span) for span in ranges] == [video[slice(*span)] for span in ranges]


def test_what_is_wrong_with_an_object_is_named(store, opened):
    short, empty = store.put("short.bin", bytes(100)), store.put("empty.bin", b"")

    assert kind_of(lambda: opened(store.url("missing.bin"))) == "not_found"
    assert kind_of(lambda: opened(empty)) == "empty_file"
    assert kind_of(lambda: opened(short, 50, 51)) == "bad_byte_range"
    assert kind_of(lambda: opened(short, 100)) == "bad_byte_range"
    assert kind_of(lambda: opened(short, 500, 3 << 20)) == "bad_byte_range"


@pytest.mark.parametrize("size", [5 << 20, 1 << 20])
def test_an_object_replaced_while_open_is_noticed(store, opened, large, size):
    source = opened(store.put("a.bin", large))
    store.put("a.bin", large[::-1][:size])

    assert kind_of(lambda: list(read_ranges(source, SCATTERED))) == "changed"
    assert source.is_stale()


def test_names_with_awkward_characters_are_found(server, opened):
    names = ["plain", "a b", "100%", "a%20b", "a#b", "a?b=c", "a+b&c", "é[1]~", "d/e:f*"]
    urls = [server.put(f"{name}.mp4", name.encode()) for name in names]
    assert [opened(url).read(0, 99).decode() for url in urls] == names


def test_a_listing_and_a_read_agree_on_the_version(s3, opened):
    url = s3.put("a.bin", b"content")
    store, path = filesystem(s3.url(), s3.options)
    assert _version_of(store.ls(path, detail=True)[0]) == opened(url).version


def test_s3_is_found_by_the_environment_even_if_that_changes(s3, opened, monkeypatch):
    url = s3.put("a.bin", b"content")
    filesystem(url, None, own_retries=True)[0].connect()
    for name, value in s3.environment.items():
        monkeypatch.setenv(name, value)
    assert opened(url, options={}).read(0, 7) == b"content"


def test_options_for_s3_leave_the_web_alone(s3, web, opened):
    urls = s3.put("a.bin", b"content"), web.put("a.bin", b"content")
    headers = {"headers": {"X-Name": "value"}}
    for options in (s3.options | headers, {"s3": s3.options, "https": headers}):
        assert [opened(url, options=options).read(0, 7) for url in urls] == [b"content"] * 2


def test_a_url_that_can_name_nothing_fails_only_its_video(s3, opened):
    assert kind_of(lambda: opened("htp://127.0.0.1/a.mp4")) == "unreadable"
    assert kind_of(lambda: opened("http://127.0.0.1:port/a.mp4")) == "unreadable"
    assert kind_of(lambda: opened(s3.url())) == "not_found"
    assert kind_of(lambda: opened("s3://no-such-bucket/a.mp4")) == "not_found"


def test_a_mistyped_option_is_no_videos_fault(s3, opened):
    with pytest.raises(OptionError, match="endpiont"):
        opened(s3.put("a.bin", b"content"), options=s3.options | {"endpiont": "x"})
