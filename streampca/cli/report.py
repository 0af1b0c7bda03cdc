"""The commands that print or write a model's tables: variances, loadings, contributions and cos2."""

from __future__ import annotations

from collections.abc import Iterator
from math import ceil, floor, log10, prod
from typing import TYPE_CHECKING, Any

import click

import streampca as sp
from streampca.cli import options, show
from streampca.cli.apply import load_model, missing_option, scoring_options
from streampca.locations import redact

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

_MAX_ROWS, _MAX_MODES, _MAX_JSON_VALUES = 200, 20, 1_000_000
_REPORT_ROWS, _REPORT_SAMPLES, _REPORT_MODES = 50, 10, 5
# Each table's title, and the format of its numbers.
_TABLES = {
    "components": ("Components (eigenvectors)", "z.4f"),
    "amplitude": ("Amplitudes of the components", ".4f"),
    "phase": ("Phases of the components (radians)", "z.4f"),
    "correlation": ("Loadings (correlations with the scores)", "z.4f"),
    "covariance": ("Loadings (covariances with scores of unit variance)", "z#.5g"),
    "contributions": ("Contributions of the features (%)", ".2f"),
    "cos2": ("Squared cosines (cos2) of the features", ".4f"),
    "scores": ("Scores", ""),
    "sample_contributions": ("Contributions of the samples (%)", ".2f"),
    "sample_cos2": ("Squared cosines (cos2) of the samples", ".4f"),
}

_output = options.output(f"The table to write: {options.FORMATS}. [default: print it]", required=False)
_any_inputs = click.argument("inputs", nargs=-1, metavar="[INPUT...]")


@click.command()
@options.model
@_output
@options.storage
@options.as_json
def spectrum(
    model: str, out: str | None, overwrite: bool, storage_options: dict[str, Any] | None, as_json: bool
) -> None:
    """Print or write each mode's standard deviation, variance and share."""
    options.check_output(out, overwrite, [model], storage_options)
    pca: Any = sp.load(model, storage_options=storage_options)
    table = show.spectrum(pca)
    if out is not None:
        _write(table, out, overwrite, model, storage_options, as_json)
    elif as_json:
        show.print_json({str(name): column.values.tolist() for name, column in table.items()})
    else:
        show.modes(pca)


@click.command()
@options.model
@click.option(
    "--kind",
    type=click.Choice(["correlation", "covariance", "components", "amplitude", "phase"]),
    default="correlation",
    help="covariance is in the data's units, for one standard deviation of the score. components are the "
    "eigenvectors, and if complex have an amplitude and a phase. [default: correlation]",
)
@_output
@options.storage
@options.as_json
def loadings(
    model: str,
    kind: str,
    out: str | None,
    overwrite: bool,
    storage_options: dict[str, Any] | None,
    as_json: bool,
) -> None:
    """Print or write how strongly each feature goes with each mode's scores."""
    options.check_output(out, overwrite, [model], storage_options)
    if kind in ("components", "amplitude", "phase"):
        from streampca.readers.complex_parts import split_parts

        values = split_parts(getattr(load_model(model, kind, storage_options), kind)())
    else:
        values = load_model(model, "loadings", storage_options).loadings(kind)
    if out is None:
        _print(kind, values, as_json)
    else:
        _write(values, out, overwrite, model, storage_options, as_json)


@click.command()
@options.model
@_any_inputs
@_output
@missing_option
@scoring_options
def contributions(**settings: Any) -> None:
    """Print or write the per cent of each mode's variance that comes from each feature.

    With INPUT, that of each of its samples.
    """
    _shares("contributions", **settings)


@click.command()
@options.model
@_any_inputs
@_output
@missing_option
@scoring_options
def cos2(**settings: Any) -> None:
    """Print or write how well each mode represents each feature: the squared cosine.

    With INPUT, that of each of its samples.
    """
    _shares("cos2", **settings)


@click.command()
@options.model
@_any_inputs
@missing_option
@scoring_options
def report(
    model: str,
    inputs: tuple[str, ...],
    missing: str | None,
    storage_options: dict[str, Any] | None,
    memory: float | str | None,
    progress: bool | None,
    as_json: bool,
    **reader: Any,
) -> None:
    """Print a model's standard deviations, eigenvectors, loadings, contributions and cos2.

    With INPUT, the first samples' scores, contributions and cos2 follow.
    """
    pca = load_model(model, "loadings", storage_options, memory, progress)
    fitted = not pca._fitted.given  # published EOFs come with no variances of the features
    tables = {"components": pca.components(), "contributions": pca.contributions()}
    if fitted:
        tables |= {"correlation": pca.loadings(), "cos2": pca.cos2()}
    if inputs:
        data = options.open_inputs(pca, inputs, reader, storage_options)
        data = pca._fitted.inputs.read_checked(data, storage_options, adding=False)  # once for all three
        tables["scores"] = pca.transform(data, missing=missing)
        if not pca.derivation_.endswith("rotation"):
            tables["sample_cos2"] = pca.cos2(data, missing=missing)
            if fitted:
                tables["sample_contributions"] = pca.contributions(data, missing=missing)
    tables = {name: tables[name] for name in _TABLES if name in tables}
    if as_json:
        show.model(pca, model, True, tables={name: _as_json(values) for name, values in tables.items()})
        return
    show.model(pca, model, False)
    for name, values in tables.items():
        rows = _REPORT_SAMPLES if name.startswith(("scores", "sample")) else _REPORT_ROWS
        _print_head(name, values, rows, _REPORT_MODES, "")


