"""With proxies, only pixels differ."""

import inspect
import json
import os
import shutil
import sys
import tarfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import raydecode as rd
from raydecode.options.models import FrameOptions, JobOptions
from raydecode.reader import budget
from raydecode.reader.opener import Opener
from raydecode.storage import VideoRef
from raydecode.stores.proxies import encode, store, video
from raydecode.video import synthetic
from tests.support import awkward
from tests.support.command import invoke
from tests.support.tables import (
    assert_same_but_pixels,
    collected,
    in_order,
    numbers,
    pixels,
    psnrs,
)

LEROBOT = Path(__file__).parents[1] / "data/lerobot/v3.0"
SIZE = (56, 56)


def build(manifest, folder, size=64, **options):
    rd.build_proxies(manifest, folder, size=size, num_actors=0, **options)
    return folder


def both(rows, proxies, **options):
    """What a reader gives with proxies and without, and the first one's counts."""
    options = {"size": SIZE, "on_error": "keep", "backend": "pyav"} | options
    with rd.FrameReader(proxies=proxies, **options) as near, rd.FrameReader(**options) as exact:
        found, right = near.read(rows), exact.read(rows)
    assert_same_but_pixels(found, right)
    return found, right, near.stats


@pytest.fixture(autouse=True)
def _warns_anew(monkeypatch):
    monkeypatch.setattr(video, "_warned", set())


@pytest.fixture
def short_segments(monkeypatch):
    monkeypatch.setattr(store, "SEGMENT_FRAMES", 32)


@pytest.mark.parametrize("name", [entry.name for entry in awkward.VIDEOS])
def test_an_awkward_video_gives_the_same_rows_and_errors(awkward_videos, plain, name, tmp_path):
    path = str(awkward_videos / name)
    proxies = build([path, plain] if "broken" in name else [path], tmp_path)
    found, right, stats = both([path], proxies)
    assert numbers(found) == numbers(right)
    if name == "hevc_hdr10.mov":  # The back ends differ too much for a proxy to suit both.
        default = rd.FrameReader(size=SIZE, on_error="keep", backend="torchcodec").read([path])
        assert np.mean(psnrs(default, right)) < 35
        assert found.equals(right)
    elif "broken" not in name:
        assert (stats.proxy_hits, stats.proxy_misses) == (1, 0)
        assert np.mean(psnrs(found, right)) >= 35
    for sample in ("keyframes", "fps:3", "clips:5,stride=7,count=3,random"):
        both([{"uri": path, "start": 0.5}], proxies, sample=sample, size=48, crop=40)
    both([path], proxies, sample="uniform:4", tolerance=1)


@pytest.mark.usefixtures("short_segments")
@pytest.mark.parametrize("name", ["h264_resized.mp4", "h264_rotated.mov", "broken_damaged.mp4"])
def test_a_frame_is_the_same_in_any_segment_whatever_else_is_asked(awkward_videos, name, tmp_path):
    path = str(awkward_videos / name)
    every, right, _ = both([path], build([path], tmp_path))
    assert numbers(every) == numbers(right)
    wanted = [99, 31, 32, 0, 64, 31]
    some, _, _ = both({"uri": [path] * 6, "frame_index": wanted}, tmp_path)
    np.testing.assert_equal(pixels(some), [pixels(every)[at] for at in wanted])


def test_a_proxy_costs_fewer_packets_than_a_long_gop(tmp_path):
    (path := tmp_path / "a.mp4").write_bytes(synthetic.encoded("libx264", 200, (96, 160)))
    reader = rd.FrameReader(proxies=build([path], tmp_path / "p"), size=SIZE)
    reader.get_frames_at(path, [190])
    assert reader.stats.packets <= 6


def test_a_video_with_no_proxy_or_a_stale_one_is_read_from_its_source(
    copies, awkward_videos, tmp_path, caplog
):
    fresh, stale, new = copies(3)
    proxies = build([fresh, stale], tmp_path / "p")
    shutil.copy(awkward_videos / "h264_variable_rate.mp4", stale)
    found, right, stats = both([fresh, stale, new], proxies, sample="uniform:1")
    assert (stats.proxy_hits, stats.proxy_misses) == (1, 2)
    same = [np.array_equal(*pair) for pair in zip(pixels(found), pixels(right), strict=True)]
    assert same == [False, True, True]
    assert f"{stale} is read from its source, like any other that has changed" in caplog.text
    assert f"{new} is read from its source, like any other that has no proxy" in caplog.text
    os.remove(fresh)
    assert both([fresh], proxies)[0]["error_kind"].to_pylist() == ["not_found"]


