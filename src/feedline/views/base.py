"""`concat`, and the methods that every view shares with `Store`."""

import abc
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from feedline.batch.allocators import Allocator
from feedline.batch.spec import CollateSpec
from feedline.sampling.blocks import Blocks
from feedline.sources.adapters import ConcatSource, SubsetSource, as_batch_source, inherits_reads
from feedline.sources.base import BatchReader, BatchSource, Parts, WrapperSource
from feedline.sources.batches import compute_function_mask, create_batch_function, select_paths
from feedline.sources.indices import compress_indices, decompress_indices, normalize_index, normalize_indices
from feedline.storage.derived.expressions import is_expression
from feedline.storage.derived.reconciling import unify_schemas
from feedline.storage.encodings import get_encodings
from feedline.storage.schema import Field
from feedline.storage.store import Store, concatenate_stores, parse_selected_paths
from feedline.storage.wrapped import unwrap_store
from feedline.tree.dtype_names import Array
from feedline.tree.errors import KeyPath, get_type_name
from feedline.tree.paths import Fields, parse_key_paths
from feedline.views.reconciling import check_map_style, reconcile_datasets, replace_stores


def concat(datasets: Sequence[Any]) -> Any:
    """Return a dataset with the samples of each of `datasets` in turn. For stores, it is a `Store`.

    `datasets` are stores, views or other map-style datasets. Differences in field order, number width, nullability,
    length, time unit and class order are reconciled. Any other difference between stores is an error.
    """
    parts = [unwrap_store(dataset) for dataset in check_map_style(datasets, "concat")]
    if all(isinstance(part, Store) and not part.has_transforms for part in parts):
        return concatenate_stores(parts)
    return ConcatView(reconcile_datasets(parts))


def require_store(dataset: Any, function_name: str) -> Store:
    if isinstance(store := unwrap_store(dataset), Store):
        return store
    remedy = f"call {function_name} on each store, and concat or mix the results" if isinstance(dataset, View) else None
    if hasattr(dataset, "resident_device") or hasattr(dataset, "decoders"):
        remedy = f"call {function_name} before to or decode_images"
    raise TypeError(
        f"{function_name} requires a Store, found {get_type_name(dataset)}; {remedy or 'create one with write or open'}"
    )


def as_view(dataset: Any) -> Any:
    """Return `dataset` as a `Store` or a `View`."""
    if isinstance(dataset := unwrap_store(dataset), (Store, View)):
        return dataset
    if inherits_reads(dataset, Subset):
        return as_view(dataset.dataset).subset(dataset.indices)
    return concat(dataset.datasets) if inherits_reads(dataset, ConcatDataset) else MappedView(dataset, None)


