"""An exported clip lasts as long as its span, and plays as its source does."""

import ctypes
import io
import subprocess
import sys
import weakref
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq
import pytest

import raydecode as rd
from raydecode.output.read import parts_in
from raydecode.reader import budget
from raydecode.storage.folder import Folder
from raydecode.video import mp4_clip
from tests.support import awkward, sound_and_scenes
from tests.support.sound_and_scenes import H264, ffmpeg, pattern, rumble
from tests.support.tables import extracted_rows, in_order

HERE = {"encoding": "mp4", "num_actors": 0, "backend": "pyav"}
LEROBOT = Path(__file__).parents[1] / "data/lerobot/v3.0"
M_PERTURB = -6
WRIST = "observation.images.wrist"


@pytest.fixture(scope="module")
def screen(tmp_path_factory):
    """It has frames only in 0-1 s, 5-6 s and 9-10 s."""
    sound_and_scenes.still_screen(folder := tmp_path_factory.mktemp("screen"))
    return folder / "still_screen.mp4"


@pytest.fixture(scope="module")
def steady(tmp_path_factory):
    path = tmp_path_factory.mktemp("steady") / "steady.mp4"
    ffmpeg(f"{pattern(6)} {rumble(6)} {H264} -c:a aac", path)
    return path


def exported(rows, out, column="clip", **options):
    """The stored rows, each with what a player finds in its file."""
    rd.extract(rows, out, **HERE, **options)
    found = in_order(pq.read_table(out)).to_pylist()
    for row in found:
        with av.open(io.BytesIO(row[column])) as file:
            stream = file.streams.video[0]
            row["seconds"] = float(stream.duration * stream.time_base)
            row["file_seconds"] = file.duration / 1e6
            row["rate"], row["aspect"] = stream.average_rate, stream.sample_aspect_ratio
            row["times"] = [frame.time for frame in file.decode(stream)]
    return found


def column(rows, name):
    return [row[name] for row in rows]


def by_ffmpeg(path, options):
    command = ["ffmpeg", "-v", "error", "-i", path, *options.split(), "-"]
    return subprocess.run(command, capture_output=True, check=True).stdout


def assert_sound_of(path, start, seconds, sound):
    true = np.frombuffer(by_ffmpeg(path, "-ar 16000 -f f32le"), np.float32)[round(16000 * start) :]
    assert sound.shape == (1, pytest.approx(16000 * seconds, abs=1))
    assert np.corrcoef(true[: sound.size], sound[0])[0, 1] > 0.98


def test_a_scene_keeps_its_still_time(screen, tmp_path):
    rows = exported([screen], tmp_path, sample="scenes")
    assert column(rows, "scene_start") == [0, 5, 9]
    assert column(rows, "seconds") == column(rows, "file_seconds") == pytest.approx([5, 4, 1])


def test_a_still_is_divided_at_max_seconds(screen, tmp_path):
    rows = exported([screen], tmp_path, sample="scenes:max_seconds=2")
    assert column(rows, "seconds") == pytest.approx([2, 2, 1, 2, 2, 1])
    assert column(rows, "clip_frame_index")[1:3] == [[24], [24]]


def test_a_span_has_the_frames_on_screen_and_its_own_sound(screen, tmp_path):
    spans = [(2, 4), (0.5, 5.5), (3, 5.2), (5.5, 7.25), (0.1, 0.3)]
    given = [{"uri": screen, "start": float(a), "end": float(b)} for a, b in spans]
    rows = exported(given, tmp_path, audio=16000)
    assert column(rows, "seconds") == pytest.approx([b - a for a, b in spans])
    assert rows[0]["clip_frame_index"] == [24]
    assert rows[2]["clip_frame_index"] == [24, 25, 26, 27, 28, 29]
    assert rows[2]["times"] == pytest.approx([0, 2, 2.04, 2.08, 2.12, 2.16])
    for (start, end), row in zip(spans, extracted_rows(tmp_path), strict=True):
        assert_sound_of(screen, start, end - start, row["audio"])


@pytest.mark.parametrize("sample", ["uniform:2", "fps:1", "every:1", "clips:2,fps=2", "scenes:1"])
def test_every_sampler_finds_the_frame_on_screen_during_a_still(screen, sample):
    reader = rd.FrameReader(sample=sample, backend="pyav")
    table = reader.read([{"uri": screen, "start": 2, "end": 4}]).to_pydict()
    assert set(np.ravel(table.get("frame_index") or table["clip_frame_index"])) == {24}


@pytest.mark.parametrize("sample", ["fps:1", "clips:4,fps=4,count=all"])
def test_samples_that_begin_in_one_still_each_have_their_own_sound(screen, sample):
    reader = rd.FrameReader(sample=sample, audio=16000, backend="pyav")
    sounds = reader.read([{"uri": screen, "start": 2, "end": 6}])["audio"]
    assert len(sounds) == 4
    for second, sound in enumerate(sounds, 2):
        assert_sound_of(screen, second, 1, sound.to_numpy())


