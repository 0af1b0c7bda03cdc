"""`streampca monitor`."""

from typing import Any

import click

from streampca.cli import files, options, show


@click.command()
@options.model
@options.inputs
@options.output(
    "The statistics to write: .zarr, .nc, .parquet, .csv or .tsv. [default: count alarms]", required=False
)
@click.option("--alpha", default=0.01, show_default=True, help="Each limit's rate of false alarms.")
@click.option("--contributions", is_flag=True, help="Also write each feature's part of T² and Q.")
@options.scored
@options.storage
@options.executor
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
    if contributions and out is None:
        raise click.UsageError("--contributions needs a file: add -o PATH.")
    pca, data, output = files.model_and_data(model, inputs, out, overwrite, settings, "monitor", "monitor")
    result = pca.monitor(data, alpha=alpha, contributions=contributions, **output)
    if out is not None:
        show.written(out, as_json)
        return
    result = result.compute()
    counts = {
        "n_samples": int(result["q"].count()),
        "n_alarms": int(result["alarm"].sum()),
        **{f"{name}_limit": float(result[f"{name}_limit"]) for name in ("t2", "q")},
        **{f"{name}_alarms": int((result[name] > result[f"{name}_limit"]).sum()) for name in ("t2", "q")},
    }
    (show.print_json if as_json else show.facts)(counts)
