"""Decide what each rank writes: ranks with the same source divide it, and any other rank writes all of its own."""

import collections
import contextlib
import dataclasses
import heapq
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xxhash

from feedline.storage.blocks import BlockInput
from feedline.storage.errors import InputError
from feedline.storage.rank_channel import RankChannel
from feedline.storage.remote.source_files import RemoteFile, get_file_size, get_version
from feedline.storage.row_sketches import mix_bits
from feedline.storage.staging import WriteOptions

ShardMode = bool | Literal["divide", "concatenate"]
_PROBE_COUNT = 32
_FILE_PROBE_BYTES = 1 << 16
_INDEX_HASH_COUNT = 256
_REMEDY = (
    'pass shard="divide" if all ranks have the same source in the same order, or shard="concatenate" if each has its '
    "own part"
)


@dataclasses.dataclass(frozen=True)
class _Description:
    # Sources with different keys differ. None if the source cannot be divided.
    key: str | None
    # Sources with equal keys and digests are the same.
    digest: str = ""
    # For a dataset that computes its samples: a digest of each field that varies between the probed samples.
    field_digests: frozenset[str] = frozenset()
    is_reproducible: bool = True
    # The smallest hashes of the files' paths, which overlapping lists are likely to share.
    file_hashes: frozenset[str] = frozenset()
    # The same for the indices of a subset, combined with the identity of its parent.
    index_hashes: frozenset[int] = frozenset()


def select_rank_source(
    source: BlockInput, mode: ShardMode, channel: RankChannel, options: WriteOptions
) -> tuple[BlockInput, int, bool]:
    """Return what this rank writes, the lowest rank that divides the same source, and whether rows need comparing."""
    if channel.world_size == 1 or mode == "concatenate":
        return source, channel.rank, False
    if mode == "divide":
        if source.select_part is None:
            raise TypeError('shard="divide" requires files, a store or a map-style dataset; pass shard=True')
        description = _Description(_hash_values([path.name for path in source.paths], list(map(len, source.datasets))))
    else:
        description = _describe_source(source, options.read_options.worker_count > 0)
    if description.key is not None:  # each split needs all rows of its source
        description = dataclasses.replace(description, key=_hash_values(description.key, options.split))
    first_ranks = channel.reduce_values(description, lambda descriptions: _group_ranks(descriptions, mode))
    group = [rank for rank, first_rank in enumerate(first_ranks) if first_rank == first_ranks[channel.rank]]
    if len(group) > 1 and source.select_part is not None:
        source = source.select_part(group.index(channel.rank), len(group))
    return source, group[0], len(group) < channel.world_size


def _group_ranks(descriptions: list[_Description], mode: ShardMode) -> list[int]:
    first_ranks: dict[object, int] = {}
    groups = [
        first_ranks.setdefault(rank if each.key is None else (each.key, each.digest), rank)
        for rank, each in enumerate(descriptions)
    ]
    if mode == "divide" and len(first_ranks) > 1:
        raise InputError(
            f'shard="divide", but the sources of ranks 0 and {max(groups)} differ in size, or in the names or order of '
            "their files"
        )
    owners: dict[object, int] = {}
    key_counts = collections.Counter(descriptions[rank].key for rank in first_ranks.values())
    for rank in first_ranks.values():
        description = descriptions[rank]
        if not description.is_reproducible and key_counts[description.key] > 1:
            raise InputError(
                f"the samples of rank {rank} change on each read, so sources cannot be compared; {_REMEDY}"
            )
        for index_hash in description.index_hashes:
            if descriptions[owner := owners.setdefault(index_hash, rank)].index_hashes != description.index_hashes:
                raise InputError(
                    f"ranks {owner} and {rank} pass subsets that share some indices but not all; seed a random split "
                    'equally on all ranks, or pass shard="concatenate" to store the shared samples more than once'
                )
        for part in *description.file_hashes, *((description.key, digest) for digest in description.field_digests):
            if (owner := owners.setdefault(part, rank)) != rank:
                noun = "files" if description.file_hashes else "fields"
                raise InputError(
                    f"the sources of ranks {owner} and {rank} agree in some {noun} but not all, or differ in order; "
                    + _REMEDY
                )
    return groups


def _hash_values(*values: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(values).encode())


def _select_probes(count: int) -> list[int]:
    indices: list[int] = np.unique(np.linspace(0, count - 1, min(count, _PROBE_COUNT)).astype(np.int64)).tolist()
    return indices


def _describe_source(source: BlockInput, uses_workers: bool) -> _Description:
    if source.select_part is None:
        return _Description(None)
    if source.paths:
        return _describe_files(source.paths)
    return _describe_in_worker(source.datasets) if uses_workers else _describe_datasets(source.datasets)


