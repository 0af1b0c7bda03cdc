"""Whole jobs, as people run them."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import clone, config_context
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import streampca as sp
from streampca.cli import main


def variances(matrix, k=2):
    return np.linalg.eigvalsh(np.cov(np.asarray(matrix, float), rowvar=False))[::-1][:k]


def run(*words):
    result = CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def table():
    return pd.DataFrame(np.random.default_rng(0).normal(size=(24, 3)) * [3, 2, 1], columns=list("abc"))


@pytest.fixture
def fields():
    rng = np.random.default_rng(1)
    return xr.Dataset(
        {
            "tas": (("time", "lat", "lon"), rng.normal(280, 2, (24, 2, 3))),
            "tos": (("time", "cell"), rng.normal(size=(24, 4))),
        },
        {
            "time": xr.date_range("2000", periods=24, freq="MS", calendar="360_day", use_cftime=True),
            "lat": [0.0, 30],
            "lon": [0.0, 90, 180],
        },
    )


def write_apart(fields):
    """One variable a file, each cut at its own times and with its own height."""
    for name, cut in ("tas", 12), ("tos", 7):
        variable = fields[name].assign_coords(height=cut)
        variable[:cut].to_netcdf(f"{name}_b.nc")
        variable[cut:].to_netcdf(f"{name}_a.nc")


def test_variables_in_separate_files(fields):
    write_apart(fields)
    run("fit", "t*.nc", "--var", "tos", "--var", "tas", "-k", 2, "-o", "model.nc")
    pca = sp.load("model.nc")
    assert_allclose(pca.explained_variance_, variances(np.c_[fields.tas.values.reshape(24, -1), fields.tos]))
    assert_allclose(pca.transform("t*.nc"), pca.transform(fields))
    with pytest.raises(sp.InputError, match="also the input"):
        pca.transform("t*.nc", out="tas_a.nc", overwrite=True)


def test_separate_files_must_agree(fields):
    write_apart(fields)
    with pytest.raises(sp.InputError, match="'time' differs"):
        sp.open(["tas_a.nc", "tas_b.nc", "tos_a.nc"], ["tas", "tos"])
    with pytest.raises(sp.InputError, match="no file has the variable 'pr'"):
        sp.open("t*.nc", ["tas", "tos", "pr"])
    fields.tas.rename("pr").assign_coords(lat=[5.0, 35]).to_netcdf("pr.nc")
    with pytest.raises(sp.InputError, match=r"pr\.nc has none"):
        sp.open("*.nc", ["tas", "tos"])
    with pytest.raises(sp.InputError, match="'lat' differs"):
        sp.open("*.nc", ["tas", "tos", "pr"])


@pytest.mark.parametrize("flag", ["--no-header", "--header"])
def test_a_first_line_of_numbers(table, flag):
    table.to_csv("t.csv", header=flag == "--header" and ["400.5", "401", "401.5"], index=False)
    run("fit", "t.csv", flag, "-k", 2, "-o", "model.nc")
    pca = sp.load("model.nc")
    assert_allclose(pca.explained_variance_, variances(table))
    assert_allclose(pca.transform("t.csv"), pca.transform(table.to_numpy()))


@pytest.mark.parametrize("kind", ["frame", "t.csv", "t.parquet"])
def test_a_numeric_column_as_the_sample_dimension(table, kind):
    years = 1900 + np.arange(24) ** 2
    frame = table.assign(year=years).set_axis(np.arange(24)[::-1] * 2)
    frame.to_csv("t.csv")
    frame.to_parquet("t.parquet")
    data = frame if kind == "frame" else kind
    pca = sp.PCA(3, dim="year", detrend=1).fit(data)
    slope, level = np.polyfit(years, table, 1)
    assert_allclose(pca.explained_variance_, variances(table - np.outer(years, slope) - level, 3))
    for out in "scores.csv", "scores.parquet":
        pca.transform(data, out=out)
        rebuilt = pca.inverse_transform(out)
        assert_array_equal(rebuilt.year, years)
        assert_allclose(rebuilt, table)


def test_scores_in_a_table_come_back_along_time(fields):
    tas = fields.tas.assign_coords(time=pd.date_range("2000", periods=24, freq="MS"))
    pca = sp.PCA(6).fit(tas)
    pca.transform(tas, out="scores.csv")
    xr.testing.assert_allclose(pca.inverse_transform("scores.csv"), tas)


def test_one_selected_mode_is_reconstructed(fields):
    pca = sp.PCA(3).fit(fields.tas)
    second = pca.transform(fields.tas).sel(mode=2)
    wanted = second * pca.components().sel(mode=2) + fields.tas.mean("time")
    assert_allclose(pca.inverse_transform(second), wanted)


def test_a_list_of_datasets_is_not_taken_for_samples(fields, table):
    for data in [fields.tas, fields.tas], [fields, fields], [table, table]:
        with pytest.raises(sp.InputError, match="concat"):
            sp.PCA(1).fit(data)


def test_pandas_output_in_a_pipeline(table):
    table.index += 100
    pipeline = clone(make_pipeline(StandardScaler(), sp.PCA(3)).set_output(transform="pandas"))
    scores = pipeline.fit_transform(table)
    assert list(scores) == ["pca0", "pca1", "pca2"]
    assert scores.index.equals(table.index)
    assert_allclose(pipeline.inverse_transform(scores.iloc[:, ::-1]), table)
    with config_context(transform_output="pandas"):
        assert list(sp.PCA(1).fit_transform(table.to_numpy())) == ["pca0"]


@pytest.mark.parametrize("method", ["varimax", "promax"])
def test_rotation_keeps_the_covariance(table, method):
    mixed = table.to_numpy() @ [[1, 1, 0], [0, 1, 1], [1, 0, 2]]
    rotated, covariance = sp.PCA(2).fit(mixed).rotate(method), np.cov(mixed, rowvar=False)
    assert_allclose(rotated.get_covariance(), covariance)
    assert_allclose(rotated.get_precision(), np.linalg.inv(covariance))


def test_monitor_keeps_labels_named_like_its_statistics(table):
    logged = table.assign(alarm="no").rename_axis("q")
    pca = sp.PCA(1).fit(logged)
    result = pca.monitor(logged, contributions=True)
    assert_allclose(result.q, pca.monitor(table).q)
    assert (result.alarm.dtype, set(result.alarm_label.values)) == (bool, {"no"})


@pytest.mark.parametrize("out", ["scores.csv", "scores.parquet"])
@pytest.mark.parametrize("start", ["2000-01-01", "2000-02-20"])
def test_scores_in_a_table_take_the_models_calendar(fields, out, start):
    tas = fields.tas.assign_coords(time=xr.date_range(start, periods=24, calendar="360_day", use_cftime=True))
    pca = sp.PCA(6, detrend=1).fit(tas)
    pca.transform(tas, out=out)
    xr.testing.assert_allclose(pca.inverse_transform(out), tas)


def test_loaded_weights_keep_their_columns(table):
    sp.PCA(2, weights={"a": 1, "b": 2, "c": 5}).fit(table).save("model.nc")
    refitted = sp.load("model.nc").fit(table[["c", "b", "a"]])
    assert_allclose(refitted.explained_variance_, variances(table * [1, 2, 5]))
