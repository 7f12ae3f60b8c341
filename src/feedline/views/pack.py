"""Pack whole sequences into fixed-length rows."""

import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Any, get_args

import numpy as np
import torch

from feedline.batch.spec import IGNORED_LABEL
from feedline.sampling.blocks import Blocks
from feedline.sampling.ranges import concatenate_ranges
from feedline.storage.store import Store
from feedline.tree.dtype_names import Array
from feedline.tree.errors import KeyPath
from feedline.tree.paths import Fields, parse_key_paths
from feedline.views.base import require_store
from feedline.views.pack_base import SegmentedView
from feedline.views.pack_blocks import BlockPackPlan
from feedline.views.pack_fields import (
    LABELS_KEY,
    RowField,
    check_dtype,
    check_row_keys,
    check_row_length,
    get_sequence_field,
    is_same_kind,
    parse_field_values,
    parse_labels_source,
)
from feedline.views.pack_plan import OverflowMode, PackPlan
from feedline.views.pack_reader import SampleSpans, Segments


def pack(
    store: Store,
    fields: Fields,
    length: int,
    *,
    pad: Any = 0,
    first: Mapping[Hashable, Any] | None = None,
    overflow: OverflowMode = "split",
    dtype: torch.dtype | Mapping[Hashable, torch.dtype] | None = None,
    labels_from: Hashable | None = None,
) -> "PackedView":
    """Return a dataset of rows of exactly `length` tokens, with `position_ids` and `segment_ids` (0 for padding).

    `pad` is a fill value, or a mapping from field to fill value. `first` maps a field to a value that overwrites
    the first token of each sequence. For a field named "labels" both default to -100, so that no loss is computed
    across documents. `labels_from` adds that field, as an `int64` copy of the one that it names.

    `dtype` converts the fields of its kind, integer or floating, as they are read; or it maps fields to dtypes.
    A sequence longer than `length` is split, truncated, dropped or an error, according to `overflow`.
    An "attention_mask" field is left out of the rows, because it would join their documents.
    """
    store, length, paths = require_store(store, "pack"), check_row_length(length), parse_key_paths(fields)
    if overflow not in get_args(OverflowMode):
        raise ValueError(f"overflow must be one of {get_args(OverflowMode)}, found {overflow!r}")
    check_row_keys(paths)
    source_paths, dtypes = dict(zip(paths, paths)), _parse_dtypes(store, dtype, paths)
    if labels_from is not None:
        source_paths[LABELS_KEY,], dtypes[LABELS_KEY,] = parse_labels_source(store, labels_from, paths), torch.int64
        paths = list(source_paths)
    label_defaults = {path: IGNORED_LABEL for path in paths if path[-1] == LABELS_KEY}
    fill_values = dict.fromkeys(paths, 0 if isinstance(pad, Mapping) else pad) | label_defaults
    fill_values |= parse_field_values(pad, paths, "pad") if isinstance(pad, Mapping) else {}
    first_values = {} if first == {} else label_defaults | parse_field_values(first or {}, paths, "first")
    row_fields = {
        path[-1]: RowField(source_path, dtypes.get(path), fill_values[path], first_values.get(path))
        for path, source_path in source_paths.items()
    }
    return PackedView(store, length, row_fields, overflow)


def _parse_dtypes(store: Store, dtype: Any, paths: list[KeyPath]) -> dict[KeyPath, torch.dtype]:
    if dtype is None or isinstance(dtype, Mapping):
        return {path: check_dtype(each) for path, each in parse_field_values(dtype or {}, paths, "dtype").items()}
    stored_dtypes = {path: get_sequence_field(store, path).dtype for path in paths}
    if not (dtypes := {path: dtype for path in paths if is_same_kind(check_dtype(dtype), stored_dtypes[path])}):
        raise ValueError(
            f"dtype={dtype} applies to fields of its kind, but the fields are {list(stored_dtypes.values())}; "
            "to convert between kinds, pass a mapping from field to dtype"
        )
    return dtypes


class PackedView(SegmentedView):
    """Each row is a concatenation of segments. A segment is a sequence, or one part of a sequence that was split.

    `overflow_sample_count` sequences are longer than a row, and `dropped_token_count` of their tokens are in no row.
    """

    def __init__(self, store: Store, length: int, fields: dict[Hashable, RowField], overflow: OverflowMode) -> None:
        super().__init__(store, length, fields)
        read_lengths = self._create_sequence_length_reader()
        self._plan = plan = (
            BlockPackPlan(read_lengths, store.get_blocks(), length, overflow)
            if store.is_remote and len(store)
            else PackPlan(read_lengths, len(store), length, overflow)
        )
        self.overflow_sample_count, self.dropped_token_count = plan.overflow_sample_count, plan.dropped_token_count
        if plan.dropped_token_count:
            warnings.warn(
                f"pack with overflow={overflow!r} {'dropped' if overflow == 'drop' else 'truncated'} "
                f"{plan.overflow_sample_count} of {len(store)} samples, which exceed length={length}, and lost "
                f"{plan.dropped_token_count} of {plan.token_count} tokens "
                f"({plan.dropped_token_count / plan.token_count:.1%}); overflow='split' keeps them",
                stacklevel=3,
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._plan.restore_arrays(self._create_sequence_length_reader())

    def __len__(self) -> int:
        return len(self._plan.row_offsets) - 1

    def _create_for_split(self, store: Store) -> "PackedView":
        return PackedView(store, self.length, self._fields, self._plan.overflow)

    def get_fingerprint(self) -> str:
        return self._plan.get_fingerprint(self.store.get_fingerprint())

    def get_blocks(self) -> Blocks:
        """A row of a local store joins sequences from anywhere in it."""
        if isinstance(self._plan, BlockPackPlan):
            return self._plan.get_row_blocks(self.store.get_blocks())
        return super().get_blocks()

    def count_tokens(self, rows: Array) -> Array:
        read_lengths = self._create_sequence_length_reader()  # unlike the spans, it needs no blocks
        segments = self._locate_segments(rows, lambda samples: read_lengths(samples.indices))
        return np.add.reduceat(segments.lengths, segments.counts.cumsum() - segments.counts, dtype=np.int64)

    def locate_segments(self, rows: Array) -> Segments:
        return self._locate_segments(rows, lambda samples: samples.get_spans(next(iter(self._columns.values())))[1])

    def _locate_segments(self, rows: Array, get_lengths: Callable[[SampleSpans], Array]) -> Segments:
        plan, length = self._plan, self.length
        first_slots = plan.row_offsets[rows].astype(np.int64)
        counts = plan.row_offsets[rows + 1] - first_slots
        slots = concatenate_ranges(first_slots, counts)
        samples = SampleSpans(self.store, plan.sample_indices[slots].astype(np.int64))
        sample_lengths = get_lengths(samples)
        part_indices = sample_lengths // length
        is_full = slots < len(plan.part_indices)
        part_indices[is_full] = plan.part_indices[slots[is_full]]
        starts = part_indices * length
        return Segments(counts, samples, starts, np.minimum(sample_lengths - starts, length))
