"""Messages among the ranks of one write. The failure of any rank reaches all others as an error.

They go through torch's key-value store, because a collective times out when ranks finish far apart.
"""

import contextlib
import functools
import itertools
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from feedline.storage.process_identity import get_process_namespace, has_process_exited

HEARTBEAT_SECONDS = 0.5
# Counted in this process's own heartbeats, so that a pause of all ranks is not taken for a failure.
MAX_MISSED_HEARTBEATS = 120
# As for `init_process_group`.
_JOIN_TIMEOUT_SECONDS = 1800
_EXIT_TIMEOUT_SECONDS = 5
_MAX_POLL_SECONDS = 1.0

_Value = TypeVar("_Value")
_Result = TypeVar("_Result")


class RankChannel:
    """The channel of a single process."""

    rank, world_size = 0, 1

    def reduce_values(self, value: _Value, function: Callable[[list[_Value]], _Result]) -> _Result:
        """Call `function` on rank 0, with the value of each rank. Every rank gets its result or its error."""
        return function([value])

    def raise_if_failed(self) -> None:
        pass


class _DistributedChannel(RankChannel):
    """Rank 0 watches the others, and alone decides the outcome. The others watch rank 0."""

    def __init__(self, store: Any, rank: int, world_size: int) -> None:
        self._store, self.rank, self.world_size = store, rank, world_size
        self._step_index = 0
        self._failure: BaseException | None = None
        self._shared_error: Exception | None = None
        self._is_closed = threading.Event()
        self._store.set(f"process/{rank}", pickle.dumps((get_process_namespace(), os.getpid())))
        self._monitor = threading.Thread(target=self._monitor_ranks, name="feedline-ranks", daemon=True)
        self._monitor.start()

    def _read_value(self, key: str) -> Any:
        return pickle.loads(self._store.get(key)) if self._store.check([key]) else None

    def _create_error(self, reason: str) -> RuntimeError:
        return RuntimeError(f"{reason}, so rank {self.rank} stops its write with shard=True")

    def _create_store_error(self, error: RuntimeError) -> RuntimeError:
        return self._create_error(f"the ranks' store is unreachable ({error}); rank 0 or its launcher may have exited")

    def _send_value(self, key: str, value: object) -> None:
        message = pickle.dumps(value)
        try:
            self._store.set(key, message)
        except RuntimeError as error:
            raise self._failure or self._create_store_error(error) from None

    def _monitor_ranks(self) -> None:
        peers = range(1, self.world_size) if self.rank == 0 else [0]
        # The last counter of each peer, and the heartbeat of this process at which it changed.
        states = dict.fromkeys(peers, (0, 0))
        try:
            for tick in itertools.count():
                self._store.add(f"heartbeat/{self.rank}", 1)
                reason = None
                for peer in peers:
                    if (counter := self._store.add(f"heartbeat/{peer}", 0)) != states[peer][0]:
                        states[peer] = counter, tick
                    else:
                        reason = reason or self._explain_silence(peer, tick - states[peer][1])
                # Read last: a rank reports its error before it exits.
                failure = self._read_value("report" if self.rank == 0 else "outcome")
                self._failure = self._failure or failure or (self._create_error(reason) if reason else None)
                if self._is_closed.wait(HEARTBEAT_SECONDS):
                    return
        except RuntimeError as error:
            self._failure = self._failure or self._create_store_error(error)

    def _explain_silence(self, peer: int, missed_count: int) -> str | None:
        seconds = missed_count * HEARTBEAT_SECONDS
        if (process := self._read_value(f"process/{peer}")) is None:
            return f"rank {peer} did not call write in {seconds:.0f} s" if seconds > _JOIN_TIMEOUT_SECONDS else None
        if has_process_exited(*process):
            return f"rank {peer} exited"
        return f"rank {peer} has not responded for {seconds:.0f} s" if missed_count > MAX_MISSED_HEARTBEATS else None

    def raise_if_failed(self) -> None:
        if self._failure is not None:
            raise self._failure

    def _wait_for_value(self, key: str) -> Any:
        poll_seconds = 0.001
        while True:
            failure = self._failure
            with contextlib.suppress(RuntimeError):  # the monitor explains it
                if self._store.check([key]):
                    return pickle.loads(self._store.get(key))
            if failure is not None:
                raise failure
            time.sleep(poll_seconds)
            poll_seconds = min(poll_seconds * 1.2, _MAX_POLL_SECONDS)

    def reduce_values(self, value: _Value, function: Callable[[list[_Value]], _Result]) -> _Result:
        self._step_index += 1
        if self.rank > 0:
            self._send_value(f"{self._step_index}/{self.rank}", value)
            result: _Result = self._wait_for_value(f"{self._step_index}/result")
            return result
        values = [value, *(self._wait_for_value(f"{self._step_index}/{rank}") for rank in range(1, self.world_size))]
        self.raise_if_failed()
        try:
            result = function(values)
        except (OSError, TypeError, ValueError) as error:
            self._shared_error = error
            raise
        self._send_value(f"{self._step_index}/result", result)
        return result

    def raise_earlier_failure(self) -> None:
        """A file may be missing only because rank 0 has failed, and deleted the transaction's directory."""
        deadline = time.monotonic() + 4 * HEARTBEAT_SECONDS
        while self.rank > 0 and time.monotonic() < deadline:
            self.raise_if_failed()
            time.sleep(0.01)

    def close_channel(self, error: BaseException | None) -> None:
        with contextlib.suppress(RuntimeError):  # the store's host may have exited
            if error is not None:
                text = "; ".join([str(error), *getattr(error, "__notes__", ())])
                reason = text if error is self._failure else f"rank {self.rank} raised {type(error).__name__}: {text}"
                message = (
                    error if error is self._shared_error else RuntimeError(f"write with shard=True failed: {reason}")
                )
                self._store.set("outcome" if self.rank == 0 else "report", pickle.dumps(message))
            # Rank 0 may host the store, which must outlive the others' last read.
            deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
            closed_count = self._store.add("closed", 1)
            while self.rank == 0 and closed_count < self.world_size and time.monotonic() < deadline:
                time.sleep(0.01)
                closed_count = self._store.add("closed", 0)
        self._is_closed.set()
        self._monitor.join(_EXIT_TIMEOUT_SECONDS)


