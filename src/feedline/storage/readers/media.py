"""Embed the files that a Hugging Face dataset's images and audio refer to, so that a store is self-contained."""

import copy
import dataclasses
import functools
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from feedline.storage import blocks
from feedline.storage.blocks import RowBlock
from feedline.storage.buffers import get_list_items
from feedline.storage.casting import cast_array
from feedline.storage.chunks import decode_samples, encode_samples
from feedline.storage.derived.base import find_base_sources
from feedline.storage.errors import InputError, wrap_input_errors
from feedline.storage.hugging_face import HuggingFaceSource
from feedline.storage.layout import Chunk, count_rows
from feedline.storage.schema import Field, ListField, RecordField, TextField, map_field_pairs
from feedline.storage.splits import SplitSource

_MEDIA_KEYS = {"bytes", "path"}


def embed_media_files(
    row_blocks: Iterable[RowBlock], source: SplitSource, report_error: Callable[[InputError], None]
) -> Iterator[RowBlock]:
    """Only a live dataset is trusted to name local files. A path in a downloaded file could name any."""
    base_sources = find_base_sources(source)
    live_sources = [each for each in base_sources if isinstance(each, HuggingFaceSource)]
    if not any(_lacks_bytes(each.field) for each in live_sources):
        yield from row_blocks
        return

    @functools.cache
    def list_trusted_paths() -> set[str]:
        arrays = ((each.field, array) for each in live_sources for array in each.table.chunks)
        return {path for field, array in arrays for path in _iter_media_paths(field, array)}

    def is_trusted(path: str) -> bool:
        return len(live_sources) == len(base_sources) or path in list_trusted_paths()

    for block in row_blocks:
        if isinstance(block.rows, list) or _lacks_bytes(block.rows.field):
            yield from _embed_block(block, is_trusted, report_error)
        else:
            yield block


def _is_media_record(field: Field) -> bool:
    return isinstance(field, RecordField) and field.fields.keys() == _MEDIA_KEYS


def _lacks_bytes(field: Field) -> bool:
    return map_field_pairs(field, field, _require_bytes) != field


def _iter_media_paths(field: Field, array: Any) -> Iterator[str]:
    if _is_media_record(field):
        yield from array.field("path").filter(array.field("bytes").is_null()).to_pylist()
    elif isinstance(field, RecordField):
        for name, child in field.fields.items():
            yield from _iter_media_paths(child, array.field(name))
    elif isinstance(field, ListField):
        yield from _iter_media_paths(field.item_field, get_list_items(array))


def _require_bytes(field: Field, actual: Field, allows_none: bool = False) -> Field:
    if not isinstance(field, RecordField) or not _is_media_record(field):
        return field
    nullable = allows_none and isinstance(actual, RecordField) and actual["bytes"].nullable
    return dataclasses.replace(field, fields=field.fields | {"bytes": TextField(is_binary=True, nullable=nullable)})


def _embed_block(
    block: RowBlock, is_trusted: Callable[[str], bool], report_error: Callable[[InputError], None]
) -> Iterator[RowBlock]:
    def create_block(samples: list[Any], start: int) -> RowBlock:
        if isinstance(block.rows, list):
            return block.select_range(samples, start)
        actual_field, array = encode_samples(samples)
        field = map_field_pairs(block.rows.field, block.rows.field, _require_bytes)
        field = map_field_pairs(field, actual_field, functools.partial(_require_bytes, allows_none=True))
        return block.select_range(Chunk(field, cast_array(array, actual_field, field)), start)

    samples, byte_count, start = [], 0, 0
    for index, sample in enumerate(_iter_samples(block.rows)):
        try:
            byte_count += _embed_files(sample, is_trusted)
            samples.append(sample)
        except InputError as error:
            report_error(InputError(f"{block.format_location(index)}: {error}"))
        is_skipped = start + len(samples) == index
        if is_skipped or byte_count >= blocks.BLOCK_BYTES or index + 1 == count_rows(block.rows):
            if samples:
                yield create_block(samples, start)
            samples, byte_count, start = [], 0, index + 1


def _iter_samples(rows: Any) -> Iterator[Any]:
    """Snapshots are copied, or their block would keep all its files in memory."""
    return map(copy.deepcopy, rows) if isinstance(rows, list) else decode_samples(rows)


def _read_file(path: str) -> bytes:
    with wrap_input_errors(path):
        if "://" not in path:
            return Path(path).read_bytes()
        # A member of an archive, such as zip://a.jpg::/data/photos.zip, is opened as the dataset itself opens it.
        with pkgutil.resolve_name("datasets.utils.file_utils:xopen")(path, "rb") as file:
            return bytes(file.read())


def _embed_files(node: Any, is_trusted: Callable[[str], bool]) -> int:
    """Read the files below `node` into it, and return their total size."""
    if isinstance(node, dict) and node.keys() == _MEDIA_KEYS and node["bytes"] is None:
        if node["path"] is None or not is_trusted(node["path"]):
            return 0
        content = _read_file(node["path"])
        node.update(bytes=content, path=Path(node["path"].partition("::")[0]).name)
        return len(content)
    children = node.values() if isinstance(node, dict) else node if isinstance(node, (list, tuple)) else ()
    return sum(_embed_files(child, is_trusted) for child in children)
