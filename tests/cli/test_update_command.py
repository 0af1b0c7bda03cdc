"""`streampca update` says what it did, and `streampca refine` makes a model exact."""

from pathlib import Path

import reference
import xarray as xr

import streampca as sp


def test_update_says_what_it_did(cli, field):
    field[:40].to_netcdf("first.nc")
    cli("fit", "first.nc", "-o", "model.nc", "-k", 2)
    assert "added 5 samples, to 2003-09-01; 3 wait" in cli("update", "model.nc", "sst.nc", "--lag", "90D")
    result = cli.json("update", "model.nc", "sst.nc", "--lag", 1)
    assert (result["added_samples"], result["notes"]) == (2, {"waiting_samples": 1})
    assert cli.json("update", "model.nc", "sst.nc")["n_samples"] == 48
    saved = Path("model.nc").read_bytes()
    result = cli.json("update", "model.nc", "sst.nc")
    assert (result["added_samples"], result["last_update"]) == (0, "no new samples since 2003-12-01")
    assert Path("model.nc").read_bytes() == saved


def test_revised_values_are_refused_with_a_flag_that_works(cli, field):
    (field[:40] + 1).to_netcdf("first.nc")
    cli("fit", "first.nc", "-o", "model.nc", "-k", 2)
    assert "--revised keep" in cli.error("update", "model.nc", "sst.nc")
    result = cli.json("update", "model.nc", "sst.nc", "--revised", "keep")
    assert (result["added_samples"], result["revised_samples"]) == (8, 40)


def test_refine(cli):
    values = reference.decaying(400, 3000, rank=200, noise=0.05)
    data = xr.DataArray(values, {"time": xr.date_range("2000", periods=400)}, ("time", "x"), "v")
    data.to_netcdf("all.nc")
    model = sp.PCA(3, memory="30MB", tol=0.5).fit(iter(data[at : at + 50] for at in range(0, 400, 50)))
    assert model.spectrum().solver_error.max() > 1e-6
    model.set_params(tol=1e-6).save("model.nc")
    assert max(cli.json("refine", "model.nc", "all.nc", "--memory", "500MB")["solver_error"]) < 1e-6
    reference.assert_within(sp.load("model.nc"), reference.eigenvalues(values), 1e-6)
