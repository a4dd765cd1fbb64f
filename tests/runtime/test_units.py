"""How rows are cut into units."""

import random
import shutil
from collections import Counter
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raydecode.manifest import open_manifest
from raydecode.manifest.rows import SAMPLE_START, SAMPLE_STOP
from raydecode.options import validated
from raydecode.options.models import DatasetOptions
from raydecode.reader.samples import Samples
from raydecode.reader.spec import make_spec
from raydecode.runtime import buckets, planner
from raydecode.runtime.executor import Executor, RayExecutor
from raydecode.runtime.split import segments_of
from raydecode.stats import Stats


def units_of(source, epoch=0, executor=Executor, **given):
    options, manifest = validated(DatasetOptions, given), open_manifest(source)
    executor = executor(options)
    plan = planner.Planner(make_spec(options, manifest).with_backend("pyav"), executor)
    found = buckets.buckets_of(manifest, executor)
    return [unit for bucket in found for unit in plan.units(bucket, epoch)]


def videos_by_unit(count):
    units = units_of([f"{n}.mp4" for n in range(count)], sample="uniform:8", size=224)
    return [unit.videos for unit in units]


def row_ids(units):
    return [unit.rows["row_id"].to_pylist() for unit in units]


def test_rows_scattered_over_shards_are_regrouped_by_video(ray_cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_ROWS", 500)
    for shard in range(4):
        rows = {"uri": [f"{n % 200}.mp4" for n in range(400)], "frame_index": [shard] * 400}
        pq.write_table(pa.table(rows), tmp_path / f"{shard}.parquet")
    units = units_of(tmp_path, executor=partial(RayExecutor, paths=()), size=(8, 8))
    assert units == units_of(tmp_path, size=(8, 8))
    assert {unit.name[:4] for unit in units} == {"0000", "0001", "0002", "0003"}
    assert sorted(row for rows in row_ids(units) for row in rows) == list(range(1600))
    homes = Counter(uri for unit in units for uri in set(unit.rows["uri"].to_pylist()))
    assert set(homes.values()) == {1}
    assert sum(unit.videos for unit in units) == 200


def test_many_small_videos_share_a_unit_and_few_dont():
    assert videos_by_unit(2) == [1, 1]
    assert videos_by_unit(2000)[:120] == [16] * 120


def test_the_last_units_shrink_so_that_actors_end_together():
    counts = videos_by_unit(2000)
    assert counts == sorted(counts, reverse=True)
    assert max(counts[-3:]) == 2
    assert len(counts) < 140


def test_one_videos_many_rows_are_cut_into_runs_of_neighbouring_frames():
    frames = random.Random(0).sample(range(5000), 5000)
    units = units_of({"uri": ["a.mp4"] * 5000, "frame_index": frames}, size=(224, 224))
    assert len(units) == 5
    assert [n for unit in units for n in unit.rows["frame_index"].to_pylist()] == [*range(5000)]


def test_shuffled_units_mix_labels_and_change_with_epoch_and_seed():
    rows = {"uri": [f"{n:03d}.mp4" for n in range(320)], "label": np.arange(320) // 32}
    options = {"sample": "clips:16", "size": (224, 224), "shuffle": True}
    units = units_of(rows, **options)
    assert min(len(unit.rows["label"].unique()) for unit in units) >= 5
    assert row_ids(units) == row_ids(units_of(rows, **options))
    assert row_ids(units) != row_ids(units_of(rows, epoch=1, **options))
    assert row_ids(units) != row_ids(units_of(rows, seed=1, **options))


def test_shuffled_frame_rows_come_from_many_videos_and_from_all_over_each():
    rows = {"uri": [f"{n // 1000}.mp4" for n in range(32_000)], "frame_index": [*range(1000)] * 32}
    for unit in units_of(rows, size=(224, 224), shuffle=True):
        assert len(unit.rows["uri"].unique()) >= 8
        assert np.ptp(unit.rows["frame_index"].to_numpy()) > 500


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.lists(st.lists(st.integers(0, 50), max_size=8), min_size=1, max_size=5),
    st.sets(st.integers(1, 50), max_size=5),
)
def test_segments_ask_for_each_sample_once_whatever_the_sampler(frames_by_row, cuts):
    chosen = [(row, *each) for row, some in enumerate(frames_by_row) for each in enumerate(some)]
    row, index, frames = np.array(chosen, np.int64).reshape(-1, 3).T
    samples = Samples.of(row, index, frames[:, None], frames[:, None] / 25, frames[:, None] < 0)
    rows = pa.table({"row_id": range(len(frames_by_row))})
    asked = Counter(
        (each["row_id"], sample)
        for segment in segments_of(rows, samples, np.array(sorted(cuts), np.int64), one_each=False)
        for each in segment.to_pylist()
        for sample in range(10)[each[SAMPLE_START] : each[SAMPLE_STOP]]
    )
    assert asked == Counter((row, sample) for row in range(len(rows)) for sample in range(10))


def test_a_large_video_is_indexed_once_for_all_epochs_unless_it_changes(
    long_video, tmp_path, ray_cluster
):
    video = shutil.copy(long_video, tmp_path / "a.mp4")
    options, manifest = DatasetOptions(crop=16), open_manifest(video)
    executor = RayExecutor(options, ())
    plan = planner.Planner(
        make_spec(options, manifest).with_backend("pyav"), executor, streams=True
    )

    def planned(epoch):
        stats = Stats()
        units = list(plan.units(buckets.buckets_of(manifest, executor)[0], epoch, stats))
        return [(unit.rows, unit.entry) for unit in units], stats.bytes_read

    (units, first), (same, second) = planned(0), planned(1)
    assert (len(units), same, second) == (2, units, 0)
    assert first > 1 << 20
    with open(video, "ab") as file:
        file.write(b"\0\0\0\x08free")
    assert planned(2)[1] >= first


def _planned(rows, planning, **given):
    options, manifest = validated(DatasetOptions, {"size": 224, **given}), open_manifest(rows)
    plan = planner.Planner(make_spec(options, manifest), Executor(options), **planning)
    (bucket,) = buckets.buckets_of(manifest, plan.executor)
    return list(plan.units(bucket))


@pytest.mark.parametrize(
    ("planning", "shuffle", "most"),
    [
        ({}, False, 128),
        ({"streams": True}, False, 128),
        ({"streams": True}, True, 128),
        ({"streams": True, "is_ordered": True}, True, 16),
    ],
)
def test_a_job_of_very_many_videos_has_larger_units_unless_it_is_ordered(
    monkeypatch, planning, shuffle, most
):
    monkeypatch.setattr(planner, "_MANY_UNITS", 10)
    paths = [f"{n}.mp4" for n in range(2000)]
    counts = [
        unit.videos for unit in _planned(paths, planning, sample="uniform:8", shuffle=shuffle)
    ]
    assert (max(counts), sum(counts)) == (most, 2000)


def test_a_long_video_among_very_many_is_spread_as_thinly_as_among_few(monkeypatch):
    uris = [f"{n}.mp4" for n in range(2000)] + ["long.mp4"] * 4000
    rows = pa.table({"uri": uris, "frame_index": [0] * len(uris)})

    def most_of_a_video():
        units = _planned(rows, {"streams": True}, shuffle=True)
        return max(max(Counter(unit.rows["uri"].to_pylist()).values()) for unit in units)

    usual = most_of_a_video()
    monkeypatch.setattr(planner, "_MANY_UNITS", 16)
    assert most_of_a_video() == usual
