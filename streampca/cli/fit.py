"""The commands that write a model: `fit`, `update`, `refine` and `merge`."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import click

import streampca as sp
from streampca.cli import matrix, options, preprocessing, show
from streampca.cli.options import number_or_word

_MODELS = {
    "pca": "PCA",
    "probabilistic": "ProbabilisticPCA",
    "sparse": "SparsePCA",
    "kernel": "KernelPCA",
    "robust": "RobustPCA",
    "hilbert": "HilbertPCA",
    "pop": "POP",
}


class FitCommand(click.Command):
    """A command in which the value of `--standardize` may be left out."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # click would take the input in `--standardize data.nc` for the option's value.
        explicit = [
            f"{word}=feature"
            if word in ("--standardize", "--y-standardize") and after not in ("feature", "variable")
            else word
            for word, after in zip(args, [*args[1:], ""], strict=False)
        ]
        return super().parse_args(ctx, explicit)


def _standardize(ctx: click.Context, param: click.Parameter, value: str | None) -> bool | str | None:
    return True if value == "feature" else value


def _numbers(ctx: click.Context, param: click.Parameter, text: str | None) -> object:
    """Parse one number for all the modes, or one for each joined by commas."""
    if text is None:
        return None
    numbers = [number_or_word(word) for word in text.split(",")]
    if any(isinstance(number, str) for number in numbers):
        raise click.BadParameter("give a number, or numbers joined by commas.")
    return numbers if len(numbers) > 1 else numbers[0]


analysis_options = options.together(
    click.option(
        "-k",
        "--n-components",
        type=number_or_word,
        metavar="K",
        help="Modes to keep: a count, a fraction of the variance (0.9) or a rule (kaiser). [default: all]",
    ),
    preprocessing.selection,
    click.option(
        "--label",
        "--labels",
        "labels",
        metavar="NAME",
        multiple=True,
        callback=options.names,
        help="A column to carry along beside the scores, and not analyse. Repeatable.",
    ),
    click.option("--center/--no-center", default=None, help="Remove each feature's mean. [default: yes]"),
    click.option(
        "--standardize",
        type=click.Choice(["feature", "variable"]),
        callback=_standardize,
        help="Give each feature unit variance (the word may be left out), or each variable an equal share.",
    ),
    click.option(
        "--weights",
        metavar="coslat|area|volume|FILE",
        help="Multiply the anomalies by these weights. A file of a cell measure gives its square root.",
    ),
    preprocessing.baseline,
    preprocessing.lags,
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
        metavar="NAME",
        help="covariance, tsqr, gram, randomized or incremental. [default: auto]",
    ),
    click.option("--tol", type=float, help="The relative error allowed in each eigenvalue. [default: 1e-6]"),
    click.option("--random-state", type=int, metavar="SEED", help="[default: 0]"),
)
# The help of each flag starts with the methods that take it.
_method_options = options.together(
    click.option(
        "--method", type=click.Choice(list(_MODELS)), default="pca", help="The model. [default: pca]"
    ),
    click.option(
        "--prior/--no-prior",
        default=None,
        help="probabilistic: a prior on the loadings, for gaps. [default: yes]",
    ),
    click.option(
        "--algorithm",
        type=click.Choice(["auto", "em"]),
        help="probabilistic: em iterates on complete data too.",
    ),
    click.option(
        "--penalty",
        metavar="X[,X...]",
        callback=_numbers,
        help="sparse: the lasso's weight, for all modes or each. robust: the weight of the sparse part.",
    ),
    click.option(
        "--n-nonzero",
        metavar="N[,N...]",
        callback=_numbers,
        help="sparse: the loadings of all modes, or of each.",
    ),
    click.option(
        "--ridge", type=float, help="sparse: inf is soft thresholding. [default: 1e-6; inf if wide]"
    ),
    click.option("--kernel", metavar="NAME", help="kernel: linear, rbf, poly or cosine. [default: rbf]"),
    click.option("--gamma", type=float, help="kernel: its scale. [default: from the median distance]"),
    click.option("--degree", type=int, help="kernel: the polynomial's degree. [default: 3]"),
    click.option("--coef0", type=float, help="kernel: the polynomial's constant. [default: 1]"),
    click.option("--n-landmarks", type=int, metavar="N", help="kernel: the samples that approximate it."),
    click.option(
        "--padding", type=click.Choice(["exp", "none"]), help="hilbert: against edge effects. [default: exp]"
    ),
    click.option(
        "--n-pca",
        type=number_or_word,
        metavar="N",
        help="pop: the principal components to use. [default: 10]",
    ),
    click.option(
        "--max-iter", type=int, metavar="N", help="probabilistic, sparse, robust: the most iterations."
    ),
)


