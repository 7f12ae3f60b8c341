import functools

import numpy as np
import torch

import feedline as fl
from tests.support.datasets import FunctionDataset, create_image_sample, create_numbered_sample


def create_table(row_count=600, width=5):
    values = np.random.default_rng(0).integers(0, 256, (row_count, width), np.uint8)
    return fl.open({"id": np.arange(row_count), "x": values, "name": list(map(str, range(row_count)))})


def create_documents(row_count=300):
    tokens = [np.arange(index, index + index % 23, dtype=np.uint16) for index in range(row_count)]
    return fl.open({"id": np.arange(row_count), "tokens": tokens})


def create_images():
    from tests.images.helpers import create_files, open_files

    return open_files(create_files()).decode_images("image", size=160, crop="random", mean=0.5, std=0.25)


def create_unusual_sample(index):
    planes = torch.arange(index, index + 24.0).view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last)
    return planes, torch.tensor(index * 1j).conj(), torch.empty(0, 2), planes.bfloat16()[..., ::2], index % 2 == 0, None


def create_uneven_sample(index):
    return np.full((70_000 + index * 37 % 11 * 20_000,), index, np.float32)


_reused = {"x": torch.zeros(4, 70_000), "y": torch.zeros(4)}


def overwrite_buffers(samples):
    _reused["x"][:] = _reused["y"].copy_(torch.tensor(samples))[:, None]
    return _reused


NUMBERED, LARGE = FunctionDataset(200, create_numbered_sample), FunctionDataset(48, create_image_sample)
# The dataset's factory, and the loader's options.
JOBS = {
    "table": (create_table, {}),
    "wide rows": (functools.partial(create_table, 200, 20_000), {}),
    "large batches": (functools.partial(create_table, 48, 1_200_000), {}),
    "table with a sampler": (create_table, {"sampler": torch.utils.data.DistributedSampler(range(600), 2, 1)}),
    "table with indices": (create_table, {"index_key": "index", "shard": (1, 3)}),
    "tensors": (lambda: torch.utils.data.TensorDataset(torch.arange(90), torch.ones(90, 2).bfloat16()), {}),
    "ragged": (create_documents, {}),
    "padded": (create_documents, {"pad": {"tokens": fl.Pad(mask="mask")}}),
    "padded left": (create_documents, {"pad": {"tokens": fl.Pad(-1, "left", 8, "sizes", dtype=torch.int32)}}),
    "padded and cast": (
        create_documents,
        {"pad": fl.Pad(mask="mask"), "dtype": {"mask": torch.int8, "tokens": torch.half}},
    ),
    "padded by the host": (create_documents, {"pad": fl.Pad(dtype=torch.int16)}),
    "budget": (create_documents, {"pad": 0, "batch_size": 1, "max_tokens": 99, "length": "tokens"}),
    "packed": (lambda: fl.pack(create_documents(), "tokens", 32), {}),
    "mix": (lambda: fl.mix([create_table(), create_table(50)], [1, 1]), {}),
    "images": (create_images, {}),
    "images and a transform": (create_images, {"transform": dict}),
    "images from a worker": (create_images, {"num_workers": 1}),
    "samples": (lambda: NUMBERED, {}),
    "small from workers": (lambda: NUMBERED, {"num_workers": 2}),
    "large from workers": (lambda: LARGE, {"num_workers": 2}),
    "large from threads": (lambda: LARGE, {"num_workers": 2, "worker_type": "thread"}),
    "uneven from a worker": (lambda: FunctionDataset(40, create_uneven_sample), {"num_workers": 1, "pad": 0}),
    "unusual tensors": (lambda: FunctionDataset(40, create_unusual_sample), {"batch_size": None}),
    "shifted": (create_table, {"transform": lambda batch: (batch["x"][:, :-1], batch["x"][:, 1:])}),
    "reused buffers": (lambda: range(40), {"collate_fn": overwrite_buffers}),
}


def create_loaders(name, device):
    """Return a loader for `device`, and the same without one."""
    create_dataset, options = JOBS[name]
    options = {"batch_size": 4, "seed": 0, "shuffle": "sampler" not in options} | options
    dataset = create_dataset()
    return fl.DataLoader(dataset, device=device, **options), fl.DataLoader(dataset, **options)


def copy_batches(batches):
    return [
        fl.tree_map(lambda leaf: leaf.clone() if isinstance(leaf, torch.Tensor) else leaf, each) for each in batches
    ]
