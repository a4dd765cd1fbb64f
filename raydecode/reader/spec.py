"""Opens a job's manifest, and checks the options against it. The result is a `JobSpec`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from raydecode.errors import ManifestError, OptionError
from raydecode.manifest import LeRobotManifest, Manifest, is_lerobot, open_lerobot, open_manifest
from raydecode.manifest.lerobot_union import open_all
from raydecode.manifest.manifest import sample_urls
from raydecode.manifest.rows import BARS, ROW_ID, STORED_BYTES, STREAM_INDEX, user_columns
from raydecode.manifest.table_videos import TableVideos
from raydecode.options.models import FrameOptions, LeRobotOptions, SourceOptions
from raydecode.reader import rules
from raydecode.reader.columns import base, geometry, optional
from raydecode.reader.columns.base import ManifestColumns, OutputColumn, PixelColumn
from raydecode.reader.requests import WorkUnit
from raydecode.reader.samples import Samples
from raydecode.sampling import Clips, clip_length_of, has_variable_length, samples_per_row
from raydecode.storage import Storage
from raydecode.storage.credentials import claim_hosts, has_unscoped_web_credentials
from raydecode.storage.urls import WEB, host_of, protocol_of
from raydecode.video.decode.backends import BackendName
from raydecode.video.pixels.spec import PixelSpec

OUTPUT_COLUMNS: tuple[type[OutputColumn], ...] = (
    base.SampleIndex,
    base.Epoch,
    base.FramePosition,
    base.ClipPosition,
    base.CameraPosition,
    optional.View,
    optional.Value,
    geometry.Affine,
    geometry.Annotations,
    optional.FileName,
    base.PixelColumn,
    optional.Audio,
    optional.Results,
    base.ErrorColumns,
)
"""Every kind of column, in the order in which they follow the manifest's."""

# Assumed when sizing work units, where the options leave them open.
_TYPICAL_SHAPE = (720, 1280)
_TYPICAL_FRAMES = 256


