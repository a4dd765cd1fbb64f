"""A sampler whose import makes every process of a job die at chosen steps of writing a folder.

The steps are the moments before and after each write and deletion. All processes count them in one
file, so a step's number may fall to the driver or to an actor.
"""

import functools
import os
import signal
from pathlib import Path

from raydecode.storage.folder import Draft, Folder

STATE = Path.home() / "kills"


def sampler(timeline, rng):
    return range(0, timeline.num_frames, 10)


def clips(timeline, rng):
    return [[first, first + 1] for first in sampler(timeline, rng)]


clips.clip_length = 2


def unchanged(frames, rows):
    return frames


def _step():
    try:
        points = (STATE / "points").read_text().split()
    except FileNotFoundError:
        return
    with (STATE / "steps").open("ab", buffering=0) as steps:
        steps.write(b".")
        number = steps.tell()
    if str(number) in points:
        with (STATE / "deaths").open("ab", buffering=0) as deaths:
            deaths.write(b".")
        os.kill(os.getpid(), signal.SIGKILL)


def _between_steps(method):
    @functools.wraps(method)
    def wrapper(*arguments, **settings):
        _step()
        result = method(*arguments, **settings)
        _step()
        return result

    return wrapper


Folder.write_json = _between_steps(Folder.write_json)
Folder.delete = _between_steps(Folder.delete)
Draft.publish = _between_steps(Draft.publish)
