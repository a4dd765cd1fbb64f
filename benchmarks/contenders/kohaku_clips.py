"""Clips by ``kohakuclip`` from copies of its own, on one core. It runs in that peer's Python.

Its argument is a JSON file of the work. It prints the figures.
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
from kohakuclip import Reader, writer

from benchmarks.job import CROPPED

_CRFS = (48, 45, 42, 39, 36, 33, 30, 24, 18)
_BATCH = 16


def _reader(sources: list[str]) -> tuple[Reader, dict[str, int]]:
    """It resizes the shorter side to the crop, so it shows a little more of the frame."""
    reader = Reader(sources, size=CROPPED["crop"], crop="center", threads=1)
    return reader, {Path(reader.info(n).name).stem: n for n in range(len(reader))}


def _clips(reader: Reader, ids: dict[str, int], wanted: list[tuple[str, list[int]]]) -> np.ndarray:
    return reader.read([(ids[name], frames) for name, frames in wanted]).video


def _copies(work: dict, crf: int) -> list[str]:
    if not (folder := Path(work["copies"], str(crf))).exists():
        encoding = writer.Encoding(crf=crf, max_short=CROPPED["size"])
        writer.write([work["videos"]], str(folder), encoding)
    return list(map(str, folder.glob("*.zip")))


def main(work: dict) -> dict[str, float]:
    """Times the smallest copies that reach the wanted mean PSNR.

    Its crop of a copy lies a little off that of the source. So PSNR is against its best copies,
    which counts none of what shrinking loses, and so favours it.
    """
    wanted, right = work["wanted"], _clips(*_reader(_copies(work, 1)), work["wanted"])
    for crf in _CRFS:
        shards = _copies(work, crf)
        pairs = zip(_clips(*_reader(shards), wanted), right, strict=True)
        errors = [np.square(found.astype(np.float32) - exact).mean() for found, exact in pairs]
        if (score := float(np.mean(10 * np.log10(255**2 / np.array(errors))))) >= work["dB"]:
            break
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    reader, ids = _reader(shards)
    _clips(reader, ids, wanted[-_BATCH:])
    began = time.perf_counter()
    for first in range(0, len(wanted), _BATCH):
        _clips(reader, ids, wanted[first : first + _BATCH])
    return {"seconds": time.perf_counter() - began, "mean dB": score, "CRF": crf}


if __name__ == "__main__":
    print(json.dumps(main(json.loads(Path(sys.argv[1]).read_text()))))
