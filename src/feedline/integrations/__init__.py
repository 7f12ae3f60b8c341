"""All knowledge of other training frameworks. Each module imports its framework, so it loads on first use."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name not in ("accelerate", "lightning", "transformers"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
