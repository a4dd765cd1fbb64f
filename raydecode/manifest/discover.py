"""Chooses which of a source's files are the manifest, and picks their format."""

import os
import posixpath
import re
from collections import Counter, defaultdict
from fnmatch import fnmatch
from typing import Any

from raydecode.errors import ManifestError, logger
from raydecode.manifest.formats import Format, Rank
from raydecode.manifest.formats.archive import Archive
from raydecode.manifest.formats.arrow import Arrow
from raydecode.manifest.formats.csv import Csv
from raydecode.manifest.formats.in_memory import Videos
from raydecode.manifest.formats.json import JsonLines
from raydecode.manifest.formats.mcap import Logs, topics_in
from raydecode.manifest.formats.parquet import Parquet
from raydecode.manifest.formats.tar import CompressedArchive, Tar
from raydecode.manifest.formats.zip_archive import Zip
from raydecode.manifest.inputs import InputFile, errors_named, is_http
from raydecode.manifest.listing import Listing, expand_range, search_local, search_remote
from raydecode.manifest.other_videos import videos_among
from raydecode.manifest.values import resolve_uri
from raydecode.storage.filesystems import refuse_chain
from raydecode.storage.folder import Folder, Forbidden
from raydecode.storage.frame_files import is_image, is_pattern
from raydecode.storage.urls import (
    StorageOptions,
    absolute,
    chain_problem,
    is_local,
    is_whole_log,
    redact,
    split_topic,
)

_VIDEOS, _LOGS = Videos(), Logs()
# Where a file's name fits several formats or none, the first that recognises its bytes wins, or
# else the last. Videos and Csv accept almost any binary and text, so add new formats first.
FORMATS: tuple[Format, ...] = (
    Parquet(),
    Arrow(),
    Tar(),
    Zip(),
    _LOGS,
    CompressedArchive(),
    _VIDEOS,
    JsonLines(),
    Csv(),
)

Discovery = tuple[Format, list[InputFile]]

_OF_SHARDS = Rank.SHARDS, Rank.ARCHIVES
_UNSUPPORTED = (".xlsx", ".xls", ".ods", ".numbers", ".pkl")
_METADATA = re.compile(r"(.*/)?metadata\.(csv|jsonl|parquet)")
_OUR_RECORD = re.compile(r".+/_(run|index|proxies)\.json")


def discover(source: Any, storage_options: StorageOptions | None) -> Discovery | None:
    """A source's format and its files in path order, or None if it holds the rows itself."""
    if isinstance(source, str | os.PathLike):
        source = [source]
    elif not (isinstance(source, list | tuple) and source and all(map(_is_manifest_file, source))):
        return None
    formats, lists = zip(*(_find(os.fspath(path), storage_options) for path in source), strict=True)
    if len(set(formats)) > 1:
        raise ManifestError("the manifest's files are of different formats; give them one")
    return formats[0], sorted(set().union(*lists), key=lambda file: file.location)


def videos_in(location: str, storage_options: StorageOptions | None, is_range: bool) -> list[str]:
    """The videos of a folder or a glob, or else the location itself.

    A store's folder ends in a slash. A log stands for each of its cameras' topics. An archive is
    refused, unless a byte range of it is meant.
    """

    def with_topics(uri: str) -> list[str]:
        resolved = resolve_uri(uri, os.getcwd())
        topics = topics_in(resolved, storage_options) if is_whole_log(resolved) else []
        return [f"{uri}#{topic}" for topic in topics] or [uri]

    if not (os.path.isdir(absolute(location)) or location.endswith("/") or _is_glob(location)):
        if not is_range and isinstance(classify(InputFile(location))[1][0], Archive):
            raise ManifestError(
                f"{redact(location)} is an archive. `raydecode catalog` describes its videos, and "
                "gives each one's --offset and --length"
            )
        return with_topics(location)
    kind, files = _find(location, storage_options)
    if not isinstance(kind, Videos):
        raise ManifestError(
            f"{redact(location)} holds no video files. `raydecode plan` describes a manifest, and "
            "`raydecode status` an extraction"
        )
    return [each for uri in sorted(file.location for file in files) for each in with_topics(uri)]


