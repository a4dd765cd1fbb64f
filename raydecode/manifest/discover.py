"""From a path, folder, glob or URL to the files that make up a manifest."""

from __future__ import annotations

import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from raydecode.errors import ManifestError
from raydecode.manifest.inputs import (
    COMPRESSED,
    File,
    Kind,
    blaming,
    compressed_archive,
    is_http,
    kind_of,
)
from raydecode.manifest.values import resolve_uri
from raydecode.storage.filesystems import filesystem
from raydecode.storage.urls import StorageOptions, is_local, redact

# Each file with its path below the folder that was searched.
Found = list[tuple[str, File]]

_WILDCARD = re.compile(r"[*?\[]")
_RANGE = re.compile(r"\{([0-9]{1,9})\.\.([0-9]{1,9})\}")
_TABLES: tuple[Kind, ...] = ("parquet", "delimited", "jsonl")
_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".numbers", ".feather", ".arrow", ".pkl")


def find_files(source: str, storage_options: StorageOptions | None) -> tuple[Kind, list[File]]:
    """The kind of manifest at a location, and its files."""
    if not source.strip():
        raise ManifestError("the manifest's path is empty")
    location = resolve_uri(source, os.getcwd())
    if is_http(location):
        kind, files = _on_the_web(location, storage_options)
    else:
        with blaming(location):
            search = _search_local if is_local(location) else _search_remote
            found = search(location, storage_options)
        if isinstance(found, File):
            kind, files = kind_of(found.path) or _sniff(found), [found]
        else:
            kind, files = _choose(location, *found)
    if kind == "archive":
        raise compressed_archive(files[0])
    return kind, files


def _on_the_web(url: str, storage_options: StorageOptions | None) -> tuple[Kind, list[File]]:
    """A URL names one file, or a numbered range of tar shards; nothing is listed or fetched."""
    file = File(url, storage_options=storage_options)
    if file.path.endswith("/") or "*" in file.path:
        raise ManifestError(f"{file}: a web server can't be listed; give a list of URLs instead")
    kind = kind_of(file.path) or "video"
    urls = _expand_range(url) if kind == "tar" else [url]
    return kind, [File(each, storage_options=storage_options) for each in urls]


def _expand_range(location: str) -> list[str]:
    """WebDataset's ``shard-{000..012}.tar``."""
    match = _RANGE.search(location)
    if not match or int(match[1]) > int(match[2]):
        return [location]
    before, after = location[: match.start()], location[match.end() :]
    numbers = range(int(match[1]), int(match[2]) + 1)
    return [f"{before}{number:0{len(match[1])}}{after}" for number in numbers]


def _numbered(location: str, look_up: Callable[[str], File]) -> Found:
    found = []
    for each in _expand_range(location):
        with blaming(each):
            found.append(("", look_up(each)))
    return found


def _search_local(path: str, _: StorageOptions | None) -> File | tuple[Found, bool]:
    """The file itself, or the files found and whether a pattern chose them."""
    if os.path.isdir(path):
        return list(_walk(path, "", frozenset())), False
    if os.path.exists(path):
        if not os.path.isfile(path):
            raise ManifestError(f"{path}: a manifest is read twice, so it can't be a pipe")
        return _local_file(path)
    if _RANGE.search(path):
        return _numbered(path, lambda each: File(each, os.path.getsize(each))), True
    # The folders that exist are taken literally, even with brackets in their names.
    folder = path
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    pattern = os.path.relpath(path, folder)
    if not _WILDCARD.search(pattern):
        raise FileNotFoundError(path)
    found: Found = []
    for name in glob.iglob(pattern, root_dir=folder, recursive=True):
        match = os.path.normpath(os.path.join(folder, name))
        if not os.path.isdir(match):
            found.append((name, _local_file(match)))
        elif not pattern.endswith(("**", "**/*")):
            found.extend(_walk(match, name + "/", frozenset()))
    return found, True


