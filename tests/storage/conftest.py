import socket

import numpy as np
import pytest

from raydecode.stats import Stats
from raydecode.storage import Storage, VideoRef


@pytest.fixture(scope="session")
def large():
    """Too large to be fetched whole."""
    return np.random.default_rng(0).bytes(5 << 20)


@pytest.fixture(params=["s3", "web"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def stats():
    return Stats()


@pytest.fixture
def opened(request, stats):
    """`Storage.open`, with the options of the test's bucket if it has one."""
    sources = []

    def open_one(uri, offset=0, length=None, *, options=None, storage=None, **how):
        if options is None and uri.startswith("s3://"):
            options = request.getfixturevalue("s3").options
        storage = storage or Storage(options)
        sources.append(storage.open(VideoRef(uri, offset, length), stats, **how))
        return sources[-1]

    yield open_one
    for source in sources:
        source.close()


@pytest.fixture
def closed_port():
    """Gives ports that are ours and refuse connections."""
    held = []

    def reserve():
        held.append(socket.socket())
        held[-1].bind(("127.0.0.1", 0))
        return held[-1].getsockname()[1]

    yield reserve
    for each in held:
        each.close()


@pytest.fixture
def short_deadline(monkeypatch):
    monkeypatch.setenv("RAYDECODE_STORAGE_PATIENCE", "0.1")
