"""gs://, az:// and hf://, through their real clients, against a server that speaks their APIs."""

import base64
import hashlib
import json
import math
import re
import tarfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

import raydecode as rd
from tests.support.tables import numbers

COMMIT = "c" * 40
STORES = ["gs", "az", "hf"]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *details):
        pass

    def do_GET(self):
        store, url = self.server, urlsplit(self.path)
        store.requests.append((url.path, self.headers))
        name = unquote(url.path).rpartition("/")[2]
        data = store.objects.get(name)
        tag = hashlib.md5(data or b"").hexdigest()
        generation = str(int(tag[:8], 16))
        if "/resolve/" in url.path and (wait := store.quota_at - time.monotonic()) > 0:
            return self.reply(429, b"", {"RateLimit": f'"resolvers";r=0;t={math.ceil(wait)}'})
        if "/tree/" in url.path:
            sizes = {name: len(data) for name, data in store.objects.items()}
            tree = [{"type": "file", "oid": "0", "path": n, "size": s} for n, s in sizes.items()]
            return self.reply(200, json.dumps(tree).encode())
        if url.path.startswith("/api/"):
            return self.reply(200, json.dumps({"id": "me/set", "sha": COMMIT}).encode())
        if store.refuses_credentials:
            status = 403 if url.path.startswith("/account/") else 401
            return self.reply(status, b"", {"x-ms-error-code": "AuthenticationFailed"})
        if name == "forbidden.mp4" or "prefix=forbidden" in url.query:
            return self.reply(403, b"", {"x-ms-error-code": "AuthorizationPermissionMismatch"})
        if url.path.startswith("/storage/v1/") and name == "o":
            return self.reply(200, b'{"kind": "storage#objects"}')
        if data is None:
            codes = {"x-ms-error-code": "BlobNotFound", "x-error-code": "EntryNotFound"}
            return self.reply(404, b"", codes)
        if url.path.startswith("/storage/v1/"):
            info = {"name": name, "size": len(data), "etag": tag, "generation": generation}
            return self.reply(200, json.dumps(info).encode())
        if "/resolve/" in url.path:
            signed = f"http://localhost:{store.server_port}/cdn/{name}?sig={store.signature}"
            linked = {"x-linked-etag": tag, "x-linked-size": len(data), "x-repo-commit": COMMIT}
            return self.reply(302, b"", {"location": signed, **linked})
        if url.path.startswith("/cdn/") and url.query != f"sig={store.signature}":
            return self.reply(403)
        span = self.headers["x-ms-range"] or self.headers["range"]
        start, last = map(int, re.findall(r"\d+", span))
        part = data[start : last + 1]
        store.sent += len(part)
        headers = {
            "content-range": f"bytes {start}-{start + len(part) - 1}/{len(data)}",
            "etag": f'"{tag}"',
            "x-goog-generation": generation,
            "x-ms-blob-type": "BlockBlob",
        }
        return self.reply(206 if part else 416, part, headers)

    do_HEAD = do_GET

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"content-length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)


class Store(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, kind):
        super().__init__(("127.0.0.1", 0), Handler)
        self.objects, self.requests, self.sent = {}, [], 0
        self.quota_at = 0
        self.refuses_credentials, self.signature = False, 1
        endpoint, key = f"http://127.0.0.1:{self.server_port}", base64.b64encode(b"key").decode()
        azure = f"AccountName=account;AccountKey={key};BlobEndpoint={endpoint}/account"
        self.folder, self.options = {
            "gs": ("gs://bucket", {"token": "anon", "endpoint_url": endpoint}),
            "az": ("az://container", {"connection_string": azure}),
            "hf": ("hf://datasets/me/set", {"endpoint": endpoint, "token": "hf_dummy"}),
        }[kind]

    def put(self, name, data):
        self.objects[name] = data
        return f"{self.folder}/{name}"


@pytest.fixture
def store(request, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)  # This hub is local.
    with Store(request.param) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


every_store = pytest.mark.parametrize("store", STORES, indirect=True)


def reader_of(store, **options):
    return rd.FrameReader(storage_options=store.options, backend="pyav", **options)


@every_store
def test_a_range_costs_one_request_and_stats_count_what_was_sent(store, long_video):
    with open(long_video, "rb") as file:
        uri = store.put("a.mp4", file.read())
    reader = reader_of(store, sample="uniform:8")
    expected = rd.FrameReader(sample="uniform:8", backend="pyav").read([long_video])
    assert reader.read([uri])["frame"] == expected["frame"]
    ranges = [path for path, headers in store.requests if "ange" in " ".join(headers)]
    assert len(store.requests) - 3 <= len(ranges) <= reader.stats.requests <= len(store.requests)
    assert reader.stats.bytes_read == store.sent < len(store.objects["a.mp4"]) / 2


