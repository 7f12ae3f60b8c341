"""Decode the images of one batch on the shared threads, straight into the batch's buffer."""

import dataclasses
import math
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from feedline.batch.allocators import Allocator
from feedline.batch.collate import Collation
from feedline.batch.device_conversion import DeviceConversion
from feedline.batch.spec import CollateSpec
from feedline.execution.failure import Failure
from feedline.execution.shared_threads import get_shared_executor
from feedline.images.crops import Crop, CropOptions, draw_uniforms
from feedline.images.decoding import open_image, read_image_bytes
from feedline.images.options import OutputFormat
from feedline.images.resizing import decode_crop
from feedline.sources.deferred import DeferredColumn
from feedline.tree.arrays import from_storage_array
from feedline.tree.dtype_names import Array

# The fields under `crop_key`.
CROP_DTYPES = dict.fromkeys(("left", "top", "width", "height"), "float32") | {
    "flip": "bool",
    "image_width": "int64",
    "image_height": "int64",
}
# A thread normalizes this many pixels at once, while they are still in its cache.
_GROUP_PIXEL_COUNT = 1 << 18
# Several groups for each thread, so that all finish a batch at about the same time.
_MIN_GROUPS_PER_THREAD = 4
# Images within both limits are decoded so quickly that a second thread would mostly contend for the GIL.
_MAX_TINY_FILE_BYTES, _MAX_TINY_PIXEL_COUNT = 4096, 64 * 64


@dataclasses.dataclass(frozen=True)
class ImageColumn(DeferredColumn):
    values: Sequence[Any]
    # One for each row, because a mix may join views with different crops.
    crop_options: Sequence[CropOptions]
    output: OutputFormat
    spec: CollateSpec
    thread_count: int

    @property
    def is_random(self) -> bool:
        return any(options.is_random for options in self.crop_options)

    def count_useful_threads(self) -> int:
        is_tiny = self.output.size is not None and math.prod(self.output.size) <= _MAX_TINY_PIXEL_COUNT
        is_tiny = is_tiny and all(type(value) is bytes and len(value) <= _MAX_TINY_FILE_BYTES for value in self.values)
        return 1 if is_tiny else self.thread_count

    def get_layout(self) -> Any:
        return self.output

    def merge_columns(self, columns: Sequence["ImageColumn"], order: list[int]) -> "ImageColumn":
        rows = [row for column in columns for row in zip(column.values, column.crop_options)]
        values, crop_options = zip(*map(rows.__getitem__, order))
        return dataclasses.replace(self, values=values, crop_options=crop_options)

    def start_work(self, draw_keys: Array, allocator: Allocator, has_device: bool) -> "_PendingImages":
        return _PendingImages(self, draw_keys, allocator, has_device)


