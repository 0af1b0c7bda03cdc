import tracemalloc

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from known_spectra import distances, eigensystem, planted
from scipy.stats import multivariate_normal
from sklearn.decomposition import PCA as Peer

import streampca as sp


@pytest.fixture
def field():
    rng = np.random.default_rng(0)
    values = (
        planted(rng, 240, 48).reshape(240, 6, 8) + 280 + 5 * np.sin(np.arange(240) * np.pi / 6)[:, None, None]
    )
    values[:, :2, :3] = np.nan
    coords = {
        "time": pd.date_range("2000", periods=240, freq="MS"),
        "lat": np.linspace(-60, 60, 6),
        "lon": np.arange(8.0),
    }
    return xr.DataArray(values, coords, name="sst", attrs={"units": "K"})


@pytest.mark.parametrize(("dtype", "unit"), [("f8", 1), ("f4", 1), ("f4", 1e25), ("f4", 1e-25)])
@pytest.mark.parametrize("spread", [1, 1e3, 1e6])
def test_distances_match_the_definitions(dtype, unit, spread):
    data = ((np.random.default_rng(0).normal(size=(200, 8)) * np.r_[spread, np.ones(7)] + 1e3) * unit).astype(
        dtype
    )
    exact = data.astype(float)
    result = sp.PCA(3).fit(exact).monitor(data)
    expected = distances(eigensystem(exact, 3), exact - exact.mean(0))
    np.testing.assert_allclose([result.t2, result.q], expected, rtol=1e-4)
    assert (result.alarm == (result.t2 > result.t2_limit) | (result.q > result.q_limit)).all()


@pytest.mark.parametrize("chunks", [None, {"time": 50}, {"lon": 2}])
def test_labelled_data_is_aligned_and_stays_lazy(field, chunks):
    pca = sp.PCA(4, weights="coslat", climatology="month", whiten=True).fit(field)
    scores = pca.transform(field)
    residual = (field - pca.inverse_transform(scores)) ** 2 * np.cos(np.deg2rad(field.lat))
    turned = field.isel(lat=slice(None, None, -1)).transpose("lon", "time", "lat")
    result = pca.monitor(turned if chunks is None else turned.chunk(chunks), contributions=True)
    assert isinstance(result.q.data, da.Array) == (chunks is not None)
    xr.testing.assert_allclose(result.t2, (scores**2).sum("mode"))
    xr.testing.assert_allclose(result.q, residual.sum(["lat", "lon"]))
    xr.testing.assert_allclose(result.q_contribution, residual)
    xr.testing.assert_allclose(result.t2_contribution.sum(["lat", "lon"]), result.t2)


def test_rows_too_long_for_the_budget_are_summed_in_parts():
    data = planted(np.random.default_rng(1), 300, 3000)
    pca = sp.PCA(5).fit(data)
    whole = pca.monitor(data)
    xr.testing.assert_allclose(pca.set_params(memory="5MB").monitor(da.from_array(data, (300, 100))), whole)


def test_a_fault_raises_an_alarm_and_is_traced_to_its_variable(field):
    both = xr.Dataset({"sst": field, "wind": field.isel(lat=4, drop=True) ** 2 / 500})
    pca, faulty = sp.PCA(6).fit(both), both.isel(time=[7]).copy(deep=True)
    faulty["wind"][0, 5] += 30
    result = pca.monitor(faulty, contributions=True)
    assert result.alarm.item()
    assert result.q_contribution_wind[0, 5] > result.q / 2


@pytest.mark.parametrize("suffix", [".nc", ".zarr", ".csv"])
def test_written_results_match(field, tmp_path, suffix):
    field.to_netcdf(tmp_path / "sst.nc")
    pca, out = sp.PCA(4).fit(field), tmp_path / f"monitor{suffix}"
    pca.monitor(tmp_path / "sst.nc", contributions=suffix != ".csv", out=out)
    found = pd.read_csv(out) if suffix == ".csv" else xr.load_dataset(out)
    for name, values in pca.monitor(field).items():
        np.testing.assert_allclose(found[name].astype(float), values.astype(float))
    with pytest.raises(sp.InputError, match="overwrite"):
        pca.monitor(field, out=out)


