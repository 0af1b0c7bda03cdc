"""The maps of `regress`, against SciPy and least squares, and their significance, against simulation."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.signal import lfilter
from scipy.stats import false_discovery_control, linregress
from scipy.stats import t as student

import streampca as sp
from streampca.engine import Executor
from streampca.models.regression import passes
from streampca.stats.regression import Maps, Predictors, RegressionSums, discoveries


def red(rng, shape, rho=0.7):
    """Red noise along the first axis."""
    return lfilter([1], [1, -rho], rng.normal(size=(shape[0] + 30, *shape[1:])), axis=0)[30:]


def monthly(seed=0, n=96, members=()):
    """A field with a land cell, a trend and a seasonal cycle, and an index that it follows."""
    rng = np.random.default_rng(seed)
    time = xr.DataArray(pd.date_range("1990", periods=n, freq="MS"), dims="time")
    index = xr.DataArray(red(rng, (n,)), {"time": time}) + np.sin(time.dt.month) + np.arange(n) / 50
    dims = ("time", *["member"] * len(members), "lat", "lon")
    data = xr.DataArray(red(rng, (n, *members, 3, 4)), {"time": time, "lat": [0, 10, 20]}, dims)
    data = data + 1e5 + index * xr.DataArray([0, 0.5, -1, 2], dims="lon") + 3 * np.cos(time.dt.month)
    data[..., 0, 0] = np.nan
    return data.rename("sst").assign_attrs(units="K"), index


def least_squares(values, index, design):
    """Each column's slope for a unit of the index, and partial correlation, over the rows that it has."""
    slopes, correlations = np.full((2, values.shape[1]), np.nan)
    for column, y in enumerate(values.T):
        if (used := ~np.isnan(y + index)).any():
            both = np.c_[index, y - y[used][0]][used]
            x, y = (both - design[used] @ np.linalg.lstsq(design[used], both)[0]).T
            slopes[column], correlations[column] = x @ y / (x @ x), np.corrcoef(x, y)[0, 1]
    return slopes, correlations


def test_slope_and_correlation_are_those_of_linregress():
    data, index = monthly()
    maps = sp.regress(data, index)
    assert list(maps) == ["slope", "correlation", "n_effective", "p_value", "significant"]
    assert (maps["slope"].dims, maps["slope"].units, maps["significant"].dtype) == (("lat", "lon"), "K", bool)
    assert "units" not in maps["correlation"].attrs
    fits = [linregress(index, column) for column in data.values.reshape(96, -1).T]
    np.testing.assert_allclose(
        maps["slope"].values.ravel(), [f.slope * np.std(index.values, ddof=1) for f in fits]
    )
    np.testing.assert_allclose(maps["correlation"].values.ravel(), [f.rvalue for f in fits])
    r, dof = maps["correlation"].values, maps["n_effective"].values - 2
    np.testing.assert_allclose(maps["p_value"], 2 * student.sf(abs(r) * np.sqrt(dof / (1 - r**2)), dof))
    assert maps["significant"][:, 3].all()
    assert not maps["significant"][0, 0]


def test_a_real_file_on_its_own_scores_gives_the_loadings(shared):
    path = shared / "sst_ndjfm_anom.nc"
    pca = sp.PCA(2, weights="coslat").fit(path)
    maps = sp.regress(path, pca.transform(path))
    np.testing.assert_allclose(maps["slope"], pca.loadings("covariance"), atol=1e-5)
    np.testing.assert_allclose(maps["correlation"], pca.loadings("correlation"), atol=1e-5)


