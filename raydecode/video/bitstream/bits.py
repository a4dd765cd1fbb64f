"""A reader of big-endian bit fields, and a check for blanked bytes."""

from __future__ import annotations

BLANK = bytes(24)
"""Enough zeros to be no accident, and to be quick to search for."""


class Malformed(Exception):
    """The bytes break their codec's syntax."""


def check_blanks(data: bytes, start: int = 0) -> None:
    """In a codec with start codes, a run of zeros can only lead to one, or to the end."""
    at = data.find(BLANK, start)
    if at >= 0 and data[at:].lstrip(b"\0")[:1] not in (b"", b"\1"):
        raise Malformed


class Bits:
    """Reads fields from the start of a few bytes. Reading past their end raises `Malformed`."""

    __slots__ = ("_left", "_value")

    def __init__(self, data: bytes) -> None:
        self._value = int.from_bytes(data)
        self._left = 8 * len(data)

    def read(self, count: int) -> int:
        left = self._left = self._left - count
        if left < 0:
            raise Malformed
        return (self._value >> left) & ((1 << count) - 1)

    def golomb(self) -> int:
        """An unsigned exponential Golomb code."""
        rest = self._value & ((1 << self._left) - 1)
        zeros = self._left - rest.bit_length()
        left = self._left = self._left - 2 * zeros - 1
        if left < 0 or zeros > 32:
            raise Malformed
        return (rest >> left) - 1

    def signed_golomb(self) -> int:
        code = self.golomb()
        return (code + 1) // 2 if code & 1 else -(code // 2)
