"""`preview`: contact sheets of an extraction, or of what a manifest would give."""

from __future__ import annotations

import io
import math
import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any, cast

import numpy as np
import pyarrow as pa
from PIL import Image, ImageDraw, ImageFont, ImageOps

from raydecode.errors import OptionError, RunError
from raydecode.manifest import Manifest
from raydecode.manifest.rows import ROW_ID
from raydecode.options.models import JobOptions
from raydecode.output import layout, run
from raydecode.output.read import parts_in
from raydecode.reader import boxes
from raydecode.reader.columns.base import position_columns
from raydecode.reader.engine import Engine
from raydecode.reader.opener import choose_backend
from raydecode.reader.requests import WorkUnit
from raydecode.reader.samples import Batch, Outcome
from raydecode.reader.spec import JobSpec, make_spec, manifest_of
from raydecode.reader.table import to_table
from raydecode.storage.folder import Folder
from raydecode.storage.urls import absolute, redact
from raydecode.video.picture import Pixels
from raydecode.video.pixels.color import LAYOUTS

Marked = Mapping[str, str] | None
"""The ``annotations`` option."""

_CLIP_FRAMES = 6
_DRAWABLE = {(each.dtype, each.channels) for each in LAYOUTS.values()}


def draw_preview(
    source: str, sheet: str, options: JobOptions, count: int
) -> tuple[int, int | None]:
    """Writes a sheet. Gives the number of pictures, and of all the frames if that is known."""
    kind, file = check_name(sheet), io.BytesIO()
    tiles, frames = tiles_of(source, options, count)
    sheet_of(tiles).save(file, kind)
    folder, name = posixpath.split(absolute(sheet))
    Folder(folder, options.storage_options).write_alone(name, file.getvalue())
    return len(tiles), frames


def tiles_of(source: object, options: JobOptions, count: int) -> tuple[list[Tile], int | None]:
    """Up to ``count`` pictures, and how many frames there are in all, if that is known."""
    is_place = isinstance(source, str | os.PathLike)
    folder = Folder(cast(str, source), options.storage_options) if is_place else None
    if folder and layout.RECORD in _names_in(folder):
        record = run.existing(folder)
        tiles = list(_of_output(folder, count, record.options.get("annotations")))[:count]
        frames = (record.totals or {}).get("frames")
    else:
        manifest = manifest_of(source, options)
        spec = make_spec(options.model_copy(update={"on_error": "keep"}), manifest)
        tiles = list(_of_manifest(manifest, spec, count))[:count]
        frames = manifest.num_rows * spec.frames_per_row if spec.frames_per_row else None
    if not tiles:
        raise RunError(
            f"{redact(str(source)) if is_place else 'the manifest'} gives no frames to draw"
        )
    return tiles, frames


def _names_in(folder: Folder) -> dict[str, int]:
    return {} if folder.location.startswith(("http:", "https:")) else folder.sizes()


def _of_output(folder: Folder, count: int, marked: Marked) -> Iterator[Tile]:
    """The first rows of parts from all over the folder."""
    parts = parts_in(folder, allow_incomplete=True)
    parts = [parts[at] for at in _spread(len(parts), math.ceil(count / _CLIP_FRAMES))]
    for number, part in enumerate(parts):
        tiles: list[Tile] = []
        wanted = math.ceil(count / (len(parts) - number))
        for table in part.tables(may_shrink=True):
            tiles += _tiles(table.slice(0, wanted), part.destination.pixel_columns, marked)
            if len(tiles) >= wanted:
                break
        count -= len(tiles[:wanted])
        yield from tiles[:wanted]
        if count <= 0:
            return


