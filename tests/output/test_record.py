from functools import partial

import pytest

from raydecode.options import ExtractOptions
from raydecode.output.record import recorded_options
from tests.support.sabotage import KilledOnce


def recorded(sampler):
    return recorded_options(ExtractOptions(sample=sampler))["sample"]


@pytest.mark.parametrize(
    "pair",
    [
        (partial(max, default=2), partial(max, default=9)),
        (partial(max, "hunter2"), partial(max, "hunter3")),
        (KilledOnce(None, None, after=4), KilledOnce(None, None, after=8)),
        (lambda timeline, rng: [1], lambda timeline, rng: [2]),
    ],
)
def test_functions_of_one_name_are_told_apart_without_showing_their_text(pair):
    assert recorded(pair[0]) != recorded(pair[1])
    assert "hunter" not in recorded(pair[0])
