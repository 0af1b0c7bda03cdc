import dask
import numpy as np
import pytest
import xarray as xr
from reference import decaying

import streampca as sp


@pytest.mark.parametrize("solver", ["gram", "covariance", "randomized"])
def test_workers_give_the_modes_of_one_process(client, tmp_path, solver):
    values = xr.DataArray(decaying(300, 700, rank=8, noise=1e-4), dims=("time", "x"), name="t")
    x, y = values[:, :500], values[:, 500:]
    x.to_netcdf(path := tmp_path / "x.nc", encoding={"t": {"chunksizes": (100, 250)}})
    for model in sp.MCA(2, solver=solver), sp.CCA(2, n_pca=4, solver=solver):
        with dask.config.set(scheduler="sync"):
            expected = model.fit(x, y).predict(x)
        model.fit(path, y.chunk(time=200) if isinstance(model, sp.MCA) else y)
        np.testing.assert_allclose(model.predict(path), expected, atol=1e-7)
