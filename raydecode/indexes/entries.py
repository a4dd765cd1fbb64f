"""An entry: a video's index, and the version of the video that it describes."""

from __future__ import annotations

import hashlib
import re
from typing import Any

import pyarrow as pa

from raydecode import formats
from raydecode.storage.source import ByteSource, VideoId
from raydecode.storage.urls import WEB, protocol_of, redact
from raydecode.video import stored
from raydecode.video.index import VideoIndex
from raydecode.video.open_video import OpenVideo

FORMAT = "raydecode-index"

# Keys are stored, so these two can't change.
_SIGNATURE = re.compile(r"(?i)(x-amz-signature|x-goog-signature|signature|sig)=")
_SIGNING = re.compile(
    r"(?i)x-amz-|x-goog-|(awsaccesskeyid|expires|googleaccessid|key-pair-id|policy|se|sig|signature"
    r"|ske|skoid|sks|skt|sktid|skv|st)="
)

Entry = dict[str, Any]

SCHEMA = pa.schema(
    [
        ("key", pa.binary(16)),
        ("uri", pa.string()),
        ("offset", pa.int64()),
        ("length", pa.int64()),
        ("size", pa.int64()),
        ("file_version", pa.string()),
        *stored.INDEX_FIELDS,
    ]
)


def key_of(video: VideoId) -> bytes:
    """The same however often a URL is signed again."""
    uri = video.uri
    if protocol_of(uri) in WEB:
        uri, _, query = uri.partition("?")
        pairs = query.split("&")
        if any(map(_SIGNATURE.match, pairs)):
            pairs = [pair for pair in pairs if not _SIGNING.match(pair)]
        uri += "?" + "&".join(pairs)
    identity = f"{uri}\0{video.offset}\0{'' if video.length is None else video.length}"
    return hashlib.sha256(identity.encode()).digest()[:16]


def entry_of(key: VideoId, video: OpenVideo) -> Entry:
    return {
        "key": key_of(key),
        "uri": redact(key.uri),
        "offset": key.offset,
        "length": key.length,
        "size": video.source.size,
        "file_version": video.source.version,
        **stored.to_record(video.index),
    }


def describes(entry: Entry, source: ByteSource) -> bool:
    return (entry["size"], entry["file_version"]) == (source.size, source.version)


def index_in(entry: Entry) -> VideoIndex | None:
    """None if the entry is damaged. The video's own bytes then give the index."""
    try:
        return stored.from_record(entry)
    except ValueError:
        return None


def pack(entry: Entry) -> bytes:
    return formats.to_stream(pa.Table.from_pylist([entry], SCHEMA))


def unpack(data: bytes) -> Entry:
    entry: Entry = formats.from_stream(data).to_pylist()[0]
    return entry