@functools.cache
def _join_rendezvous() -> tuple[Any, int, int]:
    from torch.distributed.rendezvous import rendezvous

    return next(rendezvous("env://"))  # type: ignore[no-any-return]


def _find_ranks() -> tuple[Any, int, int] | None:
    import torch.distributed as dist

    if dist.is_available() and dist.is_initialized():
        world: Any = dist.group.WORLD
        return (world.get_group_store(), world.rank(), world.size()) if world.size() > 1 else None
    if "WORLD_SIZE" not in os.environ and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        raise RuntimeError(
            "shard=True cannot find the other Slurm tasks; call init_process_group first, or use torchrun"
        )
    return _join_rendezvous() if int(os.environ.get("WORLD_SIZE", 1)) > 1 else None


@contextlib.contextmanager
def open_rank_channel(is_sharded: bool) -> Iterator[RankChannel]:
    """Every rank must open its channels in the same order."""
    if not is_sharded or (ranks := _find_ranks()) is None:
        yield RankChannel()
        return
    from torch.distributed import PrefixStore  # type: ignore[attr-defined]

    store, rank, world_size = ranks
    prefix = f"feedline/write/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"  # torchrun's store outlives a restart
    write_number = store.add(f"{prefix}/count/{rank}", 1)
    channel = _DistributedChannel(PrefixStore(f"{prefix}/{write_number}", store), rank, world_size)
    try:
        try:
            yield channel
        except FileNotFoundError:
            channel.raise_earlier_failure()
            raise
    except BaseException as error:
        channel.close_channel(error)
        raise
    channel.close_channel(None)
