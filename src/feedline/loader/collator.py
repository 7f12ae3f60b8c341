"""From samples to a finished batch, as one picklable function."""

import contextvars
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import default_collate, default_convert

from feedline.batch.allocators import DEFAULT_ALLOCATOR, Allocator
from feedline.batch.casting import BatchCast
from feedline.batch.collate import Collation, StackedRows, collate
from feedline.batch.spec import CollateSpec
from feedline.sources.adapters import as_batch_source

BatchFunction = Callable[[Any], Any]

# The collator whose `collate_fn` is running. Its caller will transform and cast the result.
_outer_collator = contextvars.ContextVar["Collator | None"]("outer_collator", default=None)


@dataclasses.dataclass(frozen=True)
class Collator:
    """A loader's `collate_fn` attribute. A torch loader that is given it pads, transforms and casts alike."""

    requested_spec: CollateSpec
    # `requested_spec`, extended with what the dataset knows about its fields.
    resolved_spec: CollateSpec
    collate_fn: BatchFunction | None
    transform: BatchFunction | None
    # Set only for other loaders. Feedline's casts after the copy to the device.
    cast: BatchCast | None = None

    def collate_samples(
        self,
        samples: Sequence[Any],
        allocator: Allocator = DEFAULT_ALLOCATOR,
        indices: Any = None,
        stacked_rows: StackedRows | None = None,
    ) -> Any:
        if self.collate_fn is None:
            return Collation(allocator, indices, stacked_rows).collate_samples(samples, self.resolved_spec)
        if self.transform is None:
            return self.collate_fn(samples)
        token = _outer_collator.set(self)  # `collate_fn` may wrap an earlier collator
        try:
            return self.collate_fn(samples)
        finally:
            _outer_collator.reset(token)

    def __call__(self, samples: Sequence[Any]) -> Any:
        batch, outer = self.collate_samples(samples), _outer_collator.get()
        if outer is not None and self.transform in (None, outer.transform):
            return batch
        batch = batch if self.transform is None else self.transform(batch)
        return batch if self.cast is None else self.cast(batch)


def create_collator(
    dataset: Any, collate_fn: BatchFunction | None, spec: CollateSpec, transform: BatchFunction | None, is_batched: bool
) -> Collator:
    if isinstance(collate_fn, Collator):
        spec = collate_fn.requested_spec if spec == CollateSpec() else spec
        transform = collate_fn.transform if transform is None else transform
        collate_fn = collate_fn.collate_fn
    elif collate_fn is None and not is_batched:
        collate_fn = default_convert
    if collate_fn is None or (is_batched and collate_fn in (default_collate, collate)):
        return Collator(spec, as_batch_source(dataset).resolve_spec(spec), None, transform)
    return Collator(spec, spec, collate_fn, transform)
