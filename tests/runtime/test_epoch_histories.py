"""Random histories of looks, passes and resumes train on each sample once an epoch.

All of ours is real here but the `Dataset` subclass: epochs, states, planning and decoding. Ray Data
is stood in for by `execute`, which always runs to its end before the first batch, and by threads
for the shards. test_epochs.py tries the same on Ray. RAYDECODE_TEST_HISTORIES sets their number.
"""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import islice
from types import SimpleNamespace

import cloudpickle
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import raydecode as rd
from raydecode.jobs.dataset import Passes, _StreamWorker, epochs_of
from raydecode.options import validated
from raydecode.options.models import DatasetOptions
from raydecode.reader.spec import make_spec, manifest_of
from raydecode.runtime import _ray_compat, cluster
from raydecode.runtime.buckets import buckets_of
from raydecode.runtime.executor import Executor
from raydecode.runtime.guard import Protection
from raydecode.runtime.planner import Planner
from raydecode.training import epoch_dataset
from raydecode.training.epochs import Consumer, Split
from tests.support import awkward

ROWS, EPOCHS = 4, 3
READING = {"backend": "pyav", "keep_columns": [], "seed": 3}
CHECKPOINT = []
"""The states that a restarted run's `resume` function finds."""


def some_frames(timeline, rng):
    """One to four, so that nothing but a whole pass tells how many samples an epoch has."""
    return rng.choice(timeline.num_frames, rng.integers(1, 5), replace=False).tolist()


def last_checkpoint():
    return CHECKPOINT


def samples_in(table):
    """Each row's ID, index and frames, and its epoch if it has one."""
    frames = "clip_frame_index" if "clip" in table.schema.names else "frame_index"
    names = [n for n in ("row_id", "sample_index", frames, "epoch") if n in table.schema.names]
    return [tuple(map(str, row.values())) for row in table.select(names).to_pylist()]


@cache
def reference(video, sampler, epoch):
    with rd.FrameReader(sample=sampler, **READING) as reader:
        return samples_in(reader.read([video] * ROWS, epoch=epoch))


class Run:
    """A process that has made the dataset, with a consumer and a state for each worker."""

    def __init__(self, video, given, resume):
        options = validated(DatasetOptions, given | READING)
        manifest = manifest_of([video] * ROWS, options)
        self.spec = make_spec(options, manifest).with_backend("pyav")
        executor = Executor(options)
        buckets = buckets_of(manifest.select(self.spec.input_columns), executor)
        self.passes = Passes(Planner(self.spec, executor, streams=True), buckets, options)
        self.dataset = Consumer((epochs_of(manifest, self.spec, resume),))

    def start(self, workers):
        """Without workers, the dataset is consumed where it was made. Train pickles it."""
        self.config, self.consumers, (self.planning,) = {}, [self.dataset], self.dataset.sources
        if workers:
            dataset, split = copy_of(self.dataset), Split(os.urandom(8).hex(), workers)
            self.consumers = [copy_of(shard) for shard in dataset.shards(split)]
            (self.planning,) = copy_of(dataset).sources
            self.config = {epoch_dataset._SPLIT_KEY: (split, [self.planning.key])}
        self.new_states()

    def new_states(self):
        self.states = [rd.ResumeState(SimpleNamespace(consumer=each)) for each in self.consumers]

    def execute(self, source, config):
        start = epoch_dataset.start_of_execution(source, SimpleNamespace(get_config=config.get))
        worker = _StreamWorker(self.spec, source.key)
        units = (unit for units in self.passes.sources(start) for unit in units())
        blocks = [block for unit in units for block in worker(unit, Protection.NONE)]
        worker.close()
        return pa.concat_tables(blocks) if blocks else pa.table({})

    def loops(self, batch_size, body, consumers=None):
        """Each worker's ``body(batches, state)``. As under Train, all get as many rows."""
        planned, count = [], len(consumers or self.consumers)
        source = consumers[0].sources[0] if consumers else self.planning
        config = {} if consumers else self.config
        barrier = threading.Barrier(count, lambda: planned.append(self.execute(source, config)))

        def loop(number, consumer):
            def opened():
                barrier.wait(60)
                share = planned[0].slice(number * rows(), rows())
                yield from (share.slice(at, batch_size) for at in range(0, rows(), batch_size))

            def rows():
                return len(planned[0]) // count

            return body(consumer.batches(opened(), rows), self.states[number])

        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(loop, range(count), consumers or self.consumers))


