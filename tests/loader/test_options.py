"""The loader's own arguments."""

import pickle
import threading
import time
import warnings

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.utils import data

import feedline as fl
from tests.support.datasets import FunctionDataset, Stream, create_numbered_sample, fail_every_fifth
from tests.support.helpers import assert_same, collect_ids

STORE = fl.open({"id": list(range(23)), "tokens": [[1] * (1 + index * 7 % 9) for index in range(23)]})
EXECUTORS = [{}, {"num_workers": 2}, {"num_workers": 2, "worker_type": "thread"}]


def test_transform_runs_on_calling_thread_with_seeded_draws():
    def read_epoch(**options):
        def transform_batch(batch):
            return batch["id"], torch.rand(1), threading.current_thread().name

        return list(fl.DataLoader(STORE, 8, transform=transform_batch, seed=0, **options))

    assert_same(read_epoch(), read_epoch(num_workers=2))
    assert {name for _, _, name in read_epoch(device="meta")} == {threading.current_thread().name}


def increment_ids(batch):
    return batch | {"id": batch["id"] + 1}


@pytest.mark.parametrize("options", EXECUTORS)
def test_wrapped_collate_fn_transforms_once(options):
    loader = fl.DataLoader(STORE, 4, pad=0, transform=increment_ids, **options)
    original = loader.collate_fn
    loader.collate_fn = lambda samples: original(samples) | {"count": len(samples)}
    for each in (loader, data.DataLoader(STORE, 4, collate_fn=loader.collate_fn)):
        assert collect_ids(each) == list(range(1, 24)) and next(iter(each))["count"] == 4
    with pytest.raises(ValueError, match="transform attribute should not be set"):
        loader.transform = None


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_assigned_options_are_honored_or_refused(options):
    loader = fl.DataLoader(STORE, 4, **options)
    for transform, first_id in ((None, 0), (increment_ids, 1), (None, 0)):
        loader.transform = transform
        assert collect_ids(loader)[0] == loader.collate_fn([STORE[0]])["id"] == first_id
    loader.pad, loader.index_key = 7, "index"
    assert next(iter(loader))["tokens"][0, -1] == 7 and collect_ids(loader, "index") == list(range(23))
    for name, value in {"seed": 1, "shuffle": True, "shard": True, "worker_type": "thread"}.items():
        with pytest.raises(ValueError, match=f"{name} attribute should not be set"):
            setattr(loader, name, value)


@pytest.mark.parametrize("options", EXECUTORS)
def test_skipped_samples_are_logged_and_counted(options, caplog):
    dataset = FunctionDataset(9, fail_every_fifth)
    loader = fl.DataLoader(dataset, 2, on_error="skip", index_key="index", **options)
    batches = list(loader)
    assert collect_ids(batches) == collect_ids(batches, "index") == [0, 1, 2, 4, 5, 6, 7] and len(batches) == 4
    assert loader.stats()["skipped"] == 2 and "sample 8: OSError('cannot read 8')" in caplog.text
    with pytest.raises(OSError, match="a rank cannot skip a step"):
        list(fl.DataLoader(dataset, 2, on_error="skip", shard=(0, 1), **options))


def test_skipping_never_ends_stream_silently():
    class RecoveringStream(Stream):
        def __iter__(self):
            return map(self.create_sample, self.ids)

    loader = fl.DataLoader(RecoveringStream(range(6), fail_every_fifth), 2, on_error="skip")
    assert collect_ids(loader) == [0, 1, 2, 4, 5]
    with pytest.raises(OSError, match="sample 3 of the stream"):
        list(fl.DataLoader(Stream(range(6), fail_every_fifth), 2, on_error="skip"))


@pytest.mark.parametrize("options", EXECUTORS)
def test_stop_iteration_in_user_code_is_error(options):
    def raise_stop_iteration(_):
        raise StopIteration

    for dataset, transform in [
        (FunctionDataset(2, raise_stop_iteration), None),
        (STORE, raise_stop_iteration),
        (Stream(range(2)), raise_stop_iteration),
    ]:
        with pytest.raises(RuntimeError, match="StopIteration"):
            list(fl.DataLoader(dataset, transform=transform, **options))


