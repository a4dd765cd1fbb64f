"""An extraction, or some of its rows, as the manifest of another job."""

from pathlib import Path
from typing import get_args

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydecode as rd
from raydecode.options.models import Measure
from tests.manifest.reading import write, zip_of
from tests.support import oracle
from tests.support.awkward import read_number
from tests.support.sources import camera, foxglove_log, packets
from tests.support.tables import collected, extracted, extracted_rows, in_order, numbers

HERE = {"num_actors": 0, "backend": "pyav"}


@pytest.fixture
def table(tmp_path, copies):
    """Its paths are relative, and its column has another name."""
    copies(2)
    lines = ["clip_path,label,length,boxes", "videos/000.mp4,a,4.0,[[0 0 80 48]]", "gone.mp4,b,1,"]
    return write(tmp_path / "a.csv", "\n".join([*lines, "videos/001.mp4,c,4.0,[[8 8 16 16]]"]))


OF_TABLE = {"columns": {"uri": "clip_path", "length": None}, **HERE}


@pytest.mark.parametrize(
    "options",
    [
        {"on_error": "keep", "geometry": True, "audio": 8000},
        {"format": "images", "keep_columns": ["label"]},
        {"format": "webdataset"},
        {"format": "huggingface"},
        {"transform": lambda frames, rows: {"mean": frames.float().mean((1, 2))}},
    ],
)
def test_a_folder_gives_the_exact_pixels_of_its_samples(table, plain, tmp_path, options):
    small, full = tmp_path / "else/small", tmp_path / "full"
    boxes = {"annotations": {"boxes": "xyxy"}}
    rd.extract(table, small, sample="uniform:2", size=(24, 40), **OF_TABLE, **boxes, **options)
    assert rd.extract(small, full, **boxes, **HERE).errors == 0
    rows = extracted_rows(full)
    found = [
        (r["label"], r["source_row_id"], r["source_sample_index"], r["frame_index"]) for r in rows
    ]
    assert found == [("a", 0, 0, 25), ("a", 0, 1, 75), ("c", 2, 0, 25), ("c", 2, 1, 75)]
    for row in rows:
        np.testing.assert_array_equal(
            row["frame"], oracle.decode_all(plain, "pyav")[row["frame_index"]]
        )
    assert rows[0]["boxes"] == [[0, 0, 80, 48]]
    assert ("mean" in rows[0]) == ("transform" in options)
    rd.extract(full, tmp_path / "again", **HERE)
    assert [row["source_row_id"] for row in extracted_rows(tmp_path / "again")] == [0, 1, 2, 3]


def test_its_pixels_are_not_read(table, tmp_path):
    rd.extract(table, small := tmp_path / "small", sample="uniform:2", format="images", **OF_TABLE)
    for image in small.rglob("*.jpg"):
        image.write_bytes(bytes(image.stat().st_size))
    assert rd.catalog(small, num_actors=0)["video_frames"].to_pylist() == [100] * 4


@pytest.mark.parametrize("sampler", [rd.Clips(3, stride=2, count=2), rd.Window([-1, 0, 1])])
@pytest.mark.parametrize("given", ["table", "parquet", "dicts", "pandas"])
def test_chosen_rows_give_their_own_frames_again(plain, tmp_path, sampler, given):
    asked = {"timestamp": [0.0, 2.0]} if isinstance(sampler, rd.Window) else {"n": [0, 1]}
    rd.extract(
        {"uri": [plain] * 2, **asked}, tmp_path / "small", sample=sampler, size=(48, 80), **HERE
    )
    rows = in_order(pa.concat_tables(extracted(tmp_path / "small")))[1:]
    pq.write_table(rows, tmp_path / "kept.parquet")
    source = {
        "table": lambda: rows,
        "parquet": lambda: tmp_path / "kept.parquet",
        "dicts": lambda: extracted_rows(tmp_path / "small")[1:],
        "pandas": rows.to_pandas,
    }[given]()
    found = rd.FrameReader().read(source)
    assert numbers(found, "clip") == rows["clip_frame_index"].to_pylist()
    assert found["source_row_id"].to_pylist() == rows["row_id"].to_pylist()


