"""Present any map-style dataset as a `BatchSource`."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset

from feedline.batch.allocators import Allocator
from feedline.batch.padding import is_plain_tensor
from feedline.batch.row_selection import RowSelector
from feedline.batch.spec import CollateSpec
from feedline.sampling.blocks import Blocks, concatenate_blocks
from feedline.sources.base import BatchReader, BatchSource, MappedIndexReader, Parts
from feedline.sources.concatenation import Concatenation
from feedline.sources.fingerprints import compute_digest, compute_sampled_digest
from feedline.sources.hugging_face import get_class_names
from feedline.sources.indices import normalize_indices
from feedline.sources.wrappers import get_wrapped_datasets
from feedline.tree.arrays import from_storage_array, is_dense, to_storage_array
from feedline.tree.dtype_names import Array
from feedline.tree.errors import KeyPath

# Rows up to this size are not worth waking threads for.
_SMALL_ROW_BYTES = 512


def as_batch_source(dataset: Any) -> BatchSource:
    if isinstance(dataset, BatchSource):
        return dataset
    if not isinstance(dataset, (TensorDataset, Subset, ConcatDataset, StackDataset)):
        return _SampleSource(dataset)
    if inherits_reads(dataset, TensorDataset):
        return _TensorSource(dataset)
    if inherits_reads(dataset, Subset):
        return SubsetSource(dataset)
    if isinstance(dataset, ConcatDataset) and inherits_reads(dataset, ConcatDataset):
        are_sizes_current = dataset.cumulative_sizes == list(
            itertools.accumulate(map(len, get_wrapped_datasets(dataset)))
        )
        return ConcatSource(dataset) if are_sizes_current else _CompositeSource(dataset)
    return _SampleSource(dataset) if isinstance(dataset, (TensorDataset, Subset)) else _CompositeSource(dataset)


def has_batched_getitems(dataset: Any) -> bool:
    """Whether the dataset has a `__getitems__` that does more than `Subset`'s loop over single samples."""
    while inherits_reads(dataset, Subset):
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


def inherits_reads(dataset: Any, cls: type) -> bool:
    method_names = "__getitem__", "__getitems__", "__len__"
    return isinstance(dataset, cls) and all(
        getattr(type(dataset), name, None) is getattr(cls, name, None) for name in method_names
    )


class _SampleSource(BatchSource):
    """Any dataset, read a sample at a time."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        return self.dataset[index]

    def create_reader(self, spec: CollateSpec, allocator: Allocator) -> BatchReader | None:
        return None

    def get_fingerprint(self) -> str:
        return ""  # reading samples may be slow, or random

    def get_encodings(self) -> dict[KeyPath, str | tuple[str, ...]]:
        return get_class_names(self.dataset)

    @property
    def has_known_fields(self) -> bool:
        return False


class _CompositeSource(_SampleSource):
    def get_blocks(self) -> Blocks:
        """The parts of a `StackDataset` share their indices, so its order can follow the blocks of only one."""
        parts = get_wrapped_datasets(self.dataset) if inherits_reads(self.dataset, StackDataset) else []
        candidates = [super().get_blocks(), *(as_batch_source(part).get_blocks() for part in parts)]
        return max(candidates, key=lambda blocks: blocks.byte_counts.sum())

    def get_fingerprint(self) -> str:
        parts = get_wrapped_datasets(self.dataset)
        return compute_digest([(len(part), as_batch_source(part).get_fingerprint()) for part in parts])


class ConcatSource(_CompositeSource):
    """Reads a `ConcatDataset` a batch at a time, if all of its parts can be."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self._concatenation = Concatenation(list(map(as_batch_source, dataset.datasets)))

    @property
    def has_known_fields(self) -> bool:
        return all(source.has_known_fields for source in self._concatenation.parts)

    def get_parts(self) -> Parts:
        return self._concatenation.get_parts()

    def get_blocks(self) -> Blocks:
        return concatenate_blocks([as_batch_source(dataset).get_blocks() for dataset in self.dataset.datasets])

    def resolve_spec(self, spec: CollateSpec) -> CollateSpec:
        self._concatenation.check_encodings()
        return self._concatenation.resolve_spec(spec) if self.has_known_fields else spec

    def create_reader(self, spec: CollateSpec, allocator: Allocator) -> BatchReader | None:
        reader, map_indices = self._concatenation.create_reader(spec, allocator), self.get_parts().map_indices
        return reader if reader is None or map_indices is None else MappedIndexReader(reader, map_indices)

    def get_lengths(self, path: KeyPath, axis: int | None = None) -> Array:
        if not self.has_known_fields:
            return super().get_lengths(path, axis)
        lengths, map_indices = self._concatenation.get_lengths(path, axis), self.get_parts().map_indices
        return lengths if map_indices is None else lengths[map_indices(np.arange(len(self)))]


