"""Fits, buckets, boxes and points, against torchvision and plain arithmetic."""

import itertools

import numpy as np
import pyarrow as pa
import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional

import raydecode as rd
from raydecode.options import validated
from raydecode.options.models import FrameOptions
from raydecode.reader import rng
from raydecode.video.index.timeline import Timeline
from tests.support import awkward, oracle
from tests.support.tables import extracted_rows, pixels, psnrs, rows_of

HEIGHT, WIDTH = 96, 160
BOXES, POINTS = [[20, 10, 70, 50], [90.5, 40, 150, 90], [0, 0, 6, 5]], [[60, 40], [100.5, 55]]
ANNOTATIONS = {"boxes": "xyxy", "joints": "xy"}


def by_torchvision(image, options, box):
    """The image, the boxes and the points, by the same steps."""
    frame = {"canvas_size": (HEIGHT, WIDTH)}
    things = [
        tv_tensors.Image(torch.from_numpy(image.copy()).permute(2, 0, 1)),
        tv_tensors.BoundingBoxes(BOXES, format="XYXY", dtype=torch.float32, **frame),
        tv_tensors.KeyPoints(POINTS, dtype=torch.float32, **frame),
    ]
    things[1].clamping_mode = None

    def step(function, *arguments):
        things[:] = [function(thing, *arguments) for thing in things]
        return things[0].shape[1:]

    def draw(purpose):
        return rng.draws(purpose, options["seed"], 0, [0], [0])[0]

    height, width = HEIGHT, WIDTH
    if box:
        height, width = step(functional.crop, box[1], box[0], box[3] - box[1], box[2] - box[0])
    if (size := options.get("size")) and (fit := options.get("fit")):
        scale = (max if fit == "cover" else min)(size[0] / height, size[1] / width)
        height, width = step(functional.resize, [round(height * scale), round(width * scale)])
        down, across = abs(height - size[0]), abs(width - size[1])
        if fit == "cover":
            step(functional.crop, down // 2, across // 2, *size)
        else:
            margins = [across // 2, down // 2, across - across // 2, down - down // 2]
            step(functional.pad, margins, options["fill"])
    elif size:
        step(functional.resize, size)
    if side := options.get("crop"):
        height, width = things[0].shape[1:]
        top, left = round((height - side) / 2), round((width - side) / 2)
        if options.get("random_crop"):
            top = int(draw(rng.CROP_TOP) * (height - side + 1))
            left = int(draw(rng.CROP_LEFT) * (width - side + 1))
        step(functional.crop, top, left, side, side)
    if draw(rng.FLIP) < 0.5:
        step(functional.horizontal_flip)
    image, boxes, points = things
    return image.permute(1, 2, 0).numpy(), boxes.numpy().clip(0, image.shape[:0:-1] * 2), points


SIZES = [{}, {"size": 70}, {"size": (50, 120)}, {"size": (64, 64), "fit": "cover"}]
SIZES += [{"size": (75, 200), "fit": "cover"}, {"size": (100, 91), "fit": "contain", "fill": 114}]
CROPS = [{}, {"crop": 40}, {"crop": 40, "random_crop": True}]


@pytest.mark.parametrize("box", [None, [30, 8, 130, 81]])
@pytest.mark.parametrize("size", SIZES)
def test_pixels_boxes_and_points_are_torchvisions(plain, size, box):
    row = {"uri": plain, "frame_index": 9, "face": box, "boxes": BOXES, "joints": POINTS}
    for crop, seed in itertools.product(CROPS, range(4)):
        options = size | crop | {"seed": seed, "random_flip": True, "backend": "pyav"}
        named = {"columns": {"box": "face"}} if box else {}
        reader = rd.FrameReader(annotations=ANNOTATIONS, geometry=True, **named, **options)
        (found,) = rows_of(reader.read([row]))
        image, boxes, points = by_torchvision(oracle.decode_all(plain, "pyav")[9], options, box)
        np.testing.assert_array_equal(found["frame"], image)
        np.testing.assert_allclose(found["boxes"], boxes, atol=0.01)
        np.testing.assert_allclose(found["joints"], points, atol=0.01)
        x, y = found["affine"] @ [*POINTS[0], 1]
        np.testing.assert_allclose([x - (found["affine"][0, 0] < 0), y], points[0], atol=0.01)
        assert found["source_size"].tolist() == [HEIGHT, WIDTH]


@pytest.fixture(scope="module")
def spot(tmp_path_factory):
    """A soft white spot at x=119.5 and y=69.5 of 320x180, and its proxies."""
    folder = tmp_path_factory.mktemp("spot")
    glow = "geq=16+219*exp(-((X-119.5)^2+(Y-69.5)^2)/50):128:128"
    awkward.ffmpeg(f"-f lavfi -i color=s=320x180,{glow} -frames:v 4 -crf 5", folder / "a.mp4")
    rd.build_proxies([folder / "a.mp4"], folder / "proxies", size=128, num_actors=0)
    return folder


@pytest.mark.parametrize("how", [{}, {"proxies": "proxies"}, {"precision": "fast"}])
@pytest.mark.parametrize(
    "options",
    [
        {"size": 128, "crop": 120, "views": 2},
        {"size": (100, 100), "fit": "cover"},
        {"size": (128, 128), "fit": "contain"},
        {"size": (128, 128), "fit": "contain", "crop": 64, "random_resized_crop": True},
        {"size": (48, 48), "columns": {"box": "face"}},
        {"size": 60, "crop": 50, "random_resized_crop": True, "columns": {"box": "face"}},
        {"crop": 64, "random_resized_crop": True},
    ],
)
def test_a_moved_point_stays_on_its_spot(spot, options, how, monkeypatch):
    monkeypatch.chdir(spot)
    rows = [{"uri": "a.mp4", "spot": [119.5, 69.5], "face": [61, 13, 200, 150]}] * 6
    options = options | {"annotations": {"spot": "xy"}, "random_flip": True, "sample": "uniform:1"}
    options |= {"crop_scale": (0.6, 1)} if "random_resized_crop" in options else {}
    reader, checked = rd.FrameReader(**options, **how), 0
    found = reader.read(rows)
    for row in rows_of(found):
        light = row["frame"][..., 1].astype(float).clip(20) - 20
        if light.sum() and not (light[[0, -1]].any() or light[:, [0, -1]].any()):
            y, x = (np.indices(light.shape) * light).sum((1, 2)) / light.sum()
            np.testing.assert_allclose(row["spot"], (x, y), atol=0.5)
            checked += 1
    assert checked
    assert min(psnrs(found, rd.FrameReader(**options).read(rows))) > 35
    assert (reader.stats.proxy_hits, reader.stats.proxy_misses) == ("proxies" in how, 0)


@pytest.mark.parametrize(
    "text", ["[10, 20, 50, 60]", "10,20,50,60", "(10, 20, 50, 60)", "[10. 20. 50. 60.]"]
)
def test_boxes_may_be_typed_in_a_csv_file(plain, tmp_path, text):
    (tmp_path / "a.csv").write_text(
        f'uri,face,boxes\n{plain},"{text}",[]\n{plain},,"[[1,2,3,4]]"\n'
    )
    options = {"columns": {"box": "face"}, "annotations": "boxes=xywh", "sample": "uniform:1"}
    table = rd.FrameReader(**options).read(tmp_path / "a.csv")
    assert [frame.shape for frame in pixels(table)] == [(40, 40, 3), (HEIGHT, WIDTH, 3)]
    assert table["boxes"].to_pylist() == [[], [[1, 2, 3, 4]]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"face": [1, 2, 3]}, "is no [x0, y0, x1, y1]"),
        ({"face": [50, 2, 3, 40]}, "is no [x0, y0, x1, y1]"),
        ({"face": [0.1, 0.1, 0.9, 0.9]}, "must span some pixels"),
        ({"face": [500, 2, 600, 40]}, "holds no pixel of 160x96"),
        ({"boxes": [[1, 2, 3, 4, 5]]}, "boxes holds [1, 2, 3, 4, 5]"),
    ],
)
def test_a_malformed_box_fails_only_its_own_row(plain, change, cause):
    good = {"uri": plain, "frame_index": 3, "face": [0, 0, 50, 50], "boxes": [[1, 2, 3, 4]]}
    options = {"columns": {"box": "face"}, "annotations": {"boxes": "xyxy"}, "size": (32, 32)}
    table = rd.FrameReader(on_error="keep", **options).read([good, good | change, good])
    first, message, last = table["error_message"].to_pylist()
    assert (first, last) == (None, None)
    assert cause in message


