"""What tar and zip shards share: a row for each video in them, with its sidecars."""

import posixpath
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydecode.errors import ManifestError, VideoError
from raydecode.manifest.formats import TABLE_BYTES, VIDEO_EXTENSIONS, Format, Piece, Scan
from raydecode.manifest.inference import cast_text, choose_type, possible_types
from raydecode.manifest.inputs import InputFile, file_changed, map_files, stream_version
from raydecode.manifest.other_videos import by_sampling, has_video
from raydecode.manifest.row_sizes import Sizes, runs
from raydecode.manifest.schema import ColumnRoles
from raydecode.storage.urls import escaped, is_local

_SIDECARS = ("json", "txt", "cls")  # Members that describe the video of the same name.
_TEXTS = ("json", "txt")
_TABLE_ROWS = 1024
_STREAMS = 16
_MEMBER = {"offset": pa.int64(), "length": pa.int64(), "name": pa.string()}
# JSON and text sidecars can be large, so the scan keeps only their offsets, lengths and sizes.
_RANGE = pa.list_(pa.int64(), 3)
_SCANNED = pa.schema({**_MEMBER, "json": _RANGE, "txt": _RANGE, "cls": pa.string()})


class Member(NamedTuple):
    name: str
    offset: int
    length: int
    size: int
    """Of its contents, once they are unpacked from that range."""
    archive: int = 0
    """The offset of its archive, in a file of several that were joined end to end."""


class Archive(Format):
    """Files whose members are read in place, each from its byte range."""

    read_ahead = 0

    @abstractmethod
    def members(self, file: InputFile, stream: IO[bytes]) -> Iterator[Member]:
        """Lists its files. Raises `ManifestError` if some might be missed."""

    def unpacked(self, data: bytes) -> bytes:
        """A sidecar's contents, from the bytes of its range."""
        return data

    def scan(self, files: Sequence[InputFile], columns: ColumnRoles) -> Scan:
        scans = list(zip(files, map_files(partial(_scan_file, self), files), strict=True))
        everything = pa.concat_tables(videos for _, (_, videos) in scans)
        is_integer = choose_type(possible_types(everything["cls"].unique())) == pa.int64()
        class_type = pa.int64() if is_integer else pa.string()
        fields = {"uri": pa.string(), **_MEMBER}
        for name in _SIDECARS:
            if everything[name].null_count < len(everything):
                fields[name] = class_type if name == "cls" else pa.string()
        pieces = [
            Piece(file, 0, len(videos), partial(_read, self, file, version, videos, class_type))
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


def _read(
    archive: Archive,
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
            texts = _texts(archive, file, version, distinct)
            for name, spans in ranges.items():
                table[name] = pa.array([span and texts[tuple(span)] for span in spans], pa.string())
        yield pa.table(table)


def _texts(
    archive: Archive, file: InputFile, version: str, spans: Sequence[tuple[int, ...]]
) -> dict[tuple[int, ...], str]:
    """Sidecars by their spans. On a store each costs a request, so several streams share them."""

    def read(first: int) -> list[str]:
        with file.open(archive.read_ahead) as stream:
            texts = [_text(archive, file, stream, span) for span in spans[first : first + step]]
            if stream_version(stream) != version:
                raise file_changed(file)
        return texts

    step = len(spans) if is_local(file.location) else max(-(-len(spans) // _STREAMS), _STREAMS)
    with ThreadPoolExecutor(_STREAMS) as threads:
        found = chain.from_iterable(threads.map(read, range(0, len(spans), step)))
        return dict(zip(spans, found, strict=True))


def _lengths(videos: pa.Table, sidecar: str) -> Sizes:
    return np.asarray(pc.list_element(videos[sidecar], 2).fill_null(0))


def _scan_file(archive: Archive, file: InputFile) -> tuple[str, pa.Table]:
    """The archive's content version, and its videos."""
    videos: list[Member] = []
    others: list[Member] = []
    sidecars: dict[str, list[tuple[Member, Any]]] = defaultdict(list)
    with file.open(archive.read_ahead) as stream:
        for member in archive.members(file, stream):
            stem, _, extension = member.name.rpartition(".")
            if posixpath.basename(member.name).startswith("."):  # Such as macOS's `._clip.mp4`.
                continue
            if member.name.lower().endswith(VIDEO_EXTENSIONS):
                videos.append(member)
            elif (kind := extension.lower()) in _SIDECARS:
                span = member.offset, member.length, member.size
                value = (
                    (_text(archive, file, stream, span).strip() or None) if kind == "cls" else span
                )
                sidecars[f"{stem}.{kind}"].append((member, value))
            elif member.size:
                others.append(member)
        version = stream_version(stream)
    videos += _other_videos(file, videos, others)
    namesakes: dict[str, list[Member]] = defaultdict(list)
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


def _key(member: Member) -> str:
    """WebDataset's key ends at the first dot: `1.left.mp4` and `1.right.mp4` share `1.json`."""
    folder, slash, base = member.name.rpartition("/")
    return folder + slash + base.partition(".")[0]


def _other_videos(file: InputFile, videos: list[Member], others: list[Member]) -> list[Member]:
    """The videos with an unknown extension, or none, in the samples that have no other."""
    keys, offsets = set(map(_key, videos)), {video.offset for video in videos}
    return by_sampling(
        ((m.name, m) for m in others if _key(m) not in keys and m.offset not in offsets),
        lambda members: [has_video(file, m.offset, m.length) for m in members],
    )


def _own_sidecar(
    file: InputFile,
    video: Member,
    namesakes: Sequence[Member],
    sidecars: Sequence[tuple[Member, Any]],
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


def _text(archive: Archive, file: InputFile, stream: IO[bytes], span: Sequence[int]) -> str:
    offset, length, size = span
    stream.seek(offset)
    data = stream.read(length)
    try:
        return archive.unpacked(data).decode("utf-8-sig", errors="backslashreplace") if size else ""
    except VideoError as error:
        raise ManifestError(f"{file}, the sidecar at byte {offset}: {error.cause}") from None