def _of_manifest(manifest: Manifest, spec: JobSpec, count: int) -> Iterator[Tile]:
    """The first samples of rows from all over the manifest. Failed and dropped ones too."""
    each = sum(
        _CLIP_FRAMES if c.is_variable else min(c.frames, _CLIP_FRAMES) for c in spec.pixel_columns
    )
    per_row = each * (spec.samples_per_row or _CLIP_FRAMES)
    rows = _spread_rows(manifest, math.ceil(count / per_row))
    wanted = spec.samples_per_row or math.ceil(count / each / len(rows))
    engine = Engine(spec.options, choose_backend(spec.options))
    for at in range(len(rows)):
        unit, outcomes, found = WorkUnit(rows.take([at])), list[Outcome](), 0
        reasons: dict[int, str | None] = {}
        for outcome in engine.read(spec, unit):
            if isinstance(outcome, Batch) and outcome.dropped:
                if outcome.dropped == "too_short":  # It was never decoded.
                    continue
                reasons |= dict.fromkeys(outcome.samples.index.tolist(), outcome.dropped)
                outcome = replace(outcome, dropped=None)
            outcomes.append(outcome)
            found += len(outcome.samples) if isinstance(outcome, Batch) else outcome.count
            if found >= wanted:
                break
        table = to_table(spec, unit, outcomes).slice(0, wanted)
        names = [column.name for column in spec.pixel_columns]
        yield from _tiles(table, names, spec.options.annotations, reasons)
    engine.close()


def _spread_rows(manifest: Manifest, count: int) -> pa.Table:
    """Up to so many rows, from the first tables of up to as many shards."""
    tables = (next(manifest.shards[at].read()) for at in _spread(len(manifest.shards), count))
    rows = pa.concat_tables(table.take(_spread(len(table), count)) for table in tables)
    return rows.take(_spread(len(rows), count))


