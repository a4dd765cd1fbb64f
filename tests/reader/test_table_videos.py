"""Videos that are stored in a table's column."""

from pathlib import Path

import datasets
import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydecode as rd
from raydecode.manifest.formats import parquet
from tests.support.tables import collected, extracted_rows, in_order, numbers, pixels

DATA = {"data": "video"}
NAMES = ["h264_moov_first.mp4", "h264_cut_copy.mp4", "h264_moov_first.mp4"]


@pytest.fixture
def files(awkward_videos):
    return [str(awkward_videos / name) for name in NAMES]


@pytest.fixture
def hub_dataset(files):
    videos = [{"bytes": Path(file).read_bytes(), "path": Path(file).name} for file in files]
    dataset = datasets.Dataset.from_dict({"video": videos, "label": [0, 1, 2]})
    return dataset.cast_column("video", datasets.Video())


@pytest.mark.parametrize("kind", ["parquet", "arrow", "object", "s3"])
def test_a_video_column_of_datasets_gives_its_files_frames(kind, files, hub_dataset, tmp_path, s3):
    hub_dataset.to_parquet(tmp_path / "a.parquet", batch_size=2)
    hub_dataset.save_to_disk(tmp_path / "saved")
    source = {
        "parquet": tmp_path / "a.parquet",
        "arrow": tmp_path / "saved",
        "object": hub_dataset,
    }.get(kind)
    if kind == "s3":
        with fsspec.open(source := s3.url("a.parquet"), "wb", **s3.options) as file:
            file.write((tmp_path / "a.parquet").read_bytes())
    options = {"sample": "uniform:3", "backend": "pyav", "storage_options": s3.options}
    rd.extract(source, tmp_path / "out", columns=DATA, num_actors=0, **options)
    rows = extracted_rows(tmp_path / "out")
    np.testing.assert_array_equal(
        [row["frame"] for row in rows], pixels(rd.FrameReader(**options).read(files))
    )
    assert [row["label"] for row in rows] == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert "video" not in rows[0]


def test_a_bad_or_missing_video_fails_alone(plain, tmp_path):
    cells = [Path(plain).read_bytes(), None, b"not a video", Path(plain).read_bytes()]
    pq.write_table(pa.table({"mp4": cells, "frame_index": [1, 2, 3, 4]}), tmp_path / "a.parquet")
    reader = rd.FrameReader(columns={"data": "mp4"}, on_error="keep", backend="pyav")
    table = reader.read(tmp_path / "a.parquet")
    assert numbers(table) == [1, None, None, 4]
    assert "a.parquet" in table["error_message"][2].as_py()


@pytest.mark.parametrize("settings", [{}, {"use_dictionary": False}, {"data_page_version": "2.0"}])
@pytest.mark.parametrize("in_struct", [False, True])
def test_videos_in_a_huge_page_are_refused_before_the_job_starts(
    plain, tmp_path, monkeypatch, settings, in_struct
):
    video, path = Path(plain).read_bytes(), tmp_path / "a.parquet"
    monkeypatch.setattr(parquet, "_PAGE_BYTES", 5 * len(video))
    cells = [video + bytes(8 * n) for n in range(8)]
    cells = [{"path": "a.mp4", "bytes": cell} for cell in cells] if in_struct else cells
    table = pa.table({"frame_index": range(8), "video": cells})
    options = {"columns": DATA, "backend": "pyav"}
    pq.write_table(table, path, **settings)
    with pytest.raises(rd.ManifestError, match=r"a\.parquet has .* in one page.*row_group_size"):
        rd.extract(path, tmp_path / "out", num_actors=0, **options)
    assert not (tmp_path / "out").exists()
    small_pages = {"write_batch_size": 1, "data_page_size": 1, "dictionary_pagesize_limit": 1}
    for remedy in ({"row_group_size": 2}, small_pages):
        pq.write_table(table, path, **settings, **remedy)
        assert numbers(rd.FrameReader(**options).read(path)) == list(range(8))


def test_a_cell_with_only_a_path_reads_that_file(plain):
    cells = [{"bytes": None, "path": str(plain)}, {"bytes": Path(plain).read_bytes(), "path": None}]
    table = rd.FrameReader(columns=DATA).read(pa.table({"video": cells, "frame_index": [5, 6]}))
    assert numbers(table) == [5, 6]


def test_actors_read_the_videos_from_the_file(files, hub_dataset, tmp_path, ray_cluster):
    hub_dataset.to_parquet(tmp_path / "a.parquet", batch_size=2)
    options = {"sample": "uniform:2", "backend": "pyav"}
    table = in_order(collected(rd.read_frames(tmp_path / "a.parquet", columns=DATA, **options)))
    assert numbers(table) == numbers(rd.FrameReader(**options).read(files))
