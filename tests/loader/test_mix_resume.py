import collections
import copy
import itertools
import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import feedline as fl
from feedline.sampling import windowed_budget
from feedline.sampling.remaining_draws import DrawRemover, RemainingDraws
from feedline.views.chunk import chunk
from tests.support.helpers import collect_ids
from tests.support.resuming import check_resume_from_every_step, copy_through_file
from tests.views.helpers import create_documents

SIZES = 7, 40, 150
# The ids of source `i` start at `1000 * i`.
SOURCES = []


@pytest.fixture(scope="module", autouse=True)
def write_sources(tmp_path_factory):
    """Stored sources have their fingerprints ready, which makes states cheap."""
    for source, size in enumerate(SIZES):
        documents = create_documents([1 + index % 5 for index in range(size)], 1000 * source)
        SOURCES.append(fl.write(tmp_path_factory.mktemp("source"), documents.select(["id", "tokens"])))
    yield
    SOURCES.clear()


def create_loader(weights, state=None, sources=SOURCES, num_samples=48, **options):
    """Return a loader over the sources whose weight is not None."""
    datasets, weights = zip(*[pair for pair in zip(sources, weights) if pair[1] is not None])
    options = {"shuffle": True, "seed": 0, "batch_size": None if "max_tokens" in options else 3} | options
    loader = fl.DataLoader(fl.mix(datasets, weights, num_samples=num_samples), **options)
    if state is not None:
        loader.load_state_dict(copy_through_file(state))
    return loader


def take_steps(loader, step_count):
    return list(itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), step_count))


def assert_whole_passes(ids):
    for source, size in enumerate(SIZES):
        counts = np.bincount([each % 1000 for each in ids if each // 1000 == source], minlength=size)
        assert np.ptp(counts) <= 1, f"source {source}"


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 150), st.sets(st.integers(0, 199))), max_size=4))
def test_remaining_draws_match_a_list(removals):
    draws, expected = RemainingDraws(), list(range(2000))
    for first_turn, offsets in removals:
        remover = DrawRemover(draws, first_turn, first_turn + 200)
        remover.remove_draws(np.array([expected[first_turn + offset] for offset in offsets], np.int64))
        draws = remover.get_remaining_draws()
        expected = [draw for offset, draw in enumerate(expected[first_turn:]) if offset not in offsets]
        assert draws.select_draws(np.arange(len(expected))).tolist() == expected


