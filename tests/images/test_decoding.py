import io
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import feedline as fl
from benchmarks.photographs import convert_to_tensor, decode_with_pillow, encode_image
from feedline.images.decoding import check_image, open_image
from tests.images.helpers import (
    compute_difference,
    crop_with_pillow,
    decode_file,
    get_photograph,
    open_files,
    split_batches,
)

PHOTOGRAPH = get_photograph(size=(101, 77))
JPEG, PNG = encode_image(PHOTOGRAPH, quality=95), encode_image(PHOTOGRAPH, "PNG")


def add_alpha(image):
    image = image.copy()
    image.putalpha(PHOTOGRAPH.getchannel(0))
    return image


def create_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif.tobytes()


def insert_segment(data, marker, content):
    return data[:2] + struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content + data[2:]


ORDINARY_FILES = {
    "4:2:0": JPEG,
    "4:2:2": encode_image(PHOTOGRAPH, subsampling=1),
    "4:4:4": encode_image(PHOTOGRAPH, subsampling=0),
    "progressive": encode_image(PHOTOGRAPH, progressive=True),
    "restart markers": encode_image(PHOTOGRAPH, restart_marker_blocks=3),
    "RGB JPEG": encode_image(PHOTOGRAPH, keep_rgb=True),
    "gray JPEG": encode_image(PHOTOGRAPH.convert("L")),
    "CMYK JPEG": encode_image(PHOTOGRAPH.convert("CMYK")),
    "MPO": encode_image(PHOTOGRAPH, "MPO", save_all=True, append_images=[get_photograph(1)]),
    "embedded thumbnail": insert_segment(JPEG, 0xED, encode_image(get_photograph(1, (16, 16)))),
    "damaged EXIF": insert_segment(JPEG, 0xE1, b"Exif\0\0nonsense"),
    "trailing bytes": JPEG + b"a camera's video",
    "padding before the end": JPEG[:-2] + bytes(40) + JPEG[-2:],
    "padding between segments": JPEG.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1),
    "PNG": PNG,
    "gray PNG": encode_image(PHOTOGRAPH.convert("L"), "PNG"),
    "alpha": encode_image(add_alpha(PHOTOGRAPH), "PNG"),
    "gray and alpha": encode_image(add_alpha(PHOTOGRAPH.convert("L")), "PNG"),
    "palette": encode_image(PHOTOGRAPH.quantize(), "PNG"),
    "palette with alpha": encode_image(add_alpha(PHOTOGRAPH).quantize(), "PNG"),
    "one bit": encode_image(PHOTOGRAPH.convert("1"), "PNG"),
    "32-bit integers": encode_image(PHOTOGRAPH.convert("I"), "TIFF"),
    "WebP": encode_image(PHOTOGRAPH, "WEBP"),
    "WebP with alpha": encode_image(add_alpha(PHOTOGRAPH), "WEBP", lossless=True),
    **{codec: encode_image(PHOTOGRAPH, codec) for codec in ("BMP", "GIF", "TIFF", "PPM")},
    **{
        f"{codec} with orientation {orientation}": encode_image(PHOTOGRAPH, codec, exif=create_exif(orientation))
        for codec in ("JPEG", "PNG", "WEBP", "TIFF")
        for orientation in (range(10) if codec == "JPEG" else (3, 6))
    },
}


@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize("name", ORDINARY_FILES)
def test_ordinary_file_decodes_as_in_pillow(name):
    data = ORDINARY_FILES[name]
    check_image(data)
    assert torch.equal(decode_file(data), convert_to_tensor(decode_with_pillow(data)))
    view = open_files([data] * 4).decode_images("image", size=40, crop="random", flip=True, crop_key="crop")
    for sample in split_batches(fl.DataLoader(view, 4, seed=0)):
        assert compute_difference(sample["image"], crop_with_pillow(data, sample["crop"], (40, 40))) < 0.5


@pytest.mark.parametrize("codec", ["PNG", "TIFF", "PPM"])
def test_16_bit_pixels_are_scaled(codec):
    gray = np.asarray(PHOTOGRAPH.convert("L"))
    image = decode_file(encode_image(Image.fromarray(gray.astype(np.uint16) * 257), codec))
    assert image.tolist() == [gray.tolist()] * 3


def test_float_pixels_are_refused_instead_of_clipped():
    with pytest.raises(ValueError, match="float32 have no standard range"):
        decode_file(encode_image(Image.fromarray(np.full((4, 4), 0.5, np.float32)), "TIFF"))


@given(
    st.sampled_from(["4:2:0", "4:2:2", "gray JPEG", "CMYK JPEG", "PNG"]),
    st.sampled_from([1, 2, 4, 8]),
    st.integers(1, 77),
)
def test_stopping_early_changes_no_pixel(name, reduction, row_count):
    whole, partial = (open_image(ORDINARY_FILES[name]).decode_pixels(reduction, count) for count in (None, row_count))
    stop = -(-row_count // whole.reduction)
    assert np.array_equal(partial.array[:stop], whole.array[:stop])
    assert len(partial.array) <= stop + 4  # the shortcut was taken


CORRUPT_FILES = {
    "empty": b"",
    "text": b"<html>404</html>",
    "JPEG header only": JPEG[:100],
    "half a JPEG": JPEG[: len(JPEG) // 2],
    "JPEG without its last rows": JPEG[:-60],
    "JPEG with a hole": JPEG[:700] + JPEG[-2:],
    "CMYK JPEG with a hole": ORDINARY_FILES["CMYK JPEG"][:500] + JPEG[-2:],
    "padded JPEG with a hole": ORDINARY_FILES["padding between segments"][:700] + JPEG[-2:],
    "half a progressive JPEG": ORDINARY_FILES["progressive"][:1200],
    "half a CMYK JPEG": ORDINARY_FILES["CMYK JPEG"][:2000],
    "half a PNG": PNG[: len(PNG) // 2],
    "PNG with a flipped bit": PNG[:-99] + bytes([PNG[-99] ^ 1]) + PNG[-98:],
    "half a WebP": ORDINARY_FILES["WebP"][:900],
}


@pytest.mark.parametrize("name", CORRUPT_FILES)
def test_corrupt_file_raises_with_its_index_for_every_crop(name):
    view = open_files([JPEG, CORRUPT_FILES[name]]).decode_images("image", size=16, crop="random", scale=(0.02, 0.1))
    for _ in range(8):
        with pytest.raises(ValueError, match=r'sample\["image"\] at index 1 cannot be decoded'):
            view[1]
    with pytest.raises((ValueError, OSError)):
        check_image(CORRUPT_FILES[name])


@pytest.mark.parametrize("name", ["4:2:0", "CMYK JPEG", "PNG", "palette"])
def test_image_above_the_pixel_limit_is_refused_before_allocation(name):
    data = bytearray(ORDINARY_FILES[name])
    if Image.open(io.BytesIO(data)).format == "PNG":
        struct.pack_into(">II", data, 16, 30_000, 30_000)
        struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    else:
        struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, 30_000, 30_000)
    view = open_files([bytes(data)]).decode_images("image")
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"index 0 .* limit.*MAX_IMAGE_PIXELS"):
            view[0]
        assert tracemalloc.get_traced_memory()[1] < 1 << 24
    finally:
        tracemalloc.stop()
