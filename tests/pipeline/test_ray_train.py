"""Two Train workers hold both of the cluster's CPUs, and the actors must still decode."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import torch

import raydecode as rd

JOB = Path(__file__).parents[2] / "jobs" / "train.py"


def test_the_training_job_learns_what_is_only_in_the_pixels(tmp_path, ray_cluster):
    result = subprocess.run(
        [sys.executable, JOB, "--results", tmp_path],
        env={**os.environ, **ray_cluster},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.partition("Accuracy ")[2][:4]) >= 0.95
    (checkpoint,) = tmp_path.rglob("model.pt")
    assert torch.load(checkpoint)["0.weight"].shape == (16, 3, 3, 3, 3)


def test_each_pass_gives_each_row_to_one_worker_with_new_clips(tmp_path, ray_cluster, copies):
    import ray.train
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    def note_rows():
        shard, seen = ray.train.get_dataset_shard("train"), []
        for _ in range(2):
            seen.append(
                [(row["row_id"], int(row["clip_frame_index"][0])) for row in shard.iter_rows()]
            )
        rank = ray.train.get_context().get_world_rank()
        (tmp_path / f"{rank}.json").write_text(json.dumps(seen))

    sampler = rd.Clips(2, random=True)
    clips = rd.read_frames(
        copies(21), sample=sampler, shuffle=True, backend="pyav", keep_columns=[]
    )
    DataParallelTrainer(
        note_rows,
        datasets={"train": clips},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=str(tmp_path / "results")),
    ).fit()
    workers = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    passes = [first + second for first, second in zip(*workers, strict=True)]
    for rows in passes:
        # Ray drops one of the 21, to give each worker as many.
        assert list(Counter(row_id for row_id, _ in rows).values()) == [1] * 20
    assert len({*map(tuple, passes[0])} & {*map(tuple, passes[1])}) < 5
