"""`OpenVideo`: decodes any frames of one video on the CPU, by seeking or else in sequence."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from raydecode.errors import VideoError
from raydecode.stats import Stats
from raydecode.storage.source import ByteSource
from raydecode.video.bitstream import Inspection
from raydecode.video.container.fetch import Fetcher, fetcher_for
from raydecode.video.container.probe import probe
from raydecode.video.decode import threads
from raydecode.video.decode.backends import BackendName, StreamDecoder, build_of, open_decoder
from raydecode.video.decode.seek import IndexMismatch, LikelyCause, decode_run
from raydecode.video.decode.sequential import SequentialReader, index_by_counting
from raydecode.video.decode.source import Cuts, Decoded, Framed, FrameSource, Renumbered
from raydecode.video.index.model import (
    CUT_OFF,
    DAMAGED,
    Ints,
    Survey,
    VideoIndex,
    index_by_timestamp,
)
from raydecode.video.index.plan import Plan, Run, plan, with_lead_in
from raydecode.video.picture import Picture
from raydecode.video.pixels.frame import Frame
from raydecode.video.pixels.spec import PixelSpec

# About what a decoder keeps: six reference pictures of 1.5 bytes a pixel, and their motion data.
_DECODER_BYTES_PER_PIXEL = 12
_KEPT_BYTES_PER_PIXEL = 2


class OpenVideo(FrameSource):
    """Seeks where the video's timestamps and keyframes can be trusted, and checks each picture.

    ``known`` is an earlier index of the same bytes. It is ignored if another decoder build made
    its checksums, or if it is of another stream than ``stream``.
    """

    takes_quickest = False
    """Whether another decoder than the back end's may be used, where its pixels are the same."""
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
            self.use_index(known)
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
        return super().nbytes + decoder + counted

    def close(self) -> None:
        self._decoder = self._sequential = None
        self._counted = []
        if self._fetcher is not None:
            self._fetcher.close()
        self.source.close()

    def decode(self, indices: Ints) -> Iterator[Decoded]:
        return self._decode(indices, None)

    def frames(self, indices: Ints, spec: PixelSpec, cuts: Cuts | None = None) -> Iterator[Framed]:
        return self._as_frames(self._decode(indices, spec), spec)

    def prove_keyframes(self) -> None:
        if self._sequential is not None:
            self.use_index(self._sequential.proven_index())

    def lost(self, indices: Ints) -> dict[int, VideoError]:
        if self._sequential is not None:
            return super().lost(indices)
        needs = plan(self.index, indices).lost
        return {frame: self._lost(frame, packet) for frame, packet in needs.items()}

    def _decode(self, indices: Ints, spec: PixelSpec | None) -> Iterator[tuple[int, Any]]:
        """Pictures. Given a spec, threads may share the work, and then give converted frames."""
        frames = np.unique(indices)
        if self._sequential is not None:
            return self._read_in_sequence(self._sequential, frames)
        return self._seek(frames, *self._start(frames), spec)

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

    def _seek(
        self, frames: Ints, chosen: Plan, data: Iterator[bytes], spec: PixelSpec | None
    ) -> Iterator[tuple[int, Any]]:
        while True:
            done = 0
            try:
                for decoded in self._decode_plan(frames, chosen, data, spec):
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

    def _decode_plan(
        self, frames: Ints, chosen: Plan, data: Iterator[bytes], spec: PixelSpec | None = None
    ) -> Iterator[tuple[int, Any]]:
        def packets_of(run: Run) -> Iterator[bytes]:
            return islice(data, len(run.packets))

        def pictures() -> Iterator[tuple[int, Picture | Frame]]:
            index, runs = self.index, chosen.runs
            if spec and self._threads > 1 and threads.can_share(self, runs, spec):
                yield from threads.decode_runs(
                    self, runs, packets_of, self._new_seeker, spec, self._threads, self._stats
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
            self.use_index(
                self._build_index(probe(self.source, inspect_all=True, stream=self._stream))
            )
        elif counted := self._count_if_intact(mismatch):
            self.use_index(counted)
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

    def use_index(self, index: VideoIndex) -> None:
        super().use_index(index)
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
        survey = self.index.survey
        decoder = open_decoder(self._backend, survey.stream, quickest=self.takes_quickest)
        return StreamDecoder(self._backend, survey, stats, decoder), self._new_inspection()
