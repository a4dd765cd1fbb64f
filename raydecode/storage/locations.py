"""Paths and URLs: which store they name, and how to show them without their secrets."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping
from typing import Any

import fsspec

from raydecode.errors import OptionError
from raydecode.storage.patience import patience_seconds, stall_seconds

StorageOptions = Mapping[str, Any]

S3 = ("s3", "s3a")
WEB = ("http", "https")
CONNECTIONS = 64

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
# On other stores, a lone name before the @ may be a container, and a ? part of a key.
_USER_INFO = re.compile(r"(https?://)[^/\s?]*@|(?<=://)[^/\s@]*:[^/\s]*@", re.IGNORECASE)
_QUERY = re.compile(
    r"(https?://[^?\"\n]*?|://[^\s?'\"]*(?=\?\S*(?:sig|token|key|credential)\w*=))"
    r"\?(?=\S)(?:[^\s'\":]|[:'](?=[^\s,)]))*",
    re.IGNORECASE,
)
_S3_ONLY = {"anon", "config_kwargs", "endpoint_url", "key", "profile", "requester_pays", "secret"}
_WEB_ONLY = {"auth", "cookies", "headers"}
_AWS_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_PROFILE",
    "AWS_DEFAULT_REGION",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
)

# Never emptied. A forked child that let go of its parent's stores would close their connections,
# and with them the parent's, whose event loop it shares.
_stores: dict[object, Any] = {}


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
    """The text without the passwords and signed query strings of the URLs in it."""
    if "://" not in text:
        return text
    return _QUERY.sub(r"\1", _USER_INFO.sub(r"\1", text))


def has_password(location: str) -> bool:
    return bool(_USER_INFO.search(location))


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
    location = protocol + location[len(protocol) :]
    options = _options_for(protocol, storage_options or {})
    if protocol in (*S3, *WEB):
        _check_header_values(options, protocol)
    try:
        kind = fsspec.get_filesystem_class(protocol)
        options = {**kind._get_kwargs_from_urls(location), **options}
        store = _s3_store(kind, options, own_retries) if protocol in S3 else kind(**options)
    except (ImportError, ValueError, TypeError) as error:
        raise OptionError(redact(f"{location}: can't use this store: {error}")) from None
    if store.async_impl:
        _stores.setdefault(id(store), store)
    return store, store._strip_protocol(location)


def _check_header_values(options: StorageOptions, protocol: str) -> None:
    """A token read from a file often ends in a line break, and would look like an outage."""
    sent = {**options, **(options.get("headers") or {})}
    if protocol in S3:
        sent |= {name: os.environ.get(name) for name in _AWS_VARIABLES}
    for name, value in sent.items():
        if isinstance(value, str) and ("\n" in value or "\r" in value):
            raise OptionError(f"the value of {name} has a line break in it; strip that")


def _s3_store(kind: Any, options: dict[str, Any], own_retries: bool) -> Any:
    """fsspec's own cache would not notice that the environment has changed."""
    patience = patience_seconds()
    environment = tuple(map(os.environ.get, _AWS_VARIABLES))
    key = (os.getpid(), repr(options), own_retries, patience, environment)
    if key not in _stores:
        # botocore's waits double from a second, and s3fs repeats them all five times.
        attempts = 1 if own_retries else max(2, round(math.log2(1 + patience / 2)))
        # Listings go stale while other processes write, and ten connections starve a fetch.
        options = {"use_listings_cache": False, **options, "skip_instance_cache": True}
        options["config_kwargs"] = {
            "max_pool_connections": CONNECTIONS,
            "read_timeout": stall_seconds(),
            "retries": {"mode": "standard", "total_max_attempts": attempts},
            **(options.get("config_kwargs") or {}),
        }
        store = kind(**options)
        if own_retries:
            store.retries = 1
        _stores.setdefault(key, store)
    return _stores[key]


def _options_for(protocol: str, options: StorageOptions) -> dict[str, Any]:
    if all(isinstance(value, Mapping) and _is_protocol(key) for key, value in options.items()):
        names = next((family for family in (S3, WEB) if protocol in family), ())
        return dict(next((options[name] for name in (protocol, *names) if name in options), {}))
    # A manifest on S3 may name videos on the web, and the other way round.
    if protocol in WEB and options.keys() & _S3_ONLY:
        return {key: options[key] for key in options.keys() & _WEB_ONLY}
    if protocol in S3:
        return {key: value for key, value in options.items() if key not in _WEB_ONLY}
    return dict(options)


def _is_protocol(name: str) -> bool:
    return name in fsspec.registry or name in fsspec.available_protocols()
