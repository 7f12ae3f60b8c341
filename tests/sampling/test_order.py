import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import feedline as fl
from feedline.sampling.balancing import count_tail_steps, get_tail_offsets, plan_sample_transfers
from feedline.sampling.budget import BatchLimits, JitteredBudget
from feedline.sampling.packing import RowPatterns
from feedline.sampling.plan import Plan
from feedline.sampling.schedule import FixedSizeSchedule, ShardSpec, VariableSizeSchedule
from feedline.sampling.shuffle import derive_key, permute_positions
from tests.support.datasets import FunctionDataset


def create_permutation(size, key):
    return permute_positions(np.arange(size), size, derive_key(key))


@given(st.integers(0, 50) | st.integers(4000, 70_000), st.integers())
def test_shuffle_is_permutation(size, key):
    assert np.array_equal(np.sort(create_permutation(size, key)), np.arange(size))


def test_shuffle_order_is_pinned_for_checkpoints():
    def read_first_batch(size):
        return next(iter(fl.DataLoader(FunctionDataset(size, int), 5, shuffle=True, seed=0))).tolist()

    assert [read_first_batch(10), read_first_batch(5000), read_first_batch(10**9)] == [
        [3, 8, 1, 4, 7],
        [4599, 1153, 15, 560, 4810],
        [533270159, 347705767, 390278009, 435779263, 473644499],
    ]


def assert_uniform(counts):
    chi_square = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    assert chi_square < counts.size + 5 * np.sqrt(2 * counts.size)


def test_all_small_permutations_are_equally_likely():
    _, counts = np.unique([create_permutation(4, key) for key in range(4800)], axis=0, return_counts=True)
    assert len(counts) == 24
    assert_uniform(counts)


