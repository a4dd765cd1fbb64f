"""Cuts, measures and filters, all from one decode."""

import numpy as np
import pytest
from PIL import Image, ImageFilter

import raydecode as rd
from tests.support import awkward
from tests.support.command import invoke
from tests.support.tables import extracted_rows, pixels


def landscape(seed):
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(30, 220, (5, 60, 3), np.uint8)).resize((1600, 96))
    return np.clip(np.asarray(coarse) + rng.normal(0, 12, (96, 1600, 1)), 0, 255).astype(np.uint8)


def saved(frames, path):
    source = "-f rawvideo -pix_fmt rgb24 -s 160x96 -r 25 -i - -pix_fmt yuv420p -crf 12"
    awkward.ffmpeg(source, path, np.array(frames, np.uint8).tobytes())
    return path


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    """Cuts before frames 30, 70 and 75, a flash at 12 and 13, and a fast pan from 45 to 60."""
    lefts = [range(30), [*range(15), *range(15, 400, 25), *range(400, 409)], range(5), range(45)]
    frames = [landscape(n)[:, left : left + 160] for n, each in enumerate(lefts) for left in each]
    frames[12:14] = [np.minimum(frame.astype(int) + 130, 255) for frame in frames[12:14]]
    return saved(frames, tmp_path_factory.mktemp("film") / "film.mp4")


def starts(table):
    return [round(25 * time) for time in table["scene_start"].to_pylist()]


@pytest.mark.parametrize("backend", ["torchcodec", "pyav"])
def test_cuts_are_found_and_flashes_and_pans_are_not(film, backend):
    table = rd.FrameReader(sample=rd.Scenes(frames=1, min_seconds=0), backend=backend).read([film])
    assert starts(table) == [0, 30, 70, 75]
    assert table["scene_end"].to_pylist() == [*table["scene_start"].to_pylist()[1:], 4.8]
    indices = table["frame_index"].to_pylist()
    np.testing.assert_allclose(indices, [15, 50, 72, 97], atol=2)
    np.testing.assert_array_equal(
        pixels(table), rd.FrameReader(backend=backend).get_frames_at(film, indices)
    )


def test_scenes_keep_within_their_bounds_and_their_rows_span(film):
    assert starts(rd.FrameReader(sample="scenes:1").read([film])) == [0, 30, 70]
    table = rd.FrameReader(sample=rd.Scenes(max_seconds=1)).read([{"uri": film, "start": 0.4}])
    clips = table["clip_frame_index"].to_pylist()
    assert [n for clip in clips for n in clip] == list(range(10, 120))
    assert all(10 <= len(clip) <= 25 for clip in clips)
    assert {30, 70} <= set(starts(table))


def test_scenes_measures_and_clips_decode_each_packet_once(film, tmp_path):
    options = {"sample": "scenes", "measure": "brightness,motion,phash", "drop": "black"}
    report = rd.extract([film], tmp_path, encoding="mp4", num_actors=0, **options)
    assert (report.stats.packets, report.frames, report.samples) == (120, 120, 3)
    for row in extracted_rows(tmp_path):
        true = rd.FrameReader().get_frames_at(film, row["clip_frame_index"]).numpy()
        assert np.abs(row["clip"] - true.astype(float)).mean(axis=(1, 2, 3)).max() < 8
        assert row["brightness"] == pytest.approx((true @ [0.299, 0.587, 0.114]).mean(), abs=1)


@pytest.fixture(scope="module")
def flawed(tmp_path_factory):
    good, other = (landscape(seed)[:, :160] for seed in (0, 1))
    blurred = np.asarray(Image.fromarray(landscape(2)[:, :160]).filter(ImageFilter.GaussianBlur(6)))
    return saved(
        [good, good, good // 20, blurred, other], tmp_path_factory.mktemp("flawed") / "a.mp4"
    )


def test_measures_tell_the_frames_apart(flawed):
    found = (
        rd.FrameReader(measure=["brightness", "sharpness", "motion", "phash"])
        .read([flawed])
        .to_pydict()
    )
    assert np.argmin(found["brightness"]) == 2
    assert found["sharpness"][3] < found["sharpness"][0] / 50
    assert np.isnan(found["motion"][0])
    assert found["motion"][1] < 2 < 50 < found["motion"][2]
    apart = [(found["phash"][0] ^ other).bit_count() for other in found["phash"]]
    assert apart[1] <= 2 < 16 < apart[4]


def test_filters_drop_and_count_by_thresholds_that_can_be_set(flawed, tmp_path):
    flags = ["--drop", "black,blurred,duplicate", "--num-actors", 0]
    assert "3 samples: 1 duplicate, 1 black, 1 blurred" in invoke(
        "extract", flawed, tmp_path / "out", *flags
    )
    assert [row["frame_index"] for row in extracted_rows(tmp_path / "out")] == [0, 4]
    assert len(rd.FrameReader(drop={"black": 1}).read([flawed])) == 5
    with pytest.raises(rd.RunError, match="every sample was dropped, 5 as black"):
        rd.extract([flawed], tmp_path / "none", drop={"black": 255}, num_actors=0)


def test_preview_marks_what_would_be_dropped(flawed, tmp_path):
    invoke("preview", flawed, tmp_path / "sheet.png", "--drop", "black,duplicate")
    corners = np.asarray(Image.open(tmp_path / "sheet.png"))[9, 9::200]
    assert (corners == (200, 90, 0)).all(axis=1).tolist() == [False, True, True, False, False]
