import email.utils
import errno
import threading
import time
import traceback

import pytest
import tenacity
from fsspec.exceptions import FSTimeoutError

import raydecode as rd
from raydecode.errors import OptionError, StorageError, VideoError
from raydecode.storage import Storage, VideoRef, replies
from raydecode.storage.folder import Folder
from raydecode.storage.remote import RemoteStream
from raydecode.storage.replies import Reply
from raydecode.storage.retry import Throttled, describe, with_retries
from raydecode.storage.source import read_ranges, same_version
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


def test_s3s_throttling_is_transient_whatever_its_status(s3, opened):
    url = s3.put("a.bin", b"content")
    s3.proxy.fail("throttle_400", every=2)
    assert [opened(url).read(0, 7) for _ in range(2)] == [b"content"] * 2
    s3.proxy.heal()
    s3.proxy.fail("throttle_400", times=2, method="GET")
    assert Folder(s3.url(), s3.options).read("a.bin") == b"content"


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
    assert "hunter2" not in everything_said(caught) + str(VideoRef(url, 1, 2))


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://h/a.mp4?X-Amz-Signature=s&X-Amz-Date=a:b: gone", "https://h/a.mp4: gone"),
        ("https://h/my clip.mp4?sig=s", "https://h/my clip.mp4"),
        ("https://h/it's.mp4?a='&sig=s", "https://h/it's.mp4?a='"),
        ("url='http://h/a?sig=s', then", "url='http://h/a', then"),
        ("https://token@h/a@b.mp4", "https://h/a@b.mp4"),
        ("sftp://me:p@ss@h/a.mp4", "sftp://h/a.mp4"),
        ("https://me:p/s#s@h/a.mp4", "https://h/a.mp4"),
        ("https://h:80/a@b.mp4", "https://h:80/a@b.mp4"),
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


@pytest.mark.usefixtures("short_deadline")
def test_a_stalled_server_is_said_to_be(web, opened):
    web.proxy.fail("stall")
    with pytest.raises(StorageError, match="the server stalled: it did not answer in 1 s"):
        opened(web.put("a.bin", b"content"))


def test_a_time_out_without_words_is_given_some():
    assert "stalled" in describe(FSTimeoutError())


@pytest.mark.usefixtures("short_deadline")
def test_a_reply_that_trickles_is_asked_for_again(server, opened, large):
    url = server.put("a.bin", large)
    server.proxy.fail("trickle", times=1)
    assert opened(url).read(0, 9000) == large[:9000]
    assert server.proxy.traffic().requests == 2


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_UNSIZED_BYTES", 1 << 20), ("UNSIZED_STALLS", 0)]
)
def test_an_endless_body_fails_its_video(web, opened, monkeypatch, limit, value):
    monkeypatch.setattr(replies, limit, value)
    web.proxy.fail("endless")
    with pytest.raises(VideoError, match="perhaps a live stream") as caught:
        opened(web.put("a.bin", b"content"))
    assert (caught.value.kind, web.proxy.traffic().requests) == ("too_large", 1)


def test_a_download_that_is_too_large_is_refused_unread(web, opened, large, monkeypatch):
    monkeypatch.setattr(replies, "MAX_DOWNLOAD_BYTES", len(large) - 1)
    monkeypatch.setattr(replies.tempfile, "TemporaryFile", None)
    url = web.put("a.bin", large)
    web.proxy.fail("ignore_range")
    with pytest.raises(VideoError, match="ignores Range"):
        opened(url)
    assert Storage().sizes_of([url]) == {url: len(large)}


def test_a_server_that_caps_ranges_is_asked_for_the_rest(server, opened, large):
    url = server.put("a.bin", large[: 3 << 20])
    server.proxy.fail("cap_range")
    assert opened(url, 7).read(100_000, 400_000) == large[100_007:400_007]
    with RemoteStream(url, getattr(server, "options", None), 0) as stream:
        assert stream.read(200_000) == large[:200_000]


def test_the_pieces_of_a_range_must_be_of_one_version():
    pieces = iter([Reply(9, "9-a", b"1234", is_cut=True), Reply(9, "9-b", b"56789")])
    with pytest.raises(VideoError, match="replaced"):
        replies.in_pieces(lambda *_: next(pieces), 0, 9)


