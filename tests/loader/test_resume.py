"""Every kind of order resumes exactly, from every step."""

import json
import random

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data
from torchdata.stateful_dataloader import sampler as torchdata_samplers

import feedline as fl
from tests.support.datasets import (
    FunctionDataset,
    GloballyShuffledStream,
    PassCountingStream,
    ResumableSampler,
    ResumableStream,
    Stream,
    create_generator_sample,
    create_numbered_sample,
    create_random_sample,
    fail_every_fifth,
)
from tests.support.helpers import assert_same, collect_ids, take_batches
from tests.support.resuming import check_resume_from_every_step


def create_documents(size, first_id=0):
    return fl.open({"tokens": [100 * (first_id + index) + np.arange(1 + index * 5 % 7) for index in range(size)]})


def create_random_dataset(size):
    return FunctionDataset(size, create_random_sample)


class CountingIterator:
    def __init__(self, size):
        self.size, self.index = size, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.index == self.size:
            raise StopIteration
        self.index += 1
        return self.index - 1

    def state_dict(self):
        return {"index": self.index}

    def load_state_dict(self, state):
        self.index = state["index"]


class IteratorStateStream(data.IterableDataset):
    def __iter__(self):
        return CountingIterator(7)


class ResettingStream(CountingIterator, data.IterableDataset):
    def __init__(self):
        self.size = 7

    def __iter__(self):
        self.index = 0
        return self


class LateCursorStream(data.IterableDataset):
    def __iter__(self):
        self.cursor = CountingIterator(7)
        return self

    def __next__(self):
        return next(self.cursor)

    def state_dict(self):
        return self.cursor.state_dict()

    def load_state_dict(self, state):
        self.cursor.load_state_dict(state)


class RestartingSampler:
    """As in torchdata, `__iter__` starts over unless a state was just loaded, and the offset stays at the end."""

    offset = loaded_offset = 0

    def __len__(self):
        return 7

    def __iter__(self):
        self.offset, self.loaded_offset = self.loaded_offset, 0
        for index in np.random.permutation(7).tolist()[self.offset :]:
            self.offset += 1
            yield index

    def state_dict(self):
        return {"offset": self.offset}

    def load_state_dict(self, state):
        self.loaded_offset = state["offset"]


class RestartingStream(RestartingSampler, data.IterableDataset):
    pass


class GeneratorSavingDataset(FunctionDataset):
    def state_dict(self):
        return {"generator": torch.get_rng_state()}

    def load_state_dict(self, state):
        torch.set_rng_state(state["generator"])


class SelfAdvancingSampler:
    """Has no `state_dict`, but carries a counter, a generator and a shuffled list from one pass to the next."""

    def __init__(self):
        self.pass_count, self.generator, self.indices = 0, random.Random(0), list(range(7))

    def __iter__(self):
        self.pass_count += 1
        self.generator.shuffle(self.indices)
        return iter(np.roll(self.indices, self.pass_count).tolist())


class SelfAdvancingStream(SelfAdvancingSampler, data.IterableDataset):
    pass


class GeneratorRestoringStream(ResumableStream):
    def state_dict(self):
        return {"offset": self.offset, "generator": torch.get_rng_state()}

    def load_state_dict(self, state):
        self.offset = state["offset"]
        torch.set_rng_state(state["generator"])


