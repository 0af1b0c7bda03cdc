"""The command that draws a model."""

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
@scoring_options
def plot(
    model: str,
    inputs: tuple[str, ...],
    out: str,
    overwrite: bool,
    storage_options: dict[str, Any] | None,
    memory: float | str | None,
    progress: bool | None,
    as_json: bool,
    **reader: Any,
) -> None:
    """Draw a model on one sheet: its patterns and scree plot, and the scores of any INPUT."""
    from streampca.writers.target import Target, stage

    target = Target.of(out, storage_options)
    if (file_format := PurePath(target.display_name).suffix.lower()[1:]) not in _PICTURE_FORMATS:
        raise sp.InputError(f"cannot tell the format of {target.display_name}: end it in .png, .pdf or .svg")
    target.check_not_input([model, *inputs])
    target.check_replaceable(overwrite, as_store=False)
    with stage(target) as temporary:
        pca = load_model(model, "derivation_", storage_options, memory, progress)
        scores = None
        if inputs:
            data = options.open_inputs(pca, inputs, reader, storage_options)
            scores = pca.transform(data, storage_options=storage_options)
        sp.plot.summary(pca, scores).savefig(temporary, format=file_format, dpi=200)
    show.written(target.display_name, as_json)
