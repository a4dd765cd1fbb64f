from dataclasses import replace

import pytest

from benchmarks.case import Case, Contender, calibrate, measure
from benchmarks.errors import BenchmarkError, FramesDiffer
from benchmarks.plan import select

OURS = Contender("raydecode", lambda size: 1.0)
PEER = Contender("peer", lambda size: 2.0)
CASE = Case("core-h264", "some work", OURS, (PEER,), describe=str, seconds=1)


@pytest.mark.parametrize(("seconds", "size"), [(5, 1), (13, 2), (60, 25)])
def test_calibration_allows_for_start_up(seconds: float, size: int) -> None:
    assert calibrate(lambda copies: 10 + 2 * copies, seconds) == size


def test_contenders_take_turns_on_jobs_of_one_size() -> None:
    runs: list[tuple[str, int]] = []

    def contender(name: str) -> Contender:
        def run(size: int) -> float:
            runs.append((name, size))
            return len(runs)

        return Contender(name, run)

    result = measure(
        replace(CASE, ours=contender("a"), others=(contender("b"),)), size=7, repeats=2
    )

    assert runs == [("a", 7), ("b", 7), ("b", 7), ("a", 7)]
    assert (result.ours.seconds, result.others[0].seconds) == ((1, 4), (2, 3))


def test_wrong_frames_end_the_case_and_name_the_contender() -> None:
    def run(size: int) -> float:
        raise FramesDiffer("frame 3 differs")

    with pytest.raises(FramesDiffer, match="core-h264: wrong frames from peer: frame 3"):
        measure(replace(CASE, others=(Contender("peer", run),)), size=1, repeats=1)


def test_cases_are_chosen_by_pattern_and_peers_left_out_by_name() -> None:
    (chosen,) = select([CASE, replace(CASE, name="dense")], only=["core-*"], skip=["peer"])
    assert (chosen.name, chosen.others) == ("core-h264", ())


def test_a_mistyped_name_is_refused_with_the_real_ones() -> None:
    with pytest.raises(BenchmarkError, match="the cases are core-h264"):
        select([CASE], only=["h264"], skip=[])
    with pytest.raises(BenchmarkError, match="the peers are peer"):
        select([CASE], only=[], skip=["pier"])


def test_a_peer_that_is_not_installed_is_refused_unless_skipped() -> None:
    case = replace(CASE, others=(replace(PEER, needs="no_such_package"),))
    with pytest.raises(BenchmarkError, match="--skip peer"):
        select([case], only=[], skip=[])
    assert select([case], only=[], skip=["peer"])
