"""A small batch that is like the last is added without being opened, to the same effect."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import streampca as sp
from streampca.models.inputs import InputSchema
from streampca.models.state import BatchSchema

VALUES = np.random.default_rng(0).normal(size=(40, 6)) * [6, 4, 2, 1, 1, 1]
DATES = pd.date_range("2020", periods=40, name="time")
MASKED = np.where(np.arange(6) == 4, np.nan, VALUES).reshape(40, 2, 3)
INPUTS = {
    "array": VALUES,
    "float32": VALUES.astype("f4"),
    "integers": (100 * VALUES).astype(int),
    "table": pd.DataFrame(VALUES, columns=list("abcdef")),
    "dated table": pd.DataFrame(VALUES, DATES, list("abcdef")),
    "masked field": xr.DataArray(MASKED, {"time": DATES, "lat": [0, 10], "lon": [1, 2, 3]}, name="sst"),
}


def streamed(data, **options):
    model = sp.PCA(2, **options)
    for row in range(30):
        model.partial_fit(data[row : row + 1])
    return model


@pytest.mark.parametrize("options", [{}, {"half_life": 10}], ids=str)
@pytest.mark.parametrize("data", INPUTS.values(), ids=INPUTS)
def test_both_routes_give_one_model(monkeypatch, data, options):
    with monkeypatch.context() as patch:
        patch.setattr(InputSchema, "open", lambda *_, **__: pytest.fail("a batch was opened"))
        quick = streamed(data, **options)
    monkeypatch.setattr(BatchSchema, "match", lambda *_: None)
    opened = streamed(data, **options)
    assert_array_equal(quick.components_, opened.components_)
    assert_array_equal(quick.explained_variance_, opened.explained_variance_)
    assert quick.report_ == opened.report_
    if not isinstance(data, np.ndarray):  # the manifests know the same samples
        assert quick.update(data).report_ == opened.update(data).report_
        assert quick.report_.added_samples == 10
