"""Hilbert PCA and principal oscillation patterns from the shell, and their pictures."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from matplotlib import pyplot
from numpy.testing import assert_allclose
from waves import ocean

import streampca as sp

DATA = ocean(60, 4, 6)


@pytest.fixture(autouse=True)
def files(cli):
    DATA.to_netcdf("sst.nc")
    yield
    pyplot.close("all")


def test_hilbert_from_fit_to_picture(cli):
    cli(
        "fit", "sst.nc", "--method", "hilbert", "-k", 3, "--padding", "none", "-o", "m.nc", "--scores", "s.nc"
    )
    model = sp.HilbertPCA(3, padding=None).fit(DATA)
    with xr.open_dataarray("s.nc") as parts:
        assert_allclose(
            parts.sel(part="real") + 1j * parts.sel(part="imag"), model.transform(DATA), atol=1e-9
        )
    cli("reconstruct", "m.nc", "s.nc", "-o", "back.nc")
    assert_allclose(xr.load_dataarray("back.nc"), model.inverse_transform(model.transform(DATA)))
    cli("rotate", "m.nc", "-k", 2, "-o", "r.nc")
    cli("loadings", "r.nc", "--kind", "phase", "-o", "phase.nc")
    assert_allclose(xr.load_dataarray("phase.nc"), model.truncate(2).rotate().phase(), atol=1e-8)
    assert "imag" in cli("loadings", "m.nc", "--kind", "components")
    assert "Amplitudes" in cli("loadings", "m.nc", "--kind", "amplitude")
    cli("plot", "m.nc", "sst.nc", "-o", "m.png", "--dpi", 30)
    assert Path("m.png").read_bytes().startswith(b"\x89PNG")


def test_a_file_of_parts_is_complex_data(cli):
    other = ocean(60, 4, 6, seed=3)
    parts = xr.concat([DATA, other], "part").assign_coords(part=["real", "imag"])
    parts.transpose(..., "part").to_netcdf("wind.nc")
    found = cli.json("fit", "wind.nc", "--method", "hilbert", "-o", "m.nc", "--scores", "s.zarr")
    assert_allclose(found["explained_variance"], sp.HilbertPCA().fit(DATA + 1j * other).explained_variance_)
    assert "is real" in cli.error("transform", "m.nc", "sst.nc", "-o", "t.nc")


def test_pop_shows_its_periods(cli):
    found = cli.json("fit", "sst.nc", "--method", "pop", "--n-pca", 5, "-o", "m.nc")
    model = sp.POP(n_pca=5).fit(DATA)
    assert_allclose([period or np.inf for period in found["period"]], model.periods())
    assert_allclose(found["damping_time"], model.damping_times())
    assert found["time_units"] == "months"
    assert "damping" in cli("spectrum", "m.nc")
    assert "a POP cannot be rotated" in cli.error("rotate", "m.nc", "-o", "r.nc")
    assert "--n-pca 30" in cli.error("fit", "sst.nc", "--method", "pop", "--n-pca", 30)


@pytest.mark.parametrize("model", [sp.HilbertPCA(2), sp.POP(2, n_pca=4)], ids=repr)
def test_maps_show_amplitude_and_phase(model):
    figure = sp.plot.components(model.fit(DATA), [2])
    drawn = [(ax.collections or ax.images)[0] for ax in figure.axes if ax.get_title("left")]
    for artist, values in zip(drawn, (model.amplitude()[1], model.phase()[1]), strict=True):
        assert_allclose(np.sort(artist.get_array().compressed()), np.sort(values.values[values.notnull()]))
    assert (drawn[0].norm.vmin, drawn[1].get_clim()) == (0, (-np.pi, np.pi))
    with pytest.raises(sp.InputError, match="choose from amplitude, phase"):
        sp.plot.component(model, kind="covariance")
    with pytest.raises(sp.InputError, match="complex"):
        sp.plot.score_scatter(model, model.transform(DATA))
