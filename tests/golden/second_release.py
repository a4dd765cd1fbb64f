"""The calls whose results the second release stored in ``tests/data/golden/second``."""

import re

import raydecode as rd
from tests.golden.expected import DATA as FIRST
from tests.golden.expected import digest
from tests.support.tables import extracted_rows

DATA = FIRST / "second"
ROOT = "s3://second/videos"
CUT = "cut_with_sound.mp4"
HDR = "hevc_hdr10.mov"
SDR = [CUT, "hevc_open_gop.mp4", "h264_rotated.mov"]

READS = {
    "random resized crop": {
        "sample": "clips:2,stride=3,count=2,random",
        "crop": 16,
        "random_resized_crop": True,
        "random_flip": True,
        "seed": 4,
    },
    "views": {"sample": "linspace:2", "size": 24, "crop": 24, "views": 3},
    "bicubic": {"sample": "uniform:2", "size": 20, "interpolation": "bicubic"},
    "nearest": {"sample": "uniform:2", "size": 20, "interpolation": "nearest"},
    "no antialias": {"sample": "uniform:2", "size": 20, "antialias": False},
    "pixel budget": {"sample": "uniform:2,stack", "size": "pixelbudget:3136"},
    "preset": {"preset": "qwen3-vl"},
    "gray": {"sample": "uniform:2", "pixel_format": "gray"},
    "rgb48": {"sample": "uniform:2", "pixel_format": "rgb48"},
    "rgba": {"sample": "uniform:2", "pixel_format": "rgba"},
    "tone map": {"sample": "uniform:2", "tone_map": True},
    "measures": {"sample": "fps:2", "measure": "phash", "drop": "black,duplicate"},
}

_CLIPS = {"sample": "clips:3,stride=2,count=2", "size": 16}
_MP4 = {"sample": "clips:5,count=2", "size": 32, "encoding": "mp4", "audio": 8000}
FOLDERS = {
    "images": {"format": "images", "sample": "uniform:2", "size": 16, "encoding": "png"},
    "images of mp4": {"format": "images", **_MP4},
    "webdataset": {"format": "webdataset", **_CLIPS, "encoding": "png", "audio": 8000},
    "webdataset of mp4": {"format": "webdataset", **_MP4},
    "huggingface": {"format": "huggingface", **_CLIPS, "measure": "phash"},
    "huggingface of mp4": {"format": "huggingface", **_MP4},
    "parquet": {**_CLIPS, "crop": 16, "random_crop": True},
    "parquet of mp4": _MP4,
}
FIRST_ROWS = [{"uri": CUT, "label": "é"}, {"uri": "missing.mp4", "label": None}]
STORED_ROWS = [*FIRST_ROWS, {"uri": HDR, "label": "hdr"}]
"""A stored folder was made of `FIRST_ROWS`, and then these were appended."""
MORE_ROWS = [*STORED_ROWS, {"uri": "h264_rotated.mov", "label": "new"}]

PROXIED = {"sample": "clips:4,stride=3,count=2", "size": (40, 40), "backend": "pyav"}

_TRAINING = {"sample": "clips:2,count=3,random", "size": (8, 8), "shuffle": True, "seed": 2}
DATASETS = {"one pass": _TRAINING, "epochs": {**_TRAINING, "epochs": 2}}


def at(bucket):
    return {"root": ROOT, "storage_options": bucket.options, "backend": "pyav"}


def extract(name, rows, out, bucket, **more):
    return rd.extract(rows, out, num_actors=0, **at(bucket), **FOLDERS[name], **more)


def dataset(name, bucket, **more):
    return rd.read_frames(SDR, num_actors=1, **at(bucket), **DATASETS[name], **more)


def samples_in(table):
    names = [
        n for n in ("epoch", "row_id", "sample_index", "frame_index") if n in table.schema.names
    ]
    return [[*row.values()] for row in table.select(names).to_pylist()]


def described(folder, with_pixels=True):
    """Each sample of an extraction. Sound is given by its shape, and pixels by a digest too."""

    def shown(name, value):
        if name == "file_name":  # A file that is made again with other bytes gains a digest.
            return re.sub(r"_[0-9a-f]{8}(?=\.mp4$)", "", value)
        if not hasattr(value, "shape"):
            return value
        is_exact = with_pixels and name != "audio"
        return [*value.shape, digest(value.tobytes()) if is_exact else None]

    rows = extracted_rows(folder)
    return [{name: shown(name, value) for name, value in row.items()} for row in rows]
