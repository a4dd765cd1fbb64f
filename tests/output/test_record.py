import json
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

import raydecode as rd
from raydecode.options.models import ExtractOptions
from raydecode.output import receipts
from raydecode.output.migrations import as_made, upgraded
from raydecode.output.receipts import Receipt
from raydecode.output.record import RunRecord, recorded_functions, recorded_options
from raydecode.output.run import Action, decide
from raydecode.storage import versioned
from raydecode.storage.folder import Folder
from tests.support.sabotage import KilledOnce

STORED = Path(__file__).parents[1] / "data/stored/v1/extraction"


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


def test_a_folder_of_the_first_version_repeats_no_frames_to_reach_min_frames():
    def resumed(name, **options):
        given = ExtractOptions(**options)
        manifest = {"rows": 1, "fingerprint": ""}
        old = RunRecord("run", recorded_options(given) | {"sample": name}, manifest, [])
        old = replace(old, raydecode="0.1.0")
        made = as_made(given, old)
        new = RunRecord("run", recorded_options(made), manifest, [])
        assert upgraded(old, new).changes_in(new) == []
        return made.sample

    qwen = "fps:2.0,stack,min_frames=4,max_frames=768,multiple_of=2"
    assert not resumed(qwen, preset="qwen3-vl").repeat
    assert not resumed("fps:16.0,min_frames=17", sample="fps:16,min_frames=17").repeat


def test_an_option_that_a_record_lacks_had_its_default():
    def record(options):
        return RunRecord("run", options, {"fingerprint": ""}, ["frame"])

    plain = record(recorded_options(ExtractOptions(tone_map=False)))
    old = upgraded(record({}), plain)
    assert not old.changes_in(plain)
    flipped = record(recorded_options(ExtractOptions(random_flip=True, tone_map=False)))
    assert old.changes_in(flipped) == ["random_flip was False and is now True"]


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


class Slotted:
    __slots__ = ("_cache", "gain")

    def __init__(self, gain, cache=None):
        self.gain, self._cache = gain, cache

    def __call__(self, frames, rows):
        return frames


def with_default(value):
    def transform(frames, rows, gain=value):
        return frames

    return transform


def bound(value):
    return partial(with_default(0), gain=value)


def linear(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(2, 2))


def record_of(transform):
    options = ExtractOptions(transform=transform)
    functions = recorded_functions(options)
    return RunRecord("", recorded_options(options), {"fingerprint": ""}, [], functions=functions)


@pytest.mark.parametrize(
    "make",
    [
        Slotted,
        with_default,
        lambda n: bound(Path(f"weights-{n}.pt")),
        lambda n: bound(np.arange(5000) == 2500 + n),
        lambda n: bound(torch.full([2], n, dtype=torch.bfloat16)),
        lambda n: bound({"masks": [{n, "a", b"b"}]}),
        lambda n: bound(with_default(n)),
        lambda n: Slotted(v2.Compose([v2.CenterCrop(n)])),
        lambda n: Slotted(linear(n)),
    ],
)
def test_a_transform_with_other_settings_is_another_run_and_an_equal_one_is_not(make):
    first = record_of(make(1))
    assert "now has other arguments, defaults or fields" in first.changes_in(record_of(make(2)))[0]
    twin = record_of(make(1))
    assert not first.changes_in(twin)
    assert first.functions == twin.functions


def test_a_fingerprint_is_the_same_in_another_process_whatever_a_transform_holds():
    script = """
import logging, sys, threading, torch
from tests.output.test_record import Slotted, record_of
logging.getLogger(sys.argv[1])
loop = [{"a", "b", "c"}, logging.getLogger("x"), threading.Lock(), torch.empty(1, device="meta")]
loop.append(loop)
print(record_of(Slotted(loop, object())).functions)
"""
    printed = [
        subprocess.check_output([sys.executable, "-c", script, name], text=True) for name in "ab"
    ]
    assert printed[0] == printed[1] != "{}\n"


def test_a_field_that_is_newer_than_a_stored_file_has_its_default():
    @dataclass(frozen=True)
    class Later(Receipt):
        audio_samples: int = 7

    stored = json.loads(next(STORED.glob("_done/*")).read_text())
    assert versioned.restored(Later, stored, receipts._REQUIRED, "here").audio_samples == 7
    assert RunRecord.load(Folder(STORED, None)).functions == {}
    del stored["parts"]
    with pytest.raises(rd.RunError, match="here is damaged: it lacks 'parts'"):
        versioned.restored(Later, stored, receipts._REQUIRED, "here")


def planned(fingerprint="a", **options):
    manifest = {"rows": 1, "fingerprint": fingerprint}
    return RunRecord(
        "run", recorded_options(ExtractOptions(**options)), manifest, [], plan={"n": 1}
    )


@pytest.mark.parametrize(
    ("stored", "options", "has_samples", "action"),
    [
        (None, {}, False, Action.START),
        (None, {"append": True}, False, Action.START),
        (planned(), {}, True, Action.RESUME),
        (planned(), {"overwrite": True}, True, Action.REPLACE),
        (replace(planned(), deleting=True), {}, True, Action.REPLACE),
        (planned("b"), {"append": True}, True, Action.APPEND),
        (planned(size=8), {}, False, Action.REPLACE),
        (planned("b"), {}, True, "its rows differ"),
        (planned(size=8), {"append": True}, True, "size was 8"),
    ],
)
def test_what_a_call_does_follows_from_the_two_records(stored, options, has_samples, action):
    call = partial(
        decide, stored, planned(), ExtractOptions(**options), lambda _: has_samples, "out"
    )
    if isinstance(action, Action):
        assert call() is action
    else:
        with pytest.raises(rd.RunError, match=action):
            call()
