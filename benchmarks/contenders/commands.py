"""The command lines, after ``python -m``, that start the contenders."""

from collections.abc import Callable

from benchmarks.job import SIZE, Job

DECORD_LACKS = {"av1"}
"""Codecs that the FFmpeg in decord's wheel can't decode."""


def raydecode_extract(job: Job) -> list[str]:
    sample = ["--sample", f"uniform:{job.samples}"] if job.samples else []
    options = ["--size", f"{SIZE[1]}x{SIZE[0]}", "--encoding", job.encoding, "--json"]
    return ["raydecode", "extract", job.folder, job.output, *sample, *options]


def script(module: str, *arguments: str) -> Callable[[Job], list[str]]:
    """The command for a module of this package that reads its job from a file."""
    return lambda job: [f"{__package__}.{module}", str(job.save()), *arguments]
