"""What a function's code does and which variables it uses, whatever its layout and comments."""

import ast
import dis
import inspect
import itertools
import textwrap
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType

_LAYOUT = ("NOP", "EXTENDED_ARG", "PUSH_NULL", "NOT_TAKEN")
_NOTES = ("__doc__", "__firstlineno__")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_MUTATORS = (
    *("append", "appendleft", "extend", "insert", "add", "update", "setdefault"),
    *("pop", "popleft", "popitem", "remove", "discard", "clear"),
)


def steps(code: CodeType) -> list[object]:
    """The instructions, with each argument's value, and jumps to an instruction's number."""
    kept: list[dis.Instruction] = []
    for each in _instructions(code):
        if each.opname == "STORE_NAME" and each.argval in _NOTES:
            kept.pop()
        else:
            kept.append(each)
    offsets = [each.offset for each in kept]

    def step(each: dis.Instruction) -> tuple[str, object]:
        if each.opcode in dis.hasjrel:
            return each.opname, bisect_left(offsets, each.argval)
        if each.opcode in dis.hasconst and each.arg is not None:
            return each.opname, code.co_consts[each.arg]
        # Which of the two loads a module's function depends on where the module was imported.
        return each.opname.replace("LOAD_METHOD", "LOAD_ATTR"), each.argval

    handlers = [
        [bisect_left(offsets, at) for at in (each.start, each.end, each.target)]
        for each in dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    ]
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return [arguments, *map(step, kept), handlers]


def syntax(code: CodeType) -> object | None:
    """The syntax tree of its source, which other versions of Python share. None with no source."""
    try:
        return _tree(ast.parse(textwrap.dedent(inspect.getsource(code))))
    except (OSError, SyntaxError):
        return None


def _tree(node: object) -> object:
    if isinstance(node, list):
        return [_tree(each) for each in node if not _is_docstring(each)]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = {name: _tree(each) for name, each in ast.iter_fields(node) if each not in (None, [])}
    return type(node).__name__, fields


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


@dataclass(frozen=True)
class Use:
    """One mention of a variable."""

    path: tuple[str, ...]
    """Its name and the attributes that follow, as in ``("args", "gain")``."""
    is_local: bool
    is_written: bool
    """What the path leads to is assigned, or its contents are changed."""


def uses(code: CodeType) -> Iterator[Use]:
    """Those of the code and of the functions inside it."""
    for block in _blocks(code):
        found = _instructions(block)
        # An assignment to an item starts in the source where its container does.
        assigned = {_start(each) for each in found if each.opname in ("STORE_SUBSCR", "STORE_ATTR")}
        assigned |= {  # Likewise ``groups[key].append(item)``.
            _start(item)
            for item, each in itertools.pairwise(found)
            if item.opname == "BINARY_SUBSCR" and each.argval in ("append", "extend")
        }
        assigned.discard(None)
        for at, each in enumerate(found):
            verb, _, scope = each.opname.partition("_")
            is_local = scope.startswith("FAST")
            if verb not in ("LOAD", "STORE") or not (is_local or scope in ("GLOBAL", "DEREF")):
                continue
            following = (found[n] for n in range(at + 1, len(found)))
            loads = itertools.takewhile(lambda step: step.opname in _ATTRIBUTES, following)
            name = each.argval if isinstance(each.argval, str) else each.argval[-1]
            path = [name, *(step.argval for step in loads)]
            if (after := found[at + len(path)]).opname == "STORE_ATTR":
                yield Use((*path, after.argval), is_local, True)
                continue
            yield Use(tuple(path), is_local, verb == "STORE" or _start(each) in assigned)
            if len(path) > 1 and path[-1] in _MUTATORS:
                yield Use(tuple(path[:-1]), is_local, True)


def imports(code: CodeType) -> Iterator[str]:
    """The modules that it imports as it runs. A relative name begins with dots."""
    for found in map(_instructions, _blocks(code)):
        for at, each in enumerate(found):
            if each.opname == "IMPORT_NAME":
                yield "." * found[at - 2].argval + each.argval


def _blocks(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _blocks(constant)


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname not in _LAYOUT]


def _start(instruction: dis.Instruction) -> tuple[int | None, int] | None:
    place = instruction.positions
    return (place.lineno, place.col_offset) if place and place.col_offset is not None else None
