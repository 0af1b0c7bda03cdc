"""`streampca transform` and `streampca reconstruct`."""

from typing import Any

import click

from streampca.cli import files, options, show


@click.command()
@options.model
@options.inputs
@options.output("The scores to write: .zarr, .nc, .parquet, .csv or .tsv.")
@options.scored
@options.storage
@options.executor
@options.as_json
def transform(
    model: str, inputs: tuple[str, ...], out: str, overwrite: bool, as_json: bool, **settings: Any
) -> None:
    """Project data onto a model's modes.

    Each INPUT is a file, a Zarr store, a folder, a quoted glob or a URL.
    """
    pca, data, output = files.model_and_data(model, inputs, out, overwrite, settings)
    pca.transform(data, **output)
    show.written(out, as_json)


@click.command()
@options.model
@click.argument("scores")
@options.output("The data to write: .zarr, .nc, .parquet, .csv or .tsv.")
@options.storage
@options.executor
@options.as_json
def reconstruct(
    model: str,
    scores: str,
    out: str,
    overwrite: bool,
    storage_options: dict[str, Any] | None,
    as_json: bool,
    **executor: Any,
) -> None:
    """Turn scores back into data, in its own units."""
    files.check_output(out, overwrite, [model, scores], storage_options)
    pca = files.load(model, storage_options, **executor)
    files.require(pca, "inverse_transform", "reconstruct")
    pca.inverse_transform(scores, out=out, overwrite=overwrite, storage_options=storage_options)
    show.written(out, as_json)
