"""A `Loader`'s pauses and its start on a huge catalog, and `catalog` against ``ffprobe``.

python -m benchmarks.loader pauses|huge|catalog
"""

import json
import os
import resource
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import click
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.default_footage import make_default_footage
from benchmarks.footage import Video, find_videos, lay_out
from benchmarks.launch import launch, scratch_folder, usable_cores
from benchmarks.loopback import loopback_environment
from benchmarks.store import slow_store

_STEP_SECONDS = 0.05
_OPTIONS: dict[str, Any] = {
    "batch_size": 4,
    "size": 256,
    "crop": 224,
    "sample": "clips:16,stride=4,random",
}


@click.group(help=__doc__)
def main() -> None:
    pass


def _footage() -> tuple[Video, ...]:
    return tuple(
        v for v in find_videos(make_default_footage()) if v.codec == "h264" and v.height <= 720
    )


@contextmanager
def _on_loopback() -> Iterator[Path]:
    with scratch_folder() as scratch:
        environment = loopback_environment(scratch)
        os.environ.clear()
        os.environ.update(environment)
        yield scratch


@main.command()
def pauses() -> None:
    """The waits between epochs, and around validation, on Ray. A step takes 50 ms."""
    footage = _footage()
    with _on_loopback() as scratch:
        import raydecode as rd
        from benchmarks.contenders.local_ray import start_ray

        start_ray(len(usable_cores()))
        paths = [
            str(scratch / "videos" / name) for name in lay_out(footage * 4, scratch / "videos")
        ]
        train, validation = (
            rd.Loader(paths, shuffle=True, **_OPTIONS),
            rd.Loader(paths[:7], **_OPTIONS),
        )
        waits: dict[str, list[float]] = {}
        last, before = time.perf_counter(), "start"
        for name in ["train", "validation"] * 4 + ["train"] * 4:
            for step, _ in enumerate(train if name == "train" else validation):
                if not step:
                    waits.setdefault(f"{before} to {name}", []).append(time.perf_counter() - last)
                time.sleep(_STEP_SECONDS)
                last, before = time.perf_counter(), name
    for name, seconds in waits.items():
        click.echo(f"{name}: {', '.join(f'{each:.2f}' for each in seconds)} s")


@main.command()
@click.option("--videos", type=click.IntRange(min=1), default=10_000_000, show_default=True)
def huge(videos: int) -> None:
    """The seconds to the first batch of buckets, the rank's peak memory, and its state's bytes."""
    import raydecode as rd

    with scratch_folder() as scratch:
        (video,) = lay_out(_footage()[:1], scratch / "videos")
        (facts,) = rd.catalog([scratch / "videos" / video], num_actors=0).to_pylist()
        (scratch / "videos/a").symlink_to(".")
        (scratch / "videos/b").symlink_to(".")
        random, writer = np.random.default_rng(0), None
        for first in range(0, videos, 1 << 16):
            rows = _listed(facts, np.arange(first, min(first + (1 << 16), videos)), random)
            writer = writer or pq.ParquetWriter(scratch / "catalog.parquet", rows.schema)
            writer.write_table(rows)
        assert writer
        writer.close()
        click.echo(
            launch(["benchmarks.loader", "first-batch", str(scratch / "catalog.parquet")]).output
        )


def _listed(facts: dict[str, Any], numbers: Any, random: np.random.Generator) -> pa.Table:
    """Rows with paths of their own, which all lead to one file, and with many sizes and lengths."""
    folder, name = os.path.split(facts["uri"])
    steps = np.where(numbers[:, None] >> np.arange(24) & 1, ord("b"), ord("a")).astype(np.uint8)
    text = np.stack([steps, np.full_like(steps, ord("/"))], axis=2).reshape(len(steps), -1)
    middles = pa.array(text.view("S48").ravel(), pa.binary()).cast(pa.string())
    frames = random.integers(10, facts["video_frames"], len(numbers))
    columns = {name: pa.repeat(value, len(numbers)) for name, value in facts.items()}
    columns["uri"] = pc.binary_join_element_wise(f"{folder}/", middles, name, "")
    columns["video_width"] = random.choice([320, 480, 640, 854, 1280], len(numbers))
    columns |= {"video_frames": frames, "video_duration": frames / facts["video_fps"]}
    return pa.table(columns | {"label": numbers % 1000})


@main.command(hidden=True)
@click.argument("path")
def first_batch(path: str) -> None:
    import psutil

    import raydecode as rd

    options = {
        "sample": rd.Clips([17, 33, 49], fps=16, pad=False),
        "size": rd.Buckets.by_area(256**2),
    }
    with rd.Loader(
        path, batch_size=8, shuffle=True, balance="label", keep_columns=["label"], **options
    ) as loader:
        batches = iter(loader)
        is_filler = next(batches)["is_filler"]
        seconds = time.time() - psutil.Process().create_time()
        for _ in range(10):
            next(batches)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
        state = len(json.dumps(loader.state_dict()))
    assert not is_filler.any()
    click.echo(
        f"{len(loader):,} steps; the first after {seconds:.1f} s; {peak:,.0f} MB; "
        f"a state of {state} bytes"
    )


@main.command()
@click.option("--copies", type=click.IntRange(min=1), default=80, show_default=True)
@click.option("--repeats", type=click.IntRange(min=1), default=3, show_default=True)
def catalog(copies: int, repeats: int) -> None:
    """The whole command on S3 at 30 ms, against 16 ``ffprobe`` processes at a time."""
    with slow_store() as store, scratch_folder() as scratch:
        videos = lay_out(_footage() * copies, store.folder / "videos")
        urls = [f"{store.proxy.url}/{store.folder.name}/videos/{name}" for name in videos]
        right = [video.num_frames for video in videos.values()]

        def ours() -> list[int]:
            out = str(scratch / "catalog.parquet")
            launch(
                ["raydecode", "catalog", store.url(store.folder / "videos"), out], store.environment
            )
            return pq.read_table(out)["video_frames"].to_pylist()

        def frames_in(url: str) -> int:
            command = ["ffprobe", "-v", "error", "-show_streams", "-of", "json", url]
            found = subprocess.run(
                command, capture_output=True, check=True, env=loopback_environment(scratch)
            )
            return int(json.loads(found.stdout)["streams"][0]["nb_frames"])

        def theirs() -> list[int]:
            with ThreadPoolExecutor(16) as threads:
                return list(threads.map(frames_in, urls))

        def timed(count: Callable[[], list[int]]) -> tuple[float, int]:
            store.proxy.clear()
            began = time.perf_counter()
            assert count() == right
            return time.perf_counter() - began, store.proxy.traffic().bytes

        runs = [(timed(ours), timed(theirs)) for _ in range(repeats)]
        total = sum(video.path.stat().st_size for video in videos.values())
    for name, own in zip(("raydecode", "ffprobe"), zip(*runs, strict=True), strict=True):
        seconds = median(each[0] for each in own)
        click.echo(
            f"{name}: {len(urls)} videos in {seconds:.1f} s, "
            f"from {own[0][1] / total:.1%} of their bytes"
        )


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.loader")
