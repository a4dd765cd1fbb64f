"""`FrameFiles`: a folder of images, or those of a ``%06d`` pattern, as one video's bytes."""

import hashlib
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing

import numpy as np

from raydecode.errors import VideoError
from raydecode.stats import Stats
from raydecode.storage.frame_names import in_order
from raydecode.storage.source import ByteSource, Range, VideoRef, replaced
from raydecode.storage.urls import (
    WEB,
    StorageOptions,
    escaped,
    is_local,
    local_path,
    protocol_of,
)

USUAL_FPS = 30.0
_IMAGE = r"\.(?i:jpe?g|png|webp|bmp|tiff?|p[gp]m)"
_PATTERN = re.compile(rf"([^/]*)%(0[0-9]{{1,2}})?d([^/%]*{_IMAGE})")

Listing = Mapping[str, tuple[int, str]]
"""By name, each file's size, and its mtime or ETag."""


def is_pattern(uri: str) -> bool:
    return "%" in uri and bool(_PATTERN.fullmatch(posixpath.basename(uri)))


def is_image(name: str) -> bool:
    return bool(re.fullmatch(rf"[^.].*{_IMAGE}", posixpath.basename(name)))


def names_frames(uri: str) -> bool:
    """Whether it is a pattern, or is known without a request to be a folder."""
    if is_pattern(uri):
        return True
    if is_local(uri):
        return os.path.isdir(local_path(uri))
    return uri.endswith("/") and protocol_of(uri) not in WEB


def may_be_folder(uri: str) -> bool:
    """Whether a store that has no such object should be asked for a folder of that name."""
    is_listable = not is_local(uri) and protocol_of(uri) not in WEB
    return is_listable and not re.search(r"\.[A-Za-z0-9]{2,4}$", uri)


class FrameFiles(ByteSource):
    """The files end to end, in natural order. Its version stands for all of them, and the rate.

    Attributes:
        names: Each frame's file. A gap in the numbers has a name that no file has.
        bounds: Where each begins, and where the last ends. One that is missing has no bytes.
    """

    is_small = False

    def __init__(
        self,
        uri: str,
        fps: float,
        options: StorageOptions | None,
        open_file: Callable[[VideoRef, int], ByteSource],
        stats: Stats,
    ) -> None:
        pattern = _PATTERN.fullmatch(posixpath.basename(uri))
        self._folder = posixpath.dirname(uri) if pattern else uri.rstrip("/")
        self._open_file, self._stats, self.fps = open_file, stats, fps
        self._touched = self._folder_time()
        listing = _listing(self._folder, options)
        self._files = files = _frames_among(listing, pattern)
        if not files and pattern:
            raise VideoError("not_found", "no file matches the pattern")
        if not listing and not is_local(uri):  # A store has no empty folders.
            raise VideoError("not_found", "there is no such object, nor any in such a folder")
        if not files:
            raise VideoError("unreadable", "the path is a folder, and holds no images")
        self.names = in_order(files, uri, counts_by_one=bool(pattern))
        sizes = [files.get(name, (0,))[0] for name in self.names]
        self.bounds = np.cumsum([0, *sizes])
        self.size = int(self.bounds[-1])
        self.version = self._version_of(sorted(files.items()))
        # An mtime differs between the nodes' copies.
        self._of_copies = self._version_of(zip(self.names, sizes, strict=True))

    def has(self, name: str) -> bool:
        return name in self._files

    def read(self, start: int, stop: int) -> bytes:
        if start >= min(stop, self.size):
            return b""
        first, last = np.searchsorted(self.bounds, [start + 1, min(stop, self.size)]).tolist()
        data = b"".join(map(self._contents, self.names[first - 1 : last]))
        return data[start - self.bounds[first - 1] : stop - self.bounds[first - 1]]

    def read_ahead(self, ranges: Sequence[Range]) -> Iterator[bytes]:
        if is_local(self._folder):
            return super().read_ahead(ranges)
        from raydecode.storage.remote import ReadAhead

        return ReadAhead(lambda start, stop, _: self.read(start, stop), ranges, self._stats)

    @property
    def content_version(self) -> str:
        return self._of_copies if is_local(self._folder) else self.version

    def is_stale(self) -> bool:
        return self._folder_time() != self._touched

    def close(self) -> None:
        pass

    def _contents(self, name: str) -> bytes:
        size, stamp = self._files.get(name, (0, ""))
        if not size:
            return b""
        try:
            with closing(self._open_file(VideoRef(f"{self._folder}/{name}"), size)) as file:
                if file.size != size or (
                    is_local(self._folder) and file.version != f"{size}-{stamp}"
                ):
                    raise replaced()
                return file.read(0, size)
        except VideoError as error:
            kind = "changed" if error.kind == "not_found" else error.kind
            raise VideoError(kind, f"{name}: {error.cause}") from None

    def _version_of(self, files: Iterable[object]) -> str:
        digest = hashlib.sha256(repr([self.fps, *files]).encode())
        return f"{self.size}-{digest.hexdigest()[:32]}"

    def _folder_time(self) -> int | None:
        is_here = is_local(self._folder) and os.path.isdir(path := local_path(self._folder))
        return os.stat(path).st_mtime_ns if is_here else None


def _listing(folder: str, options: StorageOptions | None) -> Listing:
    if protocol_of(folder) in WEB:
        raise VideoError("unreadable", "a web server can't be listed, so its frames can't be found")
    if not is_local(folder):
        from raydecode.storage.folder import Folder

        return Folder(folder, options).versions()
    try:
        with os.scandir(local_path(folder)) as entries:
            found = {escaped(each.name): each.stat() for each in entries if each.is_file()}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise VideoError("unreadable", f"the folder can't be listed: {error.strerror}") from None
    return {name: (each.st_size, str(each.st_mtime_ns)) for name, each in found.items()}


def _frames_among(files: Listing, pattern: re.Match[str] | None) -> Listing:
    if not pattern:
        return {name: each for name, each in files.items() if is_image(name)}
    before, width, after = pattern.groups()
    numbered = re.compile(f"{re.escape(before)}([0-9]+){re.escape(after)}").fullmatch
    return {
        name: each
        for name, each in files.items()
        if (match := numbered(name)) and match[1] == f"{int(match[1]):{width or ''}d}"
    }
