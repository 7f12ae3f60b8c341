"""Random sequences of events against a reference model: no sample of an epoch is lost or repeated.

Map-style datasets run on simulated ranks. Sharded streams need collectives, so every real rank runs the same seeded
machine.
"""

import itertools

import numpy as np
import pytest
import torch.distributed as dist
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from torch.utils import data

import feedline as fl
from tests.support.datasets import FunctionDataset, ResumableSampler, ResumableStream, Stream, create_generator_sample
from tests.support.rank_pool import gather_objects, run_on_ranks
from tests.support.resuming import copy_through_file

SIZE = 36
STORE = fl.open({"id": np.arange(SIZE), "length": np.arange(SIZE) % 3 + 1})
DATASET = FunctionDataset(SIZE, create_generator_sample)
EXECUTORS = {
    "inline": {},
    "threads": {"num_workers": 2, "worker_type": "thread"},
    "processes": {"num_workers": 2, "persistent_workers": True},
}


class EpochSampler(ResumableSampler):
    def set_epoch(self, epoch):
        self.pass_count, self.offset = epoch, 0


class RestartingStream(ResumableStream):
    """An abandoned pass leaves no offset behind for the next."""

    loaded_offset = 0

    def __iter__(self):
        self.offset, self.loaded_offset = self.loaded_offset, 0
        return super().__iter__()

    def state_dict(self):
        return {"offset": self.offset, "epoch": self.epoch}

    epoch = 0

    def set_epoch(self, epoch):
        self.loaded_offset *= epoch == self.epoch
        self.epoch = epoch

    def load_state_dict(self, state):
        self.loaded_offset, self.epoch = state["offset"], state["epoch"]


def get_own_ids(rank, world_size):
    """Rank 0 has the most."""
    return [sample_id for sample_id in range(SIZE) if max(sample_id % (world_size + 2) - 2, 0) == rank]


# For each source: the loader's arguments on one rank. The first five can resume on another world size.
SOURCES = {
    "store": lambda *shard: {"dataset": STORE, "batch_size": 2, "shuffle": True, "shard": shard},
    "dataset": lambda *shard: {"dataset": DATASET, "batch_size": 2, "shuffle": True, "shard": shard},
    "budget": lambda *shard: {"dataset": STORE, "max_tokens": 7, "length": "length", "shuffle": True, "shard": shard},
    "mix": lambda *shard: {"dataset": fl.mix([STORE], [1]), "batch_size": 2, "shard": shard},
    "sharded sampler": lambda *shard: {
        "dataset": STORE,
        "batch_size": 2,
        "sampler": EpochSampler(SIZE),
        "shard": shard,
    },
    "DistributedSampler": lambda rank, world_size: {
        "dataset": DATASET,
        "batch_size": 2,
        "sampler": data.DistributedSampler(DATASET, world_size, rank),
    },
}
UNSHARDED_SOURCES = {
    "unsharded store": lambda *_: {"dataset": STORE, "batch_size": 5, "shuffle": True},
    "RandomSampler": lambda *_: {"dataset": DATASET, "batch_size": 5, "sampler": data.RandomSampler(DATASET)},
    "stateful sampler": lambda *_: {"dataset": DATASET, "batch_size": 5, "sampler": EpochSampler(SIZE)},
    "stream": lambda *_: {"dataset": Stream(range(SIZE), create_generator_sample), "batch_size": 5},
    "stateful stream": lambda *_: {"dataset": RestartingStream(range(SIZE)), "batch_size": 5},
}
SHARDED_STREAMS = {
    "shared": lambda *_: {"dataset": RestartingStream(range(SIZE)), "batch_size": 2, "shard": True},
    "split": lambda *shard: {"dataset": Stream(get_own_ids(*shard)), "batch_size": 2, "shard": True},
}


