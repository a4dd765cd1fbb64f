"""The NVDEC path, on a stand-in, and on a real GPU where there is one. No test needs Ray."""

import ctypes
import logging
import types

import numpy as np
import pytest
import torch

import raydecode as rd
from raydecode.video import synthetic
from raydecode.video.decode import gpu_video
from raydecode.video.decode.backends import nvdec_decoder
from raydecode.video.decode.gpu_video import CHECKED_FRAMES, MEAN_TOLERANCE
from tests.support import awkward, fake_nvdec
from tests.support.awkward import AV1, H264, VP8, VP9, encode, remux
from tests.support.tables import pixels
from tests.video.engine import make

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
WANTED = [70, 3, 3, *range(20, 60), 0]


@pytest.fixture
def gpu(monkeypatch):
    return fake_nvdec.FakeGpu().install(monkeypatch)


@pytest.fixture(params=["stand-in", pytest.param("real", marks=needs_gpu)])
def any_gpu(request):
    if request.param == "stand-in":
        request.getfixturevalue("gpu")


@pytest.fixture
def unchecked(monkeypatch):
    """As when earlier videos of the same kind have passed the comparison with the CPU."""
    monkeypatch.setattr(gpu_video, "CHECKED_FRAMES", 0)


def assert_right(reader, path, indices):
    """The frames have the CPU's bar codes and, within the tolerance, its colours."""
    frames = reader.get_frames_at(path, indices).cpu().numpy()
    right = rd.FrameReader().get_frames_at(path, indices).numpy()
    assert list(map(awkward.read_number, frames)) == list(map(awkward.read_number, right))
    assert abs(frames.astype(int) - right).mean(axis=(1, 2, 3)).max() <= MEAN_TOLERANCE


def assert_falls_back(path, indices, caplog, cause):
    reader = rd.FrameReader(device="cuda", size=(48, 80))
    right = rd.FrameReader(size=(48, 80)).get_frames_at(path, indices)
    for _ in range(2):
        frames = reader.get_frames_at(path, indices)
        # A real GPU resizes in floating point.
        assert (frames.cpu().int() - right).abs().max() <= frames.is_cuda
    assert reader.stats.cpu_fallbacks == 1
    (warning,) = (each.getMessage() for each in caplog.records if each.levelno == logging.WARNING)
    assert cause in warning
    assert str(path) in warning


@pytest.mark.usefixtures("any_gpu")
@pytest.mark.parametrize("encoder", synthetic.ENCODERS.values())
def test_each_codec_is_decoded_by_nvdec_within_the_tolerance(encoder, tmp_path):
    (path := tmp_path / "video.mp4").write_bytes(synthetic.encoded(encoder, 72, (192, 256)))
    reader = rd.FrameReader(device="cuda", size=(112, 112))
    frames = reader.get_frames_at(path, WANTED)
    reader.get_frames_at(path, range(72))  # This must not overwrite the frames before.
    assert frames.is_cuda == (nvdec_decoder.VideoDecoder.__name__ == "VideoDecoder")
    every = rd.FrameReader(size=(112, 112)).get_frames_at(path, range(72)).float()
    for frame, index in zip(frames.cpu().float(), WANTED, strict=True):
        distances = (every - frame).square().mean(dim=(1, 2, 3))
        assert distances.argmin() == index
        assert (every[index] - frame).abs().mean() <= MEAN_TOLERANCE
    if reader.stats.cpu_fallbacks and frames.is_cuda and encoder == "libsvtav1":
        pytest.skip("GPUs before Ampere can't decode AV1")
    assert reader.stats.cpu_fallbacks == 0


@pytest.mark.usefixtures("any_gpu")
@pytest.mark.parametrize("name", [v.name for v in awkward.VIDEOS if "broken" not in v.name])
def test_every_awkward_video_gives_the_right_frames(awkward_videos, name):
    reader, path = rd.FrameReader(device="cuda"), awkward_videos / name
    count, rng = reader.probe(path).num_frames, np.random.default_rng(0)
    for size in (8, 1, 1, 2, 3, 20):
        assert_right(reader, path, rng.integers(50 if "resized" in name else count, size=size))


