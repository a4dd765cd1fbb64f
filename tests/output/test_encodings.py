"""What is written to a part comes back."""

import datetime
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydecode as rd
from raydecode.jobs.extract import extraction_spec
from raydecode.manifest import open_manifest
from raydecode.options import validated
from raydecode.options.models import ExtractOptions
from raydecode.output.commit import UnitWriter
from raydecode.output.read import part_of
from raydecode.output.receipts import Receipt
from raydecode.output.record import RunRecord, recorded_options
from raydecode.reader import budget
from raydecode.reader.engine import Engine
from raydecode.reader.requests import WorkUnit
from raydecode.storage.folder import Folder
from tests.support.tables import in_order, pixels


def write(source, path, **given):
    """Writes one unit, and gives each part's row groups as `read_extracted` would."""
    options, manifest = validated(ExtractOptions, given), open_manifest(source)
    spec, folder = extraction_spec(options, manifest), Folder(path, None)
    record = RunRecord("0" * 8, recorded_options(options), {}, [spec.pixel_columns[0].name])
    record.save(folder)
    unit = WorkUnit(next(manifest.shards[0].read()), name="0000-000000")
    engine = Engine(options, "torchcodec")
    writer = UnitWriter(folder, record.run, spec, unit, Receipt(unit.name, -1, 1), engine.stats)
    for outcome in engine.read(spec, unit):
        writer.add(outcome)
    return [list(part_of(folder, record, name).tables()) for name in writer.commit().all_parts]


@pytest.mark.parametrize("encoding", ["tensor", "raw", "png", "jpeg"])
@pytest.mark.parametrize(
    ("sample", "column"), [("uniform:3", "frame"), ("clips:2,count=3", "clip")]
)
def test_frames_clips_and_nulls_come_back_under_one_schema(
    plain, tmp_path, encoding, sample, column
):
    rows = pa.table({"uri": [plain, "gone.mp4"], "tags": [["a"], None], "id": ["007", "1e3"]})
    options = {"sample": sample, "size": (48, 80), "on_error": "keep"}
    (good,), (nulls,) = write(rows, tmp_path, encoding=encoding, **options)
    expected = rd.FrameReader(**options).read(rows)
    assert good.drop_columns(column) == expected.slice(0, 3).drop_columns(column)
    error = np.abs(np.int16(pixels(good, column)) - pixels(expected, column)[:3]).mean()
    assert 0 < error < 6 if encoding == "jpeg" else error == 0
    assert pixels(nulls, column) == [None]

    assert len({pq.read_schema(part) for part in tmp_path.glob("*.parquet")}) == 1
    table = in_order(pq.read_table(tmp_path))
    assert table["id"].to_pylist() == ["007"] * 3 + ["1e3"]
    if encoding != "tensor":
        assert table["frame_height"].to_pylist() == [48, 48, 48, None]


def test_raw_is_the_default_for_mixed_sizes_and_keeps_them(awkward_videos, tmp_path):
    ((table,),) = write([awkward_videos / "h264_resized.mp4"], tmp_path, sample="uniform:2")
    assert [frame.shape for frame in pixels(table)] == [(96, 160, 3), (144, 240, 3)]
    assert pq.read_table(tmp_path)["frame"][1].as_py() == pixels(table)[1].tobytes()


def test_a_long_unit_rolls_over_into_further_parts(plain, tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "BATCH_BYTES", 1 << 18)
    monkeypatch.setattr("raydecode.output.parts.GROUP_BYTES", 1 << 18)
    monkeypatch.setattr("raydecode.output.parts.PART_BYTES", 1 << 20)
    assert len(write([plain], tmp_path)) == 5
    assert sorted(pq.read_table(tmp_path)["frame_index"].to_pylist()) == list(range(100))


def test_a_transforms_embeddings_are_stored_as_tensors_but_not_as_images(plain, tmp_path):
    options = {
        "sample": "uniform:2",
        "size": (8, 8),
        "transform": lambda f, r: f.float().mean((1, 2)),
    }
    ((table,),) = write([plain], tmp_path, **options)
    assert table == rd.FrameReader(**options).read([plain])
    with pytest.raises(rd.OptionError, match=r"stores RGB uint8 images.*float32 of shape \[3\]"):
        write([plain], tmp_path, encoding="jpeg", **options)


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["tensor", "jpeg"])
def test_hugging_face_datasets_loads_the_folder(copies, tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    script = "import datasets; print(datasets.load_dataset('./out')['train']['frame_index'][:])"
    options = {"sample": "uniform:2", "size": (8, 8), "backend": "pyav", "num_actors": 0}
    own = {"tags": [{"name": "a", "score": 0.5}], "day": datetime.date(2024, 1, 1), "none": None}
    rows = [{"uri": uri, **own} for uri in (*copies(1), "gone.mp4")]
    rd.extract(rows, tmp_path / "out", encoding=encoding, **options)
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.stdout.split() == [b"[25,", b"75]"], done.stderr