@pytest.mark.parametrize("seed", [0, 1, 2, 5])
def test_any_chunks_gaps_and_design_give_least_squares(seed, monkeypatch):
    rng, members = np.random.default_rng(seed), (3,) * (seed % 2)
    data, index = monthly(seed, members=members)
    data = data.where((rng.random(data.shape) > 0.2) | (np.arange(3) == 2)[:, None])
    data[:40, ..., 1, 1] = data[5] = data[2::12, ..., 1, 2] = index[rng.choice(96, 9)] = np.nan
    options = {"climatology": [None, "month", "season"][seed % 3], "detrend": seed // 2}
    options["dim"] = data.dims[:-2][:: 1 if seed < 3 else -1]
    maps = sp.regress(data, index, **options)

    month, count = np.repeat(data["time"].dt.month.values, 3 if members else 1), data[..., 0, 0].size
    groups = {None: 0 * month, "month": month, "season": month % 12 // 3}[options["climatology"]]
    days = np.repeat((data["time"] - data["time"][48]).dt.days.values, count // 96)
    design = np.c_[groups[:, None] == np.unique(groups), np.vander(days / 1e3, seed // 2 + 1)]
    slopes, correlations = least_squares(
        data.values.reshape(count, -1), index.values.repeat(count // 96), design
    )
    np.testing.assert_allclose((maps["slope"] / maps["index_std"]).values.ravel(), slopes, atol=1e-9)
    np.testing.assert_allclose(maps["correlation"].values.ravel(), correlations, atol=1e-9)

    monkeypatch.setattr(passes, "_SUB_BLOCK", 60)
    chunks = {dim: int(rng.integers(1 + size // 8, size + 1)) for dim, size in data.sizes.items()}
    for cut in (data, data.chunk(chunks), data.isel(time=slice(None, None, -1))):
        xr.testing.assert_allclose(sp.regress(cut, index, **options), maps, rtol=1e-7)


def test_harmonics_and_the_cycles_of_members_leave_the_index_too():
    rng, time = np.random.default_rng(8), xr.date_range("2001", periods=800, calendar="noleap")
    angles = 2 * np.pi * np.arange(800)[:, None] / 365 * [1, 2]
    cycle = np.c_[np.ones(800), np.cos(angles), np.sin(angles)]
    values = rng.normal(size=(2, 800, 4)) + cycle @ rng.normal(size=(2, 5, 4))
    data = xr.DataArray(values, {"model": ["a", "b"], "time": time}, ("model", "time", "x"))
    options = {"dim": ("model", "time"), "climatology": "model", "harmonics": 2}
    maps, rows = sp.regress(data[..., 1:], data[..., 0], **options), values.reshape(-1, 4)
    expected = least_squares(rows[:, 1:], rows[:, 0], np.kron(np.eye(2), cycle))[1]
    np.testing.assert_allclose(maps["correlation"], expected)
    based = sp.regress(data[..., 1:], data[..., 0], base_period=("2001", "2001"), **options)
    xr.testing.assert_allclose(based, maps)


def test_a_given_climatology_is_subtracted_and_costs_no_samples(tmp_path):
    data, index = monthly()
    (means := data.groupby("time.month").mean()).to_netcdf(path := tmp_path / "means.nc")
    expected = sp.regress(data[:10] - means.values[:10], index)
    for given in (means, path):
        xr.testing.assert_allclose(sp.regress(data[:10], index, climatology=given), expected)
    with pytest.raises(sp.InputError, match="input"):
        sp.regress(data, index, climatology=path, out=path, overwrite=True)
    with pytest.raises(sp.InputError, match="NaN or infinite"):
        sp.regress(data, index, climatology=means.where(means["lat"] > 0))


def test_sums_merge_in_any_order_to_the_anomalies_serial_correlation():
    rng, ticks = np.random.default_rng(1), np.arange(90) // 3 * 12 + np.arange(90) % 3
    values, index, groups = red(rng, (90, 5)) + 1e6, red(rng, (90, 1)), np.arange(90) % 3
    values[rng.random(values.shape) < 0.15] = values[:50, 0] = np.nan
    trend = np.vander(ticks / 300, 2)
    predictors = Predictors.of(np.ones(90, bool), index, groups, trend, ticks)
    total = RegressionSums.empty(predictors, 5)
    for rows in rng.permutation(np.arange(90).reshape(-1, 5)):
        (part := RegressionSums.empty(predictors, 5)).add(values[rows], rows, predictors, np.empty((5, 5)))
        total = part.merge(total, predictors)
    assert not len(total.ends.samples)
    design, sizes = np.c_[groups[:, None] == [0, 1, 2], ticks], []
    for y in values.T - 1e6:
        anomalies = y - design @ np.linalg.lstsq(design[y == y], y[y == y])[0]
        changes = np.diff(anomalies)[np.diff(ticks) == 1]
        rho, count = 1 - np.nanmean(changes**2) / np.nanmean(anomalies**2) / 2, np.sum(y == y)
        sizes.append(predictors.noise.effective_size(rho, count, np.sum(changes == changes), 4)[0])
    np.testing.assert_allclose(Maps(*total.maps(predictors)).n_effective[0], sizes)


def test_tasks_take_neighbouring_blocks_so_that_few_samples_wait(monkeypatch):
    data, index = monthly(members=(4,))
    waiting, combine = [], passes._combine

    def counting(predictors, *states):
        waiting.extend(sum(len(s[0].ends.samples) for _, s in state.open.values()) for state in states)
        return combine(predictors, *states)

    monkeypatch.setattr(passes, "_SUB_BLOCK", 12)
    monkeypatch.setattr(passes, "_combine", counting)
    monkeypatch.setattr(Executor, "following", lambda self, plan: Executor(self.memory, 3, 3))
    sp.regress(data[:30].chunk(time=1, member=1), index, dim=("time", "member"))
    assert 0 < max(waiting) <= 4  # two ends of two members


def test_sums_too_large_for_the_budget_give_way_to_whole_series(tmp_path, monkeypatch):
    rng, time = np.random.default_rng(2), pd.date_range("2001", periods=1095)
    data = xr.DataArray(rng.normal(size=(1095, 1500)).astype("f4"), {"time": time}, ("time", "x"), "t")
    data[:, :9] = np.nan
    data.to_netcdf(path := tmp_path / "t.nc", encoding={"t": {"chunksizes": (50, 1500)}})
    index, axes, partition = data[:, 9].to_series(), [], Executor.partition
    monkeypatch.setattr(Executor, "partition", lambda *a: axes.append(a[2].axis) or partition(*a))
    maps = [sp.regress(path, index, climatology="dayofyear", memory=memory) for memory in ("1GB", "40MB")]
    assert axes == [None, "columns"]
    xr.testing.assert_allclose(*maps)
    with pytest.raises(sp.InputError, match=r"give memory='\d+MB'"):
        sp.regress(path, index, climatology="dayofyear", memory="1MB")


@pytest.mark.parametrize(("n", "rho"), [(40, 0.7), (70, 0.7), (200, 0.7), (40, 0)])
def test_independent_noise_is_significant_as_often_as_alpha_says(n, rho):
    rng = np.random.default_rng(n)
    maps = sp.regress(red(rng, (n, 500), rho), red(rng, (n, 100), rho))
    assert 0.04 < (maps["p_value"] < 0.05).mean() < 0.06
    assert maps["significant"].any("feature").mean() <= 0.1
    assert maps["n_effective"].mean() == pytest.approx(n * (1 - rho**2) / (1 + rho**2), rel=0.1, abs=6)


def test_a_signal_is_found_with_few_false_discoveries():
    rng = np.random.default_rng(3)
    index, signal = red(rng, (200,)), np.arange(2000) < 400
    found = sp.regress(red(rng, (200, 2000)) + 0.6 * np.outer(index, signal), index)["significant"].values
    assert found[signal].mean() > 0.9
    assert found[~signal].sum() < 0.07 * found.sum()


def test_only_consecutive_samples_of_one_member_count_as_correlated():
    rng, time = np.random.default_rng(4), pd.date_range("1900", periods=1200, freq="MS")
    values = xr.DataArray(red(rng, (1200, 201)), {"time": time}, ("time", "x"))
    # The means of red noise over pairs that are 0, 1 and 2 steps apart.
    expected = 300 / (1 + 2 * (2 * 0.49 + 0.49**2) / 3)
    winters = sp.regress(values[:, 1:], values[:, 0], months="JFM")
    assert winters["n_effective"].mean() == pytest.approx(expected, rel=0.1)
    sparse = values[:, 0].where(np.arange(1200) % 2)
    xr.testing.assert_allclose(sp.regress(values, sparse), sp.regress(values[1::2], sparse[1::2]))
    runs = xr.DataArray(red(rng, (3, 100, 201)), {"time": time[:3]}, ("time", "member", "x"))
    members = sp.regress(runs[..., 1:], runs[..., 0], dim=("time", "member"))
    assert members["n_effective"].mean() == pytest.approx(expected, rel=0.1)


def test_what_is_removed_costs_degrees_of_freedom():
    rng, time = np.random.default_rng(5), pd.date_range("1990", periods=36, freq="MS")
    data = xr.DataArray(rng.normal(size=(36, 500)), {"time": time}, ("time", "x"))
    maps = sp.regress(data, rng.normal(size=(36, 40)), climatology="month", detrend=1)
    assert maps["n_effective"].max() == 36 - 12
    assert 0.035 < (maps["p_value"] < 0.05).mean() < 0.06


def test_discoveries_are_those_of_scipy():
    p_values = np.random.default_rng(6).random(300) ** 3
    expected = false_discovery_control(p_values) <= 0.1
    np.testing.assert_array_equal(discoveries(np.r_[p_values, np.nan], 0.1), np.r_[expected, False])


def test_each_variable_and_index_has_its_own_map_and_samples():
    data, index = monthly()
    other = data[:, 1].drop_vars("lat").rename(lon="station") ** 2
    table = pd.DataFrame(
        {"nao": index.to_series(), "pdo": index.to_series().shift(30), "amo": index.values**2}
    )
    maps = sp.regress(xr.Dataset({"sst": data, "rain": other}), table)
    assert maps["n_samples"].values.tolist() == [96, 66, 96]
    for mode in table:
        for name, variable in (("sst", data), ("rain", other)):
            for statistic, expected in sp.regress(variable, table[mode].dropna()).items():
                np.testing.assert_allclose(maps[f"{statistic}_{name}"].sel(mode=mode), expected)


def test_cells_that_are_constant_or_nearly_empty():
    values, index = np.random.default_rng(7).normal(size=(20, 3)), np.arange(20.0) % 7
    values[:, 0], values[2:, 1], values[:, 2] = 0.1, np.nan, 3 * index
    maps = sp.regress(values, index)
    np.testing.assert_allclose(maps["slope"], [0, np.nan, 3 * index.std(ddof=1)])
    np.testing.assert_allclose(maps["correlation"], [np.nan, np.nan, 1])
    assert maps["significant"].values.tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d, i: (d.where(d["time"] != d["time"][7], np.inf), i, {}), "infinite value .* lat=0"),
        (lambda d, i: (d, i.where(i < 2, np.inf), {}), "infinite value .* the index"),
        (lambda d, i: (d, 0 * i + 0.1, {}), "constant"),
        (lambda d, i: (d, np.sin(i["time"].dt.month), {"climatology": "month"}), "constant once"),
        (lambda d, i: (d, i[:13], {"climatology": "month"}), "13 samples in common"),
        (lambda d, i: (d, i * np.nan, {}), "no value"),
        (lambda d, i: (d[[1, 0, 2, 3]], i, {}), "sort the data"),
        (lambda d, i: (d[:2], i, {}), "needs 3 samples"),
        (lambda d, i: (i, d, {}), "field comes first"),
        (lambda d, i: (iter([d]), i, {}), "iterator"),
        (lambda d, i: (d, i, {"alpha": 5}), "alpha=5"),
        (lambda d, i: (d, i, {"weights": "coslat"}), "no option 'weights'"),
    ],
)
def test_refusals(change, message):
    data, index, options = change(*monthly())
    with pytest.raises(sp.InputError, match=message):
        sp.regress(data, index, **options)
