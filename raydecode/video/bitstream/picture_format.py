"""Notices a change of size or colour format in VP8, VP9 and AV1.

H.264, HEVC and MPEG-4 can change only with new codec parameters, which their inspectors notice.
"""

from raydecode.video.bitstream import av1, other_codecs
from raydecode.video.bitstream.base import Bits, Malformed
from raydecode.video.index.model import CodecParameters

_AV1_RECORD_BYTES = 4
_VP9_RGB = 7


class PictureFormat:
    """The format in the first headers that it is shown, to which it holds all later packets."""

    def __init__(self, codec: CodecParameters) -> None:
        self._codec = codec
        self._first: dict[str, object] = {}

    @property
    def key(self) -> tuple[object, ...]:
        return tuple(self._first.values())

    def is_kept_by(self, data: bytes) -> bool:
        """False too if the packet's headers can't be parsed."""
        check = {"vp8": self._vp8, "vp9": self._vp9, "av1": self._av1}.get(self._codec.name)
        try:
            return check is None or check(data)
        except (Malformed, IndexError, av1._Unsupported):
            return False

    def _same(self, field: str, value: object) -> bool:
        return self._first.setdefault(field, value) == value

    def _vp8(self, data: bytes) -> bool:
        return bool(data[0] & 1) or self._same("size", data[6:10])

    def _vp9(self, data: bytes) -> bool:
        starts = other_codecs._frame_offsets(data)
        return all(self._vp9_frame(Bits(data[at : at + 16])) for at in starts)

    def _vp9_frame(self, bits: Bits) -> bool:
        """VP9 specification, 6.2. Any frame may have a new size, not only a keyframe."""
        bits.read(2)
        profile = bits.read(1) | bits.read(1) << 1
        bits.read(profile == 3)
        if bits.read(1):
            return True  # It shows an earlier frame.
        is_key, shown, resilient = not bits.read(1), bits.read(1), bits.read(1)
        is_intra = is_key or (not shown and bits.read(1))
        bits.read(0 if is_key or resilient else 2)
        bits.read(24 if is_intra else 0)
        if is_key or (is_intra and profile):
            depth, space = bits.read(profile >= 2), bits.read(3)
            layout = bits.read(profile & 1 if space == _VP9_RGB else 1 + 3 * (profile & 1))
            if not self._same("colors", (profile, depth, space, layout)):
                return False
        bits.read(0 if is_key else 8 if is_intra else 20)
        if not is_intra and any(bits.read(1) for _ in range(3)):
            return True  # It has the size of one of its references.
        return self._same("size", bits.read(32))

    def _av1(self, data: bytes) -> bool:
        """AV1 specification, 5.9.2. A frame may override the size in the sequence header."""
        # The header's copy may differ in details from the stream's own, which then counts.
        if not self._first and all(each[0] != av1.SEQUENCE_HEADER for each in av1.obus(data)):
            data = self._codec.extradata[_AV1_RECORD_BYTES:] + data
        for kind, _, payload, stop in av1.obus(data):
            if kind == av1.SEQUENCE_HEADER:
                if not self._same("sequence", data[payload:stop]):
                    return False
                self._sequence = av1._read_sequence(Bits(data[payload:stop]))
            elif kind in (av1.FRAME, av1.FRAME_HEADER) and (
                not self._first or self._overrides_size(Bits(data[payload : payload + 2]))
            ):
                return False
        return True

    def _overrides_size(self, bits: Bits) -> bool:
        if bits.read(1):
            return False  # It shows an earlier frame.
        kind, shown = bits.read(2), bits.read(1)
        if kind == av1._SWITCH:
            return True
        bits.read((not shown) + (kind != av1._KEY or not shown) + 1)
        screen_content = self._sequence.screen_content
        if screen_content == av1._SELECT:
            screen_content = bits.read(1)
        bits.read(bool(screen_content) and self._sequence.integer_motion == av1._SELECT)
        return bool(bits.read(1))
