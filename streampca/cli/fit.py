"""`streampca fit`."""

from typing import Any

import click

import streampca as sp
from streampca.cli import files, methods, options, show
from streampca.cli.options import number_or_word

NAMED_WEIGHTS = ("coslat", "area")


class FitCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # click would take the input in `--standardize data.nc` for the option's value.
        spelled = [
            "--standardize=feature"
            if word == "--standardize" and after not in ("feature", "variable")
            else word
            for word, after in zip(args, [*args[1:], ""], strict=False)
        ]
        return super().parse_args(ctx, spelled)


def _standardize(ctx: click.Context, param: click.Parameter, value: str | None) -> bool | str | None:
    return True if value == "feature" else value


analysis = options.together(
    click.option(
        "-k",
        "--n-components",
        type=number_or_word,
        metavar="K",
        help="Modes to keep: a count, a fraction of the variance (0.9) or a rule (kaiser). [default: all]",
    ),
    options.variables("A variable or column to analyse. Repeatable."),
    click.option(
        "--dim",
        metavar="NAME",
        multiple=True,
        callback=options.names,
        help="A sample dimension. Repeatable. [default: time, else the first]",
    ),
    click.option("--center/--no-center", default=None, help="Remove each feature's mean. [default: yes]"),
    click.option(
        "--standardize",
        type=click.Choice(["feature", "variable"]),
        callback=_standardize,
        help="Give each feature unit variance (the word may be left out), or each variable an equal share.",
    ),
    click.option("--weights", metavar="coslat|area|FILE", help="Multiply the anomalies by these weights."),
    click.option(
        "--climatology", metavar="GROUP", help="Remove the mean of each month, dayofyear, hour, ..."
    ),
    click.option("--detrend", type=int, metavar="DEGREE", help="Remove a polynomial trend."),
    click.option(
        "--missing",
        type=click.Choice(["raise", "drop_features", "drop_samples", "mean"]),
        help="What to do with scattered gaps. [default: raise]",
    ),
    click.option("--whiten", is_flag=True, default=None, help="Scale the scores to unit variance."),
    click.option("--ddof", type=number_or_word, metavar="N", help="Divide variances by n - N. [default: 1]"),
    click.option(
        "--half-life",
        type=number_or_word,
        metavar="SPAN",
        help="Halve a sample's weight after this many samples, or a duration such as 30D.",
    ),
    click.option("--window", type=number_or_word, metavar="SPAN", help="Keep only the latest samples."),
    click.option(
        "--solver",
        type=click.Choice(["auto", "covariance", "tsqr", "gram", "randomized", "incremental"]),
        metavar="NAME",
        help="covariance, tsqr, gram, randomized or incremental. [default: auto]",
    ),
    click.option("--tol", type=float, help="The relative error allowed in each eigenvalue. [default: 1e-6]"),
    click.option("--random-state", type=int, metavar="SEED", help="[default: 0]"),
)


@click.command(cls=FitCommand)
@options.inputs
@options.output("The model to write: NetCDF, or Zarr if it ends in .zarr.", required=False)
@analysis
@methods.flags
@options.reader
@options.storage
@options.executor
@options.state
@click.option("--checkpoint", metavar="FOLDER", help="Keep progress here, and resume from it if it exists.")
@click.option("--dry-run", is_flag=True, help="Show the plan, without reading the data or writing a model.")
@options.as_json
def fit(
    inputs: tuple[str, ...],
    out: str | None,
    overwrite: bool,
    method: str,
    state: bool,
    checkpoint: str | None,
    dry_run: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Fit a model and save it.

    Each INPUT is a file, a Zarr store, a folder, a quoted glob or a URL.
    """
    if out is None and not dry_run:
        raise click.UsageError("Missing option '-o' / '--out'.")
    from streampca.readers import read

    reader, storage_options = options.take_reader(settings), settings.pop("storage_options")
    pca = methods.build(method, settings, checkpoint=checkpoint is not None, dry_run=dry_run)
    source = read(
        files.one_or_many(inputs),
        settings["variables"],
        dim=settings["dim"],
        storage_options=storage_options,
        **reader,
    )
    paths = source.all_paths
    if settings["weights"] not in (None, *NAMED_WEIGHTS):
        paths += (settings["weights"],)
        settings["weights"] = _read_weights(settings["weights"], storage_options)
    if out is not None:
        files.check_model_output(out, overwrite, paths, storage_options)
    pca.set_params(**options.given(settings))
    if out is None or dry_run:
        show.plan(pca.plan(source), as_json)
        return
    pca.fit(source, storage_options=storage_options, **options.given({"checkpoint": checkpoint}))
    pca.save(out, state=state, storage_options=storage_options)
    show.model(pca, out, as_json)


def _read_weights(path: str, storage_options: dict[str, Any] | None) -> Any:
    try:
        (weights,) = sp.open(path, storage_options=storage_options).data_vars.values()
    except (ValueError, OSError) as error:
        raise sp.InputError(f"--weights takes coslat, area or a file of one variable: {error}") from error
    return weights.compute()
