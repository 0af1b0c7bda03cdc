"""Groups and names in biplots and score plots."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner
from matplotlib import pyplot
from numpy.testing import assert_allclose

import streampca as sp
from streampca.cli import main

RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(RANDOM.normal(size=(30, 3)) * [3, 2, 1], columns=list("abc"))
KINDS = pd.Series(RANDOM.choice(["_x", "y", r"$\z{$"], 30), name="kind")
PCA = sp.PCA(2).fit(TABLE)
SCORES = PCA.transform(TABLE)


@pytest.fixture(autouse=True)
def closed_figures():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def plot(*arguments):
    """Run the command, and return its axes, or else its error."""
    result = CliRunner().invoke(main, ["plot", *map(str, arguments), "--dpi", "30"], catch_exceptions=False)
    return result.stderr if result.exit_code else pyplot.gcf().axes[0]


def groups(ax):
    return {dots.get_label(): np.asarray(dots.get_offsets()) for dots in ax.collections}


def names(ax):
    return {text.get_text(): text for text in ax.texts if text.get_text() and text.get_visible()}


@pytest.mark.parametrize(
    ("scores", "color"),
    [
        (SCORES.assign(year=2000, kind=KINDS), "kind"),
        (SCORES.add_prefix("pca").assign(kind=KINDS.astype("category")), "kind"),
        (SCORES.set_index(KINDS, append=True), "kind"),
        (xr.DataArray(SCORES.values, {"kind": ("sample", KINDS)}, ("sample", "mode")), "kind"),
        (SCORES, KINDS[::-1]),
        (SCORES, xr.DataArray(KINDS.rename_axis("sample"))[::-1]),
        (SCORES.values, KINDS.tolist()),
        (SCORES.values, KINDS.to_numpy()),
    ],
)
def test_each_point_is_in_its_group(scores, color):
    figure = sp.plot.score_scatter(PCA, scores, color=color)
    figure.draw_without_rendering()
    drawn = groups(figure.axes[0])
    assert len(drawn) == 3
    for kind, rows in SCORES.groupby(KINDS):
        assert_allclose(drawn[kind.replace("$", r"\$")], rows)


def test_codes_are_groups_quantities_a_scale_and_nothing_is_dropped():
    codes = np.where(np.arange(30) < 4, np.nan, np.arange(30) % 2)
    drawn = groups(sp.plot.biplot(PCA, SCORES, color=codes).axes[0])
    assert {name: len(points) for name, points in drawn.items()} == {"0": 13, "1": 13, "missing": 4}
    ax, bar = sp.plot.biplot(PCA, SCORES, color=TABLE["a"]).axes
    assert (bar.get_ylabel(), ax.collections[0].get_array().tolist()) == ("a", TABLE["a"].tolist())
    drawn = groups(sp.plot.biplot(PCA, SCORES, color=np.arange(30).astype(str)).axes[0])
    assert (len(drawn), len(drawn["12 more"])) == (19, 12)


def test_a_coordinate_of_one_sample_dimension_colours_them_all():
    data = xr.DataArray(TABLE.values.reshape(2, 15, 3), {"member": ["p", "q"]}, ("member", "time", "x"))
    pca = sp.PCA(2, dim=["time", "member"]).fit(data)
    scores = pca.transform(data)
    assert_allclose(
        groups(sp.plot.score_scatter(pca, scores, color="member").axes[0])["q"], scores.sel(member="q")
    )


@pytest.mark.parametrize(
    ("color", "words"), [("kind", "no label 'kind'"), ([1, 2], "shape"), (KINDS[1:], "indexed otherwise")]
)
def test_a_column_that_does_not_match_is_refused(color, words):
    with pytest.raises(sp.InputError, match=words):
        sp.plot.biplot(PCA, SCORES, color=color)


def test_every_state_is_named_at_its_point_and_no_names_overlap(shared, tmp_path):
    path = shared / "tables" / "USArrests.csv"
    table = pd.read_csv(path, index_col=0)
    pca = sp.PCA(2, standardize=True, whiten=True).fit(path)
    pca.save(tmp_path / "model.nc")
    ax = plot(tmp_path / "model.nc", path, "--kind", "biplot", "-o", tmp_path / "biplot.png")
    ax.figure.draw_without_rendering()
    written = names(ax)
    assert written.keys() == {*table.index, *table.columns}
    assert_allclose([written[state].xy for state in table.index], pca.transform(table))
    boxes = [text.get_window_extent() for text in written.values()]
    assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))
    tips = np.array([written[column].xy for column in table.columns])
    assert_allclose(tips * ax.child_axes[0].get_xlim()[1] / ax.get_xlim()[1], pca.loadings().T)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_the_shell_takes_any_column_of_the_file(tmp_path, monkeypatch, suffix):
    monkeypatch.chdir(tmp_path)
    table, path = (
        TABLE.assign(site=["n", "s"] * 15, batch=[7, 7, 9] * 10, key=np.arange(30) + 10**9),
        f"t.{suffix}",
    )
    getattr(table, f"to_{suffix}")(path, index=False)
    sp.PCA(2, variables=list("abc")).fit(path).save("model.nc")
    command = ["model.nc", path, "-o", "plot.svg", "--overwrite", "--kind", "scores"]
    assert_allclose(groups(plot(*command, "--color", "site"))["s"], SCORES[1::2])
    ax = plot(*command, "--color", "batch", "--label", "key", "--modes", "2,1")
    assert_allclose(groups(ax)["9"], SCORES[2::3][[2, 1]])
    assert_allclose(names(ax)["1000000004"].xy, SCORES.loc[4, [2, 1]])
    assert_allclose(plot(*command, "--color", "b").collections[0].get_array(), table["b"])
    assert "no column 'Site'" in plot(*command, "--color", "Site")
    assert "give their file" in plot("model.nc", "--kind", "biplot", "-o", "other.png")
    assert "draws no samples" in plot("model.nc", path, "--kind", "circle", "-o", "other.png")


def test_the_shell_colours_single_cells_by_obs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    obs = pd.DataFrame({"type": pd.Categorical(["B", "T"] * 15)}, [f"cell{i}" for i in range(30)])
    pytest.importorskip("anndata").AnnData(TABLE.to_numpy(), obs).write_h5ad("cells.h5ad")
    sp.PCA(2).fit("cells.h5ad").save("model.nc")
    ax = plot(
        "model.nc", "cells.h5ad", "--kind", "scores", "--color", "type", "--no-labels", "-o", "plot.png"
    )
    assert_allclose(groups(ax)["T"], SCORES[1::2])
    assert not names(ax)


def test_a_model_with_no_loadings_has_no_arrows():
    kernel = sp.KernelPCA(2).fit(TABLE)
    with pytest.raises(sp.InputError, match="no loadings"):
        sp.plot.biplot(kernel, kernel.transform(TABLE))
    with pytest.raises(sp.InputError, match="no correlations"):
        sp.plot.correlation_circle(kernel)


@pytest.mark.parametrize("name", sp.plot.__all__)
def test_a_wrong_first_argument_is_explained(name):
    values = np.random.default_rng(0).normal(size=(20, 6))
    pca, pair = sp.PCA(2).fit(values), sp.MCA(2).fit(values[:, :3], values[:, 3:])
    draw, scores = getattr(sp.plot, name), pca.transform(values)
    if name in ("control_chart", "regression", "score_series"):
        cases = [(pca, "the result of"), ("model.nc", "the result of")]
    else:
        other = (pca, "one field") if name == "coupled" else (pair, "two fields")
        cases = [(scores, "model as its first"), ("model.nc", "model as its first"), other]
    for first, message in cases:
        with pytest.raises(sp.InputError, match=message):
            draw(first, *[pca] * (name in ("biplot", "score_scatter")))
