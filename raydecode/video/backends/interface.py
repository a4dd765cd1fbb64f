"""What the engine needs of a decoder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
"""RGB, ``[height, width, 3]``."""


class DecodeError(Exception):
    """The decoder rejected a packet, or patched over damage in it."""

    def __init__(self, cause: str, pictures: Sequence[Picture] = ()) -> None:
        super().__init__(cause)
        self.pictures = list(pictures)
        """What came out all the same, which may include the packet's own picture."""


class Picture(Protocol):
    """A decoded picture in the codec's own format."""

    @property
    def packet(self) -> int | None:
        """The number of the packet that it came from."""

    @property
    def shape(self) -> tuple[int, int]: ...

    def checksum(self) -> int:
        """A CRC-32 of all that decides its pixels."""

    def to_rgb(self) -> Pixels:
        """Its pixels, not yet upright, in memory that the decoder won't touch."""


class Decoder(Protocol):
    def decode(
        self,
        data: bytes,
        number: int,
        side_data: Mapping[str, bytes] | None = None,
        *,
        is_key: bool = False,
    ) -> list[Picture]:
        """Send a packet and take the pictures that are ready, in presentation order.

        The packet's number travels as its timestamp, so that a picture can be traced to its
        packet even where the file's timestamps are missing or repeated. ``is_key`` is the
        container's flag, without which PNG and a few other codecs paint over the last picture.
        """

    def finish(self) -> list[Picture]:
        """Take the pictures still held back, and get ready for a keyframe."""
