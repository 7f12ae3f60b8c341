"""Traverse datasets that wrap other datasets."""

import copy
import operator
from collections.abc import Collection, Iterator
from typing import Any

from torch.utils.data import ChainDataset, ConcatDataset, StackDataset, Subset

from feedline.sources.base import BatchSource, EpochView, WrapperSource


def get_wrapped_datasets(dataset: Any) -> list[Any]:
    if isinstance(dataset, Subset):
        return [dataset.dataset]
    if not isinstance(dataset, (ChainDataset, ConcatDataset, StackDataset, WrapperSource)):
        return []
    children = dataset.datasets.values() if isinstance(dataset.datasets, dict) else dataset.datasets
    return list(children) if isinstance(children, Collection) else []  # iterating a generator would consume it


def walk_datasets(dataset: Any) -> Iterator[Any]:
    """Yield `dataset` and every dataset inside it."""
    yield dataset
    for child in get_wrapped_datasets(dataset):
        yield from walk_datasets(child)


def is_remote(dataset: Any) -> bool:
    """Whether any dataset inside `dataset` is read from object storage."""
    return any(isinstance(each, BatchSource) and each.is_remote for each in walk_datasets(dataset))


def is_mapped(dataset: Any) -> bool:
    """Whether no dataset inside `dataset` must fetch or decode a block to read a sample."""
    return all(not isinstance(each, BatchSource) or each.is_mapped for each in walk_datasets(dataset))


def find_epoch_targets(dataset: Any) -> list[Any]:
    """Return the outermost datasets that have `set_epoch`. Checkpoints store one epoch for each, in this order."""
    if callable(getattr(dataset, "set_epoch", None)):
        return [dataset]
    targets = [target for child in get_wrapped_datasets(dataset) for target in find_epoch_targets(child)]
    if isinstance(dataset, Subset):  # its samples must stay the same, or the parts of a split would overlap
        return [target for target in targets if not isinstance(target, EpochView)]
    return targets


def bind_view_epochs(dataset: Any, epochs: dict[int, int]) -> Any:
    """Return `dataset` with each `EpochView` replaced by its copy for `epochs[id(view)]`. Nothing is modified."""
    if isinstance(dataset, Subset):
        return dataset
    children = [bind_view_epochs(child, epochs) for child in get_wrapped_datasets(dataset)]
    bound = dataset.with_epoch(epochs[id(dataset)]) if id(dataset) in epochs else dataset
    return replace_wrapped_datasets(bound, children)


def replace_wrapped_datasets(dataset: Any, children: list[Any]) -> Any:
    """Return `dataset` if it wraps `children`, and otherwise a copy that does."""
    if all(map(operator.is_, children, get_wrapped_datasets(dataset))):
        return dataset
    result = copy.copy(dataset)
    if isinstance(dataset, Subset):
        (result.dataset,) = children
    else:
        result.datasets = dict(zip(dataset.datasets, children)) if isinstance(dataset.datasets, dict) else children
    return result
