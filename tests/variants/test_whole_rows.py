"""Models that need whole samples, on Dask arrays that are chunked only by columns."""

import tracemalloc

import dask
import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose

import streampca as sp

MODELS = {"kernel": lambda: sp.KernelPCA(2, n_landmarks=20), "robust": lambda: sp.RobustPCA(tol=1e-3)}


def by_columns():
    """16 MB of rank 1, made afresh a chunk at a time."""
    random = np.random.default_rng(0)
    left, right = random.normal(size=(10_000, 1)), random.normal(size=(1, 200))
    return da.from_array(left, -1) * da.from_array(right, (1, 5)), left * right


@pytest.mark.parametrize("name", MODELS)
def test_transform_stays_inside_the_budget(tmp_path, name):
    lazy, values = by_columns()
    model = MODELS[name]().fit(values[:100]).set_params(memory="8MB")
    lazy[:1].compute()  # Dask imports its schedulers on first use
    with dask.config.set({"temporary-directory": tmp_path, "num_workers": 2}):
        tracemalloc.start()
        try:
            scores = model.transform(lazy).compute()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 8e6
    assert not list(tmp_path.iterdir())
    assert_allclose(scores, model.transform(values), atol=1e-8)


def test_without_scratch_the_refusal_names_a_budget_that_does(monkeypatch):
    monkeypatch.setattr("streampca.engine.rechunk.scratch_space", lambda: 0)
    lazy, values = by_columns()
    model = MODELS["kernel"]().fit(values[:100]).set_params(memory="8MB")
    with pytest.raises(sp.InputError, match="set memory=") as refusal:
        model.transform(lazy)
    model.set_params(memory=str(refusal.value).split("'")[1])
    assert_allclose(model.transform(lazy), model.transform(values), atol=1e-8)