def _walk(folder: str, below: str, parents: frozenset[str]) -> Iterator[tuple[str, File]]:
    real = os.path.realpath(folder)
    if real in parents:  # A link back up the tree.
        return
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if not entry.name.startswith(".")]
    for entry in entries:
        if not entry.is_dir():
            yield below + entry.name, _local_file(entry.path)
        elif entry.name != "lost+found":  # At the top of a mounted disk, and only root may look.
            yield from _walk(entry.path, f"{below}{entry.name}/", parents | {real})


def _local_file(path: str) -> File:
    try:
        return File(path, os.path.getsize(path))
    except OSError:  # A dangling link stays in the listing, to fail as its own row.
        return File(path)


def _search_remote(url: str, options: StorageOptions | None) -> File | tuple[Found, bool]:
    store, path = filesystem(url, options)
    # The URL's own beginning is kept, since a store's paths may leave out its host.
    inner = path.strip("/")
    prefix = url.rstrip("/").removesuffix(inner) if url.rstrip("/").endswith(inner) else ""

    def file(name: str, info: Mapping[str, Any]) -> File:
        location = prefix + name.lstrip("/") if inner and prefix else store.unstrip_protocol(name)
        return File(location, info.get("size"), info.get("ETag") or info.get("etag"), options)

    def numbered(each: str) -> File:
        return file(name := store._strip_protocol(each), store.info(name))

    def visible(listing: Mapping[str, Mapping[str, Any]], folder: str) -> Found:
        return [
            (below, file(name, info))
            for name, info in listing.items()
            if info["type"] != "directory" and not name.endswith("/")
            if "/." not in "/" + (below := name[len(folder) :].lstrip("/"))
        ]

    try:
        info = store.info(path)
    except FileNotFoundError:
        if _RANGE.search(path):
            return _numbered(url, numbered), True
        if not (wildcard := _WILDCARD.search(path)):
            raise
        folder = path[: wildcard.start()].rpartition("/")[0]
        matches = store.glob(path, detail=True)
        if not path.endswith(("**", "**/*")):
            for name in [name for name, info in matches.items() if info["type"] == "directory"]:
                matches.update(store.find(name, detail=True))
        return visible(matches, folder), True
    if info["type"] != "directory":
        return file(path, info)
    return visible(store.find(path, detail=True), path), False


def _choose(location: str, found: Found, by_pattern: bool) -> tuple[Kind, list[File]]:
    """Videos if there are any, or else tar shards, or else tables."""
    groups: dict[Kind | None, list[File]] = defaultdict(list)
    for below, file in found:
        kind = kind_of(file.path)
        # Spark's `_SUCCESS` and `_temporary/` are no part of a table, but `_x.mp4` is a video.
        if kind in ("video", "tar") or "/_" not in "/" + below:
            groups[kind].append(file)
    tables = [kind for kind in _TABLES if kind in groups]
    if len(tables) > 1 and not groups.keys() & {"video", "tar"}:
        raise ManifestError(
            f"{redact(location)} holds tables of different formats, such as "
            f"{groups[tables[0]][0]} and {groups[tables[1]][0]}; name one file, or use a glob"
        )
    order: tuple[Kind, ...] = ("video", "tar", *_TABLES, "archive", "json", "text")
    for kind in order:
        if kind in groups:
            return kind, groups[kind]
    if by_pattern and groups:
        return _sniff(min(groups[None], key=lambda file: file.location)), groups[None]
    what = "no file matches it" if by_pattern else "it holds no videos, tar shards or tables"
    raise ManifestError(f"{redact(location)}: the manifest is empty: {what}")


def _sniff(file: File) -> Kind:
    """What a file without a known extension is, going by its first bytes."""
    if file.path.lower().endswith(_OTHER_FORMATS):
        raise ManifestError(f"{file}: this format can't be read; save it as CSV or Parquet")
    with file.open() as stream:
        head = stream.read(512)
    if head.startswith(b"PAR1"):
        return "parquet"
    if head[257:262] == b"ustar":
        return "tar"
    if head.startswith(COMPRESSED):
        return "archive"
    if re.search(rb"[\x00-\x08]", head) and not head.startswith((b"\xff\xfe", b"\xfe\xff")):
        return "video"
    return "jsonl" if head.lstrip().startswith(b"{") else "text"
