"""``raydecode demo``."""

from __future__ import annotations

from raydecode.cli.display import showing_progress
from raydecode.cli.preview import draw_preview
from raydecode.options import ExtractOptions, JobOptions
from raydecode.pipeline.extract import run_extraction
from raydecode.pipeline.report import Report
from raydecode.sampling import Uniform
from raydecode.storage.folder import Folder
from raydecode.video import synthetic

_FRAMES_EACH = 6


def run_demo(location: str, *, quiet: bool) -> tuple[Report, str]:
    """Gives the extraction's report and the contact sheet's path."""
    folder = Folder(location, None)
    videos = []
    with folder.claimed():
        for number, (codec, encoder) in enumerate(synthetic.ENCODERS.items()):
            video = synthetic.encoded(encoder, 60 + 30 * number, (360, 640), hue=0.6 - number / 5)
            folder.write(f"videos/{codec}.mp4", video)
            videos.append(f"{folder.location}/videos/{codec}.mp4")
    options = ExtractOptions(sample=Uniform(_FRAMES_EACH), size=(180, 320), overwrite=True)
    with showing_progress() as watch:
        report = run_extraction(videos, f"{folder.location}/frames", options, watch, quiet=quiet)
    sheet = f"{folder.location}/sheet.png"
    draw_preview(report.output, sheet, JobOptions(), report.samples)
    return report, sheet
