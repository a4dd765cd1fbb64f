"""The columns that an option adds: views, scenes, measures, sound, file names and results."""

import hashlib
import math
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np
import pyarrow as pa

from raydecode.errors import OptionError
from raydecode.manifest import LeRobotManifest, Manifest
from raydecode.manifest import rows as names
from raydecode.options.models import ExtractOptions, FrameOptions
from raydecode.reader.columns.arrow import SUFFIXES, tensor_column
from raydecode.reader.columns.base import OutputColumn, OutputRows, PixelColumn
from raydecode.sampling import Clips, Scenes
from raydecode.storage.urls import redact
from raydecode.video.pixels.geometry import Buckets

STORED_AUDIO = pa.list_(pa.list_(pa.float32()))
_STEM_BYTES = 80


@dataclass(frozen=True)
class View(OutputColumn):
    views: int
    names = ("view",)
    given_to_transform = True

    @classmethod
    def for_job(cls, options: FrameOptions, manifest: Manifest) -> Sequence[Self]:
        return [cls(options.views)] if options.views > 1 else []

    def arrays(self, rows: OutputRows) -> dict[str, pa.Array]:
        return {"view": pa.array(rows.samples.index % self.views)}


@dataclass(frozen=True)
class Value(OutputColumn):
    """One of a batch's plain ``values``: a sample's scene, a measure, its place in a log."""

    name: str
    type: pa.DataType
    given_to_transform = True

    @classmethod
    def for_job(cls, options: FrameOptions, manifest: Manifest) -> Sequence[Self]:
        types: dict[str, pa.DataType] = {}
        if isinstance(options.sample, Scenes):
            types |= {
                "scene_index": pa.int64(),
                "scene_start": pa.float64(),
                "scene_end": pa.float64(),
            }
        if manifest.has_logs:
            types |= {"log_time": pa.int64(), "message_index": pa.int64()}
        for name in options.measure or ():
            types[name] = pa.uint64() if name == "phash" else pa.float32()
        if options.audio:
            types["has_audio"] = pa.bool_()
        return [cls(*each) for each in types.items()]

    @property
    def names(self) -> Sequence[str]:
        return (self.name,)

    def arrays(self, rows: OutputRows) -> dict[str, pa.Array]:
        return {self.name: pa.array(rows.value(self.name), self.type)}


@dataclass(frozen=True)
class Audio(OutputColumn):
    """float32 ``[channels, samples]``. It is stored as lists, as its length may differ by row."""

    is_stored: bool
    is_only_in_clips: bool = False
    """MP4 files hold the sound, so it isn't stored again beside them."""
    names = ("audio",)
    given_to_transform = True

    @classmethod
    def for_job(cls, options: FrameOptions, manifest: Manifest) -> Sequence[Self]:
        is_stored = isinstance(options, ExtractOptions)
        return [cls(is_stored, options.keeps_sound_in_clips)] if options.audio else []

    def arrays(self, rows: OutputRows) -> dict[str, pa.Array]:
        if self.is_only_in_clips and rows.pixels:
            return {}
        sounds = rows.value("audio")
        if self.is_stored:
            lists = [None if sound is None else list(sound) for sound in sounds]
            return {"audio": pa.array(lists, STORED_AUDIO)}
        return {"audio": tensor_column(sounds, None)}


@dataclass(frozen=True)
class FileName(OutputColumn):
    """Where a sample's pixels lie in an image folder: a name, or one for each frame of a clip.

    Only letters, digits and ``-_`` come from the manifest. ``row_id`` makes each name unique.
    """

    column: PixelColumn
    suffix: str

    @classmethod
    def for_job(cls, options: FrameOptions, manifest: Manifest) -> Sequence[Self]:
        if not isinstance(options, ExtractOptions) or options.format != "images":
            return []
        suffix = SUFFIXES[options.chosen_encoding]
        return [cls(column, suffix) for column in PixelColumn.for_job(options, manifest)]

    @property
    def _is_list(self) -> bool:
        return bool(self.column.clip_length) and self.suffix != SUFFIXES["mp4"]

    @property
    def names(self) -> Sequence[str]:
        return (file_name_column(self.column.name, self._is_list),)

    def arrays(self, rows: OutputRows) -> dict[str, pa.Array]:
        column, samples = self.column, rows.samples
        if column.name not in rows.pixels:
            raise OptionError(f"format images needs the transform to return {column.name!r} too")
        wanted = [names.of_camera(names.URI, column.camera or 0), names.OFFSET, names.ROW_ID]
        videos = zip(
            *rows.unit.rows.select(wanted).take(samples.row).to_pydict().values(), strict=True
        )
        found: list[Any] = []
        files = column.frames if self._is_list else 1
        for at, (uri, offset, row_id) in enumerate(videos):
            if not column.is_step:
                stem = f"frame-{samples.frames[at, 0]:06d}_{row_id}-{samples.index[at]}"
                stem += f"_{column.camera}" if column.camera else ""
                outer, inner = _nested(row_id), _nested(int(samples.index[at]) * files)
            else:
                stem = f"step-{row_id:08d}_{column.camera}"
                outer, inner = _nested(row_id * files), ""
            stem = f"{MEDIA}/{outer}{_folder_of(uri, offset)}/{inner}{stem}"
            if self._is_list:
                found.append(
                    [
                        f"{stem}-{n:03d}{self.suffix}"
                        for n in range(len(rows.pixels[column.name][at]))
                    ]
                )
            else:
                found.append(stem + self.suffix)
        return {
            self.names[0]: pa.array(found, pa.list_(pa.string()) if self._is_list else pa.string())
        }