def file_in(source: object, name: str, storage_options: StorageOptions | None) -> bytes | None:
    """The contents of a file that marks a kind of folder, if the source is a folder that has it."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        return None
    if chain_problem(os.fspath(source)):
        return None
    folder = Folder(source, storage_options)
    if folder.is_local:
        if not os.path.isfile(f"{folder.location}/{name}"):
            return None
    elif is_http(folder.location) or classify(InputFile(folder.location))[0] != Rank.UNKNOWN:
        return None
    try:
        return folder.read(name)
    except Forbidden:
        return None  # S3 answers 403 for a missing key if the caller may not list.


def classify(file: InputFile) -> tuple[Rank, tuple[Format, ...]]:
    """A file's rank and the formats that it may have, by its extension."""
    name = file.path.lower()
    if formats := tuple(each for each in FORMATS if name.endswith(each.extensions)):
        return formats[0].rank, formats
    formats = tuple(each for each in FORMATS if name.endswith(each.generic_extensions))
    return (Rank.GENERIC, formats) if formats else (Rank.UNKNOWN, FORMATS)


def _is_glob(location: str) -> bool:
    return "*" in location and not (is_http(location) or os.path.lexists(absolute(location)))


def _is_manifest_file(item: Any) -> bool:
    """Whether a list's item names a table or a shard, not a video."""
    is_path = isinstance(item, str | os.PathLike)
    return is_path and classify(InputFile(os.fspath(item)))[0] in (*_OF_SHARDS, Rank.TABLES)


def _identify(file: InputFile) -> Format:
    """A file's format. Its first bytes are read only if its extension doesn't decide."""
    rank, formats = classify(file)
    if len(formats) == 1:
        return formats[0]
    if rank == Rank.UNKNOWN and is_http(file.location):  # Such as `/watch?v=1`.
        return _VIDEOS
    if rank == Rank.UNKNOWN and file.path.lower().endswith(_UNSUPPORTED):
        raise ManifestError(f"{file}: this format can't be read; save it as CSV or Parquet")
    with file.open() as stream:
        head = stream.read(512)
    return next((each for each in formats if each.recognises(head)), formats[-1])


def _find(source: str, options: StorageOptions | None) -> Discovery:
    if not source.strip():
        raise ManifestError("the manifest's path is empty")
    refuse_chain(source)
    location = resolve_uri(source, os.getcwd())
    logs, topic = split_topic(location)
    if topic and _is_glob(logs):
        uris = (f"{file.location}#{topic}" for file in _find(logs, options)[1])
        return _VIDEOS, [InputFile(uri, storage_options=options) for uri in uris]
    if topic or is_pattern(location):
        return _VIDEOS, [InputFile(location, storage_options=options)]
    if is_http(location):  # A URL names one file, or a numbered range of shards.
        file = InputFile(location, storage_options=options)
        if file.path.endswith("/") or "*" in file.path:
            raise ManifestError(f"{file}: a web server can't be listed; give a list of URLs")
        urls = expand_range(location) if classify(file)[0] in _OF_SHARDS else [location]
        return _identify(file), [InputFile(url, storage_options=options) for url in urls]
    with errors_named(location):
        found = search_local(location) if is_local(location) else search_remote(location, options)
    if isinstance(found, InputFile):
        return _identify(found), [found]
    listing, by_pattern = found
    kind, files = _choose(redact(location), _without_our_own(listing) or listing, by_pattern)
    if not by_pattern and isinstance(kind, Parquet) and "_run.json" in dict(listing):
        raise ManifestError(
            f"{redact(location)} is an extraction; give it to read_frames, Loader or extract, or "
            "give its rows. `raydecode status` describes it"
        )
    return kind, files


def _without_our_own(listing: Listing) -> Listing:
    """Leaves out the clips, shards and tables that raydecode wrote among their sources."""
    folders = {posixpath.dirname(below) for below, _ in listing if _OUR_RECORD.fullmatch(below)}
    subfolders = tuple(f"{folder}/" for folder in folders)
    return [(below, file) for below, file in listing if not below.startswith(subfolders)]


