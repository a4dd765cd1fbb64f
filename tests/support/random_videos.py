"""Makes a tiny valid video from a seed: any codec, GOP, timestamps, framing and container.

Usage: python -m tests.support.random_videos OUTPUT_FOLDER SEED ...

Encoding is most of the cost, so seeds share a few encodings and differ in how they are stored.
"""

from __future__ import annotations

import functools
import io
import os
import random
import re
import struct
import sys
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate, pairwise
from pathlib import Path

import av

from raydecode.video.synthetic import on_own_thread
from tests.support.awkward import draw

SIZE = (96, 64)
TICK = 3600
"""A frame's length at 25 frames a second, on the clock of MPEG."""
CLOCK = Fraction(1, 90_000)
ENCODINGS = 160

CONTAINERS = {
    "h264": "mp4 mp4 mp4 fragments matroska mpegts avi flv vob nut h264",
    "hevc": "mp4 mp4 mp4 fragments matroska mpegts flv nut hevc",
    "mpeg4": "mp4 matroska mpegts avi avi m4v",
    "mpeg2video": "mp4 matroska mpegts avi vob mpeg2video",
    "vp8": "matroska avi ivf",
    "vp9": "mp4 fragments matroska avi ivf",
    "av1": "mp4 mp4 fragments matroska ivf",
    "mjpeg": "mp4 matroska avi mjpeg",
}
CODECS = 6 * ["h264"] + 5 * ["hevc"] + ["mpeg4", "mpeg2video", *list(CONTAINERS)[2:]]
BARE = ("h264", "hevc", "m4v", "mpeg2video", "mjpeg")
NO_HEADER = (*BARE, "mpegts", "vob")


@dataclass(frozen=True)
class Sample:
    data: bytes
    is_key: bool
    pts: int
    dts: int = 0


@dataclass(frozen=True)
class Encoding:
    codec: str
    about: str
    file: bytes
    """A plain MP4 or, for VP8, Matroska file."""
    samples: tuple[Sample, ...]
    """A sample's pts is the number of its picture."""
    extradata: bytes
    delay: int


@dataclass(frozen=True)
class RandomVideo:
    about: str
    suffix: str
    data: bytes
    times: list[float] | None
    """When each picture, by its bar code, was meant to be shown. None if edits move them."""
    lies: bool
    """Whether only reading every packet can show that its timestamps are out of order."""
    delay: int
    """How many pictures a decoder holds back."""


# Encodings


def _encoder(codec, rng):
    gop, is_open = rng.choice([1, 4, 7, 10, 12, 100]), rng.randint(0, 1)
    b_frames, adapts = rng.choice([0, 1, 2, 3, 5]), rng.random() < 0.2
    if codec == "h264":
        options = (
            f"keyint={gop}:scenecut=0:bframes={b_frames}:b-adapt={adapts:d}:open-gop={is_open}:"
            f"b-pyramid={rng.choice(['none', 'strict', 'normal'])}:ref={rng.choice([1, 3])}:"
            f"slices={rng.choice([1, 1, 2])}:aud={rng.randint(0, 1)}"
        )
        return "libx264", {"preset": "veryfast", "x264-params": options}
    if codec == "hevc":
        options = (
            f"keyint={gop}:scenecut=0:bframes={b_frames}:b-adapt=0:open-gop={is_open}:"
            f"b-pyramid={rng.randint(0, 1)}:aud={rng.randint(0, 1)}:rc-lookahead=8:"
            "log-level=none:pools=none:frame-threads=1:info=0"
        )
        if not is_open and b_frames > 1 and gop > 4 and rng.random() < 0.3:
            options += f":min-keyint={gop}:radl=1"
        return "libx265", {"preset": "ultrafast", "x265-params": options}
    if codec in ("mpeg4", "mpeg2video"):
        options = {"g": str(gop), "bf": str(min(b_frames, 3)), "sc_threshold": "1000000000"}
        return codec, options | ({} if is_open else {"flags": "+cgop"})
    if codec == "av1":
        os.environ.setdefault("SVT_LOG", "1")
        return "libsvtav1", {"preset": "11", "g": str(max(gop, 4)), "svtav1-params": "lp=1"}
    if codec == "mjpeg":
        return codec, {}
    return {"vp8": "libvpx", "vp9": "libvpx-vp9"}[codec], {"g": str(gop), "cpu-used": "8"}


