"""The URLs in a manifest's rows: their hosts, and the secrets in them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from raydecode.manifest.schema import conform, is_text, plain
from raydecode.manifest.values import parse_descriptors, resolve_uris
from raydecode.storage.urls import MOST_WITNESSES, WEB, host_of, is_local, protocol_of

if TYPE_CHECKING:
    from raydecode.manifest.manifest import Manifest, Shard

_URL = r"^\s*([a-z]+::)*[A-Za-z][A-Za-z0-9+.-]+://"
_MAY_HAVE_SECRET = _URL + r"[^?@]*[?@]"
_HOST = r"^(?P<host>[^/]*//[^/?#]*)"


def may_have_secrets(table: pa.Table) -> bool:
    return any(_suspects(table))


def cleaned_columns(table: pa.Table, clean: Callable[[str], str]) -> dict[str, pa.Array]:
    """The text columns in which ``clean`` changes a URL, with those changes."""
    changed = {}
    for name, texts, is_suspect in _suspects(table):
        suspects = texts.filter(is_suspect).dictionary_encode()
        before = suspects.dictionary.to_pylist()
        if (after := [clean(url) for url in before]) != before:
            urls = pa.array(after, texts.type).take(suspects.indices)
            changed[name] = pc.replace_with_mask(texts, is_suspect, urls)
    return changed


def _suspects(table: pa.Table) -> Iterator[tuple[str, pa.Array, pa.Array]]:
    """Each text column that has URLs with a query or an @, and which of its cells those are."""
    for field, column in zip(table.schema, table.columns, strict=True):
        kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        if is_text(kind) and column.null_count < len(column):
            found = [pc.match_substring_regex(plain(c), _MAY_HAVE_SECRET) for c in column.chunks]
            if any(each.true_count for each in found):
                yield field.name, plain(column), pa.concat_arrays(found).fill_null(False)


def with_columns(table: pa.Table, columns: dict[str, pa.Array]) -> pa.Table:
    for name, column in columns.items():
        at = table.schema.get_field_index(name)
        table = table.set_column(at, table.field(at).with_type(column.type), column)
    return table


def sample_urls(manifest: Manifest) -> list[str]:
    """A video's URL on each of the commonest hosts and buckets.

    Only the first, the middle and the last shard are read, so that this is quick at any size.
    """
    shards, counts, urls = manifest.shards, Counter[str](), dict[str, str]()
    for at in sorted({0, len(shards) // 2, len(shards) - 1}) if shards else ():
        for found in _urls_in(shards[at]):
            starts = pc.extract_regex(found, _HOST).field("host")
            distinct, tally = starts.value_counts().flatten()
            firsts = found.take(pc.index_in(distinct, starts))
            for url, count in zip(firsts.to_pylist(), tally.to_pylist(), strict=True):
                if not is_local(url):
                    urls.setdefault(host_of(url), url)
                    counts[host_of(url)] += count
    return [urls[host] for host, _ in counts.most_common(MOST_WITNESSES)]


def witnesses_of(manifest: Manifest) -> tuple[str, ...]:
    """As `storage.hosts` explains them. Only a job that reads from the web has a use for any."""
    urls = manifest.sample_urls
    return tuple(urls) if any(protocol_of(url) in WEB for url in urls) else ()


def _urls_in(shard: Shard) -> Iterator[pa.Array]:
    roles, schema = shard.layout.roles, shard.layout.schema
    if (name := roles.get("descriptor") or roles.get("uri")) is None:
        yield pa.array([] if is_local(shard.base) else [shard.base], pa.string())
        return
    for table in shard.piece.tables([name]):
        cells = plain(conform(table, pa.schema([schema.field(name)]), shard.piece.file)[0])
        uris = parse_descriptors(cells).uri if "descriptor" in roles else cells.cast(pa.string())
        if not (shard.layout.listed or is_local(shard.base)):
            uris = resolve_uris(uris, shard.base)
        if len(urls := uris.filter(pc.match_substring_regex(uris, _URL))):
            yield pc.utf8_trim_whitespace(urls)
