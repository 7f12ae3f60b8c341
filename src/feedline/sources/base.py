"""The two interfaces between a dataset and the loader."""

import abc
import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, Self

from torch.utils.data import Dataset

from feedline.batch.allocators import Allocator
from feedline.batch.spec import CollateSpec
from feedline.sampling.blocks import Blocks
from feedline.sources.lengths import LengthReader, create_array_length_reader, scan_lengths
from feedline.tree.dtype_names import Array
from feedline.tree.errors import KeyPath


class BatchReader(Protocol):
    def read_batches(self, indices: Array, batch_offsets: list[int]) -> Iterator[Any]:
        """Yield the collated batch of `indices[batch_offsets[i] : batch_offsets[i + 1]]` for each `i`.

        `indices` are in range and not negative.
        """


def defers_columns(reader: BatchReader | None) -> bool:
    """Whether the reader's batches hold a `DeferredColumn`, which the caller must finish."""
    return getattr(reader, "defers_columns", False)


class Parts(NamedTuple):
    """The sources that hold a view's samples, and the map from its indices to those of their concatenation."""

    sources: list["BatchSource"]
    map_indices: Callable[[Array], Array] | None = None


class BatchSource(Dataset[Any], abc.ABC):
    """A map-style dataset that can also be read a batch at a time."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def create_reader(self, spec: CollateSpec, allocator: Allocator) -> BatchReader | None:
        """Return a reader that collates batches by `resolve_spec(spec)`, or None if samples must be read singly."""

    @abc.abstractmethod
    def get_fingerprint(self) -> str:
        """Return a string that identifies the data in any process. Checkpoints store it."""

    def resolve_spec(self, spec: CollateSpec) -> CollateSpec:
        """Return `spec`, extended with the collate modes of the fields that are known to vary in shape."""
        return spec

    def get_lengths(self, path: KeyPath, axis: int | None = None) -> Array:
        """Return the size of field `path` along `axis` for each sample, or its value if it is one integer.

        By default, `axis` is the one whose size varies between samples.
        """
        return scan_lengths(self, path, axis)

    def create_length_reader(self, path: KeyPath, axis: int | None = None) -> LengthReader:
        """Return a function from indices to their part of `get_lengths`. Override it to avoid holding all lengths."""
        return create_array_length_reader(self.get_lengths(path, axis))

    def with_epoch(self, epoch: int) -> Self:
        """Return the source as it is in `epoch`, without changing this one."""
        return self

    @property
    def has_known_fields(self) -> bool:
        """Whether `resolve_spec` and `get_lengths` have their answers without reading samples."""
        return True

    @property
    def is_remote(self) -> bool:
        """Whether its own blocks are downloaded. `wrappers.is_remote` also asks the datasets that it wraps."""
        return False

    @property
    def is_mapped(self) -> bool:
        """Whether it reads a sample without fetching or decoding the sample's block. See `wrappers.is_mapped`."""
        return True

    def get_blocks(self) -> Blocks:
        """Return the groups of samples that are cheap to read together. By default, all samples are."""
        return Blocks.create_uniform(len(self))

    def get_parts(self) -> Parts:
        """Return the innermost sources, if this one only selects and concatenates their samples."""
        return Parts([self])

    def merge_sources(self, sources: Sequence["BatchSource"]) -> "BatchSource | None":
        """Return one source that reads the concatenation of `sources`, which start with this one, if there is one."""
        return None

    def get_encodings(self) -> dict[KeyPath, str | tuple[str, ...]]:
        """Return the time unit or the class names of each integer field that has them."""
        return {}

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))


class WrapperSource(BatchSource):
    """A view over `datasets`, to which a loader propagates its epoch."""

    datasets: Sequence[Any]

    def get_blocks(self) -> Blocks:
        """The default suits a view that has the samples of one dataset, in their order."""
        parent = self.datasets[0]
        is_aligned = isinstance(parent, BatchSource) and list(map(len, self.datasets)) == [len(self)]
        return parent.get_blocks() if is_aligned else super().get_blocks()


class EpochView(WrapperSource):
    """A view in which an index selects another sample in each epoch."""

    epoch = 0
    # The argument of the user's last `set_epoch` call, which takes precedence over a loader's epoch.
    user_epoch: int | None = None
    set_epoch_count = 0

    def with_epoch(self, epoch: int) -> Self:
        view = copy.copy(self)
        view.epoch = epoch
        return view


@dataclasses.dataclass(frozen=True)
class MappedIndexReader:
    """Reads from `parent` at the indices that `map_indices` returns."""

    parent: BatchReader
    map_indices: Callable[[Array], Array]

    @property
    def defers_columns(self) -> bool:
        return defers_columns(self.parent)

    def read_batches(self, indices: Array, batch_offsets: list[int]) -> Iterator[Any]:
        return self.parent.read_batches(self.map_indices(indices), batch_offsets)