def test_clips_keep_their_padding_and_a_time_that_chose_them_is_passed_over(plain, tmp_path):
    options = {"columns": {"timestamp": "t"}, **HERE}
    rd.extract({"uri": [plain], "t": [0]}, small := tmp_path / "a", sample="window:-1,0", **options)
    rd.extract(small, tmp_path / "b", keep_columns=[], **HERE)
    rd.extract(pq.read_table(small), tmp_path / "c", **options)
    for name in "bc":
        assert extracted_rows(tmp_path / name)[0]["clip_is_pad"] == [True, False]


def test_rows_with_relative_paths_need_their_root(table, tmp_path):
    rd.extract(table, tmp_path / "small", sample="uniform:1", **OF_TABLE)
    rows, columns = pq.read_table(tmp_path / "small"), OF_TABLE["columns"]
    with pytest.raises(rd.ManifestError, match="relative paths such as 'videos/00"):
        rd.FrameReader(columns=columns).read(rows)
    assert numbers(rd.FrameReader(columns=columns, root=tmp_path).read(rows)) == [50, 50]


def test_a_filtered_dataset_is_a_manifest(ray_cluster, plain, tmp_path):
    rd.extract([plain], tmp_path, sample="every:10", size=32, measure="brightness", **HERE)
    kept = rd.read_extracted(tmp_path).filter(lambda row: row["frame_index"] > 75)
    assert numbers(in_order(collected(rd.read_frames(kept)))) == [80, 90]


def test_cameras_and_archives_are_found_again(plain, tmp_path):
    sent = camera("/a", "h264", packets("h264")) + camera("/b", "png", packets("png"), 10)
    log = foxglove_log(tmp_path / "a.mcap", sent)
    with open(plain, "rb") as video:
        root = write(tmp_path / "a.zip", zip_of({"x.mp4": b"x", "y.mp4": video.read()}))
    pair = [{"a": "y.mp4", "b": "y.mp4", "b_offset": -1}], {"cameras": ["a", "b"], "root": root}
    for source, options, right in ((log, {}, [20, 8]), (*pair, [50, 75])):
        small, full = tmp_path / f"small{right[0]}", tmp_path / f"full{right[0]}"
        rd.extract(source, small, sample="uniform:1", size=16, **options, **HERE)
        rd.extract(
            source, bare := f"{small}b", sample="uniform:1", keep_columns=[], **options, **HERE
        )
        rd.extract(bare, full, **HERE)
        [row], names = extracted_rows(full), options.get("cameras", ["/a", "/b"])
        assert [read_number(row[name]) for name in names] == right
        with pytest.raises(rd.ManifestError, match=r"cameras as that job|no uri column"):
            rd.FrameReader().read(extracted(small)[0])
        again = rd.FrameReader(**options | {"cameras": names}).read(extracted(small)[0])
        assert [numbers(again, name)[0] for name in names] == right


def test_scenes_give_their_spans_to_another_sampler(plain, tmp_path):
    rd.extract([plain], tmp_path, sample=rd.Scenes(1, threshold=None, max_seconds=2), **HERE)
    spans = {"frame_index": None, "start": "source_scene_start", "end": "source_scene_end"}
    with rd.Loader(tmp_path, columns=spans, sample=rd.Clips(2), batch_size=2, **HERE) as loader:
        [batch] = loader
    assert batch["clip_frame_index"].tolist() == [[24, 25], [74, 75]]
    rows = rd.FrameReader(columns=spans, sample="uniform:1").read(pq.read_table(tmp_path))
    assert rows["source_frame_index"].to_pylist() == [24, 74]
    assert numbers(rows) == [25, 75]


