"""Gives a decoder packets, counting them and checking what comes out."""

from __future__ import annotations

import time
from collections.abc import Mapping

from raydecode import watchdog
from raydecode.stats import Stats
from raydecode.video import limits
from raydecode.video.backends import BackendName, Picture, build_of, open_decoder
from raydecode.video.index import KEY, Survey


class Feed:
    """A decoder for one video, which can start at any of its keyframes."""

    def __init__(self, backend: BackendName, survey: Survey, stats: Stats) -> None:
        self._decoder = open_decoder(backend, survey.stream)
        self._backend = backend
        self._survey = survey
        self._stats = stats
        self._is_new = True
        self.is_idle = True
        """Whether the decoder holds no packet of an unfinished run."""

    @property
    def build(self) -> str:
        return build_of(self._backend)

    def send(self, number: int, data: bytes) -> list[Picture]:
        watchdog.beat()
        side_data = self._survey.packets.side_data.get(number)
        if self.is_idle and number:
            # Bring the decoder to the state that the earlier packets would have left.
            side_data = self._side_data_up_to(number)
            if not side_data:
                data = self._survey.setup + data
        self.is_idle = False
        is_key = bool(self._survey.packets.flags[number] & KEY)
        self._stats.packets += 1
        began = time.perf_counter()
        try:
            return self._checked(self._decoder.decode(data, number, side_data, is_key=is_key))
        finally:
            self._stats.decode_seconds += time.perf_counter() - began

    def finish(self) -> list[Picture]:
        self.is_idle = True
        return self._checked(self._decoder.finish())

    def _checked(self, pictures: list[Picture]) -> list[Picture]:
        if pictures and self._is_new:
            limits.check_pixels(*pictures[0].shape)
            self._is_new = False
        return pictures

    def _side_data_up_to(self, number: int) -> Mapping[str, bytes]:
        merged: dict[str, bytes] = {}
        if self._survey.distrust:
            for packet, extra in self._survey.packets.side_data.items():
                if packet <= number:
                    merged.update(extra)
        return merged
