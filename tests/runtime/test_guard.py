"""The child process that finds out which video kills a decoder."""

from contextlib import closing

import numpy as np
import pyarrow as pa
import pytest

import raydecode as rd
from raydecode.runtime import guard
from raydecode.runtime.guard import Isolated
from tests.support import sabotage


def handler():
    def count_then(action, *arguments):
        yield from (1, 2)
        action(*arguments)
        yield 3

    return count_then


@pytest.fixture
def guarded():
    with closing(Isolated(handler, hang_timeout=30)) as guarded:
        yield guarded


def test_large_and_small_arrays_and_tables_come_from_the_child_unchanged():
    pixels = np.random.default_rng(0).integers(256, size=(600, 500, 3), dtype=np.uint8)
    arrays = [pixels, pixels[0], pixels[:, ::-1], np.asfortranarray(pixels), pixels.astype("f4")]
    table = pa.table({"a": pixels.ravel()}).slice(7)
    with closing(Isolated(lambda: iter, hang_timeout=30)) as echo:
        found, same = echo([arrays, table])
    assert same.equals(table)
    for one, other in zip(found, arrays, strict=True):
        np.testing.assert_array_equal(one, other, strict=True)
        assert one.flags.writeable


def test_items_before_a_crash_come_once_and_the_next_video_works(guarded):
    items = []
    with pytest.raises(rd.VideoError, match=r"signal 6 \(Abort.*twice") as caught:
        items.extend(guarded(sabotage.die, sabotage.ABORTS))
    assert (items, caught.value.kind) == ([1, 2], "crashed")
    assert list(guarded(int)) == [1, 2, 3]


def test_one_death_from_outside_blames_no_video(guarded, tmp_path):
    killer = sabotage.KilledOnce(max, tmp_path, after=0)
    assert list(guarded(killer, 0, 0)) == [1, 2, 3]
    assert killer.has_struck


def test_a_child_that_eats_memory_is_stopped_before_the_machine_runs_out(guarded, monkeypatch):
    def eat():
        import time

        eaten = b"x" * (200 << 20)
        time.sleep(len(eaten))

    monkeypatch.setattr(guard, "_GROWTH_BYTES", 100 << 20)
    monkeypatch.setattr(guard, "_RESERVE", 1)
    with pytest.raises(rd.VideoError, match="ran out of memory"):
        list(guarded(eat))


def test_a_users_exception_passes_through_as_it_is(guarded):
    with pytest.raises(ValueError, match="invalid literal"):
        list(guarded(int, "x"))
