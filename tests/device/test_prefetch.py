"""The copy to a device. The `meta` device proves a move without a GPU."""

import itertools
import threading

import pytest
import torch

import feedline as fl
from tests.support.datasets import FunctionDataset, create_image_sample, fail_every_fifth
from tests.support.helpers import assert_same, take_batches, wait_until


@pytest.mark.parametrize("worker_count", [0, 2])
def test_batches_and_errors_arrive_in_order_on_device(worker_count):
    earlier = threading.active_count()
    batches = iter(fl.DataLoader(FunctionDataset(6, fail_every_fifth), device="meta", num_workers=worker_count))
    assert all(batch["x"].is_meta for batch in take_batches(batches, 3))
    with pytest.raises(OSError, match="cannot read 3"):
        next(batches)
    assert len(list(batches)) == 2 and threading.active_count() <= earlier


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_cuda_options_without_gpu_raise_or_warn():
    with pytest.raises(RuntimeError, match="sees no GPU"):
        iter(fl.DataLoader([1], device="cuda"))
    with pytest.warns(UserWarning, match="pin_memory has no effect"):
        assert len(list(fl.DataLoader([1], pin_memory=True))) == 1


def test_fetcher_propagates_end_and_errors():
    fetcher = fl.CudaFetcher(({"x": torch.ones(1), "n": number} for number in range(9)), "meta", queue_size=2)
    assert [(batch["n"], batch["x"].is_meta) for batch in fetcher] == [(number, True) for number in range(9)]
    with pytest.raises(StopIteration):
        next(fetcher)
    with fl.CudaFetcher((1 // number for number in (1, 0)), "cpu") as failing:
        assert next(failing) == 1
        with pytest.raises(ZeroDivisionError):
            next(failing)


def test_fetcher_read_ahead_is_bounded():
    earlier, read_items = threading.active_count(), []
    fetcher = fl.CudaFetcher((read_items.append(number) for number in itertools.count()), "cpu", queue_size=3)
    fetcher.run()
    assert wait_until(lambda: len(read_items) == 3)
    fetcher.close()
    assert wait_until(lambda: threading.active_count() <= earlier) and len(read_items) == 3 and not list(fetcher)


@pytest.mark.cuda
def test_pinned_batch_outlives_its_copy():
    dataset, copies = FunctionDataset(64, create_image_sample), []
    for batch in fl.DataLoader(dataset, 4, pin_memory=True, num_workers=2):
        assert batch["image"].is_pinned()
        torch.cuda._sleep(20_000_000)
        copies.append(batch["image"].to("cuda", non_blocking=True))
    assert_same(copies, [batch["image"] for batch in fl.DataLoader(dataset, 4)])


@pytest.mark.cuda
def test_32_epochs_use_one_stream_and_flat_memory():
    loader, reserved = fl.DataLoader(FunctionDataset(32, create_image_sample), 8, device="cuda"), []
    torch.cuda.empty_cache()
    earlier = {segment["stream"] for segment in torch.cuda.memory_snapshot()}
    for _ in range(32):
        for _ in loader:
            torch.cuda.synchronize()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[7]
    assert len({segment["stream"] for segment in torch.cuda.memory_snapshot()} - earlier) <= 1
