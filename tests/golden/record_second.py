"""Records ``tests/data/golden/second``: python -m tests.golden.record_second

Only ever run this on a checkout of ec93f48, the second release, with ``tests/golden`` copied into
it. It runs the ``write_*`` functions below, and then the tests, whose values it stores.
"""

import json
import shutil
import sys

import pytest

import raydecode as rd
from tests.golden import second_release as calls
from tests.golden.record import Recorder, Recording
from tests.golden.second_release import DATA
from tests.support import awkward
from tests.support.tables import collected


def make_video():
    """Two shots of a second each, with a tone."""
    if not (path := DATA / calls.CUT).exists():
        DATA.mkdir(exist_ok=True)
        shots = "testsrc2=s=96x64:d=1[a];smptebars=s=96x64:d=1[b];[a][b]concat"
        codecs = "-c:v libx264 -pix_fmt yuv420p -g 12 -c:a aac -b:a 16k"
        awkward.ffmpeg(f'-f lavfi -i "{shots}" -f lavfi -i sine=r=8000:d=2 {codecs}', path)


@pytest.mark.parametrize("name", calls.FOLDERS)
def write_folder(name, second_bucket, tmp_path):
    calls.extract(name, calls.FIRST_ROWS, tmp_path, second_bucket)
    calls.extract(name, calls.STORED_ROWS, tmp_path, second_bucket, append=True)
    _store(tmp_path, name)


def write_proxies(second_bucket, tmp_path):
    options = calls.at(second_bucket)
    rd.build_proxies([*calls.SDR, calls.HDR], tmp_path, size=64, num_actors=0, **options)
    _store(tmp_path, "proxies")


def write_resume_states(second_golden, second_bucket, ray_cluster):
    for name in calls.DATASETS:
        dataset = calls.dataset(name, second_bucket)
        whole, state = collected(dataset), rd.ResumeState(dataset)
        state.update(whole[: len(whole) // 2 + 1])
        (DATA / f"state of {name}.json").write_text(json.dumps(state.state_dict(), indent=1))
        left = calls.samples_in(whole[len(whole) // 2 + 1 :])
        second_golden.check(f"resuming/{name}", sorted(left))


def _store(folder, name):
    shutil.rmtree(DATA / name, ignore_errors=True)
    shutil.copytree(folder, DATA / name)


def main():
    make_video()
    Recorder.golden = Recording(DATA)
    files = [__file__, __file__.replace("record_second", "test_second_release")]
    status = pytest.main([*files, "-o", "python_functions=write_* test_*"], plugins=[Recorder()])
    if not status:
        Recorder.golden.save()
    return status


if __name__ == "__main__":
    sys.exit(main())