@functools.cache
def _picture(number):
    return draw(number, SIZE)


@functools.cache
@on_own_thread
def encoding(number) -> Encoding:
    rng = random.Random(f"encoding {number}")
    codec = CODECS[number % len(CODECS)]
    encoder, options = _encoder(codec, rng)
    file = io.BytesIO()
    with av.open(file, "w", format="matroska" if codec == "vp8" else "mp4") as container:
        stream = container.add_stream(encoder, rate=25, options=dict(options))
        stream.width, stream.height = SIZE
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        stream.codec_context.thread_count = 1
        for picture in range(rng.randint(18, 32)):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(_picture(picture))))
        container.mux(stream.encode())
    with av.open(io.BytesIO(file.getvalue())) as container:
        stream = container.streams.video[0]
        packets = [packet for packet in container.demux(stream) if packet.size]
        numbers = {pts: rank for rank, pts in enumerate(sorted(packet.pts for packet in packets))}
        samples = tuple(Sample(bytes(p), p.is_keyframe, numbers[p.pts]) for p in packets)
        extradata, delay = stream.codec_context.extradata, stream.codec_context.reorder_depth
    return Encoding(codec, f"{codec} {options}", file.getvalue(), samples, extradata or b"", delay)


# Framing


def _units(data):
    while data:
        end = 4 + int.from_bytes(data[:4])
        yield data[4:end]
        data = data[end:]


def _parameter_sets(source):
    """The units in an avcC or hvcC record."""
    record, units = source.extradata, []
    at, lists = (5, 2) if source.codec == "h264" else (23, record[22])
    for _ in range(lists):
        at += 1 if source.codec == "h264" else 3
        for _ in range(record[at - 1] & 31):
            size = int.from_bytes(record[at : at + 2])
            units.append(record[at + 2 : at + 2 + size])
            at += 2 + size
    return units


def _with_lengths(units):
    return b"".join(len(unit).to_bytes(4) + unit for unit in units)


def _with_start_codes(units):
    return b"".join(b"\0\0\0\1" + unit for unit in units)


def _framed(source, container, rng):
    """How the samples are framed, the samples, and the extradata."""
    in_band = rng.choice(["first", "keyframes"] + ([] if container in NO_HEADER else 3 * ["none"]))
    wanted = [
        (in_band == "keyframes" and sample.is_key) or (in_band == "first" and not number)
        for number, sample in enumerate(source.samples)
    ]
    if source.codec not in ("h264", "hevc"):
        headers = source.extradata if source.codec == "mpeg4" else b""
        samples = [
            replace(sample, data=headers * has_headers + sample.data)
            for sample, has_headers in zip(source.samples, wanted, strict=True)
        ]
        return f"headers in {in_band}", samples, source.extradata
    style = rng.choice(["lengths", "lengths", "lengths", "start codes inside"])
    if container in (*NO_HEADER, "avi") or (container == "nut" and rng.random() < 0.7):
        style = "Annex B"
    elif container == "mp4" and source.codec == "h264" and rng.random() < 0.1:
        style = "Annex B under avcC"
    sets, samples = _parameter_sets(source), []
    delimiter = b"\x09\xf0" if source.codec == "h264" else b"\x46\x01\x50"
    for sample, has_headers in zip(source.samples, wanted, strict=True):
        units = list(_units(sample.data))
        at = int(units[0][0] == delimiter[0])
        units[at:at] = sets * has_headers
        if style == "start codes inside":
            data = _with_lengths([_with_start_codes([delimiter, *units[at:]])[4:]])
        else:
            data = (_with_lengths if style == "lengths" else _with_start_codes)(units)
        samples.append(replace(sample, data=data))
    extradata = _with_start_codes(sets) if style == "Annex B" else source.extradata
    return f"{style}, parameter sets in {in_band}", samples, extradata


# Timestamps


