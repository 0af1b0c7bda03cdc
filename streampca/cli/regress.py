"""The command that maps the regression of a field on an index."""

from __future__ import annotations

from typing import Any

import click

from streampca.cli import options, preprocessing, show


@click.command()
@options.inputs
@click.argument("index")
@options.output(f"The maps to write: {options.FORMATS}.")
@click.option(
    "--lag",
    type=options.number_or_word,
    default="0",
    metavar="STEPS|DURATION",
    help="How long the index leads the field: steps, or a duration such as 10D or 3months. [default: 0]",
)
@click.option("--alpha", default=0.05, show_default=True, help="The false discovery rate of each map.")
@click.option(
    "--index-var",
    "index_variables",
    metavar="NAME",
    multiple=True,
    callback=options.names,
    help="A column or variable of the index, such as mode_1. Repeatable. [default: all]",
)
@preprocessing.selection
@preprocessing.baseline
@options.reader
@options.storage
@options.executor
@options.as_json
def regress(
    inputs: tuple[str, ...], index: str, index_variables: Any, out: str, as_json: bool, **settings: Any
) -> None:
    """Map the regression and correlation of a field on an index, with their significance.

    Each INPUT is a file, a Zarr store, a folder, a quoted glob or a URL. INDEX holds one time series or
    several, such as the output of `streampca transform`, and is matched to the field by time.
    """
    from streampca.engine.progress import progress_job
    from streampca.models.regression.maps import regress_on
    from streampca.readers import read

    reader = options.given({name: settings.pop(name) for name in options.READER_OPTIONS})
    reader |= {name: settings[name] for name in ("variables", "dim", "storage_options")}
    with progress_job(settings["progress"], "regress"):
        source = read(options.one_or_many(inputs), **reader)
        regress_on(source, index, index_variables, out=out, **options.given(settings))
    show.written(out, as_json)
