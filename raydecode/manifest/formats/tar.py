"""Uncompressed tar shards (WebDataset): a row for each video in them, with nothing unpacked."""

import itertools
import posixpath
import tarfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydecode.errors import ManifestError, logger
from raydecode.manifest.formats import TABLE_BYTES, VIDEO_EXTENSIONS, Format, Piece, Rank, Scan
from raydecode.manifest.inference import cast_text, choose_type, possible_types
from raydecode.manifest.inputs import InputFile, file_changed, map_files, stream_version
from raydecode.manifest.other_videos import by_sampling, has_video
from raydecode.manifest.row_sizes import Sizes, runs
from raydecode.manifest.schema import ColumnRoles
from raydecode.storage.urls import escaped

_SIDECARS = ("json", "txt", "cls")  # Members that describe the video of the same name.
_TEXTS = ("json", "txt")
# Enough for the small members and headers between two videos, and little of the next video.
_READ_AHEAD = 4096
_TABLE_ROWS = 1024
# How gzip, bzip2, xz, Zstandard and zip files begin.
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"PK\x03\x04")
_MEMBER = {"offset": pa.int64(), "length": pa.int64(), "name": pa.string()}
# JSON and text sidecars can be large, so the scan keeps only their offsets and lengths.
_RANGE = pa.list_(pa.int64(), 2)
_SCANNED = pa.schema({**_MEMBER, "json": _RANGE, "txt": _RANGE, "cls": pa.string()})
_MOST_LINKS = 8  # In a chain, which may be a loop.


class _Member(NamedTuple):
    name: str
    offset: int
    length: int
    archive: int
    """The offset of its archive, in a file of several that were joined end to end."""


class Tar(Format):
    extensions = (".tar",)
    rank = Rank.SHARDS

    def recognises(self, head: bytes) -> bool:
        return head[257:262] == b"ustar"

    def scan(self, files: Sequence[InputFile], columns: ColumnRoles) -> Scan:
        scans = list(zip(files, map_files(_scan_file, files), strict=True))
        everything = pa.concat_tables(videos for _, (_, videos) in scans)
        is_integer = choose_type(possible_types(everything["cls"].unique())) == pa.int64()
        class_type = pa.int64() if is_integer else pa.string()
        fields = {"uri": pa.string(), **_MEMBER}
        for name in _SIDECARS:
            if everything[name].null_count < len(everything):
                fields[name] = class_type if name == "cls" else pa.string()
        pieces = [
            Piece(file, 0, len(videos), partial(_read, file, version, videos, class_type))
            for file, (version, videos) in scans
        ]
        versions = {escaped(file.location): version for file, (version, _) in scans}
        sizes = {name: int(_lengths(everything, name).sum()) for name in _TEXTS}
        return Scan(
            pa.schema(fields),
            pieces,
            listed=True,
            content_versions=versions,
            column_bytes=sizes.copy,
        )


class CompressedArchive(Format):
    """Recognised only so that the error can say why it can't be used."""

    extensions: tuple[str, ...] = (".7z", ".rar", ".zip", ".tbz2", ".tgz", ".txz")
    extensions += (".tar.bz2", ".tar.gz", ".tar.xz", ".tar.zst")
    rank = Rank.ARCHIVES

    def recognises(self, head: bytes) -> bool:
        return head.startswith(_COMPRESSED)

    def scan(self, files: Sequence[InputFile], columns: ColumnRoles) -> Scan:
        raise _compressed(files[0])


def _compressed(file: InputFile) -> ManifestError:
    return ManifestError(
        f"{file}: a compressed archive can't be used, because a video in it has no byte range "
        "to seek in; decompress it to a plain .tar, or unpack it"
    )


