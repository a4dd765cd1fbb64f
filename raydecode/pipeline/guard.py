"""Runs one video at a time in a child process, so that a crash or a hang names its video."""

from __future__ import annotations

import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Self

import cloudpickle

from raydecode import watchdog
from raydecode.errors import RaydecodeError, RunError, VideoError
from raydecode.pipeline import memory

CRASH_ATTEMPTS = 2
"""One death may be someone else's doing."""
_POLL_SECONDS = 0.02
_ITEM, _END, _ERROR = range(3)
_CHILD = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from raydecode.pipeline.guard import serve; serve(*map(int, sys.argv[1:3]))"
)

Handler = Callable[..., Iterator[Any]]


class Isolated:
    """Calls a generator function, which ``make`` builds in the child.

    It must yield the same items every time: after a crash, those already passed on are skipped.
    """

    def __init__(self, make: Callable[[], Handler], hang_timeout: float) -> None:
        self._setup = cloudpickle.dumps((make, hang_timeout))
        self._hang_timeout = hang_timeout
        self._child: _Child | None = None

    def __call__(self, *arguments: Any) -> Iterator[Any]:
        done = 0
        for attempt in range(1, CRASH_ATTEMPTS + 1):
            child = self._child = self._child or _Child(self._setup)
            try:
                for number, item in enumerate(child.call(arguments)):
                    if number == done:
                        done += 1
                        yield item
                return
            except _Died as death:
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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


class _Died(Exception):
    def __init__(self, how: str, hung: bool = False) -> None:
        self.how = how
        self.hung = hung


class _Child:
    def __init__(self, setup: bytes) -> None:
        ours, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        handles = theirs.fileno(), self._log.fileno()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _CHILD, *map(str, handles), *sys.path],
                stdin=subprocess.DEVNULL,
                pass_fds=handles,
            )
        self._pipe = Connection(ours.detach())
        self.is_busy = False
        try:
            list(self._exchange(setup))
        except BaseException as error:
            self.close()
            if isinstance(error, _Died):
                raise RunError(f"starting a decoder {error.how}, before any video") from None
            raise

    def call(self, arguments: tuple[Any, ...]) -> Iterator[Any]:
        return self._exchange(cloudpickle.dumps(arguments))

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()
        self._log.close()

    def _exchange(self, request: bytes) -> Iterator[Any]:
        self.is_busy = True
        monitor = memory.RssMonitor(self._process.pid)
        with suppress(OSError):
            self._pipe.send_bytes(request)
        while True:
            try:
                while not self._pipe.poll(_POLL_SECONDS):
                    if monitor.is_exhausting_memory():
                        raise _Died("ran out of memory")
                kind, value = pickle.loads(self._pipe.recv_bytes())
            except (EOFError, OSError):
                raise self._death() from None
            if kind == _ITEM:
                yield value
                continue
            self.is_busy = False
            if kind == _ERROR:
                raise value
            return

    def _death(self) -> _Died:
        status = self._process.wait()
        if os.pread(self._log.fileno(), 7, 0) == b"Timeout":
            return _Died("hung", hung=True)
        if status >= 0:
            return _Died(f"ended the process with status {status}")
        name = signal.strsignal(-status) or "an unknown signal"
        hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
        return _Died(f"ended the process with signal {-status} ({name}{hint})")


def serve(pipe_handle: int, log_handle: int) -> None:
    """The child. It ends when its parent closes the pipe, or dies."""
    memory.volunteer_for_the_oom_killer()
    pipe = Connection(pipe_handle)
    with suppress(EOFError, ConnectionError, KeyboardInterrupt), open(log_handle, "wb") as log:
        try:
            make, hang_timeout = pickle.loads(pipe.recv_bytes())
            handler = make()
        except Exception as error:
            _send_error(pipe, error)
            return
        pipe.send((_END, None))
        while True:
            arguments = pickle.loads(pipe.recv_bytes())
            try:
                for item in watchdog.watched(handler(*arguments), hang_timeout, log):
                    pipe.send_bytes(cloudpickle.dumps((_ITEM, item)))
            except MemoryError:
                pipe.send((_ERROR, VideoError("crashed", "decoding it ran out of memory")))
            except Exception as error:
                _send_error(pipe, error)
            else:
                pipe.send((_END, None))


def _send_error(pipe: Connection, error: Exception) -> None:
    if not isinstance(error, RaydecodeError):
        error.add_note("".join(traceback.format_exception(error)))
    try:
        message = cloudpickle.dumps((_ERROR, error))
        pickle.loads(message)
    except Exception:
        message = pickle.dumps((_ERROR, RuntimeError("".join(traceback.format_exception(error)))))
    pipe.send_bytes(message)
