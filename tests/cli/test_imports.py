"""Commands import only what they need, and `import feedline` elsewhere still registers its classes with torch."""

import re
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import feedline as fl
from tests.cli.helpers import encode_image
from tests.support.helpers import run_python

SCRIPT = [sys.executable, "-X", "importtime", Path(sys.executable).with_name("feedline")]
MODULE = [sys.executable, "-X", "importtime", "-m", "feedline.cli"]


def list_imported_packages(command, directory):
    stderr = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True).stderr
    return set(re.findall(r"\| +(\w+)$", stderr, re.MULTILINE))


@pytest.mark.parametrize("program", [SCRIPT, MODULE], ids=["script", "module"])
def test_help_imports_no_array_library(tmp_path, program):
    packages = list_imported_packages([*program, "build", "--help"], tmp_path)
    assert "typer" in packages and not packages & {"torch", "pyarrow", "numpy"}


def test_file_commands_do_not_import_torch(tmp_path):
    pq.write_table(pa.table({"tokens": [[1], [2, 3]], "label": [0, None]}), tmp_path / "a.parquet")
    (tmp_path / "a.jsonl").write_text('{"tokens": [4], "label": 1}\n')
    (tmp_path / "a.csv").write_text("label\n1\n")
    builds = [["a.parquet"], ["a.jsonl", "--mode", "append"], ["a.csv", "--split", "test"]]
    for arguments in [*(["build", *each] for each in builds), ["inspect"], ["compact"], ["verify"]]:
        packages = list_imported_packages([*SCRIPT, *arguments, "store"], tmp_path)
        assert "pyarrow" in packages and "torch" not in packages, arguments


@pytest.mark.slow
def test_resizing_build_does_not_import_torch(tmp_path):
    (tmp_path / "pets" / "cat").mkdir(parents=True)
    (tmp_path / "pets" / "cat" / "a.png").write_bytes(encode_image("red"))
    pq.write_table(pa.table({"image": [{"bytes": encode_image("red"), "path": "a"}]}), tmp_path / "a.parquet")
    for source in "pets", "a.parquet":
        packages = list_imported_packages([*SCRIPT, "build", source, f"{source}-store", "--resize", "8"], tmp_path)
        assert "simplejpeg" in packages and "torch" not in packages


def test_import_before_torch_lets_it_load_a_ragged(tmp_path):
    torch.save(fl.Ragged(torch.arange(3), [0, 1, 3]), tmp_path / "a.pt")
    code = "import sys, feedline, torch; print(torch.load(sys.argv[1], weights_only=True).lengths.tolist())"
    assert run_python(code, tmp_path / "a.pt") == "[1, 2]\n"
