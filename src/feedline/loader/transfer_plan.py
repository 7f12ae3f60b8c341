"""Decide from a loader's options how far ahead, and on which thread, its batches may be read for a device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.data import SubsetRandomSampler, TensorDataset

from feedline.batch.casting import BatchCast, create_batch_cast
from feedline.batch.transfer import is_host_tensor, resolve_device
from feedline.loader.config import LoaderConfig
from feedline.loader.fetcher import has_dataset_state
from feedline.loader.sampler_planner import is_predictable_sampler
from feedline.sources.wrappers import walk_datasets

_FIXED_SAMPLERS = list, tuple, range, SubsetRandomSampler


class TransferPlan(NamedTuple):
    # None leaves the batches where they were made.
    device: torch.device | None
    pin_memory: bool
    cast: BatchCast | None
    # Whether reading runs no user code, and calls no device.
    reads_on_thread: bool = False
    # Whether batches do not depend on the training loop, so that a block of them may be read ahead.
    is_predictable: bool = False
    # Whether any batch is read early. A `break` would lose it from a stream or a sampler that keeps its own position.
    reads_ahead: bool = False
    # Whether no user code in this process can refer to a batch.
    owns_batches: bool = False

    @property
    def has_device(self) -> bool:
        return self.device is not None and self.device.type != "cpu"


def plan_transfer(config: LoaderConfig, has_reader: Callable[[], bool]) -> TransferPlan:
    device = None if config.device is None else resolve_device(config.device)
    cast = create_batch_cast(config.dtype, device)
    if device is None and not (config.num_workers or config.pin_memory):
        return TransferPlan(None, False, cast)
    resident_devices = {
        each.resident_device for each in walk_datasets(config.dataset) if hasattr(type(each), "resident_device")
    }
    resident_devices.discard(torch.device("cpu"))
    if resident_devices and config.num_workers:
        raise ValueError(
            f"a dataset on a device is gathered there, so num_workers must be 0; found {config.num_workers}"
        )
    if device is None:
        return TransferPlan(None, config.pin_memory and not resident_devices, cast)
    only_reads = config.collator.transform is None and has_reader() and not has_dataset_state(config.dataset)
    if resident_devices == {device} and only_reads and config.index_key is None:
        return TransferPlan(None, False, cast)
    if config.is_stream:  # ranks agree on each of a sharded stream's steps, so all must read equally far ahead
        is_predictable = config.num_workers > 0 and not config.is_sharded
    else:
        sampler = config.user_sampler
        is_predictable = (
            not config.follows_sampler or is_predictable_sampler(sampler) or type(sampler) in _FIXED_SAMPLERS
        )
    reads_on_thread = (
        only_reads
        and is_predictable
        and not (config.num_workers or resident_devices or _has_device_tensors(config.dataset))
    )
    owns_batches = config.uses_processes or (config.collator.transform is None and config.collator.collate_fn is None)
    reads_ahead = is_predictable or config.num_workers > 0
    return TransferPlan(device, config.pin_memory, cast, reads_on_thread, is_predictable, reads_ahead, owns_batches)


def _has_device_tensors(dataset: Any) -> bool:
    tensor_datasets = [each for each in walk_datasets(dataset) if isinstance(each, TensorDataset)]
    return not all(is_host_tensor(tensor) for each in tensor_datasets for tensor in each.tensors)