@settings(max_examples=10)
@given(
    st.lists(
        st.tuples(st.tuples(*[st.integers(0, 3)] * 3).filter(any), st.integers(0, 12), st.integers(1, 2)),
        min_size=1,
        max_size=4,
    ),
    st.integers(0, 3),
    st.sampled_from([{}, {"shuffle": False}, {"max_tokens": 12, "length": "tokens"}]),
)
def test_each_source_continues_through_repeated_changes(phases, added_source, options):
    state, batches = None, []
    for index, (weights, step_count, world_size) in enumerate([*phases, ((1, 1, 1), None, 1)]):
        if not index and added_source < 3:
            weights = [None if source == added_source else weight + 1 for source, weight in enumerate(weights)]
        for rank in range(world_size):
            loader = create_loader(
                weights, state, shard=(rank, world_size), remainder="repeat", index_key="index", **options
            )
            batches += [*loader, *loader, *loader, *loader] if step_count is None else take_steps(loader, step_count)
        state = loader.state_dict()
    samples = [
        row for batch in batches for row in zip(batch["id"].tolist(), batch["tokens"], batch["index"]) if row[2] >= 0
    ]
    assert_whole_passes([row[0] for row in samples])
    assert len(samples) == 48 * state["epoch"]
    for source, (stats, size) in enumerate(zip(loader.stats()["sources"], SIZES)):
        lengths = [len(tokens) for sample_id, tokens, _ in samples if sample_id // 1000 == source]
        assert stats == {"samples": len(lengths), "tokens": sum(lengths), "passes": len(lengths) / size}


def test_new_weights_apply_to_the_rest_of_the_epoch():
    take_steps(loader := create_loader([1, 1, 1]), 4)
    resumed = create_loader([0, 1, 3], loader.state_dict())
    assert len(resumed) == 16
    for expected in ({1: 9, 2: 27}, {1: 12, 2: 36}):
        assert collections.Counter(each // 1000 for each in collect_ids(resumed)) == expected


@pytest.mark.parametrize("options", [{"batch_size": 8}, {"max_tokens": 30, "length": "tokens", "shard": (1, 2)}])
def test_changed_mix_resumes_exactly(options):
    take_steps(loader := create_loader([1, 1, None], **options), 1)
    state = loader.state_dict()
    check_resume_from_every_step(lambda: create_loader([1, 2, 3], state, **options), 1)


@pytest.mark.parametrize(
    "wrap", [lambda mix: mix, lambda mix: mix.map(dict), lambda mix: data.Subset(mix + SOURCES[2], range(30))]
)
def test_proportional_weights_give_the_same_batches(wrap):
    loader, resumed = (
        fl.DataLoader(wrap(fl.mix(SOURCES[:2], each)), 4, True, pad=0) for each in ([3, 1], [0.75, 0.25])
    )
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert fl.equal([*resumed, *resumed], [*batches, *loader])


def test_workers_torch_loaders_and_copies_read_the_changed_mix():
    take_steps(loader := create_loader([1, 1, None]), 5)
    state = loader.state_dict()
    expected = collect_ids(create_loader([1, 2, 3], state))
    resumed = create_loader([1, 2, 3], num_workers=1, persistent_workers=True)
    next(iter(resumed))  # the worker has the mix from before the load
    resumed.load_state_dict(state)
    assert collect_ids(resumed) == expected and resumed.dataset.origin is None
    resumed.close()
    resumed = create_loader([1, 2, 3], state)
    assert collect_ids(copy.deepcopy(resumed)) == expected
    torch_loader = data.DataLoader(resumed.dataset, batch_sampler=resumed.batch_sampler, collate_fn=resumed.collate_fn)
    assert collect_ids(torch_loader) == expected


def test_batches_delivered_out_of_order_do_not_repeat():
    batches = list(create_loader([0, 1, 1]))
    take_steps(loader := create_loader([0, 1, 1]), 2)
    resumed = create_loader([0, 1, 2], loader.state_dict() | {"ahead": [4]})
    ids = collect_ids([*batches[:2], batches[4], *resumed])
    assert len(set(ids)) == 48 == sum(source["samples"] for source in resumed.stats()["sources"])


@pytest.mark.parametrize("step_count", [5, 16])
def test_mix_whose_epoch_the_user_sets_continues(step_count):
    loader = create_loader([0, 0, 1])
    loader.dataset.set_epoch(1)
    ids = collect_ids(itertools.islice(loader, step_count))
    resumed = create_loader([0, 1, 9], loader.state_dict())
    resumed.dataset.set_epoch(1 + step_count // 16)
    ids += collect_ids(resumed)
    expected = collect_ids(create_loader([0, 0, 1], num_samples=150, shuffle=False))[48:]
    # The mix's epochs 1 and 2 hold draws 48 to 143 of the large source, whichever rows were delivered first.
    assert len(set(ids)) == len(ids) and set(ids) <= {*expected[:96], *range(1000, 1040)}


@pytest.mark.parametrize("create_rows", [fl.pack, chunk])
def test_added_source_of_packed_rows_extends_the_epoch(create_rows):
    sources = [create_rows(source, "tokens", 8) for source in SOURCES[1:]]
    batches = take_steps(loader := create_loader([1], sources=sources, num_samples=None), 2)
    resumed = create_loader(list(map(len, sources)), loader.state_dict(), sources, num_samples=None)
    batches += resumed
    rows, segment_ids = (torch.cat([batch[key] for batch in batches]) for key in ("tokens", "segment_ids"))
    assert len(rows) == sum(map(len, sources))
    for source, (view, stats) in enumerate(zip(sources, resumed.stats()["sources"]), 1):
        is_selected = rows[:, 0] // 100_000 == source
        assert len(rows[is_selected].unique(dim=0)) == min(len(view), is_selected.sum())
        assert stats["tokens"] == (segment_ids[is_selected] > 0).sum()


def test_added_source_may_widen_the_others():
    sources = [fl.open({"id": np.arange(9, dtype=np.uint8)}), fl.open({"id": np.arange(1000, 1009)})]
    ids = collect_ids(take_steps(loader := create_loader([1], None, sources, 9), 1))
    ids += collect_ids(create_loader([1, 1], loader.state_dict(), sources, 9))
    assert len(set(ids)) == 9


def test_counts_exclude_peeks_and_abandoned_rows():
    loader = create_loader([0, 1, 0], sources=[[0], list(range(40)), [0]], shard=(0, 2))
    next(iter(loader))
    take_steps(loader, 3)
    list(loader)
    assert loader.stats()["sources"][1] == {"samples": 18 + 48, "tokens": None, "passes": 66 / 40}
    assert json.loads(json.dumps(loader.state_dict()))["version"] == 3


@pytest.mark.parametrize(
    ("create_dataset", "message"),
    [
        (lambda: fl.mix(SOURCES[1::-1], [1, 1], num_samples=20), "content of its saved source 1"),
        (
            lambda: fl.mix([SOURCES[0], SOURCES[1].subset(slice(None, None, -1))], [1, 2], num_samples=20),
            "saved source 1",
        ),
        (lambda: fl.mix(SOURCES[:1], [1], num_samples=20), "give a weight of 0"),
        (lambda: fl.mix(SOURCES[:2], [1, 2], num_samples=21), "samples was 20 and is 21"),
        (lambda: fl.mix(SOURCES, [1, 2, 3], num_samples=20, seed=1), "content was"),
        (lambda: data.ConcatDataset([fl.mix(SOURCES[:2], [1, 2], num_samples=20)]), "inside another dataset"),
    ],
)
def test_other_changes_are_refused(create_dataset, message):
    state = fl.DataLoader(fl.mix(SOURCES[:2], [1, 1], num_samples=20)).state_dict()
    with pytest.raises(ValueError, match=message):
        fl.DataLoader(create_dataset()).load_state_dict(state)


def test_loader_with_a_sampler_changes_its_mix_only_between_epochs():
    options = {"sampler": list(range(48)), "shuffle": False}
    ids = collect_ids(loader := create_loader([1, 1, 1], **options))
    assert_whole_passes(ids + collect_ids(create_loader([1, 2, 3], loader.state_dict(), **options)))
    take_steps(loader, 2)
    with pytest.raises(ValueError, match="only between epochs"):
        create_loader([1, 2, 3], loader.state_dict(), **options)


def test_tokens_are_counted_through_nested_views():
    packed = fl.pack(SOURCES[2], "tokens", 8).select("tokens")
    inner_mix = fl.mix([source.select("tokens") for source in SOURCES[:2]], [1, 1])
    loader = create_loader([1, 2], sources=[data.Subset(packed, [-1, 0]), inner_mix], num_samples=9, pad=0)
    tokens = torch.cat([batch["tokens"].flatten() for batch in take_steps(loader, 7)])
    expected = [(tokens >= 200_000).sum(), ((tokens > 0) & (tokens < 200_000)).sum()]
    assert [source["tokens"] for source in loader.stats()["sources"]] == expected


def test_mix_changes_within_a_windowed_budget(monkeypatch):
    monkeypatch.setattr(windowed_budget, "WINDOW_SIZE", 512)
    options = {"num_samples": 1500, "max_tokens": 150, "length": "tokens", "pad": 0}
    batches = take_steps(loader := create_loader([1, 1, None], **options), 12)
    for rank in range(3):
        batches += create_loader([1, 2, 3], loader.state_dict(), shard=(rank, 3), **options)
    assert len(collect_ids(batches)) == 1500 and all(batch["tokens"].numel() <= 150 for batch in batches)
    resumed = create_loader([1, 2, 3], loader.state_dict(), **options)
    assert_whole_passes(collect_ids([*batches[:12], *resumed, *resumed, *resumed]))
