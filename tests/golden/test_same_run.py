"""A folder that the release finished is still known for the same run. None of this needs Ray.

Each test puts the options and fingerprint that the release recorded for its call into the
``_run.json`` of one finished folder. `extract` refuses that folder if it now derives others.
"""

import pytest

import raydecode as rd
from tests.golden import runs
from tests.golden.expected import finished_folder


@pytest.fixture
def assert_same_run(golden, tmp_path, caplog):
    def check(name, manifest, options):
        out = finished_folder(tmp_path / "out", golden[f"records/{name}"])
        before = (out / "_run.json").read_bytes()
        assert rd.extract(manifest, out, **options).units_run == 0
        assert (out / "_run.json").read_bytes() == before
        said = [each.message for each in caplog.records if each.name.startswith("raydecode")]
        assert not [each for each in said if "folder/.hidden.mp4 is left out" not in each]

    return check


@pytest.mark.parametrize("name", runs.OPTIONS)
def test_the_same_options_are_the_same_run(name, assert_same_run):
    assert_same_run(name, runs.ONE_ROW, {"root": runs.ROOT, **runs.OPTIONS[name]})


@pytest.mark.parametrize("name", runs.TABLES)
def test_the_same_table_is_the_same_run(name, assert_same_run, tmp_path):
    assert_same_run(name, *runs.table_call(name, tmp_path / "manifest"))


@pytest.mark.parametrize("url", runs.LISTED)
def test_the_same_listing_is_the_same_run(url, assert_same_run, bucket, memory_store):
    assert_same_run(url, *runs.listed_call(url, bucket))


@pytest.mark.parametrize(
    ("name", "manifest", "other"),
    [
        ("none", [{"uri": "plain.mp4", "label": 2}], "none"),
        ("none", [{"uri": "plain.mp4", "label": 1.0}], "none"),
        ("none", runs.ONE_ROW * 2, "none"),
        ("uniform", runs.ONE_ROW, "stack"),
        ("partial", runs.ONE_ROW, "partial of text"),
        ("object", runs.ONE_ROW, "sampler object"),
    ],
)
def test_another_run_is_refused_with_what_changed(name, manifest, other, golden, tmp_path):
    out = finished_folder(tmp_path / "out", golden[f"records/{name}"])
    with pytest.raises(rd.RunError) as raised:
        rd.extract(manifest, out, root=runs.ROOT, **runs.OPTIONS[other])
    message = str(raised.value).replace(f"{tmp_path}/", "")
    golden.check(f"errors/{name} run as {other} on {manifest}", message)
