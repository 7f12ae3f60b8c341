"""The order in which ranks own blocks, over a source in memory that records what is announced to it."""

import itertools
import json
import pickle

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, assume, example, given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline.sampling import block_sequence, block_windows
from feedline.sampling.shuffle import RangePermutations, hash_indices
from tests.support.block_source import ROW_BYTES, BlockSource, get_length


def create_loader(dataset, rank=0, world_size=1, window_rows=40, **options):
    options = {"shuffle": fl.BlockShuffle(window_rows * ROW_BYTES), "seed": 3} | options
    if "max_tokens" in options:
        options |= {"batch_size": 1, "length": "id"}
    return fl.DataLoader(dataset, shard=(rank, world_size), **options)


def read_ids(loader, step_count=None):
    return [batch["id"].tolist() for batch in itertools.islice(loader, step_count)]


def flatten(batches):
    return list(itertools.chain.from_iterable(batches))


def run_ranks(create_dataset, world_size, state=None, step_count=None, **options):
    """Return each rank's batches and dataset, and the state, which must be the same on all ranks."""
    batches, datasets, states = [], [], []
    for rank in range(world_size):
        datasets.append(create_dataset())
        loader = create_loader(datasets[-1], rank, world_size, **options)
        if state is not None:
            loader.load_state_dict(state)
        batches.append(read_ids(loader, step_count))
        states.append(loader.state_dict())
    assert all(each == states[0] for each in states)
    return batches, datasets, states[0]


@pytest.fixture
def small_rounds(monkeypatch):
    """Small inputs then have several rounds in a window, several entries in a sequence, and a short first window."""
    monkeypatch.setattr(block_windows, "_ROUND_SIZE", 16)
    monkeypatch.setattr(block_sequence, "_RUNS_PER_ENTRY", 3)
    monkeypatch.setattr(block_sequence, "_ENTRIES_PER_PASS", 2)
    monkeypatch.setattr(block_sequence, "FIRST_WINDOW_BYTES", 10 * ROW_BYTES)


block_sizes = st.lists(st.integers(0, 25), min_size=1, max_size=14)
orders = st.fixed_dictionaries(
    {"window_rows": st.sampled_from([1, 40, 1000])}, optional={"shuffle": st.just(False), "max_tokens": st.just(30)}
)
layouts = st.tuples(st.integers(1, 4), st.integers(1, 7), st.sampled_from(["balance", "uneven", "repeat", "drop"]))
with_fixtures = settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])


@given(st.lists(st.integers(1, 300), min_size=1, max_size=5))
@example([70_000])
@settings(max_examples=20)
def test_each_range_is_permuted(sizes):
    permutations = RangePermutations(np.array(sizes), hash_indices(np.arange(len(sizes), dtype=np.uint64), 1))
    for index, size in enumerate(sizes):
        values = permutations.permute_positions(np.full(size, index), np.arange(size))
        assert np.array_equal(np.sort(values), np.arange(size))


@with_fixtures
@given(block_sizes, layouts, orders)
def test_epoch_has_every_sample_once_and_steps_of_full_shuffle(small_rounds, sizes, layout, options):
    world_size, batch_size, remainder = layout
    options, size = options | {"batch_size": batch_size, "remainder": remainder}, sum(sizes)
    try:
        batches, sources, _ = run_ranks(lambda: BlockSource(sizes), world_size, **options)
    except ValueError as error:
        assume("cannot give each" not in str(error))
        raise
    ids = flatten(flatten(batches))
    assert len(set(ids)) == len(ids) or remainder == "repeat"
    assert set(ids) == set(range(size)) or remainder == "drop"
    assert len(set(map(len, batches))) == 1 or remainder == "uneven"
    for rank, source in enumerate(sources):
        assert len(create_loader(source, rank, world_size, **options)) == len(batches[rank])
        assert not source.unannounced_blocks or remainder == "repeat"
        if "max_tokens" in options:
            assert all(len(batch) * get_length(np.array(batch)).max() <= 30 for batch in batches[rank])
        else:
            plain = create_loader(BlockSource(sizes, False), rank, world_size, **options | {"shuffle": True})
            assert list(map(len, batches[rank])) == list(map(len, read_ids(plain)))


