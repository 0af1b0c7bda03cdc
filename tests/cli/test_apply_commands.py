import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose


@pytest.mark.parametrize("scores", ["scores.zarr", "scores.nc", "scores.csv", "scores.parquet"])
def test_all_modes_give_the_data_back(cli, field, scores):
    cli("fit", "sst.nc", "-o", "model.nc", "--weights", "coslat", "--climatology", "month", "--whiten")
    assert cli.json("transform", "model.nc", "sst.nc", "-o", scores) == {"output": scores}
    cli("reconstruct", "model.nc", scores, "-o", "rebuilt.nc")
    rebuilt = xr.load_dataset("rebuilt.nc").sst
    xr.testing.assert_allclose(rebuilt, field, rtol=1e-9)
    assert rebuilt.units == "K"


def test_scores_match_the_svd_from_files_in_any_order(cli, field):
    field[:20].to_netcdf("b.nc")
    field[20:].to_netcdf("a.nc")
    cli("fit", "[ab].nc", "-o", "model.nc", "-k", 2)
    cli("transform", "model.nc", "a.nc", "b.nc", "-o", "scores.csv")
    matrix = field.values.reshape(48, -1)[:, 1:]
    u, s, _ = np.linalg.svd(matrix - matrix.mean(axis=0))
    scores = pd.read_csv("scores.csv", index_col="time", parse_dates=True)
    assert list(scores.index) == list(field.indexes["time"])
    assert_allclose(abs(scores), abs(u[:, :2] * s[:2]), atol=1e-8)


def test_transform_reads_as_the_fit_did_unless_told_otherwise(cli, field):
    xr.Dataset({"sst": field, "other": field * 2}).to_netcdf("nested.nc", group="past")
    shutil.copy("nested.nc", "both.nc")
    xr.Dataset({"sst": field[:5], "other": field[:5]}).to_netcdf("both.nc", group="new", mode="a")
    cli("fit", "nested.nc", "--group", "past", "--var", "sst", "-o", "model.nc", "-k", 2)
    cli("transform", "model.nc", "both.nc", "-o", "past.nc")
    cli("transform", "model.nc", "both.nc", "--group", "new", "-o", "new.nc")
    xr.testing.assert_allclose(xr.load_dataset("new.nc").scores, xr.load_dataset("past.nc").scores[:5])
