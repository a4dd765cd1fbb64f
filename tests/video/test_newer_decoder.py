"""By default PyAV decodes ordinary H.264 and HEVC, and every pixel is still TorchCodec's."""

import pytest

import raydecode as rd
from raydecode.video.decode.backends import newer_decoder
from tests.support import awkward

SOURCE = "-f lavfi -i testsrc2=s={}:d=0.2,noise=alls=30"
KINDS = {
    "plain": ("128x72", "-c:v libx264"),
    "ragged": ("150x66", "-c:v libx264 -colorspace bt709"),
    "full range": ("96x64", "-c:v libx264 -pix_fmt yuvj420p"),
    "interlaced": ("128x64", "-c:v libx264 -flags +ildct+ilme -top 1"),
    "bt2020": ("128x64", "-c:v libx264 -colorspace bt2020nc"),
    "240m": ("130x64", "-c:v libx264 -colorspace smpte240m"),
    "hlg": ("128x64", "-c:v libx264 -colorspace bt2020nc -color_trc arib-std-b67"),
    "hevc": ("136x72", "-c:v libx265 -x265-params log-level=none"),
}


def assert_same(path, **options):
    default, named = (
        rd.FrameReader(backend=backend, on_error="keep", **options).read([str(path)])
        for backend in ("auto", "torchcodec")
    )
    assert default.select(["frame", "frame_time"]).equals(named.select(["frame", "frame_time"]))


@pytest.fixture
def opened(monkeypatch):
    """The codecs that PyAV has been asked to decode."""
    codecs, real = [], newer_decoder.open_decoder
    monkeypatch.setattr(
        newer_decoder, "open_decoder", lambda stream: codecs.append(stream.codec) or real(stream)
    )
    return codecs


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("converts_alike", [True, False])
def test_the_pixels_are_torchcodecs(kind, converts_alike, opened, tmp_path, monkeypatch):
    size, codec = KINDS[kind]
    awkward.ffmpeg(f"{SOURCE.format(size)} {codec}", path := tmp_path / "a.mp4")
    if not converts_alike:
        monkeypatch.setattr(newer_decoder, "_converts_alike", lambda *_: False)
    assert_same(path)
    assert_same(path, size=40, tone_map=False)
    assert len(opened) == 2


@pytest.mark.parametrize("name", [entry.name for entry in awkward.VIDEOS])
def test_an_awkward_video_gives_the_same_frames(awkward_videos, name):
    assert_same(awkward_videos / name)


def test_deeper_video_stays_with_torchcodec(opened, tmp_path):
    codec = "-c:v libx264 -pix_fmt yuv420p10le"
    awkward.ffmpeg(f"{SOURCE.format('64x64')} {codec}", path := tmp_path / "a.mp4")
    assert len(rd.FrameReader().read([path])) == 5
    assert not opened
