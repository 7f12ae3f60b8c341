"""Evaluate each sample once, although ranks must take equal numbers of steps and gather equal shapes."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate.utils import gather_object, recursively_apply
from transformers.trainer_pt_utils import find_batch_size

from feedline.batch.transfer import to_device
from feedline.loader.data_loader import DataLoader


class EvaluationPass:
    """The loader and the `gather_function` of one `evaluation_loop`.

    A rank whose shard has ended runs a placeholder batch, and `gather_rows` omits its outputs.
    """

    # Accelerate reads these two from the active loader. No gathered row is a repeat.
    end_of_dataloader = False
    remainder = 0

    def __init__(self, loader: DataLoader[Any], accelerator: Any, args: Any, format_inputs: Callable[[Any], Any]):
        self._loader, self._accelerator, self._args, self._format_inputs = loader, accelerator, args, format_inputs
        self._row_count = self.sample_count = 0
        self._has_gathered = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        gradient_state = self._accelerator.gradient_state
        gradient_state._add_dataloader(self)
        try:
            for current, following in itertools.pairwise(itertools.chain(self._iterate_steps(), [None])):
                assert current is not None
                batch, self._row_count = current
                self.end_of_dataloader, self._has_gathered = following is None, False
                yield self._format_inputs(batch)
        finally:
            gradient_state._remove_dataloader(self)

    def _iterate_steps(self) -> Iterator[tuple[Any, int]]:
        """Yield a batch and its row count, which is 0 for a placeholder, until all ranks have ended."""
        batches = iter(self._loader)
        while True:
            batch = next(batches, None)
            row_count = 0 if batch is None else find_batch_size(batch) or self._args.eval_batch_size
            row_counts = self._gather_counts(row_count)
            if not any(row_counts):
                return
            self.sample_count += sum(row_counts)
            if not all(row_counts):
                is_sender = self._accelerator.process_index == row_counts.index(max(row_counts))
                (placeholder,) = gather_object([to_device(batch, "cpu")] if is_sender else [])
                batch = placeholder if batch is None else batch
            yield batch, row_count

    def _gather_counts(self, count: int) -> list[int]:
        if self._accelerator.num_processes == 1:
            return [count]
        return list(self._accelerator.gather(torch.tensor([count], device=self._accelerator.device)).tolist())

    def gather_rows(self, data: Any) -> Any:
        """Concatenate the outputs of all ranks for this step, in the order of the dataset."""
        is_first, self._has_gathered = not self._has_gathered, True
        if is_first and self._row_count != self._args.eval_batch_size and self._is_repeated_loss(data):
            data = data[:1].repeat(self._row_count)
        if self._accelerator.num_processes == 1:
            return data
        if self._args.eval_use_gather_object and isinstance(data, list):
            parts = gather_object([data if self._row_count else []])
            return [parts[rank][index] for rank, index in self._order_rows(list(map(len, parts)))]
        return recursively_apply(self._gather_tensor, data, error_on_other_type=True)

    def _is_repeated_loss(self, data: Any) -> bool:
        """Trainer first gathers a batch's loss, repeated `eval_batch_size` times whatever the size of the batch."""
        has_shape = isinstance(data, torch.Tensor) and data.shape == (self._args.eval_batch_size,)
        return has_shape and torch.allclose(data, data[:1], rtol=0, atol=0, equal_nan=True)

    def _gather_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        rows = torch.atleast_1d(tensor)[: None if self._row_count else 0]
        counts = self._gather_counts(len(rows))
        if len(rows) < max(counts):
            rows = torch.cat([rows, rows.new_zeros(max(counts) - len(rows), *rows.shape[1:])])
        gathered: torch.Tensor = self._accelerator.gather(rows)
        return gathered[[rank * max(counts) + index for rank, index in self._order_rows(counts)]]

    def _order_rows(self, counts: list[int]) -> list[tuple[int, int]]:
        """Return the rank and the index of each row. Ranks take turns by sample in a stream, and otherwise by batch."""
        rows = [(rank, index) for rank, count in enumerate(counts) for index in range(count)]
        return sorted(rows, key=lambda row: row[1]) if self._loader._engine.config.is_stream else rows
