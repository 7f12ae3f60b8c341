"""The planner's time and memory for 100 TB on 1,024 ranks, and the bytes that a cold local store reads from disk."""

import itertools
import json
import time
import tracemalloc

import psutil

import feedline as fl
from benchmarks import remote
from benchmarks.remote_order import IndexSource
from feedline.sampling.blocks import Blocks

TOTAL_BYTES, BLOCK_BYTES = 100 * 10**12, 8 << 20


def measure_first_batch(source, world_size, state=None):
    """Return the seconds to the first batch, the planner's peak megabytes, and the state after 1,000 more steps."""

    def read_first_batch():
        loader = fl.DataLoader(source, remote.BATCH_SIZE, fl.BlockShuffle(), shard=(world_size // 2, world_size))
        if state is not None:
            loader.load_state_dict(state)
        next(batches := iter(loader))
        return loader, batches

    started = time.perf_counter()
    loader, batches = read_first_batch()
    seconds = time.perf_counter() - started
    remote.consume_batches(itertools.islice(batches, 1000))
    tracemalloc.start()
    read_first_batch()
    peak_megabytes = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    return seconds, peak_megabytes, loader.state_dict()


def measure_read_ratio(directory, shuffle, batch_count):
    remote.evict_pages(directory)
    first_count = psutil.Process().io_counters().read_bytes
    remote.read_local_batches(directory, shuffle, batch_count)
    byte_count = psutil.Process().io_counters().read_bytes - first_count
    return byte_count / (batch_count * remote.BATCH_SIZE * remote.ROW_BYTES)


def measure_table():
    blocks = Blocks.create_uniform(TOTAL_BYTES // remote.ROW_BYTES, BLOCK_BYTES // remote.ROW_BYTES, remote.ROW_BYTES)
    rows, state = [["Measurement", "Result"]], None
    for title, world_size in {"an epoch on 1,024 ranks": 1024, "its resume on 768 ranks": 768}.items():
        seconds, megabytes, state = measure_first_batch(IndexSource(blocks), world_size, state)
        result = f"{seconds:.1f} s, {megabytes:.0f} MB at the peak, a state of {len(json.dumps(state))} bytes"
        rows.append([f"100 TB in {len(blocks):,} blocks, planning {title}", result])
    path = remote.ENVIRONMENT.write_dataset("feedline", remote.LARGE_ROW_COUNT)
    batch_count = remote.LARGE_ROW_COUNT // remote.BATCH_SIZE
    cases = {
        "first 1/16 of a full shuffle": (True, batch_count // 16),
        "BlockShuffle": (fl.BlockShuffle(), batch_count),
    }
    for title, arguments in cases.items():
        ratio = measure_read_ratio(path, *arguments)
        rows.append([f"Cold local store, {title}: bytes read for each byte delivered", f"{ratio:.2f}"])
    return rows
