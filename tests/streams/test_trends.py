"""A trend of high degree, from batches that are short beside the record."""

import numpy as np
import pytest
import xarray as xr
from numpy.polynomial.legendre import legvander
from numpy.testing import assert_allclose

import streampca as sp

DEGREE, MODES = 6, 3


def record(trend, n=300, p=6):
    random = np.random.default_rng(0)
    noise = random.normal(size=(n, p)) * np.geomspace(1, 0.1, p)
    values = noise + trend * legvander(np.linspace(-1, 1, n), DEGREE) @ random.normal(size=(DEGREE + 1, p))
    return xr.DataArray(values, {"time": xr.date_range("2000", periods=n)}, ["time", "x"], name="v")


def residuals(data, weights):
    """Times root weights. Gram-Schmidt on times the last polynomial gives orthogonal ones for any weights."""
    root, times = np.sqrt(weights, dtype=np.longdouble), np.arange(len(data), dtype=np.longdouble)
    basis, values = (root / np.linalg.norm(root))[None], data.values * root[:, None]
    for _ in range(DEGREE):
        column = times * basis[-1]
        for _ in range(2):
            column -= basis @ column @ basis
        basis = np.vstack([basis, column / np.linalg.norm(column)])
    return (values - basis.T @ (basis @ values)).astype(float)


def check(model, data, weights=None):
    weights = np.ones(len(data)) if weights is None else weights
    left, singular, _ = np.linalg.svd(residuals(data, weights), full_matrices=False)
    error = np.abs(model.explained_variance_ * (weights.sum() - 1) / singular[:MODES] ** 2 - 1)
    estimate = model.spectrum().solver_error.values
    assert (error <= estimate).all() and estimate.max() < 1e-6
    scores = model.transform(data).values * np.sqrt(weights)[:, None]
    assert_allclose(np.abs(scores), np.abs(left * singular)[:, :MODES], atol=1e-6)


def batches(data, length, order):
    parts = [data[start : start + length] for start in range(0, len(data), length)]
    places = np.arange(len(parts))
    orders = {"forward": places, "back": places[::-1], "mixed": np.random.default_rng(1).permutation(places)}
    return [parts[place] for place in orders[order]]


def streamed(parts, **options):
    model = sp.PCA(MODES, detrend=DEGREE, **options)
    for part in parts:
        model.partial_fit(part).spectrum()  # a solve empties the buffer, which would join the batches
    return model


@pytest.mark.filterwarnings("ignore::streampca.AccuracyWarning")  # the first samples leave almost nothing
@pytest.mark.parametrize("trend", [0, 1e4])
@pytest.mark.parametrize("order", ["forward", "back", "mixed"])
@pytest.mark.parametrize("length", [1, 10])
def test_batches_in_any_order(trend, order, length):
    data = record(trend)
    check(streamed(batches(data, length, order)), data)


@pytest.mark.parametrize("order", ["forward", "mixed"])
@pytest.mark.parametrize("length", [3, 30])
def test_merges(order, length):
    data = record(1e4)
    models = [sp.PCA(MODES, detrend=DEGREE).partial_fit(part) for part in batches(data, length, order)]
    check(sp.merge(models), data)


@pytest.mark.parametrize("start", ["fit", "partial_fit"])
def test_forgetting_far_from_the_first_batch(tmp_path, start):
    data = record(1)
    getattr(sp.PCA(MODES, detrend=DEGREE, half_life=6), start)(data[:200]).save(tmp_path / "model.nc")
    model = sp.load(tmp_path / "model.nc")
    for part in batches(data[200:], 10, "forward"):
        model.partial_fit(part).spectrum()
    check(model, data, 2 ** (np.arange(1 - len(data), 1) / 6))
