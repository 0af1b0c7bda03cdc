"""The commands that use a saved model without changing it."""

from __future__ import annotations

from contextlib import nullcontext
from math import nan
from typing import TYPE_CHECKING, Any

import click

import streampca as sp
from streampca.cli import options, show

if TYPE_CHECKING:
    import xarray as xr


# For each method that only some models have: what it does, and a `--method` whose model has it.
_CAPABILITIES = {
    "inverse_transform": ("reconstruct", "pca"),
    "anomalies": ("give anomalies", "pca"),
    "impute": ("fill gaps", "probabilistic"),
    "decompose": ("decompose", "robust"),
    "monitor": ("monitor", "pca"),
    "components": ("give components", "pca"),
    "amplitude": ("give amplitudes", "hilbert"),
    "phase": ("give phases", "hilbert"),
    "loadings": ("give loadings", "pca"),
    "contributions": ("give contributions", "pca"),
    "cos2": ("give cos2", "pca"),
    "calibrate": ("be calibrated", "pca"),
    "orient": ("be oriented", "pca"),
    "rotate": ("be rotated", "pca"),
    "select": ("apply rules", "pca"),
}

scoring_options = options.together(
    options.variables("The variable to score, where it is not the model's own."),
    options.reader,
    options.storage,
    options.executor,
    options.as_json,
)
missing_option = click.option(
    "--missing",
    type=click.Choice(["project"]),
    help="Score a sample with gaps on the values that it has, and count them. [default: as the model says]",
)


def load_capable(path: str, method: str, storage_options: dict[str, Any] | None) -> Any:
    """Load a model of one field that has the method which a command calls."""
    pca = sp.load(path, storage_options=storage_options)
    if isinstance(pca, sp.MCA | sp.CCA):
        raise sp.InputError(f"{type(pca).__name__} has two fields: use the commands of streampca coupled")
    if not hasattr(type(pca), method):
        action, kind = _CAPABILITIES[method]
        raise sp.InputError(f"a {type(pca).__name__} cannot {action}: fit a model with --method {kind}")
    return pca


def load_model(
    path: str,
    method: str,
    storage_options: dict[str, Any] | None,
    memory: float | str | None = None,
    progress: bool | None = None,
) -> Any:
    """Load a model that has this method, and give it this command's resources."""
    pca = load_capable(path, method, storage_options)
    return pca.set_params(progress=progress, **options.given({"memory": memory}))


def _apply(
    method: str,
    arguments: dict[str, Any],
    *,
    model: str,
    inputs: tuple[str, ...],
    out: str | None,
    overwrite: bool,
    storage_options: dict[str, Any] | None,
    memory: float | str | None,
    progress: bool | None,
    as_json: bool,
    **reader: Any,
) -> Any:
    """Call a saved model's method on the inputs. The result is written to `out`, or else returned."""
    options.check_output(out, overwrite, [model], storage_options)
    pca = load_model(model, method, storage_options, memory, progress)
    with pca._job(method) if out is not None else nullcontext():  # a lazy result is computed later
        data = options.open_inputs(pca, inputs, reader, storage_options)
        result = getattr(pca, method)(
            data, out=out, overwrite=overwrite, storage_options=storage_options, **arguments
        )
    if out is not None:
        show.written(out, as_json)
    return result


def _append(
    missing: str | None,
    *,
    model: str,
    inputs: tuple[str, ...],
    out: str,
    overwrite: bool,
    storage_options: dict[str, Any] | None,
    memory: float | str | None,
    progress: bool | None,
    as_json: bool,
    **reader: Any,
) -> None:
    """Add the new samples' scores to `out`. The inputs are opened under its lock."""
    from streampca.writers.appending import appendable_target, output_lock

    if overwrite:
        raise click.UsageError("give --append or --overwrite, not both.")
    target, _ = appendable_target(out, storage_options)
    target.check_not_input([model])
    pca = load_model(model, "transform", storage_options, memory, progress)
    with output_lock(
        target, lambda: click.echo(f"Waiting for another writer of {target.display_name}", err=True)
    ):
        data = options.open_inputs(pca, inputs, reader, storage_options, adding=True)
        show.appended(out, pca._append(data, out, False, missing, storage_options), as_json)


@click.command()
@options.model
@options.inputs
@options.output(f"The scores to write: {options.FORMATS}.")
@click.option("--append", is_flag=True, help="Add only the times that the output lacks, and change no value.")
@options.column
@missing_option
@scoring_options
def transform(append: bool, missing: str | None, column: str | None, **settings: Any) -> None:
    """Project data onto a model's modes.

    Each INPUT is a file, a Zarr store, a folder, a quoted glob or a URL.
    """
    if append and column is not None:
        raise click.UsageError("give --append or --column, not both.")
    if append:
        _append(missing, **settings)
    else:
        _apply("transform", {"missing": missing, "column": column}, **settings)