@dataclasses.dataclass
class _DescriptionJob:
    datasets: Sequence[Any]

    def start_worker(self, context: object) -> Callable[[object], Iterator[_Description]]:
        return lambda task: iter([_describe_datasets(self.datasets)])


def _describe_in_worker(datasets: Sequence[Any]) -> _Description:
    """A dataset may open a file on its first read. Workers that inherited that file would share its offset."""
    from feedline.execution.failure import Failure
    from feedline.execution.processes import ProcessExecutor

    with contextlib.closing(ProcessExecutor(_DescriptionJob(datasets), 1)) as executor:
        if isinstance(results := executor.submit_task("the comparison of the ranks' sources", 0).result(), Failure):
            raise results.take_error()
    description: _Description = next(iter(results))
    return description


def _describe_files(paths: Sequence[Path]) -> _Description:
    """Each node may have a copy of the same files under another path, or other files under the same path."""
    sizes = list(map(get_file_size, paths))
    contents = [_probe_file(paths[index]) for index in _select_probes(len(paths))]
    locations = (str(path) if isinstance(path, RemoteFile) else os.path.abspath(path) for path in paths)
    file_hashes = heapq.nsmallest(_PROBE_COUNT, map(_hash_values, locations, sizes))
    key = _hash_values([path.name for path in paths], sizes)
    return _Description(key, _hash_values(contents), file_hashes=frozenset(file_hashes))


def _probe_file(path: Path | RemoteFile) -> object:
    if isinstance(path, RemoteFile):
        return get_version(path.info)
    with path.open("rb") as file:
        offsets = np.linspace(0, max(path.stat().st_size - _FILE_PROBE_BYTES, 0), 3).astype(np.int64).tolist()
        return [xxhash.xxh3_64_intdigest(os.pread(file.fileno(), _FILE_PROBE_BYTES, offset)) for offset in offsets]


def _describe_datasets(datasets: Sequence[Any]) -> _Description:
    from torch import Tensor
    from torch.utils.data import Subset

    from feedline.sources.base import BatchSource
    from feedline.sources.sample_digest import compute_sample_digest
    from feedline.sources.wrappers import walk_datasets

    if isinstance(datasets[0], (list, tuple, range, np.ndarray, Tensor)):  # in memory, so all of it is compared
        return _Description(_hash_values(list(map(compute_sample_digest, datasets[0]))))
    identities = [
        [
            len(dataset),
            *(
                (type(part).__name__, compute_sample_digest(part.indices) if isinstance(part, Subset) else None)
                for part in walk_datasets(dataset)
            ),
            dataset.get_fingerprint() if isinstance(dataset, BatchSource) else None,
        ]
        for dataset in datasets
    ]
    probes, repeated_probes = ([row for dataset in datasets for row in _probe_dataset(dataset)] for _ in range(2))
    columns = collections.defaultdict(list)
    for row in probes:
        for path, digest in row:
            columns[path].append(digest)
    # A field with few distinct values, such as a label, can agree between different parts by chance.
    field_digests = {_hash_values(*item) for item in columns.items() if len(set(item[1])) == len(probes) > 1}
    return _Description(
        _hash_values(identities),
        _hash_values(probes),
        frozenset(field_digests),
        probes == repeated_probes,
        index_hashes=_hash_subset_indices(datasets[0]),
    )


def _hash_subset_indices(dataset: Any) -> frozenset[int]:
    from torch.utils.data import Subset

    from feedline.storage.store import Store

    if isinstance(dataset, Subset):
        description = _describe_datasets([dataset.dataset])
        parent, indices = f"{description.key}{description.digest}", np.asarray(dataset.indices, np.int64)
    elif isinstance(dataset, Store) and len(dataset) < dataset.source.table_row_count:
        parent, indices = dataset.source.get_fingerprint(), dataset.get_table_rows(np.arange(len(dataset)))
    else:
        return frozenset()
    hashes = mix_bits(indices.astype(np.uint64) + np.uint64(xxhash.xxh3_64_intdigest(parent.encode())))
    return frozenset(np.unique(hashes)[:_INDEX_HASH_COUNT].tolist())


def _probe_dataset(dataset: Any) -> list[list[tuple[object, int]]]:
    """Return the digest of each field of some samples. All ranks read them with the same random state."""
    from feedline.execution.random_state import RandomScope
    from feedline.sources.sample_digest import compute_sample_digest

    rows = []
    for index in _select_probes(len(dataset)):
        try:
            with RandomScope(any_thread=True).select_seed(0, index):
                sample = dataset[index]
        except Exception:  # the write reports it, or skips the sample
            continue
        fields = (
            sample if isinstance(sample, Mapping) else dict(enumerate(sample if type(sample) is tuple else [sample]))
        )
        rows.append([(name, compute_sample_digest(value)) for name, value in fields.items()])
    return rows
