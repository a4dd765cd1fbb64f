"""``uri_template``: makes each row's path from its columns."""

import posixpath
import re
import string
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import quote

import pyarrow as pa

from raydecode.errors import ManifestError
from raydecode.manifest.formats import VIDEO_EXTENSIONS, Piece
from raydecode.manifest.in_archives import ANY_EXTENSION, names_archives
from raydecode.manifest.inputs import is_http
from raydecode.manifest.schema import IN_MEMORY, conform
from raydecode.manifest.values import resolve_uri, shown
from raydecode.storage.folder import Folder
from raydecode.storage.urls import StorageOptions, escaped, redact

_SPEC = re.compile(r"(.?[<>^])?[0-9]{0,3}(\.[0-9]{1,2})?[dfsxX]?")


@dataclass
class UriTemplate:
    """``clips/{id}_{start:06d}.mp4``, or ``clips/{id}.*`` for whichever extension a file has."""

    text: str
    storage_options: StorageOptions | None = None
    _extensions: dict[str, dict[str, str]] = field(default_factory=dict, init=False, repr=False)
    """By folder, and by the stem of each video in it."""

    def __post_init__(self) -> None:
        where = f"uri_template {redact(self.text)!r}"
        try:
            self._parts = list(string.Formatter().parse(self.text))
        except ValueError as error:
            raise ManifestError(f"{where} is malformed: {error}") from None
        if not self.fields:
            raise ManifestError(f"{where} names no column; write one in braces, as in {{id}}.mp4")
        for _, name, spec, conversion in self._parts:
            if name is not None and (not name or conversion or not _SPEC.fullmatch(spec or "")):
                raise ManifestError(
                    f"{where} may have only columns' names and simple formats in braces, as in "
                    "{id} and {start:06d}"
                )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_extensions": {}}

    @property
    def fields(self) -> dict[str, bool]:
        """The columns that it names, and whether each is used just as it is written."""
        formatted = {name for _, name, spec, _ in self._parts if spec}
        return {name: name not in formatted for _, name, *_ in self._parts if name is not None}

    def applied(self, piece: Piece, schema: pa.Schema, column: str, base: str) -> Piece:
        """The piece, with the paths as one more column."""
        used = pa.schema([schema.field(name) for name in self.fields])
        read = partial(self._tables, piece, used, column, base)
        return Piece(piece.file, piece.first_row, piece.num_rows, read)

    def _tables(
        self, piece: Piece, used: pa.Schema, column: str, base: str, needed: Collection[str]
    ) -> Iterator[pa.Table]:
        if column not in needed:
            yield from piece.tables(needed)
            return
        source, done = piece.file or IN_MEMORY, piece.first_row
        for table in piece.tables({*needed, *used.names} - {column}):
            rows = pa.Table.from_arrays(conform(table, used, source), schema=used).to_pylist()
            paths = []
            for number, row in enumerate(rows, done + 1):
                try:
                    paths.append(self._path(row, base))
                except ValueError as error:
                    raise ManifestError(f"{source}, row {number}: {error}") from None
            done += len(rows)
            yield table.append_column(column, pa.array(paths, pa.string()))

    def _path(self, row: dict[str, Any], base: str) -> str | None:
        if any(value is None or value != value for value in row.values()):
            return None
        path = ""
        for literal, name, spec, _ in self._parts:
            text = "" if name is None else _formatted(name, row[name], spec or "")
            path += literal + (
                quote(text) if "://" in path + literal and is_http(path + literal) else text
            )
        return self._with_extension(path, base) if self.text.endswith(ANY_EXTENSION) else path

    def _with_extension(self, path: str, base: str) -> str:
        """Without such a video, the path stays as it is, and its row fails as any missing one."""
        if names_archives(base):  # The lookup among their members takes any extension.
            return path
        folder, name = posixpath.split(resolve_uri(path, base))
        if folder not in self._extensions:
            if is_http(folder):
                raise ManifestError("a web server can't be listed, so uri_template can't end in .*")
            names = (escaped(each) for each in Folder(folder, self.storage_options).sizes())
            videos = (posixpath.splitext(n) for n in names if n.lower().endswith(VIDEO_EXTENSIONS))
            ranked = sorted(videos, key=lambda each: _preference(each[1]), reverse=True)
            self._extensions[folder] = dict(ranked)
        extension = self._extensions[folder].get(name.removesuffix(ANY_EXTENSION), ANY_EXTENSION)
        return path.removesuffix(ANY_EXTENSION) + extension


def _preference(extension: str) -> tuple[bool, bool, str]:
    """Sorts MP4 first, and a camera's small previews last. The others go by the alphabet."""
    return extension.lower() != ".mp4", extension.lower() in (".lrf", ".lrv"), extension


def _formatted(name: str, value: Any, spec: str) -> str:
    given = value = value.strip() if isinstance(value, str) else value
    with suppress(ValueError, TypeError):
        # Python pads text with zeros on the right, which would name another video.
        if isinstance(value, str) and re.fullmatch(r".*[dfxX]|0\d+", spec):
            value = int(value) if value.isdigit() else float(value)
        # pandas saves whole numbers as floats if their column has a gap.
        if isinstance(value, float) and value.is_integer() and "." not in spec:
            value = int(value)
        if not isinstance(value, list | dict | bytes):
            return format(value, spec)
    raise ValueError(
        f"{name} is {shown(given)}, which doesn't fit uri_template's {{{name}:{spec}}}"
    )
