"""The command that draws a model or a regression map."""

from __future__ import annotations

from pathlib import PurePath
from typing import Any

import click

import streampca as sp
from streampca.cli import options, show
from streampca.cli.apply import load_model, scoring_options
from streampca.cli.derive import mode_numbers

_PICTURE_FORMATS = ("png", "pdf", "svg")
_CHARTS = {"biplot": "biplot", "scores": "score_scatter", "circle": "correlation_circle", "scree": "scree"}
_OF_SAMPLES = ("biplot", "scores")


@click.command()
@options.model
@click.argument("inputs", nargs=-1, metavar="[INPUT...]")
@options.output("The picture to write: .png, .pdf or .svg.")
@click.option(
    "--mode",
    type=options.number_or_word,
    metavar="N",
    help="Draw this mode's pattern alone. --var chooses its variable.",
)
@click.option(
    "--kind",
    type=click.Choice(["covariance", "correlation", "components", "amplitude", "phase", "slope", *_CHARTS]),
    help="What the patterns show, or one chart to draw alone. [default: covariance if the data has units, "
    "else components; slope for a regression]",
)
@click.option(
    "--modes",
    metavar="N,N",
    multiple=True,
    callback=mode_numbers,
    help="The two modes of --kind biplot, scores or circle. [default: 1,2]",
)
@click.option("--color", metavar="COLUMN", help="Colour the samples by this column of INPUT.")
@click.option(
    "--label",
    "--labels",
    "labels",
    metavar="COLUMN",
    help="Name the samples by this column of INPUT. [default: up to 60 by their own names]",
)
@click.option("--no-labels", is_flag=True, help="Name no samples.")
@click.option(
    "--projection",
    metavar="NAME[:LON]",
    help="auto, plate-carree, robinson, mollweide, equal-earth, mercator, orthographic, lambert-conformal, "
    "north-polar-stereo or south-polar-stereo, and any central longitude. Needs the maps extra.",
)
@click.option(
    "--coastlines", is_flag=True, help="Draw coastlines, which cartopy downloads once. Needs the maps extra."
)
@click.option(
    "--stipple/--no-stipple", default=True, help="Dot a regression where it is significant. [default: yes]"
)
@click.option(
    "--dpi", type=click.IntRange(10, 1200), default=200, show_default=True, metavar="N", help="Dots per inch."
)
@scoring_options
def plot(
    model: str,
    inputs: tuple[str, ...],
    out: str,
    overwrite: bool,
    mode: Any,
    kind: str | None,
    modes: list[int] | None,
    color: str | None,
    labels: str | None,
    no_labels: bool,
    projection: str | None,
    coastlines: bool,
    stipple: bool,
    dpi: int,
    storage_options: dict[str, Any] | None,
    memory: float | str | None,
    progress: bool | None,
    as_json: bool,
    **reader: Any,
) -> None:
    """Draw a model on one sheet: its patterns and scree plot, and the scores of any INPUT.

    --kind biplot, scores, circle or scree draws that chart alone. The first two need INPUT.

    MODEL may also be a file that `streampca regress` wrote, which is drawn as a stippled map.
    """
    import xarray as xr

    from streampca.writers.target import stage

    columns = options.given({"color": color, "labels": labels})
    marks = {"labels": False} if no_labels else {}
    if labels is not None and no_labels:
        raise click.UsageError("Give --label or --no-labels, not both.")
    _check_chart(kind, modes, bool(inputs), bool(columns), mode is not None or bool(projection or coastlines))
    target, file_format = picture_target(out, overwrite, [model, *inputs], storage_options)
    style = options.given({"kind": kind, "projection": projection, "coastlines": coastlines})
    variable = reader["variables"]
    with stage(target) as temporary:
        subject = _load(model, storage_options, memory, progress)
        if isinstance(variable, list) and not inputs:
            raise sp.InputError("--var chooses one variable to draw: give it once")
        if isinstance(subject, xr.Dataset):
            if inputs:
                raise sp.InputError("a regression has no scores to draw: leave out INPUT")
            figure = sp.plot.regression(subject, mode, variable=variable, stipple=stipple, **style)
        elif kind in _CHARTS:
            arguments: dict[str, Any] = options.given({"modes": modes})
            if inputs:
                arguments |= marks | _scores_and_columns(subject, inputs, columns, reader, storage_options)
            figure = getattr(sp.plot, _CHARTS[kind])(subject, **arguments)
        elif mode is None:
            if variable is not None and not inputs:
                raise sp.InputError(
                    "--var chooses the variable of one pattern: add --mode N, or leave it out"
                )
            if inputs:
                style |= _scores_and_columns(subject, inputs, columns, reader, storage_options)
            figure = sp.plot.summary(subject, **style)
        elif inputs:
            raise sp.InputError("--mode draws a pattern without scores: leave out either it or INPUT")
        elif variable is None:
            figure = sp.plot.components(subject, [mode], **style)
        else:
            figure = sp.plot.component(subject, mode, variable=variable, **style)
        figure.savefig(temporary, format=file_format, dpi=dpi)
    show.written(target.display_name, as_json)


