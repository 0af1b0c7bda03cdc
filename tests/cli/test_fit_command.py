import inspect
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import streampca as sp
from streampca.cli import main


def eigenvalues(anomalies, ddof=1):
    matrix = anomalies.transpose("time", ...).values.reshape(anomalies.sizes["time"], -1)
    matrix = matrix[:, ~np.isnan(matrix[0])]
    return np.linalg.svd(matrix, compute_uv=False) ** 2 / (len(matrix) - ddof)


def centred(data):
    return data - data.mean("time")


def detrended(data):
    return data - xr.polyval(data.time, data.polyfit("time", 1).polyfit_coefficients)


FLAGS = {
    "": lambda data: eigenvalues(centred(data)),
    "--no-center": eigenvalues,
    "--ddof 0": lambda data: eigenvalues(centred(data), ddof=0),
    "--standardize": lambda data: eigenvalues(centred(data) / data.std("time", ddof=1, skipna=False)),
    "--weights coslat": lambda data: eigenvalues(centred(data) * np.cos(np.radians(data.lat)) ** 0.5),
    "--climatology month": lambda data: eigenvalues(data.groupby("time.month").map(centred)),
    "--detrend 1": lambda data: eigenvalues(detrended(data)),
    "--solver tsqr --tol 1e-8 --memory 200MB --random-state 3": lambda data: eigenvalues(centred(data)),
}


@pytest.mark.parametrize("flags", FLAGS)
def test_flags_give_the_svd_of_the_prepared_data(cli, field, flags):
    result = cli.json("fit", *flags.split(), "sst.nc", "-o", "model.nc", "-k", 3)
    assert_allclose(result["explained_variance"], FLAGS[flags](field)[:3], rtol=1e-6)
    assert (result["n_samples"], result["n_features"], result["masked_features"]) == (48, 12, 1)


def test_every_python_option_has_a_flag():
    flags = {flag for option in main.commands["fit"].params for flag in option.opts}
    assert {f"--{name.replace('_', '-')}" for name in inspect.signature(sp.PCA).parameters} <= flags


def test_k_is_a_count_a_fraction_or_a_rule(cli, field):
    values = FLAGS["--standardize"](field)
    counts = {
        "1": 1,
        "0.8": np.searchsorted(values.cumsum() / values.sum(), 0.8) + 1,
        "kaiser": np.sum(values > 1),
    }
    for k, count in counts.items():
        assert cli.json("fit", "sst.nc", "-o", f"{k}.nc", "-k", k, "--standardize")["n_components"] == count


def test_several_variables_share_equally(cli, field):
    xr.Dataset({"a": field, "b": 1000 * field[::-1].assign_coords(time=field.time)}).to_netcdf("two.nc")
    cli("fit", "two.nc", "--var", "a", "--var", "b", "--standardize", "variable", "-o", "model.nc", "-k", 2)
    components = sp.load("model.nc").components()
    assert_allclose((components.a**2).sum(["lat", "lon"]), 0.5, rtol=1e-6)


def test_weights_come_from_a_file(cli, field):
    weights = (1 + abs(field.lat) + field.lon).rename("w").drop_attrs(deep=False)
    weights.to_netcdf("weights.nc")
    result = cli.json("fit", "sst.nc", "--weights", "weights.nc", "-o", "model.nc", "-k", 2)
    assert_allclose(result["explained_variance"], eigenvalues(centred(field) * weights)[:2], rtol=1e-6)
    assert "coslat" in cli.error("fit", "sst.nc", "--weights", "coslatt", "-o", "other.nc")


def test_a_group_is_read(cli, field):
    field.to_netcdf("nested.nc", group="ocean")
    result = cli.json("fit", "nested.nc", "--group", "ocean", "-o", "model.zarr", "-k", 2)
    assert_allclose(result["explained_variance"], eigenvalues(centred(field))[:2], rtol=1e-6)


def test_dry_run_shows_the_plan_and_writes_nothing(cli, field):
    plan = cli.json("fit", "sst.nc", "-k", 2, "--dry-run", "--solver", "tsqr", "-o", "model.nc")
    assert (plan["solver"], plan["passes"], plan["scratch"]) == ("tsqr", 1, 0)
    assert "covariance" in cli("fit", "sst.nc", "-k", 2, "--dry-run")
    assert [path.name for path in Path().iterdir()] == ["sst.nc"]


def test_info_repeats_what_fit_said(cli, field):
    fitted = cli.json("fit", "sst.nc", "-o", "model.nc", "-k", 3, "--weights", "coslat")
    assert cli.json("info", "model.nc") == fitted
    table = cli("info", "model.nc")
    assert "coslat" in table
    assert all(f"{ratio:.6f}" in table for ratio in fitted["explained_variance_ratio"])


def test_names_are_not_markup(cli, field):
    field.rename("[bold]x:star:").to_zarr("odd.zarr", consolidated=False)
    table = cli("fit", "odd.zarr", "--var", "[bold]x:star:", "-o", "[red]m.nc", "-k", 1)
    assert "[red]m.nc" in table
    assert "[bold]x:star:" in table