@settings(with_fixtures, max_examples=15)
@given(block_sizes, st.lists(st.tuples(layouts, st.integers(0, 4)), min_size=1, max_size=3), orders)
def test_resumes_on_other_layouts_lose_and_repeat_nothing(small_rounds, sizes, stages, options):
    sizes, state, ids = [*sizes, 60], None, []
    for (world_size, batch_size, remainder), step_count in stages:
        layout = {"batch_size": batch_size, "remainder": remainder}
        try:
            rest, _, _ = run_ranks(lambda: BlockSource(sizes), world_size, state, **options, **layout)
        except ValueError as error:
            assume("cannot give each" not in str(error))
            raise
        if step_count >= min(map(len, rest)):
            continue
        batches, _, state = run_ranks(lambda: BlockSource(sizes), world_size, state, step_count, **options, **layout)
        resumed, _, _ = run_ranks(lambda: BlockSource(sizes), world_size, state, **options, **layout)
        assert [first + second for first, second in zip(batches, resumed)] == rest
        ids += flatten(flatten(batches))
        state = json.loads(json.dumps(state))
    rest, _, _ = run_ranks(lambda: BlockSource(sizes), 3, state, **options, batch_size=2, remainder="uneven")
    assert sorted(ids + flatten(flatten(rest))) == list(range(sum(sizes)))


VIEWS = {
    "source": lambda first, second: first,
    "concat": lambda first, second: fl.concat([first, second]),
    "permuted subset": lambda first, second: torch.utils.data.Subset(
        first + second, np.random.default_rng(0).permutation(2 * len(first))[:5000]
    ),
    "mix": lambda first, second: fl.mix([first, second], [3, 1], num_samples=7000),
}


@pytest.mark.parametrize(
    ("view", "options"),
    [(view, {}) for view in VIEWS]
    + [("source", {"shuffle": False}), ("source", {"max_tokens": 200}), ("mix", {"max_tokens": 200})]
    + [("mix", {"shuffle": False}), ("source", {"num_workers": 2, "worker_type": "thread"})],
)
def test_rank_reads_its_share_within_announced_windows(monkeypatch, view, options):
    monkeypatch.setattr("feedline.views.mix_blocks._BLOCK_BYTES", 4 * ROW_BYTES)
    rank_blocks = []
    for rank in range(3):
        sources = BlockSource([40] * 150), BlockSource([40] * 150, first_id=6000)
        read_ids(create_loader(VIEWS[view](*sources), rank, 3, window_rows=320, batch_size=32, **options))
        rank_blocks.append({(index, block) for index in (0, 1) for block in sources[index].read_blocks})
        for source in sources:
            assert source.read_blocks <= source.announced_blocks
            assert not source.unannounced_blocks
            assert source.max_pinned_count <= 2 * 8 + 4 or not options.get("shuffle", True)
    assert max(map(len, rank_blocks)) <= 1.25 * len(set.union(*rank_blocks)) / 3


