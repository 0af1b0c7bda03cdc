"""`streampca update` and `streampca merge`."""

from typing import Any

import click

import streampca as sp
from streampca.cli import files, options, show


@click.command()
@options.model
@options.inputs
@options.reader
@options.storage
@options.resources
@options.as_json
def update(model: str, inputs: tuple[str, ...], as_json: bool, **settings: Any) -> None:
    """Add to a model the samples that it has not seen.

    The model is replaced atomically. A second update of the same model waits for the first.
    """
    from streampca.models.locking import locked
    from streampca.writers.staging import remove_leftovers
    from streampca.writers.target import Target

    reader, storage_options = options.take_reader(settings), settings.pop("storage_options")
    target = Target.of(model, storage_options)
    with locked(target, lambda: click.echo(f"Waiting for another update of {target.shown}", err=True)):
        pca = sp.load(model, storage_options=storage_options)
        remove_leftovers(target)  # only now: were the model absent, one of them might be it
        if not isinstance(pca, sp.PCA):
            raise sp.InputError(f"a {type(pca).__name__} cannot be updated: fit it again on all the data")
        before, own = pca._record, {name: getattr(pca, name) for name in settings}
        pca.set_params(**{"progress": None, **options.given(settings)})
        pca.update(
            files.data_for(pca, inputs, reader, storage_options, adding=True), storage_options=storage_options
        )
        if pca._record is not before:
            pca.spectrum()  # solved within this run's resources, which the model must not keep
            pca.set_params(**own).save(model, storage_options=storage_options)
    show.model(pca, model, as_json)


@click.command()
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
@options.output("The model to write: NetCDF, or Zarr if it ends in .zarr.")
@options.state
@options.storage
@options.as_json
def merge(
    models: tuple[str, ...],
    out: str,
    overwrite: bool,
    state: bool,
    storage_options: dict[str, Any] | None,
    as_json: bool,
) -> None:
    """Combine models that were fitted to different samples."""
    files.check_model_output(out, overwrite, models, storage_options)
    pca = sp.merge([sp.load(model, storage_options=storage_options) for model in models])
    pca.save(out, state=state, storage_options=storage_options)
    show.model(pca, out, as_json)
