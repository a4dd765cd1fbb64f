"""On Ray itself: what counts as a pass, and what can be resumed.

Most of these read `numbered`, which is made as `read_frames` makes a dataset but starts no actors.
"""

import copy
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

import pyarrow as pa
import pytest
import ray
from ray.runtime_context import RuntimeContext

import raydecode as rd
from raydecode.runtime.ray_data import FunctionSource
from raydecode.training.epoch_dataset import start_of_execution, with_consumer
from raydecode.training.epochs import Consumer, Epochs

pytestmark = pytest.mark.usefixtures("ray_cluster")

ROWS = 6


def numbered(resume=None):
    """Rows that say in ``given`` which epoch they were planned for. Its size is not told."""
    epochs = Epochs({"seed": 0}, resume=resume)

    def reads(context):
        start = start_of_execution(epochs, context)
        rows = [n for n in range(ROWS) if n not in start.consumed.get(start.epoch, ())]
        same = {"sample_index": [0] * len(rows), "given": [start.epoch] * len(rows)}
        return [partial(iter, [pa.table({"row_id": rows, **same})])]

    source = FunctionSource("Numbered", reads, count=1)
    dataset = ray.data.read_datasource(source, override_num_blocks=1)
    return with_consumer(dataset, Consumer((epochs,)))


def of_rays():
    return ray.data.from_items([{"row_id": 9, "sample_index": 0, "given": 9}])


def one_pass(dataset):
    return sorted((row["given"], row["row_id"]) for row in dataset.iter_rows())


def epoch(number, rows=range(ROWS)):
    return [(number, row) for row in rows]


def trained(dataset, steps=None, state=None, batch_size=2, **options):
    """The state as saved inside the last step."""
    state = state or rd.ResumeState(dataset)
    for batch in islice(dataset.iter_batches(batch_size=batch_size, **options), steps):
        state.update(batch)
        saved = json.loads(json.dumps(state.state_dict()))
    return saved


def test_no_look_moves_a_dataset_on_or_voids_its_resume(tmp_path):
    dataset = numbered(resume=[trained(numbered(), steps=1)])
    dataset.schema()
    assert dataset.count() == 4
    dataset.take(1)
    dataset.take(100)
    dataset.take_batch(100)
    dataset.show()
    dataset.limit(100).take_all()
    dataset.materialize()
    dataset.size_bytes()
    dataset.groupby("given").count().take_all()
    dataset.write_parquet(tmp_path)
    next(iter(dataset.iter_batches()))
    for _ in dataset.map(lambda row: row).iter_torch_batches(batch_size=1):
        break
    assert one_pass(dataset) == epoch(0, range(2, ROWS))
    assert dataset.count() == ROWS
    assert one_pass(dataset) == epoch(1)


def test_a_dataset_that_is_made_anew_from_others_ends_their_epochs():
    a, b = numbered(), numbered()
    assert one_pass(a.union(b)) == sorted(epoch(0) * 2)
    assert one_pass(a.mix(b)) == sorted(epoch(1) * 2)
    assert one_pass(b.map_batches(lambda batch: batch).materialize()) == epoch(2)
    assert one_pass(a.filter(lambda row: row["row_id"] < 2)) == epoch(2, range(2))
    assert one_pass(a.union(b)) == sorted(epoch(3) * 2)


def test_inside_one_of_rays_own_datasets_a_look_is_no_epoch_either():
    dataset = numbered()
    of_rays().union(dataset).take(100)
    assert of_rays().union(dataset).count() == ROWS + 1
    assert of_rays().union(dataset).materialize().count() == ROWS + 1
    assert [one_pass(of_rays().union(dataset))[:-1] for _ in range(2)] == [epoch(0), epoch(1)]
    with pytest.raises(rd.OptionError, match="from inside another kind of dataset"):
        one_pass(of_rays().union(numbered(resume=list)))


def test_a_limited_dataset_has_epochs_of_its_own():
    dataset = numbered()
    few = dataset.limit(2)
    assert [one_pass(few), one_pass(few)] == [epoch(0, range(2)), epoch(1, range(2))]
    assert one_pass(dataset) == epoch(0)


@pytest.mark.parametrize("options", [{}, {"batch_size": 4, "drop_last": True}])
def test_a_state_from_the_last_step_resumes_with_the_next_epoch(options):
    saved = trained(numbered(), **options)
    dataset = numbered(resume=lambda: [saved])
    assert rd.ResumeState(dataset).epoch == 1
    assert one_pass(dataset) == epoch(1)


def test_a_dataset_leaves_out_what_is_loaded_into_its_state():
    saved, dataset = trained(numbered(), steps=2), numbered()
    rd.ResumeState(dataset).load_state_dict(saved)
    assert one_pass(dataset) == epoch(0, range(4, ROWS))


def test_a_loop_carries_on_where_one_broke_and_looks_inside_it_change_nothing():
    dataset = numbered()
    state, rows = rd.ResumeState(), []
    trained(dataset, 1, state)
    state = copy.deepcopy(state)
    for batch in dataset.iter_batches(batch_size=2):
        dataset.take(1)
        state.update(batch)
        rows += batch["row_id"].tolist()
    assert rows == [2, 3, 4, 5]
    assert state.epoch == state.state_dict()["epoch"] == 1


def test_loops_that_keep_stopping_early_are_told_that_they_repeat_an_epoch(caplog):
    dataset = numbered()
    with caplog.at_level(logging.WARNING, "raydecode"):
        for _ in range(3):
            assert "again" not in caplog.text
            list(islice(dataset.iter_batches(batch_size=1), 2))
    assert "each gave epoch 0 again" in caplog.text


