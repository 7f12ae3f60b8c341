"""The data path of a PyTorch job: nested samples in, batches out on the right device and rank."""

import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

# The command line imports torch only for the commands that need it. Everywhere else it is imported now, because
# `torch.load` relies on the classes that these modules register.
_INTERPRETER_ARGUMENTS = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
_IS_COMMAND_LINE = Path("".join(_INTERPRETER_ARGUMENTS[-1:])).name in ("feedline", "feedline.exe", "feedline.cli")
if TYPE_CHECKING or not _IS_COMMAND_LINE:
    from feedline._core import *  # noqa: F403

if TYPE_CHECKING:
    from feedline.mesh import sbp
    from feedline.mesh.placement import placement
    from feedline.mesh.trees import to_global, to_local
    from feedline.storage.opening import open
    from feedline.storage.store import Store
    from feedline.storage.writer import write
    from feedline.views.base import concat
    from feedline.views.chunk import chunk
    from feedline.views.mix import mix
    from feedline.views.pack import pack
    from feedline.views.windows import windows

# These bring in PyArrow or DTensor, so they load on first use.
_LAZY = {
    "open": "storage.opening",
    "Store": "storage.store",
    "write": "storage.writer",
    "chunk": "views.chunk",
    "concat": "views.base",
    "mix": "views.mix",
    "pack": "views.pack",
    "windows": "views.windows",
    "placement": "mesh.placement",
    "sbp": "mesh",
    "to_global": "mesh.trees",
    "to_local": "mesh.trees",
}
_DIALECTS = ("flow", "ipu", "stash")

# ruff: noqa: F405
__all__ = [
    "BlockShuffle",
    "CudaFetcher",
    "DataContainer",
    "DataLoader",
    "EasyTimer",
    "Pad",
    "Ragged",
    "Store",
    "build_log_buffer",
    "chunk",
    "collate",
    "concat",
    "decode",
    "encode",
    "equal",
    "get_generator",
    "get_null_data",
    "get_tensor_data",
    "mix",
    "move_data_to_device",
    "open",
    "pack",
    "placement",
    "record_stream",
    "same_shape",
    "sbp",
    "squeeze",
    "tensor_to_list",
    "to_device",
    "to_dtype",
    "to_global",
    "to_item",
    "to_list",
    "to_local",
    "to_ndarray",
    "to_tensor",
    "tree_map",
    "unsqueeze",
    "windows",
    "write",
    "zeros_like",
]


def __getattr__(name: str) -> Any:
    if name in _DIALECTS:
        return importlib.import_module(f"feedline.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'feedline' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"feedline.{_LAZY.get(name, '_core')}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
