"""The type of a column of text: a number or a boolean only if that changes no value."""

from __future__ import annotations

from collections.abc import Set

import pyarrow as pa
import pyarrow.compute as pc

# The last two mark a column that has no number yet, and one that has no value at all.
ANY_TYPE = frozenset({"int64", "float64", "decimal comma", "bool", "not finite", "null"})

_INTEGER = r"^(0|-?[1-9][0-9]*)$"
# An exponent needs a fraction or a sign to go with it, since `1e5` may be an ID.
_FLOAT = r"^-?(0|[1-9][0-9]{{0,14}})({mark}[0-9]+([eE][+-]?[0-9][0-9]?)?|[eE][+-][0-9][0-9]?)?$"
_NOT_FINITE = r"^(nan|NaN|-?[iI]nf|-?Infinity)$"
_PATTERNS = {
    "float64": _FLOAT.format(mark=r"\.") + "|" + _NOT_FINITE,
    "decimal comma": _FLOAT.format(mark=",") + "|" + _NOT_FINITE,
    "not finite": _NOT_FINITE,
    "bool": r"^(true|false|True|False|TRUE|FALSE)$",
}


def possible_types(cells: pa.Array, candidates: Set[str] = ANY_TYPE) -> frozenset[str]:
    """Those of the candidates that hold every one of these strings faithfully."""
    if not candidates or cells.null_count == len(cells):
        return frozenset(candidates)
    values = pc.utf8_trim_whitespace(cells.unique().drop_null())

    def all_match(pattern: str) -> bool:
        # Ordinary text fails at once, and is spared a full pass.
        return all(
            not pc.match_substring_regex(part, pattern).false_count for part in (values[:1], values)
        )

    found = {name for name in candidates & _PATTERNS.keys() if all_match(_PATTERNS[name])}
    if "int64" in candidates and all_match(_INTEGER):
        try:
            values.cast(pa.int64())
            found.add("int64")
        except pa.ArrowInvalid:
            pass
    return frozenset(found)


def settle(possible: Set[str]) -> pa.DataType:
    if "null" not in possible and "not finite" not in possible:
        for name in ("int64", "float64", "bool"):
            if name in possible:
                return pa.type_for_alias(name)
    return pa.string()


def convert(cells: pa.Array, kind: pa.DataType) -> pa.Array:
    """The strings in the type that was settled on for them."""
    if kind == pa.string():
        return cells
    cells = pc.utf8_trim_whitespace(cells)
    return (pc.replace_substring(cells, ",", ".") if kind == pa.float64() else cells).cast(kind)