def test_an_etag_that_is_sometimes_weak_is_no_change(web, opened, large):
    url = web.put("a.bin", large)
    web.proxy.fail("weak_etag", every=2)
    source = opened(url)
    assert list(read_ranges(source, SCATTERED)) == [large[slice(*span)] for span in SCATTERED]
    assert {opened(url).version for _ in range(2)} == {source.version}


def test_a_stored_version_with_a_weak_etag_or_none_still_matches():
    assert same_version('9-W/"a"', '9-"a"')
    assert same_version("9-", '9-"a"')
    assert not same_version('9-W/"a"', '9-"b"')
    assert not same_version("8-", '9-"a"')


@pytest.fixture
def waits(monkeypatch):
    """How long each retry would have waited."""
    found = []
    monkeypatch.setattr(tenacity, "sleep_using_event", lambda _: found.append)
    return found


def test_retry_after_is_waited_for(server, opened, waits):
    url = server.put("a.bin", b"content")
    server.proxy.fail("retry_after", times=1)
    assert opened(url).read(0, 7) == b"content"
    assert [int(seconds) for seconds in waits] == [1]


def test_retry_after_is_waited_for_by_a_write_too(s3, waits):
    s3.proxy.fail("retry_after", times=1)
    Folder(s3.url("out"), s3.options).write("a", b"content")
    assert ([int(seconds) for seconds in waits], s3.get("out/a")) == ([1], b"content")


def test_retry_after_may_be_a_date_or_nonsense():
    soon = email.utils.formatdate(time.time() + 1000, usegmt=True)
    assert 900 < replies.retry_after({"retry-after": soon}) <= 1000
    for text in ("soon", "-1", "nan", "", "Thu, 01 Jan 1970 00:00:00 GMT"):
        assert replies.retry_after({"retry-after": text}) == 0


def test_no_wait_outlasts_the_deadline(waits):
    answers = iter([Throttled("later", 86_400)])

    def request():
        for error in answers:
            raise error

    with_retries(request, "a.mp4")
    assert 50 < waits[0] < 61


def test_the_proxy_in_the_environment_is_used(web, opened, monkeypatch, closed_port):
    """The test's server serves a request for any host, as a proxy would."""
    url = web.put("a.bin", b"content").replace(web.proxy.url, f"http://127.0.0.1:{closed_port()}")
    monkeypatch.setenv("HTTP_PROXY", web.proxy.url)
    assert opened(url).read(0, 7) == b"content"


@pytest.mark.usefixtures("short_deadline")
def test_https_goes_through_the_proxy_unless_its_host_is_exempt(opened, monkeypatch, closed_port):
    url = f"https://127.0.0.1:{closed_port()}/a.mp4"
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:hunter2@127.0.0.1:{closed_port()}")
    with pytest.raises(StorageError, match="the proxy is down") as caught:
        opened(url)
    assert "hunter2" not in everything_said(caught)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with pytest.raises(StorageError, match="attempts: can't connect"):
        opened(url)


CHAINED = [
    "simplecache::s3://bucket/a.mp4",
    "zip://a.mp4::http://me:hunter2@127.0.0.1:9/a.zip",
    "zip://a.mp4::a.zip",
    "filecache::/videos/a.mp4",
]


@pytest.mark.parametrize("url", CHAINED)
def test_a_chained_url_is_refused_as_such(url, plain, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reader = rd.FrameReader(on_error="keep", backend="pyav")
    (row,) = reader.read([{"uri": url}]).to_pylist()
    assert (row["error_kind"], "chained URLs" in row["error_message"]) == ("unreadable", True)
    assert "hunter2" not in row["error_message"]
    for call in (lambda: reader.read(url), lambda: rd.extract(plain, url, num_actors=0)):
        with pytest.raises(OptionError, match="chained URLs"):
            call()
    assert not list(tmp_path.iterdir())


def test_a_name_with_two_colons_is_no_chain(s3, opened, tmp_path):
    (tmp_path / "a::b.mp4").write_bytes(b"content")
    for url in (s3.put("a::b.mp4", b"content"), str(tmp_path / "a::b.mp4")):
        assert opened(url).read(0, 7) == b"content"
