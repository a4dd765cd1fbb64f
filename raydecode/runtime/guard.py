"""The crash guard: finds the video that crashes or hangs a decoder, so that only its rows fail.

Videos are normally decoded in the actor, where a crash or a hang ends it. Only then are they
decoded one at a time in a child process, which is slower but leaves someone to name the video.
"""

import enum
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol

import cloudpickle
import psutil
import pyarrow as pa

from raydecode import watchdog
from raydecode.errors import RaydecodeError, RunError, VideoError, blame_of
from raydecode.stats import Stats, add_counts, take_counts

CRASH_ATTEMPTS = 2
"""One death may be someone else's doing."""
_POLL_SECONDS = 0.02
_LARGE_BYTES = 64 << 10
_ITEM, _END, _ERROR = range(3)
_CHILD = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from raydecode.runtime.guard import serve; serve(*map(int, sys.argv[1:3]))"
)
_CGROUP = Path("/sys/fs/cgroup")
_GROWTH_BYTES = 1 << 30
_RESERVE = 0.12
"""Of the node's memory. Ray kills workers at 5%, and would take the actor, not its child."""


class Protection(enum.Enum):
    NONE = enum.auto()
    """In the user's own process, which nothing may end."""
    WATCHDOG = enum.auto()
    """In this process, which ends if a video hangs or exhausts memory."""
    ISOLATED = enum.auto()
    """In a child process. A crash or a hang becomes that video's `VideoError`."""


class Handler(Protocol):
    """The work that is guarded."""

    stats: Stats

    def __call__(self, *videos_and_context: Any, **_: Any) -> Iterator[Iterator[Any]]:
        """For each video, an iterator that does its work. It may be given one or many."""

    def close(self) -> None: ...


class CrashGuard:
    """Runs a handler. Every `Protection` gives the same items, up to a crash or a hang.

    ``prepare`` runs first in a child process, before the hang timeout starts.
    """

    def __init__(
        self,
        make: Callable[[], Handler],
        hang_timeout: float,
        prepare: Callable[[], object] | None = None,
    ) -> None:
        self.handler = make()
        self._hang_timeout = hang_timeout
        self._isolated = Isolated(partial(_in_child, make, prepare), hang_timeout)
        self.stats = self.handler.stats

    def run(
        self, protection: Protection, videos: Sequence[Any], *context: Any
    ) -> Iterator[Iterator[Any]]:
        """Each video's items. One thread at a time may consume them."""
        if protection is Protection.ISOLATED:
            return (self._from_child(video, context) for video in videos)
        started = self.handler(videos, *context)
        return started if protection is Protection.NONE else map(self._watched, started)

    def one_result_each(self, protection: Protection, videos: Sequence[Any]) -> Iterator[Any]:
        """For a handler that gives one item a video: that item, or the video's `VideoError`."""
        for items in self.run(protection, videos):
            try:
                (result,) = items
            except VideoError as error:
                result = error
            yield result

    def close(self) -> None:
        self._isolated.close()
        self.handler.close()

    def _watched(self, items: Iterator[Any]) -> Iterator[Any]:
        self._isolated.close()
        try:
            yield from watchdog.watched(items, self._hang_timeout)
        except MemoryError:
            os._exit(1)  # The isolated retry will find out which video it was.

    def _from_child(self, video: Any, context: tuple[Any, ...]) -> Iterator[Any]:
        for item in self._isolated(video, *context):
            if isinstance(item, Stats):
                add_counts(self.stats, item)
            else:
                yield item


def _in_child(
    make: Callable[[], Handler], prepare: Callable[[], object] | None
) -> Callable[..., Iterator[Any]]:
    if prepare:
        prepare()
    handler = make()

    def one_video(video: Any, *context: Any) -> Iterator[Any]:
        for items in handler([video], *context):
            yield from items
        yield take_counts(handler.stats)

    return one_video


class Isolated:
    """Calls a generator function in a child process, in which ``make`` builds it.

    It must yield the same items every time: after a crash, those already passed on are skipped.
    """

    def __init__(
        self, make: Callable[[], Callable[..., Iterator[Any]]], hang_timeout: float
    ) -> None:
        self._setup = cloudpickle.dumps((make, hang_timeout))
        self._hang_timeout = hang_timeout
        self._child: Child | None = None

    def __call__(self, *arguments: Any) -> Iterator[Any]:
        done = 0
        for attempt in range(1, CRASH_ATTEMPTS + 1):
            child = self._child = self._child or Child(self._setup)
            try:
                for number, item in enumerate(child.call(arguments)):
                    if number == done:
                        done += 1
                        yield item
                return
            except Died as death:
                if death.hung:
                    cause = f"decoding made no progress for {self._hang_timeout:g} s"
                    raise VideoError("timed_out", cause) from None
                if attempt == CRASH_ATTEMPTS:
                    raise VideoError("crashed", f"decoding it {death.how}, twice") from None
            finally:
                if child.is_busy:
                    self.close()

    def close(self) -> None:
        if self._child is not None:
            self._child.close()
            self._child = None


class Died(Exception):
    """A `Child` has ended. ``how`` completes a sentence, as in "decoding it ..."."""

    def __init__(self, how: str, hung: bool = False) -> None:
        self.how = how
        self.hung = hung


