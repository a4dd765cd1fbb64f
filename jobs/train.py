"""Trains a small classifier on random clips with Ray Train, validates it, and resumes in mid-epoch.

    python jobs/train.py [MANIFEST] [--validation MANIFEST] [--config configs/train.yaml]
                         [--results FOLDER] [--name RUN]

A manifest has ``uri`` and an integer ``label``. Without one, this makes videos of stripes that
move left or right, so that the label shows in no single frame. On several nodes, the manifests
and the results must be in shared storage. A run carries on from its last checkpoint after a worker
dies, and when it is started again under the same name, on any number of workers.
"""

import argparse
import tempfile
import time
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
    clips = rd.Loader(settings["manifest"], **settings["loader"])
    held_out = settings["held_out"] and rd.Loader(settings["held_out"], **settings["validation"])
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
    steps = settings["epochs"] * len(clips)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    parts = {"model": network, "optimizer": optimizer, "schedule": schedule, "loader": clips}
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            for name, part in parts.items():
                part.load_state_dict(torch.load(Path(folder, f"{name}.pt"), get_device()))

    for epoch in range(clips.epoch, settings["epochs"]):
        clips.set_epoch(epoch)
        for batch in clips:
            scores, labels, counts = scored(model, batch)
            losses = torch.nn.functional.cross_entropy(scores, labels, reduction="none")
            optimizer.zero_grad()
            (losses * counts).mean().backward()
            optimizer.step()
            schedule.step()
            if clips.epoch > epoch:
                save(parts, {"accuracy": accuracy(network, held_out)} if held_out else {})
            elif schedule.last_epoch % settings["checkpoint_steps"] == 0:
                save(parts, {})


def scored(model: torch.nn.Module, batch: dict[str, Any]) -> tuple[torch.Tensor, ...]:
    """The batch's scores and labels, and which of its clips count: fillers don't."""
    names = "clip", "label", "is_filler"
    clips, labels, is_filler = (batch[name].to(get_device(), non_blocking=True) for name in names)
    return model(clips.permute(0, 4, 1, 2, 3) / 128 - 1), labels, ~is_filler


@torch.no_grad()
def accuracy(network: torch.nn.Module, clips: rd.Loader) -> float:
    """Over all workers, with each clip scored once."""
    totals = torch.zeros(2, device=get_device())
    for batch in clips:
        scores, labels, counts = scored(network, batch)
        totals += torch.stack([((scores.argmax(1) == labels) & counts).sum(), counts.sum()])
    torch.distributed.all_reduce(totals)
    return float(totals[0] / totals[1])


def save(parts: dict[str, Any], metrics: dict[str, float]) -> None:
    """Every part is the same on all workers, the loader too, so the first saves them."""
    is_first = ray.train.get_context().get_world_rank() == 0
    with tempfile.TemporaryDirectory() as folder:
        for name, part in parts.items() if is_first else ():
            torch.save(part.state_dict(), Path(folder, f"{name}.pt"))
        ray.train.report(metrics, ray.train.Checkpoint.from_directory(folder) if is_first else None)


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


def settings_of(arguments: argparse.Namespace) -> dict[str, Any]:
    options = yaml.safe_load(Path(arguments.config).read_text())
    settings, changes = options.pop("training"), options.pop("validation")
    manifest, held_out = arguments.manifest, arguments.validation
    if not manifest:
        rows = make_videos(Path(tempfile.gettempdir(), arguments.name), 24)
        manifest, held_out = [row for n, row in enumerate(rows) if n % 3], rows[::3][1:]
    places = (
        each if not isinstance(each, str) else absolute(each) for each in (manifest, held_out)
    )
    given = dict(zip(("manifest", "held_out"), places, strict=True))
    return settings | given | {"loader": options, "validation": options | changes}


def absolute(place: str) -> str:
    """Workers run in another folder."""
    return place if "://" in place else str(Path(place).expanduser().resolve())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("manifest", nargs="?")
    parser.add_argument("--validation", help="the manifest to score after each epoch")
    parser.add_argument("--config", default=Path(__file__).parents[1] / "configs/train.yaml")
    parser.add_argument("--results", default="~/ray_results", help="where checkpoints go")
    parser.add_argument("--name", default=time.strftime("stripes-%Y%m%d-%H%M%S"), help="the run's")
    arguments = parser.parse_args()
    settings = settings_of(arguments)
    result = TorchTrainer(
        train,
        train_loop_config=settings,
        scaling_config=ray.train.ScalingConfig(
            num_workers=settings["workers"], use_gpu=settings["gpu"]
        ),
        run_config=ray.train.RunConfig(
            name=arguments.name,
            storage_path=absolute(arguments.results),
            failure_config=ray.train.FailureConfig(max_failures=3),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=1),
        ),
    ).fit()
    if "accuracy" in result.metrics:
        print(f"Accuracy {result.metrics['accuracy']:.2f}.", end=" ")
    scheme = "".join(arguments.results.partition("://")[:2]) if "://" in arguments.results else ""
    print(f"The checkpoint is {scheme}{result.checkpoint.path}")


if __name__ == "__main__":
    main()
