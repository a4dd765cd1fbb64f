"""What every codec's inspector does, and the two that need no knowledge of a bitstream."""

from __future__ import annotations

from abc import ABC, abstractmethod

from raydecode.video.bitstream.bits import Malformed
from raydecode.video.index import DAMAGED, DISPOSABLE, SHOWN, START, CodecParameters


class Inspector(ABC):
    """Takes a stream's packets in decoding order, from its first or from a start.

    After each packet, ``order`` is a number that sorts its picture into presentation order.
    ``distrust`` holds the first thing seen that rules out seeking.
    """

    is_compressed = True
    """Whether a packet's bytes look random, so that zeros at its end are odd."""

    def __init__(self, codec: CodecParameters) -> None:
        self.codec = codec
        self.order = 0
        self.distrust: str | None = None
        self.setup = b""
        self.picture_size: tuple[int, int] | None = None
        self.may_reorder = False
        self.needs_first_packet = False
        self._is_first = True

    def inspect(self, data: bytes, is_key: bool) -> int:
        """The packet's flags. ``is_key`` is what the container says of it."""
        try:
            return self._inspect(data, is_key)
        except (Malformed, IndexError):
            return DAMAGED
        finally:
            self._is_first = False

    def prime(self, setup: bytes) -> None:
        """Take the headers that another inspector found in the stream's first packet."""
        if setup:
            self.inspect(setup, is_key=False)
        self.setup, self.distrust, self._is_first = setup, None, False

    @abstractmethod
    def _inspect(self, data: bytes, is_key: bool) -> int: ...

    def _doubt(self, reason: str) -> None:
        self.distrust = self.distrust or reason

    def _count(self, pictures: int) -> int:
        """`SHOWN` for a packet of one picture. Any other number makes packets useless as frames."""
        if pictures == 1:
            return SHOWN
        self._doubt(f"a packet holds {'several pictures' if pictures else 'no picture to show'}")
        return 0


class IntraInspector(Inspector):
    is_compressed = False

    def _inspect(self, data: bytes, is_key: bool) -> int:
        self.order += 1
        return START | DISPOSABLE | SHOWN


class OpaqueInspector(Inspector):
    is_compressed = False

    def __init__(self, codec: CodecParameters) -> None:
        super().__init__(codec)
        self._doubt(f"the keyframes of {codec.name} can't be verified")

    def _inspect(self, data: bytes, is_key: bool) -> int:
        self.order += 1
        return START if is_key else 0
