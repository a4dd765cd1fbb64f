"""Random resized crops, views, and models as transforms."""

import json
import runpy
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

import raydecode as rd
from tests.support import awkward
from tests.support.tables import extracted_rows, numbers, pixels, rows_of


def test_a_random_resized_crop_is_one_part_of_every_frame_within_its_bounds(tmp_path):
    """Red is x and green is y, so the corners tell which part was cut."""
    y, x = np.mgrid[:200, :256]
    frame = np.dstack([x, y, 0 * x]).astype(np.uint8)
    source = "-f rawvideo -pix_fmt rgb24 -s 256x200 -i - -c:v ffv1 -pix_fmt bgr0"
    awkward.ffmpeg(source, path := tmp_path / "grid.mkv", frame.tobytes() * 8)
    options = {"crop": 64, "random_resized_crop": True, "crop_scale": (0.2, 0.5)}
    reader = rd.FrameReader(sample=rd.Clips(3, count=40), **options)
    clips = np.array(pixels(reader.read([path]), "clip")).astype(float)
    assert (clips == clips[:, :1]).all()
    width, height = ((clips[:, 0, -1, -1] - clips[:, 0, 0, 0])[:, :2] * 64 / 63).T
    share, ratio = width * height / (256 * 200), width / height
    assert 0.19 < share.min() < 0.26 < 0.44 < share.max() < 0.51
    assert 0.73 < ratio.min() < 0.85 < 1.2 < ratio.max() < 1.36
    assert not np.array_equal(clips, pixels(reader.read([path], epoch=1), "clip"))


