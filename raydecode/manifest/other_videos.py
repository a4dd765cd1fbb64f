"""Finds the videos of a folder or an archive that their names don't show to be videos."""

import mimetypes
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import partial
from itertools import compress
from typing import TypeVar

from raydecode.errors import VideoError
from raydecode.manifest.inputs import InputFile, map_files
from raydecode.stats import Stats
from raydecode.storage import Storage, VideoRef
from raydecode.storage.urls import escaped
from raydecode.storage.zip_member import unzipped

T = TypeVar("T")

_TRIED = 16
"""So many files of one extension stand for the others, if none of them is a video, or most are."""
_PICTURES = ("png_pipe", "mjpeg")
"""FFmpeg opens still pictures as these formats."""
_MAY_BE_ANIMATED = (".webp", ".apng")
_UNFINISHED = (".part", ".partial", ".crdownload", ".download", ".tmp")
_TYPES = mimetypes.MimeTypes()  # Python's own table, and not the machine's.
_NO_VIDEO = ("not_a_video", "no_video_stream", "empty_file", "not_found")


def videos_among(files: Iterable[InputFile]) -> list[InputFile]:
    """The files that seem to be videos, of those whose extension names no other kind of file."""
    # A pipe, a socket and a dangling link have no size.
    ordered = sorted((file for file in files if file.size), key=lambda file: file.location)
    return by_sampling(((file.path, file) for file in ordered), partial(map_files, has_video))


def by_sampling(
    named: Iterable[tuple[str, T]], are_videos: Callable[[Sequence[T]], Iterable[bool]]
) -> list[T]:
    """Tests a few of each extension. If most are videos, so are the rest, or they fail as rows."""
    by_extension: dict[str, list[T]] = defaultdict(list)
    for name, each in named:
        extension = posixpath.splitext(name)[1].lower()
        kind = "" if extension in _MAY_BE_ANIMATED else _TYPES.types_map[True].get(extension, "")
        if not kind.startswith(("image/", "audio/", "text/")) and extension not in _UNFINISHED:
            by_extension[extension].append(each)
    videos: list[T] = []
    for alike in by_extension.values():
        spread = alike[:: -(-len(alike) // _TRIED)]
        found = list(compress(spread, are_videos(spread)))
        if 2 * len(found) > len(spread):
            videos += alike
        elif found:
            videos += found if spread == alike else compress(alike, are_videos(alike))
    return videos


def has_video(file: InputFile, offset: int = 0, length: int | None = None) -> bool:
    """Also true of a file that is damaged or can't be read, which then fails as its own row."""
    from raydecode.video.container import demux, webp  # FFmpeg is slow to load.

    key = VideoRef(escaped(file.location), offset, length)
    try:
        stored = Storage(file.storage_options).open(key, Stats(), length or file.size)
        with closing(unzipped(key, stored)) as source:
            data = demux.SourceFile(source)
            if webp.is_webp(data.source):
                return webp.is_animated(data)
            container, stream = demux.open_container(data)
            with container:
                return container.format.name not in _PICTURES and stream.frames != 1
    except VideoError as error:
        return error.kind not in _NO_VIDEO
