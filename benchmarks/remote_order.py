"""How well each library shuffles data that is sorted by class, and how much of it must be at hand meanwhile.

The data has the geometry of ImageNet-100: 128,000 images of 110 KB, so that a shard of 64 MiB has 610 of them and a
block of 8 MiB has 76. The peers read small rows in shards of that many rows.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch

import feedline as fl
from benchmarks import peers, remote_peers
from feedline.sampling.blocks import Blocks
from feedline.sources.base import BatchSource

ROW_COUNT, CLASS_COUNT, ROW_BYTES, BATCH_SIZE = 128_000, 100, 110_000, 256
SHARD_ROWS, BLOCK_ROWS = (64 << 20) // ROW_BYTES, (8 << 20) // ROW_BYTES
STEP_COUNT = 50


class IndexSource(BatchSource):
    """Each sample is its index. The blocks have the size that the real rows would give them."""

    def __init__(self, blocks):
        self._blocks = blocks

    def __len__(self):
        return self._blocks.sample_count

    def __getitem__(self, index):
        return {"id": index}

    def create_reader(self, spec, allocator):
        return None

    def get_fingerprint(self):
        return ""

    def get_blocks(self):
        return self._blocks


def read_order(loader):
    order = torch.cat([batch["id"] for batch in loader]).numpy()
    assert np.array_equal(np.sort(order), np.arange(ROW_COUNT))
    return order


def read_mosaic_order(directory, **options):
    samples = ({"id": index} for index in range(ROW_COUNT))
    # A row takes 8 bytes and an offset of 4. The header takes about 200.
    remote_peers.write_mosaic(samples, {"id": "int"}, directory, SHARD_ROWS * 12 + 200)
    shard_rows = json.loads((directory / "index.json").read_text())["shards"][0]["samples"]
    assert abs(shard_rows - SHARD_ROWS) < 10, shard_rows
    return read_order(remote_peers.create_mosaic_loader(None, directory, BATCH_SIZE, **options)), shard_rows


def read_litdata_order(directory):
    peers.write_litdata(({"id": index} for index in range(ROW_COUNT)), directory, chunk_size=SHARD_ROWS)
    return read_order(remote_peers.create_litdata_loader(str(directory), None, BATCH_SIZE)), SHARD_ROWS


def count_classes(order, sample_count):
    labels = order[: ROW_COUNT // sample_count * sample_count] * CLASS_COUNT // ROW_COUNT
    return np.mean([len(np.unique(group)) for group in labels.reshape(-1, sample_count)])


def measure_working_set(order, shard_rows):
    """Return the most bytes in shards of which some rows have been read and some have not."""
    shards = order // shard_rows
    changes = np.zeros(ROW_COUNT + 1, np.int64)
    changes[np.unique(shards, return_index=True)[1]] += 1
    changes[ROW_COUNT - np.unique(shards[::-1], return_index=True)[1]] -= 1
    return changes.cumsum().max() * shard_rows * ROW_BYTES


def measure_table():
    source = IndexSource(Blocks.create_uniform(ROW_COUNT, BLOCK_ROWS, ROW_BYTES))
    shuffles = {
        "Full shuffle": True,
        "`BlockShuffle()`, 512 MiB": fl.BlockShuffle(),
        "`BlockShuffle(2 << 30)`": fl.BlockShuffle(2 << 30),
    }
    orders = {
        name: (read_order(fl.DataLoader(source, BATCH_SIZE, shuffle, seed=0)), BLOCK_ROWS)
        for name, shuffle in shuffles.items()
    }
    with tempfile.TemporaryDirectory() as directory:
        orders["Mosaic streaming, defaults"] = read_mosaic_order(Path(directory, "mosaic"))
        block_size = (512 << 20) // ROW_BYTES
        orders["Mosaic streaming, `shuffle_block_size` of 512 MiB"] = read_mosaic_order(
            Path(directory, "mosaic-small"), shuffle_block_size=block_size
        )
        orders["LitData, defaults"] = read_litdata_order(Path(directory, "litdata"))
    rows = [["Order", f"Classes in a batch of {BATCH_SIZE}", f"Classes in {STEP_COUNT} batches", "Working set"]]
    for name, (order, shard_rows) in orders.items():
        counts = [f"{count_classes(order, BATCH_SIZE * step_count):.1f}" for step_count in (1, STEP_COUNT)]
        rows.append([name, *counts, f"{measure_working_set(order, shard_rows) / 1e9:.2f} GB"])
    return rows
