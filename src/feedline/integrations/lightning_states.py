"""The states of a loader on all ranks, in a checkpoint that only rank 0 writes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist

from feedline.loader.data_loader import DataLoader
from feedline.loader.ranks import get_default_rank_and_world_size, has_process_group
from feedline.tree.errors import get_type_name


def gather_rank_states(state: Any) -> list[Any]:
    if not has_process_group():
        return [state]
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, state)
    return states


def select_rank_state(states: Sequence[Any]) -> Any:
    """On another number of ranks, all load rank 0's state, which the loader refuses if it is that rank's own."""
    rank, world_size = get_default_rank_and_world_size()
    return states[rank if len(states) == world_size else 0]


class LoaderState:
    """A loader's entry in the state for `fabric.save` and `fabric.load`, with which each rank gets its own back."""

    def __init__(self, loader: Any) -> None:
        """`loader` is a `feedline.DataLoader`, or what `fabric.setup_dataloaders` returned for one."""
        self._loader = getattr(loader, "_dataloader", loader)
        if not isinstance(self._loader, DataLoader):
            raise TypeError(f"loader must be a feedline.DataLoader, found {get_type_name(self._loader)}")

    def set_epoch(self, epoch: int) -> None:
        """Call the loader's `set_epoch`, which Fabric's wrapper lacks."""
        self._loader.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """All ranks must call this together, as they do `fabric.save`."""
        return {"ranks": gather_rank_states(self._loader.state_dict())}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(select_rank_state(state_dict["ranks"]) if "ranks" in state_dict else state_dict)
