"""Rows of several datasets, in fixed proportions."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from feedline.batch.allocators import Allocator
from feedline.batch.spec import CollateSpec
from feedline.sampling.blocks import Blocks
from feedline.sampling.mixing import Interleaving, SourceRows
from feedline.sources.adapters import as_batch_source
from feedline.sources.base import BatchReader, MappedIndexReader, Parts
from feedline.sources.concatenation import Concatenation
from feedline.sources.fingerprints import compute_digest
from feedline.sources.indices import normalize_index
from feedline.sources.length_readers import create_length_reader
from feedline.sources.lengths import LengthReader, read_all_lengths
from feedline.sources.mixed import MixedSource
from feedline.sources.wrappers import find_epoch_targets
from feedline.storage.store import Store
from feedline.tree.dtype_names import Array
from feedline.tree.errors import KeyPath
from feedline.views.base import MultiView
from feedline.views.mix_blocks import create_mix_blocks, create_pass_orders
from feedline.views.reconciling import check_map_style, reconcile_datasets
from feedline.views.token_counts import create_token_counter


def mix(
    datasets: Sequence[Any], weights: Sequence[float], *, num_samples: int | None = None, seed: int = 0
) -> "MixedView":
    """Return a dataset of rows in the proportions of `weights`, by default as many as all `datasets` hold.

    Each source is exhausted before it repeats, and continues from one epoch to the next. Number widths, time
    units and class orders are reconciled as in `concat`. A loader's state of a mix also loads with other `weights`
    or added `datasets`, and each source then continues from its position.
    """
    datasets = check_map_style(datasets, "mix")
    if num_samples is not None and operator.index(num_samples) < 1:
        raise ValueError(f"num_samples must be positive, found {num_samples}")
    return MixedView(datasets, [float(weight) for weight in weights], num_samples, operator.index(seed))


class MixedView(MultiView, MixedSource):
    def __init__(self, datasets: list[Any], weights: list[float], num_samples: int | None, seed: int) -> None:
        # Reconciling may convert a source, depending on the others.
        self._given_datasets, self.datasets = datasets, reconcile_datasets(datasets)
        self.weights, self.seed, self._num_samples, self.origin = weights, seed, num_samples, None
        source_sizes = [len(dataset) for dataset in datasets]
        self._size = sum(source_sizes) if num_samples is None else int(num_samples)
        self._pass_orders = create_pass_orders(datasets)
        self.interleaving = Interleaving(source_sizes, weights, seed, self._size, None, self._pass_orders)
        # Those of `_given_datasets`, once computed. Copies share the list.
        self._source_fingerprints: list[str] = []

    def set_epoch(self, epoch: int) -> None:
        self.epoch = self.user_epoch = int(operator.index(epoch))
        self.set_epoch_count += 1
        for dataset in self.datasets:
            for target in find_epoch_targets(dataset):
                target.set_epoch(epoch)

    def __len__(self) -> int:
        return self._size

    def _locate_rows(self, indices: Array) -> Iterator[SourceRows]:
        return self.interleaving.locate_rows(self.epoch, indices)

    def _read_sample(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        samples: list[Any] = [None] * len(indices)
        rows = np.array([normalize_index(index, self._size) for index in indices], np.int64)
        for source, positions, source_indices in self._locate_rows(rows):
            for position, index in zip(positions.tolist(), source_indices.tolist()):
                samples[position] = self.datasets[source][index]
        return samples

    def get_fingerprint(self) -> str:
        is_unconverted = all(map(operator.is_, self.datasets, self._given_datasets))
        fingerprints = self.get_source_fingerprints() if is_unconverted else self._get_fingerprints(self.datasets)
        return compute_digest(fingerprints, self.interleaving.sizes, self.weights, self._size, self.seed)

    def get_source_fingerprints(self) -> list[str]:
        self._source_fingerprints[:] = self._source_fingerprints or self._get_fingerprints(self._given_datasets)
        return list(self._source_fingerprints)

    def _get_fingerprints(self, datasets: Sequence[Any]) -> list[str]:
        """The passes over a remote source also depend on its blocks."""
        fingerprints = [as_batch_source(dataset).get_fingerprint() for dataset in datasets]
        pairs = zip(fingerprints, self._pass_orders)
        return [compute_digest(each, order.blocks_digest) if order else each for each, order in pairs]

    def get_blocks(self) -> Blocks:
        return create_mix_blocks(self)

    def select_sources(self, sources: Sequence[int], weights: Sequence[float], num_samples: int) -> "MixedView":
        return mix([self._given_datasets[index] for index in sources], weights, num_samples=num_samples, seed=self.seed)

    def create_token_counter(self, source: int) -> Callable[[Array], Array] | None:
        return create_token_counter(as_batch_source(self.datasets[source]))

    def get_lengths(self, path: KeyPath, axis: int | None = None) -> Array:
        return read_all_lengths(self.create_length_reader(path, axis), self._size)

    def create_length_reader(self, path: KeyPath, axis: int | None = None) -> LengthReader:
        sources = [index for index, weight in enumerate(self.weights) if weight]
        readers = {index: create_length_reader(as_batch_source(self.datasets[index]), path, axis) for index in sources}
        dtype = np.result_type(*(reader(range(1)) for reader in readers.values()))

        def read_lengths(indices: Array | range) -> Array:
            rows = np.arange(indices.start, indices.stop) if isinstance(indices, range) else indices
            lengths = np.empty(len(rows), dtype)
            for source, positions, source_indices in self._locate_rows(rows):
                lengths[positions] = readers[source](source_indices)
            return lengths

        return read_lengths

    def _replace_datasets(self, datasets: list[Any]) -> "MixedView":
        return mix(datasets, self.weights, num_samples=self._num_samples, seed=self.seed)

    def _create_concatenation(self) -> Concatenation:
        return Concatenation(list(map(as_batch_source, self.datasets)))

    def _map_indices(self, concatenation: Concatenation, indices: Array) -> Array:
        mapped = np.empty(len(indices), np.int64)
        for source, positions, source_indices in self._locate_rows(indices):
            mapped[positions] = concatenation.map_source_indices(source, source_indices)
        return mapped

    def get_parts(self) -> Parts:
        concatenation = self._create_concatenation()
        return Parts(concatenation.parts, functools.partial(self._map_indices, concatenation))

    @property
    def has_known_fields(self) -> bool:
        return all(as_batch_source(dataset).has_known_fields for dataset in self.datasets)

    def resolve_spec(self, spec: CollateSpec) -> CollateSpec:
        if all(isinstance(dataset, Store) and not dataset.has_transforms for dataset in self.datasets):
            _ = self.schema  # raises an error that names the field in which the stores differ
        return self._create_concatenation().resolve_spec(spec)

    def create_reader(self, spec: CollateSpec, allocator: Allocator) -> BatchReader | None:
        concatenation = self._create_concatenation()
        reader = concatenation.create_reader(spec, allocator)
        return reader and MappedIndexReader(reader, functools.partial(self._map_indices, concatenation))
