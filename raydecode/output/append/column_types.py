"""The types that a folder's columns take under append. All parts need one, and no value changes."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import pyarrow as pa

from raydecode.errors import ManifestError, RunError
from raydecode.manifest import Manifest
from raydecode.manifest.discover import classify
from raydecode.manifest.formats.csv import Csv
from raydecode.manifest.formats.tar import Tar
from raydecode.manifest.schema import conform, is_text, unify

Tables = Callable[[], Iterable[pa.Table]]


def is_from_text(manifest: Manifest) -> bool:
    """Whether its integers were text, which they print as again. ``1.10`` and ``TRUE`` don't."""
    file = manifest.shards[0].piece.file
    return bool(file and any(isinstance(each, Csv | Tar) for each in classify(file)[1]))


def comparable(column: pa.ChunkedArray, from_text: bool) -> list[Any]:
    """A column's values, in a form that is equal in any two types that both hold them."""
    if from_text and pa.types.is_integer(column.type):
        column = column.cast(pa.string())
    values = list(map(_plain, column.to_pylist()))
    return [str(v) if type(v) is int else v for v in values] if from_text else values


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(value[name]) for name in sorted(value) if value[name] is not None}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, bool) or (isinstance(value, float) and math.isnan(value)):
        return (repr(value),)  # True equals 1, and NaN doesn't equal itself.
    return int(value) if isinstance(value, float) and value.is_integer() else value


def widened(stored: pa.Schema, manifest: Manifest, kept: Tables, where: object) -> pa.Schema:
    """The folder's columns, in types that hold the manifest's values and the ``kept`` rows'."""

    def given() -> Iterable[pa.Table]:
        return (table for shard in manifest.shards for table in shard.read())

    fields = []
    for old in stored:
        new = manifest.schema.field(old.name)
        choices = [old, new]
        if old.type != new.type:
            with suppress(ManifestError):
                both = unify((None, pa.schema([each])) for each in choices).field(0)
                choices = [*(each for each in choices if each.type == both.type), both, *choices]
            from_text = is_from_text(manifest)
            fitting = (
                field
                for field in choices
                if all(_holds(field, rows, from_text) for side in (kept, given) for rows in side())
            )
            if (old := next(fitting, None)) is None:
                raise RunError(
                    f"append can't store the new values of {new.name!r}: it is "
                    f"{stored.field(new.name).type} in {where} and {new.type} in the manifest, and "
                    "no type holds the values of both unchanged. Give it the folder's type, as "
                    "Parquet can, or list the folder's rows in the manifest too"
                )
        fields.append(old)
    return pa.schema(fields)


def _holds(field: pa.Field, rows: pa.Table, from_text: bool) -> bool:
    column = rows[field.name]
    if column.type == field.type:
        return True
    try:
        (cast,) = conform(rows, pa.schema([field]), None)
    except ManifestError:
        return False
    as_text = from_text and pa.types.is_integer(column.type) and is_text(field.type)
    return comparable(column, as_text) == comparable(cast, as_text)


def in_types(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """A row table, with the user's columns in the schema's order and types."""
    others = rows.drop_columns(schema.names)
    columns = [*conform(rows, schema, "to append"), *others.columns]
    return pa.table(columns, schema=pa.schema([*schema, *others.schema], rows.schema.metadata))
