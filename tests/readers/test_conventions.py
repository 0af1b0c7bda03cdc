"""Joining files, matching a model and writing results read names and attributes alike."""

import datetime as dt

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from streampca import InputError
from streampca.layout import sample_times
from streampca.locations import redact
from streampca.readers import read


def test_spellings_of_one_unit_join(tmp_path, cube):
    for name, start, units in (("a", "2000", "K"), ("b", "2001", "kelvin"), ("c", "2002", "degC")):
        cube(start=start).sst.assign_attrs(units=units).to_netcdf(tmp_path / f"{name}.nc")
    assert read(tmp_path / "[ab].nc").n_samples == 12
    with pytest.raises(InputError, match="K against degC"):
        read(tmp_path / "*.nc")


@pytest.mark.parametrize(
    "dim, labels, step",
    [
        ("when", pd.period_range("2000", periods=3, freq="D"), 86400),
        ("when", [dt.date(2000, 1, day) for day in (1, 2, 3)], 86400),
        ("time_counter", [0, 5, 10], 5),
    ],
)
def test_the_time_axis_gives_the_samples_and_their_times(dim, labels, step):
    data = xr.DataArray(np.ones((1, 3, 2)), {dim: labels}, ("member", dim, "x"))
    assert read(data).sample_dims == (dim,)
    assert np.diff(sample_times(read(data, dim=["member", dim])).values).tolist() == [step, step]


@pytest.mark.parametrize(
    "given, shown",
    [
        ("ftp://me:two words@example.org/a.nc", "ftp://example.org/a.nc"),
        ("https://example.org/a.nc?token", "https://example.org/a.nc"),
        ("s3://bucket/a b.nc?key=it's failed", "s3://bucket/a b.nc failed"),
        ("s3://bucket/f?.nc", "s3://bucket/f?.nc"),
        ("me@home/a?b=c.nc", "me@home/a?b=c.nc"),
    ],
)
def test_credentials_are_taken_out_of_urls(given, shown):
    assert redact(given) == shown
