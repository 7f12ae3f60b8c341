"""Feeding a GPU. The suite is empty if CUDA is unavailable, and leaves out a peer that is not installed."""

import functools
import importlib.util

import numpy as np
import torch
from torch import nn

import feedline as fl
from benchmarks import device_host, images, photographs, workloads
from benchmarks.harness import Benchmark, Case, bind_contenders
from benchmarks.workloads import ColumnDataset, consume_batches

WORKER_OPTIONS = {"num_workers": 8, "persistent_workers": True}


def is_installed(name):
    return importlib.util.find_spec(name) is not None


def call_and_synchronize(function):
    function()
    torch.cuda.synchronize()


def create_cuda_benchmark(context, contenders, target_ratios, item_count=None, unit="samples"):
    contenders = bind_contenders(call_and_synchronize, context.select_contenders(contenders))
    return Benchmark(contenders, target_ratios, item_count, unit)


class CopyingLoader:
    """Torch's loader as its documentation advises: workers, pinned memory, and a non-blocking copy of each leaf."""

    def __init__(self, dataset, batch_size, **options):
        options = WORKER_OPTIONS | options
        self._loader = torch.utils.data.DataLoader(dataset, batch_size, shuffle=True, pin_memory=True, **options)

    def __iter__(self):
        for batch in self._loader:
            yield {name: leaf.to("cuda", non_blocking=True) for name, leaf in batch.items()}


def create_checked_contenders(loaders):
    """Return contenders for `loaders`, whose epochs must all have the same total of each field."""

    def compute_totals(loader):
        totals = [[leaf.double().sum() for _, leaf in sorted(batch.items())] for batch in loader]
        return torch.stack(list(map(torch.stack, totals))).sum(0)

    expected, *others = map(compute_totals, loaders.values())
    assert expected.is_cuda and all(torch.allclose(actual, expected) for actual in others)
    return bind_contenders(consume_batches, loaders)


def prepare_small_rows(context, create_columns, batch_size, pad=None):
    columns = create_columns(60_000)
    loader = fl.DataLoader(fl.write(context.directory, fl.open(columns)), batch_size, True, pad=pad, device="cuda")
    collate_fn = None if pad is None else collate_padded
    loaders = {"feedline": loader, "torch": CopyingLoader(ColumnDataset(columns), batch_size, collate_fn=collate_fn)}
    return create_cuda_benchmark(context, create_checked_contenders(loaders), {"torch": 10}, 60_000)


def collate_padded(samples):
    return workloads.collate_padded_tokens(samples) | {"label": torch.tensor([each["label"] for each in samples])}


class IndexingLoader:
    def __init__(self, read_batch, row_count, batch_size):
        self.read_batch, self.row_count, self.batch_size = read_batch, row_count, batch_size

    def __iter__(self):
        return map(self.read_batch, torch.randperm(self.row_count, device="cuda").split(self.batch_size))


def prepare_resident_rows(context, create_columns, batch_size):
    columns, row_count = create_columns(200_000), 200_000
    tensors = {name: torch.from_numpy(column).cuda() for name, column in columns.items()}
    loaders = {
        "feedline": fl.DataLoader(fl.open(columns).to("cuda"), batch_size, shuffle=True),
        "indexing by hand": IndexingLoader(
            lambda indices: {name: tensor[indices] for name, tensor in tensors.items()}, row_count, batch_size
        ),
    }
    if is_installed("tensordict"):
        from tensordict import TensorDict

        loaders["tensordict"] = IndexingLoader(TensorDict(tensors, [row_count]).__getitem__, row_count, batch_size)
    return create_cuda_benchmark(
        context, create_checked_contenders(loaders), dict.fromkeys(list(loaders)[1:], 2), row_count
    )


def prepare_large_batches(context, has_workers):
    row_count, batch_size = 6144, 64
    pixels = np.tile(
        np.random.default_rng(0).random((batch_size, 3, 224, 224), np.float32), (row_count // batch_size, 1, 1, 1)
    )
    columns = {"image": pixels, "label": np.arange(row_count)}
    dataset, options = (ColumnDataset(columns), WORKER_OPTIONS) if has_workers else (fl.open(columns), {})
    loaders = {
        "feedline": fl.DataLoader(dataset, batch_size, shuffle=True, device="cuda", **options),
        "torch": CopyingLoader(ColumnDataset(columns), batch_size),
    }
    pinned = torch.from_numpy(pixels[:batch_size]).pin_memory()
    contenders = create_checked_contenders(loaders)
    contenders["pinned copy"] = lambda: consume_batches(
        pinned.to("cuda", non_blocking=True) for _ in range(row_count // batch_size)
    )
    return create_cuda_benchmark(context, contenders, {"pinned copy": 0.9, "torch": 2}, row_count)


def prepare_training(context):
    columns = device_host.create_digits(60_000)
    store, model = fl.open(columns), nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
    optimizer = torch.optim.SGD(model.cuda().parameters(), 0.01)

    def train_epoch(batches):
        for batch in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch["image"] / 255), batch["label"]).backward()
            optimizer.step()

    loader = fl.DataLoader(store, 128, shuffle=True, device="cuda")
    loaders = {
        "feedline": loader,
        "one fixed batch": [next(iter(loader))] * len(loader),
        "torch": CopyingLoader(ColumnDataset(columns), 128),
    }
    return create_cuda_benchmark(context, bind_contenders(train_epoch, loaders), {"one fixed batch": 0.95}, len(store))


def prepare_small_leaves(context):
    tree = {f"leaf{index}": torch.rand(8, 4) for index in range(200)}
    assert fl.equal(fl.to_device(tree, "cuda"), tree)
    contenders = {
        "feedline": lambda: fl.to_device(tree, "cuda"),
        "leaf by leaf": lambda: {name: leaf.to("cuda", non_blocking=True) for name, leaf in tree.items()},
    }
    return create_cuda_benchmark(context, contenders, {"leaf by leaf": 4})


def prepare_images(context, job):
    files = job.list_files()
    loaders = {
        "feedline": fl.DataLoader(job.create_view(files, context.directory), job.batch_size, True, device="cuda")
    }
    dataset = photographs.PillowDataset(files, job.size, job.is_normalized)
    loaders["torch"] = CopyingLoader(dataset, job.batch_size, num_workers=images.CORE_COUNT)
    return create_cuda_benchmark(context, images.create_checked_contenders(loaders), {}, len(files), "images")


def generate_cases():
    if not torch.cuda.is_available():
        return
    digits, features, tokens = device_host.create_digits, device_host.create_features, device_host.create_tokens
    yield Case("From a host store: 28x28 uint8, batch 128", prepare_small_rows, digits, 128)
    yield Case("From a host store: padded tokens, batch 32", prepare_small_rows, tokens, 32, 0)
    yield Case("From a store on the GPU: 28x28 uint8, batch 128", prepare_resident_rows, digits, 128)
    yield Case("From a store on the GPU: 12 float fields, batch 256", prepare_resident_rows, features, 256)
    yield Case("Batches of 39 MB from a store", prepare_large_batches, False)
    yield Case("Batches of 39 MB from 8 workers", prepare_large_batches, True)
    yield Case("Training a small MLP", prepare_training)
    yield Case("to_device: 200 small host leaves", prepare_small_leaves)
    create_job = functools.partial(images.ImageJob, images_per_core=512)
    yield Case("100 KB JPEGs to float32 on the GPU", prepare_images, create_job())
    yield Case("The same, stored at 256", prepare_images, create_job(stored_size=256))
