import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import feedline as fl
from feedline.batch.allocators import DEFAULT_ALLOCATOR
from feedline.batch.row_selection import RowSelector


@pytest.mark.parametrize("batch_size", [1, 9])
@pytest.mark.parametrize("row_bytes", [1, 192, 193, 513, 32_767, 32_768, 65_537, 150_528])
def test_rows_of_any_size_are_gathered_exactly(row_bytes, batch_size):
    rows = np.random.default_rng(0).integers(0, 256, (20, row_bytes), np.uint8)
    for dataset in (fl.open({"x": rows}), TensorDataset(torch.from_numpy(rows))):
        loader = fl.DataLoader(dataset, batch_size, shuffle=True)
        for indices, batch in zip(list(loader.batch_sampler), loader, strict=True):
            assert np.array_equal(batch["x"] if isinstance(batch, dict) else batch[0], rows[indices])


@pytest.mark.parametrize("shape", [(), (3,), (5, 7), (40_001,)])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.complex64])
def test_gather_beside_background_threads_gives_the_same_rows(shape, dtype, monkeypatch):
    monkeypatch.setattr("feedline.batch.row_selection.busy_thread_ids", {0})
    rows, indices = (torch.rand(6, *shape) * 200).to(dtype), np.array([5, 0, 5, 2])
    selector = RowSelector(rows.view(-1).view(torch.uint8), shape, dtype)
    assert torch.equal(selector.gather_tensor(indices * rows[0].nbytes, DEFAULT_ALLOCATOR), rows[indices])
