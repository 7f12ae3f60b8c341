"""The part of a checkpoint that describes a mix, and the mix as it was when that was saved."""

import base64
import dataclasses
import math
import operator
import zlib
from collections.abc import Sequence, Sized
from typing import Any, Self

from feedline.sampling.mixing import MixOrigin, compute_fractions
from feedline.sampling.remaining_draws import RemainingDraws
from feedline.sources.mixed import MixedSource, find_root_mix, replace_mixes, replace_root_mix
from feedline.sources.wrappers import walk_datasets

_REFUSAL = "state_dict is from a loader over other data or with other options"


@dataclasses.dataclass(frozen=True)
class MixState:
    # The fingerprint and the size of each source.
    sources: list[tuple[str, int]]
    weights: list[float]
    epoch_size: int
    # The mix's epoch minus the loader's, which differ if the user sets the mix's.
    epoch_offset: int
    origin: MixOrigin | None
    sample_counts: list[int]
    token_counts: list[float | None]

    def to_dict(self) -> dict[str, Any]:
        origin = self.origin and {
            "epoch": self.origin.epoch,
            "first_index": self.origin.first_index,
            "source_ids": list(self.origin.source_ids),
            "draws": list(map(_serialize_draws, self.origin.remaining_draws)),
        }
        return vars(self) | {"sources": list(map(list, self.sources)), "origin": origin}

    @classmethod
    def from_dict(cls, data: Any) -> Self:
        """Raise `LookupError`, `TypeError` or `ValueError` if `data` is malformed."""
        origin = data["origin"] and MixOrigin(
            operator.index(data["origin"]["epoch"]),
            operator.index(data["origin"]["first_index"]),
            tuple(map(operator.index, data["origin"]["source_ids"])),
            tuple(_parse_draws(*entry) for entry in data["origin"]["draws"]),
        )
        state = cls(
            [(fingerprint, size) for fingerprint, size in data["sources"]],
            list(map(float, data["weights"])),
            operator.index(data["epoch_size"]),
            operator.index(data["epoch_offset"]),
            origin,
            list(map(operator.index, data["sample_counts"])),
            list(data["token_counts"]),
        )
        columns: list[Sized] = [state.weights, state.sample_counts, state.token_counts, *(origin[2:] if origin else ())]
        if any(len(column) != len(state.sources) for column in columns):
            raise ValueError(f"expected an entry for each of the {len(state.sources)} sources of the mix")
        return state

    def match_sources(self, mix: MixedSource) -> list[int]:
        """Return the index in `mix` of each saved source. Other sources may have been added, but none moved."""
        candidates, indices = enumerate(get_source_identities(mix)), []
        for saved_index, source in enumerate(self.sources):
            index = next((index for index, candidate in candidates if candidate == source), None)
            if index is None:
                raise ValueError(
                    f"{_REFUSAL}: the mix lacks the content of its saved source {saved_index} ({source[1]} samples), "
                    "or has it in another order; keep all sources in their order, and give a weight of 0 to end one"
                )
            indices.append(index)
        return indices

    def is_changed(self, mix: MixedSource) -> bool:
        return len(mix.weights) != len(self.weights) or not _are_proportional(mix.weights, self.weights)

    def restore_mix(self, mix: MixedSource) -> MixedSource:
        """Return `mix` with the saved sources, weights, size and origin."""
        sources = self.match_sources(mix)
        has_added_sources = len(sources) < len(mix.weights)
        if len(mix) < self.epoch_size or (len(mix) > self.epoch_size and not has_added_sources):
            raise ValueError(f"{_REFUSAL}: samples was {self.epoch_size} and is {len(mix)}")
        saved_mix = mix.select_sources(sources, self.weights, self.epoch_size) if has_added_sources else mix
        return saved_mix.with_options(self.weights, self.origin)


def _serialize_draws(draws: RemainingDraws) -> list[Any]:
    """Where ranks own blocks, the draws that were given are mostly long ranges."""
    compressed = zlib.compress(draws.bitmap)
    if 2 * len(compressed) < len(draws.bitmap):
        return [draws.start, base64.b64encode(compressed).decode(), "zlib"]
    return [draws.start, base64.b64encode(draws.bitmap).decode()]


def _parse_draws(start: int, text: str, compression: str | None = None) -> RemainingDraws:
    try:
        return RemainingDraws(start, zlib.decompress(base64.b64decode(text)) if compression else base64.b64decode(text))
    except zlib.error as error:
        raise ValueError(f"the bitmap of a source's draws is corrupt: {error}") from None


def get_source_identities(mix: MixedSource) -> list[tuple[str, int]]:
    return list(zip(mix.get_source_fingerprints(), mix.interleaving.sizes))


def get_mix_weights(dataset: Any) -> list[list[float]]:
    return [list(each.weights) for each in walk_datasets(dataset) if isinstance(each, MixedSource)]


def _are_proportional(first: Sequence[float], second: Sequence[float]) -> bool:
    """Return whether mixes with these weights have the same rows."""
    is_valid = all(math.isfinite(weight) and weight >= 0 for weight in second)
    return is_valid and compute_fractions(first) == compute_fractions(second)


def restore_mix_options(dataset: Any, state: MixState | None, mix_weights: list[list[float]]) -> Any:
    """Return `dataset` with the saved options of its mixes, on which its fingerprint depends."""
    if state is not None and (root_mix := find_root_mix(dataset)) is not None:
        dataset = replace_root_mix(dataset, state.restore_mix(root_mix))
    if not mix_weights or list(map(len, mix_weights)) != list(map(len, get_mix_weights(dataset))):
        return dataset
    remaining_weights = iter(mix_weights)

    def restore_weights(mix: MixedSource) -> MixedSource:
        if not _are_proportional(mix.weights, weights := next(remaining_weights)):
            raise ValueError(
                f"{_REFUSAL}: the weights of a mix inside another dataset were {weights} and are {mix.weights}; "
                "only the mix that is the loader's dataset can change its weights"
            )
        return mix.with_options(weights, mix.origin)

    return replace_mixes(dataset, restore_weights)
