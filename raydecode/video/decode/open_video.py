"""`OpenVideo`, which decodes frames of one video, and an LRU cache of open videos."""

import threading
import time
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Generic, Protocol, TypeVar

import numpy as np

from raydecode.errors import VideoError
from raydecode.stats import Stats
from raydecode.storage.source import ByteSource, VideoRef
from raydecode.video.bitstream import Inspection
from raydecode.video.container.appearance import Appearance, appearance_of
from raydecode.video.container.fetch import Fetcher, fetcher_for
from raydecode.video.container.probe import probe
from raydecode.video.decode import threads
from raydecode.video.decode.backends import BackendName, StreamDecoder, build_of
from raydecode.video.decode.seek import IndexMismatch, LikelyCause, decode_run
from raydecode.video.decode.sequential import SequentialReader, index_by_counting
from raydecode.video.index.model import (
    CUT_OFF,
    DAMAGED,
    Ints,
    Survey,
    VideoIndex,
    index_by_timestamp,
)
from raydecode.video.index.plan import Cost, Plan, cost, plan, with_lead_in
from raydecode.video.index.timeline import Timeline
from raydecode.video.picture import Picture
from raydecode.video.pixels.convert import Converter

Decoded = tuple[int, Picture | VideoError]

# About what a decoder keeps: six reference pictures of 1.5 bytes a pixel, and their motion data.
_DECODER_BYTES_PER_PIXEL = 12
_KEPT_BYTES_PER_PIXEL = 2


class Renumbered(VideoError):
    """Decoding proved the index wrong, and it has been replaced. Choose the frames again."""


