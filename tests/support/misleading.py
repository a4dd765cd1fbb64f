"""Writes videos whose timestamps, framing or headers mislead, and says what is right for each.

Usage: python -m tests.support.misleading OUTPUT_FOLDER [NAME ...]

Pictures carry their number, as in `tests.support.awkward`. Unless an entry says otherwise, a video
shows pictures 0 to 49 at 160x96 and 25 a second.
"""

from __future__ import annotations

import struct
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import av
from PIL import Image

from tests.support import awkward
from tests.support.awkward import AV1, H264, HEVC, MPEG2, MPEG4, VP8, VP9, Step, edit, remux

FRAGMENTS = "-movflags frag_keyframe+empty_moov"
ENCRYPT = f"-encryption_scheme cenc-aes-ctr -encryption_key {'ab' * 16} -encryption_kid {'cd' * 16}"
DROP = "-vf \"select='not(between(n,10,19))'\""
KEPT = [*range(10), *range(20, 50)]


def encode(options, size=awkward.SIZE, count=50):
    return awkward.encode(options, size=size, count=count)


def rewrite(change) -> Step:
    """Store ``change(number, packet)`` in place of each packet."""

    def step(path):
        plain = path.rename(path.with_stem("plain"))
        with av.open(str(plain)) as source, av.open(str(path), "w") as sink:
            stream = sink.add_stream_from_template(source.streams.video[0], opaque=True)
            packets = (packet for packet in source.demux(video=0) if packet.size)
            for number, packet in enumerate(packets):
                packet = change(number, packet)
                packet.stream = stream
                sink.mux(packet)

    return step


def late_keyframe(hidden=10, late=0, by=5.5) -> Step:
    """An edit list hides the first pictures. One keyframe is stamped later than pictures after it,
    though they are ordinary ones that later pictures refer to."""

    def change(number, packet):
        tick = round(1 / (25 * packet.time_base))
        packet.pts = packet.dts = (number - hidden) * tick
        packet.pts += round(by * tick) * (number == late)
        return packet

    return rewrite(change)


def start_codes_inside(key_prefix, other_prefix) -> Step:
    """Each sample has one length, which covers a prefix unit, a start code and then the picture's
    units. Some phones' slow-motion clips are laid out so."""

    def change(_, packet):
        data, body = bytes(packet), key_prefix if packet.is_keyframe else other_prefix
        while data:
            end = 4 + int.from_bytes(data[:4])
            body, data = body + b"\0\0\0\1" + data[4:end], data[end:]
        new = av.Packet(len(body).to_bytes(4) + body)
        for name in ("pts", "dts", "duration", "time_base", "is_keyframe"):
            setattr(new, name, getattr(packet, name))
        return new

    return rewrite(change)


def matroska_crop(left=0, right=0, top=0, bottom=0, height=96) -> Step:
    """Put PixelCrop elements in the place of the track's UID, lacing flag and language."""

    def change(data):
        sides = zip(b"\xcc\xdd\xbb\xaa", (left, right, top, bottom), strict=True)
        crop = b"".join(bytes([0x54, name, 0x81, pixels]) for name, pixels in sides)
        first, size = data.index(b"\x73\xc5\x88"), data.index(b"\xb0\x81\xa0\xba\x81\x60")
        video = data.rindex(b"\xe0", first, size)
        length = bytearray(data[video + 1 : size])
        length[-1] += len(crop)
        assert data[first + 11 : first + 17] == b"\x9c\x81\0\x22\xb5\x9c"
        fixed = b"\xec\x83\0\0\0" + data[first + 21 : video + 1] + length + crop
        return data[:first] + fixed + data[size : size + 5] + bytes([height]) + data[size + 6 :]

    return edit(change)


