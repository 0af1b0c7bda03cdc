"""`streampca update` and `streampca merge`."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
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
    reader, storage_options = options.take_reader(settings), settings.pop("storage_options")
    with _locked(model, storage_options):
        pca = files.load(model, storage_options, **settings)
        pca.update(files.data_for(pca, inputs, reader, storage_options), storage_options=storage_options)
        pca.save(model, storage_options=storage_options)
    show.model(pca, files.shown(model, storage_options), as_json)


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
    show.model(pca, files.shown(out, storage_options), as_json)


@contextmanager
def _locked(model: str, storage_options: dict[str, Any] | None) -> Iterator[None]:
    from filelock import FileLock, Timeout

    from streampca.writers.target import Target

    target = Target.of(model, storage_options)
    if target.remote is None:
        path = Path(f"{target.path}.lock")
        # A Zarr model is briefly absent while another update swaps it, but then the lock file is there.
        if not (target.exists() or path.exists()):
            raise sp.InputError(f"there is no model {target.shown}: make it with streampca fit")
    else:
        # Object stores have no locks, so this orders only the updates of one user on one machine.
        path = Path(
            click.get_app_dir("streampca"), f"{hashlib.sha256(target.shown.encode()).hexdigest()}.lock"
        )
    lock = FileLock(path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        click.echo(f"Waiting for another update of {target.shown}", err=True)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
