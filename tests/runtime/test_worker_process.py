"""What `prepare_process` does to a process, seen from a fresh one."""

import subprocess
import sys

import pytest

READ = """
import sys
import psutil
import raydecode as rd
from raydecode.options.models import JobOptions
from raydecode.runtime.worker import prepare_process

prepare_process(JobOptions(size=32, backend="torchcodec"))
reader = rd.FrameReader(size=32, backend="torchcodec")
reader.probe(sys.argv[1])
before = psutil.Process().num_threads()
reader.get_frames_at(sys.argv[1], [0])
print(psutil.Process().num_threads() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems start threads of their own.")
def test_converting_starts_no_threads_at_a_width_that_needs_a_filter_graph(tmp_path):
    video = tmp_path / "a.mp4"
    make = ["ffmpeg", "-v", "error", "-f", "lavfi", "-i", "testsrc=size=70x50", "-frames:v", "2"]
    subprocess.run([*make, "-pix_fmt", "yuv420p", video], check=True)
    done = subprocess.run([sys.executable, "-c", READ, video], capture_output=True, text=True)
    assert done.stdout.split() == ["0"], done.stderr
