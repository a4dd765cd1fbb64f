"""Brings up Ray and a pool of decoding actors."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial

from raydecode.options import ClusterOptions, FrameOptions
from raydecode.pipeline import cluster, visibility
from raydecode.pipeline.pool import Pool
from raydecode.pipeline.worker import prepare_process
from raydecode.video.backends import BackendName


def started_pool(
    decoder: FrameOptions,
    options: ClusterOptions,
    paths: Sequence[str],
    most_units: int | None,
    quiet: bool,
) -> Pool[BackendName]:
    """The first actor to be ready chooses the back end, so the driver never imports torch."""
    cluster.connect(quiet=quiet)
    pool = Pool(options, partial(_prepare, decoder, paths), most_units or sys.maxsize)
    try:
        visibility.check_paths_on_workers(paths)
    except BaseException:
        pool.__exit__()
        raise
    return pool


def _prepare(options: FrameOptions, paths: Sequence[str]) -> BackendName:
    visibility.check_paths(paths)
    return prepare_process(options)
