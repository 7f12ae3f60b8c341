"""Count the tokens in the rows of a source, without reading them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.sampling.ranges import group_positions
from feedline.sources.base import BatchSource
from feedline.storage.schema import Field, NumericField, RecordField
from feedline.storage.store import Store
from feedline.tree.dtype_names import Array
from feedline.tree.errors import KeyPath
from feedline.views.pack_base import SegmentedView

TokenCounter = Callable[[Array], Array]

_TOKEN_PATHS = ("input_ids",), ("tokens",)


def create_token_counter(source: BatchSource) -> TokenCounter | None:
    """Return a function from indices to token counts, or None unless every part of `source` has a field of tokens."""
    parts, map_indices = source.get_parts()
    counters = [counter for part in parts if (counter := _create_part_counter(part)) is not None]
    if len(counters) < len(parts):
        return None
    part_offsets = np.cumsum([0, *map(len, parts)])

    def count_tokens(indices: Array) -> Array:
        rows, counts = indices if map_indices is None else map_indices(indices), np.empty(len(indices), np.int64)
        for part_index, positions in group_positions(np.searchsorted(part_offsets[1:], rows, "right")):
            counts[positions] = counters[part_index](rows[positions] - part_offsets[part_index])
        return counts

    return count_tokens


def _create_part_counter(part: BatchSource) -> TokenCounter | None:
    if isinstance(part, SegmentedView):
        return part.count_tokens
    if not isinstance(part, Store) or part.has_transforms:
        return None
    fields: dict[KeyPath, Any] = {(): part.schema}
    if isinstance(part.schema, RecordField) and not part.schema.nullable:
        fields = {(key,): field for key, field in part.schema.items()}
    paths = [path for path, field in fields.items() if _is_integer_sequence(field)]
    paths = [path for path in paths if path in _TOKEN_PATHS] or [path for path in paths if fields[path].is_ragged]
    return part.create_length_reader(paths[0], 0) if paths else None


def _is_integer_sequence(field: Field) -> bool:
    if not isinstance(field, NumericField) or field.nullable or len(field.shape or ()) != 1:
        return False
    return not (field.dtype.is_floating_point or field.dtype.is_complex)
