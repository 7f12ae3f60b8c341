"""`write(resize=...)` and `feedline build --resize`."""

import struct
import tarfile
import zlib

import datasets
import numpy as np
import pyarrow as pa
import pytest
from PIL import Image, ImageOps, JpegImagePlugin

import feedline as fl
from feedline.images.encoding_resized import resize_image
from feedline.storage import blocks
from feedline.storage.blocks import ReadOptions, ResizeOptions, RowBlock
from feedline.storage.image_resizer import resize_blocks
from feedline.storage.layout import Chunk
from feedline.storage.schema import TextField
from tests.cli.helpers import cli  # noqa: F401
from tests.storage.image_helpers import create_photo, decode_rgb, load_image, save_image
from tests.storage.readers.file_helpers import write_files

pytestmark = pytest.mark.usefixtures("cli")
PHOTOS = [save_image(create_photo(seed=seed)) for seed in range(5)]
RESIZED_PHOTOS = [resize_image(data, 32, 90) for data in PHOTOS]
MASK = Image.fromarray(np.random.default_rng(0).choice(np.uint8([0, 7, 255]), (64, 96)))


def write_samples(source, **options):
    return fl.to_list(list(fl.write("store", source, mode="overwrite", **{"resize": 32} | options)))


def assert_matches_pillow(actual_data, data, size):
    expected = ImageOps.exif_transpose(load_image(data)).convert("RGB").resize(size, Image.Resampling.BILINEAR)
    assert np.abs(decode_rgb(actual_data) - np.asarray(expected, float)).mean() < 3.5


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_result_is_an_upright_baseline_jpeg_without_metadata(image_format, orientation):
    data = save_image(create_photo((403, 261)), image_format, orientation, progressive=True, comment="text")
    actual = load_image(actual_data := resize_image(data, 64, 95))
    assert actual.size == ((98, 64) if orientation < 5 else (64, 98))
    assert_matches_pillow(actual_data, data, actual.size)
    assert JpegImagePlugin.get_sampling(actual) == 2 and all(key.startswith("jfif") for key in actual.info)


@pytest.mark.parametrize(
    ("mode", "image_format", "expected_type"),
    [
        ("L", "JPEG", ("JPEG", "L")),
        ("CMYK", "JPEG", ("JPEG", "RGB")),
        ("P", "GIF", ("JPEG", "RGB")),
        ("1", "PNG", ("JPEG", "L")),
        ("RGB", "PPM", ("JPEG", "RGB")),
        ("RGB", "WEBP", ("JPEG", "RGB")),
        ("LA", "PNG", ("PNG", "LA")),
        ("RGBA", "PNG", ("PNG", "RGBA")),
    ],
)
def test_colors_are_kept_in_every_mode(mode, image_format, expected_type):
    image = create_photo((300, 200)).convert(mode)
    if "A" in mode:
        image.putalpha(0)
    data = save_image(image, image_format)
    actual = load_image(actual_data := resize_image(data, 64, 95))
    assert (actual.format, actual.mode) == expected_type
    assert_matches_pillow(actual_data, data, (96, 64))
    assert "A" not in mode or actual.getchannel("A").getextrema() == (0, 0)


@pytest.mark.parametrize(("dtype", "value"), [("u2", 60_001), ("i4", -70_000), ("f4", 0.125)])
def test_wide_values_keep_their_type(dtype, value):
    data = save_image(Image.fromarray(np.full((64, 96), value, dtype)), "TIFF")
    actual = np.asarray(load_image(resize_image(data, 32, 90)))
    assert actual.dtype == dtype and np.array_equal(actual, np.full((32, 48), value))


def create_16_bit_rgb_png():
    header, rows = struct.pack(">IIBBBBB", 96, 64, 16, 2, 0, 0, 0), zlib.compress(bytes(64 * (1 + 96 * 6)))
    chunks = b"IHDR" + header, b"IDAT" + rows, b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)


