"""`anomalies` gives the data less its baseline, in its own units."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import streampca as sp

RANDOM = np.random.default_rng(0)
VALUES = 280 + RANDOM.normal(size=(48, 3, 4)) + np.arange(48)[:, None, None] / 9
VALUES[:, 0, 1] = np.nan
COORDS = {"time": pd.date_range("2000", periods=48, freq="MS"), "lat": [0.0, 30, 60], "lon": np.arange(4.0)}
FIELD = xr.DataArray(VALUES, COORDS, name="sst", attrs={"units": "K", "standard_name": "temperature"})


def test_the_climatology_and_trend_go_and_gaps_stay(tmp_path):
    pca = sp.PCA(2, climatology="month", detrend=True, standardize=True, weights="coslat").fit(FIELD)
    design = np.c_[np.tile(np.eye(12), (4, 1)), (COORDS["time"] - COORDS["time"][0]).days]
    flat = VALUES.reshape(48, -1)
    expected = (flat - design @ (np.linalg.pinv(design) @ flat)).reshape(VALUES.shape)
    data = FIELD.copy()
    data[30, 2, 2] = expected[30, 2, 2] = np.nan
    data[24:, ::-1].to_netcdf(tmp_path / "new.nc")
    lazy = pca.anomalies(tmp_path / "new.nc")
    assert lazy.chunks and lazy.attrs == {"units": "K", "long_name": "temperature anomaly"}
    xr.testing.assert_allclose(lazy, FIELD.copy(data=expected)[24:], atol=1e-9)
    assert pca.anomalies(data, out=tmp_path / "out.nc") is None
    assert_allclose(xr.load_dataarray(tmp_path / "out.nc"), expected, atol=1e-9)


def test_each_variable_is_read_once_in_any_order():
    data, reads = xr.Dataset({"sst": FIELD, "wind": FIELD[:, 1].drop_vars("lat") * 2}), []
    pca = sp.PCA(2, standardize="variable").fit(data)
    lazy = data[["wind", "sst"]].chunk()
    lazy["sst"].data = lazy["sst"].data.map_blocks(lambda block: reads.append(1) or block, meta=VALUES[:0])
    xr.testing.assert_allclose(pca.anomalies(lazy).compute(), data - data.mean("time"), atol=1e-10)
    assert len(reads) == 1
    matrix = np.c_[VALUES.reshape(48, -1), data["wind"]]
    assert_allclose(pca.anomalies(matrix), matrix - matrix.mean(axis=0), atol=1e-10)


@pytest.mark.parametrize(
    "model", [sp.PCA(2), sp.SparsePCA(2, n_nonzero=3), sp.ProbabilisticPCA(2), sp.RobustPCA()]
)
def test_every_linear_model_subtracts_its_mean(model):
    values = (5 + np.random.default_rng(1).normal(size=(40, 2)) @ RANDOM.normal(size=(2, 6))).astype("f4")
    frame = pd.DataFrame(values + RANDOM.normal(size=values.shape).astype("f4") / 9, columns=list("abcdef"))
    anomalies = model.fit(frame).anomalies(frame[list("fedcba")])
    pd.testing.assert_frame_equal(anomalies, (frame - model.mean_).astype("f4"), atol=1e-5)
