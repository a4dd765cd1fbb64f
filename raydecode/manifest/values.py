"""Parses the cells that say what to read: numbers and times, paths, and Paimon descriptors."""

import contextlib
import functools
import os
import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import quote, unquote

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
from numpy.lib.stride_tricks import sliding_window_view

from raydecode.errors import ManifestError
from raydecode.manifest.inputs import is_http
from raydecode.manifest.schema import (
    FRAME_ROLES,
    INTEGER_ROLES,
    TIME_ROLES,
    Roles,
    is_list,
    is_text,
    number_type,
    pass_through_hint,
    plain,
)
from raydecode.storage.frame_files import is_pattern
from raydecode.storage.urls import escaped, redact, split_topic, without_secrets

_MISSING = r"(?i)^(|na|n/a|#n/a|<na>|null|none|\\N)$"
_UNKNOWN = r"(?i)^(na|n/a|#n/a)$"
_IF_EMPTY = {
    "start": "the video's start",
    "end": "the video's end",
    "offset": "the file's start",
    "length": "the rest of the file",
}
"""What an empty cell of these columns stands for. One that says "unknown" may not mean that."""
_NUMBER = r"(?i)^[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|nan|inf|infinity)$"
_CLOCK = r"^(?:(?P<h>[0-9]+):)?(?P<m>[0-9]+):(?P<s>[0-5][0-9](?:\.[0-9]*)?)$"
_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}

_URL = r"^(?:[a-z]+::)*[A-Za-z][A-Za-z0-9+.-]+://"
_IS_URL = re.compile(_URL)
_FILE_URL = re.compile(r"(?:file|local):(?://localhost(?=/)|//|(?=/))", re.IGNORECASE)
# Paths that need more than a join to the base folder.
_IRREGULAR = r"^(~|(?i:file|local):/|$)|(^|/)\.\.?(/|$)|//|/$"
_LOCAL_URL = r"^(?i:file|local)://"
# Up to this many URIs, a loop beats the fixed cost of Arrow's regular expressions.
_FEW = 128

_FRAME = b"\x01MRFOEDIV"  # These three begin Paimon's descriptors.
_BLOB = b"\x02CSEDBOLB"
_OLD_BLOB = b"\x01"  # It has no magic number, so only its exact size identifies it.
_PADDING = 32


@dataclass
class BadCell(Exception):
    """An invalid cell, by its index in a table. The caller adds the file and row with `at`."""

    index: int
    cause: str

    def at(self, source: object, row: int) -> ManifestError:
        return ManifestError(f"{source}, row {row}: {self.cause}")


def shown(value: object) -> str:
    """A value for an error message: shortened, and without secrets."""
    text = redact(repr(value))
    return text if len(text) <= 80 else text[:77] + "..."


def parse_roles(table: pa.Table, roles: Roles, *, decimal_comma: bool = False) -> pa.Table:
    """A table from a text file, with its numeric role columns parsed. ``[1, 2]`` is a clip."""
    numbers = role_numbers(table, roles, in_text=True, decimal_comma=decimal_comma)
    for role, values in numbers.items():
        table = table.set_column(table.schema.get_field_index(roles[role]), roles[role], values)
    return table


def role_numbers(
    table: pa.Table, roles: Roles, *, in_text: bool = False, decimal_comma: bool = False
) -> dict[str, pa.Array]:
    """Each numeric role's column as int64 or float64, or as lists of them for clips.

    With ``in_text`` a string may spell a list. With ``decimal_comma``, ``1,234`` is a fraction.
    """
    numbers = {}
    for role, name in roles.items():
        if role in INTEGER_ROLES + TIME_ROLES and name in table.schema.names:
            cells = plain(table[name])
            if in_text and role in FRAME_ROLES and is_text(cells.type):
                cells = _split_lists(cells)
            try:
                numbers[role] = _numbers(cells, role, decimal_comma)
            except BadCell as bad:
                raise BadCell(bad.index, f"{name} {bad.cause}") from None
    if all(role in numbers for role in FRAME_ROLES):
        index, time = (numbers[role] for role in FRAME_ROLES)
        both = pc.and_(index.is_valid(), pc.invert(time.is_null(nan_is_null=True)))
        if both.true_count:
            raise BadCell(
                both.index(True).as_py(),
                f"both {roles['frame_index']} and {roles['timestamp']} are set; say which names "
                'the frame, by passing the other through with columns={"timestamp": None} or '
                'columns={"frame_index": None}',
            )
    return numbers


