"""Seeded kills in first runs, retries and overwrites. RAYDECODE_TEST_KILLS=200 runs 200."""

import io
import itertools
import json
import os
import random
import shutil
import signal
import tarfile
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydecode as rd
from raydecode.output.read import parts_in
from raydecode.storage.folder import Folder
from tests.support import oracle
from tests.support.awkward import read_number
from tests.support.command import run
from tests.support.sources import SOURCES, lay_out, source_in
from tests.support.tables import extracted_rows, in_order, pixels

pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("RAYDECODE_TEST_KILLS", "10"))
STATE = Path.home() / "kills"
SAMPLER = "tests.support.kills:sampler"


@pytest.fixture
def deaths():
    shutil.rmtree(STATE, ignore_errors=True)
    STATE.mkdir()
    (STATE / "deaths").touch()
    yield lambda: (STATE / "deaths").stat().st_size
    shutil.rmtree(STATE)


@pytest.mark.timeout(240 + 10 * KILLS)
@pytest.mark.parametrize("store", ["local", "s3"])
@pytest.mark.parametrize(
    ("actors", "share"),
    [(0, 0.4), pytest.param(2, 0.1, marks=pytest.mark.joins_cluster)],
)
def test_kills_lose_and_double_no_row(
    actors, share, store, awkward_videos, long_video, s3, tmp_path, deaths, request
):
    rng, count = random.Random(f"{actors} {store}"), max(round(KILLS * share), 1)
    points = itertools.accumulate(rng.randint(1, 60) for _ in range(count))
    (STATE / "points").write_text(" ".join(map(str, points)))
    environment = request.getfixturevalue("ray_cluster") if actors else {}
    out = s3.url("out") if store == "s3" else str(tmp_path / "out")
    flags = ["--sample", SAMPLER, "--storage-options", json.dumps(s3.options)]
    (videos := tmp_path / "videos").mkdir()
    plain, other = awkward_videos / "h264_moov_first.mp4", awkward_videos / "h264_cut_copy.mp4"
    for name in "abc":
        shutil.copy(plain, videos / f"{name}.mp4")

    def run_id():
        return (Folder(out, s3.options).read_json("_run.json") or {}).get("run")

    def finish(*arguments):
        """Runs a command again after each kill; an overwrite, only until it has taken effect."""
        before = run_id()
        while (result := run(*arguments, *flags, env=environment)).returncode:
            assert result.returncode == -signal.SIGKILL, result.stderr
            if run_id() != before:
                arguments = [each for each in arguments if each != "--overwrite"]
            try:  # What can be read at all is right.
                check(allow_missing=True)
            except rd.RunError as error:
                assert "holds no extraction" in str(error)  # noqa: PT017

    def check(allow_missing=False):
        parts = parts_in(Folder(out, s3.options), allow_incomplete=allow_missing)
        tables = [table for part in parts for table in part.tables()]
        if not tables:
            assert allow_missing
            return
        table = in_order(pa.concat_tables(tables))
        found = {}
        for row, frame in zip(table.drop_columns("frame").to_pylist(), pixels(table), strict=True):
            found.setdefault(Path(row["uri"]).name, []).append((row["frame_index"], frame))
        for name, frames in found.items():
            indices = [index for index, _ in frames]
            assert len(set(indices)) == len(indices)
            assert allow_missing or indices == [*range(0, lengths[name], 10)]
            assert any(
                all(i < len(true) and (true[i] == frame).all() for i, frame in frames)
                for true in (oracle.decode_all(str(each), "pyav") for each in versions[name])
            )
        assert allow_missing or found.keys() == lengths.keys()

    start = ["extract", videos, out, "--backend", "pyav", "--num-actors", actors]
    while deaths() < count:
        # The small one fails in part. The large one is split, and fails after the first unit.
        (videos / "cut.mp4").write_bytes(plain.read_bytes()[:11_000])
        (videos / "long.mp4").write_bytes(holed(long_video))
        versions = {f"{name}.mp4": [plain] for name in "abc"}
        versions |= {"cut.mp4": [plain, other], "long.mp4": [long_video, other]}
        finish(*start, "--overwrite")
        status = json.loads(run("status", out, *flags[2:], "--json").stdout)
        assert (status["videos_whole"], status["videos_partial"]) == (3, 2)

        for name in ("cut.mp4", "long.mp4"):
            shutil.copy(other, videos / name)
        finish("resume", out, "--retry-errors")
        versions |= {"cut.mp4": [other], "long.mp4": [other]}
        lengths = {name: len(oracle.decode_all(str(v), "pyav")) for name, (v,) in versions.items()}
        check()
        stored = [name for name in Folder(out, s3.options).sizes() if name.startswith("part-")]
        assert (
            len(stored) == json.loads(Folder(out, s3.options).read("_run.json"))["totals"]["parts"]
        )
    assert deaths() == count


