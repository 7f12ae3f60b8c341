"""Find and replace the columns of fields and Arrow arrays."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import pyarrow as pa

from feedline.storage.casting import cast_array
from feedline.storage.layout import get_arrow_type
from feedline.storage.schema import Field, ListField, RecordField, get_child_field
from feedline.storage.table import Block, Table
from feedline.tree.errors import KeyPath, format_path

# The names of a column and its ancestors. Unlike a key path, it does not change when `select` renumbers a tuple.
ColumnPath = tuple[str, ...]
_Value = TypeVar("_Value")

# The approximate size of the columns that are processed at once.
BLOCK_BYTES = 1 << 23


def get_column_path(field: Field, path: KeyPath) -> ColumnPath:
    names = []
    for depth, key in enumerate(path):
        parent, field = field, get_child_field(field, key, path[: depth + 1])
        assert isinstance(parent, RecordField)
        names.append(parent.get_column_name(key))
    return tuple(names)


def format_column(path: ColumnPath) -> str:
    return format_path("sample", path)


def find_column_field(field: Field, path: ColumnPath) -> Field | None:
    """Return the field at `path`, which is nullable if an ancestor is, or None if there is none."""
    for name in path:
        if not isinstance(field, RecordField) or name not in field.fields:
            return None
        field = dataclasses.replace(field.fields[name], nullable=field.nullable or field.fields[name].nullable)
    return field


def get_column_field(field: Field, path: ColumnPath) -> Field:
    if (column_field := find_column_field(field, path)) is None:
        raise KeyError(f"there is no field {format_column(path)}")
    return column_field


def iter_columns(field: Field, path: ColumnPath = ()) -> Iterator[tuple[ColumnPath, Field]]:
    """Yield each field that is not a record, also inside nullable records."""
    if isinstance(field, RecordField):
        for name, child in field.fields.items():
            yield from iter_columns(child, (*path, name))
    else:
        yield path, field


def get_column_array(array: Any, path: ColumnPath) -> Any:
    """Return the column at `path`, which is null wherever an ancestor is."""
    for name in path:
        array = array.flatten()[array.type.get_field_index(name)] if array.null_count else array.field(name)
    return array


def group_by_child(values: Mapping[ColumnPath, _Value]) -> dict[str, dict[ColumnPath, _Value]]:
    groups: dict[str, dict[ColumnPath, _Value]] = {}
    for path, value in values.items():
        groups.setdefault(path[0], {})[path[1:]] = value
    return groups


def replace_fields(field: Field, replacements: Mapping[ColumnPath, Field | None]) -> Field:
    """Return `field` with `replacements`. None removes a field, and a record that this leaves empty."""
    if not replacements or () in replacements:
        replacement = replacements.get(())
        return field if replacement is None else replacement
    assert isinstance(field, RecordField)
    children = dict(field.fields)
    for name, group in group_by_child(replacements).items():
        children[name] = replace_fields(children[name], group)
        if group.get((), field) is None or (isinstance(child := children[name], RecordField) and not child):
            del children[name]
    return dataclasses.replace(field, fields=children)


def replace_arrays(array: Any, field: Field, replacements: Mapping[ColumnPath, Any]) -> Any:
    """Return an array with the columns of `field`: those in `replacements`, and otherwise those of `array`."""
    if not replacements or () in replacements:
        return replacements.get((), array)
    assert isinstance(field, RecordField)
    groups = group_by_child(replacements)
    children = []
    for name, child in field.fields.items():
        group = groups.get(name, {})
        children.append(group[()] if () in group else replace_arrays(array.field(name), child, group))
    return create_struct_array(children, list(field.fields), array)


def create_struct_array(children: list[Any], names: list[str], null_source: Any) -> Any:
    return pa.StructArray.from_arrays(children, names, mask=null_source.is_null() if null_source.null_count else None)


def make_nullable(field: Field) -> Field:
    if isinstance(field, RecordField):
        field = dataclasses.replace(field, fields={name: make_nullable(child) for name, child in field.fields.items()})
    elif isinstance(field, ListField):
        field = dataclasses.replace(field, item_field=make_nullable(field.item_field))
    return dataclasses.replace(field, nullable=True)


def create_cast_function(source: Field, target: Field) -> Any:
    """Return `cast_array` for a table's arrays, which may have nulls in the rows that a filter removed."""
    return functools.partial(cast_array, source=source, target=make_nullable(target))


def convert_to_stored_layout(array: Any, field: Field) -> Any:
    return array if array.type == get_arrow_type(field) else create_cast_function(field, field)(array)


def iter_blocks(table: Table, paths: Sequence[ColumnPath]) -> Iterator[Block]:
    """Split the chunks of `table` evenly, so that the columns at `paths` have about `BLOCK_BYTES` in each block."""
    for first_row, chunk in table:
        byte_count = 8 * len(chunk) + sum(get_column_array(chunk, path).nbytes for path in paths)
        block_count = min(-(-byte_count // BLOCK_BYTES), len(chunk))
        for index in range(block_count):
            start, stop = len(chunk) * index // block_count, len(chunk) * (index + 1) // block_count
            yield Block(first_row + start, chunk.slice(start, stop - start))
