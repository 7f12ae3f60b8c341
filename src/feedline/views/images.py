"""`decode_images`: a view whose encoded images are decoded, cropped and normalized as they are read."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from feedline.batch.allocators import DEFAULT_ALLOCATOR, Allocator
from feedline.batch.spec import CollateSpec
from feedline.execution.cores import get_core_share
from feedline.images.column import CROP_DTYPES, ImageColumn
from feedline.images.crops import CropOptions
from feedline.images.options import OutputFormat, parse_crop_options, parse_normalization, parse_positive_integer
from feedline.sources.base import BatchReader, WrapperSource
from feedline.sources.deferred import PendingBatch, replace_fields
from feedline.sources.indices import normalize_index
from feedline.sources.length_readers import create_length_reader
from feedline.sources.lengths import LengthReader
from feedline.storage.collate_modes import resolve_collate_spec
from feedline.storage.derived.expressions import is_expression
from feedline.storage.schema import Field, NumericField, RecordField, TextField, get_child_field
from feedline.storage.store import Store, parse_selected_paths
from feedline.tree.dtype_names import Array
from feedline.tree.errors import KeyPath, TreeValidationError, format_path, raise_with_path
from feedline.tree.paths import Fields, parse_key_path
from feedline.views.base import View
from feedline.views.reconciling import replace_stores

_AS_LIST = CollateSpec("as_list", is_explicit=True)
_FILE_KEYS = "bytes", "path"
_CROP_FIELD = RecordField({name: NumericField(dtype_name, ()) for name, dtype_name in CROP_DTYPES.items()})


def create_image_view(
    dataset: Any,
    field: Hashable,
    crop_arguments: tuple[Any, ...],
    normalization_arguments: tuple[Any, ...],
    crop_key: Hashable | None,
    num_threads: int | None,
) -> "ImageView":
    """Implement `Store.decode_images`, which documents the arguments."""
    if not isinstance(field, Hashable):
        raise TypeError(
            f"field must be one key, or a tuple of nested keys; found {field!r}; call decode_images for each"
        )
    crop_options = parse_crop_options(*crop_arguments)
    output = OutputFormat(crop_options.output_size, parse_normalization(*normalization_arguments), crop_key)
    thread_count = None if num_threads is None else parse_positive_integer("num_threads", num_threads)
    decoder = _Decoder(parse_key_path(field), crop_options, output, thread_count)
    if not decoder.path:
        raise ValueError("field must name a field of the samples, found an empty path")
    if dataset.has_known_fields:
        decoder.check_schema(dataset.schema)
    if isinstance(dataset, ImageView):  # one view, so that the fields of a sample share its draws on every path
        return ImageView(dataset.datasets[0], (*dataset.decoders, decoder))
    return ImageView(dataset, (decoder,))


@dataclasses.dataclass(frozen=True)
class _Decoder:
    path: KeyPath
    crop_options: CropOptions
    output: OutputFormat
    thread_count: int | None

    @property
    def crop_path(self) -> KeyPath | None:
        return None if self.output.crop_key is None else (*self.path[:-1], self.output.crop_key)

    @property
    def output_field(self) -> NumericField:
        width, height = self.output.size or (None, None)
        return NumericField(str(self.output.dtype).removeprefix("torch."), (3, height, width))

    def check_schema(self, field: Field) -> None:
        for depth, key in enumerate(self.path, 1):
            parent, field = field, get_child_field(field, key, self.path[:depth])
            if parent.nullable:
                raise ValueError(f"{format_path('sample', self.path[: depth - 1])} may be None; filter those rows out")
        is_file = isinstance(field, RecordField) and any(isinstance(field.get(key), TextField) for key in _FILE_KEYS)
        if not (is_file or isinstance(field, TextField)):
            raise TypeError(
                f"decode_images requires the bytes or the paths of image files, "
                f"but {format_path('sample', self.path)} has type {field}"
            )
        assert isinstance(parent, RecordField)
        if (crop_key := self.output.crop_key) is not None and (parent.is_tuple or crop_key in parent):
            raise ValueError(f"crop_key={crop_key!r} must be a new key in a dict, but the image's parent is {parent}")

    def get_value(self, node: Any) -> Any:
        try:
            return functools.reduce(operator.getitem, self.path, node)
        except (LookupError, TypeError):
            raise KeyError(f"decode_images found no field {format_path('sample', self.path)}") from None

    def create_column(self, values: Sequence[Any], spec: CollateSpec, core_share: int) -> ImageColumn:
        crop_options = [self.crop_options] * len(values)
        return ImageColumn(values, crop_options, self.output, spec, self.thread_count or core_share)

    def resolve_spec(self, spec: CollateSpec) -> CollateSpec | None:
        """Return the image's part of `spec`, or None if a container above the image is listed."""
        for key in self.path:
            if spec.collate_mode == "as_list":
                return None
            spec = spec.get_child(key)
        try:
            return resolve_collate_spec(self.output_field, spec)
        except TreeValidationError as error:
            raise_with_path(error, format_path("batch", self.path))


