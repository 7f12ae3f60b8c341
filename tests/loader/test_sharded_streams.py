"""Iterable datasets on real gloo ranks. Each rank checks what all of them received."""

import itertools
import tempfile

import datasets
import numpy as np
import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.utils import data

import feedline as fl
from tests.support.datasets import (
    GloballyShuffledStream,
    ResumableStream,
    Stream,
    create_generator_sample,
    create_numbered_sample,
    create_random_sample,
    fail_every_fifth,
)
from tests.support.helpers import assert_same, collect_ids, take_batches
from tests.support.rank_pool import gather_objects, run_on_ranks
from tests.support.resuming import check_resume_from_every_step


def gather_ids(batches, max_batch_size):
    """Return the sorted ids of all ranks, which must have taken equally many steps."""
    shards = gather_objects([batch["id"].tolist() for batch in batches])
    assert len(set(map(len, shards))) == 1
    assert all(0 < len(batch) <= max_batch_size for shard in shards for batch in shard)
    return sorted(sample_id for shard in shards for batch in shard for sample_id in batch)


def get_own_ids(sizes):
    """Return this rank's part of `range(sum(sizes))`."""
    offsets = [0, *itertools.accumulate(sizes)]
    return range(offsets[dist.get_rank()], offsets[dist.get_rank() + 1])


def test_sharded_stream_needs_process_group():
    with pytest.raises(RuntimeError, match="needs a process group"):
        iter(fl.DataLoader(Stream(range(4)), shard=(0, 2)))


@run_on_ranks(2, 3)
def test_shared_stream_delivers_each_sample_once(world_size):
    for size, batch_size in itertools.product((0, *range(world_size, 20)), (2, 3)):
        loader = fl.DataLoader(Stream(range(size), create_random_sample), batch_size, shard=True)
        assert gather_ids(loader, batch_size) == list(range(size))
    for size, options in itertools.product((5, 26), ({}, {"worker_type": "thread"})):
        loader = fl.DataLoader(Stream(range(size)), 4, shard=True, num_workers=2, **options)
        assert gather_ids(loader, 4) == list(range(size))


@run_on_ranks(2, 3)
def test_ranks_that_run_out_receive_leftovers(world_size):
    for sizes, batch_size in itertools.product(itertools.product((0, 4, 17), repeat=world_size), (2, 3)):
        loader = fl.DataLoader(Stream(get_own_ids(sizes)), batch_size, shard=True)
        assert gather_ids(loader, batch_size) == list(range(sum(sizes)))
    sizes = (31, 2, 9)[:world_size]
    loader = fl.DataLoader(Stream(get_own_ids(sizes)), 3, shard=True, num_workers=2)
    assert gather_ids(loader, 3) == list(range(sum(sizes)))


@run_on_ranks(2)
def test_ranks_with_equal_streams_keep_their_own_batches(world_size):
    stream = Stream(get_own_ids([9, 9]))
    assert_same(list(fl.DataLoader(stream, 2, shard=True)), list(fl.DataLoader(stream, 2)))


@run_on_ranks(2, 3)
def test_other_remainders(world_size):
    sizes = (11, 5, 5)[:world_size]
    own_ids, shared_ids = get_own_ids(sizes), range(13)
    assert collect_ids(fl.DataLoader(Stream(own_ids), 2, shard=True, remainder="uneven")) == list(own_ids)
    assert collect_ids(fl.DataLoader(Stream(own_ids), 2, shard=True, drop_last=True)) == list(own_ids[:4])
    assert gather_ids(fl.DataLoader(Stream(shared_ids), 2, shard=True, drop_last=True), 2) == list(range(12))
    assert set(gather_ids(fl.DataLoader(Stream(shared_ids), 2, shard=True, remainder="repeat"), 2)) == set(shared_ids)
    own_ids = get_own_ids((7, 0, 0))
    assert set(gather_ids(fl.DataLoader(Stream(own_ids), shard=True, remainder="repeat"), 1)) == set(range(7))
    assert len(list(fl.DataLoader(Stream(shared_ids), None, shard=True, remainder="drop"))) == 12 // world_size
    with pytest.raises(ValueError, match=r"end of the stream.*cannot give each"):
        list(fl.DataLoader(Stream(shared_ids), None, shard=True))


@run_on_ranks(2)
def test_global_shuffle_is_same_on_all_ranks(world_size):
    class SelfSplittingStream(GloballyShuffledStream):
        def get_ids(self):
            return super().get_ids()[dist.get_rank() :: world_size]

    def seed_by_rank(worker_id):
        np.random.seed(dist.get_rank())

    for stream_class, options in itertools.product(
        (GloballyShuffledStream, SelfSplittingStream), ({}, {"num_workers": 1, "worker_init_fn": seed_by_rank})
    ):
        loader = fl.DataLoader(stream_class(range(30)), 4, shard=True, **options)
        next(iter(loader))
        epochs = [list(loader), list(loader)]
        assert gather_ids(epochs[0], 4) == gather_ids(epochs[1], 4) == list(range(30))
        assert collect_ids(epochs[0]) != collect_ids(epochs[1])


