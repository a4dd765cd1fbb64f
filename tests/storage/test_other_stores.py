"""gs://, az:// and hf://, through their real clients, against a server that speaks their APIs."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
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
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # It would use gRPC.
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
