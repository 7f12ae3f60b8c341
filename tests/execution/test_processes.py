"""Process workers, with real processes and signals."""

import gc
import os
import re
import signal
import subprocess
import sys
import threading
import traceback

import numpy as np
import psutil
import pytest
import torch

import feedline as fl
from tests.support import datasets
from tests.support.datasets import FunctionDataset, create_image_sample, return_unchanged
from tests.support.helpers import (
    assert_same,
    collect_ids,
    get_child_pids,
    is_running,
    run_python,
    start_python,
    take_batches,
    wait_until,
)


@pytest.fixture(autouse=True)
def check_no_process_is_left():
    gc.collect(0)
    baseline = get_child_pids()
    yield
    if get_child_pids() - baseline:
        gc.collect()
    assert not get_child_pids() - baseline


class KeywordOnlyError(Exception):
    def __init__(self, code, *, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


def create_failing_dataset(error):
    def create_sample(index):
        if index == 5:
            raise error
        return index

    return FunctionDataset(8, create_sample)


@pytest.mark.parametrize(
    "error",
    [
        ValueError("bad"),
        KeyError("key"),
        FileNotFoundError(2, "gone", "a.jpg"),
        KeywordOnlyError(7, reason="no"),
        OSError(threading.Lock()),
    ],
    ids=lambda error: type(error).__name__,
)
def test_exception_keeps_type_traceback_and_index(error):
    with pytest.raises(type(error)) as raised:
        list(fl.DataLoader(create_failing_dataset(error), 2, num_workers=2))
    text = "".join(traceback.format_exception(raised.value))
    assert "while loading sample 5" in text and "in create_sample" in text
    for name in ("code", "filename"):
        assert getattr(raised.value, name, None) == getattr(error, name, None)


def test_local_exception_class_arrives_as_its_base():
    class LocalError(LookupError):
        pass

    with pytest.raises(LookupError, match="LocalError: lost"):
        list(fl.DataLoader(create_failing_dataset(LocalError("lost")), num_workers=1))


def test_failures_in_init_and_in_pickling_reach_the_caller():
    with pytest.raises(ZeroDivisionError):
        list(fl.DataLoader([1], num_workers=1, worker_init_fn=lambda worker: 1 / worker))
    with pytest.raises(TypeError, match="pickle"):
        list(fl.DataLoader([1], num_workers=1, collate_fn=lambda samples: threading.Lock()))


@pytest.mark.parametrize("worker_count", [0, 2])
@pytest.mark.parametrize("size", [4, 200])
def test_shape_mismatch_names_field_and_samples(worker_count, size):
    dataset = FunctionDataset(16, lambda index: {"image": np.zeros((3, size, size + (index == 13)), "f4")})
    message = f'batch["image"]: sample 12 has shape {3, size, size} but sample 13 has shape {3, size, size + 1}'
    with pytest.raises(ValueError, match=re.escape(message)):
        list(fl.DataLoader(dataset, 2, num_workers=worker_count))


def test_unusual_tensors_are_transferred_unchanged():
    tagged = torch.ones(2)
    tagged.note = "kept"
    samples = [
        torch.eye(3).to_sparse(),
        torch.eye(3).to_sparse_csr(),
        torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
        torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged),
        torch.tensor([1j]).conj(),
        np.arange(5000.0)[::-1],
        np.array(["text", None]),
        torch.ones(2, requires_grad=True),
        torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        tagged,
    ]
    (batch,) = fl.DataLoader(samples, len(samples), collate_fn=return_unchanged, num_workers=1)
    assert_same(batch, samples)
    assert batch[-3].requires_grad and batch[-2].stride() == samples[-2].stride() and batch[-1].note == "kept"


def test_timeout_stops_all_workers():
    baseline = get_child_pids()
    with pytest.raises(RuntimeError, match=r"timed out after 1 seconds.*\[3\]"):
        list(
            fl.DataLoader(
                FunctionDataset(8, datasets.sleep_at_three), num_workers=2, timeout=1, persistent_workers=True
            )
        )
    assert get_child_pids() == baseline


def test_killed_worker_error_names_signal_and_indices():
    loader = fl.DataLoader(FunctionDataset(12, datasets.kill_at_seven), 2, num_workers=2, persistent_workers=True)
    for _ in range(2):
        batches = iter(loader)
        with pytest.raises(RuntimeError, match=r"worker 1 .*SIGKILL.* while loading the samples \[6, 7\]"):
            list(batches)
        with pytest.raises(RuntimeError, match="has failed"):
            next(batches)