def _clock(container, count, rng):
    """How time passes, and when each picture is shown."""
    kinds = ["even", "even", "gaps", "variable"]
    if container in BARE or container == "vob":
        kinds = ["even"]
    elif container != "avi":
        kinds += ["jitter", "duplicates"] if container in ("mp4", "matroska") else ["jitter"]
    kind, change = rng.choice(kinds), rng.randrange(count)
    steps = {
        "even": lambda _: TICK,
        "gaps": lambda _: TICK * (rng.randint(2, 12) if rng.random() < 0.1 else 1),
        "variable": lambda number: TICK * (3 if number > change else 1),
        "jitter": lambda _: TICK + 90 * rng.randint(-15, 15),
        "duplicates": lambda number: TICK * (number % 9 != 5),
    }[kind]
    return kind, list(accumulate(map(steps, range(count - 1)), initial=0))


def _stamped(samples, shown, delay):
    """Stamp samples as encoders do: the dts are the pts in rising order, ``delay`` places late."""
    decoded = [*range(-delay * TICK, 0, TICK), *shown]
    return [replace(s, pts=shown[s.pts], dts=dts) for s, dts in zip(samples, decoded, strict=False)]


def _misordered(samples, kind, rng):
    pts = [sample.pts for sample in samples]
    if kind == "in decoding order":
        return [replace(sample, pts=sample.dts) for sample in samples]
    at = rng.randrange(len(pts) - 4)
    other = at + rng.randint(1, 3)
    pts[at], pts[other] = pts[other], pts[at]
    early = max(sample.dts - stamp for sample, stamp in zip(samples, pts, strict=True))
    return [replace(s, pts=p, dts=s.dts - early) for s, p in zip(samples, pts, strict=True)]


def _without_some_stamps(data, rng):
    """Turn some timestamps of a transport stream into stuffing."""
    data = bytearray(data)
    for match in list(re.finditer(rb"\0\0\x01\xe0..[\x80-\x8f][\x80\xc0]", data, re.DOTALL))[3:]:
        if rng.random() < 0.3:
            at, size = match.end(), data[match.end()]
            data[at - 1 : at + 1 + size] = bytes([0, size]) + b"\xff" * size
    return bytes(data)


# Containers


def _box(kind, *parts):
    body = b"".join(parts)
    return (8 + len(body)).to_bytes(4) + kind + body


def _table(kind, rows):
    cells = [cell for row in rows for cell in row]
    return _box(kind, struct.pack(f">2i{len(cells)}i", 0, len(rows), *cells))


def _mp4(source, samples, edits, rng):
    """FFmpeg's muxer writes only its own edit lists and sane timestamps, so this is ours.

    An edit is a length and a start, which is -1 for a pause.
    """

    def copied(kind):
        at = source.file.index(kind, source.file.rindex(b"moov")) - 4
        return source.file[at : at + int.from_bytes(source.file[at : at + 4])]

    def on_our_clock(box):
        return box[:20] + struct.pack(">2i", CLOCK.denominator, sum(lengths)) + box[28:]

    head, sizes = _box(b"ftyp", b"isom\0\0\0\0isom"), [len(sample.data) for sample in samples]
    lengths = [after.dts - sample.dts for sample, after in pairwise(samples)] + [TICK]
    keys = [(number,) for number, sample in enumerate(samples, 1) if sample.is_key]
    tables = (
        copied(b"stsd"),
        _table(b"stts", [(1, length) for length in lengths]),
        _table(b"ctts", [(1, sample.pts - sample.dts) for sample in samples]),
        _table(b"stss", keys) * (len(keys) < len(samples) or rng.random() < 0.5),
        _table(b"stsc", [(1, len(samples), 1)]),
        _box(b"stsz", struct.pack(f">3i{len(sizes)}i", 0, 0, len(sizes), *sizes)),
        _table(b"stco", [(len(head) + 8,)]),
    )
    media = _box(b"minf", copied(b"vmhd"), copied(b"dinf"), _box(b"stbl", *tables))
    rows = [(length, max(-1, start - samples[0].dts), 1 << 16) for length, start in edits]
    track = (
        copied(b"tkhd"),
        _box(b"edts", _table(b"elst", rows)) * bool(rows),
        _box(b"mdia", on_our_clock(copied(b"mdhd")), copied(b"hdlr"), media),
    )
    header = _box(b"moov", on_our_clock(copied(b"mvhd")), _box(b"trak", *track))
    return head + _box(b"mdat", *(sample.data for sample in samples)) + header


