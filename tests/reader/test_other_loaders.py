"""`FrameDataset`, `raydecode.decord`, and `FrameReader` for one video."""

import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import raydecode as rd
import raydecode.decord as decord
from tests.support import oracle
from tests.support.awkward import read_number


def test_set_epoch_reaches_persistent_workers(copies):
    dataset = rd.FrameDataset(copies(4), sample=rd.Clips(2, count=2, random=True), backend="pyav")
    loader = torch.utils.data.DataLoader(dataset, 3, num_workers=1, persistent_workers=True)

    def starts(epoch):
        dataset.set_epoch(epoch)
        batches = list(loader)
        shown = [read_number(clip[0].numpy()) for batch in batches for clip in batch["clip"]]
        assert shown == [int(n) for batch in batches for n in batch["clip_frame_index"][:, 0]]
        return shown

    first = starts(0)
    assert len(first) == len(dataset) == 8
    assert starts(1) != first == starts(0)


def test_the_same_random_choices_never_come_silently(copies, caplog):
    videos, options = copies(2), {"sample": rd.Clips(2, random=True), "backend": "pyav"}
    dataset, reader = rd.FrameDataset(videos, **options), rd.FrameReader(**options)
    dataset[0], dataset[1], reader.read(videos[:1]), reader.read(videos[1:], row_ids=[1])
    assert not caplog.text
    dataset[0]
    assert "Call set_epoch" in caplog.text
    reader.read(videos[1:])
    assert "pass row_ids" in caplog.text


def test_a_dataset_of_unknown_length_is_refused(plain):
    with pytest.raises(rd.OptionError, match="known number of samples"):
        rd.FrameDataset([plain], sample="fps:1")


def test_a_decord_script_runs(plain):
    video = decord.VideoReader(plain, ctx=decord.cpu(0), num_threads=1)
    assert (len(video), video.get_avg_fps()) == (100, 25)
    assert video.get_key_indices() == [0, 24, 48, 72, 96]
    np.testing.assert_allclose(
        video.get_frame_timestamp([0, 50]), [[0, 0.04], [2, 2.04]], rtol=1e-6
    )
    true = oracle.decode_all(plain, "torchcodec")
    np.testing.assert_array_equal(
        video.get_batch(np.array([70, 3, 3, -1])).asnumpy(), [true[n] for n in (70, 3, 3, 99)]
    )
    assert [*map(read_number, video[10:40:10].asnumpy())] == [10, 20, 30]
    assert [read_number(video[n].asnumpy()) for n in (5, 6, 9, 30, 2, -2)] == [5, 6, 9, 30, 2, 98]
    video.seek(30)
    assert [read_number(video.next().asnumpy()) for _ in range(2)] == [24, 25]
    video.seek_accurate(99)
    video.next()
    with pytest.raises(StopIteration):
        video.next()
    with pytest.raises(IndexError):
        video[100]
    assert [read_number(frame.asnumpy()) for frame in video] == list(range(100))


def test_decords_file_objects_sizes_bridge_and_errors(plain, tmp_path):
    with open(plain, "rb") as file, decord.bridge.use_torch():
        frames = decord.VideoReader(file, width=80, height=48).get_batch([7])
    assert (type(frames), frames.shape, read_number(frames[0].numpy())) == (
        torch.Tensor,
        (1, 48, 80, 3),
        7,
    )
    with pytest.raises(RuntimeError, match="does not exist"):
        decord.VideoReader(tmp_path / "gone.mp4")


def test_each_thread_has_its_own_bridge_and_starts_native(plain):
    def kind(bridge=None):
        if bridge:
            decord.bridge.set_bridge(bridge)
        return type(decord.VideoReader(plain, num_threads=1)[0])

    def in_a_thread(*bridge):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(kind, *bridge).result()

    native = decord.ndarray.NDArray
    assert [in_a_thread("torch"), in_a_thread(), kind()] == [torch.Tensor, native, native]
    scope = decord.bridge.use_torch()
    assert kind() is native
    with scope:
        assert [kind(), in_a_thread()] == [torch.Tensor, native]
    assert kind() is native


def test_decords_other_names_serve_a_script(plain, awkward_videos):
    decord.logging.set_level(decord.logging.QUIET)
    assert (decord.__version__, decord.logging.ERROR, decord.logging.TRACE) == ("0.6.0", 16, 56)
    video = decord.video_reader.VideoReader(plain, ctx=decord.nd.cpu())
    frames = video.get_batch(decord.nd.array([video._num_frame - 1]))
    assert (frames.ctx, frames.dtype) == (decord.cpu(0), "uint8")
    assert read_number(frames.asnumpy()[0]) == 99
    with pytest.raises((decord.DECORDLimitReachedError, decord._ffi.base.DECORDError)):
        decord.VideoReader(awkward_videos / "broken_damaged.mp4")[:]


@pytest.mark.parametrize("kind", [bytes, io.BytesIO, str])
def test_one_video_by_negative_index_and_by_time(plain, kind):
    video, reader = plain if kind is str else kind(Path(plain).read_bytes()), rd.FrameReader()
    assert [*map(read_number, reader.get_frames_at(video, [0, -1, -100]).numpy())] == [0, 99, 0]
    assert [*map(read_number, reader.get_frames_played_at(video, [2.0, 0.5]).numpy())] == [50, 12]
    np.testing.assert_allclose(reader.probe(video).frame_times, np.arange(100) / 25)
    with pytest.raises(rd.VideoError, match="frame -101 was asked for"):
        reader.get_frames_at(video, [-101])


def test_a_copied_dataset_still_reaches_its_persistent_workers(plain):
    original = rd.FrameDataset([plain] * 4, sample=rd.Clips(2, random=True), size=16)
    dataset, seen = pickle.loads(pickle.dumps(original)), set()
    loader = torch.utils.data.DataLoader(dataset, 4, num_workers=1, persistent_workers=True)
    for epoch in range(3):
        dataset.set_epoch(epoch)
        seen |= {str(batch["clip_frame_index"]) for batch in loader}
    assert len(seen) == 3


def test_collate_takes_a_dataloaders_uneven_and_empty_batches(plain):
    rows = [{"uri": plain, "end": 1}, {"uri": plain, "end": 2}, {"uri": "missing.mp4"}]
    dataset = rd.FrameDataset(rows, sample=rd.Fps(2, stack=True), on_error="skip")
    batch, empty = torch.utils.data.DataLoader(dataset, 2, collate_fn=rd.collate)
    assert ([len(clip) for clip in batch["clip"]], batch["row_id"].tolist()) == ([2, 4], [0, 1])
    assert empty == {}


def test_torchvisions_older_transforms_are_seeded_and_the_same_across_a_clip(plain, caplog):
    from torchvision import transforms as v1

    flips = v1.RandomChoice([v1.RandomHorizontalFlip(1), v1.RandomVerticalFlip(1)])
    transform = v1.Compose([v1.ToPILImage(), flips, v1.Compose([v1.ToTensor()])])
    dataset = rd.FrameDataset([{"uri": plain, "frame_index": [3] * 12}], transform=transform)
    first, again = dataset[0]["clip"], dataset[0]["clip"]
    assert (first == again[0]).all()
    assert "set_epoch" in caplog.text


def test_decords_reader_outlives_its_file_and_takes_floats(plain):
    with open(plain, "rb") as file:
        video = decord.VideoReader(file)
    frames = video.get_batch(torch.linspace(0, 80, 3)).asnumpy()
    assert [*map(read_number, frames)] == [0, 40, 80]
