import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import decaying
from scipy.ndimage import gaussian_filter1d
from sklearn.datasets import load_digits

import streampca as sp


def held(factor, loadings):
    """The adjusted variances, where the covariance is `factor.T @ factor`."""
    return np.linalg.qr(factor @ loadings.T, mode="r").diagonal() ** 2


def over_thresholding(model, factor):
    """The model's variance, over that of the SVD's axes cut down to the same counts."""
    axes = np.linalg.svd(factor, full_matrices=False)[2][: model.n_components_]
    for axis, count in zip(axes, model.n_nonzero_, strict=True):
        axis[np.argsort(-np.abs(axis))[count:]] = 0
        axis /= np.linalg.norm(axis)
    assert_allclose(np.linalg.norm(model.components_, axis=1), 1)
    assert_allclose(model.explained_variance_, held(factor, model.components_), 1e-6, 1e-12)
    return model.explained_variance_.sum() / held(factor, axes).sum()


def factor_of(data):
    return (data - data.mean(axis=0)) / np.sqrt(len(data) - 1)


@pytest.mark.parametrize("seed", range(24))
def test_the_default_holds_what_thresholding_does(seed):
    random = np.random.default_rng(seed)
    n, p, modes = random.integers(8, 60), random.integers(6, 30), random.integers(1, 5)
    data = gaussian_filter1d(random.normal(size=(n, p)), 1) if seed % 2 else decaying(n, p, seed)
    counts, penalty = random.integers(1, p + 1, modes).tolist(), sp.PCA(modes).fit(data).explained_variance_
    model = sp.SparsePCA(modes, **({"n_nonzero": counts} if seed % 3 else {"penalty": penalty / 10})).fit(
        data
    )
    assert over_thresholding(model, factor_of(data)) >= 1 - 1e-9
    assert not seed % 3 or model.n_nonzero_.tolist() == counts


def test_digits_and_a_ridge_that_is_given():
    data = load_digits().data
    model, plain = (sp.SparsePCA(5, n_nonzero=10, ridge=ridge).fit(data) for ridge in (None, 1e-6))
    assert over_thresholding(plain, factor_of(data)) < 1 < 1.1 < over_thresholding(model, factor_of(data))
    assert (model.report_.solver, model.report_.passes) == ("truncated power", 1)
    assert plain.report_.solver == "elastic net"
    streamed = sp.SparsePCA(5, n_nonzero=10).fit(iter(np.array_split(data[::-1], 4)))
    assert_allclose(streamed.components_, model.components_, atol=1e-6)


@pytest.mark.parametrize("count", [1, 2, 4, 7, 10])
def test_pitprops(shared, count):
    matrix = pd.read_csv(shared / "tables" / "pitprops_cor.csv", index_col=0)
    model = sp.SparsePCA(6, n_nonzero=count).fit_covariance(matrix, 180)
    assert over_thresholding(model, np.linalg.cholesky(matrix).T) >= 1 - 1e-9


def test_data_that_is_read_again():
    data = decaying(140, 7500)
    model, again = (sp.SparsePCA(3, n_nonzero=2000).fit(each) for each in (data, data[::-1]))
    assert model.report_.solver == "truncated power"
    assert over_thresholding(model, factor_of(data)) > 1
    assert_array_equal(model.n_nonzero_, 2000)
    assert_allclose(again.components_, model.components_, atol=1e-6)
