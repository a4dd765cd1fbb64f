"""LeRobot datasets. A picture shows its row's global index as 8 bars; the wrist camera adds 128."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import raydecode as rd
from raydecode.options import validated
from raydecode.options.models import DatasetOptions
from raydecode.reader.engine import Engine
from raydecode.reader.requests import WorkUnit
from raydecode.reader.samples import apply_on_error
from raydecode.reader.spec import make_spec, manifest_of
from raydecode.reader.table import to_table
from tests.support.awkward import ffmpeg
from tests.support.tables import collected, extracted, in_order, pixels

DATA = Path(__file__).parents[1] / "data" / "lerobot"
TOP, WRIST = "observation.images.top", "observation.images.wrist"
STEPS = [-2 / 30, 0, 1 / 30]
both_versions = pytest.mark.parametrize("version", ["v2.1", "v3.0"])


def shown(table, camera):
    bars = np.array(pixels(table, camera))[..., 32, 8::16, :].mean(axis=-1) > 128
    return (bars @ 2 ** np.arange(8)).tolist()


def read(root, stats=None, **given):
    """What `read_lerobot`'s actors do, without Ray."""
    options = validated(DatasetOptions, given)
    manifest = manifest_of(root, options, lerobot=True)
    rows = pa.concat_tables(table for shard in manifest.shards for table in shard.read())
    spec, unit = make_spec(options, manifest), WorkUnit(rows)
    engine = Engine(options, "torchcodec")
    outcomes = list(apply_on_error(engine.read(spec, unit), options.on_error))
    if stats is not None:
        stats.append(engine.stats)
    return to_table(spec, unit, outcomes)


@both_versions
def test_each_step_has_its_features_its_task_and_its_pictures(version):
    table = read(DATA / version)
    stored = pq.read_table(DATA / version / "data", partitioning=None)
    assert table.select(stored.schema.names).to_pylist() == stored.to_pylist()
    assert table["task"].to_pylist() == ["task0"] * 10 + ["task1"] * 13 + ["task0"] * 7
    assert shown(table, TOP) == list(range(30))
    assert shown(table, WRIST) == list(range(128, 158))


@both_versions
def test_windows_repeat_the_episodes_edge_as_lerobot_does(version):
    stats = []
    table = read(DATA / version, stats, delta_timestamps={TOP: STEPS, "action": STEPS})
    assert shown(table, TOP)[9:11] == [[7, 9, 9], [10, 10, 11]]
    for key in (TOP, "action"):
        assert table[f"{key}_is_pad"].to_pylist()[9:11] == [[0, 0, 1], [1, 0, 0]]
    actions = read(DATA / version)["action"].to_pylist()
    assert pixels(table, "action")[10].tolist() == [actions[10], actions[10], actions[11]]
    assert shown(table, WRIST)[10] == 138
    assert stats[0].packets <= 2 * 30


@both_versions
def test_episodes_cameras_and_columns_can_be_chosen(version):
    options = {"episodes": [2, 0], "cameras": [WRIST], "delta_timestamps": {WRIST: [0]}}
    table = read(DATA / version, keep_columns=["index"], **options)
    assert table.schema.names == ["index", f"{WRIST}_is_pad", "row_id", "sample_index", WRIST]
    assert shown(table, WRIST) == [[128 + index] for index in [*range(10), *range(23, 30)]]


def test_a_step_takes_the_nearest_frame_and_fails_beyond_half_a_frame(tmp_path):
    root = shutil.copytree(DATA / "v2.1", tmp_path / "set")
    path = root / "data/chunk-000/episode_000000.parquet"
    steps = pq.read_table(path)
    times = steps["timestamp"].to_numpy() + np.float32([0, -0.015, 0.015, *[0] * 6, 0.02])
    pq.write_table(steps.drop_columns("timestamp").append_column("timestamp", [times]), path)
    table = read(root, episodes=[0], on_error="keep")
    assert shown(table.slice(0, 9), TOP) == list(range(9))
    assert table["error_kind"].to_pylist() == [None] * 9 + ["out_of_range"]


