"""What only a GPU can show: real streams, pinned memory, synchronization and graph capture."""

import time

import pytest
import torch

import feedline as fl
from feedline.batch import accelerators, pinnable
from tests.device.sources import JOBS, LARGE, copy_batches, create_documents, create_loaders, create_table
from tests.support.helpers import assert_same

pytestmark = pytest.mark.cuda
SLEEP_CYCLES = 4_000_000


def assert_close(actual, expected):
    """A GPU may round a normalization differently."""
    for batch, expected_batch in zip(fl.to_device(actual, "cpu"), expected, strict=True):
        if not fl.equal(batch, expected_batch):
            torch.testing.assert_close(batch["image"], expected_batch["image"])


@pytest.mark.parametrize("slow_stream", ["current", "other", "alternating", "copy"])
@pytest.mark.parametrize("name", JOBS)
def test_slow_kernel_exposes_no_reused_buffer(name, slow_stream, monkeypatch):
    """Each batch is dropped while a delayed kernel has yet to read it, or its copy has yet to read the host."""
    (loader, host_loader), streams, copies = create_loaders(name, "cuda"), [torch.cuda.Stream() for _ in range(2)], []
    if slow_stream == "copy":
        engine = accelerators.get_copy_engine(torch.device("cuda", 0))
        start_copy = engine.start_copy
        monkeypatch.setattr(
            engine, "start_copy", lambda tensor: torch.cuda._sleep(5 * SLEEP_CYCLES) or start_copy(tensor)
        )
    iterator = iter(loader)
    for step in range(len(loader)):
        with torch.cuda.stream(streams[step % 2] if slow_stream == "alternating" else streams[0]):
            batch, stream = next(iterator), torch.cuda.current_stream()
        if slow_stream == "other":
            streams[1].wait_stream(stream)
            fl.record_stream(batch, stream := streams[1])
        with torch.cuda.stream(stream):
            torch.cuda._sleep(0 if slow_stream == "copy" else SLEEP_CYCLES // 4)
            copies += copy_batches([batch])
            if isinstance(batch, dict) and isinstance(batch.get("tokens"), fl.Ragged):
                copies[-1]["tokens"].offsets = batch["tokens"].offsets.clone()
        del batch
    torch.cuda.synchronize()
    assert_close(copies, copy_batches(host_loader))


@pytest.mark.parametrize("is_resident", [False, True])
@pytest.mark.parametrize("pad", [None, fl.Pad(mask="mask", dtype=torch.int64)])
def test_epoch_does_not_wait_for_the_training_stream(is_resident, pad):
    store = create_documents(2000)
    loader = fl.DataLoader(store.to("cuda") if is_resident else store, 64, pad=pad and {"tokens": pad}, device="cuda")
    list(loader)
    torch.cuda._sleep(2_000_000_000)
    assert len(list(loader)) == 32 and not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


@pytest.mark.parametrize("persistent_workers", [False, True])
def test_worker_memory_is_really_pinned(persistent_workers, monkeypatch):
    engine, flags = accelerators.get_copy_engine(torch.device("cuda", 0)), []
    start_copy = engine.start_copy
    monkeypatch.setattr(engine, "start_copy", lambda tensor: flags.append(tensor.is_pinned()) or start_copy(tensor))
    loader = fl.DataLoader(LARGE, 4, device="cuda", num_workers=2, persistent_workers=persistent_workers)
    for _ in range(3):
        assert_close(list(loader), list(fl.DataLoader(LARGE, 4, num_workers=1)))
    assert flags and all(flags)


def test_refused_pinning_leaves_no_pending_error():
    engine, memory = accelerators.get_copy_engine(torch.device("cuda", 0)), pinnable.PinnablePool().allocate_bytes(4096)
    assert engine.pin_memory(memory.ctypes.data, 4096) and not engine.pin_memory(memory.ctypes.data, 4096)
    engine.unpin_memory(memory.ctypes.data)
    assert torch.ones(2, device="cuda").sum() == 2


def test_graph_is_captured_while_the_loader_reads_ahead():
    store, graph, total = create_table(48, 3_000_000), torch.cuda.CUDAGraph(), torch.zeros((), device="cuda")
    iterator = iter(fl.DataLoader(store, 4, device="cuda"))
    static = next(iterator)["x"]
    with torch.cuda.graph(graph):
        time.sleep(0.3)  # the helper thread allocates and fills its buffers meanwhile
        total += static[:, :100].sum()
    graph.replay()
    for batch in iterator:
        static.copy_(batch["x"])
        graph.replay()
    assert total.item() == store[:]["x"][:, :100].sum().item()


def test_compiled_step_with_cuda_graphs_gives_the_eager_result():
    def compute_step(features):
        return (features.float() / 255).square().sum(1)

    step, store = torch.compile(compute_step, mode="reduce-overhead"), create_table(4000, 600)
    actual = [step(batch["x"]).clone() for batch in fl.DataLoader(store, 8, device="cuda")]
    torch.testing.assert_close(torch.cat(actual).cpu(), compute_step(store[:]["x"]))


def test_store_larger_than_the_free_memory_is_refused():
    free_bytes = accelerators.get_free_bytes(torch.device("cuda", 0))
    assert 0 < free_bytes <= torch.cuda.get_device_properties(0).total_memory
    row_count = free_bytes // 2**24 + 99
    with pytest.raises(torch.OutOfMemoryError, match="bytes free"):
        create_table(1, 2**24).subset([0] * row_count).to("cuda")


def test_dtype_widens_on_the_gpu():
    store = create_documents()
    actual = list(fl.DataLoader(store, 8, pad=0, device="cuda", dtype=torch.int64))
    assert_same(fl.to_device(actual, "cpu"), list(fl.DataLoader(store, 8, pad=0, dtype=torch.int64)))
