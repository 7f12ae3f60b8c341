from pathlib import Path

import pytest

import feedline as fl
from tests.cli.helpers import encode_image
from tests.storage.image_helpers import create_photo, save_image
from tests.storage.readers.file_helpers import write_files


@pytest.mark.parametrize("worker_count", [0, 2])
def test_image_bytes_are_preserved_and_other_files_are_reported(cli, worker_count):
    images = {
        "pets/cat/A.JPG": encode_image("red", "JPEG"),
        "pets/cat/more/b.png": encode_image("blue"),
        "pets/dog/really-png.jpeg": encode_image("green"),
    }
    skipped_files = [
        "pets/cat/Thumbs.db",
        "pets/cover.png",
        "pets/docs/a.txt",
        "pets/manifest.json",
        "pets/metadata.jsonl",
    ]
    hidden_files = ["pets/.DS_Store", "pets/cat/._A.JPG", "pets/__MACOSX/x.jpg", "pets/.ipynb_checkpoints/x.png"]
    write_files(images | dict.fromkeys(skipped_files + hidden_files, b"invalid"))
    Path("pets/dog/loop").symlink_to("..")
    result = cli.get_json("build", "pets", "store", "--workers", worker_count)
    assert (result["classes"], result["skipped"]) == ({"cat": 0, "dog": 1}, skipped_files)
    assert list(fl.open("store")) == [
        {"image": data, "label": label, "class_name": name}
        for data, label, name in zip(images.values(), (0, 0, 1), ("cat", "cat", "dog"))
    ]


def test_later_split_reuses_existing_labels(cli):
    write_files(
        {f"{name}/x.png": encode_image("red") for name in ("d/train/cat", "d/train/dog", "d/val/ant", "d/val/dog")}
    )
    cli.build_samples("d/train")
    rows = cli.build_samples("d/val", "--split", "val")
    assert [(row["class_name"], row["label"]) for row in rows] == [("ant", 2), ("dog", 1)]


@pytest.mark.parametrize("worker_count", [0, 1])
@pytest.mark.parametrize(("truncate_offset", "reason"), [(0, "not an image"), (-200, "runcated")])
def test_corrupt_image_error_reports_path(cli, worker_count, truncate_offset, reason):
    write_files(
        {
            "pets/cat/a.png": encode_image("red"),
            "pets/cat/b.jpg": encode_image("red", "JPEG", (400, 400))[:truncate_offset],
        }
    )
    message = cli.get_error("build", "pets", "store", "--workers", worker_count)
    assert message.startswith("error: pets/cat/b.jpg: ") and reason in message


def test_jpeg_that_pillow_would_fill_with_gray_is_rejected(cli):
    data = save_image(create_photo((400, 400)))
    write_files({"pets/cat/a.jpg": data[: len(data) // 2] + data[-2:]})
    assert "pets/cat/a.jpg: Corrupt JPEG data" in cli.get_error("build", "pets", "store")


def test_images_outside_class_directories_are_rejected(cli):
    write_files({"pets/a.png": encode_image("red")})
    assert "one subdirectory per class" in cli.get_error("build", "pets", "store")
