"""The hosts of the URLs in a manifest's rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from raydecode.manifest.schema import conform, plain
from raydecode.manifest.values import parse_descriptors, resolve_uris
from raydecode.storage.urls import MOST_WITNESSES, host_of, is_local

if TYPE_CHECKING:
    from raydecode.manifest.manifest import Manifest, Shard

_URL = r"^\s*([a-z]+::)*[A-Za-z][A-Za-z0-9+.-]+://"
_HOST = r"^(?P<host>[^/]*//[^/?#]*)"


def sample_urls(manifest: Manifest, *, of_every_shard: bool = False) -> list[str]:
    """A video's URL on each of the commonest hosts and buckets.

    By default only the first, the middle and the last shard are read, which is quick at any size.
    """
    shards, counts, urls = manifest.shards, Counter[str](), dict[str, str]()
    some = sorted({0, len(shards) // 2, len(shards) - 1})
    for at in range(len(shards)) if of_every_shard or not shards else some:
        for found in _urls_in(shards[at]):
            starts = pc.extract_regex(found, _HOST).field("host")
            distinct, tally = starts.value_counts().flatten()
            firsts = found.take(pc.index_in(distinct, starts))
            for url, count in zip(firsts.to_pylist(), tally.to_pylist(), strict=True):
                if not is_local(url):
                    urls.setdefault(host_of(url), url)
                    counts[host_of(url)] += count
    return [urls[host] for host, _ in counts.most_common(MOST_WITNESSES)]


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
