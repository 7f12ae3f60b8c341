"""The labels that a store has already assigned to image classes."""

from collections.abc import Mapping

from feedline.storage.manifest import SplitEntry
from feedline.storage.remote.client import Location
from feedline.storage.schema import NumericField, RecordField, TextField
from feedline.storage.splits import StoredSplit


def read_image_classes(directory: Location, entries: Mapping[str, SplitEntry]) -> list[str]:
    """Return the class names in label order."""
    names_by_label: dict[int, str] = {}
    for split, entry in entries.items():
        fields = entry.field.fields if isinstance(entry.field, RecordField) else {}
        if "label" in fields and fields["label"].class_names:
            names_by_label |= enumerate(fields["label"].class_names)
        elif isinstance(fields.get("label"), NumericField) and isinstance(fields.get("class_name"), TextField):
            tables = StoredSplit(directory, split, entry).iter_tables()  # format version 1 has no class names
            for chunk in (chunk for table in tables for chunk in table.chunks):
                names_by_label |= zip(chunk.field("label").to_pylist(), chunk.field("class_name").to_pylist())
    return [names_by_label.get(label, f"class {label}") for label in range(max(names_by_label, default=-1) + 1)]
