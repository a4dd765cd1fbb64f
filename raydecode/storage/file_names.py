r"""Local file names that aren't UTF-8, which no Arrow string can hold.

In a URI, each byte of such a name that is no text is spelled out: ``caf\xe9.mp4``.
"""

import os
import re

_SURROGATE = re.compile("[\udc80-\udcff]")
_ESCAPE = re.compile(rb"\\x([0-9a-f]{2})")


def escaped(path: str) -> str:
    """A path from the operating system as valid text, from which `local_path` finds it again."""
    if path.isascii() or not _SURROGATE.search(path):
        return path
    text = _SURROGATE.sub(lambda byte: f"\\x{ord(byte[0]) & 0xFF:02x}", path)
    if "\\" in path or os.path.lexists(text):  # It would be taken for another file's name.
        data = path.encode(errors="surrogateescape")
        return "".join("/" if byte == ord("/") else f"\\x{byte:02x}" for byte in data)
    return text


def local_path(uri: str) -> str:
    """The path to open for a local URI. A file that has the very name comes first."""
    if "\\x" not in uri or os.path.lexists(uri):
        return uri
    return os.fsdecode(_ESCAPE.sub(lambda byte: bytes([int(byte[1], 16)]), os.fsencode(uri)))
