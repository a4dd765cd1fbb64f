"""URIs as users type them, resolved to absolute paths and URLs."""

from __future__ import annotations

import functools
import os
import posixpath
import re
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from raydecode.storage.locations import absolute

_URL = r"^[A-Za-z][A-Za-z0-9+.-]+://"
_IS_URL = re.compile(_URL)
_FILE_URL = re.compile(r"(?:file|local):(?://localhost(?=/)|//|(?=/))", re.IGNORECASE)
# What joining to the base folder doesn't settle.
_IRREGULAR = r"^(~|(?i:file|local):/)|(^|/)\.\.?(/|$)|(^|[^:])//|/$"
# Below this, a loop beats the fixed cost of Arrow's regular expressions.
_FEW = 128


def resolve_uri(uri: str, base: str) -> str:
    """An absolute path or a URL. ``base`` is the absolute folder of a relative ``uri``."""
    if match := _FILE_URL.match(uri):
        path = absolute(uri[match.end() :])
        # `Path.as_uri` writes a space as %20, while fsspec and people leave names as they are.
        return unquote(path) if "%" in path and not os.path.exists(path) else path
    if _IS_URL.match(uri):
        return uri
    folder, slash, name = uri.rpartition("/")
    if name in ("", ".", "..") or uri == "~":
        return _resolve_folder(uri, base)
    return f"{_resolve_folder(folder or slash, base).rstrip('/')}/{name}"


@functools.lru_cache(maxsize=1024)
def _resolve_folder(folder: str, base: str) -> str:
    if folder.startswith("~") and "\0" not in folder:
        folder = os.path.expanduser(folder)
    if folder.startswith("/"):
        return os.path.normpath(folder)
    scheme = match[0] if (match := _IS_URL.match(base)) else ""
    return scheme + posixpath.normpath(posixpath.join(base[len(scheme) :], folder))


def resolve_uris(uris: pa.Array, base: str) -> pa.Array:
    """`resolve_uri` of each string, without its outer white space. A blank one becomes null."""
    if len(uris) <= _FEW:
        return _one_by_one(uris, base)
    encoded = uris.dictionary_encode()
    names = pc.utf8_trim_whitespace(encoded.dictionary)
    complete = pc.match_substring_regex(names, _URL + "|^/")
    joined = pc.binary_join_element_wise(base.rstrip("/"), names, "/")
    resolved = pc.if_else(complete, names, joined)
    irregular = pc.or_(pc.match_substring_regex(names, _IRREGULAR), pc.equal(names, ""))
    if irregular.true_count:
        others = _one_by_one(names.filter(irregular), base)
        resolved = pc.replace_with_mask(resolved, irregular, others)
    return resolved.take(encoded.indices)


def _one_by_one(uris: pa.Array, base: str) -> pa.Array:
    typed = uris.to_pylist()
    resolved = {uri: resolve_uri(uri.strip(), base) for uri in set(typed) if uri and uri.strip()}
    return pa.array([resolved.get(uri) for uri in typed], pa.string())
