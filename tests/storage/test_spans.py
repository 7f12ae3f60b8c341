import numpy as np
import pytest

from feedline.storage.addresses import get_address
from feedline.storage.spans import copy_spans


@pytest.mark.parametrize("span_count", [0, 5, 600])
def test_spans_are_copied_and_other_bytes_are_kept(span_count):
    generator = np.random.default_rng(0)
    source = generator.integers(1, 256, 1 << 15, np.uint8)
    edge_sizes = [(1 << exponent) + delta for exponent in range(15) for delta in (-1, 0, 1)]
    byte_counts = generator.choice([*edge_sizes, *range(40)], span_count)
    starts = generator.integers(0, len(source) - byte_counts + 1)
    offsets = np.cumsum(byte_counts + 1) - byte_counts
    actual, expected = np.zeros((2, (byte_counts + 1).sum() + 1), np.uint8)
    copy_spans(actual, offsets, get_address(source) + starts, byte_counts)
    for offset, start, byte_count in zip(offsets, starts, byte_counts):
        expected[offset : offset + byte_count] = source[start : start + byte_count]
    assert np.array_equal(actual, expected)
