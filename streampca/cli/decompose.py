"""`streampca decompose`."""

from typing import Any

import click

import streampca as sp
from streampca.cli import files, options, show


@click.command()
@options.model
@options.inputs
@options.output("The two parts to write: .zarr, .nc, .parquet, .csv or .tsv.")
@options.reader
@options.storage
@options.resources
@options.as_json
def decompose(
    model: str, inputs: tuple[str, ...], out: str, overwrite: bool, as_json: bool, **settings: Any
) -> None:
    """Split data into a low-rank part and sparse errors.

    MODEL comes from `streampca fit --method robust`.
    """
    reader, storage_options = options.take_reader(settings), settings.pop("storage_options")
    files.check_output(out, overwrite, [model], storage_options)
    pca: Any = files.load(model, storage_options, **settings)
    if not isinstance(pca, sp.RobustPCA):
        raise sp.InputError(f"a {type(pca).__name__} cannot decompose: fit a model with --method robust")
    data = files.data_for(pca, inputs, reader, storage_options)  # type: ignore[arg-type]
    pca.decompose(data, out=out, overwrite=overwrite, storage_options=storage_options)
    show.written(files.shown(out, storage_options), as_json)
