"""`FrameReader` gives the release's rows, pixels, random draws and errors."""

import re

import pytest

import raydecode as rd
from tests.golden import functions, inputs
from tests.golden.expected import digest

both_backends = pytest.mark.parametrize("backend", ["pyav", "torchcodec"])

TWO = ["plain.mp4", "h264_variable_rate.mp4"]
SPANS = [
    {"uri": "plain.mp4", "start": 0.51, "end": 2.0, "label": 1},
    {"uri": "h264_variable_rate.mp4", "start": None, "end": 1.7, "label": 2},
    {"uri": "plain.mp4", "start": 3.1, "end": 99.0, "label": 3},
]
FRAMES = {"uri": [*TWO, *TWO], "frame_index": [99, 0, 24, 61], "label": [1, 2, 3, 4]}
TIMES = {"uri": [*TWO, *TWO, *TWO], "timestamp": [0.0, 1.25, 1.0, 1.3195, 3.33, 5.0]}
GOOD = [{"uri": uri, "frame_index": 5} for uri in ("plain.mp4", "broken_truncated_moov_first.mp4")]
BAD = [
    {"uri": "plain.mp4", "frame_index": 100},
    {"uri": "plain.mp4", "frame_index": None},
    {"uri": "plain.mp4", "frame_index": 0, "offset": -1},
    {"uri": "pack.bin", "frame_index": 0, "offset": 512, "length": 10**6},
    {**inputs.IN_PACK[0], "frame_index": 300},
    *({"uri": uri, "frame_index": 0} for uri in ("", "missing.mp4", "empty.mp4", "page.mp4")),
    {"uri": "broken_audio_only.mp4", "frame_index": 0},
    {"uri": "broken_truncated_moov_first.mp4", "frame_index": 99},
]
CODECS = [
    "plain.mp4",
    "counted.avi",
    "av1_plain.mp4",
    "h264_open_gop_cut.mkv",
    "h264_resized.mp4",
    "h264_rotated.mov",
    "h264_variable_rate.mp4",
    "hevc_open_gop.mp4",
    "vp9_alt_ref.webm",
]
SAMPLERS = {
    "every": rd.Every(17),
    "keyframes": rd.Keyframes(),
    "fps": rd.Fps(1.5),
    "fps above the video's": rd.Fps(40),
    "uniform": rd.Uniform(9),
    "stack": rd.Uniform(3, stack=True),
    "clips": rd.Clips(3, stride=4, count=2),
    "clips back to back": rd.Clips(4, stride=9, count=None),
    "clips at a rate": rd.Clips(3, count=2, fps=4),
    "clips at a rate back to back": rd.Clips(3, count=None, fps=2),
    "random clips": rd.Clips(2, stride=3, count=3, random=True),
    "random clips at a rate": rd.Clips(2, count=2, random=True, fps=5),
    "own": functions.from_the_timeline,
    "own random": functions.three_at_random,
    "own clips": functions.Pairs(3),
    "own that drops rows": functions.nothing_after_the_start,
}
ROWS = [{"uri": "plain.mp4", "start": None, "end": None, "label": 0}, *SPANS]
CASES = {
    **{name: (ROWS, {"sample": each, "on_error": "keep"}) for name, each in SAMPLERS.items()},
    **{name: ([name], {"sample": rd.Uniform(4)}) for name in CODECS},
    "hevc_hdr10.mov": (["hevc_hdr10.mov"], {"sample": rd.Uniform(4), "tone_map": False}),
    "no sampler": (SPANS[2:], {}),
    "frame indices": (FRAMES, {}),
    "timestamps": (TIMES, {}),
    "lists of frames": ({"uri": TWO, "frame_index": [[9, 1, 9], [99, 50, 0]]}, {}),
    "lists of times": ({"uri": TWO, "timestamp": [[2.0, 0.5], [1.25, 1.3]]}, {}),
    "window on frames": (FRAMES, {"sample": rd.Window([-2, 0, 1])}),
    "window on times": (TIMES, {"sample": "window:-1,0,5"}),
    "byte ranges": (inputs.IN_PACK, {"sample": rd.Uniform(2)}),
    "tolerance": (TWO, {"sample": rd.Uniform(8), "tolerance": 0.3}),
    "tolerance in a stack": (TWO, {"sample": rd.Uniform(4, stack=True), "tolerance": 1}),
    "size as a side": (["plain.mp4", "h264_rotated.mov"], {"sample": "uniform:2", "size": 37}),
    "size as a pair": (FRAMES, {"size": (30, 20)}),
    "size as text": (FRAMES, {"size": "200x120"}),
    "crop": (FRAMES, {"crop": (31, 45)}),
    "size and crop": (FRAMES, {"size": 33, "crop": 30}),
    "transform": (FRAMES, {"size": 16, "transform": functions.channel_sums}),
    "transform of clips": (TWO, {"sample": "clips:2", "crop": 8, "transform": functions.as_floats}),
    "kept columns": (SPANS, {"sample": "uniform:1", "keep_columns": ["label", "uri"]}),
    "errors kept": (GOOD + BAD, {"on_error": "keep", "size": (8, 8)}),
    "errors skipped": (BAD + GOOD, {"on_error": "skip"}),
    "too small": (FRAMES, {"crop": 100, "on_error": "keep"}),
    "mixed sizes": (
        {"uri": ["h264_resized.mp4"] * 2, "frame_index": [[0, 1], [0, 99]]},
        {"on_error": "keep"},
    ),
}