class _PendingImages:
    def __init__(self, column: ImageColumn, draw_keys: Array, allocator: Allocator, has_device: bool) -> None:
        self._column, self._allocator, self._uniforms = column, allocator, draw_uniforms(draw_keys)
        output, row_count, thread_count = column.output, len(draw_keys), column.count_useful_threads()
        self._is_stacked = output.size is not None and column.spec.collate_mode is None
        self._normalization = None if has_device and self._is_stacked else output.normalization
        self._dtype = torch.uint8 if self._normalization is None else output.dtype
        self._images: Any = [None] * row_count
        self._group_size = 1
        if output.size is not None:
            self._images = allocator.allocate_array((row_count, 3, output.size[1], output.size[0]), self._dtype)
            max_group_size = row_count // (_MIN_GROUPS_PER_THREAD * thread_count)
            self._group_size = max(min(_GROUP_PIXEL_COUNT // (output.size[0] * output.size[1]), max_group_size), 1)
        self._crops: list[Any] = [None] * row_count
        self._errors: dict[int, Exception] = {}
        # The threads take groups from this list, whose `pop` is atomic.
        self._group_starts = list(range(0, row_count, self._group_size))[::-1]
        # An idle thread still refers to its last task, which must not keep the batch's memory from reuse.
        get_method = weakref.WeakMethod(self._decode_groups)
        executor = get_shared_executor(thread_count)
        self._futures = [
            executor.submit_task(lambda: (method := get_method()) and method(), 0)
            for _ in range(min(thread_count, len(self._group_starts)))
        ]

    def _decode_groups(self) -> None:
        while True:
            try:
                start = self._group_starts.pop()
            except IndexError:
                return
            if self._column.output.size is None:
                self._decode_whole_image(start)
            else:
                self._decode_group(start, start + self._group_size)

    def _decode_group(self, start: int, stop: int) -> None:
        target = self._images[start:stop]
        pixels = target if self._normalization is None else np.empty(target.shape, np.uint8)
        for row, uniforms in enumerate(self._uniforms[start:stop].tolist(), start):
            if (image := self._decode_row(row, uniforms)) is not None:
                pixels[row - start] = image
        if self._normalization is not None:
            self._normalization(torch.from_numpy(pixels), from_storage_array(target, self._dtype))

    def _decode_whole_image(self, row: int) -> None:
        if (image := self._decode_row(row, self._uniforms[row].tolist())) is not None:
            pixels = torch.from_numpy(image.copy())
            self._images[row] = pixels if self._normalization is None else self._normalization(pixels)

    def _decode_row(self, row: int, uniforms: list[float]) -> Array | None:
        try:
            image = open_image(read_image_bytes(self._column.values[row]))
            crop = self._column.crop_options[row].choose_crop(image.size, uniforms)
            self._crops[row] = crop, image.size
            return decode_crop(image, crop)
        except MemoryError:
            raise  # it is no fault of the sample, which must not be skipped for it
        except Exception as error:
            self._errors[row] = error.with_traceback(None)  # the frames would form a cycle with the batch's buffer
            return None

    def wait_for_errors(self) -> dict[int, Exception]:
        while self._futures:
            if isinstance(result := self._futures.pop().result(), Failure):
                self.cancel_work()
                raise result.take_error()
        return self._errors

    def cancel_work(self) -> None:
        self._group_starts.clear()

    def _get_image(self, row: int) -> Any:
        image = self._images[row]
        return image if isinstance(image, torch.Tensor) else from_storage_array(image, self._dtype)

    def collate_fields(self, key: Hashable) -> dict[Hashable, Any]:
        output, fields = self._column.output, dict[Hashable, Any]({key: []})
        if self._is_stacked:
            fields[key] = from_storage_array(self._images, self._dtype)
            if output.normalization is not None and self._normalization is None:
                fields[key] = DeviceConversion(fields[key], output.normalization)
        elif samples := [{key: self._get_image(row)} for row in range(len(self._crops))]:
            fields = Collation(self._allocator).collate_samples(samples, CollateSpec(children={key: self._column.spec}))
        if output.crop_key is not None:
            table = np.array([_describe_crop(*entry) for entry in self._crops]).reshape(-1, len(CROP_DTYPES))
            fields[output.crop_key] = _split_crop_table(table)
        return fields

    def get_row_fields(self, key: Hashable, row: int) -> dict[Hashable, Any]:
        fields, crop_key = {key: self._get_image(row)}, self._column.output.crop_key
        if crop_key is not None:
            fields[crop_key] = _split_crop_table(np.array(_describe_crop(*self._crops[row])))
        return fields


def _describe_crop(crop: Crop, image_size: tuple[int, int]) -> tuple[float, ...]:
    return *crop.get_source_region(), crop.is_flipped, *image_size


def _split_crop_table(table: Array) -> dict[str, torch.Tensor]:
    columns = enumerate(CROP_DTYPES.items())
    return {name: torch.from_numpy(table[..., index].astype(dtype)) for index, (name, dtype) in columns}
