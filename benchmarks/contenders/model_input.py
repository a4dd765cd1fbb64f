"""What `suites.model_input` times, each in a process of its own."""

import importlib
import json
import os
import time
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

import raydecode as rd
from benchmarks.contenders.local_ray import start_ray
from benchmarks.errors import FramesDiffer
from benchmarks.launch import usable_cores
from benchmarks.results import Figures

_CLIPS = {"sample": rd.Clips(16, stride=4, random=True), "size": (112, 112), "shuffle": True}
_start_ray = cache(start_ray)


def _qwens_clip(path: str) -> Any:
    os.environ["TORCHCODEC_NUM_THREADS"] = "1"
    from qwen_vl_utils import fetch_video

    return fetch_video({"video": path}, image_patch_size=16).permute(0, 2, 3, 1).numpy()


def _our_clip(path: str) -> Any:
    return rd.FrameReader(preset="qwen3-vl").read([path])["clip"][0].to_numpy()


def qwen(paths: list[str], is_ours: bool) -> Figures:
    read, seconds, apart = _our_clip if is_ours else _qwens_clip, 0.0, 0.0
    read(paths[0])
    for path in paths:
        began = time.perf_counter()
        clip = read(path)
        seconds += time.perf_counter() - began
        if is_ours:
            apart = max(apart, float(np.abs(_qwens_clip(path) - clip).max()))
    return {"seconds": seconds} | ({"most levels apart": apart} if is_ours else {})


def decord_script(paths: list[str], module: str) -> Figures:
    decord = importlib.import_module(module)
    decord.VideoReader(paths[0])[0]
    began = time.perf_counter()
    for path in paths:
        video = decord.VideoReader(path, ctx=decord.cpu(0), width=224, height=224, num_threads=1)
        frames = video.get_batch(np.linspace(0, len(video) - 1, 8, dtype=int)).asnumpy()
        if frames.shape != (8, 224, 224, 3):
            raise FramesDiffer(f"{path} gave the shape {frames.shape}")
    return {"seconds": time.perf_counter() - began}


def middle_clip(paths: list[str], module: str) -> Figures:
    """Opens each video anew, and takes 16 frames at stride 4 from its middle."""
    decord = importlib.import_module(module)
    decord.VideoReader(paths[0])[0]
    began = time.perf_counter()
    for path in paths:
        video = decord.VideoReader(path, num_threads=1)
        frames = video.get_batch(len(video) // 2 + 4 * np.arange(16)).asnumpy()
        if len(frames) != 16:
            raise FramesDiffer(f"{path} gave the shape {frames.shape}")
    return {"seconds": time.perf_counter() - began}


def one_pass(paths: list[str], ordered: bool) -> Figures:
    _start_ray(len(usable_cores()))
    began = time.perf_counter()
    count = sum(
        len(batch["row_id"])
        for batch in rd.read_frames(paths, ordered=ordered, **_CLIPS).iter_batches(batch_size=8)
    )
    if count != len(paths):
        raise FramesDiffer(f"{len(paths)} videos gave {count} clips")
    return {"seconds": time.perf_counter() - began}


def _counted(tally: Path, clips: Any, rows: Any) -> Any:
    with tally.open("a") as file:
        file.write("." * len(rows))
    return clips


def resume_late(paths: list[str], tally: Path) -> Figures:
    """Runs an epoch, and then resumes from the state at 90% of it."""
    _start_ray(len(usable_cores()))
    options = _CLIPS | {"transform": partial(_counted, tally)}
    dataset = rd.read_frames(paths, **options)
    state = rd.ResumeState(dataset)
    for number, batch in enumerate(dataset.iter_batches(batch_size=1)):
        if number < 0.9 * len(paths):
            state.update(batch)
    tally.unlink()
    for _ in rd.read_frames(paths, resume=state.state_dict(), **options).iter_batches():
        pass
    decoded = 100 * tally.stat().st_size / len(paths)
    return {"% of clips decoded again": decoded} | _large_state(state)


def _large_state(state: rd.ResumeState) -> Figures:
    """A random half of 10 million samples, which compresses worst, and then batches of 32."""
    rows = 1_000_000 + np.random.default_rng(0).permutation(10_000_000)
    batches = [rows[:5_000_000], *rows[-32_000:].reshape(-1, 32)]
    times = []
    for ids in batches:
        began = time.perf_counter()
        state.update({"row_id": ids, "sample_index": np.zeros_like(ids)})
        times.append(time.perf_counter() - began)
    size = len(json.dumps(state.state_dict()))
    return {"state MB": size / 1e6, "ms an update": 1e3 * float(np.mean(times[1:]))}
