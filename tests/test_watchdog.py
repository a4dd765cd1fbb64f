"""The watchdog ends a process that hangs, and no other. Each case runs in a process of its own."""

import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import ctypes, os, threading, time
from concurrent.futures import ThreadPoolExecutor
from raydecode import watchdog

TIMEOUT, LONG = 1.0, 2.5
prefetch = ThreadPoolExecutor().submit

def start_waiting_for_storage():
    began = threading.Event()
    def wait():
        with watchdog.excused():
            began.set()
            time.sleep(3600)
    threading.Thread(target=wait, daemon=True).start()
    began.wait()

def exit_code_of_fork(child):
    if not (pid := os.fork()):
        ctypes.CDLL(None).alarm(30)  # A child that deadlocks must not outlive the test.
        child()
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
"""


def run(script, *arguments):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=45)


def assert_survives(script, *arguments):
    done = run(script, *arguments)
    assert done.returncode == 0, done.stderr


def assert_is_ended(script):
    done = run(script)
    assert (done.returncode, done.stderr[:7]) == (1, "Timeout"), done.stderr


def test_a_slow_prefetch_that_began_before_the_watch_is_no_hang(web):
    web.proxy.delay(2.5)
    script = """
        import sys
        from tests.support.servers import Proxy
        from raydecode.stats import Stats
        from raydecode.storage import VideoRef, Storage

        source = prefetch(Storage().open, VideoRef(sys.argv[1]), Stats())
        while not Proxy(sys.argv[2]).traffic().requests:
            time.sleep(0.01)
        with watchdog.watching(TIMEOUT):
            assert source.result().read(0, 7) == b"content"
    """
    assert_survives(script, web.put("a.bin", b"content"), web.proxy.url)


def test_a_wait_is_excused_across_watches():
    assert_survives("""
        with watchdog.watching(TIMEOUT):
            start_waiting_for_storage()
        with watchdog.watching(TIMEOUT):
            time.sleep(LONG)
    """)


def test_a_prefetch_that_hangs_after_its_wait_is_caught():
    assert_is_ended("""
        def open_video():
            with watchdog.excused():
                time.sleep(0.5)
            time.sleep(3600)

        video = prefetch(open_video)
        with watchdog.watching(TIMEOUT):
            video.result()
    """)


def test_a_hang_that_holds_the_gil_is_caught_during_another_threads_wait():
    assert_is_ended("""
        with watchdog.watching(TIMEOUT):
            start_waiting_for_storage()
            prefetch(ctypes.PyDLL(None).sleep, 3600).result()
    """)


def test_the_end_of_one_watch_leaves_another_running():
    assert_is_ended("""
        with watchdog.watching(TIMEOUT):
            prefetch(list, watchdog.watched(iter("ab"), TIMEOUT)).result()
            time.sleep(3600)
    """)


def test_a_forked_child_is_not_excused_by_its_parents_waits():
    assert_survives("""
        def hang():
            with watchdog.watching(TIMEOUT):
                time.sleep(3600)

        with watchdog.watching(3600):
            start_waiting_for_storage()
            assert exit_code_of_fork(hang) == 1
    """)


@pytest.mark.parametrize("watch", ["watchdog.watching(3600)", "contextlib.nullcontext()"])
def test_a_fork_amid_other_threads_requests_deadlocks_nothing(watch):
    assert_survives(f"""
        import contextlib, sys

        def request():
            with watchdog.excused():
                watchdog.beat()

        def requests():
            while True:
                request()

        def child():
            request()
            with watchdog.watching(3600):
                request()

        sys.setswitchinterval(1e-5)
        with {watch}:
            threading.Thread(target=requests, daemon=True).start()
            for _ in range(100):
                assert exit_code_of_fork(child) == 0
    """)


def test_the_parent_is_still_watched_after_a_fork():
    assert_is_ended("""
        with watchdog.watching(TIMEOUT):
            exit_code_of_fork(lambda: None)
            time.sleep(3600)
    """)
