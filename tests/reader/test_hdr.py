"""HDR is tone-mapped in all 8-bit output, and colours that can't be converted are refused."""

import json
import shutil
import subprocess
from dataclasses import replace

import av
import numpy as np
import pytest
from PIL import Image

import raydecode as rd
from raydecode import decord
from raydecode.storage.source import MemorySource
from raydecode.video.container.probe import probe
from raydecode.video.decode import source
from raydecode.video.index import stored
from raydecode.video.pixels.hdr import seems_hdr
from tests.support import awkward, fake_nvdec, oracle, sound_and_scenes
from tests.support.command import invoke
from tests.support.tables import extracted_rows, pixels, psnrs

BACKENDS = ["torchcodec", "pyav"]
USUAL_CHAIN = (
    "zscale=t=linear:npl=100,format=gbrpf32le,zscale=p=bt709,tonemap=hable:desat=0,"
    "zscale=t=bt709:m=bt709:r=tv,format=yuv444p"
)
HLG, PQ = "arib-std-b67", "smpte2084"
H264 = "-c:v libx264 -crf 10 -g 2"
HEVC = "-c:v libx265 -preset ultrafast -x265-params log-level=none -crf 10"
VP9 = "-c:v libvpx-vp9 -deadline realtime -crf 10"
AV1 = "-c:v libaom-av1 -cpu-used 8 -crf 10"
TEN_BITS = "-pix_fmt yuv420p10le"
BARS = "-f lavfi -i testsrc2=160x96 -frames:v 4"
KINDS = {
    "h264.mp4": f"{H264} {TEN_BITS}",
    "h264_8_bits.ts": f"{H264} -pix_fmt yuv420p",
    "hevc.ts": f"{HEVC} {TEN_BITS}",
    "vp9.webm": f"{VP9} {TEN_BITS}",  # Only the container names the transfer.
    "av1.ivf": f"{AV1} {TEN_BITS}",
    "prores.mov": "-c:v prores_ks",
}


def make_hdr(path, transfer=HLG, codec=KINDS["h264.mp4"]):
    """Its colours are mild, as zscale only approximates HLG's gamma on vivid ones."""
    given = "format=yuv444p,zscale=tin=bt709:min=bt709:pin=bt709:rin=tv"
    to_hdr = f"{given}:t={transfer}:p=bt2020:m=bt2020nc:r=tv:npl=203,format=yuv444p10le"
    tags = f"-color_trc {transfer} -color_primaries bt2020 -colorspace bt2020nc"
    awkward.ffmpeg(f"{BARS} -vf hue=s=0.25,{to_hdr} {tags} {codec}", path)
    return path


def by_ffmpeg(path):
    command = ["ffmpeg", "-v", "error", "-i", path, "-vf", USUAL_CHAIN, "-pix_fmt", "rgb24"]
    data = subprocess.run([*command, "-f", "rawvideo", "-"], capture_output=True, check=True).stdout
    return np.frombuffer(data, np.uint8).reshape(4, 96, 160, 3).astype(float)


def frames(path, **options):
    return np.array(pixels(rd.FrameReader(**options).read([path])))


def distance(found, right):
    return np.abs(found.astype(float) - right).mean()


@pytest.fixture(scope="module")
def hdr(tmp_path_factory):
    return make_hdr(tmp_path_factory.mktemp("hdr") / "hlg.mp4")


@pytest.fixture(scope="module")
def dolby(tmp_path_factory):
    sound_and_scenes.dolby_vision_profile_5(folder := tmp_path_factory.mktemp("dolby"))
    return folder / "dolby_vision_5.mp4"


@pytest.fixture(params=["new", "released"])
def indexed(request, tmp_path, monkeypatch):
    """Stores a video's index, as this release or as an earlier one did."""
    if request.param == "released":
        to_record = stored.to_record
        monkeypatch.setattr(stored, "to_record", lambda i: to_record(i) | {"tagged_hdr": None})

    def index(path):
        rd.build_index([path], tmp_path / "index", num_actors=0)
        return tmp_path / "index"

    return index


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(("transfer", "word"), [(HLG, "hlg"), (PQ, "pq")])
def test_hdr_is_tone_mapped_as_ffmpeg_does_it(tmp_path, name, transfer, word, caplog):
    wanted = by_ffmpeg(path := make_hdr(tmp_path / name, transfer, KINDS[name]))
    for backend in BACKENDS:
        assert (error := distance(frames(path, backend=backend), wanted)) < 5
        assert distance(frames(path, backend=backend, tone_map=False), wanted) > 1.5 * error
    assert (rd.FrameReader().probe(path).hdr_transfer, caplog.text) == (word, "")
    survey = probe(MemorySource(path.read_bytes()))
    assert seems_hdr(survey)
    assert seems_hdr(replace(survey, stream=replace(survey.stream, tagged_hdr=None)))


