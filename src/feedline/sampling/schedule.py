"""Divide the positions of an epoch into batches, and assign the batches to ranks.

Batch `j` goes to rank `j % world_size` at step `j // world_size`. So after any step, the ranks together have received
a prefix of the epoch, and any number of ranks can resume from there.
"""

import abc
import bisect
import dataclasses
import heapq
import itertools
from typing import Any, Literal, Protocol

import numpy as np

Remainder = Literal["balance", "uneven", "repeat", "drop"]


@dataclasses.dataclass(frozen=True)
class ShardSpec:
    rank: int = 0
    world_size: int = 1
    remainder: Remainder = "balance"


def create_balance_error(sample_count: int, world_size: int, step_count: int) -> ValueError:
    return ValueError(
        f"{sample_count} samples cannot give each of {world_size} ranks {step_count} step(s) with none repeated; "
        'pass remainder="uneven", "repeat" or "drop"'
    )


class Schedule(abc.ABC):
    """The batches that cover positions `start` to `epoch_size`. Later positions are repeats."""

    batch_count: int

    def __init__(self, start: int, epoch_size: int, shard: ShardSpec) -> None:
        self.start, self.epoch_size, self.shard = start, epoch_size, shard

    @abc.abstractmethod
    def get_batch_starts(self, batch_indices: Any) -> Any:
        """Return the position at which a batch starts, for an index or an array of them."""

    @property
    def step_count(self) -> int:
        return -(-self.batch_count // self.shard.world_size)

    @property
    def local_step_count(self) -> int:
        return len(range(self.shard.rank, self.batch_count, self.shard.world_size))

    @property
    def local_sample_count(self) -> int:
        sample_count, world_size = 0, self.shard.world_size
        for first in range(self.shard.rank, self.batch_count, world_size << 16):
            batch_indices = np.arange(first, min(first + (world_size << 16), self.batch_count), world_size)
            starts, stops = self.get_batch_starts(np.add.outer((0, 1), batch_indices))
            sample_count += int((stops - starts).sum())
        return sample_count

    def get_step_start(self, step: int) -> int:
        """Return the position before which the ranks have received every sample, and none after, at `step`."""
        return min(int(self.get_batch_starts(min(step * self.shard.world_size, self.batch_count))), self.epoch_size)

    def get_position_after(self, step_count: int) -> int:
        return self.epoch_size if step_count >= self.step_count else self.get_step_start(step_count)


class FixedSizeSchedule(Schedule):
    """Batches of `batch_size`, followed by a tail that is divided evenly."""

    def __init__(self, start: int, epoch_size: int, shard: ShardSpec, batch_size: int) -> None:
        super().__init__(start, epoch_size, shard)
        world_size = shard.world_size
        step_count, tail_size = divmod(epoch_size - start, world_size * batch_size)
        full_batch_count, tail_batch_count = step_count * world_size, 0
        if shard.remainder == "uneven":
            full_batch_count, tail_size = divmod(epoch_size - start, batch_size)
            tail_batch_count = int(tail_size > 0)
        elif tail_size and shard.remainder == "repeat":
            tail_size, tail_batch_count = tail_size + -tail_size % world_size, world_size
        elif tail_size and shard.remainder == "balance":
            tail_batch_count = world_size
            if tail_size < world_size:  # too few for one step, so the tail takes in the step before
                if not step_count or batch_size == 1:
                    raise create_balance_error(epoch_size - start, world_size, step_count + 1)
                full_batch_count -= world_size
                tail_size, tail_batch_count = tail_size + world_size * batch_size, 2 * world_size
        self._batch_size, self._full_batch_count = batch_size, full_batch_count
        self._tail_size, self._tail_batch_count = tail_size, max(tail_batch_count, 1)
        self.batch_count = full_batch_count + tail_batch_count

    def get_batch_starts(self, batch_indices: Any) -> Any:
        tail_counts = (batch_indices - self._full_batch_count) * (batch_indices > self._full_batch_count)
        tail_offsets = -(-tail_counts * self._tail_size // self._tail_batch_count)
        return self.start + (batch_indices - tail_counts) * self._batch_size + tail_offsets


class BatchOffsets(Protocol):
    """The ascending positions at which batches start, then the end of the last: an array, or one computed on demand."""

    def __len__(self) -> int: ...

    def __getitem__(self, batch_indices: Any, /) -> Any: ...


class VariableSizeSchedule(Schedule):
    """Batches with given offsets, which count from `first_position`. Balancing splits some of the last ones."""

    def __init__(self, start: int, shard: ShardSpec, batch_offsets: BatchOffsets, first_position: int = 0) -> None:
        total_count = len(batch_offsets) - 1
        super().__init__(start, first_position + int(batch_offsets[total_count]), shard)
        self._offsets, self._first_position = batch_offsets, first_position
        self._first_batch = bisect.bisect_right(batch_offsets, start - first_position) - 1 if start else 0
        batch_count = total_count - self._first_batch
        # The offsets from batch `_tail_index` on.
        self._tail_index, self._tail_offsets = batch_count, np.array([self.epoch_size])
        missing_count = -batch_count % shard.world_size
        if missing_count and shard.remainder == "repeat":
            first_sizes = np.diff(batch_offsets[np.arange(min(missing_count, total_count) + 1)])
            self._tail_offsets = self.epoch_size + np.cumsum([0, *np.resize(first_sizes, missing_count)])
        elif missing_count and shard.remainder == "balance":
            self._split_last_batches(batch_count, missing_count)
        self.batch_count = self._tail_index + len(self._tail_offsets) - 1
        if shard.remainder == "drop":
            self.batch_count -= batch_count % shard.world_size

    def _split_last_batches(self, batch_count: int, missing_count: int) -> None:
        world_size = self.shard.world_size
        if self.epoch_size - self.start < batch_count + missing_count:
            step_count = (batch_count + missing_count) // world_size
            raise create_balance_error(self.epoch_size - self.start, world_size, step_count)
        first = max(batch_count - world_size, 0)
        while self.epoch_size - self.get_batch_starts(first) < batch_count - first + missing_count:
            first = max(2 * first - batch_count, 0)
        offsets = self.get_batch_starts(np.arange(first, batch_count + 1)).tolist()
        largest_first = [(low - high, low, high) for low, high in itertools.pairwise(offsets)]
        heapq.heapify(largest_first)
        for _ in range(missing_count):
            _, low, high = heapq.heappop(largest_first)
            middle = (low + high) // 2
            heapq.heappush(largest_first, (low - middle, low, middle))
            heapq.heappush(largest_first, (middle - high, middle, high))
            offsets.append(middle)
        self._tail_index, self._tail_offsets = first, np.sort(offsets)

    def get_batch_starts(self, batch_indices: Any) -> Any:
        head_indices = np.minimum(batch_indices, self._tail_index)
        head_offsets = np.asarray(self._offsets[self._first_batch + head_indices], np.int64)
        starts = np.maximum(self._first_position + head_offsets, self.start)
        return np.where(batch_indices > head_indices, self._tail_offsets[batch_indices - head_indices], starts)