@click.command()
@options.model
@options.inputs
@options.output(f"The anomalies to write: {options.FORMATS}.")
@scoring_options
def anomalies(**settings: Any) -> None:
    """Subtract a model's mean, climatology and trend from data, in its own units."""
    _apply("anomalies", {}, **settings)


@click.command()
@options.model
@click.argument("scores")
@options.output(f"The data to write: {options.FORMATS}.")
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
    **resources: Any,
) -> None:
    """Turn scores back into data, in its own units."""
    options.check_output(out, overwrite, [model, scores], storage_options)
    pca = load_model(model, "inverse_transform", storage_options, **resources)
    pca.inverse_transform(scores, out=out, overwrite=overwrite, storage_options=storage_options)
    show.written(out, as_json)


@click.command()
@options.model
@options.inputs
@options.output(f"The filled data to write: {options.FORMATS}.")
@click.option("--std", is_flag=True, help="Add each value's standard deviation, as NAME_std.")
@scoring_options
def impute(std: bool, **settings: Any) -> None:
    """Fill the gaps in data.

    MODEL comes from `streampca fit --method probabilistic`.
    """
    _apply("impute", {"return_std": std}, **settings)


@click.command()
@options.model
@options.inputs
@options.output(f"The two parts to write: {options.FORMATS}.")
@scoring_options
def decompose(**settings: Any) -> None:
    """Split data into a low-rank part and sparse errors.

    MODEL comes from `streampca fit --method robust`.
    """
    _apply("decompose", {}, **settings)


@click.command()
@options.model
@options.inputs
@options.output(f"The statistics to write: {options.FORMATS}. [default: count alarms]", required=False)
@click.option("--alpha", default=0.01, show_default=True, help="Each limit's rate of false alarms.")
@click.option("--contributions", is_flag=True, help="Also write each feature's part of T² and Q.")
@missing_option
@scoring_options
def monitor(alpha: float, contributions: bool, missing: str | None, **settings: Any) -> None:
    """Find the samples that do not fit a model, by Hotelling's T² and the squared residual Q."""
    if contributions and settings["out"] is None:
        raise click.UsageError("--contributions needs a file: add -o PATH.")
    result = _apply(
        "monitor", {"alpha": alpha, "contributions": contributions, "missing": missing}, **settings
    )
    if settings["out"] is None:
        (show.print_json if settings["as_json"] else show.fields)(_count_alarms(result.compute()))


def _count_alarms(result: xr.Dataset) -> dict[str, float]:
    """Count the alarms. Where each sample has limits of its own, give those of the most complete one."""
    gaps = result["n_gaps"].values.ravel() if "n_gaps" in result else None
    best = gaps.argmin() if gaps is not None and gaps.size else 0
    limits = {name: result[f"{name}_limit"] for name in ("t2", "q")}
    return {
        "n_samples": int(result["q"].count()),
        "n_alarms": int(result["alarm"].sum()),
        "n_unscored": int(result["q"].isnull().sum()),
        **{
            f"{name}_limit": float(limit.values.flat[best]) if limit.size else nan
            for name, limit in limits.items()
        },
        **{f"{name}_alarms": int((result[name] > limit).sum()) for name, limit in limits.items()},
        **({} if gaps is None else {"n_samples_with_gaps": int((gaps > 0).sum())}),
    }


@click.command()
@options.model
@click.option("--rules", is_flag=True, help="Show how many modes each rule would keep.")
@options.storage
@options.as_json
def info(model: str, rules: bool, storage_options: dict[str, Any] | None, as_json: bool) -> None:
    """Describe a saved model."""
    if not rules:
        show.model(sp.load(model, storage_options=storage_options), model, as_json)
        return
    from streampca.stats.selection import NEED_DATA, RULES

    pca = load_model(model, "select", storage_options)
    counts: dict[str, int | None] = {}
    reasons = {}
    for rule in (rule for rule in RULES if rule not in (*NEED_DATA, "mle")):  # "mle" is "minka"
        try:
            counts[rule] = pca.select(rule)
        except sp.InputError as error:
            counts[rule], reasons[rule] = None, str(error)
    if as_json:
        show.print_json({"rules": counts, "refused": reasons})
    else:
        show.fields({rule: reasons.get(rule, count) for rule, count in counts.items()})
