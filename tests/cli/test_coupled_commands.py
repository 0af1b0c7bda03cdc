"""The commands for two fields give what the library gives."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from reference import field

import streampca as sp

FIT = ("coupled", "fit", "both.nc", "both.nc", "-o", "pair.nc", "--var", "sst", "--y-var", "slp")


@pytest.fixture
def fields(cli):
    x = field(60)
    y = (x.shift(lon=1, fill_value=280) + field(60, seed=1, land=False)).rename("slp")
    xr.merge([x, y]).to_netcdf("both.nc")
    return x, y


@pytest.mark.parametrize("method", ["mca", "cca"])
def test_from_a_fit_to_each_output(cli, fields, method):
    x, y = fields
    own = ("--method", "cca", "--n-pca", 5, "--y-n-pca", 4) * (method == "cca")
    told = cli.json(
        *FIT, *own, "--y-standardize", "--weights", "coslat", "--climatology", "month", "--y-sel", "lat=0:90"
    )
    options = {
        "standardize": (False, True),
        "weights": "coslat",
        "climatology": "month",
        "sel": (None, {"lat": slice(0, 90)}),
    }
    model = (sp.CCA(n_pca=(5, 4), **options) if own else sp.MCA(**options)).fit(x, y)
    np.testing.assert_allclose(told["singular_value"], model.singular_values_)
    assert "squared covariance fraction" in cli("coupled", "info", "pair.nc")
    outputs = [
        (("transform", "pair.nc", "both.nc", "--field", "y"), model.transform(y=y)),
        (("predict", "pair.nc", "both.nc"), model.predict(x)),
        (
            ("patterns", "pair.nc", "--field", "y", "--which", "heterogeneous"),
            model.patterns("heterogeneous")[1],
        ),
    ]
    for words, expected in outputs:
        cli("coupled", *words, "-o", "out.nc", "--overwrite")
        np.testing.assert_allclose(xr.load_dataarray("out.nc"), expected, atol=1e-9)
    told = cli.json("coupled", "rotate", "pair.nc", "-o", "rotated.nc")
    np.testing.assert_allclose(told["correlation"], model.rotate().correlations_)
    cli("coupled", "plot", "rotated.nc", "-o", "pair.png", "--modes", "2", "--kind", "covariance")
    assert Path("pair.png").read_bytes().startswith(b"\x89PNG")


def test_refusals_speak_of_commands_and_flags(cli, fields):
    assert "--method cca" in cli.error(*FIT, "--n-pca", 3, status=2)
    assert "set --n-pca" in cli.error(*FIT, "--method", "cca")
    cli(*FIT)
    assert "input" in cli.error("coupled", "predict", "pair.nc", "both.nc", "-o", "pair.nc", "--overwrite")
    for words in (["info"], ["spectrum"], ["plot", "-o", "a.png"], ["transform", "both.nc", "-o", "a.nc"]):
        assert "streampca coupled" in cli.error(words[0], "pair.nc", *words[1:])
    for words in (["update", "both.nc"], ["rotate", "-o", "a.nc"]):
        assert "MCA" in cli.error(words[0], "pair.nc", *words[1:])
    assert not Path("a.nc").exists()
    cli("fit", "both.nc", "--var", "sst", "-o", "one.nc")
    assert "has one field" in cli.error("coupled", "info", "one.nc")
