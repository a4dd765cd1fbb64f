"""These fail if fsspec changes a private name that we use."""

import fsspec
import pytest
from fsspec.implementations.ftp import FTPFileSystem

from raydecode.storage._fsspec_compat import options_in_url, path_in_store


def test_a_url_gives_its_stores_options():
    options = options_in_url(FTPFileSystem, "ftp://me@127.0.0.1:21/a.mp4")
    assert options == {"host": "127.0.0.1", "port": 21, "username": "me"}


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("s3://bucket/a::b.mp4", "bucket/a::b.mp4"),
        ("memory://folder/a.mp4", "/folder/a.mp4"),
        ("http://127.0.0.1/a.mp4?b=c", "http://127.0.0.1/a.mp4?b=c"),
    ],
)
def test_a_url_gives_the_path_in_its_store(url, path):
    assert path_in_store(fsspec.filesystem(url.partition(":")[0]), url) == path
