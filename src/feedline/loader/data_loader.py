"""`DataLoader`: torch's arguments and attributes, over feedline's engine."""

import dataclasses
import operator
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeVar

import torch
import torch.utils.data
from torch.utils.data import Dataset, default_convert

from feedline.batch.casting import create_batch_cast
from feedline.batch.spec import CollateSpec
from feedline.batch.transfer import Device
from feedline.loader.accelerate_iterator import ReportingIterator, is_accumulating_without_loader
from feedline.loader.accelerate_state import PREPARE_HINT, ShardedStreamCollator, get_gradient_state
from feedline.loader.block_shuffle import BlockShuffle
from feedline.loader.checkpoint import deserialize_checkpoint, serialize_checkpoint
from feedline.loader.collator import Collator, create_collator
from feedline.loader.config import ErrorPolicy, LoaderConfig, StreamSharding, WorkerType
from feedline.loader.engine import LoaderEngine
from feedline.loader.fabric_epochs import FabricEpochs
from feedline.loader.history import History
from feedline.loader.iterator import LoaderIterator
from feedline.loader.position import LoaderPosition
from feedline.loader.ranks import get_default_rank_and_world_size, get_rank_and_world_size
from feedline.loader.replacement import REPLACED_BY_ACCELERATE, record_new_loader
from feedline.loader.samplers import (
    LoaderSampler,
    PlannedBatchSampler,
    apply_next_epoch,
    create_samplers,
    find_epoch_views,
    normalize_epoch,
)
from feedline.loader.stream_planner import StreamPlanner
from feedline.sampling.schedule import Remainder
from feedline.tree.paths import Fields

T_co = TypeVar("T_co", covariant=True)

