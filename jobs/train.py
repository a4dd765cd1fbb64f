"""Trains a small classifier on random clips with Ray Train, and resumes in mid-epoch.

    python jobs/train.py [MANIFEST] [--config configs/train.yaml] [--results FOLDER] [--name RUN]

The manifest has ``uri`` and an integer ``label``. Without one, this makes videos of stripes that
move left or right, so that the label shows in no single frame. On several nodes, the manifest
and the results must be in shared storage. A run carries on from its last checkpoint after a worker
dies, and when it is started again under the same name, on any number of workers.
"""

import argparse
import json
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np
import ray.train
import torch
import yaml
from ray.train.torch import TorchTrainer, get_device, prepare_model

import raydecode as rd


def train(settings: dict[str, Any]) -> None:
    torch.manual_seed(0)
    network = torch.nn.Sequential(
        torch.nn.Conv3d(3, 16, 3, stride=(1, 2, 2)),
        torch.nn.ReLU(),
        torch.nn.AdaptiveAvgPool3d(1),
        torch.nn.Flatten(),
        torch.nn.Linear(16, settings["classes"]),
    )
    model = prepare_model(network)
    optimizer = torch.optim.Adam(model.parameters(), settings["learning_rate"])
    parts, hits = {"model": network, "optimizer": optimizer}, []
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            for name, part in parts.items():
                part.load_state_dict(torch.load(Path(folder, f"{name}.pt"), get_device()))

    def save() -> None:
        """Every worker adds its own state to the one checkpoint."""
        rank = ray.train.get_context().get_world_rank()
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, f"consumed-{rank}.json").write_text(json.dumps(state.state_dict()))
            for name, part in parts.items() if rank == 0 else ():
                torch.save(part.state_dict(), Path(folder, f"{name}.pt"))
            metrics = {"clips": len(hits), "accuracy": float(np.mean(hits[-64:]))}
            ray.train.report(metrics, ray.train.Checkpoint.from_directory(folder))

    clips, step = ray.train.get_dataset_shard("train"), 0
    state = rd.ResumeState(clips)
    batches = clips.iter_torch_batches(batch_size=settings["batch_size"], device=get_device())
    for step, batch in enumerate(batches, 1):
        scores = model(batch["clip"].permute(0, 4, 1, 2, 3) / 128 - 1)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(scores, batch["label"]).backward()
        optimizer.step()
        # Each clip is scored before it is learnt from.
        hits += (scores.argmax(1) == batch["label"]).tolist()
        state.update(batch)
        if step % settings["checkpoint_steps"] == 0:
            save()
    if step % settings["checkpoint_steps"]:
        save()


def consumed(run: str) -> list[dict[str, Any]]:
    """The workers' states in a run's last checkpoint. It is called again after each restart."""
    try:
        checkpoint = ray.train.Result.from_path(run).checkpoint
    except RuntimeError:  # There is none yet.
        return []
    with checkpoint.as_directory() as folder:
        return [json.loads(path.read_text()) for path in Path(folder).glob("consumed-*.json")]


def make_videos(folder: Path, count: int = 16) -> list[dict[str, Any]]:
    rows = []
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        path, label = folder / f"{number}.mp4", number * 2 // count
        with av.open(path, "w") as container:
            stream = container.add_stream("libx264", rate=25, width=64, height=48)
            for frame in range(48):
                phase = (np.arange(64) + (1 if label else -1) * frame) / (2 + number % 4 / 2)
                picture = np.broadcast_to((128 + 100 * np.sin(phase))[:, None], (48, 64, 3))
                container.mux(stream.encode(av.VideoFrame.from_ndarray(picture.astype(np.uint8))))
            container.mux(stream.encode())
        rows.append({"uri": str(path), "label": label})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("manifest", nargs="?")
    parser.add_argument("--config", default=Path(__file__).parents[1] / "configs/train.yaml")
    parser.add_argument("--results", default="~/ray_results", help="where checkpoints go")
    parser.add_argument("--name", default=time.strftime("stripes-%Y%m%d-%H%M%S"), help="the run's")
    arguments = parser.parse_args()
    options = yaml.safe_load(Path(arguments.config).read_text())
    settings = options.pop("training")
    results = arguments.results
    results = results if "://" in results else str(Path(results).expanduser().resolve())

    run = f"{results}/{arguments.name}"
    manifest = arguments.manifest or make_videos(Path(tempfile.gettempdir(), arguments.name))
    result = TorchTrainer(
        train,
        train_loop_config=settings,
        datasets={"train": rd.read_frames(manifest, resume=partial(consumed, run), **options)},
        scaling_config=ray.train.ScalingConfig(
            num_workers=settings["workers"], use_gpu=settings["gpu"]
        ),
        run_config=ray.train.RunConfig(
            name=arguments.name,
            storage_path=results,
            failure_config=ray.train.FailureConfig(max_failures=3),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=1),
        ),
    ).fit()
    print(f"Accuracy {result.metrics['accuracy']:.2f}. The checkpoint is {result.checkpoint.path}")


if __name__ == "__main__":
    main()
