import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import ks_2samp

import feedline as fl
from benchmarks import photographs
from benchmarks.photographs import MEAN, STD, crop_center, decode_with_pillow, encode_image
from tests.images.helpers import (
    compute_difference,
    create_files,
    crop_with_pillow,
    decode_file,
    get_photograph,
    open_files,
    split_batches,
)

MAX_DIFFERENCE = 1.5


@pytest.mark.parametrize(
    ("size", "options"), [((80, 60), {}), ((30, 200), {}), ((64, 64), {"scale": (0.5, 0.9), "ratio": (0.5, 1.0)})]
)
def test_random_crops_follow_the_distribution_of_random_resized_crop(size, options):
    files, rng = [encode_image(Image.new("L", size), "PNG")] * 3000, random.Random(0)
    view = open_files(files).decode_images("image", size=2, crop="random", flip=True, crop_key="crop", **options)
    crops = next(iter(fl.DataLoader(view, len(files), seed=0)))["crop"]
    actual = torch.stack([crops[key] for key in ("left", "top", "width", "height")]).numpy()
    expected = np.array([photographs.draw_random_box(*size, **options, rng=rng) for _ in range(20_000)]).T

    def list_statistics(left, top, width, height):
        return left, top, width, height, width * height, np.float64(width) / height, left + width, left - top

    for pair in zip(list_statistics(*actual), list_statistics(*expected)):
        assert ks_2samp(*pair, method="asymp").pvalue > 1e-3
    assert abs(crops["flip"].float().mean() - 0.5) < 0.03
    assert abs(np.corrcoef(crops["flip"], crops["top"])[0, 1]) < 0.06


@pytest.mark.parametrize("size", [224, 48, 16])  # the second makes the decoder reduce the image
def test_photographs_match_pillow(size):
    files = photographs.create_imagenet_like_files()[1::2]
    view = open_files(files).decode_images("image", size=size, crop="random", flip=True, crop_key="crop")
    for data, sample in zip(files, split_batches(fl.DataLoader(view, 8, seed=0))):
        assert (
            compute_difference(sample["image"], crop_with_pillow(data, sample["crop"], (size, size))) < MAX_DIFFERENCE
        )
        expected = crop_center(decode_with_pillow(data), size * 8 // 7, size)
        assert compute_difference(decode_file(data, size=size, resize=size * 8 // 7), expected) < MAX_DIFFERENCE


@pytest.mark.parametrize("orientation", range(1, 9))
def test_reduced_decoding_keeps_the_crop_aligned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode_image(photographs.create_mosaic((1001, 753)), quality=90, exif=exif)
    view = open_files([data] * 3).decode_images("image", size=40, crop="random", scale=(0.3, 1), crop_key="crop")
    for sample in split_batches(fl.DataLoader(view, 3, seed=orientation)):
        assert compute_difference(sample["image"], crop_with_pillow(data, sample["crop"], (40, 40))) < MAX_DIFFERENCE
    assert (
        compute_difference(decode_file(data, size=40), crop_center(decode_with_pillow(data), 40, 40)) < MAX_DIFFERENCE
    )


@given(st.tuples(st.integers(1, 90), st.integers(1, 90)), st.integers(1, 40), st.integers(1, 40), st.integers(0, 9))
def test_any_image_and_output_size_match_pillow(image_size, height, width, margin):
    data = encode_image(get_photograph(2, image_size), "PNG")
    view = open_files([data]).decode_images("image", size=(height, width), crop="random", flip=True, crop_key="crop")
    (sample,) = split_batches(fl.DataLoader(view, seed=margin))
    assert compute_difference(sample["image"], crop_with_pillow(data, sample["crop"], (width, height))) <= 1
    expected = crop_center(decode_with_pillow(data), height + margin, height)
    assert compute_difference(decode_file(data, size=height, resize=height + margin), expected) <= 1
    assert decode_file(data, size=(height, width)).shape == (3, height, width)
    assert min(decode_file(data, resize=width).shape[1:]) == width


def test_returned_crop_moves_a_box_with_the_image():
    image = Image.new("RGB", (300, 200))
    image.paste("white", (120, 80, 190, 110))
    store = open_files([encode_image(image, "PNG")] * 8)
    for options in ({"crop": "random", "scale": (0.7, 1)}, {"resize": 120}):
        view = store.decode_images("image", size=100, flip=True, crop_key="crop", **options)
        for sample in split_batches(fl.DataLoader(view, 8, seed=1)):
            crop = sample["crop"]
            xs = (torch.tensor([120, 190]) - crop["left"]) / crop["width"] * 100
            ys = (torch.tensor([80, 110]) - crop["top"]) / crop["height"] * 100
            xs = 100 - xs.flip(0) if crop["flip"] else xs
            white = (sample["image"][0] > 127).nonzero()
            assert torch.allclose(
                torch.stack([white.amin(0), white.amax(0) + 1]).T * 1.0, torch.stack([ys, xs]), atol=1
            )
            assert (crop["image_width"], crop["image_height"]) == (300, 200)


@pytest.mark.parametrize("size", [None, 24])
@pytest.mark.parametrize("dtype", [None, torch.float64, torch.float16, torch.bfloat16])
def test_normalization_equals_the_formula(size, dtype):
    store, indices = open_files(create_files()), list(range(20))
    pixels = store.decode_images("image", size=size)[indices]["image"]
    with torch.inference_mode():
        images = store.decode_images("image", size=size, mean=MEAN, std=torch.tensor(STD), dtype=dtype)[indices][
            "image"
        ]
    for actual, image in zip(images, pixels):
        expected = (image.double() / 255 - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]
        torch.testing.assert_close(actual.float(), expected.to(dtype or torch.float32).float(), rtol=0.008, atol=1e-5)
        assert actual.dtype == (dtype or torch.float32) and actual.is_contiguous()
    torch.testing.assert_close(
        store.decode_images("image", size=size, dtype=torch.float32)[0]["image"], pixels[0] / 255
    )
