"""Splits a large video's samples into shares, at keyframes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from raydecode.indexes import entries
from raydecode.manifest.rows import with_samples
from raydecode.pipeline.units import Unit
from raydecode.reader.opener import Opener
from raydecode.reader.recipe import Recipe
from raydecode.reader.requests import requests_of
from raydecode.reader.samples import Samples
from raydecode.reader.selection import select
from raydecode.stats import Stats, take_counts
from raydecode.video.backends import BackendName
from raydecode.video.index import Ints, VideoIndex

SHARE_SECONDS = 1.0
"""About how long a share should take, by the rough costs below."""
_SECONDS_PER_PICTURE = 2e-4
_SECONDS_PER_PIXEL = 1.5e-9


@dataclass(frozen=True)
class Split:
    entry: bytes
    shares: list[pa.Table]
    stats: Stats
    """What indexing the video took."""


class Splitter:
    """Indexes a unit's one video, and yields its `Split`."""

    def __init__(self, recipe: Recipe, backend: BackendName, most_shares: int) -> None:
        self._most_shares = most_shares
        self._recipe = recipe
        self._opener = Opener(recipe.options.model_copy(update={"device": "cpu"}), backend)

    def __call__(self, unit: Unit) -> Iterator[Split]:
        rows, epoch, track = unit.table, unit.epoch, self._recipe.tracks[0]
        (requests,) = requests_of(rows, track)
        pin = self._recipe.content_versions.get(requests.video.uri)
        video = self._opener.take(requests.video, requests.size, pin)
        try:
            found = entries.entry_of(requests.video, video)
            entry = entries.pack(found | {"file_version": video.source.content_version})
            loss = video.index.survey.loss
            samples = select(self._recipe, track, requests, video.timeline, loss, epoch).samples
        finally:
            video.close()
        cuts = cuts_for(video.index, samples.frames, self._most_shares)
        shares = shares_of(rows, samples, cuts, self._recipe.wants_frames)
        yield Split(entry, shares, take_counts(self._opener.stats))


def cuts_for(index: VideoIndex, frames: Ints, most: int) -> Ints:
    """The keyframes at which later shares start."""
    wanted, keys = np.unique(frames), np.union1d(0, index.keyframes)
    if not len(wanted):
        return wanted
    own_key = keys[np.searchsorted(keys, wanted, side="right") - 1]
    packets = np.minimum(np.diff(wanted, prepend=-1), wanted - own_key + 1)
    height, width = index.survey.picture_size
    seconds = np.cumsum(packets + 1) * (_SECONDS_PER_PICTURE + _SECONDS_PER_PIXEL * height * width)
    count = min(math.ceil(seconds[-1] / SHARE_SECONDS), most)
    cuts = np.unique(own_key[np.searchsorted(seconds, seconds[-1] * np.arange(1, count) / count)])
    later: Ints = cuts[cuts > own_key[0]]
    return later


def shares_of(rows: pa.Table, samples: Samples, cuts: Ints, one_each: bool) -> list[pa.Table]:
    """Row tables that between them ask for each sample once, and for each row's failures."""
    samples = samples[np.lexsort((samples.index, samples.row))]
    share = np.searchsorted(cuts, samples.frames.min(axis=1), side="right")
    # A row's samples stay in order, so that each share has one range of them.
    step = len(cuts) + 1
    place = np.maximum.accumulate(samples.row * step + share)
    firsts = np.flatnonzero(np.diff(place, prepend=-1))
    row, share, start = samples.row[firsts], place[firsts] % step, samples.index[firsts]
    is_first, is_last = np.diff(row, prepend=-1) != 0, np.diff(row, append=-1) != 0
    stop = np.roll(start, -1)
    start[is_first] = 0

    barren = np.setdiff1d(np.arange(len(rows)), row)
    row = np.concatenate([row, barren])
    share, start, stop = (np.pad(each, (0, len(barren))) for each in (share, start, stop))
    is_first, is_last = (
        np.pad(each, (0, len(barren)), constant_values=True) for each in (is_first, is_last)
    )
    table = rows.take(row)
    if not one_each:
        table = with_samples(
            table, pa.array(start, mask=is_first & is_last), pa.array(stop, mask=is_last)
        )
    return [table.take(np.flatnonzero(share == number)) for number in np.unique(share)]
