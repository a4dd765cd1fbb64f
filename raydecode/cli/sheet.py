"""Draws labelled pictures in a grid."""

from __future__ import annotations

import io
import math
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from raydecode.errors import OptionError
from raydecode.storage.folder import Folder
from raydecode.storage.urls import StorageOptions, absolute
from raydecode.video.backends import Pixels

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}
_COLUMNS, _WIDTH, _GAP, _LINE = 6, 192, 8, 17
_PAPER, _FAILED = (24, 26, 30), (110, 36, 36)
_INKS = (236, 238, 240), (160, 166, 176)


@dataclass(frozen=True)
class Tile:
    pixels: Pixels | None
    """None for a sample that failed."""
    title: str
    caption: str


def check_name(path: str) -> str:
    """The image format that a sheet's name asks for."""
    if (extension := posixpath.splitext(path)[1].lower()) not in _FORMATS:
        raise OptionError(f"{path}: a sheet's name must end in .png or .jpg")
    return _FORMATS[extension]


def draw_sheet(tiles: Sequence[Tile], path: str, storage_options: StorageOptions | None) -> None:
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
            picture = Image.fromarray(np.ascontiguousarray(tile.pixels))
            sheet.paste(ImageOps.pad(picture, (_WIDTH, height), color=_PAPER), (x, y))
        for line, (text, ink) in enumerate(zip((tile.title, tile.caption), _INKS, strict=True)):
            text = " ".join(text.split())
            while draw.textlength(text, font) > _WIDTH:
                text = "..." + text[4:]
            draw.text((x, y + height + 3 + line * _LINE), text, ink, font)
    file = io.BytesIO()
    sheet.save(file, check_name(path))
    folder, name = posixpath.split(absolute(path))
    Folder(folder, storage_options).write_alone(name, file.getvalue())
