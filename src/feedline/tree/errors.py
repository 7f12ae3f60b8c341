"""Errors that record their key path while propagating, so that a successful traversal builds no paths."""

from collections.abc import Hashable, Iterable
from typing import Any, NoReturn

KeyPath = tuple[Hashable, ...]

MAX_DEPTH = 200
_ANCESTORS_ATTRIBUTE = "_feedline_ancestors"


class TreeValidationError(Exception):
    """Invalid input at a key path that is not yet known. Internal: `raise_with_path` converts it to `error_type`."""

    def __init__(self, error_type: type[Exception], reason: str) -> None:
        super().__init__(error_type, reason)
        self.error_type = error_type
        self.reason = reason


class StorageReadError(OSError):
    """A download or the disk cache failed. That says nothing about a sample, so `on_error="skip"` does not apply."""


def is_storage_failure(error: BaseException | None) -> bool:
    """Also true if the user's code raised `error` from a `StorageReadError`."""
    causes = []
    while error is not None and error not in causes:
        causes.append(error)
        error = error.__cause__
    return any(isinstance(cause, StorageReadError) for cause in causes)


class MaxDepthError(TreeValidationError):
    def __init__(self) -> None:
        super().__init__(ValueError, f"nesting depth exceeds the limit of {MAX_DEPTH} levels")


def format_path(root: str, path: Iterable[Hashable]) -> str:
    return root + "".join(f'["{repr(key)[1:-1]}"]' if isinstance(key, str) else f"[{key!r}]" for key in path)


def get_type_name(value: object) -> str:
    return "None" if value is None else type(value).__qualname__


def record_error_key(error: BaseException, key: Hashable, node: object = None) -> None:
    """Record that `error` is propagating from the child `key` of `node`."""
    vars(error).setdefault(_ANCESTORS_ATTRIBUTE, []).append((key, node))


def get_error_path(error: BaseException) -> KeyPath:
    return tuple(key for key, _ in reversed(vars(error).get(_ANCESTORS_ATTRIBUTE, ())))


def raise_with_path(error: Exception, root: str) -> NoReturn:
    """Raise `error` as a public exception, with its recorded key path prefixed by `root`."""
    ancestors: list[tuple[Hashable, Any]] = vars(error).pop(_ANCESTORS_ATTRIBUTE, [])[::-1]
    path = [key for key, _ in ancestors]
    if not isinstance(error, TreeValidationError):
        if path:
            error.add_note(f"at {format_path(root, path)}")
        raise error
    if isinstance(error, MaxDepthError):
        depth_by_id: dict[int, int] = {}
        for depth, (_, node) in enumerate(ancestors):
            if node is not None and (first_depth := depth_by_id.setdefault(id(node), depth)) != depth:
                inner_path, outer_path = format_path("", path[:depth]), format_path(root, path[:first_depth])
                raise _create_error(
                    ValueError, root, f"{inner_path}: a cycle; this node is its own ancestor {outer_path}"
                ) from None
        raise _create_error(ValueError, root, f"{format_path('', path[:4])}...: {error.reason}") from None
    raise _create_error(error.error_type, root, f"{format_path('', path)}: {error.reason}") from None


def _create_error(error_type: type[Exception], root: str, detail: str) -> Exception:
    """The attribute `detail` lets a caller that knows a better name for `root` word the message again."""
    error = error_type(root + detail)
    vars(error)["detail"] = detail
    return error
