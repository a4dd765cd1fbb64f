"""Trains a small classifier on random clips with Ray Train.

    python jobs/train.py [MANIFEST] [--config configs/train.yaml] [--results FOLDER]

The manifest has ``uri`` and an integer ``label``. Without one, this makes videos of stripes that
move left or right, so that the label shows in no single frame. On several nodes, the manifest
and the results must be in shared storage.
"""

import argparse
import tempfile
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
    hits = []
    clips = ray.train.get_dataset_shard("train")
    for batch in clips.iter_torch_batches(batch_size=settings["batch_size"], device=get_device()):
        scores = model(batch["clip"].permute(0, 4, 1, 2, 3) / 128 - 1)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(scores, batch["label"]).backward()
        optimizer.step()
        # Each clip is scored before it is learnt from.
        hits += (scores.argmax(1) == batch["label"]).tolist()

    with tempfile.TemporaryDirectory() as folder:
        torch.save(network.state_dict(), Path(folder, "model.pt"))
        is_first = ray.train.get_context().get_world_rank() == 0
        checkpoint = ray.train.Checkpoint.from_directory(folder) if is_first else None
        ray.train.report({"clips": len(hits), "accuracy": float(np.mean(hits[-64:]))}, checkpoint)


def make_videos(folder: Path, count: int = 16) -> list[dict[str, Any]]:
    rows = []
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
    arguments = parser.parse_args()
    options = yaml.safe_load(Path(arguments.config).read_text())
    settings = options.pop("training")
    results = arguments.results
    results = results if "://" in results else str(Path(results).expanduser().resolve())

    with tempfile.TemporaryDirectory() as scratch:
        clips = rd.read_frames(arguments.manifest or make_videos(Path(scratch)), **options)
        result = TorchTrainer(
            train,
            train_loop_config=settings,
            datasets={"train": clips},
            scaling_config=ray.train.ScalingConfig(
                num_workers=settings["workers"], use_gpu=settings["gpu"]
            ),
            run_config=ray.train.RunConfig(storage_path=results),
        ).fit()
    print(f"Accuracy {result.metrics['accuracy']:.2f}. The checkpoint is {result.checkpoint.path}")


if __name__ == "__main__":
    main()
