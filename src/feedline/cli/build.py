"""`feedline build`."""

import dataclasses
import warnings
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from feedline.cli.factories import is_factory_reference, load_factory_dataset
from feedline.cli.fields import describe_fields, parse_field_name, print_fields
from feedline.cli.terminal import Printer, ProgressState, format_count, show_progress
from feedline.storage.blocks import BlockInput, ReadOptions
from feedline.storage.declaration import Declaration
from feedline.storage.errors import InputError
from feedline.storage.inputs import is_dataset_path, open_input
from feedline.storage.rank_channel import open_rank_channel
from feedline.storage.readers.files import SkippedFilesWarning
from feedline.storage.remote.client import StorageOptions, parse_location
from feedline.storage.writer import (
    DEFAULT_SPLIT,
    SplitExistsError,
    WriteOptions,
    get_single_split,
    parse_destination,
    write_input,
)

_MAX_LISTED_NAMES = 5
_MAX_LISTED_CLASSES = 20


def run_build(
    sources: Sequence[str],
    destination: str,
    schema: Sequence[str],
    ragged: Sequence[str],
    read_options: ReadOptions,
    *,
    shard: bool,
    storage_options: StorageOptions,
    **write_options: Any,
) -> dict[str, Any]:
    start_time = perf_counter()
    declaration = Declaration(_parse_schema(schema), list(map(parse_field_name, ragged)))
    options = WriteOptions(declaration=declaration, read_options=read_options, **write_options)
    progress = ProgressState("Writing")
    with open_rank_channel(shard) as channel, warnings.catch_warnings(action="ignore", category=SkippedFilesWarning):
        directory, location = (
            parse_destination(destination, storage_options),
            parse_location(destination, storage_options),
        )
        source = _open_source(sources, options, progress, storage_options)
        progress.total = None if shard else source.row_count
        options = dataclasses.replace(options, report_progress=progress.advance_to)
        try:
            with show_progress(progress, unit="samples"):
                result = write_input(directory, source, options, channel, shard)
        except SplitExistsError as error:
            message = f"{location} already has the split {error.split!r}; pass --mode append or --mode overwrite"
            raise InputError(message) from None
    entries = {name: result.splits[name] for name in result.row_counts}
    splits = {name: {"written": result.row_counts[name], "samples": each.row_count} for name, each in entries.items()}
    return {
        "store": str(location),
        "split": get_single_split(result),
        "written": sum(split["written"] for split in splits.values()),
        "samples": sum(split["samples"] for split in splits.values()),
        "splits": splits,
        "fields": describe_fields(entry.field for entry in entries.values()),
        **({"format": "dataset", "source_files": 0, "skipped": []} | source.metadata),
        "invalid_rows": result.skipped_rows.count,
        "invalid_row_errors": result.skipped_rows.messages,
        "repeated_ranks": result.repeated_ranks,
        "seconds": perf_counter() - start_time,
    }


def _parse_schema(arguments: Sequence[str]) -> dict[Any, str] | None:
    pairs = [argument.rpartition("=")[::2] for argument in arguments]
    for name, type_name in pairs:
        if not name:
            raise InputError(f"--schema expects FIELD=TYPE, such as id=str; found {type_name!r}")
    return {parse_field_name(name): type_name for name, type_name in pairs} or None


def _open_source(
    sources: Sequence[str], options: WriteOptions, progress: ProgressState, storage_options: StorageOptions
) -> BlockInput:
    read_options, dataset_split = options.read_options, options.split or DEFAULT_SPLIT
    if len(sources) == 1 and is_factory_reference(sources[0]):
        from feedline.storage.wrapped import find_encodings  # it imports torch

        dataset = load_factory_dataset(sources[0])
        tracked_dataset = _track_samples(dataset, progress)
        source = open_input(tracked_dataset, read_options, dataset_split)
        return source if tracked_dataset is dataset else dataclasses.replace(source, encodings=find_encodings(dataset))
    paths = [parse_location(source, storage_options) for source in sources]
    return open_input(paths, read_options, dataset_split if is_dataset_path(paths, read_options) else options.split)


def _track_samples(dataset: Any, progress: ProgressState) -> Any:
    """The writer reports progress once per block, which is too seldom for a slow dataset."""
    from feedline.storage.readers.objects import is_read_by_sample
    from feedline.storage.readers.samples import is_map_style

    if not is_read_by_sample(dataset):
        return dataset
    return _TrackedDataset(dataset, progress) if is_map_style(dataset) else progress.track_items(dataset)


class _TrackedDataset:
    def __init__(self, dataset: Any, progress: ProgressState) -> None:
        self._dataset, self._progress = dataset, progress

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        sample = self._dataset[index]
        self._progress.advance_to(index + 1)
        return sample


def print_build_result(result: dict[str, Any], printer: Printer) -> None:
    has_origin = result["source_files"] and result["split"] is not None
    origin = f" from {format_count(result['source_files'], 'file')}" if has_origin else ""
    for name, split in result["splits"].items():
        written = format_count(split["written"], "sample")
        total = "" if split["written"] == split["samples"] else f", which now has {split['samples']:,}"
        printer.print_line(f"Wrote {written}{origin} to {result['store']}, split {name}{total}")
    if skipped_files := result["skipped"]:
        names = _format_names(skipped_files, _MAX_LISTED_NAMES)
        printer.print_line(f"Skipped {format_count(len(skipped_files), 'other file')}: {names}", "yellow")
    if result["invalid_rows"]:
        printer.print_line(f"Skipped {format_count(result['invalid_rows'], 'invalid row')}:", "yellow")
        for message in result["invalid_row_errors"]:
            printer.print_line(f"  {message}", "yellow")
    if result["repeated_ranks"]:
        printer.print_line(
            f"Omitted the rows of ranks {result['repeated_ranks']}, which repeat a lower rank's", "yellow"
        )
    printer.print_line()
    print_fields(result["fields"], printer)
    for name, field in result["fields"].items():
        if "class_names" in field:
            printer.print_line()
            printer.print_line(f"Classes of {name}: {_format_names(field['class_names'], _MAX_LISTED_CLASSES)}")


def _format_names(names: Sequence[str], max_count: int) -> str:
    return ", ".join(names[:max_count]) + (f" and {len(names) - max_count:,} more" if len(names) > max_count else "")
