import numpy as np
import pytest
from numpy.testing import assert_allclose

import streampca as sp


@pytest.mark.parametrize("ddof", [0, 1])
@pytest.mark.parametrize("masked", [False, True])
def test_em_reaches_the_closed_form(ddof, masked):
    data = np.random.default_rng(0).normal(size=(50, 4)) * [80, 14, 6, 2.5]
    values = np.linalg.svd(data - data.mean(axis=0), compute_uv=False) ** 2 / (50 - ddof)
    if masked:  # an empty row or column is no gap
        data = np.pad(data, (0, 1), constant_values=np.nan)
    model = sp.ProbabilisticPCA(2, ddof=ddof, algorithm="em").fit(data)
    assert_allclose(model.explained_variance_, values[:2], rtol=1e-6)
    assert_allclose(model.noise_variance_, values[2:].mean(), rtol=1e-6)
