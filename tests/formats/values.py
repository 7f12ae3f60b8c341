"""The stores, trees and objects in the `version-*` directories. Add entries, but do not change or remove one."""

import collections

import numpy as np
import pyarrow as pa
import torch

import feedline as fl

NUMPY_DTYPE_NAMES = ["bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"]
NUMPY_DTYPE_NAMES += ["float16", "float32", "float64", "complex64", "complex128"]
DTYPE_NAMES = [*NUMPY_DTYPE_NAMES, "bfloat16", "float8_e4m3fn", "float8_e5m2"]


def create_tensor(dtype_name, start):
    values, dtype = torch.arange(start, start + 3), getattr(torch, dtype_name)
    return (values * (1 - 2j) if dtype.is_complex else values).to(dtype)


def create_dict_sample(index):
    """Return a sample with every field kind of docs/formats.md."""
    return {
        "id": index,
        "python_float": index / 4,
        "python_bool": index % 2 == 0,
        "scalar": np.float32(index),
        "fixed": np.arange(6, dtype=np.uint8).reshape(2, 3) + index,
        "ragged": list(range(index % 3)),
        "ragged_rows": torch.arange(2 * (1 + index % 3), dtype=torch.int16).reshape(-1, 2),
        "variable_axes": torch.arange((1 + index % 2) * (1 + index % 3)).reshape(1 + index % 2, -1),
        "variable_ndim": torch.full((2,) * (1 + index % 2), index),
        "str": "aé☃"[: index % 4],
        "bytes": b"\x00\xff" * (index % 3),
        "str_list": ["a", "bc"][: index % 3],
        "dict_list": [{"start": offset, "name": str(offset)} for offset in range(index % 3)],
        "nested": {"tuple": (index, "text"), "empty_dict": {}, "empty_tuple": ()},
        "nullable_int": None if index % 2 else index,
        "nullable_dict": None if index % 3 == 1 else {"value": index},
        "none": None,
    }


# Each store has the splits and appends of `STORE_WRITES`.
STORE_SAMPLE_FACTORIES = {
    "dicts": create_dict_sample,
    "dtypes": lambda index: {name: create_tensor(name, index) for name in DTYPE_NAMES},
    "tuples": lambda index: (torch.full((2,), index), str(index)),
    "arrays": lambda index: np.arange(index % 3 + 1) + index,
    "nullable-dicts": lambda index: None if index % 2 else {"id": index},
}
# The split, mode and sample indices of each `fl.write` call.
STORE_WRITES = [("train", "create", range(4)), ("train", "append", range(4, 6)), ("test", "create", range(6, 8))]


PAGED_ROW_COUNT = 12


def create_paged_sample(index):
    return {"tokens": list(range(1 + index % 3)), "seconds": index / 2, "text": "a" * 400}


def create_tables():
    """Return the splits of a store that has a time unit, class names and a schema for each split."""
    times = pa.array([1500], pa.timestamp("ms", "UTC"))
    return {"train": pa.table({"time": times, "pet": ["cat"]}), "test": pa.table({"time": times})}


def create_ragged():
    return fl.Ragged(torch.arange(10.0).reshape(5, 2), torch.tensor([0, 2, 2, 5]))


def create_trees():
    """Return trees that together use every tag of docs/formats.md."""
    return {
        "tensor": torch.arange(6).reshape(2, 3),
        "literals": ["aé☃", "", True, False, None],
        "numbers": (0, -7, 2**70, 0.1, -0.0, float("inf"), float("nan"), 1 - 2j),
        "dtypes": {
            "tensors": [create_tensor(name, 0) for name in DTYPE_NAMES],
            "arrays": [create_tensor(name, 1).numpy() for name in NUMPY_DTYPE_NAMES],
            "scalars": [create_tensor(name, 2).numpy()[0] for name in NUMPY_DTYPE_NAMES],
        },
        "shapes": [torch.tensor(1.5), torch.zeros(0, 3), torch.arange(6.0).reshape(2, 3).T, np.array(4), b"", b"\xff"],
        "keys": {"str": 0, 1: 1, 2.5: 2, 1j: 3, b"\x00key": 4, None: 5, False: 6, ("tuple", 7): 7},
        "containers": collections.OrderedDict(z=[[], (), {}], a=({"ragged": create_ragged()},)),
    }


def create_objects():
    """Return the objects that users may have stored with `torch.save`."""
    return {
        "ragged": create_ragged(),
        "data-container": fl.DataContainer(torch.arange(6).reshape(2, 3), stack=True, padding_value=-1, pad_dims=1),
        "data-container-cpu-only": fl.DataContainer({"name": "text"}, cpu_only=True),
    }
