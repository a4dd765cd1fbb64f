"""Several cameras in a row, aligned by time."""

import numpy as np
import pytest

import raydecode as rd
from raydecode.reader import budget
from tests.manifest.reading import write, zip_of
from tests.support.awkward import encode, read_number
from tests.support.sources import EPOCH, camera, foxglove_log, packets
from tests.support.tables import extracted_rows, numbers, rows_of

RATES = {"front": 30, "left": 25, "top": 10}
STARTS = {"front": 0.013, "left": 0.0, "top": 0.041}
COUNTS = {"front": 90, "left": 77, "top": 31}
TIMES = {name: STARTS[name] + np.arange(COUNTS[name]) / rate for name, rate in RATES.items()}
TIMES["left"][30:] += 0.52  # A dropout.


def reference(names, max_skew=None):
    """For each frame of the first camera, each camera's nearest; or None if one has none near."""
    found = []
    for time in TIMES[names[0]]:
        nearest = [min(range(COUNTS[n]), key=lambda at: abs(TIMES[n][at] - time)) for n in names]
        off = (
            abs(TIMES[n][at] - time) > (max_skew or 1 / RATES[n])
            for n, at in zip(names, nearest, strict=True)
        )
        found.append(None if any(off) else nearest)
    return found


@pytest.fixture(scope="module")
def takes(tmp_path_factory):
    """The three cameras as a log, as files that a table lists, and as those in a zip."""
    folder, sent = tmp_path_factory.mktemp("takes"), []
    for (name, times), codec in zip(TIMES.items(), ("h264", "h265", "jpeg"), strict=True):
        pairs = zip(times, packets(codec, len(times)), strict=True)
        sent += [(EPOCH + round(time * 1e9), f"/{name}", codec, data) for time, data in pairs]
        gap = "-vf setpts=N+13*min(1\\\\,floor(N/30))" * (name == "left")
        encode(f"-pix_fmt yuv420p {gap}", count=len(times), rate=str(RATES[name]))(
            folder / f"{name}.mp4"
        )
    foxglove_log(folder / "a.mcap", sent)
    lines = [
        "Front,left,top,front_offset,Left Offset,TOP_OFFSET",
        "front.mp4,left.mp4,top.mp4,0.013,,0.041",
    ]
    write(folder / "takes.csv", "\n".join(lines))
    write(
        folder / "a.zip", zip_of({f"x/{n}.mp4": (folder / f"{n}.mp4").read_bytes() for n in RATES})
    )
    return folder


def given(takes, kind, names=(*RATES,)):
    """A manifest, and the options that name these cameras in it."""
    if kind == "log":
        return takes / "a.mcap", {"cameras": [f"/{name}" for name in names]}
    return takes / "takes.csv", {
        "cameras": [*names],
        "root": takes / "a.zip" if kind == "zip" else None,
    }


@pytest.mark.parametrize("kind", ["log", "files", "zip"])
@pytest.mark.parametrize(("order", "max_skew"), [("front left top", None), ("top front left", 0.3)])
@pytest.mark.parametrize("room", [budget.WAITING_BYTES, 1_000_000])
def test_each_camera_gives_its_nearest_frame_and_only_a_dropout_fails(
    takes, kind, order, max_skew, room, monkeypatch
):
    monkeypatch.setattr(budget, "WAITING_BYTES", room)
    (source, options), right = given(takes, kind, order.split()), reference(order.split(), max_skew)
    table = rd.FrameReader(on_error="keep", max_skew=max_skew, **options).read(source)
    shown = zip(*(numbers(table, name) for name in options["cameras"]), strict=True)
    assert [None if None in each else [*each] for each in shown] == right
    assert right.count(None) == (0 if max_skew else 15)
    for row, nearest in zip(rows_of(table), right, strict=True):
        if nearest is None:
            assert row["error_kind"] == "out_of_range"
            assert "left that is nearest" in row["error_message"]
            continue
        for name, frame in zip(options["cameras"][1:], nearest[1:], strict=True):
            times = TIMES[name.strip("/")]
            assert row[f"{name}_frame_index"] == frame
            assert row[f"{name}_frame_time"] == pytest.approx(times[frame] - times[0])
        assert ("log_time" in row) == (kind == "log")