def _new_model(method: str, settings: dict[str, Any], *, checkpoint: bool, dry_run: bool) -> Any:
    """The unfitted model of `--method`. A flag that its signatures lack is a usage error."""
    model_class, settings = getattr(sp, _MODELS[method]), options.given(settings)
    unsupported = settings.keys() - inspect.signature(model_class).parameters.keys()
    if checkpoint and "checkpoint" not in inspect.signature(model_class.fit).parameters:
        unsupported.add("checkpoint")
    if dry_run and not hasattr(model_class, "plan"):
        unsupported.add("dry_run")
    if unsupported:
        names = ", ".join(f"--{name.replace('_', '-')}" for name in sorted(unsupported))
        raise click.UsageError(f"--method {method} does not take {names}.")
    return model_class(**settings)


def check_model_output(
    out: str, overwrite: bool, inputs: Iterable[str], storage_options: dict[str, Any] | None
) -> None:
    """Refuse a path that a model cannot be saved to, before the long work."""
    from streampca import writers
    from streampca.models.storage import check_model_path

    writers.check_output(
        out, overwrite=overwrite, inputs=inputs, storage_options=storage_options, default_format="netcdf"
    )
    check_model_path(out, storage_options)


@contextmanager
def model_lock(path: str, storage_options: dict[str, Any] | None, holder: str = "an update") -> Iterator[Any]:
    """Hold a model's lock, and yield its target. A message says if it must wait for the `holder`."""
    from streampca.models.storage import locked
    from streampca.writers.target import Target

    target = Target.of(path, storage_options)
    with locked(target, lambda: click.echo(f"Waiting for {holder} of {target.display_name}", err=True)):
        yield target


def _check_apart(model: str, scores: str, storage_options: dict[str, Any] | None) -> None:
    from streampca.writers.target import Target

    target = Target.of(scores, storage_options)
    try:
        target.check_not_input([model])
    except sp.InputError:
        raise click.UsageError("--scores and --out need a path each, and neither inside the other.") from None


def _write_scores(write: Callable[[], None], model: str | None) -> None:
    """Write the scores, and if they fail, say where any model is saved."""
    from streampca.locations import redact

    try:
        write()
    except BaseException:
        if model is not None:
            hint = "`streampca transform` writes its scores"
            print(f"The model is saved in {redact(model)}: {hint}.", file=sys.stderr)  # above the bar
        raise


