"""A sample that would take a process past its memory is refused, with the options that help."""

import pytest

import raydecode as rd
from raydecode.output.read import parts_in
from raydecode.reader import budget
from raydecode.reader.columns import arrow
from raydecode.storage.folder import Folder
from tests.support.sound_and_scenes import H264, ffmpeg, pattern, tone

HERE = {"backend": "pyav", "num_actors": 0}
FRAME = 96 * 64 * 3


@pytest.fixture(scope="module")
def shot(tmp_path_factory):
    """Of 300 frames, with no cut."""
    path = tmp_path_factory.mktemp("shot") / "shot.mp4"
    ffmpeg(f"{pattern(12)} {tone(12)} {H264}", path)
    return path


def test_a_scene_is_refused_as_soon_as_it_is_too_large(shot, monkeypatch):
    """The 48 pictures of the lookahead leave 76 frames' bytes, for 2.4 copies."""
    monkeypatch.setattr(budget, "ROW_BYTES", 100 * FRAME)
    reader = rd.FrameReader(sample="scenes", backend="pyav")
    with pytest.raises(rd.VideoError, match=r"32 frames of 96x64 .* give Scenes max_seconds, or"):
        reader.read([shot])
    assert reader.stats.packets < 100
    assert len(rd.FrameReader(sample="scenes:max_seconds=1", backend="pyav").read([shot])) == 12
    assert (
        len(rd.FrameReader(sample="scenes", max_row_bytes="6MB", backend="pyav").read([shot])) == 1
    )


def test_each_option_that_a_refusal_names_helps(shot, tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "ROW_BYTES", 3 * 300 * FRAME)
    options = {"sample": "fps:25,stack", **HERE}
    named = "a smaller size, or encoding jpeg, png or mp4, or a higher max_row_bytes"
    with pytest.raises(rd.RunError, match=named):
        rd.extract([shot], tmp_path / "raw", **options)
    assert rd.extract([shot], tmp_path / "jpeg", encoding="jpeg", **options).frames == 300
    assert (
        rd.extract([shot], tmp_path / "small", size=32, precision="fast", **options).frames == 300
    )
    retried = rd.extract(
        [shot], tmp_path / "raw", max_row_bytes="6MB", retry_errors=True, **options
    )
    assert (retried.frames, retried.errors) == (300, 0)


def test_a_tensor_too_large_for_parquet_is_refused_before_the_job(tmp_path):
    with pytest.raises(rd.OptionError, match=r"81 frames of 832x480 .* or encoding raw"):
        rd.extract(["a.mp4"], tmp_path, sample="clips:81", size="832x480", **HERE)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("sample", ["scenes", "scenes:1", "uniform:1"])
def test_sound_counts_towards_a_row(shot, tmp_path, monkeypatch, sample):
    monkeypatch.setattr(budget, "ROW_BYTES", 8 * 4 * 44100 * 10)
    options = {"sample": sample, "crop": 2, "encoding": "raw", **HERE}
    with pytest.raises(rd.RunError, match=r"1\d s of sound is over .* a lower audio rate"):
        rd.extract([shot], tmp_path / "high", audio=44100, **options)
    assert rd.extract([shot], tmp_path / "low", audio=16000, **options).samples == 1


def test_an_mp4_counts_its_own_bytes_and_its_encoders(shot, tmp_path, monkeypatch):
    with pytest.raises(rd.RunError, match=r"an MP4 is over .* a lower quality"):
        rd.extract([shot], tmp_path / "long", encoding="mp4", max_row_bytes=FRAME, **HERE)
    monkeypatch.setattr(budget, "ROW_BYTES", 1 << 20)
    with pytest.raises(rd.RunError, match="96x64 takes too much memory to encode"):
        rd.extract([shot], tmp_path / "large", encoding="mp4", **HERE)


def test_plan_counts_the_rows_that_are_too_large(shot):
    options = {"sample": "clips:50", "max_row_bytes": 49 * FRAME, **HERE}
    estimate = rd.plan([shot], **options)
    assert (estimate.samples, estimate.errors) == (0, 1)
    assert "50 frames of 96x64 are over the limit" in estimate.first_error
    assert rd.plan([shot], encoding="mp4", **options).errors == 0


@pytest.mark.parametrize("encoding", ["mp4", "jpeg"])
def test_compressed_clips_are_read_back_a_batch_at_a_time(shot, tmp_path, monkeypatch, encoding):
    rd.extract([shot], tmp_path, sample="clips:25,count=4", encoding=encoding, **HERE)
    (part,) = parts_in(Folder(str(tmp_path), None), allow_incomplete=False)
    assert [len(table) for table in part.tables()] == [4]
    monkeypatch.setattr(budget, "BATCH_BYTES", 50 * FRAME)
    assert [table["sample_index"].to_pylist() for table in part.tables()] == [[0, 1], [2, 3]]


def test_an_mp4_too_long_for_a_tensor_is_refused_or_read_small(shot, tmp_path, monkeypatch):
    rd.extract([shot], tmp_path, sample="clips:25", encoding="mp4", **HERE)
    (part,) = parts_in(Folder(str(tmp_path), None), allow_incomplete=False)
    monkeypatch.setattr(arrow, "_LARGEST_TENSOR", 24 * FRAME)
    monkeypatch.setattr(budget, "BLOCK_BYTES", 7 * FRAME)
    with pytest.raises(rd.RunError, match="25 frames of 96x64 is over"):
        next(part.tables())
    assert next(part.tables(may_shrink=True))["clip"].type.shape == [25, 32, 48, 3]


def test_a_dropped_sample_does_not_hide_why_the_others_failed(shot, tmp_path):
    rows = [{"uri": str(shot), "end": 0.2}, {"uri": str(shot), "end": 2}]
    with pytest.raises(rd.RunError, match=r"what wasn't dropped failed.* over the limit"):
        rd.extract(rows, tmp_path, sample="scenes", max_row_bytes=10 * FRAME, **HERE)