def _shares(
    name: str,
    *,
    model: str,
    inputs: tuple[str, ...],
    out: str | None,
    overwrite: bool,
    missing: str | None,
    storage_options: dict[str, Any] | None,
    memory: float | str | None,
    progress: bool | None,
    as_json: bool,
    **reader: Any,
) -> None:
    """Print or write what the model's method of this name gives."""
    options.check_output(out, overwrite, [model], storage_options)
    pca = load_model(model, name, storage_options, memory, progress)
    method = getattr(pca, name)
    if inputs:
        data = options.open_inputs(pca, inputs, reader, storage_options)
        values = method(data, missing=missing, out=out, overwrite=overwrite, storage_options=storage_options)
        if out is None:
            _print(f"sample_{name}", values, as_json)
        else:
            show.written(out, as_json)
    elif out is None:
        _print(name, method(), as_json)
    else:
        _write(method(), out, overwrite, model, storage_options, as_json)


def _write(
    values: xr.DataArray | xr.Dataset,
    out: str,
    overwrite: bool,
    model: str,
    storage_options: dict[str, Any] | None,
    as_json: bool,
) -> None:
    from streampca.models.storage import TABLE_SUFFIXES
    from streampca.writers import write

    # A table has a row for each feature, and a column for each mode.
    if redact(out).lower().endswith(TABLE_SUFFIXES):
        values = values.transpose(..., "mode")
    write(values, out, overwrite=overwrite, inputs=[model], storage_options=storage_options)
    show.written(out, as_json)


def _print(name: str, values: xr.DataArray | xr.Dataset, as_json: bool) -> None:
    if as_json:
        show.print_json(_as_json(values))
    else:
        _print_head(name, values, _MAX_ROWS, _MAX_MODES, "; -o writes all")


def _print_head(name: str, values: xr.DataArray | xr.Dataset, rows: int, modes: int, advice: str) -> None:
    """Print the first rows and modes of each variable."""
    title, number = _TABLES[name]
    for variable, field in _fields(values):
        table = _head(field.isel(mode=slice(modes)), rows)
        whole = {"rows": prod(field.shape[:-1]), "modes": field.shape[-1]}
        cut = [
            f"{shown} of {size:,} {noun}"
            for shown, (noun, size) in zip(table.shape, whole.items(), strict=True)
            if shown < size
        ]
        caption = f"The first {' and '.join(cut)}{advice}." if cut else ""
        show.by_mode(
            f"{title}: {variable}" if variable else title, table, number or _fixed_point(table), caption
        )


def _fixed_point(table: pd.DataFrame) -> str:
    """The format that gives the largest value five digits."""
    largest = table.abs().max().max()
    return f"z.{max(0, 4 - floor(log10(largest))) if largest > 0 else 0}f"


def _as_json(values: xr.DataArray | xr.Dataset) -> dict[str, Any]:
    """A list for each column of the table, or of each variable's table."""
    tables: dict[str, dict[Any, Any]] = {}
    for variable, field in _fields(values):
        if field.size > _MAX_JSON_VALUES:
            raise sp.InputError(
                f"a table of {field.size:,} values is too large to print: write it with -o, by the command "
                "loadings, contributions, cos2 or transform"
            )
        table = _head(field, field.size)
        tables[variable] = table.add_prefix("mode_").reset_index(allow_duplicates=True).to_dict("list")
    return tables.get("", tables)


def _fields(values: xr.DataArray | xr.Dataset) -> Iterator[tuple[str, xr.DataArray]]:
    """Each variable with its modes last, and its name if there are several."""
    import xarray as xr

    for name, field in values.items() if isinstance(values, xr.Dataset) else [("", values)]:
        yield str(name), field.transpose(..., "mode")


def _head(field: xr.DataArray, rows: int) -> pd.DataFrame:
    """Compute only the first rows, as a table that their labels index."""
    import pandas as pd

    from streampca.layout.labels import Coordinate, labels_along

    dims = field.dims[:-1]
    lengths = {dim: ceil(rows / (prod(field.shape[axis + 1 : -1]) or 1)) for axis, dim in enumerate(dims)}
    field = field.isel({dim: slice(length) for dim, length in lengths.items()}).compute()
    sizes = {str(dim): field.sizes[dim] for dim in dims}
    along = {dim: Coordinate.of(field[dim].variable) for dim in sizes} | labels_along(field.coords, sizes)
    labels = {
        name: pd.Index(label.broadcast_flat(sizes), tupleize_cols=False)
        for name, label in along.items()
        if label.dims and not label.levels
    }
    # As text, dates have no time of day if all are at midnight.
    labels = {name: own.astype(str) if own.dtype.kind in "Mm" else own for name, own in labels.items()}
    index = pd.MultiIndex.from_arrays(list(labels.values()), names=list(labels)) if labels else None
    return pd.DataFrame(field.values.reshape(-1, field.shape[-1]), index, field["mode"].values)[:rows]
