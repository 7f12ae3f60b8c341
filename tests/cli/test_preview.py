import pytest
import torch
from PIL import Image

import feedline as fl
from benchmarks.photographs import encode_image as encode_photograph
from tests.cli.helpers import encode_image


def get_first_thumbnail_center():
    return Image.open("out.png").getpixel((70, 70))


RED_IMAGE = torch.tensor([1.0, 0, 0]).expand(8, 6, 3)


@pytest.mark.parametrize(
    ("image", "color"),
    [
        ((RED_IMAGE * 255).byte(), (255, 0, 0)),
        (RED_IMAGE.permute(2, 0, 1).bfloat16(), (255, 0, 0)),
        (RED_IMAGE * 4 - 2, (255, 0, 0)),
        (torch.full((1, 8, 8), 0.2), (51, 51, 51)),
        (torch.full((8, 8), 7, dtype=torch.uint8), (7, 7, 7)),
    ],
)
def test_preview_selects_and_renders_array_field(cli, image, color):
    fl.write("store", [{"boxes": torch.zeros(2, 4), "image": image, "label": 3}] * 100)
    preview = cli.get_json("inspect", "store", "--preview", "out.png")["preview"]
    assert (preview["field"], len(preview["indices"]), preview["indices"][-1]) == ("image", 64, 99)
    assert get_first_thumbnail_center() == color


def test_preview_renders_encoded_images_of_requested_field(cli):
    fl.write(
        "store", [(encode_image("red", size=(300, 200)), {"small": small}) for small in (encode_image("blue"), None)]
    )
    cli.get_stdout("inspect", "store", "--preview", "out.png")
    assert get_first_thumbnail_center() == (255, 0, 0)
    cli.get_stdout("inspect", "store", "--preview", "out.png", "--field", "[1].small")
    assert get_first_thumbnail_center() == (0, 0, 255)


def test_preview_errors_report_cause(cli):
    fl.write("store", [{"x": 1, "image": encode_image("red")}, {"x": 2, "image": b"invalid"}])
    fl.write("no_images", [{"x": 1}])
    fl.write("valid", [encode_image("red")])
    assert "the field image of sample 1" in cli.get_error("inspect", "store", "--preview", "out.png")
    assert "found int" in cli.get_error("inspect", "store", "--preview", "out.png", "--field", "x")
    assert "no field" in cli.get_error("inspect", "store", "--preview", "out.png", "--field", "y")
    assert "none of ['x']" in cli.get_error("inspect", "no_images", "--preview", "out.png")
    assert "missing/out.png: No such file" in cli.get_error("inspect", "valid", "--preview", "missing/out.png")


def test_augmented_preview_shows_crops_with_class_names(cli, monkeypatch):
    from feedline.cli import preview

    image, cells = Image.linear_gradient("L").rotate(90), []
    fl.write("raw", [{"picture": encode_photograph(image), "kind": "gradient"}] * 16)
    fl.write("store", fl.open("raw").encode_categories("kind"))
    monkeypatch.setattr(preview, "_render_grid", lambda grid_cells: cells.extend(grid_cells) or image)
    cli.get_stdout("inspect", "store", "--preview", "out.png", "--augment", "--image-size", "32")
    assert [caption for _, caption in cells] == [f"{index}  gradient" for index in range(16)]
    assert len({thumbnail.tobytes() for thumbnail, _ in cells}) > 12
