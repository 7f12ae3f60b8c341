import errno

import numpy as np
import pyarrow as pa
import pytest
import xxhash

from feedline.storage import durable_file


def write_batches(path, batches):
    writer = durable_file.DurableArrowWriter(path, pa.schema({"x": pa.int64()}))
    for batch in batches:
        writer.submit_batches([batch])
    return writer.sync_and_get_checksum(), writer


@pytest.mark.parametrize("row_counts", [[], [0], [1, 511, 0, 70_000, 3]])
def test_bytes_and_checksum_equal_those_of_a_plain_write(tmp_path, monkeypatch, row_counts):
    monkeypatch.setattr(durable_file, "_HASH_WINDOW_BYTES", 100_000)
    batches = [pa.record_batch({"x": np.arange(row_count)}) for row_count in row_counts]
    with pa.ipc.new_file(tmp_path / "expected", pa.schema({"x": pa.int64()})) as writer:
        for batch in batches:
            writer.write_batch(batch)
    expected = (tmp_path / "expected").read_bytes()
    checksum, writer = write_batches(tmp_path / "actual", batches)
    assert (tmp_path / "actual").read_bytes() == expected and writer.byte_count == len(expected)
    for block, batch in zip(writer.blocks, batches, strict=True):
        message = batch.serialize().to_pybytes()
        assert expected[block.offset : block.offset + block.bytes] == message
        assert (block.xxh3_128, block.rows) == (xxhash.xxh3_128_hexdigest(message), len(batch))
    for block in reversed(writer.blocks):
        expected = expected[: block.offset] + expected[block.offset + block.bytes :]
    assert checksum == xxhash.xxh3_128_hexdigest(expected)


@pytest.mark.parametrize("batch_count", [1, 20])
def test_error_of_a_background_sync_is_raised(tmp_path, monkeypatch, batch_count):
    errors = [OSError(errno.EIO, "write-back failed")]

    def fail_once(path):
        if errors:
            raise errors.pop()

    monkeypatch.setattr(durable_file, "_MIN_SYNC_BYTES", 1)
    monkeypatch.setattr(durable_file, "fsync_path", fail_once)
    with pytest.raises(OSError, match="write-back failed"):
        write_batches(tmp_path / "file", [pa.record_batch({"x": [1]})] * batch_count)