def _replace_spec(spec: CollateSpec, path: KeyPath, replacement: CollateSpec | None) -> CollateSpec:
    """Return `spec` with `replacement` at `path`, or without that entry."""
    child = _replace_spec(spec.get_child(path[0]), path[1:], replacement) if path[1:] else replacement
    children = {key: value for key, value in (spec.children | {path[0]: child}).items() if value is not None}
    return dataclasses.replace(spec, children=children)


def _replace_schema(field: Any, parent_path: KeyPath, fields: dict[Any, Field]) -> Field:
    if parent_path:
        fields = {parent_path[0]: _replace_schema(field[parent_path[0]], parent_path[1:], fields)}
    columns = {field.get_column_name(key): child for key, child in fields.items()}
    return dataclasses.replace(field, fields=field.fields | columns)  # type: ignore[no-any-return]


class _ImageReader:
    defers_columns = True

    def __init__(self, parent: BatchReader, decoder_specs: list[tuple[_Decoder, CollateSpec]]) -> None:
        self._parent, self._decoder_specs, self._core_share = parent, decoder_specs, get_core_share()

    def read_batches(self, indices: Array, batch_offsets: list[int]) -> Iterator[Any]:
        return map(self._defer_columns, self._parent.read_batches(indices, batch_offsets))

    def _defer_columns(self, batch: Any) -> Any:
        for decoder, spec in self._decoder_specs:
            column = decoder.create_column(decoder.get_value(batch), spec, self._core_share)
            batch = replace_fields(batch, decoder.path[:-1], {decoder.path[-1]: column})
        return batch


