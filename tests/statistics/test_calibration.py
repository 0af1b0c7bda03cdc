"""Calibrated limits hold their rate, stay with the model, and allow for gaps."""

import tracemalloc
import warnings

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter
from scipy.stats import chi2

import streampca as sp

RESPONSE = np.random.default_rng(0).normal(size=(3, 12))


def plant(count, seed, persistence=0.0, tails=None, noise=0.5):
    """Twelve sensors that three causes drive. `tails` is the degrees of freedom of Student's t."""
    rng = np.random.default_rng(seed)
    shocks = lfilter([(1 - persistence**2) ** 0.5], [1, -persistence], rng.normal(size=(count + 100, 15)), 0)
    values = shocks[100:, :3] @ RESPONSE + noise * shocks[100:, 3:]
    return values / np.sqrt(rng.chisquare(tails, (count, 1)) / tails) if tails else values


def rates(result):
    return np.array([(result.t2 > result.t2_limit).mean(), (result.q > result.q_limit).mean()])


def limits(model, alpha=0.01):
    result = model.monitor(NORMAL[:1], alpha=alpha)
    return [result.t2_limit.item(), result.q_limit.item()]


TRAIN, NORMAL = plant(400, 1), plant(999, 2)


@pytest.mark.parametrize(("persistence", "tails"), [(0, 3), (0.9, None), (0.9, 3)])
def test_false_alarms_on_persistent_and_heavy_tailed_data(persistence, tails):
    pca, fresh = sp.PCA(3).fit(plant(300, 1, persistence, tails)), plant(30_000, 2, persistence, tails)
    found = [
        rates(pca.calibrate(plant(1000, seed, persistence, tails)).monitor(fresh)) for seed in range(3, 33)
    ]
    assert_allclose(np.mean(found, axis=0), 0.01, atol=0.003)


def test_tennessee_eastman(shared):
    runs = {path.stem: np.loadtxt(path) for path in (shared / "tennessee").glob("*.dat")}
    pca = sp.PCA(11, standardize=True).fit(runs.pop("d00").T).calibrate(runs.pop("d00_te"))
    assert max(pca.monitor(run[:160]).alarm.mean() for run in runs.values()) <= 0.03
    assert pca.monitor(runs["d04_te"][160:]).alarm.mean() >= 0.95


def test_independent_samples_give_their_order_statistics():
    pca = sp.PCA(3).fit(TRAIN)
    distances, found = pca.monitor(NORMAL), limits(pca.calibrate(NORMAL), 0.02)
    for values, limit in zip([distances.t2, distances.q], found, strict=True):
        assert np.sort(values)[-20] <= limit <= np.sort(values)[-19]
    assert limits(pca, 0.02) != found  # the original is unchanged


def test_a_long_record_is_read_inside_the_budget_and_chunks_do_not_matter():
    data = plant(400_000, 3)
    pca = sp.PCA(3, memory="24MB").fit(TRAIN)
    tracemalloc.start()
    chunked = pca.calibrate(da.from_array(data, (7000, 5), name=False))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 24e6 + data.nbytes  # Dask copies the array
    whole, distances = pca.set_params(memory=None).calibrate(data), pca.monitor(data)
    for alpha in 0.1, 0.001:
        assert_allclose(limits(chunked, alpha), limits(whole, alpha))
        assert_allclose(limits(whole, alpha), np.quantile([distances.t2, distances.q], 1 - alpha, 1), 0.01)


@pytest.mark.parametrize("state", [True, False])
def test_limits_are_saved(tmp_path, state):
    pca = sp.PCA(3).fit(TRAIN).calibrate(NORMAL)
    pca.save(tmp_path / "model.nc", state=state)
    loaded = sp.load(tmp_path / "model.nc")
    assert limits(loaded.partial_fit(NORMAL) if state else loaded, 0.03) == limits(pca, 0.03)


def test_limits_outlast_updates_but_not_a_change_of_modes():
    original = sp.PCA(0.8).fit(TRAIN)
    pca = original.calibrate(NORMAL)
    before, k = limits(pca), pca.n_components_
    others = [pca.flip(1), pca.rotate(), sp.merge([pca, sp.PCA(k).fit(plant(99, 5))])]
    pca.partial_fit(10 * np.random.default_rng(4).normal(size=(500, 12)))
    assert all(limits(model) == before for model in [pca, *others])
    assert (pca.n_components_, original.n_samples_seen_) == (k, 400)
    with pytest.warns(UserWarning, match="calibrate it again"):
        assert limits(pca.truncate(1)) != before
    assert limits(pca.fit(TRAIN)) == limits(original)


