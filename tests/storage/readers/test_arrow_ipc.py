import struct
from pathlib import Path

import pyarrow as pa
import pytest

import feedline as fl
from feedline.storage import blocks
from tests.storage.readers.file_helpers import (
    get_error,
    read_blocks,
    read_rows,
    working_directory,  # noqa: F401
)


def write_batches(batches, new_writer=pa.ipc.new_stream):
    """Write a.arrow, and return the offset of the end of each batch."""
    offsets = []
    with pa.OSFile("a.arrow", "wb") as file, new_writer(file, batches[0].schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
            offsets.append(file.tell())
    return offsets


@pytest.mark.parametrize("new_writer", [pa.ipc.new_stream, pa.ipc.new_file])
def test_small_batches_are_merged_with_their_metadata(new_writer):
    write_batches([pa.record_batch({"x": [index]}, metadata={"k": "v"}) for index in range(100)], new_writer)
    (block,) = read_blocks("a.arrow")
    assert block.rows["x"].to_pylist() == list(range(100)) and block.rows.schema.metadata == {b"k": b"v"}


TEXTS = ["a"] * 100 + [f"{index:01000}" for index in range(100)]


@pytest.mark.parametrize(
    "column",
    [
        pa.array(TEXTS),
        pa.array(TEXTS, pa.string_view()),
        pa.concat_arrays([pa.array(["x" * 1000], pa.string_view())] * 200),
        pa.array(["x" * 1000] * 200).dictionary_encode(),
        pa.ListArray.from_arrays(range(201), pa.array(["x" * 1000] * 200).dictionary_encode()),
        pa.array([[text] for text in TEXTS], pa.list_view(pa.string())),
    ],
    ids=lambda column: str(column.type),
)
def test_large_batch_is_split_by_decoded_size(monkeypatch, column):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 10_000)
    write_batches([pa.record_batch({"x": column})])
    values_by_block = [block.rows["x"].to_pylist() for block in read_blocks("a.arrow")]
    assert [value for values in values_by_block for value in values] == column.to_pylist()
    assert max(len(str(values)) for values in values_by_block) < 25_000 and len(values_by_block) < 40


def test_dictionaries_that_cannot_be_unified_stay_in_separate_blocks():
    indices = pa.array(range(100), pa.int8())
    columns = [pa.DictionaryArray.from_arrays(indices, [f"{prefix}{n}" for n in range(100)]) for prefix in "ab"]
    write_batches([pa.record_batch({"x": column}) for column in columns])
    assert [row["x"] for row in read_rows("a.arrow")] == columns[0].to_pylist() + columns[1].to_pylist()


def test_stream_truncated_at_any_offset_is_rejected():
    write_batches([pa.record_batch({"x": pa.array([text]).dictionary_encode()}) for text in "ab"])
    data = Path("a.arrow").read_bytes()
    for size in range(0, len(data), 4):
        Path(f"{size}.arrow").write_bytes(data[:size])
        assert get_error(f"{size}.arrow").startswith(f"{size}.arrow")


def test_missing_end_marker_and_concatenated_streams_are_named():
    offsets = write_batches([pa.record_batch({"x": [1, 2]})] * 2)
    data = Path("a.arrow").read_bytes()
    Path("cut.arrow").write_bytes(data[: offsets[0]])
    Path("twice.arrow").write_bytes(data * 2)
    assert "cut.arrow, from row 2: the Arrow stream has no end-of-stream marker" in get_error("cut.arrow")
    assert f"{len(data)} bytes follow the end" in get_error("twice.arrow")


@pytest.mark.parametrize(
    ("valid", "invalid", "reason"),
    [(b"marker", b"mark\xffr", "UTF8"), (struct.pack("<3i", 0, 6, 8), struct.pack("<3i", 0, 1 << 30, 8), "ffset")],
)
def test_invalid_text_and_offsets_are_rejected(valid, invalid, reason):
    write_batches([pa.record_batch({"x": ["marker", "ab"]})], pa.ipc.new_file)
    Path("a.arrow").write_bytes(Path("a.arrow").read_bytes().replace(valid, invalid))
    assert reason in get_error("a.arrow")


def test_pattern_skips_the_files_of_a_nested_store(tmp_path):
    fl.write(tmp_path / "store", [{"x": 1}])
    with pa.ipc.new_file(tmp_path / "a.arrow", pa.schema({"x": pa.int64()})) as writer:
        writer.write_table(pa.table({"x": [2]}))
    with pytest.warns(UserWarning, match="skipped 1"):
        assert list(fl.write(tmp_path / ".copy", tmp_path / "**" / "*.arrow")) == [{"x": 2}]
    assert list(fl.write(tmp_path / ".other", tmp_path / "store" / "*.arrow")) == [{"x": 1}]
