"""One reader over many calls, threads and processes."""

import multiprocessing
import os
import pickle
import random
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import raydecode as rd
from tests.support.awkward import read_number

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def open_videos(tmp_path):
    def names():
        paths = [Path(file.path) for file in psutil.Process().open_files()]
        return {path.stem for path in paths if path.parent == tmp_path / "videos"}

    return names


def check(reader, uri, seed):
    wanted = random.Random(seed).choices(range(100), k=4)
    return [read_number(frame.numpy()) for frame in reader.get_frames_at(uri, wanted)] == wanted


def test_the_cache_keeps_the_videos_used_last_and_closes_the_rest(copies, open_videos):
    first, second, third = copies(3)
    with rd.FrameReader(max_open_videos=2) as reader:
        for uri in (first, second, first, third):
            reader.get_frames_at(uri, [0])
        assert open_videos() == {"000", "002"}
        assert reader.stats.cache_hits == 1
    assert not open_videos()


def test_the_cache_is_bounded_in_bytes(copies, open_videos):
    with rd.FrameReader(max_cache_bytes=450_000, sample="uniform:1") as reader:
        reader.read(copies(5))
        assert open_videos() == {"003", "004"}


def test_a_file_that_was_replaced_is_opened_anew(copies, awkward_videos):
    (uri,) = copies(1)
    with rd.FrameReader() as reader:
        assert reader.probe(uri).num_frames == 100
        shutil.copy(awkward_videos / "h264_cut_copy.mp4", uri)
        assert read_number(reader.get_frames_at(uri, [0])[0].numpy()) == 15


def test_raised_errors_leave_no_video_open(copies, open_videos):
    (uri,), errors = copies(1), []
    with rd.FrameReader() as reader:
        for _ in range(3):
            with pytest.raises(rd.VideoError) as caught:
                reader.get_frames_at(uri, [0, 9999])
            errors.append(caught.value)
        assert reader.stats.cache_hits == 2
    assert not open_videos()


def test_threads_can_share_a_reader(copies):
    uris = copies(2)
    with rd.FrameReader(size=64, max_open_videos=1) as reader, ThreadPoolExecutor(6) as threads:
        assert all(threads.map(lambda seed: check(reader, uris[seed % 2], seed), range(60)))


def exit_with_checks(reader, uris, seed):
    os._exit(not all(check(reader, uri, seed + n) for n in range(5) for uri in uris))


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_used_reader_stays_right_in_other_processes(awkward_videos, plain, s3, method):
    # At this width, TorchCodec's converter has threads of its own.
    uris = [awkward_videos / "vp9_odd_size.webm", s3.put("a.mp4", plain)]
    reader = rd.FrameReader(size=64, storage_options=s3.options)
    assert all(check(reader, uri, 0) for uri in reversed(uris))
    context = multiprocessing.get_context(method)
    seeds = (10, 20) if method == "fork" else (10,)
    children = [context.Process(target=exit_with_checks, args=(reader, uris, n)) for n in seeds]
    for child in children:
        child.start()
    assert all(check(reader, uri, seed) for seed in range(10) for uri in uris)
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * len(seeds)
    assert check(pickle.loads(pickle.dumps(reader)), uris[1], 1)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_the_manuals_dataloader_recipe_gives_new_true_clips_each_epoch(
    copies, tmp_path, monkeypatch
):
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / "training.md").read_text(), re.DOTALL)
    (spec,) = (block for block in blocks if "DataLoader(" in block)
    seen = []
    rows = [{"uri": uri, "label": number} for number, uri in enumerate(copies(4))]
    monkeypatch.chdir(tmp_path)
    pq.write_table(pa.Table.from_pylist(rows), "manifest.parquet")
    exec(
        spec, {"rd": rd, "torch": torch, "step": lambda clips, labels: seen.append((clips, labels))}
    )
    clips = torch.cat([clips[labels.argsort()] for clips, labels in seen])
    reader = rd.FrameReader(sample=rd.Clips(16, stride=4, random=True), size=256, crop=224)
    for epoch, got in enumerate(clips.split(4)):
        expected = reader.read(rows, epoch=epoch)["clip"].chunk(0).to_numpy_ndarray()
        assert torch.equal(got, torch.tensor(expected))
    assert not torch.equal(clips[:4], clips[4:8])


def test_remote_videos_are_fetched_while_earlier_ones_decode(plain, s3):
    uris = [s3.put(f"{number}.mp4", plain) for number in range(12)]
    s3.proxy.delay(0.05)
    table = rd.FrameReader(sample="uniform:1", storage_options=s3.options).read(uris)
    traffic = s3.proxy.traffic()
    assert (len(table), traffic.requests) == (12, 12)
    assert traffic.most_at_once > 3


@pytest.mark.parametrize("store", ["s3", "web"])
@pytest.mark.parametrize("by_proxy", [False, True])
def test_a_remote_video_that_was_replaced_is_opened_anew(
    request, store, by_proxy, plain, awkward_videos, tmp_path
):
    server = request.getfixturevalue(store)
    uri = server.put("a.mp4", plain)
    options = {"storage_options": getattr(server, "options", None), "size": 64, "backend": "pyav"}
    if by_proxy:
        rd.build_proxies([uri], tmp_path, num_actors=0, **options)
    with rd.FrameReader(proxies=tmp_path if by_proxy else None, **options) as reader:
        assert reader.probe(uri).num_frames == 100
        server.proxy.clear()
        assert read_number(reader.get_frames_at(uri, [0])[0].numpy()) == 0
        assert [span for *_, span in server.proxy.traffic().log] == ["bytes=0-0"]
        server.put("a.mp4", awkward_videos / "h264_cut_copy.mp4")
        assert read_number(reader.get_frames_at(uri, [0])[0].numpy()) == 15
        assert reader.stats.cache_hits == 1


def test_a_remote_video_that_was_deleted_is_not_found(s3, plain):
    uri, reader = s3.put("a.mp4", plain), rd.FrameReader(storage_options=s3.options, backend="pyav")
    reader.probe(uri)
    s3.delete("a.mp4")
    with pytest.raises(rd.VideoError) as caught:
        reader.probe(uri)
    assert caught.value.kind == "not_found"