# Assigning one of these takes effect at the next iteration.
_MUTABLE_OPTIONS = (
    *("index_key", "on_error", "device", "dtype", "num_workers", "prefetch_factor", "in_order", "timeout"),
    *("worker_init_fn", "multiprocessing_context", "pin_memory"),
)
_COLLATE_OPTIONS = "pad", "ragged", "as_list", "transform"
_FIXED_OPTIONS = (
    *("shuffle", "seed", "shard", "remainder", "stream_sharding", "max_tokens", "max_samples", "length"),
    *("worker_type", "propagate_epoch"),
)
_NO_BUDGET = {"max_tokens": None, "max_samples": None, "length": None}
_INTERCEPTED_NAMES = frozenset({*_COLLATE_OPTIONS, *_FIXED_OPTIONS, "collate_fn"})


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """A drop-in replacement for torch's `DataLoader`. docs/loader.md describes the arguments from `seed` on."""

    shuffle: bool | BlockShuffle | None
    seed: int | None
    shard: Any
    remainder: Remainder
    stream_sharding: StreamSharding
    pad: Any
    ragged: Fields
    as_list: Fields
    transform: Callable[[Any], Any] | None
    index_key: Hashable | None
    max_tokens: float | None
    max_samples: int | None
    length: Any
    on_error: ErrorPolicy
    device: Device | None
    dtype: Any
    worker_type: WorkerType
    propagate_epoch: bool

    # Set by the integrations.
    _history: History | None = None
    _reports_to_accelerate = False
    # Set from when a framework builds another loader from this one, until this one is iterated itself.
    _replacement_message: str | None = None

    def __init__(
        self,
        dataset: Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | BlockShuffle | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        pad: Any = None,
        ragged: Fields = (),
        as_list: Fields = (),
        transform: Callable[[Any], Any] | None = None,
        device: Device | None = None,
        dtype: torch.dtype | Mapping[Any, torch.dtype] | None = None,
        shard: Any = False,
        remainder: Remainder = "balance",
        index_key: Hashable | None = None,
        max_tokens: float | None = None,
        max_samples: int | None = None,
        length: Any = None,
        on_error: ErrorPolicy = "raise",
        worker_type: WorkerType = "process",
        propagate_epoch: bool = True,
        stream_sharding: StreamSharding = "auto",
    ) -> None:
        seed = None if seed is None else int(operator.index(seed))
        # Frameworks rebuild a loader from the attributes that are named after its arguments.
        vars(self).update(shuffle=shuffle, seed=seed, shard=shard, remainder=remainder, stream_sharding=stream_sharding)
        vars(self).update(pad=pad, ragged=ragged, as_list=as_list, transform=transform, index_key=index_key)
        vars(self).update(
            max_tokens=max_tokens, max_samples=max_samples, length=length, on_error=on_error, device=device
        )
        vars(self).update(dtype=dtype, worker_type=worker_type, propagate_epoch=propagate_epoch)
        if shuffle is BlockShuffle:  # type: ignore[comparison-overlap]
            raise TypeError("shuffle must be a bool or an instance of BlockShuffle, found the class; call it")
        if max_tokens is not None and batch_size not in (1, None):
            raise ValueError(f"max_tokens replaces batch_size, so pass only one; found batch_size={batch_size}")
        is_batched = batch_size is not None or batch_sampler is not None or max_tokens is not None
        spec = CollateSpec.from_options(pad, ragged, as_list)
        collator = create_collator(dataset, collate_fn, spec, transform, is_batched)
        _check_spec_applies(collator)
        order_options, inherited_sampler = self._get_order_options(dataset, batch_size, sampler, batch_sampler)
        config = LoaderConfig(
            dataset=dataset,
            is_batched=is_batched,
            **order_options,
            seed=seed,
            generator=generator,
            remainder="drop" if drop_last and remainder in ("balance", "uneven", "repeat") else remainder,
            stream_sharding=stream_sharding,
            propagate_epoch=propagate_epoch,
            collator=collator,
            index_key=index_key,
            on_error=on_error,
            num_workers=num_workers,
            worker_type=worker_type,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            in_order=in_order,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            device=device,
            dtype=dtype,
            pin_memory=pin_memory,
        )
        engine = LoaderEngine(config)
        if inherited_sampler is not None and seed is None:
            engine.seed_source.restore_seeds(config, inherited_sampler.engine.seed_source.seeds)
        is_substituted = not config.is_stream and sampler is None and batch_sampler is None
        is_budgeted = config.max_tokens is not None
        super().__init__(
            dataset,
            1 if is_budgeted else batch_size,
            None if is_substituted or shuffle is None else bool(shuffle),
            () if is_substituted else sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last or (remainder == "drop" and config.batch_size is not None),
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        # Torch has validated the arguments as given, and forbids assigning these attributes in the usual way.
        self._iterators: weakref.WeakSet[LoaderIterator] = weakref.WeakSet()
        self._fabric_epochs = FabricEpochs()
        self._install_engine(engine, owns_batch_sampler=batch_sampler is None)
        record_new_loader(self, collate_fn)

    def _install_engine(self, engine: LoaderEngine, owns_batch_sampler: bool) -> None:
        vars(self).update(create_samplers(engine, vars(self), owns_batch_sampler))
        self._engine, self._initial_batch_sampler = engine, vars(self)["batch_sampler"]
        self._install_collator(engine.config.collator, exposes=True)

    def _replace_order_options(self, **options: Any) -> None:
        """Change options that are otherwise fixed. A position that the loader has reached or loaded is kept."""
        self._update_config()
        tracker, self._replacement_message = self._engine.tracker, None
        state = self.state_dict() if tracker.get_position() != LoaderPosition() else None
        self.close()
        vars(self).update(options)
        self._install_engine(LoaderEngine(dataclasses.replace(self._engine.config, **options)), False)
        if state is not None:
            self.load_state_dict(state)

    def _get_order_options(
        self, dataset: Any, batch_size: Any, sampler: Any, batch_sampler: Any
    ) -> tuple[dict[str, Any], LoaderSampler | None]:
        """Frameworks call the constructor again with our samplers, which must not be sharded a second time."""
        yields_batches = batch_sampler is not None
        options = {
            "shuffle": bool(self.shuffle),
            "block_shuffle": self.shuffle if isinstance(self.shuffle, BlockShuffle) else None,
            "user_sampler": batch_sampler if yields_batches else sampler,
            "sampler_yields_batches": yields_batches,
            "shard": self.shard,
            "max_tokens": self.max_tokens,
            "max_samples": self.max_samples,
            "length": self.length,
        }
        index_sampler, inherited_sampler = getattr(batch_sampler, "sampler", sampler), None
        if isinstance(index_sampler, LoaderSampler) and yields_batches:
            options |= {"shard": False, **_NO_BUDGET}
        elif isinstance(index_sampler, LoaderSampler) and index_sampler.data_source is dataset:
            earlier, inherited_sampler = index_sampler.engine.config, index_sampler
            names = "shuffle", "block_shuffle", "user_sampler", "sampler_yields_batches"
            options |= {name: getattr(earlier, name) for name in names}
            options["shard"] = earlier.shard if earlier.is_sharded else self.shard
        has_fixed_size = (
            batch_size is not None and options["max_tokens"] is None and not options["sampler_yields_batches"]
        )
        return options | {"batch_size": batch_size if has_fixed_size else None}, inherited_sampler

    def _install_collator(self, collator: Collator, exposes: bool) -> None:
        """With `exposes`, `collate_fn` becomes a function that also pads and transforms, for frameworks to use."""
        is_guarded = self._engine.config.is_stream and self._engine.config.is_sharded
        collator = ShardedStreamCollator(**vars(collator)) if is_guarded else collator
        if collator is not self._engine.config.collator:
            self._engine.config = dataclasses.replace(self._engine.config, collator=collator)
        if exposes:
            is_complete = collator.collate_fn is not None and collator.transform is None and not is_guarded
            vars(self)["collate_fn"] = collator.collate_fn if is_complete else collator

    def __setattr__(self, name: str, value: Any) -> None:
        if "_engine" not in self.__dict__:  # during construction, nothing is guarded
            return object.__setattr__(self, name, value)
        if name in _INTERCEPTED_NAMES:
            if name == "collate_fn":
                spec, is_batched = self._engine.config.collator.requested_spec, self._engine.config.is_batched
                self._install_collator(
                    create_collator(self.dataset, value, spec, self.transform, is_batched), exposes=False
                )
            elif not _is_same(getattr(self, name), value):
                self._set_option(name, value)
        super().__setattr__(name, value)

    def _set_option(self, name: str, value: Any) -> None:
        config = self._engine.config
        # A function that the user assigned to `collate_fn` may wrap the collator of the old options.
        is_wrapped = vars(self)["collate_fn"] is not config.collator and config.collator.transform is not None
        if name in _FIXED_OPTIONS and type(self) is not DataLoader:
            return  # a subclass of torch's loader may use the name for its own purpose
        if name in _FIXED_OPTIONS or is_wrapped:
            raise ValueError(f"{name} attribute should not be set after {type(self).__name__} is initialized")
        pad, ragged, as_list, transform = (value if key == name else getattr(self, key) for key in _COLLATE_OPTIONS)
        spec = CollateSpec.from_options(pad, ragged, as_list)
        collator = create_collator(self.dataset, config.collator.collate_fn, spec, transform, config.is_batched)
        if name != "transform":
            _check_spec_applies(collator)
        self._install_collator(collator, exposes=True)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate's `prepare` reads this, and then builds a torch loader that divides `batch_sampler`'s batches."""
        if get_gradient_state() is not None and not self._reports_to_accelerate:
            if self.stream_sharding == "dataset" and get_default_rank_and_world_size()[1] > 1:
                raise ValueError(f'prepare would divide a stream with stream_sharding="dataset" again; {PREPARE_HINT}')
            self._replacement_message = REPLACED_BY_ACCELERATE
        return self._reports_to_accelerate

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, is_prepared: bool) -> None:
        self._reports_to_accelerate = is_prepared

    @property
    def batch_sampler(self) -> Any:
        batch_sampler = vars(self)["batch_sampler"]
        if "_engine" in vars(self) and self.num_workers and get_gradient_state() and find_epoch_views(self.dataset):
            apply_next_epoch(self._engine)  # `skip_first_batches` forks before it draws a batch
        if isinstance(batch_sampler, PlannedBatchSampler) and self._replacement_message == REPLACED_BY_ACCELERATE:
            shard = batch_sampler.sampler.engine.config.shard
            if get_rank_and_world_size(shard) == get_default_rank_and_world_size():
                return batch_sampler.create_global_sampler()
        return batch_sampler

    @batch_sampler.setter
    def batch_sampler(self, batch_sampler: Any) -> None:
        vars(self)["batch_sampler"] = batch_sampler

    @property
    def collate_fn(self) -> Any:
        """A framework builds a torch loader from this, so it also applies `transform` and `dtype`."""
        collate_fn = vars(self)["collate_fn"]
        if "_engine" not in vars(self):
            return collate_fn
        collator = self._engine.config.collator
        if self.dtype is not None:
            return dataclasses.replace(collator, cast=create_batch_cast(self.dtype))
        # Without Accelerate, a function that the user has assigned is returned as it is.
        return collator if collator.transform is not None and get_gradient_state() is not None else collate_fn

    @collate_fn.setter
    def collate_fn(self, collate_fn: Any) -> None:
        vars(self)["collate_fn"] = collate_fn

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_iterators": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, _iterators=weakref.WeakSet())

    def __len__(self) -> int:
        self._update_config()
        config, planner = self._engine.config, self._engine.planner
        if not isinstance(planner, StreamPlanner):
            return len(vars(self)["batch_sampler"] if config.is_batched else self.sampler)  # type: ignore[arg-type]
        if config.get_shard_spec().world_size > 1:
            raise TypeError("a sharded iterable dataset has no known number of steps")
        planner.reported_length = len(config.dataset)
        return super().__len__()

    def _update_config(self) -> None:
        config, batch_sampler = self._engine.config, vars(self)["batch_sampler"]
        if batch_sampler is not self._initial_batch_sampler and not config.is_stream:
            # Subclasses bypass torch's guard to wrap it. The wrapped one still applies the loader's order.
            options: Any = {"shuffle": False, "shard": False, "batch_size": None, **_NO_BUDGET}
            config = dataclasses.replace(config, user_sampler=batch_sampler, sampler_yields_batches=True, **options)
            self._engine, self._initial_batch_sampler = LoaderEngine(config), batch_sampler
        values = dict(zip(_MUTABLE_OPTIONS, operator.attrgetter(*_MUTABLE_OPTIONS)(self)))
        if config.batch_size is not None:  # torch lets users change it here, and only here
            values["batch_size"] = int(batch_sampler.batch_size)
        if any(map(operator.is_not, values.values(), operator.attrgetter(*values)(config))):
            self._engine.config = dataclasses.replace(config, **values)

    def __iter__(self) -> Any:
        self._update_config()
        self._fabric_epochs.correct_epoch(self._engine)
        self._replacement_message = None
        is_reporting = self._reports_to_accelerate or is_accumulating_without_loader()
        iterator = (ReportingIterator if is_reporting else LoaderIterator)(
            self._engine, self, is_deferred=bool(self._iterators) and any(each.is_open for each in self._iterators)
        )
        self._iterators.add(iterator)
        return iterator

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration `epoch`. A position just restored inside that epoch, or at its end, is kept."""
        self._engine.tracker.set_epoch(normalize_epoch(epoch))
        self._fabric_epochs.record_request(self._engine)

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's position as plain data. It counts delivered batches, not prefetched ones."""
        self._update_config()
        if self._replacement_message and not any(each.is_open for each in self._iterators):
            raise RuntimeError(self._replacement_message)
        iterators = list(self._iterators)
        if len(iterators) == 1:  # it may have been deferred for an iterator that is now gone
            iterators[0].start_iteration()
        return serialize_checkpoint(self._engine.config, *self._engine.get_checkpoint())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next iteration continue from `state_dict`."""
        self._update_config()
        self._engine.restore_checkpoint(*deserialize_checkpoint(self._engine.config, state_dict))
        self._fabric_epochs.record_request(self._engine)

    def stats(self) -> dict[str, Any]:
        """Return counts and seconds since the loader was created, and the slowest stage if steps wait for data."""
        return self._engine.get_stats()

    def close(self) -> None:
        """End every iteration, stop the workers and free the buffers. The loader can be iterated again."""
        for iterator in list(self._iterators):
            iterator.close()
        self._engine.close()


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (
        type(first) in (bool, int, str, tuple, BlockShuffle) and type(first) is type(second) and first == second
    )


def _check_spec_applies(collator: Collator) -> None:
    if collator.collate_fn is not None and collator.requested_spec != CollateSpec():
        cause = "batch_size=None" if collator.collate_fn is default_convert else "a collate_fn"
        raise ValueError(f"pad, ragged and as_list are options of feedline's collation, which {cause} turns off")
