import functools

import numpy as np
import torch
from PIL import Image

import feedline as fl
from benchmarks.photographs import convert_to_tensor, decode_with_pillow, encode_image, load_photographs, resize_box


def get_photograph(index=0, size=(96, 64)):
    photographs = load_photographs()
    return photographs[index % len(photographs)].resize(size, Image.Resampling.BOX)


@functools.cache
def create_files(count=24):
    return [encode_image(get_photograph(index, (40 + index, 70 - index % 30)), quality=90) for index in range(count)]


def open_files(files):
    return fl.open({"image": list(files), "label": np.arange(len(files))})


def decode_file(data, **options):
    return open_files([data]).decode_images("image", **options)[0]["image"]


def compute_difference(actual, expected_image):
    expected = convert_to_tensor(expected_image)
    assert (actual.shape, actual.dtype) == (expected.shape, torch.uint8)
    return (actual.float() - expected).abs().mean().item()


def crop_with_pillow(data, crop, size):
    box = [int(crop[key]) for key in ("left", "top", "width", "height")]
    return resize_box(decode_with_pillow(data), box, size, bool(crop["flip"]))


def split_batches(batches):
    """Return the samples of dict batches."""
    return [fl.tree_map(lambda leaf: leaf[row], batch) for batch in batches for row in range(len(batch["label"]))]  # noqa: B023
