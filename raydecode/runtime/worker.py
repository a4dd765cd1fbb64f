"""What runs in an actor: the set-up of its process, and decoding behind the crash guard."""

import ctypes
import gc
import os
import pickle
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Protocol, cast

import pyarrow as pa

from raydecode.errors import RunError
from raydecode.options.models import ClusterOptions, JobOptions
from raydecode.output.append.changes import VersionLog
from raydecode.reader.columns.base import PixelColumn
from raydecode.reader.engine import Decode, Engine, read_unit
from raydecode.reader.opener import choose_backend
from raydecode.reader.requests import Requests, WorkUnit, rows_by_video
from raydecode.reader.samples import Event, Outcome
from raydecode.reader.spec import JobSpec
from raydecode.reader.stages.transform import Transform
from raydecode.runtime.guard import CrashGuard, Protection
from raydecode.storage.urls import is_local
from raydecode.stores.index_store import key_of
from raydecode.stores.proxies.forecast import what_rules_out
from raydecode.video.decode import backends
from raydecode.video.decode.backends import BackendName

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = 1, -1, -3


UnitSource = Callable[[], Iterator[WorkUnit]]
Exchange = Callable[[Sequence[bytes], Mapping[bytes, bytes]], dict[bytes, bytes]]
"""Gives what a shared cache has of some keys, and stores new values in it."""
DYING_AT_START = "actors keep dying as they start; `raydecode doctor` may say why"


class Worker(Protocol):
    """What a job does with a unit. An actor holds one, and may call it from two threads."""

    def __call__(self, unit: WorkUnit, protection: Protection) -> Iterator[Any]: ...

    def close(self) -> None: ...


class DecodeWorker:
    """Decodes units behind the crash guard. `extract` and `read_frames` subclass it."""

    def __init__(self, spec: JobSpec) -> None:
        assert isinstance(spec.options, JobOptions)
        prepare = partial(prepare_process, spec.options)
        self._guard = CrashGuard(partial(_Decoder, spec), spec.options.hang_timeout, prepare)
        self.spec, self.stats = spec, self._guard.stats
        # Outside the guard: a model may take minutes to load or to run, and belongs to no video.
        self._transform = Transform(spec.options) if spec.options.samples_per_transform else None

    def read(
        self, unit: WorkUnit, protection: Protection, log: VersionLog | None = None
    ) -> Iterator[Outcome]:
        """Runs `read_unit` with guarded decoding. ``log`` notes each video's version."""
        decode: Decode = partial(self._guard.run, protection)
        decode = log.watching(decode) if log else decode
        return read_unit(decode, self._transform, self.spec.for_unit(unit), unit, self.stats)

    @contextmanager
    def sharing_versions(self, unit: WorkUnit, exchange: Exchange) -> Iterator[None]:
        """While a unit is read by proxy, spares it the looks at sources that other workers took."""
        keys = list(self._remote_sources(unit)) if self.spec.options.proxies else []
        if not keys:
            yield
            return
        checked = cast(Engine, self._guard.handler).opener.checked
        known = {key: pickle.loads(v) for key, v in exchange(keys, {}).items()}
        checked.clear()
        checked.update({key: each for key, each in known.items() if each})
        yield
        # None takes back the version of a source that has been replaced.
        if new := {k: pickle.dumps(checked.get(k)) for k in keys if checked.get(k) != known.get(k)}:
            exchange([], new)

    def _remote_sources(self, unit: WorkUnit) -> Iterator[bytes]:
        for camera in range(len(self.spec.pixel_columns)):
            for video, _ in rows_by_video(unit.rows, camera):
                if not is_local(video.uri):
                    yield key_of(video)

    def close(self) -> None:
        self._guard.close()


class _Decoder(Engine):
    """An `Engine` for one job, as the handler that the crash guard calls."""

    def __init__(self, spec: JobSpec) -> None:
        super().__init__(spec.options, spec.backend)
        self._spec = spec

    def __call__(
        self, videos: Sequence[Requests], unit: WorkUnit, column: PixelColumn
    ) -> Iterator[Iterator[Event]]:
        return self.decode(self._spec.for_unit(unit), videos, unit, column)


def prepare_process(
    options: ClusterOptions, paths: Sequence[str] = (), *, is_tried: bool = False
) -> BackendName:
    """Loads what decoding needs, before the watchdog runs. Gives the back end that works here.

    It changes settings of the whole process, so it is never called in a user's own.
    ``is_tried`` says that the options name a back end that is known to work. With proxies, that
    and torch are then loaded only if a source must be read.
    """
    check_paths(paths)
    keep_freed_memory()
    threads = max(1, int(options.cpus_per_actor or 1))
    os.environ["OMP_NUM_THREADS"] = str(threads)
    backends.limit_threads(threads)
    with _frozen_gc():
        if is_tried and options.decoder != "auto" and _reads_only_proxies(options):
            backend = options.decoder
        else:
            backend = choose_backend(options)
            if options.needs_torch or backend != "pyav":
                import torch

                torch.set_num_threads(threads)
            backends.load(backend)
        pa.array([0])  # Arrow's first array imports pandas, if that is installed.
    return backend


def _reads_only_proxies(options: ClusterOptions) -> bool:
    if not isinstance(options, JobOptions) or options.transform or options.gpu:
        return False
    return bool(options.proxies) and not what_rules_out(options)


def check_paths(paths: Sequence[str]) -> None:
    for path in paths:
        if not os.path.exists(path):
            raise RunError(
                f"{path} is on the driver's disk, and the worker on {socket.gethostname()} can't "
                "see it. Put it in object storage, or on a volume that every node mounts at that "
                "path"
            )


def keep_freed_memory() -> None:
    """glibc hands freed frames back to the kernel, and the next ones then fault page by page."""
    with suppress(OSError, AttributeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        libc.mallopt(_M_MXFAST, 0)  # Or scraps left by alignment keep frames' holes from joining.


@contextmanager
def _frozen_gc() -> Iterator[None]:
    """Spares the garbage collector the imports' many objects, now and in every later pass."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
