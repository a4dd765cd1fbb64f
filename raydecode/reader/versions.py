"""`Version`: what an extraction records of each video that it read, to tell later if it changed."""

from __future__ import annotations

import hashlib
import json
import os
from contextlib import suppress
from typing import NamedTuple

from raydecode.storage.source import ByteSource, VideoRef, read_ranges
from raydecode.storage.urls import is_local, local_path

# Receipts store digests, so these can't change.
WHOLE_BYTES = 16 << 20
_EDGE_BYTES, _BLOCK_BYTES, _BLOCKS = 64 << 10, 4 << 10, 32


class Version(NamedTuple):
    """A video's bytes at one time. If it could not be opened, its size is 0."""

    size: int = 0
    modified: str = ""
    """Its file's mtime or ETag, if there is one; or the kind of error that opening it gave."""
    touched: int = 0
    """A local file's ctime. Unlike the mtime, no copy can keep it."""
    digest: str = ""
    """As `digest_of` gives it. Empty where that would have cost a download."""

    def text(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    @staticmethod
    def parse(text: str) -> Version:
        return Version(*json.loads(text)[: len(Version._fields)])


def stamp_of(video: VideoRef, source: ByteSource) -> Version:
    """The version of an open video, without reading it."""
    touched = 0
    if is_local(video.uri) and video.is_in_file:
        with suppress(OSError):
            touched = os.stat(local_path(video.uri)).st_ctime_ns
    return Version(source.size, source.version.partition("-")[2].removeprefix("W/"), touched)


def version_of(video: VideoRef, source: ByteSource) -> Version:
    """The version of an open video. It makes no request."""
    source = source.stored
    is_at_hand = source.is_small or is_local(video.uri)
    return stamp_of(video, source)._replace(digest=digest_of(source) if is_at_hand else "")


def digest_of(source: ByteSource) -> str:
    """Of all the bytes up to `WHOLE_BYTES`. Of more, it takes the ends and blocks from all over."""
    size, digest = source.size, hashlib.sha256()
    spans = [(0, size)]
    if size > WHOLE_BYTES:
        starts = (size * number // _BLOCKS for number in range(1, _BLOCKS))
        blocks = [(start, start + _BLOCK_BYTES) for start in starts]
        spans = [(0, _EDGE_BYTES), *blocks, (size - _EDGE_BYTES, size)]
    for data in read_ranges(source, spans):
        digest.update(data)
    return digest.hexdigest()[:32]
