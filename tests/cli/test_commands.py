import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torchvision.transforms.v2 import functional

import raydecode as rd
from raydecode.cli import doctor
from raydecode.cli.doctor import Check
from raydecode.cli.flags import settings
from raydecode.options.models import ClusterOptions, ExtractOptions
from tests.support import oracle
from tests.support.awkward import read_number
from tests.support.command import command, invoke, run
from tests.support.tables import pixels

pytestmark = pytest.mark.slow


@pytest.fixture
def broken(tmp_path):
    """An environment in which a module can't be imported."""

    def environment(module, error):
        (tmp_path / "shadow").mkdir()
        (tmp_path / f"shadow/{module}.py").write_text(f"raise {error}")
        return {"PYTHONPATH": f"{tmp_path / 'shadow'}{os.pathsep}{os.environ['PYTHONPATH']}"}

    return environment


@pytest.mark.own_cluster
def test_the_main_job_gives_torchs_resize_of_true_frames_without_noise(awkward_videos, tmp_path):
    out = tmp_path / "out"
    result = run(
        "extract", awkward_videos / "h*", out, "--sample", "uniform:8", "--size", "224x224"
    )
    assert result.returncode == 0, result.stderr
    lines = set(result.stderr.splitlines()) - {"starting and planning"}
    assert all("videos, " in line for line in lines), result.stderr
    assert f"{out} holds 216 frames of 27 videos" in result.stdout
    assert "The bottleneck was" in result.stdout
    table, reader = pq.read_table(out), rd.FrameReader(size=(224, 224))
    for row, frame in zip(table.drop_columns("frame").to_pylist(), pixels(table), strict=True):
        whole = oracle.decode_all(row["uri"], "torchcodec")
        true = torch.tensor(whole[int((row["sample_index"] + 0.5) * len(whole) / 8)])
        expected = functional.resize(true.permute(2, 0, 1), [224, 224]).permute(1, 2, 0)
        if "hdr" in Path(row["uri"]).name:  # tests/reader/test_hdr.py judges these colours.
            assert not np.array_equal(frame, expected)
            (expected,) = reader.get_frames_at(row["uri"], [row["frame_index"]])
        np.testing.assert_array_equal(frame, expected)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nowhere/", "out"], "nowhere"),
        (["VIDEO", "out", "--sample", "unifrom:8"], "'unifrom:8' is no sampler"),
        (["VIDEO", "out", "--sise", "8"], "Did you mean"),
        (["VIDEO"], "OUTPUT is missing"),
        (["VIDEO", "VIDEO"], "is a file, but must be a folder"),
        (["VIDEO", "out", "--config", "absent.yaml"], "absent.yaml can't be read"),
    ],
)
def test_a_mistake_is_one_line_before_ray_starts(plain, tmp_path, broken, arguments, cause):
    arguments = [plain if each == "VIDEO" else each for each in arguments]
    result = run("extract", *arguments, cwd=tmp_path, env=broken("ray", "SystemExit(9)"))
    (line,) = result.stderr.splitlines()
    assert result.returncode in (1, 2)
    assert cause in line
    assert not (tmp_path / "out").exists()


def test_a_job_in_which_nothing_succeeds_fails(awkward_videos, tmp_path):
    manifest = awkward_videos / "broken_e*"
    result = run("extract", manifest, tmp_path, "--backend", "pyav", "--json", "--num-actors", 0)
    assert result.returncode == 1
    assert json.loads(result.stdout)["error"].startswith("nothing was extracted")


def test_flags_override_yaml_and_one_file_serves_several_commands(tmp_path):
    config = tmp_path / "job.yaml"
    config.write_text(
        "manifest: in/\noutput: out/\nindex: /i\nsize: [3, 4]\nmax-errors: 5\nseed: 1"
    )
    flags = {"config": str(config), "seed": "2", "size": None, "output": "other/"}
    options, places = settings(ExtractOptions, flags, ("manifest", "output"))
    assert (options.size, options.max_errors, options.seed, places) == (
        (3, 4),
        5,
        2,
        ["in/", "other/"],
    )
    assert settings(ClusterOptions, {"config": str(config)}, ("manifest", "index"))[1] == [
        "in/",
        "/i",
    ]


def test_probe_and_plan_speak_text_and_json(awkward_videos, plain):
    text = invoke("probe", awkward_videos / "h264_b_frames.avi")
    assert "sequential, because some packets have no timestamp" in text
    assert json.loads(invoke("probe", plain, "--json"))["num_frames"] == 100
    assert "Gives:  4 frames in 4 rows" in invoke("plan", plain, "--sample", "fps:1")


