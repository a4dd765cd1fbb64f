"""Finds the type of a column of text: a number or bool only if that changes no value."""

from collections.abc import Sequence, Set
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

# The candidate types of a column of text. "not finite" stays while it has only had NaN and
# infinities, which may be words, "null" while it has had no value, and "exact" while a float
# would keep every digit of its numbers.
ANY_TYPE = frozenset({"int64", "float64", "decimal comma", "exact", "bool", "not finite", "null"})

_FLOATS = frozenset({"float64", "decimal comma"})
# An exponent needs a fraction or a sign to go with it, since `1e5` may be an ID.
_FLOAT = r"^-?(0|[1-9][0-9]{{0,14}})({mark}[0-9]+([eE][+-]?[0-9][0-9]?)?|[eE][+-][0-9][0-9]?)?$"
_NOT_FINITE = r"^(nan|NaN|-?[iI]nf|-?Infinity)$"
_PATTERNS = {
    "int64": r"^(0|-?[1-9][0-9]{0,18})$",
    "float64": _FLOAT.format(mark=r"\.") + "|" + _NOT_FINITE,
    "decimal comma": _FLOAT.format(mark=",") + "|" + _NOT_FINITE,
    "not finite": _NOT_FINITE,
    "bool": r"^(true|false|True|False|TRUE|FALSE)$",
}
_NUMBER = r"^-?[0-9]+[.,]?[0-9]*([eE][+-]?[0-9]+)?$"
_SAFE_CHARS = 15  # A float keeps any 15 digits, unless the exponent is extreme.


def possible_types(cells: pa.Array) -> frozenset[str]:
    """The candidate types that can hold all of these strings without changing any value."""
    return narrow_types([cells], [ANY_TYPE])[0]


def narrow_types(
    columns: Sequence[pa.Array], candidates: Sequence[Set[str]]
) -> list[frozenset[str]]:
    """Each column's candidates that can hold its strings. The columns are of one length.

    They are tested together, as there may be thousands of them.
    """
    found = [set(each) for each in candidates]
    for types, cells in zip(found, columns, strict=True):
        if cells.null_count < len(cells):
            types.discard("null")
    before = None
    for name in (*_PATTERNS, "exact"):
        if name == "exact":
            found = [types if types & _FLOATS else types - {name} for types in found]
        asked = [at for at, types in enumerate(found) if name in types and "null" not in types]
        if not asked:
            continue
        if asked != before:
            coded = pa.concat_arrays([columns[at] for at in asked]).dictionary_encode()
            before, values = asked, pc.utf8_trim_whitespace(coded.dictionary)
        fits = pa.array(_fits(values, name)).take(coded.indices).fill_null(True)
        for at in np.array(asked)[~np.asarray(fits).reshape(len(asked), -1).all(axis=1)]:
            found[at].remove(name)
    return list(map(frozenset, found))


def _fits(values: pa.Array, name: str) -> NDArray[np.bool_]:
    if name == "exact":
        return ~rounded(values)
    fits = np.array(pc.match_substring_regex(values, _PATTERNS[name]))
    if name == "int64":
        for limit in (str(2**63 - 1), str(-(2**63))):
            is_like = pc.equal(pc.starts_with(values, "-"), limit[0] == "-")
            is_as_long = pc.and_(is_like, pc.equal(pc.binary_length(values), len(limit)))
            fits &= ~np.asarray(pc.and_(is_as_long, pc.greater(values, limit)))
    return fits


def rounded(texts: pa.Array) -> NDArray[np.bool_]:
    """Which of these strings are numbers that would lose a digit as a float64."""
    found = np.zeros(len(texts), bool)
    is_long = pc.greater(pc.binary_length(texts), _SAFE_CHARS)
    long = np.flatnonzero(pc.or_(is_long, pc.match_substring_regex(texts, "[eE][+-]?[0-9]{3}")))
    long = long[np.asarray(pc.match_substring_regex(texts.take(long), _NUMBER))]
    numbers = pc.replace_substring(texts.take(long), ",", ".")
    # Most long numbers were printed from a float, in the fewest digits.
    differs = pc.not_equal(numbers.cast(pa.float64()).cast(pa.string()), numbers)
    found[long[np.asarray(differs)]] = list(map(is_rounded, numbers.filter(differs).to_pylist()))
    return found


def is_rounded(number: str) -> bool:
    """Whether its float prints as another number, in the fewest digits and in as many as it has."""
    value = float(number)
    try:
        exact = Decimal(number)
    except ArithmeticError:  # Its exponent is beyond even a Decimal.
        return True
    digits = len(exact.as_tuple().digits)
    return exact != Decimal(repr(value)) and exact != Decimal(f"{value:.{digits - 1}e}")


def choose_type(possible: Set[str]) -> pa.DataType:
    """The type of a column with these candidates: the first that changes no value, or text."""
    if "null" not in possible and "not finite" not in possible:
        for name in ("int64", "float64", "bool"):
            if name in possible and (name != "float64" or "exact" in possible):
                return pa.type_for_alias(name)
    return pa.string()


def cast_text(cells: pa.Array, kind: pa.DataType) -> pa.Array:
    """Casts strings to the type that `choose_type` gave."""
    if kind == pa.string():
        return cells
    cells = pc.utf8_trim_whitespace(cells)
    return (pc.replace_substring(cells, ",", ".") if kind == pa.float64() else cells).cast(kind)
