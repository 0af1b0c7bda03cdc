from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.stats import linregress

WINTERS = ("--months", "DJF", "--average", "season")


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_a_field_in_yearly_files_on_the_index_of_another(cli, calendar):
    rng, time = np.random.default_rng(0), xr.date_range("2000", periods=96, freq="MS", calendar=calendar)
    slp, t2m = (
        xr.DataArray(rng.normal(size=(96, 3, 4)), {"time": time}, ("time", "lat", "lon")) for _ in "ab"
    )
    slp.assign_coords(time=time + pd.Timedelta("14D")).to_dataset(name="slp").to_netcdf("slp.nc")
    Path("t2m").mkdir()
    for year in (0, 4):
        t2m[12 * year : 12 * year + 48].to_dataset(name="t2m").to_netcdf(f"t2m/{year}.nc")
    cli("fit", "slp.nc", "-o", "nao.nc", "-k", 2, *WINTERS)
    cli("transform", "nao.nc", "slp.nc", "-o", "index.csv")
    assert cli("regress", "t2m/*.nc", "index.csv", *WINTERS, "-o", "map.nc") == "Wrote map.nc\n"
    arguments = ("--index-var", "mode_2", "--lag", "-1", "--alpha", 0.1, "-o", "lagged.nc")
    cli("regress", "t2m/0.nc", "t2m/4.nc", "index.csv", *WINTERS, *arguments)

    rows, index = np.arange(11, 95, 12)[:, None] + range(3), pd.read_csv("index.csv")["mode_2"].values
    winters = np.average(t2m.values[rows, 1, 2], axis=1, weights=np.array(time.days_in_month)[rows])
    for path, x, y in (("map.nc", index, winters), ("lagged.nc", index[1:], winters[:-1])):
        cell, fit = xr.load_dataset(path).sel(mode=2).isel(lat=1, lon=2), linregress(x, y)
        np.testing.assert_allclose(
            [cell["slope"], cell["correlation"]], [fit.slope * x.std(ddof=1), fit.rvalue]
        )
        assert cell["significant"].dtype == bool


def test_neither_input_is_overwritten(cli, field):
    field[:, 1, 1].to_series().to_csv("index.csv")
    for out in ("sst.nc", "index.csv"):
        assert "input" in cli.error("regress", "sst.nc", "index.csv", "-o", out, "--overwrite")
    assert cli.json("regress", "sst.nc", "index.csv", "-o", "map.csv") == {"output": "map.csv"}
    assert pd.read_csv("map.csv").set_index(["lat", "lon"]).loc[(0, 90), "correlation"] == pytest.approx(1)
    assert "overwrite" in cli.error("regress", "sst.nc", "index.csv", "-o", "map.csv")


def test_a_chosen_column_keeps_the_times_of_its_table(cli, field):
    time, cell = field.indexes["time"], field.sel(lat=0, lon=90).values
    table = pd.DataFrame({"Year": time.year, "Month": time.month, "Day": time.day, "ao": np.inf, "t": cell})
    table[::-1].to_csv("index.csv", index=False)
    cli("regress", "sst.nc", "index.csv", "--index-var", "t", "-o", "map.nc")
    assert xr.load_dataset("map.nc")["correlation"].sel(lat=0, lon=90) == pytest.approx(1)
