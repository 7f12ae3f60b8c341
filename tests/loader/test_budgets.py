import itertools
import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline.sampling import windowed_budget
from tests.support.resuming import check_resume_from_every_step


def read_index_batches(loader):
    return [batch.tolist() for batch in loader]


@settings(max_examples=40)
@given(
    st.lists(st.floats(0, 30), max_size=40) | st.lists(st.integers(0, 30), max_size=40),
    st.sampled_from([30, 30.5, 100.25]),
    st.none() | st.integers(1, 5),
    st.booleans(),
)
def test_batches_fit_both_limits(lengths, max_tokens, max_samples, shuffle):
    options = {"max_tokens": max_tokens, "max_samples": max_samples, "length": lengths, "seed": 0}
    loader = fl.DataLoader(range(len(lengths)), shuffle=shuffle, **options)
    batches = read_index_batches(loader)
    assert sorted(itertools.chain(*batches)) == list(range(len(lengths))) and len(batches) == len(loader)
    for batch in batches:
        assert len(batch) * max(lengths[index] for index in batch) <= max_tokens
        assert len(batch) <= (max_samples or math.inf)


@pytest.mark.parametrize("shuffle", [False, True])
def test_batches_are_as_large_as_the_limits_allow(shuffle):
    def get_sizes(**options):
        return sorted(map(len, fl.DataLoader(range(9), shuffle=shuffle, length=[2.5] * 9, **options)))

    assert get_sizes(max_tokens=7.5) == [3, 3, 3]
    assert get_sizes(max_tokens=100, max_samples=4) == [1, 4, 4]


SECONDS = np.random.default_rng(0).uniform(0.2, 3, 60).astype(np.float32)
UTTERANCES = fl.open({"seconds": SECONDS, "audio": [np.ones(int(10 * each), np.float32) for each in SECONDS]})


@pytest.mark.parametrize(
    "create_dataset",
    [lambda: UTTERANCES, lambda: list(UTTERANCES), lambda: fl.mix([UTTERANCES, UTTERANCES.map(dict)], [1, 1])],
)
def test_length_may_name_a_field_of_seconds(create_dataset):
    pad = fl.Pad(mask="mask")
    batches = list(fl.DataLoader(create_dataset(), shuffle=True, max_tokens=9.5, length="seconds", pad=pad))
    padded_seconds = [len(batch["seconds"]) * batch["seconds"].max().item() for batch in batches]
    assert max(padded_seconds) <= 9.5 and np.mean(padded_seconds) > 6.5
    assert sum(len(batch["mask"]) for batch in batches) == len(create_dataset())