def copy_of(value):
    return cloudpickle.loads(cloudpickle.dumps(value))


class Training(RuleBasedStateMachine):
    """The reference is ``epoch`` and ``trained``, the samples of it that the model has seen."""

    video = None
    workers = st.integers(0, 3)
    batch_sizes = st.sampled_from([1, 2, 5, 256])

    @initialize(
        sampler=st.sampled_from([rd.Clips(2, count=3, random=True), some_frames]),
        shuffle=st.booleans(),
        epochs=st.sampled_from([None, None, EPOCHS]),
        start_epoch=st.integers(0, 1),
        workers=workers,
    )
    def begin(self, sampler, shuffle, epochs, start_epoch, workers):
        self.options = {"sample": sampler, "shuffle": shuffle, "epochs": epochs}
        self.options["start_epoch"] = self.epoch = start_epoch
        self.trained, self.is_over = set(), False
        self.saved = [], self.epoch, set()
        self.resume(workers, by_function=True)

    def left(self):
        sampler, epochs = self.options["sample"], self.options["epochs"]
        if not epochs:
            return set(reference(self.video, sampler, self.epoch)) - self.trained
        return {
            (*sample, str(epoch))
            for epoch in range(self.epoch, epochs)
            for sample in reference(self.video, sampler, epoch)
        } - self.trained

    @precondition(lambda self: not self.is_over)
    @rule(batch_size=batch_sizes, steps=st.none() | st.integers(1, 6), saves=st.booleans())
    def train(self, batch_size, steps, saves):
        """A whole pass, or one that breaks. A checkpoint is from inside the loop's last step."""

        def body(batches, state):
            seen, saved = [], None
            for batch in islice(batches, steps):
                seen += samples_in(batch)
                state.update(batch)
                saved = state.state_dict()
            batches.close()
            return seen, saved

        left, (seen, states) = self.left(), zip(*self.run.loops(batch_size, body), strict=True)
        share = len(left) // len(seen)
        expected = min(share, steps * batch_size) if steps else share
        assert [len(each) for each in seen] == [expected] * len(seen)
        samples = {sample for each in seen for sample in each}
        assert len(samples) == expected * len(seen)
        assert samples <= left
        self.trained = self.trained | samples
        if expected == share and self.options["epochs"]:
            self.is_over, self.has_ended = True, steps is None
        elif expected == share:
            self.epoch, self.trained = self.epoch + 1, set()
        if not expected:
            self.run.new_states()  # The old ones got no batch by which to follow this pass.
        elif saves:
            self.saved = list(states), self.epoch, self.trained

    @precondition(lambda self: not self.is_over)
    @rule(crashes=st.lists(workers, min_size=2, max_size=3))
    def crash_again_and_again(self, crashes):
        """Each checkpoint must also hold what its run was resumed from."""
        for workers in crashes:
            self.train(batch_size=1, steps=1, saves=True)
            self.resume(workers, by_function=False)
        self.count()

    @precondition(lambda self: not self.is_over)
    @rule(batch_size=batch_sizes)
    def break_at_once(self, batch_size):
        if len(self.left()) >= len(self.run.consumers):
            for first in self.run.loops(batch_size, lambda batches, _: samples_in(next(batches))):
                assert set(first) <= self.left()

    @rule(batch_size=batch_sizes)
    def take(self, batch_size):
        """Where the dataset was made, and more rows than it has."""
        part = epoch_dataset._after("limit", self.run.dataset, [], {})
        self.run.loops(batch_size, lambda batches, _: list(batches), [part])

    @precondition(lambda self: not self.is_over)
    @rule()
    def count(self):
        """Also a shard's ``schema``, which runs where its passes are planned."""
        for consumer in self.run.consumers:
            consumer.sources[0].post()
        rows = epoch_dataset._keeping_track(lambda _: self.run.execute(source, self.run.config))
        source = self.run.planning
        assert set(samples_in(rows(SimpleNamespace(consumer=Consumer())))) == self.left()

    @precondition(lambda self: self.has_ended)
    @rule(steps=st.none() | st.just(1))
    def pass_again_over_several_epochs(self, steps):
        def body(batches, _):
            return [sample for batch in islice(batches, steps) for sample in samples_in(batch)]

        seen = self.run.loops(1, body)
        share = len(self.at_start) // len(seen)
        assert [len(set(each) & self.at_start) for each in seen] == [
            min(share, steps or share)
        ] * len(seen)

    @rule()
    def save_between_passes(self):
        self.saved = [state.state_dict() for state in self.run.states], self.epoch, self.trained

    @precondition(lambda self: not self.is_over)
    @rule()
    def take_new_states(self):
        self.run.new_states()

    @rule(workers=workers, by_function=st.booleans())
    def resume(self, workers, by_function):
        """The script is run again, and the model goes back to its checkpoint."""
        self.roll_back()
        self.can_restart = bool(by_function and workers)
        resume = last_checkpoint if by_function else list(CHECKPOINT)
        self.run = Run(self.video, self.options, resume)
        self.run.start(workers)

    @precondition(lambda self: self.can_restart)
    @rule(workers=st.integers(1, 3))
    def restart(self, workers):
        """Ray Train starts its workers again, from the dataset that the script made."""
        self.roll_back()
        self.run.start(workers)

    def roll_back(self):
        states, self.epoch, self.trained = self.saved
        CHECKPOINT[:], self.is_over = json.loads(json.dumps(states)), False
        self.at_start, self.has_ended = self.left(), False

    @invariant()
    def every_state_knows_the_epoch(self):
        assert {state.epoch for state in self.run.states} == {self.epoch}


