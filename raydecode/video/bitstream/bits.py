"""A reader of big-endian bit fields."""

from __future__ import annotations


class Malformed(Exception):
    """The bytes break their codec's syntax."""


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
