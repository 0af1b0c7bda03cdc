"""Contributions and cos2 against their definitions, and `fit_covariance` against `fit`."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from numpy.testing import assert_allclose
from reference import decaying

import streampca as sp


def by_svd(anomalies, k):
    """The samples' contributions and cos2, and the features' contributions and cos2."""
    left, values, right = np.linalg.svd(anomalies, full_matrices=False)
    return (
        100 * left[:, :k] ** 2,
        (left * values)[:, :k] ** 2 / (anomalies**2).sum(axis=1, keepdims=True),
        100 * right[:k] ** 2,
        (right * values[:, None])[:k] ** 2 / (anomalies**2).sum(axis=0),
    )


@pytest.mark.parametrize("seed", range(12))
def test_any_options_give_the_definitions(seed):
    random = np.random.default_rng(seed)
    n, p = random.integers(5, 40, 2)
    values = random.normal(size=(n, p)) * random.uniform(0.1, 9, p) * (random.random((n, p)) < 0.9)
    standardize, whiten, ddof = random.integers(2, size=3).tolist()
    weights = random.uniform(0.5, 2, p)
    pca = sp.PCA(3, standardize=bool(standardize), whiten=bool(whiten), ddof=ddof, weights=weights).fit(
        values
    )
    anomalies = (values - values.mean(axis=0)) * weights / (values.std(axis=0) if standardize else 1)
    data = scipy.sparse.csr_array(values) if seed % 3 == 0 else values
    found = pca.contributions(data), pca.cos2(data), pca.contributions(), pca.cos2()
    for ours, theirs in zip(found, by_svd(anomalies, 3), strict=True):
        assert_allclose(ours, theirs, atol=1e-8)


@pytest.mark.parametrize("chunks", [(500, 1200), (3000, 40)])
def test_a_store_larger_than_the_budget_is_streamed_with_its_labels(tmp_path, chunks):
    values = decaying(3000, 1200, rank=4).astype(np.float32)
    field = xr.DataArray(values, {"time": np.arange(3000) + 7}, ("time", "x"), "v")
    field.to_zarr(tmp_path / "v.zarr", encoding={"v": {"chunks": chunks}}, consolidated=False)
    pca = sp.PCA(2).fit(field).set_params(memory="24MB")
    anomalies = values - values.mean(axis=0, dtype=np.float64)
    cos2 = (anomalies @ pca.components_.T) ** 2 / (anomalies**2).sum(axis=1, keepdims=True)
    lazy = pca.cos2(tmp_path / "v.zarr")
    assert (lazy.name, lazy.dims, lazy.dtype, bool(lazy.chunks)) == ("cos2", ("time", "mode"), "f4", True)
    assert pca.cos2(tmp_path / "v.zarr", out=tmp_path / "cos2.nc") is None
    written = xr.load_dataarray(tmp_path / "cos2.nc")
    assert_allclose(written, cos2, atol=1e-6)
    assert written.indexes["time"].equals(field.indexes["time"])


def test_gaps_are_filled_from_the_modes_and_the_mean_has_no_angle():
    table = pd.DataFrame(decaying(60, 6), columns=list("abcdef"))
    pca = sp.PCA(2).fit(table)
    new = table[:3].copy()
    new.loc[0, "b"], new.loc[1] = np.nan, pca.mean_
    with pytest.raises(sp.InputError, match="missing='project'"):
        pca.cos2(new)
    filled = new.fillna(pca.inverse_transform(pca.transform(new, missing="project")))
    cos2 = pca.cos2(new[list("fedcba")], missing="project")
    assert cos2.pop("n_gaps").tolist() == [1, 0, 0]
    assert_allclose(cos2.loc[[0, 2]], pca.cos2(filled).loc[[0, 2]])
    assert np.isnan(sp.PCA(1).fit(np.array([[1.0, 2], [-1, -2]])).cos2(np.zeros((1, 2)))).all()


def test_what_has_no_meaning_is_refused():
    values = decaying(60, 6)
    pca = sp.PCA(2).fit(values)
    with pytest.raises(sp.InputError, match="before its varimax"):
        pca.rotate().cos2(values)
    with pytest.raises(sp.InputError, match="pass their data"):
        pca.cos2(out="cos2.csv")
    given = sp.PCA.from_components(pca.components_, pca.explained_variance_, mean=pca.mean_)
    assert_allclose(given.cos2(values), pca.cos2(values))
    with pytest.raises(sp.InputError, match="from_components"):
        given.contributions(values)


@pytest.mark.parametrize("form", ["series", "array", "row", "column"])
def test_a_covariance_and_a_mean_score_as_the_samples_do(tmp_path, form):
    table = pd.DataFrame(decaying(60, 4) + np.array([5, 50, 500, -9]), columns=list("abcd"))
    table.cov().where(np.tri(4, dtype=bool))[::-1].to_csv(tmp_path / "cov.csv")
    means = table.mean()[::-1]
    means.to_frame().T.to_csv(tmp_path / "row.csv", index=False)
    means.to_frame("x").to_csv(tmp_path / "column.csv")
    mean = {"series": means, "array": table.mean().to_numpy()}.get(form, tmp_path / f"{form}.csv")
    sp.PCA(3, standardize=True).fit_covariance(tmp_path / "cov.csv", 60, mean=mean).save(tmp_path / "m.nc")
    scores = sp.PCA(3, standardize=True).fit_transform(table)
    assert_allclose(sp.load(tmp_path / "m.nc").transform(table), scores, atol=1e-9)


def test_variables_pick_part_of_a_matrix_and_a_wrong_mean_is_refused():
    table = pd.DataFrame(decaying(60, 4), columns=list("abcd"))
    part = sp.PCA(variables=["d", "b"]).fit_covariance(table.cov(), 60, mean=table.mean())
    assert_allclose(part.transform(table), sp.PCA().fit_transform(table[["d", "b"]]), atol=1e-9)
    for mean in ([1, 2, 3], [1, 2, 3, np.nan], table.mean()[:3], np.ones((2, 4))):
        with pytest.raises(sp.InputError, match="`mean`"):
            sp.PCA().fit_covariance(table.cov(), 60, mean=mean)
    with pytest.raises(sp.InputError, match="center=False"):
        sp.PCA(center=False).fit_covariance(table.cov(), 60, mean=table.mean())
    with pytest.raises(sp.InputError, match="square"):
        sp.PCA().fit_covariance(pd.DataFrame(table.to_numpy()), 60)
