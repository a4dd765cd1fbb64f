"""A folder on any store, with atomic writes: a file appears whole or not at all."""

from __future__ import annotations

import errno
import fcntl
import io
import json
import os
import re
import tempfile
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import IO, Any, TypeVar, cast

import pyarrow as pa

from raydecode.errors import OptionError, RunError, StorageError, VideoError
from raydecode.storage.clients import (
    Send,
    classified,
    create,
    send_bytes,
    send_file,
    send_file_to_s3,
)
from raydecode.storage.filesystems import filesystem, refuse_chain
from raydecode.storage.remote import RemoteStream
from raydecode.storage.retry import describe, with_retries
from raydecode.storage.urls import (
    AZURE,
    GCS,
    S3,
    WEB,
    StorageOptions,
    absolute,
    is_hub_repository,
    is_local,
    protocol_of,
    redact,
)

T = TypeVar("T")

DRAFTS = "_tmp"
_DRAFT = re.compile(rf"{DRAFTS}/[0-9a-f]{{32}}\.tmp")
_OBJECT_STORES = (*S3, *GCS, *AZURE, "memory")
_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)
_STAMPS = ("ETag", "etag", "blob_id", "mtime")
_THREADS = 32
_READ_AHEAD = 64 << 10


class Forbidden(StorageError):
    """The store denies access to this file."""