class LoaderMachine(RuleBasedStateMachine):
    """The model is an epoch number and the set of ids that this epoch has delivered."""

    def __init__(self, source_name, executor_name, world_sizes, is_distributed=False):
        super().__init__()
        self.get_arguments = (SOURCES | UNSHARDED_SOURCES | SHARDED_STREAMS)[source_name]
        self.options = EXECUTORS[executor_name]
        self.world_sizes, self.is_distributed = world_sizes, is_distributed
        self.is_sharded = source_name not in UNSHARDED_SOURCES
        self.is_elastic = source_name in SOURCES and source_name != "DistributedSampler"
        self.loaders, self.iterators, self.checkpoint = [], None, None
        self.epoch, self.delivered = 0, set()
        # Where the next iteration starts, and whether it may be dropped after one step without effect.
        self.next_start, self.allows_peek = (0, set()), self.is_sharded
        self.step_count = 0

    def create_loaders(self, world_size):
        self.teardown()
        ranks = [dist.get_rank()] if self.is_distributed else range(world_size)
        self.loaders = [fl.DataLoader(**self.get_arguments(rank, world_size), seed=7, **self.options) for rank in ranks]
        self.world_size, self.iterators = world_size, None

    def teardown(self):
        for loader in self.loaders:
            loader.close()

    @initialize(world_size_index=st.integers(0, 3))
    def start_job(self, world_size_index):
        self.create_loaders(self.world_sizes[world_size_index % len(self.world_sizes)])

    @rule(step_count=st.sampled_from([1, 1, 2, 3, 40]))
    def iterate_steps(self, step_count):
        if self.iterators is None:
            self.iterators, self.step_count = list(map(iter, self.loaders)), 0
            self.epoch, self.delivered = self.next_start[0], set(self.next_start[1])
        for _ in range(step_count):
            shards = [batch and batch["id"].tolist() for batch in (next(each, None) for each in self.iterators)]
            shards = [shard for own in gather_objects(shards) for shard in own] if self.is_distributed else shards
            if None in shards:
                assert not any(shards) and self.delivered == set(range(SIZE))
                self.iterators, self.epoch, self.delivered = None, self.epoch + 1, set()
                self.next_start, self.allows_peek = (self.epoch, set()), self.is_sharded
                return
            ids = list(itertools.chain(*shards))
            assert len(set(ids)) == len(ids) and not self.delivered & set(ids)
            self.delivered |= set(ids)
            self.step_count += 1

    @precondition(lambda self: self.iterators and (self.step_count > 1 or self.allows_peek or not self.is_sharded))
    @rule()
    def break_loop(self):
        self.iterators = None
        if self.step_count == 1 and self.allows_peek and len(self.delivered) < SIZE:
            self.allows_peek = False
        else:
            self.next_start, self.allows_peek = (self.epoch + 1, set()), self.is_sharded

    @precondition(lambda self: self.iterators and self.step_count > 1 and len(self.delivered) < SIZE)
    @rule(step_count=st.sampled_from([1, 2, 40]), is_on_all_ranks=st.booleans())
    def use_second_iterator(self, step_count, is_on_all_ranks):
        for loader in self.loaders[: None if is_on_all_ranks else 1]:
            assert list(itertools.islice(loader, step_count)) or isinstance(loader.dataset, ResumableStream)
        self.iterate_steps(1)

    @rule(epoch=st.integers(0, 3))
    def set_epoch(self, epoch):
        is_restored = self.iterators is None and self.next_start[1]
        if self.iterators is not None and self.step_count == 1 and self.next_start[1]:
            is_restored = self.allows_peek and len(self.delivered) < SIZE
        if self.checkpoint and len(self.checkpoint[2]) == SIZE and self.checkpoint[1] == epoch:
            return  # this may name a completed epoch, which other tests cover
        self.iterators = None
        for loader in self.loaders:
            loader.set_epoch(epoch)
        is_kept = is_restored and epoch == self.next_start[0]
        self.next_start = self.next_start if is_kept else (epoch, set())
        self.epoch, self.delivered = epoch, set(self.next_start[1])
        self.allows_peek = self.is_sharded or bool(is_kept)

    @rule(rank=st.integers(0, 3))
    def save_state(self, rank):
        state = copy_through_file(self.loaders[rank % len(self.loaders)].state_dict())
        self.checkpoint = state, self.epoch, set(self.delivered), self.world_size
        assert state["epoch"] == self.epoch or (len(self.delivered), state["epoch"]) == (SIZE, self.epoch + 1)

    @precondition(lambda self: self.checkpoint)
    @rule(world_size_index=st.integers(0, 3), is_new_job=st.booleans())
    def load_state(self, world_size_index, is_new_job):
        state, epoch, delivered, world_size = self.checkpoint
        # With few samples left, a larger world cannot be balanced.
        if self.is_elastic and len(delivered) < SIZE // 2:
            world_size = self.world_sizes[world_size_index % len(self.world_sizes)]
        if is_new_job or world_size != self.world_size:
            self.create_loaders(world_size)
        self.iterators = None
        for loader in self.loaders:
            loader.load_state_dict(state)
        self.epoch, self.delivered = epoch, set(delivered)
        self.next_start = (epoch + 1, set()) if len(delivered) == SIZE else (epoch, set(delivered))
        self.allows_peek = True


def run_machine(example_count, *arguments, **options):
    machine_settings = settings(
        max_examples=example_count, stateful_step_count=20, report_multiple_bugs=False, **options
    )
    run_state_machine_as_test(seed(0)(lambda: LoaderMachine(*arguments)), settings=machine_settings)


@pytest.mark.parametrize("executor_name", EXECUTORS)
@pytest.mark.parametrize("source_name", SOURCES | UNSHARDED_SOURCES)
def test_no_sample_is_lost_or_repeated(source_name, executor_name):
    example_count = settings().max_examples // {"inline": 5, "threads": 12, "processes": 40}[executor_name]
    run_machine(example_count, source_name, executor_name, (1, 2, 3, 4) if source_name in SOURCES else (1,))


@run_on_ranks(3, *(pytest.param(world_size, marks=pytest.mark.slow) for world_size in (2, 4)))
@pytest.mark.parametrize("executor_name", EXECUTORS)
@pytest.mark.parametrize("source_name", SHARDED_STREAMS)
def test_no_sample_of_sharded_stream_is_lost_or_repeated(world_size, source_name, executor_name):
    options = {"derandomize": True, "deadline": None, "database": None, "phases": [Phase.generate]}
    options["suppress_health_check"] = list(HealthCheck)
    example_count = 2 if executor_name == "processes" else 5
    run_machine(example_count, source_name, executor_name, (world_size,), True, **options)
