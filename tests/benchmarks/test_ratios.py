import pytest

from benchmarks.chart import bars_of
from benchmarks.report import Report
from benchmarks.results import Ratio, Result
from benchmarks.workload import steady_seconds

OURS, PEER = [2.0, 10.0, 4.0], [8.0, 5.0, 6.0]


def report(case, **runs):
    figures = {name: {"seconds": each} for name, each in {"raydecode": OURS, **runs}.items()}
    result = Result(case, "some work", "2 videos", figures)
    return Report([f"run {case}"], "footage", "hardware", {}, "checks", [result])


def test_a_ratio_is_of_the_medians_and_its_range_pairs_the_runs_of_one_repeat():
    assert Ratio.between(PEER, OURS) == Ratio(1.5, 0.5, 4.0)


def test_a_single_run_is_set_against_each_of_ours():
    assert Ratio.between([20.0], OURS) == Ratio(5.0, 2.0, 10.0)


def test_a_figure_lost_in_noise_gets_no_ratio():
    (result,) = report("sparse", peer=[1.0, -0.5, 1.0]).results
    assert result.ratio("peer", "seconds") is None


def test_start_up_is_taken_off_by_a_smaller_job():
    assert steady_seconds((10 + 0.5 * 100, 100), (10 + 0.5 * 4, 4)) == pytest.approx(0.5)


def test_saved_runs_make_one_table_in_which_the_latest_counts(tmp_path):
    runs = [report("sparse", peer=OURS), report("dense", peer=OURS), report("sparse", peer=PEER)]
    files = [tmp_path / f"{number}.json" for number in range(3)]
    for run, file in zip(runs, files, strict=True):
        file.write_text(run.to_json())

    merged = Report.load(files)
    assert merged.results == runs[2].results + runs[1].results
    assert "| peer | 3 | 6 | 5 to 8 | 1.50 | 0.50 to 4.00 |" in merged.to_markdown()


def test_the_chart_shows_peers_and_not_raydecodes_other_forms():
    bars = bars_of(report("sparse", peer=PEER, floor=PEER, raydecode_jpeg=PEER), only=[])
    assert [(bar.label, bar.ratio.median) for bar in bars] == [("sparse (exact): peer", 1.5)]