def test_validating_on_a_hashed_split_leaves_the_training_epoch_alone():
    def split(dataset):
        return dataset.streaming_train_test_split(0.5, split_type="hash", hash_column="row_id")

    train, _ = split(numbered())
    whole = one_pass(split(numbered())[0])
    train, test = split(numbered(resume=[trained(train, steps=1, batch_size=1)]))
    rd.ResumeState(train)
    assert len(one_pass(test)) == ROWS - len(whole) > 0
    assert one_pass(train) == whole[1:] != []


SPLITS = {
    "train_test_split": lambda dataset: dataset.train_test_split(0.5)[0],
    "split_at_indices": lambda dataset: dataset.materialize().split_at_indices([2])[0].limit(1),
    "streaming_train_test_split": lambda dataset: dataset.streaming_train_test_split(0.1)[0],
    "random_sample": lambda dataset: dataset.random_sample(1),
}
OTHERS = {
    "union": lambda dataset: dataset.union(numbered()),
    "mix": lambda dataset: dataset.mix(of_rays()),
    "zip": lambda dataset: dataset.zip(numbered()),
}


@pytest.mark.parametrize(("step", "take"), (SPLITS | OTHERS).items())
def test_what_cant_be_resumed_exactly_is_refused(step, take):
    dataset = numbered()
    states, taken = [rd.ResumeState(), rd.ResumeState(dataset)], take(dataset)
    with pytest.raises(rd.OptionError, match=f"after {step}"):
        rd.ResumeState(taken)
    batch = taken.take_batch(1)
    for state in states:
        with pytest.raises(rd.OptionError, match=f"after {step}"):
            state.update(batch)
    if step in SPLITS:
        with pytest.raises(rd.OptionError, match=f"resume= and then {step}"):
            take(numbered(resume=list))


def test_a_state_follows_neither_a_limit_nor_a_materialized_dataset_twice():
    with pytest.raises(rd.OptionError, match="after limit"):
        rd.ResumeState(numbered().limit(2))
    dataset = numbered().materialize()
    assert trained(dataset)["epoch"] == 1
    with pytest.raises(rd.OptionError, match="after materialize"):
        trained(dataset)


def test_shards_end_an_epoch_together_and_a_look_at_them_ends_none():
    def train(shard):
        state, shard_copy = rd.ResumeState(shard), copy.copy(shard)
        first = state.epoch
        next(iter(shard.iter_batches()))
        rows = one_pass(shard_copy)  # As in a task.
        return first, rows, state.epoch, trained(shard, state=state)

    dataset = numbered(resume=partial(list, [trained(numbered(), steps=1)]))
    with ThreadPoolExecutor(2) as pool:
        firsts, rows, seconds, saved = zip(
            *pool.map(train, dataset.streaming_split(2, equal=True)), strict=True
        )
    assert (firsts, seconds) == ((0, 0), (1, 1))
    assert sorted(rows[0] + rows[1]) == epoch(0, range(2, ROWS))
    assert one_pass(dataset) == one_pass(numbered(resume=saved)) == epoch(2)
    assert len(one_pass(numbered(resume=saved[:1]))) == ROWS // 2


def test_only_a_second_split_without_a_function_is_warned_of_starting_over(caplog, monkeypatch):
    monkeypatch.setattr(ray.data.Dataset, "streaming_split", lambda *_: [])
    unsplit, resumed, replayed = numbered(), numbered(resume=list), numbered()
    for actor in ("first", "restarted"):
        monkeypatch.setattr(RuntimeContext, "get_actor_id", lambda _, actor=actor: actor)
        one_pass(unsplit.iterator())
        resumed.streaming_split(2)
        assert "starting over" not in caplog.text
        replayed.streaming_split(2)
    assert "starting over" in caplog.text


def test_a_state_that_doesnt_say_whether_its_epoch_ended_loses_no_epoch(plain):
    """The first two releases' don't, and ``Fps`` doesn't tell how many samples there are."""
    options = {"sample": rd.Fps(1), "backend": "pyav", "size": 16, "num_actors": 1}
    dataset = rd.read_frames([plain], **options)
    state, (batch,) = rd.ResumeState(dataset), dataset.iter_batches()
    state.update({"row_id": batch["row_id"][1:], "sample_index": batch["sample_index"][1:]})
    other = rd.ResumeState(dataset)
    other.update({"row_id": batch["row_id"][:1], "sample_index": batch["sample_index"][:1]})
    saved = [each.state_dict() for each in (state, other)]
    for each in saved:
        del each["finished"]
    assert rd.ResumeState(rd.read_frames([plain], resume=saved, **options)).epoch == 1


def test_a_sampler_whose_closure_changed_resumes_only_if_that_is_allowed(plain):
    def every(step):
        return lambda timeline, rng: range(0, timeline.num_frames, step)

    read = partial(rd.read_frames, [plain], backend="pyav")
    saved = rd.ResumeState(read(sample=every(10))).state_dict()
    read(sample=every(10), resume=saved)
    with pytest.raises(rd.OptionError, match=r"was edited.*allow_changed_code=True"):
        read(sample=every(20), resume=saved)
    read(sample=every(20), resume=saved, allow_changed_code=True)
    with pytest.raises(rd.OptionError, match="sample was"):
        read(sample=rd.Fps(1), resume=saved, allow_changed_code=True)
