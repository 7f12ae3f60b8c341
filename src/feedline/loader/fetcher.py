"""Fetch, collate and transform batches. Every executor runs this code."""

import contextlib
import copy
import itertools
import operator
from collections.abc import Hashable, Iterator, Mapping, MutableMapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch

from feedline.batch.allocators import Allocator
from feedline.batch.collate import StackedRows
from feedline.batch.incremental import has_large_leaves, stack_incrementally
from feedline.execution.failure import Failure
from feedline.execution.random_state import RandomScope
from feedline.loader.collator import Collator
from feedline.loader.deferred_reader import DeferredReader
from feedline.loader.epoch_propagation import EpochBinding
from feedline.loader.grouping import GroupReader
from feedline.loader.iterable_state import is_stateful
from feedline.loader.position import TargetEpochs
from feedline.loader.stats import BatchReport
from feedline.sampling.plan import IndexBlock
from feedline.sources.adapters import as_batch_source, has_batched_getitems
from feedline.sources.base import BatchReader, defers_columns
from feedline.sources.deferred import PendingBatch
from feedline.sources.indices import collect_integer_indices, normalize_indices
from feedline.tree.errors import get_type_name, is_storage_failure
from feedline.tree.traversal import TreeMapper

# A batch (or `Failure` or `SkippedBatch`), its step, the source's state after it, and a `BatchReport`. Where only
# a `BatchReader` ran, the report is just its seconds: such a batch can take less time than creating a report.
LoadedBatch = tuple[Any, int, Any, BatchReport | float]

_SEQUENCE_TYPES = list, tuple
# After these, a batch is read sample by sample, which names the bad sample or handles unusual indices.
_READER_ERRORS = TypeError, ValueError, IndexError


class SkippedBatch:
    """Stands for a batch in which every sample failed to load."""


class FetchOptions(NamedTuple):
    """The part of a `LoaderConfig` that workers receive."""

    collator: Collator
    is_batched: bool
    index_key: Hashable | None
    skips_errors: bool
    is_sharded: bool
    # Whether indices come from a user's sampler, and so may be anything.
    validates_indices: bool
    propagate_epoch: bool
    # Whether batches go to an accelerator, which can then convert them.
    has_device: bool

    def create_reader(self, dataset: Any, allocator: Allocator) -> BatchReader | None:
        if self.collator.collate_fn is not None or not self.is_batched:
            return None
        return as_batch_source(dataset).create_reader(self.collator.requested_spec, allocator)

    def runs_user_code(self, dataset: Any, reader: BatchReader | None) -> bool:
        """Also true if the reader itself may draw, and so needs a seed."""
        reads_samples = defers_columns(reader) or (reader is None and type(dataset) not in _SEQUENCE_TYPES)
        return reads_samples or self.collator.collate_fn is not None or self.collator.transform is not None


class EpochContext(NamedTuple):
    """What a worker must know of the iteration that a task belongs to."""

    draw_key: int
    target_epochs: TargetEpochs
    # Derived from the seeds that `worker_init_fn` set.
    seed_salt: int = 0


def has_dataset_state(dataset: Any) -> bool:
    """The `state_dict` of a module or a tensor container holds its whole content, and is no reading state."""
    is_candidate = is_stateful(dataset) and isinstance(dataset, torch.utils.data.Dataset)
    return is_candidate and not isinstance(dataset, (torch.nn.Module, Mapping))


