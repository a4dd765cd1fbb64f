"""Records ``tests/data/golden``: python -m tests.golden.record

Only ever run this on a release's checkout, with ``tests/golden`` copied into it. Anywhere else, it
would make the tests agree with the code that they are there to check.

It runs the ``write_*`` functions below, and then the tests, whose values it stores. Videos that
exist are left alone.
"""

import inspect
import json
import lzma
import shutil
import sys
from pathlib import Path

import pytest

import raydecode as rd
from tests.golden.expected import DATA, Golden, parts_of, pixel_digests, summary
from tests.support import awkward

VIDEOS = [
    "av1_plain.mp4",
    "broken_audio_only.mp4",
    "broken_truncated_moov_first.mp4",
    "h264_open_gop_cut.mkv",
    "h264_resized.mp4",
    "h264_rotated.mov",
    "h264_variable_rate.mp4",
    "hevc_hdr10.mov",
    "hevc_open_gop.mp4",
    "vp9_alt_ref.webm",
]
# The units that are taken out of each job's folder, by their place in the plan.
UNFINISHED = {"split": [1, 2, -1], "clips": [1], "lerobot": [0]}


class Recording(Golden):
    """The first value given for a key is recorded, and later ones must equal it."""

    def __init__(self, folder=DATA):
        self.folder, self.files = folder, {}

    def expected(self, key, value):
        file, name = key.split("/", 1)
        return self.files.setdefault(file, {}).setdefault(name, value)

    def save(self):
        shutil.rmtree(self.folder / "expected", ignore_errors=True)
        (self.folder / "expected").mkdir()
        for file, values in self.files.items():
            lines = [
                f"{json.dumps(name)}:{json.dumps(value, separators=(',', ':'))}"
                for name, value in sorted(values.items())
            ]
            (self.folder / f"expected/{file}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


class Recorder:
    """The plugin from which the ``golden`` fixture takes its value."""

    __name__ = "recorder"
    golden = Recording()


def make_videos():
    (DATA / "videos").mkdir(parents=True, exist_ok=True)
    for entry in awkward.VIDEOS:
        if entry.name in VIDEOS and not (DATA / "videos" / entry.name).exists():
            awkward.build(entry, DATA / "videos")
    if not (DATA / "large.mp4.xz").exists():
        # Enough frames and bytes to be split in three. Each frame has a colour of its own.
        path = DATA / "large.mp4"
        source = "color=s=16x16:r=25:d=480,geq=lum='16+mod(N*7,211)':cb='64+N/100':cr=128"
        codec = "-c:v libx264 -pix_fmt yuv420p -g 100 -bf 0 -sc_threshold 0"
        awkward.ffmpeg(f'-f lavfi -i "{source}" {codec}', path)
        padding = (2 << 20).to_bytes(4) + b"free".ljust((2 << 20) - 4, b"\0")
        (DATA / "large.mp4.xz").write_bytes(lzma.compress(path.read_bytes() + padding))
        path.unlink()


def write_defaults(golden):
    for name in rd.__all__:
        value = getattr(rd, name)
        if inspect.isfunction(value) or name in ("FrameReader", "Every", "Uniform", "Clips"):
            golden.check(f"defaults/{name}", _defaults(value))
    for name in ("read", "get_frames_at", "probe"):
        golden.check(f"defaults/FrameReader.{name}", _defaults(getattr(rd.FrameReader, name)))


def _defaults(function):
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def write_run_records(golden, bucket, memory_store, ray_cluster, tmp_path):
    from tests.golden import runs

    calls = {name: (runs.ONE_ROW, {"root": runs.ROOT, **o}) for name, o in runs.OPTIONS.items()}
    calls |= {name: runs.table_call(name, tmp_path / name) for name in runs.TABLES}
    calls |= {url: runs.listed_call(url, bucket) for url in runs.LISTED}
    for number, (name, (manifest, options)) in enumerate(calls.items()):
        out = tmp_path / str(number)
        # The release writes `_run.json` before it finds that the job can't start.
        with pytest.raises(rd.OptionError, match="no node has that many CPUs"):
            rd.extract(manifest, out, **options, cpus_per_actor=1000)
        record = json.loads((out / "_run.json").read_bytes())
        record["manifest"]["source"] = None
        fields = ("options", "manifest", "pixel_columns")
        golden.check(f"records/{name}", {field: record[field] for field in fields})


@pytest.mark.parametrize("name", UNFINISHED)
def write_unfinished_folder(name, golden, bucket, videos, ray_cluster, tmp_path):
    from tests.golden import runs

    out = tmp_path / "whole"
    runs.extract(name, out, bucket)
    golden.check(f"jobs/{name} parts", summary(parts_of(out)))
    golden.check(f"pixels/jobs/{name} parts pyav", pixel_digests(parts_of(out)))
    if name == "clips":
        bucket.delete("videos/late.mp4")
        runs.extract(name, out := tmp_path / "with errors", bucket)
        bucket.put("videos/late.mp4", videos / "late.mp4")

    # Leave the folder as a kill would.
    receipts = sorted(out.glob("_done/*"))
    for place in UNFINISHED[name]:
        unit = json.loads(receipts[place].read_bytes())["unit"]
        receipts[place].unlink()
        if (name, place) != ("split", 1):  # That unit published its part, but not its receipt.
            for path in list(out.rglob(f"*-{unit}-*.parquet")):
                path.unlink()
    (out / "_errors/none.parquet").unlink(missing_ok=True)
    record = json.loads((out / "_run.json").read_bytes()) | {"totals": None, "complete": False}
    (out / "_run.json").write_text(json.dumps(record, indent=1))
    _store(out, name)


def write_index(bucket, ray_cluster, tmp_path):
    from tests.golden import runs

    rd.build_index(runs.INDEXED, tmp_path / "index", root=runs.ROOT, **runs.on_ray(bucket))
    _store(tmp_path / "index", "index")


def _store(folder, name):
    shutil.rmtree(DATA / "folders" / name, ignore_errors=True)
    shutil.copytree(folder, DATA / "folders" / name)


def main():
    make_videos()
    files = [__file__, *map(str, sorted(Path(__file__).parent.glob("test_*.py")))]
    status = pytest.main([*files, "-o", "python_functions=write_* test_*"], plugins=[Recorder()])
    if not status:
        Recorder.golden.save()
    return status


if __name__ == "__main__":
    sys.exit(main())
