import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from subprocess import PIPE

import pytest

from benchmarks.case import Case, Contender, measure
from benchmarks.errors import BenchmarkError, FramesDiffer
from benchmarks.launch import launch
from benchmarks.memory import PeakMemory
from benchmarks.selection import select

OURS = Contender("raydecode", lambda work: {"seconds": 1.0})
PEER = Contender("peer", lambda work: {"seconds": 2.0})
CASE = Case("core-h264", "some work", lambda: nullcontext("7 videos"), (OURS, PEER))


def test_contenders_take_turns_on_the_same_work_and_a_slow_one_runs_once():
    order = []

    def contender(name, **how):
        def run(work):
            assert work == "7 videos"
            order.append(name)
            return {"seconds": len(order)}

        return Contender(name, run, **how)

    contenders = contender("a"), contender("b"), contender("c", once=True)
    result = measure(replace(CASE, contenders=contenders), repeats=2)

    assert order == ["a", "b", "c", "b", "a"]
    assert [runs["seconds"] for runs in result.runs.values()] == [[1, 5], [2, 4], [3]]


def test_a_run_of_several_turns_alternates_and_adds_up_its_seconds():
    order = []

    def contender(name):
        def run(work):
            order.append(name)
            return {"seconds": len(order), "% of something": 10 * len(order)}

        return Contender(name, run)

    case = replace(CASE, contenders=(contender("a"), contender("b")), turns=3)
    result = measure(case, repeats=1)

    assert order == ["a", "b", "b", "a", "a", "b"]
    assert result.runs["b"] == {"seconds": [2 + 3 + 6], "% of something": [110 / 3]}


def test_wrong_frames_end_the_case_and_name_the_contender():
    def run(work):
        raise FramesDiffer("frame 3 differs")

    with pytest.raises(FramesDiffer, match="wrong frames from peer: frame 3"):
        measure(replace(CASE, contenders=(OURS, Contender("peer", run))), repeats=1)


def test_cases_are_chosen_by_pattern_and_peers_left_out_by_name():
    (chosen,) = select([CASE, replace(CASE, name="dense")], only=["core-*"], skip=["peer"])
    assert (chosen.name, chosen.contenders) == ("core-h264", (OURS,))


def test_a_mistyped_name_is_refused_with_the_real_ones():
    with pytest.raises(BenchmarkError, match="the cases are core-h264"):
        select([CASE], only=["h264"], skip=[])
    with pytest.raises(BenchmarkError, match="the peers are peer"):
        select([CASE], only=[], skip=["pier"])


def test_a_peer_that_is_not_installed_is_refused_unless_skipped():
    case = replace(CASE, contenders=(OURS, replace(PEER, needs="no_such_package")))
    with pytest.raises(BenchmarkError, match="--skip peer"):
        select([case], only=[], skip=[])
    assert select([case], only=[], skip=["peer"])


def test_a_contender_that_fails_is_not_timed():
    with pytest.raises(BenchmarkError, match="No module named no_such_module"):
        launch(["no_such_module"])


def test_a_peak_of_memory_is_seen_after_it_has_passed():
    script = "len(b'x' * 200_000_000); print(flush=True); input()"
    memory = PeakMemory()
    with subprocess.Popen([sys.executable, "-c", script], stdin=PIPE, stdout=PIPE) as process:
        process.stdout.readline()
        memory.look(process.pid)
        process.communicate(b"\n")
    assert 200 < memory.driver < 300
