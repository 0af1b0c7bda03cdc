"""Options that several commands share."""

import json
from collections.abc import Callable
from typing import Any, TypeAlias

import click

from streampca.cli.cluster import clustered

Decorator: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]


def together(*decorators: Decorator) -> Decorator:
    def apply(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that the user set. The library holds the defaults of the others."""
    return {name: value for name, value in options.items() if value is not None}


def number_or_word(text: str) -> int | float | str:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return text


def names(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> str | list[str] | None:
    """A repeatable option as Python takes it: None, one name, or a list."""
    return values[0] if len(values) == 1 else list(values) or None


def _storage_options(
    ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, Any] | None:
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
    return together(
        click.option("-o", "--out", "--output", "out", metavar="PATH", required=required, help=help),
        click.option("--overwrite", is_flag=True, help="Replace an existing output, unless it is an input."),
    )


model = click.argument("model")
inputs = click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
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
)


def variables(text: str) -> Any:
    return click.option(
        "--var", "--variables", "variables", metavar="NAME", multiple=True, callback=names, help=text
    )


scored = together(
    variables("The variable to score, where it is not the model's own."),
    reader,
)


def take_reader(options: dict[str, Any], *also: str) -> dict[str, Any]:
    """Remove the values of the `reader` options from `options`, and return those that were set."""
    keys = ("group", "duplicates", "valid_range", "absent_chunks", "header", *also)
    return given({key: options.pop(key) for key in keys})
