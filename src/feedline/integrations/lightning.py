"""Exact resume and whole epochs under Lightning's `Trainer`. Importing this module does not import Lightning."""

import collections
import functools
import importlib
import sys
from typing import Any, Self

from feedline.integrations.lightning_states import LoaderState, gather_rank_states, select_rank_state
from feedline.loader.data_loader import DataLoader
from feedline.loader.history import assume_progress
from feedline.loader.samplers import find_epoch_views

__all__ = ["LoaderCheckpoint", "LoaderState"]

_PACKAGES = "lightning.pytorch", "pytorch_lightning"
_RANK_STATES_KEY = "feedline_rank_states"
# The batch that Lightning has read ahead, and the one that it is training on.
_MAX_PENDING_COUNT = 2


class LoaderCheckpoint:
    """A Lightning `Callback`, which an entry point adds to every `Trainer`. It ignores jobs that do not use feedline.

    It keeps batches that were read but not trained on out of checkpoints, gives each rank its own state back, restores
    the states that Lightning leaves out, and follows a length that changes from epoch to epoch.
    """

    def __new__(cls) -> Self:
        packages = tuple(name for name in _PACKAGES if name in sys.modules) or _PACKAGES[:1]
        instance: Self = object.__new__(_create_callback_class(cls, packages))  # type: ignore[arg-type]
        return instance

    def __init__(self) -> None:
        self._saved_states: list[Any] = []
        self._is_failing = False
        self._combined_loader: Any = None

    def __reduce__(self) -> Any:
        return type(self).__bases__[0], ()

    @property
    def state_key(self) -> str:
        return f"LoaderCheckpoint({id(self):x})"  # Lightning refuses two callbacks with one key

    def _get_loaders(self, trainer: Any) -> list[Any]:
        """Return the training loaders, or none if they are not feedline's concern, or an earlier instance's."""
        combined_loader = getattr(trainer.fit_loop, "_combined_loader", None)
        loaders = [] if combined_loader is None else combined_loader.flattened
        is_first = next(each for each in trainer.callbacks if isinstance(each, LoaderCheckpoint)) is self
        uses_feedline = any(isinstance(loader, DataLoader) or _find_views(loader) for loader in loaders)
        return loaders if is_first and uses_feedline else []

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._is_failing = True  # the other ranks may not be, so a checkpoint must not wait for them

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        loaders = _select_stateful(self._get_loaders(trainer))
        if not any(isinstance(loader, DataLoader) for loader in loaders):
            return
        states = _get_loop_state(checkpoint).get("combined_loader", [])
        for index, loader in enumerate(loaders[: len(states)]):
            if isinstance(loader, DataLoader):
                states[index] = _get_trained_state(trainer.fit_loop, loader) or states[index]
        if trainer.world_size > 1 and not self._is_failing:
            checkpoint[_RANK_STATES_KEY] = gather_rank_states(states)

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        if _RANK_STATES_KEY in checkpoint:
            _get_loop_state(checkpoint)["combined_loader"] = select_rank_state(checkpoint[_RANK_STATES_KEY])
        self._saved_states = _get_loop_state(checkpoint).get("combined_loader", [])

    def on_train_start(self, trainer: Any, module: Any) -> None:
        states, self._saved_states, self._is_failing = self._saved_states, [], False
        if not (loaders := self._get_loaders(trainer)):
            return
        loop = trainer.fit_loop
        if _get_epoch(loop) or loop.restarting:
            _close_finished_epoch(loop)
            # Lightning has created its iterator, and may have read from it, before it has told the epoch. It loads no
            # states between epochs, or if `estimated_stepping_batches` made it create the loaders early.
            is_loaded = states and not loop._combined_loader_states_to_load
            if not is_loaded or loop.epoch_loop.batch_progress.is_last_batch or any(map(_find_views, loaders)):
                loop._combined_loader_states_to_load = []
                loop._combined_loader._load_state_dicts(states)
                _restart_batches(trainer, loaders)
        self._begin_epoch(trainer, loaders)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        if loaders := self._get_loaders(trainer):
            loop = trainer.fit_loop
            if loop._combined_loader is not self._combined_loader and getattr(loop, "is_resuming", False):
                _restart_batches(trainer, loaders)  # reloaded, and Lightning keeps the iterator from before the epoch
            self._begin_epoch(trainer, loaders)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._combined_loader = None

    def _begin_epoch(self, trainer: Any, loaders: list[Any]) -> None:
        self._combined_loader = trainer.fit_loop._combined_loader
        for loader in loaders:
            if isinstance(loader, DataLoader) and loader._history is None:
                loader._history = collections.deque(maxlen=_MAX_PENDING_COUNT)
            _set_view_epochs(loader, _get_epoch(trainer.fit_loop))
        _update_lengths(trainer, loaders)