def _edited(samples, shown, rng):
    """What the edit list does, the samples, and the edits."""
    kind = rng.choice(["none", "whole", "pause", "trim", "trim", "late keyframe", "two parts"])
    a, b, c, d = (shown[at] for at in sorted(rng.sample(range(len(shown)), 4)))
    end = shown[-1] + TICK
    if kind == "late keyframe":
        a = shown[rng.randint(2, 10)]
        late = rng.randrange(0, max(a, 1), 90)
        samples = [replace(samples[0], pts=late), *samples[1:]]
    edits = {
        "none": [],
        "whole": [(end, 0)],
        "pause": [(5 * TICK, -(1 << 30)), (end, 0)],
        "trim": [(rng.choice([d + TICK, end]) - a, a)],
        "late keyframe": [(end - a, a)],
        "two parts": [(b + TICK - a, a), (d + TICK - c, c)],
    }
    return kind, samples, edits[kind]


def _muxed(source, samples, extradata, container, offset):
    fragments = {"movflags": "frag_keyframe+empty_moov"} if container == "fragments" else {}
    file, name = io.BytesIO(), "mp4" if fragments else container
    with av.open(io.BytesIO(source.file)) as plain, av.open(file, "w", name, fragments) as sink:
        stream = sink.add_stream_from_template(plain.streams.video[0], opaque=True)
        stream.codec_context.extradata = extradata or None
        stream.time_base = Fraction(1, 25) if container == "avi" else CLOCK
        for sample in samples:
            packet = av.Packet(len(sample.data))
            packet.update(sample.data)
            packet.stream, packet.time_base, packet.duration = stream, CLOCK, TICK
            packet.pts, packet.dts = sample.pts + offset, sample.dts + offset
            packet.is_keyframe = sample.is_key
            sink.mux(packet)
    return file.getvalue()


def random_video(seed) -> RandomVideo:
    rng = random.Random(seed)
    source = encoding(rng.randrange(ENCODINGS))
    container = rng.choice(CONTAINERS[source.codec].split())
    framing, samples, extradata = _framed(source, container, rng)
    clock, shown = _clock(container, len(samples), rng)
    samples = _stamped(samples, shown, source.delay)
    traits, lies = [source.about, container, framing, clock], False
    if container in ("mp4", "matroska", "mpegts") and clock != "duplicates" and rng.random() < 0.2:
        traits.append(rng.choice(["in decoding order", "two swapped"]))
        samples, lies = _misordered(samples, traits[-1], rng), True
    if container == "mp4":
        edit, samples, edits = ("none", samples, []) if lies else _edited(samples, shown, rng)
        traits.append(f"edit list: {edit} {edits}")
        data = _mp4(source, samples, edits, rng)
    else:
        # MPEG's clock wraps around at 2**33.
        offsets = [0, 0, 36_000 * 90_000, (2**33 // TICK - 25) * TICK]
        offset = 0 if container in ("avi", "vob") else rng.choice(offsets)
        traits.append(f"offset {offset}")
        data = _muxed(source, samples, extradata, container, offset - samples[0].dts)
    if container == "mpegts" and clock == "even" and not lies and rng.random() < 0.5:
        traits.append("some stamps missing")
        data = _without_some_stamps(data, rng)
    is_moved = any("two parts" in trait for trait in traits)
    times = None if is_moved else [float(ticks * CLOCK) for ticks in shown]
    suffix = {"fragments": "mp4", "matroska": "mkv", "mpegts": "ts"}.get(container, container)
    return RandomVideo("; ".join(traits), suffix, data, times, lies, source.delay)


if __name__ == "__main__":
    for seed in sys.argv[2:]:
        video = random_video(int(seed))
        Path(sys.argv[1], f"{seed}.{video.suffix}").write_bytes(video.data)
        print(seed, video.about)
