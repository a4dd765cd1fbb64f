"""The ``raydecode`` command keeps the release's flags, JSON and exit statuses."""

import json
import os
import re
import subprocess

import pytest

from tests.golden import runs
from tests.golden.expected import finished_folder
from tests.support.command import command, run


def result_of(*arguments, status=0, **settings):
    done = run(*arguments, "--json", **settings)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", ["extract", "plan", "index", "probe", "preview", "doctor", "demo"])
def test_help_lists_every_released_flag_and_default(name, golden):
    options = run(name, "--help", check=True).stdout.partition("\nOptions:")[2]
    found = []
    for entry in re.split(r"\n  (?=-)", options)[1:]:
        flags = re.findall(r"(?<![\w-])--?[a-z][a-z-]*", re.split(r"\s{2,}", entry)[0])
        default = re.findall(r"(?i)default:\s+([\w.]*\w)[.\]](?:\s|$)", entry)
        found += [*flags, *(f"{flags[0]} is {value}" for value in default)]
    golden.check_includes(f"command/{name} flags", found)


def test_extract_takes_flags_and_yaml_for_the_same_run(golden, tmp_path):
    finished_folder(tmp_path / "out", golden["records/crop"])
    (tmp_path / "m.csv").write_text("uri,label\nplain.mp4,1\n")
    (tmp_path / "job.yaml").write_text(f"manifest: m.csv\noutput: out\nsize: 8\nroot: {runs.ROOT}")
    flags = "--config job.yaml --size 64 --crop 32x32 --random-crop --random-flip"
    result = result_of("extract", *flags.split(), cwd=tmp_path)
    golden.check_includes("command/extract keys", result)
    golden.check("command/extract", [result[key] for key in ("frames", "errors", "units_run")])


def test_plan_and_probe_print_the_releases_json(golden, videos):
    for arguments in (
        "plan plain.mp4 --sample clips:4,stride=2,count=2 --size 64x48",
        "probe pack.bin --offset 512 --length 18501 --backend pyav",
    ):
        result = result_of(*arguments.split(), cwd=videos)
        assert result.items() >= golden.expected(f"command/{arguments}", result).items()


def test_preview_prints_the_releases_json(golden, tmp_path):
    finished_folder(tmp_path / "out", {})
    golden.check("command/preview", result_of("preview", "out", "--count", 4, cwd=tmp_path))
    assert (tmp_path / "sheet.png").read_bytes().startswith(b"\x89PNG")


def test_doctor_prints_the_releases_keys(golden):
    result = json.loads(run("doctor", "--json").stdout)
    ((node, checks),) = result["nodes"].items()
    golden.check_includes("command/doctor keys", [*result, node, *checks[0]])


@pytest.mark.parametrize(
    "arguments", ["extract --sise 8", "extract a.mp4", "index a b --hang-timeout 0", "plan a.csv"]
)
def test_a_mistake_has_the_releases_status_and_cause(arguments, golden, tmp_path):
    done = run(*arguments.split(), "--json", cwd=tmp_path)
    cause = json.loads(done.stdout)["error"]
    assert done.stderr.splitlines()[-1].endswith(cause)
    ours = cause.replace(f"{tmp_path}/", "") if done.returncode == 1 else None  # Else click's.
    golden.check(f"command/{arguments}", [done.returncode, ours])


def test_an_interruption_has_the_releases_status(golden, tmp_path):
    os.mkfifo(config := tmp_path / "job.yaml")
    # Opening the pipe waits until the command has opened it too.
    with subprocess.Popen(command("plan", "--config", config)) as process, config.open("w"):
        process.terminate()
        golden.check("command/interrupted", process.wait())
