import pytest

from raydecode.storage.folder import Folder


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
