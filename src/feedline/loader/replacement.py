"""Notice that a framework iterates another loader in place of the user's, whose position then means nothing."""

import weakref
from typing import Any

from feedline.loader.accelerate_state import PREPARE_HINT
from feedline.loader.fabric_epochs import is_fabric_imported

REPLACED_BY_ACCELERATE = f"Accelerate's prepare has replaced this loader, so its position is unknown; {PREPARE_HINT}"
REPLACED_BY_LIGHTNING = (
    "Lightning has replaced this loader with a copy that has a DistributedSampler, so its position is unknown; "
    "pass shard=True, or save the loader that Lightning returned"
)

_unsharded_loaders = weakref.WeakSet[Any]()


def record_new_loader(loader: Any, collate_fn: Any) -> None:
    """Lightning calls the constructor again with a `DistributedSampler`, and with the first loader's attributes."""
    if not is_fabric_imported():
        return
    config = loader._engine.config
    if config.has_distributed_sampler and collate_fn is not None:
        for original in list(_unsharded_loaders):
            if original.dataset is loader.dataset and vars(original)["collate_fn"] is collate_fn:
                original._replacement_message = REPLACED_BY_LIGHTNING
    elif not (config.is_sharded or config.is_stream):
        _unsharded_loaders.add(loader)
