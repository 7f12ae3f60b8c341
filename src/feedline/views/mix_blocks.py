"""Keep the rows of a mix that are read together within few blocks of each source."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.sampling.block_sequence import BlockSequence
from feedline.sampling.blocks import MAX_BLOCK_SIZE, MIN_DENSITY, Blocks, Release, announce_all, get_min_cache_bytes
from feedline.sampling.ranges import get_index_dtype, remove_duplicates
from feedline.sampling.recent_cache import RecentCache
from feedline.sampling.shuffle import derive_key, hash_indices
from feedline.sources.adapters import as_batch_source
from feedline.sources.base import EpochView
from feedline.sources.mixed import MixedSource
from feedline.sources.wrappers import bind_view_epochs, is_remote, walk_datasets
from feedline.tree.dtype_names import Array

# Checkpoints depend on these. A block of a mix is small, because two ranks may share it.
_BLOCK_BYTES, _MAX_BLOCK_COUNT = 256 << 10, 1 << 22
# A run begins and ends inside a block of each source, which is therefore read twice.
_RUN_BYTES_PER_SOURCE = 256 << 20


class BlockPasses:
    """The passes over a remote source, which take one block after another."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._sequences = dataset, RecentCache[BlockSequence](4)

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockPasses, (self._dataset,)

    @functools.cached_property
    def _blocks(self) -> Blocks:
        epochs = {id(each): 0 for each in walk_datasets(self._dataset) if isinstance(each, EpochView)}
        return as_batch_source(bind_view_epochs(self._dataset, epochs)).get_blocks()

    @functools.cached_property
    def blocks_digest(self) -> str:
        return self._blocks.compute_digest()

    def __call__(self, positions: Array, key: int) -> Array:
        return self._sequences.get_or_create(key, lambda: BlockSequence(self._blocks, key)).get_indices(positions)


def create_mix_blocks(mix: MixedSource) -> Blocks:
    """Return ranges of the mix's rows. Any window of them has the mix's proportions."""
    sources = {
        index: as_batch_source(each).get_blocks() for index, each in enumerate(mix.datasets) if mix.weights[index]
    }
    sample_bytes = {index: int(each.byte_counts.sum()) / each.sample_count for index, each in sources.items()}
    row_bytes = sum(mix.weights[index] * each for index, each in sample_bytes.items()) / sum(mix.weights)
    if not row_bytes:
        return Blocks.create_uniform(len(mix))
    block_size = min(max(int(_BLOCK_BYTES / row_bytes), -(-len(mix) // _MAX_BLOCK_COUNT)), MAX_BLOCK_SIZE)
    ranges = Blocks.create_uniform(len(mix), block_size, row_bytes)
    if announced := [index for index in sources if is_remote(mix.datasets[index])]:
        if mix.origin is not None:  # the draws that remain may be sparse in their blocks
            draw_counts = mix.interleaving.count_draws(mix.epoch, ranges.offsets)
            span_bytes = sum(np.diff(draw_counts[index]) * each for index, each in sample_bytes.items())
            ranges = dataclasses.replace(
                ranges, byte_counts=np.maximum(ranges.byte_counts, span_bytes).astype(np.int64)
            )
    else:
        ranges = dataclasses.replace(ranges, order=_order_by_block(mix, sources))
        row_counts = np.multiply(mix.weights, len(mix) / sum(mix.weights))
        announced = [index for index in sources if row_counts[index] >= MIN_DENSITY * sources[index].sample_count]

    def announce(block_ids: Array) -> Release:
        parts: dict[int, list[Array]] = {index: [] for index in announced}
        for rows in ranges.iterate_indices(block_ids):
            for index, _, indices in mix.interleaving.locate_rows(mix.epoch, rows):
                if index in parts:
                    parts[index].append(remove_duplicates(sources[index].locate_samples(indices)))
        return announce_all(
            (sources[index].announce, remove_duplicates(np.concatenate(each))) for index, each in parts.items() if each
        )

    run_length = max(int(_RUN_BYTES_PER_SOURCE * len(sources) / (block_size * row_bytes)), 1)
    run_offsets = np.append(np.arange(0, len(ranges), run_length), len(ranges))
    cache_bytes = get_min_cache_bytes(sources.values())
    return dataclasses.replace(ranges, announce=announce, run_offsets=run_offsets, cache_bytes=cache_bytes)


def _order_by_block(mix: MixedSource, sources: dict[int, Blocks]) -> Array:
    """The passes over local sources are fully shuffled, so each source's rows of the epoch are sorted by block."""
    order = np.arange(len(mix), dtype=get_index_dtype(len(mix)))
    for index, positions, indices in mix.interleaving.locate_rows(mix.epoch, np.arange(len(mix))):
        if (blocks := sources.get(index)) is None:
            continue
        passes = np.arange(len(indices)) // blocks.sample_count
        block_ids = (blocks.locate_samples(indices) + passes * len(blocks)).astype(np.uint64)
        keys = hash_indices(block_ids, derive_key(mix.seed, "mix blocks", index, mix.epoch))
        order[positions] = positions[np.lexsort((keys, passes))]
    return order


def create_pass_orders(datasets: Sequence[Any]) -> list[BlockPasses | None]:
    return [BlockPasses(dataset) if is_remote(dataset) else None for dataset in datasets]