@pytest.mark.parametrize("size", [4097, 60_000, 1_000_003])
def test_large_shuffle_has_no_pattern(size):
    order = create_permutation(size, 1)
    side = int(np.sqrt(size))
    for a, b in [
        (np.arange(size), order),
        (order, create_permutation(size, 2)),
        (order[1:], order[:-1]),
        (order[side:], order[:-side]),
    ]:
        assert_uniform(np.bincount(a * 16 // size * 16 + b * 16 // size))
        assert_uniform(np.bincount(a % 16 * 16 + b % 16))
    values = np.array([permute_positions(np.arange(2), size, derive_key(key)) for key in range(2000)])
    assert_uniform(np.bincount(values[:, 0] * 8 // size * 8 + values[:, 1] * 8 // size))


def test_shuffle_memory_does_not_grow_with_size():
    def measure_peak_bytes(size, shard):
        loader = fl.DataLoader(FunctionDataset(size, int), 32, shuffle=True, shard=shard)
        tracemalloc.start()
        next(iter(loader.batch_sampler))
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    measure_peak_bytes(1000, (0, 2))
    assert measure_peak_bytes(10**9, (1000, 1024))[0] <= measure_peak_bytes(1000, (0, 2))[0]


def collect_shards(create_schedule, world_size):
    plans = [Plan(create_schedule(rank), lambda positions: positions) for rank in range(world_size)]
    blocks = [list(plan.iterate_blocks()) for plan in plans]
    return [
        [b.indices[i:j].tolist() for b in shard_batches for i, j in itertools.pairwise(b.batch_offsets)]
        for shard_batches in blocks
    ]


@given(st.lists(st.integers(1, 5), max_size=30), st.integers(1, 8), st.data(), st.booleans())
def test_schedules_follow_each_remainder_policy(sizes, world_size, data, is_fixed_size):
    epoch_size, size = sum(sizes), max(sizes, default=1)
    start = data.draw(st.integers(0, epoch_size))
    offsets = np.cumsum([0, *sizes])
    count = -(-(epoch_size - start) // size) if is_fixed_size else int((offsets > start).sum())
    for remainder in ("balance", "uneven", "repeat", "drop"):

        def create_schedule(rank, remainder=remainder):
            shard = ShardSpec(rank, world_size, remainder)
            return (
                FixedSizeSchedule(start, epoch_size, shard, size)
                if is_fixed_size
                else VariableSizeSchedule(start, shard, offsets)
            )

        if remainder == "balance" and count + -count % world_size > epoch_size - start:
            with pytest.raises(ValueError, match="cannot give each"):
                create_schedule(0)
            continue
        shards = collect_shards(create_schedule, world_size)
        interleaved = [i for step in itertools.zip_longest(*shards, fillvalue=[]) for batch in step for i in batch]
        assert all(0 < len(batch) <= size for shard_batches in shards for batch in shard_batches)
        assert remainder == "uneven" or len(set(map(len, shards))) == 1
        if remainder == "drop":
            assert (
                interleaved == list(range(start, epoch_size))[: len(interleaved)]
                and epoch_size - start - len(interleaved) < world_size * size
            )
        else:
            assert (interleaved[: epoch_size - start] if remainder == "repeat" else interleaved) == list(
                range(start, epoch_size)
            )


LENGTHS = {
    "uniform": lambda rng, n: rng.integers(16, 481, n),
    "long tail": lambda rng, n: rng.lognormal(5, 1, n).clip(1, 2048).astype(int),
    "bell": lambda rng, n: rng.normal(240, 30, n).clip(1).astype(int),
    "tiny": lambda rng, n: rng.integers(1, 60, n),
}


@pytest.mark.parametrize("name", LENGTHS)
def test_budget_pads_little_and_changes_each_epoch(name):
    lengths = LENGTHS[name](np.random.default_rng(0), 20_000)
    budget = JitteredBudget(lengths, BatchLimits(8192))
    epochs = []
    for key in (1, 2):
        order, offsets = budget.plan_epoch(key)
        padded = np.maximum.reduceat(lengths[order], offsets[:-1]) * np.diff(offsets)
        assert sorted(order) == list(range(20_000)) and padded.max() <= 8192
        assert lengths.sum() / padded.sum() > 0.95 and padded.mean() > 0.85 * 8192
        epochs.append({frozenset(batch.tolist()) for batch in np.split(order, offsets[1:-1])})
    assert len(epochs[0]) == len(epochs[1]) > 2 * len(epochs[0] & epochs[1])


def pack_rows(lengths, capacity):
    patterns = RowPatterns(np.bincount(lengths, minlength=1), capacity)
    order, offsets = np.full(len(lengths), -1), np.empty(patterns.row_count + 1, int)
    indices, slots = patterns.assign_slots(lengths)
    order[slots] = indices
    patterns.write_row_offsets(offsets, 0)
    return order, offsets


@pytest.mark.parametrize("name", LENGTHS)
def test_packing_fills_its_rows(name):
    lengths = LENGTHS[name](np.random.default_rng(0), 20_000)
    _, offsets = pack_rows(lengths, 2048)
    assert lengths.sum() / (2048 * (len(offsets) - 1)) >= 0.99


@given(
    st.integers(1, 40).flatmap(
        lambda capacity: st.tuples(st.just(capacity), st.lists(st.integers(1, capacity), max_size=80))
    )
)
def test_packing_assigns_every_segment_once(case):
    capacity, lengths = case
    order, offsets = pack_rows(np.array(lengths, int), capacity)
    assert sorted(order) == list(range(len(lengths))) and offsets[-1] == len(lengths)
    assert all(0 < sum(lengths[index] for index in order[a:b]) <= capacity for a, b in itertools.pairwise(offsets))


@pytest.mark.parametrize(("sample_count", "max_tokens"), [(2000, 8192), (10_000, 65_536), (50_000, 65_536)])
def test_budget_with_few_batches_has_new_members_each_epoch(sample_count, max_tokens):
    lengths = np.random.default_rng(0).lognormal(5, 1, sample_count).clip(1, 4096).astype(int)
    loader = fl.DataLoader(range(sample_count), shuffle=True, max_tokens=max_tokens, length=lengths)
    first, second = ({frozenset(batch.tolist()) for batch in loader} for _ in range(2))
    assert len(first) == len(second) == len(loader) and len(first & second) < 0.15 * len(first)
    assert len(loader) < 1.15 * len(fl.DataLoader(range(sample_count), max_tokens=max_tokens, length=lengths))


@given(st.lists(st.integers(0, 10**9), max_size=40), st.integers(1, 5), st.integers(0, 2**64 - 1))
def test_jittered_budget_is_never_exceeded(lengths, factor, key):
    max_tokens = factor * max([*lengths, 1])
    order, offsets = JitteredBudget(np.array(lengths, np.int64), BatchLimits(max_tokens)).plan_epoch(key)
    assert sorted(order) == list(range(len(lengths)))
    for start, stop in itertools.pairwise(offsets.tolist()):
        assert max(lengths[index] for index in order[start:stop]) * (stop - start) <= max_tokens


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 1)), min_size=2, max_size=6), st.integers(1, 5))
def test_tail_transfers_give_every_rank_valid_batches(counts, batch_size):
    sample_counts, batch_counts = map(list, zip(*counts))
    step_count = count_tail_steps(sum(batch_counts), sum(sample_counts), len(counts), batch_size)
    missing_counts = [step_count - count for count in batch_counts]
    assume(sum(missing_counts) <= sum(sample_counts))
    for sender, receiver, count in plan_sample_transfers(sample_counts, missing_counts, batch_size):
        sample_counts[sender] -= count
        sample_counts[receiver] += count
    for sample_count, batch_count in zip(sample_counts, missing_counts):
        sizes = np.diff(get_tail_offsets(sample_count, batch_count, batch_size))
        assert sizes.sum() == sample_count and all(0 < size <= batch_size for size in sizes)
