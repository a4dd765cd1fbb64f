"""Makes short clips that are hard on the modes which change pixels: fast precision and proxies.

A clip's picture, size, codec and bit rate follow from its set and its number. Tune on `TUNING`,
and report on `HELD_OUT`, whose seeds are different.
"""

import random
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.default_footage import CACHE, _made, single_shots

TUNING, HELD_OUT = "tuning", "held-out"
FRAMES = 40

_X264 = "-c:v libx264 -preset veryfast"
_X265 = "-c:v libx265 -preset superfast -x265-params log-level=none:pools=none"
_ENCODINGS = {
    "h264-high-crf": lambda draw: f"{_X264} -crf {draw.randint(38, 48)} -g 30 -bf 0",
    "hevc": lambda draw: f"{_X265} -crf {draw.randint(26, 42)}",
    "h264-starved": lambda draw: f"{_X264} -b:v {draw.randint(100, 400)}k -sc_threshold 0",
    "mpeg4": lambda draw: f"-c:v mpeg4 -q:v {draw.randint(4, 24)} -g 300",
    "h264": lambda draw: f"{_X264} -crf {draw.randint(18, 30)} -colorspace bt709",
    "vp9": lambda draw: f"-c:v libvpx-vp9 -deadline realtime -speed 8 -crf {draw.randint(30, 55)}",
    "h264-10-bit": lambda draw: f"{_X264} -crf {draw.randint(24, 40)} -pix_fmt yuv420p10le",
}
_SIZES = ("640x360", "640x360", "320x240", "640x480", "854x480", "360x640", "1280x720")
_WORDS = [
    "frame",
    "packet",
    "index",
    "proxy",
    "0123456789",
    "WARNING",
    "sample",
    "clip",
    "keyframe",
]


def _colour(draw: random.Random) -> str:
    """A corner of the RGB cube, other than black."""
    return "0x" + f"{draw.randint(1, 7):03b}".replace("0", "00").replace("1", "ff")


def _text(draw: random.Random) -> str:
    """Filters that scroll lines of small text, each in its own colour, up the picture."""
    size, speed = draw.randint(11, 24), draw.randint(1, 5)
    return ",".join(
        f"drawtext=text={'_'.join(draw.choices(_WORDS, k=16))}:fontsize={size}:"
        f"fontcolor={_colour(draw)}:y=h*{line}/20-n*{speed}"
        for line in range(24)
    )


def _life(draw: random.Random) -> str:
    colours = f"life_color={_colour(draw)}:death_color={_colour(draw)}"
    return f"life=s=200x120:seed={draw.randrange(1 << 30)}:{colours}"


_Filters = Callable[[random.Random], str]
_PICTURES: dict[str, tuple[_Filters | None, _Filters]] = {
    "real": (None, lambda draw: "null"),
    "noise": (None, lambda draw: f"noise=alls={draw.randint(15, 60)}:allf=t"),
    "text": (lambda draw: f"color={draw.choice(['black', 'white', 'navy'])}", _text),
    "vivid": (None, lambda draw: f"eq=saturation=3:contrast={draw.uniform(1, 2):.2f},unsharp"),
    "pattern": (lambda draw: "testsrc2=640x360", lambda draw: f"hue=h={draw.randrange(360)}"),
    "captions": (None, _text),
    "dark": (None, lambda draw: f"eq=brightness=-0.3,noise=alls={draw.randint(5, 20)}:allf=t"),
    "life": (_life, lambda draw: "null"),
}
"""A source for lavfi, or None for a shot of real footage, and the filters that follow it."""


def hard_clips(which: str, count: int) -> list[Path]:
    """The first clips of a set, encoded once. The first 56 pair every picture and encoding."""
    return [_clip(which, number) for number in range(count)]


def _clip(which: str, number: int) -> Path:
    draw = random.Random(f"{which} {number}")
    picture = list(_PICTURES)[number % len(_PICTURES)]
    encoding = list(_ENCODINGS)[number % len(_ENCODINGS)]
    (lavfi, filters), size = _PICTURES[picture], draw.choice(_SIZES)
    if lavfi:
        source, first = lavfi(draw), 0
    else:
        shot, start, stop = draw.choice(single_shots())
        source, first = str(shot), draw.randint(start, max(start, min(stop - FRAMES, start + 30)))
    options = (
        f"-vf trim=start_frame={first},setpts=N/25/TB,scale=s={size},setsar=1,{filters(draw)} "
        f"-r 25 -frames:v {FRAMES} -an -threads 1 -pix_fmt yuv420p {_ENCODINGS[encoding](draw)}"
    )
    path = CACHE / "hard" / which / f"{number:02}-{picture}-{encoding}-{size}.mp4"
    return _made(path, partial(Path, source), options, before="-f lavfi" if lavfi else "")