@pytest.mark.parametrize("kind", ["log", "files"])
@pytest.mark.parametrize("order", ["front left top", "top front left"])
def test_plan_counts_the_first_cameras_samples_and_the_dropout(takes, kind, order):
    (source, options), right = given(takes, kind, order.split()), reference(order.split())
    estimate = rd.plan(source, size=(8, 8), num_actors=0, **options)
    good = len(right) - right.count(None)
    assert (estimate.samples, estimate.errors) == (good, right.count(None))
    assert (estimate.frames, estimate.bytes_written) == (3 * good, 3 * good * 8 * 8 * 3)
    assert "that is nearest" in estimate.first_error


@pytest.mark.parametrize(("missing", "errors"), [("front", 1), ("left", 3)])
def test_plan_counts_a_missing_camera_once(takes, missing, errors):
    row = {name: str(takes / f"{name}.mp4") for name in RATES} | {missing: "gone.mp4"}
    estimate = rd.plan([row], cameras=[*RATES], sample=rd.Clips(2, count=3))
    assert (estimate.samples, estimate.frames, estimate.errors) == (0, 0, errors)


def test_a_log_gives_all_its_cameras_unless_some_are_named(takes):
    reader = rd.FrameReader(sample="uniform:1", on_error="keep")
    assert {"/front", "/left", "/top"} < set(reader.read(takes / "a.mcap").schema.names)
    assert numbers(reader.read(f"{takes}/a.mcap#/top")) == [15]
    options = {"cameras": ["top"], "sample": rd.Scenes(1, threshold=None), "geometry": True}
    assert numbers(rd.FrameReader(**options).read(takes / "a.mcap"), "top") == [16]


@pytest.mark.parametrize("kind", ["log", "files"])
@pytest.mark.parametrize(
    ("format", "encoding"),
    [("parquet", "mp4"), ("images", "png"), ("webdataset", "png"), ("huggingface", "mp4")],
)
def test_clips_of_several_cameras_are_stored_with_the_first_ones_sound_and_measures(
    takes, tmp_path, kind, format, encoding
):
    source, options = given(takes, kind)
    options |= {"sample": rd.Clips(3, stride=4, count=None), "audio": 8000, "measure": "brightness"}
    report = rd.extract(source, tmp_path, format=format, encoding=encoding, num_actors=0, **options)
    rows, right = extracted_rows(tmp_path), reference([*RATES])
    assert (report.samples, report.errors) == (len(rows), 2)
    for row in rows:
        shown = [[*map(read_number, row[name])] for name in options["cameras"]]
        assert [[*each] for each in zip(*shown, strict=True)] == [
            right[n] for n in row["clip_frame_index"]
        ]
        assert row[f"{options['cameras'][2]}_frame_index"] == shown[2]
        assert row["brightness"] > 0
        assert row["audio"].shape[0] == 1


def test_a_missing_camera_fails_its_row_and_a_changed_offset_is_appended(takes, tmp_path):
    good = {"a": takes / "front.mp4", "b": takes / "top.mp4", "b_offset": 0.0}
    options = {"cameras": ["a", "b"], "sample": "uniform:2", "num_actors": 0}
    others = [good | {"b": takes / "gone.mp4"}, good | {"b": None}, good | {"a": None}]
    report = rd.extract([good, *others], tmp_path, **options)
    assert (report.samples, report.errors_by_kind) == (2, {"not_found": 2, "invalid_row": 3})
    rd.extract([good | {"b_offset": 0.5}, *others], tmp_path, append=True, prune=True, **options)
    assert [read_number(row["b"]) for row in extracted_rows(tmp_path)] == [2, 17]


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"cameras": ["front", "back"]}, rd.ManifestError, "cameras names 'back'"),
        ({"cameras": ["front"], "max_skew": 1}, rd.OptionError, "max_skew is for several"),
        ({"sample": "scenes:1"}, rd.OptionError, "name one camera"),
        ({"geometry": True}, rd.OptionError, "name one camera"),
        ({"columns": {"uri": "top"}}, rd.ManifestError, "nothing else may say"),
    ],
)
def test_what_cannot_work_is_refused_before_the_job(takes, options, error, cause):
    with pytest.raises(error, match=cause):
        rd.FrameReader(**{"cameras": ["front", "left"], **options}).read(takes / "takes.csv")


def test_an_offset_that_is_no_time_names_its_row(takes):
    rows = [{"a": "a.mp4", "b": "b.mp4", "b_offset": each} for each in ("1:02", "soon")]
    with pytest.raises(rd.ManifestError, match="row 2: b_offset is 'soon'"):
        rd.FrameReader(cameras=["a", "b"]).read(rows)


