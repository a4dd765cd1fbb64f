"""Presets against their models' own loaders, and rows against a real processor."""

import itertools

import numpy as np
import pytest
import torch

import raydecode as rd
from raydecode.options.presets import PRESETS
from raydecode.video.index.timeline import Timeline
from raydecode.video.pixels.geometry import resized_shape
from tests.support import awkward
from tests.support.tables import extracted_rows, numbers, rows_of

LENGTHS = (2, 3, 4, 5, 7, 30, 31, 99, 300, 1799, 4050, 12_345, 54_000)
RATES = (10, 23.976, 25, 30000 / 1001, 60)
SHAPES = ((96, 160), (240, 320), (720, 1280), (1920, 1080), (2160, 3840))


def chosen(preset, length, rate):
    timeline = Timeline(np.arange(length) / rate, np.zeros(1, int), 0.0, length / rate)
    return np.ravel(PRESETS[preset]["sample"](timeline, None)).tolist()


@pytest.mark.parametrize(("preset", "patch"), [("qwen2.5-vl", 14), ("qwen3-vl", 16)])
def test_qwens_indices_and_shapes_are_its_loaders(preset, patch, monkeypatch):
    from qwen_vl_utils import vision_process as qwen

    def read(element):
        count = qwen.smart_nframes(element, total_frames=length, video_fps=rate)
        indices = torch.linspace(0, length - 1, count).round().long().tolist()
        return torch.empty(count, 3, *shape, device="meta"), {"frames_indices": indices}, rate

    monkeypatch.setattr(qwen, "get_video_reader_backend", lambda: "empty")
    monkeypatch.setitem(qwen.VIDEO_READER_BACKENDS, "empty", read)
    monkeypatch.setattr(
        qwen.transforms.functional,
        "resize",
        lambda video, size, **_: torch.empty(*size, device="meta"),
    )
    for length, rate, shape in itertools.product(LENGTHS, RATES, SHAPES):
        resized, metadata = qwen.fetch_video(
            {"video": "a"}, image_patch_size=patch, return_video_metadata=True
        )
        indices = chosen(preset, length, rate)
        assert indices == metadata["frames_indices"], (length, rate)
        budget = PRESETS[preset]["size"].for_clip(len(indices))
        assert resized_shape(shape, budget) == resized.shape, (length, rate, shape)


@pytest.mark.parametrize(("preset", "side"), [("qwen2.5-vl", 28), ("qwen3-vl", 32)])
def test_qwens_shape_is_its_loaders_at_every_length(preset, side):
    from qwen_vl_utils import vision_process as qwen

    shapes = [*SHAPES, (360, 640), (480, 854), (1080, 1920), (720, 720), (1080, 1440), (858, 2048)]
    shapes += np.random.default_rng(0).integers(32, 3000, (30, 2)).tolist()
    least, most = (n * side**2 for n in (qwen.VIDEO_MIN_TOKEN_NUM, qwen.VIDEO_MAX_TOKEN_NUM))
    for length in range(2, 770, 2):
        share = qwen.MODEL_SEQ_LEN * side * side * 0.9 / length * qwen.FRAME_FACTOR
        limits = least, max(min(most, share), int(least * 1.05))
        budget = PRESETS[preset]["size"].for_clip(length)
        assert [resized_shape(shape, budget) for shape in shapes] == [
            qwen.smart_resize(*shape, side, *limits) for shape in shapes
        ], length


def test_llava_and_internvl_take_the_frames_of_their_model_cards():
    for length, rate, shape in itertools.product(LENGTHS, RATES, SHAPES):
        assert (
            chosen("llava-video", length, rate)
            == np.linspace(0, length - 1, 64, dtype=int).tolist()
        )
        part = (length - 1) / 32
        assert chosen("internvl", length, rate) == [
            int(part / 2 + np.round(part * n)) for n in range(32)
        ]
        sizes = [
            resized_shape(shape, PRESETS[name]["size"]) for name in ("llava-video", "internvl")
        ]
        assert sizes == [(384, 384), (448, 448)]


def test_qwens_pixels_are_its_loaders(plain, monkeypatch):
    from qwen_vl_utils import vision_process as qwen

    monkeypatch.setattr(qwen, "get_video_reader_backend", lambda: "torchcodec")
    (row,) = rows_of(rd.FrameReader(preset="qwen2.5-vl").read([plain]))
    theirs = qwen.fetch_video({"video": plain}).permute(0, 2, 3, 1).numpy()
    assert np.abs(row["clip"] - theirs).max() <= 1


def test_a_processor_takes_a_row_and_gets_true_times_at_a_variable_rate(tmp_path):
    from transformers import Qwen3VLVideoProcessor

    slowing = "-vf setpts=if(lt(N\\\\,50)\\\\,N\\\\,4*N-150)/25/TB -c:v libx264 -pix_fmt yuv420p"
    awkward.encode(slowing)(path := tmp_path / "variable.mp4")
    reader = rd.FrameReader(preset="qwen3-vl", sample=rd.Linspace(6, stack=True))
    (row,) = rows_of(reader.read([path]))
    result = Qwen3VLVideoProcessor()(
        videos=[row["clip"].copy()],
        video_metadata=[rd.video_metadata(row)],
        do_sample_frames=False,
        do_resize=False,
        return_metadata=True,
    )
    assert result["video_grid_thw"].tolist() == [
        [3, row["clip"].shape[1] // 16, row["clip"].shape[2] // 16]
    ]
    true = [n / 25 if n < 50 else (4 * n - 150) / 25 for n in row["clip_frame_index"]]
    np.testing.assert_allclose(result["video_metadata"][0].timestamps, true, atol=1e-3)


@pytest.mark.parametrize("encoding", [None, "png", "mp4"])
def test_clips_of_any_length_and_size_are_stored_and_planned(plain, tmp_path, encoding):
    awkward.encode("-pix_fmt yuv420p", count=40, size=(192, 192))(short := tmp_path / "short.mp4")
    options = {
        "sample": "fps:2,stack",
        "size": "pixelbudget:20000,multiple_of=16",
        "encoding": encoding,
    }
    report = rd.extract([plain, short], tmp_path / "out", num_actors=0, **options)
    rows = extracted_rows(tmp_path / "out")
    assert [row["clip"].shape for row in rows] == [(8, 96, 160, 3), (4, 128, 128, 3)]
    assert [[*map(awkward.read_number, row["clip"])] for row in rows] == [
        row["clip_frame_index"] for row in rows
    ]
    assert report.frames == rd.plan([plain, short], num_actors=0, **options).frames == 12


def test_collate_gives_ragged_clips_as_a_list(plain):
    rows = [{"uri": plain, "end": 1}, {"uri": plain, "end": 2}]
    table = rd.FrameReader(sample=rd.Fps(2, stack=True)).read(rows)
    assert numbers(table, "clip") == [[0, 12], [0, 12, 25, 37]]
    assert [tuple(clip.shape) for clip in rd.collate(table)["clip"]] == [
        (2, 96, 160, 3),
        (4, 96, 160, 3),
    ]
