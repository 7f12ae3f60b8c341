"""Checks that the integrations add to views, which cannot import them."""

from collections.abc import Callable, Collection
from typing import Any

# Each is called with a view of packed rows and its keys before a single row is read, as a torch loader does.
PACKED_SAMPLE_CHECKS: list[Callable[[Any, Collection[Any]], None]] = []