class FileShufflingStream(ResumableStream):
    """Shuffles each file of four samples when it gets there."""

    def __iter__(self):
        for start in range(self.offset // 4 * 4, len(self.ids), 4):
            for sample_id in random.sample(self.ids[start : start + 4], 4)[self.offset - start :]:
                self.offset += 1
                yield self.create_sample(sample_id)
        self.offset = 0


class BufferShufflingStream(data.IterableDataset):
    """Its draws decide its state."""

    def __init__(self):
        self.offset, self.buffer = 0, []

    def __iter__(self):
        order = np.random.permutation(14).tolist()
        while self.offset < len(order) or self.buffer:
            added = order[self.offset : self.offset + 4 - len(self.buffer)]
            self.buffer, self.offset = self.buffer + added, self.offset + len(added)
            yield self.buffer.pop(random.randrange(len(self.buffer)))
        self.offset = 0

    def state_dict(self):
        return {"offset": self.offset, "buffer": self.buffer}

    def load_state_dict(self, state):
        vars(self).update(state)


class GloballyShuffledSampler(ResumableSampler):
    def __iter__(self):
        for index in np.random.permutation(self.size).tolist()[self.offset :]:
            self.offset += 1
            yield index
        self.offset = 0


class LazyBatchSampler:
    def __iter__(self):
        return (random.sample(range(9), random.randint(1, 3)) for _ in range(4))


class NumpyGeneratorSampler:
    def __init__(self):
        self.generator = np.random.default_rng()

    def __iter__(self):
        return iter(self.generator.permutation(7))


class CountingDataset(data.Dataset):
    read_count = 0

    def __len__(self):
        return 7

    def __getitem__(self, index):
        self.read_count += 1
        return index, self.read_count

    def state_dict(self):
        return {"read_count": self.read_count}

    def load_state_dict(self, state):
        self.read_count = state["read_count"]


class GrowingDataset(FunctionDataset):
    def set_epoch(self, epoch):
        self.size = 4 + 3 * epoch


def create_sampled_loader(sampler, batch_size=2, **options):
    return fl.DataLoader(create_random_dataset(9), batch_size, sampler=sampler, **options)


def create_hugging_face_stream():
    return datasets.Dataset.from_dict({"id": range(12)}).to_iterable_dataset(num_shards=4)


THREADS = {"num_workers": 2, "worker_type": "thread"}
PERSISTENT = {"num_workers": 2, "persistent_workers": True}
LOADERS = {
    "store": lambda: fl.DataLoader(create_documents(10), 3, shuffle=True),
    "draws": lambda: fl.DataLoader(create_random_dataset(7), 3, shuffle=True, drop_last=True),
    "processes": lambda: fl.DataLoader(create_random_dataset(5), 2, shuffle=True, **PERSISTENT),
    "threads": lambda: fl.DataLoader(FunctionDataset(7, create_generator_sample), 2, shuffle=True, **THREADS),
    "prefetched": lambda: fl.DataLoader(create_random_dataset(7), 2, transform=fl.to_list, device="meta"),
    "budget": lambda: fl.DataLoader(create_documents(12), shuffle=True, max_tokens=14, length="tokens", shard=(1, 2)),
    "dataset state": lambda: fl.DataLoader(CountingDataset(), 2, shuffle=True),
    "dataset state, processes": lambda: fl.DataLoader(CountingDataset(), 3, **PERSISTENT),
    "stateful sampler": lambda: create_sampled_loader(ResumableSampler(7), 3),
    "stateful sampler, even": lambda: create_sampled_loader(ResumableSampler(6), 3),
    "stateful sampler, processes": lambda: create_sampled_loader(ResumableSampler(7), num_workers=1),
    "stateful sampler, sharded": lambda: create_sampled_loader(ResumableSampler(9), shard=(1, 2)),
    "stateful sampler, global shuffle": lambda: create_sampled_loader(GloballyShuffledSampler(7), seed=0),
    "restarting sampler": lambda: create_sampled_loader(RestartingSampler(), seed=0),
    "restarting sampler, sharded": lambda: create_sampled_loader(RestartingSampler(), shard=(0, 2)),
    "restarting stream": lambda: fl.DataLoader(RestartingStream(), 2),
    "cursor created in __iter__": lambda: fl.DataLoader(LateCursorStream(), 2),
    "dataset state with a generator": lambda: fl.DataLoader(GeneratorSavingDataset(9, int), 5, shuffle=True),
    "self-advancing sampler": lambda: create_sampled_loader(SelfAdvancingSampler()),
    "self-advancing stream": lambda: fl.DataLoader(SelfAdvancingStream(), 2),
    "self-advancing stream, persistent": lambda: fl.DataLoader(SelfAdvancingStream(), 4, **PERSISTENT),
    "chained streams": lambda: fl.DataLoader(PassCountingStream(range(3)) + PassCountingStream(range(3, 7)), 2),
    "Hugging Face stream, shuffled": lambda: fl.DataLoader(create_hugging_face_stream().shuffle(0, buffer_size=5), 4),
    "length that grows with the epoch": lambda: fl.DataLoader(GrowingDataset(4, int), 2, shuffle=True),
    "list": lambda: create_sampled_loader([4, 1, 1, 7, 0]),
    "DistributedSampler": lambda: create_sampled_loader(data.DistributedSampler(range(9), 2, 1)),
    "RandomSampler": lambda: create_sampled_loader(data.RandomSampler(range(9))),
    "RandomSampler, seed": lambda: create_sampled_loader(data.RandomSampler(range(9)), seed=1),
    "RandomSampler, sharded": lambda: create_sampled_loader(data.RandomSampler(range(9)), shard=(0, 2)),
    "RandomSampler, generator": lambda: create_sampled_loader(
        data.RandomSampler(range(8), generator=torch.Generator())
    ),
    "WeightedRandomSampler": lambda: create_sampled_loader(data.WeightedRandomSampler(range(1, 10), 7)),
    "SubsetRandomSampler": lambda: create_sampled_loader(data.SubsetRandomSampler([8, 6, 4, 2, 0]), None),
    "NumPy generator": lambda: create_sampled_loader(NumpyGeneratorSampler()),
    "lazy batch sampler": lambda: fl.DataLoader(create_random_dataset(9), batch_sampler=LazyBatchSampler(), seed=0),
    "torchdata RandomSampler": lambda: create_sampled_loader(torchdata_samplers.RandomSampler(range(9))),
    "torchdata BatchSampler": lambda: fl.DataLoader(
        create_random_dataset(9),
        batch_sampler=torchdata_samplers.BatchSampler(torchdata_samplers.RandomSampler(range(9)), 2, False),
    ),
    "torchdata StatefulDistributedSampler": lambda: create_sampled_loader(
        torchdata_samplers.StatefulDistributedSampler(range(9), 2, 1)
    ),
    "stateless stream": lambda: fl.DataLoader(Stream(range(7), create_random_sample), 3),
    "stateless stream, processes": lambda: fl.DataLoader(Stream(range(9), create_random_sample), 2, num_workers=2),
    "stateless stream, threads": lambda: fl.DataLoader(Stream(range(7), create_generator_sample), 2, **THREADS),
    "stream": lambda: fl.DataLoader(ResumableStream(range(7)), 3),
    "stream, draws": lambda: fl.DataLoader(ResumableStream(range(12), create_random_sample), 2),
    "stream, processes": lambda: fl.DataLoader(ResumableStream(range(7), create_random_sample), 2, num_workers=2),
    "stream, threads": lambda: fl.DataLoader(ResumableStream(range(9), create_generator_sample), 2, **THREADS),
    "pass count": lambda: fl.DataLoader(PassCountingStream(range(7), create_random_sample), 3),
    "pass count, even": lambda: fl.DataLoader(PassCountingStream(range(6), create_random_sample), 3),
    "pass count, persistent": lambda: fl.DataLoader(PassCountingStream(range(7)), 2, **PERSISTENT),
    "iterator state": lambda: fl.DataLoader(IteratorStateStream(), 2),
    "cursor reset in __iter__": lambda: fl.DataLoader(ResettingStream(), None),
    "cursor reset in __iter__, processes": lambda: fl.DataLoader(ResettingStream(), 3, num_workers=1),
    "global shuffle": lambda: fl.DataLoader(GloballyShuffledStream(range(13)), 2),
    "global shuffle, draws": lambda: fl.DataLoader(GloballyShuffledStream(range(13), create_random_sample), 2),
    "shuffle in each file": lambda: fl.DataLoader(FileShufflingStream(range(20)), 3),
    "shuffle buffer": lambda: fl.DataLoader(BufferShufflingStream(), 2),
    "restored generator": lambda: fl.DataLoader(GeneratorRestoringStream(range(6), create_random_sample), None),
    "Hugging Face stream": lambda: fl.DataLoader(create_hugging_face_stream(), 4),
}


@pytest.mark.parametrize("name", LOADERS)
def test_resume_is_exact_from_every_step(name):
    check_resume_from_every_step(LOADERS[name])


@pytest.mark.parametrize("options", [{"sampler": GloballyShuffledSampler(7)}, {"batch_sampler": LazyBatchSampler()}])
def test_sampler_that_draws_from_callers_generators_resumes_its_epoch(options):
    loader, resumed = (fl.DataLoader(create_random_dataset(9), **options) for _ in range(2))
    batches = iter(loader)
    for _ in range(2):
        next(batches), random.random(), np.random.rand()
    state, expected = json.loads(json.dumps(loader.state_dict())), list(batches)
    resumed.load_state_dict(state)
    assert_same(list(resumed), expected)


@pytest.mark.parametrize("worker_count", [0, 1])
@pytest.mark.parametrize(
    "get_arguments",
    [
        lambda: {"dataset": range(7), "sampler": torchdata_samplers.StatefulDistributedSampler(range(7), 1, 0)},
        lambda: {"dataset": range(7), "sampler": RestartingSampler()},
        lambda: {"dataset": range(7), "sampler": RestartingSampler(), "shard": (0, 1)},
        lambda: {"dataset": RestartingStream()},
    ],
)
def test_source_that_starts_over_delivers_whole_epochs_after_any_event(get_arguments, worker_count):
    def create_loader():
        return fl.DataLoader(**get_arguments(), num_workers=worker_count, worker_type="thread")

    def check_epoch(loader):
        assert sorted(map(int, loader)) == list(range(7))

    loader, resumed = create_loader(), create_loader()
    for prepare_loader in [list, iter, lambda each: take_batches(each, 1), lambda each: take_batches(each, 3)]:
        for sets_epoch in (False, True):
            prepare_loader(loader)
            iter(loader)
            if sets_epoch:
                loader.set_epoch(9)
            resumed.load_state_dict(loader.state_dict())
            check_epoch(loader), check_epoch(resumed)


def test_replay_that_differs_is_error():
    class UnseededStream(Stream):
        def get_ids(self):
            return np.random.default_rng().permutation(50).tolist()

    class UnseededSampler:
        __iter__ = lambda self: iter(UnseededStream.get_ids(self))  # noqa: E731
        __len__ = lambda self: 50  # noqa: E731

    for create_loader, create_other in [
        (lambda: fl.DataLoader(UnseededStream(None), 4), None),
        (lambda: fl.DataLoader(Stream(range(50)), 4), lambda: fl.DataLoader(Stream(range(9)), 4)),
        (lambda: fl.DataLoader(range(50), 4, sampler=UnseededSampler()), None),
        (lambda: fl.DataLoader(range(50), 4, sampler=UnseededSampler(), shard=(0, 2)), None),
    ]:
        loader, resumed = create_loader(), (create_other or create_loader)()
        take_batches(loader, 3)
        resumed.load_state_dict(loader.state_dict())
        with pytest.raises(RuntimeError, match=r"cannot resume .*replaying"):
            list(resumed)


def test_stream_replay_passes_errors_that_user_caught():
    class RecoveringStream(Stream):
        def __iter__(self):
            return map(fail_every_fifth, self.ids)

    loader, resumed = (fl.DataLoader(RecoveringStream(range(8))) for _ in range(2))
    batches = iter(loader)
    with pytest.raises(OSError, match="cannot read 3"):
        list(batches)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert collect_ids(resumed) == [5, 6, 7]


@pytest.mark.parametrize(("create_sample", "reread_count"), [(create_numbered_sample, 0), (create_random_sample, 20)])
@pytest.mark.parametrize("is_stream", [False, True])
def test_resume_reads_few_delivered_samples_again(is_stream, create_sample, reread_count):
    read_ids = []

    def create_loader():
        def read_sample(index):
            read_ids.append(index)
            return create_sample(index)

        return fl.DataLoader(
            ResumableStream(range(100), read_sample) if is_stream else FunctionDataset(100, read_sample), 10
        )

    loader, resumed = create_loader(), create_loader()
    take_batches(loader, 9)
    resumed.load_state_dict(loader.state_dict())
    assert collect_ids(resumed) == list(range(90, 100)) and len(read_ids) == 100 + reread_count * is_stream


def test_state_from_before_first_batch_rewinds_stream():
    class OneShotStream(CountingIterator, data.IterableDataset):
        pass

    loader = fl.DataLoader(OneShotStream(3), None)
    state = loader.state_dict()
    assert [list(loader), list(loader)] == [[0, 1, 2], []]
    loader.load_state_dict(state)
    assert list(loader) == [0, 1, 2]


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"sampler": data.RandomSampler(range(4))}])
def test_state_from_before_first_batch_holds_seed(options):
    loader, resumed = (fl.DataLoader(create_random_dataset(4), 2, **options) for _ in range(2))
    resumed.load_state_dict(loader.state_dict())
    assert_same(list(resumed), list(loader))


