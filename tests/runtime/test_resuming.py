"""Resuming in mid-epoch, and one order on every run."""

import json
import os
import signal
import time
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import raydecode as rd
from tests.support.sabotage import KilledOnce
from tests.support.tables import collected

CLIPS = rd.Clips(2, count=3, random=True)
OPTIONS = {"shuffle": True, "backend": "pyav", "keep_columns": [], "size": 16}


def samples(batch):
    epochs = batch.get("epoch", [0] * len(batch["row_id"]))
    columns = (epochs, batch["row_id"], batch["sample_index"], batch["clip_frame_index"])
    return [(int(e), int(r), int(s), int(f[0])) for e, r, s, f in zip(*columns, strict=True)]


def all_samples(dataset):
    return samples(collected(dataset).drop_columns("clip").to_pydict())


def counted(tally, clips, rows):
    with tally.open("a") as file:
        file.write("." * len(rows))
    return clips


def test_a_resumed_dataset_gives_and_decodes_only_what_is_left(copies, tmp_path, ray_cluster):
    videos = copies(20)
    options = {"sample": CLIPS, "transform": partial(counted, tmp_path / "decoded"), **OPTIONS}
    dataset = rd.read_frames(videos, **options)
    state, whole = rd.ResumeState(dataset), []
    for batch in dataset.iter_batches(batch_size=5):
        if len(whole) < 55:
            state.update(batch)
        whole += samples(batch)
    options["resume"] = json.loads(json.dumps(state.state_dict()))
    (tmp_path / "decoded").unlink()
    assert sorted(all_samples(rd.read_frames(videos, num_actors=1, **options))) == sorted(
        whole[55:]
    )
    assert (tmp_path / "decoded").stat().st_size == 5

    for message, changed in {
        "manifest differs": {"manifest": videos[1:]},
        "seed was 0": {"seed": 1},
        "sample was": {"sample": rd.Clips(2)},
    }.items():
        given = {"manifest": videos, **options, **changed}
        with pytest.raises(rd.OptionError, match=message):
            rd.read_frames(**given)


@pytest.mark.parametrize("state", [{"epoch": 1}, "state.json", {"format": "raydecode.resume"}])
def test_what_is_no_state_is_refused(state):
    with pytest.raises(rd.RaydecodeError, match="state"):
        rd.ResumeState().load_state_dict(state)


def test_train_killed_on_two_workers_and_resumed_on_one_trains_on_each_sample_once(
    copies, tmp_path, ray_cluster
):
    import ray.train
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    def checkpoints(key):
        """Each worker's last: its state, and the samples in its model."""
        return [json.loads(path.read_text())[key] for path in tmp_path.glob("saved-*.json")]

    def train():
        shard = ray.train.get_dataset_shard("train")
        state, trained = rd.ResumeState(shard), []
        context = ray.train.get_context()
        for step, batch in enumerate(shard.iter_batches(batch_size=4), 1):
            trained += samples(batch)
            if context.get_world_size() == 2 and step == 5:
                os.kill(os.getpid(), signal.SIGKILL)
            state.update(batch)
            if step % 3 == 0 or context.get_world_size() == 1:
                saved = {"state": state.state_dict(), "trained": trained}
                Path(tmp_path, f"saved-{os.getpid()}.json").write_text(json.dumps(saved))
            ray.train.report({})

    def fit(workers, **settings):
        DataParallelTrainer(
            train,
            datasets={
                "train": rd.read_frames(videos, resume=partial(checkpoints, "state"), **options)
            },
            scaling_config=ray.train.ScalingConfig(num_workers=workers),
            run_config=ray.train.RunConfig(storage_path=str(tmp_path / "results"), **settings),
        ).fit()

    videos, options = copies(24), {"sample": CLIPS, "epochs": 2, "num_actors": 1, **OPTIONS}
    with pytest.raises(ray.train.TrainingFailedError):  # After one restart of its own.
        fit(2, failure_config=ray.train.FailureConfig(max_failures=1))
    assert [len(each) for each in checkpoints("trained")] == [12] * 4
    fit(1)
    trained = [tuple(sample) for each in checkpoints("trained") for sample in each]
    assert len(trained) == 144
    reader = rd.FrameReader(sample=CLIPS, backend="pyav", size=16)
    whole = [
        (epoch, *sample[1:])
        for epoch in range(2)
        for sample in samples(reader.read(videos, epoch=epoch).drop_columns("clip").to_pydict())
    ]
    assert Counter(trained) == Counter(whole)


def test_the_order_is_the_same_on_any_actors_even_if_one_is_killed(copies, tmp_path, ray_cluster):
    videos, options = copies(40), {"ordered": True, "epochs": 2, **OPTIONS}
    alone = all_samples(rd.read_frames(videos, sample=CLIPS, num_actors=1, **options))
    killed = KilledOnce(CLIPS, tmp_path)
    assert all_samples(rd.read_frames(videos, sample=killed, num_actors=2, **options)) == alone
    assert killed.has_struck
    assert len(set(alone)) == 240
    assert alone != sorted(alone)


def first_epoch_is_slow(frames, rows):
    time.sleep(2 * (rows["epoch"][0].as_py() == 0))
    return frames


def test_no_epoch_overtakes_the_one_before(plain, ray_cluster):
    options = {"sample": CLIPS, "epochs": 6, "num_actors": 2, "transform": first_epoch_is_slow}
    epochs = collected(rd.read_frames([plain], **options, **OPTIONS))["epoch"].to_pylist()
    assert epochs == sorted([*range(6)] * 3)


def test_shuffling_mixes_the_frames_of_a_few_long_videos(long_video, tmp_path, ray_cluster):
    for name in "abcd":
        (tmp_path / f"{name}.mp4").symlink_to(long_video)
    table = collected(rd.read_frames(tmp_path, ordered=True, **OPTIONS))
    videos, frames = (
        table[name].to_numpy()[:1024].reshape(-1, 32) for name in ("row_id", "frame_index")
    )
    assert np.mean([len(set(batch)) for batch in videos]) > 3
    assert np.ptp(frames, axis=1).mean() > table["frame_index"].to_numpy().max() / 2
