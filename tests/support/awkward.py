"""Generate small videos that are ordinary in the wild but awkward to seek in.

Usage: python -m tests.support.awkward OUTPUT_FOLDER [NAME ...]

Every picture shows its source frame number as a bar code (see ``read_number``),
a row of known colours, and a moving texture that makes encoders use B-frames.
Needs numpy and the ffmpeg command. One ffmpeg build always gives the same bytes.
"""

from __future__ import annotations

import argparse
import re
import shlex
import struct
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Picture = NDArray[np.uint8]
Step = Callable[[Path], None]
"""Creates or rewrites the file at the given path."""

FRAMES = 100
SIZE = (160, 96)
CELLS = 12
PATCHES = ((200, 40, 40), (40, 200, 40), (40, 40, 200), (30, 30, 30), (225, 225, 225))


# Pictures


def code_bits(number: int) -> list[bool]:
    """Eight bits of frame number followed by four check bits."""
    word = number << 4 | (number * 7 + (number >> 4) + 5) % 16
    return [bool(word >> shift & 1) for shift in reversed(range(CELLS))]


def draw(number: int, size: tuple[int, int] = SIZE) -> Picture:
    """Draw one RGB frame. By sixths of height: code, its inverse, colours, texture."""
    width, height = size
    y, x = np.mgrid[:height, :width]
    band = y * 6 // height
    phase = (x + 2 * number)[..., None] / (7, 11, 17) + (y + number)[..., None] / (13, -9, 5)
    picture = 128 + 70 * np.sin(phase)
    bars = np.array(code_bits(number))[x * CELLS // width] ^ (band == 1)
    picture[band < 2] = 255 * bars[band < 2, None]
    picture[band == 2] = np.array(PATCHES)[x * len(PATCHES) // width][band == 2]
    return picture.astype(np.uint8)


def sample_band(picture: Picture, band: int, cells: int) -> NDArray[np.float64]:
    """The mean colour at the centre of each cell of a band."""
    height, width = picture.shape[:2]
    rows = picture[int((band + 0.3) * height / 6) : int((band + 0.7) * height / 6) + 1]
    edges = [(int((i + 0.3) * width / cells), int((i + 0.7) * width / cells)) for i in range(cells)]
    return np.array([rows[:, left : right + 1].mean(axis=(0, 1)) for left, right in edges])


def read_number(picture: Picture) -> int | None:
    """The number in an upright RGB frame of any size, or None if it is illegible."""
    contrast = (sample_band(picture, 0, CELLS) - sample_band(picture, 1, CELLS)).mean(axis=1)
    bits = [bool(value > 0) for value in contrast]
    number = sum(bit << shift for shift, bit in enumerate(reversed(bits[:8])))
    return number if abs(contrast).min() > 80 and bits == code_bits(number) else None


# Steps


def ffmpeg(arguments: str, output: Path, stdin: bytes = b"") -> None:
    """Run ffmpeg reproducibly, in the output's folder."""
    command = ["ffmpeg", "-v", "error", "-y", "-filter_threads", "1", *shlex.split(arguments)]
    command += ["-threads", "1", "-fflags", "+bitexact", "-map_metadata", "-1", f"./{output.name}"]
    subprocess.run(command, input=stdin, cwd=output.parent, check=True)


def encode(
    options: str,
    *,
    first: int = 0,
    count: int = FRAMES,
    size: tuple[int, int] = SIZE,
    rate: str = "25",
    two_pass: bool = False,
) -> Step:
    """Encode ``count`` frames, numbered from ``first``."""

    def step(path: Path) -> None:
        raw = b"".join(draw(first + i, size).tobytes() for i in range(count))
        source = f"-f rawvideo -pix_fmt rgb24 -s {size[0]}x{size[1]} -r {rate} -i -"
        for extra in ("-pass 1", "-pass 2") if two_pass else ("",):
            ffmpeg(f"{source} {options} -vsync passthrough {extra}", path, raw)

    return step


def remux(options: str = "", *, before: str = "") -> Step:
    """Copy the packets into a new container of the same kind."""

    def step(path: Path) -> None:
        source = path.rename(path.with_stem("source"))
        ffmpeg(f"{before} -i {source.name} -c copy {options}", path)

    return step


def concat(*parts: Step) -> Step:
    """Join separately encoded parts with ffmpeg's concat demuxer, without re-encoding."""

    def step(path: Path) -> None:
        files = [path.with_stem(f"part{i}") for i in range(len(parts))]
        for part, file in zip(parts, files, strict=True):
            part(file)
        path.with_name("parts.txt").write_text("".join(f"file {file.name}\n" for file in files))
        ffmpeg("-f concat -i parts.txt -c copy", path)

    return step


def append(part: Step, *, skip: int = 0) -> Step:
    """Append the bytes of a second recording, less its first ``skip``."""

    def step(path: Path) -> None:
        tail = path.with_stem("tail")
        part(tail)
        path.write_bytes(path.read_bytes() + tail.read_bytes()[skip:])

    return step


def edit(change: Callable[[bytes], bytes]) -> Step:
    """Rewrite the file's bytes; a file that does not exist yet counts as empty."""

    def step(path: Path) -> None:
        path.write_bytes(change(path.read_bytes() if path.exists() else b""))

    return step


def tone(path: Path) -> None:
    """Write sound with no picture."""
    ffmpeg(f"{SINE} -c:a aac -b:a 16k", path)


def add_cover(path: Path) -> None:
    """Attach a picture that is larger than the video and shows the number 255."""
    encode("-pix_fmt yuvj420p", first=255, count=1, size=(320, 192))(path.with_name("cover.jpg"))
    source = path.rename(path.with_stem("source"))
    ffmpeg(f"-i cover.jpg -i {source.name} -map 0 -map 1 -c copy -disposition:0 attached_pic", path)


# Byte edits


def truncate(data: bytes) -> bytes:
    """Keep the first 60%, like an interrupted download."""
    return data[: len(data) * 6 // 10]


def zero_middle(data: bytes) -> bytes:
    """Blank one kilobyte in the middle, like a lost block."""
    middle = len(data) // 2
    return data[:middle] + bytes(1024) + data[middle + 1024 :]


def damage_second_keyframe(data: bytes) -> bytes:
    """Overwrite eight bytes well inside the second H.264 IDR slice."""
    at = [match.start() for match in re.finditer(rb"\0\0..\x65\x88", data, re.DOTALL)][1] + 400
    return data[:at] + b"\x55" * 8 + data[at + 8 :]


def join_late(data: bytes) -> bytes:
    """Drop the first eighth of a transport stream, like tuning in to a broadcast."""
    return data[len(data) // 188 // 8 * 188 :]


def cut_out_middle(data: bytes) -> bytes:
    """Show only seconds 0-1.2 and 2.4-4 by edit list. The moov box must come last."""
    moov = data.rindex(b"moov")
    elst = data.index(b"elst", moov)
    (delay,) = struct.unpack_from(">i", data, elst + 16)
    (ticks,) = struct.unpack_from(">I", data, data.index(b"mdhd", moov) + 16)
    entries = struct.pack(">7I", 2, 1200, delay, 1 << 16, 1600, delay + ticks * 12 // 5, 1 << 16)
    result = bytearray(data[: elst + 8] + entries + data[elst + 24 :])
    for box in (b"moov", b"trak", b"edts", b"elst"):
        at = data.index(box, moov) - 4
        struct.pack_into(">I", result, at, struct.unpack_from(">I", data, at)[0] + 12)
    return bytes(result)


def pack_b_frames(data: bytes) -> bytes:
    """Repack a 25 fps, video-only MPEG-4 AVI the DivX way: P B B becomes PB B placeholder."""
    vop, group = b"\0\0\1\xb6", b"\0\0\1\xb3"
    movi, idx1 = data.index(b"movi"), data.rindex(b"idx1")
    index = list(struct.iter_unpack("<4sIII", data[idx1 + 8 :]))
    chunks = [data[movi + at + 8 : movi + at + 8 + size] for _, _, at, size in index]
    chunks[0] = chunks[0].replace(group, b"\0\0\1\xb2DivX503b1393p" + group, 1)
    runs: list[list[bytes]] = []
    for chunk in chunks:
        if chunk[chunk.index(vop) + 4] >> 6 == 2:
            runs[-1].append(chunk)
        else:
            runs.append([chunk])
    packed: list[bytes] = []
    for anchor, *b_frames in runs:
        if b_frames:
            tick = (len(packed) + len(b_frames)) % 25
            not_coded = vop + int(f"0101{tick:05b}1001111", 2).to_bytes(2, "big")
            packed += [anchor + b_frames[0], *b_frames[1:], not_coded]
        else:
            packed.append(anchor)
    body, table = b"movi", b""
    for (tag, flags, _, _), chunk in zip(index, packed, strict=True):
        table += struct.pack("<4sIII", tag, flags, len(body), len(chunk))
        body += tag + struct.pack("<I", len(chunk)) + chunk + bytes(len(chunk) % 2)
    riff = data[8 : movi - 4] + struct.pack("<I", len(body)) + body
    riff += b"idx1" + struct.pack("<I", len(table)) + table
    return b"RIFF" + struct.pack("<I", len(riff)) + riff


# The table

SINE = "-f lavfi -i sine=duration=4:sample_rate=16000"
AUDIO = f"{SINE} -c:a aac -b:a 16k"
YUV = "-pix_fmt yuv420p"
H264 = f"-c:v libx264 {YUV} -crf 26 -g 24 -sc_threshold 0 -bf 3 -b_strategy 0"
H264_OPEN = f"{H264} -g 22 -x264-params open-gop=1"
HEVC = (
    f"-c:v libx265 {YUV} -crf 26 -x265-params "
    "log-level=error:pools=none:frame-threads=1:info=0:keyint=22:scenecut=0:bframes=3:b-adapt=0"
)
VP8 = f"-c:v libvpx {YUV} -b:v 120k -g 24"
VP9 = f"-c:v libvpx-vp9 {YUV} -b:v 100k -g 24 -cpu-used 4"
AV1 = f"-c:v libaom-av1 {YUV} -crf 35 -g 24 -cpu-used 8"
MPEG4 = f"-c:v mpeg4 {YUV} -q:v 6 -g 24 -bf 2 -sc_threshold 1000000000"
MPEG2 = f"-c:v mpeg2video {YUV} -q:v 8 -g 15 -bf 2 -sc_threshold 1000000000"
ALT_REF = "-auto-alt-ref 1 -lag-in-frames 16 -g 50"
MOOV_FIRST = "-movflags +faststart"
GAPS = "-vf \"setpts='if(lt(N,30),N,if(lt(N,60),3*N-60,N+60))'\""
BT709_FULL = (
    "-vf scale=out_color_matrix=bt709:out_range=pc -color_range pc "
    "-colorspace bt709 -color_primaries bt709 -color_trc bt709"
)
HDR10 = (
    "-vf scale=out_color_matrix=bt2020 -pix_fmt yuv420p10le "
    "-colorspace bt2020nc -color_primaries bt2020 -color_trc smpte2084"
)
ERROR_PAGE = b"<!DOCTYPE html><html><body><h1>403 Forbidden</h1></body></html>\n"
FLV_HEADER_SIZE = 13


@dataclass(frozen=True)
class Video:
    name: str
    about: str
    steps: tuple[Step, ...]


def video(name: str, about: str, *steps: Step) -> Video:
    return Video(name, about, steps)


def first_half(options: str) -> Step:
    return encode(options, count=50)


def second_half(options: str, size: tuple[int, int] = (240, 144)) -> Step:
    return encode(options, first=50, count=50, size=size)


# fmt: off
VIDEOS = (
    video("h264_moov_first.mp4", "control: B-frames, interleaved sound",
          encode(f"{AUDIO} {H264} {MOOV_FIRST}")),
    video("h264_moov_last.mp4", "control: index at the end, 29.97 fps",
          encode(H264, rate="30000/1001")),
    video("h264_fragmented.mp4", "no frame count in the header",
          encode(f"{H264} -movflags frag_keyframe+empty_moov+default_base_moof")),
    video("h264_cut_copy.mp4", "cut without re-encoding: an edit list hides the first keyframe",
          encode(f"{AUDIO} {H264}"), remux(before="-ss 0.6")),
    video("h264_two_edits.mov", "an edit list removes the middle",
          encode(H264), edit(cut_out_middle)),
    video("h264_late_start.mp4", "the first timestamp is ten hours",
          encode(f"{H264} -output_ts_offset 36000", rate="30000/1001")),
    video("h264_variable_rate.mp4", "the frame rate drops to a third and recovers",
          encode(f"{GAPS} {H264}")),
    video("h264_open_gop.mp4", "B-frames refer across keyframes",
          encode(H264_OPEN)),
    video("h264_open_gop_cut.mkv", "starts with B-frames whose reference was cut off",
          encode(H264_OPEN), remux(before="-ss 1.2")),
    video("h264_intra_refresh.mp4", "keyframes are only gradual recovery points",
          encode(f"{H264} -bf 0 -refs 1 -intra-refresh 1")),
    video("h264_duplicate_pts.mkv", "every tenth frame repeats a timestamp",
          encode(f"{H264} -bf 0"), remux("-bsf:v \"setts=ts='TS-40*eq(mod(N\\,10)\\,9)'\"")),
    video("h264_rotated.mov", "stored sideways with a display matrix",
          encode(f"-vf transpose=clock {H264}"), remux("-metadata:s:v rotate=90")),
    video("h264_360x360.mp4", "sides that are not multiples of 16",
          encode(f"{H264} -crf 32", size=(360, 360), count=60)),
    video("h264_bt709_full.mp4", "full-range BT.709 colour",
          encode(f"{H264} {BT709_FULL}")),
    video("h264_cover_art.mp4", "a second video stream holds a thumbnail",
          encode(H264), add_cover),
    video("h264_resized.mp4", "joined parts of different sizes",
          concat(first_half(H264), second_half(H264))),
    video("h264_resized.flv", "a live recording with a second sequence header",
          first_half(H264),
          append(second_half(f"{H264} -output_ts_offset 2.08"), skip=FLV_HEADER_SIZE)),
    video("h264_plain.flv", "no index",
          encode(H264)),
    video("h264_b_frames.avi", "reordered frames without presentation timestamps",
          encode(H264)),
    video("h264_plain.ts", "frames split over 188-byte packets; starts at 1.4 s",
          encode(f"{AUDIO} {H264}")),
    video("h264_joined_late.ts", "starts between keyframes",
          encode(H264), edit(join_late)),
    video("h264_clock_reset.ts", "two recordings end to end, so timestamps restart",
          first_half(H264), append(second_half(H264, SIZE))),
    video("h264_raw.h264", "no container and no timestamps",
          encode(H264)),
    video("h264_raw_wrapped.mp4", "a raw stream copied into MP4: timestamps follow decode order",
          encode(f"{H264} -f h264"), remux(before="-v fatal -f h264 -r 25")),
    video("hevc_open_gop.mp4", "the x265 default: CRA keyframes with leading pictures",
          encode(f"{HEVC} -tag:v hvc1")),
    video("hevc_open_gop_cut.mp4", "starts with leading pictures that decoders drop",
          encode(HEVC), remux("-avoid_negative_ts make_zero", before="-ss 1.2")),
    video("hevc_hdr10.mov", "10-bit BT.2020 PQ",
          encode(f"{HEVC} {HDR10} -tag:v hvc1")),
    video("vp8_alt_ref.webm", "invisible frames in packets of their own",
          encode(f"{VP8} {ALT_REF}", two_pass=True)),
    video("vp8_live.webm", "like a browser recording: no duration, no cues, uneven rate",
          encode(f"{GAPS} {VP8} -live 1")),
    video("vp9_alt_ref.webm", "invisible frames inside superframes",
          encode(f"{VP9} {ALT_REF}", two_pass=True)),
    video("vp9_odd_size.webm", "odd width and height with subsampled chroma",
          encode(VP9, size=(163, 97))),
    video("av1_plain.mp4", "hidden frames shown later",
          encode(AV1)),
    video("mpeg4_packed_b.avi", "DivX-style packed B-frames",
          encode(f"{MPEG4} -vtag DX50 -flags +bitexact"), edit(pack_b_frames)),
    video("mpeg4_dropped_frames.avi", "empty chunks stand for dropped frames",
          encode(f"{GAPS} {MPEG4} -bf 0")),
    video("mpeg2_interlaced.ts", "broadcast style, open GOP",
          encode(f"{MPEG2} -flags +ildct+ilme -top 1")),
    video("mpeg2_program.mpg", "only some frames carry timestamps",
          encode(MPEG2)),
    video("mjpeg_plain.avi", "control: every frame is a keyframe",
          encode("-c:v mjpeg -pix_fmt yuvj420p -q:v 16", count=60)),
    video("gif_partial_frames.gif", "frames paint over their predecessors",
          encode("-sws_dither none -pix_fmt rgb8", size=(96, 48), count=60)),
    video("broken_truncated_moov_first.mp4", "the index lists frames that are missing",
          encode(f"{H264} {MOOV_FIRST}"), edit(truncate)),
    video("broken_truncated_moov_last.mp4", "the index is missing",
          encode(H264), edit(truncate)),
    video("broken_damaged.mp4", "a kilobyte of zeros in mid-stream",
          encode(f"{H264} {MOOV_FIRST}"), edit(zero_middle)),
    video("broken_bit_rot.mp4", "eight bad bytes inside a keyframe; the framing is intact",
          encode(f"{H264} {MOOV_FIRST}"), edit(damage_second_keyframe)),
    video("broken_empty.mp4", "zero bytes",
          edit(lambda _: b"")),
    video("broken_error_page.mp4", "HTML saved under a video's name",
          edit(lambda _: ERROR_PAGE)),
    video("broken_audio_only.mp4", "no video stream",
          tone),
    video("broken_audio_with_cover.mp4", "the only video stream is a thumbnail",
          tone, add_cover),
)
# fmt: on


def build(entry: Video, folder: Path) -> Path:
    """Write one video into the folder and return its path."""
    target = folder / entry.name
    is_new = not target.exists()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        path = Path(scratch, entry.name)
        for step in entry.steps:
            step(path)
        # Another test process may have made it meanwhile, and be reading it.
        return target if is_new and target.exists() else path.replace(target)


def main() -> None:
    parser = argparse.ArgumentParser(description="Generate small, awkward test videos.")
    parser.add_argument("folder", type=Path, help="where to write the videos")
    parser.add_argument("names", nargs="*", help="the videos to write (default: all)")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {entry.name for entry in VIDEOS}:
        parser.error(f"unknown videos: {', '.join(sorted(unknown))}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for entry in VIDEOS:
        if not arguments.names or entry.name in arguments.names:
            size = build(entry, arguments.folder).stat().st_size
            print(f"{entry.name:34}{size:8} bytes  {entry.about}", flush=True)


if __name__ == "__main__":
    main()
