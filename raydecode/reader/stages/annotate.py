"""The stage that adds each sample's affine, and moves its row's boxes and points by that."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from raydecode.errors import VideoError
from raydecode.reader import boxes
from raydecode.reader.columns.geometry import Annotations
from raydecode.reader.samples import Batch, Outcome, sample_failed
from raydecode.reader.stages.framing import Framing
from raydecode.reader.stages.stage import Events, VideoReading, map_batches


def annotate(events: Events, reading: VideoReading) -> Events:
    """Adds to each batch's values. A sample whose annotations are malformed fails."""
    columns = [column for column in reading.spec.columns if isinstance(column, Annotations)]

    def values_of(framing: Framing, at: int) -> dict[str, Any]:
        placement, source = framing.placement(at), framing.source_shape
        affine = placement.affine(source)
        values: dict[str, Any] = {"source_size": source, "affine": affine}
        for column in columns:
            cell = reading.unit.rows[column.name][int(framing.samples.row[at])].as_py()
            move = partial(
                boxes.moved,
                form=column.form,
                name=column.name,
                affine=affine,
                shape=placement.shape,
            )
            values[column.key] = boxes.each_item(
                boxes.parsed(cell), column.depth, column.name, move
            )
        return values

    def annotated(batch: Batch) -> Iterator[Outcome]:
        samples, found = batch.samples, list[dict[str, Any]]()
        framing = Framing(reading, samples, reading.column.pixels.for_clip(int(samples.length[0])))

        def ending_at(stop: int) -> Iterator[Batch]:
            if found:
                part = batch[stop - len(found) : stop]
                new = {name: [each[name] for each in found] for name in found[0]}
                found.clear()
                yield replace(part, values={**part.values, **new})

        for at in range(len(samples)):
            try:
                found.append(values_of(framing, at))
            except VideoError as error:
                yield from ending_at(at)
                yield sample_failed(samples, at, error.of(reading.name))
        yield from ending_at(len(samples))

    return map_batches(annotated, events)
