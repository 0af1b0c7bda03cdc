"""`streampca plot`."""

from pathlib import PurePath
from typing import Any

import click

import streampca as sp
from streampca.cli import files, options, show

_PICTURES = ("png", "pdf", "svg")


@click.command()
@options.model
@click.argument("inputs", nargs=-1, metavar="[INPUT...]")
@options.output("The picture to write: .png, .pdf or .svg.")
@options.scored
@options.storage
@options.executor
@options.as_json
def plot(
    model: str, inputs: tuple[str, ...], out: str, overwrite: bool, as_json: bool, **settings: Any
) -> None:
    """Draw a model on one sheet: its patterns and scree plot, and the scores of any INPUT."""
    from streampca.writers.target import Target, stage

    reader, storage_options = options.take_reader(settings, "variables"), settings.pop("storage_options")
    target = Target.of(out, storage_options)
    if (kind := PurePath(target.shown).suffix.lower()[1:]) not in _PICTURES:
        raise sp.InputError(f"cannot tell the format of {target.shown}: end it in .png, .pdf or .svg")
    target.check_apart_from([model, *inputs])
    target.check_replaceable(overwrite, as_store=False)
    with stage(target) as temporary:
        pca = files.load(model, storage_options, **settings)
        files.require(pca, "derivation_", "be plotted")
        scores = None
        if inputs:
            data = files.data_for(pca, inputs, reader, storage_options)
            scores = pca.transform(data, storage_options=storage_options)
        sp.plot.summary(pca, scores).savefig(temporary, format=kind, dpi=200)
    show.written(target.shown, as_json)