MEDIA = "images"
MEDIA_FILE = re.compile(rf"{MEDIA}/([\w-]+/)+(frame|step)-[\w-]+\.(jpg|png|mp4)")
FOLDER_FILES = 4000
"""Hugging Face's Hub takes 10,000 entries a folder, subfolders and the user's files included."""


def _nested(number: int) -> str:
    """Subfolders that share numbers out, `FOLDER_FILES` to each: none at first, then ``0001/``."""
    above = number // FOLDER_FILES
    return f"{_nested(above)}{above % FOLDER_FILES:04d}/" if above else ""


def file_name_column(pixel_column: str, is_list: bool) -> str:
    """As Hugging Face's image folders name it."""
    camera = "" if pixel_column in ("frame", "clip") else f"{pixel_column}_"
    return f"{camera}file_name{'s' * is_list}"


@lru_cache(256)
def _folder_of(uri: str, offset: int) -> str:
    path = redact(uri)
    stem = re.sub(r"[^\w-]+", "_", posixpath.splitext(posixpath.basename(path))[0]).strip("_-")
    stem = stem.encode()[:_STEM_BYTES].decode(errors="ignore") or "video"
    return f"{stem}-{hashlib.sha256(f'{path} {offset}'.encode()).hexdigest()[:8]}"


@dataclass(frozen=True)
class Results(OutputColumn):
    """A transform's named results. Only running it tells their names."""

    is_stored: bool
    has_buckets: bool
    """Samples have several shapes, so results of three axes or more, such as latents, do too."""
    names = ()

    @classmethod
    def for_job(cls, options: FrameOptions, manifest: Manifest) -> Sequence[Self]:
        has_results = (
            options.transform
            and manifest.num_videos == 1
            and not isinstance(manifest, LeRobotManifest)
        )
        has_lengths = isinstance(options.sample, Clips) and len(options.sample.lengths) > 1
        has_buckets = has_lengths or isinstance(options.size, Buckets)
        return [cls(isinstance(options, ExtractOptions), has_buckets)] if has_results else []

    def arrays(self, rows: OutputRows) -> dict[str, pa.Array]:
        return {name: self._array(name, items) for name, items in rows.results.items()}

    def _array(self, name: str, items: Sequence[Any]) -> pa.Array:
        if any(isinstance(item, np.ndarray) for item in items):
            if self.is_stored and self.has_buckets and min(map(np.ndim, items)) >= 3:
                return pa.concat_arrays([*map(_as_lists, items)])
            if self.is_stored and len({np.shape(item) for item in items}) > 1:
                raise OptionError(
                    f"the transform's {name!r} varies in shape; return it as a list of arrays"
                )
            return tensor_column(items, None)
        kinds = {item.type for item in items if item is not None and item.is_valid}
        if len(kinds) > 1:
            raise OptionError(
                f"the transform's {name!r} is of types {' and '.join(sorted(map(str, kinds)))}; "
                "return it as a pyarrow array of one type"
            )
        kind = kinds.pop() if kinds else next(item.type for item in items if item is not None)
        return pa.array(
            [item if item is not None and item.is_valid else None for item in items], kind
        )


def _as_lists(array: Any) -> pa.Array:
    """One row of nested lists, whose type is the same for any shape."""
    values = pa.array(array.ravel())
    for axis in reversed(range(array.ndim)):
        offsets = np.arange(math.prod(array.shape[:axis]) + 1) * array.shape[axis]
        values = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values)
    return values
