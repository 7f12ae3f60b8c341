"""The two image pipelines that `feedline bench` compares: a random crop, a flip and normalization."""

import functools
import random
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from feedline.images.crops import DRAW_COUNT
from feedline.images.decoding import read_image_bytes
from feedline.images.pillow import open_with_pillow
from feedline.sources.deferred import replace_fields
from feedline.storage.store import Store
from feedline.tree.errors import KeyPath

_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def create_image_datasets(store: Store, path: KeyPath, image_size: int) -> tuple[Any, Store]:
    """Return the dataset for feedline's loader, and one that does the same with Pillow, as torchvision would."""
    if len(path) > 1 and path[-1] in ("bytes", "path"):  # Hugging Face's record of the two
        path = path[:-1]
    view = store.decode_images(path, size=image_size, crop="random", flip=True, mean=_MEAN, std=_STD)
    return view, store.map(functools.partial(_decode_with_pillow, view.decoders[0]))


def _decode_with_pillow(decoder: Any, sample: Any) -> Any:
    image = open_with_pillow(read_image_bytes(decoder.get_value(sample)))
    crop = decoder.crop_options.choose_crop(image.size, [random.random() for _ in range(DRAW_COUNT)])
    left, top, width, height = crop.box
    resized = image.convert("RGB").crop((left, top, left + width, top + height))
    resized = resized.resize(crop.resized, Image.Resampling.BILINEAR)
    pixels = torch.from_numpy(np.array(ImageOps.mirror(resized) if crop.is_flipped else resized))
    normalized = decoder.output.normalization(pixels.permute(2, 0, 1).contiguous())
    return replace_fields(sample, decoder.path[:-1], {decoder.path[-1]: normalized})