def test_resume_reads_no_consumed_block():
    sizes = [20] * 60
    batches, _, state = run_ranks(lambda: BlockSource(sizes), 4, step_count=17, window_rows=80, batch_size=10)
    counts = np.bincount(np.array(flatten(flatten(batches))) // 20, minlength=60)
    for world_size in (4, 3):
        _, sources, _ = run_ranks(lambda: BlockSource(sizes), world_size, state, window_rows=80, batch_size=10)
        assert set.union(*(source.read_blocks for source in sources)) == set(np.flatnonzero(counts < 20).tolist())


def test_shuffle_true_shuffles_blocks_only_of_remote_source():
    def read_epoch(is_remote, shuffle):
        return read_ids(fl.DataLoader(BlockSource([50] * 6, is_remote), 10, shuffle, seed=0))

    assert read_epoch(True, True) == read_epoch(True, fl.BlockShuffle()) == read_epoch(False, fl.BlockShuffle())
    assert read_epoch(False, True) == [batch.tolist() for batch in fl.DataLoader(range(300), 10, True, seed=0)]


def test_batches_of_sorted_data_mix_blocks_and_differ_between_epochs():
    loader = create_loader(BlockSource([100] * 64), window_rows=1600, batch_size=64)
    epochs = read_ids(loader), read_ids(loader)
    assert min(len({index // 100 for index in batch}) for batch in epochs[0]) >= 13
    assert {index // 100 for index in epochs[0][0]} != {index // 100 for index in epochs[1][0]}
    assert abs(np.corrcoef(np.array(flatten(epochs[0][:25])) % 100, np.arange(1600))[0, 1]) < 0.1


def test_begun_epoch_keeps_its_order_when_options_change():
    loader = create_loader(BlockSource([20] * 10), batch_size=10)
    iterator = iter(loader)
    read_ids(iterator, 3)
    resumed = create_loader(BlockSource([20] * 10, is_remote=False), batch_size=10, shuffle=True)
    resumed.load_state_dict(loader.state_dict())
    assert read_ids(resumed) == read_ids(iterator)


def test_state_is_refused_within_epoch_after_blocks_change():
    _, _, state = run_ranks(lambda: BlockSource([20] * 10), 2, step_count=2, batch_size=10)
    with pytest.raises(ValueError, match="its blocks are now different, as after compact"):
        create_loader(BlockSource([40] * 5), batch_size=10).load_state_dict(state)
    state["source"][0]["blocks"]["stages"][0][1] = 3
    with pytest.raises(ValueError, match="state_dict is invalid"):
        create_loader(BlockSource([20] * 10), batch_size=10).load_state_dict(state)


@pytest.mark.parametrize("is_remote", [True, False])
@pytest.mark.parametrize("options", [{"batch_size": 8}, pytest.param({"max_tokens": 60}, marks=pytest.mark.slow)])
def test_mix_resumes_with_other_weights_and_ranks(monkeypatch, is_remote, options):
    monkeypatch.setattr("feedline.views.mix_blocks._BLOCK_BYTES", 4 * ROW_BYTES)

    def create_mix(weights):
        sources = BlockSource([50] * 8, is_remote), BlockSource([50] * 8, is_remote, first_id=400)
        return fl.mix(sources, weights, num_samples=400)

    first, _, state = run_ranks(lambda: create_mix([1, 1]), 3, step_count=5, **options)
    second, _, state = run_ranks(lambda: create_mix([1, 3]), 2, state, step_count=4, **options)
    third, _, state = run_ranks(lambda: create_mix([1, 3]), 3, state, **options)
    ids = flatten(flatten(first + second + third))
    assert len(ids) == len(set(ids)) == 400
    assert state["source"][0]["mix"]["sample_counts"] == np.bincount(np.array(ids) // 400).tolist()


def test_sampler_and_rebuilt_loader_have_loaders_order():
    def create_resumed_loader():
        loader = create_loader(BlockSource([20] * 10), 1, 2, batch_size=5)
        loader.load_state_dict(state)
        return loader

    _, _, state = run_ranks(lambda: BlockSource([20] * 10), 3, step_count=2, batch_size=7)
    assert list(create_resumed_loader().batch_sampler) == read_ids(create_resumed_loader())
    loader = fl.DataLoader(BlockSource([20] * 10), 5, fl.BlockShuffle(4000), seed=1)
    assert read_ids(fl.DataLoader(loader.dataset, 5, sampler=loader.sampler)) == read_ids(loader)
    with pytest.raises(ValueError, match="pass shard=True"):
        type(loader.batch_sampler)(torch.utils.data.DistributedSampler(loader.dataset, 2, 0), 5, False)


def test_first_window_of_next_epoch_is_held_until_close():
    source = BlockSource([10] * 80)
    loader = create_loader(source, batch_size=10)
    read_ids(loader)
    held_blocks = set(+source.pins)
    assert {index // 10 for index in flatten(read_ids(pickle.loads(pickle.dumps(loader)), 4))} == held_blocks
    loader.close()
    assert not +source.pins


@pytest.mark.parametrize("window_bytes", [0, -1, float("nan"), "1GB", None, True])
def test_invalid_window_is_refused(window_bytes):
    with pytest.raises((TypeError, ValueError), match="window_bytes must be"):
        fl.BlockShuffle(window_bytes)


def test_unshuffled_shards_are_contiguous_unless_framework_gathers_in_dataset_order():
    loader = fl.DataLoader(BlockSource([4] * 4), 2, shard=(1, 2))
    assert flatten(read_ids(loader)) == list(range(8, 16))
    loader._replace_order_options(keeps_dataset_order=True)
    assert flatten(read_ids(loader)) == [2, 3, 6, 7, 10, 11, 14, 15]


@pytest.mark.parametrize("options", [{}, {"sampler": [5, 90, 6, -1, 91, 7], "shard": (0, 1)}])
def test_order_without_windows_is_announced_and_released(options):
    source = BlockSource([10] * 20)
    loader = fl.DataLoader(source, 3, **options)
    read_ids(loader)
    loader.close()
    assert source.read_blocks == source.announced_blocks
    assert not source.unannounced_blocks
    assert not +source.pins
