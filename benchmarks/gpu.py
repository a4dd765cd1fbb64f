"""NVDEC against one core of the CPU, without Ray: ``python -m benchmarks.gpu VIDEO...``."""

import time
from pathlib import Path

import click
import torch

import raydecode as rd
from benchmarks.job import SIZE, wanted_indices


def read_all(device: str, videos: list[Path], samples: int | None) -> tuple[float, torch.Tensor]:
    """The seconds, with the copy to the host, and the frames."""
    with rd.FrameReader(device=device, size=SIZE) as reader:
        reader.get_frames_at(videos[0], [0])
        reader.close()
        started, frames = time.perf_counter(), []
        for video in videos:
            indices = wanted_indices(reader.probe(video).num_frames, samples)
            frames.append(reader.get_frames_at(video, indices).cpu())
        seconds = time.perf_counter() - started
        if reader.stats.cpu_fallbacks:
            click.echo(f"{reader.stats.cpu_fallbacks} videos fell back to the CPU.")
    return seconds, torch.cat(frames)


@click.command()
@click.argument("videos", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
def main(videos: tuple[Path, ...]) -> None:
    if not torch.cuda.is_available():
        click.echo("Skipped: there is no CUDA GPU.")
        return
    torch.set_num_threads(1)
    for work, samples in (("8 frames a video", 8), ("every frame", None)):
        (cpu, expected), (gpu, frames) = (
            read_all(d, list(videos), samples) for d in ("cpu", "cuda")
        )
        off = max(
            (a.float() - b.float()).abs().mean() for a, b in zip(expected, frames, strict=True)
        )
        click.echo(
            f"{work}: {len(frames) / gpu:,.0f} frames/s on {torch.cuda.get_device_name()}, "
            f"{cpu / gpu:.2f} times one core. The worst frame is {off:.2f} levels off on average."
        )


if __name__ == "__main__":
    main()
