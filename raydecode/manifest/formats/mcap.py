"""MCAP logs: a row for each, whose cameras are its topics."""

from contextlib import closing

from raydecode.errors import VideoError
from raydecode.manifest.formats import Rank
from raydecode.manifest.formats.in_memory import Videos
from raydecode.stats import Stats
from raydecode.storage import Storage, VideoRef
from raydecode.storage.urls import StorageOptions


class Logs(Videos):
    extensions = (".mcap",)
    rank = Rank.ARCHIVES

    def recognises(self, head: bytes) -> bool:
        return False


def topics_in(
    uri: str, storage_options: StorageOptions | None, *, usual: bool = False
) -> list[str]:
    """A log's cameras, or only the ``usual`` ones.

    There are none if it can't be read, and reading its frames will say why.
    """
    from raydecode.video.container.mcap_log import Log  # It needs an extra.

    try:
        with closing(Storage(storage_options).open(VideoRef(uri), Stats())) as source:
            log = Log(source)
            return log.usual_topics if usual else [topic.name for topic in log.topics]
    except VideoError:
        return []
