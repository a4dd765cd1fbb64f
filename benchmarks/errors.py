"""The failures that end a benchmark with a message instead of a table."""


class BenchmarkError(Exception):
    """The benchmark can't go on, or its figures would mean nothing."""


class FramesDiffer(BenchmarkError):
    """A contender did not give the frames that it was asked for."""
