"""Blocks, their checksums and the stored lengths, read by byte range and compared with a plain Arrow reader."""

import itertools
import json
import re
import shutil
from pathlib import Path

import numpy as np
import polars
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline.storage import blocks, transaction
from feedline.storage.block_index import read_block_index, read_chunks, verify_file
from feedline.storage.chunks import encode_samples
from feedline.storage.compact import compact_store
from feedline.storage.file_list import CorruptDataError, LocalReader
from feedline.storage.manifest import Manifest, SplitEntry
from feedline.storage.staged_split import StagedSplit, validate_compression
from tests.storage.helpers import create_multi_field_sample

pytestmark = pytest.mark.usefixtures("skip_fsync")
FIXTURE_DIRECTORY = Path(__file__).parents[1] / "formats"


def write_chunks(directory, sample_groups, compression=None):
    """Append one chunk for each group, however large, and return the split's entry."""
    chunks = list(map(encode_samples, sample_groups))
    with transaction.open_transaction(directory) as writer:
        split, field = StagedSplit(writer, compression), chunks[-1].field
        for chunk in chunks:
            split.append_chunk(chunk)
        entry = writer.base_manifest.splits["train"] if writer.base_manifest else SplitEntry(field)
        numbered_files = enumerate(split.finish_files(field), len(entry.files))
        files = [writer.finalize_file(file, "train", number) for number, file in numbered_files]
        return writer.commit_manifest(Manifest({"train": entry.append_files(files, field)})).splits["train"]


def read_rows(directory, entry):
    chunks = (chunk for file in entry.files for chunk in read_chunks(LocalReader(directory), file, entry.field))
    return [row for chunk in chunks for row in chunk.to_pylist()]


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_blocks_equal_the_record_batches_that_pyarrow_and_polars_read(tmp_path, monkeypatch, compression):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 100_000)
    entry = write_chunks(tmp_path, [list(map(create_multi_field_sample, range(20)))], compression)
    (file,), read_bytes = entry.files, LocalReader(tmp_path)
    index, reader = read_block_index(read_bytes, file), pa.ipc.open_file(tmp_path / file.name)
    assert len(index.blocks) == reader.num_record_batches > 3
    for block_index, block in enumerate(index.blocks):
        data = index.read_block(read_bytes, block_index)
        (chunk,) = index.decode_block(block_index, data, entry.field)
        assert chunk.equals(reader.get_batch(block_index).to_struct_array())
        assert block.decoded_bytes == pytest.approx(len(reader.get_batch(block_index).serialize()), abs=64)
        is_zero_copy = 0 < chunk.field("id").buffers()[1].address - data.address < len(data)
        assert is_zero_copy == (compression is None)
    assert np.diff(entry.files.blocks.row_offsets).tolist() == [block.rows for block in index.blocks]
    assert (file.bytes < file.decoded_bytes / 4) == entry.files.is_compressed == bool(compression)
    assert polars.read_ipc(tmp_path / file.name).to_dicts() == reader.read_all().to_pylist()


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.sampled_from([0, 1, 40, 300, 5000]), min_size=1, max_size=40), min_size=1, max_size=4))
def test_block_size_is_bounded_and_lengths_are_stored(tmp_path_factory, length_groups):
    directory = tmp_path_factory.mktemp("store")
    groups = [[{"a": {"b": np.full(length, 7, np.uint8)}} for length in [2, 3, *group]] for group in length_groups]
    lengths = [len(sample["a"]["b"]) for group in groups for sample in group]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "BLOCK_BYTES", 4000)
        patch.setattr(transaction, "FILE_BYTES", 20_000)
        entry = write_chunks(directory, groups)
    read_bytes = LocalReader(directory)
    indexes = [read_block_index(read_bytes, file) for file in entry.files]
    assert all(block.bytes < 2000 + 300 or block.rows == 1 for index in indexes for block in index.blocks)
    assert np.concatenate([index.read_lengths(read_bytes, ("a", "b")) for index in indexes]).tolist() == lengths
    assert read_rows(directory, entry) == [{"a": {"b": [7] * length}} for length in lengths]
    layout = entry.files.blocks
    locations = [(file_index, each) for file_index, index in enumerate(indexes) for each in range(len(index.blocks))]
    assert list(map(layout.locate_block, range(len(layout.estimate_bytes())))) == locations


def test_wide_rows_get_larger_but_bounded_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 10_000)
    entry = write_chunks(tmp_path, [[dict.fromkeys(map(str, range(50)), 1)] * 200])
    assert all(5000 < row_count * 50 * 8 <= 20_000 for row_count in np.diff(entry.files.blocks.row_offsets))


@pytest.mark.parametrize(("payload_bytes", "has_scalars"), [(1, False), (1000, True)])
def test_scalars_are_stored_only_beside_large_rows(tmp_path, payload_bytes, has_scalars):
    samples = [{"seconds": index / 2, "id": -index, "audio": bytes(payload_bytes)} for index in range(3)]
    read_bytes = LocalReader(tmp_path)
    index = read_block_index(read_bytes, write_chunks(tmp_path, [samples]).files[0])
    for name in ("seconds", "id"):
        values = index.read_lengths(read_bytes, [name])
        assert values.tolist() == [sample[name] for sample in samples] if has_scalars else values is None