def test_gaps_follow_the_policy():
    data = planted(np.random.default_rng(2), 100, 12, 2)
    new = data[:3].copy()
    new[0], new[1, 4] = np.nan, np.nan
    with pytest.raises(sp.InputError, match="gap"):
        sp.PCA(2).fit(data).monitor(new)
    pca = sp.PCA(2, missing="mean").fit(data)
    result, present = pca.monitor(new), np.arange(12) != 4
    squares = np.linalg.lstsq(pca.components_.T[present], (new[1] - pca.mean_)[present])[1]
    np.testing.assert_allclose(result.q, [np.nan, squares[0], pca.monitor(data).q[2]])
    assert np.isnan(pca.score_samples(new)).tolist() == [True, True, False]
    assert pca.score(new) == pytest.approx(pca.score(data[2:3]))


def test_a_model_without_honest_limits_says_so():
    data = np.random.default_rng(3).normal(size=(12, 40))
    with pytest.warns(UserWarning, match="fewer modes"):
        result = sp.PCA().fit(data).monitor(data)
    assert np.isnan([result.t2_limit, result.q_limit]).all()


@pytest.mark.parametrize("solver", ["gram", "randomized", "incremental"])
@pytest.mark.parametrize(("n", "p", "modes", "new"), [(150, 600, 5, 3000), (500, 2000, 20, 2000)])
def test_false_alarms_after_each_solver(solver, n, p, modes, new):
    rng, spread, rates = np.random.default_rng(4), np.arange(1, p + 1) ** -0.5, []
    for _ in range(4):
        pca = sp.PCA(modes, solver=solver).fit(rng.normal(size=(n, p)) * spread)
        result = pca.monitor(rng.normal(size=(new, p)) * spread)
        rates.append([(result.t2 > result.t2_limit).mean(), (result.q > result.q_limit).mean()])
    assert all(0.005 <= rate <= 0.02 for rate in np.mean(rates, axis=0))


@pytest.mark.parametrize("k", [1, 4, 10])
def test_log_likelihood_agrees_with_scikit_learn(k):
    data = planted(np.random.default_rng(5), 100, 10)
    pca, peer = sp.PCA(k).fit(data), Peer(k).fit(data)
    np.testing.assert_allclose(pca.score_samples(data), peer.score_samples(data))
    assert pca.score(da.from_array(data, 30)) == pytest.approx(peer.score(data))


def test_log_likelihood_is_a_density_in_the_units_of_the_data():
    data = planted(np.random.default_rng(6), 15, 40) * np.arange(1, 41)
    system, scale = eigensystem(data, 3, standardize=True), data.std(0, ddof=1)
    noise = system.values[3:].sum() / 37
    correlation = system.vectors.T * (system.values[:3] - noise) @ system.vectors + noise * np.eye(40)
    expected = multivariate_normal(data.mean(0), correlation * np.outer(scale, scale)).logpdf(data)
    np.testing.assert_allclose(sp.PCA(3, standardize=True).fit(data).score_samples(data), expected)
    with pytest.raises(sp.InputError, match="fewer modes"):
        sp.PCA(14).fit(data).score(data)


def peak_of(call):
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("columns", [None, 20])
def test_gappy_samples_are_scored_inside_the_budget(columns):
    rng = np.random.default_rng(7)
    data = rng.normal(size=(4000, 40))
    pca = sp.PCA(30, missing="mean").fit(data[:200]).set_params(memory="8MB")
    data[::50, 3] = data[::100, 25] = np.nan
    given = data if columns is None else da.from_array(data, (-1, columns))
    scores, peak = peak_of(lambda: np.asarray(pca.transform(given)))
    assert peak < 8e6
    for row in 1, 50, 3900:
        present = ~np.isnan(data[row])
        expected = np.linalg.lstsq(pca.components_.T[present], (data[row] - pca.mean_)[present])[0]
        np.testing.assert_allclose(scores[row], expected)


def test_limits_take_little_memory():
    data = np.random.default_rng(8).normal(size=(100, 20))
    pca = sp.PCA(3).fit(data)
    assert peak_of(lambda: pca.monitor(data))[1] < 5e6
