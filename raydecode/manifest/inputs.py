"""A manifest's files: their kinds, how to open them, and what their failures mean."""

from __future__ import annotations

import contextlib
import gzip
import posixpath
import tarfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import IO, Any, Literal, TypeVar

import pyarrow as pa

from raydecode.errors import ManifestError, RaydecodeError, StorageError, VideoError
from raydecode.storage import source
from raydecode.storage.remote import RemoteStream
from raydecode.storage.urls import StorageOptions, absolute, is_local, protocol_of, redact

Kind = Literal["video", "tar", "archive", "parquet", "delimited", "jsonl", "json", "text"]
T = TypeVar("T")

_EXTENSIONS: dict[Kind, str] = {
    "video": "264 265 3g2 3gp asf av1 avi divx dv f4v flv gif h264 h265 hevc ivf m2t m2ts m2v m4v "
    "mj2 mjpeg mjpg mkv mov mp4 mpeg mpg mts mxf nut obu ogm ogv qt rm rmvb ts vob webm wmv y4m",
    "tar": "tar",
    "archive": "7z rar tar.bz2 tar.gz tar.xz tar.zst tbz2 tgz txz zip",
    "parquet": "parq parquet pq",
    "delimited": "csv csv.gz tsv tsv.gz",
    "jsonl": "jsonl jsonl.gz ndjson ndjson.gz",
    "json": "json json.gz",
    "text": "list lst txt txt.gz",
}
_KINDS = {name: kind for kind, names in _EXTENSIONS.items() for name in names.split()}
_MALFORMED = (
    pa.ArrowException,
    tarfile.TarError,
    gzip.BadGzipFile,
    zlib.error,
    EOFError,
)
_CONCURRENT_FILES = 16
# How gzip, bzip2, xz, Zstandard and zip files begin.
COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"PK\x03\x04")


def kind_of(name: str) -> Kind | None:
    """What a file is, going by its extension."""
    parts = name.rpartition("/")[2].lower().rsplit(".", 2)[1:]
    return (_KINDS.get(".".join(parts)) or _KINDS.get(parts[-1])) if parts else None


def is_http(location: str) -> bool:
    return protocol_of(location) in ("http", "https")


@dataclass(frozen=True, repr=False, slots=True)
class File:
    """An absolute path or a URL, with what a listing said about it."""

    location: str
    size: int | None = None
    etag: str | None = None
    storage_options: StorageOptions | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        return redact(self.location)

    @property
    def path(self) -> str:
        """The location without a web address's query string."""
        if "?" in self.location and is_http(self.location):
            return self.location.partition("?")[0]
        return self.location

    @property
    def folder(self) -> str:
        return posixpath.dirname(self.path)

    @contextlib.contextmanager
    def open(self, read_ahead: int = 0) -> Iterator[IO[bytes]]:
        """The open file. Whatever fails inside the block is put down to it."""
        with blaming(self.location), self._stream(read_ahead) as stream:
            yield stream

    def _stream(self, read_ahead: int) -> Any:
        if is_local(self.location):
            return open(absolute(self.location), "rb")
        return RemoteStream(self.location, self.storage_options, read_ahead)


def content_version_of(stream: IO[bytes]) -> str:
    """That of an open `File`, as `ByteSource.content_version` has it."""
    if isinstance(stream, RemoteStream):
        return stream.version
    return source.content_version_of(stream.fileno())


@contextlib.contextmanager
def blaming(location: str) -> Iterator[None]:
    """Turn what reading or listing a location raises into an error of ours that names it."""
    try:
        yield
    except VideoError as error:  # Storage tells of any one object as it would of a video.
        if error.kind == "changed":
            raise changed(redact(location)) from None
        if error.kind == "not_found":
            raise _missing(location) from None
        raise StorageError(redact(f"{location}: can't be read: {error.cause}")) from None
    except RaydecodeError:
        raise
    except FileNotFoundError:
        raise _missing(location) from None
    except Exception as error:
        # Stores raise their clients' own exceptions, which share no base but this one.
        is_here = is_local(location)
        if is_here and not isinstance(error, (OSError, ValueError, *_MALFORMED)):
            raise
        kind = ManifestError if is_here or isinstance(error, _MALFORMED) else StorageError
        is_refused = not is_here and isinstance(error, PermissionError)
        hint = "; check the credentials, and that they may list and read it" if is_refused else ""
        raise kind(f"{redact(location)}: can't be read: {redact(str(error))}{hint}") from None


def _missing(location: str) -> ManifestError:
    return ManifestError(f"{redact(location)}: no such file or folder")


def compressed_archive(file: File) -> ManifestError:
    return ManifestError(
        f"{file}: a compressed archive can't be used, because a video in it has no byte range "
        "to seek in; decompress it to a plain .tar, or unpack it"
    )


def changed(file: object) -> ManifestError:
    return ManifestError(
        f"{file} changed while it was being read; leave it alone until the job has ended"
    )


def map_files(function: Callable[[File], T], files: Sequence[File]) -> list[T]:
    """The function's result for each file, in order. Remote files wait side by side."""
    if len(files) == 1 or is_local(files[0].location):
        return [function(file) for file in files]
    with ThreadPoolExecutor(_CONCURRENT_FILES) as pool:
        return list(pool.map(function, files))