@click.command(cls=FitCommand)
@options.inputs
@options.output(options.MODEL_OUT, required=False)
@click.option("--scores", metavar="PATH", help=f"Write the samples' scores too: {options.FORMATS}.")
@click.option(
    "--covariance",
    type=click.FloatRange(0, min_open=True),
    metavar="N",
    help="INPUT is the covariance or correlation matrix of N samples.",
)
@click.option(
    "--mean", metavar="FILE|X,X...", help="With --covariance: the samples' mean, for scoring. [default: 0]"
)
@options.column
@analysis_options
@_method_options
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
    scores: str | None,
    covariance: float | None,
    mean: str | None,
    column: str | None,
    method: str,
    state: bool,
    checkpoint: str | None,
    dry_run: bool,
    storage_options: dict[str, Any] | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Fit a model, print a summary of it, and with -o save it.

    Each INPUT is a file, a Zarr store, a folder, a quoted glob or a URL.
    """
    from streampca.layout.measures import WeightsFile, find_weights
    from streampca.readers import read

    reader = options.given({name: settings.pop(name) for name in options.READER_OPTIONS})
    pca = _new_model(method, settings, checkpoint=checkpoint is not None, dry_run=dry_run)
    matrix.check_flags(pca, covariance, mean, scores=scores, checkpoint=checkpoint, dry_run=dry_run or None)
    if column is not None and scores is None:
        raise click.UsageError("--column needs a file: add --scores PATH.")
    if out is not None and scores is not None:
        _check_apart(out, scores, storage_options)
    with pca._job("plan" if dry_run else "fit"):
        source = read(
            options.one_or_many(inputs),
            settings["variables"],
            dim=settings["dim"],
            labels=settings["labels"],
            storage_options=storage_options,
            **reader,
        )
        paths = source.all_paths + matrix.mean_files(mean)
        settings["weights"] = find_weights(settings["weights"], storage_options)
        if isinstance(settings["weights"], WeightsFile):
            paths += (settings["weights"].file.name,)
        if out is not None:
            check_model_output(out, overwrite, paths, storage_options)
        options.check_output(scores, overwrite, paths, storage_options)
        pca.set_params(**options.given(settings))
        if settings["padding"] == "none":
            pca.set_params(padding=None)
        if dry_run:
            report = partial(show.plan, pca.plan(source))
        else:
            resume, write = options.given({"checkpoint": checkpoint}), None
            if covariance is not None:
                pca.fit_covariance(
                    source, covariance, mean=matrix.mean(mean), storage_options=storage_options
                )
            elif scores is None:
                matrix.warn_of_matrix(source)
                pca.fit(source, storage_options=storage_options, **resume)
            else:
                write = pca._fit_for_scores(source, scores, overwrite, storage_options, column, **resume)
            if out is not None:
                pca.save(out, state=state, storage_options=storage_options)
            if write is not None:
                _write_scores(write, out)
            report = partial(show.model, pca, out, scores=scores)
    report(as_json)  # once the bar is gone


@click.command()
@options.model
@options.inputs
@click.option(
    "--lag",
    type=number_or_word,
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
def update(lag: float | str | None, revised: str, refine_above: float, **settings: Any) -> None:
    """Add to a model the samples that it has not seen.

    The model is replaced atomically. A second update of the same model waits for the first.
    """
    _change_in_place("update", {"lag": lag, "revised": revised, "refine_above": refine_above}, **settings)


@click.command()
@options.model
@options.inputs
@options.reader
@options.storage
@options.executor
@options.as_json
def refine(**settings: Any) -> None:
    """Read a model's samples again, to make its modes exact.

    The inputs must hold all those samples. The model is replaced atomically.
    """
    _change_in_place("refine", {}, **settings)


def _change_in_place(
    method: str,
    arguments: dict[str, Any],
    *,
    model: str,
    inputs: tuple[str, ...],
    storage_options: dict[str, Any] | None,
    memory: float | str | None,
    progress: bool | None,
    as_json: bool,
    **reader: Any,
) -> None:
    """Call a saved model's method on the inputs and save the result, holding the model's lock throughout."""
    from streampca.writers.target import remove_leftovers

    with model_lock(model, storage_options, "another update") as target:
        pca = sp.load(model, storage_options=storage_options)
        remove_leftovers(target)  # only after loading: if the model is absent, one may be its only copy
        if not isinstance(pca, sp.PCA):
            raise sp.InputError(f"a {type(pca).__name__} cannot be updated: fit it again on all the data")
        before, saved_resources = _saved_state(pca), {"memory": pca.memory, "progress": pca.progress}
        pca.set_params(progress=progress, **options.given({"memory": memory}))
        with pca._job(method):
            data = options.open_inputs(pca, inputs, reader, storage_options, adding=True)
            getattr(pca, method)(data, storage_options=storage_options, **arguments)
        if _saved_state(pca) != before:
            pca.set_params(**saved_resources).save(model, storage_options=storage_options)
    show.model(pca, model, as_json)


def _saved_state(pca: sp.PCA) -> object:
    """The objects that are replaced whenever a model has something new to save."""
    return pca._state and (pca._state.stream, pca._state.manifest, pca._state.waiting)


@click.command()
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
@options.output(options.MODEL_OUT)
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
    check_model_output(out, overwrite, models, storage_options)
    pca = sp.merge([sp.load(model, storage_options=storage_options) for model in models])
    pca.save(out, state=state, storage_options=storage_options)
    show.model(pca, out, as_json)
