"""Decide from a schema how each field is collated."""

from feedline.batch.padding import check_padded_axes, encode_fill_value, get_padded_shape
from feedline.batch.spec import CollateSpec, Pad
from feedline.storage.schema import NULL_FIELD, UNKNOWN_FIELD, Field, ListField, NumericField, RecordField, TextField
from feedline.tree.errors import TreeValidationError, record_error_key


def resolve_collate_spec(field: Field, spec: CollateSpec) -> CollateSpec:
    """Return `spec` with an explicit collate mode for each leaf, so that batch types depend only on the schema."""
    collate_mode = spec.collate_mode
    has_children = isinstance(field, RecordField) and not field.nullable
    spec.check_keys(list(field) if isinstance(field, RecordField) and has_children else ())
    if collate_mode == "as_list":
        return CollateSpec("as_list", is_explicit=True)
    if isinstance(field, RecordField) and has_children:
        children = {}
        for key, child in field.items():
            try:
                children[key] = resolve_collate_spec(child, spec.get_child(key))
            except TreeValidationError as error:
                record_error_key(error, key)
                raise
        return CollateSpec(children=children)
    innermost = field
    while isinstance(innermost, ListField) and not innermost.nullable and isinstance(collate_mode, Pad):
        innermost = innermost.item_field
    if isinstance(innermost, NumericField) and not innermost.nullable and innermost.shape is not None:
        if innermost is field and not innermost.shape and not (spec.is_explicit and collate_mode == "ragged"):
            return CollateSpec()
        if isinstance(collate_mode, Pad):
            if innermost is field and innermost.is_fixed_shape and collate_mode.is_fill_only:
                return CollateSpec()
            if innermost is field and collate_mode.has_fixed_other_axes:
                varying_axes = [axis for axis, size in enumerate(innermost.shape) if size is None]
                check_padded_axes(varying_axes, collate_mode.resolve_axes(len(innermost.shape)), collate_mode)
            shape = innermost.known_shape if innermost is field and innermost.is_fixed_shape else None
            if shape is None or tuple(get_padded_shape([shape], collate_mode)) != shape:
                # It will be used, so it must fit.
                encode_fill_value(collate_mode.value, collate_mode.dtype or innermost.dtype)
            return CollateSpec(collate_mode, is_explicit=True)
        if innermost.is_ragged or (collate_mode == "ragged" and innermost.is_fixed_shape and innermost.shape):
            return CollateSpec("ragged", is_explicit=True)
        if innermost.is_fixed_shape and collate_mode is None:
            return CollateSpec()
    if innermost == UNKNOWN_FIELD and field != UNKNOWN_FIELD and isinstance(collate_mode, Pad):
        return CollateSpec(collate_mode, is_explicit=True)
    if spec.is_explicit and field != NULL_FIELD:
        raise TreeValidationError(
            ValueError, f"a field of type {field} cannot be {'ragged' if collate_mode == 'ragged' else 'padded'}"
        )
    if field in (NULL_FIELD, TextField(), TextField(is_binary=True)):
        return CollateSpec()
    return CollateSpec("as_list", is_explicit=True)
