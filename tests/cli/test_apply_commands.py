import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

from streampca.writers.target import hidden_name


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


def test_another_variable_is_scored_only_with_var(cli, field):
    cli("fit", "sst.nc", "-o", "model.nc", "-k", 2)
    xr.Dataset({"tos": field, "other": field * 2}).to_netcdf("two.nc")
    field.rename("tos").to_netcdf("one.nc")
    for name in ("one.nc", "two.nc"):
        assert "--var" in cli.error("transform", "model.nc", name, "-o", "new.nc", "--duplicates", "last")
    assert "'tos'" in cli.error("update", "model.nc", "one.nc")
    cli("transform", "model.nc", "two.nc", "--var", "tos", "-o", "new.nc")
    cli("transform", "model.nc", "sst.nc", "-o", "old.nc")
    xr.testing.assert_equal(xr.load_dataset("new.nc"), xr.load_dataset("old.nc"))


def test_missing_samples_keep_their_rows_through_csv(cli):
    Path("data.csv").write_text("a,b\n1,2\nNA,NA\n3,5\n4,4\nNA,NA\n")
    cli("fit", "data.csv", "-o", "model.nc")
    cli("transform", "model.nc", "data.csv", "-o", "scores.csv")
    cli("reconstruct", "model.nc", "scores.csv", "-o", "rebuilt.csv")
    assert_allclose(pd.read_csv("rebuilt.csv"), pd.read_csv("data.csv"))


def test_update_keeps_the_model_s_resources_and_clears_only_its_own_leftovers(cli, field):
    model, neighbour = ("m" * 50 + end for end in ("1.nc", "2.nc"))
    field[:30].to_netcdf("early.nc")
    cli("fit", "early.nc", "-o", model, "-k", 2, "--memory", "1GB")
    ours, theirs = (Path(hidden_name(name)) for name in (model, neighbour))
    ours.touch()
    theirs.touch()
    cli("update", model, "sst.nc", "--memory", "500MB", "--no-progress")
    shown = cli.json("info", model)
    assert (shown["n_samples"], shown["options"]["memory"], shown["options"]["progress"]) == (48, "1GB", None)
    assert (ours.exists(), theirs.exists()) == (False, True)


def test_update_keeps_a_leftover_that_may_be_the_only_copy(cli):
    Path("model.zarr.lock").touch()
    (aside := Path(hidden_name("model.zarr"))).mkdir()
    cli.error("update", "model.zarr", "sst.nc")
    assert aside.exists()


def test_json_lists_an_option_for_each_mode(cli, field):
    shown = cli.json("fit", "sst.nc", "-o", "model.nc", "--method", "sparse", "-k", 2, "--n-nonzero", "4,3")
    assert shown["options"]["n_nonzero"] == [4, 3]


def test_append_says_what_it_added(cli, field):
    cli("fit", "sst.nc", "-o", "model.nc", "-k", 2)
    field[:3].where(field["time"] < field["time"][2]).to_netcdf("first.nc")
    append = "-o", "index.csv", "--append"
    said = cli("transform", "model.nc", "first.nc", *append)
    assert said == "Added 2 samples to index.csv, up to time=2000-02-01; 1 waits\n"
    said = cli.json("transform", "model.nc", "sst.nc", *append, "--var", "sst")
    assert said == {"output": "index.csv", "added_samples": 46, "waiting_samples": 0}
    assert cli("transform", "model.nc", "sst.nc", *append) == "No new samples for index.csv\n"
    assert "not both" in cli.error("transform", "model.nc", "sst.nc", *append, "--overwrite", status=2)
    assert "is also the input" in cli.error("transform", "model.nc", "sst.nc", "-o", "model.nc", "--append")


def test_gaps_are_projected_and_anomalies_keep_them(cli, field):
    cli("fit", "sst.nc", "-o", "model.nc", "-k", 2)
    mean = field.mean("time")
    field[4, 0, 1] = float("nan")
    field.to_netcdf("gappy.nc")
    assert "--missing project" in cli.error("transform", "model.nc", "gappy.nc", "-o", "scores.nc")
    cli("transform", "model.nc", "gappy.nc", "-o", "scores.nc", "--missing", "project")
    assert xr.load_dataarray("scores.nc")["n_gaps"].values.nonzero()[0].tolist() == [4]
    assert cli.json("monitor", "model.nc", "gappy.nc", "--missing", "project")["n_samples_with_gaps"] == 1
    cli("anomalies", "model.nc", "gappy.nc", "-o", "anomalies.nc")
    xr.testing.assert_allclose(xr.load_dataarray("anomalies.nc"), field - mean)
