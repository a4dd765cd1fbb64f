"""Opens and caches the fsspec file system of a URL, configured from ``storage_options``."""

import math
import os
from typing import Any
from urllib.request import getproxies

import fsspec

from raydecode.errors import OptionError
from raydecode.storage._fsspec_compat import options_in_url, path_in_store
from raydecode.storage.credentials import options_for
from raydecode.storage.retry import retry_deadline, stall_seconds
from raydecode.storage.urls import (
    AZURE,
    GCS,
    S3,
    WEB,
    StorageOptions,
    absolute,
    chain_problem,
    is_local,
    protocol_of,
    redact,
)

CONNECTIONS = 64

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


def filesystem(
    location: str, storage_options: StorageOptions | None, *, own_retries: bool = False
) -> tuple[Any, str]:
    """The fsspec file system that holds a location, and the location's path in it.

    `credentials` says which of the ``storage_options`` it gets. With ``own_retries`` the caller
    retries, so the client must not: nested retries would take minutes to notice an outage.
    """
    refuse_chain(location)
    if is_local(location):
        return fsspec.filesystem("file"), absolute(location)
    protocol = protocol_of(location)
    location = protocol + location[len(protocol) :]
    options = options_for(location, storage_options)
    if protocol in (*GCS, *AZURE):  # Listings go stale while other processes write.
        options["use_listings_cache"] = False
    if protocol in (*S3, *WEB):
        _check_header_values(options, protocol)
    # Not always on, as aiohttp then looks for a proxy and reads .netrc for every request.
    if protocol in WEB and getproxies().keys() & WEB:
        options["client_kwargs"] = {"trust_env": True, **(options.get("client_kwargs") or {})}
    try:
        kind = fsspec.get_filesystem_class(protocol)
        options = {**options_in_url(kind, location), **options}
        store = _s3_store(kind, options, own_retries) if protocol in S3 else kind(**options)
    except (ImportError, ValueError, TypeError) as error:
        raise OptionError(redact(f"{location}: can't use this store: {error}")) from None
    if store.async_impl:
        _stores.setdefault(id(store), store)
    return store, path_in_store(store, location)


def refuse_chain(location: str) -> None:
    if problem := chain_problem(location):
        raise OptionError(f"{redact(location)}: {problem}")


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
    deadline = retry_deadline()
    environment = tuple(map(os.environ.get, _AWS_VARIABLES))
    key = (os.getpid(), repr(options), own_retries, deadline, environment)
    if key not in _stores:
        # botocore's waits double from a second, and s3fs repeats them all five times.
        attempts = 1 if own_retries else max(2, round(math.log2(1 + deadline / 2)))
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
