"""A year of daily updates of a wide field, against daily refits: `python -m benchmarks.year --help`."""

import tempfile
import time
import warnings
from pathlib import Path

import click
import numpy as np
import pandas as pd
import scipy.linalg
import xarray as xr
from scipy.signal import lfilter

import streampca as sp

RANK, NOISE, PERSISTENCE = 200, 0.5, 0.85
_PANEL = 5000  # cells at a time


def daily_field(days, cells, seed=0):
    """A seasonal cycle, a persistent signal whose eigenvalues fall as 1/i, and white noise, in float32."""
    random, times = np.random.default_rng(seed), pd.date_range("2000", periods=days)
    shocks = random.standard_normal((days, RANK)) * np.sqrt((1 - PERSISTENCE**2) / np.arange(1, RANK + 1))
    signal = lfilter([1], [1, -PERSISTENCE], shocks, axis=0)
    series = np.column_stack([signal, 3 * np.sin(times.month * np.pi / 6)]).astype(np.float32)
    values = series @ random.standard_normal((RANK + 1, cells), np.float32)
    for row in values:
        row += 285 + NOISE * random.standard_normal(cells, np.float32)
    return xr.DataArray(values, {"time": times, "cell": np.arange(cells)}, name="sst")


def eigenvalues(field, count):
    """Of the anomalies from the monthly means, in float64."""
    months, gram = np.eye(12)[field.time.dt.month.values - 1], np.zeros((len(field), len(field)))
    for start in range(0, field.shape[1], _PANEL):
        panel = field.values[:, start : start + _PANEL].astype(np.float64)
        panel -= months @ (months.T @ panel / months.sum(axis=0)[:, None])
        gram += panel @ panel.T
    leading = len(gram) - count, len(gram) - 1
    return scipy.linalg.eigvalsh(gram, subset_by_index=leading)[::-1] / (len(field) - 1)


class Stopwatch:
    def __init__(self):
        self.wall = self.cpu = 0.0

    def __enter__(self):
        self.wall, self.cpu = self.wall - time.perf_counter(), self.cpu - time.process_time()

    def __exit__(self, *error):
        self.wall, self.cpu = self.wall + time.perf_counter(), self.cpu + time.process_time()


@click.command()
@click.option("--cells", default=100_000, show_default=True)
@click.option("--first", default=3653, show_default=True, help="Days in the first fit.")
@click.option("--days", default=365, show_default=True, help="Daily updates.")
@click.option("-k", "modes", default=10, show_default=True, help="Modes.")
@click.option("--memory", default=None, help="The budget. By default a quarter of the machine's.")
@click.option("--cron", is_flag=True, help="Load and save the model each day, and save each refit.")
def main(cells, first, days, modes, memory, cron):
    """Add a day at a time to a field with a monthly climatology. Refits are timed on three of the days."""
    field = daily_field(first + days, cells)
    options = {"n_components": modes, "climatology": "month", "memory": memory, "progress": False}
    updates, refits, refined, sizes = Stopwatch(), Stopwatch(), 0, []
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", sp.errors.AccuracyWarning)
        path, model = Path(folder, "model.nc"), sp.PCA(**options).fit(field[:first])
        model.save(path)
        sizes.append(path.stat().st_size)
        for stop in range(first + 1, first + days + 1):
            with updates:
                model = sp.load(path) if cron else model
                refined += model.update(field[:stop]).report_.solver != "incremental"
                if cron:
                    model.save(path)
            if not cron and (first + days - stop) % 30 == 0:
                model.save(path)
            sizes.append(path.stat().st_size)
        for stop in (first + 1, first + days // 2, first + days):
            with refits:
                refit = sp.PCA(**options).fit(field[:stop])
                if cron:
                    refit.save(path)
    error = np.abs(model.explained_variance_ / eigenvalues(field, modes) - 1).max()
    bound = float(model.spectrum().solver_error.max())
    click.echo(f"error {error:.1e}; solver_error {bound:.1e}, {bound / error:.1f} times that")
    click.echo(f"{refined} refines (or exact days), {len(warned)} warnings")
    click.echo(f"model {sizes[0] / 1e6:.0f} MB at first, at most {max(sizes) / sizes[0]:.2f} times that")
    for clock in ("wall", "cpu"):
        ours, theirs = getattr(updates, clock), getattr(refits, clock) * days / 3
        click.echo(f"{clock}: updates {ours:.0f} s, daily refits {theirs:.0f} s, ratio {ours / theirs:.3f}")


if __name__ == "__main__":
    main()
