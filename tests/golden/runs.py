"""The arguments of the `extract` and `build_index` calls whose folders the release stored."""

import functools
from pathlib import Path

import numpy as np

import raydecode as rd
from tests.golden import functions, inputs

ROOT = "s3://golden/videos"
TOP = "observation.images.top"
SHORT = ["plain.mp4", "hevc_open_gop.mp4", "av1_plain.mp4", "h264_rotated.mov"]

JOBS = {
    "split": (
        [
            {"uri": "plain.mp4", "start": 2.0, "label": 1},
            {"uri": "large.mp4", "label": 2},
            *({"uri": uri, "label": 3} for uri in [*SHORT, "missing.mp4", "counted.avi"]),
            *({**row, "label": 4} for row in inputs.IN_PACK),
            {"uri": "large.mp4", "start": 300.0, "end": 310.0, "label": 5},
        ],
        {"root": ROOT, "sample": rd.Every(33), "size": (8, 8), "transform": functions.channel_sums},
    ),
    "clips": (
        [
            *({"uri": uri, "start": 0.5} for uri in [*SHORT[:3], "late.mp4"]),
            {"uri": "broken_truncated_moov_first.mp4"},
            {"uri": "plain.mp4", "start": 99.0},
        ],
        {
            "root": ROOT,
            "sample": rd.Clips(2, stride=5, count=3, random=True),
            "size": 24,
            "crop": 16,
            "random_crop": True,
            "random_flip": True,
            "seed": 5,
            "encoding": "jpeg",
            "quality": 80,
            "on_error": "keep",
        },
    ),
    "lerobot": (
        "s3://golden/lerobot",
        {
            "size": (8, 16),
            "encoding": "raw",
            "episodes": [0, 2],
            "delta_timestamps": {TOP: [-2 / 30, 0], "action": [0, 1 / 30]},
        },
    ),
    "frames": (
        [
            *({"uri": "large.mp4", "frame_index": n * 7919 % 12_000} for n in range(300)),
            *({"uri": "plain.mp4", "frame_index": n * 37 % 101} for n in range(200)),
            *({"uri": uri, "frame_index": 9} for uri in SHORT[1:]),
        ],
        {"root": ROOT, "size": (8, 8), "encoding": "png"},
    ),
}
INDEXED = [{"uri": "hevc_open_gop.mp4"}, *inputs.IN_PACK]


def on_ray(bucket):
    return {"storage_options": bucket.options, "backend": "pyav", "num_actors": 1}


def extract(name, out, bucket, **more):
    manifest, options = JOBS[name]
    return rd.extract(manifest, out, **options, **on_ray(bucket), **more)


def _adjust(*given, **named):
    return {"transform": functools.partial(functions.adjust, *given, **named)}


# Only `_run.json` is recorded of these.
OPTIONS = {
    "none": {},
    "every": {"sample": rd.Every()},
    "keyframes": {"sample": rd.Keyframes()},
    "fps": {"sample": rd.Fps(2), "tolerance": 0.5},
    "fps as text": {"sample": "fps:30000/1001", "tolerance": 1},
    "uniform": {"sample": rd.Uniform(8), "size": "64x48"},
    "stack": {"sample": rd.Uniform(8, stack=True), "size": 64, "encoding": "png"},
    "random clips": {"sample": rd.Clips(16, 4, 2, True), "seed": 2**63},
    "all clips": {"sample": rd.Clips(4, count=None, fps=5), "encoding": "jpeg"},
    "window": {"sample": rd.Window([-1, 0, 2]), "columns": {"frame_index": "label"}},
    "crop": {"size": 64, "crop": 32, "random_crop": True, "random_flip": True},
    "kept": {"keep_columns": "label", "on_error": "keep", "encoding": "jpeg", "quality": 50},
    "sampler function": {"sample": functions.three_at_random},
    "sampler by name": {"sample": "tests.golden.functions:three_at_random"},
    "sampler object": {"sample": functions.Pairs(3)},
    "function with defaults": {"transform": functions.adjust},
    "partial": _adjust(gain=2.5, table=[1, None, True]),
    "partial by position": _adjust(1, "a"),
    "partial of text": _adjust(table={"b": "secret", "a": 1}),
    "partial of a long list": _adjust(table=list(range(50))),
    "partial of a path": _adjust(gain=2, table=Path("weights.pt")),
    "partial of an array": _adjust(table=np.arange(3)),
    "partial of a function": _adjust(table=functions.as_floats),
    "object": {"transform": functions.Adjust(gain=2, name="a", _cache=1, mean=np.ones(3))},
    "object with slots": {"transform": functions.SlottedAdjust(2)},
    "dataclass": {"transform": functions.Normalize()},
    "method": {"transform": functions.Adjust(gain=2).method},
    "closure": {"transform": functions.adjust_by(2, "note")},
    "built-in function": {"transform": np.add},
}
ONE_ROW = [{"uri": "plain.mp4", "label": 1}]
TABLES = inputs.MANIFESTS | inputs.LONG_MANIFESTS
LISTED = [f"{store}://golden/{name}" for store in ("s3", "memory") for name in inputs.LISTED]


def table_call(name, folder):
    return inputs.saved(TABLES[name], folder), {"root": ROOT, **inputs.OPTIONS.get(name, {})}


def listed_call(url, bucket):
    return url, {"storage_options": {"s3": bucket.options}}
