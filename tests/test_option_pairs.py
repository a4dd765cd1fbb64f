"""Every pair of options gives a plain reference's rows and pixels, or is refused at once.

Each job reads an ordinary video and an HDR one, both from disk and over HTTP. They are anamorphic,
and have sound, a second stream, and a cut to a dark scene.
"""

import functools
import itertools
import math
import re
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image

import raydecode as rd
from raydecode.options.models import ExtractOptions, FrameOptions
from raydecode.reader import rng
from tests.support import awkward, fake_nvdec, servers
from tests.support.tables import extracted_rows, rows_of

FRAMES, CUT, PIXEL_ASPECT = 12, 6, 4 / 3


def flipped(frames, rows, axis=-3):
    return np.flip(frames.cpu().numpy(), axis)


CASES = {
    "backend": ["pyav", "torchcodec"],
    "columns": [{"end": "until"}],
    "column_names": [["uri", "until", "boxes"]],
    "delimiter": ["^"],
    "uri_template": ["{stem}.mkv"],
    "root": ["folder"],
    "storage_options": [{"timeout": 60}],
    "keep_columns": [[]],
    "sample": ["uniform:4", "clips:3,stride=2,count=2", "scenes:2", "scenes"],
    "tolerance": [0.11],
    "size": [40, (36, 44), rd.PixelBudget(2400, multiple_of=4, max_clip_pixels=9600)],
    "fit": ["cover", "contain"],
    "fill": [114],
    "interpolation": ["bicubic", "nearest"],
    "antialias": [False],
    "crop": [24],
    "random_crop": [True],
    "random_resized_crop": [True],
    "crop_scale": [(0.5, 0.9)],
    "crop_ratio": [(1, 2)],
    "views": [2],
    "random_flip": [True],
    "annotations": [{"boxes": "xyxy"}],
    "geometry": [True],
    "seed": [7],
    "pixel_format": ["gray", "gray16", "rgba", "rgb48"],
    "stream_index": [1],
    "tone_map": [False],
    "square_pixels": [True],
    "audio": [8000],
    "audio_channels": [2],
    "measure": [["brightness"]],
    "drop": [{"black": 75}],
    "transform": [flipped],
    "transform_kwargs": [{"axis": -2}],
    "transform_batch_size": [3],
    "on_error": ["keep"],
    "index": ["index"],
    "proxies": ["proxies"],
    "precision": ["fast"],
    "num_threads": [2],
    "device": ["cuda"],
    "max_open_videos": [1],
    "max_cache_bytes": [0],
    "max_row_bytes": ["1MB"],
    "encoding": ["tensor", "raw", "jpeg", "png", "mp4"],
    "format": ["images", "webdataset", "huggingface"],
    "quality": [98],
    "raw_audio": [True],
    "overwrite": [True],
    "append": [True],
    "prune": [True],
    "retry_errors": [True],
    "max_errors": [0],
    "allow_changed_code": [True],
}
"""Each option's values that behave in ways of their own."""
NOT_PAIRED = {
    "it stands for other options": ["preset"],
    "it is for LeRobot datasets": ["episodes", "delta_timestamps"],
    "it is for other sources, whose own tests pair it": ["cameras", "max_skew", "image_fps"],
    "it places actors": ["num_actors", "cpus_per_actor", "gpus_per_actor", "hang_timeout"],
}
NEEDS = {
    "fit": {"size": (36, 44)},
    "fill": {"size": (36, 44), "fit": "contain"},
    "random_crop": {"crop": 24},
    "random_resized_crop": {"crop": 24},
    "crop_scale": {"crop": 24, "random_resized_crop": True},
    "crop_ratio": {"crop": 24, "random_resized_crop": True},
    "views": {"crop": 24},
    "audio_channels": {"audio": 8000},
    "transform_kwargs": {"transform": flipped},
    "transform_batch_size": {"transform": flipped},
    "quality": {"encoding": "jpeg"},
    "prune": {"append": True},
}


def job_of(pair):
    """The two options, and those without which they mean nothing."""
    options = {name: value for each in pair for name, value in NEEDS.get(each, {}).items()} | pair
    if options.get("encoding") == "tensor":
        options.setdefault("crop", 24)
    if "proxies" in options and "random_resized_crop" not in options:
        options.setdefault("size", 40)
    return options