def test_terminated_worker_runs_finally_blocks(tmp_path):
    def create_sample(index):
        try:
            (tmp_path / f"began{index}").touch()
            return datasets.sleep_at_three(index)
        finally:
            (tmp_path / f"ended{index}").touch()

    loader = fl.DataLoader(FunctionDataset(9, create_sample), num_workers=1, prefetch_factor=4)
    batches = iter(loader)
    assert wait_until((tmp_path / "began3").exists)
    loader.close()
    assert (tmp_path / "ended3").exists() and batches


def test_persistent_workers_are_reused_and_discard_abandoned_batches():
    loader = fl.DataLoader(
        FunctionDataset(20, lambda index: create_image_sample(index) | {"pid": os.getpid()}),
        2,
        num_workers=2,
        persistent_workers=True,
    )
    pids = set(collect_ids(take_batches(iter(loader), 3), "pid"))
    batches = list(loader)
    assert collect_ids(batches) == list(range(20)) and set(collect_ids(batches, "pid")) == pids
    loader.close()
    assert not any(map(is_running, pids)) and collect_ids(loader) == list(range(20))


@pytest.mark.parametrize(("stop", "method"), [("interrupt", "fork"), ("kill", "fork"), ("kill", "forkserver")])
def test_workers_exit_when_parent_exits(stop, method):
    code = """
        import signal, sys, feedline as fl
        from tests.support.datasets import FunctionDataset, sleep_at_three
        signal.signal(signal.SIGINT, signal.default_int_handler)
        dataset = FunctionDataset(99, sleep_at_three)
        for batch in fl.DataLoader(dataset, num_workers=2, multiprocessing_context=sys.argv[1]):
            print("batch", flush=True)
    """
    with start_python(code, method, start_new_session=True) as parent:
        assert [parent.stdout.readline() for _ in range(3)] == ["batch\n"] * 3
        processes = psutil.Process(parent.pid).children(recursive=True)
        assert not [m.path for child in processes for m in child.memory_maps() if m.path.startswith("/dev/shm")]
        if stop == "interrupt":
            os.killpg(parent.pid, signal.SIGINT)
        else:
            parent.kill()
        errors = parent.communicate(timeout=20)[1]
    assert wait_until(lambda: not any(is_running(child.pid) for child in processes))
    assert errors.count("KeyboardInterrupt") == (stop == "interrupt")


def test_workers_do_not_need_dev_shm():
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a private mount")
    code = "import numpy, feedline as fl; print(len(list(fl.DataLoader([numpy.ones(1 << 22)] * 9, 3, num_workers=2))))"
    script = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$0" -c "$1"'
    assert subprocess.check_output(["unshare", "--mount", "sh", "-c", script, sys.executable, code]) == b"3\n"


def test_retained_batches_hold_no_descriptors_or_mappings():
    process = psutil.Process()
    descriptors = process.num_fds()
    batches = list(fl.DataLoader(FunctionDataset(1200, create_image_sample), 2, num_workers=2))
    assert process.num_fds() <= descriptors
    assert sum("memfd:feedline" in m.path for m in process.memory_maps(False)) < 40
    assert all(
        batch["image"].flatten(1).unique(dim=1).flatten().tolist() == batch["id"].tolist() for batch in batches[::50]
    )


def test_slots_grow_with_batches():
    dataset = FunctionDataset(9, lambda index: [np.full(3**index * 500, index), np.full(40_000, -index)])
    assert_same(list(fl.DataLoader(dataset, num_workers=1)), list(fl.DataLoader(dataset)))


def test_leaf_retained_by_user_code_is_not_overwritten():
    kept = []

    def retain_images(batch):
        kept.append(batch["image"])
        return batch | {"first": kept[0][0, 0, 0, 0].item(), "alias": batch["image"][:]}

    for batch in fl.DataLoader(FunctionDataset(40, create_image_sample), 2, num_workers=1, transform=retain_images):
        batch["image"].fill_(-1)
        assert batch["first"] == 0 and batch["alias"].min() >= 0


