import numpy as np
import pytest

import raydecode as rd
from raydecode.reader import rng
from raydecode.video.index.timeline import Timeline, between


def timeline(count=100, fps=25):
    return Timeline(np.arange(count) / fps, np.arange(0, count, 24), 0.0, count / fps)


def chosen(sampler, span=None, row=0):
    return np.asarray(sampler(span or timeline(), rng.generator(0, 0, row))).tolist()


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        (rd.Every(40), [0, 40, 80]),
        (rd.Keyframes(), [0, 24, 48, 72, 96]),
        (rd.Fps(1), [0, 25, 50, 75]),
        (rd.Fps(0.3), [0, 83]),
        (rd.Uniform(4), [12, 37, 62, 87]),
        (rd.Uniform(2, stack=True), [[25, 75]]),
        (rd.Clips(3, stride=10), [[40, 50, 60]]),
        (rd.Clips(2, stride=20, count=2), [[20, 40], [60, 80]]),
        (rd.Clips(2, stride=40, count=None), [[0, 40], [80, 120]]),
        (rd.Clips(3, fps=2), [[37, 49, 62]]),
        (rd.Clips(3, fps=1, count=None), [[0, 25, 50], [75, 100, 100]]),
    ],
)
def test_samplers_choose_what_the_manual_says(sampler, expected):
    assert chosen(sampler) == expected


def test_uniform_and_fps_repeat_frames_when_there_are_too_few():
    assert chosen(rd.Uniform(5), timeline(2)) == [0, 0, 1, 1, 1]
    assert chosen(rd.Fps(50), timeline(2)) == [0, 0, 1, 1]


def test_fps_repeats_the_frames_of_a_short_video_to_reach_min_frames():
    frames = chosen(rd.Fps(16, min_frames=17), timeline(15))
    assert (len(frames), sorted(set(frames))) == (17, list(range(15)))
    assert len(chosen(rd.Fps(16, min_frames=5, multiple_of=4), timeline(7))) == 8
    assert chosen(rd.Fps(50, min_frames=2), timeline(3)) == [0, 1, 2]


@pytest.mark.parametrize(("frames", "count"), [(1, 2), (2, 2), (3, 2), (4, 4), (9, 4)])
def test_fps_without_repeat_gives_a_short_video_fewer_than_min_frames(frames, count):
    sampler = rd.Fps(2, min_frames=4, multiple_of=2, repeat=False)
    assert len(chosen(sampler, timeline(frames))) == count


def test_a_span_begins_with_the_frame_on_screen_only_in_a_still_or_within_one_frame():
    assert between(timeline(), 1.01, 2).first_frame == 26
    assert between(timeline(), 1.01, 1.02).times.tolist() == [1]
    assert between(timeline(10, fps=0.2), 3, 12).times.tolist() == [0, 5, 10]


def test_fps_at_the_videos_own_rate_gives_every_frame_once():
    assert chosen(rd.Fps(30000 / 1001), timeline(3000, 30000 / 1001)) == list(range(3000))


def test_fps_counts_from_the_start_of_the_span():
    span = between(timeline(), 1.0, 3.1)
    assert [span.first_frame + at for at in chosen(rd.Fps(1), span)] == [25, 50, 75]


def test_random_clips_start_everywhere_that_leaves_them_whole():
    sampler = rd.Clips(4, stride=2, random=True)
    assert {chosen(sampler, timeline(10), row)[0][0] for row in range(100)} == {0, 1, 2, 3}


def test_random_choices_are_the_same_in_every_version():
    assert chosen(rd.Clips(1, count=3, random=True), row=7) == [[15], [24], [64]]
    assert (rng.draws(rng.CROP_TOP, 1, 2, [3, 4], [0, 0]) * 1000).astype(int).tolist() == [
        357,
        531,
    ]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: rd.Uniform(0), "Uniform's n must be a whole number"),
        (lambda: rd.Every(1.5), "Every's n must be a whole number"),
        (lambda: rd.Fps(float("nan")), "Fps's rate must be above 0"),
        (lambda: rd.Clips(4, stride=2, fps=5), "a stride or fps, not both"),
        (lambda: rd.Clips(4, count=None, random=True), "need a count"),
        (lambda: rd.Window([0.5]), "whole numbers"),
        (lambda: rd.Window([]), "whole numbers"),
    ],
)
def test_a_senseless_sampler_is_refused(make, cause):
    with pytest.raises(rd.OptionError, match=cause):
        make()


