"""The option `shuffle=BlockShuffle(...)`, and what a checkpoint records of an epoch in which ranks own blocks."""

import dataclasses
import operator
from typing import Any, NamedTuple, Self, get_args

from feedline.sampling.block_order import Stage
from feedline.sampling.schedule import Remainder


@dataclasses.dataclass(frozen=True)
class BlockShuffle:
    """Shuffle the blocks of a store, give each rank its own, and shuffle the samples within windows of blocks.

    Args:
        window_bytes: The decoded size of the blocks that one rank shuffles together. A rank holds two windows in the
            cache: the one that it reads, and the next.
    """

    window_bytes: int = 512 << 20

    def __post_init__(self) -> None:
        value: Any = self.window_bytes
        is_number = hasattr(value, "__index__") or isinstance(value, float)
        if isinstance(value, bool) or not is_number:
            raise TypeError(f"window_bytes must be a number of bytes, found {value!r}")
        if not 1 <= value < 2**62:
            raise ValueError(f"window_bytes must be at least 1 and below 2**62, found {value}")
        object.__setattr__(self, "window_bytes", int(value))


class BlockPlanState(NamedTuple):
    window_bytes: int
    # Identifies the boundaries of the blocks, which compaction changes.
    digest: str
    # Their positions count from the `first_position` of the plan.
    stages: tuple[Stage, ...]

    def to_dict(self) -> dict[str, Any]:
        return self._asdict() | {"stages": list(map(list, self.stages))}

    @classmethod
    def from_dict(cls, data: Any) -> Self:
        """Raise `LookupError`, `TypeError` or `ValueError` if `data` is malformed."""
        stages = tuple(Stage(*stage) for stage in data["stages"])
        starts = [operator.index(stage.start) for stage in stages]
        sizes = [operator.index(size) for stage in stages for size in (stage.world_size, stage.batch_size or 1)]
        has_remainders = all(stage.remainder in get_args(Remainder) for stage in stages)
        if starts[0] or starts != sorted(set(starts)) or min(sizes) < 1 or not has_remainders:
            raise ValueError(f"expected layouts at ascending positions from 0, found {data['stages']}")
        return cls(BlockShuffle(data["window_bytes"]).window_bytes, data["digest"], stages)


def create_stage(start: int, layout: tuple[Any, ...]) -> Stage:
    """One rank receives the same order whatever its batch size."""
    return Stage(start, *layout) if layout[0] > 1 else Stage(start, 1, None, "uneven")