def _choose(location: str, listing: Listing, by_pattern: bool) -> Discovery:
    """Picks the files of the lowest `Rank` from a listing."""
    groups: dict[tuple[Rank, int], list[InputFile]] = defaultdict(list)
    unknown, hidden = [], []
    for below, file in listing:
        rank, formats = classify(file)
        if (name := posixpath.basename(below)).startswith("."):
            if rank == Rank.VIDEOS and not name.startswith("._"):  # macOS's `._a.mp4` is none.
                hidden.append(file)
            continue
        if rank == Rank.UNKNOWN:
            unknown.append(file)
        # Spark's `_SUCCESS` and `_temporary/` are no part of a table, but `_x.mp4` is a video.
        if (rank < Rank.TABLES or "/_" not in "/" + below) and (by_pattern or rank < Rank.UNKNOWN):
            groups[rank, FORMATS.index(formats[0])].append(file)
    videos = Rank.VIDEOS, FORMATS.index(_VIDEOS)
    is_of_videos = videos in groups or all(rank >= Rank.ARCHIVES for rank, _ in groups)
    known = groups.get(videos, [])
    folders = _of_frames(unknown, location if by_pattern else "*")
    if is_of_videos and (files := known + _not_linked_to(known, videos_among(unknown))):
        _warn_of_the_rest(location, listing, hidden)
        apart = {file.folder for file in files}  # Images beside videos are their thumbnails.
        left = [each for each in folders if each.location.rstrip("/") not in apart]
        _warn(location, "videos", left, "Give folders of frames as a manifest of their own")
        return _VIDEOS, files
    if folders and all(rank >= Rank.GENERIC for rank, _ in groups):
        if not by_pattern:
            _refuse_lists(location, listing, folders)
        return _VIDEOS, folders
    if not groups:
        what = "no file matches it" if by_pattern else "it holds no videos, shards or tables"
        raise ManifestError(f"{location}: the manifest is empty: {what}")
    best, *others = sorted(groups)
    if others and best[0] == others[0][0] == Rank.TABLES:
        raise ManifestError(
            f"{location} holds tables of different formats, such as {groups[best][0]} and "
            f"{groups[others[0]][0]}; name one file, or use a glob"
        )
    if best[0] in _OF_SHARDS:
        left = [file for key in others if key[0] in _OF_SHARDS for file in groups[key]] + folders
        what = f"files such as {groups[best][0]}"
        _warn(location, what, left, "Give each kind as a manifest of its own")
    return _identify(min(groups[best], key=lambda file: file.location)), groups[best]


def _of_frames(files: list[InputFile], pattern: str) -> list[InputFile]:
    """The folders that hold several images, and others at their depth that hold one, as videos.

    There are none if the pattern chose among the images.
    """
    images, last = [file for file in files if is_image(file.path)], posixpath.basename(pattern)
    if last.strip("*") and any(fnmatch(posixpath.basename(file.path), last) for file in images):
        return []
    counts = Counter(file.folder for file in images)
    depths = {folder.count("/") for folder, count in counts.items() if count > 1}
    return [
        InputFile(
            folder if is_local(folder) else f"{folder}/", None, None, files[0].storage_options
        )
        for folder in counts
        if folder.count("/") in depths
    ]


def _refuse_lists(location: str, listing: Listing, folders: list[InputFile]) -> None:
    """Text among or below frames is their labels. Above them, it may be a list of videos."""
    inner = {folder.location.rstrip("/") for folder in folders}
    for below, file in listing:
        is_above = "/" not in below and file.folder not in inner
        if is_above and classify(file)[0] == Rank.GENERIC and not below.startswith((".", "_")):
            raise ManifestError(
                f"{location} holds {file}, and folders of frames such as {folders[0]}; name that "
                f"file if it lists videos, or else the folders, as {location}/*"
            )


def _not_linked_to(links: list[InputFile], files: list[InputFile]) -> list[InputFile]:
    """A Hugging Face cache holds each video as a nameless blob, and again as a link to that."""
    if not (files and is_local(files[0].location)):
        return files
    targets = {os.path.realpath(link.location) for link in links}
    return [file for file in files if os.path.realpath(file.location) not in targets]


def _warn_of_the_rest(location: str, listing: Listing, hidden: list[InputFile]) -> None:
    """Names what a folder of videos also holds, if a user may expect that to be read."""
    tables = [file for below, file in listing if _METADATA.fullmatch(below)]
    archives = [file for _, file in listing if classify(file)[0] in _OF_SHARDS]
    for files, advice in (
        (tables, 'For its columns, give it as the manifest, with columns={"uri": "file_name"}'),
        (archives, "Give zip, tar or MCAP files as a manifest of their own"),
        (hidden, "A name that begins with a dot is hidden; rename it, or list it in a manifest"),
    ):
        _warn(location, "videos", files, advice)


def _warn(location: str, kind: str, left_out: list[InputFile], advice: str) -> None:
    if left_out:
        others = f", and so are {len(left_out) - 1:,} more like it" if left_out[1:] else ""
        message = "%s is read as a folder of %s, so %s is left out%s. %s"
        logger.warning(message, location, kind, min(left_out, key=repr), others, advice)
