"""Which of the user's columns plays which role."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from raydecode.errors import ManifestError
from raydecode.manifest.rows import PREFIX, ROW_ID
from raydecode.storage.urls import redact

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
