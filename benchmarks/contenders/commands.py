"""The command lines, after ``python -m``, that start the contenders."""

from collections.abc import Callable

from benchmarks.job import SIZE, Job, Size

DECORD_LACKS = {"av1"}
"""Codecs that the FFmpeg in decord's wheel can't decode."""


def raydecode_extract(job: Job) -> list[str]:
    sample = ["--sample", f"uniform:{job.samples}"] if job.samples else []
    return extract(job.folder, job.output, job.encoding, *sample)


def raydecode_fast(job: Job) -> list[str]:
    return [*raydecode_extract(job), "--precision", "fast"]


def extract(manifest: str, output: str, encoding: str, *more: str, size: Size = SIZE) -> list[str]:
    options = ["--size", f"{size[1]}x{size[0]}", "--encoding", encoding, "--json"]
    return ["raydecode", "extract", manifest, output, *options, *more]


def script(module: str) -> Callable[[Job], list[str]]:
    """The command for a module of this package that reads its job from a file."""
    return lambda job: [f"{__package__}.{module}", str(job.save())]