class Folder:
    """Names are relative, with ``/``. Any fault is a `StorageError`. It can be pickled."""

    def __init__(self, location: str | os.PathLike[str], storage_options: StorageOptions | None):
        if not isinstance(location, str | os.PathLike) or not os.fspath(location):
            raise OptionError(f"{location!r} is not a folder's path or URL")
        refuse_chain(os.fspath(location))
        self.location = absolute(location).rstrip("/") or "/"
        self.is_local = is_local(self.location)
        self._options = storage_options

    def __str__(self) -> str:
        return redact(self.location)

    def read(self, name: str) -> bytes | None:
        """None if there is no such file."""
        try:
            if is_hub_repository(self.location):  # Its client would list the folder first.
                with self.open(name) as file:
                    return file.read()
            data: bytes = self._call("read", name, lambda store, path: store.cat_file(path))
        except FileNotFoundError:
            return None
        return data

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        """A seekable binary file, which fetches little more than the ranges that are read.

        Raises `FileNotFoundError` if there is no such file. Any other fault in opening or reading
        it is a `StorageError`, such as a remote file being replaced meanwhile.
        """
        location = f"{self.location}/{name}"
        translating = partial(self._translating, "read", name)
        with ExitStack() as cleanup:
            with translating():
                file: Any
                if self.is_local:
                    file = cleanup.enter_context(open(location, "rb"))
                else:
                    file = cleanup.enter_context(RemoteStream(location, self._options, _READ_AHEAD))
                    file.read(1)  # Finds a missing file now, and fetches a small one whole.
                    file.seek(0)
            yield cast(IO[bytes], _TranslatingFile(file, translating))

    def read_json(self, name: str) -> dict[str, Any] | None:
        if (data := self.read(name)) is None:
            return None
        with suppress(ValueError):
            if isinstance(value := json.loads(data), dict):
                return value
        raise RunError(f"{self}/{name} is damaged: it is not a JSON object")

    def sizes(self, inside: str = "") -> dict[str, int]:
        """The files in this folder, or in one inside it, by name."""
        return {name: size for name, (size, _) in self.versions(inside).items()}

    def versions(self, inside: str = "") -> dict[str, tuple[int, str]]:
        """As `sizes`, each with its ETag or its date, if the store lists one."""
        try:
            found = self._call("list", inside, lambda store, path: store.ls(path, detail=True))
        except FileNotFoundError:
            return {}
        prefix = f"{inside}/" if inside else ""
        return {
            prefix + entry["name"].rpartition("/")[2]: (
                entry["size"],
                str(next(filter(None, map(entry.get, _STAMPS)), "")),
            )
            for entry in found
            if entry["type"] == "file"
        }

    def files_under(self, inside: str) -> dict[str, int]:
        """The sizes of the files in a folder inside this one, at any depth, by name and sorted."""
        try:
            found = self._call("list", inside, lambda store, path: store.find(path, detail=True))
        except FileNotFoundError:
            return {}
        names = (f"{inside}/{path.rpartition(f'/{inside}/')[2]}" for path in found)
        return dict(sorted(zip(names, (each["size"] for each in found.values()), strict=True)))

    def write(self, name: str, data: bytes | pa.Buffer, *, only_if_new: bool = False) -> bool:
        """False if ``only_if_new`` and another writer came first."""
        if not self.is_local:
            content = bytes(data)
            return self._upload(
                name, partial(send_bytes, content), only_if_new, io.BytesIO(content)
            )
        with self.draft() as draft:
            draft.sink.write(data)
            return draft.publish(name, only_if_new=only_if_new)

    def write_alone(self, name: str, data: bytes) -> None:
        """Write to a folder that isn't ours, leaving nothing else in it."""
        if not self.is_local:
            self.write(name, data)
            return
        with self.writing():
            os.makedirs(self.location, exist_ok=True)
            with open(f"{self.location}/{name}", "wb") as file:
                file.write(data)

    def write_json(self, name: str, value: object, *, only_if_new: bool = False) -> bool:
        text = json.dumps(value, indent=1) + "\n"
        return self.write(name, text.encode(), only_if_new=only_if_new)

    def delete(self, names: Iterable[str]) -> None:
        def one(name: str) -> None:
            with suppress(FileNotFoundError):
                self._call("delete", name, lambda store, path: store.rm_file(path))

        self.each(one, list(names))

    def prune(self, inside: str) -> None:
        """Removes the empty folders in one inside this, and then that. A store has no folders."""
        for path, _, _ in (
            os.walk(f"{self.location}/{inside}", topdown=False) if self.is_local else ()
        ):
            with suppress(OSError):
                os.rmdir(path)

    def each(self, function: Callable[[str], T], names: Sequence[str]) -> list[T]:
        """Map over names, on many threads if that hides a store's latency."""
        if self.is_local or len(names) < 2:
            return [function(name) for name in names]
        with ThreadPoolExecutor(_THREADS) as threads:
            return list(threads.map(function, names))

    @contextmanager
    def draft(self) -> Iterator[Draft]:
        """A file that nobody sees until it is published. It is on local disk, not in memory."""
        with self.writing(), self._draft_path() as path:
            sink = pa.OSFile(path, "wb")
            try:
                yield Draft(self, sink, path)
            finally:
                with suppress(OSError):
                    sink.close()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turns the local disk's errors into a `StorageError`."""
        try:
            yield
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else describe(error)
            if not self.is_local:
                cause += " (files wait in the local temporary folder for upload; TMPDIR moves it)"
            raise StorageError(f"{self}: can't write: {cause}") from None

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Make the folder, and keep other runs on this machine out of it.

        An object store has no lock that ends with its holder, so writers can't rely on this.
        """
        if protocol_of(self.location) in (*WEB, "memory"):
            raise OptionError(f"{self}: workers can't write there; use a folder or a bucket")
        if is_hub_repository(self.location):
            raise OptionError(
                f"{self}: each file would be a commit, and the Hub allows few commits an hour; "
                "write to a folder, and then upload that with `hf upload`"
            )
        if not self.is_local:
            yield
            return
        if os.path.isfile(self.location):
            raise RunError(f"{self} is a file, but must be a folder")
        with self.writing():
            os.makedirs(self.location, exist_ok=True)
            handle = os.open(self.location, os.O_RDONLY)
        try:
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RunError(f"{self}: another run is writing here; wait for it to end") from None
            except OSError:
                pass  # Some network file systems have no locks.
            else:
                self.delete(filter(_DRAFT.fullmatch, self.sizes(DRAFTS)))
            yield
        finally:
            with suppress(OSError):
                os.rmdir(f"{self.location}/{DRAFTS}")
            os.close(handle)

    @contextmanager
    def _draft_path(self) -> Iterator[str]:
        if not self.is_local:
            # The file has no name, so a worker that is killed leaves nothing behind.
            with tempfile.TemporaryFile() as spill:
                yield f"/dev/fd/{spill.fileno()}"
            return
        path = f"{self.location}/{DRAFTS}/{uuid.uuid4().hex}.tmp"
        os.makedirs(os.path.dirname(path), exist_ok=True)
        try:
            yield path
        finally:
            with suppress(OSError):
                os.unlink(path)

    def _call(self, verb: str, name: str, request: Callable[[Any, str], T]) -> T:
        store, root = filesystem(self.location, self._options, own_retries=True)
        path = f"{root}/{name}" if name else root
        with self._translating(verb, name):
            if self.is_local:
                return request(store, path)
            store.dircache.clear()  # Not every store can be told to keep no listings.
            return with_retries(
                partial(classified, request, store, path), f"{self.location}/{name}"
            )

    @contextmanager
    def _translating(self, verb: str, name: str) -> Iterator[None]:
        """Raises a `StorageError` for any fault but a file that is missing, or already there."""
        where = redact(f"{self.location}/{name}")
        try:
            yield
        except (FileNotFoundError, FileExistsError):
            raise
        except NotADirectoryError:
            raise FileNotFoundError(where) from None
        except OSError as error:
            kind = Forbidden if isinstance(error, PermissionError) else StorageError
            raise kind(f"{where}: can't {verb} it: {describe(error)}") from None
        except VideoError as error:  # `RemoteStream` reports on any object as on a video.
            if error.kind == "not_found":
                raise FileNotFoundError(where) from None
            raise StorageError(f"{where}: can't {verb} it: {error.cause}") from None

    def _upload(self, name: str, send: Send, only_if_new: bool, content: IO[bytes]) -> bool:
        """``content`` is a file of what ``send`` uploads."""

        def put(store: Any, path: str) -> None:
            content.seek(0)  # On macOS, all who open a /dev/fd path share one position.
            if protocol_of(self.location) in _OBJECT_STORES or is_hub_repository(self.location):
                if only_if_new:
                    create(send, store, path, content)
                else:
                    send(store, path, False)
                return
            draft = f"{path.removesuffix(name)}{DRAFTS}/{uuid.uuid4().hex}.tmp"
            for file in (path, draft):
                store.makedirs(file.rpartition("/")[0], exist_ok=True)
            if only_if_new and store.exists(path):
                raise FileExistsError(path)
            send(store, draft, False)
            store.mv(draft, path)

        try:
            self._call("write", name, put)
        except FileExistsError:
            # The file may be our own, if the reply to an earlier attempt was lost.
            return self._has_content(name, content)
        except FileNotFoundError as error:
            raise StorageError(f"{self}: can't write: {describe(error)}") from None
        return True

    def _has_content(self, name: str, content: IO[bytes]) -> bool:
        content.seek(0)
        with suppress(FileNotFoundError), self.open(name) as stored:
            while (block := content.read(_READ_AHEAD)) == stored.read(_READ_AHEAD):
                if not block:
                    return True
        return False


class Draft:
    """Write to ``sink``, then publish."""

    def __init__(self, folder: Folder, sink: Any, path: str) -> None:
        self.sink = sink
        self._folder = folder
        self._path = path

    def crc32(self) -> int:
        """The checksum of what has been written so far."""
        with self._folder.writing(), open(self._path, "rb") as written:
            return crc32_of(written)

    def publish(self, name: str, *, only_if_new: bool = False) -> bool:
        """False if ``only_if_new`` and another writer came first."""
        if not self._folder.is_local:
            send = send_file_to_s3 if protocol_of(self._folder.location) in S3 else send_file
            with open(self._path, "rb", buffering=0) as content:
                return self._folder._upload(name, partial(send, self._path), only_if_new, content)
        target = f"{self._folder.location}/{name}"
        with self._folder.writing():
            with open(self._path, "rb") as written:  # pyarrow 23 can't give the sink's descriptor.
                os.fsync(written.fileno())
            os.makedirs(os.path.dirname(target), exist_ok=True)
            if not only_if_new:
                os.replace(self._path, target)
            elif not _link(self._path, target):
                return False
            _sync_folder(os.path.dirname(target))
        return True


def crc32_of(file: IO[bytes]) -> int:
    file.seek(0)
    crc = 0
    while block := file.read(4 << 20):
        crc = zlib.crc32(block, crc)
    return crc


class _TranslatingFile(io.RawIOBase):
    """Translates errors as they arise. To pyarrow, an `OSError` would also mean a corrupt file."""

    def __init__(self, file: Any, translating: Callable[[], AbstractContextManager[None]]) -> None:
        self._file = file
        self._translating = translating

    def read(self, count: int | None = -1) -> bytes:
        with self._translating():
            return bytes(self._file.read(count))

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        with self._translating():
            return int(self._file.seek(offset, whence))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


def _link(source: str, target: str) -> bool:
    try:
        os.link(source, target)
    except FileExistsError:
        return False
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        if os.path.exists(target):
            return False
        os.replace(source, target)
    return True


def _sync_folder(path: str) -> None:
    """After a power cut, a later file must not be there without an earlier one."""
    handle = os.open(path, os.O_RDONLY)
    try:
        with suppress(OSError):
            os.fsync(handle)
    finally:
        os.close(handle)
