"""A manifest's columns: which plays which role, and the type that each gets.

A role is a meaning that raydecode gives to a column, such as ``uri`` or ``timestamp``.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import pyarrow as pa

from raydecode.errors import ManifestError
from raydecode.manifest.extracted import (
    SOURCE_IS_PAD,
    SOURCE_ROW_ID,
    as_requests,
    check_first_camera,
    is_extracted,
)
from raydecode.storage.urls import redact

Roles = Mapping[str, str]  # By role, the name of its column.

ROW_ID = "row_id"
PREFIX = "__raydecode_"
UNUSED = PREFIX + "unused "  # Begins the name of a column that leaves the manifest unread.
IN_MEMORY = "the manifest"  # What error messages call a source that has no file name.

ROLES = (
    "uri",
    "offset",
    "length",
    "frame_index",
    "timestamp",
    "start",
    "end",
    "descriptor",
    "data",
    "box",
)
INTEGER_ROLES = ("offset", "length", "frame_index")
TIME_ROLES = ("timestamp", "start", "end")
FRAME_ROLES = ("frame_index", "timestamp")
_IN_A_DESCRIPTOR = ("uri", "offset", "length")

MAX_COLUMNS = 50_000
MAX_SPARSE_KEYS = 5_000
_SPARSE = 100


def check_width(columns: int, source: object) -> None:
    if columns > MAX_COLUMNS:
        raise ManifestError(
            f"{source} has {columns:,} columns, and the limit is {MAX_COLUMNS:,}; put values that "
            "belong together in one column, as a list"
        )


def check_keys(distinct: int, per_row: float, source: object) -> None:
    """Each key becomes a column of every row, so keys that differ by row cost quadratic memory."""
    if distinct > max(MAX_SPARSE_KEYS, _SPARSE * per_row):
        raise ManifestError(
            f"{source} has at least {distinct:,} different keys, though a row has about "
            f"{per_row:,.0f}. Each key becomes a column of every row, so the limit is "
            f"{MAX_SPARSE_KEYS:,}; put data such as IDs in values, not in keys"
        )
    check_width(distinct, source)


def normalised(name: str) -> str:
    """A column name for matching: in lower case, trimmed, with underscores for spaces."""
    return "_".join(name.lstrip("\ufeff").casefold().split())


def uri_column(camera: str) -> str:
    """The name that a camera's column of paths gets, as its pixels take its own."""
    return f"{camera}_uri"


def pass_through_hint(role: str) -> str:
    return f'if the column means something else, pass it through with columns={{"{role}": None}}'