class View(BatchSource):
    """A dataset that is not one table, with the methods of `Store`, which documents their arguments."""

    @abc.abstractmethod
    def _read_sample(self, index: int) -> Any: ...

    @abc.abstractmethod
    def _apply_to_parts(self, operation_name: str, apply_operation: Callable[[Any], Any]) -> Any:
        """Return this view over the result of `apply_operation`, which keeps the rows, for each dataset under it."""

    @abc.abstractmethod
    def replace_stores(self, replace_store: Callable[[Store], Store]) -> Any:
        """Implement the function `replace_stores`."""

    @property
    @abc.abstractmethod
    def schema(self) -> Field:
        """The fields of a sample, before any `map`."""

    @property
    @abc.abstractmethod
    def splits(self) -> dict[str, Any]:
        """This view of each split."""

    def __getitem__(self, index: Any) -> Any:
        """Return a sample for an integer, and a batch for a sequence, slice or mask."""
        if isinstance(index, (int, np.integer)) or getattr(index, "ndim", None) == 0:
            return self._read_sample(normalize_index(index, len(self)))
        return create_batch_function(self)(_normalize_flat_indices(index, len(self)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(samples={len(self)})"

    def __add__(self, other: Any) -> Any:
        return concat([self, other])

    def __radd__(self, other: Any) -> Any:
        return concat([other, self])

    def select(self, fields: Fields) -> Any:
        """Return a view with only `fields`."""
        paths = parse_selected_paths(fields)
        return self._apply_to_parts("select", lambda part: part.select(paths))

    def subset(self, indices: Any) -> Any:
        """Return a view of the samples at `indices`: a sequence of integers, a slice or a mask."""
        return SubsetView(self, _normalize_flat_indices(indices, len(self)))

    def map(self, fn: Callable[[Any], Any]) -> Any:
        """Return a view that applies `fn` to each sample when it is read."""
        if not callable(fn):
            raise TypeError(f"fn must be a callable that takes one sample, found {get_type_name(fn)}")
        return MappedView(self, fn)

    def filter(self, condition: Any) -> Any:
        """Return a view of the samples that satisfy a PyArrow expression, or a function from a batch to a mask."""
        mask = (
            self.evaluate_expression(condition) if is_expression(condition) else compute_function_mask(self, condition)
        )
        return self.subset(mask)

    def fill_null(self, value: Any) -> Any:
        """Return a view in which `value` replaces nulls and NaN."""
        return self._apply_to_parts("fill_null", lambda part: part.fill_null(value))

    def encode_categories(self, fields: Fields) -> Any:
        """Return a view in which `fields` are indices into `schema[field].class_names`."""
        paths = parse_key_paths(fields)
        return self._apply_to_parts("encode_categories", lambda part: part.encode_categories(paths))

    def stack(self, name: str, fields: Fields, *, dtype: torch.dtype = torch.float32) -> Any:
        """Return a view in which the field `name` replaces the scalar `fields`, as its last axis."""
        paths = parse_key_paths(fields)
        return self._apply_to_parts("stack", lambda part: part.stack(name, paths, dtype=dtype))

    decode_images, to = Store.decode_images, Store.to

    def evaluate_expression(self, expression: Any) -> Array:
        sources, map_indices = self.get_parts()
        if not all(isinstance(source, (Store, View)) and source is not self for source in sources):
            raise TypeError(f"an expression requires stored rows, which {type(self).__name__} lacks; pass a function")
        mask = np.concatenate([source.evaluate_expression(expression) for source in sources])  # type: ignore[attr-defined]
        return mask if map_indices is None else mask[map_indices(np.arange(len(self)))]

    def get_encodings(self) -> dict[KeyPath, str | tuple[str, ...]]:
        return get_encodings(self.schema) if self.has_known_fields else {}


def _normalize_flat_indices(indices: Any, size: int) -> Array:
    if (rows := normalize_indices(indices, size)).ndim != 1:
        raise ValueError(f"indices must have one axis, found shape {rows.shape}")
    return rows


class StoreView(View):
    """A view whose samples are each made of several samples of `store`."""

    store: Store

    @property
    def is_remote(self) -> bool:
        return self.store.is_remote

    @property
    def is_mapped(self) -> bool:
        return self.store.is_mapped


class MultiView(View):
    """A view of several `datasets`. An operation on it is the operation on each of them."""

    datasets: Any

    @abc.abstractmethod
    def _replace_datasets(self, datasets: list[Any]) -> Any: ...

    def _apply_to_parts(self, operation_name: str, apply_operation: Callable[[Any], Any]) -> Any:
        return self._replace_datasets([apply_operation(as_view(dataset)) for dataset in self.datasets])

    def replace_stores(self, replace_store: Callable[[Store], Store]) -> Self:
        view = copy.copy(self)
        view.datasets = [replace_stores(dataset, replace_store) for dataset in self.datasets]
        return view

    def filter(self, condition: Any) -> Any:
        return self._apply_to_parts("filter", lambda part: part.filter(condition))

    @property
    def schema(self) -> Field:
        return unify_schemas([as_view(dataset).schema for dataset in self.datasets])

    @property
    def splits(self) -> dict[str, Any]:
        part_splits = [as_view(dataset).splits for dataset in self.datasets]
        names = [name for name in part_splits[0] if all(name in splits for splits in part_splits)]
        return {name: self._replace_datasets([splits[name] for splits in part_splits]) for name in names}


class _AdaptedView(View):
    """A subclass of one of torch's datasets, which is read by the adapter for that class."""

    @abc.abstractmethod
    def _create_adapter(self) -> BatchSource: ...

    def create_reader(self, spec: CollateSpec, allocator: Allocator) -> BatchReader | None:
        return self._create_adapter().create_reader(spec, allocator)

    def resolve_spec(self, spec: CollateSpec) -> CollateSpec:
        return self._create_adapter().resolve_spec(spec)

    def get_fingerprint(self) -> str:
        return self._create_adapter().get_fingerprint()

    def get_lengths(self, path: KeyPath, axis: int | None = None) -> Array:
        return self._create_adapter().get_lengths(path, axis)

    def get_parts(self) -> Parts:
        return self._create_adapter().get_parts()

    def get_blocks(self) -> Blocks:
        return self._create_adapter().get_blocks()

    @property
    def has_known_fields(self) -> bool:
        return self._create_adapter().has_known_fields


class ConcatView(_AdaptedView, MultiView, ConcatDataset[Any]):
    __len__, _read_sample = ConcatDataset.__len__, ConcatDataset.__getitem__

    def _create_adapter(self) -> BatchSource:
        return ConcatSource(self)

    def _replace_datasets(self, datasets: list[Any]) -> Any:
        return concat(datasets)


class SubsetView(_AdaptedView, Subset[Any]):
    dataset: Any
    indices: Any
    __getitems__ = None  # type: ignore[assignment]

    def __init__(self, dataset: View, indices: Array) -> None:
        self.dataset, self.indices = dataset, indices

    def __getstate__(self) -> tuple[Any, ...]:
        return self.dataset, compress_indices(self.indices)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dataset, self.indices = state[0], decompress_indices(state[1])

    def __len__(self) -> int:
        return len(self.indices)

    def _read_sample(self, index: int) -> Any:
        return self.dataset[int(self.indices[index])]

    def _create_adapter(self) -> BatchSource:
        return SubsetSource(self)

    def _apply_to_parts(self, operation_name: str, apply_operation: Callable[[Any], Any]) -> Any:
        return apply_operation(self.dataset).subset(self.indices)

    def replace_stores(self, replace_store: Callable[[Store], Store]) -> "SubsetView":
        return SubsetView(self.dataset.replace_stores(replace_store), self.indices)

    @property
    def schema(self) -> Field:
        return self.dataset.schema  # type: ignore[no-any-return]

    @property
    def splits(self) -> dict[str, Any]:
        raise TypeError("a subset or filter of a view has the samples of one split; select the split first")


class MappedView(View, WrapperSource):
    """The samples of any dataset, passed through `transform` unless that is None."""

    def __init__(self, dataset: Any, transform: Callable[[Any], Any] | None) -> None:
        self.datasets, self._transform = [dataset], transform

    def __len__(self) -> int:
        return len(self.datasets[0])

    def _read_sample(self, index: int) -> Any:
        sample = self.datasets[0][index]
        return sample if self._transform is None else self._transform(sample)

    def select(self, fields: Fields) -> Any:
        return self.map(functools.partial(select_paths, parse_selected_paths(fields)))

    def _apply_to_parts(self, operation_name: str, apply_operation: Callable[[Any], Any]) -> Any:
        raise TypeError(f"{operation_name} requires stored fields, which a map or a Python dataset does not expose")

    def replace_stores(self, replace_store: Callable[[Store], Store]) -> Self:
        def report_store(store: Store) -> Store:
            replace_store(store.map(copy.copy))  # as a mapped store, which is checked but never converted
            return store

        replace_stores(self.datasets[0], report_store)
        return self

    @property
    def schema(self) -> Field:
        return self._get_parent("schema").schema

    @property
    def splits(self) -> dict[str, Any]:
        return {name: MappedView(split, self._transform) for name, split in self._get_parent("splits").splits.items()}

    def _get_parent(self, attribute: str) -> View:
        if not isinstance(parent := self.datasets[0], View):
            raise TypeError(f"{get_type_name(parent)} is not a store or a view of one, so it has no {attribute}")
        return parent

    @property
    def has_known_fields(self) -> bool:
        return False

    def create_reader(self, spec: CollateSpec, allocator: Allocator) -> BatchReader | None:
        return as_batch_source(self.datasets[0]).create_reader(spec, allocator) if self._transform is None else None

    def get_blocks(self) -> Blocks:
        return as_batch_source(self.datasets[0]).get_blocks()

    def get_fingerprint(self) -> str:
        return as_batch_source(self.datasets[0]).get_fingerprint()