def test_without_tone_mapping_the_pixels_are_the_decoders_own(hdr):
    for backend in BACKENDS:
        own = oracle.decode_all(hdr, backend)
        np.testing.assert_array_equal(frames(hdr, tone_map=False, backend=backend), own)
    found = decord.VideoReader(str(hdr))[1].asnumpy()
    np.testing.assert_array_equal(found, oracle.decode_all(hdr, "torchcodec")[1])


@pytest.mark.parametrize("pixel_format", ["gray16", "rgb48"])
def test_16_bit_output_keeps_the_stored_values(hdr, pixel_format):
    default, plain = (frames(hdr, pixel_format=pixel_format, tone_map=each) for each in (1, 0))
    np.testing.assert_array_equal(default, plain)


def test_gray_and_rgba_are_tone_mapped(hdr):
    rgb, rgba, gray = (
        frames(hdr, pixel_format=each, size=48, backend="pyav")
        for each in ("rgb24", "rgba", "gray")
    )
    np.testing.assert_array_equal(rgba[..., :3], rgb)
    assert (rgba[..., 3] == 255).all()
    assert np.abs(gray[..., 0] - rgb @ [0.2126, 0.7152, 0.0722]).max() < 1


def test_threads_scenes_and_fast_precision_give_the_same_colours(hdr):
    right = rd.FrameReader(size=48).read([hdr])
    np.testing.assert_array_equal(frames(hdr, size=48, num_threads=2), pixels(right))
    scene = rd.FrameReader(size=48, sample=rd.Scenes(frames=None, threshold=None)).read([hdr])
    np.testing.assert_array_equal(pixels(scene, "clip")[0], pixels(right))
    assert min(psnrs(rd.FrameReader(size=48, precision="fast").read([hdr]), right)) >= 45


def test_the_gpu_leaves_hdr_to_the_cpu(hdr, monkeypatch):
    gpu = fake_nvdec.FakeGpu().install(monkeypatch)
    found = rd.FrameReader(device="cuda", size=48).get_frames_at(hdr, range(4))
    np.testing.assert_array_equal(found, frames(hdr, size=48))
    assert not gpu.packets
    rd.FrameReader(device="cuda", tone_map=False).get_frames_at(hdr, [0])
    assert gpu.packets


def test_a_plan_weighs_tone_mapped_jpegs_and_counts_what_will_be_refused(dolby, tmp_path):
    path = make_hdr(tmp_path / "a.mp4", PQ)
    rd.extract([path], tmp_path / "out", format="images", backend="pyav", num_actors=0)
    written = sum(each.stat().st_size for each in (tmp_path / "out").rglob("*.jpg"))
    planned = rd.plan([path], encoding="jpeg", num_actors=0)
    assert planned.bytes_written == pytest.approx(written, rel=0.08)
    assert rd.plan([dolby], encoding="jpeg", num_actors=0).samples == 0


def test_an_exported_clip_and_a_preview_are_tone_mapped(hdr, tmp_path):
    rd.extract([hdr], tmp_path / "out", encoding="mp4", format="images", num_actors=0)
    with av.open(next((tmp_path / "out").rglob("*.mp4"))) as clip:
        found = np.array([frame.to_ndarray(format="rgb24") for frame in clip.decode(video=0)])
    assert 2 * distance(found, frames(hdr)) < distance(found, frames(hdr, tone_map=False))
    sheets = []
    for flags in ([], ["--tone-map"], ["--no-tone-map"]):
        invoke("preview", hdr, tmp_path / "sheet.png", *flags)
        sheets.append(Image.open(tmp_path / "sheet.png").tobytes())
    assert sheets[0] == sheets[1] != sheets[2]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("order", [1, -1])