def test_stream_longer_than_its_length_loses_nothing():
    class UnderstatedStream(ResumableStream):
        def __len__(self):
            return 4

    loader, resumed = (fl.DataLoader(UnderstatedStream(range(8)), 2) for _ in range(2))
    delivered = collect_ids(take_batches(loader, 2))
    resumed.load_state_dict(loader.state_dict())
    assert delivered + collect_ids(resumed) == list(range(8))


def test_another_batch_size_continues_with_remaining_samples():
    first, second = (fl.DataLoader(FunctionDataset(20, create_numbered_sample), size, True) for size in (3, 5))
    delivered = collect_ids(take_batches(first, 2))
    second.load_state_dict(first.state_dict())
    assert sorted(delivered + collect_ids(second)) == list(range(20))


@pytest.mark.parametrize("worker_type", ["process", "thread"])
@pytest.mark.parametrize("sampler", [None, data.RandomSampler(range(1, 12), generator=torch.Generator())])
def test_batches_out_of_order_resume_without_loss(sampler, worker_type, tmp_path):
    order = list(range(12))

    def create_sample(index):
        while index == order[0] and not (tmp_path / "release").exists():
            pass
        return create_numbered_sample(index)

    if sampler is not None:
        sampler.generator.manual_seed(0)
        order = list(sampler)
        sampler.generator.manual_seed(0)
    options = {"sampler": sampler, "num_workers": 2, "in_order": False, "worker_type": worker_type}
    loader, resumed = (fl.DataLoader(FunctionDataset(12, create_sample), **options) for _ in range(2))
    batches = iter(loader)
    delivered = collect_ids(take_batches(batches, 3))
    (tmp_path / "release").touch()
    resumed.load_state_dict(loader.state_dict())
    assert order[0] not in delivered
    assert sorted(delivered + collect_ids(batches)) == sorted(delivered + collect_ids(resumed)) == sorted(order)


