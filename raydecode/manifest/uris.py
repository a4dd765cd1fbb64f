"""URIs as users type them, resolved to absolute paths and URLs."""

from __future__ import annotations

import functools
import os
import posixpath
import re
from urllib.parse import quote, unquote

import pyarrow as pa
import pyarrow.compute as pc

from raydecode.manifest.files import is_http

_URL = r"^[A-Za-z][A-Za-z0-9+.-]+://"
_IS_URL = re.compile(_URL)
_FILE_URL = re.compile(r"(?:file|local):(?://localhost(?=/)|//|(?=/))", re.IGNORECASE)
# What joining to the base folder doesn't settle.
_IRREGULAR = r"^(~|(?i:file|local):/|$)|(^|/)\.\.?(/|$)|//|/$"
_LOCAL_URL = r"^(?i:file|local)://"
# Below this, a loop beats the fixed cost of Arrow's regular expressions.
_FEW = 128


def resolve_uri(uri: str, base: str) -> str:
    """An absolute path or a URL. ``base`` is the absolute folder of a relative ``uri``."""
    if match := _FILE_URL.match(uri):
        path = _resolve_folder(uri[match.end() :], base)
        # `Path.as_uri` writes a space as %20, while fsspec and people leave names as they are.
        return unquote(path) if "%" in path and not os.path.exists(path) else path
    if _IS_URL.match(uri):
        return uri
    if is_http(base) and not uri.startswith(("/", "~")):
        uri = quote(uri)  # It is a file's name, in which `#`, `?` and `%` mean nothing.
    folder, slash, name = uri.rpartition("/")
    if name in ("", ".", "..") or uri == "~":
        return _resolve_folder(uri, base)
    return f"{_resolve_folder(folder or slash, base).rstrip('/')}/{name}"


@functools.lru_cache(maxsize=1024)
def _resolve_folder(folder: str, base: str) -> str:
    if folder.startswith("~") and "\0" not in folder:
        folder = os.path.expanduser(folder)
    if (match := _IS_URL.match(base)) and not folder.startswith("/"):
        return match[0] + posixpath.normpath(posixpath.join(base[match.end() :], folder))
    path = os.path.join(base, folder)
    tidy = os.path.normpath(path)
    # After a link, `..` leads to the parent of the link's target.
    if ".." in path and "\0" not in path and os.path.realpath(path) != os.path.realpath(tidy):
        return os.path.realpath(path)
    return tidy


def resolve_uris(uris: pa.Array, base: str) -> pa.Array:
    """`resolve_uri` of each string, without its outer white space. A blank one becomes null."""
    if len(uris) <= _FEW:
        return _one_by_one(uris, base)
    encoded = uris.dictionary_encode()
    if is_http(base):
        return _one_by_one(encoded.dictionary, base).take(encoded.indices)
    names = pc.utf8_trim_whitespace(encoded.dictionary)
    remote = pc.and_not(
        pc.match_substring_regex(names, _URL), pc.match_substring_regex(names, _LOCAL_URL)
    )
    complete = pc.or_(remote, pc.starts_with(names, "/"))
    joined = pc.binary_join_element_wise(base.rstrip("/"), names, "/")
    resolved = pc.if_else(complete, names, joined)
    irregular = pc.and_not(pc.match_substring_regex(names, _IRREGULAR), remote)
    if irregular.true_count:
        others = _one_by_one(names.filter(irregular), base)
        resolved = pc.replace_with_mask(resolved, irregular, others)
    return resolved.take(encoded.indices)


def _one_by_one(uris: pa.Array, base: str) -> pa.Array:
    typed = uris.to_pylist()
    resolved = {uri: resolve_uri(uri.strip(), base) for uri in set(typed) if uri and uri.strip()}
    return pa.array([resolved.get(uri) for uri in typed], pa.string())