@pytest.mark.parametrize("options", [{}, {"shard": (0, 1)}])
def test_sampler_indices_are_validated(options):
    store = fl.open(pa.table({"id": pa.chunked_array([range(20), range(20, 23)])}))
    with pytest.raises(IndexError, match="index 23 is out of range"):
        list(fl.DataLoader(store, 2, sampler=[0, 23], **options))
    assert collect_ids(fl.DataLoader(store, 2, sampler=[-2, 0], **options)) == [21, 0]


def read_shards(dataset, world_size, *args, **options):
    return [list(fl.DataLoader(dataset, *args, shard=(rank, world_size), **options)) for rank in range(world_size)]


def test_remainders_of_five_samples_on_two_ranks():
    def read_indices(**options):
        shards = read_shards(FunctionDataset(5, create_numbered_sample), 2, 2, index_key="index", **options)
        return [[batch["index"].tolist() for batch in batches] for batches in shards]

    assert read_indices() == [[[0, 1], [3]], [[2], [4]]]
    assert read_indices(remainder="uneven") == [[[0, 1], [4]], [[2, 3]]]
    assert read_indices(remainder="repeat") == [[[0, 1], [4]], [[2, 3], [-1]]]
    assert read_indices(drop_last=True) == read_indices(remainder="drop") == [[[0, 1]], [[2, 3]]]
    assert read_shards(range(5), 2, None, remainder="drop") == [[0, 2], [1, 3]]
    with pytest.raises(ValueError, match="5 samples cannot give each of 2 ranks 3 step"):
        iter(fl.DataLoader(FunctionDataset(5, create_numbered_sample), 1, shard=(0, 2)))


def test_peek_does_not_advance_sharded_sampler():
    samplers = [data.RandomSampler(STORE, generator=torch.Generator()) for _ in range(2)]
    loaders = [fl.DataLoader(STORE, 2, sampler=sampler, shard=(rank, 2)) for rank, sampler in enumerate(samplers)]
    next(iter(loaders[0])), len(loaders[0].sampler)
    for _ in range(2):
        assert sorted(collect_ids(loaders[0]) + collect_ids(loaders[1])) == list(range(23))
    assert collect_ids(pickle.loads(pickle.dumps(loaders[0]))) == collect_ids(loaders[0])


def test_user_sampler_is_sharded():
    shards = read_shards(STORE, 3, 2, sampler=data.RandomSampler(STORE))
    assert sorted(collect_ids(batch for batches in shards for batch in batches)) == list(range(23))
    batches = [[0, 1], [2], [3, 4, 5]]
    assert list(map(collect_ids, read_shards(STORE, 2, batch_sampler=batches))) == [[0, 1, 3], [2, 4, 5]]
    assert len(fl.DataLoader(STORE, batch_sampler=batches, shard=(1, 2))) == 2


@pytest.mark.parametrize("length", ["tokens", [len(sample["tokens"]) for sample in STORE], "token_count"])
@pytest.mark.parametrize("is_stored", [True, False])
@pytest.mark.parametrize("shuffle", [True, False])
def test_batches_fit_token_budget(length, is_stored, shuffle, tmp_path):
    samples = [sample | {"token_count": len(sample["tokens"])} for sample in STORE]
    dataset = fl.write(tmp_path, samples) if is_stored else samples
    loader = fl.DataLoader(dataset, shuffle=shuffle, max_tokens=20, length=length, pad=0)
    batches = list(loader)
    assert sorted(collect_ids(batches)) == list(range(23)) and len(batches) == len(loader) < 10
    assert all(batch["tokens"].numel() <= 20 for batch in batches)


@pytest.mark.parametrize("shape", [(1, None), (8, None), (None, 8), (2, None, 3)])
@pytest.mark.parametrize("source", ["list", "nested lists", "store", "mix"])
def test_token_budget_counts_varying_axis(shape, source, tmp_path):
    samples = [{"audio": np.zeros([size or 20 + index for size in shape], "f4")} for index in range(30)]
    if source == "nested lists" and shape.index(None) < 2:
        samples = fl.to_list(samples)
    dataset = samples if "list" in source else fl.write(tmp_path, samples)
    dataset = fl.mix([dataset], [1]) if source == "mix" else dataset
    batches = fl.DataLoader(dataset, max_tokens=200, length="audio", pad=0)
    frame_counts = [len(batch["audio"]) * batch["audio"].shape[1 + shape.index(None)] for batch in batches]
    assert max(frame_counts) <= 200 and len(frame_counts) <= 7


