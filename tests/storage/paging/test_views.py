"""Every operation gives the same batches whether a store is mapped at once or loaded by block."""

import io
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import feedline as fl
from feedline.storage import splits
from feedline.storage.paging import block_tables
from feedline.storage.source import SplitSource
from tests.storage.paging.helpers import ROW_COUNT, create_columns, measure_cache_bytes, write_small_blocks
from tests.support.helpers import assert_same

CACHE_BYTES = 150_000
OTHER_ROWS = fl.open(create_columns(900, 930).cast(create_columns().schema.set(0, pa.field("id", pa.int16()))))
OPERATIONS = {
    "store": lambda store: store,
    "select": lambda store: store.select(["name", "id"]),
    "subset": lambda store: store.subset(np.arange(ROW_COUNT)[::-3]),
    "map": lambda store: store.subset(slice(100, 200)).map(lambda sample: sample["id"]),
    "expression": lambda store: store.filter((pc.field("score") > 100) & (pc.field("id") != 300)),
    "stored scalar": lambda store: store.filter(pc.field("episode") == 3).encode_categories(["episode"]),
    "function": lambda store: store.filter(lambda batch: batch["id"] % 4 == 0),
    "columns": lambda store: store.fill_null(-1).encode_categories(["name"]).stack("x", ["score", "name"]),
    "concat": lambda store: store.subset(slice(50, 150)) + OTHER_ROWS + store.filter(pc.field("episode") > 13),
    "windows": lambda store: fl.windows(store.subset(slice(0, 200)), [-1, 0, 1], episode="episode", boundary="repeat"),
    "anchor steps": lambda store: fl.windows(store.subset(slice(0, 200)), {"id": [0, 1], "payload": 1}),
    "pack": lambda store: fl.pack(store + store.subset(slice(9)), ["tokens"], 16, labels_from="tokens"),
    "chunk": lambda store: fl.chunk(store, "tokens", 32, eos=0),
    "mix": lambda store: fl.mix([store.subset(slice(99)), OTHER_ROWS], [2, 1]),
    "device": lambda store: store.subset(slice(200, 400)).fill_null(0).to("cpu"),
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("store")
    for start in range(0, ROW_COUNT, 200):
        write_small_blocks(directory, create_columns(start, start + 200), mode="append")
    return directory


@pytest.fixture(scope="module")
def compressed_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("compressed")
    for start, compression in (0, "zstd"), (200, None), (400, "zstd"):
        write_small_blocks(directory, create_columns(start, start + 200), mode="append", compression=compression)
    return directory


@pytest.fixture(autouse=True)
def forbid_whole_tables(monkeypatch):
    monkeypatch.delattr(SplitSource, "_load_whole_table")


def assert_same_batches(actual, expected):
    """The order of an epoch is the sampler's, since `shuffle=True` may depend on where the data is."""
    assert len(actual) == len(expected)
    order = np.concatenate([np.arange(len(expected))[:150], np.random.default_rng(0).integers(len(expected), size=24)])
    assert_same(*(list(fl.DataLoader(each, 12, sampler=order.tolist())) for each in (actual, expected)))
    assert_same(actual[len(actual) - 1], expected[len(actual) - 1])


@pytest.mark.parametrize("name", OPERATIONS)
def test_view_of_compressed_store_stays_within_a_small_cache(directory, compressed_directory, tmp_path, name):
    store = fl.open(compressed_directory, cache_dir=tmp_path, cache_bytes=CACHE_BYTES)
    assert not store.source.is_mapped and store.source.block_bytes.sum() > 4 * CACHE_BYTES
    view, expected = OPERATIONS[name](store), OPERATIONS[name](fl.open(directory))
    assert_same_batches(view if name == "map" else pickle.loads(pickle.dumps(view)), expected)
    assert 0 < measure_cache_bytes(tmp_path) <= CACHE_BYTES


@pytest.mark.parametrize("name", ["store", "concat", "pack"])
def test_view_of_store_with_too_many_files(directory, monkeypatch, name):
    expected = OPERATIONS[name](fl.open(directory))
    monkeypatch.setattr(splits, "MAX_MAPPED_FILES", 2)
    monkeypatch.setattr(block_tables, "MAX_RETAINED_BLOCKS", 6)
    store = fl.open(directory)
    assert not store.source.is_mapped
    assert_same_batches(OPERATIONS[name](store), expected)


@settings(max_examples=15)
@given(st.lists(st.lists(st.integers(0, ROW_COUNT - 1), max_size=8), max_size=6), st.sampled_from([80_000, 10**7]))
def test_any_sequence_of_reads(directory, compressed_directory, tmp_path_factory, reads, cache_bytes):
    store = fl.open(compressed_directory, cache_dir=tmp_path_factory.mktemp("cache"), cache_bytes=cache_bytes)
    expected = fl.open(directory)
    for indices in reads:
        assert_same(store[indices], expected[indices])


def test_write_copies_a_store_larger_than_the_cache(directory, compressed_directory, tmp_path):
    store = fl.open(compressed_directory, cache_dir=tmp_path, cache_bytes=CACHE_BYTES)
    for index, rows in enumerate([slice(None), np.arange(ROW_COUNT)[::-17]]):
        assert_same(fl.write(tmp_path / str(index), store.subset(rows))[:], fl.open(directory)[rows])


def test_images_are_decoded_from_blocks(tmp_path):
    def encode_image(value):
        Image.new("RGB", (8, 8), (value, 0, 0)).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    write_small_blocks(tmp_path, {"image": list(map(encode_image, range(40)))}, block_bytes=500, compression="zstd")
    batches = fl.DataLoader(fl.open(tmp_path).decode_images("image", size=8), 16)
    assert torch.cat([batch["image"][:, 0, 0, 0] for batch in batches]).tolist() == list(range(40))


def test_paused_iteration_gives_its_blocks_to_another(compressed_directory, tmp_path):
    store = fl.open(compressed_directory, cache_dir=tmp_path, cache_bytes=80_000)
    iterators = [iter(fl.DataLoader(store.subset(slice(start, start + 60)), 6)) for start in (0, 250, 500)]
    ids = np.array([[batch["id"].tolist() for batch in batches] for batches in zip(*iterators)])
    assert ids.transpose(1, 0, 2).reshape(3, -1).tolist() == [list(range(row, row + 60)) for row in (0, 250, 500)]


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_snapshot_is_readable_after_compaction(tmp_path, monkeypatch, compression):
    monkeypatch.setattr(splits, "MAX_MAPPED_FILES", 2)
    for start in range(0, 90, 30):
        store = fl.write(tmp_path, create_columns(start, start + 30), mode="append", compression=compression)
    assert store[0]["id"] == 0
    fl.write(tmp_path, create_columns(90, 100), mode="append", compression=compression).compact()
    assert len(list(tmp_path.glob("*.arrow"))) == 1
    assert store[:]["id"].tolist() == list(range(90))
    assert store.get_lengths(("tokens",)).tolist() == [1 + index % 9 for index in range(90)]
