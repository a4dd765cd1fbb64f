import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_command_times_a_case_on_a_folder_of_footage(awkward_videos, tmp_path):
    (tmp_path / "footage").mkdir()
    shutil.copy(awkward_videos / "h264_moov_first.mp4", tmp_path / "footage")
    options = "--only core-* --skip decord --repeats 2 --seconds 0.02"
    paths = ["--footage", tmp_path / "footage", "--json", tmp_path / "results.json"]
    finished = subprocess.run(
        [sys.executable, "-m", "benchmarks", *options.split(), *paths],
        cwd=ROOT,
        env=os.environ | {"RAYDECODE_BENCHMARK_CACHE": str(tmp_path / "cache")},
        capture_output=True,
        text=True,
    )

    assert finished.returncode == 0, finished.stderr
    assert "| core-h264 | seconds | raydecode | 2 |" in finished.stdout
    (result,) = json.loads((tmp_path / "results.json").read_text())["results"]
    assert list(result["runs"]) == ["raydecode", "torchcodec", "floor", "raydecode_tolerance"]
