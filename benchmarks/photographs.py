"""Real photographs, and the usual way to load them with Pillow. The tests use both too."""

import functools
import importlib.util
import io
import math
import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# Files that scikit-image and scikit-learn install. Their READMEs and docstrings credit the photographers.
_FILES_BY_PACKAGE = {
    "skimage": [
        *("data/astronaut.png", "data/chelsea.png", "data/coffee.png", "data/motorcycle_left.png"),
        *("data/rocket.jpg", "data/ihc.png"),
    ],
    "sklearn": ["datasets/images/china.jpg", "datasets/images/flower.jpg"],
}


@functools.cache
def load_photographs():
    return [
        Image.open(Path(importlib.util.find_spec(package).origin).parent / name).convert("RGB")
        for package, names in _FILES_BY_PACKAGE.items()
        for name in names
    ]


def encode_image(image, codec="JPEG", **options):
    image.save(buffer := io.BytesIO(), codec, **options)
    return buffer.getvalue()


def create_imagenet_like_files():
    """JPEGs of 500x375 and 375x500, with and without chroma subsampling. They average 100 KB."""
    return [
        encode_image(ImageOps.fit(photograph, size, Image.Resampling.LANCZOS), quality=96, subsampling=subsampling)
        for photograph in load_photographs()
        for size, subsampling in (((500, 375), 0), ((500, 375), 2), ((500, 375), 0), ((375, 500), 2))
    ]


def create_mosaic(size, first_index=0):
    """Return an image of any size that has a photograph's detail in every pixel, as an enlargement would not."""
    photographs, mosaic = load_photographs(), Image.new("RGB", size)
    corners = [(left, top) for top in range(0, size[1], 300) for left in range(0, size[0], 450)]
    for index, corner in enumerate(corners, first_index):
        mosaic.paste(photographs[index % len(photographs)], corner)
    return mosaic


def draw_random_box(width, height, scale=(0.08, 1), ratio=(3 / 4, 4 / 3), rng=random):
    """Return the left, top, width and height of a crop, by the procedure that `RandomResizedCrop` documents."""
    for _ in range(10):
        area, aspect = width * height * rng.uniform(*scale), math.exp(rng.uniform(*map(math.log, ratio)))
        box_width, box_height = round((area * aspect) ** 0.5), round((area / aspect) ** 0.5)
        if 1 <= box_width <= width and 1 <= box_height <= height:
            return rng.randint(0, width - box_width), rng.randint(0, height - box_height), box_width, box_height
    box_width, box_height = width, height
    if width / height > ratio[1]:
        box_width = round(height * ratio[1])
    elif width / height < ratio[0]:
        box_height = round(width / ratio[0])
    return (width - box_width) // 2, (height - box_height) // 2, box_width, box_height


def decode_with_pillow(data):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")


def resize_box(image, box, size, is_flipped):
    left, top, width, height = box
    image = image.crop((left, top, left + width, top + height)).resize(size, Image.Resampling.BILINEAR)
    return ImageOps.mirror(image) if is_flipped else image


def crop_center(image, resize, size):
    short_side = min(image.size)
    image = image.resize([int(resize * side / short_side) for side in image.size], Image.Resampling.BILINEAR)
    left, top = (round((side - size) / 2) for side in image.size)
    return image.crop((left, top, left + size, top + size))


def convert_to_tensor(image, is_normalized=False):
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)
    if not is_normalized:
        return pixels
    pixels = pixels.contiguous().float().div_(255)
    return pixels.sub_(torch.tensor(MEAN)[:, None, None]).div_(torch.tensor(STD)[:, None, None])


class PillowDataset(torch.utils.data.Dataset):
    """Does what torchvision's `ImageFolder` and transforms do, on files in memory."""

    def __init__(self, files, size, is_normalized, resize=None):
        self.files, self.size, self.is_normalized, self.resize = files, size, is_normalized, resize

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        image = Image.open(io.BytesIO(self.files[index])).convert("RGB")
        if self.resize is None:
            image = resize_box(image, draw_random_box(*image.size), (self.size, self.size), random.random() < 0.5)
        else:
            image = crop_center(image, self.resize, self.size)
        return {"image": convert_to_tensor(image, self.is_normalized), "label": index}
