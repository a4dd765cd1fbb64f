"""The ledger, ``_written/``: lists of the files that an extraction has put in its folder.

A file is listed before it is written, so what a killed attempt leaves is known too. Only a listed
file that is still as it was written is ever deleted or replaced. Writers add a list each; the end
of a run merges them into one.
"""

import hashlib
import io
import posixpath
import re
import shutil
import uuid
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc

from raydecode.errors import logger
from raydecode.reader.columns.optional import MEDIA
from raydecode.storage import versioned
from raydecode.storage.folder import Folder, crc32_of

WRITTEN, EDITED = "_written", "_edited"
UNKNOWN_SIZE = -1
_LIST = re.compile(rf"{WRITTEN}/[0-9a-f]{{32}}\.parquet")
_SCHEMA = pa.schema(
    {
        "name": pa.large_string(),
        "size": pa.int64(),
        # An edit may well leave the size as it was.
        "crc32": pa.uint32(),
        # Of the attempt that wrote it. Null once a finished run has kept the file.
        "unit": pa.string(),
        "attempt": pa.int64(),
        # Of a file that each run writes anew, and whether it holds something of the user's too.
        "digest": pa.string(),
        "is_shared": pa.bool_(),
    }
)


def entries(sizes: Mapping[str, int], crcs: Mapping[str, int] = {}, **shared: Any) -> pa.Table:
    """Rows for these files, with the other fields of the schema as given."""
    others = (pa.repeat(pa.scalar(shared.get(f.name), f.type), len(sizes)) for f in [*_SCHEMA][3:])
    own = list(sizes), list(sizes.values()), list(map(crcs.get, sizes))
    return pa.table([*own, *others], schema=_SCHEMA)


def add(folder: Folder, table: pa.Table) -> str:
    """Writes a list of `entries`, and gives its name."""
    name = f"{WRITTEN}/{uuid.uuid4().hex}.parquet"
    folder.write(name, versioned.to_parquet(table, versioned.RUN_FORMAT))
    return name


def announce(
    folder: Folder, unit: str, attempt: int, sizes: Mapping[str, int], crcs: Mapping[str, int] = {}
) -> None:
    """Lists files that an attempt is about to write."""
    add(folder, entries(sizes, crcs, unit=unit, attempt=attempt))


def exists(folder: Folder) -> bool:
    return any(map(_LIST.fullmatch, folder.sizes(WRITTEN)))


