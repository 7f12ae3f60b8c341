import io

import numpy as np
from PIL import ExifTags, Image

from feedline.images.decoding import open_image


def create_photo(size=(96, 64), seed=0):
    """Return a smooth RGB image with no symmetry."""
    values = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    return Image.fromarray(values).resize(size, Image.Resampling.BICUBIC)


def save_image(image, image_format="JPEG", orientation=None, **options):
    if orientation:
        options["exif"] = exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def load_image(data):
    return Image.open(io.BytesIO(data))


def decode_rgb(data):
    return open_image(data).decode_pixels().array
