"""References that are kept only for speed, and are dropped when the cache needs their blocks' space."""

import enum
import os
import weakref
from typing import Any, Generic, TypeVar

_Value = TypeVar("_Value")


class Priority(enum.IntEnum):
    """What a reference is kept for. Lower values are released first."""

    REUSE = 1
    READ_AHEAD = 2


class Retained(Generic[_Value]):
    """Any thread may set `value` to None at any time, so read it once into a local variable."""

    def __init__(self, priority: Priority = Priority.REUSE) -> None:
        self.value: _Value | None = None
        self.priority = priority
        _instances[id(self)] = self


_instances: weakref.WeakValueDictionary[int, Retained[Any]] = weakref.WeakValueDictionary()


def release_retained(max_priority: int = Priority.READ_AHEAD) -> None:
    for reference in _instances.valuerefs():
        if (instance := reference()) is not None and instance.priority <= max_priority:
            instance.value = None


if hasattr(os, "register_at_fork"):  # a child would otherwise keep its parent's blocks pinned for as long as it lives
    os.register_at_fork(after_in_child=release_retained)
