import inspect
import subprocess
import sys
import typing

import pytest
import torch

import raydecode as rd
from raydecode.options import validated
from raydecode.options.models import (
    CatalogOptions,
    ClusterOptions,
    DatasetOptions,
    ExtractOptions,
    FrameOptions,
    JobOptions,
    LoaderOptions,
)


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        ("size", "320x240", (240, 320)),
        ("size", [240, 320], (240, 320)),
        ("size", "256", 256),
        ("crop", 224, (224, 224)),
        ("sample", "uniform:8", rd.Uniform(8)),
        ("sample", "Uniform:8,stack", rd.Uniform(8, stack=True)),
        ("sample", "fps:30000/1001", rd.Fps(30000 / 1001)),
        ("sample", "keyframes", rd.Keyframes()),
        ("sample", "clips:16,stride=4,count=2,random", rd.Clips(16, 4, 2, True)),
        ("sample", "clips:8,fps=2.5,count=all", rd.Clips(8, count=None, fps=2.5)),
        ("sample", "window:-1,0,1", rd.Window([-1, 0, 1])),
        ("transform", "inspect:signature", inspect.signature),
        ("columns", "uri=path,length=", {"uri": "path", "length": None}),
        ("keep_columns", "a, b", ("a", "b")),
        ("keep_columns", "", ()),
        ("storage_options", "anon=true,key=007", {"anon": True, "key": "007"}),
        ("storage_options", '{"s3": {"anon": true}}', {"s3": {"anon": True}}),
        ("max_cache_bytes", "2GB", 2 << 30),
        ("episodes", "0,2", (0, 2)),
    ],
)
def test_options_can_be_typed_as_text(name, typed, value):
    assert getattr(validated(ExtractOptions, {name: typed}), name) == value


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"sise": 3}, "no option 'sise' here; did you mean size"),
        ({"size": "224x"}, "size: '224x' is no size"),
        ({"size": (0, 3)}, "is no size"),
        ({"size": "99999x99999"}, "over the limit"),
        ({"size": 100, "crop": 200}, "doesn't fit"),
        ({"random_crop": True}, "random_crop needs crop"),
        ({"sample": "uniform"}, "wrong arguments"),
        ({"sample": "uniform:eight"}, "wrong arguments"),
        ({"sample": "uniform:0"}, "whole number from 1"),
        ({"sample": "evenly:8"}, "is no sampler"),
        ({"sample": "uniform:8,stack=2"}, "stack must be true or false"),
        ({"quality": 80, "encoding": "png"}, "quality is for encoding jpeg"),
        ({"sample": rd.Uniform}, "not its class"),
        ({"sample": "clips:4", "tolerance": 1}, "spacing"),
        ({"transform": "no.such:thing"}, "can't import"),
        ({"on_error": "ignore"}, "on_error: should be 'raise', 'skip' or 'keep', not 'ignore'"),
        ({"num_actors": -1}, "num_actors: should be greater"),
        ({"encoding": "tensor", "size": 256}, "needs every frame to have one shape"),
        ({"device": "cuda", "backend": "pyav"}, "needs the torchcodec back end"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(given, cause):
    with pytest.raises(rd.OptionError, match=cause) as caught:
        validated(ExtractOptions, given)
    assert "\n" not in str(caught.value)


def test_an_epoch_must_be_left_to_run():
    with pytest.raises(rd.OptionError, match="start_epoch is 3"):
        validated(DatasetOptions, {"epochs": 3, "start_epoch": 3})


def test_bad_storage_options_are_not_echoed():
    with pytest.raises(rd.OptionError) as caught:
        validated(ExtractOptions, {"storage_options": ["hunter2"]})
    assert "hunter2" not in str(caught.value)


def test_a_dataset_needs_actors():
    with pytest.raises(rd.OptionError, match="FrameReader reads without Ray"):
        rd.read_frames(["a.mp4"], num_actors=0)


@pytest.mark.parametrize(
    ("function", "group"),
    [
        (rd.read_frames, DatasetOptions),
        (rd.read_lerobot, DatasetOptions),
        (rd.extract, ExtractOptions),
        (rd.plan, ExtractOptions),
        (rd.build_index, ClusterOptions),
        (rd.catalog, CatalogOptions),
        (rd.preview, JobOptions),
        (rd.Loader.__init__, LoaderOptions),
        (rd.FrameReader.__init__, FrameOptions),
    ],
)
def test_a_signature_names_the_options_that_are_validated(function, group):
    hints = typing.get_type_hints(
        function, localns=dict.fromkeys(("Dataset", "Table", "Image"), object)
    )
    (keywords,) = typing.get_args(hints.pop("options"))
    assert set(keywords.__annotations__) == set(group.model_fields) - set(hints)
    assert not keywords.__required_keys__
    for name, hint in typing.get_type_hints(keywords, localns={"torch": torch}).items():
        assert {*choices(hint)} == {*choices(group.model_fields[name].annotation)}
        assert group.declared(name)["recorded"] in (True, False)


def choices(hint):
    if typing.get_origin(hint) is typing.Literal:
        return typing.get_args(hint)
    return tuple(choice for each in typing.get_args(hint) for choice in choices(each))


def test_every_public_name_exists():
    assert all(getattr(rd, name) for name in rd.__all__)


@pytest.mark.parametrize(
    "code",
    [
        "import raydecode",
        "from raydecode.cli import main; main(['extract', '--help'])",
        "import raydecode; raydecode.FrameReader(backend='pyav').read([VIDEO])",
    ],
)
def test_ray_and_torch_are_not_imported_without_need(code, plain):
    check = (
        "import atexit, sys; atexit.register(lambda: print({'ray', 'torch'} & set(sys.modules)))"
    )
    script = f"{check}; VIDEO = {plain!r}; {code}"
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert result.stdout.splitlines()[-1] == "set()"
