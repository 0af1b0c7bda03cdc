"""`streampca decompose`."""

from typing import Any

import click

from streampca.cli import files, options, show


@click.command()
@options.model
@options.inputs
@options.output("The two parts to write: .zarr, .nc, .parquet, .csv or .tsv.")
@options.scored
@options.storage
@options.executor
@options.as_json
def decompose(
    model: str, inputs: tuple[str, ...], out: str, overwrite: bool, as_json: bool, **settings: Any
) -> None:
    """Split data into a low-rank part and sparse errors.

    MODEL comes from `streampca fit --method robust`.
    """
    needs = "decompose", "decompose", "robust"
    pca, data, output = files.model_and_data(model, inputs, out, overwrite, settings, *needs)
    pca.decompose(data, **output)
    show.written(out, as_json)
