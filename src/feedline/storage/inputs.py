"""Choose the reader for a source."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from feedline.storage.blocks import BlockInput, FormatOptions
from feedline.storage.errors import InputError
from feedline.storage.in_place import is_dataset_directory, open_path_splits
from feedline.storage.readers.files import open_files
from feedline.storage.readers.formats import FileFormat, get_suffix_format
from feedline.storage.readers.remote_listing import has_data_suffix, is_remote_store
from feedline.storage.remote.client import Location, RemotePath, StorageOptions, get_scheme, parse_location


def list_source_paths(
    source: Any, options: FormatOptions, storage_options: StorageOptions | None = None
) -> list[Location] | None:
    """Return the paths that `source` consists of, or None if it is data. A list of other strings is data."""
    if isinstance(source, (str, os.PathLike, RemotePath)):
        return [parse_location(source, storage_options)]
    if isinstance(source, (list, tuple)) and source and all(_is_data_path(item, options) for item in source):
        return [parse_location(item, storage_options) for item in source]
    return None


def _is_data_path(item: Any, options: FormatOptions) -> bool:
    if not isinstance(item, str):
        return isinstance(item, (os.PathLike, RemotePath))
    scheme = get_scheme(item)
    path = Path(item.partition("?")[0] if scheme in ("http", "https", "az") else item)
    is_directory = not path.suffix if scheme in ("s3", "gs", "az") else os.path.isdir(item)
    return options.format is not None or get_suffix_format(path) not in (None, FileFormat.IMAGES) or is_directory


def is_dataset_path(paths: Sequence[Location], options: FormatOptions) -> bool:
    """Whether `paths` is one store or saved Hugging Face dataset, whose files must not be read as shards."""

    def is_dataset(path: Location) -> bool:
        if isinstance(path, Path):
            return is_dataset_directory(path)
        return not (len(paths) > 1 and has_data_suffix(path)) and is_remote_store(path)

    dataset_paths = list(filter(is_dataset, paths)) if options.format in (None, FileFormat.ARROW) else []
    if dataset_paths and len(paths) > 1:
        raise InputError(
            f"{dataset_paths[0]} is a store or saved dataset, so it must be the only source; "
            "combine such sources with concat, or append them one by one"
        )
    return bool(dataset_paths)


def reject_format_options(options: FormatOptions) -> None:
    for name, value in options.get_format_arguments().items():
        if value is not None and (name, value) != ("format", FileFormat.ARROW):
            raise ValueError(f"{name}={value!r} applies only to data files")


def open_input(
    source: Any,
    options: FormatOptions,
    split: str | None,
    is_batched: bool = False,
    storage_options: StorageOptions | None = None,
) -> BlockInput:
    """If `source` has several splits, `split` selects one. Otherwise it is ignored."""
    paths = list_source_paths(source, options, storage_options)
    if paths is not None and not is_dataset_path(paths, options):
        return open_files(paths, options.format, split=split)
    from feedline.storage.readers.objects import open_object  # they import torch
    from feedline.storage.store import create_store

    reject_format_options(options)
    return open_object(source if paths is None else create_store(open_path_splits(paths[0]), None), split, is_batched)
