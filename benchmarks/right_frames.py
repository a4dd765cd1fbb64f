"""Who gives the right frames of awkward videos: ``python -m benchmarks.right_frames``.

Each picture shows its frame number. A library is right on a video if it counts the frames of a
start-to-end decode, and its frames, upright, show that decode's numbers: all of them in a shuffled
order from one reader, and every seventh from a new reader. Colours and sizes are not judged.
"""

import json
import multiprocessing
import os
import random
import sys
import zlib
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import click

from benchmarks.default_footage import CACHE
from benchmarks.same_frames import Pixels
from benchmarks.selection import split_names
from tests.support import awkward, oracle

Reader = tuple[int, Callable[[int], Pixels]]
"""A video's frame count, and a function from an index to its frame."""

VERDICTS = ("right", "wrong frame", "wrong count", "error", "crash or hang")
_SECONDS_A_VIDEO = 60


def _raydecode(path: str) -> Reader:
    import raydecode as rd

    reader = rd.FrameReader()
    return reader.probe(path).num_frames, lambda at: reader.get_frames_at(path, [at])[0].numpy()


def _torchcodec(path: str) -> Reader:
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(path, seek_mode="exact", dimension_order="NHWC")
    return len(decoder), lambda at: decoder[at].numpy()


def _decord(path: str) -> Reader:
    from decord import VideoReader

    reader = VideoReader(path, num_threads=1)
    return len(reader), lambda at: reader[at].asnumpy()


def _opencv(path: str) -> Reader:
    import cv2

    capture = cv2.VideoCapture(path, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])

    def frame_at(at: int) -> Pixels:
        capture.set(cv2.CAP_PROP_POS_FRAMES, at)
        found, frame = capture.read()
        if not found:
            raise RuntimeError(f"frame {at} can't be read")
        return frame[..., ::-1]

    return int(capture.get(cv2.CAP_PROP_FRAME_COUNT)), frame_at


LIBRARIES = {
    "raydecode": (_raydecode, "raydecode"),
    "torchcodec": (_torchcodec, "torchcodec"),
    "decord": (_decord, "decord"),
    "opencv": (_opencv, "opencv-python-headless"),
}


def judge(open_reader: Callable[[], Reader], numbers: list[int | None]) -> str:
    """A wrong frame is the worst verdict, since nothing tells the user of it."""
    verdicts = set()
    try:
        count, frame_at = open_reader()
    except Exception:
        return "error"
    if count != len(numbers):
        verdicts.add("wrong count")
    indices = list(range(min(count, len(numbers))))
    asked = [(frame_at, at) for at in random.Random(0).sample(indices, len(indices))]
    asked += [(lambda at: open_reader()[1](at), at) for at in indices[::7]]
    for read, at in asked:
        try:
            if awkward.read_number(read(at)) != numbers[at]:
                return "wrong frame"
        except Exception:
            verdicts.add("error")
    return min(verdicts, key=VERDICTS.index, default="right")


def _judge_apart(library: str, path: Path, numbers: list[int | None]) -> str:
    """In a process of its own, which a library may crash or hang."""

    def child() -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        verdict = judge(lambda: LIBRARIES[library][0](str(path)), numbers)
        os._exit(100 + VERDICTS.index(verdict))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(_SECONDS_A_VIDEO)
    process.kill()
    process.join()
    return dict(enumerate(VERDICTS, start=100)).get(process.exitcode or 0, VERDICTS[-1])


def _valid_videos() -> list[Path]:
    folder = CACHE / f"awkward-{zlib.crc32(Path(awkward.__file__).read_bytes()):08x}"
    folder.mkdir(parents=True, exist_ok=True)
    valid = [entry for entry in awkward.VIDEOS if not entry.name.startswith("broken_")]
    missing = [entry for entry in valid if not (folder / entry.name).exists()]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda entry: awkward.build(entry, folder), missing))
    return [folder / entry.name for entry in valid]


def to_markdown(verdicts: dict[str, dict[str, str]]) -> str:
    """``verdicts[library][video]`` as totals, and then the videos that any got wrong."""
    lines = [f"| Library | {' | '.join(map(str.capitalize, VERDICTS))} |"]
    lines.append("|---|" + "--:|" * len(VERDICTS))
    for library, videos in verdicts.items():
        counts = Counter(videos.values())
        lines.append(f"| {library} | {' | '.join(str(counts[each]) for each in VERDICTS)} |")
    lines += ["", f"| Video | {' | '.join(verdicts)} |", "|---|" + "---|" * len(verdicts)]
    for name in next(iter(verdicts.values())):
        row = [videos[name] for videos in verdicts.values()]
        if set(row) != {"right"}:
            lines.append(f"| `{name}` | {' | '.join(row)} |")
    return "\n".join(lines)


@click.command(help=__doc__)
@click.option("--skip", metavar="PEERS", multiple=True, callback=split_names)
@click.option("--json", "json_file", type=click.Path(dir_okay=False, path_type=Path))
def main(skip: list[str], json_file: Path | None) -> None:
    import torch

    torch.set_num_threads(1)
    paths = _valid_videos()
    truth = {
        path: list(map(awkward.read_number, oracle.decode_all(path, "pyav"))) for path in paths
    }
    verdicts = {}
    for library, (open_reader, package) in LIBRARIES.items():
        if library in skip:
            continue
        try:
            name = f"{library} {metadata.version(package)}"
        except metadata.PackageNotFoundError:
            advice = f"install raydecode's bench extra, or pass --skip {library}"
            raise click.ClickException(f"{package} is not installed: {advice}") from None
        print(f"Judging {name}", file=sys.stderr)
        open_reader(str(paths[0]))  # Imports the library once, for all the forks.
        verdicts[name] = {path.name: _judge_apart(library, path, truth[path]) for path in paths}
    if json_file:
        json_file.write_text(json.dumps(verdicts, indent=2) + "\n")
    click.echo(to_markdown(verdicts))


if __name__ == "__main__":
    main()
