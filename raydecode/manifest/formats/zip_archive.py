"""Zip shards, stored or deflated. Listing one reads only the directory at its end."""

import os
import struct
import zipfile
from collections.abc import Iterator
from typing import IO

from raydecode.errors import ManifestError
from raydecode.manifest.formats import Rank
from raydecode.manifest.formats.archive import Archive, Member
from raydecode.manifest.inputs import MAX_ROW_CHARS, InputFile
from raydecode.storage.source import MemorySource
from raydecode.storage.zip_member import ENCRYPTED, SIGNATURE, ZipMember

_FIRST_OF_SEVERAL = b"PK\x07\x08"
_END = struct.Struct("<4xH4xH10x")
"""Of the last record: the number of the part that holds it, and the count of members."""
_IN_ZIP64 = 0xFFFF
_UTF8_NAME = 1 << 11
_JOIN = "join its parts, with cat or with `zip -s 0 split.zip --out whole.zip`"


class Zip(Archive):
    extensions = (".zip",)
    rank = Rank.ARCHIVES

    def recognises(self, head: bytes) -> bool:
        return head.startswith((SIGNATURE, _FIRST_OF_SEVERAL))

    def members(self, file: InputFile, stream: IO[bytes]) -> Iterator[Member]:
        archive = _directory(file, stream)
        entries = sorted(archive.infolist(), key=lambda entry: entry.header_offset)
        ends = [*(entry.header_offset for entry in entries), archive.start_dir][1:]
        for entry, end in zip(entries, ends, strict=True):
            name, length = _name_of(entry), end - entry.header_offset
            if entry.flag_bits & ENCRYPTED:
                raise ManifestError(f"{file} is encrypted, as is {name!r} in it; unpack it")
            if entry.header_offset < 0:
                raise ManifestError(f"{file} lacks its beginning. If it was split, {_JOIN}")
            if length <= entry.compress_size:
                raise ManifestError(f"{file} is damaged: {name!r} overlaps what follows it")
            if not name.endswith("/"):
                yield Member(name, entry.header_offset, length, entry.file_size)

    def unpacked(self, data: bytes) -> bytes:
        member = ZipMember(MemorySource(data), MAX_ROW_CHARS)
        member.check_header()
        return member.read(0, member.size)


def _directory(file: InputFile, stream: IO[bytes]) -> zipfile.ZipFile:
    try:
        archive = zipfile.ZipFile(stream)
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
        stream.seek(0)
        head = stream.read(4)
        if head == _FIRST_OF_SEVERAL or "span multiple disks" in str(error):
            raise _split(file) from None
        if "not a zip file" not in str(error):
            raise ManifestError(f"{file} has a damaged directory: {error}") from None
        if head != SIGNATURE:
            raise ManifestError(f"{file} is no zip archive: it starts with {head!r}") from None
        raise ManifestError(
            f"{file} is a zip archive that lacks its end: it was cut off, or split; fetch it "
            f"again, or {_JOIN}"
        ) from None
    stream.seek(-_END.size - len(archive.comment), os.SEEK_END)
    part, count = _END.unpack(stream.read(_END.size))
    if part not in (0, _IN_ZIP64):
        raise _split(file)
    if count != _IN_ZIP64 and count != (listed := len(archive.infolist())) % (1 << 16):
        raise ManifestError(f"{file} has a damaged directory: it lists {listed} of {count} members")
    if min((entry.header_offset for entry in archive.infolist()), default=0) > 0:
        stream.seek(0)
        if stream.read(len(SIGNATURE)) == SIGNATURE:
            raise ManifestError(
                f"{file} has members that its directory doesn't list. If zips were joined to make "
                "it, give those"
            )
    if not file.path.lower().endswith(Zip.extensions):
        raise ManifestError(f"{file} is a zip archive, and its name must end in .zip")
    return archive


def _split(file: InputFile) -> ManifestError:
    return ManifestError(f"{file} is one part of a split zip archive; {_JOIN}")


def _name_of(entry: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 without saying so, and older PowerShell writes backslashes."""
    encoding = "utf-8" if entry.flag_bits & _UTF8_NAME else "cp437"
    written = entry.orig_filename.encode(encoding).replace(b"\\", b"/")
    return written.decode(errors="backslashreplace").removeprefix("./")
