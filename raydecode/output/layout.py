"""The names and formats of the files in an extraction's folder.

A unit's attempt is 0 at first and rises with each retry of its errors. The tag in a name is a
digest of the run and of the samples in the file, so two writers share a name only if they wrote
the same.
"""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

from raydecode.output.writers import Writer
from raydecode.output.writers.images import ImagesWriter
from raydecode.output.writers.parquet import HuggingFaceWriter, ParquetWriter
from raydecode.output.writers.webdataset import WebDatasetWriter

WRITERS: dict[str, type[Writer]] = {
    "parquet": ParquetWriter,
    "images": ImagesWriter,
    "webdataset": WebDatasetWriter,
    "huggingface": HuggingFaceWriter,
}
"""The formats of parts, by name."""
_SUFFIXES = "|".join(re.escape(writer.suffix) for writer in WRITERS.values())

RECORD = "_run.json"
PLAN = "_plan"
DONE = "_done"
ERRORS = "_errors"
NO_ERRORS = f"{ERRORS}/none.parquet"

_UNIT = r"(?P<unit>\d{4,}-\d{6,})-(?P<attempt>\d+)"
PART = re.compile(rf"part-{_UNIT}-[0-9a-f]{{12}}(?:{_SUFFIXES})")
ERROR_FILE = re.compile(rf"{ERRORS}/errors-{_UNIT}-[0-9a-f]{{12}}\.parquet")
RECEIPT = re.compile(rf"{DONE}/(?P<run>[0-9a-f]{{8}})-{_UNIT}\.json")
PLAN_FILE = re.compile(rf"{PLAN}/(?P<run>[0-9a-f]{{8}})-\d{{4,}}\.parquet")


def writer_for(options: Mapping[str, Any]) -> type[Writer]:
    """The format of a run with these options. One that records none is Parquet."""
    return WRITERS[options.get("format", "parquet")]


def unit_name(bucket: int, number: int) -> str:
    return f"{bucket:04d}-{number:06d}"


def bucket_of(unit: str) -> int:
    return int(unit.partition("-")[0])


def part_name(run: str, unit: str, attempt: int, content: str, suffix: str) -> str:
    return f"part-{unit}-{attempt}-{tag(run, content)}{suffix}"


def error_file_name(run: str, unit: str, attempt: int, content: str) -> str:
    return f"{ERRORS}/errors-{unit}-{attempt}-{tag(run, content)}.parquet"


def receipt_name(run: str, unit: str, attempt: int) -> str:
    return f"{DONE}/{run}-{unit}-{attempt}.json"


def plan_name(run: str, bucket: int) -> str:
    return f"{PLAN}/{run}-{bucket:04d}.parquet"


def tag(run: str, content: str) -> str:
    return hashlib.sha256(f"{run} {content}".encode()).hexdigest()[:12]
