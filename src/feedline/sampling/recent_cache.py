"""A cache of a few large, recomputable values."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class RecentCache(Generic[T]):
    """Keeps the `capacity` values that were used last. Threads may share it, and a pickled copy is empty."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: list[tuple[Any, T]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return RecentCache, (self._capacity,)

    def get_or_create(self, key: Any, create_value: Callable[[], T]) -> T:
        entries = self._entries
        matches = [entry for entry in entries if entry[0] == key]
        # The evicted value is released before the new one is created.
        entries = self._entries = [entry for entry in entries if entry[0] != key][: self._capacity - 1]
        entry = matches[0] if matches else (key, create_value())
        self._entries = [entry, *entries]
        return entry[1]
