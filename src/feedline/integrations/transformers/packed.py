"""Convert packed rows to model inputs with which no token attends to another document."""

import functools
import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from feedline.batch.spec import IGNORED_LABEL
from feedline.tree.errors import get_type_name

PACKING_KEYS = frozenset({"position_ids", "segment_ids"})
_MASKED_IMPLEMENTATIONS = "sdpa", "eager"
# They carry state along a row. Before training, that leak can be too small for a probe in half precision.
_RECURRENT_LAYER_TYPES = frozenset({"conv", "mamba", "linear_attention", "hybrid"})
_PROBE_LENGTH = 8
# Limits on the errors of a probe, relative to the difference between the outputs for two unrelated documents.
_MAX_LEAK_WITH_EXPERTS = 1e-2
_MAX_DEVIATION = 0.1

# For each model and attention implementation that passed the probe: whether it requires an explicit mask.
_probe_results = weakref.WeakKeyDictionary[torch.nn.Module, dict[str, bool]]()


def is_packed(batch: Any) -> bool:
    return isinstance(batch, Mapping) and "segment_ids" in batch and "position_ids" in batch


def format_packed_batch(
    batch: Mapping[str, Any], attention: str | None = None, *, model: torch.nn.Module | None = None
) -> dict[str, Any]:
    """Return keyword arguments with which `model(**inputs)` treats each document of a packed batch separately.

    `batch` has "input_ids", "position_ids" and "segment_ids", as from `pack` or `chunk`. `attention` is "sdpa",
    "eager" or "flash_attention_2"; it defaults to the implementation of `model`, or else to "sdpa".

    With `model`, a few short forward passes on the first call find the inputs that separate its documents, and
    `ValueError` is raised if none do. Without it, "sdpa" and "eager" get an explicit mask for full causal attention,
    which replaces the model's own, including any sliding window.
    """
    return ignore_boundary_labels(create_formatter(attention, model)(batch))


def create_formatter(attention: str | None, model: torch.nn.Module | None) -> Callable[[Any], dict[str, Any]]:
    """Return a function from a packed batch to model inputs. It leaves the labels unchanged."""
    if model is None:
        attention = attention or "sdpa"
        if attention not in _MASKED_IMPLEMENTATIONS and not _is_flash(attention):
            raise ValueError(f'attention must be "sdpa", "eager" or "flash_attention_2", found {attention!r}')
        return functools.partial(_create_inputs, attention=attention, uses_mask=not _is_flash(attention))
    configured_model = find_configured_model(model)
    if configured_model is None:
        raise TypeError(f"model must be or contain a Transformers model, found {get_type_name(model)}")
    implementation = configured_model.config._attn_implementation
    if attention not in (None, implementation):
        raise ValueError(f"attention is {attention!r}, but model uses {implementation!r}; omit attention")
    results = _probe_results.setdefault(configured_model, {})
    if implementation not in results:
        results[implementation] = _probe_mask_requirement(configured_model, implementation)
    window = getattr(configured_model.config.get_text_config(), "sliding_window", None)
    return functools.partial(_create_inputs, attention=implementation, uses_mask=results[implementation], window=window)


def ignore_boundary_labels(inputs: dict[str, Any]) -> dict[str, Any]:
    """Position 0 is padding, or the first token of a document, which the previous document would predict."""
    labels, position_ids = inputs.get("labels"), inputs["position_ids"]
    if isinstance(labels, torch.Tensor) and labels.shape == position_ids.shape and not labels.is_floating_point():
        inputs["labels"] = labels.long().where(position_ids != 0, IGNORED_LABEL)
    return inputs


def find_configured_model(model: torch.nn.Module) -> Any:
    """Return the outermost module that has a Transformers configuration, or None."""
    return next((each for each in model.modules() if hasattr(getattr(each, "config", 0), "_attn_implementation")), None)


def _is_flash(attention: Any) -> bool:
    return isinstance(attention, str) and ("flash_attention" in attention or "flash-attn" in attention)


def _create_inputs(batch: Any, attention: str, uses_mask: bool, window: int | None = None) -> dict[str, Any]:
    if not is_packed(batch) or "input_ids" not in batch:
        actual = f"the keys {list(batch)}" if isinstance(batch, Mapping) else get_type_name(batch)
        raise ValueError(
            f"batch must have the keys input_ids, position_ids and segment_ids, found {actual}; "
            'pack a field that is named "input_ids"'
        )
    # A padding mask or a cache makes Transformers ignore the document boundaries in position_ids.
    inputs = {**batch, "input_ids": batch["input_ids"].long(), "use_cache": False}
    inputs.pop("attention_mask", None)
    segment_ids = inputs.pop("segment_ids")
    if uses_mask:
        if window and (length := int(batch["position_ids"].max()) + 1) > window:
            raise ValueError(
                f"the model requires an explicit mask, which would replace its sliding_window={window}, "
                f"but a document has {length} tokens; pack rows of length={window} or less"
            )
        mask = (segment_ids[:, None, :, None] == segment_ids[:, None, None, :]).tril_()
        # Eager attention adds its mask to the scores. No row is fully masked, so infinity is safe in any dtype.
        inputs["attention_mask"] = mask if attention == "sdpa" else torch.where(mask, 0.0, -torch.inf)
    elif _is_flash(attention):
        is_start = segment_ids.diff(prepend=segment_ids[:, :1] - 1).flatten() != 0
        offsets = torch.cat([is_start, is_start.new_ones(1)]).nonzero().flatten().int()
        max_length = int(offsets.diff().max())
        inputs |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
        inputs |= {"max_length_q": max_length, "max_length_k": max_length}
    return inputs


