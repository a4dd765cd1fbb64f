"""A `Loader` on processes and on actors, and under Lightning and ``torchrun``."""

import gc
import itertools
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

import raydecode as rd
from raydecode.runtime import processes
from raydecode.video import synthetic
from tests.training.test_loader import CLIPS, assert_same, loader

pytestmark = pytest.mark.slow
OPTIONS = CLIPS | {"batch_size": 2, "shuffle": True, "precision": "fast"}


def two_epochs(each):
    return list(itertools.chain(each, each))


def noting_sampler(folder, dies_at=None):
    """It notes its process, and ends that at the ``dies_at``-th call of all."""

    def sample(timeline, rng):
        with open(folder / "calls", "a") as calls:
            print(os.getpid(), file=calls, flush=True)
        if (
            dies_at
            and len((folder / "calls").read_text().split()) >= dies_at
            and not (folder / "died").exists()
        ):
            (folder / "died").touch()
            os._exit(1)
        return [[int(rng.integers(90)), 95, 96]]

    sample.clip_length, sample.count = 3, 1
    folder.mkdir()
    return sample


def pids(folder):
    return set((folder / "calls").read_text().split())


@pytest.mark.usefixtures("ray_cluster")
def test_batches_are_the_same_on_any_actors_which_start_once_and_if_one_dies(copies, tmp_path):
    videos = copies(7)
    expected = two_epochs(loader(videos, **OPTIONS | {"sample": noting_sampler(tmp_path / "0")}))
    for name, actors, dies_at in (("1", 1, None), ("2", 2, None), ("dying", 2, 5)):
        options = OPTIONS | {"sample": noting_sampler(tmp_path / name, dies_at)}
        with rd.Loader(videos, num_actors=actors, **options) as each:
            assert_same(two_epochs(each), expected)
        assert (
            (tmp_path / name / "died").exists() if dies_at else len(pids(tmp_path / name)) <= actors
        )
        assert str(os.getpid()) not in pids(tmp_path / name)


def test_with_no_cluster_it_runs_on_processes_that_survive_a_death_and_end_with_it(
    copies, tmp_path, monkeypatch
):
    monkeypatch.setattr(processes, "has_cluster", lambda: False)
    videos = copies(7)
    expected = two_epochs(loader(videos, **OPTIONS | {"sample": noting_sampler(tmp_path / "0")}))
    each = rd.Loader(videos, **OPTIONS | {"sample": noting_sampler(tmp_path / "1", 5)})
    assert_same(two_epochs(each), expected)
    assert (tmp_path / "1/died").exists()
    workers = {
        child for child in psutil.Process().children() if str(child.pid) in pids(tmp_path / "1")
    }
    assert workers
    del each
    gc.collect()
    assert not any(child.is_running() for child in workers)


@pytest.mark.parametrize("stop", [3, 4, 6])
def test_lightning_resumes_from_its_own_checkpoint(copies, tmp_path, stop):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.trained, self.scored = torch.nn.Parameter(torch.ones(1)), [], []

        def training_step(self, batch):
            self.trained.append((batch["row_id"].tolist(), batch["clip_frame_index"].tolist()))
            return (self.weight * batch["clip"].float().mean() / 255 - 0.3).square().sum()

        def validation_step(self, batch):
            if not self.trainer.sanity_checking:
                self.scored += batch["row_id"][~batch["is_filler"]].tolist()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(checkpoint=None, **settings):
        trainer = lightning.Trainer(
            max_epochs=3, logger=False, enable_progress_bar=False, **settings
        )
        loaders = loader(videos, **OPTIONS), loader(videos, batch_size=2, **CLIPS)
        trainer.fit(model := Model(), *loaders, ckpt_path=checkpoint)
        return model

    videos, saving = copies(7), lightning.pytorch.callbacks.ModelCheckpoint
    whole = fit(callbacks=saving(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1))
    assert (len({str(step) for step in whole.trained}), whole.scored) == (12, [*range(7)] * 3)
    resumed = fit(tmp_path / f"step={stop}.ckpt", enable_checkpointing=False)
    assert resumed.trained == whole.trained[stop:]
    assert resumed.weight == whole.weight


def test_ranks_under_torchrun_share_out_the_samples(copies, tmp_path):
    copies(7)
    (tmp_path / "job.py").write_text("""
import json, os, raydecode as rd
loader = rd.Loader("videos", batch_size=2, sample="clips:1", crop=8, num_actors=0, backend="pyav")
rows = [batch["row_id"][~batch["is_filler"]].tolist() for batch in loader]
json.dump(rows, open(os.environ["RANK"] + ".json", "w"))
""")
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        *place,
        "job.py",
    ]
    subprocess.run(command, cwd=tmp_path, check=True)
    found = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert found == [[[0, 1], [4, 5]], [[2, 3], [6]]]


def test_the_manuals_diffusion_recipe_is_short_and_runs(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/training.md").read_text()
    (recipe,) = (code for code in re.findall(r"(?s)```python\n(.*?)```", manual) if '"wan"' in code)
    assert len(recipe.splitlines()) < 10
    lines, shapes = ["uri,caption"], {}
    for name, count, shape in (
        ("wide", 30, (36, 64)),
        ("tall", 30, (64, 36)),
        ("short", 5, (36, 64)),
    ):
        (tmp_path / f"{name}.mp4").write_bytes(synthetic.encoded("libx264", count, shape))
        lines.append(f'{name}.mp4,"A {name}, numbered video"')
    (tmp_path / "captions.csv").write_text("\n".join(lines))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(processes, "has_cluster", lambda: False)
    names = {"step": lambda clips, captions, counts: shapes.update({captions[0]: clips.shape})}
    exec(recipe, names)
    names["loader"].close()
    assert shapes == {
        "A wide, numbered video": (2, 17, 496, 800, 3),
        "A tall, numbered video": (2, 17, 800, 496, 3),
    }
