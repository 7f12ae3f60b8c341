"""Jobs that use the training frameworks, on ranks that are reused until a job kills them or fails.

The ranks are forked from a server, which is a fork of the test process from before its first test. So each framework
is imported once.
"""

import atexit
import contextlib
import datetime
import functools
import gc
import importlib
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

TIMEOUT_SECONDS = 100
# Imported on first use, which would be once in every rank.
_LAZY_MODULES = (
    *("torch._dynamo", "torch.distributed.tensor", "torch.distributed.algorithms.ddp_comm_hooks"),
    *("torch.utils.serialization", "torchdata.stateful_dataloader", "feedline.views.mix", "feedline.storage.opening"),
)


def _load_function(function_path):
    module_name, function_name = f"tests.integrations.{function_path}".rsplit(".", 1)
    return getattr(importlib.import_module(module_name), function_name)


def reset_accelerate_state():
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


def _run_rank(rank, world_size, directory, connection):
    if world_size > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        os.environ.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size), OMP_NUM_THREADS="1")
        timeout = datetime.timedelta(seconds=TIMEOUT_SECONDS / 4)
        dist.init_process_group("gloo", f"file://{directory}/store", timeout, world_size=world_size, rank=rank)
    while True:
        function_path, arguments, environment = connection.recv()
        try:
            torch.manual_seed(rank)  # equal seeds would hide inconsistent replicas
            with mock.patch.dict(os.environ, environment), contextlib.chdir("."):
                result = _load_function(function_path)(*arguments), None
            gc.collect()  # closes the job's loaders
            reset_accelerate_state()
            if world_size > 1:
                dist.barrier()
        except BaseException:
            result = None, f"rank {rank}: {traceback.format_exc()}"
        connection.send(result)


class _Ranks:
    def __init__(self, world_size):
        gc.freeze()  # a collection in a forked rank would copy every page
        self._directory, self._ranks = tempfile.TemporaryDirectory(), []
        for rank in range(world_size):
            connection, rank_connection = multiprocessing.Pipe()
            arguments = rank, world_size, self._directory.name, rank_connection
            self._ranks.append((multiprocessing.Process(target=_run_rank, args=arguments), connection))
            self._ranks[-1][0].start()
            rank_connection.close()

    def run_job(self, job):
        """Return the value, the error message and the exit code of each rank. The code is 0 if it is still running."""
        for _, connection in self._ranks:
            connection.send(job)
        return [self._receive_result(*rank) for rank in self._ranks]

    def _receive_result(self, process, connection):
        if not connection.poll(TIMEOUT_SECONDS):
            return None, f"a rank timed out after {TIMEOUT_SECONDS} seconds", 0
        try:
            return *connection.recv(), 0
        except EOFError:
            process.join()
            return None, None, process.exitcode

    def close(self):
        for process, _ in self._ranks:
            process.kill()
            process.join()
        self._directory.cleanup()


def _serve_jobs(connection, client_connection, output_file):
    client_connection.close()
    for descriptor in (1, 2):
        os.dup2(output_file.fileno(), descriptor)
    os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    multiprocessing.set_start_method("fork", force=True)
    pools = {}
    try:
        while (request := connection.recv()) is not None:
            world_size, job = request
            module_count = len(sys.modules)
            for name in _LAZY_MODULES:
                importlib.import_module(name)
            _load_function(job[0])
            while len(sys.modules) > module_count and pools:  # new ranks inherit the import
                pools.popitem()[1].close()
            if world_size not in pools:
                pools[world_size] = _Ranks(world_size)
            results = pools[world_size].run_job(job)
            if any(error or exit_code for _, error, exit_code in results):
                pools.pop(world_size).close()
            connection.send(results)
    finally:
        for pool in pools.values():
            pool.close()


@functools.cache
def start_job_server():
    """Return the connection to the server, and the file that receives the jobs' output."""
    context, output_file = multiprocessing.get_context("fork"), tempfile.TemporaryFile("a+b", 0)  # noqa: SIM115
    connection, server_connection = context.Pipe()
    context.Process(target=_serve_jobs, args=(server_connection, connection, output_file)).start()
    server_connection.close()
    atexit.register(connection.send, None)
    return connection, output_file


def run_job(world_size, function_path, *arguments, exit_code=0):
    """Return each rank's result of `"module.function"` under tests.integrations."""
    connection, output_file = start_job_server()
    output_file.truncate(0)
    connection.send((world_size, (function_path, arguments, {"FEEDLINE_CACHE_DIR": os.environ["FEEDLINE_CACHE_DIR"]})))
    try:
        values, errors, exit_codes = zip(*connection.recv())
    finally:
        output_file.seek(0)
        print(output_file.read().decode(errors="replace"))
    if any(errors):
        pytest.fail("\n".join(filter(None, errors)), pytrace=False)
    assert exit_codes == (exit_code,) * world_size
    return list(values)


def kill_job():
    """Kill this rank, once all have come this far."""
    try:
        if dist.is_initialized():
            dist.barrier()
    finally:
        os.kill(os.getpid(), signal.SIGKILL)


def check_killed_job_resumes(world_size, function_path, kind, directory, kill_step, *arguments):
    """Compare the batches and final weight of a killed and resumed job with an uninterrupted one's. Return those."""
    expected = run_job(world_size, function_path, kind, directory / "uninterrupted")
    run_job(world_size, function_path, kind, directory / "killed", kill_step, exit_code=-signal.SIGKILL)
    actual = run_job(world_size, function_path, kind, directory / "killed", None, True, *arguments)
    assert actual == [(step_ids[kill_step:], weight) for step_ids, weight in expected]
    return expected


def select_cases(kinds, *default_cases):
    """Return each of `kinds` on one rank and two. Those not in `default_cases` are slow tests."""
    cases = [(world_size, kind) for world_size in (1, 2) for kind in kinds]
    return [pytest.param(*case, marks=() if case in default_cases else pytest.mark.slow) for case in cases]
