"""Paths and URLs: which store they name, and how to show them without their secrets."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

import fsspec

from raydecode.errors import OptionError

StorageOptions = Mapping[str, Any]

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_USER_INFO = re.compile(r"(?<=://)[^/\s@]*:[^/\s]*@")
_QUERY = re.compile(r"(https?://[^\s?'\"]*)\?[^\s'\"]*", re.IGNORECASE)
CONNECTIONS = 32


def protocol_of(location: str) -> str:
    """The store's protocol in lower case; ``"file"`` for a plain path."""
    match = _SCHEME.match(location)
    return match[1].lower() if match else "file"


def is_local(location: str) -> bool:
    return protocol_of(location) in ("file", "local")


def absolute(location: str | os.PathLike[str]) -> str:
    """A URL as it is, or a local path that means the same in every process."""
    text = os.fspath(location)
    if not is_local(text):
        return text
    if match := _SCHEME.match(text):
        text = text[match.end() :]
    return os.path.abspath(os.path.expanduser(text))


def redact(text: str) -> str:
    """The text without the passwords and query strings of the URLs in it."""
    return _QUERY.sub(r"\1", _USER_INFO.sub("", text))


def filesystem(
    location: str, storage_options: StorageOptions | None, *, own_retries: bool = False
) -> tuple[Any, str]:
    """The fsspec file system that holds a location, and the location's path in it.

    ``storage_options`` go to every remote store, or, keyed by protocol, each to its own:
    ``{"s3": {"anon": True}, "https": {"headers": {...}}}``. With ``own_retries`` the caller
    retries, so the client must not: nested retries would take minutes to notice an outage.
    """
    if is_local(location):
        return fsspec.filesystem("file"), absolute(location)
    protocol = protocol_of(location)
    options = _options_for(protocol, storage_options or {})
    if protocol in ("s3", "s3a"):
        # Listings go stale while other processes write, and ten connections starve a fetch.
        options.setdefault("use_listings_cache", False)
        options["config_kwargs"] = {
            "max_pool_connections": CONNECTIONS,
            "retries": {"mode": "standard", "total_max_attempts": 1 if own_retries else 6},
            **options.get("config_kwargs", {}),
        }
    try:
        kind = fsspec.get_filesystem_class(protocol)
        store = kind(**{**kind._get_kwargs_from_urls(location), **options})
    except (ImportError, ValueError, TypeError) as error:
        raise OptionError(redact(f"{location}: can't use this store: {error}")) from None
    return store, store._strip_protocol(location)


def _options_for(protocol: str, options: StorageOptions) -> dict[str, Any]:
    known = fsspec.available_protocols()
    if all(key in known and isinstance(value, Mapping) for key, value in options.items()):
        return dict(options.get(protocol, {}))
    return dict(options)
