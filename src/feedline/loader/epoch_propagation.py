"""Pass each iteration's epoch to the sampler and the datasets, unless their user does."""

from collections.abc import Iterable, Iterator
from typing import Any

from feedline.loader.config import LoaderConfig
from feedline.loader.position import IterationStart, TargetEpochs
from feedline.loader.set_epoch_hook import EpochRecord, call_set_epoch, watch_target
from feedline.sources.base import EpochView
from feedline.sources.mixed import MixedSource
from feedline.sources.wrappers import bind_view_epochs, find_epoch_targets


def find_sampler_target(sampler: Any) -> Any:
    """Return the sampler that has `set_epoch`, also inside a batch sampler, or None."""
    candidates = sampler, getattr(sampler, "sampler", None)
    return next((candidate for candidate in candidates if hasattr(candidate, "set_epoch")), None)


class EpochBinding:
    """A context manager in which each of the user's targets is at this iteration's epoch.

    Another iteration may share a target. It sets its own epoch between this one's batches, and waits during them.
    """

    def __init__(self, target_epochs: Iterable[tuple[Any, int | None]]) -> None:
        # One global order of acquisition prevents deadlocks.
        entries = {id(target): (target, epoch, watch_target(target)) for target, epoch in target_epochs}
        self._entries = list(map(entries.__getitem__, sorted(entries)))

    def __bool__(self) -> bool:
        return bool(self._entries)

    def begin_pass(self) -> None:
        """Call `set_epoch` even on a target that has this epoch already, because it may also rewind the target."""
        self._acquire_entries(is_new_pass=True)
        self._release_entries(len(self._entries))

    def __enter__(self) -> None:
        self._acquire_entries(is_new_pass=False)

    def _acquire_entries(self, is_new_pass: bool) -> None:
        acquired_count = 0
        try:
            for target, epoch, record in self._entries:
                with record.condition:
                    is_due = is_new_pass and epoch is not None
                    while not record.user_call_count and (is_due or record.epoch not in (epoch, epoch or 0)):
                        if record.reader_count:
                            record.condition.wait()
                        else:
                            call_set_epoch(target, epoch or 0)
                            record.epoch, is_due = epoch or 0, False
                    record.reader_count += 1
                    acquired_count += 1
        except BaseException:
            self._release_entries(acquired_count)
            raise

    def __exit__(self, *exception: object) -> None:
        self._release_entries(len(self._entries))

    def _release_entries(self, count: int) -> None:
        for _, _, record in self._entries[:count]:
            with record.condition:
                record.reader_count -= 1
                if not record.reader_count:
                    record.condition.notify_all()

    def force_epochs(self) -> None:
        """Call `set_epoch` whatever the records say: on a worker's copy, or after loading a target's state."""
        for target, epoch, _ in self._entries:
            if epoch is not None:
                call_set_epoch(target, epoch)


_EMPTY_BINDING = EpochBinding(())


def _expand_targets(targets: Iterable[Any], epochs: Iterable[int | None]) -> Iterator[tuple[Any, int | None]]:
    """Yield each target with its epoch, and the targets inside a view with the view's."""
    for target, epoch in zip(targets, epochs):
        yield target, epoch
        if isinstance(target, EpochView):
            children = [child for dataset in target.datasets for child in find_epoch_targets(dataset)]
            yield from _expand_targets(children, [epoch] * len(children))


def bind_dataset(dataset: Any, epochs: TargetEpochs, propagate_epoch: bool) -> tuple[Any, EpochBinding]:
    """Return `dataset` with its views at `epochs`, and the binding for the user's datasets in it."""
    if len(epochs) < 2:
        return dataset, _EMPTY_BINDING
    view_epochs, user_targets = {}, []
    for target, epoch in _expand_targets(find_epoch_targets(dataset), epochs[1:]):
        if isinstance(target, EpochView):
            view_epochs[id(target)] = epoch or 0
        elif propagate_epoch:
            user_targets.append((target, epoch))
    return bind_view_epochs(dataset, view_epochs) if view_epochs else dataset, EpochBinding(user_targets)


def bind_sampler(sampler: Any, epochs: TargetEpochs, propagate_epoch: bool) -> EpochBinding:
    target = find_sampler_target(sampler) if propagate_epoch else None
    return EpochBinding([] if target is None else [(target, epochs[0])])