def _split_lists(cells: pa.Array) -> pa.Array:
    """Splits the cells if any is a list as pandas writes it: ``[1, 2]``, or ``[1 2]``."""
    if not pc.ends_with(cells, "]").true_count:
        return cells
    inner = pc.utf8_trim(cells, "[] \n")
    present = pc.if_else(pc.match_substring_regex(inner, _MISSING), None, inner)
    return pc.split_pattern_regex(present, r"\s*[,;]\s*|\s+")


def _numbers(cells: pa.Array, role: str, decimal_comma: bool) -> pa.Array:
    target, kind = number_type(role), cells.type
    if kind == target:
        return cells
    if role in FRAME_ROLES and is_list(kind) and not is_list(kind.value_type):
        lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
        offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
        try:
            values = _numbers(plain(cells.flatten()), role, decimal_comma)
        except BadCell as bad:
            row = int(np.searchsorted(offsets, bad.index, side="right")) - 1
            raise BadCell(row, bad.cause) from None
        return pa.ListArray.from_arrays(offsets, values, mask=cells.is_null())
    if cells.null_count == len(cells):
        return pa.nulls(len(cells), target)

    def refuse(bad: pa.Array, why: str | None = None) -> None:
        if bad.true_count:
            index = bad.index(True).as_py()
            wanted = "a whole number" if role in INTEGER_ROLES else "a time in seconds"
            why = why or f"not {wanted}; {pass_through_hint(role)}"
            value = str(cells[index]) if pa.types.is_temporal(kind) else cells[index].as_py()
            raise BadCell(index, f"is {shown(value)}, which is {why}")

    if is_text(kind):
        return _parse(cells.cast(pa.string()), role, decimal_comma, refuse)
    if role in TIME_ROLES and (pa.types.is_duration(kind) or pa.types.is_time(kind)):
        ticks = cells.view(pa.int32() if kind.bit_width == 32 else pa.int64())
        return pc.divide(ticks.cast(target, safe=False), float(_PER_SECOND[kind.unit]))
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)):
        refuse(cells.is_valid())
    if role in TIME_ROLES:
        return cells.cast(target, safe=False)
    with contextlib.suppress(pa.ArrowInvalid):
        return cells.cast(target)
    return _whole(cells.cast(pa.float64(), safe=False), refuse)


def _whole(floats: pa.Array, refuse: Callable[[pa.Array], None]) -> pa.Array:
    # An integer column with gaps comes out of pandas and NumPy as floats with NaN.
    floats = pc.if_else(pc.is_nan(floats), None, floats)
    refuse(pc.or_(pc.not_equal(pc.floor(floats), floats), pc.greater(pc.abs(floats), 2.0**53)))
    return floats.cast(pa.int64())


