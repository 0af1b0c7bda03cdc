"""Balanced one-hot data has one eigenvalue, repeated p - 1 times."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import assert_within, eigenvalues

import streampca as sp
from streampca.linalg.eigen import svd, symmetric_decomposition

SHAPES = [(30, 3), (50, 10), (100, 4), (200, 3)]
MODELS = {
    "covariance": lambda k: sp.PCA(k, solver="covariance"),
    "gram": lambda k: sp.PCA(k, solver="gram"),
    "tsqr": lambda k: sp.PCA(k, solver="tsqr"),
    "randomized": lambda k: sp.PCA(k, solver="randomized"),
    "incremental": lambda k: sp.PCA(k, solver="incremental"),
    "window": lambda k: sp.PCA(k, window=1000),
    "probabilistic": sp.ProbabilisticPCA,
    "kernel": lambda k: sp.KernelPCA(k, kernel="linear"),
    "sparse": lambda k: sp.SparsePCA(k, penalty=0),
}


def one_hot(features, repeats):
    return np.eye(features)[np.arange(features * repeats) % features]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_model_fits_one_hot_data(name, shape):
    data = one_hot(*shape)
    for k in (1, 2, 5):
        assert_allclose(MODELS[name](k).fit(data).explained_variance_, eigenvalues(data)[:k], rtol=1e-6)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_stream_of_one_hot_data(shape):
    data, model = one_hot(*shape), sp.PCA(2)
    for batch in np.array_split(data, 7):
        model.partial_fit(batch)
    assert_within(model, eigenvalues(data))


@pytest.mark.parametrize("size", [25, 40, 64, 65, 100, 200])
def test_the_vectors_of_a_cluster_are_orthonormal_eigenvectors(size):
    random = np.random.default_rng(size)
    turn = np.linalg.qr(random.normal(size=(size, size))).Q
    spectra = [np.ones(size), np.r_[5, 3, np.ones(size - 2)], 1 + np.arange(size) // 4, np.arange(size) < 2]
    for spectrum in np.array(spectra, float):
        for matrix in ((turn * spectrum) @ turn.T, np.diag(random.permutation(spectrum))):
            for count in (1, 2, 3, size // 8, size // 8 + 1):
                vectors = symmetric_decomposition(matrix.copy()).vectors(count)
                values = np.sort(spectrum)[::-1][:count]
                assert_allclose(vectors @ vectors.T, np.eye(count), atol=1e-10)
                assert_allclose(vectors @ matrix, values[:, None] * vectors, atol=1e-10)


def test_an_svd_that_does_not_converge_is_taken_again(monkeypatch):
    def fail(*_, **__):
        raise np.linalg.LinAlgError("SVD did not converge")

    monkeypatch.setattr(np.linalg, "svd", fail)
    left, singular, right = svd(one_hot(5, 4))
    assert_allclose(singular, 2)
    assert_allclose(left * singular @ right, one_hot(5, 4), atol=1e-14)
