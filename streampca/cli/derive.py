"""The commands that derive a model from a saved one."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import click

import streampca as sp
from streampca.cli import options, show
from streampca.cli.apply import load_capable, scoring_options
from streampca.cli.fit import check_model_output, model_lock
from streampca.locations import redact


def mode_numbers(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> list[int] | None:
    """Parse the numbers of modes, joined by commas."""
    try:
        return [int(word) for text in texts for word in text.split(",")] or None
    except ValueError:
        raise click.BadParameter("give the numbers of modes, joined by commas, such as 1,3.") from None


def _point(ctx: click.Context, param: click.Parameter, text: str | None) -> dict[str, str] | str | None:
    """Parse a name, or NAME=VALUE pairs. Values stay text, as only the model knows which are numbers."""
    if text is None or "=" not in text:
        return text
    point: dict[str, str] = {}
    name = ""
    for part in text.split(","):
        if "=" in part:
            name, _, value = (word.strip() for word in part.partition("="))
            if not (name and value) or name in point:
                raise click.BadParameter("write NAME=VALUE once for each coordinate, as in lat=38,lon=-25.")
            point[name] = value
        elif name:  # a label may hold commas
            point[name] += f",{part}"
        else:
            return text
    return point


def _read_like(path: str, storage_options: dict[str, Any] | None) -> Any:
    """The model, or else the patterns, in a file."""
    from streampca.model_file.container import is_model
    from streampca.readers import read_attributes, read_stored

    if is_model(read_attributes(path, storage_options)):
        return sp.load(path, storage_options=storage_options)
    return read_stored(path, storage_options)


def _allow_replacing(pca: sp.PCA, path: str, storage_options: dict[str, Any] | None) -> None:
    """Let `save` replace another version of this model, such as the one that an earlier run wrote."""
    from streampca.models.storage import record_revision
    from streampca.readers import read_attributes
    from streampca.writers.target import Target

    target = Target.of(path, storage_options)
    if pca._state is not None and target.exists() and not target.is_empty():
        record_revision(pca._state, target, read_attributes(path, storage_options))


def _change_signs(pca: sp.PCA, change: Callable[[sp.PCA], sp.PCA]) -> sp.PCA:
    """Return the changed model, which takes over the state: a copy of that might not fit in memory."""
    changed = change(pca._copy_with(pca._fitted))
    if pca._state is None:
        return changed
    pca._state.keep_signs(changed._fitted)
    return pca


@click.command()
@options.model
@click.option(
    "--mode",
    metavar="N[,N...]",
    multiple=True,
    callback=mode_numbers,
    help="The modes to orient. [default: all, for --like]",
)
@click.option(
    "--positive",
    metavar="NAME=VALUE,...",
    callback=_point,
    help="Make the mode positive here: lat=38,lon=-25, with variable=NAME if need be, or a column's name.",
)
@click.option("--like", metavar="PATH", help="Take the signs of this model, or of the patterns in this file.")
@click.option("--flip", metavar="N[,N...]", multiple=True, callback=mode_numbers, help="Reverse these modes.")
@options.output(f"{options.MODEL_OUT} [default: replace MODEL]", required=False)
@options.storage
@options.as_json
def orient(
    model: str,
    mode: list[int] | None,
    positive: dict[str, str] | str | None,
    like: str | None,
    flip: list[int] | None,
    out: str | None,
    overwrite: bool,
    storage_options: dict[str, Any] | None,
    as_json: bool,
) -> None:
    """Choose the signs of a model's modes, which updates then keep.

    Without -o the model is replaced atomically, after any update of it that is running.
    """
    if sum(rule is not None for rule in (positive, like, flip)) != 1:
        raise click.UsageError("Give one of --positive, --like and --flip.")
    if flip and mode:
        raise click.UsageError("--flip names its modes itself: leave out --mode.")
    if out is not None:
        check_model_output(out, overwrite, [model] if like is None else [model, like], storage_options)
    with model_lock(model, storage_options) if out is None else nullcontext():
        pca = load_capable(model, "orient", storage_options)
        other = None if like is None else _read_like(like, storage_options)
        before = pca.eigensystem_.vectors
        pca = _change_signs(
            pca, lambda it: it.flip(flip) if flip else it.orient(mode, positive=positive, like=other)
        )
        if out is not None and overwrite:
            _allow_replacing(pca, out, storage_options)
        pca.save(out or model, storage_options=storage_options)
    pairs = enumerate(zip(before, pca.eigensystem_.vectors, strict=True), 1)
    flipped = [number for number, (old, new) in pairs if old @ new < 0]
    path = redact(out or model)
    if as_json:
        show.print_json({"model": path, "flipped": flipped})
    else:
        show.fields({"model": path, "flipped": ", ".join(map(str, flipped)) or "none"})


@click.command()
@options.model
@click.option(
    "--method",
    type=click.Choice(["varimax", "promax"]),
    default="varimax",
    help="promax lets the scores correlate. [default: varimax]",
)
@click.option("--power", type=float, help="The power of promax. [default: 4]")
@click.option(
    "-k", "--n-components", type=int, metavar="K", help="Rotate only the first K modes. [default: all]"
)
@options.output(options.MODEL_OUT)
@options.storage
@options.as_json
def rotate(
    model: str,
    method: str,
    power: float | None,
    n_components: int | None,
    out: str,
    overwrite: bool,
    storage_options: dict[str, Any] | None,
    as_json: bool,
) -> None:
    """Rotate a model's modes towards simpler patterns.

    The new model cannot be updated: update MODEL, and rotate it again.
    """
    if power is not None and method != "promax":
        raise click.UsageError("--power needs --method promax.")
    check_model_output(out, overwrite, [model], storage_options)
    pca = load_capable(model, "rotate", storage_options)
    if n_components is not None:
        pca = pca.truncate(n_components)
    pca = pca.rotate(method, **options.given({"power": power}))
    pca.save(out, storage_options=storage_options)
    show.model(pca, out, as_json)


@click.command()
@options.model
@options.inputs
@options.output(f"{options.MODEL_OUT} [default: replace MODEL]", required=False)
@scoring_options
def calibrate(
    model: str,
    inputs: tuple[str, ...],
    out: str | None,
    overwrite: bool,
    storage_options: dict[str, Any] | None,
    memory: float | str | None,
    progress: bool | None,
    as_json: bool,
    **reader: Any,
) -> None:
    """Take a model's control limits from normal data that it was not fitted to.

    `streampca monitor` then uses them, and updates keep them. Without -o the model is replaced atomically,
    after any update of it that is running.
    """
    if out is not None:
        check_model_output(out, overwrite, [model, *inputs], storage_options)
    with model_lock(model, storage_options) if out is None else nullcontext():
        pca = load_capable(model, "calibrate", storage_options)
        saved = {"memory": pca.memory}
        pca.set_params(progress=progress, **options.given({"memory": memory}))
        pca._calibrate_in_place(options.open_inputs(pca, inputs, reader, storage_options), storage_options)
        if out is not None and overwrite:
            _allow_replacing(pca, out, storage_options)
        pca.set_params(progress=None, **saved).save(out or model, storage_options=storage_options)
    calibration = pca._fitted.calibration
    limits = calibration.limits(0.01)
    (show.print_json if as_json else show.fields)(
        {
            "model": redact(out or model),
            "n_samples": calibration.n_samples,
            "alpha": 0.01,
            "t2_limit": limits.t2,
            "q_limit": limits.q,
        }
    )
