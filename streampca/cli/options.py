"""The options that several commands share, and opening the inputs that they describe."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import click

from streampca.cli.cluster import clustered

if TYPE_CHECKING:
    from streampca.models.base import BaseEstimator
    from streampca.models.result import FitResult
    from streampca.readers import Source

Decorator: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]

MODEL_OUT = "The model to write: NetCDF, or Zarr if it ends in .zarr."
FORMATS = ".zarr, .nc, .parquet, .csv, .tsv or .npy"


def together(*decorators: Decorator) -> Decorator:
    """Combine decorators, in the order in which they would be stacked."""

    def apply(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that the user set. The library holds the defaults of the others."""
    return {name: value for name, value in options.items() if value is not None}


def number_or_word(text: str) -> int | float | str:
    """Parse an int, else a float, else keep the text."""
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return text


def one_or_many(values: Sequence[str]) -> str | list[str]:
    """A single value alone, and several as a list."""
    return values[0] if len(values) == 1 else list(values)


def names(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> str | list[str] | None:
    """Convert a repeatable option to what the library takes: None, one name, or a list."""
    return one_or_many(values) if values else None


def _storage_options(
    ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, Any] | None:
    """Parse KEY=VALUE pairs. A value is a boolean, a JSON object or text."""
    options: dict[str, Any] = {}
    # Messages quote nothing of what was typed, as it may be a secret.
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not (key and equals):
            raise click.BadParameter("write KEY=VALUE.")
        if value.lower() in ("true", "false"):
            options[key] = value.lower() == "true"
        elif value.startswith("{"):
            try:
                options[key] = json.loads(value)
            except ValueError:
                raise click.BadParameter("a value that starts with { must be JSON.") from None
        else:
            options[key] = value
    return options or None


def output(help: str, *, required: bool = True) -> Decorator:
    """The options `--out` and `--overwrite`."""
    return together(
        click.option("-o", "--out", "--output", "out", metavar="PATH", required=required, help=help),
        click.option("--overwrite", is_flag=True, help="Replace an existing output, unless it is an input."),
    )


def check_output(
    out: str | None, overwrite: bool, inputs: Sequence[str], storage_options: dict[str, Any] | None
) -> None:
    """Refuse, before the long work, any output that could not be written."""
    from streampca import writers

    if out is not None:
        writers.check_output(out, overwrite=overwrite, inputs=inputs, storage_options=storage_options)


model = click.argument("model")
inputs = click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
column = click.option("--column", metavar="NAME", help="Write the scores as one list column, in Parquet.")
state = click.option(
    "--state/--no-state", default=True, help="--no-state writes a smaller model that cannot be updated."
)
storage = click.option(
    "--storage-option",
    "storage_options",
    metavar="KEY=VALUE",
    multiple=True,
    callback=_storage_options,
    help="An fsspec option for URLs, such as anon=true. Repeatable.",
)
executor = together(
    click.option(
        "--memory",
        type=number_or_word,
        metavar="SIZE",
        help="The budget, such as 2GB. [default: the model's, else a quarter of the machine's]",
    ),
    click.option(
        "--progress/--no-progress", default=None, help="Show a progress bar. [default: on a terminal]"
    ),
    clustered,
)
READER_OPTIONS = (
    "group",
    "duplicates",
    "valid_range",
    "absent_chunks",
    "header",
    "layer",
    "missing_values",
    "sep",
    "encoding",
    "skip_rows",
    "sheet",
)
reader = together(
    click.option("--group", metavar="NAME", help="The group inside a NetCDF, HDF5 or Zarr input."),
    click.option(
        "--duplicates",
        type=click.Choice(["raise", "first", "last", "keep"]),
        help="What to do with a time that two files give different values for. [default: raise]",
    ),
    click.option(
        "--valid-range/--no-valid-range",
        default=None,
        help="Treat values outside a variable's valid_range as missing. [default: yes]",
    ),
    click.option(
        "--absent-chunks",
        type=click.Choice(["fill", "missing"]),
        help="What an unwritten Zarr chunk holds, where the store leaves that unclear.",
    ),
    click.option(
        "--header/--no-header",
        default=None,
        help="Whether a CSV's first line, if numbers, names the columns.",
    ),
    click.option("--layer", metavar="NAME", help="The layer of single-cell data, or raw. [default: X]"),
    click.option(
        "--missing-values",
        metavar="VALUE",
        multiple=True,
        callback=names,
        help="A number or word that marks a gap, such as -999. Repeatable.",
    ),
    click.option(
        "--sep", metavar="CHAR", help="What separates a text file's fields; '\\s+' for runs of spaces."
    ),
    click.option("--encoding", metavar="NAME", help="That of a text file, such as cp1252. [default: utf-8]"),
    click.option("--skip-rows", type=int, metavar="N", help="The lines above a table's header. [default: 0]"),
    click.option("--sheet", metavar="NAME", help="The sheet of an .xlsx file that has several."),
)


def variables(help: str) -> Decorator:
    """The option `--var`."""
    return click.option(
        "--var", "--variables", "variables", metavar="NAME", multiple=True, callback=names, help=help
    )


def open_inputs(
    pca: BaseEstimator[Any],
    inputs: Sequence[str],
    flags: Mapping[str, Any],
    storage_options: dict[str, Any] | None,
    *,
    adding: bool = False,
) -> str | list[str] | Source:
    """The data to pass to a fitted model.

    A model reads paths with the reader options of its fit. `flags` holds the values of the `reader` and
    `variables` options, and those that are set override the model's one by one. `adding` is for samples
    that the model will absorb.
    """
    paths, overrides = one_or_many(inputs), given(flags)
    if not overrides:
        return paths
    names = overrides.pop("variables", None)
    fitted: FitResult = pca._fitted
    schema = fitted.inputs.reading(**overrides, growing=adding)
    if names is None and "layer" not in overrides:
        return schema.read_checked(paths, storage_options, adding=adding)
    return schema.read(paths, names, storage_options)