@pytest.fixture
def video(tmp_path, monkeypatch):
    """With it, a dict stands in for the cluster's key-value store."""
    awkward.ffmpeg("-f lavfi -i testsrc2=size=32x32:duration=1 -c:v mpeg4", tmp_path / "a.mp4")
    store = {}
    monkeypatch.setattr(_ray_compat, "is_connected", lambda: True)
    monkeypatch.setattr(_ray_compat, "put", store.__setitem__)
    monkeypatch.setattr(_ray_compat, "get", store.get)
    monkeypatch.setattr(_ray_compat, "first_value", store.setdefault)
    monkeypatch.setattr(cluster, "publish_metrics", lambda _: None)
    return str(tmp_path / "a.mp4")


def test_an_epoch_goes_on_until_the_slowest_worker_has_had_its_share(video):
    options = {"sample": rd.Clips(2, count=3, random=True)}
    run = Run(video, options, [])
    run.start(2)

    def train(batches, state):
        seen = []
        for batch in islice(batches, 2 if state is run.states[1] else None):
            seen += samples_in(batch)
            state.update(batch)
        return seen

    fast, slow = run.loops(1, train)
    assert (len(fast), len(slow)) == (6, 2)
    run = Run(video, options, [state.state_dict() for state in run.states])
    run.start(0)
    (rest,) = run.loops(1, lambda batches, _: [s for each in batches for s in samples_in(each)])
    assert sorted(fast + slow + rest) == sorted(reference(video, options["sample"], 0))


def test_any_history_trains_on_each_sample_once_an_epoch_with_that_epochs_clips(video):
    Training.video = video
    run_state_machine_as_test(
        Training,
        settings=settings(
            max_examples=int(os.environ.get("RAYDECODE_TEST_HISTORIES", 15)),
            stateful_step_count=20,
            derandomize=True,
            phases=[Phase.generate],  # Shrinking would outlast the test's time limit.
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
