"""What Accelerate is doing in this process. Nothing here imports it.

Accelerate builds torch loaders from a loader's attributes, and tells neither the loader nor its dataset. But each of
its loaders is listed in its `GradientState` while it runs.
"""

import sys
from collections.abc import Iterator
from typing import Any

from feedline.loader.collator import Collator
from feedline.loader.ranks import get_default_rank_and_world_size

PREPARE_HINT = "use feedline.integrations.accelerate.prepare_loader(accelerator, loader), or feedline's Trainer"


def get_gradient_state() -> Any:
    """Return Accelerate's `GradientState`, or None if no `Accelerator` has been created."""
    state_class = getattr(sys.modules.get("accelerate.state"), "GradientState", None)
    return state_class() if state_class is not None and state_class._shared_state else None


def list_running_loaders() -> list[Any]:
    """Return Accelerate's own loaders that are being iterated, innermost first. A forked worker sees its parent's."""
    state = get_gradient_state()
    return [] if state is None else [each for each in state.dataloader_references[::-1] if hasattr(each, "dataset")]


def walk_samplers(loader: Any) -> Iterator[Any]:
    """Yield the wrappers around the index sampler of a torch loader, outermost first, and that sampler."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while sampler is not None:
        yield sampler
        attributes = getattr(sampler, "__dict__", {})
        sampler = attributes.get("batch_sampler", attributes.get("sampler"))


def is_dividing_batches(loader: Any) -> bool:
    """Whether Accelerate's `loader` expects the batches of all ranks from its batch sampler."""
    wrapper_names = {type(each).__name__ for each in (loader, *walk_samplers(loader))}
    return not wrapper_names.isdisjoint({"BatchSamplerShard", "DataLoaderDispatcher"})


class ShardedStreamCollator(Collator):
    """The `collate_fn` of a sharded stream. It is all of the loader that `skip_first_batches` runs."""

    def __call__(self, samples: Any) -> Any:
        is_skipping = any(type(loader).__name__ == "SkipDataLoader" for loader in list_running_loaders()[:1])
        if is_skipping and get_default_rank_and_world_size()[1] > 1:
            raise RuntimeError(f"skip_first_batches reads an iterable dataset without its shard option; {PREPARE_HINT}")
        return super().__call__(samples)
