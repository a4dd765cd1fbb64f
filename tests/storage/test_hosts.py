"""A dead host among others fails its own rows. An outage stops the job."""

import datetime
import socket
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import pyarrow.parquet as pq
import pytest

import raydecode as rd
from raydecode.errors import StorageError, VideoError
from raydecode.manifest import open_manifest
from raydecode.options.models import DatasetOptions
from raydecode.reader.requests import WorkUnit
from raydecode.reader.samples import Failure
from raydecode.reader.spec import make_spec
from raydecode.runtime import buckets, planner, replay
from raydecode.runtime.executor import Executor
from raydecode.storage import Storage
from tests.support import servers
from tests.support.s3 import Site

pytestmark = pytest.mark.usefixtures("short_deadline")

JOB = {"backend": "pyav", "num_actors": 0, "sample": rd.Uniform(2)}


@pytest.fixture(scope="module")
def _second_server(tmp_path_factory):
    root = tmp_path_factory.mktemp("other")
    (root / "site").mkdir()
    with servers.file_server(root) as proxy:
        yield Site(root / "site", proxy)


@pytest.fixture
def other(_second_server):
    """A second web host."""
    yield _second_server
    _second_server.proxy.reset()


@pytest.fixture
def unknown_name(monkeypatch):
    """A host that the resolver doesn't know. No real lookup is made."""
    assert aiohttp.DefaultResolver is aiohttp.ThreadedResolver  # Which the mock reaches.
    real = socket.getaddrinfo

    def resolve(host, *rest, **named):
        if host == "gone.invalid":
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return real(host, *rest, **named)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return "http://gone.invalid"


@pytest.fixture
def self_signed(tmp_path_factory):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    days = datetime.datetime(2020, 1, 1), datetime.datetime(2100, 1, 1)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *days)
    pem, path = serialization.Encoding.PEM, tmp_path_factory.mktemp("tls") / "both.pem"
    path.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        + certificate.sign(key, hashes.SHA256()).public_bytes(pem)
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    with ThreadingHTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"https://127.0.0.1:{server.server_port}"
        server.shutdown()


def errors_of(folder):
    return sorted(pq.read_table(folder / "_errors").to_pylist(), key=lambda row: row["row_id"])


def test_dead_hosts_fail_their_rows_with_the_cause_until_they_are_retried(
    web, other, plain, tmp_path, closed_port, unknown_name, self_signed
):
    causes = {
        f"http://127.0.0.1:{closed_port()}/a.mp4": "Connection refused",
        f"{unknown_name}/a.mp4": "the name gone.invalid can't be resolved",
        f"{self_signed}/a.mp4": "the certificate of 127.0.0.1 is refused: self",
        other.put("a.mp4", plain): "the server answered 500",
    }
    urls = [*causes, web.put("a.mp4", plain)]
    other.proxy.fail("error")
    report = rd.extract(urls, tmp_path, **JOB)
    assert (report.frames, report.errors_by_kind) == (2, {"unreachable": 4})
    for row, cause in zip(errors_of(tmp_path), causes.values(), strict=True):
        assert cause in row["error_message"]

    other.proxy.heal()
    report = rd.extract(urls, tmp_path, retry_errors=True, **JOB)
    assert (report.frames, report.errors_by_kind) == (4, {"unreachable": 3})


@pytest.mark.parametrize("fault", ["stall", "trickle"])
def test_a_slow_host_is_waited_for_only_by_its_first_videos(web, other, plain, fault):
    urls = [other.put(f"{n}.mp4", plain) for n in range(40)]
    other.proxy.fail(fault)
    reader = rd.FrameReader(backend="pyav", sample=rd.Uniform(1), on_error="keep")
    table = reader.read([*urls, web.put("a.mp4", plain)])
    assert table["error_kind"].to_pylist() == ["unreachable"] * 40 + [None]
    assert all("stalled" in message for message in table["error_message"].to_pylist()[:40])
    assert other.proxy.traffic().requests < 40


def failure_of(opened, url, hosts):
    try:
        opened(url, storage=hosts)
    except VideoError as error:
        return error.kind


def test_a_dead_host_costs_one_attempt_a_video_and_is_noticed_when_it_is_back(web, other, opened):
    urls = [other.put(f"{n}.bin", b"a") for n in range(7)]
    hosts = Storage(None, [web.url("missing"), urls[0]])
    other.proxy.fail("error")
    assert [failure_of(opened, url, hosts) for url in urls[:2]] == ["unreachable"] * 2
    other.proxy.clear()
    assert [failure_of(opened, url, hosts) for url in urls[2:]] == ["unreachable"] * 5
    assert other.proxy.traffic().requests == 5
    other.proxy.heal()
    assert failure_of(opened, urls[0], hosts) is None


def test_a_host_that_has_answered_gets_the_whole_deadline(web, other, opened, monkeypatch):
    monkeypatch.setenv("RAYDECODE_STORAGE_PATIENCE", "60")
    monkeypatch.setattr("raydecode.storage.hosts._BRIEF", 0)
    url = other.put("a.bin", b"a")
    known, new = (Storage(None, [web.url("missing")]) for _ in range(2))
    opened(url, storage=known)
    for hosts, kind in ((known, None), (new, "unreachable")):
        other.proxy.fail("error", times=3)
        assert failure_of(opened, url, hosts) == kind


