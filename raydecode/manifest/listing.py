"""Lists the files behind a path, folder, glob or numbered range, on disk or on a store."""

import glob
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from raydecode.errors import ManifestError
from raydecode.manifest.inputs import InputFile, errors_named
from raydecode.storage.filesystems import filesystem
from raydecode.storage.urls import StorageOptions

Listing = list[tuple[str, InputFile]]  # Each file with its path below the searched folder.
_WILDCARD = re.compile(r"[*?\[]")
_RANGE = re.compile(r"\{([0-9]{1,9})\.\.([0-9]{1,9})\}")


def expand_range(location: str) -> list[str]:
    """Expands WebDataset's ``shard-{000..012}.tar``."""
    match = _RANGE.search(location)
    if not match or int(match[1]) > int(match[2]):
        return [location]
    before, after = location[: match.start()], location[match.end() :]
    numbers = range(int(match[1]), int(match[2]) + 1)
    return [f"{before}{number:0{len(match[1])}}{after}" for number in numbers]


def _numbered(location: str, look_up: Callable[[str], InputFile]) -> Listing:
    found = []
    for each in expand_range(location):
        with errors_named(each):
            found.append(("", look_up(each)))
    return found


def search_local(path: str) -> InputFile | tuple[Listing, bool]:
    """The file at a path, or else a listing and whether a pattern produced it."""
    if os.path.isdir(path):
        return list(_walk(path, "", frozenset())), False
    if os.path.exists(path):
        if not os.path.isfile(path):
            raise ManifestError(f"{path}: a manifest is read twice, so it can't be a pipe")
        return _local_file(path)
    if _RANGE.search(path):
        return _numbered(path, lambda each: InputFile(each, os.path.getsize(each))), True
    # The folders that exist are taken literally, even with brackets in their names.
    folder = os.path.abspath(path)
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    pattern = os.path.relpath(path, folder)
    if not _WILDCARD.search(pattern):
        raise FileNotFoundError(path)
    found: Listing = []
    for name in glob.iglob(pattern, root_dir=folder, recursive=True):
        match = os.path.normpath(os.path.join(folder, name))
        if not os.path.isdir(match):
            # A hidden name matches only if the pattern spells out its dot, and is then wanted.
            found.append((name.replace("/.", "/").lstrip("."), _local_file(match)))
        elif not pattern.endswith(("**", "**/*")):
            found.extend(_walk(match, name + "/", frozenset()))
    return found, True


def _walk(folder: str, below: str, parents: frozenset[str]) -> Iterator[tuple[str, InputFile]]:
    real = os.path.realpath(folder)
    if real in parents:  # A link back up the tree.
        return
    with os.scandir(folder) as listing:
        entries = list(listing)
    for entry in entries:
        if not entry.is_dir():
            yield below + entry.name, _local_file(entry.path)
        # Only root may list lost+found, on a mounted disk.
        elif entry.name != "lost+found" and not entry.name.startswith("."):
            yield from _walk(entry.path, f"{below}{entry.name}/", parents | {real})


def _local_file(path: str) -> InputFile:
    try:
        return InputFile(path, os.path.getsize(path))
    except OSError:  # A dangling link stays in the listing, to fail as its own row.
        return InputFile(path)


def search_remote(url: str, options: StorageOptions | None) -> InputFile | tuple[Listing, bool]:
    store, path = filesystem(url, options)
    store.dircache.clear()  # The Hub's client keeps an earlier call's listings.
    # The URL's own beginning is kept, since a store's paths may leave out its host.
    inner = path.strip("/")
    prefix = url.rstrip("/").removesuffix(inner) if url.rstrip("/").endswith(inner) else ""

    def file(name: str, info: Mapping[str, Any]) -> InputFile:
        location = prefix + name.lstrip("/") if inner and prefix else store.unstrip_protocol(name)
        return InputFile(location, info.get("size"), info.get("ETag") or info.get("etag"), options)

    def numbered(each: str) -> InputFile:
        return file(name := filesystem(each, options)[1], store.info(name))

    def visible(listing: Mapping[str, Mapping[str, Any]], folder: str) -> Listing:
        return [
            (below, file(name, info))
            for name, info in listing.items()
            if info["type"] != "directory" and not name.endswith("/")
            if "/." not in "/" + posixpath.dirname(below := name[len(folder) :].lstrip("/"))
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
