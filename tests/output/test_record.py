from functools import partial

import pytest

from raydecode.options import ExtractOptions
from raydecode.output.run import RunRecord, recorded_options
from tests.support.sabotage import KilledOnce


def recorded(sampler):
    return recorded_options(ExtractOptions(sample=sampler))["sample"]


def enclosing(value):
    def sampler(timeline, rng):
        return value

    return sampler


@pytest.mark.parametrize(
    "text",
    [
        *("keyframes", "every:1", "fps:0.5", "uniform:8", "uniform:8,stack", "window:-1,0"),
        *("clips:16,stride=4,count=2,random", "clips:8,count=all,fps=2.5"),
    ],
)
def test_a_built_in_sampler_is_recorded_as_it_is_typed(text):
    assert recorded(text) == text


def test_an_option_that_a_record_lacks_had_its_default():
    def record(options):
        return RunRecord("run", options, {"fingerprint": ""}, ["frame"])

    assert not record({}).changes_in(record(recorded_options(ExtractOptions())))
    flipped = record(recorded_options(ExtractOptions(random_flip=True)))
    assert record({}).changes_in(flipped) == ["random_flip was False and is now True"]


@pytest.mark.parametrize(
    "pair",
    [
        (partial(max, default=2), partial(max, default=9)),
        (partial(max, "hunter2"), partial(max, "hunter3")),
        (KilledOnce(None, None, after=4), KilledOnce(None, None, after=8)),
        (KilledOnce(None, None, after=4).__call__, KilledOnce(None, None, after=8).__call__),
        (enclosing([1]), enclosing([2])),
        (enclosing({"key": ["hunter2"]}), enclosing({"key": ["hunter3"]})),
        (lambda timeline, rng: [1], lambda timeline, rng: [2]),
    ],
)
def test_functions_of_one_name_are_told_apart_without_showing_their_text(pair):
    assert recorded(pair[0]) != recorded(pair[1])
    assert "hunter" not in recorded(pair[0])
