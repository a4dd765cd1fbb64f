"""One source, used from several threads and on both sides of a fork."""

import gc
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

from raydecode.stats import take_counts
from raydecode.storage.source import read_ranges

SCATTERED = [(at, at + 5000) for at in range(200_000, 5_000_000, 600_000)]


def test_threads_share_a_source(server, opened, large, stats):
    source = opened(server.put("a.bin", large))

    def read(shift):
        wanted = [(start + shift, stop + shift) for start, stop in SCATTERED]
        return list(read_ranges(source, wanted)) == [large[slice(*span)] for span in wanted]

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(read, range(4)))
    assert stats.bytes_read == server.proxy.traffic().bytes


def test_a_fork_spoils_neither_the_child_nor_the_parent(server, opened, large, stats):
    url = server.put("a.bin", large)
    source, expected = opened(url), [large[slice(*span)] for span in SCATTERED]
    assert list(read_ranges(source, SCATTERED)) == expected
    server.proxy.delay(0.1)
    in_flight = read_ranges(source, SCATTERED)

    def child():
        assert list(in_flight) == expected
        assert list(read_ranges(opened(url), SCATTERED)) == expected
        gc.collect()  # Would close any of the parent's connections that were let go of.

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    assert list(in_flight) == expected
    take_counts(stats)
    assert list(read_ranges(source, SCATTERED)) == expected
    assert stats.requests == len(SCATTERED)
