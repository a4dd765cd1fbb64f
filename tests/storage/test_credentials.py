"""Credentials go only to the hosts that they are given for."""

import pickle
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import raydecode as rd
from raydecode.storage.credentials import for_job, options_for

JOB = {"backend": "pyav", "sample": "uniform:1", "size": (8, 8)}
CREDENTIALS = {
    "authorization": {"headers": {"Authorization": "Bearer SECRET"}},
    "any header": {"headers": {"X-Whatever": "SECRET"}},
    "cookies": {"cookies": {"session": "SECRET"}},
    "params": {"params": {"k": "SECRET"}},
    "session": {"client_kwargs": {"headers": {"X-Api-Key": "SECRET"}}},
}
BEARER = CREDENTIALS["authorization"]
every_credential = pytest.mark.parametrize("given", CREDENTIALS.values(), ids=CREDENTIALS)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.heard.append(f"{self.path}\n{self.headers}")
        found = self.server.files[self.path.partition("?")[0]]
        is_redirect = isinstance(found, str)
        self.send_response(302 if is_redirect else 200)
        self.send_header(*(("Location", found) if is_redirect else ("Content-Length", len(found))))
        self.end_headers()
        self.wfile.write(b"" if is_redirect else found)

    def log_message(self, *details):
        pass


@pytest.fixture
def hosts(plain):
    """Two, each with ``/a.mp4``. Text in ``files`` is a redirect."""
    with ExitStack() as stack:
        servers = [
            stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) for _ in "ab"
        ]
        for server in servers:
            server.url = f"http://127.0.0.1:{server.server_port}"
            server.video = f"{server.url}/a.mp4"
            server.heard, server.files = [], {"/a.mp4": Path(plain).read_bytes()}
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            stack.callback(server.shutdown)
        yield servers


def told(host, text="SECRET"):
    """Whether every request had it, or none. There must have been some."""
    (answer,) = {text in request for request in host.heard}
    return answer


def extract(source, out, options, **more):
    return rd.extract(source, out, storage_options=options, num_actors=0, **JOB, **more)


@every_credential
def test_credentials_for_one_host_go_to_no_other(hosts, given, tmp_path):
    a, b = hosts
    options = {f"{a.url}/": given, "headers": {"User-Agent": "mine"}}
    assert extract([a.video, b.video], tmp_path, options).frames == 2
    assert (told(a), told(b)) == (True, False)
    assert (told(a, "mine"), told(b, "mine")) == (True, True)


@every_credential
@pytest.mark.parametrize("keyed", [False, True])
def test_unscoped_credentials_serve_one_host_and_are_refused_on_two(hosts, given, keyed, tmp_path):
    (a, b), options = hosts, {"https": given} if keyed else given
    with pytest.raises(rd.OptionError, match=f"both {a.url} and {b.url}"):
        extract([{"uri": a.video}, {"uri": b.video}], tmp_path / "out", options)
    assert a.heard == b.heard == [] == list(tmp_path.iterdir())
    assert extract([b.video], tmp_path, options).frames == 1
    assert told(b)


def test_a_second_host_is_found_in_any_shard_before_the_job_starts(hosts, tmp_path):
    a, b = hosts
    for number, host in enumerate([a, b, a, a, a]):
        (tmp_path / f"{number}.csv").write_text(f"uri\n{host.video}\n")
    for job in (rd.read_frames, lambda rows, **how: rd.build_index(rows, tmp_path / "i", **how)):
        with pytest.raises(rd.OptionError, match="no host in particular"):
            job(tmp_path, storage_options=BEARER)
    assert a.heard == b.heard == []


def test_the_manifests_own_host_counts(hosts, tmp_path):
    a, b = hosts
    a.files["/m.csv"] = f"uri\n{b.video}\n".encode()
    with pytest.raises(rd.OptionError, match="no host in particular"):
        extract(f"{a.url}/m.csv", tmp_path, BEARER, root=b.url)
    assert a.heard == []
    assert extract(f"{a.url}/m.csv", tmp_path, {b.url: BEARER}).frames == 1
    assert (told(a), told(b)) == (False, True)
    b.heard.clear()
    with pytest.raises(rd.OptionError, match="no host in particular"):
        extract(f"{a.url}/m.csv", tmp_path, BEARER)
    assert b.heard == []


def test_a_reader_and_its_copies_keep_unscoped_credentials_for_their_first_host(hosts):
    a, b = hosts
    b.files["/m.csv"] = b"uri\na.mp4\n"
    reader = rd.FrameReader(storage_options=BEARER, **JOB)
    with pytest.raises(rd.OptionError, match="no host in particular"):
        reader.read([b.video, a.video])
    assert reader.probe(a.video).num_frames == 100
    for each in (reader, pickle.loads(pickle.dumps(reader))):
        for call, source in ((each.probe, b.video), (each.read, f"{b.url}/m.csv")):
            with pytest.raises(rd.OptionError, match="no host in particular"):
                call(source)
    assert (told(a), b.heard) == (True, [])


@every_credential
@pytest.mark.parametrize("scoped", [False, True])
def test_a_redirect_takes_credentials_to_no_other_host(hosts, given, scoped):
    a, b = hosts
    a.files |= {"/first.mp4": "second.mp4", "/second.mp4": f"{b.video}?x=%2F%7e"}
    options = {a.url: given, b.url: {"headers": {"X-Own": "b's"}}} if scoped else given
    assert len(rd.FrameReader(storage_options=options, **JOB).read([f"{a.url}/first.mp4"])) == 1
    assert (told(a), told(b), told(b, "b's"), told(a, "b's")) == (True, False, scoped, False)
    assert told(b, "?x=%2F%7e")


def test_a_password_follows_redirects_only_on_its_host(hosts):
    a, b = hosts
    a.files |= {"/first.mp4": f"{a.url}/second.mp4", "/second.mp4": b.video}
    assert len(rd.FrameReader(**JOB).read([f"{a.url}/first.mp4".replace("//", "//me:pw@")])) == 1
    assert (told(a, "Basic bWU6cHc="), told(b, "Basic")) == (True, False)


@pytest.mark.parametrize("location", ["/a.mp4", "file:///a.mp4", "http://[/"])
def test_a_redirect_that_leads_nowhere_fails_its_video(hosts, location):
    hosts[0].files["/a.mp4"] = location
    with pytest.raises(rd.VideoError, match="leads nowhere"):
        rd.FrameReader(**JOB).probe(hosts[0].video)


def test_a_host_is_its_protocol_name_and_port():
    options = {"https://Host:443": BEARER}
    assert options_for("https://me:pw@host/a", options) == BEARER
    for url in ("http://host/a", "https://host:8/a", "https://host.other/a", "https://host@o/a"):
        assert options_for(url, options) == {}
    with pytest.raises(rd.OptionError, match="has no path"):
        rd.FrameReader(storage_options={"https://host/videos": BEARER})


@pytest.mark.parametrize(
    ("name", "first", "same", "other"),
    [
        ("password", "sftp://a/1", "sftp://a/2", "sftp://b/1"),
        ("token", "gs://a", "gcs://b", "s3://a"),
    ],
)
def test_other_stores_share_no_credentials_either(name, first, same, other):
    options = for_job({name: "SECRET"})
    assert options_for(first, options) == options_for(same, options) == {name: "SECRET"}
    with pytest.raises(rd.OptionError, match="no host in particular"):
        options_for(other, options)
