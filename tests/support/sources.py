"""Writes folders of frames, logs by the real MCAP writers, and zips. A frame shows its number."""

import functools
import io
import os
from fractions import Fraction

import av
import foxglove
from foxglove import channels, messages
from foxglove.mcap import MCAPCompression, MCAPWriteOptions
from mcap.writer import CompressionType
from mcap_ros2.writer import Writer
from PIL import Image

from raydecode.video.synthetic import on_own_thread
from tests.manifest.reading import write, zip_of
from tests.support.awkward import draw, encode

SIZE = 160, 96
EPOCH = 1_790_000_000_000_000_123
"""When the logs begin, in nanoseconds."""
_ENCODERS = {
    "h264": ("libx264", {"preset": "veryfast", "x264-params": "scenecut=0"}),
    "h265": ("libx265", {"x265-params": "bframes=0:scenecut=0:log-level=none:pools=none"}),
    "vp9": ("libvpx-vp9", {"lag-in-frames": "0", "cpu-used": "8"}),
    "av1": ("libsvtav1", {"preset": "11", "svtav1-params": "lp=1:pred-struct=1"}),
}
_TIME = "\n" + "=" * 80 + "\nMSG: builtin_interfaces/Time\nint32 sec\nuint32 nanosec"
_HEADER = "\n" + "=" * 80 + "\nMSG: std_msgs/Header\nbuiltin_interfaces/Time stamp\nstring frame_id"
_ROS_VIDEO = "builtin_interfaces/Time timestamp\nstring frame_id\nuint8[] data\nstring format"
_ROS_IMAGE = "std_msgs/Header header\nstring format\nuint8[] data" + _HEADER


def frames_in(folder, numbers, name="{:06d}.png"):
    folder.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        Image.fromarray(draw(number % 1000, SIZE)).save(folder / name.format(number), quality=95)
    return folder


@functools.cache
@on_own_thread
def packets(codec, count=40, gop=10, b_frames=0, **own):
    """A camera's packets or images."""
    if codec in ("jpeg", "png"):
        files = [io.BytesIO() for _ in range(count)]
        for number, file in enumerate(files):
            Image.fromarray(draw(number, SIZE)).save(file, codec)
        return [file.getvalue() for file in files]
    os.environ.setdefault("SVT_LOG", "1")
    name, options = _ENCODERS[codec]
    encoder = av.CodecContext.create(name, "w")
    (encoder.width, encoder.height), encoder.pix_fmt = SIZE, "yuv420p"
    encoder.time_base, encoder.framerate, encoder.thread_count = Fraction(1, 25), 25, 1
    encoder.options = {"g": str(gop), "bf": str(b_frames), "b_strategy": "0", **options, **own}
    frames = [av.VideoFrame.from_ndarray(draw(number, SIZE)) for number in range(count)]
    for number, frame in enumerate(frames):
        frame.pts = number
    return [bytes(packet) for frame in (*frames, None) for packet in encoder.encode(frame)]


def decoded(codec, data):
    """The pictures of a start-to-end decode. It passes over what lacks its keyframe."""
    if codec in ("jpeg", "png"):
        return [Image.open(io.BytesIO(each)).convert("RGB") for each in data]
    decoder = av.CodecContext.create({"h265": "hevc", "av1": "libdav1d"}.get(codec, codec), "r")
    decoder.thread_count, frames = 1, []
    for packet in (*map(av.Packet, data), None):
        try:
            frames += decoder.decode(packet)
        except av.InvalidDataError:
            assert not frames
    return [frame.to_ndarray(format="rgb24") for frame in frames]


def camera(topic, codec, data, fps=25, start=0.0):
    """Its messages, as a log time, a topic, a format and bytes."""
    return [(EPOCH + round((start + n / fps) * 1e9), topic, codec, d) for n, d in enumerate(data)]


def foxglove_log(path, sent, compression="zstd", chunk_size=2000, **options):
    kind = {"": None, "zstd": MCAPCompression.Zstd, "lz4": MCAPCompression.Lz4}[compression]
    context, known = foxglove.Context(), {}
    settings = MCAPWriteOptions(compression=kind, chunk_size=chunk_size, **options)
    with foxglove.open_mcap(path, allow_overwrite=True, context=context, writer_options=settings):
        known["/imu"] = foxglove.Channel("/imu", context=context)
        for time, topic, codec, data in sorted(sent, key=lambda each: each[0]):
            name = "CompressedImage" if codec in ("jpeg", "png") else "CompressedVideo"
            if topic not in known:
                known[topic] = getattr(channels, f"{name}Channel")(topic, context=context)
            stamp = messages.Timestamp(*divmod(time, 10**9))
            message = getattr(messages, name)(
                timestamp=stamp, frame_id="cam", data=data, format=codec
            )
            known[topic].log(message, log_time=time)
            known["/imu"].log({"x": 1}, log_time=time)
    return path


def ros_log(path, sent, compression="zstd", chunk_size=2000, sequence=lambda time: 0):
    kind = CompressionType[compression.upper() or "NONE"]
    with open(path, "wb") as file, Writer(file, chunk_size, kind) as writer:
        video = writer.register_msgdef("foxglove_msgs/msg/CompressedVideo", _ROS_VIDEO + _TIME)
        image = writer.register_msgdef("sensor_msgs/msg/CompressedImage", _ROS_IMAGE + _TIME)
        text = writer.register_msgdef("std_msgs/msg/String", "string data")
        for time, topic, codec, data in sorted(sent, key=lambda each: each[0]):
            message = {"frame_id": "c", "header": {"frame_id": "c"}, "format": codec, "data": data}
            schema = video if codec in _ENCODERS else image
            writer.write_message(topic, schema, message, time, sequence=sequence(time))
            writer.write_message("/status", text, {"data": "ok"}, time)
    return path


SOURCES = {
    "zip": ("stored.zip", {}),
    "deflated": ("names.csv", {"root": "defl*.zip"}),
    "mcap": ("one.mcap", {}),
    "topics": ("two.mcap", {"cameras": ["/a", "/b"]}),
    "columns": ("takes.csv", {"cameras": ["a", "b"], "image_fps": 25}),
    "pattern": ("patterns.csv", {"image_fps": 25}),
    "folder": ("frames", {"image_fps": 25}),
}
"""What `lay_out` writes: each manifest and its options. Every video has 40 frames at 25 fps."""


def lay_out(folder):
    encode("-pix_fmt yuv420p -g 10", count=40)(write(folder / "a.mp4"))
    members = {"x/a.mp4": (folder / "a.mp4").read_bytes(), "x/a.txt": b"A caption."}
    write(folder / "stored.zip", zip_of(members))
    write(folder / "deflated.zip", zip_of(members, deflated=True))
    first = camera("/a", "h264", packets("h264"))
    foxglove_log(folder / "one.mcap", first)
    ros_log(folder / "two.mcap", first + camera("/b", "jpeg", packets("jpeg"), start=0.01), "lz4")
    frames_in(folder / "frames", range(40), "{:06d}.jpg")
    write(folder / "names.csv", "uri\na.mp4")
    write(folder / "takes.csv", "a,b\na.mp4,frames/%06d.jpg")
    write(folder / "patterns.csv", "uri\nframes/%06d.jpg")
    return folder


def source_in(place, name):
    """The manifest and the options of one of the `SOURCES`, in a folder or on a store."""
    manifest, options = SOURCES[name]
    root = {"root": f"{place}/{options['root']}"} if "root" in options else {}
    return f"{place}/{manifest}", options | root
