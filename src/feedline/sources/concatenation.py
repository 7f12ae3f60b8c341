"""Read several sources as one. Torch's `ConcatDataset`, `concat` and `mix` share this."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from feedline.batch.allocators import Allocator
from feedline.batch.spec import CollateSpec
from feedline.sampling.ranges import group_positions
from feedline.sources.base import BatchReader, BatchSource, Parts
from feedline.sources.merging import create_merging_reader
from feedline.tree.dtype_names import Array
from feedline.tree.errors import KeyPath, format_path


class Concatenation:
    """The innermost `parts` of `sources`, each once. Its reader and lengths are indexed like their concatenation."""

    def __init__(self, sources: Sequence[BatchSource]) -> None:
        self.parts: list[BatchSource] = []
        self._source_offsets = np.cumsum([0, *map(len, sources)])
        # For each source: the index of its first part's first sample, and its map to indices relative to that one.
        self._index_maps: list[tuple[int, Callable[[Array], Array] | None]] = []
        offsets_by_ids: dict[tuple[int, ...], int] = {}
        sample_count = 0
        for source in sources:
            parts, map_indices = source.get_parts()
            if (part_ids := tuple(map(id, parts))) not in offsets_by_ids:
                offsets_by_ids[part_ids] = sample_count
                sample_count += sum(map(len, parts))
                self.parts += parts
            self._index_maps.append((offsets_by_ids[part_ids], map_indices))
        self._is_identity = self._index_maps == [(offset, None) for offset in self._source_offsets[:-1].tolist()]

    def map_source_indices(self, source_index: int, indices: Array) -> Array:
        """Return the indices among `parts` of the samples at `indices` of one source."""
        offset, map_indices = self._index_maps[source_index]
        return offset + (indices if map_indices is None else map_indices(indices))

    def get_parts(self) -> Parts:
        """Return the parts of a view that has the samples of each source in turn."""
        return Parts(self.parts, None if self._is_identity else self._map_indices)

    def _map_indices(self, indices: Array) -> Array:
        mapped = np.empty(len(indices), np.int64)
        for source, positions in group_positions(np.searchsorted(self._source_offsets[1:], indices, "right")):
            mapped[positions] = self.map_source_indices(source, indices[positions] - self._source_offsets[source])
        return mapped

    @functools.cached_property
    def _merged_source(self) -> BatchSource | None:
        return self.parts[0] if len(self.parts) == 1 else self.parts[0].merge_sources(self.parts)

    def check_encodings(self) -> None:
        """Raise `ValueError` if one integer would mean different times or classes in two parts."""
        known: dict[KeyPath, Any] = {}
        for path, encoding in itertools.chain.from_iterable(part.get_encodings().items() for part in self.parts):
            shorter, known[path] = sorted([known.get(path, encoding), encoding], key=len)
            if shorter != known[path][: len(shorter)]:
                raise ValueError(
                    f"{format_path('sample', path)} has the {'unit' if isinstance(shorter, str) else 'classes'} "
                    f"{shorter!r:.200} in one dataset, and {known[path]!r:.200} in another; "
                    "open each with feedline.open, and join them with feedline.concat or mix, which convert them"
                )

    def resolve_spec(self, spec: CollateSpec) -> CollateSpec:
        """A field that varies in shape in any part does so in the result. Parts with other keys leave `spec` as is."""
        if self._merged_source is not None:
            return self._merged_source.resolve_spec(spec)
        specs = [resolved for part in self.parts if (resolved := part.resolve_spec(spec)) != spec]
        if not specs or any(resolved.children.keys() != specs[0].children.keys() for resolved in specs):
            return spec
        return functools.reduce(_merge_specs, specs)

    def create_reader(self, spec: CollateSpec, allocator: Allocator) -> BatchReader | None:
        if self._merged_source is not None:
            return self._merged_source.create_reader(spec, allocator)
        return create_merging_reader(self.parts, self.resolve_spec(spec), allocator)

    def get_lengths(self, path: KeyPath, axis: int | None) -> Array:
        if self._merged_source is not None:
            return self._merged_source.get_lengths(path, axis)
        return np.concatenate([part.get_lengths(path, axis) for part in self.parts])


def _merge_specs(first: CollateSpec, second: CollateSpec) -> CollateSpec:
    if first.children and second.children:
        keys = [key for key in first.children if key in second.children]
        return CollateSpec(children={key: _merge_specs(first.children[key], second.children[key]) for key in keys})
    return second if first.collate_mode is None or second.collate_mode == "as_list" else first
