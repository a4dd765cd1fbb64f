"""`GpuVideo`: decodes on NVDEC what it can verify, and the rest on the CPU."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, pairwise

import numpy as np
import torch

from raydecode.errors import VideoError, logger
from raydecode.stats import Stats
from raydecode.storage.source import ByteSource, VideoRef
from raydecode.video.container.demux import SourceFile
from raydecode.video.decode.backends import BackendName, StreamDecoder, nvdec_decoder
from raydecode.video.decode.backends.nvdec_decoder import GpuFailure, NeedsCpu, NvdecDecoder
from raydecode.video.decode.open_video import OpenVideo
from raydecode.video.decode.seek import IndexMismatch
from raydecode.video.decode.source import Cuts, Decoded, Framed
from raydecode.video.index.model import Ints, VideoIndex
from raydecode.video.index.plan import Plan, starts_for
from raydecode.video.picture import Picture
from raydecode.video.pixels.hdr import seems_hdr
from raydecode.video.pixels.spec import PixelSpec

CHECKED_FRAMES = 8
"""How many frames of each kind of stream a process compares with the CPU's."""
MEAN_TOLERANCE = 2
"""How far such a frame may be from the CPU's on average, in levels of 255."""
HELD_PIXELS = 256 << 20
"""The most that wait on the GPU for their run to end: 129 pictures of 1080p, in 400 MB."""

# In a still scene, rounding alone may bring a neighbouring frame a little nearer.
_CLEARLY_NEARER = 0.8
_MOST_KINDS = 4096
_MOST_WARNINGS = 100


@dataclass
class _Verdict:
    """What the checks have shown of one kind of stream."""

    frames_passed: int = 0
    problem: str | None = None


_verdicts: dict[object, _Verdict] = {}
_pixel_formats: dict[object, str] = {}
_warned: set[str] = set()