def rewritten(tmp_path, version, file, column, change):
    root = shutil.copytree(DATA / version, tmp_path / "set")
    steps = pq.read_table(path := root / "data/chunk-000" / file)
    values = change(steps[column].to_pylist())
    pq.write_table(steps.drop_columns(column).append_column(column, [values]), path)
    return root


def test_a_late_step_never_shows_the_next_episodes_picture(tmp_path):
    late = lambda times: [time * 1.2 for time in times]  # noqa: E731
    root = rewritten(tmp_path, "v3.0", "file-000.parquet", "timestamp", late)
    assert shown(read(root, episodes=[0], on_error="skip"), TOP) == [0, 1, 2, 4, 5, 6, 7, 8]


def test_files_may_differ_in_the_order_and_width_of_their_columns(tmp_path):
    root = rewritten(tmp_path, "v2.1", "episode_000001.parquet", "action", list)
    assert rd.FrameReader().read(root) == read(DATA / "v2.1")


def test_a_ragged_feature_is_refused_not_shifted_between_rows(tmp_path):
    ragged = lambda rows: [[0.0] * 3, [0.0], *rows[2:]]  # noqa: E731
    with pytest.raises(rd.ManifestError, match="not every action is of shape"):
        read(rewritten(tmp_path, "v3.0", "file-000.parquet", "action", ragged))


def test_one_cameras_missing_file_fails_only_its_steps(tmp_path):
    root = shutil.copytree(DATA / "v2.1", tmp_path / "set")
    (root / f"videos/chunk-000/{WRIST}/episode_000001.mp4").unlink()
    assert shown(read(root, on_error="skip"), TOP) == [*range(10), *range(23, 30)]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"episodes": [3]}, "no episode 3: the dataset's 3 are numbered from 0 to 2"),
        ({"cameras": ["top"]}, f"cameras names 'top'.*{TOP}"),
        ({"delta_timestamps": {TOP: [0.05]}}, "not a whole number of frames at 30 fps"),
        ({"delta_timestamps": {"actoin": [0]}}, "names 'actoin', no feature"),
        ({"sample": "uniform:2"}, "names its own frames"),
    ],
)
def test_a_mistake_is_named(options, cause):
    with pytest.raises(rd.OptionError, match=cause):
        rd.read_lerobot(DATA / "v3.0", **options)


def test_a_folder_that_is_no_known_dataset_is_named(tmp_path):
    with pytest.raises(rd.ManifestError, match="not a LeRobot dataset"):
        rd.read_lerobot(tmp_path)
    (tmp_path / "meta").mkdir()
    (tmp_path / "meta/info.json").write_text(json.dumps({"codebase_version": "v9.0"}))
    with pytest.raises(rd.ManifestError, match=r"v9\.0 dataset"):
        rd.read_lerobot(tmp_path)


def test_shuffled_steps_from_s3_batch_into_torch(ray_cluster, s3):
    s3.put("set", DATA / "v3.0")
    dataset = rd.read_lerobot(
        s3.url("set"),
        storage_options=s3.options,
        delta_timestamps={TOP: STEPS, "action": STEPS},
        keep_columns=["index", "action", "observation.state"],
        shuffle=True,
        backend="pyav",
        num_actors=1,
    ).materialize()
    table = collected(dataset)
    assert table["index"].to_pylist() != list(range(30))
    assert shown(in_order(table), WRIST) == list(range(128, 158))
    (batch,) = dataset.iter_torch_batches(batch_size=30)
    assert (batch[TOP].shape, batch["action"].shape) == ((30, 3, 64, 128, 3), (30, 3, 2))
    assert batch["action_is_pad"].sum() == 9


