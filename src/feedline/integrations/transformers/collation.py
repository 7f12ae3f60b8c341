"""Translate a trainer's `data_collator` and `remove_unused_columns` into loader options."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, MutableMapping
from typing import Any

import torch
from transformers import DataCollatorWithPadding, PreTrainedTokenizerBase, default_data_collator

from feedline.batch.spec import IGNORED_LABEL, CollateSpec, Pad, normalize_pad
from feedline.integrations.transformers.packed import PACKING_KEYS, is_packed
from feedline.storage.schema import Field, NumericField, RecordField, TextField
from feedline.storage.store import Store
from feedline.tree.nodes import find_base_class
from feedline.tree.paths import parse_key_path
from feedline.views.base import View

_SPEC_OPTIONS = "pad", "ragged", "as_list"
_LABEL_ALIASES = "label", "label_ids"
# The fields that have one value for each token, and their fill values. Models expect their integers as int64.
_TOKEN_FILL_VALUES = {"input_ids": None, "attention_mask": 0, "token_type_ids": 0, "position_ids": 0}
_TOKEN_FILL_VALUES |= dict.fromkeys(("labels", *_LABEL_ALIASES), IGNORED_LABEL)


@dataclasses.dataclass(frozen=True)
class _ColumnFilter:
    """`columns` are the names that the model accepts, or None to keep all."""

    columns: Collection[str] | None

    def find_unused_keys(self, keys: Collection[Any]) -> list[Any]:
        if self.columns is None:
            return []
        kept_keys = PACKING_KEYS if PACKING_KEYS.issubset(keys) else ()
        return [key for key in keys if key not in self.columns and key not in kept_keys]

    def filter_sample(self, sample: Any) -> Any:
        if not isinstance(sample, Mapping) or not (unused_keys := self.find_unused_keys(sample)):
            return sample
        return {key: value for key, value in sample.items() if key not in unused_keys}


@dataclasses.dataclass(frozen=True)
class _SampleCollator:
    """Calls a `data_collator`, and keeps the document boundaries of packed rows even if it does not."""

    data_collator: Callable[[list[Any]], Any]
    column_filter: _ColumnFilter

    def __call__(self, samples: list[Any]) -> Any:
        batch = self.data_collator(list(map(self.column_filter.filter_sample, samples)))
        if (
            is_packed(samples[0])
            and isinstance(batch, MutableMapping)
            and "input_ids" in batch
            and not is_packed(batch)
        ):
            for key in PACKING_KEYS:
                batch[key] = torch.stack([torch.as_tensor(sample[key]) for sample in samples])
            if batch["input_ids"].shape != batch["segment_ids"].shape:
                raise ValueError(
                    f"data_collator changed packed rows of shape {list(batch['segment_ids'].shape)} to "
                    f"{list(batch['input_ids'].shape)} and omitted segment_ids, so the document boundaries are lost; "
                    "omit data_collator, or return position_ids and segment_ids with the shape of input_ids"
                )
        return batch


@dataclasses.dataclass(frozen=True)
class _BatchFinalizer:
    """Runs the user's `transform`, and then does for a whole batch what Transformers' default collators do."""

    transform: Callable[[Any], Any] | None
    column_filter: _ColumnFilter
    # The fields that were written as Python floats, which `torch.tensor` would convert to float32.
    float_keys: Collection[Any]

    def __call__(self, batch: Any) -> Any:
        # `transform` may read any field, and the fields that it adds are kept.
        unused_keys = self.column_filter.find_unused_keys(batch) if isinstance(batch, Mapping) else []
        batch = batch if self.transform is None else self.transform(batch)
        if not isinstance(batch, Mapping):
            return batch
        inputs = {key: value for key, value in batch.items() if key not in unused_keys}
        inputs |= {key: inputs[key].float() for key in self.float_keys if isinstance(inputs.get(key), torch.Tensor)}
        for alias in _LABEL_ALIASES:
            if isinstance(labels := inputs.get(alias), torch.Tensor):
                del inputs[alias]
                inputs["labels"] = labels.float() if labels.is_floating_point() else labels
        for key in _TOKEN_FILL_VALUES:
            value = inputs.get(key)
            is_attention_bias = key == "attention_mask" and getattr(value, "ndim", 0) > 2
            if isinstance(value, torch.Tensor) and not value.is_floating_point() and not is_attention_bias:
                inputs[key] = value.long()
        return inputs


def resolve_collation(
    dataset: Any, data_collator: Any, columns: Collection[str] | None, pad_token_id: int, options: Mapping[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Return the dataset to load, and `options` with the collation.

    `columns` are the names that the model accepts, or None to keep all. A default `data_collator` is replaced by
    feedline's collation for a store or view, which is then read a batch at a time.
    """
    options, column_filter = dict(options), _ColumnFilter(columns)
    spec_options = {name: options[name] for name in _SPEC_OPTIONS if name in options}
    spec = CollateSpec.from_options(**spec_options)
    schema = dataset.schema if isinstance(dataset, (Store, View)) and dataset.has_known_fields else None
    schema = schema if isinstance(schema, RecordField) and not schema.is_tuple else None
    token_pad = _get_token_pad(data_collator, pad_token_id)
    if token_pad is None and spec != CollateSpec():
        raise ValueError(
            f"loader_options has {list(spec_options)}, which are options of feedline's collation, but "
            f"data_collator={type(data_collator).__name__} replaces it; pass only one of them"
        )
    uses_collator = token_pad is None or (schema is None and spec == CollateSpec())
    if "transform" not in options or uses_collator:
        length = options.get("length")
        named_keys = {*spec.children, *(parse_key_path(length)[:1] if isinstance(length, (str, tuple)) else ())}
        dataset, schema = _select_columns(dataset, schema, column_filter, named_keys, keeps_text=uses_collator)
    if uses_collator:
        return dataset, options | {"collate_fn": _SampleCollator(data_collator, column_filter)}
    assert token_pad is not None
    if schema is not None:
        options["pad"] = _resolve_pad(schema, token_pad, spec, options.get("pad"))
    float_keys = [key for key, field in (schema or {}).items() if _is_python_float(field)]
    is_ready = schema is not None and not float_keys and _is_model_ready(schema, options["pad"], column_filter)
    if "transform" in options or not is_ready:
        options["transform"] = _BatchFinalizer(options.get("transform"), column_filter, float_keys)
    return dataset, options


