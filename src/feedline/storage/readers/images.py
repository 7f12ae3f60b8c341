"""Read image files with their class labels."""

import collections
import contextlib
import functools
import json
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa

from feedline.images.decoding import check_image
from feedline.storage import blocks
from feedline.storage.blocks import CLASS_NAMES_KEY, ReadOptions, RowBlock, raise_error
from feedline.storage.errors import InputError, wrap_input_errors

_MAX_LISTED_ERRORS = 20


def read_images(
    paths: Sequence[Path],
    classes_by_path: Mapping[Path, str | None],
    splits_by_path: Mapping[Path, str | None],
    labels: Mapping[str, int],
    options: ReadOptions,
) -> Iterator[RowBlock]:
    """Yield blocks of `image`, `label` and `class_name`. The keys of `labels` are in label order."""
    label_field = pa.field("label", pa.int64(), metadata={CLASS_NAMES_KEY: json.dumps(list(labels))})
    schema = pa.schema([("image", pa.large_binary()), label_field, ("class_name", pa.string())])

    def create_block(images: dict[Path, bytes]) -> RowBlock:
        block_paths = list(images)
        class_names = [classes_by_path[path] for path in block_paths]
        columns = [list(images.values()), [None if name is None else labels[name] for name in class_names], class_names]
        batch = pa.record_batch(columns, schema=schema)
        return RowBlock(batch, lambda index: str(block_paths[index]), split=splits_by_path.get(block_paths[0]))

    images: dict[Path, bytes] = {}
    byte_count, split = 0, None
    for path, data in _iter_valid_images(paths, options):
        if images and (byte_count >= blocks.BLOCK_BYTES or splits_by_path.get(path) != split):
            yield create_block(images)
            images, byte_count = {}, 0
        images[path], split = data, splits_by_path.get(path)
        byte_count += len(data)
    if images:
        yield create_block(images)


class InvalidImages:
    """Unless invalid images are skipped, all are found in one pass, so that they take only one failed build."""

    def __init__(self, report_error: Callable[[InputError], None]) -> None:
        self._report_error = report_error
        self._messages: list[str] = []
        self._count = 0

    @property
    def will_raise(self) -> bool:
        return self._count > 0

    def add_error(self, error: InputError) -> None:
        if self._report_error is not raise_error:
            self._report_error(error)
            return
        self._count += 1
        if self._count <= _MAX_LISTED_ERRORS:
            self._messages.append(str(error))

    def raise_errors(self, image_count: int) -> None:
        if self._count == 1:
            raise InputError(f'{self._messages[0]}; delete the image, or pass on_error="skip"')
        if self._count:
            omitted_count = self._count - len(self._messages)
            details = "; ".join(self._messages) + (f"; and {omitted_count} more" if omitted_count else "")
            raise InputError(
                f'{self._count} of {image_count} images are invalid; delete them, or pass on_error="skip": {details}'
            )


def _iter_valid_images(paths: Sequence[Path], options: ReadOptions) -> Iterator[tuple[Path, bytes]]:
    invalid_images = InvalidImages(options.report_error)
    load_image = functools.partial(_load_image, is_checked=options.resize is None)
    with contextlib.closing(_map_in_threads(load_image, paths, options.worker_count)) as results:
        for path, result in zip(paths, results):
            if isinstance(result, str):
                invalid_images.add_error(InputError(result))
            elif not invalid_images.will_raise:
                yield path, result
    invalid_images.raise_errors(len(paths))


def _map_in_threads(
    load_image: Callable[[Path], bytes | str], paths: Sequence[Path], worker_count: int
) -> Generator[bytes | str, None, None]:
    if not worker_count:
        yield from map(load_image, paths)
        return
    with ThreadPoolExecutor(worker_count, "feedline-images") as executor:
        # `executor.map` would hold every file that the consumer has not reached.
        futures = collections.deque(executor.submit(load_image, path) for path in paths[: 4 * worker_count])
        for path in paths[4 * worker_count :]:
            futures.append(executor.submit(load_image, path))
            yield futures.popleft().result()
        yield from (future.result() for future in futures)


def _load_image(path: Path, is_checked: bool) -> bytes | str:
    """Return the file's content, or an error message."""
    try:
        with wrap_input_errors(path):
            data = path.read_bytes()
            if is_checked:
                check_image(data)  # detects a corrupt file now instead of during training
    except InputError as error:
        return str(error)
    return data
