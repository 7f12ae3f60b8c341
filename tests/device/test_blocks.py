"""The scheduling, blocks and lifetimes of the path to a device, under copies that complete late."""

import gc
import threading

import numpy as np
import pytest
import torch

import feedline as fl
from feedline.batch import accelerators
from feedline.batch.pinnable import PinnablePool
from feedline.storage.gather import TableReader
from tests.device.late_copies import LateStream
from tests.device.sources import JOBS, LARGE, NUMBERED, copy_batches, create_documents, create_loaders, create_table
from tests.support.datasets import FunctionDataset
from tests.support.helpers import assert_same, run_python, take_batches


@pytest.mark.parametrize("name", JOBS)
def test_batches_equal_those_of_the_host(name, late_engine):
    loader, host_loader = create_loaders(name, "meta")
    for _ in range(2):
        assert_same(list(loader), copy_batches(host_loader))
    assert late_engine.copies and loader.stats()["batches"] == host_loader.stats()["batches"]


@pytest.mark.parametrize(
    "name", ["table", "wide rows", "table with a sampler", "padded", "samples", "small from workers", "shifted"]
)
def test_small_batches_take_one_copy_for_every_16(name, late_engine, monkeypatch):
    monkeypatch.setattr("feedline.loader.block_sources._MAX_FILL_SECONDS", 60)  # a busy machine must not matter
    assert len(list(create_loaders(name, "meta")[0])) >= 16 * len(late_engine.copies)


@pytest.mark.parametrize("name", ["table", "padded", "samples"])
def test_kept_batch_holds_only_its_own_memory(name, late_engine):
    for batch in create_loaders(name, "meta")[0]:
        tensors = [leaf for leaf in batch.values() if isinstance(leaf, torch.Tensor)]
        assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in tensors)


@pytest.mark.parametrize("name", ["table", "table with a sampler", "budget", "samples", "images"])
def test_checkpoint_counts_delivered_batches(name, late_engine):
    (loader, host_loader), resumed = create_loaders(name, "meta"), create_loaders(name, "meta")[0]
    iterator = iter(loader)
    batches = take_batches(iterator, 3)
    resumed.load_state_dict(loader.state_dict())
    iterator.close()
    assert_same(batches + list(resumed), list(host_loader))


def test_store_is_read_off_the_training_thread_and_user_code_on_it(late_engine, monkeypatch):
    thread_ids, read_batches = [], TableReader.read_batches

    def record_thread(value):
        thread_ids.append(threading.get_ident())
        return value

    monkeypatch.setattr(TableReader, "read_batches", lambda *arguments: record_thread(read_batches(*arguments)))
    list(fl.DataLoader(create_table(), 4, device="meta"))
    assert 0 < len(thread_ids) < 8 and threading.get_ident() not in thread_ids
    thread_ids.clear()
    list(fl.DataLoader(create_table(), 4, device="meta", transform=record_thread))
    assert set(thread_ids) == {threading.get_ident()}


def test_nothing_is_read_ahead_where_the_loop_may_steer_the_order(late_engine):
    read_indices = []
    dataset = FunctionDataset(200, lambda index: read_indices.append(index) or index)
    for options, max_lead in (({"sampler": iter(range(200))}, 1), ({}, 36)):
        read_indices.clear()
        for step, _ in enumerate(fl.DataLoader(dataset, device="meta", **options)):
            assert len(read_indices) <= step + max_lead


def test_worker_memory_is_pinned_once_and_copied_directly(late_engine, monkeypatch):
    sizes, allocate_bytes = [], PinnablePool.allocate_bytes
    monkeypatch.setattr(
        PinnablePool, "allocate_bytes", lambda pool, size: sizes.append(size) or allocate_bytes(pool, size)
    )
    loader = fl.DataLoader(LARGE, 4, device="meta", num_workers=2, persistent_workers=True)
    batch_count = sum(1 for _ in range(8) for _ in loader)
    loader.close()
    assert max(sizes) < 100_000 and late_engine.pin_count < batch_count / 3


def test_pinned_memory_is_bounded(late_engine):
    loader, batch_bytes = fl.DataLoader(create_table(64, 1_100_000), 4, device="meta"), 4 * 1_100_000
    for _ in range(4):
        for _ in loader:
            assert max(late_engine.pinned_sizes.values()) <= 1.13 * batch_bytes
            assert sum(late_engine.pinned_sizes.values()) <= 9 * batch_bytes
    assert late_engine.pin_count <= 16
    loader.close()
    assert not late_engine.pinned_sizes


def test_stream_that_changes_within_a_block_waits_for_the_earlier_one(late_engine):
    iterator, first_stream = iter(fl.DataLoader(create_table(), 4, device="meta")), late_engine.stream
    take_batches(iterator, 2)
    late_engine.stream = LateStream(late_engine)
    next(iterator)
    assert late_engine.stream.awaited_streams == [first_stream]