def test_a_random_frame_comes_from_each_segment(plain):
    reader = rd.FrameReader(sample=rd.Uniform(4, random=True, stack=True))
    clips = np.array(numbers(reader.read([plain] * 30), "clip"))
    assert (clips // 25 == np.arange(4)).all()
    assert len(np.unique(clips)) > 50


def test_views_are_the_ends_and_the_middle_from_one_decode(plain):
    whole, views = (
        rd.FrameReader(sample="clips:4,count=2"),
        rd.FrameReader(sample="clips:4,count=2", crop=96, views=3),
    )
    clips, table = pixels(whole.read([plain]), "clip"), views.read([plain])
    assert table["view"].to_pylist() == [0, 1, 2] * 2
    wanted = [clip[:, :, left : left + 96] for clip in clips for left in (0, 32, 64)]
    np.testing.assert_array_equal(pixels(table, "clip"), wanted)
    assert views.stats.packets == whole.stats.packets


class Describe:
    built, sizes = 0, []

    def __init__(self, prefix, seconds=0):
        time.sleep(seconds)
        Describe.built += 1
        self.prefix = prefix

    def __call__(self, frames, rows):
        Describe.sizes.append(len(frames))
        shown = [awkward.read_number(frame.numpy()) for frame in frames]
        return {
            "caption": [f"{self.prefix} {number}" for number in shown],
            "colour": frames.float().mean((1, 2)),
            "keep": [number != 50 for number in shown],
        }


def test_a_class_is_built_once_and_gets_batches_across_videos(copies):
    Describe.built, Describe.sizes = 0, []
    options = {"transform": Describe, "transform_kwargs": {"prefix": "frame"}}
    reader = rd.FrameReader(sample="uniform:3", transform_batch_size=8, **options)
    table = reader.read(copies(6))
    assert (Describe.built, Describe.sizes) == (1, [8, 8, 2])
    assert table["caption"].to_pylist() == ["frame 16", "frame 83"] * 6
    assert "frame" not in table.schema.names
    assert (pixels(table, "colour")[0].shape, reader.stats.dropped) == ((3,), 6)


@pytest.mark.parametrize("format", ["parquet", "webdataset", "huggingface"])
def test_named_results_are_stored_and_drops_counted(copies, tmp_path, format):
    options = {"transform": Describe, "transform_kwargs": {"prefix": "é"}, "format": format}
    report = rd.extract(
        copies(3), out := tmp_path / "out", sample="uniform:3", num_actors=0, **options
    )
    assert (report.samples, report.dropped) == (6, {"transform": 3})
    assert [(row["caption"], row["colour"].shape) for row in extracted_rows(out)] == [
        ("é 16", (3,)),
        ("é 83", (3,)),
    ] * 3
    with pytest.raises(rd.RunError, match="different run"):
        rd.extract(
            tmp_path / "videos",
            out,
            sample="uniform:3",
            num_actors=0,
            **options | {"transform_kwargs": {"prefix": "x"}},
        )


def test_a_model_that_loads_slowly_is_no_hang(plain, tmp_path, ray_cluster):
    class Slow:
        def __init__(self):
            time.sleep(4)

        def __call__(self, frames, rows):
            return {"height": [frames.shape[1]] * len(frames)}

    report = rd.extract(
        [plain],
        tmp_path,
        sample="uniform:2",
        transform=Slow,
        hang_timeout=2,
        num_actors=1,
        backend="pyav",
    )
    assert (report.errors, [row["height"] for row in extracted_rows(tmp_path)]) == (0, [96, 96])


def test_a_transforms_rng_goes_by_the_sample_and_not_by_its_batch(copies):
    def draw(frames, rows, rng):
        return {"draw": [each.random() for each in rng]}

    def draws(epoch=0, **options):
        reader = rd.FrameReader(sample="uniform:3", transform=draw, **options)
        return reader.read(videos, epoch=epoch)["draw"].to_pylist()

    videos = copies(3)
    assert draws() == draws(transform_batch_size=4)
    assert len({*draws(), *draws(epoch=1), *draws(seed=1)}) == 27


def test_a_torchvision_transform_works_as_it_is_and_is_seeded(plain):
    steps = v2.Compose([v2.RandomCrop(32), v2.ToDtype(torch.float32, scale=True)])
    first, again = (
        rd.FrameReader(sample="clips:2,count=3", transform=steps).read([plain]) for _ in range(2)
    )
    assert [(clip.shape, clip.dtype) for clip in pixels(first, "clip")] == [
        ((2, 3, 32, 32), np.float32)
    ] * 3
    assert first.equals(again)
    centre = pixels(rd.FrameReader(sample="uniform:1", transform=v2.CenterCrop(32)).read([plain]))
    np.testing.assert_array_equal(
        centre[0].transpose(1, 2, 0), rd.FrameReader(crop=32).get_frames_at(plain, [50])[0]
    )


@pytest.mark.slow
def test_the_embedding_job_equals_the_model_run_by_hand(copies, tmp_path, monkeypatch):
    import timm

    model, folder, videos = timm.create_model("test_resnet").eval(), tmp_path / "model", copies(2)
    folder.mkdir()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    config = {"architecture": "test_resnet", "pretrained_cfg": model.pretrained_cfg}
    (folder / "config.json").write_text(json.dumps(config))
    arguments = [
        tmp_path / "videos",
        tmp_path / "out",
        "--model",
        f"local-dir:{folder}",
        "--num-actors",
        0,
    ]
    monkeypatch.setattr(sys, "argv", ["embed.py", *map(str, arguments)])
    job = runpy.run_path(str(Path(__file__).parents[2] / "jobs/embed.py"), run_name="__main__")

    rows = rows_of(
        rd.FrameReader(sample="fps:1", **job["frame_options"]("test_resnet")).read(videos)
    )
    frames = torch.tensor(np.array([row["frame"] for row in rows])).permute(0, 3, 1, 2) / 255
    model.reset_classifier(0)
    wanted = model(v2.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])(frames))
    found = [row["embedding"] for row in extracted_rows(tmp_path / "out")]
    np.testing.assert_allclose(found, wanted.detach(), atol=1e-5)
