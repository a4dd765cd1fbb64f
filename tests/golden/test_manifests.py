"""Manifests give the release's columns, types and values."""

import pytest

import raydecode as rd
from tests.golden import inputs, runs
from tests.golden.expected import summary


@pytest.mark.parametrize("name", inputs.MANIFESTS)
def test_a_table_gives_the_releases_rows(name, golden, videos, tmp_path):
    manifest, options = runs.table_call(name, tmp_path)
    reader = rd.FrameReader(**options | {"root": videos}, backend="pyav", on_error="keep")
    golden.check(f"manifests/{name}", summary(reader.read(manifest), videos))


@pytest.mark.parametrize("url", runs.LISTED)
def test_a_listing_gives_the_releases_rows(url, golden, bucket, memory_store):
    manifest, options = runs.listed_call(url, bucket)
    reader = rd.FrameReader(**options, backend="pyav", sample=rd.Uniform(1))
    golden.check(f"manifests/{url}", summary(reader.read(manifest)))
