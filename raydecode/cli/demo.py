"""``raydecode demo``: makes a few videos, extracts frames from them, and draws those."""

from raydecode.cli.display import run_shown
from raydecode.jobs.extract import Extraction
from raydecode.jobs.preview import draw_preview
from raydecode.options.models import ExtractOptions, JobOptions
from raydecode.sampling import Uniform
from raydecode.stats import Report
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
    report = run_shown(Extraction, videos, f"{folder.location}/frames", options, not quiet)
    sheet = f"{folder.location}/sheet.png"
    draw_preview(report.output, sheet, JobOptions(), report.samples)
    return report, sheet
