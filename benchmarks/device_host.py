"""The host's cost of the path to a device. The meta device takes all of that path but the copies and the kernels."""

import functools

import numpy as np

import feedline as fl
from benchmarks.harness import Benchmark, Case
from benchmarks.workloads import ColumnDataset, consume_batches

ROW_COUNT = 100_000


def create_digits(row_count=ROW_COUNT):
    rng = np.random.default_rng(0)
    return {"image": rng.integers(0, 256, (row_count, 28, 28), np.uint8), "label": rng.integers(0, 10, row_count)}


def create_features(row_count=ROW_COUNT):
    rng = np.random.default_rng(0)
    return {f"field{index}": rng.random((row_count, 1 + index), np.float32) for index in range(12)}


def create_tokens(row_count=ROW_COUNT):
    lengths = np.random.default_rng(0).integers(16, 512, row_count)
    tokens = np.split(np.arange(lengths.sum(), dtype=np.int32), lengths.cumsum()[:-1])
    return {"tokens": tokens, "label": lengths % 2}


def prepare_epoch(context, create_columns, create_dataset, options):
    create_loader = functools.partial(fl.DataLoader, create_dataset(create_columns()), shuffle=True, seed=0, **options)
    loaders = context.select_contenders({"feedline": create_loader(device="meta"), "no device": create_loader()})
    shapes = [[fl.tree_map(lambda leaf: leaf.shape, batch) for batch in loader] for loader in loaders.values()]
    assert shapes[0] == shapes[-1]
    contenders = {name: functools.partial(consume_batches, loader) for name, loader in loaders.items()}
    return Benchmark(contenders, {"no device": 1 / 1.5}, len(shapes[0]), "batches")


def generate_cases():
    yield Case("Store, 28x28 uint8, batch 128", prepare_epoch, create_digits, fl.open, {"batch_size": 128})
    yield Case("Store, 12 float fields, batch 32", prepare_epoch, create_features, fl.open, {"batch_size": 32})
    yield Case("Store, padded tokens, batch 32", prepare_epoch, create_tokens, fl.open, {"batch_size": 32, "pad": 0})
    yield Case("Python Dataset, 28x28 uint8, batch 64", prepare_epoch, create_digits, ColumnDataset, {"batch_size": 64})
