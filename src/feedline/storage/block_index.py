"""The block index of a data file: the byte range and checksum of each record batch, and of the stored row lengths."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from feedline.storage.file_list import CorruptDataError, DataFile, ReadBytes, decode_block_rows, read_verified_range
from feedline.storage.layout import from_record_batch, get_file_schema
from feedline.storage.schema import Field
from feedline.tree.dtype_names import Array

_VERIFY_RANGE_BYTES = 16 << 20
_MAX_REPORTED_BLOCKS = 5
_ALIGNMENT = 8


class Block(NamedTuple):
    offset: int
    bytes: int
    xxh3_128: str
    rows: int
    decoded_bytes: int


def decode_message(data: Any, field: Field) -> Any:
    """Return the chunk in one Arrow IPC message. It shares the memory of `data` unless that is compressed."""
    batch = pa.ipc.read_record_batch(pa.py_buffer(data), get_file_schema(field))
    batch.validate()
    return from_record_batch(batch, field)


@dataclasses.dataclass(frozen=True)
class BlockIndex:
    file: DataFile
    blocks: tuple[Block, ...]
    # The dtype, offset, size and checksum of the lengths of each column that has them.
    lengths: dict[tuple[str, ...], tuple[str, int, int, str]]

    def describe_block(self, block_index: int) -> str:
        block, first_row = self.blocks[block_index], sum(block.rows for block in self.blocks[:block_index])
        return (
            f"block {block_index} (rows {first_row} to {first_row + block.rows - 1} of the file, "
            f"bytes {block.offset} to {block.offset + block.bytes - 1})"
        )

    def verify_block(self, block_index: int, data: Any) -> None:
        if xxhash.xxh3_128_hexdigest(data) != self.blocks[block_index].xxh3_128:
            description = self.describe_block(block_index)
            raise CorruptDataError(f"{self.file.name} is corrupt: the checksum of {description} does not match")

    def read_block(self, read_bytes: ReadBytes, block_index: int) -> Any:
        """Return the verified bytes of a block."""
        offset, byte_count, checksum = self.blocks[block_index][:3]
        description = self.describe_block(block_index)
        return read_verified_range(read_bytes, self.file.name, offset, byte_count, checksum, description)

    def decode_block(self, block_index: int, data: Any, field: Field) -> list[Any]:
        """Return the chunks in the verified `data`: one, unless the file has no index."""
        try:
            chunks = [decode_message(data, field)] if self.file.is_indexed else _decode_file(data, field)
            expected_rows, actual_rows = self.blocks[block_index].rows, sum(map(len, chunks))
            if actual_rows != expected_rows:
                raise ValueError(f"expected {expected_rows} rows in block {block_index}, found {actual_rows}")
        except (ValueError, OSError, pa.ArrowException) as error:
            message = f"{self.file.name} does not match the schema and row count in the manifest: {error}"
            raise ValueError(message) from None
        return chunks

    def read_lengths(self, read_bytes: ReadBytes, path: Sequence[str]) -> Array | None:
        """Return the size of the first axis of each row of a column, or its value if it is a scalar, if stored."""
        if (entry := self.lengths.get(tuple(path))) is None:
            return None
        data = read_verified_range(read_bytes, self.file.name, *entry[1:], f"the lengths of {list(path)}")
        lengths = np.frombuffer(data, np.dtype(entry[0]), self.file.rows)
        return lengths.astype(np.float64 if lengths.dtype.kind == "f" else np.int64)


def _decode_file(data: Any, field: Field) -> list[Any]:
    reader = pa.ipc.open_file(pa.py_buffer(data))
    if not reader.schema.equals(get_file_schema(field)):
        raise ValueError("the Arrow schema differs")
    batches = [reader.get_batch(index) for index in range(reader.num_record_batches)]
    for batch in batches:
        batch.validate()
    return [from_record_batch(batch, field) for batch in batches if len(batch)]


def read_block_index(read_bytes: ReadBytes, file: DataFile) -> BlockIndex:
    if file.index is None:
        blocks = (Block(0, file.bytes, file.xxh3_128, file.rows, file.bytes),)
        return BlockIndex(file, blocks if file.rows else (), {})
    data = json.loads(bytes(read_verified_range(read_bytes, file.name, *file.index, "its block index")))
    index = BlockIndex(
        file,
        tuple(Block(*entry) for entry in data["blocks"]),
        {tuple(path): (dtype, offset, size, checksum) for path, dtype, offset, size, checksum in data["lengths"]},
    )
    if [block.rows for block in index.blocks] != decode_block_rows(file.block_rows, file.rows).tolist():
        raise CorruptDataError(f"{file.name} has a block index that does not match its block_rows in the manifest")
    return index


def serialize_index(
    offset: int, blocks: Sequence[Block], lengths: Mapping[tuple[str, ...], Array]
) -> tuple[list[Any], tuple[int, int, str]]:
    """Return the buffers to write at `offset`, and the value of `DataFile.index`."""
    buffers: list[Any] = []

    def append_section(data: Any) -> tuple[int, int, str]:
        section_offset = offset + sum(map(len, buffers))
        buffers.extend([data, bytes(-len(data) % _ALIGNMENT)])
        return section_offset, len(data), xxhash.xxh3_128_hexdigest(data)

    entries = [(path, array.dtype.name, *append_section(array.view(np.uint8))) for path, array in lengths.items()]
    content = json.dumps({"blocks": blocks, "lengths": entries}, separators=(",", ":")).encode()
    return buffers, append_section(content)


def read_chunks(read_bytes: ReadBytes, file: DataFile, field: Field) -> Iterator[Any]:
    """Yield the verified chunks of `file`, reading one block at a time."""
    index = read_block_index(read_bytes, file)
    for block_index in range(len(index.blocks)):
        yield from index.decode_block(block_index, index.read_block(read_bytes, block_index), field)


def verify_file(read_bytes: ReadBytes, file: DataFile) -> None:
    """Read all of `file`, and raise a `CorruptDataError` that names its corrupt blocks."""
    index, hasher, offset = read_block_index(read_bytes, file), xxhash.xxh3_128(), 0
    corrupt_blocks = []

    def hash_range(start: int, stop: int) -> None:
        for range_start in range(start, stop, _VERIFY_RANGE_BYTES):
            hasher.update(read_bytes(file.name, range_start, min(stop - range_start, _VERIFY_RANGE_BYTES)))

    for block_index, block in enumerate(index.blocks if file.is_indexed else ()):
        hash_range(offset, block.offset)
        offset = block.offset + block.bytes
        try:
            index.read_block(read_bytes, block_index)
        except CorruptDataError:
            corrupt_blocks.append(block_index)
    hash_range(offset, file.bytes)
    if corrupt_blocks:
        names = ", ".join(map(index.describe_block, corrupt_blocks[:_MAX_REPORTED_BLOCKS]))
        if len(corrupt_blocks) > _MAX_REPORTED_BLOCKS:
            names += f" and {len(corrupt_blocks) - _MAX_REPORTED_BLOCKS} more blocks"
        raise CorruptDataError(f"{file.name} is corrupt: the checksum of {names} does not match")
    if hasher.hexdigest() != file.xxh3_128:
        detail = ", although its blocks are intact" if file.is_indexed else ""
        raise CorruptDataError(f"{file.name} is corrupt: its checksum does not match the manifest{detail}")
