"""Size, crop, flip and transform."""

import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import functional

import raydecode as rd
from tests.support import oracle
from tests.support.tables import pixels


def truth(path, index, backend="torchcodec"):
    return torch.tensor(oracle.decode_all(path, backend)[index]).permute(2, 0, 1)


@pytest.mark.parametrize("backend", ["torchcodec", "pyav"])
@pytest.mark.parametrize("name", ["h264_rotated.mov", "vp9_odd_size.webm", "h264_resized.mp4"])
@pytest.mark.parametrize(
    ("size", "crop"), [((224, 224), None), (50, 45), (96, (40, 71)), (None, 32), ((96, 33), None)]
)
def test_size_and_crop_equal_torchvisions(awkward_videos, name, size, crop, backend):
    path = awkward_videos / name
    frames = rd.FrameReader(size=size, crop=crop, backend=backend).get_frames_at(path, [3, 77])
    for frame, index in zip(frames, [3, 77], strict=True):
        expected = truth(path, index, backend)
        expected = functional.resize(expected, size) if size else expected
        expected = functional.center_crop(expected, crop) if crop else expected
        assert torch.equal(frame.permute(2, 0, 1), expected)


def test_a_random_crop_and_flip_are_the_same_across_a_clip(plain):
    options = {"crop": (90, 150), "random_crop": True, "random_flip": True}
    table = rd.FrameReader(sample=rd.Clips(3, stride=9, count=24), **options).read([plain])
    whole = np.array(oracle.decode_all(plain, "torchcodec"))
    seen = set()
    for clip, frames in zip(
        pixels(table, "clip"), table["clip_frame_index"].to_pylist(), strict=True
    ):
        (place,) = [
            (top, left, step)
            for top in range(7)
            for left in range(11)
            for step in (1, -1)
            if np.array_equal(whole[frames, top : top + 90, left : left + 150][:, :, ::step], clip)
        ]
        seen.add(place)
    assert len(seen) > 12
    assert {step for *_, step in seen} == {1, -1}


def test_a_transform_gets_frames_with_their_rows_and_may_return_any_numbers(plain):
    def transform(frames, rows):
        assert (frames.dtype, frames.shape[1:]) == (torch.uint8, (8, 8, 3))
        return frames[:, 0, 0] * 0.0 + torch.tensor(rows["gain"].to_pylist())[:, None]

    rows = [{"uri": plain, "frame_index": n, "gain": n / 2} for n in (7, 2, 7)]
    table = rd.FrameReader(size=(8, 8), transform=transform, keep_columns=[]).read(rows)
    assert np.array(pixels(table)).tolist() == [[3.5] * 3, [1.0] * 3, [3.5] * 3]


def test_a_transform_that_works_in_place_or_reuses_its_buffer_spoils_nothing(copies):
    buffer = torch.empty(2, 96, 160, 3, dtype=torch.uint8)

    def transform(frames, rows):
        return buffer.copy_(frames.add_(1))

    rows = [{"uri": uri, "frame_index": n} for n, uri in enumerate(copies(2)) for _ in range(2)]
    table = rd.FrameReader(transform=transform).read(rows)
    for row, frame in zip(rows, pixels(table), strict=True):
        expected = oracle.decode_all(row["uri"], "torchcodec")[row["frame_index"]] + 1
        np.testing.assert_array_equal(frame, expected)


@pytest.mark.parametrize(
    "transform", [lambda f, r: f[:1], lambda f, r: None, lambda f, r: ["a", "b"]]
)
def test_a_transform_must_return_numbers_for_each_row(plain, transform):
    with pytest.raises(rd.OptionError, match="the transform must return"):
        rd.FrameReader(sample="uniform:2", transform=transform, on_error="skip").read([plain])


def test_a_transforms_list_of_mixed_numbers_loses_nothing(plain):
    reader = rd.FrameReader(sample="uniform:2", transform=lambda frames, rows: [0, 0.5])
    assert reader.read([plain])["frame"].to_pylist() == [0, 0.5]


def test_get_frames_at_refuses_random_crops_as_it_has_no_row_to_go_by(plain):
    with pytest.raises(rd.OptionError, match="use read"):
        rd.FrameReader(random_flip=True).get_frames_at(plain, [0])
