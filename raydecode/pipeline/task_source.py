"""A Ray Data source made of functions that yield Arrow tables."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa
from ray.data import DataContext, Datasource, ReadTask
from ray.data.block import BlockMetadata

Read = Callable[[], Iterator[pa.Table]]


class TaskSource(Datasource):
    """``tasks`` is called again for each pass over the dataset, with that pass's context."""

    def __init__(self, name: str, tasks: Callable[[DataContext | None], Sequence[Read]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._name = name
        self._tasks = tasks

    def get_name(self) -> str:
        return self._name

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(
        self,
        parallelism: int,
        per_task_row_limit: int | None = None,
        data_context: DataContext | None = None,
    ) -> list[ReadTask]:
        unknown: dict[str, Any] = dict.fromkeys(("num_rows", "size_bytes", "exec_stats"))
        return [
            ReadTask(read, BlockMetadata(**unknown), per_task_row_limit=per_task_row_limit)
            for read in self._tasks(data_context)
        ]
