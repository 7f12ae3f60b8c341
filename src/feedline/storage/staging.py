"""Encode a source into the staged files of its splits, and decide the field that each split is stored with."""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Literal

import pyarrow as pa

from feedline.storage.block_encoder import BlockEncoder
from feedline.storage.blocks import BlockInput, ColumnTypesChanged, ReadOptions, RowBlock
from feedline.storage.declaration import Declaration, get_text_column_types
from feedline.storage.layout import Chunk, get_arrow_type
from feedline.storage.row_sketches import RowSketch
from feedline.storage.schema import UNKNOWN_FIELD, Field, RecordField
from feedline.storage.skipped_rows import ErrorMode, SkippedRows
from feedline.storage.split_schema import SplitSchema, align_new_splits, check_encodings, find_reference
from feedline.storage.staged_split import Compression, StagedSplit, validate_compression
from feedline.storage.transaction import StagingArea
from feedline.tree.errors import TreeValidationError, raise_with_path

WriteMode = Literal["create", "append", "overwrite"]
DEFAULT_SPLIT = "train"


@dataclasses.dataclass(frozen=True)
class WriteOptions:
    split: str | None = None
    mode: WriteMode = "create"
    declaration: Declaration = dataclasses.field(default_factory=Declaration)
    on_error: ErrorMode = "raise"
    read_options: ReadOptions = dataclasses.field(default_factory=ReadOptions)
    # Receives the number of rows that are written so far.
    report_progress: Callable[[int], None] = lambda row_count: None
    compression: Compression = None
    sketches_rows: bool = False

    def __post_init__(self) -> None:
        validate_compression(self.compression)
        if self.mode not in ("create", "append", "overwrite"):
            raise ValueError(f'mode must be "create", "append" or "overwrite", found {self.mode!r}')
        if self.split is not None and (not isinstance(self.split, str) or not self.split):
            raise ValueError(f"split must be a non-empty string, found {self.split!r}")
        if self.on_error not in ("raise", "skip"):
            raise ValueError(f'on_error must be "raise" or "skip", found {self.on_error!r}')
        if self.read_options.worker_count < 0:
            raise ValueError(f"num_workers must not be negative, found {self.read_options.worker_count}")


@dataclasses.dataclass(frozen=True)
class WritePlan:
    """What every rank needs to know of the destination."""

    # The splits that any rank writes.
    names: Sequence[str]
    # The fields of the committed splits that are not overwritten.
    kept_fields: dict[str, Field]
    image_class_names: Sequence[str]

    def create_schemas(self, declaration: Declaration) -> dict[str, SplitSchema]:
        reference = find_reference(self.kept_fields.values())
        return {name: SplitSchema(declaration, self.kept_fields.get(name), reference) for name in self.names}


class Staging:
    """One pass over a source."""

    def __init__(self, create_area: Callable[[str], StagingArea], plan: WritePlan, options: WriteOptions) -> None:
        self._options = options
        self.skipped_rows = SkippedRows(options.on_error)
        self.row_counts = dict.fromkeys(plan.names, 0)
        self.splits = {name: StagedSplit(create_area(name), options.compression) for name in plan.names}
        self.schemas = plan.create_schemas(options.declaration)
        self._encoders = {
            name: BlockEncoder(schema, self.skipped_rows.report_conflict) for name, schema in self.schemas.items()
        }
        self.has_snapshots = False
        self.sketches: dict[str, RowSketch] = {}

    def stage_blocks(self, source: BlockInput, read_options: ReadOptions) -> None:
        read_options = dataclasses.replace(read_options, report_error=self.skipped_rows.report_error)
        blocks = self._encode_blocks(source.read_blocks(read_options))
        if read_options.resize is not None:
            from feedline.storage.image_resizer import resize_blocks  # it imports Pillow

            blocks = resize_blocks(blocks, read_options)
        with contextlib.closing(blocks):
            for block in blocks:
                name = self._get_split(block)
                self.splits[name].append_chunk(block.rows)
                if self._options.sketches_rows and len(block.rows.array):
                    self.sketches.setdefault(name, RowSketch()).add_chunk(block.rows)
                self.row_counts[name] += len(block.rows.array)
                self._options.report_progress(sum(self.row_counts.values()))
                del block  # or it would stay in memory while the next block is read
        self.skipped_rows.valid_count = sum(self.row_counts.values())

    def _get_split(self, block: RowBlock) -> str:
        return block.split or self._options.split or DEFAULT_SPLIT

    def _encode_blocks(self, blocks: Iterable[RowBlock]) -> Generator[RowBlock, None, None]:
        for block in blocks:
            self.has_snapshots |= block.has_snapshots
            for encoded_block in self._encoders[self._get_split(block)].encode_block(block):
                self.skipped_rows.valid_count += len(encoded_block.rows.array)
                yield encoded_block
                del encoded_block
            del block


def stage_source(
    create_area: Callable[[str], StagingArea], source: BlockInput, plan: WritePlan, options: WriteOptions
) -> Staging:
    stored_fields = [field for name, field in plan.kept_fields.items() if name in plan.names]
    reference = find_reference([*stored_fields, *plan.kept_fields.values()])
    check_encodings(source.encodings, reference, options.declaration.field)
    stored_types, declared_types = get_text_column_types(reference), get_text_column_types(options.declaration.field)
    column_types, stored_columns = stored_types | declared_types, frozenset(stored_types.keys() - declared_types.keys())
    is_images = source.metadata.get("format") == "images"
    resize = options.read_options.resize
    if is_images and resize is not None and not resize.mask_paths:  # the field holds images even if all are corrupt
        resize = dataclasses.replace(resize, image_paths=resize.image_paths or [("image",)])
    while True:
        staging = Staging(create_area, plan, options)
        try:
            read_options = dataclasses.replace(
                options.read_options,
                column_types=column_types,
                stored_columns=stored_columns,
                class_names=plan.image_class_names,
                resize=resize,
            )
            staging.stage_blocks(source, read_options)
            return staging
        except ColumnTypesChanged as change:
            column_types = column_types | dict(change.column_types)
            for staged_split in staging.splits.values():
                staged_split.discard_files()


def add_rank_field(schema: SplitSchema, rank: int, source_field: Field, has_snapshots: bool) -> None:
    """Widen `schema` for the rows of another rank, as if they followed those of the lower ranks in one source."""
    if source_field != UNKNOWN_FIELD:
        try:
            schema.fit_chunk(Chunk(source_field, pa.nulls(0, get_arrow_type(source_field))), not has_snapshots)
        except TreeValidationError as error:
            error.add_note("each rank infers types from its own rows; to convert a field, declare its type in schema")
            raise_with_path(error, f"rank {rank}: sample")


def resolve_fields(schemas: dict[str, SplitSchema], declaration: Declaration) -> dict[str, Field]:
    fields = {name: schema.field for name, schema in schemas.items()}
    known_keys = {key for field in fields.values() if isinstance(field, RecordField) for key in field.fields}
    new_fields = {
        name: declaration.complete_field(schema.field, known_keys)
        for name, schema in schemas.items()
        if not schema.is_append
    }
    return fields | (align_new_splits(new_fields) if len(new_fields) > 1 else new_fields)