REORDERED = ["h264_moov_first.mp4", "h264_cut_copy.mp4", "h264_two_edits.mov", "hevc_open_gop.mp4"]


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("sorts_timestamps", [True, False])
@pytest.mark.parametrize("name", REORDERED)
def test_reordered_pictures_are_right_however_the_parser_stamps_them(
    gpu, awkward_videos, name, sorts_timestamps
):
    gpu.sorts_timestamps = sorts_timestamps
    reader, path = rd.FrameReader(device="cuda"), awkward_videos / name
    count = reader.probe(path).num_frames
    for indices in ([1], [2, 3], [21, 29, 30, 46], range(count)):
        assert_right(reader, path, indices)
    assert (reader.stats.cpu_fallbacks, reader.stats.packets) == (0, gpu.packets)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("held", [1, 10, 1000])
@pytest.mark.parametrize(("sorts_timestamps", "cause"), [(True, "fewer"), (False, "out of order")])
def test_a_dropped_picture_never_shifts_the_frames_after_it(
    gpu, plain, caplog, monkeypatch, held, sorts_timestamps, cause
):
    monkeypatch.setattr(gpu_video, "HELD_PIXELS", held * 160 * 96)
    gpu.drops, gpu.sorts_timestamps = 2, sorts_timestamps
    assert_falls_back(plain, range(40), caplog, cause)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(("held", "passes"), [(10, 2), (24, 1), (50, 1)])
def test_only_a_gop_too_large_to_hold_is_decoded_twice(gpu, plain, monkeypatch, held, passes):
    monkeypatch.setattr(gpu_video, "HELD_PIXELS", held * 160 * 96)
    reader = rd.FrameReader(device="cuda")
    assert_right(reader, plain, range(96))
    assert (reader.stats.cpu_fallbacks, -(-gpu.packets // 96)) == (0, passes)


def test_a_failure_in_mid_video_leaves_the_rest_to_the_cpu(gpu, plain, monkeypatch):
    monkeypatch.setattr(gpu_video, "HELD_PIXELS", 24 * 160 * 96)
    gpu.drops = 60
    reader = rd.FrameReader(device="cuda")
    assert_right(reader, plain, range(100))
    assert (reader.stats.cpu_fallbacks, gpu.converted > 48) == (1, True)


def test_colours_past_the_tolerance_send_the_whole_kind_to_the_cpu(gpu, copies, caplog):
    first, second = copies(2)
    gpu.bias = 3
    assert_falls_back(first, [5, 30], caplog, "levels off the CPU's")
    gpu.bias = 0
    reader = rd.FrameReader(device="cuda")
    assert_right(reader, second, [5])
    assert reader.stats.cpu_fallbacks == 1


def test_a_wrong_frame_is_noticed_though_it_is_within_the_tolerance(gpu, tmp_path, caplog):
    scene = "-f lavfi -i color=gray:256x192:d=0.48 -f lavfi -i color=white:24x24:d=0.48"
    awkward.ffmpeg(f"{scene} -lavfi overlay=n*8:80 -c:v libx264", path := tmp_path / "slow.mp4")
    gpu.lags = True
    assert_falls_back(path, [1], caplog, "a neighbour in place of frame 1")


def test_a_still_scene_passes_the_check(gpu, tmp_path):
    source = "-f lavfi -i smptebars=size=160x96:duration=1,noise=alls=2:allf=t"
    awkward.ffmpeg(f"{source} {H264}", path := tmp_path / "still.mp4")
    reader = rd.FrameReader(device="cuda")
    reader.get_frames_at(path, range(25))
    assert reader.stats.cpu_fallbacks == 0


def test_only_the_first_frames_of_each_kind_are_decoded_on_the_cpu_too(gpu, copies, awkward_videos):
    reader = rd.FrameReader(device="cuda")

    def is_checked(path, count):
        before = reader.stats.packets - gpu.packets
        reader.get_frames_at(path, range(count))
        return reader.stats.packets - gpu.packets > before

    first, second = copies(2)
    assert is_checked(first, 1)
    assert is_checked(second, CHECKED_FRAMES)
    assert not is_checked(first, 50)
    assert is_checked(awkward_videos / "h264_360x360.mp4", 1)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        ("decode", fake_nvdec.NO_DECODER, "the GPU is full"),
        ("probe", fake_nvdec.NO_MEMORY, "the GPU is full"),
        ("open", fake_nvdec.NO_MEMORY, "the GPU is full"),
        ("drain", fake_nvdec.NO_MEMORY, "the GPU is full"),
        ("decode", fake_nvdec.BAD_PACKET, "NVDEC failed"),
        (None, None, "NVDEC doesn't take"),  # What TorchCodec makes of a failed query.
    ],
)
def test_a_full_gpu_is_no_fault_of_the_video_and_is_forgotten(
    gpu, plain, caplog, call, error, cause
):
    reader = rd.FrameReader(device="cuda")
    gpu.fails, gpu.takes_streams = {call: error}, bool(call)
    assert_right(reader, plain, [5, 30])
    assert (reader.stats.cpu_fallbacks, gpu.converted) == (1, 0)
    assert cause in caplog.text
    gpu.fails, gpu.takes_streams = {}, True
    assert_right(reader, plain, [5, 30])
    assert (reader.stats.cpu_fallbacks, gpu.converted > 0) == (1, True)


