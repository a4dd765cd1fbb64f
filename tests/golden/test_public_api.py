"""A user's script still works: the names, options and attributes of the release."""

import dataclasses
import pickle

import numpy as np
import pyarrow as pa
import pytest

import raydecode as rd
from tests.golden import inputs, runs
from tests.golden.expected import DATA, finished_folder

SAMPLERS = [
    rd.Every(3),
    rd.Keyframes(),
    rd.Fps(0.5),
    rd.Uniform(4, stack=True),
    rd.Clips(4, 2, 3, True),
    rd.Clips(4, count=None, fps=2),
    rd.Window([-1, 0]),
]
READER_OPTIONS = {
    "sample": rd.Clips(2, random=True),
    "size": 32,
    "crop": 16,
    "random_crop": True,
    "seed": 9,
    "columns": {"uri": "path"},
    "keep_columns": ["label"],
    "on_error": "keep",
    "backend": "pyav",
}


def attributes(value, names):
    return {name: getattr(value, name) for name in names.split()}


def test_every_released_name_is_there(golden):
    golden.check_includes("api/names", [name for name in rd.__all__ if getattr(rd, name)])


def test_exceptions_have_the_released_bases(golden):
    for name in (name for name in golden["api/names"] if name.endswith("Error")):
        bases = (rd.RaydecodeError, ValueError, OSError)
        golden.check(f"api/{name}", [b.__name__ for b in bases if issubclass(getattr(rd, name), b)])


def test_a_video_error_survives_pickling():
    error = pickle.loads(pickle.dumps(rd.VideoError("damaged", "why", "a.mp4")))
    assert (error.kind, error.cause, error.video) == ("damaged", "why", "a.mp4")


def test_samplers_have_the_released_arguments_and_defaults(golden):
    assert rd.Every(**golden["defaults/Every"]) == rd.Every()
    assert rd.Uniform(n=4, **golden["defaults/Uniform"]) == rd.Uniform(4)
    assert rd.Clips(length=4, **golden["defaults/Clips"]) == rd.Clips(4)
    assert (rd.Fps(rate=2), rd.Window(offsets=[0])) == (rd.Fps(2), rd.Window([0]))
    now = [[repr(s), getattr(s, "clip_length", None)] for s in SAMPLERS]
    for sampler, (text, length) in zip(SAMPLERS, golden.expected("api/samplers", now), strict=True):
        released = eval(text, {name: getattr(rd, name) for name in rd.__all__})
        assert (sampler, getattr(sampler, "clip_length", None)) == (released, length)


def test_samplers_can_be_pickled():
    assert pickle.loads(pickle.dumps(SAMPLERS)) == SAMPLERS


@pytest.mark.parametrize("source", ["a new pickle", "no pickle"])
def test_a_pickled_reader_reads_the_same(source, golden, videos):
    reader = rd.FrameReader(**READER_OPTIONS)
    rows = {"path": [str(videos / name) for name in ("plain.mp4", "empty.mp4")], "label": [1, 2]}
    reader.read(rows)
    if source == "a new pickle":
        reader = pickle.loads(pickle.dumps(reader))
    golden.check_table("api/reader", reader.read(rows), reader.backend, folder=videos)


def test_a_readers_released_defaults_change_nothing(golden, videos):
    path = videos / "plain.mp4"
    with rd.FrameReader() as bare, rd.FrameReader(**golden["defaults/FrameReader"]) as full:
        assert full.backend == bare.backend
        assert full.read(rows=[path], **golden["defaults/FrameReader.read"]) == bare.read([path])
        assert full.probe(uri=path, **golden["defaults/FrameReader.probe"]) == bare.probe(path)
        place = golden["defaults/FrameReader.get_frames_at"]
        assert full.get_frames_at(uri=path, indices=[3], **place).equal(
            bare.get_frames_at(path, [3])
        )


def test_the_released_defaults_of_extract_are_the_same_run(golden, tmp_path):
    out = finished_folder(tmp_path / "out", golden["records/none"])
    options = golden["defaults/extract"] | {"root": runs.ROOT}
    report = rd.extract(manifest=runs.ONE_ROW, output=out, **options)
    counts = "backend videos samples frames errors errors_by_kind first_error parts bytes_written"
    of_the_call = "units_run units_by_node stage_seconds bottleneck"
    golden.check("api/Report", attributes(report, f"{counts} units {of_the_call}"))
    assert (type(report), report.output, report.stats) == (rd.Report, str(out), rd.Stats())
    assert report.seconds > 0
    golden.check_includes("api/Report.to_dict", report.to_dict())
    golden.check_includes("api/Report.to_dict stats", report.to_dict()["stats"])


