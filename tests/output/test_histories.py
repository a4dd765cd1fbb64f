"""Random histories of a folder. RAYDECODE_TEST_HISTORIES=300 runs 300 of them.

RAYDECODE_TEST_SHRINK=1 shortens one that fails.

Videos come, change, move and go, the user leaves files about, and runs die at any write. Whenever a
run ends, the folder holds what a fresh extraction would, and the samples of removed videos.
"""

import itertools
import os
import shutil
import tempfile
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import raydecode as rd
from raydecode.runtime import buckets, planner
from raydecode.storage.folder import Draft, Folder
from tests.manifest.reading import tar_of
from tests.support.tiny_videos import OPTIONS, counted, rows_in, video

HISTORIES = int(os.environ.get("RAYDECODE_TEST_HISTORIES", "16"))
FORMATS = ["parquet", "images", "webdataset", "huggingface"]
NAMES = [f"{day}/{name}.avi" for day in ("day1", "day2") for name in ("cam", "door", "yard")]
PHASES = [Phase.generate, *[Phase.shrink] * ("RAYDECODE_TEST_SHRINK" in os.environ)]


class Killed(BaseException):
    pass


class Kill:
    """From its step on, no write or deletion happens, as if the process were dead."""

    def __init__(self, patch):
        self.steps_left, self._lock = None, threading.Lock()
        patch.setattr(Draft, "publish", self._guarded(Draft.publish))
        delete = self._guarded(Folder.delete)
        patch.setattr(
            Folder, "delete", lambda folder, names: [delete(folder, [n]) for n in list(names)]
        )

    def _guarded(self, method):
        def guarded(*arguments, **keywords):
            with self._lock:
                if self.steps_left is not None:
                    if not self.steps_left:
                        raise Killed
                    self.steps_left -= 1
            return method(*arguments, **keywords)

        return guarded


def errors_in(folder):
    rows = pq.read_table(folder / "_errors").to_pylist()
    return counted(rows)