def test_budget_in_seconds_resumes_and_refuses_another_cap():
    def create_loader(max_samples=9):
        options = {"max_tokens": 20.5, "max_samples": max_samples, "length": "seconds", "shard": (1, 2)}
        return fl.DataLoader(UTTERANCES, shuffle=True, pad=0, **options)

    check_resume_from_every_step(create_loader, 1)
    with pytest.raises(ValueError, match="max_samples was 9 and is None"):
        create_loader(None).load_state_dict(create_loader().state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_samples": 2}, "max_samples=2 requires max_tokens"),
        ({"max_tokens": 5, "length": [1, 1], "max_samples": 0}, "max_samples must be a positive integer"),
        ({"max_tokens": 5, "length": [1, 1], "max_samples": 1.5}, "max_samples must be a positive integer"),
        ({"max_tokens": math.inf, "length": [1, 1]}, "positive and finite"),
        ({"max_tokens": math.nan, "length": [1, 1]}, "positive and finite"),
        ({"max_tokens": "5", "length": [1, 1]}, "must be a number"),
        ({"max_tokens": 1.5, "length": [1, 1.75]}, "sample 1 has length 1.75, which exceeds max_tokens=1.5"),
        ({"max_tokens": 5, "length": [1, math.nan]}, "sample 1 has length nan"),
        ({"max_tokens": 5, "length": [-1, 1]}, "sample 0 has length -1"),
    ],
)
def test_invalid_budget_raises(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        iter(fl.DataLoader([0, 1], **options))


SORTED_LENGTHS = np.sort(np.random.default_rng(0).integers(1, 100, 3001))


@pytest.fixture
def create_windowed_loader(monkeypatch):
    monkeypatch.setattr(windowed_budget, "WINDOW_SIZE", 1024)
    store = fl.open({"id": np.arange(len(SORTED_LENGTHS)), "length": SORTED_LENGTHS})
    return lambda **options: fl.DataLoader(
        store, max_tokens=3000, length="length", seed=0, index_key="index", **options
    )


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("remainder", ["balance", "uneven", "repeat"])
def test_windows_give_each_sample_once_across_a_change_of_world_size(create_windowed_loader, shuffle, remainder):
    loaders = [create_windowed_loader(shuffle=shuffle, shard=(rank, 2), remainder=remainder) for rank in range(2)]
    batches = [batch for loader in loaders for batch in itertools.islice(loader, 13)]
    for rank in range(7):
        loader = create_windowed_loader(shuffle=shuffle, shard=(rank, 7), remainder=remainder)
        loader.load_state_dict(loaders[0].state_dict())
        batches += loader
    indices = np.concatenate([batch["index"] for batch in batches])
    assert sorted(indices[indices >= 0]) == list(range(3001))
    assert all(len(batch["id"]) * batch["length"].max() <= 3000 for batch in batches)
    # No batch spans two of the 3 windows, which consist of blocks of 256 samples.
    assert all(len(set((batch["id"] // 256 % 3).tolist())) == 1 for batch in batches)


def test_windowed_epochs_have_new_batches_and_a_constant_length(create_windowed_loader):
    loader = create_windowed_loader(shuffle=True)
    first, second = ({frozenset(batch["id"].tolist()) for batch in loader} for _ in range(2))
    assert len(first) == len(second) == len(loader) and len(first & second) < 0.2 * len(first)


def test_cached_batch_counts_follow_lengths_and_options(monkeypatch, tmp_path):
    monkeypatch.setattr(windowed_budget, "WINDOW_SIZE", 256)
    lengths = np.arange(700) % 50 + 1
    cases = [{}, {"shuffle": True}, {"max_samples": 9}, {"max_tokens": 500}, {"length": lengths // 2}]

    def read_batches(options, cache_name):
        monkeypatch.setenv("FEEDLINE_CACHE_DIR", str(tmp_path / cache_name))
        loader = fl.DataLoader(range(700), seed=0, **{"max_tokens": 900, "length": lengths} | options)
        return [batch.tolist() for batch in loader]

    expected = [read_batches(options, str(index)) for index, options in enumerate(cases)]
    assert [read_batches(options, "shared") for options in cases] == expected
    monkeypatch.setattr(windowed_budget.WindowedBudget, "_compute_size_runs", None)
    assert [read_batches(options, "shared") for options in cases] == expected


def test_state_of_version_2_finishes_its_epoch_without_windows(create_windowed_loader, monkeypatch):
    monkeypatch.setattr(windowed_budget, "WINDOW_SIZE", 4096)
    batches = iter(loader := create_windowed_loader(shuffle=True))
    next(batches)
    state = loader.state_dict() | {"version": 2}
    del state["source"][0]["budget_windows"]
    monkeypatch.setattr(windowed_budget, "WINDOW_SIZE", 1024)
    (resumed := create_windowed_loader(shuffle=True)).load_state_dict(state)
    assert fl.equal(list(resumed), list(batches))


def test_planning_holds_less_than_a_byte_for_each_sample(monkeypatch):
    monkeypatch.setattr(windowed_budget, "WINDOW_SIZE", 1 << 14)
    lengths = np.resize(np.arange(1, 98, dtype=np.uint8), 3_000_000)
    loader = fl.DataLoader(range(len(lengths)), shuffle=True, max_tokens=200, length=lengths, shard=(0, 8))
    tracemalloc.start()
    try:
        assert len(list(itertools.islice(loader, 3))) == 3 < len(loader)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < len(lengths)
