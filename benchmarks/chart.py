"""A chart of saved results: ``python -m benchmarks.chart CHART.svg RESULTS.json...``."""

from dataclasses import dataclass
from pathlib import Path

import click

from benchmarks.report import Report
from benchmarks.results import Ratio
from benchmarks.selection import matches, split_names


@dataclass(frozen=True)
class Bar:
    label: str
    ratio: Ratio


def bars_of(report: Report, only: list[str]) -> list[Bar]:
    """Each case's first figure, against each contender that isn't raydecode in another form."""
    bars = []
    for result in report.results:
        figure = next(iter(result.runs[result.ours]))
        for name, figures in result.runs.items():
            is_peer = not name.startswith(("raydecode", "floor")) and figure in figures
            is_peer &= result.ours == "raydecode"
            if is_peer and matches(result.case, only) and (ratio := result.ratio(name, figure)):
                pixels = "not exact" if result.case.startswith(("proxy-", "fast-")) else "exact"
                bars.append(Bar(f"{result.case} ({pixels}): {name}", ratio))
    return bars


def draw(bars: list[Bar], caption: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.3 + 0.3 * len(bars)), layout="constrained")
    axes = figure.add_subplot()
    for place, bar in enumerate(bars):
        ratio = bar.ratio
        # On a scale of ratios, bars grow from 1: to the right if we win, to the left if we lose.
        color = "#2a6fb0" if ratio.median >= 1 else "#c8642b"
        axes.barh(place, ratio.median - 1, left=1, height=0.65, color=color)
        axes.plot([ratio.low, ratio.high], [place, place], color="#222222", linewidth=1)
        at = max(ratio.high, ratio.median, 1) * 1.04
        axes.text(at, place, f"{ratio.median:.2f}\N{MULTIPLICATION SIGN}", va="center")
    low = min(0.9, *(bar.ratio.low * 0.9 for bar in bars))
    high = 1.35 * max(1.5, *(bar.ratio.high for bar in bars))
    ticks = [tick for tick in (0.1, 0.2, 0.5, 1, 1.5, 2, 3, 5, 10, 20, 50) if low < tick < high]
    axes.set(xscale="log", xlim=(low, high), ylim=(len(bars) - 0.4, -0.6))
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_yticks(range(len(bars)), [bar.label for bar in bars])
    axes.minorticks_off()
    axes.axvline(1, color="#222222", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    axes.set_title("raydecode's speed over each peer's: median and range", loc="left")
    axes.set_xlabel(caption, fontsize=8)
    figure.savefig(path, dpi=130)


@click.command()
@click.argument("chart", type=click.Path(dir_okay=False, path_type=Path))
@click.argument("results", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--only", metavar="NAMES", multiple=True, callback=split_names, help="Cases to show.")
def main(chart: Path, results: tuple[Path, ...], only: list[str]) -> None:
    """Draw RESULTS, files that --json wrote, as CHART, a .png or .svg file."""
    report = Report.load(results)
    if not (bars := bars_of(report, only)):
        raise click.ClickException("none of these cases has a peer to compare with")
    draw(bars, report.hardware, chart)


if __name__ == "__main__":
    main()