class ColumnRoles:
    """The ``columns=`` option, applied to the names that a source has.

    >>> columns = ColumnRoles({"uri": "path"})
    >>> columns.roles(columns.rename(["Path", "Frame Index", "Label"], "a.csv"), "a.csv")
    {'uri': 'path', 'frame_index': 'frame_index'}
    """

    def __init__(
        self,
        given: Mapping[str, str | None] | None,
        *,
        header: Sequence[str] | None = None,
        fields: Mapping[str, bool] | None = None,
        delimiter: str | None = None,
        cameras: Sequence[str] = (),
        topics: Sequence[str] = (),
    ) -> None:
        """``header`` is ``column_names``, and ``fields`` are as in `UriTemplate`.

        ``cameras`` are columns of paths, of which the first takes the role of ``uri``.
        ``topics`` are the cameras of a log.
        """
        self.header, self.fields, self.delimiter = header, fields or {}, delimiter
        self.cameras, self.topics, given = cameras, topics, given or {}
        self.met_extracted = False  # Whether `rename` was given an extraction's columns.
        if cameras:
            places = (*_IN_A_DESCRIPTOR, "descriptor", "data")
            if self.fields or any(map(given.get, places)):
                raise ManifestError(
                    f"cameras names the column {cameras[0]!r} of paths, so nothing else may say "
                    "where the videos are. A log's topic begins with a slash"
                )
            given = {**given, "uri": uri_column(cameras[0]), "offset": None, "length": None}
        for role, name in given.items():
            if role not in ROLES:
                raise ManifestError(
                    f"columns= has the unknown role {role!r}; it maps a role to your column's "
                    f'name, as in {{"uri": "path"}}, and the roles are {", ".join(ROLES)}'
                )
            if not isinstance(name, str | None):
                raise ManifestError(f"columns= gives {name!r} for {role}; give a name or None")
        self.named = {role: name for role, name in given.items() if name is not None}
        taken = {normalised(name) for name in self.named.values()}
        if len(taken) < len(self.named):
            raise ManifestError(f"columns= gives one column two roles: {self.named}")
        # A column that merely happens to be called `descriptor` is not taken for Paimon's.
        unwanted = {"descriptor", "data", "box", *given, *taken}
        if whole := next((role for role in ("descriptor", "data") if role in self.named), None):
            unwanted.update(_IN_A_DESCRIPTOR)
            if clash := [r for r in (*_IN_A_DESCRIPTOR, "data") if r in self.named and r != whole]:
                raise ManifestError(f"columns= names both {whole} and {clash[0]}; keep one")
        if self.fields:
            unwanted.add("uri")
            if whole or "uri" in self.named:
                raise ManifestError(
                    f"columns= names {whole or 'uri'}, and uri_template makes the paths; keep one"
                )
        self.expected = {
            role: self.named.get(role, role)
            for role in ROLES
            if role in self.named or role not in unwanted
        }

    @property
    def video(self) -> str:
        """The name of the column that says which video a row is about."""
        named = (self.expected.get(role) for role in ("descriptor", "data", "uri"))
        return next(filter(None, (*named, *self.fields)), "uri")

    def rename(self, names: Sequence[str], source: object) -> list[str]:
        """One source's column names as they will be output: ``Frame Index`` as ``frame_index``."""
        check_width(len(names), source)
        if len(set(names)) < len(names):
            name = Counter(names).most_common(1)[0][0]
            raise ManifestError(f"{source} has more than one column named {_shown(name)}")
        if is_extracted(names):
            self.met_extracted = True
            own = [*self.topics, *(c for c in self.cameras if uri_column(c) in names)]
            keeps_frames = self.expected.get("frame_index") == "frame_index"
            if own and keeps_frames:
                check_first_camera(names, own[0], source)
            new = as_requests(names, own, keeps_frames)
            names = [each or UNUSED + old for old, each in zip(names, new, strict=True)]
        renamed = list(names)
        loose = [normalised(name) for name in names]
        cameras = [camera for camera in self.cameras if uri_column(camera) not in names]
        offsets = [f"{camera}_offset" for camera in (*self.cameras, *self.topics)]
        for expected in (*self.expected.values(), *self.fields, *cameras, *offsets):
            if expected in names or (key := normalised(expected)) not in loose:
                continue
            if loose.count(key) > 1:
                rivals = " and ".join(repr(name) for name in names if normalised(name) == key)
                raise ManifestError(f"{source}: {rivals} could both be {expected!r}; rename one")
            renamed[loose.index(key)] = expected
        renamed = [uri_column(name) if name in cameras else name for name in renamed]
        for name in renamed:
            if name == ROW_ID or (name.startswith(PREFIX) and not name.startswith(UNUSED)):
                raise ManifestError(
                    f"{source} has a column named {name!r}, which raydecode adds; rename it"
                )
        return renamed

    def present(self, names: Sequence[str]) -> dict[str, str]:
        """The column of each role that has one among these renamed columns."""
        roles = {role: name for role, name in self.expected.items() if name in names}
        if SOURCE_ROW_ID in names and roles.get("frame_index") == "frame_index":
            roles.pop("timestamp", None)  # It chose the frame that the index now names.
            roles |= {"is_pad": SOURCE_IS_PAD} if SOURCE_IS_PAD in names else {}
        return roles

    def roles(self, names: Sequence[str], source: object) -> dict[str, str]:
        """Like `present`, for a whole manifest. Raises if a required column is missing."""
        roles = self.present(names)
        for camera in self.cameras:
            if uri_column(camera) not in names:
                raise ManifestError(
                    f"cameras names {camera!r}, but {source} has no such column; it has "
                    f"{_listed(names)}. A log's topic begins with a slash"
                )
        for role, name in self.named.items():
            if name not in names:
                raise ManifestError(
                    f"{source} has no column {name!r}, which columns= names as {role}; "
                    f"it has {_listed(names)}"
                )
        for name in self.fields:
            if name not in names:
                raise ManifestError(
                    f"{source} has no column {name!r}, which uri_template names; it has "
                    f"{_listed(names)}. If its first line is no header, give column_names"
                )
        if not (self.fields or roles.keys() & {"uri", "descriptor", "data"}):
            likely = [name for name in names if re.search("(?i)path|ur[il]|file|video", name)]
            example = next((name for name in likely if name.isidentifier()), "path")
            raise ManifestError(
                f"{source} has no uri column; it has {_listed(names)}. Name the one that holds "
                f'the videos\' paths, as in columns={{"uri": "{example}"}} or '
                f"--columns uri={example}. If it has only IDs, uri_template makes paths of them, "
                'as in "videos/{id}.mp4". If its first line is no header, give column_names'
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


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_binary(kind: pa.DataType) -> bool:
    variable = (pa.binary(), pa.large_binary(), pa.binary_view())
    return kind in variable or pa.types.is_fixed_size_binary(kind)


def holds_files(kind: pa.DataType) -> bool:
    """Bytes, or Hugging Face's ``{bytes, path}``."""
    if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        return is_binary(inner := kind.field("bytes").type) or pa.types.is_null(inner)
    return is_binary(kind)


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType)


