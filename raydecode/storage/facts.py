"""Files' sizes and versions, without opening them as videos."""

from __future__ import annotations

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from raydecode.errors import OptionError, VideoError
from raydecode.storage.local import version_of
from raydecode.storage.locations import CONNECTIONS, StorageOptions, is_local
from raydecode.storage.retries import with_retries
from raydecode.storage.transports import transport_for


class Facts(NamedTuple):
    size: int
    version: str
    """As `ByteSource.version` has it."""


def facts_of(uris: Iterable[str], storage_options: StorageOptions | None) -> dict[str, Facts]:
    """A file that can't be opened is left out; its reader will say why. An outage raises."""
    distinct, look = list(set(uris)), partial(_look, storage_options)
    with ThreadPoolExecutor(CONNECTIONS) as threads:
        found = map(look, distinct) if all(map(is_local, distinct)) else threads.map(look, distinct)
        return {uri: facts for uri, facts in zip(distinct, found, strict=True) if facts}


def _look(storage_options: StorageOptions | None, uri: str) -> Facts | None:
    try:
        if is_local(uri):
            status = os.stat(uri)
            return Facts(status.st_size, version_of(status))
        # A signed URL allows no HEAD request.
        get = transport_for(uri, storage_options)
        reply = with_retries(lambda: get(0, 1), uri)
    except (OSError, ValueError, OptionError, VideoError):
        return None
    if reply.whole:
        reply.whole.close()
    return Facts(reply.total, reply.version)
