from dataclasses import replace

import numpy as np
import pytest
from known_spectra import eigensystem, planted, truncated
from scipy.stats import f, multivariate_normal
from sklearn.decomposition import PCA

from streampca.errors import InputError
from streampca.scoring import contributions, control_limits, distances, log_likelihood
from streampca.scoring.limits import downdated_distances


@pytest.mark.parametrize(("dtype", "unit"), [("f8", 1), ("f4", 1), ("f4", 1e25), ("f4", 1e-25)])
@pytest.mark.parametrize("spread", [1, 1e4])
def test_distances_match_the_definitions(dtype, unit, spread):
    data = np.random.default_rng(0).normal(size=(200, 8)) * np.r_[spread, np.ones(7)] * unit
    system, data = eigensystem(data, 3), (data - data.mean(0)).astype(dtype)
    scores = data @ system.vectors.T
    expected = (scores**2 / system.values[:3]).sum(1), ((data - scores @ system.vectors) ** 2).sum(1)
    np.testing.assert_allclose(distances(system, data), expected, rtol=1e-4)
    np.testing.assert_allclose([part.sum(1) for part in contributions(system, data)], expected)


@pytest.mark.parametrize("k", [1, 4, 10])
def test_log_likelihood_agrees_with_scikit_learn(k):
    data = planted(np.random.default_rng(1), 100, 10)
    system = eigensystem(data, k)
    found = log_likelihood(system, *distances(system, data - data.mean(0)))
    np.testing.assert_allclose(found, PCA(k).fit(data).score_samples(data))


def test_log_likelihood_of_wide_data_is_a_gaussian_density():
    data = planted(np.random.default_rng(2), 15, 40)
    system, centred = eigensystem(data, 3), data - data.mean(0)
    noise = system.values[3:].sum() / 37
    covariance = system.vectors.T * (system.values[:3] - noise) @ system.vectors + noise * np.eye(40)
    found = log_likelihood(system, *distances(system, centred))
    np.testing.assert_allclose(found, multivariate_normal(cov=covariance).logpdf(centred))
    with pytest.raises(InputError, match="fewer modes"):
        log_likelihood(eigensystem(data, 14), *distances(system, centred))


def test_contour_integral_matches_an_eigendecomposition():
    values = np.array([1e9, 30, 1.01, 1, 0.9, 0.2, 1e-3])
    unit = np.random.default_rng(3).normal(size=(30, 12))
    samples = (unit / np.linalg.norm(unit, axis=1, keepdims=True))[:, :7] * np.sqrt(values)
    for x, t2, q in zip(samples, *downdated_distances(values, samples.T**2), strict=True):
        left, vectors = np.linalg.eigh(np.diag(values) - np.outer(x, x))
        squares = (x @ vectors) ** 2
        assert (t2, q) == pytest.approx((np.sum(squares[4:] / left[4:]), squares[:4].sum()), rel=0.01)


@pytest.mark.parametrize(
    ("n", "p", "k", "decay", "standardize"),
    [(1000, 20, 5, 1, False), (2000, 20, 10, 0, False), (120, 480, 5, 1, False), (120, 480, 5, 0, True)],
)
def test_false_alarms_on_fresh_data(n, p, k, decay, standardize):
    rng, spread, rates = np.random.default_rng(4), np.arange(1, p + 1) ** (-decay / 2), []
    for _ in range(8):
        data, fresh = rng.normal(size=(n, p)) * spread, rng.normal(size=(2000, p)) * spread
        system = eigensystem(data, k, standardize=standardize)
        t2, q = distances(system, (fresh - data.mean(0)) / (data.std(0, ddof=1) if standardize else 1))
        limits = [control_limits(known, 0.01) for known in (system, truncated(system, k + 10))]
        rates.append([(np.mean(t2 > limit.t2), np.mean(q > limit.q)) for limit in limits])
    assert np.mean(rates, axis=0).min() >= 0.005
    assert np.mean(rates, axis=0).max() <= 0.02


@pytest.mark.parametrize("k", [2, 4])
def test_tall_data_has_hotellings_limit(k):
    system = eigensystem(np.random.default_rng(5).normal(size=(500, 4)) * [8, 4, 2, 1], k)
    assert control_limits(system, 0.05).t2 == pytest.approx(
        k * (500**2 - 1) / (500 * (500 - k)) * f.isf(0.05, k, 500 - k)
    )


def test_no_limit_is_given_where_none_is_honest():
    rng = np.random.default_rng(6)
    wide = eigensystem(rng.normal(size=(20, 50)), 19)
    for system in (wide, replace(truncated(wide, 3), tail_squares=0)):
        limits = control_limits(system, 0.01)
        assert np.isnan([limits.t2, limits.q]).all()
        assert limits.reason
    assert np.isnan(control_limits(eigensystem(rng.normal(size=(50, 3))), 0.01).q)
