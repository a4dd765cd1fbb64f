import errno
import threading
import traceback

import pytest

from raydecode.errors import OptionError, StorageError, VideoError
from raydecode.storage import VideoId
from raydecode.storage.retry import with_retries
from raydecode.storage.source import read_ranges
from raydecode.storage.urls import redact

SCATTERED = [(at, at + 5000) for at in range(200_000, 5_000_000, 600_000)]
TRANSIENT = ["throttle", "error", "reset", "cut", "short"]


def everything_said(caught):
    return "".join(traceback.format_exception(caught.value.with_traceback(None)))


@pytest.mark.parametrize("fault", TRANSIENT)
def test_a_transient_fault_changes_nothing(server, opened, large, fault):
    url = server.put("a.bin", large)
    server.proxy.fail(fault, times=2)
    source = opened(url)
    server.proxy.fail(fault, every=3)

    assert source.read(0, 1000) == large[:1000]
    assert list(read_ranges(source, SCATTERED)) == [large[slice(*span)] for span in SCATTERED]
    assert server.proxy.traffic().faults >= 4


@pytest.mark.usefixtures("short_deadline")
def test_a_stalled_request_is_made_again(server, opened):
    url = server.put("a.bin", b"content")
    server.proxy.fail("stall", times=1)
    assert opened(url).read(0, 7) == b"content"


@pytest.mark.usefixtures("short_deadline")
@pytest.mark.parametrize("fault", TRANSIENT)
def test_an_outage_blames_no_video_and_leaves_the_source_usable(server, opened, large, fault):
    url = server.put("a.bin", large)
    source = opened(url)
    server.proxy.fail(fault)
    with pytest.raises(StorageError, match=r"a\.bin: storage is still failing"):
        opened(url)
    with pytest.raises(StorageError, match=r"a\.bin: storage is still failing"):
        list(read_ranges(source, SCATTERED[:2]))

    server.proxy.heal()
    assert source.read(*SCATTERED[0]) == large[slice(*SCATTERED[0])]


def test_one_forbidden_object_fails_only_its_video(server, opened):
    allowed, forbidden = server.put("a.bin", b"a"), server.put("b.bin", b"b")
    server.proxy.fail("forbid", path="b.bin")
    for _ in range(2):
        with pytest.raises(VideoError, match="refuses the object") as caught:
            opened(forbidden)
        assert caught.value.kind == "unreadable"
        assert opened(allowed).read(0, 1) == b"a"


def test_refused_credentials_blame_no_video_and_are_not_shown(s3, opened):
    url = s3.put("a.bin", b"a")
    opened(url)
    s3.proxy.fail("bad_credentials")
    with pytest.raises(StorageError, match="credentials are refused") as caught:
        opened(url)
    assert s3.options["secret"] not in everything_said(caught)
    assert s3.options["key"] not in everything_said(caught)


def test_a_web_server_that_wants_credentials_blames_no_video(web, opened):
    web.proxy.fail("unauthorized")
    with pytest.raises(StorageError, match="credentials are wrong or missing"):
        opened(web.put("a.bin", b"a"))


@pytest.mark.parametrize("unset", [["SECRET_ACCESS_KEY"], ["SECRET_ACCESS_KEY", "ACCESS_KEY_ID"]])
def test_missing_credentials_blame_no_video(s3, opened, monkeypatch, unset):
    for name in unset:
        monkeypatch.delenv(f"AWS_{name}")
    with pytest.raises(StorageError, match="there are no credentials"):
        opened(s3.put("a.bin", b"a"), options={"endpoint_url": s3.proxy.url})


@pytest.mark.usefixtures("short_deadline")
@pytest.mark.parametrize("fault", [*TRANSIENT, "forbid", "unauthorized"])
def test_a_signed_url_stays_out_of_errors(web, opened, fault):
    url = web.put("a.bin", b"content").replace("://", "://me:hunter2@") + "?Signature=hunter2"
    assert opened(url).read(0, 7) == b"content"
    web.proxy.fail(fault)
    with pytest.raises((StorageError, VideoError)) as caught:
        opened(url)
    assert "hunter2" not in everything_said(caught) + str(VideoId(url, 1, 2))


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://h/a.mp4?X-Amz-Signature=s&t=a:b: gone", "https://h/a.mp4: gone"),
        ("https://h/my clip.mp4?sig=s", "https://h/my clip.mp4"),
        ("https://h/it's.mp4?a='&sig=s", "https://h/it's.mp4"),
        ("url='http://h/a?sig=s', then", "url='http://h/a', then"),
        ("https://token@h/a@b.mp4", "https://h/a@b.mp4"),
        ("sftp://me:p@ss@h/a.mp4", "sftp://h/a.mp4"),
        ("abfs://box@account/a.mp4?sv=1&sig=s", "abfs://box@account/a.mp4"),
        ("s3://bucket/why?.mp4", "s3://bucket/why?.mp4"),
        ("/videos/why?sig=1.mp4", "/videos/why?sig=1.mp4"),
    ],
)
def test_secrets_are_cut_from_urls_and_the_rest_is_kept(text, shown):
    assert redact(text) == shown


def test_a_permanent_fault_is_not_retried():
    attempts = []

    def write():
        attempts.append(1)
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match="No space"):
        with_retries(write, "part")
    assert len(attempts) == 1


def test_an_abandoned_request_is_not_retried():
    abandoned = threading.Event()

    def request():
        abandoned.set()
        raise ConnectionError("reset")

    with pytest.raises(StorageError, match="after 1 attempts: reset"):
        with_retries(request, "a.mp4", abandoned=abandoned)


@pytest.mark.parametrize("value", ["soon", "-1", "inf"])
def test_a_retry_deadline_that_is_no_time_is_refused(monkeypatch, value):
    monkeypatch.setenv("RAYDECODE_STORAGE_PATIENCE", value)
    with pytest.raises(OptionError, match="RAYDECODE_STORAGE_PATIENCE"):
        with_retries(lambda: None, "a.mp4")
