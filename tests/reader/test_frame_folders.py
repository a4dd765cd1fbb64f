"""Folders of images as videos."""

import shutil

import numpy as np
import pytest
from PIL import Image

import raydecode as rd
from raydecode.storage import frame_names
from tests.manifest.reading import tar_of, write, zip_of
from tests.support.sources import frames_in
from tests.support.tables import numbers, pixels


def read(source, **options):
    return rd.FrameReader(**{"on_error": "keep", **options}).read(source)


@pytest.mark.parametrize("suffix", ["jpg", "PNG", "webp", "bmp"])
@pytest.mark.parametrize("name", ["img1", "img1/", "img1/f%d.{}"])
def test_frames_come_in_natural_order_as_pillow_decodes_them(tmp_path, suffix, name, caplog):
    folder = frames_in(tmp_path / "img1", range(1, 13), f"f{{}}.{suffix}")
    for other in ("._f1." + suffix, "Thumbs.db"):
        (folder / other).write_text("x")
    table = read([{"uri": name.format(suffix)}], root=tmp_path, image_fps=20, audio=8000)
    right = [np.asarray(Image.open(folder / f"f{n}.{suffix}")) for n in range(1, 13)]
    np.testing.assert_array_equal(pixels(table), right)
    np.testing.assert_allclose(table["frame_time"], np.arange(12) / 20)
    assert not any(table["has_audio"].to_pylist())
    assert not caplog.messages


@pytest.mark.parametrize("name", ["seq", "seq/", "seq/%06d.png"])
def test_a_folder_on_s3_is_listed_once_and_only_the_wanted_files_are_fetched(s3, tmp_path, name):
    s3.put("seq/", frames_in(tmp_path / "seq", range(20)))
    rows = [{"uri": s3.url(name), "frame_index": [7, 15]}]
    assert numbers(read(rows, storage_options=s3.options), "clip") == [[7, 15]]
    fetched = sorted(path[-6:-4] for _, path, _ in s3.proxy.traffic().log if ".png" in path)
    assert fetched == ["00", "07", "15"]


@pytest.mark.parametrize("source", ["", "*", "*/img1", "a/img1", "a/img1/%06d.png"])
def test_folders_of_frames_can_be_the_manifest(tmp_path, source):
    for name in "ab":
        (frames_in(tmp_path / name / "img1", range(3)) / "000000.txt").write_text("0 0.5 0.5 1 1")
    assert numbers(read(f"{tmp_path}/{source}")) == [0, 1, 2] * (1 if "a/" in source else 2)


@pytest.mark.parametrize(("step", "name"), [(1, "%06d.png"), (1, ""), (5, "")])
def test_a_gap_fails_its_own_frame_and_moves_no_other(tmp_path, step, name):
    frames_in(tmp_path, [step * n for n in (0, 1, 3, 4)])
    table = read([tmp_path / name])
    assert numbers(table) == [0, step, None, 3 * step, 4 * step]
    assert table["error_kind"][2].as_py() == "not_found"
    assert f"there is no {2 * step:06d}.png" in table["error_message"][2].as_py()
    estimate = rd.plan([tmp_path / name], num_actors=0)
    assert (estimate.samples, estimate.errors) == (4, 1)


@pytest.mark.parametrize(
    ("found", "warning"), [((33, 67, 100), "uneven steps"), ((2, 3, 4), "from the first file")]
)
def test_other_numberings_are_read_in_order_and_said_to_be(
    tmp_path, caplog, monkeypatch, found, warning
):
    monkeypatch.setattr(frame_names, "_warned", set())
    assert numbers(read([frames_in(tmp_path, found)])) == [*found]
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("other", "cause"), [("{:06d}.jpg", "several series"), ("{}.png", "have the same number")]
)
def test_a_folder_whose_order_is_in_doubt_is_refused_and_a_pattern_settles_it(
    tmp_path, other, cause
):
    frames_in(frames_in(tmp_path, range(3)), [1], other)
    assert cause in read([tmp_path])["error_message"][0].as_py()
    assert numbers(read([tmp_path / "%06d.png"])) == [0, 1, 2]


def test_a_bad_image_costs_only_its_own_frame(tmp_path):
    frames_in(tmp_path, range(4), "{}.jpg")
    (tmp_path / "0.jpg").write_bytes(b"")
    (tmp_path / "2.jpg").write_bytes((tmp_path / "2.jpg").read_bytes()[:900])
    table = read([tmp_path])
    assert numbers(table) == [None, 1, None, 3]
    assert table["error_kind"].to_pylist() == ["damaged", None, "damaged", None]