@functools.cache
def _create_callback_class(cls: type, packages: tuple[str, ...]) -> type:
    """The two distributions of Lightning have distinct `Callback` classes, and importing either takes seconds."""
    bases = [importlib.import_module(package).Callback for package in packages]
    return type(cls.__name__, (cls, *bases), {"__module__": cls.__module__})


def _get_epoch(loop: Any) -> int:
    return int(loop.epoch_progress.current.processed)


def _get_loop_state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    loop_state: dict[str, Any] = (checkpoint.get("loops") or {}).get("fit_loop", {}).get("state_dict", {})
    return loop_state


def _select_stateful(loaders: list[Any]) -> list[Any]:
    return [loader for loader in loaders if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")]


def _find_views(loader: Any) -> list[Any]:
    """Return the views with epochs that a loader other than feedline's reads."""
    return [] if isinstance(loader, DataLoader) else find_epoch_views(getattr(loader, "dataset", None))


def _set_view_epochs(loader: Any, epoch: int) -> None:
    for view in _find_views(loader):
        if getattr(loader, "persistent_workers", False):
            raise ValueError(
                f"with persistent_workers=True, torch's workers would repeat the first epoch's rows of {view!r}; "
                "use feedline.DataLoader, or pass persistent_workers=False"
            )
        if view.user_epoch is None:
            view.epoch = epoch


def _get_trained_state(loop: Any, loader: DataLoader[Any]) -> dict[str, Any] | None:
    """Return the state after the last batch that Lightning counts, if that is not the loader's own."""
    tracker, batch_counts = loader._engine.tracker, loop.epoch_loop.batch_progress.current
    progress, history = tracker.current, loader._history or ()
    if progress is None or not progress.delivered_count:
        return None
    pending_count = len(getattr(loop._data_fetcher, "batches", ())) + batch_counts.ready - batch_counts.processed
    attributes: dict[str, Any]
    if pending_count > len(history):  # the job's first batch is read before the callback sees the loader
        attributes = {"delivered_count": 0}
    elif pending_count:
        progress, attributes = history[-pending_count]
    elif progress.is_exhausted and progress.start.position.epoch == _get_epoch(loop):
        # The read ahead has found the end, but Lightning's epoch is still open, and it will name it again.
        attributes = {"step_count": progress.step}
    else:
        return None
    with assume_progress(tracker, progress, **attributes):
        return loader.state_dict()


def _close_finished_epoch(loop: Any) -> None:
    """If the checkpoint's epoch is over, start the next from batch 0. Lightning does so only if lengths are equal."""
    epoch_loop = loop.epoch_loop
    if not (epoch_loop.restarting and epoch_loop.batch_progress.is_last_batch):
        return
    if getattr(epoch_loop, "restarted_on_train_batch_end", False):
        epoch_loop.batch_progress.increment_completed()
        epoch_loop._batches_that_stepped += 1
    elif getattr(loop, "restarted_mid_epoch", True):
        return  # in or after the epoch's validation
    epoch_loop.restarting = False
    epoch_loop.reset_restart_stage()


def _restart_batches(trainer: Any, loaders: list[Any]) -> None:
    loop = trainer.fit_loop
    for loader in loaders:
        if isinstance(loader, DataLoader):
            loader.set_epoch(_get_epoch(loop))
        _set_view_epochs(loader, _get_epoch(loop))
    loop._combined_loader.reset()
    iter(loop._data_fetcher)


def _update_lengths(trainer: Any, loaders: list[Any]) -> None:
    """Lightning reads `len(loader)` once, but with `max_tokens` it varies with the rows of a mix."""
    loop, limit = trainer.fit_loop, trainer.limit_train_batches
    limits = list(loop._combined_loader.limits)
    for index, loader in enumerate(loaders):
        if isinstance(loader, DataLoader) and loader.max_tokens is not None:
            limits[index] = min(len(loader), limit) if isinstance(limit, int) else max(int(len(loader) * limit), 1)
    if limits == loop._combined_loader.limits:
        return
    loop._combined_loader.limits = loop._combined_loader._iterator.limits = limits
    if loop.max_batches != float("inf"):
        loop.max_batches = loop._data_fetcher.length = len(loop._combined_loader)
        if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch is not None:
            trainer.val_check_batch = max(int(loop.max_batches * trainer.val_check_interval), 1)
