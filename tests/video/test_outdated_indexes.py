"""The first release's index entries are used only where they are right.

``tests/data/stored/misread`` holds videos like those of `tests.support.misleading`, and the entries
that the release made of them with PyAV.
"""

from contextlib import closing
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import raydecode as rd
from raydecode.options.models import FrameOptions
from raydecode.reader.opener import Opener
from raydecode.stats import Stats
from raydecode.storage import Storage, VideoRef
from raydecode.storage.folder import Folder
from raydecode.stores import index_store
from tests.video.engine import opened

DATA = Path(__file__).parents[1] / "data" / "stored" / "misread"
ENTRIES = {entry["uri"]: entry for entry in pq.read_table(DATA / "entries.parquet").to_pylist()}


def entry_here(name):
    """The release's entry, as if it had been made of the file where it lies."""
    video = VideoRef(str(DATA / name))
    with closing(Storage().open(video, Stats())) as source:
        return ENTRIES[name] | {"key": index_store.key_of(video), "file_version": source.version}


def read_with(entry, name, folder):
    index_store.write_parts(Folder(folder, None), [entry])
    index_store.update_directory(Folder(folder, None))
    options = {"backend": "pyav", "on_error": "keep"}
    bare, indexed = rd.FrameReader(**options), rd.FrameReader(index=folder, **options)
    assert indexed.read([DATA / name]) == bare.read([DATA / name])
    if "encrypted" not in name:
        assert indexed.probe(DATA / name) == bare.probe(DATA / name)
    return indexed.stats.index_hits > 0, indexed.stats.stale_indexes > 0


@pytest.mark.parametrize("name", ENTRIES)
def test_an_old_entry_changes_nothing_and_is_used_if_it_is_right(name, tmp_path):
    is_right = name.startswith("plain")
    assert read_with(entry_here(name), name, tmp_path) == (is_right, not is_right)


@pytest.mark.parametrize("name", [name for name in ENTRIES if "encrypted" not in name])
def test_a_new_entry_of_the_same_video_is_used(name, tmp_path):
    with opened(DATA / name) as video:
        entry = index_store.entry_of(VideoRef(str(DATA / name)), video)
    assert read_with(entry, name, tmp_path) == (True, False)


@pytest.mark.parametrize("name", ["h264_clean_aperture.mp4", "h264_dropped_frames.avi"])
def test_an_old_entry_in_an_extractions_plan_is_checked_too(name):
    with opened(DATA / name) as right:
        entry = ENTRIES[name] | {"file_version": right.source.content_version}
    opener = Opener(FrameOptions(), "pyav")
    with closing(opener.take(VideoRef(str(DATA / name)), required=entry)) as video:
        assert video.index.survey.picture_size == right.index.survey.picture_size
        assert video.index.times.tolist() == right.index.times.tolist()