@st.composite
def generate_loader_factories(draw):
    sources = [create_documents(draw(st.integers(1, 14)), 50 * index) for index in range(draw(st.integers(1, 2)))]
    if draw(st.booleans()):
        sources = [fl.pack(source, "tokens", 7) for source in sources]
    options = {"shuffle": draw(st.booleans()), "remainder": draw(st.sampled_from(["balance", "uneven", "repeat"]))}
    options |= draw(st.sampled_from([{"batch_size": 1}, {"batch_size": 3}, {"max_tokens": 21, "length": "tokens"}]))

    def create_loader(rank, world_size):
        dataset = fl.mix(sources, [1, 2]) if len(sources) > 1 else sources[0]
        return fl.DataLoader(dataset, shard=(rank, world_size), index_key="index", pad=0, **options)

    return create_loader


def run_ranks(create_loader, world_size, state):
    """Return, for each step of the next iteration, the batches of all ranks and the state of one of them."""
    loaders = [create_loader(rank, world_size) for rank in range(world_size)]
    for loader in loaders:
        loader.load_state_dict(state)
    iterators, steps = list(map(iter, loaders)), []
    while any(batches := [next(iterator, None) for iterator in iterators]):
        states = [loader.state_dict() for loader, batch in zip(loaders, batches) if batch]
        assert states == states[:1] * len(states)
        steps.append((batches, states[0]))
    assert loaders[0].remainder == "uneven" or all(all(batches) for batches, _ in steps)
    return steps


