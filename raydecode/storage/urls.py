"""Paths and URLs: which store they name, and how to show them without their secrets."""

import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from raydecode.storage.secrets import redact as redact
from raydecode.storage.secrets import without_secrets as without_secrets

Location = str | os.PathLike[str]
StorageOptions = Mapping[str, Any]

S3 = ("s3", "s3a")
GCS = ("gs", "gcs")
AZURE = ("az", "abfs", "abfss")
WEB = ("http", "https")
MOST_WITNESSES = 256
"""How many of its hosts a job carries a URL of. `hosts` says why."""

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_TOPIC = re.compile(r"(?is)(.*\.mcap(?:\?[^#]*)?)#([^#]+)")
_USUAL_PORTS = {"http": ":80", "https": ":443"}
_HOST = re.compile(r"[^/]*//(?:[^/?#]*@)?([^/?#]*)")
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


def is_hub_repository(location: str) -> bool:
    """Whether it lies in a Git repository on the Hugging Face Hub, which has buckets too."""
    return protocol_of(location) == "hf" and host_of(location) != "buckets"


def absolute(location: Location) -> str:
    """A URL as it is, or a local path that means the same in every process."""
    text = os.fspath(location)
    if not is_local(text):
        return text
    if match := _SCHEME.match(text):
        text = text[match.end() :]
    return os.path.abspath(os.path.expanduser(text))


def path_of(location: str) -> str:
    """The location without an HTTP query string."""
    is_web = "?" in location and protocol_of(location) in WEB
    return location.partition("?")[0] if is_web else location


def split_topic(uri: str) -> tuple[str, str | None]:
    """A log's file and the topic in it, from ``a.mcap#/front``. Other URIs have no topic."""
    match = "#" in uri and _TOPIC.fullmatch(uri)
    return (match[1], match[2]) if match and not os.path.lexists(uri) else (uri, None)


def is_log(uri: str) -> bool:
    """Whether it names an MCAP log, or a topic in one."""
    return path_of(split_topic(uri)[0]).lower().endswith(".mcap")


def is_whole_log(uri: str) -> bool:
    return is_log(uri) and not split_topic(uri)[1]


def host_of(url: str) -> str:
    """A web server's name and port, or a bucket's name."""
    match = _HOST.match(url)
    return match[1].lower() if match else ""


def origin_of(url: str) -> str:
    """A URL's protocol, host and port, as in ``https://host``. The usual port is left out."""
    protocol = protocol_of(url)
    return f"{protocol}://{host_of(url).removesuffix(_USUAL_PORTS.get(protocol, ''))}"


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
        "chained URLs (with ::) can't be used; give the store's own URL. A zip or tar file can "
        "be the manifest, or its root"
    )


_SURROGATE = re.compile("[\udc80-\udcff]")
_ESCAPE = re.compile(rb"\\x([0-9a-f]{2})")


def escaped(path: str) -> str:
    """A path from the operating system as valid text, from which `local_path` finds it again."""
    if path.isascii() or not _SURROGATE.search(path):
        return path
    text = _SURROGATE.sub(lambda byte: f"\\x{ord(byte[0]) & 0xFF:02x}", path)
    if "\\" in path or os.path.lexists(text):  # It would be taken for another file's name.
        data = path.encode(errors="surrogateescape")
        return "".join("/" if byte == ord("/") else f"\\x{byte:02x}" for byte in data)
    return text


def local_path(uri: str) -> str:
    """The path to open for a local URI. A file that has the very name comes first."""
    if "\\x" not in uri or os.path.lexists(uri):
        return uri
    return os.fsdecode(_ESCAPE.sub(lambda byte: bytes([int(byte[1], 16)]), os.fsencode(uri)))
