"""The stage that says where in its log each sample begins."""

from dataclasses import replace

from raydecode.reader.samples import Batch
from raydecode.reader.stages.stage import Events, VideoReading, map_batches
from raydecode.video.index.model import LOG


def add_log_times(events: Events, reading: VideoReading) -> Events:
    """Adds ``log_time`` and ``message_index``. They are null for a video that is in no log."""

    def noted(batch: Batch) -> list[Batch]:
        index = reading.video.index
        numbers = index.frame_packet[batch.samples.frames[:, 0]]
        found = {"log_time": index.packets.pts[numbers], "message_index": numbers}
        is_logged = index.survey.stream.container == LOG
        new = {k: v.tolist() if is_logged else [None] * len(v) for k, v in found.items()}
        return [replace(batch, values={**batch.values, **new})]

    return map_batches(noted, events)