@pytest.mark.parametrize("name", ["defaults", "scaled", "lerobot"])
def test_an_estimate_has_the_releases_figures(name, golden, bucket):
    videos = [*runs.SHORT, "large.mp4", "missing.mp4"]
    manifest, options = {
        "defaults": (videos, golden["defaults/plan"] | {"root": runs.ROOT}),
        "scaled": (videos, {"root": runs.ROOT, "max_videos": 3, "sample": "fps:1", "size": 32}),
        "lerobot": runs.JOBS["lerobot"],
    }[name]
    estimate = rd.plan(manifest=manifest, **options | {"storage_options": bucket.options})
    counts = "rows videos videos_examined samples frames errors first_error packets"
    figures = attributes(estimate, f"{counts} video_bytes bytes_read bytes_written")
    golden.check(f"api/Estimate {name}", figures)
    assert type(estimate) is rd.Estimate
    assert estimate.to_dict().items() >= figures.items()


@pytest.mark.parametrize(
    "name", ["plain.mp4", "counted.avi", "h264_rotated.mov", "broken_truncated_moov_first.mp4"]
)
def test_a_probe_has_the_releases_facts(name, golden, videos):
    info = rd.FrameReader(backend="pyav").probe(videos / name)
    facts = "num_frames num_keyframes duration fps height width codec container"
    golden.check(f"api/VideoInfo {name}", attributes(info, f"{facts} decode_path reason damage"))
    assert type(info) is rd.VideoInfo


def test_stats_have_the_releases_counts(golden, videos):
    reader = rd.FrameReader(root=videos, backend="pyav", sample="clips:2,count=2", on_error="skip")
    for _ in range(2):
        reader.read(["plain.mp4", "empty.mp4"])
    reader.close()
    reader.read(["plain.mp4"])
    counts = "videos samples frames errors packets bytes_read requests cache_hits index_hits"
    golden.check("api/Stats", attributes(reader.stats, f"{counts} stale_indexes cpu_fallbacks"))
    golden.check_includes("api/Stats fields", dataclasses.asdict(reader.stats))
    assert reader.stats.decode_seconds > 0


def test_a_sampler_gets_the_releases_timeline_and_generator(golden, videos):
    seen = []

    def sampler(timeline, rng):
        assert (type(timeline), type(rng)) == (rd.Timeline, np.random.Generator)
        facts = attributes(timeline, "num_frames times keyframes fps start end first_frame")
        times = [0, 0.9, 1.1, 1.1995, 1.5]
        facts |= {"frames_at": timeline.frames_at(times), "covers": timeline.covers(times)}
        seen.append({name: np.asarray(fact).tolist() for name, fact in facts.items()})
        seen.append(rng.random(2).tolist())
        return [0]

    rows = [{"uri": "h264_variable_rate.mp4", "start": 0.9, "end": 1.5}]
    rd.FrameReader(root=videos, backend="pyav", sample=sampler).read(rows)
    golden.check("api/Timeline", seen)


def test_a_transform_gets_the_releases_frames_and_rows(golden):
    seen = set()

    def transform(frames, rows):
        seen.add(f"{frames.dtype} {tuple(frames.shape[1:])} {rows.schema.names}")
        return frames

    reader = rd.FrameReader(backend="pyav", keep_columns=[], transform=transform)
    reader.read(inputs.LEROBOT / "v3.0")
    reader.read([{"uri": str(DATA / "videos/av1_plain.mp4"), "frame_index": [1, 2], "label": 1}])
    golden.check("api/transform", sorted(seen))


def test_collate_gives_the_releases_types(golden, videos):
    reader = rd.FrameReader(root=videos, backend="pyav", sample="clips:2", crop=8)
    batch = rd.collate(reader.read(pa.table({"uri": ["plain.mp4"] * 2, "label": [1, None]})))
    shown = [
        [name, value if isinstance(value, list) else f"{value.dtype} {tuple(value.shape)}"]
        for name, value in batch.items()
    ]
    golden.check("api/collate", shown)
