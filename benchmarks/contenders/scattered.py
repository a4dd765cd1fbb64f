"""Time the reading of some frames of one video on S3, from its URL to resized frames."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.job import SIZE
from benchmarks.same_frames import Pixels

Timed = tuple[float, Pixels]
Options = dict[str, Any]

_DOWNLOAD_PART = 8 << 20


def raydecode(url: str, indices: list[int], options: Options, index: str | None) -> Timed:
    import raydecode as rd

    reader_class = rd.FrameReader  # Imports the engine.
    started = time.perf_counter()
    frames = reader_class(size=SIZE, storage_options=options, index=index).get_frames_at(
        url, indices
    )
    return time.perf_counter() - started, frames.numpy()


def torchcodec(
    url: str, indices: list[int], options: Options, block_size: int, cache: str
) -> Timed:
    store = _store(options)
    started = time.perf_counter()
    with store.open(url, block_size=block_size, cache_type=cache) as file:
        frames = _decode(file, indices)
    return time.perf_counter() - started, frames


def torchcodec_download(url: str, indices: list[int], options: Options) -> Timed:
    """Fetches the whole object, in parts side by side, and decodes it from memory."""
    import numpy as np
    import torch

    store = _store(options)
    started = time.perf_counter()
    data = np.empty(store.size(url), np.uint8)

    def fetch(start: int) -> None:
        part = store.cat_file(url, start=start, end=start + _DOWNLOAD_PART)
        data[start : start + _DOWNLOAD_PART] = np.frombuffer(part, np.uint8)

    with ThreadPoolExecutor(32) as pool:
        list(pool.map(fetch, range(0, len(data), _DOWNLOAD_PART)))
    frames = _decode(torch.from_numpy(data), indices)
    return time.perf_counter() - started, frames


def _store(options: Options) -> Any:
    import s3fs

    return s3fs.S3FileSystem(**options, config_kwargs={"max_pool_connections": 32})


def _decode(source: Any, indices: list[int]) -> Pixels:
    from torchcodec.decoders import VideoDecoder

    from benchmarks.contenders.video_decoder import frames_at

    # Exact mode would read the whole file first.
    decoder = VideoDecoder(source, seek_mode="approximate", num_ffmpeg_threads=1)
    return frames_at(decoder, indices).numpy()
