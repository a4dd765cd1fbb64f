"""`Writer`, the interface of the file formats in which `extract` stores samples."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import IO, ClassVar

import pyarrow as pa


class Writer(ABC):
    """Writes one part: a file of samples, whose pixels are already in the job's ``encoding``.

    Naming the part, publishing it atomically and committing it are `raydecode.output.commit`'s
    job. To add a format, subclass this and list it in `raydecode.output.layout.WRITERS`.
    """

    suffix: ClassVar[str]

    @abstractmethod
    def __init__(self, sink: pa.NativeFile, schema: pa.Schema, pixel_columns: Sequence[str]): ...

    @abstractmethod
    def write(self, table: pa.Table) -> None:
        """Appends a few megabytes of rows."""

    @abstractmethod
    def close(self) -> None:
        """Completes the file and leaves the sink open. It is called once, even after an error."""

    @staticmethod
    @abstractmethod
    def read(file: IO[bytes], where: str, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        """The tables that were written. It may leave out whatever ``columns`` doesn't name."""

    @staticmethod  # noqa: B027
    def check(schema: pa.Schema) -> None:
        """Raises `ManifestError` if the format can't hold these columns of the manifest."""
