import itertools
import random
import re
import runpy
import sys

from benchmarks.photographs import draw_random_box, load_photographs, resize_box


def test_classifier_tells_photographs_apart(tmp_path, monkeypatch, capsys):
    rng = random.Random(0)
    for (label, photograph), index in itertools.product(enumerate(load_photographs()[:4]), range(40)):
        directory = tmp_path / "images" / ("train" if index % 5 else "val") / f"photograph {label}"
        directory.mkdir(parents=True, exist_ok=True)
        box = draw_random_box(*photograph.size, (0.3, 1), rng=rng)
        resize_box(photograph, box, (64, 48), False).save(directory / f"{index}.jpg")
    paths = [str(tmp_path / name) for name in ("images", "store")]
    monkeypatch.setattr(sys, "argv", ["example", *paths, "--size=32", "--batch-size=16", "--epochs=6"])
    runpy.run_path("examples/image_classifier.py", run_name="__main__")
    assert float(re.findall(r"accuracy ([\d.]+)%", capsys.readouterr().out)[-1]) > 90
