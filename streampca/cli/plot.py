"""The command that draws a model or a regression map."""

from __future__ import annotations

from pathlib import PurePath
from typing import Any

import click

import streampca as sp
from streampca.cli import options, show
from streampca.cli.apply import load_model, scoring_options

_PICTURE_FORMATS = ("png", "pdf", "svg")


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
    type=click.Choice(["covariance", "correlation", "components", "slope"]),
    help="What the patterns show. [default: covariance if the data has units, else components; "
    "slope for a regression]",
)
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

    MODEL may also be a file that `streampca regress` wrote, which is drawn as a stippled map.
    """
    from streampca.writers.target import Target, stage

    target = Target.of(out, storage_options)
    if (file_format := PurePath(target.display_name).suffix.lower()[1:]) not in _PICTURE_FORMATS:
        raise sp.InputError(f"cannot tell the format of {target.display_name}: end it in .png, .pdf or .svg")
    target.check_not_input([model, *inputs])
    target.check_replaceable(overwrite, as_store=False)
    style = options.given({"kind": kind, "projection": projection, "coastlines": coastlines})
    variable = reader["variables"]
    with stage(target) as temporary:
        subject = _load(model, storage_options, memory, progress)
        if isinstance(variable, list) and not inputs:
            raise sp.InputError("--var chooses one variable to draw: give it once")
        if not hasattr(type(subject), "transform"):
            if inputs:
                raise sp.InputError("a regression has no scores to draw: leave out INPUT")
            figure = sp.plot.regression(subject, mode, variable=variable, stipple=stipple, **style)
        elif mode is None:
            if variable is not None and not inputs:
                raise sp.InputError(
                    "--var chooses the variable of one pattern: add --mode N, or leave it out"
                )
            scores = None
            if inputs:
                data = options.open_inputs(subject, inputs, reader, storage_options)
                scores = subject.transform(data, storage_options=storage_options)
            figure = sp.plot.summary(subject, scores, **style)
        elif inputs:
            raise sp.InputError("--mode draws a pattern without scores: leave out either it or INPUT")
        elif variable is None:
            figure = sp.plot.components(subject, [mode], **style)
        else:
            figure = sp.plot.component(subject, mode, variable=variable, **style)
        figure.savefig(temporary, format=file_format, dpi=dpi)
    show.written(target.display_name, as_json)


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
