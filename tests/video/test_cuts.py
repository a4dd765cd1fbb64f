"""Cuts, fades and dissolves are found in hard footage, and motion and light are none."""

from functools import cache

import numpy as np
import pytest
from PIL import Image, ImageFilter

import raydecode as rd
from raydecode.video.cuts import finder
from tests.support.sound_and_scenes import ffmpeg, pan_on_threes, scenery

HEIGHT, WIDTH = 72, 128


@cache
def landscape(seed):
    return scenery(seed, HEIGHT, 1024)


def shot(seed, length, speed=0.5, hold=1):
    lefts = (np.arange(length) // hold * hold * speed).astype(int)
    return np.array([landscape(seed)[:, left : left + WIDTH] for left in lefts])


def shots(count=4, length=30, **options):
    return np.concatenate([shot(seed, length, **options) for seed in range(count)])


def grain(frames, level):
    return frames + np.random.default_rng(0).normal(0, level, frames.shape)


def blended(old, new, length):
    """``old``, whose last frames turn into the first of ``new``, and then the rest of that."""
    shares = np.linspace(0, 1, length + 2)[1:-1, None, None]
    mixed = (1 - shares) * old[-length:] + shares * new[:length]
    return np.concatenate([old[:-length], mixed, new[length:]])


def flat(level, length):
    return np.full((length, HEIGHT, WIDTH), level)


def scenes_of(path):
    sampler = rd.Scenes(1, min_seconds=0)
    table = rd.FrameReader(sample=sampler, backend="pyav").read([path]).to_pydict()
    return np.column_stack([table["scene_start"], table["scene_end"]])


@pytest.fixture
def scenes(tmp_path):
    """Gives the start and stop of each scene of some frames."""

    def find(frames):
        source = f"-f rawvideo -pix_fmt gray -s {WIDTH}x{HEIGHT} -r 25 -i -"
        options = f"{source} -pix_fmt yuv420p -preset veryfast -crf 18 -threads 1"
        ffmpeg(options, path := tmp_path / "a.mp4", data=np.uint8(frames.clip(0, 255)).tobytes())
        return (25 * scenes_of(path)).round().astype(int).tolist()

    return find


def test_a_pan_on_threes_has_one_cut(tmp_path):
    pan_on_threes(tmp_path)
    assert (24 * scenes_of(tmp_path / "pan_on_threes.mp4")[:, 0]).round().tolist() == [0, 102]


LOOKS = {
    "on twos": lambda: shots(speed=3, hold=2),
    "on fours": lambda: shots(speed=3, hold=4),
    "on tens": lambda: shots(hold=10),
    "held and grainy": lambda: grain(shots(speed=2, hold=3), 8),
    "dark": lambda: shots() * 0.06,
    "dark and grainy": lambda: grain(shots() * 0.15, 5),
    "grainy": lambda: grain(shots(), 35),
    "misty": lambda: shots() * 0.08 + 150,
    "pillarboxed": lambda: shots(speed=2) * (abs(np.arange(WIDTH) - WIDTH / 2) < 20),
    "dark and pillarboxed": lambda: shots() * 0.2 * (abs(np.arange(WIDTH) - WIDTH / 2) < 20),
    "letterboxed": lambda: shots(speed=4) * (abs(np.arange(HEIGHT) - HEIGHT / 2) < 18)[:, None],
}


@pytest.mark.parametrize("look", LOOKS)
def test_the_cuts_of_hard_footage_are_found_and_no_others(scenes, look):
    assert scenes(LOOKS[look]()) == [[0, 30], [30, 60], [60, 90], [90, 120]]


def test_quick_cuts_between_stills_are_not_taken_for_held_pictures(scenes):
    assert scenes(shots(8, 7, speed=0)) == [[at, at + 7] for at in range(0, 56, 7)]


@pytest.mark.parametrize("gain", [1, 0.2])
@pytest.mark.parametrize(("length", "speed"), [(3, 0), (8, 1), (25, 0), (25, 0.3), (40, 0.1)])
def test_a_dissolve_parts_two_scenes_and_is_in_neither(scenes, length, speed, gain):
    frames = blended(shot(0, 30 + length, speed), shot(1, 30 + length, speed), length)
    expected = [[0, 30], [30 + length, 60 + length]]
    np.testing.assert_allclose(scenes(frames * gain), expected, atol=1 + length // 6)


@pytest.mark.parametrize("level", [0, 255])
@pytest.mark.parametrize(("length", "pause"), [(4, 0), (12, 1), (12, 70), (35, 5)])
def test_a_fade_out_and_in_parts_two_scenes_and_is_in_neither(scenes, length, pause, level):
    frames = blended(shot(0, 30 + length), flat(level, 2 * length + pause), length)
    frames = blended(frames, shot(1, 30 + length), length)
    expected = [[0, 30], [len(frames) - 30, len(frames)]]
    np.testing.assert_allclose(scenes(frames), expected, atol=1 + length // 6)


def test_fades_at_the_ends_of_a_video_leave_one_scene(scenes):
    frames = blended(blended(flat(0, 15), shot(0, 70), 15), flat(0, 20), 15)
    np.testing.assert_allclose(scenes(frames), [[15, 55]], atol=2)


def out_of_focus(frames):
    radii = 5 * np.sin(np.linspace(0, np.pi, len(frames))) ** 4
    images = (Image.fromarray(np.uint8(frame)) for frame in frames)
    pairs = zip(images, radii.tolist(), strict=True)
    return np.array([image.filter(ImageFilter.GaussianBlur(radius)) for image, radius in pairs])


def lit(*gains):
    return shot(0, 80) * np.interp(np.arange(80), *zip(*gains, strict=True))[:, None, None]


def on_black(levels, rows, columns):
    frames = flat(0.0, len(levels))
    frames[:, 30 : 30 + rows, 20 : 20 + columns] = np.array(levels)[:, None, None]
    return frames


ONE_SHOT = {
    "a spinner": lambda: on_black(np.arange(80) % 30 * 8, 8, 8),
    "a line on a terminal": lambda: on_black([0] * 40 + [120] * 40, 2, 80),
    "a fast pan": lambda: shot(0, 80, speed=10),
    "a pan out of focus": lambda: out_of_focus(shot(0, 80, speed=2)),
    "dimming": lambda: lit((20, 1), (50, 0.4)),
    "a light switched off": lambda: lit((39, 1), (40, 0.3)),
    "a flash that dies away": lambda: lit((39, 1), (40, 5), (44, 1)),
    "noise in the dark": lambda: grain(flat(4, 80), 3),
    "black": lambda: flat(0, 80),
}


@pytest.mark.parametrize("name", ONE_SHOT)
def test_motion_and_light_end_no_scene(scenes, name):
    assert scenes(ONE_SHOT[name]()) == [[0, 80]]


def test_large_pictures_are_held_for_fewer_frames_and_transitions_still_found(scenes, monkeypatch):
    monkeypatch.setattr(finder, "_HELD_BYTES", 10 * HEIGHT * WIDTH * 3 // 2)
    # The dissolve begins at frame 30, which is given back before it is known.
    (_, end), (start, _) = scenes(blended(shot(0, 60, 0), shot(1, 60, 0), 30))
    assert 35 < end < start == pytest.approx(60, abs=3)
