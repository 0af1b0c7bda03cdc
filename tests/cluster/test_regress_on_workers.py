import dask
import numpy as np
import pytest
import xarray as xr

import streampca as sp


def test_workers_give_the_maps_of_one_process(client, tmp_path):
    rng = np.random.default_rng(0)
    data = xr.DataArray(rng.normal(size=(600, 2000)).cumsum(axis=0), dims=("time", "x"), name="t")
    data, index = data.where(rng.random(data.shape) > 0.01), rng.normal(size=600).cumsum()
    data.to_netcdf(path := tmp_path / "t.nc", encoding={"t": {"chunksizes": (50, 1000)}})
    with dask.config.set(scheduler="sync"):
        expected = sp.regress(data, index, detrend=1)
    for each in (path, data.chunk(time=100)):
        xr.testing.assert_allclose(sp.regress(each, index, detrend=1), expected)
    data[300, 1500] = np.inf
    with pytest.raises(sp.InputError, match="x=1500"):
        sp.regress(data.chunk(time=100), index)
