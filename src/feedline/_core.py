"""The public names that `import feedline` loads at once."""

from feedline.batch.codec import decode, encode
from feedline.batch.collate import collate
from feedline.batch.container import DataContainer
from feedline.batch.ragged import Ragged
from feedline.batch.spec import Pad
from feedline.batch.transfer import record_stream, to_device
from feedline.execution.random_state import get_generator
from feedline.integrations.accelerate import register_accelerate_hook
from feedline.loader.block_shuffle import BlockShuffle
from feedline.loader.data_loader import DataLoader
from feedline.loader.prefetch import CudaFetcher
from feedline.tree.compare import equal, same_shape
from feedline.tree.convert import (
    get_null_data,
    get_tensor_data,
    squeeze,
    to_dtype,
    to_item,
    to_list,
    to_ndarray,
    to_tensor,
    unsqueeze,
    zeros_like,
)
from feedline.tree.log_buffer import build_log_buffer
from feedline.tree.timer import EasyTimer
from feedline.tree.traversal import tree_map

register_accelerate_hook()

move_data_to_device = to_device
tensor_to_list = to_list

__all__ = [
    "BlockShuffle",
    "CudaFetcher",
    "DataContainer",
    "DataLoader",
    "EasyTimer",
    "Pad",
    "Ragged",
    "build_log_buffer",
    "collate",
    "decode",
    "encode",
    "equal",
    "get_generator",
    "get_null_data",
    "get_tensor_data",
    "move_data_to_device",
    "record_stream",
    "same_shape",
    "squeeze",
    "tensor_to_list",
    "to_device",
    "to_dtype",
    "to_item",
    "to_list",
    "to_ndarray",
    "to_tensor",
    "tree_map",
    "unsqueeze",
    "zeros_like",
]
