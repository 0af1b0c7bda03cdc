"""Printing results: as tables for people, or as JSON for programs."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict
from math import isfinite, isnan
from typing import TYPE_CHECKING, Any

import click

import streampca as sp
from streampca.errors import InputError
from streampca.locations import redact

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from rich.console import Console

    from streampca import PCA
    from streampca.models.appending import Appended
    from streampca.solvers import Plan

_MAX_TABLE_MODES = 20
_COLUMNS = {
    "standard_deviation": ("std. dev.", "{:.6g}"),
    "explained_variance": ("variance", "{:.6g}"),
    "explained_variance_ratio": ("fraction", "{:.6f}"),
    "cumulative_ratio": ("cumulative", "{:.6f}"),
    "solver_error": ("solver error", "{:.0e}"),
    "period": ("period", "{:.4g}"),
    "damping_time": ("damping", "{:.4g}"),
}


def model(pca: PCA, path: str | None, as_json: bool, scores: str | None = None, **more: Any) -> None:
    """Print what a model was fitted to, how, and the variance of its modes. `more` is added to JSON."""
    variances = spectrum(pca)
    sizes = {
        **{name: redact(place) for name, place in {"model": path, "scores": scores}.items() if place},
        "n_samples": pca.n_samples_seen_,
        "n_features": pca.n_features_in_,
        "n_components": pca.n_components_,
    }
    if analysed := _analysed(pca, as_json):
        sizes["analysed"] = analysed
    report = asdict(pca.report_)
    options = {name: _jsonable(value) for name, value in pca.get_params().items()}
    columns = {str(name): item.values.tolist() for name, item in variances.items()}
    if "period" in variances:
        report["time_units"] = variances["period"].attrs.get("units", "")
    if as_json:
        print_json({**sizes, **report, "options": options, **columns, **more})
        return
    defaults = type(pca)().get_params()
    chosen = {name: value for name, value in options.items() if value != defaults[name]}
    chosen = {name: str(value) for name, value in chosen.items() if name not in ("n_components", "progress")}
    # A model of published EOFs knows nothing of the samples.
    sizes = {name: value for name, value in sizes.items() if value == value}
    fields(sizes | chosen | {name: value for name, value in report.items() if value})
    _mode_table(columns, _MAX_TABLE_MODES)


def spectrum(pca: PCA) -> xr.Dataset:
    """The model's `spectrum`, after the standard deviation of each mode."""
    if isinstance(pca, sp.MCA | sp.CCA):
        raise InputError(f"{type(pca).__name__} has two fields: use streampca coupled info")
    table = pca.spectrum()
    if "period" in table:  # one more column would not fit a terminal
        return table
    deviations = table["explained_variance"].drop_attrs() ** 0.5
    return table.assign(standard_deviation=deviations)[["standard_deviation", *table]]


def modes(pca: PCA) -> None:
    """Print the variance of all of a model's modes."""
    _mode_table({str(name): item.values.tolist() for name, item in spectrum(pca).items()}, None)


