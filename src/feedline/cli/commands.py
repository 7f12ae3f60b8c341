"""The arguments of each command, and the output and exit code for its result or error."""

import contextlib
import enum
import functools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from feedline.cli.errors import format_error
from feedline.storage.blocks import ReadOptions, create_resize_options
from feedline.storage.readers.formats import FileFormat

if TYPE_CHECKING:
    from feedline.cli.terminal import Printer

# Each handler imports its command's module, so that `--help` loads neither PyArrow nor torch.
app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

JsonOption = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
StoreArgument = Annotated[str, Argument(metavar="STORE", help="The store's directory or URL.")]
StorageOption = Annotated[
    list[str] | None,
    Option("--storage-option", metavar="KEY=VALUE", help="For URLs: endpoint, profile, anon and so on. Repeatable."),
]
ImageSizeOption = Annotated[int, Option(min=1, help="The side of a random crop, in pixels.")]
CommandResult = dict[str, Any]


class ModeChoice(enum.StrEnum):
    CREATE = "create"
    APPEND = "append"
    OVERWRITE = "overwrite"


class ErrorChoice(enum.StrEnum):
    RAISE = "raise"
    SKIP = "skip"


class CompressionChoice(enum.StrEnum):
    ZSTD = "zstd"


def _execute_command(
    run_command: Callable[[], CommandResult], print_result: Callable[[CommandResult, "Printer"], None], as_json: bool
) -> None:
    from feedline.cli.terminal import Printer

    try:
        with contextlib.redirect_stdout(sys.stderr):  # keeps the output of a user's dataset out of the result
            result = run_command()
    except Exception as error:
        if os.environ.get("FEEDLINE_TRACEBACK"):
            raise
        result = {"ok": False, "errors": [format_error(error)]}
    else:
        result = {"ok": True} | result
        if not as_json:
            print_result(result, Printer())
    if as_json:
        print(json.dumps(result, indent=2))
    for message in result.get("errors", ()):
        Printer(stderr=True).print_line(f"error: {message}", "red")
    raise typer.Exit(0 if result["ok"] else 1)


def _parse_storage_options(arguments: list[str] | None) -> dict[str, str]:
    if not all("=" in argument for argument in arguments or ()):  # it is not shown, because it may be a secret
        raise typer.BadParameter("expected KEY=VALUE, such as region=eu-west-1", param_hint="--storage-option")
    return dict(argument.split("=", 1) for argument in arguments or ())


def _print_version(is_requested: bool) -> None:
    if is_requested:
        import importlib.metadata

        print(f"feedline {importlib.metadata.version('feedline')}")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Build, inspect, verify and benchmark feedline stores."""


@app.command("build")
def _handle_build(
    sources: Annotated[
        list[str],
        Argument(
            metavar="SOURCE",
            help="Parquet, Arrow, CSV, TSV, JSON, JSON Lines, text, .npy, .npz or WebDataset files, a directory or a "
            "glob of them; a directory of images by class; a store or saved Hugging Face dataset; or module:factory. "
            "A path may be a URL.",
        ),
    ],
    destination: Annotated[str, Argument(metavar="DEST", help="The store's directory or URL.")],
    split: Annotated[
        str | None, Option(help="The split to write; by default train, or those that the files name.")
    ] = None,
    mode: Annotated[ModeChoice, Option(help="The write mode; create fails if the split exists.")] = ModeChoice.CREATE,
    ragged: Annotated[
        list[str] | None, Option(metavar="FIELD", help="A field whose length may vary in later appends. Repeatable.")
    ] = None,
    workers: Annotated[int, Option(min=0, help="The number of workers that read images or a map-style dataset.")] = 0,
    resize: Annotated[int | None, Option(min=1, help="Reduce the short side of larger images to this length.")] = None,
    quality: Annotated[int | None, Option(min=1, max=100, help="The JPEG quality for --resize; by default 90.")] = None,
    image_field: Annotated[
        list[str] | None, Option(metavar="FIELD", help="A field for --resize; by default the only images. Repeatable.")
    ] = None,
    mask_field: Annotated[
        list[str] | None, Option(metavar="FIELD", help="A field of masks, which get no new values. Repeatable.")
    ] = None,
    format: Annotated[FileFormat | None, Option(help="The file format; by default detected from extensions.")] = None,
    schema: Annotated[
        list[str] | None, Option(metavar="FIELD=TYPE", help="A field's type, such as id=str or x=float32. Repeatable.")
    ] = None,
    on_error: Annotated[ErrorChoice, Option(help="Whether an invalid row fails the build.")] = ErrorChoice.RAISE,
    compression: Annotated[CompressionChoice | None, Option(help="Compress each block.")] = None,
    shard: Annotated[bool, Option("--shard", help="Under torchrun: divide the source among the ranks.")] = False,
    encoding: Annotated[str | None, Option(help="The encoding of text files; by default UTF-8.")] = None,
    delimiter: Annotated[str | None, Option(help="CSV: the field delimiter; by default detected.")] = None,
    decimal: Annotated[str | None, Option(help="CSV: the decimal separator; by default detected.")] = None,
    skip_rows: Annotated[int | None, Option(min=0, help="CSV and text: the number of leading lines to omit.")] = None,
    column_names: Annotated[str | None, Option(metavar="A,B,...", help="CSV without a header: the names.")] = None,
    json_key: Annotated[str | None, Option(help="JSON: the key that holds the rows.")] = None,
    storage_option: StorageOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a source to a store."""
    from feedline.cli.build import print_build_result, run_build
    from feedline.cli.fields import parse_field_name

    image_paths, mask_paths = (list(map(parse_field_name, names or ())) for names in (image_field, mask_field))
    try:
        resize_options = create_resize_options(resize, quality, image_paths, mask_paths)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    read_options = ReadOptions(
        format=format,
        encoding=encoding,
        delimiter="\t" if delimiter == r"\t" else delimiter,
        decimal=decimal,
        skip_rows=skip_rows,
        column_names=None if column_names is None else column_names.split(","),
        json_key=json_key,
        worker_count=workers,
        resize=resize_options,
    )
    options: dict[str, Any] = {"split": split, "mode": mode.value, "on_error": on_error.value, "shard": shard}
    options |= {
        "compression": compression and compression.value,
        "storage_options": _parse_storage_options(storage_option),
    }
    run_command = functools.partial(
        run_build, sources, destination, schema or (), ragged or (), read_options, **options
    )
    _execute_command(run_command, print_build_result, as_json)