@pytest.mark.parametrize("topics", [["/b", "/a"], ["/a", "/b", "/0"], ["/a"]])
def test_an_append_keeps_the_cameras_whichever_log_now_comes_first(tmp_path, topics):
    def log(name, topics):
        sent = [
            m for n, t in enumerate(topics) for m in camera(t, "png", packets("png"), 25, n / 99)
        ]
        foxglove_log(tmp_path / name, sent)

    log("2.mcap", ["/a", "/b"])
    options = {"sample": "uniform:2", "append": True, "num_actors": 0}
    rd.extract(f"{tmp_path}/*.mcap", out := tmp_path / "out", **options)
    log("1.mcap", topics)
    report = rd.extract(f"{tmp_path}/*.mcap", out, **options)
    assert (report.samples, report.errors) == ((4, 0) if "/b" in topics else (2, 2))
    assert all(row["/b_frame_index"] in (10, 30) for row in extracted_rows(out))


def test_a_log_and_a_file_start_together(takes):
    rows = [{"a": f"{takes}/a.mcap#/front", "b": takes / "top.mp4", "frame_index": 30}]
    assert numbers(rd.FrameReader(cameras=["a", "b"]).read(rows), "b") == [10]


def test_a_camera_that_is_logged_in_bursts_has_its_true_period(tmp_path):
    sent = camera("/b", "png", packets("png"))
    bursts = [(t - n % 2 * 39_900_000, *rest) for n, (t, *rest) in enumerate(sent)]
    path = foxglove_log(tmp_path / "a.mcap", camera("/a", "png", packets("png")) + bursts)
    assert len(rd.FrameReader().read(path)) == 40


def test_cameras_whose_members_would_share_a_name_are_refused(takes, tmp_path):
    with pytest.raises(rd.OptionError, match="one name in a tar shard"):
        rd.extract(takes / "a.mcap", tmp_path, cameras=["/a/b", "/a_b"], format="webdataset")


def test_a_catalog_names_any_cameras_error(takes):
    rows = [{"a": "front.mp4", "b": name} for name in ("gone.mp4", "top.mp4")]
    catalog = rd.catalog(rows, cameras=["a", "b"], root=takes, num_actors=0)
    assert catalog["video_frames"].to_pylist() == [90, 90]
    assert [bool(each) for each in catalog["video_error"].to_pylist()] == [True, False]


def test_a_loader_takes_no_other_topics_length_from_a_catalog(takes):
    catalog = rd.catalog(takes / "a.mcap", cameras=["/front"], num_actors=0)
    with rd.Loader(catalog, cameras=["/top"], batch_size=1, num_actors=0) as loader:
        assert len(loader) == COUNTS["top"]


@pytest.mark.parametrize("sample", ["every:4", "clips:3,count=all"])
@pytest.mark.parametrize("kind", ["files", "log"])
def test_an_extractions_rows_are_never_aligned_otherwise_in_silence(takes, kind, sample):
    cameras = [f"{'/' * (kind == 'log')}{name}" for name in ("top", "front")]
    front, offset = cameras[1], f"{cameras[1]}_offset"
    paths = {"uri": "a.mcap"} if kind == "log" else {name: f"{name}.mp4" for name in cameras}
    options = {"cameras": cameras, "root": takes, "on_error": "keep"}
    first = rd.FrameReader(sample=sample, **options).read([paths | {offset: -0.07}])
    rows, reader = first.filter(first["error_kind"].is_null()), rd.FrameReader(**options)
    name = f"{front}_frame_index"
    assert reader.read(rows)[name].to_pylist() == rows[name].to_pylist()
    messages = reader.read(rows.drop_columns(offset))["error_message"].to_pylist()
    assert len(messages) > 5
    assert all(f"_offset columns, or drop {front}_frame_time" in each for each in messages)
    with pytest.raises(rd.ManifestError, match=f"row 1: {front}_frame_time is 'x', not a time"):
        reader.read([{**rows.slice(0, 1).to_pylist()[0], f"{front}_frame_time": "x"}])
    anew = reader.read(reader.read(rows).drop_columns([offset, f"{front}_frame_time"]))
    assert anew["error_kind"].null_count == len(anew)
    assert anew[name].to_pylist() != rows[name].to_pylist()
    if sample == "every:4":
        at = rows.schema.get_field_index("frame_index")
        moved = reader.read(rows.set_column(at, "frame_index", [rows[at].to_numpy() + 1]))
        assert moved[name].to_pylist()[:-1] == [each + 3 for each in rows[name].to_pylist()[:-1]]
