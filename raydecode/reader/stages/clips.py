"""Makes clips a frame at a time, and exports them as MP4 files that last as long as their spans."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from raydecode.errors import OptionError, VideoError
from raydecode.manifest import Manifest
from raydecode.options.models import WHOLE_SPAN, ExtractOptions, FrameOptions
from raydecode.reader import budget, heap
from raydecode.reader.columns.base import PixelColumn
from raydecode.reader.opener import Video
from raydecode.reader.samples import Batch, Outcome, Requests, Samples, sample_failed
from raydecode.reader.stages.assemble import count_losses, mixed_sizes
from raydecode.reader.stages.framing import Framing
from raydecode.reader.stages.measure import Tally
from raydecode.reader.stages.transform import on_host
from raydecode.sampling import Clips, Fps, Linspace, Scenes, Uniform, Window, rate_of
from raydecode.stats import Stats
from raydecode.video import mp4_clip
from raydecode.video.decode.open_video import Decoded
from raydecode.video.index.model import Floats
from raydecode.video.mp4_clip import ClipEncoder, Mp4Clip, Playback
from raydecode.video.picture import Picture
from raydecode.video.pixels.convert import Converted, Converter, upright_shape

_SAME_RATIO = 0.02
"""A resize that changes a picture's proportions by less than this share only rounds them."""


def for_manifest(options: ExtractOptions, manifest: Manifest) -> ExtractOptions:
    """Takes back the sampler that ``encoding="mp4"`` implies, if the rows name their frames."""
    if options.sample is not WHOLE_SPAN:
        return options
    if manifest.wants_frames:
        return options.model_copy(update={"sample": None})
    needs_frames = {
        "proxies": options.proxies,
        "views": options.views > 1,
        "device cuda": options.device != "cpu",
        "max_clip_pixels": getattr(options.size, "max_clip_pixels", None),
    }
    if name := next(filter(needs_frames.get, needs_frames), None):
        raise OptionError(
            f"with encoding mp4, {name} needs a clip's frames to be chosen beforehand; give a "
            "sampler, such as fps:25,stack, or lists of frames"
        )
    return options


def is_mp4(column: PixelColumn) -> bool:
    return column.encoder is not None and column.encoder.encoding == "mp4"


