"""Make a view give right results, or an error, in a torch loader that a framework runs.

Fabric calls `set_epoch` on the sampler and not on the dataset, as does Accelerate on several ranks and after
`skip_first_batches`. A mix would then yield its first epoch's rows forever.
"""

import collections
import gc
import multiprocessing.context
import os
import sys
import weakref
from collections.abc import Collection
from typing import Any

from feedline.loader.accelerate_state import PREPARE_HINT, list_running_loaders
from feedline.loader.data_loader import DataLoader
from feedline.loader.fabric_epochs import FABRIC_MODULES, is_fabric_imported
from feedline.loader.samplers import find_epoch_views
from feedline.sources.base import EpochView
from feedline.sources.wrappers import walk_datasets
from feedline.views.read_checks import PACKED_SAMPLE_CHECKS

# For each view that was never given an epoch: how often each process has read it.
_read_counts = weakref.WeakKeyDictionary[EpochView, collections.Counter[int]]()


def _get_epoch(view: EpochView) -> int:
    epoch: int = vars(view).get("epoch", 0)
    for loader in list_running_loaders():
        if any(each is view for each in find_epoch_views(loader.dataset)):
            if loader.persistent_workers:
                raise RuntimeError(
                    f"with persistent_workers=True, torch's workers would repeat the first epoch's rows of {view!r}; "
                    f"pass persistent_workers=False, or {PREPARE_HINT}"
                )
            return max(epoch, getattr(loader, "iteration", 0))
    if _lacks_epoch_under_fabric(view):
        counts = _read_counts.setdefault(view, collections.Counter())
        counts[os.getpid()] += 1
        if counts[os.getpid()].bit_count() == 1:  # the check is slow, and a second pass includes a power of two
            _check_fabric_loaders(view)
    return epoch


def _lacks_epoch_under_fabric(view: EpochView) -> bool:
    return "epoch" not in vars(view) and is_fabric_imported()


def _check_fabric_loaders(view: EpochView) -> None:
    """Fabric lists its loaders nowhere. Their count of passes restarts on a resume, so it cannot serve as the epoch."""
    classes = tuple(sys.modules[name]._FabricDataLoader for name in FABRIC_MODULES if name in sys.modules)
    for wrapper in gc.get_referrers(*classes):
        if type(wrapper) not in classes or isinstance(loader := wrapper._dataloader, DataLoader):
            continue
        is_repeating = wrapper._num_iter_calls > 1 or (wrapper._num_iter_calls and loader.persistent_workers)
        if is_repeating and any(each is view for each in find_epoch_views(loader.dataset)):
            raise RuntimeError(
                f"Fabric does not pass the epoch to {view!r}, so a torch loader would repeat the first epoch's rows; "
                "use feedline.DataLoader, or call the mix's set_epoch before each epoch, with persistent_workers=False"
            )


def _set_epoch(view: EpochView, epoch: int) -> None:
    vars(view)["epoch"] = epoch


def _get_pickled_state(view: EpochView) -> dict[str, Any]:
    """A spawned worker cannot see the frameworks' loaders."""
    if _lacks_epoch_under_fabric(view) and multiprocessing.context.get_spawning_popen() is not None:
        _check_fabric_loaders(view)
    epoch = view.epoch
    return vars(view) | ({"epoch": epoch} if epoch else {})


def _check_packed_collator(view: Any, keys: Collection[Any]) -> None:
    """Transformers' collators pad with a tokenizer, which adds a mask of ones. Models then ignore `position_ids`."""
    if "position_ids" not in keys or "input_ids" not in keys:
        return
    for loader in list_running_loaders():
        collator, columns = loader.collate_fn, ()
        if type(collator).__name__ == "RemoveColumnsCollator":
            collator, columns = collator.data_collator, collator.signature_columns
        adds_mask = "attention_mask" in getattr(getattr(collator, "tokenizer", None), "model_input_names", ())
        if not adds_mask or "segment_ids" in columns or not type(collator).__module__.startswith("transformers."):
            continue
        if any(each is view for each in walk_datasets(loader.dataset)):
            raise ValueError(
                f"{type(collator).__name__} adds an attention_mask to the rows of {view!r}, with which documents "
                "attend to each other. Use feedline.integrations.transformers.Trainer, or format_packed_batch in "
                'a loop of your own; or, to allow that attention, pass packed.select(["input_ids", "labels"])'
            )


def register_view_hooks() -> None:
    PACKED_SAMPLE_CHECKS.append(_check_packed_collator)
    view_class: Any = EpochView
    view_class.epoch, view_class.__getstate__ = property(_get_epoch, _set_epoch), _get_pickled_state
