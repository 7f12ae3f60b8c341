"""Write a source to a store."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from feedline.storage.blocks import BlockInput, FormatArguments, ReadOptions, create_resize_options
from feedline.storage.declaration import Declaration
from feedline.storage.destinations import open_rank_files
from feedline.storage.inputs import open_input
from feedline.storage.manifest import Manifest
from feedline.storage.rank_channel import RankChannel, open_rank_channel
from feedline.storage.rank_overlap import RankResult
from feedline.storage.rank_sources import ShardMode, select_rank_source
from feedline.storage.remote.client import Location, StorageOptions, parse_location
from feedline.storage.remote.commit_manifests import create_byte_reader
from feedline.storage.skipped_rows import ErrorMode, SkippedRows
from feedline.storage.splits import StoredSplit, open_stored_splits
from feedline.storage.staged_split import Compression
from feedline.storage.staging import DEFAULT_SPLIT, WriteMode, WriteOptions, stage_source
from feedline.storage.write_coordinator import RankRequest, RankSummary, SplitExistsError, WriteCoordinator
from feedline.tree.paths import Fields, parse_key_paths

if TYPE_CHECKING:
    from feedline.storage.store import Store

__all__ = [
    "DEFAULT_SPLIT",
    "SplitExistsError",
    "WriteOptions",
    "get_single_split",
    "parse_destination",
    "write",
    "write_input",
]


@dataclasses.dataclass(frozen=True)
class WriteResult:
    # Every split of the store, as committed.
    splits: dict[str, StoredSplit]
    # The number of new rows in each split that was written.
    row_counts: dict[str, int]
    skipped_rows: SkippedRows
    # The ranks whose rows were omitted, because they equal those of a lower rank.
    repeated_ranks: Sequence[int]


def write(
    path: str | os.PathLike[str],
    samples: Any,
    *,
    split: str | None = None,
    mode: WriteMode = "create",
    batched: bool = False,
    schema: Any = None,
    ragged: Fields = (),
    on_error: ErrorMode = "raise",
    shard: ShardMode = False,
    compression: Compression = None,
    storage_options: StorageOptions | None = None,
    num_workers: int = 0,
    resize: int | None = None,
    quality: int | None = None,
    image_fields: Fields = (),
    mask_fields: Fields = (),
    **format_options: Unpack[FormatArguments],
) -> "Store":
    """Write `samples` to a store, atomically and in bounded memory, and return what was written.

    Args:
        path: The store's directory, or its s3://, gs:// or az:// URL.
        samples: An iterable of samples, a `Dataset`, or anything that `open` takes. A PIL image becomes bytes.
        split: The split to write, "train" by default. A source with several splits is written whole, unless this
            selects one of them.
        mode: "create" fails if the split exists; "append" and "overwrite" create it if it does not.
        batched: Whether each item of `samples` is a dict of columns, or a table, instead of one sample.
        schema: The types of some or all fields: a mapping from name to type, an Arrow schema or a store's schema.
        ragged: Fields whose first axis may vary in later appends.
        on_error: "skip" omits invalid rows, with a warning that counts them.
        shard: Whether all ranks write, for one commit. Ranks that pass the same source divide it, and any other rank
            writes all of its own. "divide" or "concatenate" states which applies, so that sources are not compared.
        compression: "zstd" compresses each block.
        storage_options: The endpoint, credentials and limits for the URLs in `path` and `samples`.
        num_workers: The number of processes that read a map-style dataset, or threads that check or resize images.
        resize: The length to which the short side of each larger image is reduced.
        quality: The JPEG quality of resized images, 90 by default.
        image_fields: The fields that `resize` reduces with antialiasing. By default, the only one that holds images.
        mask_fields: The fields that `resize` reduces without creating new pixel values, and stores losslessly.
        format_options: `format`, `encoding`, `delimiter`, `decimal`, `skip_rows`, `column_names` and `json_key`.
    """
    from feedline.storage.store import create_store  # it imports torch, which `feedline build` avoids

    if not (isinstance(shard, bool) or shard in ("divide", "concatenate")):
        raise ValueError(f'shard must be True, False, "divide" or "concatenate", found {shard!r}')
    with open_rank_channel(bool(shard)) as channel:
        image_paths, mask_paths = parse_key_paths(image_fields), parse_key_paths(mask_fields)
        resize_options = create_resize_options(resize, quality, image_paths, mask_paths)
        read_options = ReadOptions(**format_options, worker_count=num_workers, resize=resize_options)
        options = WriteOptions(
            split, mode, Declaration(schema, ragged), on_error, read_options, compression=compression
        )
        directory = parse_destination(path, storage_options)
        source = open_input(samples, read_options, split, batched, storage_options)
        result = write_input(directory, source, options, channel, shard)
    store = create_store(result.splits, get_single_split(result))
    if result.skipped_rows.count:
        warnings.warn(result.skipped_rows.format_summary(), stacklevel=2)
    if result.repeated_ranks:
        warnings.warn(format_repeated_ranks(result.repeated_ranks), stacklevel=2)
    return store


def parse_destination(path: str | os.PathLike[str], storage_options: StorageOptions | None = None) -> Location:
    if isinstance(location := parse_location(path, storage_options), Path):
        return location.resolve()
    location.check_writable()
    return location


def format_repeated_ranks(ranks: Sequence[int]) -> str:
    return (
        f"the ranks {list(ranks)!r:.100} wrote the same rows as a lower rank, so those rows are stored once; give each "
        'rank its own part to write faster, or pass shard="concatenate" to keep every copy'
    )


def get_single_split(result: WriteResult) -> str | None:
    return next(iter(result.row_counts)) if len(result.row_counts) == 1 else None


def write_input(
    directory: Location,
    source: BlockInput,
    options: WriteOptions,
    channel: RankChannel = RankChannel(),  # noqa: B008
    shard: ShardMode = False,
) -> WriteResult:
    """Each rank stages its rows. Between its steps, rank 0's coordinator combines what the ranks report."""
    request = RankRequest.create_for(directory, source, options, shard)
    with contextlib.ExitStack() as stack:
        coordinator = WriteCoordinator(directory, options, stack)
        plan, record = channel.reduce_values(request, coordinator.begin_write)
        source, first_rank, compares_rows = select_rank_source(source, shard, channel, options)
        rank_files = open_rank_files(directory, record, channel.rank, channel.world_size)
        stack.push(rank_files.__exit__)

        def report_progress(row_count: int) -> None:
            channel.raise_if_failed()
            options.report_progress(row_count)

        staging_options = dataclasses.replace(options, report_progress=report_progress, sketches_rows=compares_rows)
        staging = stage_source(rank_files.create_area, source, plan, staging_options)
        fields, skipped_rows = channel.reduce_values(
            RankSummary.create_for(staging), lambda summaries: coordinator.resolve_fields(summaries, staging.schemas)
        )
        new_files = {
            name: [(file.path, rank_files.finish_file(file)) for file in staging.splits[name].finish_files(field)]
            for name, field in fields.items()
        }
        rank_files.release_files()
        try:
            commit = channel.reduce_values(
                RankResult(first_rank, new_files, staging.sketches), coordinator.commit_write
            )
        except RuntimeError as error:
            if channel.rank > 0:
                error.add_note(
                    "If rank 0 died, it may have committed first; check the store before repeating the write."
                )
            raise
        content, row_counts, repeated_ranks = commit
        splits = open_stored_splits(directory, Manifest.parse(content, create_byte_reader(directory), directory))
    return WriteResult(splits, row_counts, skipped_rows, repeated_ranks)
