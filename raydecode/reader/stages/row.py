"""Lists a job's stages, which take a video's requests to finished samples, and chains them."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from raydecode.reader.spec import JobSpec
from raydecode.reader.stages.annotate import annotate
from raydecode.reader.stages.assemble import assemble
from raydecode.reader.stages.audio import add_sound
from raydecode.reader.stages.encode import add_playback, encode
from raydecode.reader.stages.filters import drop, measures_of
from raydecode.reader.stages.logs import add_log_times
from raydecode.reader.stages.measure import measure
from raydecode.reader.stages.scenes import assemble_scenes
from raydecode.reader.stages.select import select
from raydecode.reader.stages.stage import Reading, Stage
from raydecode.reader.stages.transform import limit_batches, regroup, to_host, transform
from raydecode.sampling import Scenes


class Stages(NamedTuple):
    """A job's stages, in two lists that run one after the other."""

    of_video: list[Stage]
    """These run on one open video at a time, behind the crash guard and its hang timeout."""
    of_unit: list[Stage]
    """These then run on the outcomes of all the unit's videos, outside the guard."""


def stages_for(spec: JobSpec, camera: int | None = None) -> Stages:
    """Lists a job's stages in order. Frames are decoded only as `assemble` asks for them.

    Of several cameras, only the first is measured, and gives the sound.
    """
    options = spec.options
    exports = spec.pixel_columns[0].is_mp4
    on_host: list[Stage] = [] if spec.leave_on_device else [to_host]
    of_video: list[Stage] = [select]
    of_unit: list[Stage] = []

    of_video.append(assemble_scenes if isinstance(options.sample, Scenes) else assemble)
    if spec.has_logs and not camera:
        of_video.append(add_log_times)
    if options.geometry or options.annotations:
        of_video.append(annotate)
    if (options.measure or options.drop) and not camera:
        of_video.append(partial(measure, names=measures_of(options)))
    if options.drop and not camera:
        of_video.append(drop)
    if options.audio and not camera:
        of_video.append(add_sound)
    if exports:
        of_video.append(add_playback)
    if options.samples_per_transform:  # A model may be slow, and its batches span videos.
        of_unit += [regroup, transform, *on_host]
    elif options.transform:
        of_video += [limit_batches, transform]
    of_video += on_host
    if exports:
        of_unit.append(encode)
    return Stages(of_video, of_unit)


def through(stages: Iterable[Stage], events: Iterator[Any], reading: Reading) -> Iterator[Any]:
    """Chains the stages, so that each reads the events of the one before. Gives the last's."""
    for stage in stages:
        events = stage(events, reading)
    return events
