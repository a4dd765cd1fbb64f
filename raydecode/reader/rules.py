"""What a job's options need of its manifest. `raydecode.options.rules` has their other needs.

Each rule raises `OptionError`, before the job starts.
"""

from raydecode.errors import OptionError
from raydecode.manifest import LeRobotManifest, Manifest
from raydecode.manifest.schema import FRAME_ROLES, pass_through_hint
from raydecode.options.models import FrameOptions
from raydecode.reader.columns.base import clip_length_in, member_name
from raydecode.sampling import BUILT_IN, Window


def check(options: FrameOptions, manifest: Manifest) -> None:
    if isinstance(manifest, LeRobotManifest):
        _check_steps(options)
    _check_cameras(options, manifest)
    _check_sampler(options, manifest)


def _check_steps(options: FrameOptions) -> None:
    if options.sample or options.tolerance:
        raise OptionError(
            "a LeRobot dataset names its own frames, so it takes no sample or tolerance; "
            "use delta_timestamps for clips"
        )
    for name in ("audio", "measure", "drop", "views", "annotations", "geometry"):
        if getattr(options, name) != FrameOptions.model_fields[name].default:
            raise OptionError(f"{name} is for one video a row, and a LeRobot step has cameras")


def _check_sampler(options: FrameOptions, manifest: Manifest) -> None:
    """Either the manifest or the sampler chooses the frames."""
    sampler = options.sample
    if manifest.wants_frames and (
        "duplicate" in (options.drop or ())
        or (options.compares_samples and options.measure and not clip_length_in(options, manifest))
    ):
        raise OptionError(
            "motion and duplicate compare a row's samples, but the manifest names one for each "
            "row; use a sampler, or measure phash and compare those"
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


def _check_cameras(options: FrameOptions, manifest: Manifest) -> None:
    if isinstance(manifest, LeRobotManifest) or len(manifest.cameras) < 2:
        if options.max_skew is not None and manifest.num_rows:
            raise OptionError("max_skew is for several topics or columns of paths; name cameras")
    elif options.geometry or options.geometry_columns:
        raise OptionError(
            "a box, annotations and geometry are in the pixels of one video; name one camera"
        )
    elif options.compares_samples:
        raise OptionError(
            "Scenes, whole spans (as mp4 with no sampler gives), motion and duplicate read one "
            "video through; name one camera in cameras, or choose another sampler"
        )
    members = {member_name(name).lower() for name in manifest.cameras}
    if getattr(options, "format", None) == "webdataset" and len(members) < len(manifest.cameras):
        raise OptionError(
            f"two of the cameras {', '.join(manifest.cameras)} would have one name in a tar shard; "
            "choose another format"
        )
