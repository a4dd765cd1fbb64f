"""Results as Markdown and as JSON. ``python -m benchmarks.report FILE...`` prints saved ones."""

import json
import statistics
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.results import Result


@dataclass(frozen=True)
class Report:
    commands: list[str]
    footage: str
    hardware: str
    versions: dict[str, str]
    checks: str
    results: list[Result]

    @classmethod
    def load(cls, files: Sequence[Path]) -> "Report":
        """Several runs as one. Where they share a case, the last counts."""
        saved = [json.loads(file.read_text()) for file in files]
        results = {entry["case"]: Result(**entry) for run in saved for entry in run["results"]}
        commands = [command for run in saved for command in run["commands"]]
        return cls(**saved[-1] | {"commands": commands, "results": list(results.values())})

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"

    def to_markdown(self) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return "\n".join(
            [
                "| Case | Figure | Contender | Runs | Median | Range | Ratio | Ratio's range |",
                "|---|---|---|--:|--:|--:|--:|--:|",
                *(f"| {' | '.join(row)} |" for result in self.results for row in _rows(result)),
                "",
                "A ratio is a contender's median over that of the case's first: above 1, the first "
                "is better.",
                self.checks,
                "",
                *(f"- `{result.case}`: {result.title}. {result.job}." for result in self.results),
                *(f"- Command: `{command}`" for command in self.commands),
                f"- Footage: {self.footage}",
                f"- Hardware: {self.hardware}",
                f"- Versions: {versions}",
            ]
        )


def _rows(result: Result) -> Iterator[list[str]]:
    case = result.case
    for figure in dict.fromkeys(name for figures in result.runs.values() for name in figures):
        heading = figure
        for contender, figures in result.runs.items():
            if runs := figures.get(figure):
                ratio = result.ratio(contender, figure)
                yield [
                    case,
                    heading,
                    contender,
                    str(len(runs)),
                    number(statistics.median(runs)),
                    f"{number(min(runs))} to {number(max(runs))}",
                    f"{ratio.median:.2f}" if ratio else "",
                    f"{ratio.low:.2f} to {ratio.high:.2f}" if ratio else "",
                ]
                case = heading = ""


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


if __name__ == "__main__":
    print(Report.load([Path(name) for name in sys.argv[1:]]).to_markdown())
