"""Count a run's optimizer steps and epochs. Trainer derives both from one epoch length, which can be wrong."""

import math
import sys
from typing import Any

from transformers.trainer_utils import has_length

from feedline.loader.data_loader import DataLoader
from feedline.loader.mix_state import get_mix_weights


class TrainingSchedule:
    """The position of a run, from its loader. Epochs may differ in length, and a resume may change the batch size."""

    def __init__(self, loader: DataLoader[Any], args: Any, checkpoint: dict[str, Any] | None) -> None:
        self.loader, self._args = loader, args
        self._is_stream = loader._engine.config.is_stream
        self._has_varying_length = loader.max_tokens is not None
        if checkpoint is not None and self._has_varying_length:  # a mix that was changed continues with other rows
            loader.load_state_dict(checkpoint["loader"])
        self._epoch_step_counts = self._count_epoch_steps()
        # The steps that the run takes beyond `_epoch_step_counts`, because earlier ones had another batch size.
        self._step_offset = 0
        # The first epoch, the batches of it that count as trained, and its length if it was begun.
        self.first_epoch, self.trained_batch_count, self._first_batch_count = 0, 0, None
        self._global_step = self._epoch = 0
        if checkpoint is not None:
            self._restore_checkpoint(checkpoint)

    def _count_steps(self, batch_count: int) -> int:
        return math.ceil(batch_count / int(self._args.gradient_accumulation_steps))

    def _count_epoch_steps(self) -> list[int]:
        """Return the optimizer steps of each epoch, if `num_train_epochs` decides the length of the run."""
        step_counts: list[int] = []
        if self._args.max_steps < 0 and has_length(self.loader):
            for epoch in range(math.ceil(self._args.num_train_epochs)):
                if self._has_varying_length:
                    self.loader.set_epoch(epoch)
                step_counts.append(self._count_steps(len(self.loader)))
        if self._has_varying_length:
            self.loader.set_epoch(0)
        return step_counts

    def _restore_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        loader, state, accumulation = self.loader, checkpoint["loader"], self._args.gradient_accumulation_steps
        loader.load_state_dict(state)
        self.first_epoch, self._global_step = state["epoch"], checkpoint["global_step"]
        if self._is_stream:
            # Only a positive count tells Trainer that an empty remainder of the epoch is not an empty dataset.
            self.trained_batch_count = self._count_steps(state["step"]) * accumulation
        elif loader._engine.tracker.get_position().is_mid_epoch:
            remaining_count = _count_remaining_batches(loader)
            loader.load_state_dict(state)
            # Trainer requires the resumed batches to begin an accumulation window.
            self.trained_batch_count = max(len(loader) - remaining_count, 0) // accumulation * accumulation
            self._first_batch_count = self.trained_batch_count + remaining_count
        compared = slice(self.first_epoch + 1)
        saved_counts, counts = checkpoint["epoch_step_counts"][compared], self._epoch_step_counts[compared]
        weights = get_mix_weights(loader.dataset)
        has_same_rows = checkpoint.get("mix_weights", weights) == weights
        if counts[: len(saved_counts)] == saved_counts and saved_counts and has_same_rows:
            self._step_offset = checkpoint["step_offset"]
        elif len(counts) > self.first_epoch:
            self._step_offset = self._global_step + self._count_first_epoch_steps() - sum(counts)

    def _count_first_epoch_steps(self) -> int:
        batch_count = self._first_batch_count or len(self.loader)
        return self._count_steps(batch_count - self.trained_batch_count)

    def create_checkpoint(self, global_step: int) -> dict[str, Any]:
        return {
            "version": 1,
            "loader": self.loader.state_dict(),
            "global_step": global_step,
            "epoch_step_counts": self._epoch_step_counts,
            "step_offset": self._step_offset,
            "mix_weights": get_mix_weights(self.loader.dataset),
        }

    def get_run_length(self) -> tuple[int, int]:
        """Return the number of epochs, or an upper bound of it, and the number of optimizer steps."""
        max_steps = self._args.max_steps
        if step_counts := self._epoch_step_counts:
            last_fraction = self._args.num_train_epochs - (len(step_counts) - 1)
            last_step_count = math.ceil(round(last_fraction * step_counts[-1], 6))
            return len(step_counts), sum(step_counts[:-1]) + last_step_count + self._step_offset
        if max_steps < 0:
            return 0, 0
        if self._has_varying_length or self._is_stream:
            return sys.maxsize, max_steps
        later_step_count = max(max_steps - self._global_step - self._count_first_epoch_steps(), 0)
        return self.first_epoch + 1 + math.ceil(later_step_count / self._count_steps(len(self.loader))), max_steps

    def begin_epoch(self, epoch: int) -> int | None:
        """Move the loader to `epoch`. Return the epoch's number of batches, if it is known."""
        self._epoch = epoch
        self.loader.set_epoch(epoch)
        if epoch == self.first_epoch and self._first_batch_count is not None:
            return self._first_batch_count
        if not has_length(self.loader):
            return None
        # Each worker's copy of a stream can end with an incomplete batch.
        return len(self.loader) + (max(self.loader.num_workers - 1, 0) if self._is_stream else 0)

    def end_epoch(self) -> None:
        """Discard the rest of the current epoch."""
        self.loader.set_epoch(self._epoch + 1)


def _count_remaining_batches(loader: DataLoader[Any]) -> int:
    """Plan the restored epoch. No sample is read, unless the loader prefetches."""
    iterator = iter(loader)
    progress = loader._engine.tracker.current
    iterator.close()
    assert progress is not None
    step_count = len(loader) if progress.step_count is None else progress.step_count
    return step_count - progress.step - len(progress.later_steps)
