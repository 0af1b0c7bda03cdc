import io
import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner
from known_spectra import planted
from matplotlib import pyplot
from matplotlib.colors import to_hex
from matplotlib.path import Path

import streampca as sp
from streampca.cli import main

DATA = planted(np.random.default_rng(0), 120, 24, 3)


@pytest.fixture(autouse=True)
def closed_figures():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


@pytest.fixture
def field():
    values = DATA.reshape(120, 4, 6).copy()
    values[:, 0, 0] = np.nan
    time = xr.date_range("2000", periods=120, freq="MS", calendar="360_day", use_cftime=True)
    return xr.DataArray(
        values, {"time": time, "lat": [0.0, 2, 4, 6], "lon": np.arange(356.0, 368, 2) % 360}, name="sst"
    )


def drawn(figure):
    figure.savefig(io.BytesIO(), dpi=30)
    return figure.axes[0]


def test_a_map_is_symmetric_with_grey_land(field):
    pca = sp.PCA(2).fit(field)
    (mesh,) = drawn(sp.plot.component(pca, 2)).collections
    np.testing.assert_allclose(mesh.get_array().filled(np.nan), pca.components().sel(mode=2))
    assert mesh.norm.vmax == -mesh.norm.vmin == np.nanmax(np.abs(pca.components_[1]))
    assert to_hex(mesh.cmap.get_bad()) == "#bdbdbd"
    assert np.ptp(mesh.axes.get_xlim()) == 12


def test_a_curvilinear_map_shows_every_cell(field):
    y, x = np.mgrid[:4, :6]
    coords = {"lat": (("y", "x"), 50.0 + y + x / 4), "lon": (("y", "x"), (357.0 + x - y / 4) % 360)}
    pca = sp.PCA(1).fit(xr.DataArray(field.values, coords, ("time", "y", "x")))
    (mesh,) = drawn(sp.plot.component(pca)).collections
    np.testing.assert_allclose(np.unique(mesh.get_array().compressed()), np.sort(pca.eigensystem_.vectors[0]))
    assert np.ptp(mesh.axes.get_xlim()) < 10


def test_scree_shows_shares_and_choices():
    pca = sp.PCA(3).fit(DATA)
    ax = drawn(sp.plot.scree(pca, rules=["parallel", "bic"]))
    np.testing.assert_allclose([bar.get_height() for bar in ax.patches[:3]], pca.explained_variance_ratio_)
    assert "parallel, bic: 3" in [entry.get_text() for entry in ax.get_legend().get_texts()]


@pytest.mark.parametrize("whiten", [False, True])
def test_many_points_are_binned_inside_their_ellipse(whiten):
    data = planted(np.random.default_rng(1), 30_000, 6, 2)
    pca = sp.PCA(2, whiten=whiten).fit(data).rotate("promax")
    scores = pca.transform(data)
    ax = drawn(sp.plot.score_scatter(pca, scores, level=0.9))
    assert ax.collections[0].get_array().sum() == 30_000
    assert Path(ax.lines[-1].get_xydata()).contains_points(scores).mean() == pytest.approx(0.9, abs=0.01)


def test_a_binned_control_chart_keeps_a_lone_alarm():
    data = np.random.default_rng(2).normal(size=(50_000, 4)) * [5, 1, 1, 1]
    pca = sp.PCA(1).fit(data)
    data[31_234, 3] = 40
    monitored = pca.monitor(data, alpha=1e-9)
    ax = pyplot.figure().add_subplot()
    assert sp.plot.control_chart(monitored, "q", ax=ax) is ax.figure
    assert ax.lines[-1].get_ydata().tolist() == [monitored.q[31_234]]
    assert len(sp.plot.control_chart(monitored).axes) == 2


def test_names_stay_text():
    frame = pd.DataFrame(DATA[:, :2], columns=[r"$\nonsense{$", "b"])
    pca = sp.PCA(2).fit(frame)
    for figure in (sp.plot.biplot(pca, pca.transform(frame)), sp.plot.correlation_circle(pca)):
        assert {r"\$\nonsense{\$", "b"} <= {note.get_text() for note in drawn(figure).texts}
    assert len(drawn(sp.plot.component(pca)).patches) == 2


@pytest.mark.parametrize("kind", ["array", "column", "map", "levels", "variables", "members"])
def test_the_summary_suits_any_layout(field, kind):
    data, dim = {
        "array": (np.tile(DATA, 3), None),
        "column": (DATA[:, :1], None),
        "map": (field, None),
        "levels": (xr.concat([field, field**2], pd.Index([10, 20], name="depth")), None),
        "variables": (xr.Dataset({"sst": field, "index": field.mean(["lat", "lon"])}), None),
        "members": (xr.concat([field, field**2], "member"), ["member", "time"]),
    }[kind]
    pca = sp.PCA(1 if kind == "column" else 3, dim=dim).fit(data)
    assert drawn(sp.plot.summary(pca, pca.transform(data))).get_title("left").startswith("Mode 1")


def test_a_mode_that_is_not_there_is_refused():
    with pytest.raises(sp.InputError, match="counted from 1"):
        sp.plot.component(sp.PCA(2).fit(DATA), 0)


def test_commands(field, tmp_path, monkeypatch):
    def run(line, status=0):
        result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    monkeypatch.chdir(tmp_path)
    field.to_netcdf("sst.nc")
    run("fit sst.nc -o model.nc -k cv")
    expected = sp.PCA(3).fit(field).monitor(field, alpha=0.1)
    assert json.loads(run("monitor model.nc sst.nc --alpha 0.1 --json"))["n_alarms"] == expected.alarm.sum()
    run("monitor model.nc sst.nc --contributions -o monitor.nc")
    np.testing.assert_allclose(xr.load_dataset("monitor.nc").q, expected.q)
    rules = json.loads(run("info model.nc --rules --json"))
    assert (rules["rules"]["bic"], rules["rules"]["kaiser"]) == (3, None)
    assert "standardize=True" in run("info model.nc --rules")
    run("plot model.nc sst.nc -o summary.png")
    assert pyplot.imread("summary.png").shape[1] == 2000
    assert "--overwrite" in run("plot model.nc -o summary.png", 1)
    assert ".png" in run("plot model.nc -o model.nc --overwrite", 1)
