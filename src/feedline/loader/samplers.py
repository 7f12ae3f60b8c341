"""The loader's order as torch samplers, for frameworks that build a loader of their own from them."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, Sampler, SequentialSampler

from feedline.loader.accelerate_state import PREPARE_HINT, is_dividing_batches, list_running_loaders, walk_samplers
from feedline.loader.engine import LoaderEngine
from feedline.loader.index_planner import IndexPlanner
from feedline.loader.position import IterationStart, LoaderPosition
from feedline.loader.ranks import get_default_rank_and_world_size, get_rank_and_world_size
from feedline.sampling.plan import Plan
from feedline.sampling.schedule import Schedule, ShardSpec
from feedline.sources.base import EpochView
from feedline.sources.wrappers import find_epoch_targets, get_wrapped_datasets


def normalize_epoch(epoch: Any) -> int:
    if operator.index(epoch) < 0:
        raise ValueError(f"epoch must not be negative, found {epoch}")
    return int(operator.index(epoch))


def find_epoch_views(dataset: Any) -> list[EpochView]:
    """Return the views in `dataset` that a loader moves from epoch to epoch, nested ones included."""
    views = [target for target in find_epoch_targets(dataset) if isinstance(target, EpochView)]
    children = [child for view in views for child in get_wrapped_datasets(view)]
    return views + [nested for child in children for nested in find_epoch_views(child)]


def apply_next_epoch(engine: LoaderEngine) -> None:
    """Put the user's sampler and datasets at the next epoch, before a torch loader copies them to its workers."""
    engine.propagator.apply_epochs(engine.propagator.resolve_epochs(engine.get_next_start()))


def set_borrowed_epoch(engine: LoaderEngine, epoch: int) -> None:
    """The `set_epoch` of a loader's batch sampler, which Accelerate and Trainer call for a torch loader over it."""
    engine.tracker.set_epoch(normalize_epoch(epoch))
    apply_next_epoch(engine)


class LoaderSampler(Sampler[int]):
    """Its first pass is the loader's next epoch, and each further pass the epoch after."""

    def __init__(self, engine: LoaderEngine) -> None:
        assert isinstance(engine.planner, IndexPlanner)
        self.engine, self._planner, self.data_source = engine, engine.planner, engine.config.dataset
        # The loader's epoch and revision at the last pass, and the count of passes since those changed.
        self._passes: tuple[Any, int] = None, 0

    @property
    def generator(self) -> Any:
        return self.engine.config.generator

    @generator.setter
    def generator(self, generator: Any) -> None:
        """A framework that gives all ranks one generator expects them to draw one order, which it will divide."""
        self.engine.config = dataclasses.replace(self.engine.config, generator=generator)

    def set_epoch(self, epoch: int) -> None:
        self.engine.tracker.set_epoch(normalize_epoch(epoch))
        if any(sampler is self for loader in list_running_loaders() for sampler in walk_samplers(loader)):
            apply_next_epoch(self.engine)

    def _get_shard_spec(self, keeps_tail: bool) -> ShardSpec:
        shard = self.engine.config.get_shard_spec()
        return dataclasses.replace(shard, remainder="uneven") if keeps_tail and shard.remainder == "drop" else shard

    def _resolve_position(self, start: IterationStart) -> LoaderPosition:
        return dataclasses.replace(start.position, target_epochs=self.engine.propagator.resolve_epochs(start))

    def _create_plan(
        self, start: IterationStart, sample_position: int, keeps_tail: bool, begins_epoch: bool, all_ranks: bool = False
    ) -> Plan:
        config, seeds = self.engine.config, self.engine.select_seeds(start, begins_epoch)
        position, shard = self._resolve_position(start), self._get_shard_spec(keeps_tail)
        config = dataclasses.replace(config, keeps_dataset_order=True) if all_ranks else config
        position = self._planner.resolve_position(config, position)
        return self._planner.create_plan(config, position, seeds, sample_position, shard, config.batch_size)

    def create_length_schedule(self, keeps_tail: bool) -> Schedule:
        engine = self.engine
        position = self._resolve_position(IterationStart(engine.tracker.get_position()))
        return self._planner.create_length_schedule(engine.config, position, self._get_shard_spec(keeps_tail))

    def iterate_batches(self, all_ranks: bool = False, keeps_tail: bool = False) -> Iterator[list[int]]:
        engine = self.engine
        self._follow_accelerate_loader(all_ranks)
        start = engine.get_next_start()
        moment = start.position.epoch, engine.tracker.revision
        pass_count = self._passes[1] if self._passes[0] == moment else 0
        self._passes = moment, pass_count + 1
        if pass_count:
            start = IterationStart(LoaderPosition(start.position.epoch + pass_count))
        engine.propagator.apply_epochs(engine.propagator.resolve_epochs(start))
        plan = self._create_plan(
            start, start.position.sample_position, keeps_tail, begins_epoch=True, all_ranks=all_ranks
        )
        for block in plan.iterate_blocks(all_ranks=all_ranks):
            for batch in block.split_batches():
                yield batch.indices.tolist()

    def _follow_accelerate_loader(self, all_ranks: bool) -> None:
        """Take the epoch of an Accelerate loader that is drawing from this sampler; `set_epoch` may not reach it."""
        for loader in list_running_loaders():
            if not any(sampler is self for sampler in walk_samplers(loader)):
                continue
            config = self.engine.config
            is_default_shard = get_rank_and_world_size(config.shard) == get_default_rank_and_world_size()
            if config.get_shard_spec().world_size > 1 and is_default_shard and all_ranks != is_dividing_batches(loader):
                raise RuntimeError(f"Accelerate would divide this loader's shard among the ranks again; {PREPARE_HINT}")
            for view in find_epoch_views(config.dataset):
                if view.user_epoch is not None and view.user_epoch < loader.iteration:
                    view.set_epoch(loader.iteration)  # type: ignore[attr-defined]
            if self.engine.get_next_start().position.epoch < loader.iteration:
                self.set_epoch(loader.iteration)

    def __iter__(self) -> Iterator[int]:
        return itertools.chain.from_iterable(self.iterate_batches(keeps_tail=not self.engine.config.is_sharded))

    def __len__(self) -> int:
        return len(self.data_source)


