import json

from benchmarks.report import Report
from benchmarks.results import Result, Timing

OURS = Timing("raydecode", (2.0, 10.0, 4.0))
PEER = Timing("peer", (8.0, 5.0, 6.0))


def test_a_ratio_is_the_peers_median_over_ours() -> None:
    assert PEER.ratio(OURS) == 1.5


def test_a_ratios_range_pairs_the_runs_of_one_repeat() -> None:
    assert PEER.ratio_range(OURS) == (0.5, 4.0)


def test_the_table_and_the_json_give_the_same_figures() -> None:
    result = Result("sparse", "some work", "2 videos", 1, OURS, (PEER,))
    report = Report("command", "footage", "hardware", {}, "checks", [result])

    assert "| peer | 6.00 s | 5.00 to 8.00 s | 1.50 | 0.50 to 4.00 |" in report.to_markdown()
    (peer,) = json.loads(report.to_json())["results"][0]["others"]
    assert (peer["median"], peer["ratio"], peer["ratio_range"]) == (6.0, 1.5, [0.5, 4.0])
