"""The exceptions that raydecode raises on purpose, and the blame for those of a user's code."""

from __future__ import annotations

import logging
import traceback
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

logger = logging.getLogger("raydecode")
"""Where every warning goes."""

ErrorKind = Literal[
    "invalid_row",
    "not_found",
    "unreadable",
    "unreachable",
    "bad_byte_range",
    "empty_file",
    "not_a_video",
    "no_video_stream",
    "unsupported_codec",
    "truncated",
    "damaged",
    "out_of_range",
    "too_large",
    "too_small",
    "mixed_sizes",
    "changed",
    "crashed",
    "timed_out",
]


class RaydecodeError(Exception):
    """The base of every error that raydecode raises on purpose. Its message stands alone."""


class OptionError(RaydecodeError, ValueError):
    """An option, or a combination of them, can't work."""


class ManifestError(RaydecodeError, ValueError):
    """The manifest is missing, empty, ambiguous or malformed."""


class BackendError(RaydecodeError):
    """The decoder that was asked for can't run here."""


class StorageError(RaydecodeError):
    """Storage is down, full or refuses us. No video is to blame, so the job stops."""


class RunError(RaydecodeError):
    """An output folder can't be started, continued or read as asked."""


class VideoError(RaydecodeError):
    """One video, or one frame of it, can't be delivered.

    ``kind`` is an entry of the documented list and ``cause`` says what is wrong. The message
    puts the video and its byte range before the cause.
    """

    def __init__(self, kind: ErrorKind, cause: str, video: str = "") -> None:
        super().__init__(kind, cause, video)
        self.kind = kind
        self.cause = cause
        self.video = video

    def __str__(self) -> str:
        return f"{self.video}: {self.cause}" if self.video else self.cause

    def of(self, video: object) -> VideoError:
        """The same error, naming the video."""
        return VideoError(self.kind, self.cause, str(video))


class Blame(NamedTuple):
    summary: str
    traceback: str
    """Only the frames of the user's function, and of what it called."""


def call_user_code(role: str, video: object, function: Callable[..., Any], *arguments: Any) -> Any:
    """An exception keeps its type. It gains a note that names the video, and a `Blame`."""
    try:
        return function(*arguments)
    except RaydecodeError:
        raise
    except Exception as error:
        inside = error.__traceback__ and error.__traceback__.tb_next
        text = "".join(traceback.format_exception(type(error), error, inside))
        blame = Blame(f"the {role} failed on {video}", text)
        vars(error)["raydecode_blame"] = blame
        error.add_note(f"T{blame.summary[1:]}")
        raise


def blame_of(error: BaseException) -> Blame | None:
    return vars(error).get("raydecode_blame")