def test_a_recording_that_changes_kind_has_only_its_hdr_mapped(tmp_path, backend, order):
    tags = "-color_trc bt709 -color_primaries bt709 -colorspace bt709"
    awkward.ffmpeg(f"{BARS} {KINDS['hevc.ts']} {tags}", ordinary := tmp_path / "sdr.ts")
    parts = [ordinary, make_hdr(tmp_path / "hlg.ts", HLG, KINDS["hevc.ts"])][::order]
    (joined := tmp_path / "joined.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    apart = np.concatenate([frames(part, backend=backend) for part in parts])
    np.testing.assert_array_equal(frames(joined, backend=backend), apart)


def test_a_stored_index_does_not_hide_what_the_container_says(indexed, dolby, tmp_path):
    path = make_hdr(tmp_path / "a.webm", PQ, KINDS["vp9.webm"])
    np.testing.assert_array_equal(frames(path, index=indexed(path)), frames(path))
    with pytest.raises(rd.VideoError, match="Dolby Vision"):
        frames(dolby, index=indexed(dolby))


@pytest.mark.parametrize("codec", [H264, HEVC, VP9, AV1])
def test_ordinary_video_is_read_no_more_than_without_tone_mapping(
    indexed, tmp_path, codec, monkeypatch
):
    monkeypatch.setattr(source, "appearance_of", lambda *_: pytest.fail("it was read again"))
    awkward.ffmpeg(f"{BARS} {codec} -pix_fmt yuv420p", eight := tmp_path / "8.mp4")
    awkward.ffmpeg(f"{BARS} {codec} {TEN_BITS} -colorspace bt709", ten := tmp_path / "10.mp4")
    awkward.ffmpeg(f"{BARS} {codec} {TEN_BITS}", untagged := tmp_path / "untagged.mp4")
    for path, index in ((eight, indexed(eight)), (ten, indexed(ten)), (untagged, None)):
        np.testing.assert_array_equal(frames(path, index=index), frames(path, tone_map=False))
        assert not seems_hdr(probe(MemorySource(path.read_bytes())))


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "torchcodec"},
        {"precision": "fast", "size": 32},
        {"pixel_format": "rgb48"},
        {"sample": "scenes:1,min_seconds=0"},
    ],
)
def test_dolby_vision_with_no_base_layer_fails_only_its_own_rows(dolby, hdr, options):
    table = rd.FrameReader(on_error="keep", **options).read([dolby, hdr])
    for row in table.select(["row_id", "error_message"]).to_pylist():
        assert (
            row["error_message"] is None
            if row["row_id"]
            else "Dolby Vision profile 5" in row["error_message"]
        )
    assert set(table["row_id"].to_pylist()) == {0, 1}
    assert len(rd.FrameReader(tone_map=False, **options).read([dolby]))


@pytest.mark.parametrize(
    ("profile", "compatibility", "is_refused"),
    [(5, 0, True), (10, 0, True), (10, 1, False), (8, 2, False), (8, 4, False)],
)
def test_probe_tells_which_dolby_vision_can_be_shown(
    dolby, tmp_path, profile, compatibility, is_refused
):
    data = bytearray(dolby.read_bytes())
    at = data.index(b"dvcC") + 6
    data[at], data[at + 2] = profile << 1, compatibility << 4
    (path := tmp_path / "a.mp4").write_bytes(data)
    assert (f"Dolby Vision profile {profile}" in invoke("probe", path)) == is_refused
    assert rd.FrameReader(on_error="keep").read([path])["error_message"][0].is_valid == is_refused


@pytest.mark.parametrize("backend", BACKENDS)
def test_dolby_vision_is_known_by_its_metadata_where_the_record_is_lost(dolby, tmp_path, backend):
    awkward.ffmpeg(f"-i {dolby} -c copy -frames:v 1", raw := tmp_path / "a.hevc")
    raw.write_bytes((picture := raw.read_bytes()) * 2)
    assert len(frames(raw, backend=backend)) == 2
    raw.write_bytes((picture + b"\0\0\0\1\x7c\1\x19\x08\x09\x80") * 2)  # A unit of type 62.
    with pytest.raises(rd.VideoError, match="Dolby Vision"):
        frames(raw, backend=backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_ictcp_is_refused(tmp_path, backend):
    awkward.ffmpeg(f"{BARS} {KINDS['h264.mp4']} -colorspace ictcp", path := tmp_path / "a.mp4")
    with pytest.raises(rd.VideoError, match="ICtCp"):
        frames(path, backend=backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_ycgco_is_refused_unless_the_stored_values_are_wanted(tmp_path, backend):
    awkward.ffmpeg(f"{BARS} {H264} -pix_fmt yuv444p -colorspace ycgco", path := tmp_path / "a.mp4")
    with pytest.raises(rd.VideoError, match="YCgCo"):
        frames(path, backend=backend)
    assert len(frames(path, backend=backend, tone_map=False)) == 4
    assert rd.FrameReader(backend=backend).probe(path).hdr_transfer is None


@pytest.mark.parametrize("options", [{}, {"precision": "fast", "drop": "black"}])
def test_a_folder_made_before_tone_mapping_grows_with_its_own_pixels(hdr, tmp_path, options):
    videos, out = tmp_path / "videos", tmp_path / "out"
    videos.mkdir()
    shutil.copy(hdr, videos / "a.mp4")
    implied = {"backend": "pyav"} if options else {}
    rd.extract(videos, out, tone_map=False, num_actors=0, **options, **implied)
    record = json.loads((out / "_run.json").read_text())
    del record["options"]["tone_map"]
    record["raydecode"] = "0.1.0"
    (out / "_run.json").write_text(json.dumps(record))

    for name in ("b.mp4", "c.mp4"):
        shutil.copy(hdr, videos / name)
        rd.extract(videos, out, append=True, num_actors=0, **options)
    found = [row["frame"] for row in extracted_rows(out)]
    np.testing.assert_array_equal(found, [*frames(hdr, tone_map=False, **implied)] * 3)
    with pytest.raises(rd.RunError, match="tone_map was False"):
        rd.extract(videos, out, append=True, tone_map=True, num_actors=0, **options)
