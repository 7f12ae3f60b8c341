"""The `feedline` command."""

from feedline.cli.commands import app


def main() -> None:
    app(prog_name="feedline")
