"""The three error policies."""

import pytest

import raydecode as rd
from tests.support.tables import numbers


@pytest.fixture
def rows(plain, awkward_videos):
    cut = str(awkward_videos / "broken_truncated_moov_first.mp4")
    return {
        "uri": [plain, plain, plain, None, "nowhere.mp4", cut, cut, plain],
        "frame_index": [3, 100, -1, 0, 0, 99, 2, None],
    }


def test_raise_names_the_video_its_bytes_and_the_cause(plain, tmp_path):
    with open(plain, "rb") as file:
        size = (tmp_path / "pack").write_bytes(bytes(512) + file.read())
    with pytest.raises(rd.VideoError) as caught:
        rd.FrameReader().get_frames_at(tmp_path / "pack", [300], offset=512, length=size - 512)
    cause = "frame 300 was asked for, but the video has 100"
    assert str(caught.value) == f"{tmp_path}/pack (bytes 512 to {size}): {cause}"
    assert caught.value.kind == "out_of_range"


def test_skip_keeps_the_good_samples_and_says_what_it_left_out(rows, caplog):
    table = rd.FrameReader(on_error="skip").read(rows)
    assert table["row_id"].to_pylist() == [0, 6]
    assert numbers(table) == [3, 2]
    assert "nowhere.mp4: the file does not exist" in caplog.text


def test_keep_gives_every_row_with_its_kind(rows):
    table = rd.FrameReader(on_error="keep").read(rows)
    assert table["error_kind"].to_pylist() == [
        *(None, "out_of_range", "out_of_range", "invalid_row"),
        *("not_found", "truncated", None, "invalid_row"),
    ]
    assert numbers(table) == [3, None, None, None, None, None, 2, None]
    assert table["frame_index"].to_pylist() == [3, 100, -1, 0, 0, 99, 2, None]


@pytest.mark.parametrize(
    ("row", "options", "kind", "cause"),
    [
        ({"timestamp": 4.0}, {}, "out_of_range", "4 s was asked for, but the video lasts 4 s"),
        ({"timestamp": -0.1}, {}, "out_of_range", "-0.1 s was asked for"),
        ({"start": 5.0}, {}, "out_of_range", "no frame lies from 5 s to the end"),
        ({"start": 2.0, "end": 1.0}, {}, "out_of_range", "no frame lies from 2 s to 1 s"),
        ({"frame_index": 3, "start": 1.0}, {"sample": "window:0"}, "out_of_range", "row's span"),
        ({}, {"sample": lambda timeline, rng: [100]}, "out_of_range", "the video has 100"),
        ({"start": 0.1, "end": 0.3}, {"sample": "keyframes"}, "out_of_range", "no keyframe lies"),
        ({"offset": 10**6}, {}, "bad_byte_range", "outside the file"),
        ({}, {"crop": 100}, "too_small", "160x96 has no crop of 100x100"),
        ({}, {"sample": "fps:1e9"}, "too_large", "over the limit"),
        ({}, {"sample": "clips:30000"}, "too_large", "300,000,000 bytes a row"),
    ],
)
def test_a_row_that_cant_be_served_fails_with_its_cause(plain, row, options, kind, cause):
    with pytest.raises(rd.VideoError, match=cause) as caught:
        rd.FrameReader(**options).read([{"uri": plain, **row}])
    assert (caught.value.kind, caught.value.video.partition(" ")[0]) == (kind, plain)


def test_only_a_clip_across_a_change_of_size_fails(awkward_videos):
    path = awkward_videos / "h264_resized.mp4"
    table = rd.FrameReader(sample=rd.Clips(4, count=3), on_error="keep").read([path])
    assert table["error_kind"].to_pylist() == [None, "mixed_sizes", None]
    with pytest.raises(rd.VideoError, match="160x96 and 240x144"):
        rd.FrameReader().get_frames_at(path, [0, 99])