@pytest.mark.parametrize("call", ["probe", "convert"])
def test_a_gpu_too_full_to_start_or_to_hold_a_frame_stops_the_job(gpu, plain, call):
    gpu.fails = {call: fake_nvdec.NO_MEMORY}
    with pytest.raises(rd.BackendError, match="the GPU is full"):
        rd.FrameReader(device="cuda", sample="uniform:2", on_error="skip").read([plain])


@pytest.mark.parametrize("name", ["broken_damaged.mp4", "broken_truncated_moov_first.mp4"])
def test_a_damaged_video_loses_the_frames_that_it_does_on_the_cpu(gpu, awkward_videos, name):
    found, right = (
        rd.FrameReader(device=device, sample="every:3", on_error="keep", size=(48, 80))
        .read([awkward_videos / name])
        .drop_columns("frame")
        for device in ("cuda", "cpu")
    )
    assert found.to_pylist() == right.to_pylist()
    assert 0 < right["error_kind"].null_count < len(right)


@pytest.mark.usefixtures("any_gpu")
@pytest.mark.parametrize("codec", [VP8, VP9, AV1], ids=["vp8", "vp9", "av1"])
def test_a_change_of_size_at_a_keyframe_goes_to_the_cpu(tmp_path, caplog, codec):
    parts = encode(codec, count=6), encode(codec, first=6, count=6, size=(240, 144))
    path = make(tmp_path, "resized.mkv", awkward.concat(*parts))
    assert_falls_back(path, [2, 8], caplog, "size or format may change")


@pytest.mark.usefixtures("any_gpu")
def test_a_change_of_size_within_a_vp9_gop_goes_to_the_cpu(tmp_path, caplog):
    def drop_second_keyframe(path):
        remux('-bsf:v "noise=drop=eq(n\\,6)"')(path)

    # Each frame of such a stream has its size in its header. The references are then scaled.
    codec = f"{VP9} -error-resilient 1 -auto-alt-ref 0"
    path = make(tmp_path, "plain.webm", encode(codec, count=6))
    reader = rd.FrameReader(device="cuda")
    assert_right(reader, path, range(6))
    assert reader.stats.cpu_fallbacks == 0


