"""`Store`: a view of stored rows and fields, which reads samples and batches."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch

from feedline.batch.allocators import DEFAULT_ALLOCATOR, Allocator
from feedline.batch.collate import collate
from feedline.batch.spec import CollateSpec
from feedline.batch.transfer import Device
from feedline.sampling.blocks import Blocks, Release
from feedline.sources.base import BatchReader, BatchSource, MappedIndexReader
from feedline.sources.batches import compute_function_mask, select_paths
from feedline.sources.fingerprints import compute_digest
from feedline.sources.indices import normalize_index, normalize_indices
from feedline.sources.lengths import (
    LengthReader,
    create_array_length_reader,
    find_length_axis,
    read_all_lengths,
    scan_lengths,
)
from feedline.storage.collate_modes import resolve_collate_spec
from feedline.storage.compact import compact_store
from feedline.storage.derived.base import Selection
from feedline.storage.derived.categories import EncodeOperation, find_classes
from feedline.storage.derived.columns import get_column_field, get_column_path, iter_columns
from feedline.storage.derived.computed import ColumnOperation, ComputedSource
from feedline.storage.derived.concatenation import ConcatenatedSource, ConcatPart
from feedline.storage.derived.expressions import compute_expression_mask, is_expression
from feedline.storage.derived.filling import create_fill_operation
from feedline.storage.derived.filtering import FilteredSource
from feedline.storage.derived.reconciling import CastOperation, NumberTypes, apply_number_types, unify_number_types
from feedline.storage.derived.stacking import StackOperation
from feedline.storage.encodings import get_encodings
from feedline.storage.gather import TableReader, reshape_to_windows
from feedline.storage.lengths import ColumnLengthReader
from feedline.storage.remote.client import RemotePath
from feedline.storage.remote.commit_compaction import compact_remote_store
from feedline.storage.row_loader import RowLoader
from feedline.storage.rows import RowReader
from feedline.storage.schema import Field, NumericField, select_fields
from feedline.storage.source_reader import SourceReader
from feedline.storage.splits import SplitSource, StoredSplit, open_stored_splits
from feedline.tree.dtype_names import Array
from feedline.tree.errors import KeyPath, TreeValidationError, format_path, get_type_name, raise_with_path
from feedline.tree.paths import Fields, parse_key_paths


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Store(BatchSource):
    """A snapshot of stored samples, as a map-style `Dataset`. `write` and `open` return one."""

    _sources: Mapping[str, SplitSource]
    split: str | None
    _field_selections: tuple[list[KeyPath], ...] = ()
    _subset_indices: Array | None = None
    _transforms: tuple[Callable[[Any], Any], ...] = ()
    # After `subset`, the other splits remain only so that `encode_categories` finds their values.
    _hides_other_splits: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    def __repr__(self) -> str:
        if self.split is None:
            return f"Store(splits={ {name: len(split) for name, split in self.splits.items()} })"
        return f"Store(split={self.split!r}, samples={len(self)}, schema={self.schema})"

    @functools.cached_property
    def source(self) -> SplitSource:
        if self.split is None:
            raise ValueError(
                f"this store has the splits {list(self._sources)}; select one with .splits[name] or open(split=name)"
            )
        return self._sources[self.split]

    @property
    def splits(self) -> dict[str, "Store"]:
        """A view of each split, in write order, with this view's operations applied. A subset has only its own."""
        names = [str(self.split)] if self._hides_other_splits else self._sources
        return {name: dataclasses.replace(self, split=name) for name in names}

    @functools.cached_property
    def schema(self) -> Field:
        """The stored fields, before any `map`. Index it like a sample to get a field's `dtype` and `shape`."""
        source = self.source if self.split else next(iter(self._sources.values()))
        return functools.reduce(select_fields, self._field_selections, source.field)

    @property
    def has_transforms(self) -> bool:
        """Whether `map` was applied, in which case `schema` does not describe the samples."""
        return bool(self._transforms)

    def __len__(self) -> int:
        return self.source.row_count if self._subset_indices is None else len(self._subset_indices)

    def select(self, fields: Fields) -> "Store":
        """Return a view with only `fields`. A tuple of keys specifies a nested field."""
        paths = parse_selected_paths(fields)
        if self._transforms:
            return self.map(functools.partial(select_paths, paths))
        select_fields(self.schema, paths)  # validates the paths
        return dataclasses.replace(self, _field_selections=(*self._field_selections, paths))

    def subset(self, indices: Any) -> "Store":
        """Return a view of the samples at `indices`: a sequence of integers, a slice or a mask."""
        rows = normalize_indices(indices, len(self))
        if rows.ndim != 1:
            raise ValueError(f"subset requires indices with one axis, found shape {rows.shape}")
        if self._subset_indices is not None:
            rows = self._subset_indices[rows]
        return dataclasses.replace(self, _subset_indices=rows, _hides_other_splits=True)

    def map(self, fn: Callable[[Any], Any]) -> "Store":
        """Return a view that applies `fn` to each sample when it is read."""
        if not callable(fn):
            raise TypeError(f"fn must be a callable that takes one sample, found {get_type_name(fn)}")
        return dataclasses.replace(self, _transforms=(*self._transforms, fn))

    def filter(self, condition: Any) -> "Store":
        """Return a view of the samples, in each split, that satisfy `condition`. It is evaluated once.

        `condition` is a PyArrow expression, such as `pc.field("label") >= 0`, or a function from a batch to one boolean
        for each sample. A field that is left without nulls is no longer nullable.
        """
        uses_expression, sources = is_expression(condition), {}
        compute_mask = Store.evaluate_expression if uses_expression else compute_function_mask
        for name in self._sources:
            split = self._get_split(name)
            compute_split_mask = functools.partial(compute_mask, split, condition)
            sources[name] = FilteredSource(split.get_selection(), compute_split_mask, is_picklable=uses_expression)
        return self._replace_sources(sources, subset_indices=None)

    def fill_null(self, value: Any) -> "Store":
        """Return a view in which `value` replaces nulls, and NaN in floating fields.

        `value` is a mapping from field to value, or one value for all fields of its kind: a number for numeric fields,
        a string for text. It must fit the dtype exactly, unless that is floating.
        """
        return self._apply_operation(create_fill_operation(self.get_stored_schema(), value, self._iter_split_schemas()))

    def encode_categories(self, fields: Fields) -> "Store":
        """Return a view in which the string or integer `fields` are `int64` indices into `schema[field].class_names`.

        The classes are the sorted values of all splits, including rows that `subset` or `filter` removed, so the codes
        agree between views of one store. Nulls stay null.
        """
        schema, sources = self.get_stored_schema(), self._sources.values()
        paths = [get_column_path(schema, path) for path in parse_key_paths(fields)]
        classes = {path: find_classes(schema, path, sources, self._iter_split_schemas()) for path in paths}
        return self._apply_operation(EncodeOperation(classes))

    def stack(self, name: str, fields: Fields, *, dtype: torch.dtype = torch.float32) -> "Store":
        """Return a view in which the field `name`, of shape `[len(fields)]` in a sample, replaces the scalar `fields`.

        `fields` are integers, floats or booleans without nulls. They are converted to `dtype`, in the order given.
        """
        paths = [get_column_path(self.get_stored_schema(), path) for path in parse_key_paths(fields)]
        return self._apply_operation(StackOperation(name, paths, dtype))

    def decode_images(
        self: Any,
        field: Hashable,
        *,
        size: int | tuple[int, int] | None = None,
        crop: Literal["center", "random"] = "center",
        resize: int | None = None,
        flip: bool = False,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        dtype: torch.dtype | None = None,
        crop_key: Hashable | None = None,
        num_threads: int | None = None,
    ) -> Any:
        """Return a view in which `field` is an upright RGB image of shape `[3, height, width]`, decoded on threads.

        Args:
            field: Holds the bytes or the paths of image files, or Hugging Face's records of both.
            size: The side of the output, or `(height, width)`. Without it, a batch has a list of whole images.
            crop: `"center"`, or `"random"` for torchvision's `RandomResizedCrop` with `scale` and `ratio`.
            resize: The short side before a center crop. By default, the image just covers `size`.
            flip: Mirror half of the images.
            scale: The range of a random crop's area, as a fraction of the image's.
            ratio: The range of a random crop's width divided by its height.
            mean: With `std`, gives `(pixels / 255 - mean) / std`. One number, or one for each channel.
            std: See `mean`.
            dtype: A floating type for the result; without `mean`, it is from 0 to 1. The default is `float32` with
                `mean`, and `uint8` without.
            crop_key: A new key beside `field`, which receives each crop and flip.
            num_threads: The default is this rank's share of the node's cores.
        """
        from feedline.views.images import create_image_view  # it imports this module

        crop_arguments = size, crop, resize, flip, scale, ratio
        return create_image_view(self, field, crop_arguments, (mean, std, dtype), crop_key, num_threads)

    def to(self: Any, device: Device) -> Any:
        """Return a view whose numeric fields are held on `device`, where a loader gathers them in the same order.

        Raise `torch.OutOfMemoryError` if they do not fit. Strings, and fields with nulls or a varying inner axis,
        are still read on the host.
        """
        from feedline.views.device import DeviceView  # it imports this module

        return DeviceView(self, device)

    def __add__(self, other: Any) -> Any:
        if isinstance(other, Store) and not self._transforms and not other._transforms:
            return concatenate_stores([self, other])
        is_view = isinstance(other, BatchSource) and hasattr(other, "__radd__")
        return NotImplemented if is_view else super().__add__(other)

    def verify(self) -> None:
        """Verify the checksum of every file in every split. Raise `ValueError` with the path of a corrupt file."""
        for split in self.splits.values():
            split.source.verify_data()

    def compact(self, *, retention_hours: float | None = None) -> "Store":
        """Merge small files and delete unreferenced ones. Return a snapshot of the compacted store.

        In object storage, superseded files stay for `retention_hours`, 168 by default, because readers may need them.
        """
        source = next(iter(self._sources.values()))
        if not isinstance(source, StoredSplit):
            raise ValueError("only a feedline store can be compacted; write this data to one first")
        if isinstance(source.directory, RemotePath):
            compact_remote_store(source.directory, retention_hours)
        else:
            compact_store(source.directory)
        return create_store(open_stored_splits(source.directory, cache=source.cache), self.split)

    def get_selection(self) -> Selection:
        return Selection(self.source, self._field_selections, self._subset_indices)

    def get_stored_schema(self) -> Field:
        if self._transforms:
            raise ValueError(
                "this operation requires stored fields, which a view returned by map does not expose; "
                "apply map afterwards, or write its result to a store"
            )
        return self.schema

    def evaluate_expression(self, expression: Any) -> Array:
        self.get_stored_schema()
        return compute_expression_mask(self.get_selection(), expression)

    def cast_numbers(self, number_types: NumberTypes) -> "Store":
        """Return a view whose numeric fields have the dtypes, units and classes in `number_types`."""
        is_unchanged = apply_number_types(self.schema, number_types) == self.schema
        return self if is_unchanged else self._apply_operation(CastOperation(number_types))

    def _get_split(self, name: str) -> "Store":
        return self if name == self.split else dataclasses.replace(self, split=name, _subset_indices=None)

    def _iter_split_schemas(self) -> Iterator[Field]:
        for name in self._sources:
            with contextlib.suppress(KeyError, TypeError, ValueError):  # that split raises the error when it is used
                yield self._get_split(name).schema

    def _apply_operation(self, operation: ColumnOperation) -> "Store":
        sources = {name: ComputedSource(self._get_split(name).get_selection(), operation) for name in self._sources}
        return self._replace_sources(sources, self._subset_indices)

    def _replace_sources(self, sources: Mapping[str, SplitSource], subset_indices: Array | None) -> "Store":
        """`sources` include the field selections. The selected split is validated now, or else all of them."""
        for name in sources if self.split is None else [self.split]:
            try:
                _ = sources[name].field
            except Exception as error:
                if self.split is None:
                    error.add_note(f"in the split {name!r}")
                raise
        return dataclasses.replace(self, _sources=sources, _field_selections=(), _subset_indices=subset_indices)

    def get_table_rows(self, indices: Any) -> Any:
        """Return the rows of the table of `source` for `indices`, which must be valid indices of this view."""
        for index_map in (self._subset_indices, self.source.row_indices):
            indices = indices if index_map is None else index_map[indices]
        return indices

    @functools.cached_property
    def row_loader(self) -> RowLoader:
        return RowLoader(self.source, self.schema)

    @functools.cached_property
    def _row_reader(self) -> RowReader:
        return self.row_loader.create_row_reader()

    @functools.cached_property
    def _batch_reader(self) -> BatchReader | None:
        return self.create_reader(CollateSpec(), DEFAULT_ALLOCATOR)

    def __getitem__(self, index: Any) -> Any:
        """Return a sample for an integer, a batch for a sequence, slice or mask, or windows for 2-D indices."""
        if isinstance(index, (int, np.integer)) or getattr(index, "ndim", None) == 0:
            sample = self._row_reader(int(self.get_table_rows(normalize_index(index, len(self)))))
            for transform in self._transforms:
                sample = transform(sample)
            return sample
        if isinstance(index, str):
            raise TypeError(f"a store is indexed by sample; for a field or split, use select or splits[{index!r}]")
        indices = normalize_indices(index, len(self))
        if indices.ndim not in (1, 2):
            raise ValueError(f"indices must have one axis, or two for windows; found shape {indices.shape}")
        if self._batch_reader is None:
            return collate([self[sample_index] for sample_index in indices])
        batch = next(self._batch_reader.read_batches(indices.reshape(-1), [0, indices.size]))
        return batch if indices.ndim == 1 else reshape_to_windows(batch, self.schema, *indices.shape)

    def resolve_spec(self, spec: CollateSpec) -> CollateSpec:
        try:
            return spec if self._transforms else resolve_collate_spec(self.schema, spec)
        except TreeValidationError as error:
            raise_with_path(error, "batch")

    def create_reader(self, spec: CollateSpec, allocator: Allocator) -> BatchReader | None:
        if self._transforms:
            return None
        create_table_reader = functools.partial(
            TableReader, field=self.schema, spec=self.resolve_spec(spec), allocator=allocator
        )
        return MappedIndexReader(SourceReader(self.row_loader, create_table_reader), self.get_table_rows)

    @property
    def is_remote(self) -> bool:
        return self.source.is_remote

    @property
    def is_mapped(self) -> bool:
        return self.source.is_mapped

    def get_blocks(self) -> Blocks:
        return self._blocks

    @functools.cached_property
    def _blocks(self) -> Blocks:
        source, paths = self.source, [path for path, _ in iter_columns(self.schema)]
        offsets = source.block_offsets

        def announce(block_ids: Array) -> Release:
            return source.announce_rows(offsets[block_ids], paths, is_dense=True)

        blocks = Blocks(offsets, source.block_bytes, announce, cache_bytes=source.cache_bytes)
        has_all_rows = self._subset_indices is None and source.row_indices is None
        return blocks if has_all_rows else blocks.select_samples(self.get_table_rows(np.arange(len(self))))

    def get_fingerprint(self) -> str:
        if isinstance(self.source, ConcatenatedSource) and self._subset_indices is None:
            return self.source.get_fingerprint()
        return compute_digest(self.source.get_fingerprint(), self._subset_indices)

    @property
    def has_known_fields(self) -> bool:
        return not self._transforms

    def get_encodings(self) -> dict[KeyPath, str | tuple[str, ...]]:
        return {} if self._transforms else get_encodings(self.schema)

    def merge_sources(self, sources: Sequence[BatchSource]) -> BatchSource | None:
        stores = [source for source in sources if isinstance(source, Store) and not source._transforms]
        if len(stores) < len(sources):
            return None
        cached: tuple[list[Store], Store | None] = vars(self).get("_last_merge", ([], None))
        if cached[0] != stores:  # each epoch asks again, and would otherwise repeat the casts
            try:
                cached = stores, concatenate_stores(stores)
            except ValueError:
                cached = stores, None
            vars(self)["_last_merge"] = cached
        return cached[1]

    def get_column_field(self, path: KeyPath) -> Field:
        """Return the stored field at `path`, which is nullable if an ancestor is."""
        schema = self.get_stored_schema()
        return get_column_field(schema, get_column_path(schema, path))

    def create_row_loader(self, paths: list[KeyPath]) -> RowLoader:
        """Like `row_loader`, for a reader of only the fields at `paths`."""
        return RowLoader(self.source, select_fields(self.schema, paths) if all(paths) else self.schema)

    def create_column_reader(self, path: KeyPath, spec: CollateSpec, allocator: Allocator) -> BatchReader:
        """Return a reader of the stored field at `path` alone. `spec` must be resolved against that field."""
        column_path, field = get_column_path(self.get_stored_schema(), path), self.get_column_field(path)
        loader = self.create_row_loader([path])
        reader = SourceReader(
            loader, lambda table: TableReader(table.get_nested_column(column_path), field, spec, allocator)
        )
        return MappedIndexReader(reader, self.get_table_rows)

    def create_column_length_reader(self, path: KeyPath) -> LengthReader:
        """`path` names non-null numbers, of which only the first axis may vary."""
        field = self.get_column_field(path)
        assert isinstance(field, NumericField)
        return ColumnLengthReader(self.source, get_column_path(self.schema, path), field, self.get_table_rows)

    def get_lengths(self, path: KeyPath, axis: int | None = None) -> Array:
        lengths = read_all_lengths(self.create_length_reader(path, axis), len(self))
        if lengths.dtype.kind == "f":
            field = self.get_column_field(path)
            raise ValueError(f"{format_path('sample', path)} has type {field}, but a length must be an integer")
        return lengths

    def create_length_reader(self, path: KeyPath, axis: int | None = None) -> LengthReader:
        if not self._transforms:
            field = self.get_column_field(path)
            if isinstance(field, NumericField):
                if field.shape == () and field.dtype.is_complex:
                    raise ValueError(f"{format_path('sample', path)} has type {field}, but a length must be real")
                axis = find_length_axis(field.shape, path) if axis is None and field.shape else axis
                if not axis and not field.nullable and (field.is_fixed_shape or field.is_ragged):
                    return self.create_column_length_reader(path)
        return create_array_length_reader(scan_lengths(self, path, axis))


