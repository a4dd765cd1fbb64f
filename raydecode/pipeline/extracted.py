"""`read_extracted`: an extraction's folder as a Ray dataset."""

from __future__ import annotations

import os
from functools import partial
from typing import TYPE_CHECKING

from raydecode.errors import RunError
from raydecode.output.read import Part, parts_in
from raydecode.storage.folder import Folder
from raydecode.storage.urls import StorageOptions

if TYPE_CHECKING:
    from ray.data import Dataset


def read_extracted(
    output: str | os.PathLike[str],
    *,
    storage_options: StorageOptions | None = None,
    allow_incomplete: bool = False,
) -> Dataset:
    """The frames that `extract` wrote, as tensors again, whatever their encoding.

    >>> for batch in read_extracted("out/").select_columns("frame").iter_torch_batches():
    ...     ...

    Raises `RunError` if the run is incomplete, unless ``allow_incomplete``.
    """
    folder = Folder(output, storage_options)
    parts = parts_in(folder, allow_incomplete=allow_incomplete)
    if not parts:
        raise RunError(f"{folder} holds no frames")
    import ray.data

    from raydecode.pipeline import cluster
    from raydecode.pipeline.task_source import TaskSource

    cluster.connect()
    reads = [partial(Part.tables, part) for part in parts]
    source = TaskSource("Extracted", lambda context: reads)
    dataset: Dataset = ray.data.read_datasource(source, override_num_blocks=len(parts))
    return dataset
