"""A bucket of Google Cloud Storage and a container of Azure Blob Storage, on loopback.

Each speaks as much of its service's HTTP API as gcsfs and adlfs need to read, list, write and
delete, with conditional creation, uploads in pieces, and listings in pages.
"""

import base64
import itertools
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

PAGE = 7
_DATE = "Wed, 01 Jan 2020 00:00:00 GMT"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *details):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query))
        self.body = self.rfile.read(int(self.headers["content-length"] or 0))
        with self.server.lock:
            self.server.requests += 1
            refusal = self.server.refusal
            status, body, headers = self.error(*refusal) if refusal else self.answer(url.path)
        self.send_response(status)
        for name, value in {"content-length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def content(self, name, span, headers):
        data = self.server.objects[name]
        if not span:
            return 200, data, headers
        start, last = re.fullmatch(r"bytes=(\d+)-(\d*)", span).groups()
        if not (part := data[int(start) : int(last or len(data)) + 1]):
            return self.error(416, "InvalidRange")
        sent = f"bytes {start}-{int(start) + len(part) - 1}/{len(data)}"
        return 206, part, headers | {"content-range": sent}

    def page(self, after, most):
        """Objects' names, prefixes, and the name after which the next page starts, if any."""
        prefix, is_flat = self.query.get("prefix", ""), not self.query.get("delimiter")
        below = (name[len(prefix) :] for name in self.server.objects if name.startswith(prefix))
        found = {prefix + (rest if is_flat else "".join(rest.partition("/")[:2])) for rest in below}
        left = sorted(name for name in found if name > self.query.get(after, ""))
        names = left[: min(PAGE, int(self.query.get(most, PAGE)))]
        objects = [name for name in names if name in self.server.objects]
        prefixes = [name for name in names if name not in objects]
        return objects, prefixes, names[-1] if left != names else ""


class _Google(_Handler):
    def error(self, status, code):
        return status, json.dumps({"error": {"code": status, "message": code}}).encode(), {}

    def answer(self, path):
        found = re.fullmatch(r"(/upload|/download)?/storage/v1/b/bucket(/o)?(?:/(.*))?", path)
        if not found:
            return self.error(404, "The specified bucket does not exist.")
        use, has_objects, name = found[1], found[2], unquote(found[3] or "")
        if use == "/upload":
            return self.upload()
        if not has_objects:
            return self.json({"kind": "storage#bucket", "name": "bucket"})
        if not name:
            objects, prefixes, last = self.page("pageToken", "maxResults")
            page = {"items": [*map(self.resource, objects)], "prefixes": prefixes}
            page |= {"kind": "storage#objects", "nextPageToken": last}
            return self.json({key: value for key, value in page.items() if value})
        if name not in self.server.objects:
            return self.error(404, "No such object")
        if self.command == "DELETE":
            del self.server.objects[name]
            return 204, b"", {}
        if self.query.get("alt") != "media":
            return self.json(self.resource(name))
        generation = {"x-goog-generation": self.server.generations[name]}
        return self.content(name, self.headers["range"], generation)

    def upload(self):
        uploads, query = self.server.uploads, self.query
        if self.command == "DELETE":
            return 499, b"", {}
        if "upload_id" in query:
            query, data = uploads[query["upload_id"]]
            data += self.body
            if len(data) < int(self.headers["content-range"].rpartition("/")[2]):
                return 308, b"", {"Range": f"bytes=0-{len(data) - 1}"}
            name = query["name"]
        elif query["uploadType"] == "resumable":
            uploads[number := str(len(uploads))] = query, bytearray()
            place = f"{self.server.endpoint}/upload/storage/v1/b/bucket/o"
            return 200, b"", {"Location": f"{place}?uploadType=resumable&upload_id={number}"}
        else:
            boundary = self.headers.get_param("boundary").encode()
            parts = (b"\n" + self.body).split(b"\n--" + boundary)[1:3]
            metadata, data = (part.partition(b"\n\n")[2] for part in parts)
            name = json.loads(metadata)["name"]
        if query.get("ifGenerationMatch") == "0" and name in self.server.objects:
            return self.error(412, "At least one of the pre-conditions did not hold.")
        self.server.put(name, bytes(data))
        return self.json(self.resource(name))

    def resource(self, name):
        size, generation = str(len(self.server.objects[name])), str(self.server.generations[name])
        facts = {"size": size, "generation": generation, "etag": f"C{generation}"}
        return {"kind": "storage#object", "bucket": "bucket", "name": name, **facts}

    def json(self, value):
        return 200, json.dumps(value).encode(), {"content-type": "application/json"}


class _Azure(_Handler):
    def error(self, status, code):
        body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
        return status, body, {"x-ms-error-code": code, "content-type": "application/xml"}

    def answer(self, path):
        container, _, name = unquote(path).removeprefix("/account/").partition("/")
        if container != "container":
            return self.error(404, "ContainerNotFound")
        if not name:
            return self.listing() if self.query.get("comp") == "list" else (200, b"", {})
        if self.command == "PUT":
            return self.upload(name)
        if name not in self.server.objects:
            return self.error(404, "BlobNotFound")
        if self.command == "DELETE":
            del self.server.objects[name]
            return 202, b"", {}
        return self.content(name, self.headers["x-ms-range"], self.properties(name))

    def upload(self, name):
        blocks, data = self.server.uploads, self.body
        if self.query.get("comp") == "block":
            blocks[name, self.query["blockid"]] = data
            return 201, b"", {}
        if self.query.get("comp") == "blocklist":
            data = b"".join(blocks[name, n] for n in re.findall("<Latest>(.*?)<", data.decode()))
        if self.headers["if-none-match"] == "*" and name in self.server.objects:
            return self.error(409, "BlobAlreadyExists")
        self.server.put(name, data)
        return 201, b"", self.properties(name)

    def properties(self, name):
        tag = f'"0x{self.server.generations[name]}"'
        return {"etag": tag, "last-modified": _DATE, "x-ms-blob-type": "BlockBlob"}

    def listing(self):
        objects, prefixes, last = self.page("marker", "maxresults")
        entries = [f"<BlobPrefix><Name>{escape(name)}</Name></BlobPrefix>" for name in prefixes]
        entries += [
            f"<Blob><Name>{escape(name)}</Name><Properties><Last-Modified>{_DATE}</Last-Modified>"
            f"<Etag>0x{self.server.generations[name]}</Etag><BlobType>BlockBlob</BlobType>"
            f"<Content-Length>{len(self.server.objects[name])}</Content-Length></Properties></Blob>"
            for name in objects
        ]
        asked = "".join(
            f"<{tag}>{escape(self.query[tag.lower()])}</{tag}>"
            for tag in ("Prefix", "Marker", "MaxResults", "Delimiter")
            if tag.lower() in self.query
        )
        body = (
            f'<EnumerationResults ServiceEndpoint="{self.server.endpoint}/account/" '
            f'ContainerName="container">{asked}<Blobs>{"".join(entries)}</Blobs>'
            f"<NextMarker>{escape(last)}</NextMarker></EnumerationResults>"
        )
        return 200, body.encode(), {"content-type": "application/xml"}


class Cloud(ThreadingHTTPServer):
    """``objects`` has the bytes by name. A ``refusal`` (status, code) answers every request."""

    request_queue_size = 128

    def __init__(self, protocol):
        super().__init__(("127.0.0.1", 0), {"gs": _Google, "az": _Azure}[protocol])
        self.objects, self.generations, self.uploads = {}, {}, {}
        self.lock, self.requests, self.refusal = threading.RLock(), 0, None
        self._generation = itertools.count(1)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        key = base64.b64encode(b"key").decode()
        azure = f"AccountName=account;AccountKey={key};BlobEndpoint={self.endpoint}/account"
        self.root, self.options = {
            "gs": ("gs://bucket", {"token": "anon", "endpoint_url": self.endpoint}),
            "az": ("az://container", {"connection_string": azure}),
        }[protocol]

    def put(self, name, data):
        with self.lock:
            self.objects[name], self.generations[name] = data, next(self._generation)
        return f"{self.root}/{name}"


@contextmanager
def serving(protocol):
    with Cloud(protocol) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()
