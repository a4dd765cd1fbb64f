"""`errors` and `status` on an index."""

import json
import shutil

import pytest

import raydecode as rd
from raydecode.output.status import status_of
from raydecode.storage.folder import Folder
from tests.support.command import invoke


def test_errors_lists_the_bad_videos_of_an_indexs_last_build(plain, tmp_path):
    (empty := tmp_path / "empty.mp4").touch()
    uris, index = [plain, empty], tmp_path / "index"
    rd.build_index(uris, index, num_actors=0, backend="pyav")
    (row,) = json.loads(invoke("errors", index, "--json"))
    assert (row["uri"], row["kind"], row["outcome"]) == (str(empty), "empty_file", "failed")
    with pytest.raises(rd.RunError, match="what `raydecode index` built"):
        status_of(Folder(index, None))

    shutil.copy(plain, empty)
    rd.build_index(uris, index, num_actors=0, backend="pyav")
    assert json.loads(invoke("errors", index, "--json")) == []


def test_a_users_file_in_the_place_of_the_list_is_not_replaced(plain, tmp_path):
    (theirs := tmp_path / "_errors.json").write_text("{}")
    with pytest.raises(rd.RunError, match="was not written by raydecode"):
        rd.build_index([plain], tmp_path, num_actors=0, backend="pyav")
    assert theirs.read_text() == "{}"
