"""States that must be refused."""

import numpy as np
import pytest
import torch
from torch.utils import data

import feedline as fl
from tests.support.datasets import Stream
from tests.support.helpers import take_batches


def create_store(size, first_id=0):
    return fl.open({"id": np.arange(first_id, first_id + size), "length": np.arange(size) % 3 + 1})


def get_mid_epoch_state(loader):
    take_batches(loader, 2)
    return loader.state_dict()


@pytest.mark.parametrize(
    ("create_other", "message"),
    [
        (lambda: fl.DataLoader(create_store(11), 3, shuffle=True), "samples was 10 and is 11"),
        (lambda: fl.DataLoader(create_store(10, 1), 3, shuffle=True), "content was"),
        (lambda: fl.DataLoader(create_store(10).subset(slice(None, None, -1)), 3, shuffle=True), "content was"),
        (lambda: fl.DataLoader(create_store(10), 3), "shuffle was True and is False"),
        (lambda: fl.DataLoader(create_store(10), 3, shuffle=True, seed=1), "seed was 0 and is 1"),
        (lambda: fl.DataLoader(create_store(10), shuffle=True, max_tokens=9, length="length"), "max_tokens was None"),
        (lambda: fl.DataLoader(Stream([])), "order was"),
    ],
)
def test_state_from_another_loader_is_refused(create_other, message):
    with pytest.raises(ValueError, match=message):
        create_other().load_state_dict(fl.DataLoader(create_store(10), 3, shuffle=True, seed=0).state_dict())


@pytest.mark.parametrize(
    "combine_datasets",
    [
        lambda first, second: first,
        lambda first, second: data.ConcatDataset([first, second]),
        lambda first, second: data.StackDataset(first, second),
        lambda first, second: data.Subset(first + second, [0, 3]),
        lambda first, second: fl.mix([first + second], [1]),
    ],
)
def test_state_for_swapped_datasets_is_refused(combine_datasets, tmp_path):
    stores = [fl.write(tmp_path / str(first), [first, 1]) for first in (0, 2)]
    for first, second in (stores, [data.TensorDataset(torch.tensor([first, 1])) for first in (0, 2)]):
        state = fl.DataLoader(combine_datasets(first, second)).state_dict()
        fl.DataLoader(combine_datasets(first, second)).load_state_dict(state)
        with pytest.raises(ValueError, match="content"):
            fl.DataLoader(combine_datasets(second, first)).load_state_dict(state)


LOADERS = {
    "shuffled": lambda: fl.DataLoader(create_store(40), 4, shuffle=True),
    "budget": lambda: fl.DataLoader(create_store(40), shuffle=True, max_tokens=9, length="length"),
    "sampler": lambda: fl.DataLoader(create_store(40), 4, sampler=data.RandomSampler(range(40))),
    "sharded sampler": lambda: fl.DataLoader(create_store(40), 4, sampler=list(range(40)), shard=(0, 2)),
    "stream": lambda: fl.DataLoader(Stream(range(40)), 4),
}


@pytest.mark.parametrize(
    "change",
    [
        *({"step": step} for step in (10**6, -1, 1.0, None)),
        {"seed": None},
        {"seed": "0"},
        {"epoch": -1},
        {"identity": None},
        {"source": None},
        {"source": ({},)},
        {"layout": []},
        {"ahead": [1]},
        {"told": ["a"]},
        {"start": 10**6},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", LOADERS)
def test_damaged_state_is_refused_and_changes_nothing(name, change):
    loader = LOADERS[name]()
    state = get_mid_epoch_state(loader)
    with pytest.raises(ValueError, match="state_dict"):
        loader.load_state_dict(state | change)
    assert loader.state_dict() == state


def test_other_objects_and_newer_versions_are_refused():
    loader = fl.DataLoader([1])
    state = loader.state_dict()
    for invalid, message in [
        (state | {"version": 4}, "version 4"),
        ({"model": 1}, "found the keys"),
        (None, "found None"),
        ({"version": 2}, "lacks the keys"),
    ]:
        with pytest.raises(ValueError, match=message):
            loader.load_state_dict(invalid)


def test_stream_state_requires_same_worker_count_and_batch_size():
    state = get_mid_epoch_state(fl.DataLoader(Stream(range(40)), 4, num_workers=2))
    with pytest.raises(ValueError, match=r"has 2 worker state.*num_workers=4.*set num_workers=2"):
        fl.DataLoader(Stream(range(40)), 4, num_workers=4).load_state_dict(state)
    with pytest.raises(ValueError, match="same world size, batch size"):
        fl.DataLoader(Stream(range(40)), 5, num_workers=2).load_state_dict(state)