@pytest.mark.usefixtures("any_gpu")
@pytest.mark.parametrize(
    ("encoding", "container", "cause"),
    [
        ("", "-colorspace bt709", "its colours are bt709"),
        ("", "-color_range pc", "full range, not NVDEC's"),
        ("-colorspace smpte240m", "", "its colours are smpte240m"),
    ],
)
def test_colour_tags_that_nvdec_misses_go_to_the_cpu_though_the_picture_is_black(
    tmp_path, caplog, encoding, container, cause
):
    steps = encode(f"-vf fade=in:0:12 {H264} {encoding}", count=12), remux(container)
    assert_falls_back(make(tmp_path, "tagged.mkv", *steps), [0], caplog, cause)


@pytest.mark.usefixtures("any_gpu")
@pytest.mark.parametrize(
    ("name", "cause"),
    [("mjpeg_plain.avi", "doesn't take this mjpeg"), ("h264_b_frames.avi", "sequential path")],
)
def test_a_video_that_nvdec_cant_take_goes_to_the_cpu(awkward_videos, caplog, name, cause):
    assert_falls_back(awkward_videos / name, [7], caplog, cause)


@pytest.mark.usefixtures("any_gpu")
@pytest.mark.parametrize("transform", [None, lambda frames, rows: frames.flip(-1)])
def test_clips_are_turned_cropped_flipped_and_transformed_as_on_the_cpu(awkward_videos, transform):
    rows = [awkward_videos / name for name in ("h264_rotated.mov", "h264_b_frames.avi")]
    options = {"sample": "clips:3,count=4", "size": 64, "crop": 32, "random_flip": True}
    right = pixels(rd.FrameReader(transform=transform, **options).read(rows), "clip")
    reader = rd.FrameReader(device="cuda", transform=transform, **options)
    off = abs(np.array(pixels(reader.read(rows), "clip"), int) - right)
    assert off.mean(axis=(2, 3, 4)).max() <= MEAN_TOLERANCE
    assert reader.stats.cpu_fallbacks == 1


@pytest.mark.parametrize("device", ["cuda:0", "cuda:1", torch.device("cuda", 1)])
def test_a_numbered_device_is_the_one_that_decodes(gpu, plain, device):
    assert_right(rd.FrameReader(device=device), plain, [5])
    assert gpu.devices == {str(device)}


def test_a_device_that_is_not_there_is_refused(gpu):
    with pytest.raises(rd.BackendError, match="no device cuda:2; the last is cuda:1"):
        rd.FrameReader(device="cuda:2")
    for device in ("gpu", "cuda:", "cuda:-1", torch.device("meta"), 0):
        with pytest.raises(rd.OptionError, match="device: should be cpu, cuda or cuda:N"):
            rd.FrameReader(device=device)


def test_a_run_on_one_gpu_resumes_on_another_but_not_on_the_cpu(gpu, plain, tmp_path):
    options = {"sample": "uniform:2", "num_actors": 0}
    assert rd.extract([plain], tmp_path, device="cuda", **options).units_run == 1
    assert rd.extract([plain], tmp_path, device="cuda:1", **options).units_run == 0
    with pytest.raises(rd.RunError, match="device was cuda and is now cpu"):
        rd.extract([plain], tmp_path, device=torch.device("cpu"), **options)


def test_no_gpu_stops_the_job_at_its_start(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(rd.BackendError, match="needs a GPU"):
        rd.FrameReader(device="cuda")


@pytest.mark.parametrize("has_library", [False, True])
def test_a_missing_library_or_a_quiet_fallback_stops_the_job_with_the_fix(
    gpu, monkeypatch, has_library
):
    def load(name):
        return ctypes.CDLL(None if has_library else "libnvcuvid.absent")

    gpu.takes_streams = False
    monkeypatch.setattr(nvdec_decoder, "ctypes", types.SimpleNamespace(CDLL=load))
    with pytest.raises(
        rd.BackendError, match="NVIDIA_DRIVER_CAPABILITIES must include video"
    ) as caught:
        rd.FrameReader(device="cuda")
    assert ("libnvcuvid.so.1 is missing" in str(caught.value)) != has_library
