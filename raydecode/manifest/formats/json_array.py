"""Turns a JSON array into JSON Lines, a block at a time.

Each element keeps its own text. A streaming parser such as ijson would respell numbers, and refuse
the NaN that Python writes and the last comma that people leave.
"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from raydecode.errors import ManifestError
from raydecode.manifest.inputs import (
    BLOCK_CHARS,
    MAX_ROW_CHARS,
    InputFile,
    TextPosition,
    TextRange,
    text_blocks,
)
from raydecode.manifest.values import shown

_OPENING, _COMMA = (re.compile(rf"\s*{mark}\s*") for mark in (r"\[", ","))
_CLOSING, _EMPTY = re.compile(r"\s*,?\s*\]\s*"), re.compile(r"\s*\[\s*\]\s*")


def is_array(file: InputFile) -> bool:
    chunks = (text.strip() for text, _ in text_blocks(TextRange(file), lambda chunks: chunks))
    return next(filter(None, chunks), "").startswith("[")


def array_blocks(part: TextRange, video: str) -> Iterator[tuple[str, TextPosition]]:
    """As `text_blocks`, with an element on each line. A string becomes column ``video``."""
    elements: list[str] = []
    done, decoder = part.start.lines, json.JSONDecoder()

    def cut(chunks: Iterable[str]) -> Iterator[str]:
        text, at, chunks = "", 0, iter(chunks)
        while True:
            is_first = not (done or elements)
            mark = (_OPENING if is_first else _COMMA).match(text, at)
            try:
                if not (mark and text.startswith(("{", '"'), mark.end())):
                    raise ValueError
                value, at = decoder.raw_decode(text, mark.end())
            except (ValueError, RecursionError):  # Perhaps only because the rest is still to come.
                if len(text) - at <= MAX_ROW_CHARS and (more := next(chunks, None)) is not None:
                    text += more
                    continue
                if not (_EMPTY if is_first else _CLOSING).fullmatch(text, at):
                    raise _malformed(part.file, done + len(elements) + 1, text[at:]) from None
                if elements:
                    yield text
                return
            written = text[mark.end() : at].replace("\n", " ").replace("\r", " ")
            elements.append(written if isinstance(value, dict) else json.dumps({video: value}))
            if at >= BLOCK_CHARS:
                yield text[:at]
                text, at = text[at:], 0

    for _, end in text_blocks(part, cut):
        block, done = "\n".join(elements) + "\n", done + len(elements)
        elements.clear()
        yield block, replace(end, lines=done)


def _malformed(file: InputFile, row: int, rest: str) -> ManifestError:
    if not rest.strip(" \r\n\t,["):
        return ManifestError(f"{file} ends before its array is closed; was it cut off?")
    limit = f" of at most {MAX_ROW_CHARS >> 20} MiB" if len(rest) > MAX_ROW_CHARS else ""
    return ManifestError(
        f"{file}, row {row}: {shown(rest[:200].strip())} is not the array's next JSON object{limit}"
    )