def holed(video):
    """The file, with zeros in place of some of its later packets."""
    data = bytearray(Path(video).read_bytes())
    at = len(data) * 3 // 4
    data[at : at + 50_000] = bytes(50_000)
    return bytes(data)


@pytest.mark.parametrize(
    ("format", "encoding", "store"),
    [
        ("images", "png", "local"),
        ("webdataset", "png", "local"),
        ("huggingface", "png", "local"),
        ("parquet", "mp4", "local"),
        ("images", "png", "s3"),
        ("webdataset", "png", "s3"),
        ("images", "mp4", "local"),
        ("webdataset", "mp4", "local"),
        ("huggingface", "png", "s3"),
    ],
)
def test_each_format_survives_kills_as_it_grows(
    format, encoding, store, copies, plain, s3, tmp_path, deaths
):
    rng, count = random.Random(format + store), max(KILLS // 5, 1)
    out = s3.url("out") if store == "s3" else str(tmp_path / "out")
    sampler = "tests.support.kills:clips" if encoding == "mp4" else SAMPLER
    flags = ["--format", format, "--encoding", encoding, "--sample", sampler, "--num-actors", 0]
    flags += ["--append", "--backend", "pyav", "--storage-options", json.dumps(s3.options)]
    copies(3)
    for name in ("!", "~"):  # Kills come in the first run, and in the one that appends.
        shutil.copy(plain, tmp_path / "videos" / f"{name}.mp4")
        before = deaths()
        while True:
            (STATE / "steps").write_bytes(b"")
            (STATE / "points").write_text(
                str(rng.randint(1, 7)) if deaths() < before + count else ""
            )
            result = run("extract", tmp_path / "videos", out, *flags)
            if not result.returncode:
                break
            assert result.returncode == -signal.SIGKILL, result.stderr
        assert deaths() > before
    rows, column = extracted_rows(out, s3.options), "clip" if encoding == "mp4" else "frame"
    shown = [read_number(row[column][0] if encoding == "mp4" else row[column]) for row in rows]
    assert shown == [*range(0, 100, 10)] * 5
    assert [Path(row["uri"]).name for row in rows[::40]] == ["!.mp4", "~.mp4"]
    # What other programs find in the folder is the same.
    assert samples_in_files(out, format, encoding, s3.options) == 50


@pytest.mark.parametrize("name", [*SOURCES, "extraction", "lerobot"])
def test_each_kind_of_source_survives_kills(name, tmp_path, deaths):
    rng, count = random.Random(name), max(KILLS // 5, 1)
    source, options = source_in(lay_out(tmp_path / "in"), name if name in SOURCES else "topics")
    job = {"manifest": source, "sample": SAMPLER, **options}
    if name == "extraction":
        rd.extract(source, tmp_path / "hits", sample="every:10", size=16, num_actors=0, **options)
        job = {"manifest": str(tmp_path / "hits")}
    elif name == "lerobot":
        job = {
            "manifest": [
                str(path) for path in (Path(__file__).parents[1] / "data/lerobot").glob("v*")
            ]
        }
    job |= {"transform": "tests.support.kills:unchanged", "backend": "pyav", "num_actors": 0}
    (config := tmp_path / "job.yaml").write_text(
        json.dumps(job | {"output": str(tmp_path / "out")})
    )
    while True:
        (STATE / "steps").write_bytes(b"")
        (STATE / "points").write_text(str(rng.randint(3, 7)) if deaths() < count else "")
        if not (result := run("extract", "--config", config)).returncode:
            break
        assert result.returncode == -signal.SIGKILL, result.stderr
    assert deaths()
    rows = extracted_rows(tmp_path / "out")
    if name == "lerobot":
        assert [row["index"] for row in rows] == [*range(30)] * 2
    for column in options.get("cameras", ["frame"]) if name != "lerobot" else ():
        assert [read_number(row[column]) for row in rows] == [0, 10, 20, 30]


def samples_in_files(out, format, encoding, options):
    store, root = fsspec.url_to_fs(out, skip_instance_cache=True, **options)
    paths = [path for path in store.find(root) if "/_" not in path.removeprefix(root)]
    if format == "images":
        return sum(path.endswith(encoding) for path in paths)
    files = [
        io.BytesIO(store.cat_file(path)) for path in paths if path.endswith((".tar", ".parquet"))
    ]
    if format == "webdataset":
        names = [name for file in files for name in tarfile.TarFile(fileobj=file).getnames()]
        return sum(name.endswith(encoding) for name in names)
    return sum(pq.read_metadata(file).num_rows for file in files)
