"""What a job makes of its rows: its options, checked against its manifest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from raydecode.errors import ManifestError, OptionError
from raydecode.manifest import FRAME_ROLES, LeRobotManifest, Manifest, pass_through_hint
from raydecode.manifest.rows import user_columns
from raydecode.options import FrameOptions
from raydecode.sampling import BUILT_IN, Window, clip_length_of, samples_per_row
from raydecode.video.limits import MAX_ROW_BYTES

ERROR_COLUMNS = ("error_kind", "error_message")

# For sizing units, where the options leave these open.
_USUAL_SHAPE = (720, 1280)
_USUAL_FRAMES = 256


@dataclass(frozen=True)
class Track:
    """One column of pixels, and the request columns that it is made from."""

    name: str
    clip_length: int | None
    camera: int | None = None
    """Set in a robot dataset, whose times name the nearest frame."""

    @property
    def frames(self) -> int:
        return self.clip_length or 1


@dataclass(frozen=True)
class Recipe:
    options: FrameOptions
    kept: pa.Schema
    """The manifest's columns that are output."""
    tracks: tuple[Track, ...]
    wants_frames: bool
    with_epoch: bool = False
    content_versions: Mapping[str, str] = field(default_factory=dict, repr=False)
    """By URI, the pin that a file must have for the manifest's rows to hold."""

    @property
    def has_cameras(self) -> bool:
        return self.tracks[0].camera is not None

    @property
    def samples_per_row(self) -> int | None:
        """None if that depends on the video."""
        return 1 if self.wants_frames else samples_per_row(self.options.sample)

    @property
    def row_bytes(self) -> int:
        """About how many bytes of pixels a manifest row gives."""
        size = self.options.size
        height, width = self.options.fixed_shape or (
            (size, size * 16 // 9) if isinstance(size, int) else _USUAL_SHAPE
        )
        frames = sum(track.frames for track in self.tracks)
        samples = self.samples_per_row
        return 3 * height * width * (frames * samples if samples else max(frames, _USUAL_FRAMES))

    def carried(self, rows: pa.Table) -> pa.Table:
        """A row table without the columns that nothing will look at."""
        if self.options.transform or self.options.keep_columns is None:
            return rows
        return rows.drop_columns([n for n in user_columns(rows.schema) if n not in self.kept.names])


def make_recipe(
    options: FrameOptions,
    manifest: Manifest,
    *,
    with_epoch: bool = False,
    also_added: Sequence[str] = (),
) -> Recipe:
    """Refuses options that can't work on this manifest. ``also_added`` are the caller's columns."""
    tracks = tracks_of(options, manifest)
    added = {"sample_index", *(track.name for track in tracks), *also_added}
    if tracks[0].camera is None and tracks[0].clip_length:
        added.update(("clip_frame_index", "clip_frame_time", "clip_is_pad"))
    elif tracks[0].camera is None:
        added.add("frame_time")
        if manifest.roles.get("frame_index") != "frame_index":
            added.add("frame_index")
    added.update(["epoch"] * with_epoch, ERROR_COLUMNS * (options.on_error == "keep"))

    names = manifest.schema.names if options.keep_columns is None else options.keep_columns
    for name in names:
        if name not in manifest.schema.names and name not in (*added, "row_id"):
            raise OptionError(
                f"keep_columns names {name!r}, but the manifest has only "
                f"{', '.join(manifest.schema.names)}"
            )
        if name in added and name in manifest.schema.names:
            raise ManifestError(
                f"the manifest has a column named {name!r}, which raydecode adds; rename it, or "
                "leave it out with keep_columns"
            )
    if isinstance(manifest, LeRobotManifest):
        names = [*names, *(f"{name}_is_pad" for name in (*names, *manifest.cameras))]
    kept = pa.schema([each for each in manifest.schema if each.name in names])

    if options.fixed_shape:
        height, width = options.fixed_shape
        frames = max(track.frames for track in tracks)
        if 3 * height * width * frames > MAX_ROW_BYTES:
            raise OptionError(
                f"{frames} frames of {width}x{height} are over the limit of "
                f"{MAX_ROW_BYTES:,} bytes a row"
            )
    return Recipe(
        options, kept, tracks, manifest.wants_frames, with_epoch, manifest.content_versions
    )


def tracks_of(options: FrameOptions, manifest: Manifest) -> tuple[Track, ...]:
    sampler = options.sample
    if isinstance(manifest, LeRobotManifest):
        if sampler or options.tolerance:
            raise OptionError(
                "a LeRobot dataset names its own frames, so it takes no sample or tolerance; "
                "use delta_timestamps for clips"
            )
        return tuple(
            Track(*camera, number) for number, camera in enumerate(manifest.cameras.items())
        )
    if manifest.wants_frames and sampler and not isinstance(sampler, Window):
        role = next((role for role in FRAME_ROLES if role in manifest.roles), "descriptor")
        name = type(sampler).__name__ if isinstance(sampler, BUILT_IN) else "a sampler"
        raise OptionError(
            f"the manifest's {manifest.roles[role]} column already names the frames, so {name} "
            "can't choose them; leave out sample, or use a Window"
            + ("" if role == "descriptor" else f"; {pass_through_hint(role)}")
        )
    if isinstance(sampler, Window) and manifest.num_rows:
        if not manifest.wants_frames:
            raise OptionError("Window needs a frame_index or timestamp column in the manifest")
        if manifest.clip_length:
            raise OptionError("Window needs one frame a row to surround, but the rows hold lists")
    if options.tolerance and manifest.wants_frames:
        raise OptionError("tolerance is for samplers, but the manifest names its frames exactly")
    length = clip_length_of(sampler) or manifest.clip_length
    return (Track("clip" if length else "frame", length),)