def refused_pair(options):
    """The two options that have no meaning together, if any."""
    get = options.get
    sample, encoding, pixels = get("sample", ""), get("encoding"), get("pixel_format")
    gives_clips = (
        sample.startswith("clips") or sample == "scenes" or (encoding, sample) == ("mp4", "")
    )
    cant_hold = {
        "jpeg": ("gray16", "rgba", "rgb48"),
        "png": ("rgb48",),
        "mp4": CASES["pixel_format"],
    }
    pairs = {
        ("backend", "pixel_format"): get("backend") == "torchcodec" and pixels,
        ("backend", "device"): get("backend") == "pyav" and get("device"),
        ("tolerance", "sample"): get("tolerance") and (gives_clips or "scenes" in sample),
        ("encoding", "pixel_format"): pixels in cant_hold.get(encoding, ()),
        ("format", "pixel_format"): get("format") and pixels == "rgb48",
        ("format", "encoding"): get("format") and encoding in ("tensor", "raw"),
        ("format", "on_error"): get("format") in ("images", "webdataset") and get("on_error"),
        ("encoding", "sample"): (encoding, sample) == ("tensor", "scenes")
        or (encoding == "mp4" and not gives_clips),
        ("quality", "encoding"): get("quality") and encoding not in ("jpeg", "mp4"),
        ("append", "overwrite"): get("append") and get("overwrite"),
    }
    return next(filter(pairs.get, pairs), None)


def pairs_with(name):
    """With each option that follows it."""
    later = list(CASES)[list(CASES).index(name) + 1 :]
    values = ((other, value) for other in later for value in CASES[other])
    for own, (other, value) in itertools.product(CASES[name], values):
        yield {name: own, other: value}


# The reference


@functools.cache
def pictures(path, stream, pixel_format):
    """A start-to-end decode."""
    flags = "BICUBIC" if pixel_format == "rgb24" else 0x4 | 0x40000 | 0x2000
    with av.open(str(path)) as container:
        frames = container.decode(container.streams[stream])
        converted = (frame.reformat(format=pixel_format, interpolation=flags) for frame in frames)
        return [np.atleast_3d(frame.to_ndarray()) for frame in converted]


def resized(image, shape, options):
    mode = options.get("interpolation", "bilinear")
    how = {} if mode == "nearest" else {"antialias": options.get("antialias", True)}
    batch = torch.from_numpy(image.astype(np.float32)).permute(2, 0, 1)[None]
    mode = mode.replace("nearest", "nearest-exact")
    batch = torch.nn.functional.interpolate(batch, shape, mode=mode, **how)
    return (
        batch[0]
        .permute(1, 2, 0)
        .round()
        .clamp(0, np.iinfo(image.dtype).max)
        .numpy()
        .astype(image.dtype)
    )


def tone_mapped(signal):
    """BT.2100's PQ, to BT.709 by Hable's curve from a peak of 1,000 nits."""

    def hable(x):
        return (x * (0.15 * x + 0.05) + 0.004) / (x * (0.15 * x + 0.5) + 0.06) - 0.02 / 0.3

    root = (signal / 65535) ** (32 / 2523)
    light = 100 * ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (8192 / 1305)
    light @= [[1.6605, -0.1246, -0.0182], [-0.5876, 1.1329, -0.1006], [-0.0728, -0.0083, 1.1187]]
    peak = light.max(axis=2, keepdims=True).clip(1e-6)
    light *= hable(peak) / peak / hable(10)
    return (light.clip(0, 1) ** (1 / 2.4) * 255).round().astype(np.uint8)


def whole_frame(path, index, options, length):
    pixel_format = options.get("pixel_format", "rgb24")
    maps = (
        path.stem == "hdr" and "tone_map" not in options and pixel_format[-2:] not in ("16", "48")
    )
    name = (
        "rgb48le"
        if maps
        else {"gray16": "gray16le", "rgb48": "rgb48le"}.get(pixel_format, pixel_format)
    )
    image = pictures(path, options.get("stream_index", 0), name)[index]
    height, width = image.shape[:2]
    width = round(width * PIXEL_ASPECT) if "square_pixels" in options else width
    shape = size = options.get("size", (height, width))
    if isinstance(size, int):
        shape = size, int(size * width / height)
    elif isinstance(size, rd.PixelBudget):
        shrink = math.sqrt(height * width / min(2400, 9600 / length))
        shape = tuple(int(side / shrink / 4) * 4 for side in (height, width))
    elif fit := options.get("fit"):
        scale = (max if fit == "cover" else min)(size[0] / height, size[1] / width)
        shape = round(height * scale), round(width * scale)
    image = resized(image, shape, options)
    if not maps:
        return image
    rgb = tone_mapped(image)
    if pixel_format == "gray":
        return (rgb @ [0.2126, 0.7152, 0.0722]).round().astype(np.uint8)[..., None]
    return np.dstack([rgb, np.full(shape, 255, np.uint8)]) if pixel_format == "rgba" else rgb