def test_extract_recognises_a_dataset(ray_cluster, tmp_path):
    options = {"delta_timestamps": {TOP: STEPS}, "backend": "pyav", "num_actors": 0}
    rd.extract(DATA / "v2.1", tmp_path, encoding="png", **options)
    table = in_order(collected(rd.read_extracted(tmp_path)))
    assert shown(table, TOP)[10] == [10, 10, 11]
    assert shown(table, WRIST) == list(range(128, 158))


def changed_info(root, change):
    info = json.loads((root / "meta/info.json").read_text())
    change(info)
    (root / "meta/info.json").write_text(json.dumps(info))


def add_depth_images(root, depth, unit):
    Image.fromarray(depth).save(file := io.BytesIO(), "TIFF")
    (path,) = (root / "data").rglob("*.parquet")
    steps = pq.read_table(path)
    cells = [{"bytes": file.getvalue(), "path": "frame.tiff"}] * len(steps)
    pq.write_table(steps.append_column("depth", [cells]), path)
    about = {"is_depth_map": True, "depth_unit": unit}
    feature = {"dtype": "image", "shape": [*depth.shape, 1], "info": about}
    changed_info(root, lambda info: info["features"].update(depth=feature))


@pytest.mark.parametrize("use_log", [True, False])
def test_depth_from_video_and_from_images_comes_out_in_metres(tmp_path, use_log):
    root = shutil.copytree(DATA / "v3.0", tmp_path / "set")
    levels = np.random.default_rng(0).integers(0, 4096, (30, 64, 128), np.uint16)
    (video,) = (root / "videos" / WRIST).rglob("*.mp4")
    source = "-f rawvideo -pix_fmt gray12le -s 128x64 -r 30 -i -"
    ffmpeg(
        f"{source} -c:v libx265 -preset ultrafast -x265-params lossless=1:log-level=none",
        video,
        levels.tobytes(),
    )
    near, far, shift = 0.1, 4.0, 2.0
    given = {
        "depth_min": near,
        "depth_max": far,
        "shift": shift,
        "use_log": use_log,
        "pix_fmt": "gray12le",
    }
    depth = {"is_depth_map": True} | {f"video.{name}": value for name, value in given.items()}
    changed_info(root, lambda info: info["features"][WRIST].update(info=depth))
    add_depth_images(root, np.array([[500, 1250]], np.uint16), "mm" if use_log else None)
    table, share = read(root), levels / 4095
    images = [np.asarray(Image.open(io.BytesIO(cell["bytes"]))) for cell in pixels(table, "depth")]
    np.testing.assert_array_equal(images, [[[0.5, 1.25]]] * 30)
    low, high = np.log(near + shift), np.log(far + shift)
    metres = np.exp(low + share * (high - low)) - shift if use_log else near + share * (far - near)
    np.testing.assert_allclose(pixels(table, WRIST), metres[..., None], rtol=1e-6)
    assert shown(table, TOP) == list(range(30))
    assert rd.lerobot_stats(root)[WRIST]["mean"] == pytest.approx([metres.mean()])
    with pytest.raises(rd.ManifestError, match=f"{WRIST} is a camera in .* but a depth camera"):
        read([DATA / "v3.0", root])


def test_a_stale_file_index_is_no_obstacle(tmp_path):
    root = shutil.copytree(DATA / "v3.0", tmp_path / "set")
    (path,) = (root / "meta/episodes").rglob("*.parquet")
    episodes = pq.read_table(path).drop_columns("data/file_index")
    pq.write_table(episodes.append_column("data/file_index", [[0, 1, 2]]), path)
    assert shown(read(root), TOP) == list(range(30))


def test_lance_storage_is_refused_by_name(tmp_path):
    root = shutil.copytree(DATA / "v3.0", tmp_path / "set")
    changed_info(root, lambda info: info.update(storage_format="lance"))
    with pytest.raises(rd.ManifestError, match="storage_format lance"):
        read(root)


