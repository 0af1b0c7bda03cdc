from dataclasses import replace

import numpy as np
import pytest
import xarray as xr
from known_spectra import eigensystem, passes_over, planted, truncated
from scipy.signal import lfilter
from sklearn.covariance import ledoit_wolf, oas

import streampca as sp
from streampca.errors import InputError
from streampca.stats.uncertainty import anderson, bootstrap, north, separated, shrink, vector_errors

MIXING = (
    np.sqrt([16, 6, 2, 0.6, 0.4])[:, None] * np.linalg.qr(np.random.default_rng(0).normal(size=(5, 5)))[0]
)


def truth(standardize):
    covariance = MIXING.T @ MIXING
    scale = np.sqrt(np.diag(covariance)) if standardize else np.ones(5)
    return np.linalg.eigvalsh(covariance / np.outer(scale, scale))[::-1]


def coverage(intervals, values):
    return np.mean([(i.lower <= values) & (values <= i.upper) for i in intervals], axis=0)


@pytest.mark.parametrize("standardize", [False, True])
def test_anderson_intervals_cover(standardize):
    rng = np.random.default_rng(1)
    fits = [eigensystem(rng.normal(size=(500, 5)) @ MIXING, 3, standardize=standardize) for _ in range(1500)]
    rates = coverage([anderson(fit, 0.95) for fit in fits], truth(standardize)[:3])
    assert rates.min() >= 0.93
    assert rates.max() <= 0.97


@pytest.mark.parametrize(("standardize", "k"), [(False, 5), (False, 3), (True, 5)])
def test_vector_errors_match_the_spread_over_fits(standardize, k):
    rng = np.random.default_rng(2)
    fits = [eigensystem(rng.normal(size=(2000, 5)) @ MIXING, k, standardize=standardize) for _ in range(400)]
    vectors = np.array(
        [fit.vectors * np.sign(np.vecdot(fit.vectors, fits[0].vectors))[:, None] for fit in fits]
    )
    predicted = np.mean([vector_errors(fit) for fit in fits[:20]], axis=0)
    np.testing.assert_allclose(predicted[:3], vectors.std(0)[:3], rtol=0.15)


def test_anderson_refuses_wide_data():
    with pytest.raises(InputError, match="bootstrap"):
        anderson(eigensystem(np.random.default_rng(3).normal(size=(50, 40))), 0.95)


def test_north_flags_close_pairs():
    system = eigensystem(np.random.default_rng(4).normal(size=(300, 5)), 4)
    system = replace(system, values=np.array([14, 7, 6.6, 3, 2.9]), n_effective=200)
    errors = north(system, 0.95).standard_error
    np.testing.assert_allclose(errors, [1.4, 0.7, 0.66, 0.3])
    assert separated(system, errors).tolist() == [True, False, False, False]
    assert not separated(truncated(system, 4), errors)[3]


@pytest.mark.parametrize("standardize", [False, True])
def test_bootstrap_agrees_with_anderson_on_gaussian_data(standardize):
    data = np.random.default_rng(5).normal(size=(8000, 5)) @ MIXING
    system = eigensystem(data, 3, standardize=standardize)
    data = (data - data.mean(0)) / (data.std(0, ddof=1) if standardize else 1)
    first, second = (bootstrap(system, passes_over(data, size), 0.95) for size in (8000, 333))
    np.testing.assert_allclose(first, second)
    np.testing.assert_allclose(first.standard_error, anderson(system, 0.95).standard_error, rtol=0.15)


def test_bootstrap_sees_serial_correlation():
    data = lfilter([1], [1, -0.8], np.random.default_rng(6).normal(size=(20_000, 5)), axis=0) @ MIXING
    system = eigensystem(data, 2)
    errors = bootstrap(system, passes_over(data - data.mean(0), 5000), 0.95).standard_error
    np.testing.assert_allclose(errors / system.values[:2], np.sqrt(2 / 20_000 * 1.64 / 0.36), rtol=0.15)


def test_bootstrap_covers_on_wide_data():
    rng, variances = np.random.default_rng(7), np.r_[60, 20, np.ones(398)]
    trials = [rng.normal(size=(80, 400)) * np.sqrt(variances) for _ in range(60)]
    intervals = [bootstrap(eigensystem(x, 2), passes_over(x - x.mean(0), 80), 0.95) for x in trials]
    assert coverage(intervals, variances[:2]).min() >= 0.9


@pytest.mark.parametrize("shape", [(200, 20), (30, 80)])
@pytest.mark.parametrize(("method", "peer"), [("ledoit_wolf", ledoit_wolf), ("oas", oas)])
def test_shrinkage_agrees_with_scikit_learn(method, peer, shape):
    data = planted(np.random.default_rng(8), *shape)
    expected = np.linalg.eigvalsh(peer(data)[0])[::-1]
    system = eigensystem(data, ddof=0)
    for known in (system, truncated(system, 6)):
        shrunk = shrink(known, method, passes_over(data - data.mean(0), 17))
        np.testing.assert_allclose(shrunk.values, expected[: len(shrunk.values)])
        np.testing.assert_allclose(shrunk.discarded(3), (expected[3:].sum(), expected[3:] @ expected[3:]))


def test_spiked_shrinkage_removes_the_bias():
    rng, variances = np.random.default_rng(9), np.r_[20, 8, np.ones(398)]
    systems = [eigensystem(rng.normal(size=(100, 400)) * np.sqrt(variances), 0) for _ in range(60)]
    shrunk = [shrink(system, "spiked") for system in systems]
    assert np.mean([system.values[1] for system in systems]) > 11
    np.testing.assert_allclose(np.median([s.values[:4] for s in shrunk], axis=0), variances[:4], rtol=0.08)
    assert shrunk[0].discarded(0)[0] == pytest.approx(systems[0].total_variance)


def test_north_estimates_each_mode_s_effective_size():
    rng, rhos = np.random.default_rng(10), np.array([0.8, 0.4, 0])
    noise = rng.normal(size=(3, 4000))
    data = np.transpose([lfilter([1], [1, -rho], row) for rho, row in zip(rhos, noise, strict=True)]) * [
        4,
        2,
        1,
    ]
    pca = sp.PCA(3).fit(data)
    table = pca.uncertainty("north", data)
    np.testing.assert_allclose(table["n_effective"], 4000 * (1 - rhos**2) / (1 + rhos**2), rtol=0.1)
    np.testing.assert_allclose(
        table["standard_error"], pca.explained_variance_ * (2 / table["n_effective"]) ** 0.5
    )
    assert (pca.uncertainty("north")["n_effective"] == 4000).all()
    assert (pca.uncertainty("north", data, n_effective=50)["n_effective"] == 50).all()


def test_north_pairs_only_consecutive_samples_of_a_member():
    values = lfilter([1], [1, -0.8], np.random.default_rng(11).normal(size=(4, 1200, 2)), axis=1) * [3, 1]
    time = xr.date_range("1900", periods=1200, freq="MS")
    data = xr.DataArray(values, {"time": time}, ("member", "time", "x")).chunk(time=500)
    table = sp.PCA(2, dim=("time", "member"), months="JF").fit(data).uncertainty("north", data)
    np.testing.assert_allclose(table["n_effective"], 800 / (1 + 0.8**2), rtol=0.06)
    early = sp.PCA(2, dim=("time", "member"), sel={"time": slice("1900", "1909")}).fit(data)
    xr.testing.assert_allclose(early.uncertainty("north", data), early.uncertainty("north", data[:, :120]))