def plain(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One array, without an extension type or a dictionary around its values."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    return column.dictionary_decode() if isinstance(column, pa.DictionaryArray) else column


def number_type(role: str) -> pa.DataType:
    return pa.int64() if role in INTEGER_ROLES else pa.float64()


def needs_checking(role: str, kind: pa.DataType) -> bool:
    """Whether a numeric role's column of this type could hold an invalid value."""
    kind = kind.value_type if role in FRAME_ROLES and is_list(kind) else kind
    safe = pa.types.is_signed_integer(kind) or (role in TIME_ROLES and pa.types.is_floating(kind))
    return role in INTEGER_ROLES + TIME_ROLES and not safe


def observed_schema(table: pa.Table) -> pa.Schema:
    """The table's schema, with the null type for each column that has no values yet."""
    return pa.schema(
        (name, pa.null() if column.null_count == len(column) else column.type)
        for name, column in zip(table.schema.names, table.columns, strict=True)
    )


def with_default_types(schema: pa.Schema, roles: Roles) -> pa.Schema:
    """Gives each column that never had a value its role's number type, or else string."""
    types = {roles[role]: number_type(role) for role in roles if role in INTEGER_ROLES + TIME_ROLES}
    return pa.schema(
        (field.name, types.get(field.name, pa.string())) if pa.types.is_null(field.type) else field
        for field in schema
    )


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
        check_width(len(types), "the manifest, over all its files,")
    return pa.schema(types.items())


def _common(*kinds: pa.DataType) -> pa.DataType | None:
    decoded = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in kinds]
    for candidates in (kinds, decoded):
        schemas = [pa.schema([("column", kind)]) for kind in candidates]
        with contextlib.suppress(pa.ArrowException):
            return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    return None


def conform(table: pa.Table, schema: pa.Schema, source: object) -> list[pa.ChunkedArray]:
    """The table's columns cast to the schema, with nulls for those that it lacks."""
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
    """Replaces string and binary views, which Arrow's ``take`` doesn't support."""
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