class Child:
    """A new Python process that runs `serve`. It starts now, and gets its setup at first use."""

    def __init__(self, setup: bytes, *, is_worker: bool = False) -> None:
        """A worker runs users' code. It prints to standard error, and leads a process group."""
        ours, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        handles = theirs.fileno(), self._log.fileno()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _CHILD, *map(str, handles), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=2 if is_worker else None,
                process_group=0 if is_worker else None,
                pass_fds=handles,
            )
        self._pipe, self._setup = Connection(ours.detach()), setup
        self.is_busy, self._is_worker = False, is_worker

    def call(self, arguments: tuple[Any, ...]) -> Iterator[Any]:
        """What its handler yields for these arguments. Raises `Died` if it ends meanwhile."""
        if self._setup:
            try:
                list(self._exchange(self._setup))
            except Died as death:
                raise RunError(f"starting a decoder {death.how}, before any video") from None
            except Exception:
                self.is_busy = True  # It has ended.
                raise
            self._setup = b""
        return self._exchange(cloudpickle.dumps(arguments))

    def kill(self) -> None:
        """Ends it, and whatever a worker has started."""
        with suppress(ProcessLookupError, PermissionError):
            if self._is_worker:
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self._pipe.close()
        self._log.close()

    def _exchange(self, request: bytes) -> Iterator[Any]:
        self.is_busy = True
        monitor = RssMonitor(self._process.pid)
        with suppress(OSError):
            self._pipe.send_bytes(request)
        while True:
            try:
                while not self._pipe.poll(_POLL_SECONDS):
                    if self._process.poll() is not None and not self._pipe.poll():
                        raise EOFError  # A process that it forked still has the pipe open.
                    if monitor.is_exhausting_memory():
                        raise Died("ran out of memory")
                kind, value = _receive(self._pipe)
            except (EOFError, OSError):
                raise self._death() from None
            if kind == _ITEM:
                yield value
                continue
            self.is_busy = False
            if kind == _ERROR:
                raise pickle.loads(value)
            return

    def _death(self) -> Died:
        status = self._process.wait()
        if os.pread(self._log.fileno(), 7, 0) == b"Timeout":
            return Died("hung", hung=True)
        if status >= 0:
            return Died(f"ended the process with status {status}")
        name = signal.strsignal(-status) or "an unknown signal"
        hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
        return Died(f"ended the process with signal {-status} ({name}{hint})")


def serve(pipe_handle: int, log_handle: int) -> None:
    """A `Child`'s own side. It ends when its parent closes the pipe, or dies.

    Its setup is a pickle of a function that makes its handler, and of a hang timeout or None.
    """
    with suppress(OSError):  # If memory runs out, the kernel should kill this, not the actor.
        Path("/proc/self/oom_score_adj").write_text("1000")
    pipe = Connection(pipe_handle)
    with suppress(EOFError, ConnectionError, KeyboardInterrupt), open(log_handle, "wb") as log:
        try:
            make, hang_timeout = pickle.loads(pipe.recv_bytes())
            handler = make()
        except Exception as error:
            _send(pipe, _ERROR, pickled_error(error))
            return
        _send(pipe, _END, None)
        while True:
            arguments = pickle.loads(pipe.recv_bytes())
            try:
                items = handler(*arguments)
                for item in watchdog.watched(items, hang_timeout, log) if hang_timeout else items:
                    _send(pipe, _ITEM, item)
            except MemoryError:
                failure = VideoError("crashed", "decoding it ran out of memory")
                _send(pipe, _ERROR, pickled_error(failure))
            except Exception as error:
                _send(pipe, _ERROR, pickled_error(error))
            else:
                _send(pipe, _END, None)


def _send(pipe: Connection, kind: int, value: object) -> None:
    """Sends a pickle, and then its large buffers as they are. That spares pixels three copies."""
    large: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if not (is_small := buffer.raw().nbytes < _LARGE_BYTES):
            large.append(buffer.raw())
        return is_small

    data = cloudpickle.dumps(value, buffer_callback=stays_inside)
    pipe.send((kind, data, [len(each) for each in large]))
    for rest in large:
        while rest:
            rest = rest[os.write(pipe.fileno(), rest) :]


def _receive(pipe: Connection) -> tuple[int, Any]:
    """The kind and the value that `_send` sent. Raises `EOFError` if its process has ended."""
    kind, data, sizes = pipe.recv()
    large = [pa.allocate_buffer(size) for size in sizes]  # Its pool spares the page faults.
    for buffer in large:
        rest = memoryview(buffer)
        while rest:
            if not (count := os.readv(pipe.fileno(), [rest])):
                raise EOFError
            rest = rest[count:]
    return kind, pickle.loads(data, buffers=large)


def pickled_error(error: Exception) -> bytes:
    """Keeps the traceback of a user's exception as a note, and survives one that won't unpickle."""
    blame = blame_of(error)
    text = blame.traceback if blame else "".join(traceback.format_exception(error))
    if not (isinstance(error, RaydecodeError) or text in "".join(getattr(error, "__notes__", []))):
        error.add_note(f"It was raised in a worker:\n{text}")
    with suppress(Exception):
        data: bytes = cloudpickle.dumps(error)
        if blame_of(pickle.loads(data)) == blame:
            return data
    stand_in = RuntimeError(f"{type(error).__name__}: {error}")
    vars(stand_in).update(__notes__=getattr(error, "__notes__", []), raydecode_blame=blame)
    return pickle.dumps(stand_in)


class RssMonitor:
    """Watches how a process's resident memory grows from now on."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._before = self._resident()

    def is_exhausting_memory(self) -> bool:
        return self._resident() - self._before > _GROWTH_BYTES and _free_fraction() < _RESERVE

    def _resident(self) -> int:
        try:
            return int(psutil.Process(self._pid).memory_info().rss)
        except psutil.Error:
            return 0


def _free_fraction() -> float:
    machine = psutil.virtual_memory()
    free = float(machine.available / machine.total)
    with suppress(OSError, ValueError, KeyError):
        limit = int((_CGROUP / "memory.max").read_text())
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        free = min(free, 1 - (int(used["anon"]) + int(used["shmem"])) / limit)
    return free
