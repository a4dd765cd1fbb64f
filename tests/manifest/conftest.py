import pytest

from raydecode.manifest import formats, inputs
from raydecode.manifest.formats import parquet

pytest.register_assert_rewrite("tests.manifest.reading")


@pytest.fixture
def small_shards(monkeypatch):
    """Files are read in blocks of 64 characters or 2 rows, and cut into shards of about 8 rows."""
    monkeypatch.setattr(inputs, "BLOCK_CHARS", 64)
    monkeypatch.setattr(formats, "MAX_TABLE_ROWS", 2)
    monkeypatch.setattr(parquet, "MAX_TABLE_ROWS", 2)
