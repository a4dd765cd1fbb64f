import pytest

import raydecode as rd


def test_a_small_job_is_counted_exactly(copies, awkward_videos):
    uris = [*copies(3), str(awkward_videos / "broken_empty.mp4")]
    options = {"sample": rd.Clips(4, stride=2, count=3), "size": 48}
    estimate = rd.plan(uris, **options)
    reader = rd.FrameReader(on_error="skip", **options)
    table = reader.read(uris)
    assert (estimate.videos, estimate.videos_examined, estimate.errors) == (4, 4, 1)
    assert (estimate.samples, estimate.frames) == (len(table), reader.stats.frames) == (9, 36)
    assert estimate.packets == reader.stats.packets
    assert estimate.bytes_written == 36 * 48 * 80 * 3
    assert "the file is empty" in estimate.first_error


def test_a_larger_job_is_scaled_up_from_some_of_its_videos(copies):
    rows = [{"uri": uri, "frame_index": n} for uri in copies(20) for n in range(5)]
    some, every = rd.plan(rows, max_videos=4), rd.plan(rows)
    assert (some.rows, some.videos, some.videos_examined, some.frames) == (100, 20, 4, 100)
    assert (some.bytes_read, some.bytes_written) == (every.bytes_read, every.bytes_written)


def test_the_bytes_that_it_foretells_are_those_read_from_s3(long_video, s3):
    rows = [{"uri": s3.put("long.mp4", long_video), "frame_index": n} for n in (705, 1400, 2222)]
    estimate = rd.plan(rows, storage_options=s3.options)
    s3.proxy.clear()
    rd.FrameReader(storage_options=s3.options).read(rows)
    assert estimate.bytes_read == pytest.approx(s3.proxy.traffic().bytes, rel=0.1)
    assert estimate.bytes_read < estimate.video_bytes / 4


@pytest.mark.parametrize("name", ["h264_moov_first.mp4", "h264_b_frames.avi"])
def test_frames_that_a_truncated_file_has_lost_are_foretold(name, awkward_videos, tmp_path):
    data = (awkward_videos / name).read_bytes()
    (video := tmp_path / name).write_bytes(data[: len(data) * 6 // 10])
    rows = [{"uri": str(video), "frame_index": n} for n in range(0, 100, 10)]
    estimate = rd.plan(rows, num_actors=0)
    report = rd.extract(rows, tmp_path / "out", num_actors=0, backend="pyav")
    assert 0 < estimate.frames == report.frames == 10 - estimate.errors < 10
    assert estimate.first_error.startswith(str(video))
