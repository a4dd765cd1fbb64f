"""The NVDEC path. Tests that need a GPU skip without one, and none needs Ray."""

import ctypes
import types

import numpy as np
import pytest
import torch

import raydecode as rd
from raydecode.video import convert as pixel_steps
from raydecode.video import synthetic
from raydecode.video.backends import nvdec_decoder
from tests.support.tables import pixels

MEAN_TOLERANCE = 2
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
WANTED = [70, 3, 3, *range(20, 60), 0]


@pytest.fixture(scope="module", params=list(synthetic.ENCODERS.values()))
def video(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("gpu") / "video.mp4"
    path.write_bytes(synthetic.encoded(request.param, 72, (192, 256)))
    return path


@needs_gpu
@pytest.mark.parametrize("size", [None, (112, 112)])
def test_frames_on_the_gpu_are_the_cpus_within_the_tolerance(video, size):
    reader = rd.FrameReader(device="cuda", size=size)
    frames = reader.get_frames_at(video, WANTED)
    reader.get_frames_at(video, range(72))
    assert frames.is_cuda
    every = rd.FrameReader(size=size).get_frames_at(video, range(72)).float()
    for frame, index in zip(frames.cpu().float(), WANTED, strict=True):
        distances = (every - frame).abs().mean(dim=(1, 2, 3))
        assert distances.argmin() == index
        assert distances[index] <= MEAN_TOLERANCE


@needs_gpu
def test_a_video_that_nvdec_cant_take_is_decoded_on_the_cpu_and_counted(awkward_videos):
    path = awkward_videos / "gif_partial_frames.gif"
    reader = rd.FrameReader(device="cuda")
    frames = reader.get_frames_at(path, [7])
    assert (frames.is_cuda, reader.stats.cpu_fallbacks) == (True, 1)
    assert torch.equal(frames.cpu(), rd.FrameReader().get_frames_at(path, [7]))


@pytest.fixture
def pretend_gpu(monkeypatch):
    """Runs the GPU's code on the CPU: its decoder, and its tensors in place of arrays."""
    monkeypatch.setattr(nvdec_decoder, "DEVICE", "cpu")
    monkeypatch.setattr(nvdec_decoder, "self_test", lambda: None)
    monkeypatch.setattr(nvdec_decoder, "_thread", types.SimpleNamespace())
    monkeypatch.setattr(pixel_steps, "on_device", lambda image, device: torch.as_tensor(image))
    monkeypatch.setattr("raydecode.reader.opener._pixel_formats", {})


@pytest.mark.parametrize("transform", [None, lambda frames, rows: frames.flip(-1)])
def test_the_gpus_code_gives_the_cpus_result_when_run_on_the_cpu(
    awkward_videos, request, transform
):
    rows = [awkward_videos / name for name in ("h264_rotated.mov", "h264_b_frames.avi")]
    options = {"sample": "clips:3,count=4", "size": 64, "crop": 32, "random_flip": True}
    expected = rd.FrameReader(transform=transform, **options).read(rows)
    request.getfixturevalue("pretend_gpu")
    reader = rd.FrameReader(device="cuda", transform=transform, **options)
    np.testing.assert_array_equal(pixels(reader.read(rows), "clip"), pixels(expected, "clip"))
    assert reader.stats.cpu_fallbacks == 1


def test_no_gpu_stops_the_job_at_its_start(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(rd.BackendError, match="needs a GPU"):
        rd.FrameReader(device="cuda")


@pytest.mark.parametrize("has_library", [False, True])
def test_a_missing_library_or_a_quiet_fallback_stops_the_job_with_the_fix(monkeypatch, has_library):
    def load(name):
        return ctypes.CDLL(None if has_library else "libnvcuvid.absent")

    falls_back = types.SimpleNamespace(cpu_fallback=True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(nvdec_decoder, "ctypes", types.SimpleNamespace(CDLL=load))
    monkeypatch.setattr(nvdec_decoder, "VideoDecoder", lambda *given, **named: falls_back)
    with pytest.raises(
        rd.BackendError, match="NVIDIA_DRIVER_CAPABILITIES must include video"
    ) as caught:
        rd.FrameReader(device="cuda")
    assert ("libnvcuvid.so.1 is missing" in str(caught.value)) != has_library
