"""Where the linear algebra has two routes, one input gives the same result by both."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from streampca.eigensystem import orientation
from streampca.linalg import eigen
from streampca.linalg.eigen import orthonormalize, singular_decomposition, symmetric_decomposition


def signed(vectors):
    return vectors * orientation(vectors)[:, None]


@pytest.mark.parametrize("count", [0, 1, 10, 11, 80])
def test_the_tridiagonal_route_agrees_with_one_lapack_call(count, monkeypatch):
    rows = np.random.default_rng(0).normal(size=(200, 80))
    selected = symmetric_decomposition(np.tril(rows.T @ rows))
    monkeypatch.setattr(eigen, "_SMALL_SIDE", 80)
    whole = symmetric_decomposition(np.tril(rows.T @ rows))
    assert (np.abs(selected.values - whole.values) <= selected.errors(rows[:0])).all()
    assert_allclose(signed(selected.vectors(count)), signed(whole.vectors(count)), atol=1e-10)


def test_a_wide_factor_agrees_with_itself_padded_to_be_tall():
    factor = np.random.default_rng(0).normal(size=(5, 12))
    wide, tall = singular_decomposition(factor), singular_decomposition(np.pad(factor, ((0, 10), (0, 0))))
    assert_allclose(wide.values, tall.values[:5])
    assert_allclose(signed(wide.vectors(5)), signed(tall.vectors(5)), atol=1e-12)


def test_cholesky_qr_agrees_with_householder_qr():
    rows = np.random.default_rng(0).normal(size=(4, 9000))
    # A last row that repeats another rules out Cholesky QR, and changes none of the rows before it.
    householder = orthonormalize(np.concatenate([rows, rows[:1]]))
    assert_allclose(orthonormalize(rows.copy()), householder[:4], atol=1e-14)
    assert_allclose(householder @ householder.T, np.eye(5), atol=1e-14)