# Frameworks tell by these bases whether a loader shuffles, and whether it is sharded.
class SequentialLoaderSampler(LoaderSampler, SequentialSampler):
    pass


class RandomLoaderSampler(LoaderSampler, RandomSampler):
    replacement = False
    _num_samples = None


class ShardedLoaderSampler(LoaderSampler, DistributedSampler[int]):
    def __getattr__(self, name: str) -> Any:
        if name in ("rank", "num_replicas"):
            return getattr(self.engine.config.get_shard_spec(), "world_size" if name == "num_replicas" else name)
        if name in ("dataset", "shuffle"):
            return getattr(self.engine.config, name)
        if name == "seed":
            return (self.engine.seed_source.seeds.order or (0,))[0]
        if name == "drop_last":
            return self.engine.config.remainder == "drop"
        if name in ("num_samples", "total_size"):
            return len(self) * (self.num_replicas if name == "total_size" else 1)
        if name == "epoch":
            return self.engine.tracker.get_next_start().position.epoch
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __len__(self) -> int:
        config = self.engine.config
        if config.max_tokens is None and not config.sampler_yields_batches:
            return self.create_length_schedule(keeps_tail=False).local_sample_count
        plan = self._create_plan(self.engine.get_next_start(), 0, keeps_tail=False, begins_epoch=False)
        return plan.schedule.local_sample_count


def create_loader_sampler(engine: LoaderEngine) -> LoaderSampler:
    if engine.config.is_sharded:
        return ShardedLoaderSampler(engine)
    return RandomLoaderSampler(engine) if engine.config.shuffle else SequentialLoaderSampler(engine)


class StreamSampler(Sampler[None]):
    """An iterable dataset has no indices, but Lightning passes the epoch only to a loader's sampler."""

    def __init__(self, engine: LoaderEngine) -> None:
        self._tracker = engine.tracker

    def set_epoch(self, epoch: int) -> None:
        current = self._tracker.current
        is_running = current is not None and current.is_running and current.get_position().epoch == epoch
        if not is_running:  # Lightning may have drawn this epoch's first batch already
            self._tracker.set_epoch(normalize_epoch(epoch))

    def __iter__(self) -> Iterator[None]:
        return itertools.repeat(None)


class PlannedBatchSampler(BatchSampler):
    """Batches whose sizes the plan decides. The arguments are those with which Lightning rebuilds one."""

    yields_all_ranks = False

    def __init__(self, sampler: Any, batch_size: Any, drop_last: bool) -> None:
        self.sampler: LoaderSampler = sampler
        self.batch_size, self.drop_last = batch_size, drop_last

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "sampler" and not isinstance(value, LoaderSampler):
            raise ValueError(
                "another sampler cannot shard the batches of max_tokens or of a BlockShuffle, which is what "
                "shuffle=True means for a remote store; pass shard=True to the loader"
            )
        super().__setattr__(name, value)

    def __iter__(self) -> Iterator[list[int]]:
        return self.sampler.iterate_batches(self.yields_all_ranks, keeps_tail=not self.drop_last)

    def __len__(self) -> int:
        schedule = self.sampler.create_length_schedule(keeps_tail=not self.drop_last)
        return schedule.batch_count if self.yields_all_ranks else schedule.local_step_count

    def create_global_sampler(self) -> "PlannedBatchSampler":
        """Return every rank's batches in turn, for a framework that divides them itself."""
        batch_sampler = PlannedBatchSampler(self.sampler, None, self.drop_last)
        batch_sampler.yields_all_ranks = True
        return batch_sampler


def create_samplers(engine: LoaderEngine, torch_attributes: dict[str, Any], owns_batch_sampler: bool) -> dict[str, Any]:
    """Return the attributes that replace those which torch's constructor has set from the same arguments."""
    config, batch_sampler = engine.config, torch_attributes["batch_sampler"]
    if config.is_stream:
        return {"sampler": StreamSampler(engine)}
    attributes: dict[str, Any] = {}
    if not config.follows_sampler:
        sampler = create_loader_sampler(engine)
        attributes = {"sampler": sampler, "batch_size": config.batch_size}
        if isinstance(sampler, RandomSampler) and config.seed is not None:
            sampler = LoaderSampler(engine)  # Accelerate replaces a RandomSampler in a batch sampler, and its seed
        if config.is_batched:
            is_plain = config.batch_size is not None and not config.is_sharded and config.block_shuffle_options is None
            sampler_class: Any = BatchSampler if is_plain else PlannedBatchSampler
            batch_sampler = sampler_class(sampler, config.batch_size, config.remainder == "drop")
            attributes["batch_sampler"], owns_batch_sampler = batch_sampler, True
    if owns_batch_sampler and batch_sampler is not None:
        batch_sampler.set_epoch = functools.partial(set_borrowed_epoch, engine)
    return attributes
