"""A user's samplers and transforms. Stored folders hold their names: don't rename or move any."""

import dataclasses

import torch


def three_at_random(timeline, rng):
    return (rng.random(3) * timeline.num_frames).astype(int)


def from_the_timeline(timeline, rng):
    middle = timeline.frames_at((timeline.start + timeline.end) / 2)
    return [timeline.num_frames - 1, int(middle), *timeline.keyframes[:1]]


def nothing_after_the_start(timeline, rng):
    return [] if timeline.first_frame else [1]


class Pairs:
    clip_length = 2

    def __init__(self, gap):
        self.gap = gap

    def __call__(self, timeline, rng):
        return [[0, self.gap], [timeline.num_frames - 1, timeline.num_frames]]


def channel_sums(frames, rows):
    return frames.sum(dim=(1, 2)) + torch.tensor(rows["label"].to_pylist())[:, None]


def as_floats(frames, rows):
    return frames.movedim(-1, -3).float() / 256


def adjust(frames, rows, gain=1, table=None):
    return frames * gain


def adjust_by(gain, note):
    def adjusted(frames, rows):
        return adjust(frames, rows, gain, note)

    return adjusted


class Adjust:
    def __init__(self, **fields):
        vars(self).update(fields)

    def __call__(self, frames, rows):
        return frames

    def method(self, frames, rows):
        return frames


class SlottedAdjust:
    __slots__ = ("gain",)

    def __init__(self, gain):
        self.gain = gain

    def __call__(self, frames, rows):
        return frames * self.gain


@dataclasses.dataclass(frozen=True)
class Normalize:
    mean: tuple = (0.5, 0.4)

    def __call__(self, frames, rows):
        return frames
