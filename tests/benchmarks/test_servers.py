import http.client
import os
import subprocess
import sys
import urllib.error
import urllib.request

import pytest
import s3fs

from tests.support.servers import s3_options

DATA = bytes(range(256)) * 40


def get(url, span="bytes=10-19"):
    with urllib.request.urlopen(urllib.request.Request(url, headers={"Range": span})) as reply:
        return reply.read()


def test_s3_is_written_listed_and_read_through_the_proxy(s3):
    store = s3fs.S3FileSystem(**s3.options)
    store.pipe_file(s3.url("a b/c%.bin"), DATA)

    assert s3.get("a b/c%.bin") == DATA
    assert store.find(s3.url()) == [f"{s3.name}/a b/c%.bin"]
    s3.proxy.clear()
    assert store.cat_file(s3.url("a b/c%.bin"), start=5, end=105) == DATA[5:105]
    traffic = s3.proxy.traffic()
    assert (traffic.log, traffic.bytes) == ([["GET", f"/{s3.name}/a b/c%.bin", "bytes=5-104"]], 100)


def test_a_subprocess_finds_s3_by_the_environment(s3):
    script = f"import s3fs; s3fs.S3FileSystem().pipe_file({s3.url('a')!r}, b'hello')"
    subprocess.run([sys.executable, "-c", script], env=os.environ | s3.environment, check=True)
    assert s3.get("a") == b"hello"


def test_a_served_folder_is_also_a_read_only_s3(web):
    web.put("videos/a.bin", DATA)
    web.put("videos/more/b.bin", b"b")
    store, root = s3fs.S3FileSystem(**s3_options(web.proxy.url)), f"{web.folder.name}/videos"

    assert sorted(store.ls(root)) == [f"{root}/a.bin", f"{root}/more"]
    assert store.find(root) == [f"{root}/a.bin", f"{root}/more/b.bin"]
    assert store.cat_file(f"{root}/a.bin", start=-7) == DATA[-7:]


def test_faults_strike_when_they_are_due(web):
    url = web.put("a.bin", DATA)
    web.proxy.fail("throttle", every=2, times=2, after=1)
    statuses = []
    for _ in range(8):
        try:
            statuses.append(get(url) == DATA[10:20])
        except urllib.error.HTTPError as error:
            statuses.append(error.code)
    assert statuses == [True, True, 503, True, 503, True, True, True]
    assert (web.proxy.traffic().faults, web.proxy.traffic().round_trips) == (2, 8)


def test_replies_are_broken_as_asked(web):
    url = web.put("a.bin", DATA)
    for kind in ("short", "ignore_range", "cut", "reset"):
        web.proxy.fail(kind, times=1)

    assert get(url) == DATA[10:15]
    assert get(url) == DATA
    with pytest.raises(http.client.IncompleteRead):
        get(url)
    with pytest.raises(ConnectionError):
        get(url)
    assert get(url) == DATA[10:20]
