"""The one serializer of loader states. docs/formats.md describes the format.

Later versions keep version 1's keys, because torch.distributed.checkpoint loads only the keys of a new loader's state.
"""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from torch.utils.data import ConcatDataset, DistributedSampler, StackDataset

from feedline.loader.block_shuffle import BlockPlanState
from feedline.loader.budgets import get_length_identity
from feedline.loader.config import LoaderConfig
from feedline.loader.epoch_propagation import bind_dataset
from feedline.loader.iterable_state import IterableState, drop_implicit_state
from feedline.loader.mix_state import MixState, get_mix_weights, restore_mix_options
from feedline.loader.position import PLAN_VERSION, LoaderPosition
from feedline.loader.ranks import get_default_rank_and_world_size
from feedline.loader.sampler_state import SamplerCursor, SamplerOrigin
from feedline.loader.seeds import EpochSeed, Seeds
from feedline.loader.stream_state import StreamCursor, StreamPosition
from feedline.sources.adapters import as_batch_source
from feedline.sources.base import EpochView
from feedline.sources.wrappers import find_epoch_targets, walk_datasets
from feedline.tree.errors import get_type_name

VERSION = 3
_USER_STATE_KEYS = "datasets", "sampler", "stream"
_VERSION_3_DEFAULTS = {
    "max_samples": None,
    "budget_windows": False,
    "first_position": 0,
    "mix_weights": (),
    "mix": None,
}
_KEYS = "identity", "seed", "epoch", "start", "step", "ahead", "position", "layout", "source", "told"


def serialize_checkpoint(config: LoaderConfig, position: LoaderPosition, seeds: Seeds) -> dict[str, Any]:
    details = {
        "plan_version": position.plan_version,
        "max_samples": config.max_samples,
        "budget_windows": position.has_budget_windows,
        "first_position": position.first_position,
        "blocks": position.block_plan and position.block_plan.to_dict(),
        "mix_weights": get_mix_weights(config.dataset),
        "mix": position.mix_state and position.mix_state.to_dict(),
        "order_first_epoch": seeds.order.first_epoch if seeds.order else 0,
        "draw_seed": seeds.draws and list(seeds.draws),
        "generator_seed": seeds.generator_seed,
        "repeated_draw": seeds.repeated_draw and list(seeds.repeated_draw),
        "unclosed_told": None if position.unclosed_target_epochs is None else list(position.unclosed_target_epochs),
        "datasets": list(position.dataset_states),
        "sampler": None if config.is_stream else _serialize_sampler(position.source_state),
        "stream": _serialize_stream(position.source_state) if config.is_stream else None,
    }
    # torch.distributed.checkpoint stores a tuple as one value, and keeps one copy of each key that ranks share.
    source = (copy.deepcopy(details),)
    world_size = get_default_rank_and_world_size()[1]
    is_per_rank = config.is_stream or (config.follows_sampler and not config.has_distributed_sampler and world_size > 1)
    return {
        "version": VERSION,
        "identity": _get_identity(config, VERSION),
        "seed": seeds.order and seeds.order.seed,
        "epoch": position.epoch,
        "start": position.schedule_start,
        "step": position.step,
        "ahead": list(position.later_steps),
        "position": position.sample_position,
        "layout": list(position.layout),
        "source": {_get_rank_key(): source} if is_per_rank else source,
        "told": list(position.target_epochs),
    }