def test_depth_grey_and_turned_images_keep_their_values(tmp_path):
    depth = np.arange(6 * 8, dtype=np.uint16).reshape(6, 8) * 1000
    grey, turned = (depth >> 8).astype(np.uint8), Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(depth).save(tmp_path / "d0.png")
    Image.fromarray(grey).save(tmp_path / "g0.png", exif=turned)
    Image.fromarray(depth).save(tmp_path / "d0.pgm")
    for name in ("d%d.png", "d%d.pgm"):
        [found] = pixels(read([tmp_path / name], pixel_format="gray16"))
        np.testing.assert_array_equal(found[..., 0], depth)
    [found] = pixels(read([tmp_path / "g%d.png"]))
    np.testing.assert_array_equal(found, np.rot90(grey, -1)[..., None].repeat(3, 2))


def test_a_changed_file_or_rate_outdates_an_index_and_is_appended(tmp_path):
    rows, index = [frames_in(tmp_path / "a", range(4))], tmp_path / "index"
    rd.build_index(rows, index, num_actors=0)
    assert read(rows, index=index, image_fps=2)["frame_time"][1].as_py() == 0.5
    rd.extract(rows, tmp_path / "out", num_actors=0)
    frames_in(tmp_path / "a", [9], "000002.png")
    assert numbers(read(rows, index=index)) == [0, 1, 9, 3]
    assert rd.extract(rows, tmp_path / "out", num_actors=0, append=True).stats.frames == 4


@pytest.mark.parametrize("names", ["0.9 0.95 1.0 1.05 1.1", "1.8 1.9 1.10 1.11 2.1"])
def test_times_sort_as_decimals_and_counts_as_counts(tmp_path, names):
    for number, name in enumerate(names.split()):
        frames_in(tmp_path, [number], f"{name}.png")
    assert numbers(read([tmp_path])) == [0, 1, 2, 3, 4]


def named(folder, names):
    for number, name in enumerate(names.split()):
        frames_in(folder, [number], f"{name}.png")
    return read([folder])


@pytest.mark.parametrize(
    "names", ["f1_t33 f2_t67 f4_t133", "20240517_120050_01 20240517_120050_02 20240517_120051_04"]
)
def test_a_count_beside_a_time_keeps_its_gaps(tmp_path, names):
    assert numbers(named(tmp_path, names)) == [0, 1, None, 2]


@pytest.mark.parametrize(
    "names",
    [
        "1305031102.943 1305031102.975 1305031103.011",
        "1700000000_900000000 1700000001_000000000 1700000001_100000000",
        "cam1_2024-05-17_12-00-58 cam1_2024-05-17_12-00-59 cam1_2024-05-17_12-01-00",
        "20240517_120058 20240517_120059 20240517_120100",
        "20240517120058 20240517120059 20240517120100",
        "20240530 20240531 20240601",
    ],
)
def test_a_clock_that_turns_over_makes_no_gap(tmp_path, names):
    assert numbers(named(tmp_path, names)) == [0, 1, 2]


@pytest.mark.parametrize(
    "names", ["cam1_1 cam1_2 cam2_1", "cam_1_1 cam_1_2 cam_2_3", "100_cam0 115_cam1 133_cam0"]
)
def test_series_that_differ_by_a_number_are_not_joined(tmp_path, names):
    assert "several series" in named(tmp_path, names)["error_message"][0].as_py()


def test_no_folder_of_frames_is_left_out_in_silence(tmp_path, plain, caplog):
    frames_in(tmp_path / "a", range(2))
    frames_in(tmp_path / "b", [7])
    frames_in(tmp_path, [9], "cover.png")
    assert numbers(read(tmp_path)) == [0, 1, 7]
    (tmp_path / "list.txt").write_text(plain)
    with pytest.raises(rd.ManifestError, match="name that file if it lists videos"):
        read(tmp_path)
    assert numbers(read(f"{tmp_path}/*/")) == [0, 1, 7]
    write(tmp_path / "a.tar", tar_of({"a.mp4": b"x"}))
    write(tmp_path / "b.zip", zip_of({"b.mp4": b"x"}))
    assert read(tmp_path)["name"].to_pylist() == ["a.mp4"]
    assert "is left out, and so are 2 more" in caplog.text


def test_a_gap_among_times_is_named_as_a_time(tmp_path):
    for name in ("1.05", "1.1", "1.2"):
        frames_in(tmp_path, [0], f"{name}.png")
    assert "there is no 1.15.png" in read([tmp_path])["error_message"][2].as_py()


def test_frames_below_videos_are_said_to_be_left_out(plain, tmp_path, caplog):
    shutil.copy(plain, tmp_path / "a.mp4")
    frames_in(tmp_path, [0, 1])
    assert len(read(tmp_path, sample="uniform:1")) == 1
    assert not caplog.text
    frames_in(tmp_path / "take", [0, 1])
    assert len(read(tmp_path, sample="uniform:1")) == 1
    assert "take is left out" in caplog.text
