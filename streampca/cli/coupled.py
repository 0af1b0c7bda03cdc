"""The commands for MCA and CCA, which take two fields."""

from __future__ import annotations

import copy
from typing import Any

import click

import streampca as sp
from streampca.cli import options, show
from streampca.cli.derive import mode_numbers
from streampca.cli.fit import FitCommand, analysis_options, check_model_output
from streampca.cli.plot import picture_target
from streampca.locations import redact

_SHARED = ("ddof", "tol", "random_state")
# The flags of `streampca fit` that get a twin for y.
_PAIRED = (
    *("variables", "dim", "labels", "sel", "months", "average", "center", "standardize", "weights"),
    *("climatology", "harmonics", "base_period", "detrend", "missing"),
)
_MODEL_OUT = "The model to write: NetCDF, or Zarr if it ends in .zarr."
_field = click.option(
    "--field", type=click.Choice(["x", "y"]), default="x", help="Which of the two fields. [default: x]"
)
_which = click.option(
    "--which",
    type=click.Choice(["homogeneous", "heterogeneous"]),
    default="homogeneous",
    help="Set a field against its own scores, or the other's. [default: homogeneous]",
)
_kind = click.option(
    "--kind",
    type=click.Choice(["correlation", "covariance", "components"]),
    default="correlation",
    help="What the patterns hold. [default: correlation]",
)


def _load(path: str, storage_options: dict[str, Any] | None) -> sp.MCA | sp.CCA:
    model = sp.load(path, storage_options=storage_options)
    if not isinstance(model, sp.MCA | sp.CCA):
        raise sp.InputError(f"a {type(model).__name__} has one field: fit a model with streampca coupled fit")
    return model


def _show(model: sp.MCA | sp.CCA, path: str, as_json: bool) -> None:
    table, report = model.spectrum().to_dataframe(), model.report_
    facts = {
        "model": redact(path),
        "method": type(model).__name__,
        "n_samples": model.n_samples_seen_,
        "n_components": model.n_components_,
        **{
            name: getattr(report, name) for name in ("solver", "passes", "masked_features", "skipped_samples")
        },
    }
    if as_json:
        show.print_json(facts | {str(name): column.tolist() for name, column in table.items()})
    else:
        show.fields(facts)
        show.by_mode("Modes", table.rename(columns=lambda name: name.replace("_", " ")).T, ".4g")


@click.group()
def coupled() -> None:
    """Find and use the coupled modes of two fields, by MCA or CCA.

    \b
    streampca coupled fit "sst/*.nc" "slp/*.nc" -o pair.nc -k 3 --weights coslat --climatology month
    streampca coupled predict pair.nc new-sst.nc -o slp.nc
    """


def _paired_flags() -> list[click.Parameter]:
    """Take the flags of `streampca fit` that apply, and make the twins."""
    flags = {flag.name: flag for flag in click.command()(analysis_options(lambda: None)).params}
    found = [flags[name] for name in (*_PAIRED, *_SHARED)]
    for name in _PAIRED:
        twin = copy.copy(flags[name])
        assert isinstance(twin, click.Option)
        twin.name, twin.help = f"y_{name}", f"In place of {twin.opts[0]}, for Y."
        twin.opts, twin.secondary_opts = (
            [f"--y-{opt[2:]}" for opt in opts[:1]] for opts in (twin.opts, twin.secondary_opts)
        )
        found.append(twin)
    return found


