"""Plan the reads of a Parquet file, so that each record batch is large enough to be fast, but bounded."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from feedline.storage import blocks
from feedline.storage.readers.columnar import contains_type

# Without a buffer, PyArrow reads the entire column chunk at once.
_STREAM_BUFFER_BYTES = 64 << 10
# For BYTE_ARRAY, this is the offset. Decoding holds a byte for each BOOLEAN.
_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 12, "BYTE_ARRAY": 4}
# The definition and repetition levels that decoding holds for each value in a list.
_LEVEL_BYTES = 4
# The batch size with which leading nulls and empty lists are skipped.
_NULL_SCAN_ROWS = 1024


def open_parquet(path: Path | IO[bytes], **options: Any) -> Any:
    return pq.ParquetFile(
        path, buffer_size=_STREAM_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True, **options
    )


@dataclasses.dataclass(frozen=True)
class ParquetRead:
    """Either consecutive row groups that fit in one batch, or one row group that needs several."""

    row_groups: list[int]
    row_count: int
    batch_rows: int
    byte_count: int


def plan_reads(path: Path, metadata: Any) -> Iterator[ParquetRead]:
    # PyArrow cannot read a nested dictionary column from several row groups at once.
    nested_types = [field.type for field in metadata.schema.to_arrow_schema() if field.type.num_fields]
    can_merge = not any(contains_type(nested_type, pa.types.is_dictionary) for nested_type in nested_types)
    row_groups: list[int] = []
    total_rows = total_bytes = 0
    for index, row_count, byte_count in _estimate_row_groups(path, metadata):
        if row_groups and (total_bytes + byte_count > blocks.BLOCK_BYTES or not can_merge):
            yield ParquetRead(row_groups, total_rows, total_rows, total_bytes)
            row_groups, total_rows, total_bytes = [], 0, 0
        if byte_count > blocks.BLOCK_BYTES:
            batch_count = -(-byte_count // blocks.BLOCK_BYTES)
            yield ParquetRead([index], row_count, -(-row_count // batch_count), byte_count)
        else:
            row_groups.append(index)
            total_rows, total_bytes = total_rows + row_count, total_bytes + byte_count
    if row_groups:
        yield ParquetRead(row_groups, total_rows, total_rows, total_bytes)


def _estimate_row_groups(path: Path, metadata: Any) -> Iterator[tuple[int, int, int]]:
    """Yield the index, row count and decoded size of each row group that has rows."""
    fixed_row_bytes = 0
    variable_columns: dict[int, tuple[int, bool]] = {}
    for index, column in enumerate(metadata.schema):
        value_bytes, is_binary = (
            _VALUE_BYTES.get(column.physical_type, column.length),
            column.physical_type == "BYTE_ARRAY",
        )
        if column.max_repetition_level or is_binary:
            variable_columns[index] = value_bytes + _LEVEL_BYTES * bool(column.max_repetition_level), is_binary
        else:
            fixed_row_bytes += value_bytes
    binary_columns = [index for index, (_, is_binary) in variable_columns.items() if is_binary]
    with open_parquet(path, metadata=metadata, read_dictionary=binary_columns) as dictionary_file:
        for group_index in range(metadata.num_row_groups):
            row_group = metadata.row_group(group_index)
            if not row_group.num_rows:
                continue
            byte_count = fixed_row_bytes * row_group.num_rows
            for index, (value_bytes, is_binary) in variable_columns.items():
                chunk = row_group.column(index)
                byte_count += chunk.num_values * value_bytes
                if is_binary:
                    byte_count += _estimate_binary_bytes(dictionary_file, group_index, index, chunk)
            yield group_index, row_group.num_rows, byte_count


def _estimate_binary_bytes(dictionary_file: Any, group_index: int, column_index: int, chunk: Any) -> int:
    """The metadata has only the encoded size, and a few bytes of dictionary indices may decode to gigabytes."""
    max_value_bytes = 0
    if any(encoding.endswith("DICTIONARY") for encoding in chunk.encodings):
        max_value_bytes = chunk.total_uncompressed_size
        if max_value_bytes * chunk.num_values > blocks.BLOCK_BYTES // 16:
            max_value_bytes = _read_max_value_bytes(dictionary_file, group_index, column_index)
    return int(max(chunk.total_uncompressed_size, max_value_bytes * chunk.num_values))


def _read_max_value_bytes(dictionary_file: Any, group_index: int, column_index: int) -> int:
    """Return the length of the longest value in a column chunk's dictionary, which any batch with a value includes."""
    import pyarrow.compute as pc

    for batch in dictionary_file.reader.iter_batches(1, [group_index], [column_index], use_threads=False):
        array = get_leaf_array(batch.column(0))
        # PyArrow does not read every type as a dictionary, such as decimals.
        if not isinstance(array, pa.DictionaryArray):
            break
        if len(array.dictionary):
            return int(pc.max(pc.binary_length(array.dictionary)).as_py())
        dictionary_file.reader.set_batch_size(_NULL_SCAN_ROWS)
    return 0


def get_leaf_array(array: Any) -> Any:
    """Return the values of a nested array that was read from one Parquet column."""
    if isinstance(array, pa.ExtensionArray):
        return get_leaf_array(array.storage)
    if not array.type.num_fields:
        return array
    return get_leaf_array(array.field(0) if isinstance(array, pa.StructArray) else array.values)
