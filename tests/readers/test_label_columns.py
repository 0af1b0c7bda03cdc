"""The option `labels`, and the refusal to fit a file's keys as measurements."""

import json
import re
import shlex
from ast import literal_eval
from functools import partial

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner
from numpy.testing import assert_allclose
from reference import eigenvalues

import streampca as sp
from streampca.cli import main

N = 40
RANDOM = np.random.default_rng(0)
VALUES = RANDOM.normal(size=(N, 3))
DATA = pd.DataFrame(VALUES, columns=list("abc"))
TABLE = DATA.assign(id=np.arange(N) + 5, year=[2019, 2020] * 20, kind=pd.Categorical(list("xy") * 20))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "model",
    [
        partial(sp.PCA, 2),
        partial(sp.SparsePCA, 2, n_nonzero=2),
        partial(sp.KernelPCA, 2),
        partial(sp.ProbabilisticPCA, 2),
        sp.RobustPCA,
    ],
)
def test_labels_come_back_beside_a_dataframes_scores(model):
    frame, names = TABLE.set_axis(np.arange(N) % 3), ["kind", "id", "year"]
    scores = model(labels=names).fit_transform(frame)
    pd.testing.assert_frame_equal(scores[names].rename_axis(columns=None), frame[names])
    assert_allclose(scores.drop(columns=names), model().fit_transform(VALUES), atol=1e-6)


def test_a_saved_model_carries_its_labels_where_new_data_has_them():
    sp.PCA(3, labels=["id", "year"]).fit(TABLE).save("model.nc")
    pca = sp.load("model.nc")
    assert_allclose(pca.explained_variance_, eigenvalues(VALUES))
    assert_allclose(pca.inverse_transform(pca.transform(TABLE)), VALUES)
    assert list(pca.transform(DATA).columns) == [1, 2, 3]
    TABLE.to_csv("new.csv", index=False)
    scores = pca.transform("new.csv")
    assert all(scores[name].values.tolist() == TABLE[name].tolist() for name in ("id", "year", "kind"))
    pca.transform("new.csv", out="scores.csv")
    assert_allclose(pca.inverse_transform("scores.csv"), VALUES)
    assert list(pca.set_output(transform="pandas").transform(TABLE).columns) == ["pca0", "pca1", "pca2"]
    assert pca.partial_fit(TABLE).partial_fit(TABLE).n_samples_seen_ == 3 * N


def test_a_variable_of_a_dataset_as_a_label():
    data = xr.Dataset({"v": (("n", "x"), VALUES), "depth": ("n", np.arange(N))})
    assert sp.PCA(2, labels="depth").fit_transform(data)["depth"].values.tolist() == list(range(N))


@pytest.mark.parametrize(
    "data, options, message",
    [
        (TABLE, {"labels": "Id"}, "no column 'Id'.*'id'"),
        (VALUES, {"labels": "id"}, "no column 'id'"),
        (TABLE, {"labels": "a", "variables": ["a", "b"]}, "in both"),
        (TABLE, {"dim": ["id", "year"]}, r"labels=\['id', 'year'\]"),
    ],
)
def test_labels_that_are_refused(data, options, message):
    with pytest.raises(sp.InputError, match=message):
        sp.PCA(2, **options).fit(data)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    "name, column",
    [
        ("Id", RANDOM.permutation(N)),
        ("patientID", RANDOM.permutation(N)),
        ("Year", 2000 + np.arange(N) / 12),
        ("sale date", 45292 + RANDOM.permutation(N)),
        ("it's", np.arange(N)),
        ("serial", [day for day in range(45292, 45392) if day % 7 > 1][:N]),
    ],
)
def test_the_advice_about_keys_works(name, column, suffix):
    if suffix == "parquet":
        pytest.importorskip("pyarrow")
    path = f"in.{suffix}"
    getattr(DATA.assign(**{name: column}, group=7, user_id=3), f"to_{suffix}")(path, index=False)
    with pytest.raises(sp.InputError, match="look like keys") as refusal:
        sp.PCA(3, labels="group").fit(path)
    labels = literal_eval(re.search(r"labels=(\[.*\])", str(refusal.value))[1])
    assert_allclose(sp.PCA(3, labels=labels).fit(path).explained_variance_, eigenvalues(VALUES))
    assert sp.PCA(2, variables=["a", name]).fit(path).n_features_in_ == 2

    refused = CliRunner().invoke(main, ["fit", path, "--label", "group"])
    flags = shlex.split(re.search(r"along with (.*), or name", refused.output)[1])
    summary = json.loads(CliRunner().invoke(main, ["fit", path, *flags, "--json"]).output)
    assert summary["analysed"] == ["a", "b", "c"]


@pytest.mark.parametrize(
    "name, column",
    [
        ("height", np.sort(RANDOM.normal(170, 8, N).round())),
        ("population", np.sort(RANDOM.choice(10**6, N, replace=False))),
        ("dose", 10 * np.arange(N)),
        ("acid", RANDOM.permutation(N)),
        ("visits_per_year", RANDOM.permutation(N)),
        ("ID", RANDOM.random(N)),
    ],
)
def test_measurements_are_no_keys(name, column):
    DATA.assign(**{name: column}).to_csv("in.csv", index=False)
    assert sp.PCA(2).fit("in.csv").n_features_in_ == 4


