"""`streampca update`, `refine` and `merge`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import click

import streampca as sp
from streampca.cli import files, options, show


@click.command()
@options.model
@options.inputs
@click.option(
    "--lag",
    type=options.number_or_word,
    metavar="SPAN",
    help="Leave the newest samples for later: a count, or such as 90D.",
)
@click.option(
    "--revised",
    type=click.Choice(["raise", "keep"]),
    default="raise",
    help="For samples that differ from those absorbed: refuse, or keep the model's. [default: raise]",
)
@click.option(
    "--refine-above",
    type=float,
    default=1e-3,
    help="Read everything again when the solver error passes this. [default: 0.001]",
)
@options.reader
@options.storage
@options.executor
@options.as_json
def update(model: str, inputs: tuple[str, ...], as_json: bool, **settings: Any) -> None:
    """Add to a model the samples that it has not seen.

    The model is replaced atomically. A second update of the same model waits for the first.
    """
    how = {name: settings.pop(name) for name in ("lag", "revised", "refine_above")}
    _change(model, inputs, as_json, settings, lambda pca: partial(pca.update, **how))


@click.command()
@options.model
@options.inputs
@options.reader
@options.storage
@options.executor
@options.as_json
def refine(model: str, inputs: tuple[str, ...], as_json: bool, **settings: Any) -> None:
    """Read a model's samples again, to make its modes exact.

    The inputs must hold all those samples. The model is replaced atomically.
    """
    _change(model, inputs, as_json, settings, lambda pca: pca.refine)


def _change(
    model: str, inputs: tuple[str, ...], as_json: bool, settings: dict[str, Any], method: Callable[[Any], Any]
) -> None:
    """Call `method(pca)` with the data, holding the model's lock from loading to saving."""
    from streampca.models.locking import locked
    from streampca.writers.target import Target, remove_leftovers

    reader, storage_options = options.take_reader(settings), settings.pop("storage_options")
    target = Target.of(model, storage_options)
    with locked(target, lambda: click.echo(f"Waiting for another update of {target.shown}", err=True)):
        pca = sp.load(model, storage_options=storage_options)
        remove_leftovers(target)  # only now: were the model absent, one of them might be it
        if not isinstance(pca, sp.PCA):
            raise sp.InputError(f"a {type(pca).__name__} cannot be updated: fit it again on all the data")
        before, own = _contents(pca), {name: getattr(pca, name) for name in settings}
        pca.set_params(**{"progress": None, **options.given(settings)})
        data = files.data_for(pca, inputs, reader, storage_options, adding=True)
        try:
            method(pca)(data, storage_options=storage_options)
        except sp.InputError as error:
            error.args = (str(error).replace("revised='keep'", "--revised keep").replace("`lag`", "--lag"),)
            raise
        if _contents(pca) != before:
            pca.set_params(**own).save(model, storage_options=storage_options)
    show.model(pca, model, as_json)


def _contents(pca: Any) -> Any:
    """Objects that are replaced whenever a model has something new to save."""
    return pca._state and (pca._state.stream, pca._state.manifest)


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
