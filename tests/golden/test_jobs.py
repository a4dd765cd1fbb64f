"""Jobs on Ray plan, write, resume and shuffle as the release did."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydecode as rd
from tests.golden import inputs, runs
from tests.golden.expected import DATA, compact, parts_of, plan_of, receipts_of, record_of, summary
from tests.support.tables import collected, in_order

pytestmark = pytest.mark.usefixtures("ray_cluster")

COUNTS = ("backend", "videos", "samples", "frames", "errors", "errors_by_kind", "first_error")


def check_folder(golden, name, out, report):
    golden.check(f"jobs/{name} report", {field: getattr(report, field) for field in COUNTS})
    golden.check(f"jobs/{name} record", record_of(out))
    golden.check(f"jobs/{name} receipts", receipts_of(out))
    golden.check(f"jobs/{name} errors", summary(pq.read_table(out / "_errors").sort_by("row_id")))
    sizes = [part.stat().st_size for part in out.glob("part-*")]
    assert (report.parts, report.bytes_written) == (len(sizes), sum(sizes))
    assert (report.output, report.units) == (str(out), len(plan_of(out)))


def stored(name, tmp_path):
    return shutil.copytree(DATA / "folders" / name, tmp_path / name)


@pytest.mark.parametrize("name", ["split", "frames"])
def test_a_new_extraction_has_the_releases_units_and_files(name, golden, bucket, tmp_path):
    out = tmp_path / "out"
    report = runs.extract(name, out, bucket)
    golden.check(f"jobs/{name} plan", plan_of(out))
    check_folder(golden, name, out, report)
    files = [next(out.glob(f"{folder}*.parquet")) for folder in ("", "_plan/", "_errors/")]
    stamps = [pq.read_schema(file).metadata for file in files]
    golden.check(
        "jobs/formats",
        [(s[b"raydecode.format"] + s[b"raydecode.version"]).decode() for s in stamps],
    )
    assert report.units_run == report.units == sum(report.units_by_node.values())
    assert report.stats.frames == report.frames
    assert report.stage_seconds[report.bottleneck] == max(report.stage_seconds.values()) > 0
    golden.check_table(f"jobs/{name} parts", parts_of(out), "pyav")


@pytest.mark.parametrize("name", ["split", "lerobot"])
def test_the_releases_unfinished_folder_resumes_to_the_whole(name, golden, bucket, tmp_path):
    out = stored(name, tmp_path)
    finished = len(receipts_of(out))
    report = runs.extract(name, out, bucket)
    assert 0 < report.units_run == report.units - finished < report.units
    check_folder(golden, name, out, report)
    golden.check_table(f"jobs/{name} parts", parts_of(out), "pyav")


def test_the_releases_errors_are_retried_to_the_whole(golden, bucket, tmp_path):
    out = stored("clips", tmp_path)
    report = runs.extract("clips", out, bucket, retry_errors=True)
    golden.check("jobs/clips units run", report.units_run)
    check_folder(golden, "clips", out, report)
    golden.check_table("jobs/clips parts", parts_of(out), "pyav", "jpeg")


def test_the_releases_unfinished_folder_is_read_only_on_request(golden, tmp_path):
    out = stored("clips", tmp_path)
    with pytest.raises(rd.RunError, match="incomplete"):
        rd.read_extracted(out)
    dataset = rd.read_extracted(
        out, **golden["defaults/read_extracted"] | {"allow_incomplete": True}
    )
    golden.check_table("jobs/clips so far", in_order(collected(dataset)), "jpeg")


def test_the_releases_index_is_extended(golden, bucket, tmp_path):
    index = stored("index", tmp_path)
    rows = [*runs.INDEXED, *({"uri": uri} for uri in ("h264_rotated.mov", "large.mp4", "page.mp4"))]
    options = {**golden["defaults/build_index"], **runs.on_ray(bucket), "root": runs.ROOT}
    report = rd.build_index(rows, index, **options)
    assert report.stats.index_hits == len(runs.INDEXED)
    golden.check("jobs/index report", {field: getattr(report, field) for field in COUNTS})
    golden.check("jobs/index videos", json.loads((index / "_index.json").read_bytes())["videos"])
    entries = pq.read_table(index).sort_by([("uri", "ascending"), ("offset", "ascending")])
    golden.check_includes("jobs/index fields", [f"{f.name}: {f.type}" for f in entries.schema])
    documented = "key uri offset length size file_version height width num_frames duration"
    golden.check("jobs/index entries", summary(entries.select(documented.split())))

    options = {"root": runs.ROOT, "storage_options": bucket.options, "backend": "pyav"}
    reader = rd.FrameReader(index=index, sample="uniform:2", size=(8, 8), **options)
    table = reader.read(rows[:-1])
    assert (reader.stats.index_hits, reader.stats.stale_indexes) == (len(rows) - 1, 0)
    golden.check_table("jobs/index frames", table, "pyav")


def test_shuffled_epochs_have_the_releases_blocks(golden, videos, tmp_path):
    names = [f"{number:02d}.mp4" for number in range(40)]
    for name in names:
        (tmp_path / name).symlink_to(videos / "plain.mp4")
    dataset = rd.read_frames(
        names,
        root=tmp_path,
        sample=rd.Clips(2, count=2, random=True),
        crop=16,
        random_crop=True,
        random_flip=True,
        seed=3,
        shuffle=True,
        epochs=2,
        backend="pyav",
        num_actors=1,
    )
    blocks = [b for b in dataset.iter_batches(batch_size=None, batch_format="pyarrow") if len(b)]
    keys = ("epoch", "row_id", "sample_index")
    # The order in which the blocks arrive is unspecified.
    golden.check("draws/blocks", sorted([compact(b[k].to_pylist()) for k in keys] for b in blocks))
    golden.check_table("draws/epochs", in_order(pa.concat_tables(blocks)), "pyav")


def test_lerobot_windows_are_the_releases(golden):
    options = {
        "cameras": [runs.TOP],
        "episodes": [1, 2],
        "delta_timestamps": {runs.TOP: [-0.1, 0], "action": [0, 0.1]},
        "keep_columns": ["action", "index", "task"],
        "backend": "pyav",
        "num_actors": 1,
    }
    dataset = rd.read_lerobot(inputs.LEROBOT / "v3.0", **golden["defaults/read_lerobot"] | options)
    golden.check_table("jobs/lerobot windows", in_order(collected(dataset)), "pyav")


def test_read_frames_takes_every_released_option(golden, videos):
    import ray.data

    options = golden["defaults/read_frames"] | {"backend": "pyav"}
    assert isinstance(rd.read_frames(videos / "plain.mp4", **options), ray.data.Dataset)