def test_field_that_becomes_nullable_has_no_lengths(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 100)
    samples = [{"a": {"b": [1] * length}, "c": [1] * length} for length in (1, 2)]
    (file,) = write_chunks(tmp_path, [samples, [*samples, {"a": None, "c": [1]}]]).files
    assert list(read_block_index(LocalReader(tmp_path), file).lengths) == [("c",)]


def test_lengths_in_memory_are_bounded_and_compaction_keeps_such_files(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 100)
    monkeypatch.setattr(transaction, "_MAX_LENGTH_BYTES", 64)
    entry = write_chunks(tmp_path, [[{"a": [1] * (index % 2)} for index in range(200)]])
    assert len(entry.files) > 2 and max(file.rows for file in entry.files) < 100
    assert compact_store(tmp_path).splits["train"] == entry


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_flipped_bit_at_any_offset_is_detected_and_its_block_is_named(tmp_path, monkeypatch, compression):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 100)
    (file,) = write_chunks(tmp_path, [[[1] * 4, [2] * 5]], compression).files
    content, index = (tmp_path / file.name).read_bytes(), read_block_index(LocalReader(tmp_path), file)
    assert len(index.blocks) == 2
    for flipped_offset in range(len(content)):
        data = bytearray(content)
        data[flipped_offset] ^= 1

        def read_bytes(name, offset, byte_count, data=data):
            return data[offset : offset + byte_count]

        with pytest.raises(CorruptDataError) as error_info:
            verify_file(read_bytes, file)
        for block_index, block in enumerate(index.blocks):
            is_corrupt = 0 <= flipped_offset - block.offset < block.bytes
            assert (f"block {block_index} (rows {block_index} to" in str(error_info.value)) == is_corrupt
        if 0 <= flipped_offset - index.lengths[()][1] < 2:
            with pytest.raises(CorruptDataError, match="the lengths"):
                index.read_lengths(read_bytes, ())


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_verify_names_the_path_and_rows_of_a_corrupt_block(tmp_path, monkeypatch, compression):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1000)
    store = fl.write(tmp_path, {"id": np.arange(300)}, compression=compression)
    (file,) = store.source.entry.files
    first_block, block = read_block_index(LocalReader(tmp_path), file).blocks[:2]
    content = bytearray((tmp_path / file.name).read_bytes())
    content[block.offset + block.bytes // 2] ^= 1
    (tmp_path / file.name).write_bytes(content)
    with pytest.raises(ValueError, match=re.escape(f"{tmp_path / file.name} is corrupt")) as error_info:
        store.verify()
    assert f"block 1 (rows {first_block.rows} to {first_block.rows + block.rows - 1} " in str(error_info.value)


def test_corruption_in_transit_is_retried(tmp_path):
    (file,), request_numbers = write_chunks(tmp_path, [[1, 2]]).files, itertools.count()

    def read_bytes(name, offset, byte_count):
        return LocalReader(tmp_path)(name, offset, byte_count) if next(request_numbers) % 2 else bytes(byte_count)

    assert [chunk.to_pylist() for chunk in read_chunks(read_bytes, file, encode_samples([1]).field)] == [[1, 2]]


def test_compaction_keeps_the_compression_of_each_file(tmp_path):
    for value, compression in enumerate(["zstd", "zstd", None, None]):
        write_chunks(tmp_path, [[value]], compression)
    entry = compact_store(tmp_path).splits["train"]
    assert [file.compression for file in entry.files] == ["zstd", None] and read_rows(tmp_path, entry) == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="compression must be \"zstd\" or None, found 'lz4'"):
        validate_compression("lz4")


@pytest.mark.parametrize("version", [1, 2])
def test_compaction_indexes_old_files_and_keeps_fingerprints(tmp_path, version):
    directory = shutil.copytree(FIXTURE_DIRECTORY / f"version-{version}" / "stores" / "dicts", tmp_path / "store")
    fingerprints = [split["content"] for split in json.loads((directory / "manifest.json").read_text())["splits"]]
    old_splits, snapshot = Manifest.read_from(directory).splits, fl.open(directory, split="test")
    expected = [read_rows(directory, entry) for entry in old_splits.values()]
    assert old_splits["train"].files.blocks.row_offsets.tolist() == [0, 4, 6]
    manifest = compact_store(directory)
    assert all(file.is_indexed for entry in manifest.splits.values() for file in entry.files)
    assert [read_rows(directory, entry) for entry in manifest.splits.values()] == expected
    assert [entry.fingerprint for entry in manifest.splits.values()] == fingerprints
    assert [sample["id"] for sample in snapshot] == [6, 7] and compact_store(directory) == manifest