def test_probe_takes_several_files_and_goes_on_after_a_bad_one(awkward_videos, plain):
    videos = [awkward_videos / "broken_empty.mp4", plain]
    result = run("probe", *videos, "--backend", "pyav", "--json")
    bad, good = json.loads(result.stdout)
    assert (result.returncode, bad["error_kind"], good["num_frames"]) == (1, "empty_file", 100)
    assert f"the file is empty\n\n{plain}\nframes    100" in invoke("probe", *videos)


def test_probe_describes_each_video_of_a_folder(copies, tmp_path):
    paths = copies(2)
    found = json.loads(invoke("probe", tmp_path / "videos", "--backend", "pyav", "--json"))
    assert [(each["uri"], each["num_frames"]) for each in found] == [(p, 100) for p in paths]


def test_preview_says_when_it_draws_only_some_frames(plain, tmp_path):
    def says_so(source, *flags):
        return "only some of the frames" in invoke("preview", source, tmp_path / "s.png", *flags)

    assert "They may be only" in invoke("preview", plain, tmp_path / "s.png", "--sample", "fps:1")
    assert (says_so(plain), says_so(plain, "--sample", "uniform:3")) == (True, False)
    invoke("extract", plain, out := tmp_path / "out", "--sample", "uniform:5", "--num-actors", 0)
    assert (says_so(out, "--count", 4), says_so(out)) == (True, False)


def test_plan_says_that_it_leaves_a_transform_out(plain):
    assert "before the transform" in invoke("plan", plain, "--transform", "numpy:add")
    assert "transform" not in invoke("plan", plain)


def test_preview_draws_what_a_sampler_would_give(plain, tmp_path):
    assert "Drew 3 pictures" in invoke(
        "preview", plain, tmp_path / "s.png", "--sample", "uniform:3"
    )
    sheet = np.asarray(Image.open(tmp_path / "s.png"))
    assert [read_number(sheet[8:123, x : x + 192]) for x in (8, 208, 408)] == [16, 50, 83]


@pytest.mark.own_cluster
def test_without_ffmpeg_the_demo_falls_back_shows_a_bar_and_draws_a_sheet(tmp_path, broken):
    environment = {**os.environ, **broken("torchcodec", "RuntimeError('Could not load FFmpeg')")}
    screen, terminal = pty.openpty()
    job = subprocess.Popen(
        command("demo", tmp_path / "demo"),
        env=environment | {"TERM": "xterm", "COLUMNS": "160"},
        stdout=subprocess.PIPE,
        stderr=terminal,
    )
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as file, pytest.raises(OSError, match="Input/output"):  # noqa: PT012
        while more := file.read(4096):
            shown += more
    summary = job.communicate()[0].decode()
    assert job.returncode == 0, shown
    assert "Decoding with PyAV, because TorchCodec can't be loaded" in shown.decode()
    assert "━".encode() in shown
    assert "holds 24 frames of 4 videos" in summary
    assert Image.open(tmp_path / "demo/sheet.png").size == (1208, 624)


def test_a_torchcodec_that_found_no_libraries_is_told_so():
    script = (
        "import torchcodec, raydecode; torchcodec.core_library_path = None; raydecode.FrameReader()"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert "FFmpeg's shared libraries are missing; install FFmpeg" in result.stderr


def test_torchcodec_asked_for_by_name_never_falls_back(plain, tmp_path, broken):
    environment = broken("torchcodec", "OSError('libnvrtc.so: cannot open')")
    result = run("extract", plain, tmp_path / "out", "--backend", "torchcodec", env=environment)
    assert result.returncode == 1
    assert "it is a CUDA build and torch is not" in result.stderr


def test_doctor_works_without_torchcodec_and_gives_each_fix(broken, s3):
    environment = broken("torchcodec", "RuntimeError('Could not load FFmpeg')") | s3.environment
    result = run("doctor", s3.url("absent.mp4"), env=environment)
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert (result.returncode, len(lines) < 24) == (1, True)
    assert "ok codecs h264, hevc, vp9, av1 decode with pyav" in lines
    failures = [at for at, line in enumerate(lines) if line.startswith("failed")]
    assert [lines[at].split()[1] for at in failures] == ["torchcodec", "storage"]
    assert lines[failures[0] + 1].startswith("fix install FFmpeg")


def test_doctor_flags_versions_that_differ_between_nodes():
    nodes = {
        name: [Check("torch", "ok", version)] for name, version in zip("abcd", "1112", strict=True)
    }
    findings = doctor.Findings(nodes)
    assert not findings.is_healthy
    assert findings.lines()[:2] == [
        "differs torch      1, on a, b and 1 more",
        "differs torch      2, on d",
    ]
