"""Stores an embedding of one frame a second, from any image model that timm knows by name.

    python jobs/embed.py MANIFEST OUTPUT [--model timm/resnet18.a1_in1k] [--gpus-per-actor 0.25]

It needs ``pip install timm``. After any interruption, the same command does what is left.
"""

import argparse
from typing import Any

import pyarrow as pa
import timm
import torch

import raydecode as rd


class Embed:
    """Each actor builds one, and gives it batches that are filled from several videos."""

    def __init__(self, name: str) -> None:
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = timm.create_model(name, pretrained=True, num_classes=0).eval().to(self.device)
        config = timm.data.resolve_model_data_config(self.model)
        self.mean, self.std = (
            torch.tensor(config[key], device=self.device) for key in ("mean", "std")
        )

    @torch.inference_mode()
    def __call__(self, frames: torch.Tensor, rows: pa.Table) -> dict[str, torch.Tensor]:
        images = (frames.to(self.device) / 255 - self.mean) / self.std
        return {"embedding": self.model(images.permute(0, 3, 1, 2))}


def frame_options(name: str) -> dict[str, Any]:
    """The resize and crop that the model was evaluated with."""
    config = timm.data.resolve_model_data_config(timm.create_model(name))
    side = config["input_size"][-1]
    interpolation = "bicubic" if config["interpolation"] == "bicubic" else "bilinear"
    size = max(int(side / config["crop_pct"]), side)
    return {
        "size": (size, size) if config["crop_mode"] == "squash" else size,
        "crop": side,
        "interpolation": interpolation,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("manifest")
    parser.add_argument("output")
    parser.add_argument("--model", default="timm/resnet18.a1_in1k", help="or local-dir:FOLDER")
    parser.add_argument("--sample", default="fps:1")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--num-actors", type=int)
    parser.add_argument("--gpus-per-actor", type=float)
    arguments = parser.parse_args()
    name = arguments.model
    name = f"hf-hub:{name}" if "/" in name and ":" not in name else name
    report = rd.extract(
        arguments.manifest,
        arguments.output,
        sample=arguments.sample,
        transform=Embed,
        transform_kwargs={"name": name},
        transform_batch_size=arguments.batch_size,
        num_actors=arguments.num_actors,
        gpus_per_actor=arguments.gpus_per_actor,
        **frame_options(name),
    )
    print(f"{report.output} holds {report.samples:,} embeddings; {report.errors:,} samples failed.")


if __name__ == "__main__":
    main()