def _parse(text: pa.Array, role: str, decimal_comma: bool, refuse: Callable[..., None]) -> pa.Array:
    with contextlib.suppress(pa.ArrowInvalid):
        return text.cast(number_type(role))
    text = pc.utf8_trim_whitespace(text)
    if role in _IF_EMPTY:
        refuse(
            pc.match_substring_regex(text, _UNKNOWN),
            f"no number; remove the row, or leave the cell empty for {_IF_EMPTY[role]}",
        )
    text = pc.if_else(pc.match_substring_regex(text, _MISSING), None, text)
    if role in INTEGER_ROLES or not decimal_comma:
        marks = "[.,]" if role in INTEGER_ROLES else ","
        refuse(
            pc.match_substring_regex(text, rf"^[+-]?[1-9][0-9]?[0-9]?{marks}[0-9]{{3}}$"),
            "ambiguous, as its mark may be decimal or set off thousands; write "
            + ("digits only" if role in INTEGER_ROLES else "a decimal point, and no other mark"),
        )
    text = pc.replace_substring(text, ",", ".")
    is_number = pc.match_substring_regex(text, _NUMBER)
    values = pc.utf8_ltrim(pc.if_else(is_number, text, None), "+").cast(pa.float64())
    if role in TIME_ROLES and is_number.false_count:
        values = pc.coalesce(values, _clock_seconds(text))
    refuse(pc.and_(text.is_valid(), values.is_null()))
    return values if role in TIME_ROLES else _whole(values, refuse)


def _clock_seconds(text: pa.Array) -> pa.Array:
    """``[hours:]minutes:seconds``, as FFmpeg reads it; null for anything else."""
    hours, minutes, seconds = (
        pc.utf8_lpad(part, 1, "0").cast(pa.float64()).to_numpy(zero_copy_only=False)
        for part in pc.extract_regex(text, _CLOCK).flatten()
    )
    # Rounded, so that 1:02.1 gives exactly the same float as 62.1.
    with np.errstate(over="ignore"):
        return pa.array(np.round(hours * 3600 + minutes * 60 + seconds, 9), from_pandas=True)


def resolve_uri(uri: str, base: str) -> str:
    """An absolute path or a URL. ``base`` is the absolute folder of a relative ``uri``."""
    file, topic = split_topic(uri)
    if topic:
        return f"{resolve_uri(file, base)}#{topic}"
    if match := _FILE_URL.match(uri):
        path = _resolve_folder(uri[match.end() :], base)
        # `Path.as_uri` writes a space as %20, while fsspec and people leave names as they are.
        return (
            unquote(path, errors="surrogateescape")
            if "%" in path and not (os.path.exists(path) or is_pattern(path))
            else path
        )
    if _IS_URL.match(uri):
        return uri
    if is_http(base) and not uri.startswith(("/", "~")):
        return _on_the_web(uri, base)
    return _joined(uri, base)


def _on_the_web(uri: str, base: str) -> str:
    """In a file's name, `#`, `?` and `%` mean nothing, but for a `?` that a secret follows.

    The folder's own query, such as the signature of an Azure container, goes to the end.
    """
    name, _, own = uri.partition("?") if without_secrets(uri) != uri else (uri, "", "")
    folder, _, shared = base.partition("?")
    query = "&".join(filter(None, [shared, own]))
    return _joined(quote(name), folder) + (query and f"?{query}")


def _joined(uri: str, base: str) -> str:
    folder, slash, name = uri.rpartition("/")
    if name in ("", ".", "..") or uri == "~":
        return _resolve_folder(uri, base)
    return f"{_resolve_folder(folder or slash, base).rstrip('/')}/{name}"


@functools.lru_cache(maxsize=1024)
def _resolve_folder(folder: str, base: str) -> str:
    if folder.startswith("~") and "\0" not in folder:
        folder = os.path.expanduser(folder)
    if (match := _IS_URL.match(base)) and not folder.startswith("/"):
        return match[0] + posixpath.normpath(posixpath.join(base[match.end() :], folder))
    path = os.path.join(base, folder)
    tidy = os.path.normpath(path)
    # After a link, `..` leads to the parent of the link's target.
    if ".." in path and "\0" not in path and os.path.realpath(path) != os.path.realpath(tidy):
        return os.path.realpath(path)
    return tidy


