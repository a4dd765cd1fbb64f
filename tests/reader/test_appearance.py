"""Anamorphic pixels, more than 8 bits, alpha and files with several streams."""

import json

import numpy as np
import pytest
from PIL import Image

import raydecode as rd
from tests.support import awkward
from tests.support.command import invoke
from tests.support.tables import extracted_rows

BACKENDS = ["torchcodec", "pyav"]


def test_square_pixels_stretch_anamorphic_video(tmp_path):
    awkward.encode("-vf setsar=3/2 -pix_fmt yuv420p", count=3)(path := tmp_path / "wide.mp4")
    frames = rd.FrameReader(square_pixels=True).get_frames_at(path, [2]).numpy()
    assert (frames.shape, awkward.read_number(frames[0])) == ((1, 96, 240, 3), 2)
    assert rd.FrameReader().probe(path).pixel_aspect == 1.5
    assert rd.FrameReader(square_pixels=True, size=48).get_frames_at(path, [2]).shape == (
        1,
        48,
        120,
        3,
    )


@pytest.mark.parametrize(
    ("pixel_format", "raw", "stored", "dtype", "channels", "encodings"),
    [
        ("gray16", "gray16le", "gray16le", np.uint16, 1, ["tensor", "raw", "png"]),
        ("gray", "gray", "gray", np.uint8, 1, ["png"]),
        ("rgba", "rgba", "bgra", np.uint8, 4, ["raw", "png"]),
        ("rgb48", "rgb48le", "gbrp16le", np.uint16, 3, ["raw"]),
    ],
)
def test_lossless_video_comes_out_bit_for_bit(
    tmp_path, pixel_format, raw, stored, dtype, channels, encodings
):
    true = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (4, 30, 50, channels), dtype)
    source = f"-f rawvideo -pix_fmt {raw} -s 50x30 -i - -c:v ffv1 -pix_fmt {stored}"
    awkward.ffmpeg(source, path := tmp_path / "deep.mkv", true.tobytes())
    np.testing.assert_array_equal(
        rd.FrameReader(pixel_format=pixel_format).get_frames_at(path, [3, 0]), true[[3, 0]]
    )
    for encoding in encodings:
        options = {
            "pixel_format": pixel_format,
            "encoding": encoding,
            "crop": (30, 50),
            "num_actors": 0,
        }
        report = rd.extract([path], out := tmp_path / encoding, **options)
        np.testing.assert_array_equal([row["frame"] for row in extracted_rows(out)], true)
        assert 0.2 < rd.plan([path], **options).bytes_written / report.bytes_written < 2
    for source in (out, path):
        invoke("preview", source, sheet := tmp_path / "sheet.png", "--pixel-format", pixel_format)
        assert np.asarray(Image.open(sheet))[20:100, 20:180].std() > 10


def test_16_bits_without_the_option_are_warned_of_once(tmp_path, caplog):
    awkward.encode("-c:v ffv1 -pix_fmt gray16le", count=2)(path := tmp_path / "deep.mkv")
    rd.extract([path, path], tmp_path / "out", num_actors=0)
    assert caplog.text.count("pixel_format") == 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_stream_index_picks_a_track(plain, tmp_path, backend):
    awkward.encode("-pix_fmt yuv420p", first=100, count=20, size=(96, 48))(
        second := tmp_path / "b.mp4"
    )
    sources = f"-i {plain} -f lavfi -i sine=d=1 -i {second} -map 0:v -map 1 -map 2 -c:v copy"
    awkward.ffmpeg(sources, path := tmp_path / "tracks.mp4")
    frames = rd.FrameReader(stream_index=2, backend=backend).get_frames_at(path, [3, -1]).numpy()
    assert [*map(awkward.read_number, frames)] == [103, 119]
    info = json.loads(invoke("probe", path, "--json", "--times", "--stream-index", 2))
    assert [each["type"] for each in info["streams"]] == ["video", "audio", "video"]
    assert (info["stream_index"], len(info["frame_times"])) == (2, 20)
    for index in (1, 3):
        with pytest.raises(rd.VideoError, match=f"stream {index}"):
            rd.FrameReader(stream_index=index, backend=backend).get_frames_at(path, [0])
