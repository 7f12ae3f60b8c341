"""Windows of steps that stay within an episode."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch

from feedline.batch.allocators import DEFAULT_ALLOCATOR, Allocator
from feedline.batch.spec import CollateSpec
from feedline.sampling.blocks import Blocks
from feedline.sources.base import BatchReader, BatchSource
from feedline.sources.fingerprints import compute_digest
from feedline.storage.collate_modes import resolve_collate_spec
from feedline.storage.derived.columns import ColumnPath, get_column_field, get_column_path
from feedline.storage.gather import (
    MAX_STAGING_BYTES,
    ColumnReader,
    check_added_keys,
    combine_column_readers,
    estimate_staged_row_bytes,
)
from feedline.storage.row_loader import RowLoader
from feedline.storage.schema import Field, NumericField, RecordField, iter_leaf_fields, select_fields
from feedline.storage.source_reader import read_bounded_groups
from feedline.storage.store import Store, parse_selected_paths
from feedline.tree.dtype_names import Array
from feedline.tree.errors import KeyPath, TreeValidationError, raise_with_path
from feedline.tree.paths import Fields, parse_key_paths
from feedline.views.base import StoreView, require_store
from feedline.views.episodes import AnchorIndex, find_episode_lengths
from feedline.views.window_fields import WindowLayout, parse_offsets
from feedline.views.window_reader import StepLocator, WindowSteps, create_mask_reader, create_window_reader

# From this many rows, episodes that all have one step are a mistake rather than a coincidence.
_MIN_SUSPICIOUS_ROW_COUNT = 64


def windows(
    store: Store,
    offsets: Sequence[int] | Mapping[Hashable, Sequence[int] | int],
    *,
    episode: Any = None,
    boundary: Literal["drop", "repeat"] = "drop",
) -> "WindowView":
    """Return a dataset with one sample for each anchor step of `store`, which holds the steps at `offsets` from it.

    `offsets` is a list of integers, which adds a first axis to every field, or a mapping from field to such a list or
    to one integer; other fields then hold the anchor step. `episode` names a field of episode ids, or of booleans that
    are true in an episode's last step; it may be a list of such fields. An episode also ends where a part of a `concat`
    does, and where `filter` or `subset` removed steps. With `boundary="drop"`, a window that would leave its episode
    is omitted. With `"repeat"`, it repeats the first or last step, for which the added field "mask" is false.
    """
    store = require_store(store, "windows")
    if boundary not in ("drop", "repeat"):
        raise ValueError(f'boundary must be "drop" or "repeat", found {boundary!r}')
    schema = store.get_stored_schema()
    episode_paths = [] if episode is None else parse_key_paths(episode if isinstance(episode, list) else [episode])
    layout = WindowLayout.create(schema, parse_offsets(schema, offsets), has_mask=boundary == "repeat")
    return WindowView(store, layout, episode_paths)


class WindowView(StoreView):
    def __init__(self, store: Store, layout: WindowLayout, episode_paths: list[KeyPath]) -> None:
        self.store, self._layout = store, layout
        # Later operations may remove the fields that define the episodes.
        self._episode_store, self._episode_paths = store, episode_paths
        if store.split is not None:
            _ = self._episode_lengths

    def __repr__(self) -> str:
        if self.store.split is None:
            return f"WindowView(splits={list(self.store.splits)})"
        return f"WindowView(samples={len(self)}, schema={self.schema})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_anchors", "_sample_reader")}

    @functools.cached_property
    def _episode_lengths(self) -> Array:
        lengths = find_episode_lengths(self._episode_store, self._episode_paths)
        if len(lengths) == len(self._episode_store) >= _MIN_SUSPICIOUS_ROW_COUNT and any(self._layout.extent):
            raise ValueError(
                f"no two consecutive rows of the {len(lengths)} are steps of one episode. If episodes are interleaved, "
                "sort the rows with subset first. To skip steps, space the offsets instead of removing rows"
            )
        return lengths

    @functools.cached_property
    def _anchors(self) -> AnchorIndex:
        return AnchorIndex(self._episode_lengths, self._layout.extent if self._layout.drops_partial else (0, 0))

    def __len__(self) -> int:
        return self._anchors.window_count

    @functools.cached_property
    def schema(self) -> Field:
        return self._layout.get_schema(self.store.schema)

    def _replace(self, store: Store, layout: WindowLayout) -> "WindowView":
        view = copy.copy(self)
        view.store, view._layout = store, layout
        vars(view).pop("schema", None)
        return view

    @property
    def splits(self) -> dict[str, Any]:
        episode_splits = self._episode_store.splits
        return {
            name: WindowView(episode_splits[name], self._layout, self._episode_paths)._replace(split, self._layout)
            for name, split in self.store.splits.items()
        }

    def select(self, fields: Fields) -> "WindowView":
        paths = parse_selected_paths(fields)
        selected = select_fields(self.schema, paths)
        step_paths = [path for path in paths if path[:1] != (self._layout.mask_key,)]
        store = self.store.select(step_paths) if step_paths else self.store
        return self._replace(store, self._layout.select(selected))

    def stack(self, name: str, fields: Fields, *, dtype: torch.dtype = torch.float32) -> "WindowView":
        paths = parse_key_paths(fields)
        select_fields(self.schema, paths)  # validates the paths
        store = self.store.stack(name, paths, dtype=dtype)
        column_paths = [get_column_path(self.store.schema, path) for path in paths]
        return self._replace(store, self._layout.stack(name, column_paths, store.schema))

    def _apply_to_parts(self, operation_name: str, apply_operation: Callable[[Any], Any]) -> "WindowView":
        return self._replace(apply_operation(self.store), self._layout)

    def replace_stores(self, replace_store: Callable[[Store], Store]) -> "WindowView":
        return self._replace(replace_store(self.store), self._layout)

    def filter(self, condition: Any) -> Any:
        """Return the windows whose anchor step satisfies an expression, or that a function of a batch selects."""
        return super().filter(condition)

    def evaluate_expression(self, expression: Any) -> Array:
        return self.store.evaluate_expression(expression)[self._anchors.locate_windows(np.arange(len(self)))[0]]

    def merge_sources(self, sources: Sequence[BatchSource]) -> BatchSource | None:
        views = [source for source in sources if isinstance(source, WindowView) and source._layout == self._layout]
        if len(views) < len(sources) or any(view.store.schema != self.store.schema for view in views):
            return None
        if not isinstance(store := self.store.merge_sources([view.store for view in views]), Store):
            return None
        merged = self._replace(store, self._layout)
        merged._episode_lengths = np.concatenate([view._episode_lengths for view in views])
        return merged

    def get_fingerprint(self) -> str:
        return compute_digest(self.store.get_fingerprint(), self._episode_lengths, self._layout.get_fingerprint_parts())

    def get_blocks(self) -> Blocks:
        blocks, (before, after) = self.store.get_blocks(), self._layout.extent

        def locate_spans(indices: Array) -> tuple[Array, Array]:
            anchors, first_rows, last_rows = self._anchors.locate_windows(indices)
            return np.maximum(anchors - before, first_rows), np.minimum(anchors + after, last_rows)

        # A window belongs to the block of its first step, so that it only ever reaches into later blocks.
        first_indices = self._anchors.count_windows_before(blocks.offsets[:-1] + before)
        first_indices[:1] = 0
        return blocks.group_samples(first_indices, len(self), locate_spans)

    def get_lengths(self, path: KeyPath, axis: int | None = None) -> Array:
        """For a window of sequences, the default length is that of all steps when they are padded."""
        column_path = get_column_path(self.schema, path)
        offsets = self._layout.find_offsets(column_path)
        step_field = None if path[:1] == (self._layout.mask_key,) else get_column_field(self.store.schema, column_path)
        is_sequence = isinstance(step_field, NumericField) and not step_field.is_fixed_shape and axis is None
        if isinstance(offsets, tuple) and not is_sequence and not axis:
            return np.full(len(self), len(offsets))
        if step_field is None or (axis and isinstance(offsets, tuple)):
            return super().get_lengths(path, axis)
        step_lengths = self.store.get_lengths(path, axis)
        anchors, first_rows, last_rows = self._anchors.locate_windows(np.arange(len(self)))
        lengths = (step_lengths[(anchors + offset).clip(first_rows, last_rows)] for offset in np.atleast_1d(offsets))
        longest: Array = functools.reduce(np.maximum, lengths)
        return longest * np.size(offsets)

    def resolve_spec(self, spec: CollateSpec) -> CollateSpec:
        try:
            return resolve_collate_spec(self.schema, spec)
        except TreeValidationError as error:
            raise_with_path(error, "batch")

    def create_reader(self, spec: CollateSpec, allocator: Allocator) -> BatchReader:
        try:
            read_columns = self._create_column_reader(self.schema, (), self.resolve_spec(spec), allocator, None)
        except TreeValidationError as error:
            raise_with_path(error, "batch")
        row_bytes = sum(estimate_staged_row_bytes(leaf) for _, leaf in iter_leaf_fields(self.store.schema))
        if not self.store.source.is_mapped:  # a group's rows are copied if their blocks exceed the cache
            row_bytes += int(self.store.row_loader.mean_bytes[1]) // 8
        max_rows = MAX_STAGING_BYTES // max(row_bytes * max(map(np.size, self._layout.offsets.values())), 1)
        return _WindowReader(self.store.row_loader, read_columns, self._create_step_locator, max_rows)

    def _create_step_locator(self, indices: Array) -> StepLocator:
        anchors = self._anchors.locate_windows(indices)
        return functools.cache(lambda offsets: WindowSteps(self.store, offsets, *anchors))

    def _create_column_reader(
        self, field: Field, path: ColumnPath, spec: CollateSpec, allocator: Allocator, parent: RecordField | None
    ) -> ColumnReader:
        in_tuple = parent is not None and parent.is_tuple
        check_added_keys(spec, in_dict=parent is not None and not in_tuple)
        if isinstance(field, RecordField) and field.fields and not field.nullable:
            if spec.collate_mode == "as_list":
                return self._create_sample_reader(field, path)
            readers = [
                self._create_column_reader(child, (*path, name), spec.get_child(key), allocator, field)
                for key, (name, child) in zip(field, field.fields.items())
            ]
            return combine_column_readers(readers, field, spec)
        offsets = self._layout.find_offsets(path)
        if path[:1] == (self._layout.mask_key,):
            return create_mask_reader(offsets, spec, allocator)
        return create_window_reader(self.store, path, offsets, spec, allocator, in_tuple)

    def _create_sample_reader(self, field: Field, path: ColumnPath) -> ColumnReader:
        """Return a reader that yields a list with the value of `field` in each sample."""
        if not isinstance(field, RecordField) or not field.fields or field.nullable:
            return self._create_column_reader(field, path, CollateSpec("as_list"), DEFAULT_ALLOCATOR, None)
        readers = [self._create_sample_reader(child, (*path, name)) for name, child in field.fields.items()]

        def read_samples(locate_steps: StepLocator, batch_offsets: list[int]) -> Iterator[Any]:
            for columns in zip(*[reader(locate_steps, batch_offsets) for reader in readers]):
                yield [values if field.is_tuple else dict(zip(field, values)) for values in zip(*columns)]

        return read_samples

    @functools.cached_property
    def _sample_reader(self) -> ColumnReader:
        return self._create_sample_reader(self.schema, ())

    def _read_sample(self, index: int) -> Any:
        return next(self._sample_reader(self._create_step_locator(np.array([index])), [0, 1]))[0]


@dataclasses.dataclass(frozen=True)
class _WindowReader:
    loader: RowLoader
    read_columns: ColumnReader
    create_step_locator: Callable[[Array], StepLocator]
    max_rows: int

    def read_batches(self, indices: Array, batch_offsets: list[int]) -> Iterator[Any]:
        return read_bounded_groups(self.loader, self._read_group, indices, batch_offsets, self.max_rows)

    def _read_group(self, indices: Array, batch_offsets: list[int]) -> Iterator[Any]:
        return self.read_columns(self.create_step_locator(indices), batch_offsets)
