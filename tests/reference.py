"""Independent answers, and data with a known spectrum."""

import numpy as np
import pandas as pd
import xarray as xr


def anomalies(values, design=None, weights=None):
    """Residuals times root weights, centred in extended precision."""
    values = np.asarray(values, np.longdouble).reshape(len(values), -1)
    values = values[:, ~np.isnan(values).all(axis=0)]
    weights = np.ones(len(values)) if weights is None else np.asarray(weights, float)
    values = values - values[0]
    values = values - (weights[:, None] * values).sum(axis=0) / weights.sum()
    values = values.astype(float) * np.sqrt(weights)[:, None]
    if design is not None:
        design = np.column_stack([np.ones(len(values)), design]) * np.sqrt(weights)[:, None]
        values = values - design @ np.linalg.lstsq(design, values)[0]
    return values


def eigenvalues(values, *, standardize=False, multiplier=None, design=None, weights=None, ddof=1):
    residuals = anomalies(values, design, weights)
    divisor = (len(residuals) if weights is None else np.sum(weights)) - ddof
    if standardize:
        spread = np.sqrt((residuals**2).sum(axis=0) / divisor)
        residuals = residuals / np.where(spread > 0, spread, 1)
    if multiplier is not None:
        residuals = residuals * multiplier
    residuals = residuals.T if residuals.shape[1] > len(residuals) else residuals
    return np.linalg.svd(residuals, compute_uv=False) ** 2 / divisor


def assert_within(model, truth, tol=1e-6):
    """Each eigenvalue that `tol` binds is within it, and within its own `solver_error`."""
    found = model.spectrum()
    truth = truth[: found.sizes["mode"]]
    bound = truth >= 0.999e-16 * truth[0]
    error = np.abs(found.explained_variance.values[bound] / truth[bound] - 1)
    assert error.max() <= tol
    own_rounding = 8e-16 * np.sqrt(truth[0] / truth[bound])
    assert (error <= found.solver_error.values[bound] + own_rounding).all()


def with_singular_values(singular, n, p, seed=0):
    """Centred data with exactly these singular values."""
    random = np.random.default_rng(seed)
    left = random.standard_normal((n, len(singular)))
    left = np.linalg.qr(left - left.mean(axis=0))[0]
    return (left * singular) @ np.linalg.qr(random.standard_normal((p, len(singular))))[0].T


def decaying(n, p, seed=0, rank=60, noise=0.01):
    """Eigenvalues falling as 1/i, plus noise."""
    random = np.random.default_rng(seed)
    rank = min(rank, n, p)
    patterns = np.linalg.qr(random.standard_normal((p, rank)))[0].T / np.sqrt(np.arange(1, rank + 1))[:, None]
    return random.standard_normal((n, rank)) @ patterns + noise * random.standard_normal((n, p))


def field(n=120, lat=6, lon=8, seed=0, land=True, freq="MS"):
    """Temperatures with a seasonal cycle, a trend and some land."""
    time = pd.date_range("2000-01-01", periods=n, freq=freq)
    random = np.random.default_rng(1234)
    values = 285 + 5 * decaying(n, lat * lon, seed)
    values += np.outer(np.sin(time.month * np.pi / 6), random.normal(size=lat * lon))
    values += np.outer(np.linspace(0, 1, n), random.normal(size=lat * lon))
    if land:
        values[:, random.random(lat * lon) < 0.3] = np.nan
    coords = {"time": time, "lat": np.linspace(-70, 70, lat), "lon": np.arange(lon) * 360 / lon}
    return xr.DataArray(values.reshape(n, lat, lon), coords, name="sst", attrs={"units": "K"})


def seasons_and_trend(data, degree=1):
    months = np.eye(12)[data.time.dt.month.values - 1][:, 1:]
    elapsed = (data.time - data.time.mean()).values / np.timedelta64(3650, "D")
    return np.column_stack([months, *(elapsed**power for power in range(1, degree + 1))])
