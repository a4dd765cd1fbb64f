"""Takes the secrets out of a table's URLs, by the rule of `raydecode.storage.secrets`."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from raydecode.manifest.rows import URI
from raydecode.manifest.schema import is_text, plain
from raydecode.manifest.values import parse_descriptors
from raydecode.storage.secrets import redact, secrets_in, without_secrets

Clean = Callable[[pa.Array], pa.Array]
"""Gives an array of the same type, and the very same array if it has nothing to change."""

# A cell that is one URL, or a path with a query. A URL inside a sentence is the user's text.
_MAY_HAVE_SECRET = (
    r"^\s*([a-z]+::)*[A-Za-z][A-Za-z0-9+.-]+://[^?@]*([?@#;]|%3[Ff]|eyJ)"
    r"|^\s*([^?:\s]*|[^?:\n]*\.\w+)(\?|%3[Ff])[^\s=]+(=|%3[Dd])\S*\s*$"
)
_SHORTEST_SECRET = 8
"""A shorter cell may equal a secret by chance."""


def stored_rows(rows: pa.Table) -> pa.Table:
    """A row table as it may be stored. Its schema stays as it is."""
    return with_columns(rows, columns_without_secrets(rows))


def may_have_secrets(table: pa.Table) -> bool:
    """Whether any text column has a URL with more than a host and a path."""
    chunks = (plain(chunk) for column in table.columns for chunk in column.chunks)
    return any(is_text(chunk.type) and _suspects(chunk).true_count for chunk in chunks)


def columns_without_secrets(rows: pa.Table) -> dict[str, pa.ChunkedArray]:
    """The columns that have secrets, without them.

    A cell that is nothing but a secret of its video's URL, as a template puts there, is emptied.
    """
    uris = rows[URI].unique() if URI in rows.schema.names else pa.array([], pa.string())
    urls = uris.filter(_suspects(uris)).to_pylist()
    signed = {url: stored for url in urls if (stored := without_secrets(url)) != url}
    secrets = {each for url in signed for each in secrets_in(url) if len(each) >= _SHORTEST_SECRET}

    def clean(values: pa.Array) -> pa.Array:
        if signed and values.type in (pa.binary(), pa.large_binary()):
            return _descriptors(values)
        values = replaced_urls(lambda url: signed.get(url) or _cell(url), values)
        if secrets and is_text(values.type):
            is_secret = pc.is_in(values, pa.array(secrets, values.type))
            if is_secret.true_count:
                return pc.if_else(is_secret, pa.scalar("", values.type), values)
        return values

    return changed_columns(rows, partial(at_any_depth, clean))


def changed_columns(table: pa.Table, clean: Clean) -> dict[str, pa.ChunkedArray]:
    changed = {}
    for name, column in zip(table.schema.names, table.columns, strict=True):
        before = column.chunks
        after = [clean(chunk) for chunk in before]
        if any(new is not old for new, old in zip(after, before, strict=True)):
            changed[name] = pa.chunked_array(after, column.type)
    return changed


def with_columns(table: pa.Table, columns: Mapping[str, pa.Array | pa.ChunkedArray]) -> pa.Table:
    for name, column in columns.items():
        at = table.schema.get_field_index(name)
        table = table.set_column(at, table.field(at).with_type(column.type), column)
    return table


def replaced_urls(replace: Callable[[str], str], values: pa.Array) -> pa.Array:
    """A `Clean` that calls ``replace`` once for each distinct URL that may have a secret."""
    if not is_text(values.type) or not (is_suspect := _suspects(values)).true_count:
        return values
    suspects = values.filter(is_suspect).dictionary_encode()
    before = suspects.dictionary.to_pylist()
    if (after := [replace(url) for url in before]) == before:
        return values
    urls = pa.array(after, values.type).take(suspects.indices)
    return pc.replace_with_mask(values, is_suspect, urls)


def at_any_depth(clean: Clean, values: pa.Array) -> pa.Array:
    """Cleans an array, or the entries, items or fields inside it."""
    kind = values.type
    if pa.types.is_dictionary(kind):  # Entries that no row uses are stored too.
        if (entries := clean(before := values.dictionary)) is before:
            return values
        distinct = entries.dictionary_encode()
        indices = distinct.indices.take(values.indices).cast(kind.index_type)
        return pa.DictionaryArray.from_arrays(indices, distinct.dictionary, ordered=kind.ordered)
    if not (inner := list(_children(values))):
        return clean(values)
    cleaned = [at_any_depth(clean, each) for each in inner]
    if all(new is old for new, old in zip(cleaned, inner, strict=True)):
        return values
    if pa.types.is_struct(kind):
        return pa.StructArray.from_arrays(cleaned, fields=list(kind), mask=values.is_null())
    buffers = values.buffers()[: kind.num_buffers]
    return pa.Array.from_buffers(kind, len(values), buffers, -1, values.offset, cleaned)


def _cell(text: str) -> str:
    """Words that follow a URL are no part of its last parameter."""
    has_words = len(text.partition("?")[2].split()) > 1
    return redact(text) if has_words else without_secrets(text)


def _children(values: pa.Array) -> Iterator[pa.Array]:
    if isinstance(values, pa.StructArray):
        yield from map(values.field, range(values.type.num_fields))
    elif isinstance(values, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        yield values.values


def _suspects(texts: pa.Array) -> pa.Array:
    return pc.match_substring_regex(texts, _MAY_HAVE_SECRET).fill_null(False)


def _descriptors(cells: pa.Array) -> pa.Array:
    """Paimon's descriptors, each of which has its URL inside, after the URL's length."""

    def packed(url: str) -> bytes:
        return len(data := url.encode()).to_bytes(4, "little") + data

    before = parse_descriptors(cells).uri.to_pylist()
    if all(without_secrets(uri) == uri for uri in filter(None, set(before))):
        return cells
    pairs = zip(cells.to_pylist(), before, strict=True)
    after = [
        cell.replace(packed(uri), packed(without_secrets(uri))) if uri else cell
        for cell, uri in pairs
    ]
    return pa.array(after, cells.type)
