"""Uncompressed tar shards, as WebDataset writes them."""

import itertools
import posixpath
import tarfile
from collections.abc import Iterator, Sequence
from typing import IO

from raydecode.errors import ManifestError, logger
from raydecode.manifest.formats import VIDEO_EXTENSIONS, Format, Rank, Scan
from raydecode.manifest.formats.archive import Archive, Member
from raydecode.manifest.inputs import InputFile
from raydecode.manifest.schema import ColumnRoles

# How gzip, bzip2, xz and Zstandard files begin.
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_MOST_LINKS = 8  # In a chain, which may be a loop.


class Tar(Archive):
    extensions = (".tar",)
    rank = Rank.SHARDS
    # Enough for the small members and headers between two videos, and little of the next video.
    read_ahead = 4096

    def recognises(self, head: bytes) -> bool:
        return head[257:262] == b"ustar"

    def members(self, file: InputFile, stream: IO[bytes]) -> Iterator[Member]:
        return _members(file, stream)


class CompressedArchive(Format):
    """Recognised only so that the error can say why it can't be used."""

    extensions: tuple[str, ...] = (".7z", ".rar", ".tbz2", ".tgz", ".txz")
    extensions += (".tar.bz2", ".tar.gz", ".tar.xz", ".tar.zst")
    rank = Rank.ARCHIVES

    def recognises(self, head: bytes) -> bool:
        return head.startswith(_COMPRESSED)

    def scan(self, files: Sequence[InputFile], columns: ColumnRoles) -> Scan:
        raise _compressed(files[0])


def _compressed(file: InputFile) -> ManifestError:
    return ManifestError(
        f"{file}: a compressed archive can't be used, because a video in it has no byte range "
        "to seek in; decompress it to a plain .tar, zip it, or unpack it"
    )


def _member(name: str, offset: int, length: int, archive: int) -> Member:
    return Member(name, offset, length, length, archive)


def _members(file: InputFile, stream: IO[bytes]) -> Iterator[Member]:
    """Each file in the archive, and then each symbolic link, whose target may come after it."""
    ranges: dict[str, tuple[int, int]] = {}
    links: dict[str, tarfile.TarInfo] = {}
    for archive, headers in itertools.groupby(_headers(file, stream), lambda each: each[0]):
        for _, member in headers:
            name = posixpath.normpath(member.name)
            if member.issparse() or not 0 <= member.size < 2**62:
                raise ManifestError(
                    f"{file}: {member.name!r} is not stored as one range of bytes; make the "
                    "archive again without --sparse"
                )
            if member.isreg():
                ranges[name] = member.offset_data, member.size
            elif member.islnk() and (target := posixpath.normpath(member.linkname)) in ranges:
                ranges[name] = ranges[target]  # A second name for the same bytes.
            else:
                if member.issym():
                    links[name] = member
                continue
            yield _member(member.name.removeprefix("./"), *ranges[name], archive)
        yield from _followed(file, links, ranges, archive)
        links.clear()


def _followed(
    file: InputFile,
    links: dict[str, tarfile.TarInfo],
    ranges: dict[str, tuple[int, int]],
    archive: int,
) -> Iterator[Member]:
    """A video that lies outside the archive is given no bytes, and so fails as its own row."""
    outside = []
    for name, link in links.items():
        target = name
        for _ in range(_MOST_LINKS):
            if target in links:
                joined = posixpath.join(posixpath.dirname(target), links[target].linkname)
                target = posixpath.normpath(joined)
        if target in ranges:
            yield _member(name, *ranges[target], archive)
        elif name.lower().endswith(VIDEO_EXTENSIONS):
            outside.append(name)
            yield _member(name, link.offset_data, 0, archive)
    if outside:
        logger.warning(
            "%s holds only a link to %d of its videos, such as %r, so their rows fail; make the "
            "archive with tar --dereference",
            *(file, len(outside), outside[0]),
        )


def _headers(file: InputFile, stream: IO[bytes]) -> Iterator[tuple[int, tarfile.TarInfo]]:
    """Every header up to the end of the file, with the offset at which its archive begins.

    tarfile stops silently at a damaged header, and where another archive is joined on.
    """
    start: int | None = 0
    while start is not None:
        stream.seek(start)
        try:
            with tarfile.open(
                fileobj=stream, mode="r:", encoding="utf-8", errors="backslashreplace"
            ) as archive:
                yield from zip(itertools.repeat(start), archive)
                end = archive.offset
        except (tarfile.TarError, OverflowError, MemoryError) as error:  # Sizes may be absurd.
            stream.seek(0)
            if stream.read(6).startswith(_COMPRESSED):
                raise _compressed(file) from None
            raise ManifestError(
                f"{file} is not a whole tar archive: {str(error) or 'bad header'}"
            ) from None
        start = _skip_padding(stream, end)
        if start == end:
            raise ManifestError(f"{file} is not a whole tar archive: bad header at byte {end}")


def _skip_padding(stream: IO[bytes], position: int) -> int | None:
    """Where the next block that isn't all zeros begins, if there is one."""
    stream.seek(position)
    while data := stream.read(2 * tarfile.RECORDSIZE):
        position += len(data)
        if rest := data.lstrip(b"\0"):
            return (position - len(rest)) // tarfile.BLOCKSIZE * tarfile.BLOCKSIZE
    return None
