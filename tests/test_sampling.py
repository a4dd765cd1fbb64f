import numpy as np
import pytest

import raydecode as rd
from raydecode.reader import rng
from raydecode.video.timeline import Timeline, between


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
