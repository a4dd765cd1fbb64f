"""All that relies on fsspec's private names. tests/storage/test_fsspec_compat.py checks each.

The public `fsspec.url_to_fs` calls the same two methods, but it takes ``::`` in an object's name
for a chain of URLs, and drops options such as FTP's ``encoding``.
"""

from typing import Any


def options_in_url(store_class: Any, url: str) -> dict[str, Any]:
    """The constructor arguments that a URL implies, such as an SFTP host."""
    return dict(store_class._get_kwargs_from_urls(url))


def path_in_store(store: Any, url: str) -> str:
    return str(store._strip_protocol(url))