def fitted(image, options):
    if "fit" not in options or not isinstance(size := options["size"], tuple):
        return image
    top, left = (abs(old - new) // 2 for old, new in zip(image.shape, size, strict=False))
    if options["fit"] == "cover":
        return image[top : top + size[0], left : left + size[1]]
    level = options.get("fill", 0) * np.iinfo(image.dtype).max // 255
    ground = np.full((*size, image.shape[2]), level, image.dtype)
    ground[..., 3:] = 255
    ground[top : top + len(image), left : left + image.shape[1]] = image
    return ground


def cut_out(image, options, row_id, number):
    def draw(purpose, *more):
        return rng.draws(purpose, options.get("seed", 0), 0, [row_id], [number], *more)[0]

    rows, columns = image.shape[:2]
    if side := options.get("crop"):
        height = width = side
        top, left = round((rows - side) / 2), round((columns - side) / 2)
        if "random_resized_crop" in options:
            least, most = options.get("crop_scale", (0.08, 1))
            narrow, wide = options.get("crop_ratio", (3 / 4, 4 / 3))
            for attempt in range(10):
                area = rows * columns * (least + draw(rng.CROP_AREA, attempt) * (most - least))
                ratio = narrow * (wide / narrow) ** draw(rng.CROP_RATIO, attempt)
                height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
                if is_placed := height <= rows and width <= columns:
                    break
            else:
                height, width = rows, min(columns, round(rows * wide))
                top, left = 0, (columns - width) // 2
        else:
            is_placed = "random_crop" in options
            left = number % 2 * (columns - side) if "views" in options else left
        if is_placed:
            top = int(draw(rng.CROP_TOP) * (rows - height + 1))
            left = int(draw(rng.CROP_LEFT) * (columns - width + 1))
        image = resized(image[top : top + height, left : left + width], (side, side), options)
    return image[:, ::-1] if "random_flip" in options and draw(rng.FLIP) < 0.5 else image


def chosen_frames(options):
    """For each sample, a frame's index or a list of them."""
    default = [[*range(FRAMES)]] if options.get("encoding") == "mp4" else range(FRAMES)
    return {
        "uniform:4": [0, 4, 6, 10] if "tolerance" in options else [1, 4, 7, 10],
        "clips:3,stride=2,count=2": [[2, 4, 6], [6, 8, 10]],
        "scenes:2": [1, 4, 7, 10],
        "scenes": [[*range(CUT)], [*range(CUT, FRAMES)]],
    }.get(options.get("sample"), default)


def brightness(clip):
    levels = np.vstack(clip >> 8 * (clip.itemsize - 1)).astype(np.uint8)
    return np.mean(Image.fromarray(levels[..., 0] if clip.shape[3] == 1 else levels).convert("L"))


def reference(paths, options):
    """Each sample's row ID, number, frame indices, brightness, and pixels as a clip."""
    samples = [each for each in chosen_frames(options) for _ in range(options.get("views", 1))]
    for (row_id, path), (number, chosen) in itertools.product(enumerate(paths), enumerate(samples)):
        indices = np.atleast_1d(chosen)
        frames = (whole_frame(path, index, options, len(indices)) for index in indices)
        clip = np.array(
            [cut_out(fitted(frame, options), options, row_id, number) for frame in frames]
        )
        if (level := brightness(clip)) >= options.get("drop", {}).get("black", 0):
            axis = options.get("transform_kwargs", {}).get("axis", -3)
            yield (
                row_id,
                number,
                chosen,
                level,
                np.flip(clip, axis) if "transform" in options else clip,
            )


def least_psnr(options):
    """The stated bound of the roughest thing that was asked for. Others differ only by rounding."""
    if options.get("encoding", "jpeg" * ("format" in options)) in ("jpeg", "mp4"):
        return 30
    return 35 if options.keys() & {"proxies", "precision", "device"} else 44


# The jobs


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """A folder with the videos, their index and their proxies, and the URL that serves it."""
    folder = tmp_path_factory.mktemp("pairs")
    wave = "sin(X/7+N/3)*cos(Y/6)", "sin(Y/5-N/3)*cos(X/11+1)"
    luma = f"if(lt(N,{CUT}),150+60*{wave[0]},42+20*{wave[1]})"
    scene = f"geq=lum='{luma}':cb='128+6*sin(X/19)':cr='128+6*cos(Y/17)',setsar=4/3"
    inputs = (f'-f lavfi -i "color=s={size}:r=10:d=1.2,{scene}"' for size in ("96x64", "80x60"))
    common = (
        f"{' '.join(inputs)} {awkward.SINE} -map 0 -map 1 -map 2 -t 1.2 -crf 8 -g 6 -sc_threshold 0"
    )
    pq = "-color_trc smpte2084 -color_primaries bt2020 -colorspace bt2020nc"
    for name, colors in {"plain": "-pix_fmt yuv420p", "hdr": f"-pix_fmt yuv420p10le {pq}"}.items():
        awkward.ffmpeg(f"{common} {colors} -c:a flac", folder / f"{name}.mkv")
    with servers.file_server(folder) as server:
        videos = [f"{at}/{name}.mkv" for at in (folder, server.url) for name in ("plain", "hdr")]
        rd.build_index(videos, folder / "index", num_actors=0)
        rd.build_proxies(videos, folder / "proxies", size=48, num_actors=0)
        yield folder, videos


def run(options, place, output):
    """The job's rows: from a `FrameReader` if that takes the options, else from `extract`."""
    folder, videos = place
    lines = [f"{'stem' if 'uri_template' in options else 'uri'},until,boxes"]
    for uri in videos:
        uri = uri.removeprefix(f"{folder}/") if "root" in options else uri
        lines.append(
            f"{uri.removesuffix('.mkv') if 'uri_template' in options else uri},99,[0 0 999 999]"
        )
    given = options | {n: folder / options[n] for n in options.keys() & {"index", "proxies"}}
    given |= {"root": folder} if "root" in options else {}
    given |= {"column_names": lines.pop(0).split(",")} if "column_names" in options else {}
    (manifest := output.with_suffix(".csv")).write_text(
        "\n".join(lines).replace(",", options.get("delimiter", ","))
    )
    if options.keys() <= FrameOptions.model_fields.keys():
        with rd.FrameReader(**given) as reader:
            return rows_of(reader.read(manifest))
    rd.extract(manifest, output, num_actors=0, **given)
    return extracted_rows(output)


def check(rows, expected, options):
    assert [(row["row_id"], row["sample_index"]) for row in rows] == [e[:2] for e in expected]
    for row, (_, _, chosen, level, clip) in zip(rows, expected, strict=True):
        is_clip = isinstance(chosen, list)
        assert row["clip_frame_index" if is_clip else "frame_index"] == chosen
        found = np.array(row["clip"] if is_clip else [row["frame"]])
        assert (found.shape, found.dtype) == (clip.shape, clip.dtype)
        error = np.square((found.astype(float) - clip) / np.iinfo(clip.dtype).max).mean()
        assert -10 * np.log10(error + 1e-12) >= least_psnr(options)
        if "measure" in options:
            assert row["brightness"] == pytest.approx(level, abs=2)
        if "annotations" in options and options.get("fit") != "contain":  # It covers the frame.
            assert row["boxes"] == pytest.approx([0, 0, *clip.shape[2:0:-1]], abs=0.01)
        if "geometry" in options:
            assert np.shape(row["affine"]) == (2, 3)
        if "audio" in options:
            assert len(row["audio"]) == options.get("audio_channels", 1)
            assert np.std(row["audio"]) > 0.02


@pytest.mark.slow
@pytest.mark.parametrize("name", list(CASES)[:-1])
def test_each_pair_gives_the_references_rows_and_pixels_or_is_refused(
    name, place, tmp_path, monkeypatch
):
    fake_nvdec.FakeGpu().install(monkeypatch)
    monkeypatch.setattr("os.fsync", lambda _: None)
    paths = [place[0] / Path(uri).name for uri in place[1]]
    for number, options in enumerate(map(job_of, pairs_with(name))):
        output = tmp_path / str(number)
        try:
            if refused_pair(options):
                with pytest.raises(rd.OptionError):
                    run(options, place, output)
                assert not output.exists()
            else:
                check(run(options, place, output), list(reference(paths, options)), options)
        except BaseException as error:
            error.add_note(f"With {options}")
            raise


def test_every_option_is_paired():
    assert {*CASES, *itertools.chain(*NOT_PAIRED.values())} == set(ExtractOptions.model_fields)


def test_the_manual_names_every_option_and_each_of_the_few_refused_pairs():
    manual = (Path(__file__).parents[1] / "docs/api.md").read_text()
    assert [name for name in ExtractOptions.model_fields if f"`{name}`" not in manual] == []
    refused = {refused_pair(job_of(pair)) for name in CASES for pair in pairs_with(name)} - {None}
    assert set(re.findall(r"(?m)^\| `(\w+)` with `(\w+)` \| \S", manual)) == refused
    assert len(refused) <= 12
