"""Opens a manifest's files, as bytes or as blocks of text, and names the file in any error."""

import contextlib
import gzip
import itertools
import posixpath
import re
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import IO, Any, TypeVar

import pyarrow as pa
import webencodings

from raydecode.errors import ManifestError, RaydecodeError, StorageError, VideoError
from raydecode.storage import source
from raydecode.storage.remote import RemoteStream
from raydecode.storage.urls import (
    WEB,
    StorageOptions,
    absolute,
    escaped,
    is_local,
    path_of,
    protocol_of,
    redact,
)

T = TypeVar("T")

# The types of a JSON Lines column can depend on where blocks end, so fingerprints depend on this.
BLOCK_CHARS = 2 << 20
MAX_ROW_CHARS = 16 << 20
_LINE_END = re.compile(r"\r?\n|\r(?=.)")  # A final \r may be half of a \r\n.
_MALFORMED = (pa.ArrowException, tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError)
_CONCURRENT_FILES = 16


def is_http(location: str) -> bool:
    return protocol_of(location) in WEB


@dataclass(frozen=True, repr=False, slots=True)
class InputFile:
    """An absolute path or a URL, with its size and ETag if a listing gave them."""

    location: str
    size: int | None = None
    etag: str | None = None
    storage_options: StorageOptions | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        return redact(self.location)

    @property
    def path(self) -> str:
        return path_of(self.location)

    @property
    def folder(self) -> str:
        return posixpath.dirname(self.path)

    @contextlib.contextmanager
    def open(self, read_ahead: int = 0) -> Iterator[IO[bytes]]:
        """Opens the file for binary reading. Errors inside the block are reported with its name."""
        with errors_named(self.location), self._stream(read_ahead) as stream:
            yield stream

    def _stream(self, read_ahead: int) -> Any:
        if is_local(self.location):
            return open(absolute(self.location), "rb")
        return RemoteStream(self.location, self.storage_options, read_ahead)


def stream_version(stream: IO[bytes]) -> str:
    """The content version of an open `InputFile`, comparable with `ByteSource.content_version`."""
    if isinstance(stream, RemoteStream):
        return stream.version
    return source.content_version_of(stream.fileno())


def map_files(function: Callable[[InputFile], T], files: Sequence[InputFile]) -> list[T]:
    """The function's result for each file, in order. Remote files are read concurrently."""
    if len(files) == 1 or is_local(files[0].location):
        return [function(file) for file in files]
    with ThreadPoolExecutor(_CONCURRENT_FILES) as pool:
        return list(pool.map(function, files))


@contextlib.contextmanager
def errors_named(location: str) -> Iterator[None]:
    """Turns errors from reading or listing a location into a `ManifestError` or `StorageError`."""
    missing = ManifestError(f"{redact(location)}: no such file or folder")
    try:
        yield
    except VideoError as error:  # The storage layer raises this for any object, video or not.
        if error.kind == "changed":
            raise file_changed(redact(location)) from None
        if error.kind == "not_found":
            raise missing from None
        raise StorageError(redact(f"{location}: can't be read: {error.cause}")) from None
    except RaydecodeError:
        raise
    except FileNotFoundError:
        raise missing from None
    except Exception as error:
        # Each store raises its own client's exceptions, which have no narrower common base.
        local = is_local(location)
        if local and not isinstance(error, (OSError, ValueError, *_MALFORMED)):
            raise
        kind = ManifestError if local or isinstance(error, _MALFORMED) else StorageError
        is_refused = not local and isinstance(error, PermissionError)
        hint = "; check the credentials, and that they may list and read it" if is_refused else ""
        raise kind(f"{redact(location)}: can't be read: {redact(str(error))}{hint}") from None


def file_changed(file: object) -> ManifestError:
    return ManifestError(
        f"{file} changed while it was being read; leave it alone until the job has ended"
    )


@dataclass(frozen=True)
class TextPosition:
    """A point between two blocks of a text file, from which reading can resume."""

    offset: int | None = 0  # In bytes. None in a gzipped file or over HTTP, where we don't seek.
    bom: bytes = b""  # Put before the bytes at `offset`, so they decode as the file's start did.
    blocks: int = 0  # How many blocks come before it.
    lines: int = 0  # How many rows come before it, as error messages count them.


@dataclass(frozen=True)
class TextRange:
    """The part of a text file that one shard reads. By default, all of it."""

    file: InputFile
    start: TextPosition = field(default_factory=TextPosition)
    stop_block: int | None = None
    has_raw_names: bool = False  # Its lines are file names, which need not be UTF-8.


def text_blocks(
    part: TextRange, cut: Callable[[Iterable[str]], Iterable[str]] | None = None
) -> Iterator[tuple[str, TextPosition]]:
    """Blocks of whole lines, each line ending in ``\\n``, with the position after each block.

    ``cut`` makes blocks of the decoded chunks in another way than by lines.
    """
    file, start, lines = part.file, part.start, part.start.lines
    is_gzip = file.path.lower().endswith(".gz")
    can_seek = not is_gzip and not is_http(file.location)
    with file.open(2 * BLOCK_CHARS) as stream:
        stream.seek(start.offset or 0)
        read = (gzip.GzipFile(fileobj=stream) if is_gzip else stream).read
        head = start.bom + read(BLOCK_CHARS)
        data = itertools.chain([head], iter(lambda: read(BLOCK_CHARS), b""))
        try:
            errors = "surrogateescape" if part.has_raw_names else "strict"
            chunks, encoding = webencodings.iter_decode(data, "utf-8", errors)
            bom = webencodings.encode("\ufeff", encoding)
            offset = start.offset or len(bom) * head.startswith(bom)
            blocks = cut(chunks) if cut else _whole_lines(file, chunks)
            for number, block in enumerate(blocks, start.blocks + 1):
                if number == 1 and "\0" in block[:2]:
                    raise ManifestError(
                        f"{file} begins with a zero byte, as UTF-32 and UTF-16 without a byte "
                        "order mark do; save it as UTF-8"
                    )
                offset += len(webencodings.encode(block, encoding, errors))
                if "\r" in block:
                    block = block.replace("\r\n", "\n").replace("\r", "\n")
                block += "" if block.endswith("\n") else "\n"
                lines += block.count("\n")
                if part.has_raw_names:
                    block = "\n".join(map(escaped, block.split("\n")))
                yield block, TextPosition(offset if can_seek else None, bom, number, lines)
                if number == part.stop_block:
                    return
        except UnicodeDecodeError as error:
            line = error.object[: error.start].rpartition(b"\n")[2][:40].partition(b"://")[0]
            raise ManifestError(
                f"{file} is not UTF-8 or UTF-16 text: it has the byte "
                f"0x{error.object[error.start]:02x} after {line.decode(errors='replace')!r}; "
                "save it as UTF-8"
            ) from error


def _whole_lines(file: InputFile, chunks: Iterable[str]) -> Iterator[str]:
    """Cuts text after the line that holds each `BLOCK_CHARS`-th character. CRLF counts as one."""
    text = ""
    for chunk in chunks:
        text += chunk
        while len(text) >= BLOCK_CHARS:
            cut = BLOCK_CHARS - 1
            while "\r" in text and cut < (end := BLOCK_CHARS - 1 + text.count("\r\n", 0, cut + 1)):
                cut = end
            if not (line_end := _LINE_END.search(text, cut)):
                if len(text) > cut + MAX_ROW_CHARS:
                    raise ManifestError(f"{file} has a line of over {MAX_ROW_CHARS >> 20} MiB")
                break
            yield text[: line_end.end()]
            text = text[line_end.end() :]
    if text:
        yield text
