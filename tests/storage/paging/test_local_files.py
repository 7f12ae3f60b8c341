import os
import resource
import shutil

import numpy as np
import pyarrow.compute as pc
import pytest

import feedline as fl
from feedline.storage.block_index import BlockIndex
from feedline.storage.paging import block_map
from tests.storage.paging.helpers import (
    ROW_COUNT,
    create_columns,
    find_payload,
    flip_bit,
    read_epoch_ids,
    write_small_blocks,
)
from tests.support.helpers import assert_same

READS = {
    "sample": lambda store, path: store[300],
    "batch": lambda store, path: store[[1, 300]],
    "epoch": lambda store, path: read_epoch_ids(store, shuffle=True),
    "computed": lambda store, path: (store + store).fill_null(0)[ROW_COUNT + 300],
    "windows": lambda store, path: fl.windows(store, [0, 1])[299],
    "chunk": lambda store, path: fl.chunk(store, "payload", 256)[300],
    "write": lambda store, path: fl.write(path, store),
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_small_blocks(tmp_path_factory.mktemp("store"), create_columns()).source.directory


@pytest.fixture(params=["small", "large"])
def store_size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(block_map, "_SMALL_TABLE_BYTES", 0)


@pytest.mark.parametrize("name", READS)
def test_flipped_bit_is_found_on_first_read(directory, tmp_path, store_size, name):
    shutil.copytree(directory, copy := tmp_path / "copy")
    flip_bit(*find_payload(copy, 300))
    assert fl.open(copy)[0]["id"] == 0
    with pytest.raises(ValueError, match=rf"{copy}/.*\.arrow is corrupt: the checksum of block"):
        READS[name](fl.open(copy), tmp_path / "output")


@pytest.mark.parametrize("trial_count", [30, pytest.param(600, marks=pytest.mark.slow)])
def test_no_flipped_bit_changes_a_value(tmp_path, trial_count):
    columns = create_columns(0, 12).drop_columns("payload")
    expected = fl.write(tmp_path, columns).filter(pc.field("id") > 1)[:]
    (path,) = tmp_path.glob("*.arrow")
    for offset in np.random.default_rng(0).integers(path.stat().st_size, size=trial_count).tolist():
        flip_bit(path, offset)
        try:
            actual = fl.open(tmp_path).filter(pc.field("id") > 1)[:]
        except ValueError as error:
            assert path.name in str(error)
        else:
            assert_same(actual, expected)
        flip_bit(path, offset)


def test_workers_and_later_epochs_do_not_verify_again(directory, tmp_path, store_size, monkeypatch):
    verify_block, log_path = BlockIndex.verify_block, tmp_path / "log"

    def log_verification(index, block_index, data):
        with log_path.open("a") as file:
            file.write(f"{block_index}\n")
        verify_block(index, block_index, data)

    monkeypatch.setattr(BlockIndex, "verify_block", log_verification)
    store = fl.open(directory)
    for worker_count in 1, 1, 0:
        read_epoch_ids(store, 150, shuffle=True, num_workers=worker_count)
    assert sorted(map(int, log_path.read_text().split())) == list(range(len(store.source.block_bytes)))


@pytest.mark.slow
def test_spawned_workers_record_what_they_verified(directory, monkeypatch):
    store = fl.open(directory)
    read_epoch_ids(store, num_workers=1, multiprocessing_context="spawn")
    monkeypatch.delattr(BlockIndex, "verify_block")
    assert len(read_epoch_ids(store)) == ROW_COUNT


def count_input_bytes():
    return 512 * resource.getrusage(resource.RUSAGE_SELF).ru_inblock


@pytest.mark.slow
@pytest.mark.parametrize("is_ragged", [False, True])
def test_cold_shuffle_reads_few_bytes_beyond_its_rows(tmp_path, is_ragged):
    rows = [np.full(1024 - is_ragged * (index % 2), index, np.int32) for index in range(60_000)]
    fl.write(tmp_path, {"payload": rows})
    for path in tmp_path.glob("*.arrow"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start_bytes = count_input_bytes()
    for _ in zip(range(20), fl.DataLoader(fl.open(tmp_path), 256, shuffle=True)):
        pass
    if count_input_bytes() == start_bytes:
        pytest.skip("the temporary directory is not on a disk")
    assert count_input_bytes() - start_bytes < 3 * 20 * 256 * 4096