class ImageView(View, WrapperSource):
    def __init__(self, dataset: Any, decoders: tuple[_Decoder, ...]) -> None:
        self.datasets, self.decoders = [dataset], decoders

    @property
    def _parent(self) -> Any:
        return self.datasets[0]

    @property
    def is_random(self) -> bool:
        return any(decoder.crop_options.is_random for decoder in self.decoders)

    def __len__(self) -> int:
        return len(self._parent)

    def _read_sample(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Decode the samples in parallel. Loaders with a `collate_fn` call this, torch's included."""
        indices, core_share = [normalize_index(index, len(self)) for index in indices], get_core_share()
        samples = [self._parent[index] for index in indices]
        columns = [
            (decoder.path, decoder.create_column(list(map(decoder.get_value, samples)), _AS_LIST, core_share))
            for decoder in self.decoders
        ]
        pending = PendingBatch(columns, indices, DEFAULT_ALLOCATOR)
        pending.raise_errors()
        return [pending.complete_sample(sample, row) for row, sample in enumerate(samples)]

    def _split_spec(self, spec: CollateSpec) -> tuple[CollateSpec, list[tuple[_Decoder, CollateSpec]]]:
        """Return the spec of the undecoded batch, and that of each image that is a column of it."""
        specs = [(decoder, image_spec) for decoder in self.decoders if (image_spec := decoder.resolve_spec(spec))]
        for decoder, _ in specs:
            spec = _replace_spec(spec, decoder.path, _AS_LIST)
            spec = _replace_spec(spec, decoder.crop_path, None) if decoder.crop_path else spec
        return spec, specs

    def resolve_spec(self, spec: CollateSpec) -> CollateSpec:
        parent_spec, decoder_specs = self._split_spec(spec)
        spec = self._parent.resolve_spec(parent_spec)
        for decoder, image_spec in decoder_specs:
            spec = _replace_spec(spec, decoder.path, image_spec)
            spec = _replace_spec(spec, decoder.crop_path, CollateSpec()) if decoder.crop_path else spec
        return spec

    def create_reader(self, spec: CollateSpec, allocator: Allocator) -> BatchReader | None:
        parent_spec, decoder_specs = self._split_spec(spec)
        reader = (
            self._parent.create_reader(parent_spec, allocator) if len(decoder_specs) == len(self.decoders) else None
        )
        return reader and _ImageReader(reader, decoder_specs)

    def get_fingerprint(self) -> str:
        """The options are left out, so that a run can resume with another size or augmentation."""
        return self._parent.get_fingerprint()  # type: ignore[no-any-return]

    def get_lengths(self, path: KeyPath, axis: int | None = None) -> Array:
        if any(path == decoder.path for decoder in self.decoders):
            return super().get_lengths(path, axis)
        return self._parent.get_lengths(path, axis)  # type: ignore[no-any-return]

    def create_length_reader(self, path: KeyPath, axis: int | None = None) -> LengthReader:
        if any(path == decoder.path for decoder in self.decoders):
            return super().create_length_reader(path, axis)
        return create_length_reader(self._parent, path, axis)

    @property
    def has_known_fields(self) -> bool:
        return self._parent.has_known_fields  # type: ignore[no-any-return]

    @property
    def schema(self) -> Field:
        field: Field = self._parent.schema
        for decoder in self.decoders:
            crop_fields = {decoder.output.crop_key: _CROP_FIELD} if decoder.crop_path else {}
            field = _replace_schema(field, decoder.path[:-1], {decoder.path[-1]: decoder.output_field, **crop_fields})
        return field

    @property
    def splits(self) -> dict[str, Any]:
        return {name: ImageView(split, self.decoders) for name, split in self._parent.splits.items()}

    def _apply_to_parts(self, operation_name: str, apply_operation: Callable[[Any], Any]) -> Any:
        parent = apply_operation(self._parent)
        for decoder in self.decoders if parent.has_known_fields else ():
            decoder.check_schema(parent.schema)
        return ImageView(parent, self.decoders)

    def replace_stores(self, replace_store: Callable[[Store], Store]) -> "ImageView":
        return ImageView(replace_stores(self._parent, replace_store), self.decoders)

    def subset(self, indices: Any) -> Any:
        return ImageView(self._parent.subset(indices), self.decoders)

    def filter(self, condition: Any) -> Any:
        if is_expression(condition):
            return ImageView(self._parent.filter(condition), self.decoders)
        return super().filter(condition)

    def evaluate_expression(self, expression: Any) -> Array:
        return self._parent.evaluate_expression(expression)  # type: ignore[no-any-return]

    def select(self, fields: Fields) -> Any:
        paths, decoders = parse_selected_paths(fields), []

        def is_selected(path: KeyPath | None) -> bool:
            return path is not None and any(path[: len(selected)] == selected for selected in paths)

        for decoder in self.decoders:
            if is_selected(decoder.path):
                crop_key = decoder.output.crop_key if is_selected(decoder.crop_path) else None
                decoders.append(
                    dataclasses.replace(decoder, output=dataclasses.replace(decoder.output, crop_key=crop_key))
                )
            elif is_selected(decoder.crop_path):
                raise ValueError(f"selecting crop_key={decoder.output.crop_key!r} requires selecting its image too")
        crop_paths = [decoder.crop_path for decoder in decoders]
        parent = self._parent.select([path for path in paths if path not in crop_paths])
        return ImageView(parent, tuple(decoders)) if decoders else parent
