"""The loader states that version 3 added. `python -m tests.formats.version_3` wrote them; never write them again."""

import itertools
import json
from pathlib import Path

import numpy as np

import feedline as fl
from tests.support.block_source import BlockSource

FIXTURE_PATH = Path(__file__).with_name("loader-states-3.json")
_BUDGET = {"max_tokens": 9.5, "max_samples": 4, "length": "seconds"}


def create_mix_loader(weights, **options):
    ids = [np.arange(size) + 100 * source for source, size in enumerate([90, 7, 30][: len(weights)])]
    stores = [fl.open({"id": each, "seconds": 0.5 + each % 7 / 2}) for each in ids]
    return fl.DataLoader(fl.mix(stores, weights, num_samples=80), shuffle=True, seed=1, **options)


def create_windowed_loader():
    lengths = np.resize(np.arange(1, 98, dtype=np.uint8), 2**22 + 1000)
    return fl.DataLoader(range(len(lengths)), shuffle=True, seed=1, max_tokens=200, length=lengths, shard=(1, 2))


def create_block_loader(world_size, weights=None, **options):
    sources = [BlockSource(np.arange(2000, 2000 + count), first_id=10**6 * count) for count in (150, 9)]
    dataset = sources[0] if weights is None else fl.mix(sources, weights, num_samples=30_000)
    return fl.DataLoader(dataset, shuffle=fl.BlockShuffle(4 << 20), seed=1, shard=(1, world_size), **options)


# Each loader of a case continues from the state of the one before.
CASES = {
    "changed-mix": [
        lambda: create_mix_loader([3, 1], batch_size=6),
        lambda: create_mix_loader([1, 1, 2], batch_size=6),
    ],
    "changed-mix-in-seconds": [
        lambda: create_mix_loader([3, 1], **_BUDGET),
        lambda: create_mix_loader([1, 1, 2], **_BUDGET),
    ],
    "windows": [create_windowed_loader],
    "blocks": [lambda: create_block_loader(4, batch_size=6000), lambda: create_block_loader(3, batch_size=5)],
    "blocks-in-tokens": [
        lambda: create_block_loader(3, [0, 1], max_tokens=40, length="id"),
        lambda: create_block_loader(2, [0, 1], max_tokens=40, length="id"),
    ],
    "blocks-of-changed-mix": [
        lambda: create_block_loader(2, [3, 1], batch_size=3500),
        lambda: create_block_loader(3, [1, 1], batch_size=5),
    ],
}


def read_continuation(loader):
    batches = itertools.islice(itertools.chain(loader, loader), 16)
    ids = [(batch["id"] if isinstance(batch, dict) else batch).tolist() for batch in batches]
    return {"ids": ids, "sources": loader.stats().get("sources")}


def record_case(loader_factories):
    state = None
    for create_loader in loader_factories:
        loader = create_loader()
        if state is not None:
            loader.load_state_dict(state)
        list(itertools.islice(loader, 3))
        state = loader.state_dict()
    loader.load_state_dict(state)
    return {"state": state, "expected": read_continuation(loader)}


if __name__ == "__main__":
    FIXTURE_PATH.write_text(json.dumps({name: record_case(case) for name, case in CASES.items()}) + "\n")
