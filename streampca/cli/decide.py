"""`streampca monitor`, `streampca plot`, and the rules that `streampca info --rules` shows."""

from __future__ import annotations

from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import click

import streampca as sp
from streampca.cli import files, options, show
from streampca.errors import InputError

if TYPE_CHECKING:
    from streampca import PCA

_PICTURES = ("png", "pdf", "svg")


@click.command()
@options.model
@options.inputs
@options.output(
    "The statistics to write: .zarr, .nc, .parquet, .csv or .tsv. [default: count alarms]", required=False
)
@click.option("--alpha", default=0.01, show_default=True, help="Each limit's rate of false alarms.")
@click.option("--contributions", is_flag=True, help="Also write each feature's part of T² and Q.")
@options.reader
@options.storage
@options.resources
@options.as_json
def monitor(
    model: str,
    inputs: tuple[str, ...],
    out: str | None,
    overwrite: bool,
    alpha: float,
    contributions: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Find the samples that do not fit a model, by Hotelling's T² and the squared residual Q."""
    reader, storage_options = options.take_reader(settings), settings.pop("storage_options")
    if out is not None:
        files.check_output(out, overwrite, [model], storage_options)
    elif contributions:
        raise click.UsageError("--contributions needs a file: add -o PATH.")
    pca = files.load(model, storage_options, **settings)
    files.require(pca, "monitor", "monitor")
    data = files.data_for(pca, inputs, reader, storage_options)
    result = pca.monitor(
        data,
        alpha=alpha,
        contributions=contributions,
        out=out,
        overwrite=overwrite,
        storage_options=storage_options,
    )
    if result is None:
        show.written(files.shown(str(out), storage_options), as_json)
        return
    result = result.compute()
    counts = {
        "n_samples": int(result["q"].count()),
        "n_alarms": int(result["alarm"].sum()),
        **{f"{name}_limit": float(result[f"{name}_limit"]) for name in ("t2", "q")},
        **{f"{name}_alarms": int((result[name] > result[f"{name}_limit"]).sum()) for name in ("t2", "q")},
    }
    (show.print_json if as_json else show.facts)(counts)


@click.command()
@options.model
@click.argument("inputs", nargs=-1, metavar="[INPUT...]")
@options.output("The picture to write: .png, .pdf or .svg.")
@options.reader
@options.storage
@options.resources
@options.as_json
def plot(
    model: str, inputs: tuple[str, ...], out: str, overwrite: bool, as_json: bool, **settings: Any
) -> None:
    """Draw a model on one sheet: its patterns and scree plot, and the scores of any INPUT."""
    from streampca.writers.staging import stage
    from streampca.writers.target import Target

    reader, storage_options = options.take_reader(settings), settings.pop("storage_options")
    target = Target.of(out, storage_options)
    if (kind := PurePath(target.shown).suffix.lower()[1:]) not in _PICTURES:
        raise InputError(f"cannot tell the format of {target.shown}: end it in .png, .pdf or .svg")
    target.check_apart_from([model, *inputs])
    target.check_replaceable(overwrite, as_store=False)
    with stage(target) as temporary:
        pca = files.load(model, storage_options, **settings)
        files.require(pca, "derivation_", "be plotted")
        scores = None
        if inputs:
            data = files.data_for(pca, inputs, reader, storage_options)
            scores = pca.transform(data, storage_options=storage_options)
        sp.plot.summary(pca, scores).savefig(temporary, format=kind, dpi=200)
    show.written(target.shown, as_json)


def show_rules(pca: PCA, as_json: bool) -> None:
    """Each rule's count of modes, or why it has none."""
    from streampca.selection import NEED_DATA, RULES

    files.require(pca, "select", "apply rules")
    counts: dict[str, int | None] = {}
    reasons = {}
    for rule in (rule for rule in RULES if rule not in (*NEED_DATA, "mle")):
        try:
            counts[rule] = pca.select(rule)
        except InputError as error:
            counts[rule], reasons[rule] = None, str(error)
    if as_json:
        show.print_json({"rules": counts, "refused": reasons})
    else:
        show.facts({rule: reasons.get(rule, count) for rule, count in counts.items()})
