from dataclasses import replace

import numpy as np
import pytest
from known_spectra import distances, eigensystem, truncated
from scipy.stats import f

from streampca.stats.control import control_limits, downdated_distances, limits_by_draws, limits_by_moments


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


@pytest.mark.parametrize(("n", "p", "k"), [(80, 8, 2), (250, 52, 11), (2000, 52, 30)])
@pytest.mark.parametrize("decay", [0, 1, 3])
def test_moments_and_draws_give_the_same_limits(n, p, k, decay):
    system = eigensystem(
        np.random.default_rng(7).normal(size=(n, p)) * np.arange(1, p + 1) ** (-decay / 2), k
    )
    for alpha in 0.05, 0.01:
        # In pure noise the draws go by chance gaps between eigenvalues.
        by_draws = limits_by_draws(system, system.values, alpha)
        assert limits_by_moments(system, system.values, alpha) == pytest.approx(
            by_draws, rel=0.08 if decay else 0.15
        )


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
