"""Scattered frames of an MCAP log against ``mcap-frames``, and memory on large logs and zips.

python -m benchmarks.sources mcap|memory
"""

import os
import resource
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import cache
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import av
import click
import numpy as np

from benchmarks.default_footage import make_default_footage
from benchmarks.footage import find_videos
from benchmarks.launch import launch, scratch_folder

_FPS, _GOP, _LOOP = 30, 30, 120
_TOPICS = "/front", "/left", "/right"
_ENCODERS = {
    "h264": ("libx264", {"preset": "veryfast", "tune": "zerolatency"}),
    "h265": (
        "libx265",
        {"preset": "veryfast", "tune": "zerolatency", "x265-params": "log-level=none:open-gop=0"},
    ),
}


@click.group(help=__doc__)
def main() -> None:
    pass


@cache
def _video() -> Path:
    videos = find_videos(make_default_footage())
    return next(each.path for each in videos if each.height == 720 and each.num_frames >= _LOOP)


def _packets(codec: str) -> list[bytes]:
    """Some whole GOPs of 720p, as a robot's camera would encode them."""
    name, options = _ENCODERS[codec]
    encoder: Any = av.CodecContext.create(name, "w")
    with av.open(_video()) as container:
        frames = list(islice(container.decode(video=0), _LOOP))
    encoder.width, encoder.height, encoder.pix_fmt = frames[0].width, frames[0].height, "yuv420p"
    encoder.time_base, encoder.framerate, encoder.thread_count = Fraction(1, _FPS), _FPS, 1
    encoder.options = {"g": str(_GOP), "bf": "0", **options}
    for number, frame in enumerate(frames):
        frame.pts, frame.time_base, frame.pict_type = number, encoder.time_base, 0
    return [bytes(packet) for frame in (*frames, None) for packet in encoder.encode(frame)]


def _write_log(path: Path, codec: str, packets: Sequence[bytes], seconds: int) -> None:
    """Three cameras, with the Foxglove SDK's default chunks and compression."""
    import foxglove
    from foxglove.channels import CompressedVideoChannel
    from foxglove.messages import CompressedVideo

    context = foxglove.Context()
    with foxglove.open_mcap(path, allow_overwrite=True, context=context):
        channels = [CompressedVideoChannel(topic, context=context) for topic in _TOPICS]
        for number in range(seconds * _FPS):
            for at, channel in enumerate(channels):
                data = packets[(number + at * _GOP) % len(packets)]
                channel.log(
                    CompressedVideo(data=data, format=codec), log_time=number * 10**9 // _FPS
                )


@main.command()
@click.option("--seconds", type=click.IntRange(min=4), default=600, show_default=True)
@click.option("--repeats", type=click.IntRange(min=1), default=21, show_default=True)
def mcap(seconds: int, repeats: int) -> None:
    """Opening a log and reading 32 scattered frames of a camera, on one core and on all."""
    import mcap_frames

    import raydecode as rd

    cores = os.sched_getaffinity(0)
    wanted = np.sort(np.random.default_rng(0).choice(seconds * _FPS, 32, replace=False)).tolist()
    with scratch_folder() as scratch:
        path = scratch / "a.mcap"

        def ours(threads: int) -> Any:
            with rd.FrameReader(num_threads=threads) as reader:
                return reader.get_frames_at(f"{path}#{_TOPICS[0]}", wanted).numpy()

        def theirs(threads: int) -> Any:
            frames = mcap_frames.open(str(path)).video(_TOPICS[0]).frames(wanted, workers=threads)
            return np.stack([frame.image for frame in frames])

        for codec in _ENCODERS:
            _write_log(path, codec, _packets(codec), seconds)
            assert np.array_equal(ours(1), theirs(1))
            for threads in sorted({1, len(cores)}):
                os.sched_setaffinity(0, sorted(cores)[:threads])
                runs = [[_timed(read, threads) for read in (ours, theirs)] for _ in range(repeats)]
                own, other = map(median, zip(*runs, strict=True))
                # A run is compared with its neighbour, as a shared machine's speed drifts.
                low, ratio, high = np.percentile([b / a for a, b in runs], [25, 50, 75])
                click.echo(
                    f"{codec}, {path.stat().st_size >> 20} MiB, {threads} cores: {own:.2f} s, and "
                    f"mcap-frames {other:.2f} s: {ratio:.2f} (quartiles {low:.2f} and {high:.2f})"
                )


def _timed(read: Callable[[int], Any], threads: int) -> float:
    began = time.perf_counter()
    read(threads)
    return time.perf_counter() - began


@main.command()
def memory() -> None:
    """The peak of `extract` in one process, on each source and on one of ten times its size."""
    packets = _packets("h264")
    with scratch_folder() as scratch:
        for scale in (1, 10):
            for name, path, sample in _sources(scratch, packets, scale):
                output = scratch / f"{name} {scale}"
                peak = launch(["benchmarks.sources", "peak", str(path), str(output), sample])
                click.echo(f"{name}, {path.stat().st_size >> 20:,} MiB: {peak.output.strip()}")


def _sources(folder: Path, packets: Sequence[bytes], scale: int) -> Iterator[tuple[str, Path, str]]:
    """Each source's name, its file and its sampler."""
    _write_log(log := folder / "a.mcap", "h264", packets, 12 * scale)
    yield "every frame of a log", log, "every:1"
    _write_log(log, "h264", packets, 120 * scale)
    yield "log", log, "uniform:24"
    os.truncate(log, log.stat().st_size * 99 // 100)
    yield "log that was cut off", log, "uniform:24"
    for name, method in (
        ("stored zip", zipfile.ZIP_STORED),
        ("deflated zip", zipfile.ZIP_DEFLATED),
    ):
        with zipfile.ZipFile(path := folder / "a.zip", "w", method, compresslevel=1) as archive:
            for number in range(40 * scale):
                archive.write(_video(), f"{number}.mp4")
        yield name, path, "uniform:1"


@main.command(hidden=True)
@click.argument("source")
@click.argument("output")
@click.argument("sample")
def peak(source: str, output: str, sample: str) -> None:
    import raydecode as rd

    report = rd.extract(source, output, sample=sample, size=224, encoding="jpeg", num_actors=0)
    assert not report.errors
    most = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    click.echo(f"{report.samples:,} samples in {most:,.0f} MB")


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.sources")
