"""The recorded values in ``tests/data/golden/expected``, and the form in which tables are kept."""

import functools
import hashlib
import io
import json
import platform
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, features

from tests.support.tables import in_order, pixels

DATA = Path(__file__).parents[1] / "data" / "golden"
PIXEL_COLUMNS = ("frame", "clip", "observation.images.top", "observation.images.wrist")
LONGEST_KEPT = 200


class Golden:
    """Compares values with the recorded ones. A key is ``FILE/NAME``."""

    def __init__(self, folder=DATA):
        self.files = {
            path.stem: json.loads(path.read_bytes()) for path in folder.glob("expected/*.json")
        }

    def __getitem__(self, key):
        file, name = key.split("/", 1)
        return self.files[file][name]

    def expected(self, key, value):
        """The recorded value. `tests.golden.record` overrides this to record ``value``."""
        return self[key]

    def check(self, key, value):
        value = json.loads(json.dumps(value))
        assert value == self.expected(key, value)

    def check_includes(self, key, names):
        """A later version may add names, but not drop any."""
        assert set(names) >= set(self.expected(key, sorted(names)))

    def check_table(self, key, table, *libraries, folder=None):
        """``libraries`` made the pixels. Call this last: it skips if they are of other builds."""
        self.check(key, summary(table, folder))
        self.check_pixels(key, pixel_digests(table), *libraries)

    def check_pixels(self, key, digests, *libraries):
        for library in ("resize", *libraries):
            build = build_of(library)
            if build != (recorded := self.expected(f"builds/{library}", build)):
                pytest.skip(f"pixels not compared: {library} was {recorded}, and is {build} here")
        self.check(f"pixels/{key} {libraries[0]}", digests)


@functools.cache
def build_of(library):
    """What a library's pixels depend on."""
    if library == "pyav":
        import av

        return f"FFmpeg {av.ffmpeg_version_info}"
    if library == "torchcodec":
        import torchcodec

        return f"FFmpeg {torchcodec.ffmpeg_major_version}"
    if library == "jpeg":
        return f"libjpeg-turbo {features.version('libjpeg_turbo')}"
    import torch

    has_avx2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return f"{platform.machine()} {'with' if has_avx2 else 'without'} AVX2"


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def compact(values, folder=None):
    """The values as JSON text, or its beginning and a digest if it is long."""
    text = json.dumps(values, separators=(",", ":"), default=str).replace('"', "'")
    text = text.replace(f"{folder}/", "") if folder else text
    return text if len(text) <= LONGEST_KEPT else f"{text[:100]}... {digest(text.encode())}"


def summary(table, folder=None):
    """Each column's name, type and values, in order. Of pixels, it has only the shapes."""
    columns = []
    for field in table.schema:
        if field.name in PIXEL_COLUMNS:
            shapes = [getattr(c, "shape", c is not None) for c in pixels(table, field.name)]
            values = shapes[:1] if len(set(shapes)) == 1 else shapes
        else:
            values = table[field.name].to_pylist()
        columns.append(f"{field.name}: {field.type} = {compact(values, folder)}")
    return columns


def pixel_digests(table):
    names = [name for name in PIXEL_COLUMNS if name in table.schema.names]
    return [digest(b"".join(map(_bytes_of, pixels(table, name)))) for name in names]


def _bytes_of(cell):
    if isinstance(cell, list):
        return b"".join(map(_bytes_of, cell))
    if isinstance(cell, bytes) and cell.startswith(b"\x89PNG"):
        return Image.open(io.BytesIO(cell)).tobytes()  # The file's bytes depend on zlib's build.
    return cell.tobytes() if isinstance(cell, np.ndarray) else cell or b""


def parts_of(folder):
    return in_order(pq.read_table(folder))


def plan_of(folder):
    """Each unit in ``_plan/``, with a summary of its rows."""
    units = pq.read_table(folder / "_plan").to_pylist()
    for unit in units:
        rows = pa.ipc.open_stream(unit["rows"]).read_all()
        unit["rows"] = summary(rows)
        if entry := unit["entry"]:
            fields = ["uri", "size", "file_version", "num_frames"]
            unit["entry"] = pa.ipc.open_stream(entry).read_all().select(fields).to_pylist()
        elif entry is not None:
            unit["entry"] = "as before"
    return units


def receipts_of(folder):
    """Without the sizes of files or the tags in their names, which vary from run to run."""
    receipts = [json.loads(path.read_bytes()) for path in sorted(folder.glob("_done/*"))]
    for receipt in receipts:
        for newer in ("versions", "longest_clip", "crcs"):
            receipt.pop(newer, None)
        for field in ("parts", "null_parts"):
            receipt[field] = [name.rpartition("-")[0] for name in receipt[field]]
        receipt["error_file"] = receipt["error_file"] and receipt["error_file"].rpartition("-")[0]
    return receipts


def record_of(folder):
    """``_run.json``, without what varies from run to run."""
    record = json.loads((folder / "_run.json").read_bytes())
    del record["run"], record["raydecode"], record["totals"]["bytes_written"]
    for optional in (
        "functions",
        "invocation",
        "video_counts",
        "replaced",
        "appended",
        "pixel_formats",
        *("revision", "revised", "plan_tags", "next_row_id"),
    ):
        record.pop(optional, None)  # The release doesn't write it.
    for newer in ("tone_map", "raw_audio"):
        record["options"].pop(newer, None)
    return record


def finished_folder(out, fields):
    """A copy of a folder that the release finished, with these fields in its ``_run.json``."""
    shutil.copytree(DATA.parent / "stored/v1/extraction", out)
    record = json.loads((out / "_run.json").read_bytes())
    (out / "_run.json").write_text(json.dumps(record | fields))
    return out
