import io
import os
import resource
import tempfile
import tracemalloc
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raydecode.errors import StorageError
from raydecode.storage import clients
from raydecode.storage import folder as folder_module
from raydecode.storage.folder import Folder

MB = 1 << 20


@pytest.fixture(params=["local", "s3"])
def folder(request, tmp_path):
    if request.param == "local":
        return Folder(tmp_path / "out", None)
    s3 = request.getfixturevalue("s3")
    return Folder(s3.url("out"), s3.options)


def test_the_first_writer_of_a_new_file_wins(folder):
    assert folder.write("inner/a", b"first", only_if_new=True)
    assert not folder.write("inner/a", b"second", only_if_new=True)
    assert (folder.read("inner/a"), folder.sizes("inner")) == (b"first", {"inner/a": 5})


def test_a_draft_that_is_never_published_leaves_nothing(folder):
    with folder.claimed(), folder.draft() as draft:
        draft.sink.write(b"half")
        assert folder.sizes() == {}
    assert folder.sizes("_tmp") == {}


@pytest.fixture
def bucket(s3):
    return Folder(s3.url("out"), s3.options)


def publish(folder, name, *blocks, **how):
    with folder.draft() as draft:
        for block in blocks:
            draft.sink.write(block)
        return draft.publish(name, **how)


def test_the_first_draft_of_a_new_file_wins(folder, large):
    assert publish(folder, "a", large, b"1", only_if_new=True)
    assert not publish(folder, "a", large, b"2", only_if_new=True)
    assert not publish(folder, "a", large, only_if_new=True)
    assert folder.read("a") == large + b"1"


@pytest.mark.parametrize("is_object_store", [True, False])
def test_a_draft_reaches_other_stores(monkeypatch, large, is_object_store):
    if not is_object_store:
        monkeypatch.setattr(folder_module, "_OBJECT_STORES", ())
    folder = Folder(f"memory://{uuid.uuid4().hex}", None)
    assert publish(folder, "a", large, only_if_new=True)
    assert not publish(folder, "a", b"second", only_if_new=True)
    assert (folder.read("a"), folder.sizes("_tmp")) == (large, {})


def test_a_store_without_conditional_writes_is_written_to(bucket, s3, large, monkeypatch):
    monkeypatch.setattr(clients, "_unconditional", set())
    s3.proxy.fail("unconditional")
    assert publish(bucket, "a", large, only_if_new=True)
    assert not publish(bucket, "a", b"second", only_if_new=True)
    assert bucket.write("b", b"first", only_if_new=True)
    assert not bucket.write("b", b"second", only_if_new=True)
    assert (s3.get("out/a"), s3.get("out/b"), s3.proxy.traffic().faults) == (large, b"first", 1)


def test_a_draft_too_large_for_one_put_is_uploaded(bucket, s3, monkeypatch):
    monkeypatch.setattr(clients, "_MAX_S3_PUT", 3)
    assert publish(bucket, "a", b"first", only_if_new=True)
    assert not publish(bucket, "a", b"second", only_if_new=True)
    assert s3.get("out/a") == b"first"


def test_a_remote_draft_is_one_request_in_little_memory(bucket, s3, large):
    publish(bucket, "warm-up", b"")
    s3.proxy.clear()
    in_arrow = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        with bucket.draft() as draft:
            for _ in range(12):
                draft.sink.write(large)
            assert pa.total_allocated_bytes() - in_arrow < MB
            draft.publish("a")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * MB
    assert s3.proxy.traffic().requests == 1
    assert s3.get("out/a") == large * 12


def test_a_killed_writer_would_leave_no_temporary_file(bucket, tmp_path, monkeypatch, large):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with bucket.draft() as draft:
        draft.sink.write(large)
        assert os.listdir(tmp_path) == []


def test_a_full_temporary_folder_is_named(bucket, large):
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(StorageError, match="TMPDIR"), bucket.draft() as draft:  # noqa: PT012
        resource.setrlimit(resource.RLIMIT_FSIZE, (MB, limit[1]))
        try:
            draft.sink.write(large)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limit)


