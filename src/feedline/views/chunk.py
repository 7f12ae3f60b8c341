"""Cut the concatenation of all sequences into fixed-length rows."""

from collections.abc import Hashable

import numpy as np
import torch

from feedline.batch.spec import IGNORED_LABEL
from feedline.sampling.blocks import Blocks
from feedline.sampling.ranges import concatenate_ranges
from feedline.sources.fingerprints import compute_digest
from feedline.sources.lengths import LENGTH_BLOCK_SIZE, iter_length_blocks
from feedline.storage.store import Store
from feedline.tree.dtype_names import Array
from feedline.tree.errors import format_path
from feedline.views.base import require_store
from feedline.views.pack_base import SegmentedView
from feedline.views.pack_fields import (
    LABELS_KEY,
    RowField,
    check_dtype,
    check_row_keys,
    check_row_length,
    get_sequence_field,
    parse_labels_source,
    parse_single_path,
)
from feedline.views.pack_reader import SampleSpans, Segments

# Bounds the index at 128 MiB. With more samples than this, one entry covers several.
_MAX_INDEX_ENTRIES = 1 << 24


def chunk(
    store: Store,
    field: Hashable,
    length: int,
    *,
    eos: int | None = None,
    dtype: torch.dtype | None = torch.int64,
    labels_from: Hashable | None = None,
) -> "ChunkedView":
    """Return a dataset of rows of `length` tokens, cut from all sequences of `field` in order, each followed by `eos`.

    `position_ids` count from 0 in each row and document, and `segment_ids` number a row's documents from 1. The last
    row is padded with `eos`, or else 0; there, `segment_ids` is 0. `dtype=None` keeps the stored dtype.
    `labels_from` adds "labels", an `int64` copy of that field with -100 for each document's first token and padding.
    """
    store, length = require_store(store, "chunk"), check_row_length(length)
    if eos is not None and (isinstance(eos, bool) or not isinstance(eos, (int, np.integer))):
        raise TypeError(f"eos must be one integer token id or None, found {eos!r}")
    path = parse_single_path(field, "field")
    check_row_keys([path])
    stored_field = get_sequence_field(store, path)
    if dtype is not None and not check_dtype(dtype).is_floating_point and stored_field.dtype.is_floating_point:
        raise ValueError(
            f"{format_path('sample', path)} is {stored_field}, but dtype={dtype}; pass dtype=None to keep its dtype"
        )
    label_fills = IGNORED_LABEL, IGNORED_LABEL, eos
    fills = label_fills if path[-1] == LABELS_KEY else (eos or 0, None, eos)
    fields = {path[-1]: RowField(path, dtype, *fills)}
    if labels_from is not None:
        labels_path = parse_labels_source(store, labels_from, [path])
        fields[LABELS_KEY] = RowField(labels_path, torch.int64, *label_fills)
    return ChunkedView(store, length, fields)


class ChunkedView(SegmentedView):
    """Row `i` has the tokens from `i * length` of the concatenated sequences, which total `token_count`."""

    def __init__(self, store: Store, length: int, fields: dict[Hashable, RowField]) -> None:
        super().__init__(store, length, fields)
        self._eos_count = int(next(iter(fields.values())).eos is not None)
        self._stride = stride = max(-(-len(store) // _MAX_INDEX_ENTRIES), 1)
        # The offset of the first token of every `stride`-th sample, followed by the token count.
        self._token_offsets = offsets = np.zeros(-(-len(store) // stride) + 1, np.int64)
        block_size = -(-LENGTH_BLOCK_SIZE // stride) * stride
        for start, lengths in iter_length_blocks(self._create_sequence_length_reader(), len(store), block_size):
            lengths += self._eos_count
            token_counts = lengths if stride == 1 else np.add.reduceat(lengths, np.arange(0, len(lengths), stride))
            entry = start // stride
            token_counts[0] += offsets[entry]
            token_counts.cumsum(out=offsets[entry + 1 : entry + 1 + len(token_counts)])
        self.token_count = int(offsets[-1])

    def __len__(self) -> int:
        return -(-self.token_count // self.length)

    def _create_for_split(self, store: Store) -> "ChunkedView":
        return ChunkedView(store, self.length, self._fields)

    def get_fingerprint(self) -> str:
        return compute_digest("chunk", self.store.get_fingerprint(), self.length, self._eos_count, self.token_count)

    def count_tokens(self, rows: Array) -> Array:
        counts: Array = np.minimum(self.token_count - rows * self.length, self.length)
        return counts

    def get_blocks(self) -> Blocks:
        blocks = self.store.get_blocks()

        def locate_spans(rows: Array) -> tuple[Array, Array]:
            first_entries, stop_samples = self._find_candidates(rows * self.length)
            return first_entries * self._stride, stop_samples - 1

        first_rows = -(-self._token_offsets[blocks.offsets[:-1] // self._stride] // self.length)
        return blocks.group_samples(first_rows, len(self), locate_spans)

    def _find_candidates(self, row_starts: Array) -> tuple[Array, Array]:
        """Return the entry of the index in which each row begins, and the end of the samples that it may have."""
        stop_samples = self._token_offsets.searchsorted(row_starts + self.length) * self._stride
        return self._token_offsets.searchsorted(row_starts, "right") - 1, np.minimum(stop_samples, len(self.store))

    def locate_segments(self, rows: Array) -> Segments:
        offsets, stride = self._token_offsets, self._stride
        row_starts = rows * self.length
        first_entries, stop_samples = self._find_candidates(row_starts)
        counts = stop_samples - first_entries * stride
        sample_indices = concatenate_ranges(first_entries * stride, counts)
        first_candidates = counts.cumsum() - counts
        # Each candidate sample's first token, relative to its row.
        if stride == 1:
            sample_starts = offsets[sample_indices]
            sample_lengths = offsets[sample_indices + 1] - sample_starts
            sample_starts -= row_starts.repeat(counts)
        else:
            sample_lengths = self._create_sequence_length_reader()(sample_indices) + self._eos_count
            sample_starts = sample_lengths.cumsum() - sample_lengths
            sample_starts += (offsets[first_entries] - row_starts - sample_starts[first_candidates]).repeat(counts)
        starts = np.maximum(-sample_starts, 0)
        lengths = np.minimum(sample_lengths, self.length - sample_starts) - starts
        if not (is_in_row := lengths > 0).all():
            counts = np.add.reduceat(is_in_row, first_candidates, dtype=np.int64)
            sample_indices, starts, lengths = sample_indices[is_in_row], starts[is_in_row], lengths[is_in_row]
        return Segments(counts, SampleSpans(self.store, sample_indices), starts, lengths)