@dataclass
class ClipMaker:
    """Converts and frames one video's pictures, and says how its clips are to be played."""

    options: FrameOptions
    column: PixelColumn
    converter: Converter
    requests: Requests
    video: Video
    epoch: int
    measures: frozenset[str]
    stats: Stats

    def __post_init__(self) -> None:
        # A transform needs the frames themselves.
        self.encodes = is_mp4(self.column) and not self.options.transform
        self._is_counted = False
        self.lookahead_bytes = 0
        """Of the pictures that wait for the finder of cuts. A row has that much less room."""

    def framing(self, samples: Samples) -> Framing:
        return Framing(self.options, self.converter, self.requests, samples, self.epoch)

    def image(self, picture: Picture, framing: Framing, at: int, count: int) -> Any:
        """The finished frame of sample ``at``. ``count`` is how many such its row must hold."""
        began, options, converter = time.perf_counter(), self.options, self.converter
        stream = self.video.index.survey.stream
        if not self._is_counted:
            self._is_counted = True
            count_losses(picture, stream, converter, self.stats)
        shape = converter.output_shape(picture.shape, stream)
        held = options.crop or shape
        budget.check_frames(options, count, held, converter.pixel_bytes, self.lookahead_bytes)
        is_converted = isinstance(picture, Converted)
        image = picture.image if is_converted else converter.convert(picture, stream)  # type: ignore[attr-defined]
        framing.check(image)
        image = framing.flipped(at, framing.cropped(at, image, shape))
        heap.frame_freed(converter.pixel_bytes * picture.shape[0] * picture.shape[1])
        self.stats.convert_seconds += time.perf_counter() - began
        return image

    def must_stream(self, samples: Samples) -> bool:
        """Whether these clips are too large to wait as frames, and can be encoded as they come."""
        if not (self.encodes and len(samples)):
            return False
        survey = self.video.index.survey
        shape = self.options.crop or self.converter.output_shape(survey.picture_size, survey.stream)
        nbytes = samples.frames.shape[1] * shape[0] * shape[1] * self.converter.pixel_bytes
        is_large = nbytes > min(budget.WAITING_BYTES, budget.row_limit(self.options))
        return is_large and bool((np.diff(samples.frames) >= 0).all())

    def streamed(self, samples: Samples) -> Iterator[Outcome]:
        """Decodes each clip on its own, straight into its encoder."""
        framing = self.framing(samples)
        framing.prepare(self.video)
        for at in range(len(samples)):
            pictures = self.video.decode(samples.frames[at])
            yield self.clip(samples[at : at + 1], framing, at, pictures)

    def clip(self, one: Samples, framing: Framing, at: int, pictures: Iterable[Decoded]) -> Outcome:
        """One sample whose frames don't go backwards, from pictures that include them."""
        frames, playback = (
            one.frames[0, : one.length[0]],
            self.playback(one) if self.encodes else None,
        )
        times = playback.times if playback else None
        times = np.zeros(len(frames) + 1) if times is None else times
        clip = GrowingClip(self, framing, at, playback)
        for frame, picture in pictures:
            for step in range(*np.searchsorted(frames, [frame, frame + 1])):
                clip.add(frame, picture, float(times[step]))
        return self.outcome(clip, one, float(times[-1]))

    def outcome(self, clip: "GrowingClip", one: Samples, seconds: float) -> Outcome:
        try:
            return clip.batch(one, seconds)
        except VideoError as error:
            return sample_failed(one, 0, error.of(self.requests.video))

    def with_playback(self, batch: Batch) -> Batch:
        """Adds what `exported` needs to know of the video."""
        if not is_mp4(self.column):
            return batch
        found = [self.playback(batch.samples[at : at + 1]) for at in range(len(batch.samples))]
        return replace(batch, values={**batch.values, "playback": found})

    def playback(self, one: Samples) -> Playback:
        """How one sample's frames fill its span: at a constant rate wherever that is true to it."""
        sampler, timeline, length = self.options.sample, self.video.timeline, int(one.length[0])
        (start, end), aspect = one.span[0].tolist(), self.pixel_aspect
        if rate := rate_of(sampler):
            return Playback(rate, None, aspect)
        is_spread = isinstance(sampler, Fps | Uniform | Linspace) or (
            isinstance(sampler, Scenes) and sampler.frames
        )
        if timeline.is_steady and not is_spread and (step := self._step(one)):
            return Playback(self.frame_rate / step, None, aspect)
        times = one.times[0, :length]
        if (timeline.is_steady and is_spread) or (np.diff(times) < 0).any():
            return Playback(length / max(end - start, 1e-6), None, aspect)
        times = _true_times(times - start, one.is_pad[0, :length], end - start)
        return Playback(None, times, aspect)

    @property
    def frame_rate(self) -> float:
        """The video's own: a whole or an NTSC rate, if coarse timestamps only blur one."""
        timeline = self.video.timeline
        rate = timeline.fps
        near = min(round(rate), round(rate * 1.001) / 1.001, key=lambda each: abs(each - rate))
        return near if abs(near / rate - 1) * timeline.end < 0.002 else rate

    @property
    def pixel_aspect(self) -> float:
        """Of the finished frames. A size of other proportions is the shape to show them in."""
        options, survey = self.options, self.video.index.survey
        if options.square_pixels or options.random_resized_crop:
            return 1.0
        if isinstance(options.size, tuple):
            stored, (height, width) = (
                upright_shape(survey.picture_size, survey.stream),
                options.size,
            )
            if abs(width * stored[0] / (height * stored[1]) - 1) > _SAME_RATIO:
                return 1.0
        aspect = self.video.appearance.pixel_aspect
        return 1 / aspect if survey.stream.quarter_turns % 2 else aspect

    def _step(self, one: Samples) -> int | None:
        """How many frames lie from each of a clip's to the next, if that is one number."""
        sampler, offsets = self.options.sample, one.frames[0, : one.length[0]]
        if isinstance(sampler, Clips):
            return sampler.stride
        if isinstance(sampler, Window):
            offsets = np.array(sampler.offsets)
        elif deltas := (getattr(self.options, "delta_timestamps", None) or {}).get(
            self.column.name
        ):
            offsets = np.round(np.array(deltas) * self.frame_rate).astype(np.int64)
        steps = set(np.diff(offsets).tolist()) or {1}
        return step if len(steps) == 1 and (step := steps.pop()) > 0 else None


def _true_times(times: Floats, is_pad: Any, seconds: float) -> Floats:
    """When each frame appears, and when the clip ends. Repeats and padding share out the gaps."""
    own = np.flatnonzero(~is_pad)
    own = own[np.diff(times[own], prepend=-np.inf) > 0]
    own = own[(own > 0) & (times[own] > 0) & (times[own] < seconds)]
    places = np.arange(len(times) + 1)
    return np.asarray(np.interp(places, [0, *own, len(times)], [0, *times[own], seconds]))