def _probe_mask_requirement(model: Any, attention: str) -> bool:
    """The model's own mask is preferred, because it keeps sliding windows and bidirectional attention."""
    training_modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            if _separates_documents(model, attention, uses_mask=False):
                return False
            if attention in _MASKED_IMPLEMENTATIONS and _separates_documents(model, attention, uses_mask=True):
                return True
    finally:
        for module, is_training in training_modes:
            module.training = is_training
    raise ValueError(
        f"{type(model).__name__} with attention={attention!r} gives other outputs for a document in a packed row than "
        "for that document alone, as recurrent and convolutional layers do. Use unpacked samples with max_tokens; "
        'or, to let documents attend to each other, pass packed.select(["input_ids", "labels"])'
    )


def _separates_documents(model: Any, attention: str, uses_mask: bool) -> bool:
    """Compare the outputs for one document: alone, and after each of two others in a packed row."""
    parameter, config = next(model.parameters()), model.config.get_text_config()
    if _RECURRENT_LAYER_TYPES.intersection(getattr(config, "layer_types", None) or ()):
        return False
    # The middle of a vocabulary has no special tokens. A fixed seed gives all ranks the same result.
    token_range = config.vocab_size // 4, config.vocab_size // 2 + 1
    documents = torch.randint(*token_range, (3, _PROBE_LENGTH), generator=torch.Generator().manual_seed(0))
    documents = documents.to(parameter.device)
    offsets = torch.arange(2 * _PROBE_LENGTH, device=parameter.device).repeat(2, 1)
    batch = {
        "input_ids": torch.cat([documents[:2], documents[2].expand(2, -1)], 1),
        "position_ids": offsets % _PROBE_LENGTH,
        "segment_ids": offsets // _PROBE_LENGTH + 1,
    }
    expected = model(input_ids=documents[2:], use_cache=False)[0][0].float()
    try:
        outputs = [
            model(**_create_inputs(batch | {"input_ids": rows}, attention, uses_mask))[0].float()
            for rows in (batch["input_ids"], batch["input_ids"].flip(0))
        ]
    except (TypeError, ValueError, RuntimeError):  # it does not accept these inputs
        return False
    if outputs[0].shape[:2] != offsets.shape:
        return False
    first, second = torch.stack([each[0] for each in outputs]).split(_PROBE_LENGTH, 1)
    scale, leak, deviation = (torch.dist(*pair) for pair in (first, second, (second[0], expected)))
    # Both passes compute the second document alike, so any difference is a leak.
    # Only routing to experts changes its rounding.
    has_experts = any("expert" in name for name, _ in model.named_parameters())
    max_leak = _MAX_LEAK_WITH_EXPERTS if has_experts else 0
    return bool(leak <= max_leak * scale and deviation <= _MAX_DEVIATION * scale)


class InputFormatter:
    """Separates the documents of a packed batch for a trainer's model, and returns any other batch unchanged."""

    def __init__(self, model: torch.nn.Module, forward: Callable[..., Any], has_final_labels: bool) -> None:
        """With `has_final_labels`, the labels are those that `pack` or `chunk` made, so they are not masked again."""
        self._model, self._has_final_labels = model, has_final_labels
        self._parameters = inspect.signature(forward).parameters
        self._has_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values())

    @functools.cached_property
    def _format_batch(self) -> Callable[[Any], dict[str, Any]]:
        return create_formatter(None, find_configured_model(self._model))

    def __call__(self, batch: Any) -> Any:
        if not is_packed(batch) or "segment_ids" in self._parameters:  # such a model separates documents itself
            return batch
        inputs = self._format_batch(batch)
        if not self._has_kwargs:
            if "use_cache" not in self._parameters:  # Trainer has turned the cache off in the model's configuration
                del inputs["use_cache"]
            if missing_keys := [key for key in inputs if key not in self._parameters]:
                raise ValueError(
                    f"packed rows require the inputs {missing_keys}, but {type(self._model).__name__}.forward accepts "
                    "neither those nor segment_ids. Add them; or, to let documents attend to each other, pass "
                    'packed.select(["input_ids", "labels"])'
                )
        return inputs if self._has_final_labels else ignore_boundary_labels(inputs)
