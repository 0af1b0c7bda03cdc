"""The commands `report`, `spectrum`, `loadings`, `contributions` and `cos2`, and `fit --covariance`."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import streampca as sp


@pytest.mark.parametrize("matrix", ["covariance", "correlation"])
@pytest.mark.parametrize("name", ["USArrests", "iris"])
def test_the_tables_follow_from_the_eigenvectors_of_r(cli, shared, expected, name, matrix):
    answer, path = expected["tables"][name][matrix], shared / "tables" / f"{name}.csv"
    vectors, deviations = np.array(answer["rotation"]), np.array(answer["sdev"])
    values = pd.read_csv(path)[answer["variables"]]
    values = ((values - values.mean()) / (values.std() if matrix == "correlation" else 1)).to_numpy()
    cli("fit", path, "-k", 3, "-o", "model.nc", *["--standardize"] * (matrix == "correlation"))
    vectors = vectors[:, :3] * np.sign(np.diag(sp.load("model.nc").components_ @ vectors))
    scores = values @ vectors
    loadings = np.corrcoef(values.T, scores.T)[:4, 4:]
    tables = {
        "components": (["loadings", "model.nc", "--kind", "components"], vectors),
        "correlation": (["loadings", "model.nc"], loadings),
        "contributions": (["contributions", "model.nc"], 100 * vectors**2),
        "cos2": (["cos2", "model.nc"], loadings**2),
        "sample_contributions": (["contributions", "model.nc", path], 100 * scores**2 / (scores**2).sum(0)),
        "sample_cos2": (["cos2", "model.nc", path], scores**2 / (values**2).sum(1, keepdims=True)),
    }
    report, text = cli.json("report", "model.nc", path), cli("report", "model.nc", path)
    for key, (command, truth) in tables.items():
        cli(*command, "-o", f"{key}.csv")
        written = pd.read_csv(f"{key}.csv")
        for table in (written, pd.DataFrame(report["tables"][key])):
            assert_allclose(table[["mode_1", "mode_2", "mode_3"]], truth, atol=1e-9)
        cells = [f"{value:.{2 if 'contributions' in key else 4}f}" for value in truth[0]]
        row = " ".join([written.iloc[0, 0], *cells])
        assert row in " ".join(cli(*command).split()) and row in " ".join(text.split())
    cli("spectrum", "model.nc", "-o", "spectrum.csv")
    for table in (report, pd.read_csv("spectrum.csv"), cli.json("spectrum", "model.nc")):
        assert_allclose(table["standard_deviation"], deviations[:3])
    assert f"{deviations[0]:.6g}" in text


@pytest.mark.parametrize("name", ["Harman74", "pitprops"])
def test_a_published_correlation_matrix_gives_the_loadings_of_r(cli, shared, expected, name):
    answer, path = expected["tables"][name], shared / "tables" / f"{name}_cor.csv"
    fitted = cli.json("fit", path, "--covariance", answer["n_obs"], "-k", answer["k"], "-o", "model.nc")
    assert fitted["n_samples"] == answer["n_obs"]
    loadings = pd.DataFrame(cli.json("loadings", "model.nc")).set_index("feature")
    assert loadings.index.tolist() == answer["variables"]
    assert_allclose(loadings * np.sign((loadings * np.array(answer["L"])).sum()), answer["L"], atol=1e-9)
    assert "add --covariance N" in cli.run("fit", path).stderr


def test_a_matrix_with_a_mean_scores_raw_data(cli):
    table = pd.DataFrame(np.random.default_rng(0).normal(9, [3, 2, 1], (30, 3)), columns=list("abc"))
    table.to_csv("data.csv", index=False)
    table.cov().rename_axis("variable").to_csv("cov.csv")
    table.mean().to_frame("x").to_csv("mean.csv")
    for mean in ("mean.csv", ",".join(map(str, table.mean()))):
        cli("fit", "cov.csv", "--covariance", 30, "--mean", mean, "-o", "model.nc", "--overwrite")
        assert_allclose(sp.load("model.nc").transform("data.csv"), sp.PCA().fit_transform(table), atol=1e-9)
    cli("fit", "cov.csv", "--covariance", 30, "--method", "sparse", "-k", 1, "--n-nonzero", 1, "-o", "few.nc")
    assert cli.json("loadings", "few.nc", "--kind", "components")["mode_1"] == [1, 0, 0]
    assert "square" in cli.error("fit", "data.csv", "--covariance", 30)
    for flags, words in [
        (["--mean", "1,2,3"], "needs --covariance"),
        (["--covariance", 30, "--scores", "s.csv"], "leave out --scores"),
        (["--covariance", 30, "--method", "kernel"], "pca or sparse"),
    ]:
        assert words in cli.error("fit", "cov.csv", *flags, status=2)


def test_a_wide_table_is_printed_whole_and_its_names_as_text(cli):
    names = ["[red]a", "b\x1b[2J", *"cdefghijkl"]
    pca = sp.PCA().fit(pd.DataFrame(np.random.default_rng(0).normal(size=(40, 12)), columns=names))
    pca.save("model.nc")
    text = cli("loadings", "model.nc")
    assert "[red]a" in text and "b [2J" in text and max(map(len, text.splitlines())) <= 80
    assert {f"{value:z.4f}" for value in pca.loadings().values.ravel()} <= set(text.split())
    assert "The first 5 of 12 modes." in cli("report", "model.nc")


def test_fields_and_derived_models_are_reported(cli, field):
    data = xr.Dataset({"sst": field, "index": field.mean(["lat", "lon"])})
    data.to_netcdf("both.nc")
    pca = sp.PCA(2, variables=["sst", "index"]).fit(data)
    pca.save("model.nc")
    text = cli("report", "model.nc", "both.nc")
    assert "2000-10-01" in text and "The first 10 of 48 rows." in text and "(eigenvectors): index" in text
    sst, index = cli.json("contributions", "model.nc").values()
    assert (sst["lon"][:2], sst["mode_1"][0]) == ([0, 90], None)
    assert sum(sst["mode_1"][1:] + index["mode_1"]) == pytest.approx(100)
    pca.rotate().save("rotated.nc")
    assert "scores" in cli.json("report", "rotated.nc", "both.nc")["tables"]
    sp.PCA.from_components(pca.components(), pca.explained_variance_).save("given.nc")
    assert list(cli.json("report", "given.nc")["tables"]) == ["components", "contributions"]
