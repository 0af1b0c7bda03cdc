"""`monitor` then `partial_fit` of one row, against plain NumPy: `python -m benchmarks.adaptive --help`."""

import time

import click
import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import streampca as sp

FIRST = 500  # samples in the first fit


@threadpool_limits.wrap(1)  # threads only slow it down
def plain(values, modes):
    """Return the seconds a row for Welford's update and `eigh` of the correlations, with no monitoring."""
    count, mean = FIRST, values[:FIRST].mean(axis=0)
    scatter = np.cov(values[:FIRST].T) * (FIRST - 1)
    start = time.perf_counter()
    for row in values[FIRST:]:
        count, change = count + 1, row - mean
        mean = mean + change / count
        scatter += np.outer(change, row - mean)
        scale = np.sqrt(scatter.diagonal())
        variances = np.linalg.eigh(scatter / np.outer(scale, scale)).eigenvalues[::-1][:modes]
    return (time.perf_counter() - start) / (len(values) - FIRST), variances


def ours(data, modes, normal=None, **options):
    """Return the seconds a row for `monitor` and `partial_fit`."""
    pca = sp.PCA(modes, standardize=True, **options).fit(data[:FIRST])
    pca = pca if normal is None else pca.calibrate(normal)
    rows = [data[row : row + 1] for row in range(FIRST, len(data))]
    start = time.perf_counter()
    for row in rows:
        pca.monitor(row)
        pca.partial_fit(row)
    return (time.perf_counter() - start) / len(rows), pca.explained_variance_


@click.command()
@click.option("--features", default=52, show_default=True)
@click.option("-k", "modes", default=11, show_default=True, help="Modes.")
@click.option("--rows", default=500, show_default=True, help="Single rows in each run.")
@click.option("--runs", default=9, show_default=True, help="Alternating runs, of which the quickest counts.")
def main(features, modes, rows, runs):
    """Time an adaptive monitor, which scores each sample and then learns from it."""
    random, count = np.random.default_rng(0), FIRST + rows
    values = random.normal(size=(count + 1000, modes)) @ random.normal(size=(modes, features))
    values, normal = np.split(values + random.normal(size=values.shape), [count])
    times = pd.date_range("2024", periods=count, freq="min", name="time")
    table = pd.DataFrame(values, times).add_prefix("sensor ")
    contenders = {
        "NumPy": lambda: plain(values, modes),
        "array": lambda: ours(values, modes),
        "array, calibrated": lambda: ours(values, modes, normal),
        "array, half_life=200": lambda: ours(values, modes, half_life=200),
        "DataFrame": lambda: ours(table, modes),
    }
    trials = [{name: run() for name, run in contenders.items()} for _ in range(runs)]
    np.testing.assert_allclose(trials[0]["array"][1], trials[0]["NumPy"][1])
    seconds = {name: min(trial[name][0] for trial in trials) for name in contenders}
    for name, taken in seconds.items():
        click.echo(f"{name:22}{1e3 * taken:6.2f} ms a row, {taken / seconds['NumPy']:.1f} times NumPy's")


if __name__ == "__main__":
    main()
