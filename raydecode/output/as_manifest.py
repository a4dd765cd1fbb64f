"""An extraction's folder as a manifest, whose rows ask for the frames that its samples were.

Each row's video comes from the stored plan, as the parts name it only as it was typed, if at all.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyroaring import BitMap64

from raydecode.errors import ManifestError, OptionError
from raydecode.manifest import Manifest
from raydecode.manifest import rows as names
from raydecode.manifest.discover import file_in
from raydecode.manifest.formats import VIDEO_EXTENSIONS, Piece, Scan, Scannable
from raydecode.manifest.schema import UNUSED, ColumnRoles
from raydecode.options.models import SourceOptions
from raydecode.output import layout, receipts, run
from raydecode.output.append.changes import Present, Verdict, for_each, versions_in
from raydecode.output.plan import saved_units
from raydecode.output.read import Part, parts_in
from raydecode.output.record import RunRecord
from raydecode.reader import spec
from raydecode.reader.requests import rows_by_video
from raydecode.reader.versions import Version
from raydecode.storage import Storage, VideoRef
from raydecode.storage.folder import Folder
from raydecode.storage.frame_files import USUAL_FPS
from raydecode.storage.urls import absolute

_PLACE = names.URI, names.OFFSET, names.LENGTH, names.PROBLEM
_FAILED = "error_kind"


def manifest_of(source: Any, options: SourceOptions) -> Manifest:
    """As `spec.manifest_of`, but the source may be an extraction's folder too."""
    if file_in(source, layout.RECORD, options.storage_options) is None:
        return spec.manifest_of(source, options)
    folder = Folder(source, options.storage_options)
    if _holds_videos(folder, record := run.existing(folder)):
        return spec.manifest_of(source, options)
    made, given = record.options, options.columns or {}
    if (
        options.root
        or options.uri_template
        or given.keys() - {"frame_index", "start", "end", "box"}
    ):
        raise OptionError(
            f"{folder} is an extraction, which knows where its videos are; leave out root, "
            "uri_template and the columns that say so"
        )
    if (rate := made.get("image_fps", USUAL_FPS)) != options.image_fps:
        raise OptionError(f"{folder} was made with image_fps {rate:g}; give that again")
    cameras = [name for name in record.pixel_columns if name not in ("frame", "clip")]
    if options.cameras not in (None, tuple(cameras)):
        raise OptionError(f"{folder} has its cameras already; leave out cameras")
    if (stream := made.get("stream_index")) != getattr(options, "stream_index", stream):
        raise OptionError(f"{folder} was made with stream_index {stream}; give that again")
    if (skew := made.get("max_skew")) and getattr(options, "max_skew", skew) is None:
        raise OptionError(f"{folder} was made with max_skew {skew:g}; give that again")
    spans = {k: v for k, v in (made.get("columns") or {}).items() if k in ("start", "end")}
    columns = spans | dict.fromkeys(("offset", "length", "timestamp")) | given
    storage = Storage(options.storage_options, image_fps=options.image_fps)
    own = options.model_copy(update={"columns": columns, "cameras": cameras})
    return spec.manifest_of(_Extraction(folder, record, storage), own)


def _holds_videos(folder: Folder, record: RunRecord) -> bool:
    """Whether its samples are playable files, or it was written among the user's own videos."""
    made, source = record.options, record.manifest["source"]
    if made["encoding"] == "mp4" and made.get("format") in ("images", "webdataset"):
        return True
    source = (record.invocation or {}).get("values", {}).get("manifest", source)
    is_own_source = bool(source) and absolute(source).rstrip("/") == folder.location
    return is_own_source or any(name.lower().endswith(VIDEO_EXTENSIONS) for name in folder.sizes())


