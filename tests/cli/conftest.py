import io
import json
import sys

import pytest
from PIL import Image
from typer.testing import CliRunner

import feedline as fl
from feedline.cli.commands import app


class Command:
    """Runs the command in this process, in a temporary folder."""

    def __init__(self, folder):
        self._folder = folder

    def run(self, *arguments):
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    def text(self, *arguments):
        result = self.run(*arguments)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    def json(self, *arguments):
        return json.loads(self.text(*arguments, "--json"))

    def built(self, *arguments):
        """The samples that building these sources gives, as plain lists."""
        split = self.json("build", *arguments, "store")["split"]
        return fl.to_list(list(fl.open("store", split=split)))

    def error(self, *arguments):
        """The message of a run that must fail and change no file."""
        before = self._files()
        result = self.run(*arguments)
        assert result.exit_code == 1 and "Traceback" not in result.output and "traceback" not in result.output
        assert self._files() == before
        return result.stderr

    def _files(self):
        return {path: path.is_file() and path.read_bytes() for path in self._folder.rglob("*")}


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield Command(tmp_path)
    sys.modules.pop("users_data", None)


@pytest.fixture
def encoded():
    def encode(color, format="PNG", size=(20, 12), mode="RGB"):
        buffer = io.BytesIO()
        Image.new(mode, size, color).save(buffer, format)
        return buffer.getvalue()

    return encode