@pytest.mark.parametrize("only_if_new", [False, True])
@pytest.mark.parametrize("fault", ["throttle", "error", "reset"])
def test_a_failed_upload_is_repeated_from_its_start(bucket, s3, large, fault, only_if_new):
    s3.proxy.fail(fault, times=2, method="PUT")
    assert publish(bucket, "a", large, only_if_new=only_if_new)
    assert (s3.get("out/a"), s3.proxy.traffic().faults) == (large, 2)


def test_a_writer_whose_first_reply_was_lost_has_still_won(bucket, s3, large):
    s3.put("out/a", large)
    assert publish(bucket, "a", large, only_if_new=True)
    assert bucket.write("a", large, only_if_new=True)


@pytest.mark.usefixtures("short_deadline")
def test_an_upload_during_an_outage_leaves_nothing(bucket, s3, large):
    s3.proxy.outage()
    with pytest.raises(StorageError, match="still failing"):
        publish(bucket, "a", large)
    assert s3.keys() == []


@pytest.fixture(scope="module")
def parquet():
    """A table, and a file of it in ten row groups of 2 MB."""
    table, file = pa.table({"x": np.random.default_rng(0).random(2_500_000)}), io.BytesIO()
    pq.write_table(table, file, row_group_size=250_000, use_dictionary=False)
    return table, file.getvalue()


def test_parquet_is_read_from_an_open_file(folder, parquet):
    table, data = parquet
    folder.write("a b.parquet", data)
    with folder.open("a b.parquet") as file:
        assert pq.ParquetFile(file).read() == table


def test_one_row_group_is_read_without_the_others(bucket, s3, parquet):
    table, data = parquet
    s3.put("out/a", data)
    s3.proxy.fail("short", times=1, after=2)
    with bucket.open("a") as file:
        assert pq.ParquetFile(file).read_row_group(4) == table.slice(1_000_000, 250_000)
    assert s3.proxy.traffic().faults == 1
    assert s3.proxy.traffic().bytes < len(data) / 3


def test_a_small_file_is_opened_and_read_in_one_request(bucket, s3):
    s3.put("out/a", b"content")
    with bucket.open("a") as file:
        assert (file.seek(-4, os.SEEK_END), file.read(), file.tell()) == (3, b"tent", 7)
    assert s3.proxy.traffic().requests == 1


def test_an_empty_file_is_opened(folder):
    folder.write("a", b"")
    with folder.open("a") as file:
        assert (file.seek(0, os.SEEK_END), file.read()) == (0, b"")


@pytest.mark.parametrize("name", ["missing", "a/inside"])
def test_opening_a_missing_file_says_so(folder, name):
    folder.write("a", b"content")
    with pytest.raises(FileNotFoundError), folder.open(name):
        pass


def test_opening_what_cannot_be_read_is_a_storage_error(bucket, s3, tmp_path):
    s3.put("out/a", b"content")
    s3.proxy.fail("forbid")
    (tmp_path / "a").mkdir()
    for folder in (bucket, Folder(tmp_path, None)):
        with pytest.raises(StorageError, match="/a: can't read it"), folder.open("a"):
            pass


@pytest.mark.usefixtures("short_deadline")
@pytest.mark.parametrize("pre_buffer", [False, True])
def test_a_fault_while_parquet_is_read_is_a_storage_error(bucket, s3, parquet, pre_buffer):
    s3.put("out/a", parquet[1])
    with bucket.open("a") as file:
        reader = pq.ParquetFile(file, pre_buffer=pre_buffer)
        s3.put("out/a", parquet[1][::-1])
        with pytest.raises(StorageError, match="was replaced"):
            reader.read_row_group(2)
        s3.proxy.outage()
        with pytest.raises(StorageError, match="still failing"):
            reader.read_row_group(4)


def test_a_callers_own_error_passes_through_an_open_file(folder):
    folder.write("a", b"content")
    with pytest.raises(OSError, match="corrupt"), folder.open("a"):
        raise OSError("corrupt")
