"""Evaluate a PyArrow expression on stored columns, which it sees with their logical types."""

import dataclasses
import sys
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.storage.buffers import get_data_bytes, get_list_items, get_list_lengths, get_valid_mask, get_validity
from feedline.storage.derived.base import RowMask, Selection
from feedline.storage.derived.columns import convert_to_stored_layout, create_struct_array, get_column_array
from feedline.storage.derived.scanning import scan_columns
from feedline.storage.encodings import get_encodings
from feedline.storage.layout import create_list_array, get_arrow_type
from feedline.storage.number_casts import convert_numbers
from feedline.storage.schema import Field, ListField, NumericField, RecordField
from feedline.storage.units import get_temporal_type
from feedline.tree.dtype_names import Array
from feedline.tree.errors import get_type_name


def is_expression(condition: Any) -> bool:
    """Return whether `condition` is an expression rather than a function. Raise `TypeError` if it is neither."""
    if "pyarrow.compute" in sys.modules and isinstance(condition, sys.modules["pyarrow.compute"].Expression):
        return True
    if not callable(condition):
        raise TypeError(
            'condition must be a PyArrow expression such as pc.field("label") >= 0, or a function from a batch to '
            f"a mask; found {get_type_name(condition)}. For a mask or indices, use subset"
        )
    return False


def compute_expression_mask(selection: Selection, expression: Any) -> Array:
    """Return whether `expression` is true, and not null, for each row of `selection`."""
    field, source, rows = selection.field, selection.source, selection.get_table_rows()
    is_record = isinstance(field, RecordField)
    columns = field.fields if isinstance(field, RecordField) else {"value": field}
    columns, decodes_classes = _bind_expression(expression, columns)
    paths = [(name,) if is_record else () for name in columns]
    row_mask, mask = RowMask.from_rows(rows, source.table_row_count), np.zeros(source.table_row_count, bool)
    for first_row, block in scan_columns(source, rows, paths):
        is_selected = row_mask.get_slice(first_row, len(block))
        if is_selected.any():
            arrays = [get_column_array(block, path) for path in paths]
            # The expression may fail on other rows, as a division does after a filter for non-zero divisors.
            arrays = arrays if is_selected.all() else [array.filter(is_selected) for array in arrays]
            result = _evaluate_expression(expression, columns, arrays, decodes_classes)
            mask[first_row : first_row + len(block)][is_selected] = result.fill_null(False).to_numpy()
    return mask if rows is None else mask[rows]


def _bind_expression(expression: Any, columns: dict[str, Field]) -> tuple[dict[str, Field], bool]:
    """Return the columns that `expression` needs, and whether it compares labels by name rather than by index."""
    text = str(expression)  # PyArrow has no other way to list the fields of an expression
    named_columns = {name: field for name, field in columns.items() if name in text}
    errors = []
    for candidates in [named_columns, columns] if named_columns and "FieldPath" not in text else [columns]:
        # A literal such as "3" would also be cast to an index by is_in, so names are tried first if there is one.
        for decodes_classes in (True, False) if _has_class_name(text, RecordField(candidates)) else (False, True):
            arrays = [pa.nulls(0, get_arrow_type(field)) for field in candidates.values()]
            try:
                result_type = _evaluate_expression(expression, candidates, arrays, decodes_classes).type
            except pa.ArrowException as error:
                errors.append(str(error).splitlines()[0])
                continue
            if result_type != pa.bool_():
                raise ValueError(f"condition must be boolean, but {expression} has type {result_type}")
            return candidates, decodes_classes
    schema = RecordField(named_columns if "No match for" not in errors[-1] else columns)
    raise ValueError(f"cannot evaluate the condition {expression} on the fields {schema!s:.1000}: {errors[-1]:.200}")


def _has_class_name(text: str, field: Field) -> bool:
    encodings = get_encodings(field).values()
    return any(f'"{name}"' in text for names in encodings if isinstance(names, tuple) for name in names)


def _evaluate_expression(expression: Any, columns: dict[str, Field], arrays: list[Any], decodes_classes: bool) -> Any:
    from pyarrow import acero  # it imports pandas, if that is installed

    logical_arrays = [_to_logical_array(*pair, decodes_classes) for pair in zip(arrays, columns.values())]
    source = acero.Declaration("table_source", acero.TableSourceNodeOptions(pa.table(logical_arrays, list(columns))))
    projection = acero.Declaration("project", acero.ProjectNodeOptions([expression]), [source])
    return projection.to_table(use_threads=False).column(0)  # threads would reorder the rows


def _to_logical_array(array: Any, field: Field, decodes_classes: bool) -> Any:
    if isinstance(field, RecordField) and field.fields:
        children = [
            _to_logical_array(array.field(name), child, decodes_classes) for name, child in field.fields.items()
        ]
        return create_struct_array(children, list(field.fields), array)
    if isinstance(field, ListField) or (isinstance(field, NumericField) and field.shape == (None,)):
        array = convert_to_stored_layout(array, field)
        item_field = field.item_field if isinstance(field, ListField) else dataclasses.replace(field, shape=())
        items = _to_logical_array(get_list_items(array), item_field, decodes_classes)
        return create_list_array(pa.large_list(items.type), get_list_lengths(array), items, get_validity(array))
    if not isinstance(field, NumericField) or field.shape != ():
        return array
    if field.unit:
        time_type = get_temporal_type(field.unit)
        return array.cast(f"int{time_type.bit_width}").view(time_type)
    if field.dtype_name == "bool":
        return array.cast(pa.bool_())
    values, is_null = get_data_bytes(array).view(field.storage_dtype), ~get_valid_mask(array)
    if field.classes is not None and decodes_classes:
        is_null = is_null | (values < 0) | (values >= len(field.classes))
        return pa.array(field.classes, pa.large_string()).take(pa.array(values, mask=is_null))
    if field.dtype.is_floating_point and field.dtype.itemsize < 4:  # Arrow has no kernels for these
        return pa.array(convert_numbers(values, field, NumericField("float32", ()), is_declared=True), mask=is_null)
    return array