def test_an_append_does_a_row_again_whose_box_has_changed(plain, tmp_path):
    options = {"columns": {"box": "face"}, "annotations": {"at": "xy"}, "sample": "uniform:1"}
    for side in (20, 30):
        rows = [{"uri": plain, "face": [5, 5, side, side], "at": [side, 9]}]
        rd.extract(rows, tmp_path / "out", append=True, num_actors=0, **options)
    (row,) = extracted_rows(tmp_path / "out")
    assert (row["frame"].shape, row["at"]) == ((25, 25, 3), [25, 4])


@pytest.mark.parametrize(
    ("preset", "rate", "step", "multiple", "area"),
    [
        ("wan", 16, 4, 16, 832 * 480),
        ("hunyuan-video", 24, 4, 16, 960 * 544),
        ("ltx-video", 25, 8, 32, 768 * 512),
    ],
)
def test_a_diffusion_preset_follows_its_trainers_rules(preset, rate, step, multiple, area):
    options, random = validated(FrameOptions, {"preset": preset}), np.random.default_rng(0)
    assert all(length % step == 1 for length in options.sample.lengths)
    ratios = np.geomspace(0.5, 2, 7)
    for _ in range(200):
        height, width = random.integers(100, 2000, 2).tolist()
        ratio = ratios[abs(np.log(ratios) - np.log(width / height)).argmin()]
        sides = area / np.sqrt(area * ratio), np.sqrt(area * ratio)
        assert options.size.nearest((height, width)) == tuple(
            round(s / multiple) * multiple for s in sides
        )

        fps, count = random.choice([12, 23.976, 25, 30, 60]), int(random.integers(1, 300))
        resampled = [k for k in range(1000) if k / rate < count / fps - 0.001]
        fitting = [length for length in options.sample.lengths if length <= len(resampled)]
        timeline = Timeline(np.arange(count) / fps, np.zeros(1, int), 0, count / fps)
        assert [len(clip) for clip in options.sample(timeline, random)] == fitting[-1:]


