"""Small sources made by hand, and their matrices computed without the layout."""

import numpy as np
import pandas as pd
import xarray as xr

from streampca.readers.source import Field, Source


def source(data, dims=("time",), kind=None):
    if isinstance(data, np.ndarray):
        names = ("sample", *(f"dim_{axis}" for axis in range(1, data.ndim)))
        return Source((Field("data", names, data, data.shape),), ("sample",), None, kind or "array")
    if isinstance(data, pd.DataFrame):
        array = xr.DataArray(data.to_numpy(), dims=("sample", "feature"))
        columns = ("feature", data.columns.to_numpy())
        return source(array.assign_coords(sample=data.index, feature=columns), ("sample",), "dataframe")
    if isinstance(data, xr.DataArray):
        return source(data.to_dataset(name=data.name or "data"), dims, kind or "dataarray")
    fields = tuple(Field(name, v.dims, v.data, v.shape, v.attrs) for name, v in data.data_vars.items())
    return Source(fields, tuple(dims), data.coords.to_dataset(), kind or "dataset")


def matrix(source):
    parts = [
        xr.Variable(field.dims, field.array).transpose(*source.sample_dims, ...).values
        for field in source.fields
    ]
    return np.hstack([part.reshape(source.n_samples, -1) for part in parts])


def field(name="sst", lat=(-30.1, -10.1, 10.1, 30.1), lon=(0, 90.1, 180, 270.1), steps=3, seed=0):
    values = np.random.default_rng(seed).normal(size=(steps, len(lat), len(lon)))
    coords = {"time": pd.date_range("2000-01-01", periods=steps, freq="MS"), "lat": [*lat], "lon": [*lon]}
    return xr.DataArray(values, coords, name=name, attrs={"units": "K"})


def curvilinear():
    data = field().rename(lat="y", lon="x").drop_vars(["y", "x"])
    ramp = np.arange(16.0).reshape(4, 4)
    return data.assign_coords(
        nav_lat=(("y", "x"), ramp * 5.1), nav_lon=(("y", "x"), ramp * 22.1, {"units": "degrees_east"})
    )


def along(labels, dim="station", **coords):
    """Three samples of one axis of features."""
    values = np.random.default_rng(1).normal(size=(3, len(labels)))
    return xr.DataArray(values, {dim: (dim, labels), **coords}, ("time", dim), name="x")