class History(RuleBasedStateMachine):
    def __init__(self, format, kill, scratch):
        super().__init__()
        self.root = Path(tempfile.mkdtemp(dir=scratch))
        self.out, self.options, self.kill = self.root / "out", {"format": format, **OPTIONS}, kill
        self.numbers = itertools.count()
        self.videos, self.labels, self.own_files = {}, {}, {}
        self.stored = {}
        """By its bytes, the pixels of each video that the folder had at the last check."""
        self.may_go = set()
        """The bytes that were replaced, or that a prune was free to delete."""
        self.row_ids = {}
        """By name, of the videos that have been in every manifest since they were extracted."""
        self.is_failing = False

    def teardown(self):
        try:
            if self.videos and not self.is_failing:
                self.append(prune=False, step=None)
        finally:
            shutil.rmtree(self.root)

    @initialize(source=st.sampled_from(["folder", "csv", "tar"]), count=st.integers(1, 5))
    def begin(self, source, count):
        self.source = source
        for name in NAMES[:count]:
            self.put(name, 3, label=1)

    def put(self, name, frames, label):
        """No frames make a file that is no video."""
        number = next(self.numbers)
        self.write(name, video(number, frames) if frames else b"<html>%d</html>" % number)
        self.labels[name] = label

    def write(self, name, data):
        self.videos[name] = data
        if self.source != "tar":
            (self.root / "videos" / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / "videos" / name).write_bytes(data)

    def manifest(self):
        if self.source == "folder":
            return self.root / "videos"
        if self.source == "csv":
            lines = [f"videos/{name},{self.labels[name]}\n" for name in self.videos]
            path, data = self.root / "m.csv", "".join(["uri,label\n", *lines]).encode()
        else:
            members = {}
            for name, data in self.videos.items():
                members |= {name: data, name[:-3] + "cls": str(self.labels[name]).encode()}
            path, data = self.root / "m.tar", tar_of(members)
        if not path.exists() or path.read_bytes() != data:
            path.write_bytes(data)
        return path

    def pick(self, number):
        return sorted(self.videos)[number % len(self.videos)]

    @rule(name=st.sampled_from(NAMES), frames=st.sampled_from([3, 3, 5, 0]))
    def add_or_replace(self, name, frames):
        self.put(name, frames, self.labels.get(name, 1))

    @rule(which=st.integers(0, 5), label=st.sampled_from([2, 3, "cat"]))
    def relabel(self, which, label):
        self.labels[self.pick(which)] = label

    @rule(which=st.integers(0, 5), to=st.sampled_from(NAMES))
    def move(self, which, to):
        """Perhaps over another."""
        if (name := self.pick(which)) != to:
            self.videos[to], self.labels[to] = self.videos.pop(name), self.labels.pop(name)
            if self.source != "tar":
                (self.root / "videos" / to).parent.mkdir(exist_ok=True)
                (self.root / "videos" / name).replace(self.root / "videos" / to)

    @precondition(lambda self: len(self.videos) > 1)
    @rule(which=st.integers(0, 5))
    def remove(self, which):
        name = self.pick(which)
        del self.videos[name], self.labels[name]
        if self.source != "tar":
            (self.root / "videos" / name).unlink()

    @precondition(lambda self: (self.out / "_run.json").exists())
    @rule(which=st.integers(0, 30))
    def leave_a_file(self, which):
        """Beside one of ours and named like it, or else a note."""
        ours = sorted(set(self.out.glob("images/*/*.jpg")) - self.own_files.keys())
        path = self.out / "_notes" / f"{which}.txt"
        if ours and which:
            path = ours[which % len(ours)].with_suffix(".png")
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(b"mine %d" % which)
        self.own_files[path] = path.read_bytes()

    @rule(prune=st.booleans(), step=st.none() | st.integers(0, 24))
    def append(self, prune, step):
        self.run(step, append=True, prune=prune)

    @rule(retry=st.booleans(), step=st.none() | st.integers(0, 24))
    def extract_or_retry(self, retry, step):
        self.run(step, retry_errors=retry)

    def run(self, step, **options):
        self.is_failing = True
        # A stored video may lose its samples if its path comes to hold other bytes, or by a prune.
        self.may_go |= {
            data
            for data, (names, _) in self.stored.items()
            if options.get("prune") or any(self.videos.get(n, data) != data for n in names)
        }
        for name, data in self.videos.items():
            if data in self.stored:
                self.stored[data][0].add(name)
        self.row_ids = {name: n for name, n in self.row_ids.items() if name in self.videos}
        self.kill.steps_left = step
        try:
            report = rd.extract(self.manifest(), self.out, **self.options, **options)
        except Killed:
            report = None
        except rd.RunError as error:
            is_stale = "--append" in str(error) or "the manifest changed" in str(error)
            if not (
                "nothing was extracted" in str(error) or (is_stale and not options.get("append"))
            ):
                raise
            report = None
        finally:
            self.kill.steps_left = None
        if report:
            self.check(report, options)
        assert {path: path.read_bytes() for path in self.own_files} == self.own_files
        self.is_failing = False

    def name_of(self, row):
        return row.get("name") or "/".join(row["uri"].split("/")[-2:])

    def check(self, report, options):
        fresh = self.root / "fresh"
        shutil.rmtree(fresh, ignore_errors=True)
        try:
            rd.extract(self.manifest(), fresh, **self.options)
        except rd.RunError as error:
            assert "nothing was extracted" in str(error)  # noqa: PT017
        rows, expected = rows_in(self.out), rows_in(fresh)
        pixels = {}
        for row in expected:
            pixels.setdefault(self.videos[self.name_of(row)], []).append(repr(row["frame"]))
        current = {frame for frames in pixels.values() for frame in frames}
        listed = [row for row in rows if repr(row["frame"]) in current]
        kept = [row for row in rows if repr(row["frame"]) not in current]
        # A removed row's text can make a column of integers stay text.
        for row in (*listed, *expected):
            row.update({name: str(row[name]) for name in ("label", "cls") if name in row})
        assert counted(listed) == counted(expected)
        assert len({(row["row_id"], row["sample_index"]) for row in rows}) == len(rows)
        assert (report.samples, report.errors) == (len(rows), errors_in(self.out).total())
        assert report.errors == errors_in(fresh).total()

        row_ids = {self.name_of(row): row["row_id"] for row in listed}
        assert row_ids.items() >= {k: v for k, v in self.row_ids.items() if k in row_ids}.items()
        self.row_ids = row_ids

        assert not {self.name_of(row) for row in kept} & self.videos.keys()
        assert not (kept and options.get("prune"))
        frames = Counter(repr(row["frame"]) for row in rows)
        for data, (_, own) in self.stored.items():
            assert data in self.may_go or [frames[frame] for frame in own] == [1] * len(own)
        self.stored = {data: each for data, each in self.stored.items() if frames[each[1][0]]}
        for name, data in self.videos.items():
            if data in pixels:
                self.stored[data] = {name}, pixels[data]
        self.may_go = set()
        self.check_files(rows)

    def check_files(self, rows):
        """Other programs see the same, and nothing more."""
        parts = sorted(self.out.glob("part-*"))
        if self.options["format"] == "images":
            names = pq.read_table(self.out / "metadata.parquet")["file_name"].to_pylist()
            assert sorted(names) == sorted(row["file_name"] for row in rows)
            assert set(self.out.glob("images/*/*.jpg")) == {self.out / name for name in names}
        if self.options["format"] == "webdataset":
            assert sum(part.read_bytes().count(b'"sample_index": ') for part in parts) == len(rows)
        else:
            assert len({pq.read_schema(part).remove_metadata() for part in parts}) <= 1
            assert sum(pq.read_metadata(part).num_rows for part in parts) == len(rows)


@pytest.mark.timeout(120 + 5 * HISTORIES)
@pytest.mark.parametrize("format", FORMATS)
def test_a_folder_agrees_with_its_videos_after_any_history(format, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(buckets, "BUCKET_ROWS", 4)
    monkeypatch.setattr(planner.Planner, "_pack", in_pairs)
    kill = Kill(monkeypatch)
    run_state_machine_as_test(
        seed(FORMATS.index(format))(lambda: History(format, kill, tmp_path)),
        settings=settings(
            max_examples=max(HISTORIES // len(FORMATS), 1),
            stateful_step_count=20,
            deadline=None,
            database=None,
            phases=PHASES,
            suppress_health_check=list(HealthCheck),
        ),
    )


def in_pairs(self, videos, *_):
    """So few videos would each get a unit, but those that share a part are the hard case."""
    for at in range(0, len(videos), 2):
        yield np.concatenate(videos[at : at + 2]), len(videos[at : at + 2])
