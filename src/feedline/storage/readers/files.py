"""Open files, directories and glob patterns as one source of blocks."""

import dataclasses
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from feedline.storage.blocks import BlockInput, ReadOptions, RowBlock
from feedline.storage.errors import InputError
from feedline.storage.readers.detection import is_possible_data_file, select_data_files
from feedline.storage.readers.formats import (
    JSON_FORMATS,
    FileFormat,
    FileReader,
    import_reader,
    parse_format,
    validate_options,
)
from feedline.storage.readers.image_layout import infer_image_layout
from feedline.storage.readers.layout import infer_layout, reject_missing_shards
from feedline.storage.readers.listing import Listing, SourceType, list_source
from feedline.storage.readers.remote_listing import list_remote_source
from feedline.storage.readers.split_names import select_split, sort_splits
from feedline.storage.remote.client import RemotePath
from feedline.storage.remote.source_files import get_file_size, read_with_downloads


def open_files(
    sources: Sequence[str | os.PathLike[str] | RemotePath], format: str | None = None, *, split: str | None = None
) -> BlockInput:
    """List the data files of `sources`, without reading them.

    Args:
        sources: Files, directories and glob patterns, in reading order.
        format: A `FileFormat` name, or None to detect it from the extensions.
        split: If the files name several splits, the only one to read. Otherwise it is ignored.
    """
    if not sources:
        raise InputError("expected at least one file, directory or glob pattern, found an empty list")
    requested_format = None if format is None else parse_format(format)
    listings = [list_remote_source(each) if isinstance(each, RemotePath) else list_source(each) for each in sources]
    file_format, data_listings = _select_format(listings, requested_format)
    if file_format is FileFormat.IMAGES:
        return _open_images(listings[0], data_listings[0], split)

    splits_by_path, partitioning = infer_layout(data_listings)
    all_paths = [path for listing in data_listings for path in listing.files]
    paths, splits = _order_by_split(all_paths, splits_by_path, split)
    selected_paths = set(paths)
    for listing in data_listings:
        if listing.source_type is SourceType.DIRECTORY:
            reject_missing_shards([path for path in listing.files if path in selected_paths])
    skipped_paths = _get_skipped_paths(listings, all_paths)
    other_paths = [path for path in all_paths if path not in selected_paths]
    metadata = _create_metadata(file_format, paths, [*skipped_paths, *other_paths])
    if partitioning.column_types:
        metadata["partitions"] = {key: str(arrow_type) for key, arrow_type in partitioning.column_types.items()}

    def read_files(paths: Sequence[Path], options: ReadOptions) -> Iterator[RowBlock]:
        validate_options(file_format, options)
        _warn_of_skipped_data(file_format, skipped_paths)
        for block in import_reader(file_format)(paths, dataclasses.replace(options, format=requested_format)):
            assert block.path is not None
            block_split = splits_by_path[block.path] if splits else None
            yield partitioning.add_columns(dataclasses.replace(block, split=block_split), options.column_types)

    return _create_input(read_files, paths, splits=splits, metadata=metadata)


def _create_input(read_files: FileReader, paths: Sequence[Path], **attributes: Any) -> BlockInput:
    def read_blocks(options: ReadOptions) -> Iterator[RowBlock]:
        return read_with_downloads(paths, read_files(paths, options)) if paths else iter(())

    def select_part(part_index: int, part_count: int) -> BlockInput:
        """Each file is in the part that holds its middle byte."""
        sizes = np.array(list(map(get_file_size, paths)), np.float64) + 1
        part_indices = ((sizes.cumsum() - sizes / 2) / sizes.sum() * part_count).astype(np.int64)
        part_paths = [paths[index] for index in np.flatnonzero(part_indices == part_index).tolist()]
        return _create_input(read_files, part_paths, **attributes | {"row_count": None})

    return BlockInput(read_blocks, paths, select_part=select_part, **attributes)


def _open_images(listing: Listing, image_listing: Listing, split: str | None) -> BlockInput:
    classes_by_path, splits_by_path = infer_image_layout(image_listing)
    all_paths, _ = _order_by_split(list(classes_by_path), splits_by_path, None)
    # The classes of all splits are labelled, so that a label does not depend on which split is read.
    source_classes = list(dict.fromkeys(name for path in all_paths if (name := classes_by_path[path]) is not None))
    paths, splits = _order_by_split(all_paths, splits_by_path, split)
    metadata = _create_metadata(FileFormat.IMAGES, paths, _get_skipped_paths([listing], all_paths))
    metadata["classes"] = {name: label for label, name in enumerate(source_classes)}

    def read_files(paths: Sequence[Path], options: ReadOptions) -> Iterator[RowBlock]:
        from feedline.storage.readers.images import read_images

        validate_options(FileFormat.IMAGES, options)
        labels = {name: label for label, name in enumerate(dict.fromkeys([*options.class_names, *source_classes]))}
        metadata["classes"] = {name: labels[name] for name in source_classes}
        yield from read_images(paths, classes_by_path, splits_by_path if splits else {}, labels, options)

    return _create_input(read_files, paths, splits=splits, row_count=len(paths), metadata=metadata)


def _select_format(listings: list[Listing], requested_format: FileFormat | None) -> tuple[FileFormat, list[Listing]]:
    """Return the format that all `listings` have, and the listings reduced to their data files."""
    sources_by_format: dict[FileFormat, Path] = {}
    data_listings = []
    for listing in listings:
        file_format, files = select_data_files(listing, requested_format)
        sources_by_format.setdefault(file_format, listing.source)
        data_listings.append(dataclasses.replace(listing, files=files))
    if len(sources_by_format) > 1 and set(sources_by_format) != set(JSON_FORMATS):
        details = ", ".join(f"{source} is {source_format}" for source_format, source in sources_by_format.items())
        raise InputError(f"expected sources of one format; {details}")
    if FileFormat.IMAGES in sources_by_format and len(listings) > 1:
        raise InputError(f"expected one directory of images, found {len(listings)}; add others with --mode append")
    return next(iter(sources_by_format)), data_listings


def _order_by_split(
    paths: list[Path], splits_by_path: Mapping[Path, str | None], requested_split: str | None
) -> tuple[list[Path], list[str]]:
    """Return the paths to read, grouped by split, and the names of the splits if several are read."""
    splits = sort_splits(splits_by_path.values())
    if len(splits) < 2:
        return paths, []
    if requested_split is not None:
        splits = [select_split(splits, requested_split)]
    return [path for split in splits for path in paths if splits_by_path[path] == split], splits if splits[1:] else []


def _get_skipped_paths(listings: list[Listing], data_paths: list[Path]) -> list[Path]:
    data_path_set = set(data_paths)
    return [path for listing in listings for path in sorted(set(listing.files) - data_path_set)]


def _create_metadata(file_format: FileFormat, paths: list[Path], skipped_paths: list[Path]) -> dict[str, Any]:
    return {"format": file_format.value, "source_files": len(paths), "skipped": list(map(str, skipped_paths))}


def _warn_of_skipped_data(file_format: FileFormat, skipped_paths: list[Path]) -> None:
    if paths := list(filter(is_possible_data_file, skipped_paths)):
        message = f"only {file_format} files are read; skipped {len(paths)} that may hold data, such as {paths[0]}"
        warnings.warn(message, SkippedFilesWarning, stacklevel=1)


class SkippedFilesWarning(UserWarning):
    """A directory has files that may hold data, in another format than the one that is read."""
