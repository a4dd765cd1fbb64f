"""Each kind of source in every call, locally and on S3, and with stored indexes and proxies."""

import json
from pathlib import Path

import pytest

import raydecode as rd
from tests.support.awkward import read_number
from tests.support.command import invoke
from tests.support.sources import SOURCES, lay_out, source_in
from tests.support.tables import collected, extracted_rows, in_order, numbers

LEROBOT = Path(__file__).parent / "data/lerobot"
SAMPLES = {"sample": "uniform:4", "size": (48, 80)}
RIGHT = [5, 15, 25, 35]


@pytest.fixture(scope="module")
def laid_out(tmp_path_factory):
    return lay_out(tmp_path_factory.mktemp("sources"))


@pytest.fixture(params=["local", "s3"])
def place(request, laid_out, s3):
    """Where the sources lie, and the options that reach them."""
    if request.param == "local":
        return str(laid_out), {}
    return s3.put("in", laid_out), {"storage_options": s3.options}


def as_flags(options):
    def text(value):
        return (
            json.dumps(value)
            if isinstance(value, dict)
            else ",".join(value)
            if isinstance(value, list)
            else value
        )

    return [word for k, v in options.items() for word in (f"--{k.replace('_', '-')}", text(v))]


@pytest.mark.parametrize("name", [*SOURCES, "extraction"])
def test_a_source_gives_its_frames_in_every_call(name, place, tmp_path):
    source, options = source_in(place[0], "topics" if name == "extraction" else name)
    options, samples = {**options, **place[1], "num_actors": 0}, SAMPLES
    columns = options.get("cameras", ["frame"])
    if name == "extraction":
        hits = f"{place[0]}-hits" if place[1] else tmp_path / "hits"
        rd.extract(source, hits, sample="uniform:4", size=16, **options)
        source, samples = hits, {"size": (48, 80)}

    catalog = rd.catalog(source, **options)
    assert set(catalog["video_frames"].to_pylist()) == {40}
    assert catalog["video_fps"][0].as_py() == pytest.approx(25)
    assert rd.plan(source, **samples, **options).samples == 4
    assert (
        rd.preview(source, **{**samples, **options} if name != "extraction" else place[1]).width
        > 800
    )

    rd.build_index(source, tmp_path / "index", **options)
    rd.build_proxies(source, tmp_path / "proxies", size=96, **options)
    for stored, counter in (("index", "index_hits"), ("proxies", "proxy_hits")):
        given = {stored: tmp_path / stored, **samples, **options}
        with rd.Loader(source, batch_size=4, **given) as loader:
            [batch] = loader
        if name != "extraction":  # It probes, and then checks each video against what it found.
            with rd.Loader(source, on_error="raise", **given | {"sample": "every:20"}) as loader:
                assert len(list(loader)) == 2
        stats = rd.extract(source, tmp_path / f"by-{stored}", **given).stats
        assert getattr(stats, counter) >= len(columns)
        assert stats.proxy_misses == stats.stale_indexes == 0
        rows = extracted_rows(tmp_path / f"by-{stored}")
        for column in columns:
            assert [read_number(frame) for frame in batch[column].numpy()] == RIGHT
            assert [read_number(row[column]) for row in rows] == RIGHT

    flags = as_flags(options | {k: v for k, v in samples.items() if k == "sample"})
    assert json.loads(invoke("extract", source, tmp_path / "out", *flags, "--json"))["samples"] == 4
    assert "Nothing was left" in invoke("resume", tmp_path / "out", *as_flags(place[1]))
    invoke("catalog", source, tmp_path / "catalog.parquet", *as_flags(options))
    again = {k: v for k, v in options.items() if k != "num_actors"}
    table = rd.FrameReader(**samples, **again).read(tmp_path / "catalog.parquet")
    assert numbers(table, columns[-1]) == RIGHT


@pytest.mark.parametrize("name", SOURCES)
def test_a_source_on_s3_gives_its_frames_on_ray(ray_cluster, name, laid_out, s3):
    source, options = source_in(s3.put("in", laid_out), name)
    dataset = rd.read_frames(source, shuffle=True, storage_options=s3.options, **SAMPLES, **options)
    table = in_order(collected(dataset))
    for column in options.get("cameras", ["frame"]):
        assert numbers(table, column) == RIGHT


def test_several_lerobot_datasets_work_in_every_call(ray_cluster, place, s3, tmp_path):
    roots = [
        str(LEROBOT / "v3.0"),
        s3.put("set", LEROBOT / "v2.1") if place[1] else str(LEROBOT / "v2.1"),
    ]
    options, right = {**place[1], "num_actors": 0}, [0] * 30 + [1] * 30
    table = in_order(collected(rd.read_lerobot(roots, **place[1])))
    assert table["dataset_index"].to_pylist() == right
    assert rd.build_index(roots, tmp_path / "index", **options).videos == 8
    rd.build_proxies(roots, tmp_path / "proxies", size=64, **options)
    given = {"size": (32, 64), "index": tmp_path / "index", "proxies": tmp_path / "proxies"}
    with rd.Loader(roots, batch_size=60, **given, **options) as loader:
        assert [batch["dataset_index"].tolist() for batch in loader] == [right]
        assert (loader.stats.proxy_hits, loader.stats.proxy_misses) == (8, 0)
    assert rd.preview(roots, **place[1]).width > 800
    (tmp_path / "job.yaml").write_text(
        json.dumps({"manifest": roots, "output": str(tmp_path / "out"), **options})
    )
    invoke("extract", "--config", tmp_path / "job.yaml")
    assert [row["dataset_index"] for row in extracted_rows(tmp_path / "out")] == right
