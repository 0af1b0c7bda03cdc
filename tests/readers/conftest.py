import numpy as np
import pandas as pd
import pytest
import xarray as xr


@pytest.fixture
def cube():
    """Make a daily float32 field on a small grid."""

    def make(steps=6, start="2000-01-01", seed=0):
        values = np.random.default_rng(seed).normal(280, 3, (steps, 3, 4)).astype("f4")
        coords = {
            "time": pd.date_range(start, periods=steps),
            "lat": ("lat", [-10.1, 0.1, 10.1], {"units": "degrees_north"}),
            "lon": ("lon", [0.0, 90, 180, 270], {"units": "degrees_east"}),
        }
        return xr.Dataset({"sst": (("time", "lat", "lon"), values, {"units": "K"})}, coords)

    return make


@pytest.fixture
def values():
    """Read all of a source's first field."""

    def load(source):
        array = source.fields[0].array
        return np.asarray(array[tuple(slice(0, size) for size in array.shape)])

    return load
