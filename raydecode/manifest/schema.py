"""Which of the user's columns plays which role."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set

import pyarrow as pa
import pyarrow.compute as pc

from raydecode.errors import ManifestError
from raydecode.storage.urls import redact

ROW_ID = "row_id"
PREFIX = "__raydecode_"
IN_MEMORY = "the manifest"

ROLES = ("uri", "offset", "length", "frame_index", "timestamp", "start", "end", "descriptor")
INTEGER_ROLES = ("offset", "length", "frame_index")
TIME_ROLES = ("timestamp", "start", "end")
FRAME_ROLES = ("frame_index", "timestamp")
_IN_A_DESCRIPTOR = ("uri", "offset", "length")


def loosely(name: str) -> str:
    """A name without what people vary: case, outer spaces, and a space for an underscore."""
    return "_".join(name.lstrip("\ufeff").casefold().split())


def pass_through_hint(role: str) -> str:
    return f'if the column means something else, pass it through with columns={{"{role}": None}}'


class Columns:
    """The ``columns=`` option, applied to the names that a source has.

    >>> columns = Columns({"uri": "path"})
    >>> columns.roles(columns.rename(["Path", "Frame Index", "Label"], "a.csv"), "a.csv")
    {'uri': 'path', 'frame_index': 'frame_index'}
    """

    def __init__(self, given: Mapping[str, str | None] | None) -> None:
        given = given or {}
        for role, name in given.items():
            if role not in ROLES:
                raise ManifestError(
                    f"columns= has the unknown role {role!r}; it maps a role to your column's "
                    f'name, as in {{"uri": "path"}}, and the roles are {", ".join(ROLES)}'
                )
            if not isinstance(name, str | None):
                raise ManifestError(f"columns= gives {name!r} for {role}; give a name or None")
        self.named = {role: name for role, name in given.items() if name is not None}
        taken = {loosely(name) for name in self.named.values()}
        if len(taken) < len(self.named):
            raise ManifestError(f"columns= gives one column two roles: {self.named}")
        # A column that merely happens to be called `descriptor` is not taken for Paimon's.
        unwanted = {"descriptor", *given, *taken}
        if "descriptor" in self.named:
            unwanted.update(_IN_A_DESCRIPTOR)
            if clash := [role for role in _IN_A_DESCRIPTOR if role in self.named]:
                raise ManifestError(f"columns= names both descriptor and {clash[0]}; keep one")
        self.wanted = {
            role: self.named.get(role, role)
            for role in ROLES
            if role in self.named or role not in unwanted
        }

    @property
    def video(self) -> str:
        """The name of the column that says which video a row is about."""
        return self.wanted.get("descriptor") or self.wanted.get("uri", "uri")

    def rename(self, names: Sequence[str], source: object) -> list[str]:
        """One file's or table's column names as they will be output."""
        if len(set(names)) < len(names):
            name = Counter(names).most_common(1)[0][0]
            raise ManifestError(f"{source} has more than one column named {_shown(name)}")
        renamed = list(names)
        loose = [loosely(name) for name in names]
        for wanted in self.wanted.values():
            if wanted in names or (key := loosely(wanted)) not in loose:
                continue
            if loose.count(key) > 1:
                rivals = " and ".join(repr(name) for name in names if loosely(name) == key)
                raise ManifestError(f"{source}: {rivals} could both be {wanted!r}; rename one")
            renamed[loose.index(key)] = wanted
        for name in renamed:
            if name == ROW_ID or name.startswith(PREFIX):
                raise ManifestError(
                    f"{source} has a column named {name!r}, which raydecode adds; rename it"
                )
        return renamed

    def present(self, names: Sequence[str]) -> dict[str, str]:
        """The column of each role that has one among these renamed columns."""
        return {role: name for role, name in self.wanted.items() if name in names}

    def roles(self, names: Sequence[str], source: object) -> dict[str, str]:
        """The same for a whole manifest, which must have all that it needs."""
        roles = self.present(names)
        for role, name in self.named.items():
            if role not in roles:
                raise ManifestError(
                    f"{source} has no column {name!r}, which columns= names as {role}; "
                    f"it has {_listed(names)}"
                )
        if "uri" not in roles and "descriptor" not in roles:
            likely = [name for name in names if re.search("(?i)path|ur[il]|file|video", name)]
            example = next((name for name in likely if name.isidentifier()), "path")
            raise ManifestError(
                f"{source} has no uri column; it has {_listed(names)}. Name the one that holds "
                f'the videos\' paths, as in columns={{"uri": "{example}"}} or '
                f"--columns uri={example}"
            )
        if "length" in roles and "offset" not in roles:
            raise ManifestError(
                f"{source} has a length column but no offset, and together they give a video's "
                f"bytes; {pass_through_hint('length')}"
            )
        return roles


def _shown(name: str) -> str:
    return repr(redact(name)[:60])


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(_shown(name) for name in names[:40])
    return shown + (", ..." if len(names) > 40 else "") or "no columns"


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