def deserialize_checkpoint(config: LoaderConfig, state: Any) -> tuple[LoaderPosition, Seeds]:
    """Raise `ValueError` if `state` is malformed, or is from a loader over other data or with another order."""
    _check_structure(state)
    if config.is_stream != (state["identity"].get("order") == "stream"):  # the details have another structure
        _check_identity(config, state, config.max_samples)
    try:
        details = _migrate_version_1(config, state) if state["version"] == 1 else _get_details(state["source"])
        details = {
            key: value and copy.deepcopy(value) if key in _USER_STATE_KEYS else value for key, value in details.items()
        }
        details = _VERSION_3_DEFAULTS | details if state["version"] < 3 else details
        mix_state = details["mix"] and MixState.from_dict(details["mix"])
        max_samples, mix_weights = details["max_samples"], [list(map(float, each)) for each in details["mix_weights"]]
        unclosed, draws = details["unclosed_told"], details["draw_seed"]
        is_stream = config.is_stream
        position = LoaderPosition(
            epoch=state["epoch"],
            schedule_start=state["start"],
            step=state["step"],
            later_steps=tuple(state["ahead"]),
            sample_position=state["position"],
            layout=tuple(state["layout"]),
            source_state=_parse_stream(details["stream"]) if is_stream else _parse_sampler(details["sampler"]),
            dataset_states=tuple(details["datasets"]),
            target_epochs=tuple(state["told"]),
            unclosed_target_epochs=None if unclosed is None else tuple(unclosed),
            plan_version=details["plan_version"],
            has_budget_windows=bool(details["budget_windows"]),
            first_position=details["first_position"],
            block_plan=BlockPlanState.from_dict(details["blocks"]) if details.get("blocks") else None,
            mix_state=mix_state,
        )
        order = None if state["seed"] is None else EpochSeed(state["seed"], details["order_first_epoch"])
        seeds = Seeds(order, draws and EpochSeed(*draws), details["generator_seed"], details["repeated_draw"])
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"state_dict is invalid: its source is malformed ({error!r})") from None
    saved_dataset = restore_mix_options(config.dataset, mix_state, mix_weights)
    _check_identity(dataclasses.replace(config, dataset=saved_dataset), state, max_samples)
    is_other_rank = isinstance(state["source"], Mapping) and _get_rank_key() not in state["source"]
    if is_stream and is_other_rank and not config.is_sharded and (stream := position.source_state) is not None:
        # The stream may split itself by rank, and then its generators and lists are the other rank's own.
        cursors = tuple(
            cursor._replace(
                state=drop_implicit_state(cursor.state), initial_state=drop_implicit_state(cursor.initial_state)
            )
            for cursor in stream.cursors
        )
        position = dataclasses.replace(position, source_state=stream._replace(cursors=cursors))
    if order is None and (config.shuffle or seeds.draws is not None or state["identity"]["order"] == "dealt sampler"):
        raise ValueError("state_dict is invalid: seed is None, but the saved order depends on a seed")
    if position.plan_version not in range(1, PLAN_VERSION + 1):
        raise ValueError(f"state_dict is invalid: plan_version is {position.plan_version!r}")
    if not _is_count(position.first_position) or position.first_position > position.schedule_start:
        raise ValueError(f"state_dict is invalid: first_position is {position.first_position!r}")
    return position, seeds


def _get_rank_key() -> str:
    return f"rank_{get_default_rank_and_world_size()[0]}"


def _get_identity(config: LoaderConfig, version: int) -> dict[str, Any]:
    """Return all that must be equal for a position to select the same samples."""
    dataset = config.dataset
    if config.is_stream:
        return {"order": "stream"}
    identity: dict[str, Any] = {
        "order": "own" if config.user_sampler is None else "dealt sampler" if config.is_sharded else "sampler",
        "samples": len(dataset) if hasattr(dataset, "__len__") else None,
        "content": as_batch_source(dataset).get_fingerprint(),
        "shuffle": config.shuffle,
        "max_tokens": config.max_tokens,
        "length": None,
    }
    if config.length is not None:
        identity["length"] = get_length_identity(config, version)
    if type(sampler := config.index_sampler) is DistributedSampler:
        identity["sampler"] = {name: int(getattr(sampler, name)) for name in ("seed", "shuffle", "drop_last")}
    return identity


def _is_mid_epoch(state: Mapping[str, Any]) -> bool:
    return bool(state["start"] or state["step"] or state["ahead"])


