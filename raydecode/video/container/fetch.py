"""Reads the bytes of chosen packets, by byte range or by demuxing again."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, Protocol

import av
from av.container import InputContainer

from raydecode.errors import VideoError
from raydecode.storage.source import ByteSource, read_ranges
from raydecode.video.container.demux import SourceFile, open_container, video_packets
from raydecode.video.index.model import KEY, Ints, Survey

_SEEKS_BY_BYTE = ("mpegts", "mpeg")
_RANGES_AT_ONCE = 1 << 15
# Reading on is quicker than a seek over a gap this small.
_SHORT_GAP = 256 << 10
_PACKETS_TO_RESYNC = 8


class Fetcher(Protocol):
    def read(self, numbers: Ints) -> Iterator[bytes]:
        """The bytes of each packet in turn. Only the latest iterator may be used."""

    def close(self) -> None: ...


def fetcher_for(source: ByteSource, survey: Survey) -> Fetcher:
    if survey.packets.checksum is None:
        return RangeFetcher(source, survey)
    return DemuxingFetcher(source, survey)


class RangeFetcher:
    """For packets that are contiguous byte ranges of the file."""

    def __init__(self, source: ByteSource, survey: Survey) -> None:
        self._source = source
        self._packets = survey.packets

    def read(self, numbers: Ints) -> Iterator[bytes]:
        def start(at: int) -> Iterator[bytes]:
            part = numbers[at : at + _RANGES_AT_ONCE]
            starts = self._packets.offset[part]
            stops = starts + self._packets.size[part]
            return read_ranges(
                self._source, list(zip(starts.tolist(), stops.tolist(), strict=True))
            )

        def all_parts(first: Iterator[bytes]) -> Iterator[bytes]:
            yield from first
            for at in range(_RANGES_AT_ONCE, len(numbers), _RANGES_AT_ONCE):
                yield from start(at)

        return all_parts(start(0))

    def close(self) -> None:
        pass


class DemuxingFetcher:
    """For packets that the container splits or rewrites. Each is identified by its checksum."""

    def __init__(self, source: ByteSource, survey: Survey) -> None:
        self._source = source
        self._packets = survey.packets
        self._number = survey.stream.number
        self._seeks = survey.stream.container in _SEEKS_BY_BYTE
        self._container: InputContainer | None = None
        self._stream: Iterator[av.Packet[Any]] = iter(())
        self._next = 0

    def read(self, numbers: Ints) -> Iterator[bytes]:
        for number in map(int, numbers):
            data = self._jump_to(number) or self._read_to(number)
            if data is None:
                self.close()
                self._seeks = False
                data = self._read_to(number)
            if data is None:
                raise VideoError("changed", f"packet {number} is not what it was when indexed")
            yield data

    def close(self) -> None:
        self._stream = iter(())
        if self._container is not None:
            self._container.close()
            self._container = None

    def _open(self) -> InputContainer:
        self.close()
        self._file = SourceFile(self._source)
        self._container, self._video = open_container(self._file, self._number)
        self._stream, self._next = video_packets(self._container, self._video), 0
        return self._container

    def _read_to(self, number: int) -> bytes | None:
        if self._container is None or number < self._next:
            self._open()
        packet = None
        with suppress(av.FFmpegError):
            packet = next(islice(self._stream, number - self._next, None), None)
        self._file.check()
        self._next = number + 1
        return self._verified_bytes(packet, number)

    def _jump_to(self, number: int) -> bytes | None:
        """Seek to a keyframe that is not just ahead, and give its bytes if that works."""
        offsets = self._packets.offset
        offset = int(offsets[number])
        if not self._seeks or offset < 0 or not self._packets.flags[number] & KEY:
            return None
        here = self._next if self._container else 0
        if here <= number and offset - offsets[here] < _SHORT_GAP:
            return None
        container = self._container or self._open()
        with suppress(av.FFmpegError):
            container.seek(offset, unsupported_byte_offset=True)
            self._stream = video_packets(container, self._video)
            for packet in islice(self._stream, _PACKETS_TO_RESYNC):
                if packet.pos == offset and (data := self._verified_bytes(packet, number)):
                    self._next = number + 1
                    return data
        self._file.check()
        self.close()
        return None

    def _verified_bytes(self, packet: av.Packet[Any] | None, number: int) -> bytes | None:
        checksums = self._packets.checksum
        if packet is None or checksums is None or packet.size != self._packets.size[number]:
            return None
        data = bytes(packet)
        return data if zlib.crc32(data) == checksums[number] else None