@pytest.mark.parametrize("fault", ["deleted", "cut", "zeroed"])
def test_a_spoiled_shard_costs_only_speed(plain, tmp_path, fault):
    (shard,) = build([plain], tmp_path).glob("*.tar")
    with tarfile.open(shard) as tar:
        middle = tar.getmembers()[1].offset_data + tar.getmembers()[1].size // 3
    data = shard.read_bytes()
    spoiled = {"cut": data[:middle], "zeroed": data[:middle] + bytes(len(data) - middle)}
    shard.write_bytes(spoiled[fault]) if fault in spoiled else shard.unlink()
    found, right, stats = both([plain], tmp_path)
    assert (numbers(found), stats.proxy_misses) == (numbers(right), 1)


@pytest.mark.parametrize("size", [None, 65, (80, 70)])
def test_a_size_that_would_enlarge_the_proxies_is_refused(plain, tmp_path, size):
    proxies = build([plain], tmp_path / "p")
    with pytest.raises(rd.OptionError, match=r"proxies of size 64, which .* would enlarge"):
        rd.FrameReader(proxies=proxies, size=size)
    with pytest.raises(rd.OptionError, match="would enlarge"):
        rd.extract([plain], tmp_path / "out", proxies=proxies, size=size)
    assert not (tmp_path / "out").exists()


def test_a_video_whose_own_proxy_is_too_narrow_is_read_from_its_source(
    plain, tmp_path, monkeypatch
):
    monkeypatch.setattr(encode, "LEAST_PSNR", 25)
    found, right, stats = both([plain], build([plain], tmp_path), size=(64, 150))
    assert (found.equals(right), stats.proxy_misses) == (True, 1)


def test_frames_that_cant_keep_the_bound_get_no_proxy(plain, tmp_path, monkeypatch):
    monkeypatch.setattr(encode, "LEAST_PSNR", 48)
    report = rd.build_proxies([plain], tmp_path, size=64, num_actors=0)
    found, right, stats = both([plain], tmp_path)
    assert (found.equals(right), report.stats.proxy_misses, stats.proxy_misses) == (True, 1, 1)


def test_coloured_text_keeps_the_bound(tmp_path):
    awkward.ffmpeg("-f lavfi -i testsrc2=640x360:d=0.8 -c:v libx264", path := tmp_path / "a.mp4")
    found, right, stats = both([path], build([path], tmp_path / "p", 128), size=(112, 112))
    assert np.mean(psnrs(found, right)) >= 35
    assert stats.proxy_hits == 1


def test_a_folder_that_holds_no_proxies_or_newer_ones_is_refused(plain, tmp_path):
    with pytest.raises(rd.RunError, match="holds no proxies; build them with `raydecode proxy`"):
        rd.FrameReader(proxies=tmp_path, size=SIZE)
    record = build([plain], tmp_path) / "_proxies.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"version": 99}))
    with pytest.raises(rd.RunError, match="format version 99"):
        rd.FrameReader(proxies=tmp_path, size=SIZE)


def test_a_clip_on_s3_costs_a_request_and_a_look_at_its_source(s3, plain):
    uris = [s3.put(f"{n}.mp4", plain) for n in range(3)]
    options = {"storage_options": s3.options}
    proxies = build(uris[:3], s3.url("proxies"), **options)
    reader = rd.FrameReader(proxies=proxies, size=SIZE, sample="clips:16,stride=4", **options)
    reader.read(uris[:1])
    s3.proxy.clear()
    assert numbers(reader.read(uris[1:3]), "clip") == [list(range(20, 81, 4))] * 2
    asked = sorted((path.rpartition(".")[2], span) for _, path, span in s3.proxy.traffic().log)
    assert [kind for kind, _ in asked] == ["mp4", "mp4", "tar", "tar"]
    assert asked[0][1] == "bytes=0-0"


@pytest.mark.usefixtures("short_segments")
def test_a_long_video_on_s3_gives_frames_from_many_segments(s3, plain):
    options = {"storage_options": s3.options}
    found, _, stats = both([plain], build([plain], s3.url("p"), **options), **options)
    assert (numbers(found), stats.proxy_misses) == (list(range(100)), 0)


def test_extract_plan_and_preview_take_proxies(copies, tmp_path):
    uris, out = copies(3), tmp_path / "out"
    flags = ["--size", "56x56", "--sample", "uniform:2", "--num-actors", 0, "--backend", "pyav"]
    assert "Proxies would take roughly" in invoke("plan", tmp_path / "videos", *flags)
    with_proxies = [*flags, "--proxies", build(uris[:2], tmp_path / "p")]
    summary = invoke("extract", tmp_path / "videos", out, *with_proxies)
    assert "1 video had no proxy" in summary
    assert numbers(in_order(pq.read_table(out))) == [25, 75] * 3
    assert "Nothing was left to do" in invoke("resume", out)
    with pytest.raises(rd.RunError, match=r"proxies was \S+ and is now unset"):
        invoke("extract", tmp_path / "videos", out, *flags)
    estimate = json.loads(invoke("plan", tmp_path / "videos", *with_proxies, "--json"))
    assert (estimate["frames"], estimate["proxy_epochs"]) == (6, None)
    assert "Drew 6" in invoke("preview", tmp_path / "videos", tmp_path / "s.png", *with_proxies)


