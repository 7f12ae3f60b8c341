"""A loader's options."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, Literal, get_args

import torch
from torch.utils.data import DistributedSampler, IterableDataset

from feedline.batch.casting import create_batch_cast
from feedline.batch.transfer import Device
from feedline.loader.block_shuffle import BlockShuffle
from feedline.loader.collator import Collator
from feedline.loader.ranks import get_rank_and_world_size
from feedline.sampling.schedule import Remainder, ShardSpec
from feedline.sources.wrappers import is_mapped, is_remote

ErrorPolicy = Literal["raise", "skip"]
WorkerType = Literal["process", "thread"]
StreamSharding = Literal["auto", "loader", "dataset"]

_CHOICES = {
    "remainder": get_args(Remainder),
    "on_error": get_args(ErrorPolicy),
    "worker_type": get_args(WorkerType),
    "stream_sharding": get_args(StreamSharding),
}


@dataclasses.dataclass(frozen=True, eq=False)
class LoaderConfig:
    """An iteration uses one configuration throughout. Assigning a loader's attribute gives later ones a new one."""

    dataset: Any
    is_batched: bool
    # None if samples are not batched, or if `max_tokens` or a batch sampler decides the sizes.
    batch_size: int | None
    shuffle: bool
    # The `shuffle` argument, if it is a `BlockShuffle`.
    block_shuffle: BlockShuffle | None
    # The `sampler` argument or, with `sampler_yields_batches`, the `batch_sampler` argument.
    user_sampler: Any
    sampler_yields_batches: bool
    seed: int | None
    generator: torch.Generator | None
    shard: Any
    remainder: Remainder
    stream_sharding: StreamSharding
    max_tokens: Any
    max_samples: int | None
    length: Any
    propagate_epoch: bool

    collator: Collator
    index_key: Hashable | None
    on_error: ErrorPolicy

    num_workers: int
    worker_type: WorkerType
    prefetch_factor: int | None
    persistent_workers: bool
    in_order: bool
    timeout: float
    worker_init_fn: Callable[[int], None] | None
    multiprocessing_context: Any
    device: Device | None
    dtype: Any
    pin_memory: bool
    # Set for a framework that expects the ranks' unshuffled batches, gathered step by step, to be in dataset order.
    keeps_dataset_order: bool = False

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}, found {getattr(self, name)!r}")
        get_rank_and_world_size(self.shard)
        create_batch_cast(self.dtype)
        if self.device is not None:
            torch.device(self.device)
        if self.collator.transform is not None and not callable(self.collator.transform):
            raise TypeError(f"transform must be a function of one batch, found {self.collator.transform!r}")
        if self.timeout > 0 and not self.num_workers:
            raise ValueError("timeout requires num_workers > 0, because code on the calling thread cannot be stopped")
        if self.num_workers and self.prefetch_factor == 0:
            raise ValueError("prefetch_factor must be at least 1, found 0")
        if self.worker_type == "thread" and self.multiprocessing_context is not None:
            raise ValueError('multiprocessing_context requires worker_type="process", found "thread"')
        self._normalize_budget()
        if self.is_stream and (self.max_tokens is not None or self.index_key is not None):
            raise ValueError("max_tokens and index_key require a map-style dataset, found an IterableDataset")
        if self.stream_sharding != "auto" and not (self.is_stream and self.is_sharded):
            raise ValueError(f"stream_sharding={self.stream_sharding!r} requires an IterableDataset and shard")
        if self.max_tokens is not None and self.user_sampler is not None:
            raise ValueError("max_tokens decides the batches, so it takes no sampler; across ranks, pass shard=True")
        if self.is_sharded and self.has_distributed_sampler:
            raise ValueError("shard and a DistributedSampler would each split the data; pass only one of them")

    def _normalize_budget(self) -> None:
        max_tokens, max_samples = self.max_tokens, self.max_samples
        if (max_tokens is None) != (self.length is None):
            raise ValueError("max_tokens and length must be passed together; length names the field of tokens")
        if max_tokens is not None:
            if isinstance(max_tokens, bool) or not hasattr(max_tokens, "__float__"):
                raise TypeError(f"max_tokens must be a number, found {max_tokens!r}")
            if not 0 < max_tokens < 2**63:
                raise ValueError(f"max_tokens must be positive and finite, found {max_tokens}")
            object.__setattr__(self, "max_tokens", float(max_tokens) if max_tokens % 1 else int(max_tokens))
        if max_samples is not None:
            if max_tokens is None:
                raise ValueError(f"max_samples={max_samples} requires max_tokens; for a fixed count, pass batch_size")
            if isinstance(max_samples, bool) or not hasattr(max_samples, "__index__") or max_samples < 1:
                raise ValueError(f"max_samples must be a positive integer or None, found {max_samples!r}")
            object.__setattr__(self, "max_samples", int(max_samples))

    @functools.cached_property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @functools.cached_property
    def is_remote(self) -> bool:
        return is_remote(self.dataset)

    @functools.cached_property
    def is_mapped(self) -> bool:
        return is_mapped(self.dataset)

    @property
    def block_shuffle_options(self) -> BlockShuffle | None:
        """The options of the shuffle, if it is by blocks."""
        return (self.block_shuffle or (BlockShuffle() if self.is_remote else None)) if self.shuffle else None

    @property
    def is_sharded(self) -> bool:
        return self.shard is not None and self.shard is not False

    @property
    def index_sampler(self) -> Any:
        """The user's sampler of single indices, also inside a batch sampler."""
        return getattr(self.user_sampler, "sampler", None) if self.sampler_yields_batches else self.user_sampler

    @functools.cached_property
    def has_distributed_sampler(self) -> bool:
        return isinstance(self.index_sampler, DistributedSampler)

    @property
    def follows_sampler(self) -> bool:
        """Whether batches are drawn from the user's sampler one by one, and not planned for the whole epoch."""
        return self.user_sampler is not None and not self.is_sharded

    @property
    def uses_processes(self) -> bool:
        return self.num_workers > 0 and self.worker_type == "process"

    @property
    def prefetch_count(self) -> int:
        return (self.prefetch_factor or 2) if self.num_workers else 0

    @property
    def delivers_in_order(self) -> bool:
        # Ranks must agree on which steps are done, so a sharded loader keeps its order.
        return self.in_order or self.is_sharded or not self.num_workers

    def get_shard_spec(self) -> ShardSpec:
        return ShardSpec(*get_rank_and_world_size(self.shard), self.remainder)

    def get_layout(self) -> tuple[Any, ...]:
        """Return the options that give a step number its meaning."""
        if self.follows_sampler:
            return getattr(self.index_sampler, "num_replicas", 1), self.batch_size, self.remainder
        return self.get_shard_spec().world_size, self.batch_size, self.remainder
