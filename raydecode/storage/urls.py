"""Paths and URLs: which store they name, and how to show them without their secrets."""

import os
import re
from collections.abc import Mapping
from typing import Any

Location = str | os.PathLike[str]
StorageOptions = Mapping[str, Any]

S3 = ("s3", "s3a")
WEB = ("http", "https")

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
# On other stores, a lone name before the @ may be a container, and a ? part of a key.
_USER_INFO = re.compile(r"(https?://)[^/\s?]*@|(?<=://)[^/\s@]*:[^/\s]*@", re.IGNORECASE)
_QUERY = re.compile(
    r"(https?://[^?\"\n]*?|://[^\s?'\"]*(?=\?\S*(?:sig|token|key|credential)\w*=))"
    r"\?(?=\S)(?:[^\s'\":]|[:'](?=[^\s,)]))*",
    re.IGNORECASE,
)


def protocol_of(location: str) -> str:
    """The store's protocol in lower case; ``"file"`` for a plain path."""
    match = _SCHEME.match(location)
    return match[1].lower() if match else "file"


def is_local(location: str) -> bool:
    return protocol_of(location) in ("file", "local")


def absolute(location: Location) -> str:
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
