"""Q against its definition, for constant features and for outliers."""

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import streampca as sp


def sensors(n=300, p=8, noise=0.3):
    random = np.random.default_rng(0)
    return random.normal(size=(n, 2)) @ random.normal(size=(2, p)) + random.normal(0, noise, (n, p))


def squared_residuals(train, new, multiplier, k=2):
    train, new = train.astype(float), new.astype(float)
    axes = np.linalg.svd((train - train.mean(axis=0)) * multiplier, full_matrices=False).Vh[:k]
    anomalies = (new - train.mean(axis=0)) * multiplier
    return (anomalies - anomalies @ axes.T @ axes) ** 2


def with_stuck_sensors():
    """The last two features are constant, and then jump in the second and third new sample."""
    train = sensors()
    train[:, -2:] = 0.5
    new = train[:3].copy()
    new[1, -1], new[2, -2] = 1e6, 30
    return train, new, np.r_[train[:, :-2].std(axis=0, ddof=1), 1, 1]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("weights", [None, [1, 2, 0, 1, 1, 1, 0, 3]])
def test_a_constant_feature_counts_by_its_weight(tmp_path, dtype, weights):
    train, new, scale = with_stuck_sensors()
    train, new = train.astype(dtype), new.astype(dtype)
    model = sp.PCA(2, standardize=True, weights=weights).fit(train)
    model.save(tmp_path / "model.nc", state=False)
    expected = squared_residuals(train, new, np.divide(weights or 1, scale))
    for each in (model, model.rotate(), sp.load(tmp_path / "model.nc")):
        result = each.monitor(new, contributions=True)
        assert_allclose(result.q, expected.sum(axis=1), rtol=1e-4)
        assert_allclose(result.q_contribution, expected, rtol=1e-4, atol=1e-6)
        assert_allclose(result.t2, model.monitor(train[:3]).t2, rtol=1e-5)
        assert list(result.alarm) == [False, True, weights is None]


def test_a_constant_variable_counts():
    train, new, _ = with_stuck_sensors()

    def dataset(values):
        return xr.Dataset({"a": (("time", "x"), values[:, :-2]), "b": (("time", "y"), values[:, -2:])})

    model = sp.PCA(2, standardize="variable").fit(dataset(train))
    scale = np.r_[np.full(6, np.sqrt(train.var(axis=0, ddof=1).sum())), 1, 1]
    assert_allclose(model.monitor(dataset(new)).q, squared_residuals(train, new, 1 / scale).sum(axis=1))


@pytest.mark.parametrize("route", ["array", "split rows", "gaps"])
@pytest.mark.parametrize("features", [8, 40_000])
def test_q_of_float32_outliers_along_the_modes(route, features):
    train = sensors(40, features, noise=0.5).astype("f4")
    model = sp.PCA(2, missing="mean", tol=1e-10).fit(train)
    sizes = np.geomspace(0.1, 1e4, 40)[:, None] * np.sqrt(features)
    new = (train + sizes * model.components_[0]).astype("f4")
    anomalies, axes = new - model.mean_.astype(float), model.components_.astype(float)
    if route == "gaps":
        new[:, 0], anomalies, axes = np.nan, anomalies[:, 1:], axes[:, 1:]
    expected = np.linalg.lstsq(axes.T, anomalies.T)[1]
    if route == "split rows":
        new, model = da.from_array(new, (-1, features // 4)), model.set_params(memory=200 * features)
    assert_allclose(model.monitor(new).q, expected, rtol=1e-4)


def test_q_of_a_float32_sample_whose_square_overflows():
    train = sensors().astype("f4")
    new = train[:2].copy()
    new[1, 3] = 1e25
    result = sp.PCA(2).fit(train).monitor(new)
    assert_allclose(result.q, squared_residuals(train, new, 1).sum(axis=1), rtol=1e-4)


def test_contributions_of_a_float32_outlier():
    train = sensors().astype("f4")
    model = sp.PCA(2, tol=1e-10).fit(train)
    new = (train[:5] + 1e5 * model.components_[0]).astype("f4")
    found = model.monitor(new, contributions=True).q_contribution
    assert_allclose(found, squared_residuals(train, new, 1), rtol=1e-4, atol=1e-8)