@coupled.command(cls=FitCommand)
@click.argument("x")
@click.argument("y")
@options.output(_MODEL_OUT)
@click.option("--method", type=click.Choice(["mca", "cca"]), default="mca", help="The model. [default: mca]")
@click.option("-k", "--n-components", type=int, metavar="K", help="Modes to keep. [default: 2]")
@click.option("--n-pca", type=int, metavar="N", help="cca: the principal components to keep. [default: all]")
@click.option("--y-n-pca", type=int, metavar="N", help="In place of --n-pca, for Y.")
@click.option("--solver", metavar="NAME", help="gram, covariance or randomized. [default: auto]")
@options.reader
@options.storage
@options.executor
@options.as_json
def fit(
    x: str,
    y: str,
    out: str,
    overwrite: bool,
    method: str,
    storage_options: dict[str, Any] | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Fit two fields, which are joined by time.

    X and Y are each a file, a Zarr store, a folder, a quoted glob or a URL. A flag applies to both, unless
    its twin, such as --y-var for --var, gives Y another value.
    """
    from streampca.models.coupled.pairs import merge_options, naming
    from streampca.readers import read

    reader = options.given({name: settings.pop(name) for name in options.READER_OPTIONS})
    own = options.given({name: settings.pop(f"y_{name}") for name in (*_PAIRED, "n_pca")})
    if method == "mca" and (settings["n_pca"] is not None or "n_pca" in own):
        raise click.UsageError("--n-pca needs --method cca.")
    kind = sp.MCA if method == "mca" else sp.CCA
    shared, sources = kind().get_params() | options.given(settings), []
    for field, (path, chosen) in enumerate(((x, shared), (y, shared | own))):
        with naming(field):
            names = {name: chosen[name] for name in ("variables", "dim", "labels")}
            sources.append(read(path, **names, storage_options=storage_options, **reader))
    check_model_output(
        out, overwrite, [path for source in sources for path in source.all_paths], storage_options
    )
    model = kind(**merge_options(shared, own)).fit(*sources, storage_options=storage_options)
    model.save(out, storage_options=storage_options)
    _show(model, out, as_json)


fit.params.extend(_paired_flags())


@coupled.command()
@options.model
@options.storage
@options.as_json
def info(model: str, storage_options: dict[str, Any] | None, as_json: bool) -> None:
    """Describe a model and its modes."""
    _show(_load(model, storage_options), model, as_json)


def _apply(
    method: str,
    model: str,
    inputs: tuple[str, ...],
    field: str,
    memory: float | str | None,
    progress: bool | None,
    as_json: bool,
    **output: Any,
) -> None:
    from streampca.writers import check_output

    check_output(inputs=[model], **output)
    loaded = _load(model, output["storage_options"])
    loaded.set_params(progress=progress, **options.given({"memory": memory}))
    getattr(loaded, method)(**{field: options.one_or_many(inputs)}, **output)
    show.written(output["out"], as_json)


_applying = options.together(
    options.model,
    options.inputs,
    options.output(f"What to write: {options.FORMATS}."),
    _field,
    options.storage,
    options.executor,
    options.as_json,
)


@coupled.command()
@_applying
def transform(**settings: Any) -> None:
    """Write the scores of INPUT, which holds the field that --field names."""
    _apply("transform", **settings)


@coupled.command()
@_applying
def predict(**settings: Any) -> None:
    """Predict the other field from INPUT, which holds the field that --field names."""
    _apply("predict", **settings)


@coupled.command()
@options.model
@options.output(f"The patterns to write: {options.FORMATS}.")
@_field
@_which
@_kind
@options.storage
@options.as_json
def patterns(model: str, out: str, field: str, which: str, kind: str, as_json: bool, **output: Any) -> None:
    """Write the patterns of one field."""
    from streampca.writers import write

    loaded = _load(model, output["storage_options"])
    both = loaded.components() if kind == "components" else loaded.patterns(which, kind)
    write(both[field == "y"], out, inputs=[model], **output)
    show.written(out, as_json)


@coupled.command()
@options.model
@options.output(_MODEL_OUT)
@options.storage
@options.as_json
def rotate(
    model: str, out: str, overwrite: bool, storage_options: dict[str, Any] | None, as_json: bool
) -> None:
    """Rotate the modes of both fields together, by varimax."""
    check_model_output(out, overwrite, [model], storage_options)
    rotated = _load(model, storage_options).rotate()
    rotated.save(out, storage_options=storage_options)
    _show(rotated, out, as_json)


@coupled.command()
@options.model
@options.output("The picture to write: .png, .pdf or .svg.")
@click.option("--modes", metavar="N[,N...]", multiple=True, callback=mode_numbers, help="[default: 1,2,3]")
@_which
@_kind
@click.option("--projection", metavar="NAME[:LON]", help="As for `streampca plot`. Needs the maps extra.")
@click.option("--coastlines", is_flag=True, help="Draw coastlines. Needs the maps extra.")
@options.storage
@options.as_json
def plot(
    model: str, out: str, overwrite: bool, storage_options: dict[str, Any] | None, as_json: bool, **style: Any
) -> None:
    """Draw the patterns of both fields, side by side."""
    from streampca.writers.target import stage

    target, file_format = picture_target(out, overwrite, [model], storage_options)
    with stage(target) as temporary:
        sp.plot.coupled(_load(model, storage_options), **style).savefig(
            temporary, format=file_format, dpi=200
        )
    show.written(target.display_name, as_json)