def latents(frames, rows):
    return {"latents": frames[:, ::4, ::8, ::8].half(), "mean": frames.float().mean((1, 2, 3))}


def test_an_extraction_stores_buckets_and_their_latents_and_counts_what_is_too_short(
    plain, tmp_path
):
    rows = {"uri": [plain] * 3, "end": [4, 0.3, 0.1], "box": [None, [0, 0, 40, 90], None]}
    options = {"sample": "clips:5+9,pad=false", "size": "buckets:64x32,32x64", "num_actors": 0}
    options |= {"columns": {"box": "box"}}
    for _ in range(2):
        report = rd.extract(pa.table(rows), tmp_path / "clips", **options)
    assert report.dropped == {"too_short": 1}
    shapes = [row["clip"].shape for row in extracted_rows(tmp_path / "clips")]
    assert shapes == [(9, 32, 64, 3), (5, 64, 32, 3)]
    rd.extract(pa.table(rows), tmp_path / "latents", transform=latents, **options)
    found = extracted_rows(tmp_path / "latents")
    assert [np.shape(row["latents"]) for row in found] == [(3, 4, 8, 3), (2, 8, 4, 3)]
    assert found[0]["mean"].shape == (3,)


@pytest.mark.parametrize("sizes", [[], "832x480", ["832"], [(0, 4)], ["64x32", "128x64"]])
def test_bad_buckets_are_refused(sizes):
    with pytest.raises(rd.OptionError, match=r"(?i)bucket"):
        rd.Buckets(sizes)


def test_a_preview_draws_moved_boxes_and_points_from_a_manifest_and_from_its_extraction(
    plain, tmp_path
):
    rows = [{"uri": plain, "boxes": [[40, 24, 80, 72]], "joints": [[120, 48]]}]
    options = {"sample": "uniform:1", "size": (192, 192), "annotations": ANNOTATIONS}
    rd.extract(rows, tmp_path, num_actors=0, **options)
    for sheet in (rd.preview(rows, **options), rd.preview(tmp_path)):
        picture = np.asarray(sheet)[8:200, 8:200]
        assert picture[48, 70].tolist() == picture[100, 48].tolist() == [0, 255, 0]
        assert picture[96, 144].tolist() == [255, 0, 255]
        assert sheet._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize("text", ["[[.5, 2,], [nan, nan]]", "[[0.5 2.]\n [nan nan]]"])
def test_an_unseen_point_and_an_empty_box_may_be_written_as_numpy_does(plain, text):
    rows = [{"uri": str(plain), "frame_index": 0, "joints": text, "face": "[]"}]
    reader = rd.FrameReader(annotations={"joints": "xy"}, columns={"box": "face"})
    [row] = rows_of(reader.read(rows))
    np.testing.assert_equal(row["joints"], [[0.5, 2], [np.nan, np.nan]])
    assert row["frame"].shape == (HEIGHT, WIDTH, 3)


def test_a_plan_sizes_each_row_by_its_own_box(plain):
    faces = [[900, 900, 999, 999], [0, 0, 10, 10], [0, 0, 30, 20]]
    rows = [{"uri": str(plain), "frame_index": 0, "face": face} for face in faces]
    estimate = rd.plan(rows, columns={"box": "face"}, encoding="raw", num_actors=0)
    assert (estimate.samples, estimate.errors, estimate.bytes_written) == (2, 1, 3 * 700)
    assert "holds no pixel" in estimate.first_error
