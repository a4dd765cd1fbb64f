"""Results as a Markdown table and as JSON."""

import json
from dataclasses import asdict, dataclass

from benchmarks.results import Result, Timing


@dataclass(frozen=True)
class Report:
    command: str
    footage: str
    hardware: str
    versions: dict[str, str]
    checks: str
    results: list[Result]

    def to_markdown(self) -> str:
        lines = [
            "| Case | Contender | Median | Fastest to slowest | Ratio | Ratio's range |",
            "|---|---|--:|--:|--:|--:|",
        ]
        for result in self.results:
            lines.append(f"| {result.case} | {_time_cells(result.ours)} | | |")
            for other in result.others:
                low, high = other.ratio_range(result.ours)
                ratio = f"{other.ratio(result.ours):.2f} | {low:.2f} to {high:.2f}"
                lines.append(f"| | {_time_cells(other)} | {ratio} |")
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return "\n".join(
            [
                *lines,
                "",
                "A ratio is a contender's median time over raydecode's: above 1, raydecode wins.",
                self.checks,
                "",
                *(
                    f"- `{result.case}`: {result.title}. {result.job}. "
                    f"Runs of each: {len(result.ours.seconds)}."
                    for result in self.results
                ),
                f"- Command: `{self.command}`",
                f"- Footage: {self.footage}",
                f"- Hardware: {self.hardware}",
                f"- Versions: {versions}",
            ]
        )

    def to_json(self) -> str:
        report = asdict(self)
        for result, entry in zip(self.results, report["results"], strict=True):
            entry["ours"]["median"] = result.ours.median
            for other, timing in zip(result.others, entry["others"], strict=True):
                timing["median"] = other.median
                timing["ratio"] = other.ratio(result.ours)
                timing["ratio_range"] = other.ratio_range(result.ours)
        return json.dumps(report, indent=2) + "\n"


def _time_cells(timing: Timing) -> str:
    spread = f"{min(timing.seconds):.2f} to {max(timing.seconds):.2f} s"
    return f"{timing.contender} | {timing.median:.2f} s | {spread}"