@both_backends
@pytest.mark.parametrize("name", CASES)
def test_rows_and_pixels_are_the_releases(name, backend, golden, videos):
    rows, options = CASES[name]
    table = rd.FrameReader(root=videos, backend=backend, **options).read(rows)
    golden.check_table(f"frames/{name}", table, backend, folder=videos)


@both_backends
@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_lerobot_steps_are_the_releases(version, backend, golden):
    table = rd.FrameReader(backend=backend, size=16).read(inputs.LEROBOT / version)
    golden.check_table(f"frames/lerobot {version}", table, backend)


@both_backends
def test_frames_at_indices_are_the_releases(backend, golden, videos):
    reader, place = rd.FrameReader(backend=backend, size=(20, 30)), {"offset": 512, "length": 18501}
    frames = reader.get_frames_at(videos / "pack.bin", [9, 1, 9, 99], **place)
    golden.check("frames/at indices", [str(frames.dtype), *frames.shape])
    golden.check_pixels("frames/at indices", digest(frames.numpy().tobytes()), backend)


@pytest.mark.parametrize(
    ("seed", "epoch", "row_ids"),
    [(0, 0, None), (1, 0, None), (0, 1, None), (0, 0, [7, 2**40]), (2**64 - 1, 1000, [5, 5])],
)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("clips", {"sample": rd.Clips(2, count=4, random=True), "crop": 8}),
        ("own sampler", {"sample": functions.three_at_random, "crop": 8}),
        ("crop", {"sample": rd.Uniform(4), "crop": (20, 30), "random_crop": True}),
        ("flip", {"sample": rd.Uniform(8), "crop": 20, "random_flip": True}),
        ("all", {"sample": "clips:2,random", "crop": 20, "random_crop": True, "random_flip": True}),
    ],
)
def test_random_draws_are_the_releases(name, options, seed, epoch, row_ids, golden, videos):
    reader = rd.FrameReader(root=videos, backend="pyav", seed=seed, **options)
    table = reader.read(["plain.mp4"] * 2, epoch=epoch, row_ids=row_ids)
    drawn = table.select([n for n in table.schema.names if not n.endswith(("uri", "time", "pad"))])
    golden.check_table(f"draws/{name} {seed} {epoch} {row_ids}", drawn, "pyav")


@pytest.mark.parametrize("row", BAD)
def test_a_bad_row_has_the_releases_kind_and_message(row, golden, videos):
    with pytest.raises(rd.VideoError) as raised:
        rd.FrameReader(root=videos, backend="pyav").read([row])
    texts = [raised.value.kind, raised.value.cause, raised.value.video, str(raised.value)]
    golden.check(f"errors/{row}", [text.replace(f"{videos}/", "") for text in texts])


@pytest.mark.parametrize(
    ("name", "manifest", "options"),
    [
        ("unknown option", TWO, {"sise": 8}),
        ("bad size", TWO, {"size": 0}),
        ("bad sampler", TWO, {"sample": "often"}),
        ("bad choice", TWO, {"on_error": "ignore"}),
        ("crop over size", TWO, {"size": 8, "crop": 9}),
        ("sampler on frames", FRAMES, {"sample": "every:2"}),
        ("window without frames", TWO, {"sample": "window:0"}),
        ("unknown column", TWO, {"keep_columns": ["label"]}),
        ("no uri", {"label": [1]}, {}),
        ("reserved column", {"uri": TWO, "row_id": [1, 2]}, {}),
        ("frame and time", {"uri": TWO, "frame_index": [1, 2], "timestamp": [1, 2]}, {}),
        ("short row", {"m.csv": "uri,a,b\nplain.mp4,1,2\n\nplain.mp4,1\n"}, {}),
        ("open quote", {"m.csv": 'uri,a\nplain.mp4,"x\nplain.mp4,y\n'}, {}),
        ("text after a quote", {"m.csv": 'uri,a\nplain.mp4,"x"y\n'}, {}),
        ("thousands", {"m.csv": "uri,frame_index\nplain.mp4,1.200\n"}, {}),
        ("timecode", {"m.csv": "uri,timestamp\nplain.mp4,00:01:02:15\n"}, {}),
        ("windows-1252", {"m.csv": "uri,a\nplain.mp4,é\n".encode("cp1252")}, {}),
        ("bad json", {"m.jsonl": '{"uri": "plain.mp4"}\n\n{"uri": \n'}, {}),
    ],
)
def test_a_bad_call_has_the_releases_error(name, manifest, options, golden, videos, tmp_path):
    with pytest.raises(rd.RaydecodeError) as raised:
        rd.FrameReader(root=videos, backend="pyav", **options).read(
            inputs.saved(manifest, tmp_path)
        )
    message = str(raised.value).replace(f"{tmp_path}/", "")
    if name in ("bad sampler", "no uri"):  # These go on to name newer options.
        kind, released = golden.expected(f"errors/{name}", [raised.type.__name__, message])
        assert kind == raised.type.__name__
        assert re.match(".*".join(map(re.escape, released.split())), message)
    else:
        golden.check(f"errors/{name}", [raised.type.__name__, message])