def _is_count(value: Any, minimum: int = 0) -> bool:
    return type(value) is int and value >= minimum


def _check_structure(state: Any) -> None:
    if not isinstance(state, Mapping) or not _is_count(state.get("version"), 1):
        actual = f"the keys {list(state)}" if isinstance(state, Mapping) else get_type_name(state)
        raise ValueError(f"expected the state_dict of a feedline loader, found {actual}")
    if state["version"] > VERSION:
        raise ValueError(
            f"state_dict has version {state['version']}, but this feedline reads up to {VERSION}; upgrade feedline"
        )
    if missing_keys := [key for key in _KEYS if key not in state]:
        raise ValueError(f"state_dict is incomplete: it lacks the keys {missing_keys}")
    validity = {key: _is_count(state[key]) for key in ("epoch", "start", "step", "position")}
    validity |= {key: isinstance(state[key], (list, tuple)) for key in ("ahead", "layout", "told")}
    if all(validity.values()):
        layout, is_mid_epoch = state["layout"], _is_mid_epoch(state)
        validity = {
            "identity": isinstance(state["identity"], Mapping),
            "seed": state["seed"] is None or type(state["seed"]) is int,
            "ahead": all(_is_count(step, state["step"] + 1) for step in state["ahead"]),
            "told": all(epoch is None or type(epoch) is int for epoch in state["told"]),
            "position": state["position"] >= state["start"] and bool(is_mid_epoch or not state["position"]),
            "layout": not is_mid_epoch
            or (len(layout) == 3 and _is_count(layout[0], 1) and (layout[1] is None or _is_count(layout[1], 1))),
        }
    for key, is_valid in validity.items():
        if not is_valid:
            raise ValueError(f"state_dict is invalid: {key} is {state[key]!r}")


def _check_identity(config: LoaderConfig, state: Mapping[str, Any], max_samples: int | None) -> None:
    # The length of a user's dataset may depend on its epoch. Between epochs, the saved length is the previous one's.
    is_mid_epoch = _is_mid_epoch(state)
    binding = bind_dataset(config.dataset, tuple(state["told"]) if is_mid_epoch else (), config.propagate_epoch)[1]
    with binding:
        saved, current = dict(state["identity"]), _get_identity(config, state["version"])
    saved["max_samples"], current["max_samples"] = max_samples, config.max_samples
    targets = find_epoch_targets(config.dataset) if state["epoch"] and not is_mid_epoch else []
    if not all(isinstance(target, EpochView) for target in targets):
        current.pop("samples", None)
    datasets = walk_datasets(config.dataset) if state["version"] == 1 else ()
    if any(isinstance(each, (ConcatDataset, StackDataset)) for each in datasets):  # version 1 ignored their parts
        current.pop("content", None)
    if config.seed is not None and state["seed"] is not None:
        saved["seed"], current["seed"] = state["seed"], config.seed
    differences = [
        f"{name} was {saved.get(name)!r} and is {value!r}"
        for name, value in current.items()
        if saved.get(name) != value
    ]
    if differences and state["version"] < 3 and get_mix_weights(config.dataset):
        differences.append("to change the weights of a mix, load this state with the original ones and save it again")
    if differences:
        raise ValueError(f"state_dict is from a loader over other data or with other options: {'; '.join(differences)}")


def _get_details(source: Any) -> Any:
    (details,) = next(iter(source.values())) if isinstance(source, Mapping) else source
    return details