class EpochPropagator:
    """Decides the epoch of each of one loader's targets."""

    def __init__(self, config: LoaderConfig) -> None:
        self._is_enabled = config.propagate_epoch
        self._targets = [find_sampler_target(config.user_sampler), *find_epoch_targets(config.dataset)]
        self._records = self._watch_targets()
        self._has_no_targets = len(self._targets) == 1 and self._targets[0] is None
        self._call_count_at_restore = 0
        # The loader's copy of the mix that is its dataset, after a state was loaded.
        self.restored_mix: MixedSource | None = None

    def _watch_targets(self) -> list[EpochRecord | None]:
        for target, _ in _expand_targets(self._targets, [None] * len(self._targets)):
            self._watch_target(target)
        return list(map(self._watch_target, self._targets))

    def _watch_target(self, target: Any) -> EpochRecord | None:
        is_watched = self._is_enabled and target is not None and not isinstance(target, EpochView)
        return watch_target(target) if is_watched else None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {
            "_records": [record and (record.epoch, record.user_call_count) for record in self._records]
        }

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._records = self._watch_targets()
        for record, values in zip(self._records, attributes["_records"]):
            if record is not None:
                record.epoch, record.user_call_count = values

    def get_user_epochs(self) -> TargetEpochs:
        """Return the epoch that the user has set on each target, or None."""
        if self._has_no_targets:
            return (None,)
        return tuple(
            target.user_epoch if isinstance(target, EpochView) else record.epoch if _is_user_set(record) else None  # type: ignore[union-attr]
            for target, record in zip(self._targets, self._records)
        )

    def count_user_calls(self) -> int:
        if self._has_no_targets:
            return 0
        view_count = sum(target.set_epoch_count for target in self._targets if isinstance(target, EpochView))
        return view_count + sum(record.user_call_count for record in self._records if record is not None)

    def was_called_since_restore(self) -> bool:
        return self.count_user_calls() != self._call_count_at_restore

    def agrees_with_user(self, target_epochs: TargetEpochs, epoch: int) -> bool:
        """Whether the user's epochs are those that the targets had during the loader's `epoch`."""
        pairs = zip(self.get_user_epochs(), target_epochs)
        return all(user_epoch in (None, epoch if saved is None else saved) for user_epoch, saved in pairs)

    def restore_user_epochs(self, target_epochs: TargetEpochs) -> None:
        """Bring back the epochs that the user had set when a mid-epoch state was saved."""
        for target, user_epoch, saved in zip(self._targets, self.get_user_epochs(), target_epochs):
            if None not in (user_epoch, saved) and user_epoch != saved:
                target.set_epoch(saved)
        self._call_count_at_restore = self.count_user_calls()

    def resolve_epochs(self, start: IterationStart) -> TargetEpochs:
        if self._has_no_targets:
            return (None,)
        position = start.position
        # In the first epoch, a target stays as its user created it.
        default = position.epoch if position.epoch or start.requested_epoch is not None else None
        saved_epochs = position.target_epochs if position.is_mid_epoch else ()
        epochs = []
        for index, (target, record, user_epoch) in enumerate(zip(self._targets, self._records, self.get_user_epochs())):
            if user_epoch is not None or _is_user_set(record) or (record is None and not isinstance(target, EpochView)):
                epochs.append(user_epoch)
            else:
                epochs.append(saved_epochs[index] if index < len(saved_epochs) else default)
        return tuple(epochs)

    def apply_epochs(self, target_epochs: TargetEpochs) -> None:
        """Set the epochs on the targets themselves, views included, for a loader that reads them directly."""
        if (mix := self.restored_mix) is not None:
            self._targets[1].origin, self._targets[1].interleaving = mix.origin, mix.interleaving
        user_targets = []
        for target, epoch in _expand_targets(self._targets, target_epochs):
            if isinstance(target, EpochView):
                target.epoch = epoch or 0
            elif target is not None and self._is_enabled:
                user_targets.append((target, epoch))
        EpochBinding(user_targets).begin_pass()


def _is_user_set(record: EpochRecord | None) -> bool:
    return record is not None and record.user_call_count > 0
