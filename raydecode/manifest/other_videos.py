"""Finds the videos of a folder that their names don't show to be videos."""

import mimetypes
import posixpath
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from itertools import compress

from raydecode.errors import VideoError
from raydecode.manifest.inputs import InputFile, map_files
from raydecode.stats import Stats
from raydecode.storage import VideoId, open_source
from raydecode.storage.file_names import escaped

_TRIED = 16
"""If so many files of one extension hold no video, the others aren't opened."""
_PICTURES = ("png_pipe", "apng", "mjpeg")
"""FFmpeg opens still pictures as these formats."""
_UNFINISHED = (".part", ".partial", ".crdownload", ".download", ".tmp")
_TYPES = mimetypes.MimeTypes()  # Python's own table, which is the same on every machine.


def videos_among(files: Iterable[InputFile]) -> list[InputFile]:
    """The files that open as videos, of those whose extension names no other kind of file."""
    by_extension: dict[str, list[InputFile]] = defaultdict(list)
    for file in sorted(files, key=lambda file: file.location):
        extension = posixpath.splitext(file.path)[1].lower()
        kind = _TYPES.types_map[True].get(extension, "")
        if not kind.startswith(("image/", "audio/", "text/")) and extension not in _UNFINISHED:
            by_extension[extension].append(file)
    videos: list[InputFile] = []
    for alike in by_extension.values():
        spread = alike[:: -(-len(alike) // _TRIED)]
        if found := _those_with_video(spread):
            videos += found if spread == alike else _those_with_video(alike)
    return videos


def _those_with_video(files: list[InputFile]) -> list[InputFile]:
    return list(compress(files, map_files(_has_video, files)))


def _has_video(file: InputFile) -> bool:
    from raydecode.video.demux import SourceFile, open_container  # FFmpeg is slow to load.

    key = VideoId(escaped(file.location))
    try:
        with closing(open_source(key, Stats(), file.storage_options, file.size)) as source:
            container, stream = open_container(SourceFile(source))
            with container:
                return container.format.name not in _PICTURES and stream.frames != 1
    except VideoError as error:
        return error.kind in ("damaged", "unsupported_codec")  # It then fails as its own row.