def test_images_that_would_lose_content_keep_their_bytes():
    animation = save_image(create_photo(), "GIF", save_all=True, append_images=[create_photo(seed=1)])
    images = [animation, create_16_bit_rgb_png(), b"P6 96 64 65535\n" + bytes(96 * 64 * 6)]
    images.append(save_image(create_photo((500, 32)), "PNG", orientation=6))  # small enough
    assert write_samples(images) == images
    with pytest.raises(ValueError, match=r'sample 0: sample\["x"\]: the image has several frames'):
        write_samples([{"x": animation, "y": MASK}], image_fields="x", mask_fields="y")


def test_every_source_gives_the_same_images(cli, monkeypatch):  # noqa: F811
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 3000)
    write_files({f"pets/cat/{index}.jpg": data for index, data in enumerate(PHOTOS)})
    with tarfile.open("a.tar", "w") as archive:
        for index in range(5):
            archive.add(f"pets/cat/{index}.jpg", f"{index}.image")
    features = datasets.Features(image=datasets.Image())
    dataset = datasets.Dataset.from_dict({"image": [f"pets/cat/{index}.jpg" for index in range(5)]}, features)
    dataset.save_to_disk("saved")
    datasets.Dataset.from_dict({"image": PHOTOS}, features).to_parquet("a.parquet")
    opened_images = [{"image": load_image(data)} for data in PHOTOS]
    for source in "pets", "a.tar", fl.write("original", "pets"), opened_images:
        assert [row["image"] for row in write_samples(source)] == RESIZED_PHOTOS
    for source in dataset, "saved", "a.parquet":
        assert [row["image"]["bytes"] for row in write_samples(source)] == RESIZED_PHOTOS
    rows = cli.build_samples("original", "--resize", 32, "--quality", 50, "--mode", "overwrite")
    assert rows == [{"image": resize_image(data, 32, 50), "label": 0, "class_name": "cat"} for data in PHOTOS]
    assert fl.open("store").schema["label"].class_names == ["cat"]


def test_splits_and_nested_fields_are_resized_in_place(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 4000)

    def create_samples(images):
        frames = [None, [], *([{"x": data, "blob": b"BM"}, None, {"x": None, "blob": b""}] for data in images)]
        return [(index, {"frames": each, "tokens": [1] * index}) for index, each in enumerate(frames)]

    fl.write("original", create_samples(PHOTOS))
    fl.write("original", create_samples(PHOTOS[::-1]), split="test")
    splits = fl.write("store", "original", resize=32).splits
    assert fl.to_list(list(splits["train"])) == create_samples(RESIZED_PHOTOS)
    assert fl.to_list(list(splits["test"])) == create_samples(RESIZED_PHOTOS[::-1])


def test_missing_hugging_face_image_stays_none():
    dataset = datasets.Dataset.from_dict({"image": [None, PHOTOS[0]]}, datasets.Features(image=datasets.Image()))
    assert write_samples(dataset) == [{"image": None}, {"image": {"bytes": RESIZED_PHOTOS[0], "path": None}}]


def test_pil_images_are_compressed_whether_or_not_they_are_resized():
    samples = [{"x": create_photo(), "y": create_photo()}, {"x": create_photo((20, 20)), "y": create_photo()}]
    assert [load_image(row["x"]).format for row in write_samples({"x": each["x"]} for each in samples)] == [
        "JPEG",
        "PNG",
    ]
    assert load_image(write_samples(samples, image_fields="x")[0]["y"]).format == "PNG"


@pytest.mark.parametrize("mode", ["L", "P"])
def test_masks_get_no_new_values(cli, mode):  # noqa: F811
    mask = MASK.convert(mode)
    fl.write("original", [{"image": PHOTOS[0], "target": {"y": mask}}])
    assert "--mask-field" in cli.get_error("build", "original", "store", "--resize", 32)
    (row,) = cli.build_samples("original", "--resize", 32, "--mask-field", "target.y")
    actual = load_image(row["target"]["y"])
    assert row["image"] == RESIZED_PHOTOS[0] and actual.mode == mode
    assert np.array_equal(actual, mask.resize((48, 32), Image.Resampling.NEAREST))


