"""What each step of a job needs of the options. Any combination that meets those needs works.

Each rule raises `OptionError`, before the job starts.
"""

from typing import cast

from raydecode.errors import OptionError
from raydecode.options.models import (
    USUAL_QUALITY,
    DatasetOptions,
    ExtractOptions,
    FrameOptions,
    LoaderOptions,
    Options,
)
from raydecode.sampling import Scenes, Uniform, clip_length_of, has_variable_length
from raydecode.video.pixels.geometry import Buckets

_MOST_EPOCHS = 1_000_000
_IMAGE_FORMATS = {
    "jpeg": ("rgb24", "gray"),
    "png": ("rgb24", "gray", "gray16", "rgba"),
    "mp4": ("rgb24",),
}
"""The encodings that make files, and the pixel formats that each can hold."""


def check(options: Options) -> None:
    _check_needs(options)
    if isinstance(options, FrameOptions):
        _check_selecting(options)
        _check_decoding(options)
        _check_cropping(options)
    if isinstance(options, DatasetOptions):
        _check_streaming(options)
    if isinstance(options, LoaderOptions):
        _check_loading(options)
    if isinstance(options, ExtractOptions):
        _check_encoding(options)
        _check_writing(options)


def _check_needs(options: Options) -> None:
    given = {name: value != type(options).model_fields[name].default for name, value in options}
    for name in filter(given.__getitem__, given):
        if (needed := options.declared(name)["needs"]) and not given[needed]:
            raise OptionError(f"{name} needs {needed}")


def _check_selecting(options: FrameOptions) -> None:
    sampler = options.sample
    if options.tolerance and clip_length_of(sampler) and not isinstance(sampler, Uniform):
        raise OptionError("tolerance would break the spacing of a clip's frames; leave it out")
    if options.tolerance and isinstance(sampler, Scenes):
        raise OptionError("tolerance saves decoding, but Scenes decodes every frame; leave it out")


def _check_decoding(options: FrameOptions) -> None:
    if options.pixel_format != "rgb24" and options.backend == "torchcodec":
        raise OptionError("pixel_format needs the pyav back end; leave out backend")
    if options.gpu and options.backend == "pyav":
        raise OptionError("device cuda needs the torchcodec back end")
    if options.gpu_share and not (options.gpu or options.transform):
        raise OptionError("gpus_per_actor would reserve GPUs for nothing; add device cuda")


def _check_cropping(options: FrameOptions) -> None:
    for name in ("crop_scale", "crop_ratio"):
        if (bounds := getattr(options, name))[0] > bounds[1]:
            raise OptionError(f"{name} must give its lower bound first, not {bounds}")
    if options.crop_scale[1] > 1:
        raise OptionError("crop_scale is a share of the frame's area, so it is at most 1")
    if options.crop and not options.random_resized_crop:
        (height, width), size = options.crop, options.size
        pairs = size.sizes if isinstance(size, Buckets) else [size] * isinstance(size, tuple)
        if (isinstance(size, int) and min(height, width) > size) or any(
            height > pair[0] or width > pair[1] for pair in cast(list[tuple[int, int]], pairs)
        ):
            raise OptionError(f"a crop of {width}x{height} doesn't fit in the resized frame")


def _check_streaming(options: DatasetOptions) -> None:
    epochs, first = options.epochs, options.start_epoch
    if options.num_actors == 0:
        raise OptionError(
            "num_actors is 0, but a Ray dataset needs actors; FrameReader reads without Ray"
        )
    if epochs is not None and first >= epochs:
        raise OptionError(
            f"start_epoch is {first}, but {epochs} epochs end with number {epochs - 1}"
        )
    if epochs is not None and epochs - first > _MOST_EPOCHS:
        raise OptionError(f"epochs is {epochs}, but a pass runs at most {_MOST_EPOCHS:,}")


def _check_loading(options: LoaderOptions) -> None:
    rank, size = options.rank, options.world_size
    if (rank is None) != (size is None) and size != 1:
        raise OptionError("give both rank and world_size, or neither")
    if rank and size and rank >= size:
        raise OptionError(f"rank is {rank}, but {size} ranks count from 0 to {size - 1}")
    if options.on_error == "keep":
        raise OptionError(
            "a batch has no room for a null; on_error skip puts a filler in its place"
        )


def _check_encoding(options: ExtractOptions) -> None:
    encoding, pixel_format = options.chosen_encoding, options.pixel_format
    if options.quality != USUAL_QUALITY and encoding not in ("jpeg", "mp4"):
        raise OptionError(f"quality is for encoding jpeg or mp4, not {encoding}")
    if pixel_format not in _IMAGE_FORMATS.get(encoding, [pixel_format]):
        raise OptionError(
            f"encoding {encoding} can't hold {pixel_format}; use encoding raw, in Parquet"
        )
    if encoding != "tensor":
        return
    if not options.fixed_shape:
        raise OptionError(
            "encoding tensor needs every frame to have one shape; give size as WIDTHxHEIGHT, "
            "or a crop, or use encoding raw"
        )
    if has_variable_length(options.sample):
        raise OptionError("encoding tensor needs clips of one length; use encoding raw")
    if options.transform and options.on_error == "keep":
        raise OptionError(
            "a null tensor needs a shape, and a transform's is unknown; use on_error skip, or "
            "encoding raw"
        )


def _check_writing(options: ExtractOptions) -> None:
    kind = options.format
    if kind != "parquet" and options.chosen_encoding not in _IMAGE_FORMATS:
        raise OptionError(f"format {kind} holds files; use encoding jpeg, png or mp4")
    if kind in ("images", "webdataset") and options.on_error == "keep":
        raise OptionError(f"format {kind} has no file for a failed sample; use on_error skip")
    if options.append and options.overwrite:
        raise OptionError("give either append or overwrite")