def test_one_bad_file_does_not_condemn_its_host(web, other, opened):
    bad, good = other.put("bad.bin", b"a"), other.put("good.bin", b"a")
    hosts = Storage(None, [web.url("missing")])
    other.proxy.fail("error", path="bad")
    assert [failure_of(opened, bad, hosts) for _ in range(2)] == ["unreachable"] * 2
    other.proxy.fail("error", path="good", times=1)
    assert failure_of(opened, good, hosts) is None


def test_one_host_that_wants_credentials_fails_only_its_rows(web, other, plain, tmp_path):
    other.proxy.fail("unauthorized")
    report = rd.extract([other.put("a.mp4", plain), web.put("a.mp4", plain)], tmp_path, **JOB)
    assert (report.frames, report.errors_by_kind) == (2, {"unreadable": 1})


@pytest.mark.parametrize("case", ["one host", "no network", "no proxy", "a bucket"])
def test_an_outage_stops_the_job_and_blames_no_video(
    web, other, s3, plain, tmp_path, case, closed_port, monkeypatch
):
    urls = [web.put("a.mp4", plain), web.put("b.mp4", plain)]
    if case == "a bucket":
        urls.append(s3.put("a.mp4", plain))
    elif case != "one host":
        urls.append(other.put("a.mp4", plain))
    for server in [s3] if case == "a bucket" else [web, other]:
        server.proxy.outage()
    if case == "no proxy":
        monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{closed_port()}")
    with pytest.raises(StorageError, match="still failing"):
        rd.extract(urls, tmp_path, storage_options=s3.options, **JOB)
    assert not (tmp_path / "_errors").exists()


def test_a_host_that_answered_earlier_is_no_witness_once_the_network_is_down(web, other, opened):
    hosts, url = Storage(None), other.put("a.bin", b"a")
    opened(web.put("a.bin", b"a"), storage=hosts)
    for server in (web, other):
        server.proxy.outage()
    with pytest.raises(StorageError):
        opened(url, storage=hosts)
    web.proxy.heal()
    assert failure_of(opened, url, hosts) == "unreachable"


def test_one_live_host_among_many_dead_is_found(web, plain, tmp_path, closed_port):
    urls = [f"http://127.0.0.1:{closed_port()}/a.mp4" for _ in range(20)]
    report = rd.extract([*urls, web.put("a.mp4", plain)], tmp_path, **JOB)
    assert (report.frames, report.errors) == (2, 20)


def test_planning_indexing_and_estimating_survive_a_dead_host(web, plain, tmp_path, closed_port):
    urls = [f"http://127.0.0.1:{closed_port()}/a.mp4", web.put("a.mp4", plain)]
    for look in (Storage.sizes_of, Storage.content_versions_of):
        assert list(look(Storage(None, urls), urls)) == urls[1:]
        with pytest.raises(StorageError):
            look(Storage(None, urls[:1]), urls[:1])
    options = {"backend": "pyav", "num_actors": 0}
    assert rd.build_index(urls, tmp_path / "index", **options).errors_by_kind == {"unreachable": 1}
    estimate = rd.plan(urls, **options)
    assert (estimate.frames, estimate.errors) == (100, 1)
    assert rd.extract(urls, tmp_path / "out", size=(8, 8), backend="pyav", num_actors=0).errors == 1


def test_a_datasets_units_do_not_depend_on_which_hosts_answer(web, other, long_video):
    manifest = open_manifest([site.put("long.mp4", long_video) for site in (web, other)])
    options = DatasetOptions(backend="pyav")
    plan = planner.Planner(make_spec(options, manifest), Executor(options), streams=True)

    def units():
        return [
            unit.rows
            for unit in plan.units(buckets.Bucket(0, 1, [s.read for s in manifest.shards]))
        ]

    before = units()
    other.proxy.outage()
    assert units() == before


def test_read_frames_goes_on_without_a_dead_host(web, plain, closed_port, ray_cluster):
    urls = [f"http://127.0.0.1:{closed_port()}/a.mp4", web.put("a.mp4", plain)]
    dataset = rd.read_frames(urls, **JOB | {"num_actors": 1}, size=(8, 8), on_error="keep")
    kinds = [(row["row_id"], row["error_kind"]) for row in dataset.take_all()]
    assert set(kinds) == {(0, "unreachable"), (1, None)}


def test_a_unit_that_is_read_again_must_give_the_same_blocks(ray_cluster):
    urls = ["http://127.0.0.1:1/a.mp4", "http://127.0.0.1:2/a.mp4"]  # Never asked for.
    unit = WorkUnit(next(open_manifest(urls).shards[0].read()), name="again")
    lost = [Failure(0, None, None, VideoError("unreachable", "down"))]
    for _ in range(2):
        replay.block_check(unit, urls)(lost)
    with pytest.raises(StorageError, match="lost or repeated"):
        replay.block_check(unit, urls)([])