class BatchFetcher:
    """One worker's fetcher for one epoch. `copy_index` tells which copy of the dataset it reads."""

    def __init__(
        self,
        dataset: Any,
        binding: EpochBinding | None,
        options: FetchOptions,
        context: EpochContext,
        allocator: Allocator,
        scope: RandomScope,
        copy_index: int,
    ) -> None:
        self.dataset, self.options, self.context, self.allocator = dataset, options, context, allocator
        self.scope, self._binding, self._copy_index = scope, binding or None, copy_index
        self.epoch_scope = binding or contextlib.nullcontext()
        with self.epoch_scope:
            self._reader = options.create_reader(dataset, allocator)
        self._group_reader: GroupReader | None = None
        self._deferred_reader = None
        if self._reader is not None and defers_columns(self._reader):
            has_device = options.has_device and options.collator.transform is None
            self._deferred_reader = DeferredReader(self._reader, allocator, context.draw_key, has_device)
        self._runs_user_code = options.runs_user_code(dataset, self._reader)
        self._saves_state = has_dataset_state(dataset)
        self._only_reads = not (self._runs_user_code or self._saves_state or options.index_key is not None)
        self._has_getitems = options.is_batched and has_batched_getitems(dataset)
        # Learned from the first sample: whether large leaves are worth copying as they arrive.
        self._stacks_incrementally: bool | None = None

    def fetch_batches(self, block: IndexBlock) -> Iterator[LoadedBatch]:
        """Yield the batches of `block`. An error in one becomes a `Failure`, and the others still follow."""
        may_group = self.options.has_device and self._only_reads and len(block.positions) > 1
        if may_group and self.options.validates_indices:  # an invalid index fails only its own batch
            may_group = block.indices.min() >= 0 and block.indices.max() < len(self.dataset)
        return self._fetch_groups(block) if may_group else self._fetch_each_batch(block)

    def _fetch_groups(self, block: IndexBlock) -> Iterator[LoadedBatch]:
        """Yield one `BatchGroup` for each of its steps."""
        if self._group_reader is None:
            self._group_reader = GroupReader(self.dataset, self.options.collator.resolved_spec, self.allocator)
        started = perf_counter()
        for part, group in self._group_reader.read_groups(block):
            if group is None:
                yield from self._fetch_each_batch(part)
            else:
                step_count = len(part.positions)
                steps, seconds = (
                    range(part.first_step, part.first_step + step_count),
                    (perf_counter() - started) / step_count,
                )
                yield from zip(itertools.repeat(group), steps, itertools.repeat(None), itertools.repeat(seconds))
            started = perf_counter()

    def _fetch_each_batch(self, block: IndexBlock) -> Iterator[LoadedBatch]:
        begin_batch, only_reads, first_step = self.allocator.begin_batch, self._only_reads, block.first_step
        reader_batches = None
        for index in range(len(block.positions)):
            begin_batch()
            started, batch = perf_counter(), None
            if self._reader is not None:
                try:
                    if reader_batches is None:
                        reader_batches = self._start_reader(block, index)
                    batch = next(reader_batches)
                except _READER_ERRORS:
                    reader_batches = None
                except Exception as error:
                    reader_batches, batch = None, Failure(error)
            if type(batch) is Failure or (only_reads and batch is not None):
                yield batch, first_step + index, None, perf_counter() - started
                continue
            report = BatchReport()
            try:
                if self._runs_user_code:
                    with self.scope.select_seed(self.context.draw_key, block.positions[index], self.context.seed_salt):
                        batch = self._complete_batch(batch, block, index, started, report)
                else:
                    batch = self._complete_batch(batch, block, index, started, report)
            except Exception as error:
                batch = Failure(error)
            yield batch, first_step + index, None, report

    def _start_reader(self, block: IndexBlock, first_index: int) -> Iterator[Any]:
        assert self._reader is not None
        block = block.slice_batches(first_index, len(block.positions)) if first_index else block
        indices, batch_offsets = block.indices, block.batch_offsets or [0, len(block.indices)]
        if self.options.validates_indices:
            indices = normalize_indices(indices, len(self.dataset))
            if indices.shape != (batch_offsets[-1] or None,):
                raise TypeError("expected one integer index for each sample")
        if self._deferred_reader is not None:
            return self._deferred_reader.start_batches(block._replace(indices=indices, batch_offsets=batch_offsets))
        return self._reader.read_batches(indices, batch_offsets)

    def _complete_batch(self, batch: Any, block: IndexBlock, index: int, started: float, report: BatchReport) -> Any:
        """Do what remains for batch `index` of `block`. `batch` is the reader's result, or None."""
        options, offsets = self.options, block.batch_offsets
        indices = block.indices if offsets is None else block.indices[offsets[index] : offsets[index + 1]]
        kept_rows: list[int] | None = None
        if batch is not None:
            if self._deferred_reader is not None:
                batch, kept_rows = self._finish_deferred_batch(batch[0], batch[1], report)
                if kept_rows == []:
                    return SkippedBatch()
            report.fetch_seconds = perf_counter() - started
        else:
            if offsets is not None:
                indices = indices.tolist()
            elif not options.is_batched:
                indices = [indices]
            kept_rows = [] if options.skips_errors else None
            if self._binding is None:
                samples, stacked_rows = self._read_samples(indices, kept_rows, report)
            else:
                with self._binding:
                    samples, stacked_rows = self._read_samples(indices, kept_rows, report)
            report.fetch_seconds = perf_counter() - started
            kept_rows = kept_rows if report.skip_reasons else None
            if kept_rows == []:
                return SkippedBatch()
            kept_indices = indices if kept_rows is None else [indices[row] for row in kept_rows]
            batch = self.collate_samples(samples, report, kept_indices, stacked_rows)
        if self._saves_state:
            report.dataset_state = self._copy_index, copy.deepcopy(self.dataset.state_dict())
        if options.index_key is not None:
            real_count = len(indices) if block.epoch_size is None else max(block.epoch_size - block.positions[index], 0)
            batch = self._add_indices(batch, indices, real_count, kept_rows)
        return batch if options.collator.transform is None else self.transform_batch(batch, report, indices)

    def _finish_deferred_batch(
        self, batch: Any, pending: PendingBatch, report: BatchReport
    ) -> tuple[Any, list[int] | None]:
        """Return the batch and, if samples were skipped, the rows that remain."""
        assert self._deferred_reader is not None
        indices, kept_rows = pending.indices, None
        if self.options.skips_errors and (errors := pending.wait_for_errors()):
            for row, error in errors.items():
                self._skip_sample(indices[row], error, indices.tolist(), report)
            if not (kept_rows := [row for row in range(len(indices)) if row not in errors]):
                return None, kept_rows
            batch, pending = self._deferred_reader.restart_rows(pending, kept_rows)
        pending.raise_errors()
        return pending.complete_batch(batch), kept_rows

    def _read_samples(
        self, indices: Any, kept_rows: list[int] | None, report: BatchReport
    ) -> tuple[Any, StackedRows | None]:
        dataset = self.dataset
        if self._has_getitems:
            try:
                return dataset.__getitems__(indices), None
            except Exception as error:
                if kept_rows is None:
                    error.add_note(f"while loading the samples {list(indices)}")
                    raise
        if kept_rows is not None:
            loaded = self._skip_errors(indices, kept_rows, report)
            samples = list(itertools.islice(loaded, self._stacks_incrementally is None))
            if not self._is_worth_stacking(samples):
                return [*samples, *loaded], None
            return self._stack_samples(itertools.chain(samples, loaded), len(indices))
        remaining = iter(indices if type(indices) is list else list(indices))
        try:
            if self._stacks_incrementally is False:
                return [dataset[index] for index in remaining], None
            samples = [dataset[index] for index in itertools.islice(remaining, self._stacks_incrementally is None)]
            if not self._is_worth_stacking(samples):
                return samples + [dataset[index] for index in remaining], None
            later_samples = (dataset[index] for index in remaining)
            return self._stack_samples(itertools.chain(samples, later_samples), len(indices))
        except Exception as error:
            error.add_note(f"while loading sample {indices[len(indices) - operator.length_hint(remaining) - 1]}")
            raise

    def _is_worth_stacking(self, first_samples: list[Any]) -> bool:
        if self._stacks_incrementally is None:
            # A list keeps its samples alive, so copying them early frees nothing.
            is_eligible = self.options.collator.collate_fn is None and type(self.dataset) not in _SEQUENCE_TYPES
            self._stacks_incrementally = is_eligible and has_large_leaves(first_samples)
        return self._stacks_incrementally

    def _stack_samples(self, samples: Iterator[Any], max_count: int) -> tuple[list[Any], StackedRows]:
        return stack_incrementally(samples, max_count, self.options.collator.resolved_spec, self.allocator)

    def _skip_errors(self, indices: Any, kept_rows: list[int], report: BatchReport) -> Iterator[Any]:
        for row, index in enumerate(indices):
            try:
                yield self.dataset[index]
                kept_rows.append(row)
            except Exception as error:
                self._skip_sample(index, error, indices, report)

    def _skip_sample(self, index: Any, error: Exception, indices: Any, report: BatchReport) -> None:
        if is_storage_failure(error):
            raise error
        report.skip_reasons.append(f"sample {index}: {error!r}")
        if self.options.is_sharded and len(report.skip_reasons) == len(indices):
            error.add_note(f"all of the samples {list(indices)} failed, and a rank cannot skip a step")
            raise error

    def collate_samples(
        self, samples: Sequence[Any], report: BatchReport, indices: Any = None, stacked_rows: StackedRows | None = None
    ) -> Any:
        started, options = perf_counter(), self.options
        try:
            argument = samples if options.is_batched else samples[0]
            batch = options.collator.collate_samples(argument, self.allocator, indices, stacked_rows)
        except Exception as error:
            error.add_note(f"while collating {_describe_samples(indices)}")
            raise
        report.collate_seconds = perf_counter() - started
        return batch

    def transform_batch(self, batch: Any, report: BatchReport, indices: Any = None) -> Any:
        started, transform = perf_counter(), self.options.collator.transform
        try:
            batch = batch if transform is None else transform(batch)
        except Exception as error:
            error.add_note(f"while transforming {_describe_samples(indices)}")
            raise
        report.transform_seconds = perf_counter() - started
        return batch

    def _add_indices(self, batch: Any, indices: Any, real_count: int, kept_rows: list[int] | None) -> Any:
        index_key = self.options.index_key
        if not isinstance(batch, MutableMapping):
            raise TypeError(f"index_key requires batches that are dicts, found {get_type_name(batch)}")
        if index_key in batch:
            raise ValueError(f"index_key={index_key!r} is already a field of the batch")
        values = indices.copy() if isinstance(indices, np.ndarray) else collect_integer_indices(indices, "index_key")
        values[real_count:] = -1
        values = values if kept_rows is None else values[kept_rows]
        if self.options.collator.collate_fn is not None:  # it may have returned the dataset's own dict
            batch = TreeMapper(lambda leaf: leaf)(batch)
        batch[index_key] = torch.from_numpy(values if self.options.is_batched else values.reshape(()))
        return batch


def _describe_samples(indices: Any) -> str:
    if indices is None:
        return "a batch of the stream"
    return f"the samples {indices.tolist() if isinstance(indices, np.ndarray) else list(indices)}"