@dataclass(frozen=True)
class _Extraction(Scannable):
    folder: Folder
    record: RunRecord
    storage: Storage

    def scan(self, columns: ColumnRoles) -> Scan:
        """A piece for each bucket of the plan. Samples that failed are left out."""
        folder, record = self.folder, self.record
        if not (parts := parts_in(folder, allow_incomplete=False)):
            return Scan(pa.schema([]), [])
        with folder.open(parts[0].name) as file:
            stored = parts[0].writer.names_in(file, f"{folder}/{parts[0].name}")
        if record.manifest.get("tables") or not {"frame_time", "clip_frame_time"} & {*stored}:
            raise ManifestError(
                f"{folder} was made from a LeRobot dataset or from videos in a table; give that as "
                "the manifest"
            )
        if record.options.get("format") == "images":
            stored = [name for name in stored if name not in ("file_name", "file_names")]
        pairs = zip(stored, columns.rename(stored, folder), strict=True)
        renamed = {new: old for old, new in pairs if not new.startswith((UNUSED, "source_error_"))}
        has_failures = _FAILED in stored and record.options["on_error"] == "keep"
        by_name, buckets = {part.name: part for part in parts}, defaultdict(list)
        for part in parts:
            buckets[layout.bucket_of(part.name.removeprefix("part-"))].append(part)
        reader = _Reader(folder, record, renamed, has_failures, self._outdated(buckets))
        counts = dict(
            zip(by_name, folder.each(lambda n: reader.count(by_name[n]), [*by_name]), strict=True)
        )
        pieces, first = [], 0
        for bucket, own in buckets.items():
            count = sum(counts[part.name] for part in own)
            pieces.append(Piece(None, first, count, partial(reader.tables, bucket, own)))
            first += count
        bucket, own = next(iter(buckets.items()))
        schema = next(reader.tables(bucket, own, renamed)).select(list(renamed)).schema
        return Scan(schema, pieces, placed=True)

    def _outdated(self, buckets: Iterable[int]) -> BitMap64:
        """The IDs of the rows whose video is no longer the one that gave their samples."""
        folder, record, found = self.folder, self.record, BitMap64()
        done = receipts.latest(folder, record.run)
        for bucket in buckets:
            rows: dict[tuple[str, VideoRef], list[int]] = defaultdict(list)
            for unit in saved_units(folder, record.plan_tag(bucket), bucket):
                row_ids = unit.rows[names.ROW_ID].to_numpy()
                for camera in range(len(record.pixel_columns)):
                    versions = versions_in(done.get(unit.name), camera)
                    for video, positions in rows_by_video(unit.rows, camera):
                        for row_id in versions.keys() & row_ids[positions].tolist():
                            rows[versions[row_id], video].append(row_id)
            with closing(Present(self.storage)) as present:
                uris = (video.uri for _, video in rows)
                differs = for_each(partial(_differs, present), list(rows), uris)
            for own in compress(rows.values(), differs):
                found.update(own)
        return found


def _differs(present: Present, case: tuple[str, VideoRef]) -> bool:
    """A doubt counts only where no digest speaks for it, as in a rewritten remote archive."""
    read, video = Version.parse(case[0]), case[1]
    verdict = present.compare(read, video, video)
    return verdict == Verdict.CHANGED or (verdict == Verdict.UNSURE and not read.digest)


@dataclass(frozen=True)
class _Reader:
    folder: Folder
    record: RunRecord
    stored_names: Mapping[str, str]
    """By each column's name in the manifest."""
    has_failures: bool
    outdated: BitMap64

    def count(self, part: Part) -> int:
        return sum(map(len, self._samples(part, [])))

    def tables(
        self, bucket: int, parts: Sequence[Part], needed: Collection[str]
    ) -> Iterator[pa.Table]:
        """Boxes and points come from the plan too, as those in the parts have been moved."""
        wanted = {new: old for new, old in self.stored_names.items() if new in needed}
        moved = [name for name in self.record.options.get("annotations") or () if name in wanted]
        planned = self._planned(bucket, moved)
        row_ids = planned[names.ROW_ID].to_numpy()
        for table in (table for part in parts for table in self._samples(part, wanted.values())):
            own = planned.take(np.searchsorted(row_ids, table[names.ROW_ID].to_numpy()))
            columns = {new: table[old] for new, old in wanted.items()}
            yield pa.table(columns | {name: own[name] for name in own.schema.names[1:]})

    def _samples(self, part: Part, columns: Collection[str]) -> Iterator[pa.Table]:
        wanted = dict.fromkeys([names.ROW_ID, *columns, *[_FAILED] * self.has_failures])
        for table in part.stored(list(wanted)):
            yield table.filter(table[_FAILED].is_null()) if self.has_failures else table

    def _planned(self, bucket: int, more: Sequence[str]) -> pa.Table:
        """The ``row_id`` of each of the bucket's rows, in order, and where its videos lie."""
        cameras, tables = range(len(self.record.pixel_columns)), []
        for unit in saved_units(self.folder, self.record.plan_tag(bucket), bucket):
            columns = {name: unit.rows[name] for name in (names.ROW_ID, *more)}
            for camera, name in ((camera, name) for camera in cameras for name in _PLACE):
                columns[names.of_camera(name, camera)] = names.camera_column(
                    unit.rows, name, camera
                )
            columns |= {
                n: unit.rows[n] for n in unit.rows.schema.names if n.startswith(names.CLOCK)
            }
            if self.outdated:
                is_old = [each in self.outdated for each in columns[names.ROW_ID].to_pylist()]
                cause = f"its video has changed since {self.folder} was made; append to that first"
                columns[names.PROBLEM] = pc.if_else(is_old, cause, columns[names.PROBLEM])
            tables.append(pa.table(columns))
        return pa.concat_tables(tables).sort_by(names.ROW_ID)