class OpenVideo:
    """Decodes any frames of one video. It is not thread-safe, and it owns ``source``.

    ``known`` is an earlier index of the same bytes. It is ignored if another decoder build made
    its checksums, or if it is of another stream than ``stream``.
    """

    index: VideoIndex
    timeline: Timeline
    _decoder: StreamDecoder | None
    _sequential: SequentialReader | None
    _inspection: Inspection | None
    _rejected: dict[int, str]
    """Why the decoder failed on each packet that it has failed on."""

    def __init__(
        self,
        source: ByteSource,
        backend: BackendName,
        stats: Stats,
        known: VideoIndex | None = None,
        threads: int = 1,
        stream: int | None = None,
    ) -> None:
        self._converter: Converter | None = None
        self._stream = stream
        self._threads = threads
        self._counted: list[Picture] = []
        """The first pictures, kept from counting for the next `decode`."""
        self.source = source
        self._backend = backend
        self._stats = stats
        self._fetcher: Fetcher | None = None
        self._leads_in = False
        began = time.thread_time()  # CPU time, which leaves out waits for storage.
        try:
            if (
                known is None
                or (known.counted_by and known.counted_by != build_of(backend))
                or stream not in (None, known.survey.stream.number)
            ):
                known = self._build_index(probe(source, stream=stream))
            self._use_index(known)
        except BaseException:
            self.close()
            raise
        finally:
            stats.index_seconds += time.thread_time() - began

    @property
    def nbytes(self) -> int:
        height, width = self.index.survey.picture_size
        decoder = _DECODER_BYTES_PER_PIXEL * height * width
        counted = _KEPT_BYTES_PER_PIXEL * height * width * len(self._counted)
        return self.index.nbytes + self.source.held_bytes + decoder + counted

    @cached_property
    def appearance(self) -> Appearance:
        return appearance_of(self.source, self.index.survey)

    def use(self, converter: Converter | None) -> None:
        """With a converter, `decode` may convert on several threads."""
        self._converter = converter

    def close(self) -> None:
        self._decoder = self._sequential = None
        self._counted = []
        if self._fetcher is not None:
            self._fetcher.close()
        self.source.close()

    def decode(self, frames: Ints) -> Iterator[Decoded]:
        """Each distinct frame in rising order, or why it is lost. Fetching starts at once."""
        frames = np.unique(frames)
        if self._sequential is not None:
            return self._read_in_sequence(self._sequential, frames)
        return self._seek(frames, *self._start(frames))

    def prove_keyframes(self) -> None:
        """For an index that will be stored: later reads then try no keyframe that fails."""
        if self._sequential is not None:
            self._use_index(self._sequential.proven_index())

    def cost(self, frames: Ints) -> Cost:
        """The packets and bytes that `decode` would fetch. It fetches and decodes nothing."""
        return cost(self.index, frames)

    def lost(self, frames: Ints) -> dict[int, VideoError]:
        """Those of the frames that the index shows to be lost, and why. It decodes nothing."""
        loss, checksums = self.index.survey.loss, self.index.frame_checksum
        if checksums is None:
            needs = plan(self.index, frames).lost
            return {frame: self._lost(frame, packet) for frame, packet in needs.items()}
        late = np.unique(frames[frames >= len(checksums)]).tolist()
        return {frame: loss.error(frame) for frame in late} if loss else {}

    def _start(self, frames: Ints) -> tuple[Plan, Iterator[bytes]]:
        frames = with_lead_in(self.index, frames) if self._leads_in else frames
        chosen = plan(self.index, frames, joins=self._threads == 1)
        return chosen, self._fetch().read(chosen.packets)

    def _read_in_sequence(self, reader: SequentialReader, frames: Ints) -> Iterator[Decoded]:
        loss, checksums = self.index.survey.loss, self.index.frame_checksum
        counted, self._counted = self._counted, []
        for frame in map(int, frames):
            if loss and checksums is not None and frame >= len(checksums):
                yield frame, loss.error(frame)
            elif frame < len(counted):
                yield frame, counted[frame]
            else:
                yield frame, reader.picture(frame)

    def _seek(self, frames: Ints, chosen: Plan, data: Iterator[bytes]) -> Iterator[Decoded]:
        while True:
            done = 0
            try:
                for decoded in self._decode_plan(frames, chosen, data):
                    yield decoded
                    done += 1
                return
            except IndexMismatch as mismatch:
                self._correct_index(mismatch)
            frames = frames[done:]
            if self._sequential is not None:
                yield from self._read_in_sequence(self._sequential, frames)
                return
            chosen, data = self._start(frames)

    def _decode_plan(self, frames: Ints, chosen: Plan, data: Iterator[bytes]) -> Iterator[Decoded]:
        def pictures() -> Iterator[tuple[int, Picture]]:
            index, runs, converter = self.index, chosen.runs, self._converter
            has_work_to_share = self._threads > 1 and len(runs) > 1
            if (
                converter
                and has_work_to_share
                and max(threads.bytes_held(index, runs, converter)) <= threads.AHEAD_BYTES
            ):
                yield from threads.decode_runs(
                    index, runs, data, self._new_seeker, converter, self._threads, self._stats
                )
                return
            if self._decoder is None or not self._decoder.is_idle:
                self._decoder, self._inspection = self._new_seeker(self._stats)
            for run in runs:
                yield from decode_run(index, run, data, self._decoder, self._inspection)

        decoded = pictures()
        for frame in map(int, frames):
            if frame in chosen.lost:
                yield frame, self._lost(frame, chosen.lost[frame])
            else:
                yield next(pair for pair in decoded if pair[0] == frame)
        deque(decoded, maxlen=0)  # Lets the last run end, so that its decoder can be used again.

    def _lost(self, frame: int, packet: int) -> VideoError:
        packets = self.index.packets
        where = f"frame {frame} needs packet {packet}"
        if packets.flags[packet] & CUT_OFF:
            ends = f"the file is cut short at byte {self.source.size}"
            return VideoError("truncated", f"{where} at byte {packets.offset[packet]}, but {ends}")
        cause = self._rejected.get(packet, "its bytes are not a valid picture")
        return VideoError("damaged", f"{where}, which is damaged: {cause}")

    def _correct_index(self, mismatch: IndexMismatch) -> None:
        """Find out whether the index or the packet is at fault, and put the index right."""
        old = self.index
        if mismatch.likely_cause is LikelyCause.DRAINING and not self._leads_in:
            self._leads_in = True
        elif not old.survey.inspected:
            self._use_index(
                self._build_index(probe(self.source, inspect_all=True, stream=self._stream))
            )
        elif counted := self._count_if_intact(mismatch):
            self._use_index(counted)
        else:
            flags = old.packets.flags.copy()  # Others may share a known index.
            flags[mismatch.packet] |= DAMAGED
            survey = replace(old.survey, packets=replace(old.packets, flags=flags))
            self.index = replace(old, survey=survey)
            self._rejected[mismatch.packet] = mismatch.detail
        new = self.index
        if not (
            np.array_equal(old.times, new.times)
            and np.array_equal(old.frame_packet, new.frame_packet)
        ):
            raise Renumbered(
                "damaged", f"the timestamps proved wrong: {new.survey.sequential_reason}"
            )

    def _count_if_intact(self, mismatch: IndexMismatch) -> VideoIndex | None:
        if self._rejected or mismatch.likely_cause is LikelyCause.PACKET:
            return None
        reason = f"seeking failed at packet {mismatch.packet}: {mismatch.detail}"
        try:
            counted = self._build_index(replace(self.index.survey, sequential_reason=reason))
        except VideoError as error:
            if error.kind not in ("damaged", "truncated"):
                raise
            return None
        if counted.survey.loss:
            self._counted = []
            return None
        return counted

    def _build_index(self, survey: Survey) -> VideoIndex:
        if self._fetcher is not None:
            self._fetcher.close()
        self._fetcher = fetcher_for(self.source, survey)
        if survey.sequential_reason is None:
            return index_by_timestamp(survey)
        decoder = StreamDecoder(self._backend, survey, self._stats)
        index, self._counted = index_by_counting(survey, self._fetcher, decoder)
        return index

    def _use_index(self, index: VideoIndex) -> None:
        self.index = index
        self.timeline = timeline_of(index)
        self._decoder = self._sequential = self._inspection = None
        self._rejected = {}
        survey = index.survey
        if survey.sequential_reason is not None:
            backend, stats = self._backend, self._stats
            self._sequential = SequentialReader(
                index, self._fetch(), lambda: StreamDecoder(backend, survey, stats)
            )
        else:
            self._inspection = self._new_inspection()

    def _fetch(self) -> Fetcher:
        if self._fetcher is None:
            self._fetcher = fetcher_for(self.source, self.index.survey)
        return self._fetcher

    def _new_inspection(self) -> Inspection | None:
        survey = self.index.survey
        if survey.inspected:
            return None
        inspection = Inspection(survey.stream.codec, self.source.read)
        inspection.inspector.prime(survey.setup)
        return inspection

    def _new_seeker(self, stats: Stats) -> tuple[StreamDecoder, Inspection | None]:
        return StreamDecoder(self._backend, self.index.survey, stats), self._new_inspection()