def by_mode(title: str, table: pd.DataFrame, number: str, caption: str = "") -> None:
    """Print a table that has a column for each mode, in as many parts as the terminal's width needs.

    `number` is the format of the values.
    """
    from rich import box
    from rich.cells import cell_len
    from rich.table import Table

    console, names = _console(), [_printable(name or "") for name in table.index.names]
    labels = [[_printable(label) for label in row] for row in table.index.to_frame().to_numpy(object)]
    cells = [["" if isnan(value) else format(value, number) for value in row] for row in table.to_numpy()]
    headings = [f"mode {mode}" for mode in table.columns]
    taken = sum(3 + max(map(cell_len, column)) for column in zip(names, *labels, strict=True))
    width = 3 + max(len(cell) for row in (headings, *cells) for cell in row)
    step = max(1, (console.width - taken - 1) // width)
    console.print(title, style="bold")
    for start in range(0, len(headings), step):
        part = Table(box=box.SIMPLE_HEAD)
        for name in names:
            part.add_column(name, overflow="fold")
        for heading in headings[start : start + step]:
            part.add_column(heading, justify="right", no_wrap=True)
        for label, row in zip(labels, cells, strict=True):
            part.add_row(*label, *row[start : start + step])
        console.print(part)
    if caption:
        console.print(f"{caption}\n", style="italic")


def _analysed(pca: PCA, in_full: bool) -> list[str] | str:
    """The names of the columns or variables that a model was fitted to, if they have any."""
    from streampca.readers.source import format_names

    names = pca._fitted.inputs.layout.analysed_names()
    return names if in_full else format_names(names) if names else ""


def plan(planned: Plan, as_json: bool) -> None:
    """Print the solver and the resources that a fit would take."""
    from rich.filesize import decimal

    values = {name: getattr(planned, name) for name in ("solver", "precision", "passes", "memory", "scratch")}
    if as_json:
        print_json(values)
    else:
        fields(values | {"memory": decimal(planned.memory), "scratch": decimal(planned.scratch)})


def fields(values: Mapping[str, Any]) -> None:
    """Print names and values in two columns."""
    from rich.table import Table

    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for name, value in values.items():
        table.add_row(_heading(name), _text(value))
    _console().print(table)


def written(path: str, as_json: bool) -> None:
    """Say that an output was written."""
    if as_json:
        print_json({"output": redact(path)})
    else:
        click.echo(f"Wrote {redact(path)}")


def appended(path: str, done: Appended, as_json: bool) -> None:
    """Say how many samples were added to an output, and how many wait."""
    if as_json:
        print_json({"output": redact(path), "added_samples": done.added, "waiting_samples": done.waiting})
        return
    text = f"No new samples for {redact(path)}"
    if done.added:
        text = f"Added {done.added:,} sample{'s' * (done.added != 1)} to {redact(path)}, up to {done.last}"
    click.echo(text + (f"; {done.waiting:,} wait{'s' * (done.waiting == 1)}" if done.waiting else ""))


def print_json(values: Mapping[str, Any]) -> None:
    """Print values as JSON, with null for NaN and infinity, which it lacks."""
    click.echo(json.dumps(_jsonable(values, finite=True), indent=2))


def _mode_table(columns: Mapping[str, list[float]], limit: int | None) -> None:
    from rich import box
    from rich.table import Table

    # A model of published EOFs knows nothing of the total variance or a solver.
    count = len(columns["explained_variance"])
    columns = {name: values for name, values in columns.items() if not all(map(isnan, values))}
    table = Table(box=box.SIMPLE_HEAD)
    for heading in ("mode", *(_COLUMNS[name][0] for name in columns)):
        table.add_column(heading, justify="right", overflow="fold")
    for index in range(min(count, limit or count)):
        table.add_row(
            str(index + 1), *(_COLUMNS[name][1].format(values[index]) for name, values in columns.items())
        )
    if limit and count > limit:
        table.caption = f"The first {limit} of {count} modes; --json lists all."
    _console().print(table)


def _console() -> Console:
    from rich.console import Console

    # Paths and labels are the user's text: "[red]" and ":star:" must print as they are.
    return Console(markup=False, emoji=False, highlight=False)


def _printable(label: object) -> str:
    """A label on one line, with no character that a terminal would take for a command."""
    from streampca.layout.labels import format_label

    return "".join(letter if letter.isprintable() else " " for letter in format_label(label))


def _heading(name: str) -> str:
    return name.removeprefix("n_").replace("_", " ")


def _text(value: object) -> str:
    if isinstance(value, Mapping):
        return "\n".join(f"{_heading(name)}: {_text(item)}" for name, item in value.items())
    if isinstance(value, list | tuple):
        return "\n".join(map(_text, value))
    return f"{value:,.12g}" if type(value) in (int, float) else str(value)


def _jsonable(value: Any, finite: bool = False) -> Any:
    """Convert a value to types that JSON has. An array, such as weights, becomes the word "array"."""
    if hasattr(value, "ndim"):
        value = "array" if value.ndim else value.item()
    if isinstance(value, slice):  # as `--sel` takes it
        return ":".join("" if end is None else str(end) for end in (value.start, value.stop))
    if isinstance(value, list | tuple):
        return [_jsonable(item, finite) for item in value]
    if isinstance(value, Mapping):
        return {str(name): _jsonable(item, finite) for name, item in value.items()}
    if finite and isinstance(value, float) and not isfinite(value):
        return None
    return value if value is None or isinstance(value, str | int | float) else str(value)