def test_narrow_data_crosses_the_bus(late_engine):
    batches = list(create_loaders("images", "meta")[0])
    assert late_engine.copied_bytes < 0.26 * sum(batch["image"].nbytes for batch in batches)
    late_engine.copied_bytes = 0
    batches = list(fl.DataLoader(create_documents().select("tokens"), 16, pad=0, device="meta", dtype=torch.int64))
    assert late_engine.copied_bytes < 0.35 * sum(batch["tokens"].nbytes for batch in batches)


@pytest.mark.parametrize("device", [None, "cpu", "meta"])
@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        (torch.bfloat16, "uint8 int64 bool bfloat16"),
        (torch.int32, "int32 int64 bool float64"),
        ({"pixels": torch.float16, ("inner", "value"): torch.float32}, "float16 int64 bool float32"),
        ({"inner": torch.float32, "id": torch.int16}, "uint8 int16 float32 float32"),
    ],
)
def test_dtype_casts_the_leaves_of_its_kind_or_the_named_ones(dtype, expected, device):
    sample = {"pixels": np.uint8(200), "id": 1, "inner": {"flag": True, "value": 0.5}}
    for batch in fl.DataLoader([sample] * 4, 2, device=device, dtype=dtype):
        leaves = batch["pixels"], batch["id"], *batch["inner"].values()
        assert [str(leaf.dtype).removeprefix("torch.") for leaf in leaves] == expected.split()
        assert device == "meta" or [leaf[0].item() for leaf in leaves] == [200, 1, 1, 0.5]


def test_invalid_dtype_is_named():
    with pytest.raises(TypeError, match="dtype must be"):
        fl.DataLoader(NUMBERED, dtype="float16")
    with pytest.raises(ValueError, match=r'dtype names batch\["y"\], but the available fields'):
        next(iter(fl.DataLoader(NUMBERED, dtype={"y": torch.float16})))
    with pytest.raises(ValueError, match="cannot represent"):
        next(iter(fl.DataLoader(NUMBERED, dtype={"x": torch.int64})))


def test_dtype_that_the_device_lacks_is_cast_before_the_copy(late_engine, monkeypatch):
    monkeypatch.setattr("feedline.batch.casting.supports_dtype", lambda device, dtype: dtype != torch.float64)
    (batch,) = fl.DataLoader(np.ones((8, 128)), 8, device="meta", dtype=torch.float32)
    assert late_engine.copied_bytes == batch.nbytes == 4 * 8 * 128


def test_failed_pinning_still_copies(monkeypatch):
    monkeypatch.setattr(accelerators, "get_copy_engine", lambda device: accelerators.CopyEngine(torch.device("cpu")))
    loader, host_loader = create_loaders("wide rows", "meta")
    assert_same(list(loader), list(host_loader))


def test_fetcher_copies_a_loader_through_blocks(late_engine):
    loader, host_loader = create_loaders("large from workers", None)
    assert_same(list(fl.CudaFetcher(loader, "meta")), list(host_loader))


class Movable:
    def __init__(self, value):
        self.value = value

    def to(self, device):
        return self.value.to(device, copy=True)


@pytest.mark.parametrize("uses_fetcher", [False, True])
def test_buffers_that_user_code_reuses_keep_their_values(uses_fetcher, late_engine):
    kept = []

    def overwrite_first_batch(batch):
        kept.append(batch["image"])
        image = kept[0].copy_(batch["image"])
        return image, Movable(image[0, 0, 0]), image[0, 0, 0].numpy()

    loader = fl.DataLoader(LARGE, 2, transform=overwrite_first_batch, device=None if uses_fetcher else "meta")
    batches = list(fl.CudaFetcher(loader, "meta") if uses_fetcher else loader)
    assert [[int(leaf.ravel()[0]) for leaf in batch] for batch in batches] == [[index] * 3 for index in range(0, 48, 2)]


def test_inference_mode_of_one_step_does_not_reach_later_batches(late_engine):
    for loader in (fl.DataLoader(create_table(), 4, device="meta"), fl.DataLoader(create_table().to("cpu"), 4)):
        iterator = iter(loader)
        with torch.inference_mode():
            take_batches(iterator, 2)
        assert not any(batch["x"].is_inference() for batch in iterator)


def test_iterator_that_another_thread_collects_calls_no_device_there(late_engine):
    iterators = [iter(fl.DataLoader(LARGE, 4, device="meta"))]
    next(iterators[0])
    thread = threading.Thread(target=lambda: (iterators.clear(), gc.collect()))
    thread.start()
    thread.join()
    assert late_engine.finished_count < len(late_engine.copies)  # the fixture checks that they finish later


@pytest.mark.slow
def test_exit_with_a_live_iterator_is_quiet():
    code = """
        import sys, feedline as fl
        sys.stderr = sys.stdout
        iterator = iter(fl.DataLoader(fl.open({"x": list(range(9999))}), device="meta"))
        next(iterator)
    """
    assert run_python(code) == ""
