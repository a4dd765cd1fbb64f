"""``raydecode preview``: picks some rows of an output folder or a manifest, and labels them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raydecode.cli.sheet import Tile, check_name, draw_sheet
from raydecode.errors import OptionError, RunError
from raydecode.manifest.rows import ROW_ID
from raydecode.options import JobOptions
from raydecode.output import layout
from raydecode.output.reading import parts_in
from raydecode.pipeline import jobs
from raydecode.reader.devices import choose_backend
from raydecode.reader.engine import Engine, Work
from raydecode.reader.samples import Batch
from raydecode.reader.sources import manifest_of
from raydecode.reader.tables import to_table
from raydecode.reader.tracks import read_tracks
from raydecode.storage.folder import Folder
from raydecode.storage.urls import redact

_CLIP_FRAMES = 6


def draw_preview(source: str, sheet: str, options: JobOptions, count: int) -> int:
    """Gives the number of pictures."""
    check_name(sheet)
    folder = Folder(source, options.storage_options)
    if layout.RECORD in _names_in(folder):
        tiles = list(_of_output(folder, count))
    else:
        tiles = list(_of_manifest(source, options, count))
    if not tiles:
        raise RunError(f"{redact(source)} gives no frames to draw")
    draw_sheet(tiles[:count], sheet, options.storage_options)
    return len(tiles[:count])


def _names_in(folder: Folder) -> dict[str, int]:
    return {} if folder.location.startswith(("http:", "https:")) else folder.sizes()


def _of_output(folder: Folder, count: int) -> Iterator[Tile]:
    """The first rows of parts from all over the folder."""
    parts = parts_in(folder, allow_incomplete=True)
    parts = [parts[at] for at in _spread(len(parts), math.ceil(count / _CLIP_FRAMES))]
    for number, part in enumerate(parts):
        tiles: list[Tile] = []
        wanted = math.ceil(count / (len(parts) - number))
        for table in part.tables():
            tiles += _tiles(table.slice(0, wanted), part.pixel_columns)
            if len(tiles) >= wanted:
                break
        count -= len(tiles[:wanted])
        yield from tiles[:wanted]
        if count <= 0:
            return


def _of_manifest(source: str, options: JobOptions, count: int) -> Iterator[Tile]:
    """The first samples of rows from all over the first shard. Failures are drawn too."""
    manifest = manifest_of(source, options)
    recipe = jobs.recipe_for(options.model_copy(update={"on_error": "keep"}), manifest)
    rows = next(manifest.shards[0].read())
    each = sum(min(track.frames, _CLIP_FRAMES) for track in recipe.tracks)
    per_row = each * (recipe.samples_per_row or _CLIP_FRAMES)
    positions = _spread(len(rows), math.ceil(count / per_row))
    wanted = recipe.samples_per_row or math.ceil(count / each / len(positions))
    engine = Engine(options, choose_backend(options))
    for at in positions:
        work, held, found = Work(recipe, rows.take([at])), [], 0
        for outcome in read_tracks(engine.outcomes, work, engine.stats):
            held.append(outcome)
            found += len(outcome.samples) if isinstance(outcome, Batch) else outcome.count
            if found >= wanted:
                break
        table = to_table(recipe, work.rows, held).slice(0, wanted)
        yield from _tiles(table, [track.name for track in recipe.tracks])
    engine.close()


def _spread(total: int, count: int) -> list[int]:
    return sorted({(2 * at + 1) * total // (2 * count) for at in range(count)}) if total else []


def _tiles(table: pa.Table, pixel_columns: Sequence[str]) -> Iterator[Tile]:
    for at, row in enumerate(table.drop_columns(list(pixel_columns)).to_pylist()):
        name = row.get("name") or row.get("uri")
        title = redact(name).rpartition("/")[2] if isinstance(name, str) else f"row {row[ROW_ID]}"
        for column in pixel_columns:
            cell = table[column][at]
            if not cell.is_valid:
                yield Tile(None, title, row.get("error_kind") or "failed")
                continue
            is_tensor = isinstance(cell, pa.FixedShapeTensorScalar)
            pixels = np.asarray(cell.to_numpy() if is_tensor else cell.as_py())
            if pixels.dtype != np.uint8 or pixels.ndim < 3 or pixels.shape[-1] != 3:
                raise OptionError(f"{column} holds no RGB images to draw: a transform changed them")
            frames = pixels.reshape(-1, *pixels.shape[-3:])
            for step in _spread(len(frames), _CLIP_FRAMES):
                if "episode_index" in row and column not in ("frame", "clip"):
                    where = f"episode {row['episode_index']}, step {row.get('frame_index')}"
                    yield Tile(frames[step], column.rpartition(".")[2], where)
                else:
                    yield Tile(frames[step], title, _caption(row, column, step))


def _caption(row: dict[str, Any], column: str, step: int) -> str:
    if column == "frame":
        return f"frame {row['frame_index']}, {row['frame_time']:.2f} s"
    if column != "clip":
        return column
    frame, time = row["clip_frame_index"][step], row["clip_frame_time"][step]
    padding = ", pad" if row["clip_is_pad"][step] else ""
    return f"clip {row['sample_index']}, frame {frame}, {time:.2f} s{padding}"
