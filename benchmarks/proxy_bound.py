"""Checks proxies' bound on hard clips, under each recipe of the docs and some between them.

    python -m benchmarks.proxy_bound [--set tuning] [--count 56]

A clip here is one sample, and its PSNR is of the mean error of its frames. It came by proxy if no
frame of it equals the exact one. The command fails if any is under the bound.
"""

import argparse
import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

import raydecode as rd
from benchmarks.hard_clips import HELD_OUT, TUNING, hard_clips
from benchmarks.launch import scratch_folder

BOUND = 35

_CLIPS = {"sample": rd.Clips(8, stride=4, count=2, random=True)}
_TRAINING = {
    "sample": rd.Clips(8, stride=4, random=True),
    "crop": 224,
    "random_resized_crop": True,
    "random_flip": True,
}
_FRAMES = {"sample": rd.Uniform(5)}
_RECIPES: dict[int, dict[str, dict[str, Any]]] = {
    256: {
        "size=(224, 224)": _CLIPS | {"size": (224, 224)},
        "size=256, crop=224": _CLIPS | {"size": 256, "crop": 224},
        "the same, random_crop": _CLIPS | {"size": 256, "crop": 224, "random_crop": True},
        "size=224, crop=224, views=3": _CLIPS | {"size": 224, "crop": 224, "views": 3},
        "random_resized_crop": _TRAINING,
        "single frames, size=240": _FRAMES | {"size": 240},
        "single frames, size=160, crop=64": _FRAMES
        | {"size": 160, "crop": 64, "random_crop": True},
        "single frames, size=(64, 64)": _FRAMES | {"size": (64, 64)},
        "single frames, size=(96, 250)": _FRAMES | {"size": (96, 250)},
        "bicubic": _FRAMES | {"size": 224, "interpolation": "bicubic"},
        "nearest": _FRAMES | {"size": 224, "interpolation": "nearest"},
        "measure=sharpness": _FRAMES | {"size": 224, "measure": ["sharpness"]},
    },
    448: {
        "random_resized_crop": _TRAINING,
        "llava-video": _FRAMES | {"preset": "llava-video"},
        "internvl": _FRAMES | {"preset": "internvl"},
        "qwen2.5-vl, 360 x 420 pixels": {
            "preset": "qwen2.5-vl",
            "size": rd.PixelBudget(360 * 420, multiple_of=28),
        },
    },
    672: {"qwen2.5-vl": {"preset": "qwen2.5-vl"}, "qwen3-vl": {"preset": "qwen3-vl"}},
}
"""By the proxies' size."""
_EPOCHS = 4
"""Of random resized crops."""


@dataclass
class _Tally:
    clips: list[float] = field(default_factory=list)
    frames: list[float] = field(default_factory=list)
    by_proxy: int = 0
    seconds: list[float] = field(default_factory=lambda: [0.0, 0.0])
    """Of CPU, with proxies and without."""

    def add(self, path: Path, proxies: Path, options: dict[str, Any]) -> None:
        for epoch in range(_EPOCHS if "random_resized_crop" in options else 1):
            results = []
            for at, folder in enumerate((proxies, None)):
                with rd.FrameReader(proxies=folder, backend="pyav", **options) as reader:
                    began = time.process_time()
                    table = reader.read([path], epoch=epoch)
                    self.seconds[at] += time.process_time() - began
                results.append(_samples(rd.collate(table)))
            for found, exact in zip(*results, strict=True):
                errors = np.square(found - exact).mean(axis=(1, 2, 3))
                self.by_proxy += bool(errors.all())
                self.clips.append(_psnr(errors.mean()))
                self.frames += map(_psnr, errors)


def _samples(batch: dict[str, Any]) -> Iterator[Any]:
    clips = batch["clip"] if "clip" in batch else (frame[None] for frame in batch["frame"])
    return (np.asarray(clip, np.float32) for clip in clips)


def _psnr(error: float) -> float:
    return float(10 * np.log10(255**2 / error)) if error else np.inf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", choices=(HELD_OUT, TUNING), default=HELD_OUT)
    parser.add_argument("--count", type=int, default=56)
    parser.add_argument("--sizes", type=int, nargs="+", choices=_RECIPES, default=[*_RECIPES])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("raydecode").setLevel(logging.ERROR)
    paths, least = hard_clips(arguments.set, arguments.count), np.inf
    for size in arguments.sizes:
        tallies: dict[str, _Tally] = defaultdict(_Tally)
        with scratch_folder() as folder:
            began = time.process_time()
            report = rd.build_proxies(paths, folder, size=size, num_actors=0)
            print(
                f"\nProxies of {size}: {1000 * (time.process_time() - began) / report.frames:.0f} "
                f"CPU ms and {report.bytes_written // report.frames:,} bytes a frame\n"
            )
            for path in paths:
                for name, options in _RECIPES[size].items():
                    tallies[name].add(path, folder, options)
        print("| Recipe | Clips | By proxy | Least dB | Of a frame | Times as fast as exact |")
        print("|---|--:|--:|--:|--:|--:|")
        for name, each in tallies.items():
            least = min(least, *each.clips)
            print(
                f"| {name} | {len(each.clips)} | {each.by_proxy / len(each.clips):.0%} | "
                f"{min(each.clips):.1f} | {min(each.frames):.1f} | "
                f"{each.seconds[1] / each.seconds[0]:.1f} |",
                flush=True,
            )
    if least < BOUND:
        raise SystemExit(f"a clip has {least:.1f} dB, which is under the bound of {BOUND}")


if __name__ == "__main__":
    main()