def collect_rows(steps):
    batches = [batch for step_batches, _ in steps for batch in step_batches if batch]
    rows = [(index, row) for batch in batches for index, row in zip(batch["index"].tolist(), batch["tokens"].tolist())]
    return [(index, [token for token in row if token]) for index, row in rows if index >= 0]


@settings(max_examples=settings().max_examples // 6)
@given(generate_loader_factories(), st.lists(st.integers(1, 8), min_size=3, max_size=3), st.integers(0, 2))
def test_no_sample_is_lost_or_repeated_when_world_size_changes(create_loader, world_sizes, epoch):
    def run_epoch(world_size, state):
        try:
            return run_ranks(create_loader, world_size, state)
        except ValueError as error:
            assert create_loader(0, 1).remainder == "balance" and "cannot give each" in str(error)
            return run_ranks(create_loader, 1, state)

    loader = create_loader(0, 1)
    loader.set_epoch(epoch)
    start = loader.state_dict()
    expected = collect_rows(run_epoch(1, start))
    assert sorted(index for index, _ in expected) == list(range(len(loader.dataset)))
    steps = run_epoch(world_sizes[0], start)
    assert collect_rows(steps) == expected and (steps[-1][1]["epoch"], steps[-1][1]["step"]) == (epoch + 1, 0)
    for step_count, (_, state) in enumerate(steps[:-1], 1):
        assert_same(run_epoch(len(steps[0][0]), state), steps[step_count:])
        second = run_epoch(world_sizes[1], state)
        third = run_epoch(world_sizes[2], second[0][1]) if len(second) > 1 else []
        assert collect_rows(steps[:step_count] + second) == expected
        assert collect_rows(steps[:step_count] + second[:1] + third) == expected
