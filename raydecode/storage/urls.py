"""Paths and URLs: which store they name, and how to show them without their secrets."""

import os
import re
from collections.abc import Collection, Mapping
from typing import Any

Location = str | os.PathLike[str]
StorageOptions = Mapping[str, Any]

S3 = ("s3", "s3a")
WEB = ("http", "https")
MOST_WITNESSES = 256
"""How many of its hosts a job carries a URL of. `hosts` says why."""

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
# On other stores, a lone name before the @ may be a container, and a ? part of a key.
_USER_INFO = re.compile(
    r"(https?://)[^/\s?]*@|(?<=://)[^/\s@]*:[^/\s]*@"
    r"|(?<=://)[^/\s@:?\[]*:(?![0-9]*[/?]|:)[^\s@]*@",  # A password with a / in it is no port.
    re.IGNORECASE,
)
_QUERY = re.compile(
    r"(https?://[^?\"\n]*?|://[^\s?'\"]*(?=\?\S*(?:sig|token|key|credential)\w*=))"
    r"\?(?=\S)(?:[^\s'\":]|[:'](?=[^\s,)]))*",
    re.IGNORECASE,
)
_HOST = re.compile(r"[^/]*//(?:[^/?#]*@)?([^/?#]*)")
_SIGNATURE = re.compile(r"(?i)(x-[a-z]+-signature|signature|sig)=")
_SIGNING = re.compile(
    r"(?i)x-(amz|goog|oss)-|("
    r"signature|expires|awsaccesskeyid|googleaccessid|ossaccesskeyid|security-token"  # S3 v2's kin.
    r"|policy|key-pair-id|hash-algorithm"  # CloudFront.
    r"|sig|sv|ss|srt|sr|sp|st|se|si|sip|spr|sdd|ses|scid|saoid|suoid|sduoid"  # Azure's SAS.
    r"|skoid|sktid|skdutid|skt|ske|sks|skv)="
)
# An object's name may have :: in it too.
_CHAIN = re.compile(
    r"(^|/)(simplecache|filecache|blockcache|cached)::|^(zip|tar|libarchive|reference|dir)://.*::"
    r"|::[A-Za-z][A-Za-z0-9+.-]+://"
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


def unsigned(url: str) -> str:
    """The URL without its password and signature: the same however often it is signed again.

    Unlike `redact`, it keeps the parameters that may say which file is meant.
    """
    head, mark, query = url.partition("?")
    pairs = query.split("&")
    if any(map(_SIGNATURE.match, pairs)):
        query = "&".join(pair for pair in pairs if not _SIGNING.match(pair))
        mark = mark if query else ""
    return _USER_INFO.sub(r"\1", head + mark + query, count=1)


def host_of(url: str) -> str:
    """A web server's name and port, or a bucket's name."""
    match = _HOST.match(url)
    return match[1].lower() if match else ""


def may_be_unreachable(uri: str, witnesses: Collection[str]) -> bool:
    """Whether a job with these witnesses might go on without this file's host."""
    return protocol_of(uri) in WEB and not (
        len(witnesses) == 1 and host_of(uri) == host_of(*witnesses)
    )


def chain_problem(location: str) -> str | None:
    """Why a chained fsspec URL, such as ``zip://a.mp4::s3://b/c.zip``, is refused."""
    if "::" not in location or protocol_of(location) in WEB or not _CHAIN.search(location):
        return None
    return (
        "chained URLs (with ::) can't be used; give the store's own URL, and unpack an archive "
        "unless it is a plain tar file, which can be the manifest"
    )
