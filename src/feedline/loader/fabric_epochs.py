"""Tell Fabric's count of passes from an epoch.

Fabric calls the sampler's `set_epoch` before each pass, with the number of passes that it has made in this process.
After a restore that number is not the epoch, and following it would restart the job's data.
"""

import sys
import warnings

from feedline.loader.engine import LoaderEngine
from feedline.loader.epoch_propagation import find_sampler_target
from feedline.loader.position import IterationStart

FABRIC_MODULES = "lightning.fabric.wrappers", "lightning_fabric.wrappers"


def is_fabric_imported() -> bool:
    return not sys.modules.keys().isdisjoint(FABRIC_MODULES)


class FabricEpochs:
    def __init__(self) -> None:
        self._next_count = self._epoch_offset = 0
        # The start that the user has asked the loader itself for, and the calls that had been made by then.
        self._requested_start: IterationStart | None = None
        self._call_counts = 0, 0

    def record_request(self, engine: LoaderEngine) -> None:
        self._requested_start, self._call_counts = engine.tracker.get_next_start(), _count_calls(engine)

    def correct_epoch(self, engine: LoaderEngine) -> None:
        """Call before each pass. If the sampler was just given the next count, move to the epoch that it stands for."""
        start, self._requested_start = self._requested_start, None
        if not is_fabric_imported() or self._call_counts == _count_calls(engine):
            return
        follows_sampler = engine.config.follows_sampler
        count = engine.propagator.get_user_epochs()[0] if follows_sampler else _get_requested_epoch(engine)
        if count == self._next_count:
            self._next_count += 1
            if start is not None:
                self._epoch_offset = _resolve_loop_epoch(start) - count
                engine.tracker.move_to(start)
            if start is not None or self._epoch_offset:
                target = find_sampler_target(engine.config.user_sampler) if follows_sampler else engine.tracker
                target.set_epoch(count + self._epoch_offset)
        self._call_counts = _count_calls(engine)


def _resolve_loop_epoch(start: IterationStart) -> int:
    """A loop that saved its state on an epoch's last batch is still inside that epoch, as with torchdata's loader."""
    if start.requested_epoch is not None:
        return start.requested_epoch
    if not start.is_restored or start.position.unclosed_target_epochs is None:
        return start.position.epoch
    epoch = start.position.epoch - 1
    warnings.warn(
        f"the loader's state was saved on the last batch of epoch {epoch}, so this pass is the empty rest of that "
        f"epoch; if the loop resumes at the next epoch, call set_epoch({epoch + 1}) on the loader or its LoaderState",
        stacklevel=5,
    )
    return epoch


def _count_calls(engine: LoaderEngine) -> tuple[int, int]:
    return engine.tracker.revision, engine.propagator.count_user_calls()


def _get_requested_epoch(engine: LoaderEngine) -> int | None:
    return engine.tracker.get_next_start().requested_epoch
