"""The batch stash, torch configuration and tensor encoder of Zensols deeplearn."""

from feedline.stash.batches import Batch, BatchStash
from feedline.stash.tensors import NonUniformDimensionEncoder, TorchConfig

__all__ = ["Batch", "BatchStash", "NonUniformDimensionEncoder", "TorchConfig"]
