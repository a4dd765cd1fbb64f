"""Image folders, WebDataset shards and Hugging Face's Parquet, as their own readers see them."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydecode as rd
from raydecode.output.read import parts_in
from raydecode.storage.folder import Folder
from tests.support import awkward
from tests.support.awkward import read_number
from tests.support.command import invoke
from tests.support.tables import extracted_rows, rows_of

FORMATS = ["images", "webdataset", "huggingface"]
HERE = {"num_actors": 0, "backend": "pyav"}


@pytest.fixture
def labelled(copies):
    return [{"uri": uri, "label": f"étiquette {n}"} for n, uri in enumerate(copies(2))]


@pytest.fixture
def load_dataset(tmp_path):
    import datasets

    return lambda folder: datasets.load_dataset(
        str(folder), split="train", cache_dir=tmp_path / "cache"
    )


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("sample", ["uniform:3", "clips:2,count=2"])
def test_every_format_reads_back_and_previews(labelled, tmp_path, format, sample):
    options = {"sample": sample, "audio": 8000, "measure": "phash", "backend": "pyav"}
    report = rd.extract(
        labelled, out := tmp_path / "out", format=format, encoding="png", num_actors=0, **options
    )
    wanted = rows_of(rd.FrameReader(**options).read(labelled))
    found = [
        {k: v for k, v in row.items() if not k.startswith("file_name")}
        for row in extracted_rows(out)
    ]
    np.testing.assert_equal(found, wanted)
    assert report.bytes_written > 5000 * report.frames
    assert f"Drew {report.frames} pictures" in invoke("preview", out, tmp_path / "sheet.png")
    name = "frame" if "frame" in wanted[0] else "clip"
    for columns in (["label"], [name]):
        part = parts_in(Folder(out, None), allow_incomplete=False)[0]
        assert next(part.tables(columns)).schema.names == columns


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "column"), [("images", "image"), ("webdataset", "jpg"), ("huggingface", "frame")]
)
def test_datasets_opens_the_frames_as_images(labelled, tmp_path, load_dataset, format, column):
    def with_colour(frames, rows):
        return {"frame": frames, "colour": frames.float().mean((1, 2))}

    for name, transform in (("plain", None), ("tensors", with_colour)):
        rd.extract(
            labelled,
            out := tmp_path / name,
            sample="uniform:3",
            format=format,
            transform=transform,
            measure="phash",
            **HERE,
        )
        rows = [row | row.get("json", {}) for row in load_dataset(out)]
        assert sorted((row["label"], read_number(np.asarray(row[column]))) for row in rows) == [
            (row["label"], n) for row in labelled for n in (16, 50, 83)
        ]


@pytest.mark.slow
@pytest.mark.parametrize(("format", "column"), [("images", "video"), ("huggingface", "clip")])
def test_datasets_opens_mp4_clips_as_videos(labelled, tmp_path, load_dataset, format, column):
    rd.extract(
        labelled, out := tmp_path / "out", sample="clips:5", format=format, encoding="mp4", **HERE
    )
    for row in (dataset := load_dataset(out)):
        assert read_number(row[column][0].permute(1, 2, 0).numpy()) == row["clip_frame_index"][0]
    assert len(dataset) == 2


def test_webdataset_groups_each_samples_members(labelled, tmp_path):
    import webdataset

    rd.extract(
        labelled,
        tmp_path / "out",
        sample="clips:2,count=2",
        format="webdataset",
        audio=8000,
        **HERE,
    )
    shards = sorted(map(str, tmp_path.glob("out/*.tar")))
    samples = list(webdataset.WebDataset(shards, shardshuffle=False).decode("rgb8"))
    assert len({sample["__key__"] for sample in samples}) == len(samples) == 4
    for sample in samples:
        assert [read_number(sample[f"00{n}.jpg"]) for n in range(2)] == sample["json"][
            "clip_frame_index"
        ]
        assert sample["audio.npy"].shape == (1, 640)


def test_an_mp4_clip_plays_from_the_exact_frame_with_its_sound(plain, tmp_path):
    awkward.ffmpeg(f"-i {plain} -f lavfi -i sine=d=4 -c:v copy", video := tmp_path / "a.mp4")
    rows = [{"uri": video, "start": 1.32, "end": 2.12}]
    rd.extract(rows, tmp_path / "out", format="images", encoding="mp4", audio=16000, **HERE)
    (clip,) = tmp_path.glob("out/images/*/*.mp4")
    command = ["ffprobe", "-v", "error", "-count_frames", "-show_streams", "-of", "json", clip]
    picture, sound = json.loads(subprocess.check_output(command))["streams"]
    assert (picture["codec_name"], picture["nb_read_frames"], picture["start_time"]) == (
        "h264",
        "20",
        "0.000000",
    )
    assert (picture["avg_frame_rate"], float(sound["duration"])) == (
        "25/1",
        pytest.approx(0.8, abs=0.03),
    )
    assert [*map(read_number, rd.FrameReader().get_frames_at(clip, range(20)).numpy())] == [
        *range(33, 53)
    ]


def test_names_stay_in_the_folder_and_apart(plain, tmp_path):
    names = [
        "a/clip.mp4",
        "b/clip.mp4",
        "b/CLIP.mp4",
        "b/..mp4",
        "b/猫 と\n犬.mp4",
        f"b/{'é' * 120}.mp4",
    ]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(plain, tmp_path / name)
    uris = [f"{tmp_path}/a/../{name}" for name in [*names, names[0]]]
    rd.extract(uris, out := tmp_path / "out", sample="uniform:1", format="images", **HERE)
    listed = pq.read_table(out / "metadata.parquet")["file_name"].to_pylist()
    assert sorted(listed) == sorted(str(path.relative_to(out)) for path in tmp_path.rglob("*.jpg"))
    assert len({name.casefold() for name in listed}) == 7
    assert any("猫_と_犬" in name for name in listed)


def test_a_retry_and_an_overwrite_leave_no_stray_image_and_spare_other_files(plain, tmp_path):
    (video := tmp_path / "a.mp4").write_bytes(Path(plain).read_bytes()[:11_000])
    options, out = {"sample": "uniform:4", "format": "images", **HERE}, tmp_path / "out"
    assert rd.extract([video], out, **options).videos_partial == 1
    awkward.encode("-pix_fmt yuv420p", count=16)(video)
    report = rd.extract([video], out, retry_errors=True, **options)
    images = sorted(out.rglob("*.jpg"))
    assert [path.name.partition("_")[0] for path in images] == [
        f"frame-{n:06d}" for n in (2, 6, 10, 14)
    ]
    assert report.bytes_written == sum(
        path.stat().st_size for path in [*images, *out.glob("part-*")]
    )

    (out / "images/mine.jpg").touch()
    rd.extract([video], out, overwrite=True, **HERE)
    assert [path.name for path in [*out.glob("images/*"), *out.glob("metadata*")]] == ["mine.jpg"]


def test_a_metadata_table_of_the_users_is_not_replaced(plain, tmp_path):
    (tmp_path / "metadata.parquet").write_text("mine")
    with pytest.raises(rd.RunError, match="would replace"):
        rd.extract([plain], tmp_path, format="images", **HERE)


@pytest.mark.slow
def test_datasets_sees_rows_that_were_appended(labelled, tmp_path, load_dataset):
    options = {"sample": "uniform:1", "format": "huggingface", "append": True, **HERE}
    for count in (1, 2):
        rd.extract(labelled[:count], tmp_path / "out", **options)
        assert len(load_dataset(tmp_path / "out")) == count


def test_a_clip_whose_frames_repeat_plays_at_its_true_speed(plain, tmp_path):
    rd.extract([plain], tmp_path, sample="fps:60,stack", format="images", encoding="mp4", **HERE)
    (clip,) = tmp_path.rglob("*.mp4")
    assert rd.FrameReader().probe(clip).duration == pytest.approx(4, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("is_recorded", [True, False])
def test_datasets_gives_whole_clips_of_any_length(plain, tmp_path, load_dataset, is_recorded):
    lengths, out = [2] * 6 + [9, 5], tmp_path / "out"
    rows = pa.table(
        {
            "uri": [plain] * 8,
            "end": [length / 25 - 0.01 for length in lengths],
            "label": [None] * 7 + ["late"],
            "day": pa.array([0] * 8, pa.date32()),
            "blob": [b"\xff"] * 8,
            "boxes": [[]] * 7 + [[{"x": 1.5}]],
            "tags": pa.array([[("a", 1)]] * 8, pa.map_(pa.string(), pa.int8())),
        }
    )
    options = {"sample": "fps:25,stack", "format": "webdataset", "audio": 8000, **HERE}
    rd.extract(rows, out, **options)
    if not is_recorded:  # As version 0.1 left it, whose card is deleted to get a new one.
        (out / ".huggingface.yaml").unlink()
        for path in out.glob("_done/*"):
            path.write_text(path.read_text().replace("longest_clip", "unknown"))
        rd.extract(rows, out, **options)
    found = list(load_dataset(out))
    for row, length in zip(found, lengths, strict=True):
        frames = filter(None, (row[f"{n:03d}.jpg"] for n in range(9)))
        assert [read_number(np.asarray(frame)) for frame in frames] == [*range(length)]
        assert np.shape(row["audio.npy"]) == (1, 320 * length - 80)
    last = found[-1]["json"]
    assert [last[name] for name in ("label", "day", "boxes", "tags")] == [
        *("late", "1970-01-01", [{"x": 1.5}], [["a", 1]])
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sample", "encoding", "pixels"),
    [("uniform:1", "jpeg", "frame"), ("clips:2", "png", "clip"), ("clips:2", "mp4", "clip")],
)
def test_datasets_keeps_columns_whose_names_image_folders_reserve(
    sample, encoding, pixels, plain, tmp_path, load_dataset
):
    theirs = {"image": "a", "images": "b", "video": "c", "mask": "d"}
    renamed = {"mask_file_name": "e", "file_name" if encoding == "png" else "file_names": "f"}
    row = {"uri": plain, **theirs, **renamed, "source": {"file_name": "g"}}
    options = {"sample": sample, "encoding": encoding, "format": "images", **HERE}
    rd.extract([row], out := tmp_path / "out", **options)
    for file in list(out.glob("images/*/*")):
        file.with_suffix(".txt").write_text("a label")
    (found,) = load_dataset(out)
    wanted = theirs | {f"{name}_": value for name, value in renamed.items()}
    assert {name: found[name] for name in wanted} == wanted
    assert found["source"] == {"file_name_": "g"}
    first = found[pixels] if pixels == "frame" else found[pixels][0]
    assert read_number(np.asarray(first.permute(1, 2, 0) if encoding == "mp4" else first)) in (
        49,
        50,
    )
    assert extracted_rows(out)[0].items() >= (theirs | renamed).items()
