"""What each rank runs for test_accelerate.py."""

import inspect
import itertools
from functools import partial

import numpy as np
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from accelerate.data_loader import prepare_data_loader

import feedline as fl
from feedline.integrations.accelerate import prepare_loader
from tests.integrations.training_data import (
    Regressor,
    ShuffledStream,
    create_loader,
    create_mix,
    create_store,
    gather_ids,
    list_ids,
)
from tests.support.block_source import BlockSource
from tests.support.framework_jobs import kill_job


def create_accelerator(step_count=1, **settings):
    config = DataLoaderConfiguration(**settings)
    return Accelerator(cpu=True, gradient_accumulation_steps=step_count, dataloader_config=config)


def train_with_checkpoints(kind, directory, kill_step=None, resumes=False, skips=False):
    accelerator, model = create_accelerator(3), Regressor()
    wrapped_model, optimizer = accelerator.prepare(model, model.create_optimizer())
    loader = prepare_loader(accelerator, create_loader(kind))
    first_epoch = first_step = 0
    if resumes:
        accelerator.load_state(directory)
        first_epoch, first_step = torch.load(directory / "counts.pt")
    for epoch in range(first_epoch, 3):
        loader.set_epoch(epoch)
        batches = skip_first_batches(loader, first_step) if skips and epoch == first_epoch else loader
        for step, batch in enumerate(batches, 1 + (first_step if epoch == first_epoch else 0)):
            if len(model.step_ids) == kill_step:
                kill_job()
            with accelerator.accumulate(wrapped_model):
                accelerator.backward(wrapped_model(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                accelerator.save_state(directory)
                if accelerator.is_main_process:
                    torch.save((epoch, step), directory / "counts.pt")
    return model.get_result()


def list_sync_flags(accelerator, batches):
    flags = []
    for _ in batches:
        with accelerator.accumulate():
            flags.append(accelerator.sync_gradients)
    return flags


def check_last_step_syncs():
    accelerator = create_accelerator(3)
    for kind in ("sharded", "stream", "split"):
        for loader in (create_loader(kind), prepare_loader(accelerator, create_loader(kind))):
            for _ in range(2):
                assert list_sync_flags(accelerator, loader) == [False, False, True, True], kind
            next(iter(loader))
            assert not accelerator.gradient_state.in_dataloader

    def reject_last_samples(sample):
        if sample["id"] >= 8:
            raise ValueError("corrupt")
        return sample

    loader = fl.DataLoader(create_store(12).map(reject_last_samples), 2, pad=0, on_error="skip")
    assert list_sync_flags(accelerator, loader) == [False, False, True, True]
    # A pass on the side does not end the prepared loader's epoch.
    side_loader = fl.DataLoader(range(1))
    for _ in zip(range(2), prepare_loader(accelerator, create_loader("sharded"))):
        assert [accelerator.gradient_state.end_of_dataloader for _ in side_loader] == [False]


def check_metrics_count_each_sample_once():
    accelerator = create_accelerator()
    for size in (1, 7, 8, 9, 13):
        for options in ({}, {"shard": True}, {"shuffle": True}):
            loader = prepare_loader(accelerator, fl.DataLoader(create_store(size), 2, pad=0, **options))
            ids = torch.cat([accelerator.gather_for_metrics(batch["id"]) for batch in loader]).tolist()
            assert (sorted(ids) if "shuffle" in options else ids) == list(range(size))
        loaders = [fl.DataLoader(create_store(size), max_tokens=20, length="tokens", pad=0)]
        loaders += [fl.DataLoader(ShuffledStream(size), 2)] if size > 1 else []
        for loader in loaders:
            batches = prepare_loader(accelerator, loader)
            steps = [accelerator.gather_for_metrics(batch["id"].tolist()) for batch in batches]
            assert sorted(sample_id for step in steps for sample_id in step) == list(range(size))


def check_remote_source_keeps_dataset_order():
    accelerator = create_accelerator()
    for prepare in (accelerator.prepare, lambda loader: prepare_loader(accelerator, loader)):
        loader = prepare(fl.DataLoader(BlockSource([4] * 4), 2, shard=True))
        assert torch.cat([accelerator.gather_for_metrics(batch["id"]) for batch in loader]).tolist() == list(range(16))
        for shard in (False, True):
            loader = prepare(fl.DataLoader(BlockSource([4] * 4), 2, shuffle=True, shard=shard))
            assert gather_ids(list_ids(loader)) == list(range(16))


def check_skipping():
    accelerator = create_accelerator(3)
    for kind in ("sharded", "budget", "stream"):
        loader = prepare_loader(accelerator, create_loader(kind, seed=3))
        epochs = [[batch["tokens"].tolist() for batch in loader] for _ in range(3)]
        for skip_count in (0, 1, len(epochs[1]) - 1, len(epochs[1])):
            loader = prepare_loader(accelerator, create_loader(kind, seed=3))
            loader.set_epoch(1)
            assert [batch["tokens"].tolist() for batch in skip_first_batches(loader, skip_count)] == epochs[1][
                skip_count:
            ]
            assert [batch["tokens"].tolist() for batch in loader] == epochs[2], (kind, skip_count)

    read_ids = []
    dataset = create_store(16).map(lambda sample: read_ids.append(int(sample["id"])) or sample)
    loader = prepare_loader(accelerator, fl.DataLoader(dataset, 2, shuffle=True, pad=0))
    skipping_loader = skip_first_batches(loader, 3)
    ids = list_ids(skipping_loader)
    assert len(skipping_loader) == len(ids) and read_ids == [sample_id for batch in ids for sample_id in batch]
    assert list_sync_flags(accelerator, skip_first_batches(loader, len(loader) - 1)) == [True]

    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match=r"num_batches=2, but the loader was restored to step 1"):
        list(skip_first_batches(loader, 2))


def check_settings():
    def list_prepared_ids(settings, batch_size=4, size=16, **options):
        loader = fl.DataLoader(create_store(size), batch_size, shuffle=True, pad=0, **options)
        return list_ids(prepare_loader(create_accelerator(**settings), loader))

    seedable = {"use_seedable_sampler": True, "data_seed": 5}
    assert list_prepared_ids(seedable) == list_prepared_ids({}, seed=5) != list_prepared_ids({})
    assert list_prepared_ids(seedable, seed=6) == list_prepared_ids({}, seed=6)
    assert gather_ids(list_prepared_ids({"use_seedable_sampler": True})) == list(range(16))
    assert gather_ids(list_prepared_ids({"even_batches": False}, size=13)) == list(range(13))
    assert len(list_prepared_ids({"split_batches": True})) == 4
    with pytest.raises(ValueError, match="dispatch_batches=True"):
        list_prepared_ids({"dispatch_batches": True})
    accelerator = create_accelerator()
    with pytest.raises(TypeError, match=r"loader must be a feedline\.DataLoader"):
        prepare_loader(accelerator, torch.utils.data.DataLoader(range(4)))

    sampler = torch.utils.data.WeightedRandomSampler(torch.ones(16), 16, replacement=False)
    distributed_sampler = torch.utils.data.DistributedSampler(
        range(16), accelerator.num_processes, accelerator.process_index
    )
    for options in ({"sampler": sampler}, {"sampler": distributed_sampler}, {"shuffle": True, "num_workers": 1}):
        loader = fl.DataLoader(create_store(16), 2, pad=0, index_key="index", **options)
        prepared = prepare_loader(accelerator, loader)
        assert accelerator.prepare(prepared) is prepared and len(prepared.dataset) == 16
        assert (prepared.total_batch_size, len(prepared)) == (2 * accelerator.num_processes, len(loader))
        assert gather_ids([batch["index"].tolist() for batch in prepared]) == list(range(16))
        next(batches := iter(prepared)), next(batches)
        assert (loader.state_dict()["epoch"], prepared.state_dict()["step"]) == (1, 2)


def check_plain_prepare_shards_once():
    accelerator = create_accelerator()
    for options in (
        {"batch_size": 3},
        {"batch_size": 5, "shard": True},
        {"max_tokens": 20, "length": "tokens", "shard": True},
    ):
        options |= {"transform": lambda batch: batch | {"sum": batch["tokens"].sum(1)}}
        loader = fl.DataLoader(create_store(24), shuffle=True, pad=0, **options)
        length = len(loader)
        prepared = accelerator.prepare(loader)
        first, second = (list(prepared) for _ in range(2))
        assert all(torch.equal(batch["sum"], 1 + batch["id"] ** 2 % 11) for batch in first)
        assert len(prepared) == len(first) and len(loader) == length
        assert gather_ids(list_ids(first)) == gather_ids(list_ids(second)) == list(range(24))
        assert list_ids(first) != list_ids(second)
        with pytest.raises(RuntimeError, match=r"position is unknown; use .*prepare_loader"):
            loader.state_dict()

    loader = create_loader("sharded")
    inspect.getmembers(loader)  # as a debugger does
    expected = [list_ids(loader) for _ in range(2)][1]
    loader.set_epoch(1)
    assert list_ids(skip_first_batches(loader, 1)) == expected[1:] and loader.state_dict()["epoch"] == 1
    if accelerator.num_processes > 1:
        with pytest.raises(RuntimeError, match="divide this loader's shard among the ranks again"):
            list(prepare_data_loader(create_loader("sharded")))
        with pytest.raises(RuntimeError, match="without its shard option"):
            list(skip_first_batches(create_loader("stream"), 1))
        with pytest.raises(ValueError, match='stream_sharding="dataset"'):
            accelerator.prepare(create_loader("split", stream_sharding="dataset"))


def check_plain_prepare_honours_seed():
    for options in ({"batch_size": 2}, {"batch_size": 2, "shard": True}, {"max_tokens": 20, "length": "tokens"}):

        def list_epochs(seed, options=options, **settings):
            loader = fl.DataLoader(create_store(16), shuffle=True, pad=0, seed=seed, **options)
            prepared = create_accelerator(**settings).prepare(loader)
            return [list_ids(prepared) for _ in range(2)]

        first, second = (list_epochs(seed, use_seedable_sampler=True) for seed in (1, 2))
        assert first == list_epochs(1) and second == list_epochs(2) and first != second and first[0] != first[1]


def check_plain_prepare_advances_mix(num_workers=0):
    accelerator = create_accelerator(use_seedable_sampler=True, data_seed=0)
    options = {"shuffle": True, "num_workers": num_workers}
    loaders = [fl.DataLoader(create_mix(), 8, pad=0, seed=0, shard=shard, **options) for shard in (False, True)]
    loaders.append(fl.DataLoader(create_mix(), 8, pad=0, **options))
    loaders.append(torch.utils.data.DataLoader(create_mix().select("id"), 8, **options))
    for loader in map(accelerator.prepare, loaders):
        assert gather_ids([ids for _ in range(4) for ids in list_ids(loader)]) == list(range(128))
    loader = create_loader("budget", num_workers=num_workers)
    expected = [list_ids(loader) for _ in range(3)][2]
    loader.set_epoch(2)
    assert list_ids(skip_first_batches(loader, 1)) == expected[1:]
    with pytest.raises(RuntimeError, match="persistent_workers=True"):
        list(accelerator.prepare(fl.DataLoader(create_mix(), 8, pad=0, num_workers=1, persistent_workers=True)))


def check_dtype_and_transform_apply():
    accelerator, store = create_accelerator(), fl.open({"value": np.arange(8.0)})

    def add_sum(batch):
        assert batch["value"].dtype == torch.float64 and "sum" not in batch
        return batch | {"sum": batch["value"].sum()}

    def check_batches(loader):
        batch = next(iter(loader))
        assert (batch["value"].dtype, batch["sum"].dtype) == (torch.float64, torch.bfloat16)

    options = {"transform": add_sum, "dtype": {"sum": torch.bfloat16}}
    routes = iter, accelerator.prepare, partial(skip_first_batches, num_batches=1), partial(prepare_loader, accelerator)
    for route, collation in itertools.product(routes, ("default", "assigned", "wrapped")):
        loader = fl.DataLoader(store, 2, shard=True, **options)
        if collation != "default":
            loader.collate_fn = partial(loader.collate_fn if collation == "wrapped" else fl.collate)
        check_batches(route(loader))
    prepared = prepare_loader(accelerator, fl.DataLoader(store, 2))
    prepared.transform, prepared.dtype = options.values()
    check_batches(prepared)


def check_spawned_workers_advance_mix():
    options = {"shuffle": True, "num_workers": 1, "multiprocessing_context": "spawn"}
    loader = torch.utils.data.DataLoader(create_mix(num_samples=64).select("id"), 8, **options)
    loader = create_accelerator(use_seedable_sampler=True, data_seed=0).prepare(loader)
    assert gather_ids([ids for _ in range(2) for ids in list_ids(loader)]) == list(range(128))