def test_scenes_are_cut_whole_and_measured_again(plain, tmp_path):
    options = {"measure": get_args(Measure), **HERE}
    rd.extract(
        [plain],
        tmp_path / "a",
        sample=rd.Scenes(1, threshold=None, max_seconds=2),
        size=16,
        **options,
    )
    spans = {"frame_index": None, "start": "source_scene_start", "end": "source_scene_end"}
    rd.extract(tmp_path / "a", tmp_path / "b", columns=spans, encoding="mp4", **options)
    small, whole = extracted_rows(tmp_path / "a"), extracted_rows(tmp_path / "b")
    assert [row["clip_frame_index"] for row in whole] == [[*range(50)], [*range(50, 100)]]
    for name in (*get_args(Measure), "scene_index", "scene_start", "scene_end"):
        assert whole[1][f"source_{name}"] == small[1][name]
        assert name in whole[0]


def test_playable_clips_and_videos_beside_an_extraction_stay_the_videos(plain, copies, tmp_path):
    videos, clips = tmp_path / "videos", tmp_path / "clips"
    copies(2)
    for _ in range(2):
        assert rd.extract(videos, videos, sample="uniform:3", **HERE).samples == 6
    rd.extract([plain], clips, sample="clips:5", format="images", encoding="mp4", **HERE)
    for folder, frames in ((videos, [100, 100]), (clips, [5])):
        assert rd.catalog(folder, num_actors=0)["video_frames"].to_pylist() == frames


def test_mistakes_are_named(plain, tmp_path):
    rd.extract([plain], small := tmp_path / "small", sample="uniform:1", **HERE)
    with pytest.raises(rd.RunError, match="can't be the output too"):
        rd.extract(small, small, overwrite=True, **HERE)
    with pytest.raises(rd.OptionError, match="knows where its videos are"):
        rd.catalog(small, root=tmp_path)
    with pytest.raises(rd.ManifestError, match="is an extraction"):
        rd.FrameReader().read(small)
    next(small.glob("part-*")).unlink()
    with pytest.raises(rd.RunError, match="incomplete"):
        rd.catalog(small)


def test_a_video_that_has_changed_fails_its_rows_until_it_is_appended(plain, tmp_path):
    video = Path(plain).read_bytes()
    members = {"a.mp4": video, "b.mp4": video[:-1] + b"?", "c.mp4": video}
    archive, small = write(tmp_path / "a.zip", zip_of(members)), tmp_path / "small"
    rd.extract(archive, small, sample="uniform:1", **HERE)
    write(archive, zip_of({name: members[name] for name in ("b.mp4", "a.mp4", "c.mp4")}))
    report = rd.extract(small, tmp_path / "full", **HERE)
    assert (report.samples, report.errors) == (1, 2)
    assert "its video has changed" in report.first_error
    rd.extract(archive, small, sample="uniform:1", append=True, **HERE)
    assert rd.extract(small, tmp_path / "again", **HERE).samples == 3


def test_one_cameras_frame_numbers_are_never_taken_for_anothers(plain, tmp_path):
    sent = camera("/a", "h264", packets("h264")) + camera("/b", "png", packets("png"), 10)
    log, options = foxglove_log(tmp_path / "a.mcap", sent), {"sample": "uniform:1", **HERE}
    rd.extract(log, both := tmp_path / "both", **options)
    rd.extract(log, one := tmp_path / "one", cameras=["/b"], **options)
    rd.extract([{"a": plain, "b": plain}], pair := tmp_path / "pair", cameras=["a", "b"], **options)
    for rows, cameras, whose in (
        (pq.read_table(both), ["/b"], "/a"),
        (pq.read_table(both).drop_columns(["/a", "/a_height"]), ["/b", "/a"], "another camera"),
        (pq.read_table(one), ["/a", "/b"], "/b"),
        (pq.read_table(pair), ["b"], "another camera"),
    ):
        with pytest.raises(rd.ManifestError, match=f"number the frames of {whose},"):
            rd.FrameReader(cameras=cameras).read(rows)
    assert numbers(rd.FrameReader(cameras=["/a"]).read(pq.read_table(both)), "/a") == [20]
    with pytest.raises(rd.ManifestError, match="cameras as that job"):
        rd.FrameReader().read(rd.catalog(both, num_actors=0))
    [stored] = extracted_rows(one)
    again = rd.FrameReader(backend="pyav").read(rd.catalog(one, num_actors=0))
    assert again["log_time"].to_pylist() == [stored["log_time"]]
