"""Dense float64 answers for the models of waves, from their definitions, and data to try them on."""

import numpy as np
import pandas as pd
import xarray as xr
from scipy.signal import hilbert


def analytic(values, padding="exp"):
    """The analytic signal of each column, with the padding written out."""
    n = len(values)
    if padding is None:
        return hilbert(values, axis=0)
    times = np.arange(-n, 2 * n)
    line = np.vander(times, 2) @ np.polyfit(np.arange(n), values, 1)
    rest, decay = values - line[n : 2 * n], np.exp(-np.arange(n) / (0.2 * n))[:, None]
    padded = line + np.concatenate([rest[0] * decay[::-1], rest, rest[-1] * decay])
    quadrature = hilbert(padded, axis=0).imag[n : 2 * n]
    return values + 1j * (quadrature - quadrature.mean(axis=0))


def turned(rows):
    """Each row with its largest entry real and positive."""
    largest = rows[np.arange(len(rows)), np.abs(rows).argmax(axis=1), None]
    return rows * np.abs(largest) / largest


def complex_modes(signal, k):
    """The variances, their shares, the components and the scores."""
    _, singular, rows = np.linalg.svd(signal, full_matrices=False)
    rows, variances = turned(rows[:k]), singular**2 / (len(signal) - 1)
    return variances[:k], variances[:k] / variances.sum(), rows, signal @ rows.conj().T


def oscillations(anomalies, n_pca, follows=None):
    """The eigenvalues and patterns of a least-squares propagator, by eigenvalue, one of each pair."""
    axes = np.linalg.svd(anomalies, full_matrices=False).Vh[:n_pca]
    scores = anomalies @ axes.T
    steps = np.arange(len(scores) - 1) if follows is None else np.flatnonzero(follows)
    values, vectors = np.linalg.eig(np.linalg.lstsq(scores[steps], scores[steps + 1])[0].T)
    order = [index for index in np.argsort(values) if values[index].imag >= 0]
    return values[order], turned(vectors.T[order] @ axes)


def driven(n, eigenvalue, random):
    """A complex series that noise drives, and that each step multiplies by `eigenvalue`."""
    series = random.normal(size=n) + 1j * random.normal(size=n)
    for step in range(1, n):
        series[step] += eigenvalue * series[step - 1]
    return series


def waves(n, p, seed=0, noise=0.3):
    """Four damped waves of falling strength, in noise."""
    random = np.random.default_rng(seed)
    values = noise * random.normal(size=(n, p))
    for number in range(4):
        series = driven(n, 0.9 * np.exp(0.3j * (number + 1)), random) / (number + 1)
        values += np.outer(series, random.normal(size=p) + 1j * random.normal(size=p)).real
    return values


def ocean(n, lat, lon, seed=0):
    """Monthly waves about 280 K, with a seasonal cycle and some land."""
    time, random = pd.date_range("2000-01-01", periods=n, freq="MS"), np.random.default_rng(seed + 1)
    values = 280 + waves(n, lat * lon, seed) + 3 * random.normal(size=(12, lat * lon))[time.month - 1]
    values[:, 3::7] = np.nan
    coords = {"time": time, "lat": np.linspace(-60, 70, lat), "lon": np.linspace(0, 360, lon, endpoint=False)}
    return xr.DataArray(values.reshape(n, lat, lon), coords, name="sst", attrs={"units": "K"})


def prepared(data, base=slice(None), standardize=False):
    """The centred anomalies from monthly means, weighted by latitude, without the land."""
    means = data.sel(time=base).groupby("time.month").mean()
    anomalies = data.groupby("time.month") - means
    anomalies = anomalies - anomalies.mean("time")
    if standardize:
        anomalies = anomalies / np.sqrt((abs(anomalies) ** 2).sum("time") / (len(data) - 1))
    values = (anomalies * np.sqrt(np.cos(np.radians(data.lat)))).values.reshape(len(data), -1)
    return values[:, ~np.isnan(values[0])]


def unmasked(model):
    return model.components_[:, ~np.isnan(model.components_[0])]
