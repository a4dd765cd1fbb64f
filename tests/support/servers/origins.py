"""Where the proxy gets its replies: from another server, or from a folder."""

import os
import re
from dataclasses import dataclass, field
from email.utils import formatdate
from pathlib import Path
from xml.sax.saxutils import escape

import aiohttp
from aiohttp import web
from yarl import URL

from tests.support.servers.processes import KEY, REGION, SECRET

_HOP_BY_HOP = {"connection", "expect", "keep-alive", "transfer-encoding"}
_RANGE = re.compile(r"bytes=(\d*)-(\d*)")


@dataclass
class Reply:
    status: int
    headers: dict[str, str] = field(default_factory=dict)
    """With names in lower case."""
    body: bytes = b""


def s3_error(status: int, code: str) -> Reply:
    body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
    return Reply(status, {"content-type": "application/xml"}, body.encode())


class Upstream:
    """Another server. ``Host`` is passed on as it came, so signatures stay valid."""

    def __init__(self, endpoint: str) -> None:
        self._endpoint = endpoint
        self._session = aiohttp.ClientSession(
            auto_decompress=False, skip_auto_headers=["Accept-Encoding", "Content-Type"]
        )

    async def answer(self, request: web.BaseRequest, body: bytes, *, whole: bool) -> Reply:
        url = self._endpoint + request.raw_path
        headers = {k: v for k, v in request.headers.items() if k.lower() not in _HOP_BY_HOP}
        if whole and request.method == "GET" and "Range" in request.headers:
            headers = _signed_again(url)
        async with self._session.request(
            request.method,
            URL(url, encoded=True),
            headers=headers,
            data=body or None,
            allow_redirects=False,
        ) as reply:
            kept = {k.lower(): v for k, v in reply.headers.items() if k.lower() not in _HOP_BY_HOP}
            return Reply(reply.status, kept, await reply.read())


def _signed_again(url: str) -> dict[str, str]:
    """The client's signature may cover ``Range``, so a request without it needs another."""
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    request = AWSRequest("GET", url)
    S3SigV4Auth(Credentials(KEY, SECRET), "s3", REGION).add_auth(request)
    return dict(request.headers.items())


class Folder:
    """Files by ``GET`` and ``HEAD``, and S3's listing. It reads only the bytes asked for."""

    def __init__(self, root: Path) -> None:
        self._root = root

    async def answer(self, request: web.BaseRequest, body: bytes, *, whole: bool) -> Reply:
        if request.method not in ("GET", "HEAD"):
            return s3_error(405, "MethodNotAllowed")
        parts = request.path.strip("/").split("/")
        if ".." in parts:
            return s3_error(404, "NoSuchKey")
        path = self._root.joinpath(*parts)
        if len(parts) == 1 and path.is_dir():
            query = request.query
            return _listing(path, query.get("prefix", ""), query.get("delimiter", ""))
        if not path.is_file() or request.path.endswith("/"):
            return s3_error(404, "NoSuchKey")
        span = "" if whole else request.headers.get("Range", "")
        return _file(path, span, head=request.method == "HEAD")


def _file(path: Path, span: str, *, head: bool) -> Reply:
    with path.open("rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        start, stop = 0, status.st_size
        headers = {
            "accept-ranges": "bytes",
            "etag": _etag(status),
            "last-modified": formatdate(status.st_mtime, usegmt=True),
        }
        if match := _RANGE.fullmatch(span):
            if match[1]:
                start, stop = int(match[1]), min(stop, int(match[2] or stop) + 1)
            else:
                start = max(0, stop - int(match[2]))
            if start >= stop:
                reply = s3_error(416, "InvalidRange")
                reply.headers["content-range"] = f"bytes */{status.st_size}"
                return reply
            headers["content-range"] = f"bytes {start}-{stop - 1}/{status.st_size}"
        headers["content-length"] = str(stop - start)
        body = b"" if head else os.pread(file.fileno(), stop - start, start)
    return Reply(206 if match else 200, headers, body)


def _listing(bucket: Path, prefix: str, delimiter: str) -> Reply:
    entries: dict[str, str] = {}
    for path in sorted((bucket / prefix.rpartition("/")[0]).rglob("*")):
        key = path.relative_to(bucket).as_posix()
        if not key.startswith(prefix) or not path.is_file():
            continue
        if delimiter and (end := key.find(delimiter, len(prefix))) >= 0:
            key = escape(key[: end + 1])
            entries[key] = f"<CommonPrefixes><Prefix>{key}</Prefix></CommonPrefixes>"
        else:
            status = path.stat()
            entries[key] = (
                f"<Contents><Key>{escape(key)}</Key><Size>{status.st_size}</Size>"
                f"<ETag>{_etag(status)}</ETag>"
                "<LastModified>2020-01-01T00:00:00.000Z</LastModified></Contents>"
            )
    body = (
        f"<ListBucketResult><IsTruncated>false</IsTruncated><KeyCount>{len(entries)}</KeyCount>"
        f"{''.join(entries.values())}</ListBucketResult>"
    )
    return Reply(200, {"content-type": "application/xml"}, body.encode())


def _etag(status: os.stat_result) -> str:
    return f'"{status.st_mtime_ns:x}-{status.st_size:x}"'