def test_batch_held_by_forked_child_is_not_overwritten():
    batches = iter(fl.DataLoader(FunctionDataset(60, create_image_sample), 2, num_workers=1))
    batch = next(batches)["image"].numpy()
    read_descriptor, write_descriptor = os.pipe()
    if not (child := os.fork()):
        os.read(read_descriptor, 1)
        os._exit(int(batch.max()))
    del batch
    assert sum(1 for _ in batches) == 29
    os.write(write_descriptor, b"!")
    os.close(read_descriptor), os.close(write_descriptor)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


@pytest.mark.parametrize("persistent", [False, True])
def test_forked_loader_does_not_overwrite_batches_of_original(persistent):
    loader = fl.DataLoader(FunctionDataset(20, create_image_sample), 2, num_workers=1, persistent_workers=persistent)
    assert sum(1 for _ in loader) == 10
    read_descriptor, write_descriptor = os.pipe()
    if not (child := os.fork()):
        try:
            os.read(read_descriptor, 1)
            for batch in loader:
                batch["image"].numpy()[:] = -1
            loader.close()
        finally:
            os._exit(0)
    kept = take_batches(iter(loader), 2)
    os.write(write_descriptor, b"!")
    os.close(read_descriptor), os.close(write_descriptor), os.waitpid(child, 0)
    assert_same(kept, take_batches(iter(fl.DataLoader(FunctionDataset(20, create_image_sample), 2)), 2))


def test_new_workers_do_not_overwrite_batches_of_previous_epoch():
    loader = fl.DataLoader(FunctionDataset(20, create_image_sample), 2, shuffle=True, num_workers=2)
    kept = [batch for _ in range(4) for index, batch in enumerate(loader) if index % 5 == 4]
    assert all(batch["image"].amax((1, 2, 3)).tolist() == batch["id"].tolist() for batch in kept)


@pytest.mark.parametrize("iteration_count", [20, pytest.param(200, marks=pytest.mark.slow)])
def test_epochs_and_abandoned_iterations_leak_nothing(iteration_count):
    code = f"""
        import gc, psutil, threading, feedline as fl
        from tests.support.datasets import FunctionDataset, create_image_sample
        gc.disable()  # resources must be freed without it
        def measure_resources():
            processes = [psutil.Process(), *psutil.Process().children()]
            descriptors = sum(process.num_fds() for process in processes)
            memory = sum(process.memory_info().rss for process in processes)
            return len(processes), threading.active_count(), descriptors, memory
        def check_no_leak(round_count, run_round):
            for _ in range(20):
                run_round()
            baseline = measure_resources()
            for _ in range(round_count):
                run_round()
            final = measure_resources()
            assert final[:3] == baseline[:3] and final[3] < baseline[3] + 2**24, (baseline, final)
        for options in (dict(), dict(num_workers=2, persistent_workers=True)):
            loader = fl.DataLoader(FunctionDataset(8, create_image_sample), 2, shuffle=True, **options)
            check_no_leak({5 * iteration_count}, lambda: sum(1 for _ in loader))
        check_no_leak({iteration_count}, lambda: (next(iter(loader)), sum(1 for _ in loader)))
        loader = fl.DataLoader(FunctionDataset(80, create_image_sample), 2, num_workers=2, device="meta")
        check_no_leak({iteration_count}, lambda: next(iter(loader)))
        print(len(psutil.Process().children()))
    """
    assert run_python(code) == "0\n"


@pytest.mark.parametrize(("prefetch_factor", "batch_size"), [(512, 4), (2000, 1), (400, 1024)])
def test_large_prefetch_factor_does_not_deadlock(prefetch_factor, batch_size):
    loader = fl.DataLoader(range(1200 * batch_size), batch_size, num_workers=2, prefetch_factor=prefetch_factor)
    assert torch.cat(list(loader)).tolist() == list(range(1200 * batch_size))


@pytest.mark.parametrize(("worker_count", "size"), [(1, 40_000), (1, 100), (0, 40_000)])
def test_views_survive_sending_batch_through_multiprocessing_queue(worker_count, size):
    dataset = FunctionDataset(80, lambda index: torch.full((size,), float(index)))
    views = []
    for step, batch in enumerate(fl.DataLoader(dataset, 4, num_workers=worker_count)):
        if step < 4:
            views += [batch.numpy(), np.from_dlpack(batch)]
            batch.share_memory_()  # as a queue does
    assert [view[0, :3].tolist() for view in views] == [[4 * (index // 2)] * 3 for index in range(8)]
