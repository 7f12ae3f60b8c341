"""Read Python objects as blocks: stores, tables, batches of columns, and samples."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa
from torch.utils.data import Subset

from feedline.execution.random_state import RandomScope, draw_seed
from feedline.storage.arrays import create_chunk
from feedline.storage.blocks import BlockInput, ReadOptions, RowBlock, create_index_formatter
from feedline.storage.derived.view_chunks import has_batched_schema, iter_view_chunks
from feedline.storage.errors import InputError
from feedline.storage.in_memory import is_arrow_table, iter_record_batches, list_rows, open_object_splits
from feedline.storage.layout import Chunk, count_rows
from feedline.storage.readers.media import embed_media_files
from feedline.storage.readers.samples import is_map_style, iter_items, open_samples
from feedline.storage.readers.stores import iter_store_chunks
from feedline.storage.store import Store, create_store
from feedline.storage.wrapped import unwrap_store
from feedline.tree.arrays import ARRAY_TYPES
from feedline.tree.errors import get_type_name


def open_object(source: Any, split: str | None, is_batched: bool) -> BlockInput:
    if isinstance(source := unwrap_store(source), Store):
        return _open_store(source, split)
    block_input = _open_other_object(source, split, is_batched)
    if is_arrow_table(source) or isinstance(source, Mapping) or not is_map_style(source):
        return dataclasses.replace(block_input, select_part=None)  # a few probes cannot tell two tables apart

    def select_part(part_index: int, part_count: int) -> BlockInput:
        indices = _get_part_indices(len(source), part_index, part_count)
        if has_batched_schema(source):
            return _open_other_object(source.subset(slice(indices.start, indices.stop)), split, is_batched)
        return _open_other_object(Subset(source, indices), split, True) if is_batched else open_samples(source, indices)

    return dataclasses.replace(block_input, select_part=_reseed_parts(select_part), datasets=[source])


def _reseed_parts(select_part: Callable[[int, int], BlockInput]) -> Callable[[int, int], BlockInput]:
    """Ranks are often seeded equally, and would then all draw the random values of the first part."""

    def select_seeded_part(part_index: int, part_count: int) -> BlockInput:
        part = select_part(part_index, part_count)

        def read_blocks(options: ReadOptions) -> Iterator[RowBlock]:
            scope, seed, blocks = RandomScope(), draw_seed(), iter(part.read_blocks(options))
            positions = itertools.count(part_index, part_count)

            def read_block() -> RowBlock | None:
                with scope.select_seed(seed, next(positions)):
                    return next(blocks, None)

            return iter(read_block, None)

        return dataclasses.replace(part, read_blocks=read_blocks)

    return select_seeded_part


def _get_part_indices(size: int, part_index: int, part_count: int) -> range:
    return range(size * part_index // part_count, size * (part_index + 1) // part_count)


def _open_other_object(source: Any, split: str | None, is_batched: bool) -> BlockInput:
    if has_batched_schema(source):
        return BlockInput(lambda options: _number_rows(iter_view_chunks(source)), row_count=len(source))
    if is_arrow_table(source):
        return BlockInput(lambda options: _number_rows(iter_record_batches(source)))
    if isinstance(source, Mapping) and (splits := open_object_splits(source)) is not None:
        return _open_store(create_store(splits, None), split)
    if isinstance(source, (bytes, bytearray, Mapping)) or not (isinstance(source, Iterable) or is_map_style(source)):
        raise TypeError(f"samples must be an iterable, a Dataset, a table or a path, found {get_type_name(source)}")
    return BlockInput(lambda options: _number_rows(_iter_batches(source))) if is_batched else open_samples(source)


def is_read_by_sample(source: Any) -> bool:
    return not isinstance(unwrap_store(source), (Store, Mapping)) and not has_batched_schema(source)


def select_split(store: Store, split: str) -> Store:
    """Return `store` if it already has a selected split, or else its split named `split`."""
    if store.split is not None:
        return store
    if split not in store.splits:
        raise InputError(f"the source has no split {split!r}, only {list(store.splits)}; choose one with --split")
    return store.splits[split]


def _open_store(store: Store, split: str | None) -> BlockInput:
    if store.split is None and split is None:
        return _join_splits({name: _open_store(view, None) for name, view in store.splits.items()})
    store = store if split is None else select_split(store, split)
    if store.has_transforms:
        source = open_samples(store)
    else:
        source = BlockInput(lambda options: _number_rows(iter_store_chunks(store)), row_count=len(store))

    def read_blocks(options: ReadOptions) -> Iterator[RowBlock]:
        return embed_media_files(source.read_blocks(options), store.source, options.report_error)

    def select_part(part_index: int, part_count: int) -> BlockInput:
        indices = _get_part_indices(len(store), part_index, part_count)
        return _open_store(store.subset(slice(indices.start, indices.stop)), None)

    return dataclasses.replace(
        source, read_blocks=read_blocks, select_part=_reseed_parts(select_part), datasets=[store]
    )


def _join_splits(inputs: dict[str, BlockInput]) -> BlockInput:
    def select_part(*part: int) -> BlockInput:
        return _join_splits({name: each.select_part(*part) for name, each in inputs.items() if each.select_part})

    datasets = [dataset for each in inputs.values() for dataset in each.datasets]
    read_blocks = functools.partial(_read_splits, inputs)
    return BlockInput(read_blocks, splits=list(inputs), select_part=select_part, datasets=datasets)


def _read_splits(inputs: dict[str, BlockInput], options: ReadOptions) -> Iterator[RowBlock]:
    for name, source in inputs.items():
        for block in source.read_blocks(options):
            yield dataclasses.replace(block, split=name)


def _number_rows(parts: Iterable[Any]) -> Iterator[RowBlock]:
    first_index = 0
    for rows in parts:
        yield RowBlock(rows, create_index_formatter(first_index))
        first_index += count_rows(rows)


def _convert_columns(columns: Mapping[str, Any], name: str) -> Any:
    try:
        field, array = create_chunk(columns, name)
    except ValueError:
        lengths = {len(column) if isinstance(column, (list, *ARRAY_TYPES)) else None for column in columns.values()}
        if len(lengths) > 1 or lengths <= {None}:
            raise
        return list_rows(columns)  # the writer then finds the invalid row, or converts it
    return Chunk(field, pa.concat_arrays([array]))


def _iter_batches(source: Any) -> Iterator[Any]:
    for index, batch in enumerate(iter_items(source)):
        # Copied, because the source may reuse its buffers while the rows wait to be written.
        if is_arrow_table(batch):
            parts = iter_record_batches(batch)
            yield from (part if isinstance(part, list) else pa.concat_batches([part]) for part in parts)
        elif isinstance(batch, Mapping):
            yield _convert_columns(batch, f"batch {index}")
        else:
            raise TypeError(f"with batched=True, batch {index} must be a dict of columns, found {get_type_name(batch)}")
