"""Read Python samples into blocks, in this process or in worker processes."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from feedline.execution.base import TaskFuture, TaskRunner, WorkerContext
from feedline.execution.failure import Failure
from feedline.execution.processes import ProcessExecutor
from feedline.execution.random_state import draw_seed, seed_global_generators
from feedline.storage import blocks
from feedline.storage.blocks import BlockInput, ReadOptions, RowBlock, raise_error
from feedline.storage.chunks import encode_snapshots
from feedline.storage.errors import InputError
from feedline.storage.infer import infer_field
from feedline.storage.layout import Chunk
from feedline.storage.schema import Field, iter_leaf_fields
from feedline.storage.snapshot import SampleCopier
from feedline.storage.wrapped import find_encodings
from feedline.tree.errors import TreeValidationError, is_storage_failure

# Stands for a sample that could not be read, and whose error was reported.
_SKIPPED = object()


class _SampleGroup(NamedTuple):
    # Snapshots, or a chunk of them.
    rows: Any
    indices: list[int]
    byte_count: int
    # The index after the last sample that was read.
    stop_index: int

    def create_block(self) -> RowBlock:
        indices = self.indices
        return RowBlock(self.rows, lambda row: f"sample {indices[row]}", has_snapshots=True)


def is_map_style(dataset: Any) -> bool:
    return not isinstance(dataset, IterableDataset) and hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")


def open_samples(samples: Any, indices: range | None = None) -> BlockInput:
    """`indices` selects a part of a map-style dataset."""
    row_count = len(samples if indices is None else indices) if is_map_style(samples) else None
    return BlockInput(
        functools.partial(_read_blocks, samples, indices), row_count=row_count, encodings=find_encodings(samples)
    )


def iter_items(dataset: Any, report_error: Callable[[InputError], None] = raise_error) -> Iterator[Any]:
    # Only a read by index can continue after an exception.
    if is_map_style(dataset) and not isinstance(dataset, Iterable):
        return _read_by_index(dataset, range(len(dataset)), report_error)
    iterator: Iterator[Any] = iter(dataset)
    return iterator


def _read_blocks(samples: Any, indices: range | None, options: ReadOptions) -> Iterator[RowBlock]:
    if options.worker_count and is_map_style(samples):
        groups = _read_groups_in_workers(samples, range(len(samples)) if indices is None else indices, options)
    elif indices is not None:
        items = _read_by_index(samples, indices, options.report_error)
        groups = _group_samples(items, indices.start, options.report_error, _get_resize(options))
    else:
        groups = _group_samples(
            iter_items(samples, options.report_error), 0, options.report_error, _get_resize(options)
        )
    return map(_SampleGroup.create_block, groups)


def _get_resize(options: ReadOptions) -> int | None:
    """Return the short side above which every image is encoded again. If fields are named, others keep their bytes."""
    return None if options.resize is None or options.resize.image_paths else options.resize.short_side


def _read_by_index(dataset: Any, indices: range, report_error: Callable[[InputError], None]) -> Iterator[Any]:
    for index in indices:
        try:
            sample = dataset[index]
        except Exception as error:
            if report_error is raise_error or is_storage_failure(error):
                error.add_note(f"while reading sample {index}")
                raise
            report_error(InputError(f"sample {index}: {type(error).__name__}: {error}"))
            sample = _SKIPPED
        yield sample


def _group_samples(
    samples: Iterable[Any], start_index: int, report_error: Callable[[Any], None], resize: int | None
) -> Iterator[_SampleGroup]:
    copier, max_bytes = SampleCopier(resize), blocks.BLOCK_BYTES
    snapshots: list[Any] = []
    indices: list[int] = []
    index = start_index - 1
    for index, sample in enumerate(samples, start_index):
        if sample is _SKIPPED:
            continue
        try:
            snapshot = copier.copy_sample(sample, index)
        except (TypeError, ValueError) as error:
            report_error(error)
            continue
        # A top-level list of mixed types, such as [image, label], is stored as a tuple.
        snapshots.append(tuple(snapshot) if type(snapshot) is list and len(set(map(type, snapshot))) > 1 else snapshot)
        indices.append(index)
        if copier.byte_count >= max_bytes:
            yield _SampleGroup(snapshots, indices, copier.byte_count, index + 1)
            snapshots, indices, copier.byte_count = [], [], 0
    yield _SampleGroup(snapshots, indices, copier.byte_count, index + 1)


@dataclasses.dataclass
class _ReadTask:
    indices: range

    def __str__(self) -> str:
        return f"samples {self.indices.start} to {self.indices.stop - 1}"


class _ReadJob:
    def __init__(self, dataset: Any, skips_errors: bool, resize: int | None) -> None:
        self._dataset, self._skips_errors, self._resize, self._seed = dataset, skips_errors, resize, draw_seed()

    def start_worker(self, context: WorkerContext) -> TaskRunner:
        seed_global_generators(self._seed, context.worker_id)
        return self._read_prefix

    def _read_prefix(self, task: _ReadTask) -> Iterator[tuple[_SampleGroup, list[str]]]:
        """Read the longest prefix of `task.indices` that fits in one block."""
        errors: list[Exception] = []
        report_error = errors.append if self._skips_errors else raise_error
        samples = _read_by_index(self._dataset, task.indices, report_error)
        group = next(_group_samples(samples, task.indices.start, report_error, self._resize))
        yield group._replace(rows=_encode_if_uniform(group.rows)), list(map(str, errors))


def _encode_if_uniform(snapshots: list[Any]) -> Chunk | list[Any]:
    """Return a chunk, unless the samples differ in dtypes or keys: an error must name the one that is at fault."""
    try:
        chunk, first_field = encode_snapshots(snapshots), infer_field(snapshots[:1])
    except TreeValidationError:
        return snapshots
    return chunk if _list_dtype_names(chunk.field) == _list_dtype_names(first_field) else snapshots


def _list_dtype_names(field: Field) -> list[str | None]:
    return [getattr(leaf, "dtype_name", None) for _, leaf in iter_leaf_fields(field)]


def _read_groups_in_workers(dataset: Any, all_indices: range, options: ReadOptions) -> Iterator[_SampleGroup]:
    """Yield groups in index order. The task size adapts to the size of the samples."""
    worker_count = options.worker_count
    job = _ReadJob(dataset, options.report_error is not raise_error, _get_resize(options))
    executor = ProcessExecutor(job, worker_count)

    def submit_indices(worker_id: int, indices: range) -> tuple[int, range, TaskFuture]:
        return worker_id, indices, executor.submit_task(_ReadTask(indices), worker_id)

    try:
        next_index, stop_index, task_size = all_indices.start, all_indices.stop, 16
        pending = collections.deque[tuple[int, range, TaskFuture]]()  # in index order
        idle_workers = list(range(worker_count))
        while next_index < stop_index or pending:
            while idle_workers and next_index < stop_index:
                indices = range(next_index, min(next_index + task_size, stop_index))
                pending.append(submit_indices(idle_workers.pop(), indices))
                next_index += task_size
            worker_id, indices, future = pending.popleft()
            if isinstance(results := future.result(), Failure):
                raise results.take_error()
            ((group, messages),) = results
            read_count = group.stop_index - indices.start
            if read_count < len(indices):
                pending.appendleft(submit_indices(worker_id, indices[read_count:]))
                task_size = max(read_count // 2, 1)
            else:
                idle_workers.append(worker_id)
                max_task_size = read_count * blocks.BLOCK_BYTES // (4 * group.byte_count + 1)
                task_size = max(min(8 * task_size, max_task_size, len(all_indices) // (4 * worker_count)), 1)
            for message in messages:
                options.report_error(InputError(message))
            yield group
    finally:
        executor.close()
