"""What a loader needs of a mix to count its sources' samples, and to resume it with other weights."""

import abc
import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

from feedline.sampling.mixing import Interleaving, MixOrigin
from feedline.sources.base import EpochView, WrapperSource
from feedline.sources.wrappers import get_wrapped_datasets, replace_wrapped_datasets
from feedline.tree.dtype_names import Array


class MixedSource(EpochView):
    weights: list[float]
    seed: int
    origin: MixOrigin | None
    interleaving: Interleaving

    @abc.abstractmethod
    def get_source_fingerprints(self) -> list[str]:
        """Return fingerprints of the sources that do not depend on the other sources."""

    @abc.abstractmethod
    def select_sources(self, sources: Sequence[int], weights: Sequence[float], num_samples: int) -> "MixedSource":
        """Return a new mix of the datasets at the indices `sources`."""

    @abc.abstractmethod
    def create_token_counter(self, source: int) -> Callable[[Array], Array] | None:
        """Return a function from indices into a source to their token counts, if it has a field of tokens."""

    def with_options(self, weights: list[float], origin: MixOrigin | None) -> Self:
        view = copy.copy(self)
        view.weights, view.origin = weights, origin
        sizes, pass_orders = self.interleaving.sizes, self.interleaving.pass_orders
        view.interleaving = Interleaving(sizes, weights, self.seed, len(self), origin, pass_orders)
        return view


def find_root_mix(dataset: Any) -> MixedSource | None:
    """Return the mix that has the rows of `dataset`: itself, or the one under views that transform each sample."""
    while not isinstance(dataset, MixedSource):
        if not isinstance(dataset, WrapperSource) or list(map(len, dataset.datasets)) != [len(dataset)]:
            return None
        dataset = dataset.datasets[0]
    return dataset


def replace_root_mix(dataset: Any, mix: MixedSource) -> Any:
    if isinstance(dataset, MixedSource):
        return mix
    return replace_wrapped_datasets(dataset, [replace_root_mix(dataset.datasets[0], mix)])


def replace_mixes(dataset: Any, replace_mix: Callable[[MixedSource], MixedSource]) -> Any:
    """Return `dataset` with the result of `replace_mix` for each mix in it, in the order of `walk_datasets`."""
    dataset = replace_mix(dataset) if isinstance(dataset, MixedSource) else dataset
    children = [replace_mixes(child, replace_mix) for child in get_wrapped_datasets(dataset)]
    return replace_wrapped_datasets(dataset, children)