def picture_target(
    out: str, overwrite: bool, inputs: list[str], storage_options: dict[str, Any] | None
) -> tuple[Any, str]:
    """Check where a picture is to go. Return that target, and the picture's format."""
    from streampca.writers.target import Target

    target = Target.of(out, storage_options)
    if (file_format := PurePath(target.display_name).suffix.lower()[1:]) not in _PICTURE_FORMATS:
        raise sp.InputError(f"cannot tell the format of {target.display_name}: end it in .png, .pdf or .svg")
    target.check_not_input(inputs)
    target.check_replaceable(overwrite, as_store=False)
    return target, file_format


def _check_chart(
    kind: str | None, modes: list[int] | None, inputs: bool, columns: bool, pattern: bool
) -> None:
    """Refuse flags that the picture would not show."""
    if kind in _CHARTS and pattern:
        raise click.UsageError(
            f"--mode, --projection and --coastlines are for patterns: leave them out of --kind {kind}."
        )
    if kind in _OF_SAMPLES and not inputs:
        raise click.UsageError(f"--kind {kind} draws samples: give their file after MODEL.")
    if kind in _CHARTS and kind not in _OF_SAMPLES and (inputs or columns):
        raise click.UsageError(f"--kind {kind} draws no samples: leave out INPUT, --color and --label.")
    if columns and not inputs:
        raise click.UsageError("--color and --label are for samples: give their file after MODEL.")
    if modes and kind not in (*_OF_SAMPLES, "circle"):
        raise click.UsageError("--modes needs --kind biplot, scores or circle.")


def _scores_and_columns(
    pca: sp.PCA,
    inputs: tuple[str, ...],
    columns: dict[str, str],
    reader: dict[str, Any],
    storage_options: dict[str, Any] | None,
) -> dict[str, Any]:
    """The inputs' scores, and the column that each option names, as arguments of a plot."""
    data = options.open_inputs(pca, inputs, reader, storage_options)
    scores = pca.transform(data, storage_options=storage_options)
    return {"scores": scores} | {
        option: name if name in scores.coords else _read_column(pca, inputs, name, reader, storage_options)
        for option, name in columns.items()
    }


def _read_column(
    pca: sp.PCA,
    inputs: tuple[str, ...],
    name: str,
    reader: dict[str, Any],
    storage_options: dict[str, Any] | None,
) -> Any:
    """Load a column that the scores do not carry: of a table, of single cells' `obs`, or a variable."""
    from streampca.layout import label_samples
    from streampca.readers.cells import OBS

    if pca.get_params().get("average") is not None:
        raise sp.InputError(f"the model averages its samples, which {name!r} does not label: leave it out")
    schema, paths = pca._fitted.inputs, options.one_or_many(inputs)
    flags = {key: value for key, value in options.given(reader).items() if key != "variables"}
    schema = schema.reading(**flags)
    if schema.layout.sample_dims == (OBS,):
        cells = schema.read(paths, reader["variables"] or schema.variables, storage_options)
        if (column := cells.annotations.get((OBS, name))) is None:
            raise sp.InputError(f"`obs` has no column {name!r}: check its spelling")
        return label_samples(cells, column(), {}, name)
    source = schema.read(paths, [name], storage_options)
    if source.n_features != 1:
        raise sp.InputError(f"{name!r} has {source.n_features:,} values for each sample: name a column")
    array = source.fields[0].array
    return label_samples(source, array[(slice(None),) * array.ndim].reshape(source.sample_shape), {}, name)


def _load(
    path: str, storage_options: dict[str, Any] | None, memory: float | str | None, progress: bool | None
) -> Any:
    """Load a model, or else the Dataset of a regression."""
    from streampca.readers import read_attributes, read_stored

    try:
        return load_model(path, "transform", storage_options, memory, progress)
    except sp.InputError as error:
        # An error with a cause is damage, on which HDF5 may crash. `regress` gives its files an `alpha`.
        if error.__cause__ is not None or "alpha" not in read_attributes(path, storage_options):
            raise
    return read_stored(path, storage_options)
