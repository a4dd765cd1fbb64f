"""Chooses each URL's part of ``storage_options``, so that a credential goes to one host only.

Options are keyed by host (``"https://host"``), keyed by protocol (``"s3"``), or flat. Credentials
that aren't keyed by host are *unscoped*. They belong to the first host that a job uses them for.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from raydecode.errors import OptionError
from raydecode.storage.urls import (
    AZURE,
    GCS,
    S3,
    WEB,
    StorageOptions,
    is_local,
    origin_of,
    protocol_of,
)

_FAMILIES = (S3, WEB, GCS, AZURE, ("sftp", "ssh"))
_SERVERS = (*WEB, "ftp", "sftp", "ssh", "smb", "webhdfs", "webdav")
"""The protocols whose URLs name a server. The others name a bucket of one service."""
_S3_ONLY = {"anon", "config_kwargs", "endpoint_url", "key", "profile", "requester_pays", "secret"}
_WEB_ONLY = {"auth", "cookies", "headers"}
_CREDENTIALS = {"auth", "cookies", "params", "password", "token"}
_PLAIN_HEADER = re.compile(r"(?i)user-agent|accept(-\w+)?|referer|origin|cache-control|from|dnt")
_HOST_KEY = re.compile(r"[^/]+://[^/?#]+/?")


class JobStorageOptions(dict[str, Any]):
    """The options of one job or reader, which remember whose the unscoped credentials are.

    Workers get that memory with the options.
    """

    def __init__(self, options: StorageOptions) -> None:
        super().__init__(options)
        self.owners: dict[tuple[str, str], str] = {}
        """By the protocol that a credential is keyed by, if any, and its name."""


def for_job(options: StorageOptions | None) -> dict[str, Any] | None:
    """Validates the keys that name hosts."""
    for key, value in (options or {}).items():
        if "://" in key and not (_HOST_KEY.fullmatch(key) and isinstance(value, Mapping)):
            raise ValueError(
                'a key for a host has no path, and holds settings: {"https://host": {"headers": …}}'
            )
    return None if options is None else JobStorageOptions(options)


def options_for(url: str, options: StorageOptions | None) -> dict[str, Any]:
    """Raises `OptionError` if unscoped credentials would go to a job's second host."""
    if not options:
        return {}
    key, general = _for_protocol(protocol_of(url), options)
    if (own := _for_host(url, options)) is not None:
        return _merged(_without_credentials(general), own)
    place = origin_of(url) if protocol_of(url) in _SERVERS else f"{_family(protocol_of(url))[0]}://"
    owners = options.owners if isinstance(options, JobStorageOptions) else {}
    for name in _credentials_in(general):
        if (owner := owners.setdefault((key, name), place)) != place:
            scope = owner.removesuffix("://")
            raise OptionError(
                f"storage_options has {name!r} for no host in particular, and both {owner} and "
                f"{place} would get those credentials; say whose they are, as in "
                f'storage_options={{"{scope}": {{"{name}": ...}}}}'
            )
    return general


def options_after_redirect(url: str, options: StorageOptions | None) -> dict[str, Any]:
    """For another host, to which a server has sent us. It gets no credentials but its own."""
    general = _without_credentials(_for_protocol(protocol_of(url), options or {})[1])
    return _merged(general, _for_host(url, options or {}) or {})


def has_unscoped_web_credentials(options: StorageOptions | None) -> bool:
    found = (_credentials_in(_for_protocol(each, options or {})[1]) for each in WEB)
    return any(name not in ("token", "password") for names in found for name in names)


def claim_hosts(options: StorageOptions | None, urls: Iterable[str]) -> None:
    """Raises now if `options_for` would raise later, and then leaves the options as they were."""
    if isinstance(options, JobStorageOptions):
        trial = JobStorageOptions(options)
        trial.owners.update(options.owners)
        for origin in dict.fromkeys(origin_of(url) for url in urls if not is_local(url)):
            options_for(origin, trial)
        options.owners.update(trial.owners)


def _for_host(url: str, options: StorageOptions) -> StorageOptions | None:
    hosts = (key for key in options if "://" in key and origin_of(key) == origin_of(url))
    return next((options[key] for key in hosts), None)


def _for_protocol(protocol: str, options: StorageOptions) -> tuple[str, dict[str, Any]]:
    """The key under which a protocol's options lie, or "" if they are flat, and those options."""
    options = {key: value for key, value in options.items() if "://" not in key}
    if all(isinstance(value, Mapping) and _is_protocol(key) for key, value in options.items()):
        key = next((name for name in (protocol, *_family(protocol)) if name in options), "")
        return key, dict(options.get(key, {}))
    # A manifest on S3 may name videos on the web, and the other way round.
    if protocol in WEB and options.keys() & _S3_ONLY:
        return "", {key: options[key] for key in options.keys() & _WEB_ONLY}
    if protocol not in _SERVERS:
        return "", {key: value for key, value in options.items() if key not in _WEB_ONLY}
    return "", options


def _credentials_in(options: StorageOptions) -> list[str]:
    plain = _without_credentials(options)
    return [name for name, value in options.items() if value and plain.get(name) != value]


def _without_credentials(options: StorageOptions) -> dict[str, Any]:
    """Any header may be an API key, unless it is known not to be."""
    plain = {name: value for name, value in options.items() if name not in _CREDENTIALS}
    if headers := plain.get("headers"):
        plain["headers"] = {n: v for n, v in dict(headers).items() if _PLAIN_HEADER.fullmatch(n)}
    if session := plain.get("client_kwargs"):
        plain["client_kwargs"] = _without_credentials(session)
    return plain


def _merged(general: dict[str, Any], own: StorageOptions) -> dict[str, Any]:
    both = general.keys() & own.keys() & {"headers", "client_kwargs"}
    return general | dict(own) | {name: {**general[name], **own[name]} for name in both}


def _family(protocol: str) -> tuple[str, ...]:
    return next((family for family in _FAMILIES if protocol in family), (protocol,))


def _is_protocol(name: str) -> bool:
    import fsspec  # Not at the top, as validating options needn't load it.

    return name in fsspec.registry or name in fsspec.available_protocols()
