"""Errors in the files and datasets that a store is built from."""

import contextlib
from collections.abc import Iterator

from feedline.tree.errors import StorageReadError, TreeValidationError


class TypeConflictError(TreeValidationError):
    """A value's type differs from its field's."""

    def __init__(self, reason: str) -> None:
        super().__init__(ValueError, reason)


class InputError(ValueError):
    """Invalid input. The message is complete, and includes the location (such as a file and line) if there is one."""


class CacheFullError(StorageReadError):
    """The block cache cannot hold the blocks that are needed at once."""

    # Whether it could not even if nothing else were in it.
    is_permanent = False


@contextlib.contextmanager
def wrap_input_errors(location: object) -> Iterator[None]:
    """Convert any exception to an `InputError` whose message starts with `location`.

    Parsers raise many exception types for a malformed file, and few of them include its path.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        reason = error.strerror if isinstance(error, OSError) and error.strerror else str(error).strip()
        raise InputError(f"{location}: {reason or type(error).__name__}") from error