@pytest.mark.parametrize("shapes", [[(2, 3), (3, 4)], [(80, 300), (80, 300)]])
@pytest.mark.parametrize("is_stored", [True, False])
def test_ambiguous_length_axis_is_error(shapes, is_stored, tmp_path):
    samples = [{"image": np.zeros(shape)} for shape in shapes]
    with pytest.raises(ValueError, match=r'length of sample\["image"\] is ambiguous'):
        iter(fl.DataLoader(fl.write(tmp_path, samples) if is_stored else samples, max_tokens=900, length="image"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": (2, 2)}, "rank 2, which is out of range for world_size 2"),
        ({"shard": True, "sampler": data.DistributedSampler(STORE, 2, 0)}, "only one of them"),
        ({"remainder": "pad"}, "remainder must be one of"),
        ({"on_error": "ignore"}, "on_error must be one of"),
        ({"worker_type": "threads"}, "worker_type must be one of"),
        ({"worker_type": "thread", "num_workers": 1, "multiprocessing_context": "spawn"}, "requires worker_type"),
        ({"stream_sharding": "dataset", "shard": True}, "requires an IterableDataset"),
        ({"max_tokens": 8, "length": "tokens"}, "sample 5 has length 9"),
        ({"max_tokens": 9, "length": [1, 2]}, "one number for each of 23"),
        ({"max_tokens": 9}, "must be passed together"),
        ({"max_tokens": 9, "length": "tokens", "batch_size": 4}, "replaces batch_size"),
        ({"pad": 0, "collate_fn": list}, "a collate_fn turns off"),
        ({"index_key": "id"}, "already a field"),
        ({"timeout": 1}, "requires num_workers"),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        next(iter(fl.DataLoader(STORE, **options)))


@pytest.mark.parametrize("options", EXECUTORS)
def test_stats_name_slow_stage(options):
    def return_slowly(value):
        time.sleep(0.1)
        return value

    for stage, dataset, stage_options in [
        ("fetch", FunctionDataset(3, return_slowly), {}),
        ("collate", [1] * 3, {"collate_fn": return_slowly}),
        ("transform", Stream(range(3)), {"transform": return_slowly}),
    ]:
        loader = fl.DataLoader(dataset, **options, **stage_options)
        list(loader)
        stats = loader.stats()
        assert (stats["bottleneck"], stats["batches"]) == (stage, 3) and stats[f"{stage}_seconds"] >= 0.3


@pytest.mark.parametrize("dataset", [STORE, Stream(range(23))])
def test_batch_size_may_change_between_epochs_as_in_torch(dataset):
    loader = fl.DataLoader(dataset, 4)
    loader.batch_sampler.batch_size = 10
    assert [len(batch["id"]) for batch in loader] == [10, 10, 3]


@pytest.mark.parametrize("options", [{"shard": (0, 2)}, {"index_key": "index"}])
def test_batch_sampler_passed_as_sampler_is_named(options):
    with pytest.raises(TypeError, match="as batch_sampler"):
        list(fl.DataLoader(STORE, None, sampler=data.BatchSampler(range(23), 4, False), **options))


def test_sharded_sampler_has_attributes_of_distributed_sampler():
    actual = fl.DataLoader(STORE, shard=(1, 2), remainder="repeat").sampler
    expected = data.DistributedSampler(STORE, 2, 1)
    for name in ("rank", "num_replicas", "num_samples", "total_size", "drop_last", "epoch", "seed"):
        assert getattr(actual, name) == getattr(expected, name)


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize(("worker_count", "warns"), [(0, False), (1, False), (2, True)])
def test_stream_longer_than_its_length_warns(worker_count, warns, batch_size):
    class UnsplitStream(data.IterableDataset):
        def __iter__(self):
            return iter(range(4))

        def __len__(self):
            return 4

    loader = fl.DataLoader(UnsplitStream(), batch_size, num_workers=worker_count)
    len(loader)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(loader)
    assert any("Length of IterableDataset" in str(warning.message) for warning in caught) == warns