@run_on_ranks(2)
def test_stream_with_unseeded_generator_is_error_unless_sharding_is_declared(world_size):
    class UnseededStream(Stream):
        def get_ids(self):
            return np.random.default_rng().permutation(self.ids).tolist()

    def add_noise(index):
        return {"id": index, "noise": np.random.default_rng().random()}

    for stream in (UnseededStream(range(30)), Stream(range(30), add_noise), ResumableStream(range(30), add_noise)):
        with pytest.raises(ValueError, match=r"cannot tell whether .* stream_sharding"):
            iter(fl.DataLoader(stream, 4, shard=True))

    class OwnGeneratorStream(Stream):
        def __init__(self, ids, seed):
            super().__init__(ids, lambda index: {"id": index})
            self.generator = np.random.default_rng(seed)

        def get_ids(self):
            return self.generator.permutation(self.ids).tolist()

    with pytest.raises(ValueError, match="cannot tell whether"):
        iter(fl.DataLoader(OwnGeneratorStream(range(30), None), 4, shard=True))
    for ids in (range(30), get_own_ids([20, 10])):
        assert gather_ids(fl.DataLoader(OwnGeneratorStream(ids, 0), 4, shard=True), 4) == list(range(30))
    shuffled_once = Stream(np.random.default_rng(dist.get_rank()).permutation(30).tolist())
    for options in ({}, {"drop_last": True}):
        with pytest.raises(RuntimeError, match="every rank has read the same samples"):
            list(fl.DataLoader(shuffled_once, 4, shard=True, **options))
    with pytest.raises(RuntimeError, match="streams differ"):
        list(fl.DataLoader(UnseededStream(range(90)), 4, shard=True, stream_sharding="loader"))
    loader = fl.DataLoader(UnseededStream(get_own_ids([20, 10])), 4, shard=True, stream_sharding="dataset")
    assert gather_ids(loader, 4) == list(range(30))


@run_on_ranks(2)
def test_streams_that_diverge_are_error(world_size):
    for ids in ([0] * 6 + list(get_own_ids([9, 9])), range(10 + 8 * dist.get_rank())):
        with pytest.raises(RuntimeError, match="streams differ"):
            list(fl.DataLoader(Stream(ids), 2, shard=True))
    loader = fl.DataLoader(Stream([0, 0, *get_own_ids([4, 4])]), 2, shard=True, stream_sharding="dataset")
    assert gather_ids(loader, 2) == [0, 0, 0, 0, *range(8)]


@run_on_ranks(2)
def test_samples_are_compared_by_value(world_size):
    def create_tagged_sample(index):
        return {"id": index, "tags": {f"tag {tag}" for tag in range(9)[:: 1 - 2 * dist.get_rank()]}}

    loader = fl.DataLoader(Stream(range(12), create_tagged_sample), 2, shard=True, as_list="tags")
    assert gather_ids(loader, 2) == list(range(12))


@run_on_ranks(2)
def test_failure_on_one_rank_raises_on_all(world_size):
    stream = Stream(get_own_ids([20, 20]), create_numbered_sample if dist.get_rank() else fail_every_fifth)
    with pytest.raises((OSError, RuntimeError), match="rank 0 failed" if dist.get_rank() else "cannot read 3"):
        list(fl.DataLoader(stream, 2, shard=True))


@run_on_ranks(2, pytest.param(3, marks=pytest.mark.slow))
def test_resume_is_exact_from_every_step(world_size):
    own_ids = get_own_ids((19, 2, 6)[:world_size])
    for stream_class, ids in itertools.product((Stream, ResumableStream, GloballyShuffledStream), (range(19), own_ids)):
        check_resume_from_every_step(lambda: fl.DataLoader(stream_class(ids, create_random_sample), 2, shard=True), 1)  # noqa: B023
    for create_sample, worker_type in ((create_random_sample, "process"), (create_generator_sample, "thread")):
        options = {"num_workers": 2, "worker_type": worker_type, "shard": True}
        check_resume_from_every_step(lambda: fl.DataLoader(ResumableStream(own_ids, create_sample), 3, **options), 1, 1)  # noqa: B023


@run_on_ranks(2)
def test_state_of_shared_stream_serves_any_rank(world_size):
    for ids in (range(21), get_own_ids([12, 9])):
        loader, resumed = (fl.DataLoader(Stream(ids), 2, shard=True) for _ in range(2))
        batches = iter(loader)
        take_batches(batches, 2)
        other_state = gather_objects(loader.state_dict())[1 - dist.get_rank()]
        if ids == range(21):
            resumed.load_state_dict(other_state)
            assert_same(list(resumed), list(batches))
        else:
            with pytest.raises(ValueError, match="each rank must load the state that it saved"):
                resumed.load_state_dict(other_state)


@run_on_ranks(2)
def test_distributed_checkpoint_gives_each_rank_its_own_state(world_size):
    own_ids = get_own_ids([20, 20])
    hugging_face_dataset = datasets.Dataset.from_dict({"id": range(40)})
    for create_loader in [
        lambda: fl.DataLoader(ResumableStream(range(20)), 2, shard=True),
        lambda: fl.DataLoader(ResumableStream(own_ids), 2, shard=True, num_workers=2),
        lambda: fl.DataLoader(Stream(own_ids, create_random_sample), 2),
        lambda: fl.DataLoader(hugging_face_dataset.to_iterable_dataset(4), 2, shard=True),
        lambda: fl.DataLoader(range(40), 2, sampler=data.SubsetRandomSampler(own_ids)),
    ]:
        loader, resumed = create_loader(), create_loader()
        batches = iter(loader)
        take_batches(batches, 3)
        with tempfile.TemporaryDirectory() as own_directory:
            directory = gather_objects(own_directory)[0]
            dcp.save({"loader": loader}, checkpoint_id=directory)
            dcp.load({"loader": resumed}, checkpoint_id=directory)
            dist.barrier()
        assert_same(list(resumed), list(batches))
