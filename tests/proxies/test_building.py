import csv
import io
import os
import shutil
import tarfile
from pathlib import Path

import pytest

import raydecode as rd
from raydecode.jobs import proxy
from raydecode.storage.folder import Draft, Folder
from raydecode.stores.proxies import encode, store
from tests.support import awkward, oracle
from tests.support.awkward import read_number
from tests.support.command import invoke
from tests.support.tables import numbers

HERE = {"size": 64, "num_actors": 0}


def assert_all_by_proxy(uris, folder, **options):
    reader = rd.FrameReader(proxies=folder, size=(56, 56), precision="fast", **options)
    assert numbers(reader.read(uris)) == list(range(100)) * len(uris)
    assert (reader.stats.proxy_hits, reader.stats.proxy_misses) == (len(uris), 0)


def members(folder):
    names = []
    for shard in folder.glob("*.tar"):
        with tarfile.open(shard) as tar:
            names += tar.getnames()
    return sorted(names)


def test_a_proxy_is_an_ordinary_upright_mp4_in_a_tar_file(awkward_videos, tmp_path, monkeypatch):
    monkeypatch.setattr(encode, "LEAST_PSNR", 25)
    rd.build_proxies([awkward_videos / "h264_rotated.mov"], tmp_path, **HERE)
    with tarfile.open(next(tmp_path.glob("*.tar"))) as tar:
        (tmp_path / "a.mp4").write_bytes(tar.extractfile(tar.getmembers()[1]).read())
    frames = oracle.decode_all(tmp_path / "a.mp4", "pyav")
    assert ([*map(read_number, frames)], frames[0].shape) == (list(range(100)), (64, 106, 3))


def test_a_source_is_never_enlarged(plain, tmp_path):
    rd.build_proxies([plain], tmp_path / "p", num_actors=0)
    table = rd.FrameReader(sample="uniform:1").read(next((tmp_path / "p").glob("*.tar")))
    assert table["frame"].type.shape == [96, 160, 3]


def test_building_again_adds_only_new_and_changed_videos(copies, tmp_path):
    uris, folder = copies(3), tmp_path / "p"
    first = rd.build_proxies(uris[:2], folder, **HERE)
    os.utime(uris[1], (0, 0))
    second, third = (rd.build_proxies(uris, folder, **HERE) for _ in range(2))
    assert [each.stats.frames for each in (first, second, third)] == [200, 200, 0]
    assert (third.videos_whole, third.frames, third.stats.proxy_hits) == (3, 300, 3)
    assert third.bytes_written == sum(path.stat().st_size for path in folder.glob("*.tar"))
    assert len(members(folder)) == 6
    assert_all_by_proxy(uris, folder)


def test_another_size_is_refused(plain, tmp_path):
    rd.build_proxies([plain], tmp_path, **HERE)
    with pytest.raises(rd.RunError, match="holds proxies of size 64, not 256"):
        rd.build_proxies([plain], tmp_path, num_actors=0)
    with pytest.raises(rd.OptionError, match="size"):
        rd.build_proxies([plain], tmp_path, size=8)


def test_bad_videos_are_listed_at_every_build(copies, awkward_videos, tmp_path):
    uris = copies(3)
    shutil.copy(awkward_videos / "broken_damaged.mp4", uris[1])
    Path(uris[2]).write_text("<html>")
    for _ in range(2):
        summary = invoke(
            "proxy", tmp_path / "videos", tmp_path / "p", "--size", 64, "--num-actors", 0
        )
        assert "holds proxies of 2 videos" in summary
        rows = list(csv.DictReader(io.StringIO(invoke("errors", tmp_path / "p", "--csv"))))
        assert [(row["uri"], row["outcome"], row["kind"]) for row in rows] == [
            (uris[1], "partial", "damaged"),
            (uris[2], "failed", "not_a_video"),
        ]
    with pytest.raises(rd.RunError, match=r"no video could be read.*002\.mp4"):
        rd.build_proxies(uris[2:], tmp_path / "p", **HERE)