class GrowingClip:
    """A clip whose frames come one by one. If it will be an MP4, they are encoded at once."""

    def __init__(self, maker: ClipMaker, framing: Framing, at: int, playback: Playback | None):
        self._maker, self._framing, self._at, self._playback = maker, framing, at, playback
        self._images: list[Any] = []
        self._encoder: ClipEncoder | None = None
        self._tally = Tally(maker.measures)
        self._first: tuple[int, tuple[int, ...]] | None = None
        """The first frame's index and shape."""
        self.error: VideoError | None = None

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        if self._encoder and self._first:
            return self._encoder.nbytes + mp4_clip.encoder_bytes(self._first[1])
        return len(self._images) * (self._images[0].nbytes if self._images else 0)

    def add(self, frame: int, picture: Picture | VideoError, seconds: float) -> None:
        """``seconds`` count from the clip's start. After an error, frames are passed over."""
        if self.error:
            return
        try:
            if isinstance(picture, VideoError):
                raise picture
            self._add(frame, picture, seconds)
        except VideoError as error:
            self.error, self._images, self._encoder = error.with_traceback(None), [], None

    def batch(self, one: Samples, seconds: float) -> Batch:
        """The clip, which ends at ``seconds``, as this sample. Raises the first error, if any."""
        if self.error:
            raise self.error
        if not self._encoder:
            return Batch(one, ([self._images],), self.nbytes)
        clip, self._encoder = self._encoder.finish(seconds), None
        values = {"tally": [self._tally]} if self._maker.measures else {}
        return Batch(one, ([clip],), clip.nbytes, values)

    def _add(self, frame: int, picture: Picture, seconds: float) -> None:
        maker, options = self._maker, self._maker.options
        image = maker.image(picture, self._framing, self._at, len(self._images) + 1)
        first, shape = self._first = self._first or (frame, image.shape)
        if shape != image.shape:
            raise mixed_sizes(f"frames {first} to {frame}", {shape, image.shape})
        if not self._playback:
            self._images.append(image)
            budget.check_sound(options, seconds, self.nbytes)
            return
        began = time.perf_counter()
        if not self._encoder:
            assert isinstance(options, ExtractOptions)
            budget.check_encoder(options, shape)
            self._encoder = ClipEncoder(shape, self._playback, options.quality)
        self._encoder.add(on_host([image])[0], seconds)
        if maker.measures:
            self._tally.add(image)
        maker.stats.write_seconds += time.perf_counter() - began
        budget.check_mp4(options, self._encoder.nbytes)


def exported(
    where: object, outcome: Outcome, options: FrameOptions, column: PixelColumn, stats: Stats
) -> Iterator[Outcome]:
    """Each clip as an MP4 file with its sound. The batch is from `with_playback`."""
    if not isinstance(outcome, Batch) or outcome.dropped or not outcome.pixels:
        yield outcome
        return
    assert isinstance(options, ExtractOptions)
    assert column.encoder
    for at, clip in enumerate(outcome.pixels[0]):
        began, one = time.perf_counter(), outcome[at : at + 1]
        values = dict(one.values)
        (playback,) = values.pop("playback")
        try:
            if not isinstance(clip, Mp4Clip):
                length, *shape = column.encoder.checked(clip, is_clip=True)
                budget.check_encoder(options, shape)
                playback = _retimed(playback, int(one.samples.length[0]), length)
                clip = mp4_clip.encoded(clip, playback, options.quality)
        except VideoError as error:
            yield sample_failed(outcome.samples, at, error.of(where))
            continue
        if options.audio:
            (sound,) = values["audio"] if options.raw_audio else values.pop("audio")
            if values["has_audio"][0]:
                if not isinstance(sound, bytes):
                    sound = mp4_clip.aac([sound], options.audio, options.audio_channels)
                clip = mp4_clip.with_sound(clip, sound)
        stats.write_seconds += time.perf_counter() - began
        held = [clip, *values.get("audio", ()), *(items[0] for items in one.results.values())]
        nbytes = sum(getattr(each, "nbytes", 0) for each in held)
        yield replace(one, pixels=([clip],), nbytes=nbytes, values=values)


def _retimed(playback: Playback, before: int, after: int) -> Playback:
    """For a transform that changes the number of a clip's frames: it lasts as long as before."""
    if before == after:
        return playback
    seconds = before / (playback.rate or 1) if playback.times is None else playback.times[-1]
    return Playback(after / seconds, None, playback.pixel_aspect)
