"""Open any supported source as a `Store`."""

import contextlib
import os
from pathlib import Path
from typing import Any, Unpack

from feedline.storage.blocks import FormatArguments, ReadOptions
from feedline.storage.cache import open_converted_files
from feedline.storage.declaration import Declaration
from feedline.storage.in_memory import open_object_splits
from feedline.storage.in_place import is_arrow_file, open_path_splits
from feedline.storage.inputs import is_dataset_path, list_source_paths, reject_format_options
from feedline.storage.paging.cache import CacheOptions
from feedline.storage.readers.formats import get_suffix_format
from feedline.storage.remote.client import RemotePath, StorageOptions, is_url
from feedline.storage.skipped_rows import ErrorMode
from feedline.storage.store import Store, create_store
from feedline.storage.writer import WriteOptions
from feedline.tree.errors import get_type_name


def open(
    source: Any,
    *,
    split: str | None = None,
    schema: Any = None,
    on_error: ErrorMode = "raise",
    cache_dir: str | os.PathLike[str] | None = None,
    cache_bytes: int | None = None,
    storage_options: StorageOptions | None = None,
    **format_options: Unpack[FormatArguments],
) -> Store:
    """Return a `Store` over `source`. Data that can be mapped is not copied; other files are converted once.

    Args:
        source: A store's directory or URL; a data file, directory or glob pattern, or a list of them; a Hugging Face
            dataset; a pandas or Polars frame; an Arrow table or stream; or a dict of arrays.
        split: The split to select. It can be omitted if there is only one.
        schema: For files, the types of some or all fields, as for `write`.
        on_error: For files, "skip" omits invalid rows.
        cache_dir: Where converted files, and the blocks of remote and compressed stores, are kept. By default
            `$FEEDLINE_CACHE_DIR`, or else `~/.cache/feedline`.
        cache_bytes: The limit on those blocks. By default `$FEEDLINE_CACHE_BYTES`, or else half of the disk's free
            space, up to 256 GiB.
        storage_options: For a URL, the credentials, `endpoint`, `timeout` and `max_retries`.
        format_options: `format`, `encoding`, `delimiter`, `decimal`, `skip_rows`, `column_names` and `json_key`.
    """
    read_options = ReadOptions(**format_options)
    options = WriteOptions(declaration=Declaration(schema), on_error=on_error, read_options=read_options)
    cache = CacheOptions(cache_dir, cache_bytes)
    paths = list_source_paths(source, read_options, storage_options)
    if (
        is_url(source)
        and paths
        and schema is None
        and not format_options
        and not get_suffix_format(Path(paths[0].name))
    ):
        with contextlib.suppress(FileNotFoundError, ValueError):  # saves the request that recognizes a store
            return create_store(open_path_splits(paths[0], cache), split)
    if paths is not None and not is_dataset_path(paths, read_options):
        needs_conversion = schema is not None or read_options.format not in (None, "arrow") or len(paths) > 1
        if needs_conversion or isinstance(paths[0], RemotePath) or not is_arrow_file(paths[0]):
            return create_store(*open_converted_files(paths, split, options, cache_dir))
    reject_format_options(read_options)
    if schema is not None:
        raise ValueError("schema applies only to data files; to convert this source, pass it to write")
    splits = open_object_splits(source) if paths is None else open_path_splits(paths[0], cache)
    if splits is None:
        raise TypeError(
            "source must be a path or a list of paths, a Hugging Face dataset, a DataFrame, an Arrow table or stream, "
            f"or a dict of arrays; found {get_type_name(source)}"
        )
    return create_store(splits, split)


def open_in_place(path: Path | RemotePath, split: str | None = None) -> Store:
    """Like `open`, but a file that needs conversion is an error."""
    return create_store(open_path_splits(path), split)