@app.command("inspect")
def _handle_inspect(
    store: StoreArgument,
    split: Annotated[str | None, Option(help="Inspect only this split.")] = None,
    preview: Annotated[Path | None, Option(metavar="OUT.png", help="Save a thumbnail grid of an image field.")] = None,
    field: Annotated[str | None, Option(help="The field for --preview; by default the largest image.")] = None,
    augment: Annotated[
        bool, Option("--augment", help="Preview random crops and flips, as training would see them.")
    ] = False,
    image_size: ImageSizeOption = 224,
    storage_option: StorageOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show splits, fields, sizes, lengths, class counts and missing values."""
    from feedline.cli.inspection import print_inspect_result, run_inspect

    if (field is not None or augment) and preview is None:
        raise typer.BadParameter("this option requires --preview", param_hint="--augment" if augment else "--field")
    run_command = functools.partial(
        run_inspect,
        store,
        _parse_storage_options(storage_option),
        split,
        preview,
        field,
        augment=augment,
        image_size=image_size,
    )
    _execute_command(run_command, print_inspect_result, as_json)


@app.command("verify")
def _handle_verify(store: StoreArgument, storage_option: StorageOption = None, as_json: JsonOption = False) -> None:
    """Verify the checksum of every file."""
    from feedline.cli.maintenance import print_verify_result, run_verify

    _execute_command(
        functools.partial(run_verify, store, _parse_storage_options(storage_option)), print_verify_result, as_json
    )


@app.command("compact")
def _handle_compact(
    store: StoreArgument,
    retention_hours: Annotated[
        float | None, Option(min=0, help="For a URL: how long superseded files stay for open readers; by default 168.")
    ] = None,
    storage_option: StorageOption = None,
    as_json: JsonOption = False,
) -> None:
    """Merge small files and delete unreferenced ones."""
    from feedline.cli.maintenance import print_compact_result, run_compact

    run_command = functools.partial(run_compact, store, _parse_storage_options(storage_option), retention_hours)
    _execute_command(run_command, print_compact_result, as_json)


@app.command("bench")
def _handle_bench(
    source: Annotated[str, Argument(metavar="SOURCE", help="A store's directory or URL, or module:factory.")],
    split: Annotated[str | None, Option(help="The split; by default the only one, or train.")] = None,
    batch_size: Annotated[int, Option(min=1, help="Samples per batch.")] = 64,
    workers: Annotated[
        list[int] | None, Option(min=0, help="A worker count to measure. Repeatable; by default up to the core count.")
    ] = None,
    seconds: Annotated[float, Option(min=0, help="The time limit for each epoch.")] = 5.0,
    as_list: Annotated[
        list[str] | None, Option(metavar="FIELD", help="A field to collate as a list, not a tensor. Repeatable.")
    ] = None,
    image_size: ImageSizeOption = 224,
    storage_option: StorageOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare throughput with torch's loader, by worker count."""
    from feedline.cli.bench import print_bench_result, run_bench

    run_command = functools.partial(
        run_bench,
        source,
        split,
        batch_size,
        workers or (),
        seconds,
        as_list or (),
        image_size=image_size,
        storage_options=_parse_storage_options(storage_option),
    )
    _execute_command(run_command, print_bench_result, as_json)