def _spread(total: int, count: int) -> list[int]:
    return sorted({(2 * at + 1) * total // (2 * count) for at in range(count)}) if total else []


def _tiles(
    table: pa.Table,
    pixel_columns: Sequence[str],
    marked: Marked,
    dropped: Mapping[int, str | None] | None = None,
) -> Iterator[Tile]:
    """``dropped`` has reasons by ``sample_index``."""
    if missing := set(pixel_columns).difference(table.schema.names):
        raise OptionError(
            f"there is nothing to draw: the transform's results have no {min(missing)}"
        )
    others = [name for name in table.schema.names if name not in (*pixel_columns, "audio")]
    for at, row in enumerate(table.select(others).to_pylist()):
        reason = (dropped or {}).get(row["sample_index"])
        name = row.get("name") or row.get("uri")
        title = redact(name).rpartition("/")[2] if isinstance(name, str) else f"row {row[ROW_ID]}"
        for column in pixel_columns:
            cell = table[column][at]
            if not cell.is_valid:
                yield Tile(None, title, row.get("error_kind") or "failed")
                continue
            is_tensor = isinstance(cell, pa.FixedShapeTensorScalar)
            pixels = np.asarray(cell.to_numpy() if is_tensor else cell.as_py())
            if pixels.ndim < 3 or (pixels.dtype.name, pixels.shape[-1]) not in _DRAWABLE:
                raise OptionError(f"{column} holds no RGB images to draw: a transform changed them")
            frames = pixels.reshape(-1, *pixels.shape[-3:])
            for step in _spread(len(frames), _CLIP_FRAMES):
                picture = _as_rgb(frames[step])
                if not row.keys() & {"frame_time", "clip_frame_time"}:  # A LeRobot step.
                    where = f"episode {row.get('episode_index')}, step {row.get('frame_index')}"
                    yield Tile(picture, column.rpartition(".")[2], where)
                else:
                    marks = [
                        mark
                        for name, form in (marked or {}).items()
                        for mark in _marks(row[name], form, step, len(frames))
                    ]
                    label = title if column in ("frame", "clip") else f"{column} {title}"
                    yield Tile(picture, label, _caption(row, column, step), reason, marks)


def _marks(value: Any, form: str, step: int, length: int) -> Iterator[Sequence[float]]:
    """A cell's boxes as corners, or its points. Of lists for each of a clip's frames, one's."""
    if (depth := boxes.depth_of(value)) == 1:
        x, y, *more = value
        if form == "xywh":
            more = [x + more[0], y + more[1]]
        if math.isfinite(x + y):
            yield (x, y) if form == "xy" else (x, y, *more)
    elif depth:
        for item in [value[step]] if depth > 2 and len(value) == length > 1 else value:
            yield from _marks(item, form, 0, 1)


def _as_rgb(frame: Any) -> Pixels:
    """Depth and 16-bit grey fill a small part of their range, so they are stretched."""
    if frame.shape[2] == 1 and frame.dtype != np.uint8:
        frame = np.nan_to_num(frame.astype(np.float32))
        frame = (frame - frame.min()) * 255 / (np.ptp(frame) or 1)
    elif frame.dtype == np.uint16:
        frame = frame >> 8
    elif frame.shape[2] == 4:
        alpha = frame[..., 3:] / 255
        frame = frame[..., :3] * alpha + np.array(_PAPER) * (1 - alpha)
    return np.broadcast_to(frame.astype(np.uint8), (*frame.shape[:2], 3))


def _caption(row: dict[str, Any], column: str, step: int) -> str:
    prefix = "clip_" if "clip_frame_index" in row else ""
    own = position_columns(column)
    frame, time = (
        row[n] for n in (own if own[0] in row else (f"{prefix}frame_index", f"{prefix}frame_time"))
    )
    if not prefix:
        return f"frame {frame}, {time:.2f} s"
    frame, time = frame[step], time[step]
    padding = ", pad" if row["clip_is_pad"][step] else ""
    return f"clip {row['sample_index']}, frame {frame}, {time:.2f} s{padding}"


_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}
_COLUMNS, _WIDTH, _GAP, _LINE = 6, 192, 8, 17
_PAPER, _FAILED, _DROPPED = (24, 26, 30), (110, 36, 36), (200, 90, 0)
_BOX, _POINT = (0, 255, 0), (255, 0, 255)
_INKS = (236, 238, 240), (160, 166, 176)


@dataclass(frozen=True)
class Tile:
    pixels: Pixels | None
    """None for a sample that failed."""
    title: str
    caption: str
    dropped: str | None = None
    marks: Sequence[Sequence[float]] = ()
    """Boxes and points, in its pixels."""


def check_name(path: str) -> str:
    """The image format that a sheet's name asks for."""
    if (extension := posixpath.splitext(path)[1].lower()) not in _FORMATS:
        raise OptionError(f"{path}: a sheet's name must end in .png or .jpg")
    return _FORMATS[extension]


def sheet_of(tiles: Sequence[Tile]) -> Image.Image:
    ratios = [t.pixels.shape[0] / t.pixels.shape[1] for t in tiles if t.pixels is not None]
    height = round(_WIDTH * min(max(median(ratios or [9 / 16]), 0.3), 1.5))
    step_x, step_y = _WIDTH + _GAP, height + 2 * _LINE + _GAP + 4
    columns = min(_COLUMNS, len(tiles))
    size = columns * step_x + _GAP, math.ceil(len(tiles) / columns) * step_y + _GAP
    sheet = Image.new("RGB", size, _PAPER)
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for number, tile in enumerate(tiles):
        x, y = _GAP + number % columns * step_x, _GAP + number // columns * step_y
        if tile.pixels is None:
            draw.rectangle((x, y, x + _WIDTH - 1, y + height - 1), _FAILED)
        else:
            picture = _drawn(tile.pixels, tile.marks, (_WIDTH, height))
            sheet.paste(ImageOps.pad(picture, (_WIDTH, height), color=_PAPER), (x, y))
        if tile.dropped:
            draw.rectangle((x, y, x + _WIDTH - 1, y + height - 1), outline=_DROPPED, width=3)
            draw.rectangle((x, y, x + _WIDTH - 1, y + _LINE), _DROPPED)
            draw.text((x + 4, y + 1), f"dropped: {tile.dropped}", _INKS[0], font)
        for line, (text, ink) in enumerate(zip((tile.title, tile.caption), _INKS, strict=True)):
            text = " ".join(text.split())
            while draw.textlength(text, font) > _WIDTH:
                text = "..." + text[4:]
            draw.text((x, y + height + 3 + line * _LINE), text, ink, font)
    return sheet


def _drawn(pixels: Pixels, marks: Sequence[Sequence[float]], room: tuple[int, int]) -> Image.Image:
    """A picture that fits the room, with its boxes and points."""
    picture = ImageOps.contain(Image.fromarray(np.ascontiguousarray(pixels)), room)
    draw, scale = ImageDraw.Draw(picture), picture.width / pixels.shape[1]
    for mark in marks:
        x, y, *more = (each * scale for each in mark)
        if not more:
            draw.circle((x, y), 2, _POINT)
        elif x < more[0] and y < more[1]:
            draw.rectangle((x, y, *more), outline=_BOX, width=2)
    return picture
