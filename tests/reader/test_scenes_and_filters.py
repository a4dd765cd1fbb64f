"""Cuts, measures and filters, all from one decode."""

import numpy as np
import pytest
from PIL import Image, ImageFilter

import raydecode as rd
from raydecode.reader import budget
from raydecode.video.cuts.finder import CutFinder, Mark
from tests.support import awkward, sound_and_scenes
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
    table = rd.FrameReader(sample=rd.Scenes(max_seconds=1)).read([{"uri": film, "start": 0.4}])
    clips = table["clip_frame_index"].to_pylist()
    assert [n for clip in clips for n in clip] == [*range(10, 70), *range(75, 120)]
    assert all(10 <= len(clip) <= 25 for clip in clips)
    assert {30, 75} <= set(starts(table))


@pytest.mark.parametrize("sample", ["scenes", "scenes:4", "scenes:4,stack"])
def test_a_shot_that_is_too_short_is_left_out_and_counted(film, tmp_path, sample):
    report = rd.extract([film], tmp_path, sample=sample, backend="pyav", num_actors=0)
    assert (report.dropped, report.stats.dropped) == ({"too_short": 1}, 1)
    spans = {(row["scene_start"], row["scene_end"]) for row in extracted_rows(tmp_path)}
    assert spans == {(0, 1.2), (1.2, 2.8), (3, 4.8)}


def test_preview_passes_over_a_shot_that_is_too_short(film, tmp_path):
    invoke("preview", film, tmp_path / "sheet.png", "--sample", "scenes:1", "--backend", "pyav")
    assert Image.open(tmp_path / "sheet.png").width > 160


def test_a_row_of_which_the_sampler_takes_nothing_is_counted(film, tmp_path):
    def thirtieth(timeline, rng):
        return [29] if timeline.num_frames >= 30 else []

    rows = [{"uri": film, "end": end} for end in (1, 2, 0.5)]
    report = rd.extract(rows, tmp_path, sample=thirtieth, backend="pyav", num_actors=0)
    assert (report.samples, report.dropped) == (1, {"too_short": 2})
    reader = rd.FrameReader(sample=thirtieth, backend="pyav")
    assert (len(reader.read(rows)), reader.stats.dropped) == (1, 2)


def test_the_frames_of_a_transition_are_in_no_scene(film, monkeypatch):
    def marked(self, item, thumbnail):
        is_between = item[0] < 2 or 40 <= item[0] < 50 or item[0] > 110
        mark = Mark.NEW_SHOT if item[0] in (2, 50) else Mark.SAME_SHOT
        return [(item, Mark.TRANSITION if is_between else mark)]

    monkeypatch.setattr(CutFinder, "add", marked)
    table = rd.FrameReader(sample="scenes", backend="pyav").read([film])
    assert table["clip_frame_index"].to_pylist() == [[*range(2, 40)], [*range(50, 111)]]
    assert table["scene_end"].to_pylist() == [1.6, 4.44]


def test_a_scenes_frames_keep_their_own_sizes(tmp_path):
    sound_and_scenes.resized_call(tmp_path)
    video = tmp_path / "resized_call.webm"
    table = rd.FrameReader(sample="scenes:4", backend="pyav").read([video])
    assert [frame.shape[0] for frame in pixels(table)] == [96, 192, 192, 96]
    with pytest.raises(rd.VideoError, match="of sizes 160x96 and 320x192; give size"):
        rd.FrameReader(sample="scenes:4,stack", backend="pyav").read([video])


@pytest.mark.parametrize("sample", ["scenes", "scenes:20", "scenes:3,stack"])
def test_scenes_that_dont_fit_in_the_budget_are_decoded_again(film, monkeypatch, sample):
    rows = [{"uri": film, "start": start} for start in (0, 0.2, 1)]
    options = {"sample": sample, "measure": "motion", "crop": 64, "random_crop": True}
    once, again = (rd.FrameReader(backend="pyav", **options) for _ in range(2))
    expected = once.read(rows)
    monkeypatch.setattr(budget, "SCENE_BYTES", 200_000)
    found = again.read(rows)
    name = "frame" if sample == "scenes:20" else "clip"
    for ours, theirs in zip(pixels(found, name), pixels(expected, name), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    np.testing.assert_equal(*(table.drop_columns(name).to_pydict() for table in (found, expected)))
    assert once.stats.packets == 120 < again.stats.packets


def test_scenes_measures_and_clips_decode_each_packet_once(film, tmp_path):
    options = {"sample": "scenes", "measure": "brightness,motion,phash", "drop": "black"}
    report = rd.extract([film], tmp_path, encoding="mp4", num_actors=0, **options)
    assert (report.stats.packets, report.frames, report.samples) == (120, 115, 3)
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
