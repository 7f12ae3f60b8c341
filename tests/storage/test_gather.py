"""Batches gathered from a store's columns."""

import io

import numpy as np
import pytest
import torch

import feedline as fl
from feedline.storage import blocks, transaction
from tests.storage.helpers import collate_per_sample, create_multi_field_sample
from tests.support.datasets import FunctionDataset, create_image_sample, create_numbered_sample
from tests.support.helpers import assert_same


@pytest.fixture(params=["one chunk", "many chunks", "many files"])
def file_layout(request, monkeypatch):
    if request.param != "one chunk":
        monkeypatch.setattr(blocks, "BLOCK_BYTES", 1 if request.param == "many files" else 5000)
        monkeypatch.setattr(transaction, "FILE_BYTES", 1 if request.param == "many files" else 1 << 30)


@pytest.mark.parametrize("pad", [None, 0, fl.Pad(1, side="left", multiple_of=4)])
@pytest.mark.parametrize("batch_size", [1, 7, 400])
def test_gathered_batches_equal_collated_samples(tmp_path, file_layout, pad, batch_size):
    store = fl.write(tmp_path, FunctionDataset(20, create_multi_field_sample)).subset(np.arange(420) % 20)
    options = {} if pad is None else {"pad": pad}
    loader = fl.DataLoader(store, batch_size, shuffle=True, seed=1, **options)
    for indices, batch in zip(list(loader.batch_sampler), loader, strict=True):
        assert_same(batch, collate_per_sample(store, indices, **options))
    assert loader.stats()["collate_seconds"] == 0


def test_sizes_as_list_and_ragged_options_match_collate(tmp_path):
    store = fl.write(tmp_path, FunctionDataset(9, create_multi_field_sample)).select(["id", "x", "tokens", "mask"])
    options = {"pad": {"tokens": fl.Pad(sizes="n"), "mask": fl.Pad(sizes="hw")}, "as_list": ["id"], "ragged": ["x"]}
    assert_same(next(iter(fl.DataLoader(store, 9, **options))), fl.collate(list(store), **options))
    for invalid_options, message in [
        ({"pad": {"token": 0}}, "'token'"),
        ({"pad": -1}, "fill value"),
        ({"ragged": "mask"}, "ragged"),
    ]:
        with pytest.raises(ValueError, match=message):
            fl.DataLoader(store, 2, **invalid_options)


def test_batch_types_depend_only_on_schema(tmp_path):
    store = fl.write(tmp_path, [{"t": [1], "note": 1}, {"t": [2], "note": 2}, {"t": [], "note": None}])
    assert_same(store[:2], {"t": fl.Ragged(torch.tensor([1, 2]), [0, 1, 2]), "note": [1, 2]})


@pytest.mark.parametrize("worker_count", [0, 2])
@pytest.mark.parametrize("create_sample", [create_numbered_sample, create_image_sample])
def test_batches_share_no_memory_with_store_or_other_batches(tmp_path, create_sample, worker_count):
    store = fl.write(tmp_path, FunctionDataset(120, create_sample))
    key = list(create_sample(0))[1]
    loader = fl.DataLoader(store, 3, shuffle=True, num_workers=worker_count)
    retained = []
    for step, batch in enumerate(loader):
        if step % 3:
            batch[key].fill_(-1)
        else:  # retain only a NumPy view of the tensor
            retained.append((batch["id"], batch[key].numpy().reshape(3, -1)[:, 0]))
    store[0][key].fill_(-1)
    assert all(batch[key].min() >= 0 for batch in loader)
    assert all(ids.tolist() == values.tolist() for ids, values in retained)
    store.verify()
    torch.save(batch["id"], buffer := io.BytesIO())
    assert buffer.tell() < 2000


@pytest.mark.parametrize("max_length", [1, 9, 400])
def test_ragged_batch_of_many_rows_equals_its_samples(tmp_path, max_length):
    rows = [torch.arange(index, index + index * 7 % max_length * 2).view(-1, 2).bfloat16() for index in range(1100)]
    store = fl.write(tmp_path, [{"x": row} for row in [*rows, torch.ones(3, 2).bfloat16()]])
    assert fl.equal(list(store[list(range(1099, -1, -1))]["x"]), rows[::-1])