class Long:
    clip_length = 2**70

    def __call__(self, timeline, rng):
        return []


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: rd.FrameReader(sample="fps:1e999"), r"rate must be .* to 1e\+300, not inf"),
        (lambda: rd.FrameReader(sample="fps:1e999999999999"), "rate must be"),
        (lambda: rd.FrameReader(sample="clips:4,fps=1e-320"), "fps must be"),
        (lambda: rd.FrameReader(sample="uniform:1e999"), "n must be a whole number"),
        (lambda: rd.FrameReader(sample=f"fps:{10**400}/3"), "wrong arguments"),
        (lambda: rd.FrameReader(sample=Long()), "clip_length must be .* at most 20,000,000"),
        (lambda: rd.FrameReader(size=[np.int64(2**32)] * 2), "over the limit"),
        (lambda: rd.Fps(10**400), "rate must be"),
        (lambda: rd.Window([np.int64(-(2**63))]), "up to 20,000,000"),
        (lambda: rd.FrameReader().read(["a.mp4"], epoch=2**70), r"epoch .* below 2\*\*64"),
        (lambda: rd.FrameReader().read(["a.mp4"], row_ids=[2**70]), r"row_ids .* below 2\*\*63"),
        (lambda: rd.FrameReader().get_frames_at("a.mp4", [2**70]), r"indices .* below 2\*\*63"),
        (lambda: rd.FrameReader().probe("a.mp4", offset=2**70), r"offset .* below 2\*\*63"),
        (lambda: rd.FrameReader().probe("a.mp4", length=2**70), r"length .* below 2\*\*63"),
        (lambda: rd.read_frames(["a.mp4"], start_epoch=2**70), "start_epoch: should be less"),
        (lambda: rd.read_frames(["a.mp4"], epochs=2**70), "at most 1,000,000"),
        (lambda: rd.read_frames(["a.mp4"], num_actors=2**70), "num_actors: should be less"),
        (lambda: rd.read_frames("a", delta_timestamps={"a": [1e308]}), "should be less"),
    ],
)
def test_a_number_too_large_to_compute_with_is_refused_with_its_limit(make, cause):
    with pytest.raises(rd.OptionError, match=cause):
        make()


@pytest.mark.filterwarnings("error")
def test_the_numbers_at_the_limits_work(plain):
    assert chosen(rd.Fps(1e-300)) == [0]
    assert chosen(rd.Clips(3, count=None, fps=1e-300)) == [[0, 100, 100]]
    with pytest.raises(rd.VideoError, match=r"4e\+300 frames are over the limit"):
        chosen(rd.Fps(1e300))
    huge = {"seed": 2**64 - 1, "max_open_videos": 2**70, "max_cache_bytes": "9" * 400 + "GB"}
    reader = rd.FrameReader(sample="clips:2,random", random_flip=True, **huge)
    assert len(reader.read([plain], epoch=2**64 - 1, row_ids=[2**63 - 1])) == 1


@pytest.mark.parametrize("options", [{"stride": 4, "random": True}, {"stride": 3}, {"fps": 5}])
@pytest.mark.parametrize("start", [0, 0.1])
def test_aligned_clips_start_at_every_fourth_frame_of_the_video(plain, options, start):
    sampler = rd.Clips(4, count=200, align=True, **options)
    table = rd.FrameReader(sample=sampler, size=8, backend="pyav", precision="fast").read(
        [{"uri": plain, "start": start}]
    )
    starts = {frames[0] for frames in table["clip_frame_index"].to_pylist()}
    assert starts == set(range(4 if start else 0, max(starts) + 1, 4))
    assert max(starts) >= 80
    assert not np.any(table["clip_is_pad"].to_pylist())


def test_a_span_too_short_for_an_aligned_clip_gives_an_unaligned_one(plain):
    reader = rd.FrameReader(sample="clips:4,align", backend="pyav")
    table = reader.read([{"uri": plain, "start": 0.04, "end": 0.2}])
    assert table["clip_frame_index"].to_pylist() == [[1, 2, 3, 4]]
