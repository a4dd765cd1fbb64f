"""An edited sampler or transform is told from the one that began a run, and only that is."""

import importlib
import json
import linecache
import sys

import pytest
from ray import cloudpickle

import raydecode as rd
from raydecode.output.code.code_digest import code_change, code_digest

MODULE = '''
import argparse, dataclasses, enum, functools, logging, re
import numpy as np
import pyarrow as pa
import their_helpers

GAIN, MEAN, UNUSED = 2, [0.5, 0.4], 1
LABELS = pa.table({"label": ["cat"]})
FITTED = argparse.ArgumentParser("a library's object")
FITTED.weights = np.array([24])
ARGS = argparse.Namespace(shift=3, workers=8)
LOG, CALLS, CACHE, MODEL = logging.getLogger("theirs"), [], {}, None


class Mode(enum.Enum):
    SOFT = "soft"


@dataclasses.dataclass
class Settings:
    floor: int = 11


@functools.lru_cache
def cached(n):
    return n * 12


def helper(x):
    """Scales."""
    try:
        return np.add(x, GAIN * MEAN[0]) + ARGS.shift  # Shifted.
    except KeyError:
        pass
    return helper(sum(each * 13 for each in x))


class Base:
    offset = 14

    @staticmethod
    def clip(x):
        return min(x, 15)


class Transform(Base):
    def __init__(self, then):
        self._level, self._model, self._seen, self._then = 16, None, [], then
        self._settings, self._mode = Settings(), Mode.SOFT

    @property
    def model(self):
        if self._model is None:
            self._model = lambda x: x * 17
        return self._model

    @functools.cached_property
    def table(self):
        return [23]

    def __call__(self, x):
        self._seen.append(self.table)
        return self._then(self.model(self.clip(x)))


GROUPS, NETWORK = {"all": []}, None


def load():
    global NETWORK
    NETWORK = NETWORK or int


def make(scale):
    count = 0

    def last(x):
        from their_lazy import late

        global MODEL
        nonlocal count
        count += 1
        MODEL = MODEL or abs
        CALLS.append((LABELS, FITTED))
        CACHE[x] = cached(x)
        GROUPS["all"].append(x)
        load()
        LOG.debug("called with %d", NETWORK(x))
        return their_helpers.add(helper(x)) * scale + late(round(x, ndigits=21))

    return last


transform = Transform(make(18))
# ---
def add(x):
    return x + 19


def unrelated():
    return 22
# ---
def late(x):
    return x + 20
'''
NAMES = ("their_module", "their_helpers", "their_lazy")


@pytest.fixture
def load(tmp_path, monkeypatch):
    def forget():
        for name in NAMES:
            sys.modules.pop(name, None)

    def load(old="", new=""):
        assert old in MODULE
        for name, text in zip(NAMES, MODULE.replace(old, new, 1).split("# ---"), strict=True):
            (tmp_path / f"{name}.py").write_text(text)
        forget()
        importlib.invalidate_caches()
        linecache.clearcache()
        return importlib.import_module(NAMES[0]).transform

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield load
    forget()


def on_another_python(digest):
    return f"3.0:other:{digest.rpartition(':')[2]}"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *((str(number), "99") for number in (*range(11, 22), 23, 24)),
        ("= 2,", "= 3,"),
        ("0.4]", "0.3]"),
        ("shift=3", "shift=4"),
        ('"cat"', '"dog"'),
        ('"soft"', '"hard"'),
        ("np.add", "np.subtract"),
        ("* scale", "/ scale"),
        ("ndigits", "digits"),
        ("KeyError", "IndexError"),
    ],
)
def test_an_edit_to_anything_that_it_uses_is_seen(load, old, new):
    before, after = code_digest(load()), code_digest(load(old, new))
    assert "was edited" in code_change(before, after)
    assert "was edited" in code_change(on_another_python(before), after)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("import argparse", "# A comment.\n\n\nimport argparse"),
        ("Shifted.", "Moved."),
        ('    """Scales."""\n', ""),
        ("return min(x, 15)", "return min(\n            x,\n            15,\n        )"),
        ("def late(x):", '"""Late."""\ndef late(x):'),
        ("0.4], 1", "0.4], 2"),
        ("workers=8", "workers=2"),
        ("22", "99"),
    ],
)
def test_layout_comments_and_what_it_does_not_use_are_no_edit(load, old, new):
    before, after = code_digest(load()), code_digest(load(old, new))
    assert code_change(before, after) is None
    assert code_change(on_another_python(before), after) is None


def test_caches_and_counters_that_it_keeps_are_no_edit(load):
    before = code_digest(transform := load())
    transform(1)
    assert code_digest(transform) == before


def test_a_copy_that_ray_would_send_has_the_same_digest(load):
    before = code_digest(transform := load())
    cloudpickle.register_pickle_by_value(module := sys.modules[NAMES[0]])
    try:
        data = cloudpickle.dumps(transform._then)
    finally:
        cloudpickle.unregister_pickle_by_value(module)
    transform._then = cloudpickle.loads(data)
    assert code_digest(transform) == before


def test_code_with_no_source_is_compared_only_on_one_version_of_python():
    first, same, other = (code_digest(eval(f"lambda x: x + {n}", {})) for n in (1, 1, 2))
    assert code_change(first, same) is None
    assert "was edited" in code_change(first, other)
    assert "ran on Python 3.0" in code_change(on_another_python(first), same)


def sampler_of(text):
    scope = {"__name__": "__main__"}
    exec(f"def first():\n return {text}\ndef sampler(timeline, rng):\n return [first()]", scope)
    return scope["sampler"]


def enclosing(text):
    return lambda timeline, rng: [int(text)]


@pytest.mark.parametrize(
    "make", [sampler_of, enclosing, lambda text: eval(f"lambda timeline, rng: [{text}]", {})]
)
def test_an_edited_sampler_is_refused_until_it_is_allowed(make, copies, tmp_path):
    uris, out, options = copies(2), tmp_path / "out", {"num_actors": 0, "backend": "pyav"}
    rd.extract(uris[:1], out, sample=make("1"), **options)
    assert rd.extract(uris[:1], out, sample=make("1"), **options).units_run == 0
    for count, append in ((1, False), (2, True)):
        with pytest.raises(rd.RunError, match=r"sample .* was edited.*--allow-changed-code"):
            rd.extract(uris[:count], out, sample=make("2"), append=append, **options)
    options |= {"sample": make("2"), "append": True}
    assert rd.extract(uris, out, allow_changed_code=True, **options).frames == 2
    assert rd.extract(uris, out, **options).units_run == 0


def test_a_record_with_no_digest_of_code_resumes_unless_its_closure_differs(plain, tmp_path):
    options = {"num_actors": 0, "backend": "pyav"}
    rd.extract([plain], tmp_path, sample=enclosing("1"), **options)
    record = json.loads((tmp_path / "_run.json").read_text())
    del record["functions"]["sample"]["code"]
    (tmp_path / "_run.json").write_text(json.dumps(record))
    assert rd.extract([plain], tmp_path, sample=enclosing("1"), **options).units_run == 0
    with pytest.raises(rd.RunError, match="--allow-changed-code"):
        rd.extract([plain], tmp_path, sample=enclosing("2"), **options)


def test_a_sampler_that_failed_before_any_sample_can_be_mended(plain, tmp_path):
    options = {"num_actors": 0, "backend": "pyav"}
    with pytest.raises(ZeroDivisionError):
        rd.extract([plain], tmp_path, sample=sampler_of("1 // 0"), **options)
    assert rd.extract([plain], tmp_path, sample=sampler_of("1"), **options).frames == 1
