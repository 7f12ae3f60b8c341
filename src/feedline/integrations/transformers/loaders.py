"""Translate `TrainingArguments` and `loader_options` into a loader's arguments."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch.utils.data
from torch.utils.data import DistributedSampler, IterableDataset, RandomSampler, SequentialSampler

from feedline.loader.data_loader import DataLoader
from feedline.tree.errors import get_type_name
from feedline.tree.nodes import find_base_class

# Evaluation keeps the order of the dataset, so that predictions line up with it.
_TRAINING_OPTIONS = "shuffle", "sampler", "batch_sampler", "max_tokens", "max_samples", "length", "remainder"
_RESERVED_OPTIONS = {
    "dataset": "pass train_dataset",
    "batch_size": "set per_device_train_batch_size",
    "collate_fn": "pass data_collator",
    "shard": "the trainer shards by its own ranks",
}


def validate_loader_options(options: Any) -> dict[str, Any]:
    if options is not None and not isinstance(options, Mapping):
        raise TypeError(f"loader_options must be a mapping of DataLoader arguments, found {get_type_name(options)}")
    options = {name: value for name, value in (options or {}).items() if value is not None}
    valid_names = [name for name in inspect.signature(DataLoader.__init__).parameters if name not in _RESERVED_OPTIONS]
    for name in options:
        if name in _RESERVED_OPTIONS:
            raise ValueError(f"loader_options must not have the key {name!r}; {_RESERVED_OPTIONS[name]}")
        if name not in valid_names[1:]:
            raise ValueError(f"loader_options has the key {name!r}, but the valid keys are {valid_names[1:]}")
    return {"length": "input_ids", **options} if "max_tokens" in options else dict(options)


def resolve_options(
    args: Any,
    dataset: Any,
    batch_size: int,
    sampler_fn: Callable[[Any], Any] | None,
    is_training: bool,
    loader_options: Mapping[str, Any],
) -> dict[str, Any]:
    """Return all arguments of the loader except the dataset and the collation."""
    if isinstance(dataset, torch.utils.data.DataLoader):
        raise TypeError("expected a dataset, found a DataLoader; pass its dataset, and its arguments as loader_options")
    if args.accelerator_config.split_batches:
        if batch_size % args.world_size:
            raise ValueError(f"with split_batches, world_size={args.world_size} must divide batch_size={batch_size}")
        batch_size //= args.world_size
    options = {
        "batch_size": batch_size,
        "seed": args.seed if args.data_seed is None else args.data_seed,
        "drop_last": args.dataloader_drop_last,
        "num_workers": args.dataloader_num_workers,
        "prefetch_factor": args.dataloader_prefetch_factor,
        "persistent_workers": args.dataloader_persistent_workers,
        "in_order": args.dataloader_in_order or not is_training,
        "device": args.device if args.dataloader_pin_memory and args.device.type == "cuda" else None,
    }
    if loader_options.get("worker_type") != "thread":
        options["multiprocessing_context"] = args.dataloader_multiprocessing_context
    options |= {name: value for name, value in loader_options.items() if is_training or name not in _TRAINING_OPTIONS}
    if not is_training:
        options |= {"remainder": "uneven", "in_order": True}
    elif options.get("remainder") == "uneven" and args.world_size > 1:
        raise ValueError('remainder="uneven" would leave ranks waiting for gradients; pass "balance" or "repeat"')
    has_order = any(name in options for name in ("shuffle", "sampler", "batch_sampler"))
    if sampler_fn is not None and not has_order and not isinstance(dataset, IterableDataset):
        options |= _convert_sampler(sampler_fn(dataset), len(dataset), is_training)
    if "max_tokens" in options or "batch_sampler" in options:
        options |= {"batch_size": 1, "drop_last": False} | ({"remainder": "drop"} if options["drop_last"] else {})
    sampler = options.get("sampler", options.get("batch_sampler"))
    is_rank_aware = isinstance(getattr(sampler, "sampler", sampler), DistributedSampler) or _is_rebalancing(sampler)
    # With `shard`, a sampler is seeded and resumes on any number of ranks.
    return options | {"shard": not is_rank_aware and (args.world_size > 1 or hasattr(sampler, "__len__"))}


def _is_rebalancing(sampler: Any) -> bool:
    return bool(find_base_class(type(sampler), "transformers", "BatchRebalanceSampler"))


def _convert_sampler(sampler: Any, sample_count: int, is_training: bool) -> dict[str, Any]:
    """Replace Trainer's default samplers with the loader's own order, which needs no table of indices."""
    is_length_grouped = find_base_class(type(sampler), "transformers", "LengthGroupedSampler")
    if sampler is None or (is_length_grouped and not is_training):
        return {}
    is_default = type(sampler) is SequentialSampler or (type(sampler) is RandomSampler and not sampler.replacement)
    if is_default and len(sampler) == sample_count:
        return {"shuffle": type(sampler) is RandomSampler}
    return {"batch_sampler": sampler, "drop_last": False} if _is_rebalancing(sampler) else {"sampler": sampler}


def create_loader(dataset: Any, options: dict[str, Any]) -> DataLoader[Any]:
    """Unless `remainder` is given, samples repeat only where ranks could not otherwise take equal numbers of steps."""
    loader: DataLoader[Any] = DataLoader(dataset, **options)
    if "remainder" in options or not options["shard"] or _can_balance(loader):
        return loader
    return DataLoader(dataset, **options, remainder="repeat")


def _can_balance(loader: DataLoader[Any]) -> bool:
    if isinstance(loader.dataset, IterableDataset):
        return loader.batch_size != 1
    try:
        len(loader)
    except ValueError:  # any other cause is raised again by the next loader
        return False
    return True
