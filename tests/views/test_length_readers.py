import numpy as np
import pytest
from torch.utils.data import ConcatDataset, Subset

import feedline as fl
from feedline.sources.adapters import as_batch_source
from feedline.sources.length_readers import create_length_reader
from feedline.sources.lengths import iter_length_blocks
from tests.views.helpers import create_documents

VIEW_FACTORIES = {
    "store": lambda first, second: first,
    "concat": lambda first, second: first + second,
    "subset": lambda first, second: (first + second).subset([6, 0, 3]),
    "torch": lambda first, second: Subset(ConcatDataset([first, second]), [6, 0, 3]),
    "mix": lambda first, second: fl.mix([first, second.subset([2, 1])], [1, 2], num_samples=11),
    "packed and stored": lambda first, second: fl.pack(first, "tokens", 8) + second,
    "mapped": lambda first, second: first.map(dict) + second,
}


@pytest.mark.parametrize("view_name", VIEW_FACTORIES)
def test_length_reader_equals_the_lengths_of_samples(view_name):
    view = VIEW_FACTORIES[view_name](create_documents([3, 0, 5, 1]), create_documents([2, 7, 4]))
    expected = [len(view[index]["tokens"]) for index in range(len(view))]
    read_lengths = create_length_reader(as_batch_source(view), ("tokens",))
    assert [each for _, block in iter_length_blocks(read_lengths, len(view), 3) for each in block] == expected
    assert read_lengths(np.arange(len(view))[::-1]).tolist() == expected[::-1]
    assert read_lengths(range(0)).shape == (0,)


def test_scalar_fields_are_their_own_lengths():
    store = fl.open({"seconds": np.array([0.5, 2.25], "f4"), "frames": np.array([3, 9], "u1")})
    seconds, frames = (create_length_reader(store, (key,))(range(1, 2)) for key in ("seconds", "frames"))
    assert (seconds.tolist(), seconds.dtype, frames.tolist(), frames.dtype) == ([2.25], np.float64, [9], np.int64)