@pytest.mark.parametrize("source", ["steady", "screen"])
def test_clips_at_a_rate_are_exported_at_that_rate(source, request, tmp_path):
    video = request.getfixturevalue(source)
    (row,) = exported([video], tmp_path / "out", sample=rd.Clips(81, fps=16))
    assert (row["rate"], row["times"]) == (16, [n / 16 for n in range(81)])
    (path := tmp_path / "clip.mp4").write_bytes(row["clip"])
    assert len(by_ffmpeg(path, "-s 2x2 -pix_fmt gray -f rawvideo")) == 81 * 4


@pytest.mark.parametrize(
    ("sample", "rate"),
    [
        ("clips:10,stride=2", Fraction(25, 2)),
        ("clips:100,stride=2", Fraction(25, 2)),
        ("uniform:12,stack", 2),
        ("linspace:9,stack", Fraction(3, 2)),
        ("scenes:3,stack,threshold=none", Fraction(1, 2)),
        ("fps:60,stack", 60),
    ],
)
def test_a_steady_video_gives_clips_of_a_constant_rate(steady, tmp_path, sample, rate):
    (row,) = exported([steady], tmp_path, sample=sample)
    assert row["rate"] == rate
    assert row["times"] == pytest.approx(np.arange(len(row["clip_frame_index"])) / float(rate))


def test_coarse_timestamps_still_give_the_ntsc_rate(tmp_path):
    ffmpeg(f"{pattern(1)} -vf fps=30000/1001 {H264}", video := tmp_path / "a.mkv")
    assert column(exported([video], tmp_path / "out"), "rate") == [Fraction(30000, 1001)]


@pytest.mark.parametrize(
    ("sample", "seconds"), [("uniform:5,stack", [10]), ("clips:25,count=all", [5, 4, 1])]
)
def test_counted_frames_keep_the_still_time_between_them(screen, tmp_path, sample, seconds):
    assert column(exported([screen], tmp_path, sample=sample), "seconds") == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("options", "turn", "aspect"),
    [
        ({}, 0, Fraction(32, 27)),
        ({"sample": "clips:4", "crop": 32}, 0, Fraction(32, 27)),
        ({}, 90, Fraction(27, 32)),
        ({"square_pixels": True, "precision": "fast"}, 0, 1),
        ({"size": "48x48", "precision": "fast"}, 0, 1),
    ],
)
def test_a_clip_keeps_its_pixel_aspect(tmp_path, options, turn, aspect):
    ffmpeg(f"{pattern(0.4)} {rumble(0.4)} -vf setsar=32/27 {H264}", first := tmp_path / "a.mp4")
    ffmpeg(f"-i {first} -c copy -metadata:s:v rotate={turn}", video := tmp_path / "b.mp4")
    assert column(exported([video], tmp_path / "out", audio=8000, **options), "aspect") == [aspect]


def test_sound_is_stored_once_and_read_back_from_the_clip(steady, tmp_path_factory, tmp_path):
    ffmpeg(f"{pattern(2)} {H264}", mute := tmp_path_factory.mktemp("mute") / "mute.mp4")
    rows = [{"uri": uri, "start": 1, "end": 2} for uri in (steady, mute, "gone.mp4")]
    rd.extract(rows, tmp_path, audio=16000, on_error="keep", **HERE)
    assert "audio" not in pq.read_table(tmp_path).schema.names
    loud, silent, failed = extracted_rows(tmp_path)
    assert_sound_of(steady, 1, 1, loud["audio"])
    assert (silent["has_audio"], silent["audio"].shape, silent["audio"].any()) == (0, (1, 16000), 0)
    assert failed["audio"] is None
    parts = parts_in(Folder(tmp_path, None), allow_incomplete=False)
    assert {tuple(t.schema.names) for part in parts for t in part.tables(["audio"])} == {("audio",)}


def test_raw_audio_stores_the_exact_samples_too(steady, tmp_path):
    options = {"sample": "clips:25", "audio": 8000}
    (row,) = exported([steady], tmp_path, raw_audio=True, **options)
    true = rd.FrameReader(backend="pyav", **options).read([steady])["audio"][0].to_numpy()
    np.testing.assert_array_equal(row["audio"], true)


def test_long_sound_is_encoded_without_being_held(steady, tmp_path):
    rd.extract([steady], tmp_path, audio=16000, max_row_bytes=300_000, **HERE)
    assert_sound_of(steady, 0, 6, extracted_rows(tmp_path)[0]["audio"])