@every_store
def test_a_forbidden_or_missing_object_fails_only_its_row(store, plain):
    with open(plain, "rb") as file:
        uris = [store.put("forbidden.mp4", b"x"), store.put("a.mp4", file.read())]
    reader = reader_of(store, sample="uniform:1", on_error="keep")
    table = reader.read([*uris, f"{store.folder}/missing.mp4"])
    assert table["error_kind"].to_pylist() == ["unreadable", None, "not_found"]
    assert numbers(table[1:2]) == [50]


@every_store
def test_refused_credentials_stop_the_job(store):
    store.refuses_credentials = True
    with pytest.raises(rd.StorageError, match=r"credentials are refused|set HF_TOKEN"):
        reader_of(store, on_error="skip").read([store.put("a.mp4", b"x")])


@pytest.mark.parametrize("store", ["gs", "az"], indirect=True)
def test_a_replaced_object_is_noticed(store, opened, large):
    source = opened(store.put("a", large), options=store.options)
    store.put("a", large[::-1])
    with pytest.raises(rd.VideoError, match="replaced"):
        source.read(2 << 20, 3 << 20)


@pytest.mark.parametrize("store", ["hf"], indirect=True)
def test_an_expired_url_is_resolved_again_and_the_cdn_gets_no_token(store, opened, large):
    source = opened(store.put("a", large), options=store.options)
    store.signature += 1
    assert source.read(2 << 20, 3 << 20) == large[2 << 20 : 3 << 20]
    tokens = {(path.split("/")[1], headers["authorization"]) for path, headers in store.requests}
    assert tokens - {("api", "Bearer hf_dummy")} == {("datasets", "Bearer hf_dummy"), ("cdn", None)}


on_the_hub = pytest.mark.parametrize("store", ["hf"], indirect=True)


def resolves(store):
    return sum(
        "/resolve/" in path and path.endswith((".mp4", ".tar")) for path, _ in store.requests
    )


def shard_of(video, count, folder):
    with tarfile.open(folder / "a.tar", "w") as tar:
        for number in range(count):
            tar.add(video, f"{number}.mp4")
    return (folder / "a.tar").read_bytes()


@on_the_hub
def test_a_shard_on_the_hub_is_resolved_once_and_again_when_it_is_replaced(store, plain, tmp_path):
    reader = reader_of(store, sample="uniform:1")
    for times, count in enumerate([12, 5], 1):
        uri = store.put("a.tar", shard_of(plain, count, tmp_path))
        table = reader.read(uri)
        assert numbers(table) == [50] * count
        assert resolves(store) == times
    assert sum(path.endswith("/me/set") for path, _ in store.requests) <= 3

    ranges = table.select(["uri", "offset", "length"])
    assert numbers(reader_of(store, sample="uniform:1").read(ranges)) == [50] * 5
    assert resolves(store) == 2


@on_the_hub
def test_a_reader_sees_a_new_and_a_replaced_video_on_the_hub(store, plain, long_video):
    reader, uri = reader_of(store, sample="uniform:1"), store.put("a.mp4", Path(plain).read_bytes())
    assert reader.read(store.folder)["frame_index"].to_pylist() == [50]
    store.put("b.mp4", store.objects["a.mp4"])
    store.put("a.mp4", Path(long_video).read_bytes())
    assert reader.read(store.folder)["frame_index"].to_pylist() == [1500, 50]
    assert reader.probe(uri).num_frames == 3000


@on_the_hub
@pytest.mark.usefixtures("short_deadline")
def test_the_hubs_rate_limit_is_waited_out_past_the_deadline(store, opened, caplog):
    opened(uri := store.put("a.mp4", b"content"), options=store.options)
    store.quota_at = time.monotonic() + 1
    assert opened(uri, options=store.options).read(0, 7) == b"content"
    assert resolves(store) == 3
    assert "waiting 1 s for the store's rate limit" in caplog.text


@on_the_hub
@pytest.mark.parametrize("job", [rd.extract, rd.build_index, rd.build_proxies])
def test_writing_to_the_hub_is_refused_with_the_way_to_upload(store, plain, job):
    with pytest.raises(rd.OptionError, match=r"would be a commit.*`hf upload`"):
        job([plain], f"{store.folder}/out", storage_options=store.options, num_actors=0)
