"""Uncompressed tar shards (WebDataset): a row for each video in them, with nothing unpacked."""

from __future__ import annotations

import posixpath
import tarfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import pyarrow as pa

from raydecode.errors import ManifestError
from raydecode.manifest.formats import Survey
from raydecode.manifest.inputs import (
    COMPRESSED,
    File,
    changed,
    compressed_archive,
    content_version_of,
    kind_of,
    map_files,
)
from raydecode.manifest.schema import convert, possible_types, settle

_SIDECARS = ("json", "txt", "cls")
# Enough for the small members and headers between two videos, and little of the next video.
_READ_AHEAD = 4096
_TABLE_ROWS = 1024
_RANGE = pa.list_(pa.int64(), 2)
_MEMBERS = pa.schema(
    {
        "offset": pa.int64(),
        "length": pa.int64(),
        "name": pa.string(),
        "json": _RANGE,  # The survey keeps where these two are, since they can be large.
        "txt": _RANGE,
        "cls": pa.string(),
    }
)


@dataclass(frozen=True)
class TarPiece:
    file: File
    content_version: str
    members: pa.Table
    class_type: pa.DataType
    first_row = 0

    @property
    def num_rows(self) -> int:
        return len(self.members)

    def tables(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        for start in range(0, self.num_rows, _TABLE_ROWS):
            members = self.members.slice(start, _TABLE_ROWS)
            table = {name: members[name] for name in ("offset", "length", "name")}
            table["uri"] = pa.repeat(self.file.location, len(members))
            table["cls"] = convert(members["cls"], self.class_type)
            if columns is None:
                table.update(self._sidecars(members))
            yield pa.table(table)

    def _sidecars(self, members: pa.Table) -> dict[str, pa.Array]:
        ranges = {name: members[name].to_pylist() for name in ("json", "txt")}
        wanted = sorted({tuple(span) for spans in ranges.values() for span in spans if span})
        if not wanted:
            return {}
        with self.file.open(_READ_AHEAD) as stream:
            texts = {span: _read_text(stream, *span) for span in wanted}
            if content_version_of(stream) != self.content_version:
                raise changed(self.file)
        return {
            name: pa.array([span and texts[tuple(span)] for span in spans], pa.string())
            for name, spans in ranges.items()
        }


def survey_tars(files: Sequence[File]) -> Survey:
    scans = list(zip(files, map_files(_scan, files), strict=True))
    everything = pa.concat_tables(table for _, (_, table) in scans)
    is_integer = settle(possible_types(everything["cls"].unique())) == pa.int64()
    types = {
        "json": pa.string(),
        "txt": pa.string(),
        "cls": pa.int64() if is_integer else pa.string(),
    }
    fields = {"uri": pa.string(), "offset": pa.int64(), "length": pa.int64(), "name": pa.string()}
    for name in _SIDECARS:
        if everything[name].null_count < len(everything):
            fields[name] = types[name]
    return Survey(
        pa.schema(fields),
        [TarPiece(file, *scan, types["cls"]) for file, scan in scans],
        # Hard links are several names for the same bytes.
        listed=True,
        content_versions={file.location: pin for file, (pin, _) in scans},
    )


def _scan(file: File) -> tuple[str, pa.Table]:
    """The archive's pin, and its videos."""
    videos: list[dict[str, Any]] = []
    sidecars: dict[str, Any] = {}
    with file.open(_READ_AHEAD) as stream:
        for name, offset, length in _members(file, stream):
            stem, _, extension = name.rpartition(".")
            if posixpath.basename(name).startswith("."):  # Such as macOS's `._clip.mp4`.
                continue
            if kind_of(name) == "video":
                videos.append({"offset": offset, "length": length, "name": name})
            elif extension.lower() == "cls":
                sidecars[f"{stem}.cls"] = _read_text(stream, offset, length).strip() or None
            elif extension.lower() in _SIDECARS:
                sidecars[f"{stem}.{extension.lower()}"] = (offset, length)
        pin = content_version_of(stream)
    for video in videos:
        # WebDataset's key ends at the first dot, so `1.left.mp4` and `1.right.mp4` share `1.json`.
        folder, slash, base = video["name"].rpartition("/")
        stem, key = video["name"].rpartition(".")[0], folder + slash + base.partition(".")[0]
        for kind in _SIDECARS:
            video[kind] = sidecars.get(f"{stem}.{kind}") or sidecars.get(f"{key}.{kind}")
    return pin, pa.Table.from_pylist(videos, _MEMBERS)


def _members(file: File, stream: IO[bytes]) -> Iterator[tuple[str, int, int]]:
    """The name, offset and length of each file in the archive."""
    places: dict[str, tuple[int, int]] = {}
    for member in _headers(file, stream):
        if member.issparse() or not 0 <= member.size < 2**62:
            raise ManifestError(
                f"{file}: {member.name!r} is not stored as one range of bytes; make the "
                "archive again without --sparse"
            )
        if member.isreg():
            places[member.name] = (member.offset_data, member.size)
        elif member.islnk() and member.linkname in places:
            places[member.name] = places[member.linkname]
        else:
            continue
        yield member.name.removeprefix("./"), *places[member.name]


def _headers(file: File, stream: IO[bytes]) -> Iterator[tarfile.TarInfo]:
    """Every header up to the end of the file.

    tarfile stops silently at a damaged header, and where another archive is joined on.
    """
    start: int | None = 0
    while start is not None:
        stream.seek(start)
        try:
            with tarfile.open(
                fileobj=stream, mode="r:", encoding="utf-8", errors="backslashreplace"
            ) as archive:
                yield from archive
                end = archive.offset
        except (tarfile.TarError, OverflowError, MemoryError) as error:  # Sizes may be absurd.
            stream.seek(0)
            if stream.read(6).startswith(COMPRESSED):
                raise compressed_archive(file) from None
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


def _read_text(stream: IO[bytes], offset: int, length: int) -> str:
    stream.seek(offset)
    return stream.read(length).decode("utf-8-sig", errors="replace")
