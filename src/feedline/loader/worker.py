"""The job that a loader gives to its executor."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, IterDataPipe, MapDataPipe, graph_settings
from torch.utils.data._utils import worker as torch_worker

from feedline.execution.base import TaskRunner, WorkerContext
from feedline.execution.random_state import RandomScope, get_global_states, seed_global_generators
from feedline.loader.epoch_propagation import bind_dataset
from feedline.loader.fetcher import BatchFetcher, EpochContext, FetchOptions
from feedline.loader.iterable_state import load_state
from feedline.loader.position import TargetEpochs
from feedline.loader.ranks import get_default_rank_and_world_size
from feedline.loader.stream_reader import StreamReader, StreamTask
from feedline.sampling.plan import IndexBlock
from feedline.sources.sample_digest import compute_sample_digest


class WorkerRequest(NamedTuple):
    context: EpochContext
    # None asks for the seed salt.
    task: IndexBlock | StreamTask | None

    def __str__(self) -> str:
        return "worker_init_fn" if self.task is None else str(self.task)


@dataclasses.dataclass(frozen=True)
class LoaderJob:
    dataset: Any
    options: FetchOptions
    worker_init_fn: Callable[[int], None] | None
    base_seed: int
    # The epochs that the datasets have as the workers start.
    target_epochs: TargetEpochs
    # For the processes' copies of a map-style dataset to load.
    dataset_states: tuple[Any, ...]
    rank_and_world_size: tuple[int, int] = dataclasses.field(default_factory=get_default_rank_and_world_size)

    def start_worker(self, context: WorkerContext) -> TaskRunner:
        seed_salt = 0
        if context.is_process:
            seed_salt = self._initialize_process(context.worker_id, context.worker_count)
        else:
            if not context.worker_id:
                self._shard_data_pipe(0, 1)
            if self.worker_init_fn is not None:
                self.worker_init_fn(context.worker_id)
        return _LoaderWorker(self, context, seed_salt).run_request

    def _shard_data_pipe(self, worker_id: int, worker_count: int) -> None:
        """Torch's DataPipes expect their loader to set their sharding filter."""
        if isinstance(self.dataset, (IterDataPipe, MapDataPipe)):
            rank, world_size = self.rank_and_world_size
            graph_settings.apply_sharding(self.dataset, world_size * worker_count, rank + worker_id * world_size)

    def _initialize_process(self, worker_id: int, worker_count: int) -> int:
        """Return a digest of the seeds that `worker_init_fn` sets, or 0 if it sets none."""
        seed, seed_salt = self.base_seed + worker_id, 0
        seed_global_generators(self.base_seed, worker_id)
        torch.default_generator.manual_seed(seed)
        # This is what torch.utils.data.get_worker_info() returns.
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=worker_id, num_workers=worker_count, seed=seed, dataset=self.dataset
        )
        self._shard_data_pipe(worker_id, worker_count)
        if self.worker_init_fn is not None:
            earlier_states = get_global_states()
            self.worker_init_fn(worker_id)
            changed_states = [state for name, state in get_global_states().items() if state != earlier_states[name]]
            seed_salt = compute_sample_digest(changed_states) if changed_states else 0
        if self.dataset_states:
            load_state(self.dataset, self.dataset_states[worker_id])
        return seed_salt


class _LoaderWorker:
    def __init__(self, job: LoaderJob, worker: WorkerContext, seed_salt: int) -> None:
        self._job, self._worker, self._seed_salt = job, worker, seed_salt
        self._target_epochs = job.target_epochs
        self._context: EpochContext | None = None

    def run_request(self, request: WorkerRequest) -> Iterable[Any]:
        context, task = request
        if task is None:
            return [self._seed_salt]
        if context is not self._context and context != self._context:
            self._begin_epoch(context)
        if type(task) is IndexBlock:
            return self._fetcher.fetch_batches(task)
        assert isinstance(task, StreamTask)
        return [self._stream_reader.run_task(task)]

    def _begin_epoch(self, context: EpochContext) -> None:
        job, worker = self._job, self._worker
        dataset, binding = bind_dataset(job.dataset, context.target_epochs, job.options.propagate_epoch)
        if worker.is_process and context.target_epochs[1:] != self._target_epochs[1:]:
            binding.force_epochs()
        self._fetcher = BatchFetcher(
            dataset,
            None if worker.is_process else binding,  # nothing else reads a process's copy
            job.options,
            context,
            worker.allocator,
            RandomScope(owns_globals=worker.is_process),
            worker.worker_id if worker.is_process else 0,
        )
        if isinstance(dataset, IterableDataset):
            self._stream_reader = StreamReader(self._fetcher, binding)
        self._context, self._target_epochs = context, context.target_epochs