@pytest.mark.parametrize("step", range(1, 16, 2))
def test_a_build_that_dies_at_any_write_ends_with_each_proxy_once(
    copies, tmp_path, monkeypatch, step
):
    monkeypatch.setattr(store, "SEGMENT_FRAMES", 32)
    monkeypatch.setattr(proxy, "UNIT_SEGMENTS", 2)
    uris, folder, steps = copies(2), tmp_path / "p", iter(range(step))

    def publish(*arguments, original=Draft.publish, **settings):
        if next(steps, None) is None:
            raise KeyboardInterrupt
        return original(*arguments, **settings)

    with monkeypatch.context() as dying:
        dying.setattr(Draft, "publish", publish)
        with pytest.raises(KeyboardInterrupt):
            rd.build_proxies(uris, folder, **HERE)
    report = rd.build_proxies(uris, folder, **HERE)
    assert (report.videos_whole, report.frames) == (2, 200)
    assert len(members(folder)) == len(set(members(folder))) == 2 * (1 + 4 * 2)
    assert_all_by_proxy(uris, folder)


def test_a_long_video_that_changed_leaves_no_old_segment(copies, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "SEGMENT_FRAMES", 32)
    uris, folder = copies(1), tmp_path / "p"
    rd.build_proxies(uris, folder, **HERE)
    os.utime(uris[0], (0, 0))
    assert rd.build_proxies(uris, folder, **HERE).parts == 1
    assert_all_by_proxy(uris, folder)


def test_a_reader_that_is_open_during_a_build_keeps_its_proxies(copies, tmp_path):
    uris, folder = copies(2), tmp_path / "p"
    rd.build_proxies(uris[:1], folder, **HERE)
    reader = rd.FrameReader(proxies=folder, size=32, sample="uniform:1", precision="fast")
    rd.build_proxies(uris, folder, **HERE)
    assert (numbers(reader.read(uris)), reader.stats.proxy_hits) == ([50, 50], 2)


def test_a_shard_that_was_deleted_is_built_again(plain, tmp_path):
    rd.build_proxies([plain], tmp_path, **HERE)
    next(tmp_path.glob("*.tar")).unlink()
    assert rd.build_proxies([plain], tmp_path, **HERE).stats.frames == 100
    assert_all_by_proxy([plain], tmp_path)


@pytest.mark.usefixtures("ray_cluster")
def test_actors_share_a_long_video_and_write_to_s3(s3, plain, tmp_path):
    source = "-f lavfi -i gradients=160x96:d=120:c0=black:c1=white:seed=1 -pix_fmt yuv420p"
    awkward.ffmpeg(f"{source} -preset ultrafast", long_video := tmp_path / "long.mp4")
    uris, options = [s3.put("a.mp4", plain), str(long_video)], {"storage_options": s3.options}
    report = rd.build_proxies(uris, s3.url("p"), size=32, **options)
    assert (report.videos_whole, report.frames, report.units_run) == (2, 3100, 4)
    assert not Folder(s3.url("p"), s3.options).sizes("_tmp")
    reader = rd.FrameReader(proxies=s3.url("p"), size=28, sample="every:300", **options)
    assert reader.read([long_video])["frame_index"].to_pylist() == list(range(0, 3000, 300))
    assert (reader.stats.proxy_hits, reader.stats.proxy_misses) == (1, 0)


def test_quality_to_spare_is_traded_for_half_of_a_large_sources_bytes(tmp_path):
    still = "-f lavfi -i mandelbrot=640x360:maxiter=100 -vf hue=s=0.2,trim=end_frame=1,loop=299:1"
    awkward.ffmpeg(f"{still} -pix_fmt yuv420p -crf 12 -g 100", source := tmp_path / "a.mp4")
    rd.build_proxies([source], tmp_path / "p", size=128, num_actors=0)
    keyframes = rd.FrameReader(sample="keyframes").read(next((tmp_path / "p").glob("*.tar")))
    assert next((tmp_path / "p").glob("*.tar")).stat().st_size < source.stat().st_size / 2
    assert len(keyframes) < 300 / encode.GOP
