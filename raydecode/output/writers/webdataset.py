"""WebDataset shards: tar files in which the members of a sample share a key.

Before each few megabytes of samples lies their table, as an Arrow stream, from which
`read_extracted` gets the columns' exact types. WebDataset readers skip it by its name.
"""

import base64
import io
import json
import math
import re
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import IO, Any

import numpy as np
import pyarrow as pa

from raydecode.manifest.rows import ROW_ID
from raydecode.output import dataset_card
from raydecode.output.writers import Destination, Writer, with_files, with_hex_phash
from raydecode.reader.columns.arrow import SUFFIXES
from raydecode.reader.columns.base import member_name
from raydecode.reader.columns.optional import STORED_AUDIO
from raydecode.storage import versioned
from raydecode.storage.folder import Folder

_TABLE = re.compile(r"__table_\d+__")


class WebDatasetWriter(Writer):
    suffix = ".tar"

    def __init__(self, sink: pa.NativeFile, schema: pa.Schema, destination: Destination):
        self._archive = tarfile.open(fileobj=sink, mode="w")  # noqa: SIM115
        self._pixels = [name for name in destination.pixel_columns if name in schema.names]
        self._suffix, self._tables = SUFFIXES[destination.encoding], 0
        self._has_audio = {"audio", "has_audio"} <= set(schema.names) and schema.field(
            "audio"
        ).type == STORED_AUDIO

    def write(self, table: pa.Table) -> None:
        ids = zip(table[ROW_ID].to_pylist(), table["sample_index"].to_pylist(), strict=True)
        keys = [f"{row_id:09d}-{index:06d}" for row_id, index in ids]
        members: list[dict[str, Any]] = [{} for _ in keys]
        listed = table
        for name in self._pixels:
            names: list[str] = []
            for key, cell, own in zip(keys, table[name], members, strict=True):
                is_clip = isinstance(cell, pa.ListScalar)
                for step, file in enumerate(cell.values if is_clip else [cell]):
                    names.append(f"{key}.{_member(name, step if is_clip else None, self._suffix)}")
                    own[names[-1]] = file.as_buffer()
            listed = with_files(listed, name, lambda _, names=names: pa.array(names, pa.string()))  # type: ignore[misc]
        if self._has_audio:
            names = [f"{key}.audio.npy" for key in keys]
            for name, cell, own in zip(names, table["audio"], members, strict=True):
                np.save(
                    file := io.BytesIO(), cell.values.flatten().to_numpy().reshape(len(cell), -1)
                )
                own[name] = file.getvalue()
            listed = listed.set_column(
                listed.schema.get_field_index("audio"), "audio", pa.array(names)
            )
        metadata = versioned.stamped(listed.schema, versioned.RUN_FORMAT).metadata | {
            b"raydecode.audio": "1" * self._has_audio
        }
        self._add(
            f"__table_{self._tables}__",
            versioned.to_stream(listed.replace_schema_metadata(metadata)),
        )
        self._tables += 1
        rows = (
            with_hex_phash(table)
            .drop_columns(self._pixels + ["audio"] * self._has_audio)
            .to_pylist()
        )
        for key, row, own in zip(keys, rows, members, strict=True):
            own[f"{key}.json"] = json.dumps(_plain(row), ensure_ascii=False, default=str).encode()
            for name, data in own.items():
                self._add(name, data)

    def close(self) -> None:
        self._archive.close()

    def _add(self, name: str, data: bytes | pa.Buffer) -> None:
        member = tarfile.TarInfo(name)
        member.size = len(data)
        self._archive.addfile(member, pa.BufferReader(data))

    @staticmethod
    def names_in(file: IO[bytes], where: str) -> list[str]:
        with suppress(tarfile.TarError), tarfile.open(fileobj=file, mode="r:") as archive:
            if (first := archive.next()) and (table := archive.extractfile(first)):
                return list(versioned.from_stream(table.read()).schema.names)
        raise versioned.Damaged(f"{where} is damaged: it doesn't begin with its table")

    @staticmethod
    def read(
        file: IO[bytes], where: str, columns: Sequence[str] | None, destination: Destination
    ) -> Iterator[pa.Table]:
        try:
            with tarfile.open(fileobj=file, mode="r:") as archive:
                members = {member.name: member for member in archive}

                def contents(name: str) -> bytes:
                    file.seek(members[name].offset_data)
                    return file.read(members[name].size)

                for name in filter(_TABLE.fullmatch, members):
                    table = versioned.from_stream(contents(name))
                    versioned.check_stamp(stamp := table.schema.metadata, where)
                    table = table.select(
                        [n for n in table.schema.names if columns is None or n in columns]
                    )
                    for pixels in filter(
                        table.schema.names.__contains__, destination.pixel_columns
                    ):
                        table = with_files(
                            table,
                            pixels,
                            lambda names: pa.array(
                                map(contents, names.to_pylist()), pa.large_binary()
                            ),
                        )
                    if stamp[b"raydecode.audio"] and "audio" in table.schema.names:
                        sounds = (
                            np.load(io.BytesIO(contents(n))) for n in table["audio"].to_pylist()
                        )
                        table = table.set_column(
                            table.schema.get_field_index("audio"),
                            "audio",
                            pa.array(map(list, sounds), STORED_AUDIO),
                        )
                    yield table
        except (tarfile.TarError, pa.ArrowException, KeyError) as error:
            raise versioned.Damaged(f"{where} is damaged: {error}") from None

    @classmethod
    def card(
        cls, parts: Mapping[str, int | None], destination: Destination, contents: object
    ) -> bytes:
        """It declares a member for each frame of the longest clip."""
        if not parts:
            return super().card(parts, destination, contents)
        folder, suffix = destination.folder, SUFFIXES[destination.encoding]
        table = with_hex_phash(next(_tables(folder, next(iter(parts)))))
        pixels = [name for name in destination.pixel_columns if name in table.schema.names]
        members: dict[str, dict[str, Any]] = {}
        for name in pixels:
            steps: Sequence[int | None] = [None]
            if pa.types.is_list(table[name].type):
                lengths = (n or _longest(folder, part, name) for part, n in parts.items())
                steps = range(max(lengths) if name == "clip" else len(table[name][0]))
            kind = {"dtype": "video" if destination.encoding == "mp4" else "image"}
            members |= {_member(name, step, suffix): kind for step in steps}
        if has_audio := bool(table.schema.metadata[b"raydecode.audio"]):
            members["audio.npy"] = {"list": {"list": "float32"}}
        columns = table.drop_columns(pixels + ["audio"] * has_audio).schema
        members["json"] = dataset_card.json_feature(pa.struct(columns))
        members |= dict.fromkeys(("__key__", "__url__"), {"dtype": "string"})  # noqa: RUF024
        features = [{"name": name, **feature} for name, feature in members.items()]
        return dataset_card.card_for("part-*", contents, members=features)


def _member(column: str, step: int | None, suffix: str) -> str:
    """What follows a sample's key in the name of one of its frames."""
    camera = "" if column in ("frame", "clip") else f".{member_name(column)}"
    return f"{camera}{'' if step is None else f'.{step:03d}'}{suffix}"[1:]


def _tables(folder: Folder, part: str) -> Iterator[pa.Table]:
    """A shard's tables, with the members' names in place of pixels and sound."""
    with folder.open(part) as file, tarfile.open(fileobj=file, mode="r:") as archive:
        for member in archive:
            if _TABLE.fullmatch(member.name):
                file.seek(member.offset_data)
                yield versioned.from_stream(file.read(member.size))


def _longest(folder: Folder, part: str, column: str) -> int:
    return max(len(cell) for table in _tables(folder, part) for cell in table[column])


def _plain(value: Any) -> Any:
    """JSON has no bytes, and no NaN."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [
            _plain(item) for item in (value.tolist() if isinstance(value, np.ndarray) else value)
        ]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return None if isinstance(value, float) and not math.isfinite(value) else value
