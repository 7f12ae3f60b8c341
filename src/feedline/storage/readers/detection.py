"""Detect the format of a source, and separate its data files from the other files."""

import collections
import re
from pathlib import Path

from feedline.storage.errors import InputError
from feedline.storage.manifest import list_data_files
from feedline.storage.readers.formats import (
    FORMAT_OPTION_HINT,
    JSON_FORMATS,
    SUPPORTED_SOURCES,
    FileFormat,
    get_suffix_format,
)
from feedline.storage.readers.listing import Listing, SourceType, get_natural_sort_key

_SIDECAR_NAME = re.compile(
    r"""
    (readme([-_.].*)?|licen[cs]e|copying|copyright|notice|changelog|citation|requirements|(check|md5|sha\d+)sums?)\.txt
    | readme | licen[cs]e | copying | copyright | notice | changelog | makefile | (check|md5|sha\d+)sums?
    | (dataset[-_](infos?|dict|metadata)|config|state|manifest|info|meta|metadata|datapackage|croissant)\.json
    | _[^.]* | .*\.(crc|md|rst) | thumbs\.db | desktop\.ini
    """,
    re.IGNORECASE | re.VERBOSE,
)
# Directly in a directory, these take precedence over CSV, JSON, text and tar files, which often accompany them.
_PRIMARY_FORMATS = FileFormat.PARQUET, FileFormat.ARROW, FileFormat.JSONL, FileFormat.NPY, FileFormat.NPZ

_FilesByFormat = dict[FileFormat | None, list[Path]]


def select_data_files(listing: Listing, requested_format: FileFormat | None) -> tuple[FileFormat, list[Path]]:
    """Return the format of `listing` and its data files. Except for images, they are in natural order."""
    if listing.source_type is SourceType.FILE:
        file_format = requested_format or get_suffix_format(listing.source)
        if file_format is None or file_format is FileFormat.IMAGES:
            raise InputError(
                f"{listing.source} has an unsupported format; expected {SUPPORTED_SOURCES}. "
                f"See also {FORMAT_OPTION_HINT}"
            )
        return file_format, listing.files
    files_by_format = _group_by_format(listing)
    file_format = requested_format or _detect_format(listing, files_by_format)
    files = _filter_by_format(files_by_format, file_format, requested_format is not None) if file_format else []
    if file_format is None or not files:
        hint = f"expected {SUPPORTED_SOURCES}. See also {FORMAT_OPTION_HINT}"
        if requested_format is not None:
            hint = f"expected {requested_format} files"
        elif FileFormat.IMAGES in files_by_format:
            hint = "images must be in one subdirectory per class"
        raise InputError(f"{listing.source} contains no data files; {hint}")
    return file_format, files if file_format is FileFormat.IMAGES else sorted(files, key=get_natural_sort_key)


def is_possible_data_file(path: Path) -> bool:
    """Return whether any extension of `path` is that of a data file, as in a.csv and a.jsonl.xz."""
    formats = {get_suffix_format(Path("file" + suffix)) for suffix in path.suffixes}
    return bool(formats - {None, FileFormat.IMAGES}) and not _SIDECAR_NAME.fullmatch(path.name)


def _group_by_format(listing: Listing) -> _FilesByFormat:
    """Sidecar files are omitted, as are Spark's uncommitted output and the Arrow files of nested stores."""
    store_directories = {path.parent for path in listing.files if path.name == "manifest.json"} - {listing.root}
    # The pattern need not match a store's manifest. A remote listing has already omitted nested stores.
    if listing.source_type is SourceType.GLOB and isinstance(listing.root, Path):
        directories = {path.parent for path in listing.files if get_suffix_format(path) is FileFormat.ARROW}
        store_directories |= set(filter(list_data_files, directories - {listing.root}))
    files_by_format: _FilesByFormat = {}
    for path in listing.files:
        file_format = get_suffix_format(path)
        is_in_store = file_format is FileFormat.ARROW and not store_directories.isdisjoint(path.parents)
        if not (_SIDECAR_NAME.fullmatch(path.name) or is_in_store or "_temporary" in listing.get_relative_parts(path)):
            files_by_format.setdefault(file_format, []).append(path)
    # A pattern that matches nothing else, such as */metadata.json, asks for these files.
    if not files_by_format and listing.source_type is SourceType.GLOB:
        for path in listing.files:
            files_by_format.setdefault(get_suffix_format(path), []).append(path)
    return files_by_format


def _filter_by_format(files_by_format: _FilesByFormat, file_format: FileFormat, is_requested: bool) -> list[Path]:
    if (
        file_format in files_by_format and not (is_requested and file_format in JSON_FORMATS)
    ) or file_format is FileFormat.IMAGES:
        return files_by_format.get(file_format, [])
    if file_format in JSON_FORMATS and (
        files := [path for key in JSON_FORMATS for path in files_by_format.get(key, [])]
    ):
        return files
    # The format was requested for files with another extension, or with none.
    files = [path for paths in files_by_format.values() for path in paths]
    return files if len({path.suffix.lower().rstrip("0123456789") for path in files}) == 1 else []


def _detect_format(listing: Listing, files_by_format: _FilesByFormat) -> FileFormat | None:
    depths = {
        file_format: collections.Counter(len(listing.get_relative_parts(path)) for path in files)
        for file_format in FileFormat
        if (files := files_by_format.get(file_format))
    }
    counts = {file_format: counter.total() for file_format, counter in depths.items()}
    primary_counts = {key: depths[key][1] for key in _PRIMARY_FORMATS if key in depths and depths[key][1]}
    # Images outside a subdirectory have no class.
    image_count = counts.pop(FileFormat.IMAGES, 0) - depths.get(FileFormat.IMAGES, collections.Counter())[1]
    if image_count > sum(primary_counts.values()):
        if not _has_data_beside_figures(listing, files_by_format):
            return FileFormat.IMAGES
        counts[FileFormat.IMAGES] = image_count
    elif primary_counts:
        counts = primary_counts
    else:
        # Beside other data, .json files are metadata and .txt files are notes. A few CSV files, however, may be the
        # labels of either.
        csv_count = counts.get(FileFormat.CSV, 0) + counts.get(FileFormat.TSV, 0)
        if len(counts) > 1 and not 0 < csv_count < counts.get(FileFormat.TEXT, 0):
            counts.pop(FileFormat.TEXT, None)
        if len(counts) > 1 and not csv_count:
            counts.pop(FileFormat.JSON, None)
    if len(counts) > 1:
        details = ", ".join(f"{count} {file_format}" for file_format, count in counts.items())
        raise InputError(
            f"{listing.source} has files of several formats ({details}); choose one with {FORMAT_OPTION_HINT}"
        )
    return next(iter(counts), None)


def _has_data_beside_figures(listing: Listing, files_by_format: _FilesByFormat) -> bool:
    """Return whether the images may be a repository's figures, or the files that a table refers to."""
    image_directories = {path.parent for path in files_by_format[FileFormat.IMAGES]} - {listing.root}
    formats = [FileFormat.PARQUET, FileFormat.ARROW, FileFormat.WEBDATASET]
    ignored_directories = image_directories | {listing.root}
    if len(image_directories) == 1:
        formats += [FileFormat.CSV, FileFormat.TSV, FileFormat.JSONL]
        ignored_directories = image_directories
    paths = (path for file_format in formats for path in files_by_format.get(file_format, []))
    return any(path.parent not in ignored_directories and path.stem != "metadata" for path in paths)
