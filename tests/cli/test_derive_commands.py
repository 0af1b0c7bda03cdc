"""The commands `orient`, `loadings` and `rotate`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import streampca as sp


@pytest.fixture
def pca(cli, field):
    model = sp.PCA(3).fit(field[:44])
    model.save("model.nc")
    return model


def signs(path, pca):
    return np.sign(np.nansum(sp.load(path).components_ * pca.components_, axis=1)).tolist()


def test_orient_in_place_lasts_through_an_update(cli, pca):
    assert cli.json("orient", "model.nc", "--flip", "1,3")["flipped"] == [1, 3]
    assert cli.json("update", "model.nc", "sst.nc")["n_samples"] == 48
    assert signs("model.nc", pca) == [-1, 1, -1]
    strongest = pca.components()[0].stack(cell=["lat", "lon"]).idxmax().item()
    point = f"lat={strongest[0] - 1},lon={strongest[1] - 358}"
    assert cli.json("orient", "model.nc", "--mode", 1, "--positive", point)["flipped"] == [1]
    assert "none" in cli("orient", "model.nc", "--mode", 1, "--positive", point)
    assert signs("model.nc", pca) == [1, 1, -1]


def test_orient_like_a_model_or_a_file_of_patterns(cli, pca):
    cli("orient", "model.nc", "--flip", 2, "-o", "other.nc")
    cli("loadings", "other.nc", "--kind", "covariance", "-o", "patterns.nc")
    for like in ("other.nc", "patterns.nc"):
        cli("orient", "model.nc", "--like", like, "-o", "new.nc", "--overwrite")
        assert signs("new.nc", pca) == [1, -1, 1]
    assert signs("model.nc", pca) == [1, 1, 1]
    cli("update", "model.nc", "sst.nc")
    cli("orient", "model.nc", "--like", "other.nc", "-o", "new.nc", "--overwrite")
    assert (sp.load("new.nc").n_samples_seen_, signs("new.nc", pca)) == (48, [1, -1, 1])


def test_a_refusal_speaks_of_flags_and_leaves_the_model(cli, pca):
    before = Path("model.nc").read_bytes()
    assert "--positive needs a mode: add --mode" in cli.error(
        "orient", "model.nc", "--positive", "lat=0,lon=0"
    )
    assert "masked" in cli.error("orient", "model.nc", "--mode", 1, "--positive", "lat=-60,lon=0")
    assert "no mode 4" in cli.error("orient", "model.nc", "--flip", 4)
    assert "one of" in cli.error("orient", "model.nc", status=2)
    assert "promax" in cli.error("rotate", "model.nc", "--power", 3, "-o", "new.nc", status=2)
    for command in ("loadings", "rotate"):
        assert "input" in cli.error(command, "model.nc", "-o", "model.nc", "--overwrite")
    assert Path("model.nc").read_bytes() == before


def test_loadings_are_regression_maps_and_tables_have_a_column_for_each_mode(cli, field, pca):
    cli("loadings", "model.nc", "--kind", "covariance", "-o", "pattern.nc")
    scores, pattern = pca.transform(field[:44]), xr.load_dataarray("pattern.nc")
    assert_allclose(pattern, xr.cov(scores / scores.std("time", ddof=1), field[:44], "time"), atol=1e-9)
    assert pattern.attrs["units"] == "K"
    cli("loadings", "model.nc", "-o", "pattern.csv")
    table = pd.read_csv("pattern.csv", index_col=["lat", "lon"])
    assert_allclose(table["mode_2"], xr.corr(scores.sel(mode=2), field[:44], "time").values.ravel())


def test_rotate(cli, pca):
    cli("rotate", "model.nc", "-o", "rotated.nc", "-k", 2, "--method", "promax", "--power", 3)
    cli("orient", "rotated.nc", "--flip", "1,2")
    assert_allclose(sp.load("rotated.nc").components_, -pca.truncate(2).rotate("promax", power=3).components_)