class Ledger:
    """All the lists, as they were when it was made."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        names = list(filter(_LIST.fullmatch, folder.sizes(WRITTEN)))
        found = dict(zip(names, folder.each(self._read, names), strict=True))
        self._lists = {name: table for name, table in found.items() if table is not None}

    def _read(self, name: str) -> pa.Table | None:
        with suppress(versioned.Damaged, ValueError):
            data = self.folder.read(name)
            return versioned.from_parquet(data, name, _SCHEMA.names).cast(_SCHEMA)
        return None

    @property
    def _table(self) -> pa.Table:
        return pa.concat_tables([_SCHEMA.empty_table(), *self._lists.values()])

    @property
    def sizes(self) -> dict[str, int]:
        table = self._table
        return dict(zip(table["name"].to_pylist(), table["size"].to_pylist(), strict=True))

    @property
    def last_attempts(self) -> dict[str, int]:
        """By unit, the last that has listed a file since a run last finished."""
        table = self._table.filter(pc.field("unit").is_valid())
        found = table.group_by("unit").aggregate([("attempt", "max")])
        return dict(zip(found["unit"].to_pylist(), found["attempt_max"].to_pylist(), strict=True))

    def is_edited(self, name: str, *, unless_shared: bool = False) -> bool:
        """Whether a file that `rewrite` makes is there, and holds anything of the user's.

        With ``unless_shared``, what was carried over into it when it was last written is no edit.
        """
        digest = _digest_of(self.folder, name)
        table = self._table.filter(pc.field("name") == name).to_pylist()
        found = [each["is_shared"] for each in table if each["digest"] == digest]
        return digest is not None and not (found and (unless_shared or not any(found)))

    def rewrite(self, name: str, content: bytes | IO[bytes], *, is_shared: bool = False) -> None:
        """Lists and writes a file that each run writes anew."""
        file = io.BytesIO(content) if isinstance(content, bytes) else content
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
        table = entries({name: file.seek(0, io.SEEK_END)}, digest=digest, is_shared=is_shared)
        self._lists[add(self.folder, table)] = table
        _copy(file, self.folder, name)

    def sweep(self, live: Mapping[str, int], attempts: Mapping[str, int]) -> None:
        """Deletes the attempts' files that aren't ``live``, and merges the lists.

        A file of a later attempt than its unit's in ``attempts`` stays, as another run may be about
        to commit it. ``live`` has the sizes to list where the ledger lacks a file.
        """
        table = self._table
        places = pc.index_in(table["unit"], pa.array(list(attempts), pa.string()))
        done = pa.array(list(attempts.values()), pa.int64()).take(places)
        is_later = pc.greater(table["attempt"], done).fill_null(False)
        later, table = table.filter(is_later), table.filter(pc.invert(is_later))
        rewritten = table.filter(pc.field("digest").is_valid())
        table = table.filter(pc.field("digest").is_null())
        kept = table.filter(_named(live))
        self._delete(table.filter(~_named([*live, *later["name"].to_pylist()])))

        listed = set(kept["name"].to_pylist())
        unlisted = entries({name: size for name, size in live.items() if name not in listed})
        now = {name: _digest_of(self.folder, name) for name in set(rewritten["name"].to_pylist())}
        is_current = [now[each["name"]] == each["digest"] for each in rewritten.to_pylist()]
        current = rewritten.filter(pa.array(is_current, pa.bool_()))
        self._merge([_settled(pa.concat_tables([kept, unlisted, current])), later])

    def restart(self, units: Collection[str]) -> None:
        """Counts these units' files as of no attempt, since their attempts begin again."""
        table, is_restarted = self._table, pc.field("unit").isin(pa.array(list(units), pa.string()))
        self._merge([_settled(table.filter(is_restarted)), table.filter(~is_restarted)])

    def clear(self) -> None:
        """Deletes every file that is as it was written, and then the lists."""
        table = self._table
        self._delete(table.filter(pc.field("digest").is_null()))
        rewritten = set(table.filter(pc.field("digest").is_valid())["name"].to_pylist())
        there = rewritten & sizes_around(self.folder, rewritten).keys()
        self.folder.delete(name for name in there if not self.is_edited(name))
        self.folder.delete(self._lists)

    def _delete(self, table: pa.Table) -> None:
        """An edited image stays. Any other would be read as a part, so it moves."""
        names = table["name"].to_pylist()
        sizes = set(zip(names, table["size"].to_pylist(), strict=True))
        crcs = set(zip(names, table["crc32"].to_pylist(), strict=True))
        found = sizes_around(self.folder, names)

        def delete(name: str) -> None:
            is_ours = (name, found[name]) in sizes and (
                (name, None) in crcs or (name, _crc_of(self.folder, name)) in crcs
            )
            if not is_ours:
                if name.startswith(f"{MEDIA}/"):
                    return
                keep_copy(self.folder, name)
            self.folder.delete([name])

        self.folder.each(delete, there := sorted(found.keys() & names))
        if any(name.startswith(f"{MEDIA}/") for name in there):
            self.folder.prune(MEDIA)

    def _merge(self, tables: list[pa.Table]) -> None:
        table, old = pa.concat_tables(tables), list(self._lists)
        self._lists = {add(self.folder, table): table}
        self.folder.delete(old)


def delete_committed(folder: Folder, names: Iterable[str], crcs: Mapping[str, int]) -> None:
    """Deletes parts and error files. One whose CRC-32 differs from ``crcs`` is copied first."""
    for name in names:
        if name in crcs and _crc_of(folder, name) not in (None, crcs[name]):
            keep_copy(folder, name)
        folder.delete([name])


def keep_copy(folder: Folder, name: str) -> None:
    """Copies a file that the user has changed to ``_edited/``, before it is replaced."""
    copy = f"{EDITED}/{str(_digest_of(folder, name))[:8]}-{posixpath.basename(name)}"
    with folder.open(name) as file:
        _copy(file, folder, copy)
    logger.warning("%s/%s is not as raydecode wrote it; that version is now %s", folder, name, copy)


def sizes_around(folder: Folder, names: Iterable[str]) -> dict[str, int]:
    """Of the files in those of the folder's own subfolders that ``names`` lie in."""
    sizes: dict[str, int] = {}
    for inside in {name.partition("/")[0] if "/" in name else "" for name in names} - {".", ".."}:
        sizes |= folder.files_under(MEDIA) if inside == MEDIA else folder.sizes(inside)
    return sizes


def _named(names: Iterable[str]) -> pc.Expression:
    return pc.field("name").isin(pa.array(list(names), pa.large_string()))


def _settled(table: pa.Table) -> pa.Table:
    """Without their attempts, and so without repeats."""
    names = ["name", "size", "crc32", "digest", "is_shared"]
    table = table.group_by(names, use_threads=False).aggregate([])
    columns = (table[f.name] if f.name in names else pa.nulls(len(table), f.type) for f in _SCHEMA)
    return pa.table(list(columns), schema=_SCHEMA)


def _crc_of(folder: Folder, name: str) -> int | None:
    with suppress(FileNotFoundError), folder.open(name) as file:
        return crc32_of(file)
    return None


def _digest_of(folder: Folder, name: str) -> str | None:
    with suppress(FileNotFoundError), folder.open(name) as file:
        digest = hashlib.sha256()
        while block := file.read(8 << 20):
            digest.update(block)
        return digest.hexdigest()
    return None


def _copy(file: IO[bytes], folder: Folder, name: str) -> None:
    file.seek(0)
    with folder.draft() as draft:
        shutil.copyfileobj(file, draft.sink, 8 << 20)
        draft.publish(name)
