"""The second release's rows and pixels are still given, and what it stored opens and resumes."""

import json
import shutil

import pytest

import raydecode as rd
from tests.golden import second_release as calls
from tests.golden.second_release import DATA, described
from tests.support.tables import assert_same_but_pixels, collected, psnrs

every_format = pytest.mark.parametrize("name", calls.FOLDERS)


def stored(name, tmp_path):
    return shutil.copytree(DATA / name, tmp_path / "out")


def check_samples(golden, key, name, folder):
    """An MP4 that is encoded anew need not have the same pixels."""
    golden.check(f"folders/{name} {key}", described(folder, with_pixels=False))
    if "mp4" not in name:
        golden.check_pixels(f"{name} {key}", described(folder), "pyav", "jpeg")


@pytest.mark.parametrize("name", calls.READS)
def test_its_options_give_its_rows_and_pixels(name, second_golden, second_bucket):
    rows = [*calls.SDR, calls.HDR] if name in ("tone map", "rgb48") else calls.SDR
    with rd.FrameReader(**calls.at(second_bucket), **calls.READS[name]) as reader:
        second_golden.check_table(f"reads/{name}", reader.read(rows), "pyav")


@every_format
def test_its_folder_opens_whole(name, second_golden):
    second_golden.check(f"folders/{name} stored", described(DATA / name, with_pixels=False))
    second_golden.check_pixels(f"{name} stored", described(DATA / name), "pyav", "jpeg")


@every_format
def test_its_finished_folder_has_nothing_left_to_do(name, second_bucket, tmp_path):
    out = stored(name, tmp_path)
    report = calls.extract(name, calls.STORED_ROWS, out, second_bucket)
    assert (report.units_run, report.errors) == (0, 1)
    assert described(out) == described(DATA / name)


@every_format
def test_its_killed_run_resumes_to_the_whole(name, second_golden, second_bucket, tmp_path):
    out = stored(name, tmp_path)
    max(out.glob("_done/*")).unlink()  # The unit of the HDR video, which wasn't tone-mapped.
    record = json.loads((out / "_run.json").read_bytes()) | {"totals": None, "complete": False}
    (out / "_run.json").write_text(json.dumps(record))
    assert calls.extract(name, calls.STORED_ROWS, out, second_bucket).units_run == 1
    check_samples(second_golden, "stored", name, out)


@every_format
def test_its_folder_takes_more_videos(name, second_golden, second_bucket, tmp_path):
    out = stored(name, tmp_path)
    assert calls.extract(name, calls.MORE_ROWS, out, second_bucket, append=True).rows_added == 1
    check_samples(second_golden, "appended", name, out)


def test_its_proxies_are_read(second_bucket):
    options = calls.at(second_bucket) | calls.PROXIED
    with rd.FrameReader(proxies=DATA / "proxies", **options) as near:
        found, right = near.read(calls.SDR), rd.FrameReader(**options).read(calls.SDR)
    assert (near.stats.proxy_hits, near.stats.proxy_misses) == (len(calls.SDR), 0)
    assert_same_but_pixels(found, right)
    assert min(psnrs(found, right, "clip")) > 35


def test_its_proxy_of_an_hdr_video_gives_the_colours_of_the_source(second_bucket):
    options = calls.at(second_bucket) | calls.PROXIED
    found = rd.FrameReader(proxies=DATA / "proxies", **options).read([calls.HDR])
    assert min(psnrs(found, rd.FrameReader(**options).read([calls.HDR]), "clip")) > 35


def test_its_proxies_serve_no_crop_for_they_were_checked_as_whole_frames(second_bucket):
    options = calls.at(second_bucket) | calls.PROXIED | {"crop": 24}
    found = rd.FrameReader(proxies=DATA / "proxies", **options).read(calls.SDR)
    assert found.equals(rd.FrameReader(**options).read(calls.SDR))


def test_a_build_replaces_only_its_proxy_of_an_hdr_video_and_only_once(second_bucket, tmp_path):
    folder, rows = stored("proxies", tmp_path), [*calls.SDR, calls.HDR]
    for kept in (calls.SDR, rows):
        report = rd.build_proxies(rows, folder, size=64, num_actors=0, **calls.at(second_bucket))
        assert (report.errors, report.stats.proxy_hits) == (0, len(kept))
    options = calls.at(second_bucket) | calls.PROXIED
    found, right = (rd.FrameReader(proxies=each, **options).read(rows) for each in (folder, None))
    assert min(psnrs(found, right, "clip")) > 35


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize("name", calls.DATASETS)
def test_its_resume_state_gives_the_samples_that_were_left(name, second_golden, second_bucket):
    state = json.loads((DATA / f"state of {name}.json").read_bytes())
    left = collected(calls.dataset(name, second_bucket, resume=state))
    second_golden.check(f"resuming/{name}", sorted(calls.samples_in(left)))
