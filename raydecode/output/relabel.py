"""Brings samples that are already written into line with their unit's rows, after an append."""

import pyarrow as pa
import pyarrow.compute as pc

from raydecode.manifest.rows import ROW_ID
from raydecode.reader import budget
from raydecode.reader.columns.base import FramePosition
from raydecode.reader.spec import JobSpec


def copied_columns(spec: JobSpec) -> list[str]:
    """The output's columns that are copies of the manifest's, and ``row_id``."""
    is_replaced = any(isinstance(c, FramePosition) and c.replaces_index for c in spec.columns)
    return [name for name in spec.columns[0].names if not (is_replaced and name == "frame_index")]


def relabelled(samples: pa.Table, rows: pa.Table) -> pa.Table:
    """The samples whose ``row_id`` is among ``rows``, with those rows' columns."""
    places = pc.index_in(samples[ROW_ID], rows[ROW_ID].combine_chunks())
    samples = samples.filter(places.is_valid())
    columns = budget.taken(rows, places.drop_null().to_numpy()) if len(samples) else ()
    for field, column in zip(rows.schema, columns, strict=False):
        at = samples.schema.get_field_index(field.name)
        field = pa.field(field.name, column.type, metadata=field.metadata)
        samples = samples.set_column(at, field, column)
    return samples
