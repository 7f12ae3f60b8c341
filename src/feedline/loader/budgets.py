"""From a loader's `max_tokens`, `max_samples` and `length` to its token budget."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import xxhash

from feedline.execution.random_state import RandomScope
from feedline.loader.config import LoaderConfig
from feedline.loader.epoch_propagation import bind_dataset
from feedline.loader.position import LoaderPosition
from feedline.sampling import windowed_budget
from feedline.sampling.block_budget import BlockBudget
from feedline.sampling.blocks import Blocks
from feedline.sampling.budget import BatchLimits, BucketedBudget, JitteredBudget
from feedline.sampling.recent_cache import RecentCache
from feedline.sampling.windowed_budget import SizeRuns, WindowedBudget
from feedline.sources.adapters import as_batch_source
from feedline.sources.base import EpochView
from feedline.sources.fingerprints import compute_digest, hash_buffers
from feedline.sources.length_readers import create_length_reader
from feedline.sources.lengths import LengthReader, iter_length_blocks, to_array_index
from feedline.sources.wrappers import find_epoch_targets
from feedline.tree.dtype_names import Array
from feedline.tree.paths import parse_key_path

# Increment it when the same lengths and options give other batch sizes.
_CACHE_VERSION = 1


class BudgetCache:
    def __init__(self, get_blocks: Callable[[LoaderConfig, LoaderPosition], Blocks]) -> None:
        self._get_blocks = get_blocks
        # `len(loader)` may ask for another budget than that of the running iteration.
        self._budgets = RecentCache[tuple[WindowedBudget | BlockBudget, Any]](2)

    def get_budget(self, config: LoaderConfig, position: LoaderPosition) -> WindowedBudget | BlockBudget:
        dataset, epochs = config.dataset, [epoch or 0 for epoch in position.target_epochs]
        plan_options = position.plan_version, position.has_budget_windows, position.first_position
        state = position.block_plan
        key = (
            id(dataset),
            len(dataset),
            epochs,
            plan_options,
            state and (state.window_bytes, state.stages[0].world_size),
        )
        # The entry references `dataset`, so that its id is not reused.
        return self._budgets.get_or_create(key, lambda: (self._create_budget(config, position), dataset))[0]

    def _create_budget(self, config: LoaderConfig, position: LoaderPosition) -> WindowedBudget | BlockBudget:
        read_lengths, limits = (
            _create_length_reader(config, position),
            BatchLimits(config.max_tokens, config.max_samples),
        )
        budget_class = JitteredBudget if config.shuffle and position.plan_version > 1 else BucketedBudget
        if (state := position.block_plan) is not None:
            blocks, world_size = self._get_blocks(config, position), state.stages[0].world_size
            return BlockBudget(
                read_lengths, blocks, budget_class, limits, state.window_bytes, world_size, config.shuffle
            )
        window_size = windowed_budget.WINDOW_SIZE if position.has_budget_windows else None
        sample_count = len(config.dataset) - position.first_position
        if _has_epoch_views(config):  # reading a mix's lengths for the key would cost as much as planning
            return WindowedBudget(read_lengths, sample_count, budget_class, limits, window_size)
        options = _CACHE_VERSION, budget_class.__name__, limits.max_tokens, limits.max_samples, window_size
        load_size_runs = functools.partial(_load_size_runs, read_lengths, sample_count, options)
        return WindowedBudget(read_lengths, sample_count, budget_class, limits, window_size, load_size_runs)


def _has_epoch_views(config: LoaderConfig) -> bool:
    return any(isinstance(target, EpochView) for target in find_epoch_targets(config.dataset))


def _load_size_runs(
    read_lengths: LengthReader, sample_count: int, options: tuple[Any, ...], compute_runs: Callable[[], SizeRuns]
) -> SizeRuns:
    """The key is a digest of the lengths, because the fingerprint of some stores covers only a few samples."""
    from feedline.storage.array_cache import load_cached_arrays  # slow to import

    hasher = xxhash.xxh3_128(ascii(options).encode())
    for _, lengths in iter_length_blocks(read_lengths, sample_count):
        hash_buffers(hasher, [np.frombuffer(lengths.dtype.str.encode(), np.uint8), np.ascontiguousarray(lengths)])

    def build_arrays(allocate_arrays: Callable[[Any], list[Array]]) -> list[Array]:
        sizes, counts = zip(*compute_runs())
        values = np.cumsum(list(map(len, sizes))), np.concatenate(sizes), np.concatenate(counts)
        arrays = allocate_arrays([(len(each), "int64") for each in values])
        for array, each in zip(arrays, values):
            array[:] = each
        return arrays

    ends, sizes, counts = map(np.array, load_cached_arrays(f"budget-{hasher.hexdigest()}", build_arrays))
    return list(zip(np.split(sizes, ends[:-1]), np.split(counts, ends[:-1])))


def _create_length_reader(config: LoaderConfig, position: LoaderPosition) -> LengthReader:
    """The indices count from the plan's first position."""
    read_lengths, first_position = _create_given_length_reader(config), position.first_position
    if read_lengths is None:
        dataset, binding = bind_dataset(config.dataset, position.target_epochs, config.propagate_epoch)
        with binding, RandomScope().select_seed(0):  # user code may run, and all ranks must find the same lengths
            path, axis = parse_key_path(config.length), None if position.plan_version > 1 else 0
            read_lengths = create_length_reader(as_batch_source(dataset), path, axis)
    return (lambda indices: read_lengths(np.asarray(indices) + first_position)) if first_position else read_lengths


def _create_given_length_reader(config: LoaderConfig) -> LengthReader | None:
    """Return a reader of the `length` option, or None if it names a field. An array, mapped or not, is not copied."""
    if isinstance(config.length, (str, int, tuple)):
        return None
    if _has_epoch_views(config):
        raise ValueError("the rows of a mix change each epoch, so length must name a field")
    lengths: Array = np.asarray(config.length)
    if lengths.shape != (len(config.dataset),) or (lengths.size and lengths.dtype.kind not in "iuf"):
        raise ValueError(
            f"length must be a field, or one number for each of {len(config.dataset)} samples; "
            f"found {lengths.dtype} of shape {lengths.shape}"
        )
    dtype = np.float64 if lengths.size and lengths.dtype.kind == "f" else np.int64
    return lambda indices: lengths[to_array_index(indices)].astype(dtype, copy=False)


def get_length_identity(config: LoaderConfig, state_version: int) -> str:
    """Return the string by which a state of `state_version` identifies the `length` option."""
    read_lengths, sample_count = _create_given_length_reader(config), len(config.dataset)
    if read_lengths is None:
        return repr(parse_key_path(config.length))
    if state_version < 3:
        return f"the lengths {compute_digest(read_lengths(range(sample_count)))}"
    blocks = iter_length_blocks(read_lengths, sample_count, 1 << 20)
    return f"the lengths {compute_digest([compute_digest(block) for _, block in blocks])}"