class GpuVideo(OpenVideo):
    """Its pictures give tensors on ``device``, or arrays where the CPU had to decode them."""

    def __init__(
        self,
        name: VideoRef,
        device: str,
        source: ByteSource,
        backend: BackendName,
        stats: Stats,
        known: VideoIndex | None,
        threads: int,
        stream: int | None,
    ) -> None:
        self._name = name
        self._device = device
        self._nvdec: tuple[NvdecDecoder, StreamDecoder] | None = None
        self._problem: str | None = None
        self._is_counted = False
        super().__init__(source, backend, stats, known, threads, stream)

    def close(self) -> None:
        self._nvdec = None
        super().close()

    def frames(self, indices: Ints, spec: PixelSpec, cuts: Cuts | None = None) -> Iterator[Framed]:
        if spec.pixel_format != "rgb24":
            decoded = self._fall_back(indices, f"NVDEC gives no {spec.pixel_format}")
        elif spec.tone_map and seems_hdr(self.index.survey) and self.appearance.is_hdr:
            decoded = self._fall_back(indices, "it is HDR, which is tone-mapped on the CPU")
        else:
            decoded = self.decode(indices)
        return self._as_frames(decoded, spec)

    def decode(self, indices: Ints) -> Iterator[Decoded]:
        frames, survey = np.unique(indices), self.index.survey
        if not len(frames):
            return iter(())
        if survey.stream.codec.name not in nvdec_decoder.CODECS or not all(survey.picture_size):
            self._problem = f"NVDEC doesn't take this {survey.stream.codec.name} stream"
        elif survey.sequential_reason:
            self._problem = "it needs the sequential path, which goes by the CPU's checksums"
        if self._problem:
            return self._fall_back(frames, self._problem)
        height, width = survey.picture_size
        most = max(1, HELD_PIXELS // (height * width))
        groups = _whole_gops(self.index, frames, most)
        return self._on_either(frames, self._verified(groups, most, self._start(groups[0])))

    def _on_either(self, frames: Ints, on_gpu: Iterator[Decoded]) -> Iterator[Decoded]:
        done = 0
        try:
            for decoded in on_gpu:
                yield decoded
                done += 1
            return
        except GpuFailure as failure:
            problem = str(failure)  # The next call tries the GPU again.
        except NeedsCpu as error:
            problem = self._problem = str(error)
        except IndexMismatch:
            problem = self._problem = "its packets don't match its index"
        yield from self._fall_back(frames[done:], problem)

    def _fall_back(self, frames: Ints, problem: str) -> Iterator[Decoded]:
        if self._nvdec:
            self._nvdec = self._decoder = None
        self._stats.cpu_fallbacks += not self._is_counted
        self._is_counted = True
        if problem not in _warned and len(_warned) < _MOST_WARNINGS:
            _warned.add(problem)
            logger.warning("The CPU decodes %s and any like it, because %s", self._name, problem)
        return super().decode(frames)

    def _verified(
        self, groups: list[Ints], most: int, first: tuple[Plan, Iterator[bytes]]
    ) -> Iterator[Decoded]:
        """The groups' pictures, each only once its run has ended with the right count.

        `NvdecDecoder` says why.
        """
        for at, frames in enumerate(groups):
            nvdec, decoded = self._on_gpu(frames, self._start(frames) if at else first)
            held = deque(islice(decoded, most))
            deque(decoded, maxlen=0)
            self._check_kind(nvdec, held)
            while held:
                yield held.popleft()
            if len(rest := frames[most:]):  # These were counted but not kept, so decode them again.
                yield from self._on_gpu(rest, self._start(rest))[1]

    def _on_gpu(
        self, frames: Ints, started: tuple[Plan, Iterator[bytes]]
    ) -> tuple[NvdecDecoder, Iterator[Decoded]]:
        if self._nvdec is None or not self._nvdec[1].is_idle:
            survey = self.index.survey
            nvdec = NvdecDecoder(survey, self._pixel_format(), self._device)
            self._nvdec = nvdec, StreamDecoder(self._backend, survey, self._stats, nvdec)
        nvdec, self._decoder = self._nvdec
        return nvdec, self._decode_plan(frames, *started)

    @property
    def _kind(self) -> object:
        """Everything in the headers that NVDEC's behaviour may depend on."""
        survey = self.index.survey
        return self._device, survey.stream.codec, survey.picture_size, survey.setup

    def _pixel_format(self) -> str:
        """The stream's pixel format, if NVDEC takes it. A full GPU refuses all, so ask again."""
        if found := _pixel_formats.get(self._kind):
            return found
        stream, file = self.index.survey.stream, SourceFile(self.source)
        try:
            found = nvdec_decoder.pixel_format_if_supported(file, self._device, stream.number)
        finally:
            file.check()
        if found is None:
            raise GpuFailure(f"NVDEC doesn't take this {stream.codec.name} stream")
        # With no extradata, nothing here tells one profile from another.
        if stream.codec.extradata and len(_pixel_formats) < _MOST_KINDS:
            _pixel_formats[self._kind] = found
        return found

    def _check_kind(self, nvdec: NvdecDecoder, held: deque[Decoded]) -> None:
        if len(_verdicts) >= _MOST_KINDS:
            _verdicts.clear()
        verdict = _verdicts.setdefault((self._kind, nvdec.format.key), _Verdict())
        pictures = ((frame, each) for frame, each in held if not isinstance(each, VideoError))
        checked = dict(islice(pictures, max(0, CHECKED_FRAMES - verdict.frames_passed)))
        if checked and not verdict.problem:
            if problem := nvdec.color_problem() or self._difference_from_cpu(checked):
                verdict.problem = problem
            else:
                verdict.frames_passed += len(checked)
        if verdict.problem:
            raise NeedsCpu(verdict.problem)

    def _difference_from_cpu(self, pictures: dict[int, Picture]) -> str | None:
        """How the pictures differ from the CPU's, if any is too far off or nearer a neighbour."""
        index, self._decoder = self.index, None
        around = np.add.outer(list(pictures), (-1, 0, 1)).clip(0, index.num_frames - 1)
        spreads: dict[int, dict[int, float]] = {frame: {} for frame in pictures}
        for number, right in super().decode(around.ravel()):
            if isinstance(right, VideoError) or self.index is not index:
                raise NeedsCpu("the CPU found a fault in it")
            pixels = torch.from_numpy(np.ascontiguousarray(right.to_rgb()))
            for frame in pictures.keys() & {number - 1, number, number + 1}:
                if pictures[frame].shape == right.shape:
                    off = torch.as_tensor(pictures[frame].to_rgb()).cpu().float().sub_(pixels)
                    spreads[frame][number] = float(off.var())
                    if frame == number and (mean := off.abs_().mean()) > MEAN_TOLERANCE:
                        return f"NVDEC's frame {frame} was {mean:.1f} levels off the CPU's"
                elif frame == number:
                    return f"NVDEC's frame {frame} had another size than the CPU's"
        for frame, spread in spreads.items():
            if min(spread.values()) < _CLEARLY_NEARER * spread[frame]:
                return f"NVDEC gave a neighbour in place of frame {frame}"
        return None


def _whole_gops(index: VideoIndex, frames: Ints, most: int) -> list[Ints]:
    """Cuts sorted frames, between GOPs, into groups of at most ``most`` frames or of one GOP."""
    starts = starts_for(index, index.frame_packet[frames])
    ends = [*(np.flatnonzero(np.diff(starts)) + 1).tolist(), len(frames)]
    cuts = [0]
    for end, next_end in pairwise(ends):
        if next_end - cuts[-1] > most:
            cuts.append(end)
    return np.split(frames, cuts[1:])
