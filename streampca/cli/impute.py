"""`streampca impute`."""

from typing import Any

import click

from streampca.cli import files, options, show


@click.command()
@options.model
@options.inputs
@options.output("The filled data to write: .zarr, .nc, .parquet, .csv or .tsv.")
@click.option("--std", is_flag=True, help="Add each value's standard deviation, as NAME_std.")
@options.reader
@options.storage
@options.resources
@options.as_json
def impute(
    model: str, inputs: tuple[str, ...], out: str, overwrite: bool, std: bool, as_json: bool, **settings: Any
) -> None:
    """Fill the gaps in data.

    MODEL comes from `streampca fit --method probabilistic`.
    """
    reader, storage_options = options.take_reader(settings), settings.pop("storage_options")
    files.check_output(out, overwrite, [model], storage_options)
    pca: Any = files.load(model, storage_options, **settings)
    files.require(pca, "impute", "fill gaps", "probabilistic")
    data = files.data_for(pca, inputs, reader, storage_options)
    pca.impute(data, return_std=std, out=out, overwrite=overwrite, storage_options=storage_options)
    show.written(files.shown(out, storage_options), as_json)
