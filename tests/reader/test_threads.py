import threading

import pytest

import raydecode as rd
from raydecode.options.models import JobOptions
from raydecode.video.decode import threads
from tests.support import awkward
from tests.video.engine import BACKENDS


@pytest.fixture
def decoding_threads(monkeypatch):
    """The names of the threads that have decoded a run."""
    names = set()

    def decode_run(*arguments, original=threads.decode_run):
        names.add(threading.current_thread().name)
        return original(*arguments)

    monkeypatch.setattr(threads, "decode_run", decode_run)
    return names


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", [entry.name for entry in awkward.VIDEOS])
def test_threads_give_the_same_pixels_and_errors(awkward_videos, name, backend):
    options = {"on_error": "keep", "backend": backend, "size": (48, 80), "sample": "every:3"}
    found, right = (
        rd.FrameReader(num_threads=count, **options).read([awkward_videos / name])
        for count in (3, 1)
    )
    assert found.equals(right)


def test_a_videos_runs_are_shared_and_counted_once(long_video, decoding_threads):
    several, one = (rd.FrameReader(num_threads=n, sample="uniform:64") for n in (2, 1))
    assert several.read([long_video]).equals(one.read([long_video]))
    assert len(decoding_threads) == 2
    assert several.stats.packets == one.stats.packets


def test_a_run_that_would_not_fit_is_decoded_as_it_is_consumed(
    plain, decoding_threads, monkeypatch
):
    monkeypatch.setattr(threads, "AHEAD_BYTES", 1 << 20)
    assert len(rd.FrameReader(num_threads=2).read([plain])) == 100
    assert not decoding_threads


def test_an_error_leaves_no_thread_behind(long_video):
    with pytest.raises(rd.VideoError, match="has no crop"):
        rd.FrameReader(num_threads=2, crop=200).read([long_video])
    assert not [each for each in threading.enumerate() if "raydecode-decode" in each.name]


def test_an_actor_uses_the_cpus_that_it_reserves():
    counts = [JobOptions(cpus_per_actor=cpus).threads for cpus in (None, 0.25, 4)]
    assert counts == [1, 1, 4]
    assert JobOptions(cpus_per_actor=4, num_threads=2).threads == 2
