"""`ResumeState`: the samples that a trainer has consumed, so that a dataset can leave them out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from raydecode.errors import OptionError, RunError, logger
from raydecode.manifest.rows import ROW_ID
from raydecode.training.epochs import AFTER_LIMIT, Consumer, Epochs, Pass, current_passes
from raydecode.training.progress import Progress, bitmap_of, keys_of
from raydecode.video.index.model import Ints


class ResumeState:
    """What one worker has trained on. Save it with the model, and give it back as ``resume=``.

    >>> state = ResumeState(shard)
    >>> for batch in shard.iter_torch_batches(batch_size=8):
    ...     train_on(batch)
    ...     state.update(batch)
    ...     save(state.state_dict())

    A resumed run starts with a new, empty state, which takes over what was resumed from.

    Args:
        dataset: The dataset or Train shard that the batches come from. Default: the one that gave
            this process's last batch, as of the first `update`.

    Raises:
        OptionError: The dataset can't be resumed exactly, as after a random split or a union.
    """

    def __init__(self, dataset: object = None) -> None:
        self._name: object = None
        self._source: Epochs | None = None
        self._pass: Pass | None = None
        self._progress, self._rows, self._has_warned = Progress(), 0, False
        if dataset is None:
            return
        consumer: Consumer | None = getattr(dataset, "consumer", None)
        if not (isinstance(consumer, Consumer) and consumer.sources):
            raise OptionError(
                "a ResumeState follows a dataset of read_frames or read_lerobot, and not one that "
                "another dataset has taken in by its union, mix, zip or join"
            )
        if consumer.is_part and not consumer.inexact:
            raise OptionError(f"a ResumeState can't follow a dataset after {AFTER_LIMIT}")
        self._source, self._name = consumer.followed(), consumer.name

    def __getstate__(self) -> dict[str, Any]:
        """A copy holds nothing of the dataset, which it finds again at its next `update`."""
        return vars(self) | {"_progress": self._now(), "_source": None, "_pass": None}

    @property
    def epoch(self) -> int:
        """Without ``epochs=``: the epoch that the dataset's next pass gives, or finishes."""
        return max(self._progress.epoch, self._source.next_epoch() if self._source else 0)

    def update(self, batch: Mapping[str, Any] | pa.Table) -> None:
        """Notes a batch's ``row_id``, ``sample_index`` and, if it has one, ``epoch``.

        Raises:
            OptionError: The batch lacks one of those, a loaded state is of another dataset, or the
                batch's dataset can't be resumed exactly.
        """
        names = batch.schema.names if isinstance(batch, pa.Table) else batch.keys()
        if ROW_ID not in names or "sample_index" not in names:
            raise OptionError("update needs the batch's row_id and sample_index; don't drop them")
        this, source = self._follow()
        epoch = this.starts[0].epoch
        keys = keys_of(_numbers(batch[ROW_ID]), _numbers(batch["sample_index"]))
        if not source.is_one_pass:
            self._add(source, epoch, keys)
        elif "epoch" in names:
            epochs = _numbers(batch["epoch"])
            for each in set(epochs.tolist()):
                self._add(source, each, keys[epochs == each])
        else:
            raise OptionError("update needs the batch's epoch; don't drop it")
        this.is_noted, self._rows = True, self._rows + len(keys)
        if self._rows == this.rows and not (source.is_one_pass or this.consumer.is_part):
            for progress in (self._progress, source.own):
                progress.finish(epoch, [source.share])

    def state_dict(self) -> dict[str, Any]:
        """Plain values, for JSON or ``torch.save``."""
        return self._now().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Adds a saved state to this one, so that loading every worker's merges them.

        A dataset that this state follows then leaves those samples out, as with ``resume=``.

        Raises:
            OptionError: It is no state, or one of another dataset.
        """
        loaded = Progress.of(state)
        if self._source:
            self._source.own.merge(loaded := self._source.settled(state))
        self._progress.merge(loaded)

    def _now(self) -> Progress:
        """Before any update, the state is where the dataset stands."""
        if self._source and not self._pass:
            return self._source.progress().merge(self._progress)
        return self._progress

    def _follow(self) -> tuple[Pass, Epochs]:
        """Finds the pass that the batch is of, and takes over what came before that."""
        if not (this := current_passes.get(self._name)):
            raise RunError(
                "update takes batches of a read_frames dataset, and none has given one in this "
                "process"
            )
        source = self._source = this.consumer.followed()
        if this is not self._pass:
            self._progress.merge(this.starts[0]).finished.discard(source.share)
            self._name, self._pass, self._rows = self._name or this.consumer.name, this, 0
        return this, source

    def _add(self, source: Epochs, epoch: int, keys: Any) -> None:
        new, old = bitmap_of(keys), self._progress.consumed.get(epoch)
        if old and not self._has_warned and old.intersect(new):
            self._has_warned = True
            logger.warning("A sample of epoch %d came twice. Was the dataset given resume=?", epoch)
        self._progress.add(epoch, new)
        source.own.add(epoch, new)


def _numbers(column: Any) -> Ints:
    return np.asarray(column.cpu() if hasattr(column, "cpu") else column, np.int64).ravel()