def resolve_uris(uris: pa.Array, base: str) -> pa.Array:
    """`resolve_uri` of each string, without its outer white space. A blank one becomes null."""
    if len(uris) <= _FEW:
        return _one_by_one(uris, base)
    encoded = uris.dictionary_encode()
    if is_http(base):
        return _one_by_one(encoded.dictionary, base).take(encoded.indices)
    names = pc.utf8_trim_whitespace(encoded.dictionary)
    is_url = pc.match_substring_regex(names, _URL)
    remote = pc.and_not(is_url, pc.match_substring_regex(names, _LOCAL_URL))
    complete = pc.or_(remote, pc.starts_with(names, "/"))
    joined = pc.binary_join_element_wise(escaped(base).rstrip("/"), names, "/")
    resolved = pc.if_else(complete, names, joined)
    irregular = pc.and_not(pc.match_substring_regex(names, _IRREGULAR), remote)
    if irregular.true_count:
        others = _one_by_one(names.filter(irregular), base)
        resolved = pc.replace_with_mask(resolved, irregular, others)
    return resolved.take(encoded.indices)


def _one_by_one(uris: pa.Array, base: str) -> pa.Array:
    typed = uris.to_pylist()
    filled = (uri for uri in set(typed) if uri and uri.strip())
    resolved = {uri: escaped(resolve_uri(uri.strip(), base)) for uri in filled}
    return pa.array([resolved.get(uri) for uri in typed], pa.string())


@dataclass(frozen=True)
class Descriptors:
    uri: pa.Array  # Null where the descriptor is null or malformed.
    offset: pa.Array
    length: pa.Array  # Null: to the end of the file.
    frame_index: pa.Array  # Null for a blob.


def parse_descriptors(cells: pa.Array) -> Descriptors:
    """Parses Apache Paimon's blob and video-frame descriptors.

    Both are little-endian and unpadded: a header, the URI's length in 4 bytes, the URI, and then
    int64 fields, of which the first three are the offset, the length and a frame's index.
    """
    cells = cells.cast(pa.large_binary()).fill_null(b"")
    _, offsets, values = cells.buffers()
    bounds = np.frombuffer(offsets, np.int64)[cells.offset : cells.offset + len(cells) + 1]
    # Padding lets every row's fields be gathered before we know which rows are valid.
    data = np.pad(np.frombuffer(values, np.uint8)[bounds[0] : bounds[-1]], (0, _PADDING))
    starts, stops = bounds[:-1] - bounds[0], bounds[1:] - bounds[0]

    def begins(header: bytes) -> npt.NDArray[np.bool_]:
        return np.asarray(pc.starts_with(cells, header))

    is_frame, is_blob = begins(_FRAME), begins(_BLOB)
    uri_starts = starts + np.where(is_frame | is_blob, len(_FRAME), len(_OLD_BLOB)) + 4
    uri_stops = uri_starts + sliding_window_view(data, 4)[uri_starts - 4].view("<u4")[:, 0]
    valid = (is_blob | begins(_OLD_BLOB)) & (uri_stops + np.where(is_frame, 40, 16) == stops)
    uri_starts, uri_stops = np.where(valid, uri_starts, starts), np.where(valid, uri_stops, starts)
    offset, length, frame_index = sliding_window_view(data, 24)[uri_stops].view("<i8").T

    # Every second string of this array is a URI; the others are the bytes in between.
    edges = np.append(np.column_stack([uri_starts, uri_stops]), len(data))
    buffers = [None, pa.py_buffer(edges), pa.py_buffer(data)]
    strings = pa.Array.from_buffers(pa.large_binary(), len(edges) - 1, buffers)
    uri = _decode(strings.take(pa.array(np.arange(0, len(edges) - 1, 2), mask=~valid)))
    length = pa.array(length, mask=~valid | (length < 0))
    frame_index = pa.array(frame_index, mask=~(valid & is_frame))
    return Descriptors(uri, pa.array(offset, mask=~valid), length, frame_index)


def _decode(uris: pa.Array) -> pa.Array:
    """The bytes as strings, with null for any that aren't UTF-8."""
    try:
        return uris.cast(pa.string())
    except pa.ArrowInvalid:
        if len(uris) == 1:
            return pa.nulls(1, pa.string())
        middle = len(uris) // 2
        return pa.concat_arrays([_decode(uris[:middle]), _decode(uris[middle:])])
