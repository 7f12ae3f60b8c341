"""A source in memory that has blocks, and records what is announced to it and read from it."""

import collections
import itertools

import numpy as np
import torch

from feedline.sampling.blocks import Blocks
from feedline.sources.base import BatchSource

ROW_BYTES = 100


class BlockSource(BatchSource):
    """Sample `i` is `{"id": first_id + i}`. `pins` counts the open announcements of each block."""

    def __init__(self, block_sizes, is_remote=True, first_id=0):
        self.offsets, self._is_remote, self.first_id = np.cumsum([0, *block_sizes]), is_remote, first_id
        self.pins, self.announced_blocks, self.max_pinned_count = collections.Counter(), set(), 0
        self.read_blocks, self.unannounced_blocks = set(), set()

    is_remote = property(lambda self: self._is_remote)
    is_mapped = property(lambda self: not self._is_remote)

    def __len__(self):
        return int(self.offsets[-1])

    def __getitem__(self, index):
        return {key: values[0] for key, values in next(self.read_batches(np.array([index]), [0, 1])).items()}

    def create_reader(self, spec, allocator):
        return self

    def read_batches(self, indices, batch_offsets):
        for start, stop in itertools.pairwise(batch_offsets):
            blocks = set((self.offsets.searchsorted(indices[start:stop], "right") - 1).tolist())
            self.read_blocks |= blocks
            self.unannounced_blocks |= {block for block in blocks if not self.pins[block]}
            yield {"id": torch.from_numpy(indices[start:stop] + self.first_id)}

    def get_fingerprint(self):
        return str(self.first_id)

    def get_lengths(self, path, axis=None):
        return get_length(np.arange(len(self)) + self.first_id)

    def get_blocks(self):
        return Blocks(self.offsets, np.diff(self.offsets) * ROW_BYTES, self.announce, cache_bytes=1 << 30)

    def announce(self, block_ids):
        pending = [block_ids.tolist()]
        self.pins.update(pending[0])
        self.announced_blocks.update(pending[0])
        self.max_pinned_count = max(self.max_pinned_count, len(+self.pins))
        return lambda: self.pins.subtract(pending.pop() if pending else [])


def get_length(ids):
    return 1 + ids * 7 % 11
