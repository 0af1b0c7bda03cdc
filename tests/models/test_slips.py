"""Everyday slips in options are refused in streampca's own words."""

import numpy as np
import pytest

import streampca as sp

DATA = np.random.default_rng(0).normal(size=(20, 4))


@pytest.mark.parametrize(
    "slip",
    [
        lambda pca: sp.PCA(climatology=np.arange(20)).fit(DATA),
        lambda pca: sp.PCA(variables=[["a", "b"]]).fit(DATA),
        lambda pca: sp.merge(pca),
        lambda pca: pca.rotate("promax", power=None),
        lambda pca: sp.plot.component(pca, "1"),
        lambda pca: sp.plot.components(pca, [1.5]),
        lambda pca: sp.plot.score_scatter(pca, pca.transform(DATA), 1),
        lambda pca: sp.plot.scree(pca, modes=[1, 2]),
    ],
)
def test_a_slip_is_an_input_error(slip):
    pytest.importorskip("matplotlib")
    with pytest.raises(sp.InputError):
        slip(sp.PCA(2).fit(DATA))