def clean_aperture(width, height, right=0, down=0) -> Step:
    """Add a clap box: a size, and its centre's offset. The moov box must come last."""

    def change(data):
        moov = data.rindex(b"moov")
        entry = data.index(b"stsd", moov) + 12
        at = entry + int.from_bytes(data[entry : entry + 4])
        clap = struct.pack(">I4s8i", 40, b"clap", width, 1, height, 1, right, 1, down, 1)
        result = bytearray(data[:at] + clap + data[at:])
        parents = (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd")
        for box in (entry, *(data.index(name, moov) - 4 for name in parents)):
            struct.pack_into(">I", result, box, struct.unpack_from(">I", data, box)[0] + 40)
        return bytes(result)

    return edit(change)


def declared_size(width, height) -> Step:
    def change(data):
        at = data.rindex(b"stsd") + 44
        return data[:at] + struct.pack(">2H", width, height) + data[at + 4 :]

    return edit(change)


def cover_track(path):
    """Put first, as the default track, one larger picture that shows the number 255."""
    awkward.encode("-pix_fmt yuvj420p", first=255, count=1, size=(320, 192))(
        path.with_name("cover.jpg")
    )
    source = path.rename(path.with_stem("source"))
    tracks = "-map 0 -map 1 -c copy -disposition:0 default -disposition:1 0"
    awkward.ffmpeg(f"-i cover.jpg -i {source.name} {tracks}", path)


def as_heif_sequence(data):
    brands = data[8 : int.from_bytes(data[:4])]
    data = data.replace(brands, (b"msf1\0\0\0\0" + 8 * b"hevc")[: len(brands)], 1)
    return data.replace(b"\0\0\0\0vide", b"\0\0\0\0pict")


ANIMATION_MS = [40, 40, 500, 40, 40, 40, 40, 2000]


def animation(**options) -> Step:
    """Eight pictures that last `ANIMATION_MS`. Only their bar codes change."""

    def step(path):
        pictures = [awkward.draw(number) for number in range(8)]
        for picture in pictures:
            picture[32:] = 128
        first, *rest = map(Image.fromarray, pictures)
        first.save(path, save_all=True, append_images=rest, duration=ANIMATION_MS, **options)

    return step


def still(path):
    Image.fromarray(awkward.draw(0)).save(path)


def photo_with_a_second_picture(path):
    first, second = (Image.fromarray(awkward.draw(number)) for number in (0, 1))
    first.save(path, "MPO", save_all=True, append_images=[second])


def from_bytes(marker, before=0) -> Step:
    return edit(lambda data: data[data.index(marker) - before :])


@dataclass(frozen=True)
class Right:
    steps: Sequence[Step]
    numbers: Sequence[int] = range(50)
    size: tuple[int, int] = awkward.SIZE
    window: tuple[int, int] | None = None
    """Where a crop starts in the whole picture, which is then turned by ``turns``."""
    turns: int = 0
    times: Sequence[float] | None = None
    """By default, each picture is shown at its place in the source."""
    path: str = "seeking"


def animated(**options):
    times = [sum(ANIMATION_MS[:count]) / 1000 for count in range(8)]
    return Right([animation(**options)], range(8), times=times, path="sequential")


def dropped(options, path="sequential"):
    return Right([encode(f"{DROP} {options}")], KEPT, path=path)


def trimmed(options):
    return Right([encode(options), late_keyframe()], range(10, 50), path="sequential")


def metadata(codec, options):
    return f"-bsf:v {codec}_metadata={options}"


HEVC_P = f"{HEVC}:bframes=0:keyint=25"
EDGES = "crop_left=6:crop_right=10:crop_top=4"
MKV = f"{H264} -write_crc32 0"
SIDEWAYS = remux("-metadata:s:v rotate=90")
PREFIX_UNITS = start_codes_inside(b"\x6e\xc0\x80\x0f", b"\x4e\x82\x80\x4f")
DELIMITERS = start_codes_inside(b"\x46\x01\x10", b"\x46\x01\x50")

# fmt: off
VIDEOS = {
    "hevc_trimmed_late_keyframe.mp4": trimmed(HEVC_P),
    "h264_trimmed_late_keyframe.mp4": trimmed(f"{H264} -bf 0"),
    "vp9_trimmed_late_keyframe.mp4": trimmed(VP9),
    "h264_start_codes_inside_samples.mp4": Right([encode(H264), PREFIX_UNITS]),
    "h264_start_codes_inside_samples.mkv": Right([encode(H264), PREFIX_UNITS]),
    "hevc_start_codes_inside_samples.mp4": Right([encode(HEVC), DELIMITERS]),
    "h264_dropped_frames.avi": dropped(H264),
    "h264_dropped_frames_no_pyramid.avi": dropped(f"{H264} -b-pyramid none"),
    "h264_dropped_frames_no_b_frames.avi": dropped(f"{H264} -bf 0", "seeking"),
    "h264_dropped_frames_unused_b_frames.avi": dropped(f"{H264} -b_strategy 1 -b-bias -90"),
    "hevc_dropped_frames.avi": dropped(f"{HEVC} -vtag HEVC"),
    "mpeg4_dropped_frames.avi": dropped(MPEG4),
    "mpeg2_dropped_frames.avi": dropped(MPEG2),
    "mjpeg_dropped_frames.avi": dropped("-c:v mjpeg -pix_fmt yuvj420p", "seeking"),
    "animated.avif": Right([encode(AV1)]),
    "sequence.heics": Right([encode(f"{HEVC} -tag:v hvc1 -f mp4"), edit(as_heif_sequence)]),
    "cover_track.mp4": Right([encode(H264), cover_track]),
    "cover_track.mkv": Right([encode(H264), cover_track]),
    "animated.webp": Right([encode("-c:v libwebp_anim")], path="sequential"),
    "uneven.webp": animated(lossless=True),
    "uneven.gif": animated(),
    "uneven.apng": animated(),
    "mpeg4.mp4": Right([encode("-c:v mpeg4")]),
    "h263.3gp": Right([encode("-c:v h263 -q 10", (176, 144))], size=(176, 144), path="sequential"),
    "sorenson.flv": Right([encode("-c:v flv")], path="sequential"),
    "bare.mjpeg": Right([encode("-f mjpeg -q:v 2", (640, 480), 25)], range(25), (640, 480)),
    "bare.pngs": Right([encode("-c:v png -f image2pipe", count=5)], range(5), path="sequential"),
    "vp9_wrong_size.mp4": Right([encode(VP9), declared_size(640, 480)]),
    "h264_container_crop.mkv":
        Right([encode(MKV), matroska_crop(bottom=16)], size=(160, 80), window=(0, 0)),
    "h264_container_crop_all_round.mkv":
        Right([encode(MKV), matroska_crop(3, 8, 5, 2)], size=(149, 89), window=(3, 5)),
    "h264_container_crop_made_already.mkv":
        Right([encode(MKV), matroska_crop(bottom=16, height=112)]),
    "h264_clean_aperture.mp4":
        Right([encode(H264), clean_aperture(140, 80, 4, -2)], size=(140, 80), window=(14, 6)),
    "h264_clean_aperture_sideways.mov":
        Right([encode(H264), SIDEWAYS, clean_aperture(140, 80, 4, -2)],
              size=(80, 140), window=(14, 6), turns=1),
    "h264_smaller_in_the_header.mp4":
        Right([encode(H264), declared_size(156, 90)], size=(156, 90), window=(0, 0)),
    "h264_left_crop.mp4":
        Right([encode(f"{H264} {metadata('h264', EDGES)}")], size=(144, 92), window=(6, 4)),
    "h264_wide_left_crop.avi":
        Right([encode(f"{H264} {metadata('h264', 'crop_left=70')}")],
              size=(90, 96), window=(70, 0), path="sequential"),
    "hevc_left_crop.mkv":
        Right([encode(f"{HEVC} {metadata('hevc', EDGES)}")], size=(144, 92), window=(6, 4)),
}

REFUSED = {
    "h264_encrypted.mp4": ("unsupported_codec", "encrypted", [encode(f"{H264} {ENCRYPT}")]),
    "hevc_encrypted.mp4": ("unsupported_codec", "encrypted", [encode(f"{HEVC} {ENCRYPT}")]),
    "encrypted_fragments.mp4":
        ("unsupported_codec", "encrypted", [encode(f"{H264} {ENCRYPT} {FRAGMENTS}")]),
    "lone.m4s":
        ("not_a_video", "media segment",
         [encode(f"{H264} {FRAGMENTS} -f mp4"), from_bytes(b"moof", 4)]),
    "lone_with_index.m4s":
        ("not_a_video", "media segment",
         [encode(f"{H264} {FRAGMENTS}+dash -f mp4"), from_bytes(b"sidx", 4),
          edit(lambda data: b"\0\0\0\x10stypmsdh\0\0\0\0" + data)]),
    "lone_cluster.webm":
        ("not_a_video", "media segment", [encode(VP8), from_bytes(b"\x1f\x43\xb6\x75")]),
    "init.mp4":
        ("no_video_stream", "initialization segment",
         [encode(f"{H264} {FRAGMENTS}"), edit(lambda data: data[: data.index(b"moof") - 4])]),
    "still.jpg": ("not_a_video", "still picture", [still]),
    "still.png": ("not_a_video", "still picture", [still]),
    "still.webp": ("not_a_video", "still picture", [still]),
    "photo.jpg": ("not_a_video", "still picture", [photo_with_a_second_picture]),
}
# fmt: on


def build(name, folder) -> Path:
    steps = VIDEOS[name].steps if name in VIDEOS else REFUSED[name][2]
    return awkward.build(awkward.video(name, "", *steps), folder)


if __name__ == "__main__":
    for name in sys.argv[2:] or VIDEOS | REFUSED:
        build(name, Path(sys.argv[1]))
