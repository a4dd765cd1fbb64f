"""The server that counts, delays and breaks requests. `control.Proxy` steers it.

Its arguments are a listening socket's descriptor, and an endpoint or a folder to serve.
"""

import asyncio
import itertools
import json
import math
import re
import socket
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aiohttp import web

from tests.support.servers.control import CONTROL_PATH, FaultKind
from tests.support.servers.origins import Folder, Reply, Upstream, s3_error

_REFUSALS = {
    "throttle": (503, "SlowDown"),
    "throttle_400": (400, "ThrottlingException"),
    "retry_after": (429, "TooManyRequests"),
    "unconditional": (501, "NotImplemented"),
    "error": (500, "InternalError"),
    "unauthorized": (401, "Unauthorized"),
    "forbid": (403, "AccessDenied"),
    "bad_credentials": (403, "InvalidAccessKeyId"),
}
_ONLY_WITH_HEADER = {"short": "Range", "cap_range": "Range", "unconditional": "If-None-Match"}
_CAP_BYTES = 64 << 10


@dataclass
class Fault:
    kind: FaultKind
    every: int
    times: int | None
    after: int
    path: str
    method: str
    seen: int = 0

    def strikes(self, request: web.BaseRequest) -> bool:
        if self.path not in request.path or self.method not in ("", request.method):
            return False
        if (header := _ONLY_WITH_HEADER.get(self.kind)) and header not in request.headers:
            return False
        self.seen += 1
        number, rest = divmod(self.seen - self.after, self.every)
        return number > 0 and rest == 0 and (self.times is None or number <= self.times)


class Server:
    def __init__(self, origin: Folder | Upstream) -> None:
        self._origin = origin
        self._faults: list[Fault] = []
        self._healed = asyncio.Event()
        self._delay, self._rate = 0.0, math.inf
        self._in_flight = 0
        self._traffic = _no_traffic()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = await request.content.read()
        if request.path.startswith(CONTROL_PATH):
            command = request.path.removeprefix(CONTROL_PATH)
            return web.json_response(self._obey(command, json.loads(body)))
        traffic = self._traffic
        traffic["log"].append([request.method, request.path, request.headers.get("Range", "")])
        trip = traffic["round_trips"] + 1
        fault = next((fault.kind for fault in self._faults if fault.strikes(request)), None)
        traffic["faults"] += fault is not None
        self._in_flight += 1
        traffic["most_at_once"] = max(traffic["most_at_once"], self._in_flight)
        try:
            reply = await self._reply(request, body, fault)
        finally:
            self._in_flight -= 1
            traffic["round_trips"] = max(traffic["round_trips"], trip)
        if reply is None:
            return _drop(request)
        if fault in ("cut", "short") and reply.status < 300:
            reply.body = reply.body[: len(reply.body) // 2]
        _alter(reply, fault)
        traffic["bytes"] += len(reply.body)
        if fault in ("trickle", "endless"):
            return await _drag_out(request, reply, fault)
        if fault == "cut":
            response = web.StreamResponse(status=reply.status, headers=reply.headers)
            await response.prepare(request)
            await response.write(reply.body)
            return _drop(request)
        if request.method != "HEAD":
            reply.headers.pop("content-length", None)
        return web.Response(status=reply.status, headers=reply.headers, body=reply.body)

    async def _reply(
        self, request: web.BaseRequest, body: bytes, fault: str | None
    ) -> Reply | None:
        if fault == "stall":
            await self._healed.wait()
        elif self._delay:
            await asyncio.sleep(self._delay)
        if fault in ("reset", "stall"):
            return None
        if fault in _REFUSALS:
            return s3_error(*_REFUSALS[fault])
        started = time.monotonic()
        reply = await self._origin.answer(request, body, whole=fault == "ignore_range")
        await asyncio.sleep(started + len(reply.body) / self._rate - time.monotonic())
        return reply

    def _obey(self, command: str, arguments: dict[str, Any]) -> object:
        if command == "traffic":
            return self._traffic
        if command == "clear":
            self._traffic = _no_traffic()
        elif command == "delay":
            self._delay, self._rate = arguments["seconds"], arguments["rate"]
        elif command == "fail":
            self._faults.append(Fault(**arguments))
        elif command == "heal":
            self._faults.clear()
            self._healed.set()
            self._healed = asyncio.Event()
        return None


def _no_traffic() -> dict[str, Any]:
    return {"bytes": 0, "faults": 0, "most_at_once": 0, "round_trips": 0, "log": []}


def _alter(reply: Reply, fault: str | None) -> None:
    headers = reply.headers
    if fault == "retry_after":
        headers["retry-after"] = "1"
    elif fault == "weak_etag" and "etag" in headers:
        headers["etag"] = "W/" + headers["etag"]
    elif fault == "cap_range" and reply.status == 206:
        start, _, total = re.findall(r"\d+", headers["content-range"])
        reply.body = reply.body[:_CAP_BYTES]
        headers["content-range"] = f"bytes {start}-{int(start) + len(reply.body) - 1}/{total}"


async def _drag_out(request: web.BaseRequest, reply: Reply, fault: str) -> web.StreamResponse:
    if fault == "trickle":
        response = web.StreamResponse(status=reply.status, headers=reply.headers)
        pieces, pause = (reply.body[at : at + 2] for at in range(0, len(reply.body), 2)), 0.1
    else:
        response, pieces, pause = web.StreamResponse(), itertools.repeat(bytes(1 << 16)), 0.001
    with suppress(ConnectionError):
        await response.prepare(request)
        for piece in pieces:
            await response.write(piece)
            await asyncio.sleep(pause)
    return response


def _drop(request: web.BaseRequest) -> web.StreamResponse:
    if request.transport:
        request.transport.abort()
    return web.Response()


async def _serve(descriptor: int, source: str) -> None:
    origin = Upstream(source) if "://" in source else Folder(Path(source))
    server = web.Server(Server(origin).handle, access_log=None, auto_decompress=False)
    runner = web.ServerRunner(server)
    await runner.setup()
    await web.SockSite(runner, socket.socket(fileno=descriptor), backlog=1024).start()
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(_serve(int(sys.argv[1]), sys.argv[2]))