@pytest.mark.parametrize(
    "fields",
    [{"json": {"width": 96}}, {"objects": [{"bbox": [1, 2, 3, 4]}]}, {"gtBoxes": [[1.0] * 4]}, {"y": np.array(MASK)}],
)
def test_fields_in_pixel_units_require_image_fields(fields):
    other_fields = {"attention_mask": [1] * 77, "inbox": 3, "embedding": np.zeros(512)}
    assert write_samples([{"image": PHOTOS[0]} | other_fields])[0]["image"] == RESIZED_PHOTOS[0]
    with pytest.raises(ValueError, match=rf'^sample\["{next(iter(fields))}"\].* may be measured in pixels'):
        write_samples([{"image": PHOTOS[0]} | fields])
    expected = fl.to_list([{"image": RESIZED_PHOTOS[0]} | fields])
    assert write_samples([{"image": PHOTOS[0]} | fields], image_fields="image") == expected


@pytest.mark.parametrize(
    ("sample", "options", "reason"),
    [
        ({"x": b"text", "y": np.zeros((64, 64, 3))}, {}, "found no field of encoded images"),
        ({"seg_mask": MASK}, {}, "may hold masks"),
        ({"x": PHOTOS[0]}, {"image_fields": ["x", "y"]}, r'expects bytes in sample\["y"\].* sample\["x"\]'),
        ({"x": PHOTOS[0]}, {"image_fields": "x", "mask_fields": "x"}, "in both"),
        ({"x": PHOTOS[0]}, {"resize": (32, 32)}, "resize must be a positive integer"),
        ({"x": PHOTOS[0]}, {"quality": 0}, "quality must be an integer from 1 to 100"),
        ({"x": PHOTOS[0]}, {"resize": None, "quality": 90}, "also pass resize"),
    ],
)
def test_invalid_requests_are_rejected(sample, options, reason):
    with pytest.raises(ValueError, match=reason):
        write_samples([sample], **options)


def test_corrupt_images_are_listed_or_skipped(cli):  # noqa: F811
    small_image = save_image(create_photo((30, 30)))
    images = [PHOTOS[0][:-100], PHOTOS[1], b"text", small_image[:-50], PHOTOS[4]]
    write_files({f"pets/cat/{index}.jpg": data for index, data in enumerate(images)})
    message = cli.get_error("build", "pets", "store", "--resize", 32)
    assert "3 of 5 images" in message and all(f"pets/cat/{index}.jpg: " in message for index in (0, 2, 3))
    rows = cli.build_samples("pets", "--resize", 32, "--on-error", "skip")
    assert [row["image"] for row in rows] == RESIZED_PHOTOS[1::3]
    samples = [{"id": index, "x": [PHOTOS[0], data]} for index, data in enumerate(images)]
    with pytest.warns(UserWarning, match=r'(?s)skipped 3 .*sample 2: sample\["x"\]: these 4 bytes are not an image'):
        assert [row["id"] for row in write_samples(samples, on_error="skip")] == [1, 4]
    with pytest.raises(ValueError, match="would omit most rows"):
        write_samples(samples[:1], on_error="skip")


def test_few_blocks_are_read_ahead():
    read_indices = []

    def generate_blocks():
        for index in range(20):
            read_indices.append(index)
            yield RowBlock(Chunk(TextField(is_binary=True), pa.array(PHOTOS[:1], pa.large_binary())), str)

    options = ReadOptions(worker_count=3, resize=ResizeOptions(32, 90))
    counts = [len(read_indices) - index for index, _ in enumerate(resize_blocks(generate_blocks(), options))]
    assert len(counts) == 20 and max(counts) == 4
