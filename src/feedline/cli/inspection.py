"""`feedline inspect`."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from feedline.cli.fields import describe_fields, format_field_name, print_fields
from feedline.cli.statistics import count_classes, count_nulls, measure_lengths, summarize_lengths
from feedline.cli.terminal import Printer, format_bytes, format_count, show_progress
from feedline.storage.in_place import open_path_splits
from feedline.storage.remote.client import StorageOptions, parse_location
from feedline.storage.schema import RecordField, iter_leaf_fields
from feedline.storage.splits import SplitSource, StoredSplit
from feedline.storage.table import Table

# The limits on what is read of a remote, compressed or very large split.
MAX_SAMPLED_BLOCKS, _MAX_SAMPLED_BYTES = 64, 128 << 20
_HISTOGRAM_BAR_WIDTH = 40
_MAX_PRINTED_CLASSES = 20


def run_inspect(
    store: str,
    storage_options: StorageOptions,
    split: str | None,
    preview_path: Path | None,
    image_field: str | None,
    *,
    augment: bool,
    image_size: int,
) -> dict[str, Any]:
    path = parse_location(store, storage_options)
    sources = open_path_splits(path)
    if split is not None:
        if split not in sources:
            raise ValueError(f"there is no split {split!r}; the splits are {list(sources)}")
        sources = {split: sources[split]}
    first_split = next((name for name, source in sources.items() if source.row_count), next(iter(sources)))
    with show_progress("Reading", len(sources)) as progress:
        splits = {name: _describe_split(source) for name, source in progress.track_items(sources.items())}
        preview = None
        if preview_path is not None:
            from feedline.cli.preview import save_preview  # they import torch
            from feedline.storage.store import create_store

            dataset = create_store(sources, first_split)
            preview = save_preview(dataset, preview_path, image_field, augment=augment, image_size=image_size)
    return {
        "store": str(path),
        "samples": sum(entry["samples"] for entry in splits.values()),
        "bytes": sum(entry["bytes"] for entry in splits.values()),
        "fields": describe_fields([sources[first_split].field, *(source.field for source in sources.values())]),
        "splits": splits,
        "preview": preview,
    }


def _load_some_blocks(source: SplitSource) -> Table:
    """Return evenly spaced blocks, because stores are often sorted by class. The rows are renumbered."""
    if not source.row_count:
        return Table([])
    first_rows, max_bytes = source.block_offsets[:-1], min(_MAX_SAMPLED_BYTES, (source.cache_bytes or 2**62) // 2)
    block_count = np.clip(max_bytes // source.block_bytes.max(initial=1), 1, min(MAX_SAMPLED_BLOCKS, len(first_rows)))
    block_indices = np.linspace(0, len(first_rows) - 1, block_count).round().astype(np.int64)
    return Table(source.load_table(first_rows[block_indices]).chunks)


def _describe_split(source: SplitSource) -> dict[str, Any]:
    statistics: dict[str, dict[str, Any]] = {"field_bytes": {}, "lengths": {}, "nulls": {}, "classes": {}}
    table = source.table if source.is_mapped else _load_some_blocks(source)
    scale = 1 if source.is_mapped else source.row_count / max(table.row_count, 1)
    for path, field in iter_leaf_fields(source.field):
        name, column, parent = format_field_name(path), table, source.field
        for key in path:
            assert isinstance(parent, RecordField)
            column, parent = column.get_column(parent.get_column_name(key)), parent[key]
        statistics["field_bytes"][name] = round(scale * sum(chunk.nbytes for chunk in column.chunks))
        if len(lengths := measure_lengths(column, field)):
            statistics["lengths"][name] = summarize_lengths(lengths)
        if null_count := count_nulls(column, field):
            statistics["nulls"][name] = null_count
        if class_counts := count_classes(column, field, path[-1] if path else None):
            statistics["classes"][name] = class_counts
    files = source.entry.files if isinstance(source, StoredSplit) else None
    return {
        "samples": source.row_count,
        "inspected": min(table.row_count, source.row_count),
        "files": None if files is None else len(files),
        "bytes": sum(statistics["field_bytes"].values()) if files is None else files.byte_count,
        **statistics,
    }


def print_inspect_result(result: dict[str, Any], printer: Printer) -> None:
    splits = result["splits"]
    totals = f"{format_count(result['samples'], 'sample')}, {format_bytes(result['bytes'])}"
    printer.print_line(f"{result['store']}: {totals}", "bold")
    printer.print_line()
    rows = [
        (name, f"{split['samples']:,}", split["files"] or "", format_bytes(split["bytes"]))
        for name, split in splits.items()
    ]
    printer.print_table(["Split", ">Samples", ">Files", ">Size"], rows)
    for name, split in splits.items():
        if split["inspected"] < split["samples"]:
            sample_count = format_count(split["inspected"], "sample")
            printer.print_line(f"Sizes in {name} are estimated from {sample_count}, and counts are of those only")
    printer.print_line()
    field_bytes = {
        name: sum(split["field_bytes"].get(name, 0) for split in splits.values()) for name in result["fields"]
    }
    print_fields(result["fields"], printer, field_bytes)
    _print_counts("Missing values", {name: split["nulls"] for name, split in splits.items()}, printer)
    for field_name in result["fields"]:
        class_counts = {name: split["classes"].get(field_name, {}) for name, split in splits.items()}
        _print_counts(f"Classes of {field_name}", class_counts, printer, _MAX_PRINTED_CLASSES)
    for split_name, split in splits.items():
        for name, statistics in split["lengths"].items():
            _print_length_histogram(f"{name} in {split_name}", statistics, split["samples"], printer)
    if preview := result["preview"]:
        image_count = format_count(len(preview["indices"]), "image")
        printer.print_line()
        printer.print_line(f"Saved {image_count} of {preview['field']} to {preview['file']}")


def _print_counts(
    title: str, counts_by_split: dict[str, dict[str, int]], printer: Printer, max_row_count: int | None = None
) -> None:
    names = list(dict.fromkeys(name for counts in counts_by_split.values() for name in counts))
    rows = [[name, *(f"{counts.get(name, 0):,}" for counts in counts_by_split.values())] for name in names]
    if rows:
        printer.print_line()
        printer.print_table([title, *(f">{split}" for split in counts_by_split)], rows[:max_row_count])
        if omitted_count := len(rows) - len(rows[:max_row_count]):
            printer.print_line(f"and {omitted_count:,} more; --json lists them all")


def _print_length_histogram(title: str, statistics: dict[str, Any], sample_count: int, printer: Printer) -> None:
    bins = statistics["histogram"]
    summary = f"{statistics['min']:,}"
    if len(bins) > 1:
        summary += f" to {statistics['max']:,}, median {statistics['median']:,.0f}"
    if statistics["measured"] < sample_count:
        summary += f" (from {statistics['measured']:,} of the samples)"
    printer.print_line()
    printer.print_line(f"Lengths of {title}: {summary}", "bold")
    if len(bins) > 1:
        max_count = max(entry["count"] for entry in bins)
        labels = ["-".join(f"{bound:,}" for bound in dict.fromkeys((entry["from"], entry["to"]))) for entry in bins]
        label_width = max(map(len, labels))
        for label, entry in zip(labels, bins):
            bar = printer.bar_character * math.ceil(_HISTOGRAM_BAR_WIDTH * entry["count"] / max_count)
            printer.print_line(f"  {label:>{label_width}}  {bar:<{_HISTOGRAM_BAR_WIDTH}}  {entry['count']:,}")
