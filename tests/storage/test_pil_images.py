"""PIL images in samples become the bytes of image files."""

import os

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import ExifTags, Image, ImageOps

import feedline as fl
from feedline.images.encoding import encode_image
from tests.storage.image_helpers import create_photo, decode_rgb, load_image, save_image
from tests.support.helpers import run_python


def assert_same_appearance(data, image):
    assert np.array_equal(decode_rgb(data), ImageOps.exif_transpose(image).convert("RGB"))


@pytest.mark.parametrize("is_temporary", [False, True])
@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "PA", "RGB", "RGBA", "CMYK", "YCbCr", "LAB", "I", "F", "I;16"])
def test_every_mode_is_stored_exactly(mode, is_temporary):
    image = Image.frombytes(mode, (8, 5), np.random.default_rng(0).bytes(160))
    if "P" in mode:
        image.putpalette(np.random.default_rng(1).bytes(768))
    actual = load_image(encode_image(image, is_temporary))
    assert (actual.mode, actual.tobytes(), actual.getpalette()) == (mode, image.tobytes(), image.getpalette())


@pytest.mark.parametrize("mode", ["I;16B", "I;16L"])
def test_16_bit_values_are_kept_in_either_byte_order(mode):
    image = Image.frombytes(mode, (8, 5), np.random.default_rng(0).bytes(80))
    assert np.array_equal(load_image(encode_image(image)), image)


def test_palette_keeps_transparency_and_indices_beyond_its_end():
    image = Image.frombytes("P", (3, 1), bytes([0, 1, 255]))
    image.putpalette([9, 9, 9, 7, 7, 7])
    image.info["transparency"] = 1
    actual = load_image(encode_image(image))
    assert (actual.tobytes(), actual.info["transparency"]) == (image.tobytes(), 1)


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP"])
def test_unmodified_image_keeps_its_file(tmp_path, image_format, is_loaded):
    (tmp_path / "a").write_bytes(data := save_image(create_photo(), image_format, orientation=6))
    with Image.open(tmp_path / "a") as image:
        if is_loaded:
            image.load()
        assert encode_image(image) == data
        assert_same_appearance(data, image)


def set_orientation(image):
    image.getexif()[ExifTags.Base.Orientation] = 3


MODIFICATIONS = {
    "putpixel": lambda image: image.putpixel((0, 0), (1, 2, 3)),
    "thumbnail": lambda image: image.thumbnail((20, 20)),
    "draft": lambda image: image.draft("L", (24, 16)) and None,
    "putalpha": lambda image: image.putalpha(7),
    "orientation": set_orientation,
    "transpose in place": lambda image: ImageOps.exif_transpose(image, in_place=True),
    "transpose": ImageOps.exif_transpose,
    "convert": lambda image: image.convert("RGB"),
    "cmyk": lambda image: image.convert("CMYK"),
}


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("name", MODIFICATIONS)
def test_modified_image_decodes_as_it_appears(tmp_path, name, image_format):
    (tmp_path / "a").write_bytes(save_image(create_photo(), image_format, orientation=6))
    with Image.open(tmp_path / "a") as opened_image:
        image = MODIFICATIONS[name](opened_image) or opened_image
        data = encode_image(image)
        assert_same_appearance(data, image)
        assert load_image(data).mode == image.mode


@pytest.mark.parametrize("is_loaded", [False, True])
def test_replaced_file_is_not_stored(tmp_path, is_loaded):
    (tmp_path / "a").write_bytes(data := save_image(create_photo()))
    (tmp_path / "b").write_bytes(save_image(create_photo(seed=1)))
    with Image.open(tmp_path / "a") as image:
        if is_loaded:
            image.load()
        os.replace(tmp_path / "b", tmp_path / "a")
        assert np.array_equal(decode_rgb(encode_image(image)), decode_rgb(data))


def test_current_frame_and_new_palette_are_stored():
    data = save_image(create_photo(), "GIF", save_all=True, append_images=[create_photo(seed=1)])
    second_frame, recolored = load_image(data), load_image(data)
    second_frame.seek(1)
    recolored.putpalette(recolored.getpalette()[::-1])
    for image in second_frame, recolored:
        assert_same_appearance(encode_image(image), image)


class PairDataset(torch.utils.data.Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return create_photo(seed=index), index


def test_images_become_bytes_in_every_kind_of_source(tmp_path):
    images = [create_photo(seed=index) for index in range(3)]
    expected = list(map(encode_image, images))
    rows = [{"image": data} for data in expected]
    dataset = datasets.Dataset.from_dict({"image": images})

    def write_samples(source, **options):
        return list(fl.write(tmp_path / "store", source, mode="overwrite", **options))

    def reuse_image(image):
        for each in images:
            image.paste(each)
            yield {"image": image}

    assert write_samples(PairDataset(), num_workers=1) == list(zip(expected, range(3)))
    assert write_samples([[image, 0] for image in images]) == [(data, 0) for data in expected]
    assert write_samples([{"a": {"b": images, "c": None}}]) == [{"a": {"b": expected, "c": None}}]
    assert write_samples([{"image": images}], batched=True) == write_samples(reuse_image(create_photo())) == rows
    assert write_samples(pd.DataFrame({"image": images})) == list(fl.open({"image": images})) == rows
    for source in dataset.with_transform(dict), dataset.to_iterable_dataset():
        for row, image in zip(write_samples(source), images, strict=True):
            assert_same_appearance(row["image"], image)


def test_invalid_image_is_named_or_skipped(tmp_path):
    (tmp_path / "a.jpg").write_bytes(save_image(create_photo())[:-100])
    with Image.open(tmp_path / "a.jpg") as closed_image:
        pass
    with Image.open(tmp_path / "a.jpg") as truncated_image:
        for image, reason in [
            (truncated_image, r"a\.jpg: .*truncated"),
            (closed_image, r"a\.jpg: .*closed"),
            (create_photo().convert("HSV"), "mode 'HSV'"),
            (Image.new("L", (0, 4)), "at least one pixel"),
        ]:
            samples = [{"x": create_photo()}, {"x": image}]
            with pytest.raises(ValueError, match=rf'sample 1\["x"\]: .*{reason}'):
                fl.write(tmp_path / "store", samples)
    with pytest.warns(UserWarning, match="skipped 1 invalid row"):
        assert len(fl.write(tmp_path / "store", samples, on_error="skip")) == 1


@pytest.mark.slow
def test_write_without_images_does_not_import_pillow(tmp_path):
    code = "import sys, feedline; feedline.write(sys.argv[1], [{'x': b'a'}]); print('PIL' in sys.modules)"
    assert run_python(code, tmp_path / "store") == "False\n"