def test_what_cannot_be_calibrated_is_said():
    pca = sp.PCA(3).fit(TRAIN)
    for data, words in (TRAIN, "fitted to"), (NORMAL[:20], "only 20"), (NORMAL * np.nan, "only 0"):
        with pytest.raises(sp.InputError, match=words):
            pca.calibrate(data)
    pca = pca.calibrate(NORMAL)
    with pytest.warns(UserWarning, match="extrapolated"):
        assert np.greater(limits(pca, 1e-5), limits(pca, 0.002)).all()
    with pytest.raises(sp.InputError, match="alpha"):
        limits(pca, 1)
    with pytest.warns(UserWarning, match="Q has no limit"):
        assert np.isnan(limits(sp.PCA().fit(TRAIN).calibrate(NORMAL))[1])


# Gaps


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("lost", [[0], [1, 4, 7], [0, 2, 3, 5, 8]])
def test_false_alarms_keep_their_rate_through_a_dropout(lost, calibrated):
    noise = np.linspace(0.6, 1.2, 12)
    pca, data = sp.PCA(3).fit(plant(5000, 1, noise=noise)), plant(12_000, 2, noise=noise)
    pca = pca.calibrate(plant(20_000, 3, noise=noise)) if calibrated else pca
    data[:, lost] = np.nan
    assert_allclose(rates(pca.monitor(data, missing="project", alpha=0.02)), 0.02, rtol=0.5)


def test_equal_noise_gives_the_limit_of_chi_squared_in_any_blocks():
    pca, data = sp.PCA(3).fit(plant(50_000, 1)), NORMAL[:6].copy()
    data[np.triu_indices(6, 7, 12)] = np.nan
    result = pca.monitor(data, missing="project")
    assert_allclose(result.q_limit, 0.25 * chi2.isf(0.01, 9 - result.n_gaps), rtol=0.02)
    parts = pca.monitor(da.from_array(data, (4, 5)), missing="project")
    xr.testing.assert_allclose(parts, result)


def test_calibration_allows_for_its_own_gaps():
    pca, data = sp.PCA(3).fit(TRAIN), plant(20_000, 3)
    gappy = np.where(np.random.default_rng(4).random(data.shape) < 0.2, np.nan, data)
    assert_allclose(limits(pca.calibrate(gappy)), limits(pca.calibrate(data)), rtol=0.05)


@pytest.mark.parametrize("missing", ["raise", "drop_samples", "drop_features", "mean"])
@pytest.mark.parametrize("asked", [None, "project"])
def test_a_sample_that_is_not_checked_never_passes(missing, asked):
    data = np.zeros((5, 12))
    data[1], data[2, 2:], data[3:, 0], data[4, 5] = np.nan, np.nan, np.nan, 9
    pca = sp.PCA(3, missing=missing).fit(TRAIN)
    if missing == "raise" and asked is None:
        data = data[:2]
    expected = [False, True, True, missing == "drop_samples" and asked is None, True]
    assert_array_equal(pca.monitor(data, missing=asked).alarm, expected[: len(data)])


@pytest.mark.parametrize("method", ["partial_fit", "update"])
def test_a_dropped_sensor_is_named(method):
    times = pd.date_range("2024", periods=400, freq="h", name="time")
    table = pd.DataFrame(TRAIN, times).add_prefix("sensor")
    pca, last = sp.PCA(3, missing="drop_features").fit(table[:398]), table[398:].assign(sensor4=[1, np.nan])
    with pytest.warns(UserWarning, match="for good.*sensor4"):
        getattr(pca, method)(last)
    with pytest.warns(UserWarning, match="sensor4.*not monitored"):
        pca.monitor(table.iloc[:, ::-1])
    with warnings.catch_warnings(action="error"):
        pca.monitor(table.assign(sensor4=np.nan))


@pytest.mark.parametrize("options", [{}, {"standardize": True, "half_life": 40}, {"center": False}])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_model_that_is_solved_after_each_row_equals_the_fit(options, dtype):
    data, weights = (TRAIN[:150] + 1e4).astype(dtype), np.r_[np.ones(120), np.linspace(0.1, 3, 30)]
    pca = sp.PCA(3, solver="tsqr", **options).fit(data[:100])
    for row in range(100, 150):
        pca.monitor(data[[row]])
        pca.partial_fit(data[[row]], sample_weight=weights[[row]] if row >= 120 else None)
    whole = sp.PCA(3, solver="tsqr", **options).fit(data, sample_weight=weights)
    assert_allclose(pca.explained_variance_, whole.explained_variance_, rtol=1e-9)
    xr.testing.assert_allclose(
        pca.monitor(data), whole.monitor(xr.DataArray(data, dims=("sample", "feature")))
    )


@pytest.mark.parametrize("missing", ["drop_samples", "drop_features"])
def test_single_rows_give_the_fit_under_a_treatment_of_gaps(missing):
    data = TRAIN[:60].copy()
    data[[2, 50], 3] = np.nan
    pca = sp.PCA(3, missing=missing).fit(data[:30])
    for row in data[30:]:
        pca.partial_fit(row[None])
    whole = sp.PCA(3, missing=missing).fit(data)
    assert_allclose(pca.explained_variance_, whole.explained_variance_)
    assert pca.report_.skipped_samples == whole.report_.skipped_samples
