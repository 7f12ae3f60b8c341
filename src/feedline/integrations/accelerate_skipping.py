"""Let Accelerate's `skip_first_batches` run feedline's loader.

That function builds a torch loader from `dataset`, `batch_sampler` and `collate_fn`, and drops the first items of the
batch sampler. Here those items are requests for a step, and the dataset answers each with the loader's whole batch.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from feedline.loader.data_loader import DataLoader


class _SkippingPass:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._batches: Iterator[Any] | None = None

    def fetch_batch(self, step: int) -> Any:
        """The `StopIteration` at the epoch's end also ends the torch loader."""
        if self._batches is None:
            self._batches = self._start_batches(step)
        return next(self._batches)

    def _start_batches(self, skip_count: int) -> Iterator[Any]:
        start = self._loader._engine.get_next_start()
        position = start.position
        if start.is_restored and position.is_mid_epoch and skip_count not in (0, position.step):
            raise ValueError(
                f"skip_first_batches has num_batches={skip_count}, but the loader was restored to step {position.step} "
                f"of epoch {position.epoch}; it continues from there by itself, so remove the call"
            )
        is_after_last_step = position.unclosed_target_epochs is not None and start.requested_epoch is None
        if start.is_restored and is_after_last_step and skip_count:
            self._loader.set_epoch(position.epoch - 1)
        batches = iter(self._loader)
        if not (start.is_restored and position.is_mid_epoch):
            batches.skip_to_step(skip_count)
        return batches  # type: ignore[no-any-return]


class _StepRequest(NamedTuple):
    skipping_pass: _SkippingPass
    step: int


class StepSampler:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[_StepRequest]:
        return map(_StepRequest, itertools.repeat(_SkippingPass(self._loader)), itertools.count())

    def __len__(self) -> int:
        return len(self._loader)

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)


class DatasetProxy(Dataset[Any]):
    """Has the length, samples and attributes of `dataset`, and is never an `IterableDataset`."""

    def __init__(self, dataset: Any) -> None:
        self.__wrapped__ = dataset

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.__wrapped__)  # type: ignore[no-any-return]

    def __getitem__(self, index: Any) -> Any:
        return self.__wrapped__[index]

    def __getitems__(self, indices: Any) -> Any:
        if isinstance(indices, _StepRequest):
            return indices.skipping_pass.fetch_batch(indices.step)
        return [self.__wrapped__[index] for index in indices]


def return_batch(batch: Any) -> Any:
    return batch
