"""The steps of a write that run once, on rank 0: begin the transaction, unify the ranks' fields, and commit."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from feedline.storage.blocks import BlockInput
from feedline.storage.destinations import NewFiles, commit_files, open_any_transaction
from feedline.storage.errors import InputError
from feedline.storage.file_list import DataFile
from feedline.storage.manifest import Manifest, SplitEntry
from feedline.storage.rank_overlap import RankResult, find_repeated_ranks
from feedline.storage.rank_sources import ShardMode
from feedline.storage.readers.image_labels import read_image_classes
from feedline.storage.remote.client import Location
from feedline.storage.remote.commit_transaction import create_conflict_error
from feedline.storage.schema import UNKNOWN_FIELD, Field, map_field_pairs
from feedline.storage.skipped_rows import SkippedRows
from feedline.storage.split_schema import SplitSchema, extend_classes
from feedline.storage.staging import DEFAULT_SPLIT, Staging, WriteOptions, WritePlan, add_rank_field, resolve_fields


class SplitExistsError(FileExistsError):
    def __init__(self, directory: object, split: str) -> None:
        super().__init__(f'{directory} already has the split {split!r}; pass mode="append" or "overwrite"')
        self.directory, self.split = directory, split

    def __reduce__(self) -> tuple[Any, ...]:
        return SplitExistsError, (str(self.directory), self.split)


class RankRequest(NamedTuple):
    # These must be equal on all ranks.
    arguments: dict[str, Any]
    names: Sequence[str]
    is_images: bool
    first_paths: list[str]

    @classmethod
    def create_for(cls, directory: Location, source: BlockInput, options: WriteOptions, shard: ShardMode) -> Self:
        arguments = {"path": str(directory), "mode": options.mode, "shard": shard, "schema": options.declaration.field}
        names = source.splits or [options.split or DEFAULT_SPLIT]
        return cls(arguments, names, source.metadata.get("format") == "images", list(map(str, source.paths[:5])))


class RankSummary(NamedTuple):
    source_fields: dict[str, Field]
    has_snapshots: bool
    skipped_rows: SkippedRows

    @classmethod
    def create_for(cls, staging: Staging) -> Self:
        source_fields = {name: schema.source_field for name, schema in staging.schemas.items()}
        return cls(source_fields, staging.has_snapshots, staging.skipped_rows)


class WriteCoordinator:
    def __init__(self, directory: Location, options: WriteOptions, stack: contextlib.ExitStack) -> None:
        """The transaction stays open until `stack` is closed."""
        self._directory, self._options, self._stack = directory, options, stack

    def begin_write(self, requests: list[RankRequest]) -> tuple[WritePlan, Any]:
        """Return the plan, and the record of the transaction."""
        self._request = requests[0]
        for rank, request in enumerate(requests):
            for name, value in request.arguments.items():
                if value != (expected := self._request.arguments[name]):
                    raise ValueError(f"{name} must be equal on all ranks, but is {expected} on 0 and {value} on {rank}")
        self._names = list(dict.fromkeys(name for request in requests for name in request.names))
        self._transaction = self._stack.enter_context(open_any_transaction(self._directory, len(requests)))
        self._kept_entries = self._select_kept_entries(self._transaction.base_manifest)
        is_images = any(request.is_images for request in requests)
        class_names = read_image_classes(self._directory, self._kept_entries) if is_images else ()
        self._plan = WritePlan(
            self._names, {name: each.field for name, each in self._kept_entries.items()}, class_names
        )
        return self._plan, self._transaction.record

    def _select_kept_entries(self, manifest: Manifest | None) -> dict[str, SplitEntry]:
        entries, mode = manifest.splits if manifest else {}, self._options.mode
        for name in self._names:
            if mode == "create" and name in entries:
                raise SplitExistsError(self._directory, name)
        return {name: entry for name, entry in entries.items() if mode == "append" or name not in self._names}

    def resolve_fields(
        self, summaries: list[RankSummary], schemas: dict[str, SplitSchema]
    ) -> tuple[dict[str, Field], SkippedRows]:
        """Return the field of each split, and the skipped rows of all ranks. `schemas` are those of rank 0."""
        skipped_rows = summaries[0].skipped_rows
        for rank, summary in enumerate(summaries[1:], 1):
            skipped_rows.add_counts(summary.skipped_rows)
            for name, field in summary.source_fields.items():
                add_rank_field(schemas[name], rank, field, summary.has_snapshots)
        skipped_rows.check_majority_valid()
        has_schema = all(schema.field != UNKNOWN_FIELD for schema in schemas.values())
        paths = ", ".join(self._request.first_paths)
        if not skipped_rows.valid_count and (paths or not has_schema or self._options.mode == "overwrite"):
            raise InputError(f"there are no samples in {paths}" if paths else "there are no samples to write")
        self._fields = resolve_fields(schemas, self._options.declaration)
        return self._fields, skipped_rows

    def commit_write(self, results: list[RankResult]) -> tuple[bytes, dict[str, int], list[int]]:
        """Return the manifest, the new row count of each split, and the ranks whose rows repeat a lower rank's."""
        repeated_ranks = find_repeated_ranks(results)
        new_files: NewFiles = {name: [] for name in self._names}
        unused_files = []
        for rank, result in enumerate(results):
            for name, pairs in result.files.items():
                if rank in repeated_ranks:
                    unused_files += [file for _, file in pairs]
                else:
                    new_files[name] += pairs
        first_indices = {name: len(self._kept_entries.get(name, SplitEntry(UNKNOWN_FIELD)).files) for name in new_files}
        manifest = commit_files(self._transaction, new_files, unused_files, first_indices, self._update_splits)
        row_counts = {name: sum(file.rows for _, file in pairs) for name, pairs in new_files.items()}
        return manifest.serialize_to_bytes(), row_counts, repeated_ranks

    def _update_splits(self, manifest: Manifest | None, files: dict[str, list[DataFile]]) -> dict[str, SplitEntry]:
        """`manifest` is newer than the plan if another writer has committed to object storage since."""
        kept_entries = self._select_kept_entries(manifest)
        for name, entry in kept_entries.items():
            if entry.field != self._plan.kept_fields.get(name) and not self._is_compatible(name, entry.field):
                raise create_conflict_error(self._directory, f"wrote the split {name!r} with another schema")
        entries = dict(manifest.splits) if manifest else {}
        for name, field in self._fields.items():
            entries = {
                key: dataclasses.replace(each, field=extend_classes(each.field, field)) for key, each in entries.items()
            }
            entries[name] = kept_entries.get(name, SplitEntry(field)).append_files(files[name], field)
        return entries

    def _is_compatible(self, name: str, field: Field) -> bool:
        if name in self._fields:
            return field == self._fields[name]
        return _remove_nullability(field) in map(_remove_nullability, self._fields.values())


def _remove_nullability(field: Field) -> Field:
    return map_field_pairs(field, field, lambda each, _: dataclasses.replace(each, nullable=False))
