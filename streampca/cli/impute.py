"""`streampca impute`."""

from typing import Any

import click

from streampca.cli import files, options, show


@click.command()
@options.model
@options.inputs
@options.output("The filled data to write: .zarr, .nc, .parquet, .csv or .tsv.")
@click.option("--std", is_flag=True, help="Add each value's standard deviation, as NAME_std.")
@options.scored
@options.storage
@options.executor
@options.as_json
def impute(
    model: str, inputs: tuple[str, ...], out: str, overwrite: bool, std: bool, as_json: bool, **settings: Any
) -> None:
    """Fill the gaps in data.

    MODEL comes from `streampca fit --method probabilistic`.
    """
    needs = "impute", "fill gaps", "probabilistic"
    pca, data, output = files.model_and_data(model, inputs, out, overwrite, settings, *needs)
    pca.impute(data, return_std=std, **output)
    show.written(out, as_json)