def parse_selected_paths(fields: Fields) -> list[KeyPath]:
    if not (paths := parse_key_paths(fields)):
        raise ValueError("select requires at least one field")
    return paths


def concatenate_stores(stores: Sequence[Store]) -> Store:
    """Return the rows of each of `stores`, which have no transforms. With no split selected, do so for each split."""
    if all(store.split is None for store in stores):
        split_names = [list(store._sources) for store in stores]
        if any(set(names) != set(split_names[0]) for names in split_names):
            raise ValueError(f"the stores have different splits, {split_names}; select one of each with .splits[name]")
        sources = {name: concatenate_stores([store.splits[name] for store in stores]).source for name in split_names[0]}
        return Store(sources, None)
    number_types = unify_number_types(list(enumerate(store.get_selection().field for store in stores)))
    parts = [
        ConcatPart(store.cast_numbers(number_types).get_selection(), store, list(store._sources.values()))
        for store in stores
    ]
    return create_store({str(stores[0].split): ConcatenatedSource(parts)}, None)


def create_store(sources: Mapping[str, SplitSource], split: str | None) -> Store:
    if split is not None and split not in sources:
        raise ValueError(f"there is no split {split!r}; the splits are {list(sources)}")
    return Store(sources, next(iter(sources)) if len(sources) == 1 else split)