def _get_token_pad(data_collator: Any, pad_token_id: int) -> Pad | None:
    """Return the padding of `input_ids` with which feedline's collation can replace `data_collator`, if it can."""
    if data_collator is default_data_collator:
        return Pad(pad_token_id)
    if type(data_collator) is not DataCollatorWithPadding or data_collator.padding not in (True, "longest"):
        return None
    tokenizer = data_collator.tokenizer
    if not isinstance(tokenizer, PreTrainedTokenizerBase) or tokenizer.pad_token_type_id:
        return None
    fill_value = pad_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    return Pad(fill_value, tokenizer.padding_side, data_collator.pad_to_multiple_of or 1)


def _select_columns(
    dataset: Any, schema: RecordField | None, column_filter: _ColumnFilter, named_keys: set[Any], keeps_text: bool
) -> tuple[Any, RecordField | None]:
    """Avoid reading the fields that would be removed."""
    is_hugging_face = find_base_class(type(dataset), "datasets", "Dataset")
    keys = dataset.column_names if is_hugging_face else list(schema or ())
    unused_keys = set(column_filter.find_unused_keys(keys))
    if schema is not None and not keeps_text:  # the default collators omit strings
        unused_keys |= {key for key in keys if isinstance(schema[key], TextField)}
    if not (unused_keys := unused_keys - named_keys):
        return dataset, schema
    if len(unused_keys) == len(keys):
        raise ValueError(
            f"none of the dataset's fields {keys} is an input of the model's forward method; "
            "rename them, or set remove_unused_columns=False"
        )
    if is_hugging_face:
        return dataset.remove_columns(list(unused_keys)), None
    dataset = dataset.select([key for key in keys if key not in unused_keys])
    return dataset, dataset.schema


def _resolve_pad(schema: RecordField, token_pad: Pad, spec: CollateSpec, user_pad: Any) -> dict[Any, Pad]:
    """Pad the token fields like `input_ids`, and add an attention mask. The user's options take precedence."""
    pads = {key: normalize_pad(pad) for key, pad in user_pad.items()} if isinstance(user_pad, Mapping) else {}
    common_pad = spec.collate_mode if isinstance(spec.collate_mode, Pad) else None
    token_pad = pads.get("input_ids", common_pad or token_pad)
    for key, field in schema.items():
        if not isinstance(field, NumericField) or field.is_fixed_shape:
            continue
        if key in _TOKEN_FILL_VALUES and key not in spec.children:
            fill_value = _TOKEN_FILL_VALUES[key]
            other_pad = dataclasses.replace(token_pad, value=fill_value or 0, sizes=None, mask=None, dtype=None)
            pads[key] = token_pad if fill_value is None else other_pad
        elif common_pad is not None and key not in spec.children:
            pads[key] = common_pad
        if key in _TOKEN_FILL_VALUES and key in pads and field.is_integer and field.dtype != torch.int64:
            pads[key] = dataclasses.replace(pads[key], dtype=torch.int64)
    if "input_ids" in pads and "attention_mask" not in schema and token_pad.mask is None:
        pads["input_ids"] = dataclasses.replace(pads["input_ids"], mask="attention_mask")
    return pads


def _is_python_float(field: Field) -> bool:
    return isinstance(field, NumericField) and field.is_python and field.dtype == torch.float64


def _is_model_ready(schema: RecordField, pads: Mapping[Any, Pad], column_filter: _ColumnFilter) -> bool:
    unpadded_fields = [schema[key] for key in _TOKEN_FILL_VALUES if key in schema and key not in pads]
    return (
        not column_filter.find_unused_keys(schema)
        and not any(alias in schema for alias in _LABEL_ALIASES)
        and all(getattr(field, "dtype_name", None) == "int64" for field in unpadded_fields)
    )