def test_only_a_first_fit_of_files_is_refused():
    pca = sp.PCA(2).fit(TABLE)
    assert pca.n_features_in_ == 5
    TABLE.to_csv("in.csv", index=False)
    assert_allclose(pca.transform("in.csv"), pca.transform(TABLE))
    with pytest.raises(sp.InputError, match="labels='year'"):
        sp.PCA(2, dim="id").partial_fit("in.csv")


def test_the_shell_writes_a_list_column():
    pytest.importorskip("pyarrow")
    TABLE.to_csv("in.csv", index=False)
    fit = "fit in.csv -k 2 --label id --label year -o m.nc --scores a.parquet --column z"
    assert "'a', 'b', 'c'" in CliRunner().invoke(main, fit).output
    assert CliRunner().invoke(main, "transform m.nc in.csv -o b.parquet --column z").exit_code == 0
    for written in map(pd.read_parquet, ("a.parquet", "b.parquet")):
        assert list(written.columns) == ["id", "year", "kind", "z"]
        assert_allclose(np.stack(written["z"]).var(axis=0, ddof=1), eigenvalues(VALUES)[:2])


@pytest.mark.parametrize("rows", [slice(None), slice(30)])
def test_a_model_remembers_the_labels_that_were_opened(rows):
    TABLE.to_csv("in.csv.gz", index=False)
    with pytest.raises(sp.InputError, match=r"give `labels` to sp\.open"):
        sp.PCA(2, labels="id").fit(sp.open("in.csv.gz"))
    sp.PCA(2).fit(sp.open("in.csv.gz", labels=["id", "year"]).isel(sample=rows)).save("m.nc")
    pca = sp.load("m.nc")
    assert_allclose(pca.explained_variance_, eigenvalues(VALUES[rows])[:2])
    assert list(pca.transform(TABLE).columns) == ["id", "year", 1, 2]
    assert pca.transform("in.csv.gz")["id"].values.tolist() == TABLE["id"].tolist()


def test_a_model_of_a_covariance_carries_labels():
    pca = sp.PCA(2, labels=["id", "year"]).fit_covariance(DATA.cov(), N, mean=DATA.mean())
    scores = pca.transform(TABLE)
    assert list(scores.columns) == ["id", "year", 1, 2]
    assert_allclose(scores[[1, 2]].var(), eigenvalues(VALUES)[:2])


@pytest.mark.parametrize("spelling", ["1.{}", "+4420{}"])
def test_keys_that_numbers_would_change_stay_text(spelling):
    keys = [spelling.format(1 + row) for row in range(N)]
    DATA.assign(key=keys).to_csv("in.csv", index=False)
    assert sp.PCA(2, labels="key").fit_transform("in.csv")["key"].values.tolist() == keys


@pytest.mark.parametrize("library", ["polars", "pyarrow"])
def test_cos2_comes_in_the_library_of_the_table(library):
    module, columns = pytest.importorskip(library), TABLE.to_dict("list")
    table = module.DataFrame(columns) if library == "polars" else module.table(columns)
    pca = sp.PCA(2, labels=["id", "year"]).fit(table)
    shares, scores = pca.cos2(table), pca.transform(table)
    assert type(shares) is type(scores)
    assert shares.schema == scores.schema
    lengths = ((VALUES - VALUES.mean(axis=0)) ** 2).sum(axis=1)
    assert_allclose(np.asarray(shares["mode_1"]), np.asarray(scores["mode_1"]) ** 2 / lengths)


def test_named_labels_keep_words_that_look_like_gaps(tmp_path):
    rows = ["NA,2001,1.1,1,2", "ZA,NA,1.10,3,1", "None,2003,2,4,4", ",2004,3,0,7"]
    (tmp_path / "in.csv").write_text("\n".join(["country,year,code,a,b", *rows, ""]))
    pca = sp.PCA(2, labels=["country", "year", "code"])
    pca.fit_transform(tmp_path / "in.csv", out=tmp_path / "scores.csv")
    for result in (pca.transform(tmp_path / "in.csv"), pca.inverse_transform(tmp_path / "scores.csv")):
        assert result["country"].values[:3].tolist() == ["NA", "ZA", "None"]
        assert pd.isna(result["country"].values[3])
        assert pd.isna(result["year"].values).tolist() == [False, True, False, False]
        assert result["code"].values.tolist() == ["1.1", "1.10", "2", "3"]


@pytest.mark.parametrize(
    ("header", "options", "label"),
    [("country", {}, "country"), ("country", {"dim": "country"}, "country"), ("", {}, "sample")],
)
def test_na_is_a_word_in_any_column_of_words(tmp_path, header, options, label):
    path = tmp_path / "t.csv"
    path.write_text(f"{header},note,a,b\nNA,None,1,2\n,,,\nZA,,NA,1\nBW,dry,4,4\n")
    opened = sp.open(path, **options)
    assert opened[label].values.tolist() == ["NA", "ZA", "BW"]
    assert opened["note"].isnull().values.tolist() == [False, True, False]
    assert_allclose(opened["data"], [[1, 2], [np.nan, 1], [4, 4]])
    assert sp.open(path, missing_values="None", **options)["note"].isnull().sum() == 2
