"""`streampca transform` and `streampca reconstruct`."""

from typing import Any

import click

from streampca.cli import files, options, show


@click.command()
@options.model
@options.inputs
@options.output("The scores to write: .zarr, .nc, .parquet, .csv or .tsv.")
@options.reader
@options.storage
@options.resources
@options.as_json
def transform(
    model: str, inputs: tuple[str, ...], out: str, overwrite: bool, as_json: bool, **settings: Any
) -> None:
    """Project data onto a model's modes.

    Each INPUT is a file, a Zarr store, a folder, a quoted glob or a URL.
    """
    reader, storage_options = options.take_reader(settings), settings.pop("storage_options")
    files.check_output(out, overwrite, [model], storage_options)
    pca = files.load(model, storage_options, **settings)
    data = files.data_for(pca, inputs, reader, storage_options)
    pca.transform(data, out=out, overwrite=overwrite, storage_options=storage_options)
    show.written(files.shown(out, storage_options), as_json)


@click.command()
@options.model
@click.argument("scores")
@options.output("The data to write: .zarr, .nc, .parquet, .csv or .tsv.")
@options.storage
@options.resources
@options.as_json
def reconstruct(
    model: str,
    scores: str,
    out: str,
    overwrite: bool,
    storage_options: dict[str, Any] | None,
    as_json: bool,
    **resources: Any,
) -> None:
    """Turn scores back into data, in its own units."""
    files.check_output(out, overwrite, [model, scores], storage_options)
    pca = files.load(model, storage_options, **resources)
    files.require(pca, "inverse_transform", "reconstruct")
    pca.inverse_transform(scores, out=out, overwrite=overwrite, storage_options=storage_options)
    show.written(files.shown(out, storage_options), as_json)