def timeline_of(index: VideoIndex) -> Timeline:
    for array in (index.times, index.keyframes):
        array.flags.writeable = False  # Users' samplers see them.
    return Timeline(index.times, index.keyframes, 0.0, index.duration)


class _Cached(Protocol):
    source: ByteSource

    @property
    def nbytes(self) -> int: ...

    def close(self) -> None: ...


V = TypeVar("V", bound=_Cached)


class VideoCache(Generic[V]):
    """An LRU cache, bounded in count and in bytes. It closes what it evicts.

    A video is taken out while in use and put back after, so threads never share a decoder.
    """

    def __init__(self, max_videos: int, max_bytes: int) -> None:
        self._max_videos = max_videos
        self._max_bytes = max_bytes
        self._videos: OrderedDict[VideoRef, tuple[V, int]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def take(self, key: VideoRef) -> V | None:
        """Remove and return the open video, if cached. Either way, a slot is freed for it."""
        with self._lock:
            video = self._remove(key)
            if video is not None and video.source.is_stale():
                video.close()
                video = None
            self._shrink(self._max_videos - 1)
            return video

    def put(self, key: VideoRef, video: V) -> None:
        with self._lock:
            if (other := self._remove(key)) is not None:
                other.close()
            if video.nbytes > self._max_bytes:
                video.close()
                return
            self._videos[key] = video, video.nbytes
            self._bytes += video.nbytes
            self._shrink(self._max_videos)

    def discard(self, key: VideoRef) -> None:
        with self._lock:
            if (video := self._remove(key)) is not None:
                video.close()

    def clear(self) -> None:
        with self._lock:
            self._shrink(0)

    def _remove(self, key: VideoRef) -> V | None:
        video, size = self._videos.pop(key, (None, 0))
        self._bytes -= size
        return video

    def _shrink(self, count: int) -> None:
        while len(self._videos) > count or self._bytes > self._max_bytes:
            _, (video, size) = self._videos.popitem(last=False)
            self._bytes -= size
            video.close()
