"""Which local blocks are verified, in memory that a process shares with its workers."""

import contextlib
import enum
import multiprocessing.context
import multiprocessing.reduction
import pickle
from typing import Any

from feedline.storage.file_list import FileList, FilePage, decode_block_rows

# Fewer blocks are verified again by each worker.
_MIN_SHARED_BLOCK_COUNT = 8
# All but the last blocks of a write are larger, so this bounds the block count without reading any page.
_MIN_BLOCK_BYTES = 1 << 20


class BlockState(enum.IntEnum):
    UNVERIFIED = 0
    ANNOUNCED = 1
    VERIFIED = 2


class SharedStates:
    """It is created when a split is opened, because only a worker may ever read that split."""

    def __init__(self, pickled_array: bytes | None = None) -> None:
        self._array: Any = pickled_array and pickle.loads(pickled_array)

    @classmethod
    def create_for_files(cls, files: FileList) -> "SharedStates":
        states, block_count = cls(), 0
        for item in files.items:
            if isinstance(item, FilePage):
                block_count += item.file_count + item.data_bytes // _MIN_BLOCK_BYTES
            elif item.is_indexed:
                block_count += len(decode_block_rows(item.block_rows, item.rows))
            else:
                block_count += 1 + item.bytes // _MIN_BLOCK_BYTES
        if block_count >= _MIN_SHARED_BLOCK_COUNT:
            from multiprocessing.sharedctypes import RawArray

            with contextlib.suppress(OSError):
                states._array = RawArray("B", block_count)
        return states

    def __reduce__(self) -> tuple[Any, ...]:
        if self._array is None or multiprocessing.context.get_spawning_popen() is None:
            return SharedStates, ()
        return SharedStates, (bytes(multiprocessing.reduction.ForkingPickler.dumps(self._array)),)

    def get_array(self, block_count: int) -> Any:
        """Return a `BlockState` for each block. They are private if the shared ones are too few."""
        return self._array if self._array is not None and len(self._array) >= block_count else bytearray(block_count)
