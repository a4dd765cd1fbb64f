"""One schema for files whose columns differ a little."""

from __future__ import annotations

from collections.abc import Iterable

import pyarrow as pa

from raydecode.errors import ManifestError


def unify(schemas: Iterable[tuple[object, pa.Schema]], *, or_text: bool = False) -> pa.Schema:
    """Every column of every source, in a type that holds all of its values.

    With ``or_text``, a column of plain values that have no such type becomes text.
    """
    types: dict[str, pa.DataType] = {}
    origins: dict[str, object] = {}
    for source, schema in schemas:
        for name, kind in zip(schema.names, schema.types, strict=True):
            known = types.setdefault(name, kind)
            if name not in origins or pa.types.is_null(known):
                origins[name] = source
            if known == kind:
                continue
            common = _common(known, kind)
            if common is None and or_text and not any(map(pa.types.is_nested, (known, kind))):
                common = pa.string()
            if common is None:
                raise ManifestError(
                    f"column {name!r} is {known} in {origins[name]} but {kind} in {source}; "
                    "give it one type throughout"
                )
            types[name] = common
    return pa.schema(types.items())


def _common(*kinds: pa.DataType) -> pa.DataType | None:
    decoded = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in kinds]
    for candidates in (kinds, decoded):
        schemas = [pa.schema([("column", kind)]) for kind in candidates]
        try:
            return pa.unify_schemas(schemas, promote_options="permissive").types[0]
        except pa.ArrowException:
            continue
    return None


def conform(table: pa.Table, schema: pa.Schema, source: object) -> list[pa.ChunkedArray]:
    """The table's columns as the schema has them, with nulls for those that it lacks."""
    present = dict(zip(table.schema.names, table.columns, strict=True))
    columns = []
    for name, kind in zip(schema.names, schema.types, strict=True):
        column = present.get(name)
        if column is None or (column.type != kind and column.null_count == len(column)):
            column = pa.chunked_array([pa.nulls(len(table), kind)])
        elif column.type != kind:
            try:
                column = column.cast(kind)
            except pa.ArrowException as error:
                raise ManifestError(
                    f"{source}: column {name!r} doesn't fit {kind}, its type in the rest of the "
                    f"manifest: {error}"
                ) from None
        columns.append(column)
    return columns


def without_views(kind: pa.DataType) -> pa.DataType:
    """The type with the same values from which Arrow can take rows."""
    if pa.types.is_string_view(kind):
        return pa.large_string()
    if pa.types.is_binary_view(kind):
        return pa.large_binary()
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(without_views(field.type)) for field in kind])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        item = kind.value_field.with_type(without_views(kind.value_type))
        if pa.types.is_fixed_size_list(kind):
            return pa.list_(item, kind.list_size)
        return pa.list_(item) if pa.types.is_list(kind) else pa.large_list(item)
    return kind
