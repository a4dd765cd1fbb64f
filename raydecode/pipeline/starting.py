"""Brings up Ray and a pool of decoding actors."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from functools import partial

from raydecode.options import ClusterOptions, FrameOptions
from raydecode.pipeline import cluster
from raydecode.pipeline.pool import Pool
from raydecode.pipeline.worker import prepare_process
from raydecode.storage import retry
from raydecode.video import backends
from raydecode.video.backends import BackendName

Choice = tuple[BackendName, str | None]
"""A back end, and why it is only the second best."""


class DecodingPool(Pool[Choice]):
    def backend(self) -> BackendName:
        """The first actor to be ready chooses it for the job, so the driver needs no torch."""
        backend, problem = self.prepared()
        if problem:
            backends.announce_fallback(problem)
        return backend


def started_pool(
    decoder: FrameOptions,
    options: ClusterOptions,
    paths: Sequence[str],
    most_units: int | None,
    quiet: bool,
) -> DecodingPool:
    cluster.connect(quiet=quiet)
    cluster.check_paths_on_workers(paths)
    prepare = partial(_prepare, decoder, paths, retry.for_workers())
    return DecodingPool(options, prepare, most_units or sys.maxsize)


def _prepare(options: FrameOptions, paths: Sequence[str], environment: dict[str, str]) -> Choice:
    os.environ.update(environment)
    cluster.check_paths(paths)
    backend = prepare_process(options)
    return backend, backends.torchcodec_problem() if options.backend == "auto" else None