class _TensorSource(_SampleSource):
    def create_reader(self, spec: CollateSpec, allocator: Allocator) -> BatchReader | None:
        tensors = self.dataset.tensors
        are_dense = all(type(tensor) is torch.Tensor and is_dense(tensor) for tensor in tensors)
        return _TensorReader(tensors, allocator) if are_dense and spec.only_stacks_fixed_shapes() else None

    def get_fingerprint(self) -> str:
        if not all(map(is_dense, self.dataset.tensors)):
            return ""
        return compute_sampled_digest(lambda index: [part.as_subclass(torch.Tensor) for part in self[index]], len(self))


class _TensorReader:
    def __init__(self, tensors: Sequence[torch.Tensor], allocator: Allocator) -> None:
        self._gather_functions = [_create_gather_function(tensor, allocator) for tensor in tensors]

    def read_batches(self, indices: Array, batch_offsets: list[int]) -> Iterator[Any]:
        gather_functions = self._gather_functions
        for start, stop in itertools.pairwise(batch_offsets):
            batch_indices = indices[start:stop]
            yield [gather_rows(batch_indices) for gather_rows in gather_functions]


def _create_gather_function(tensor: torch.Tensor, allocator: Allocator) -> Callable[[Array], torch.Tensor]:
    """The function reads the tensor again for each batch, because users may change it between steps."""
    if not is_plain_tensor(tensor) or tensor.is_conj() or tensor.is_neg():
        return lambda indices: tensor[torch.from_numpy(indices)]
    array, dtype = to_storage_array(tensor)
    if not tensor.is_contiguous():
        return lambda indices: from_storage_array(np.ascontiguousarray(array[indices]), dtype)
    row_bytes = array[:1].nbytes
    if row_bytes <= _SMALL_ROW_BYTES:
        return lambda indices: from_storage_array(array.take(indices, 0), dtype)
    selector = RowSelector(torch.from_numpy(array.reshape(-1).view(np.uint8)), array.shape[1:], dtype)
    return lambda indices: selector.gather_tensor(indices * row_bytes, allocator)


class SubsetSource(_SampleSource):
    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self._parent = as_batch_source(dataset.dataset)

    @functools.cached_property
    def _indices(self) -> Array:
        return normalize_indices(self.dataset.indices, len(self._parent))

    @property
    def has_known_fields(self) -> bool:
        return self._parent.has_known_fields

    def get_blocks(self) -> Blocks:
        return self._parent.get_blocks().select_samples(self._indices)

    def get_parts(self) -> Parts:
        sources, map_indices = self._parent.get_parts()
        if map_indices is None:
            return Parts(sources, lambda indices: self._indices[indices])
        return Parts(sources, lambda indices: map_indices(self._indices[indices]))

    def create_reader(self, spec: CollateSpec, allocator: Allocator) -> BatchReader | None:
        reader = self._parent.create_reader(spec, allocator)
        return None if reader is None else MappedIndexReader(reader, self._indices.__getitem__)

    def get_fingerprint(self) -> str:
        indices = np.asarray(self.dataset.indices)
        are_integers = indices.dtype.kind in "iu"
        return compute_digest(self._parent.get_fingerprint(), indices.astype(np.int64) if are_integers else None)

    def resolve_spec(self, spec: CollateSpec) -> CollateSpec:
        return self._parent.resolve_spec(spec)

    def get_lengths(self, path: KeyPath, axis: int | None = None) -> Array:
        if isinstance(self._parent, _SampleSource) and not self.has_known_fields:
            return super().get_lengths(path, axis)
        return self._parent.get_lengths(path, axis)[self._indices]