def test_plan_says_that_proxies_pay_sooner_for_a_larger_video(tmp_path, plain):
    source = "-f lavfi -i color=size=1280x720:d=4 -c:v libx264 -preset ultrafast"
    awkward.ffmpeg(source, large := tmp_path / "large.mp4")
    options = {"sample": "uniform:8", "size": 224, "num_actors": 0}
    small, big = (rd.plan([path], **options) for path in (plain, large))
    assert 1 <= big.proxy_epochs < small.proxy_epochs
    assert rd.plan([large], num_actors=0).proxy_bytes is None


@pytest.mark.usefixtures("ray_cluster")
def test_a_lerobot_dataset_is_read_by_proxy(tmp_path):
    rd.build_proxies(LEROBOT, tmp_path, size=32, num_actors=0)
    options = {"size": (28, 28), "backend": "pyav", "precision": "fast"}
    found, right = (
        in_order(collected(rd.read_lerobot(LEROBOT, **options, **more)))
        for more in ({"proxies": tmp_path}, {})
    )
    assert_same_but_pixels(found, right)
    camera = "observation.images.top"
    assert min(psnrs(found, right, camera)) >= 35
    assert not np.array_equal(pixels(found, camera), pixels(right, camera))


def test_a_job_asks_for_a_remote_sources_version_once(web, plain, tmp_path):
    url = web.put("a.mp4", plain)
    options = {"size": SIZE, "sample": "uniform:1", "proxies": build([url], tmp_path)}

    def requests(group):
        opener, counts = Opener(group(**options), "pyav"), []
        for is_cached in (False, False, True):
            video = opener.take(VideoRef(url))
            opener.put(VideoRef(url), video) if counts and not is_cached else video.close()
            counts.append(opener.stats.requests)
        return counts

    assert requests(JobOptions) == [1, 1, 1]
    assert requests(FrameOptions) == [1, 2, 3]


@pytest.mark.usefixtures("ray_cluster")
def test_a_later_epochs_actors_look_at_no_source_again(web, plain, tmp_path):
    urls = [web.put(f"{n}.mp4", plain) for n in range(3)]
    options = {"size": SIZE, "sample": "uniform:1", "proxies": build(urls, tmp_path)}
    frames = rd.read_frames(urls, num_actors=1, **options)
    for looks in (3, 0):
        web.proxy.clear()
        assert sum(len(batch["row_id"]) for batch in frames.iter_batches()) == 3
        assert len(web.proxy.traffic().log) == looks


def test_a_source_that_is_replaced_during_a_job_is_never_mixed_with_its_proxy(web, plain, tmp_path):
    key = VideoRef(web.put("a.mp4", plain))
    opener = Opener(JobOptions(size=SIZE, proxies=build([key.uri], tmp_path)), "pyav")
    opener.take(key).close()
    web.put("a.mp4", synthetic.encoded("libx264", 5, (64, 64)))
    with closing(opener.take(key)) as stale, pytest.raises(rd.VideoError, match="replaced"):
        stale.source.read(0, 1)
    with closing(opener.take(key)) as fresh:
        assert fresh.index.num_frames == 5


def says_if_torch_is_loaded(timeline, rng):
    return [int("torch" in sys.modules)]


@pytest.mark.usefixtures("ray_cluster")
def test_an_actor_loads_torch_only_for_a_video_that_has_no_proxy(copies, tmp_path):
    uris = copies(4)
    namespace = {"sys": sys}  # Importing this module in the actor would load torch.
    exec(inspect.getsource(says_if_torch_is_loaded), namespace)
    options = {"size": 64, "crop": 56, "random_resized_crop": True, "num_actors": 1}
    options |= {"proxies": build([*uris[:2], uris[3]], tmp_path / "proxies")}
    frames = rd.read_frames(uris, sample=namespace["says_if_torch_is_loaded"], **options)
    assert in_order(collected(frames))["frame_index"].to_pylist() == [0, 0, 0, 1]


def test_a_frame_of_a_few_pixels_comes_from_the_source(plain, tmp_path):
    found, right, stats = both([plain], build([plain], tmp_path), size=(1, 3))
    assert (found, stats.proxy_misses) == (right, 1)


def test_many_long_clips_end_where_a_proxys_pictures_outweigh_the_frames(
    plain, tmp_path, monkeypatch
):
    options = {"size": 16, "crop": 14, "random_crop": True, "proxies": build([plain], tmp_path)}
    reader = rd.FrameReader(sample="clips:4,stride=20,count=300,random", **options)
    expected = reader.read([plain])
    monkeypatch.setattr(budget, "WAITING_BYTES", 200_000)
    assert reader.read([plain]) == expected
