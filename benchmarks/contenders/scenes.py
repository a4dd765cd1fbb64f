"""Cut detectors. Each gives its seconds, and the frames that begin a new scene."""

import sys
import time


def raydecode(path: str) -> tuple[float, list[int]]:
    import raydecode as rd

    rd.FrameReader(sample=rd.Scenes(1), size=64).read([{"uri": path, "end": 1}])  # Imports.
    reader, began = rd.FrameReader(sample=rd.Scenes(1), size=64), time.perf_counter()
    starts = reader.read([path])["scene_start"].to_pylist()
    return time.perf_counter() - began, [round(start * 25) for start in starts[1:]]


def scenedetect(path: str, detector: str, packages: list[str]) -> tuple[float, list[int]]:
    sys.path += packages
    import scenedetect

    began = time.perf_counter()
    scenes = scenedetect.detect(path, getattr(scenedetect, detector)())
    return time.perf_counter() - began, [start.frame_num for start, _ in scenes[1:]]
