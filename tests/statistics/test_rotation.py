import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ortho_group

from streampca.eigensystem import orientation
from streampca.stats.rotation import rotation


def criterion(loadings):
    return np.var(loadings**2 / (loadings**2).sum(0), axis=1).sum()


@given(st.integers(0, 10_000), st.integers(1, 6), st.integers(0, 20))
def test_varimax_is_orthogonal_ordered_and_a_maximum(seed, k, extra):
    rng = np.random.default_rng(seed)
    loadings = rng.normal(size=(k, k + extra))
    matrix = rotation(loadings, "varimax")
    rotated = matrix @ loadings
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(k), atol=1e-12)
    assert (np.diff((rotated**2).sum(1)) <= 0).all()
    for _ in range(10):
        left, _, right = np.linalg.svd(np.eye(k) + 1e-3 * rng.normal(size=(k, k)))
        assert criterion(left @ right @ rotated) <= criterion(rotated) + 1e-9


def test_varimax_recovers_simple_structure():
    simple = np.kron(np.diag([3.0, 2, 1]), [1, 0.9, 0.8, 0])
    mixed = ortho_group.rvs(3, random_state=0) @ simple
    np.testing.assert_allclose(rotation(mixed, "varimax") @ mixed, simple, atol=1e-8)


def test_promax_recovers_correlated_factors():
    simple, correlation = np.kron(np.diag([2.0, 1]), [1, 0.9, 0.8]), np.array([[1, 0.4], [0.4, 1]])
    loadings = np.linalg.cholesky(correlation).T @ simple
    matrix = rotation(loadings, "promax")
    misses = [np.abs(m @ loadings - simple).max() for m in (matrix, rotation(loadings, "varimax"))]
    assert misses[0] < misses[1] / 10
    np.testing.assert_allclose(np.diag(np.linalg.inv(matrix @ matrix.T)), 1)
    np.testing.assert_allclose(np.linalg.inv(matrix @ matrix.T), correlation, atol=0.02)


@pytest.mark.parametrize("name", ["Harman74", "pitprops"])
def test_varimax_agrees_with_r(expected, name):
    table = expected["tables"][name]
    loadings, theirs = np.transpose(table["L"]), np.transpose(table["varimax_kaiser"]["loadings"])
    theirs = (theirs * orientation(theirs)[:, None])[np.argsort(-(theirs**2).sum(1))]
    np.testing.assert_allclose(rotation(loadings, "varimax") @ loadings, theirs, atol=1e-5)