def _read(
    file: InputFile,
    version: str,
    videos: pa.Table,
    class_type: pa.DataType,
    needed: Collection[str],
) -> Iterator[pa.Table]:
    kinds = [name for name in _TEXTS if name in needed]
    least = np.full(len(videos), TABLE_BYTES // _TABLE_ROWS)
    for run in runs(sum((_lengths(videos, name) for name in kinds), least), TABLE_BYTES):
        members = videos[run]
        table = {name: members[name] for name in _MEMBER}
        table["uri"] = pa.repeat(escaped(file.location), len(members))
        table["cls"] = cast_text(members["cls"], class_type)
        ranges = {name: members[name].to_pylist() for name in kinds}
        distinct = sorted({tuple(span) for spans in ranges.values() for span in spans if span})
        if distinct:
            with file.open(_READ_AHEAD) as stream:
                texts = {span: _read_text(stream, *span) for span in distinct}
                if stream_version(stream) != version:
                    raise file_changed(file)
            for name, spans in ranges.items():
                table[name] = pa.array([span and texts[tuple(span)] for span in spans], pa.string())
        yield pa.table(table)


def _lengths(videos: pa.Table, sidecar: str) -> Sizes:
    return np.asarray(pc.list_element(videos[sidecar], 1).fill_null(0))


def _scan_file(file: InputFile) -> tuple[str, pa.Table]:
    """The archive's content version, and its videos."""
    videos: list[_Member] = []
    others: list[_Member] = []
    sidecars: dict[str, list[tuple[_Member, Any]]] = defaultdict(list)
    with file.open(_READ_AHEAD) as stream:
        for member in _members(file, stream):
            stem, _, extension = member.name.rpartition(".")
            if posixpath.basename(member.name).startswith("."):  # Such as macOS's `._clip.mp4`.
                continue
            if member.name.lower().endswith(VIDEO_EXTENSIONS):
                videos.append(member)
            elif (kind := extension.lower()) in _SIDECARS:
                span = member.offset, member.length
                value = (_read_text(stream, *span).strip() or None) if kind == "cls" else span
                sidecars[f"{stem}.{kind}"].append((member, value))
            elif member.length:
                others.append(member)
        version = stream_version(stream)
    videos += _other_videos(file, videos, others)
    namesakes: dict[str, list[_Member]] = defaultdict(list)
    for video in videos:
        namesakes[video.name].append(video)
    rows = [video._asdict() for video in videos]
    for row, video in zip(rows, videos, strict=True):
        stems = video.name.rpartition(".")[0], _key(video)
        for kind in _SIDECARS:
            named = (sidecars.get(f"{stem}.{kind}", []) for stem in stems)
            values = (_own_sidecar(file, video, namesakes[video.name], each) for each in named)
            row[kind] = next(filter(None, values), None)
    return version, pa.Table.from_pylist(rows, _SCANNED)


def _key(member: _Member) -> str:
    """WebDataset's key ends at the first dot: `1.left.mp4` and `1.right.mp4` share `1.json`."""
    folder, slash, base = member.name.rpartition("/")
    return folder + slash + base.partition(".")[0]


def _other_videos(file: InputFile, videos: list[_Member], others: list[_Member]) -> list[_Member]:
    """The videos with an unknown extension, or none, in the samples that have no other."""
    keys, offsets = set(map(_key, videos)), {video.offset for video in videos}
    return by_sampling(
        ((m.name, m) for m in others if _key(m) not in keys and m.offset not in offsets),
        lambda members: [has_video(file, m.offset, m.length) for m in members],
    )


def _own_sidecar(
    file: InputFile,
    video: _Member,
    namesakes: Sequence[_Member],
    sidecars: Sequence[tuple[_Member, Any]],
) -> Any:
    """The value of a video's own sidecar, of all that have its name.

    Names repeat where archives were joined, by ``cat`` or ``tar -A``, or added to, by ``tar -r``.
    """
    if len(namesakes) > 1:
        sidecars = [each for each in sidecars if each[0].archive == video.archive]
        namesakes = [each for each in namesakes if each.archive == video.archive]
    if not sidecars:
        return None
    if len(namesakes) == 1:
        # As when the archive is unpacked, a sidecar that was added again replaces the first.
        near = [each for each in sidecars if each[0].archive == video.archive]
        return (near or sidecars)[-1][1]
    if len(sidecars) != len(namesakes):
        raise ManifestError(
            f"{file} holds {len(namesakes)} videos named {video.name!r}, but {len(sidecars)} of "
            f"{sidecars[0][0].name!r}, so it is unclear which belong together; give the archives "
            "that it was made of, or unpack it"
        )
    return sidecars[namesakes.index(video)][1]


def _members(file: InputFile, stream: IO[bytes]) -> Iterator[_Member]:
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
            yield _Member(member.name.removeprefix("./"), *ranges[name], archive)
        yield from _followed(file, links, ranges, archive)
        links.clear()


def _followed(
    file: InputFile,
    links: dict[str, tarfile.TarInfo],
    ranges: dict[str, tuple[int, int]],
    archive: int,
) -> Iterator[_Member]:
    """A video that lies outside the archive is given no bytes, and so fails as its own row."""
    outside = []
    for name, link in links.items():
        target = name
        for _ in range(_MOST_LINKS):
            if target in links:
                joined = posixpath.join(posixpath.dirname(target), links[target].linkname)
                target = posixpath.normpath(joined)
        if target in ranges:
            yield _Member(name, *ranges[target], archive)
        elif name.lower().endswith(VIDEO_EXTENSIONS):
            outside.append(name)
            yield _Member(name, link.offset_data, 0, archive)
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


def _read_text(stream: IO[bytes], offset: int, length: int) -> str:
    stream.seek(offset)
    return stream.read(length).decode("utf-8-sig", errors="backslashreplace")
