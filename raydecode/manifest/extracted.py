"""An extraction's rows as a manifest: which of their columns are renamed, and which left out."""

from collections.abc import Collection, Sequence

from raydecode.errors import ManifestError

SOURCE_ROW_ID, SOURCE_IS_PAD = "source_row_id", "source_clip_is_pad"
_KEPT_APART = (
    *("row_id", "sample_index", "view", "clip_is_pad", "error_kind", "error_message"),
    *("scene_index", "scene_start", "scene_end", "brightness", "sharpness", "motion", "phash"),
)
"""The new job may add these too, so they get the prefix ``source_``."""
_TOGETHER = (("audio", "has_audio"), ("affine", "source_size"), ("log_time", "message_index"))
"""Of each pair, one alone may be the user's own."""
_OF_PIXELS = ("", "_height", "_width", "_frame_index", "_frame_time", "_file_name", "_file_names")
_NOT_PIXELS = (*_OF_PIXELS[2:], "_offset")


def is_extracted(names: Collection[str]) -> bool:
    return "row_id" in names and bool({"sample_index", "frame_time", "clip_frame_index"} & {*names})


def check_first_camera(names: Collection[str], first: str, source: object) -> None:
    """Refuses another first camera than the extraction's, whose frames its rows number."""
    pictured = {name.removesuffix("_height") for name in names if not name.endswith(_NOT_PIXELS)}
    firsts = [name for name in pictured if name[:1] == "/" and f"{name}_frame_index" not in names]
    was_further = f"{first}_frame_index" in names and f"{first}_frame_time" in names
    if was_further or (first[:1] == "/" and firsts and first not in firsts):
        whose = firsts[0] if len(firsts) == 1 else "another camera"
        raise ManifestError(
            f"{source} holds an extraction's rows, which number the frames of {whose}, not of "
            f"{first}; give first the camera that was first in that job"
        )


def source_time_column(camera: str | None) -> str:
    """The column of the times that an extraction found for a further camera, or for the first."""
    return f"source_{camera}_frame_time" if camera else "source_frame_time"


def as_requests(
    names: Sequence[str], cameras: Sequence[str], keeps_frames: bool
) -> list[str | None]:
    """Each column's name in the manifest, or None for one that the new job makes anew.

    A clip's frames become the list in ``frame_index``, if the new job ``keeps_frames``. Several
    cameras' times are kept, as they show whether the new job aligns those as the first did.
    """
    is_clip = "clip_frame_index" in names
    own = ["clip", "clip_frame_time"] if is_clip else ["frame", "frame_time"]
    unused = {*own, "frame_height", "frame_width", "is_filler"}
    unused.update(name for pair in _TOGETHER if {*pair} <= {*names} for name in pair)
    if "log_time" in names:
        # A topic's columns begin with a slash, and are ours but for its offset.
        unused.update(name for name in names if name[:1] == "/" and not name.endswith("_offset"))
    unused.update(camera + suffix for camera in cameras for suffix in _OF_PIXELS)
    renamed = {name: f"source_{name}" for name in _KEPT_APART if name in names}
    if is_clip or not keeps_frames:
        renamed["frame_index"] = "source_frame_index"
    if is_clip:
        renamed["clip_frame_index"] = "frame_index" if keeps_frames else "source_clip_frame_index"
    times = {f"{name}_frame_time": source_time_column(name) for name in cameras[1:]}
    unused.update(times.values())
    if own[1] in names and times.keys() & {*names}:
        renamed |= times | {own[1]: source_time_column(None)}
        unused -= {*times, own[1]}
    unused.update(new for old, new in renamed.items() if old in names and new != "frame_index")
    return [None if name in unused else renamed.get(name, name) for name in names]
