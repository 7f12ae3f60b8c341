"""Find ranks that wrote the same rows, although their sources could not be shown to be the same beforehand."""

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from feedline.storage.destinations import NewFiles
from feedline.storage.errors import InputError
from feedline.storage.row_sketches import RowSketch

# Parts of data whose rows are nearly unique share under 0.2 of them by chance.
_MIN_ROW_OVERLAP = 0.4
_MIN_KEY_OVERLAP = 0.9
# Fewer values, such as the labels of a few rows, can be unique and equal by chance.
_MIN_VALUE_COUNT = 8
_REMEDY = (
    'nothing was committed. If each rank has its own part, pass shard="concatenate". If all read the same samples, '
    "give each rank its own part of them, or seed their order and random values equally on all ranks"
)


class RankResult(NamedTuple):
    # The lowest rank that divides the same source, which identifies a group of ranks.
    first_rank: int
    files: NewFiles
    # For each split that has rows. Empty if the ranks are not compared.
    sketches: dict[str, RowSketch]


def find_repeated_ranks(results: Sequence[RankResult]) -> list[int]:
    """Return the ranks whose rows are all those of lower ranks. Raise an error if that is ambiguous."""
    checksums: dict[int, list[tuple[str, str]]] = collections.defaultdict(list)
    groups: dict[int, dict[str, RowSketch]] = {}
    for first_rank, files, sketches in results:
        checksums[first_rank] += [(name, file.xxh3_128) for name, pairs in files.items() for _, file in pairs]
        for name, sketch in sketches.items():
            groups.setdefault(first_rank, collections.defaultdict(RowSketch))[name].add_sketch(sketch)
    owners: dict[object, int] = {}
    for group, sketches in groups.items():
        digests = frozenset((name, sketch.digest) for name, sketch in sketches.items())
        is_unique = all(sketch.rows.is_unique for sketch in sketches.values())
        owners.setdefault(digests if is_unique else tuple(checksums[group]), group)
    kept_groups = list(owners.values())
    for name in dict.fromkeys(name for sketches in groups.values() for name in sketches):
        # Ranks run one program, so an overlap shows between neighbors.
        for left, right in itertools.pairwise(group for group in kept_groups if name in groups[group]):
            if reason := _explain_overlap(groups[left][name], groups[right][name]):
                raise InputError(f"with shard=True, ranks {left} and {right} wrote {reason}, so {_REMEDY}")
    repeated_groups = groups.keys() - kept_groups
    return [rank for rank, result in enumerate(results) if result.first_rank in repeated_groups]


def _explain_overlap(left: RowSketch, right: RowSketch) -> str | None:
    if min(left.row_count, right.row_count) < _MIN_VALUE_COUNT:
        return None
    if left.digest == right.digest:
        return "the same rows in different orders"
    overlap = left.rows.estimate_overlap(right.rows)
    if overlap >= _MIN_ROW_OVERLAP and left.rows.is_unique and right.rows.is_unique:
        return f"rows of which about {overlap:.0%} are the same"
    shared_key = None
    for path, column in left.columns.items():
        if (other := right.columns.get(path)) is None:
            return None
        overlap = column.estimate_overlap(other)
        is_constant = len(column.hashes) == len(other.hashes) == 1
        if overlap < _MIN_ROW_OVERLAP and (is_constant or path in left.identifier_paths):
            return None  # a field such as a rank or a file name tells the rows apart
        if overlap >= _MIN_KEY_OVERLAP and column.is_unique and len(column.hashes) >= _MIN_VALUE_COUNT:
            shared_key = shared_key or path
    return f"the same unique values of {'.'.join(shared_key)!r}, but other fields differ" if shared_key else None
