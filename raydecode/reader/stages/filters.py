"""The stage that drops samples by their measures, and the filters that ``drop`` can name."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from raydecode.options.models import FrameOptions
from raydecode.reader.samples import Batch
from raydecode.reader.stages.measure import Filter, Tally, series_of
from raydecode.reader.stages.stage import Events, VideoReading, map_batches


class Black(Filter):
    measure, usual_threshold = "brightness", 16


class Blurred(Filter):
    measure, usual_threshold = "sharpness", 15


class Duplicate(Filter):
    """Drops a sample whose hashes differ from the last kept one's in at most so many bits."""

    measure, usual_threshold = "phash", 4
    _kept: list[int] | None = None

    def drops(self, tally: Tally) -> bool:
        if self._kept is not None:
            pairs = zip(self._kept, tally.hashes, strict=True)
            if max((one ^ other).bit_count() for one, other in pairs) <= self.threshold:
                return True
        self._kept = tally.hashes
        return False


FILTERS: dict[str, type[Filter]] = {"black": Black, "blurred": Blurred, "duplicate": Duplicate}
"""In the order in which they are asked. `Duplicate` is last, as it remembers what it keeps."""


def drop(events: Events, reading: VideoReading) -> Events:
    """Marks each sample that a filter drops with that filter's name. It follows `measure`."""
    thresholds: dict[Any, float | None] = reading.options.drop or {}
    filters: dict[tuple[int, int], dict[str, Filter]] = {}

    def reason(series: tuple[int, int], tally: Tally) -> str | None:
        if series not in filters:
            filters[series] = {n: FILTERS[n](thresholds[n]) for n in FILTERS if n in thresholds}
        return next((name for name, each in filters[series].items() if each.drops(tally)), None)

    def filtered(batch: Batch) -> Iterator[Batch]:
        values = dict(batch.values)
        reasons = [*map(reason, series_of(batch, reading.options.views), values.pop("tally"))]
        return replace(batch, values=values).by_reason(reasons)

    return map_batches(filtered, events)


def measures_of(options: FrameOptions) -> frozenset[str]:
    """The measures that a job takes: those that it gives, and those that its filters go by."""
    return frozenset([*(options.measure or ()), *(FILTERS[n].measure for n in options.drop or ())])
