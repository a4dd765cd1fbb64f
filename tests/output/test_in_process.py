"""``num_actors=0``: the same jobs in the caller's process."""

import json
import re
import shutil
import subprocess
import sys
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydecode as rd
from raydecode.runtime import buckets
from tests.support.tables import in_order

OPTIONS = {"sample": rd.Every(2), "crop": 16, "backend": "pyav", "on_error": "keep"}


def contents(out):
    """All that a folder holds, but for the run's random ID, its digests and its actors."""

    def plain(text):
        return re.sub(r"\b([0-9a-f]{8}|[0-9a-f]{12}|[0-9a-f]{32})\b|.num_actors.: \d", "", text)

    def read(path):
        if path.suffix != ".parquet":
            return plain(path.read_text())
        table = pq.read_table(path)
        if path.parent.name == "_written":
            return sorted(map(plain, table["name"].to_pylist()))
        if path.parent.name != "_plan":
            return table
        units = table.to_pylist()
        return [unit | {"rows": pa.ipc.open_stream(unit["rows"]).read_all()} for unit in units]

    files = [path for path in out.rglob("*") if path.is_file()]
    named = [(plain(str(path.relative_to(out))), read(path)) for path in files]
    return sorted(named, key=lambda pair: (pair[0], str(pair[1])))


def test_the_folder_is_the_same_as_on_ray_and_either_resumes_the_other(
    copies, long_video, tmp_path, ray_cluster, monkeypatch
):
    monkeypatch.setattr(buckets, "BUCKET_ROWS", 4)
    uris = [*copies(5), long_video, "missing.mp4"]
    here, on_ray = tmp_path / "here", tmp_path / "ray"
    whole = rd.extract(uris, here, num_actors=0, **OPTIONS)
    assert rd.extract(uris, on_ray, num_actors=1, **OPTIONS).units == whole.units
    assert len(list(here.glob("_plan/*"))) == 2
    assert contents(here) == contents(on_ray)

    expected = in_order(pq.read_table(here))
    for out, actors in ((here, 1), (on_ray, 0)):
        for receipt in sorted(out.glob("_done/*"))[::2]:
            receipt.unlink()
        (out / "_run.json").write_text(
            json.dumps(json.loads((out / "_run.json").read_text()) | {"complete": False})
        )
        report = rd.extract(uris, out, num_actors=actors, **OPTIONS)
        assert report.units_run == (whole.units + 1) // 2
        assert in_order(pq.read_table(out)) == expected


def test_it_leaves_ray_and_the_callers_process_alone(long_video, tmp_path):
    script = f"""
import gc, os, sys, psutil, raydecode as rd
def here(timeline, rng):
    assert (os.getpid(), psutil.Process().children()) == (pid, [])
    return range(0, timeline.num_frames, 10)
pid, before = os.getpid(), dict(os.environ)
rd.build_index([{long_video!r}], "index", num_actors=0, backend="pyav")
options = dict(sample=here, index="index", num_actors=0, backend="pyav")
report = rd.extract([{long_video!r}], "out", **options)
print(report.frames, report.stats.index_hits > 0, "ray" in sys.modules, gc.get_freeze_count())
assert dict(os.environ) == before
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.stdout.split() == [b"300", b"True", b"False", b"0"], done.stderr


def test_a_transform_can_be_debugged(plain, tmp_path):
    def pauses_then_fails(frames, rows):
        time.sleep(0.6)
        return 1 / 0

    options = {"num_actors": 0, "hang_timeout": 0.01, "backend": "pyav"}
    with pytest.raises(ZeroDivisionError) as caught:
        rd.extract([plain], tmp_path, transform=pauses_then_fails, **options)
    assert caught.traceback[-1].name == "pauses_then_fails"


def test_an_index_built_here_is_extended_on_ray(copies, tmp_path, ray_cluster):
    uris, index = copies(3), tmp_path / "index"
    assert rd.build_index(uris[:2], index, num_actors=0, backend="pyav").frames == 200
    shutil.copytree(index, tmp_path / "twin")
    for folder, actors in ((index, 1), (tmp_path / "twin", 0)):
        assert rd.build_index(uris, folder, num_actors=actors, backend="pyav").stats.index_hits == 2
    assert pq.read_table(index).sort_by("key") == pq.read_table(tmp_path / "twin").sort_by("key")