def test_quality_trades_bytes_for_pixels_and_is_recorded(steady, tmp_path):
    rows = [{"uri": steady, "end": 1}]
    true = rd.FrameReader(sample="clips:25", backend="pyav").read(rows)["clip"][0].to_numpy()
    sizes, errors = [], []
    for quality in (40, 95, 100):
        sizes.append(
            len(exported(rows, out := tmp_path / str(quality), quality=quality)[0]["clip"])
        )
        errors.append(np.abs(extracted_rows(out)[0]["clip"] - true.astype(float)).mean())
    assert sizes[0] < sizes[1] < sizes[2]
    assert errors[0] > errors[1] > errors[2]
    with pytest.raises(rd.RunError, match="quality was 40 and is now 50"):
        rd.extract(rows, tmp_path / "40", quality=50, **HERE)


def test_listed_frames_are_exported_in_their_order(plain, tmp_path):
    lists = [[10, 12, 14], [10, 11, 35], [30, 20, 10]]
    rows = [{"uri": plain, "frame_index": frames} for frames in lists]
    assert rd.plan(rows, **HERE).samples == 3
    found = exported(rows, tmp_path)
    assert [[*map(awkward.read_number, r["clip"])] for r in extracted_rows(tmp_path)] == lists
    assert found[0]["rate"] == Fraction(25, 2)
    assert found[1]["times"] == pytest.approx([0, 0.04, 1])
    assert rd.extract(rows, tmp_path, **HERE).units_run == 0


def test_lerobot_windows_are_exported_at_their_rate(tmp_path):
    options = {"cameras": [WRIST], "delta_timestamps": {WRIST: [-2 / 30, 0, 2 / 30]}}
    rows = exported(LEROBOT, tmp_path, WRIST, episodes=[0], **options)
    assert {(row["rate"], len(row["times"])) for row in rows} == {(15, 3)}


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ([{"uri": "a.mp4", "frame_index": 1}], {}, "each row names one frame; give lists"),
        (["a.mp4"], {"sample": "uniform:2"}, "the sampler gives single frames"),
        (LEROBOT, {}, "images.top has one frame a step; give it delta_timestamps"),
    ],
)
def test_single_frames_are_refused_with_the_true_cause(tmp_path, rows, options, cause):
    with pytest.raises(rd.OptionError, match=cause):
        rd.extract(rows, tmp_path, **HERE, **options)


def test_a_clip_too_large_to_hold_is_encoded_as_it_is_decoded(screen, tmp_path):
    options = {"sample": "clips:40,stride=2,count=2", "measure": "brightness", "audio": 8000}
    held = exported([screen], tmp_path / "held", **options)
    assert exported([screen], tmp_path / "streamed", max_row_bytes=500_000, **options) == held


def test_overlapping_spans_share_few_encoders_and_give_the_same_clips(
    steady, tmp_path, monkeypatch
):
    rows = [{"uri": steady, "start": n / 25, "end": 1 + n / 25} for n in range(6)]
    together = exported(rows, tmp_path / "together")
    encoder, counts = rd.video.mp4_clip.ClipEncoder, []
    alive, add = weakref.WeakSet(), encoder.add

    def counted(self, *frame):
        alive.add(self)
        counts.append(len(alive))
        add(self, *frame)

    monkeypatch.setattr(encoder, "add", counted)
    monkeypatch.setattr(budget, "SCENE_BYTES", 1)
    assert exported(rows, tmp_path / "apart") == together
    assert max(counts) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="it fills the heap through glibc")
def test_the_same_frames_give_the_same_file_whatever_lay_in_memory():
    blocks = np.random.default_rng(0).integers(0, 255, (70, 80, 3), np.uint8)
    scene = blocks.repeat(4, axis=0).repeat(4, axis=1)
    frames, files = [scene[n : n + 120, 2 * n : 2 * n + 160] for n in range(25)], set()
    for filling in (1, 77, 128, 200, 255, 0):
        ctypes.CDLL(None).mallopt(M_PERTURB, filling)
        encoder = mp4_clip.ClipEncoder(frames[0].shape, mp4_clip.Playback(25), 95)
        for frame in frames:
            encoder.add(frame, 0)
        files.add(encoder.finish(0).data)
    assert len(files) == 1


def test_a_transform_that_drops_frames_leaves_the_clip_as_long(steady, tmp_path):
    options = {"sample": "clips:10", "audio": 8000, "transform": lambda frames, _: frames[:, ::2]}
    (row,) = exported([steady], tmp_path, **options)
    assert (len(row["times"]), row["file_seconds"]) == (5, pytest.approx(0.4))
    assert "audio" not in row


def test_listed_frames_and_whole_spans_have_views(steady, tmp_path):
    options = {"crop": 32, "views": 3}
    rows = exported([{"uri": str(steady), "frame_index": [0, 1, 2]}], tmp_path / "a", **options)
    assert [len(row["times"]) for row in rows] == [3, 3, 3]
    rows = exported([{"uri": str(steady), "end": 0.2}], tmp_path / "b", **options)
    assert [len(row["times"]) for row in rows] == [5, 5, 5]
