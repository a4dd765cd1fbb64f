"""Two Train workers hold both of the cluster's CPUs, and the actors must still decode."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import torch

import raydecode as rd

JOB = Path(__file__).parents[2] / "jobs" / "train.py"


def test_the_training_job_learns_and_ends_with_the_same_weights_if_it_is_killed(
    tmp_path, ray_cluster
):
    def trained(script, name):
        result = subprocess.run(
            [sys.executable, script, "--results", tmp_path, "--name", name],
            env={**os.environ, **ray_cluster},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        assert float(result.stdout.partition("Accuracy ")[2][:4]) >= 0.95
        return torch.load(
            Path(result.stdout.partition("The checkpoint is ")[2].split()[0], "model.pt")
        )

    # An epoch has 16 steps. A worker dies after step 23, and as step 49 opens the fourth epoch.
    step = "            schedule.step()\n"
    kills = f"""{step}
            mark = Path({str(tmp_path)!r}, f"killed-{{schedule.last_epoch}}")
            is_due = schedule.last_epoch in (23, 49) and ray.train.get_context().get_world_rank()
            if is_due and not mark.exists():
                mark.touch()
                __import__("os")._exit(1)
"""
    (script := tmp_path / "jobs/killed.py").parent.mkdir()
    script.write_text(JOB.read_text().replace(step, kills))
    shutil.copytree(JOB.parents[1] / "configs", tmp_path / "configs")
    unbroken, killed = trained(JOB, "unbroken"), trained(script, "killed")
    assert len(list(tmp_path.glob("killed-*"))) == 2
    torch.testing.assert_close(killed, unbroken, rtol=0, atol=0)


def test_each_pass_gives_each_row_to_one_worker_with_new_clips_despite_looks_and_a_restart(
    tmp_path, ray_cluster, copies
):
    import ray.train
    import ray.train.collective
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    def checkpoints(key):
        return [json.loads(path.read_text())[key] for path in sorted(tmp_path.glob("*.json"))]

    def train():
        shard = ray.train.get_dataset_shard("train")
        state, rank = rd.ResumeState(shard), ray.train.get_context().get_world_rank()
        is_restarted = bool(checkpoints("trained"))
        assert state.epoch == is_restarted
        trained = checkpoints("trained")[rank] if is_restarted else []
        for epoch in range(state.epoch, 2):
            for batch in shard.iter_batches(batch_size=5):
                if len(trained) == 15 and not is_restarted:
                    raise RuntimeError("a worker fails in the second epoch")
                columns = batch["row_id"].tolist(), [int(n[0]) for n in batch["clip_frame_index"]]
                trained += [(epoch, *sample) for sample in zip(*columns, strict=True)]
                state.update(batch)
                saved = {"state": state.state_dict(), "trained": trained}
                (tmp_path / f"{rank}.new").write_text(json.dumps(saved))
                (tmp_path / f"{rank}.new").replace(tmp_path / f"{rank}.json")
                ray.train.collective.barrier()

    videos, options = copies(21), {"sample": rd.Clips(2, random=True), "backend": "pyav"}
    resume = partial(checkpoints, "state")
    clips = rd.read_frames(
        videos, shuffle=True, keep_columns=[], num_actors=1, resume=resume, **options
    )
    clips.take(1)
    DataParallelTrainer(
        train,
        datasets={"train": clips},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(
            storage_path=str(tmp_path / "results"),
            failure_config=ray.train.FailureConfig(max_failures=1),
        ),
    ).fit()
    trained = [sample for worker in checkpoints("trained") for sample in worker]
    for epoch in range(2):
        rows = [(row_id, start) for number, row_id, start in trained if number == epoch]
        # Ray drops one of the 21, to give each worker as many.
        assert list(Counter(row_id for row_id, _ in rows).values()) == [1] * 20
        clips = rd.FrameReader(**options).read(videos, epoch=epoch)["clip_frame_index"].to_pylist()
        assert rows == [(row_id, clips[row_id][0]) for row_id, _ in rows]