def test_a_retry_takes_all_of_a_camera_file_that_was_replaced(tmp_path):
    root, out = shutil.copytree(DATA / "v2.1", tmp_path / "set"), tmp_path / "out"
    video = root / "videos/chunk-000" / WRIST / "episode_000000.mp4"
    whole = video.read_bytes()
    ffmpeg(f"-i {str(video).replace(WRIST, TOP)} -frames:v 6", video)  # Short, and the wrong view.
    assert rd.extract(root, out, num_actors=0).errors == 4
    video.write_bytes(whole)
    assert rd.extract(root, out, num_actors=0, retry_errors=True).errors == 0
    assert shown(in_order(pa.concat_tables(extracted(out))), WRIST) == list(range(128, 158))


def test_several_datasets_are_one_whose_windows_stay_in_their_own(tmp_path, s3):
    other = shutil.copytree(DATA / "v2.1", tmp_path / "set")
    changed_info(other, lambda info: info.update(features=dict(reversed(info["features"].items()))))
    options = {"delta_timestamps": {TOP: STEPS}, "storage_options": s3.options}
    table = read([DATA / "v3.0", s3.put("set", other)], **options)
    assert table["dataset_index"].to_pylist() == [0] * 30 + [1] * 30
    assert table["row_id"].to_pylist() == [*range(60)]
    assert shown(table, TOP) == shown(read(other, **options), TOP) * 2
    assert shown(table, WRIST) == [*range(128, 158)] * 2


def test_datasets_that_differ_are_refused_unless_only_what_they_share_is_kept(tmp_path):
    root = shutil.copytree(DATA / "v3.0", tmp_path / "set")
    add_depth_images(root, np.array([[500, 1250]], np.uint16), "mm")
    with pytest.raises(rd.ManifestError, match=r"depth is missing in .* keep_columns"):
        read(both := [DATA / "v2.1", root])
    changed_info(root, lambda info: info["features"].pop(WRIST))
    with pytest.raises(rd.ManifestError, match=r"wrist is a camera in .* but missing"):
        read(both)
    table = read(both, cameras=[TOP], keep_columns=["action", "dataset_index"])
    assert table.schema.names == ["action", "dataset_index", "row_id", "sample_index", TOP]


def test_pooled_statistics_are_those_of_the_rows_that_come_out(tmp_path):
    root = shutil.copytree(DATA / "v2.1", tmp_path / "set")
    (path := root / "meta/episodes.jsonl").write_text(path.read_text().splitlines()[1])
    roots = [DATA / "v3.0", root]
    table, stats = read(roots), rd.lerobot_stats(roots)
    assert len(table) == 43
    for key in ("action", "observation.state", "index", TOP, WRIST):
        values = np.array(pixels(table, key), float)
        values = values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1)
        for name in ("mean", "std", "min", "max"):
            np.testing.assert_allclose(stats[key][name], getattr(values, name)(0), atol=1e-4)
    (path := root / "meta/episodes_stats.jsonl").write_text(path.read_text().splitlines()[0])
    with pytest.raises(rd.ManifestError, match="no statistics of episode 1"):
        rd.lerobot_stats(root)
    path.unlink()
    with pytest.raises(rd.ManifestError, match="has neither"):
        rd.lerobot_stats(root)


def test_joints_in_another_order_and_a_mistyped_first_dataset_are_refused(tmp_path):
    roots = [shutil.copytree(DATA / "v3.0", tmp_path / name) for name in ("ab", "ba")]
    for root in roots:
        changed_info(root, lambda info, r=root: info["features"]["action"].update(names=[*r.name]))
    for call in (read, rd.lerobot_stats):
        with pytest.raises(rd.ManifestError, match="give them one order"):
            call(roots)
    with pytest.raises(rd.ManifestError, match="typo"):
        rd.plan([tmp_path / "typo", roots[0]])