def _migrate_version_1(config: LoaderConfig, state: Mapping[str, Any]) -> dict[str, Any]:
    source, sampler, stream = state["source"], None, None
    is_mid_epoch = _is_mid_epoch(state)
    # Between epochs, version 1 loaded a stream's state only where that copy of the stream would have lived on.
    is_kept = config.get_shard_spec().world_size == 1 and (config.persistent_workers or not config.uses_processes)
    if config.is_stream and source is not None and (is_mid_epoch or is_kept):
        cursors = [
            StreamCursor(
                entry["batches"] if is_mid_epoch else 0,
                None if entry["state"] is None else IterableState(entry["state"]),
                entry["ended"] and is_mid_epoch,
                digest=None if is_mid_epoch else 0,
            )
            for entry in source["streams"]
        ]
        stream = StreamPosition(tuple(cursors), source["turn"], source["dealt"], source["rank"] or 0)
    elif not config.is_stream and source is not None:
        is_cursor = is_mid_epoch and config.follows_sampler
        sampler_state = IterableState(source)
        sampler = SamplerCursor(state=sampler_state) if is_cursor else SamplerCursor(SamplerOrigin(sampler_state))
    return {
        "plan_version": 1,
        "order_first_epoch": 0,
        "draw_seed": None if state["seed"] is None else [state["seed"], 0],
        "generator_seed": None,
        "repeated_draw": None,
        "unclosed_told": None,
        "datasets": [],
        "sampler": _serialize_sampler(sampler),
        "stream": _serialize_stream(stream),
    }


def _serialize_iterable(state: IterableState | None) -> dict[str, Any] | None:
    return (
        None if state is None else {"iterable": state.iterable, "iterator": state.iterator, "implicit": state.implicit}
    )


def _parse_iterable(data: Any) -> IterableState | None:
    return None if data is None else IterableState(data["iterable"], data["iterator"], data["implicit"])


def _serialize_sampler(cursor: SamplerCursor | None) -> dict[str, Any] | None:
    if cursor is None:
        return None
    return {
        "state": _serialize_iterable(cursor.state),
        "digest": cursor.digest,
        "initial_state": _serialize_iterable(cursor.origin.state),
        "generators": cursor.origin.generator_states,
        "global_generators": cursor.origin.global_states,
        "draws_globally": cursor.origin.draws_globally,
        "rank": cursor.origin.rank,
    }


def _parse_sampler(data: Any) -> SamplerCursor | None:
    if data is None:
        return None
    origin = SamplerOrigin(
        state=_parse_iterable(data["initial_state"]),
        generator_states=data["generators"],
        global_states=data["global_generators"],
        draws_globally=data["draws_globally"],
        rank=data["rank"],
    )
    return SamplerCursor(origin, _parse_iterable(data["state"]), data["digest"])


def _serialize_stream(position: StreamPosition | None) -> dict[str, Any] | None:
    if position is None:
        return None
    copies = [
        {
            "batches": cursor.group_count,
            "state": _serialize_iterable(cursor.state),
            "ended": cursor.has_ended,
            "digest": cursor.digest,
            "last_digest": cursor.last_digest,
            "checksum": cursor.checksum,
            "draws_randomly": cursor.draws_randomly,
            "earlier_state": _serialize_iterable(cursor.earlier_state),
            "initial_state": _serialize_iterable(cursor.initial_state),
        }
        for cursor in position.cursors
    ]
    return {
        "copies": copies,
        "next_worker": position.next_worker_id,
        "rank": None if position.is_shared else position.rank,
        "tail_steps": position.tail_step_count,
    }


def _parse_stream(data: Any) -> StreamPosition | None:
    if data is None:
        return None
    cursors = tuple(
        StreamCursor(
            group_count=entry["batches"],
            state=_parse_iterable(entry["state"]),
            has_ended=entry["ended"],
            digest=entry["digest"],
            last_digest=entry["last_digest"],
            checksum=entry["checksum"],
            draws_randomly=entry["draws_randomly"],
            earlier_state=_parse_iterable(entry["earlier_state"]),
            initial_state=_parse_iterable(entry["initial_state"]),
        )
        for entry in data["copies"]
    )
    return StreamPosition(cursors, data["next_worker"], data["rank"] is None, data["rank"] or 0, data["tail_steps"])