@dataclass(frozen=True)
class JobSpec:
    """All that a worker needs to know to turn work units into output rows."""

    options: FrameOptions
    columns: tuple[OutputColumn, ...]
    wants_frames: bool
    """The rows name their frames, so no sampler chooses them."""
    content_versions: Mapping[str, str] = field(default_factory=dict, repr=False)
    """By URI, the version of the file in which the manifest's byte ranges were found."""
    storage: Storage = field(default_factory=Storage)
    table_videos: TableVideos | None = field(default=None, repr=False)
    checked_columns: tuple[str, ...] = ()
    """Those of a catalog that each video must still agree with, as the job relies on its facts."""
    leave_on_device: bool = False
    settled_backend: BackendName | None = None

    @cached_property
    def pixel_columns(self) -> list[PixelColumn]:
        """One, or one for each camera."""
        return [column for column in self.columns if isinstance(column, PixelColumn)]

    @property
    def has_cameras(self) -> bool:
        return self.pixel_columns[0].camera is not None

    @property
    def has_steps(self) -> bool:
        """Whether its rows are LeRobot's, which name a time for each camera."""
        return self.pixel_columns[0].is_step

    @cached_property
    def has_logs(self) -> bool:
        return any("log_time" in column.names for column in self.columns[1:])

    @property
    def frames_per_sample(self) -> int:
        return sum(column.frames for column in self.pixel_columns)

    @property
    def samples_per_row(self) -> int | None:
        """How many samples a manifest row gives, or None if that depends on the video."""
        count = 1 if self.wants_frames else samples_per_row(self.options.sample)
        return count and count * self.options.views

    @property
    def frames_per_row(self) -> int | None:
        is_known = self.samples_per_row and not self.pixel_columns[0].is_variable
        return (self.samples_per_row or 0) * self.frames_per_sample if is_known else None

    def frames_in(self, samples: Samples) -> int:
        if self.has_steps:
            return len(samples) * self.frames_per_sample
        return int(samples.length.sum()) * len(self.pixel_columns)

    @property
    def row_bytes(self) -> int:
        """About how many bytes of pixels a manifest row gives."""
        most = getattr(self.options.sample, "max_frames", None) or _TYPICAL_FRAMES
        if isinstance(self.options.sample, Clips) and self.samples_per_row:
            most = self.samples_per_row * self.options.sample.lengths[-1]
        usual = max(self.frames_per_sample, min(most, _TYPICAL_FRAMES))
        return self.frame_bytes * (self.frames_per_row or usual)

    @property
    def frame_bytes(self) -> int:
        side = self.options.shorter_side
        height, width = self.options.fixed_shape or (
            (side, side * 16 // 9) if side else _TYPICAL_SHAPE
        )
        return self.pixel_columns[0].pixels.layout.nbytes * height * width

    @property
    def backend(self) -> BackendName:
        backend = self.settled_backend or self.options.backend
        assert backend != "auto", "call with_backend first"
        return backend

    def with_backend(self, backend: BackendName) -> JobSpec:
        """The job with its back end settled. All workers use one, as pixels can differ by it."""
        return replace(self, settled_backend=backend)

    def checking(self, columns: Sequence[str]) -> JobSpec:
        """The job, with these among its ``checked_columns``."""
        return replace(self, checked_columns=(*dict.fromkeys([*self.checked_columns, *columns]),))

    def for_unit(self, unit: WorkUnit) -> JobSpec:
        """The job, with the length and the size that the unit's ``form`` settles."""
        if not unit.form or not (any(unit.form) or unit.stands_in):
            return self
        (length, size), options = unit.form, self.options
        changes: dict[str, object] = {"size": size, "fit": options.fitting} if size else {}
        if isinstance(sampler := options.sample, Clips):
            pads = sampler.pad or unit.stands_in
            changes["sample"] = replace(sampler, length=length or sampler.length, pad=pads)
        options = options.model_copy(update=changes)
        is_variable = has_variable_length(options.sample)

        def settled(column: OutputColumn) -> OutputColumn:
            if isinstance(column, base.ClipPosition):
                return replace(column, is_variable=is_variable)
            if isinstance(column, base.CameraPosition):
                return replace(
                    column,
                    clip_length=clip_length_of(options.sample) or column.clip_length,
                    is_variable=is_variable,
                )
            if not isinstance(column, PixelColumn) or column.is_step:
                return column
            clip_length = clip_length_of(options.sample) or column.clip_length
            pixels = PixelSpec.of(options)
            return replace(column, clip_length=clip_length, pixels=pixels, is_variable=is_variable)

        return replace(self, options=options, columns=tuple(map(settled, self.columns)))

    @property
    def input_columns(self) -> set[str] | None:
        """The manifest's columns that workers need. None is all, which a transform is given."""
        needed = {*self.columns[0].names, *self.options.geometry_columns, *self.checked_columns}
        return None if self.options.transform else needed

    def without_unused_columns(self, rows: pa.Table) -> pa.Table:
        if (kept := self.input_columns) is None:
            return rows
        return rows.drop_columns([name for name in user_columns(rows.schema) if name not in kept])


def make_spec(options: FrameOptions, manifest: Manifest, reserved: Sequence[str] = ()) -> JobSpec:
    """Works out a job's output columns, from its options and its manifest.

    It refuses options that can't work on this manifest, and columns that clash with ours.
    ``reserved`` are further names that the manifest's kept columns can't have.
    """
    rules.check(options, manifest)
    added = [column for kind in OUTPUT_COLUMNS for column in kind.for_job(options, manifest)]
    taken = {*reserved, *(name for column in added for name in column.names)}
    everything = [ROW_ID, *reserved, *(name for column in added for name in column.names)]
    for camera in manifest.cameras:
        if everything.count(camera) > 1:
            raise OptionError(f"a camera can't be named {camera!r}, as raydecode adds that column")
    names = manifest.schema.names if options.keep_columns is None else options.keep_columns
    present = set(manifest.schema.names)
    for name in names:
        if name not in present and name not in (*taken, ROW_ID):
            raise OptionError(
                f"keep_columns names {name!r}, but the manifest has only "
                f"{', '.join(manifest.schema.names)}"
            )
        if name in taken and name in present:
            raise ManifestError(
                f"the manifest has a column named {name!r}, which raydecode adds; rename it, or "
                "leave it out with keep_columns"
            )
    wanted = set(names).difference(options.annotations or ())
    if isinstance(manifest, LeRobotManifest):
        wanted |= {f"{name}_is_pad" for name in (*names, *manifest.cameras)}
    kept = ManifestColumns(tuple(name for name in manifest.schema.names if name in wanted))
    versions, storage = manifest.content_versions, storage_for(manifest, options)
    spec = JobSpec(
        options, (kept, *added), manifest.wants_frames, versions, storage, manifest.table_videos
    )
    if options.box_column and STORED_BYTES in present:
        has_bars = options.box_column == BARS and STREAM_INDEX in present
        return spec.checking([STORED_BYTES, *[STREAM_INDEX] * has_bars])
    return spec


def storage_for(manifest: Manifest, options: SourceOptions) -> Storage:
    """The `Storage` of a job over this manifest.

    On the web it gets *witnesses*: a URL on each of the manifest's commonest hosts, by which it
    tells one dead host from an outage.
    """
    urls = manifest.sample_urls
    is_on_the_web = any(protocol_of(url) in WEB for url in urls)
    return Storage(options.storage_options, tuple(urls) if is_on_the_web else (), options.image_fps)


def manifest_of(
    source: object, options: SourceOptions, *, lerobot: bool = False, allow_empty: bool = False
) -> Manifest:
    """Opens a manifest or a LeRobot dataset. Refuses one whose hosts would share credentials."""
    storage = options.storage_options
    if not has_unscoped_web_credentials(storage):
        return _opened(source, options, lerobot, allow_empty)
    # Before the manifest is fetched, as far as the hosts are known by then.
    places = [getattr(options, name, None) for name in ("root", "uri_template", "index", "proxies")]
    places += source if isinstance(source, list | tuple) else [source]
    claim_hosts(
        storage, (url for url in places if isinstance(url, str) and "{" not in host_of(url))
    )
    manifest = _opened(source, options, lerobot, allow_empty)
    claim_hosts(storage, sample_urls(manifest, of_every_shard=True))
    return manifest


def _opened(source: object, options: SourceOptions, lerobot: bool, allow_empty: bool) -> Manifest:
    given: dict[str, Any] = {
        name: getattr(options, name, None) for name in LeRobotOptions.model_fields
    }
    if lerobot or is_lerobot(source, options.storage_options):
        if options.columns or options.root:
            raise OptionError("a LeRobot dataset says where its videos are; drop columns and root")
        if options.column_names or options.uri_template:
            raise OptionError("column_names and uri_template are for tables, not LeRobot datasets")
        if options.delimiter:
            raise OptionError("delimiter is for CSV files, not LeRobot datasets")
        given |= {"cameras": options.cameras, "storage_options": options.storage_options}
        if isinstance(source, list | tuple):
            return open_all(source, getattr(options, "keep_columns", ()), **given)
        return open_lerobot(source, **given)
    for name, value in given.items():
        if value is not None:
            raise OptionError(f"{name} is for LeRobot datasets, and this has no meta/info.json")
    manifest = open_manifest(
        source,
        columns=options.columns,
        column_names=options.column_names,
        delimiter=options.delimiter,
        uri_template=options.uri_template,
        root=options.root,
        storage_options=options.storage_options,
        allow_empty=allow_empty,
        cameras=options.cameras
        if getattr(options, "stream_index", None) is None
        else options.cameras or (),
    )
    reads_files = not isinstance(options, FrameOptions) or options.index or options.proxies
    if manifest.table_videos and reads_files:
        raise OptionError(
            "catalogs, indexes and proxies are for files, and these videos lie in a table"
        )
    return manifest
