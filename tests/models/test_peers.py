"""Agreement with R, scikit-learn, eofs and xeofs."""

import pickle
from pathlib import Path

import iris_sample_data
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from reference import decaying, field
from sklearn import decomposition
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import streampca as sp

FIELDS = {
    "sst_ndjfm_anom.nc": {},
    "A1B_north_america.nc": {},
    "Tstorm.cdf": {},
    "sic_SImon*.nc": {},
    "b003_TS_200-299.nc": {},
    "nemo_split/*.nc": {},
    "ERA5land_Rwanda_20160101.nc": {"variables": "t2m"},
    "daily_surface_cancities_1990-1993.nc": {"variables": "tas"},
    "hadgem2es_split/*.nc": {"duplicates": "keep"},
    "pre.8912.mon.nc": {"valid_range": False},
}


def assert_same_up_to_sign(ours, theirs, **tolerance):
    ours, theirs = (np.nan_to_num(np.reshape(np.asarray(each), (len(each), -1))) for each in (ours, theirs))
    np.testing.assert_allclose(ours * np.sign(np.vecdot(ours, theirs))[:, None], theirs, **tolerance)


@pytest.mark.parametrize("name", FIELDS)
def test_real_files_give_r_s_answers(shared, expected, name):
    answer = expected["fields"][name]
    data = sp.open(str(shared / name), **FIELDS[name]) if FIELDS[name] else str(shared / name)
    model = sp.PCA(len(answer["eigenvalues"])).fit(data)
    np.testing.assert_allclose(model.explained_variance_, answer["eigenvalues"], rtol=1e-6, atol=1e-26)
    assert model.eigensystem_.total_variance == pytest.approx(answer["total_variance"], rel=1e-6)
    assert model.report_.masked_features == answer["dropped_features"]
    assert model.report_.skipped_samples == answer["dropped_samples"]
    scores = model.transform(data).values
    np.testing.assert_allclose(np.nanvar(scores, axis=0, ddof=1), answer["eigenvalues"], rtol=1e-4, atol=1e-9)
    standardized = sp.PCA(2, standardize=True).fit(data).eigensystem_
    assert standardized.values.sum() == pytest.approx(standardized.n_varying)


@pytest.mark.parametrize("name", ["USArrests", "iris"])
@pytest.mark.parametrize("kind", ["covariance", "correlation"])
def test_tables_give_prcomp(shared, expected, name, kind):
    answer, path = expected["tables"][name][kind], shared / "tables" / f"{name}.csv"
    model = sp.PCA(standardize=kind == "correlation").fit(path)
    np.testing.assert_allclose(model.explained_variance_**0.5, answer["sdev"], rtol=1e-9)
    assert_same_up_to_sign(model.components_, np.transpose(answer["rotation"]), atol=1e-9)
    assert_same_up_to_sign(
        model.transform(path).values[:5].T, np.transpose(answer["scores_first5"]), atol=1e-8
    )


def test_a_published_correlation_matrix(shared, expected):
    answer = expected["tables"]["Harman74"]
    model = sp.PCA().fit_covariance(pd.read_csv(shared / "tables" / "Harman74_cor.csv", index_col=0), 145)
    np.testing.assert_allclose(model.explained_variance_, answer["eigenvalues"], rtol=1e-9)
    assert list(model.feature_names_in_) == answer["variables"]


def test_fit_covariance_equals_fit():
    values = decaying(80, 7)
    ours, direct = (
        sp.PCA(3, standardize=True).fit_covariance(np.cov(values.T), 80),
        sp.PCA(3, standardize=True).fit(values),
    )
    np.testing.assert_allclose(
        ours.transform(values - values.mean(axis=0)), direct.transform(values), atol=1e-10
    )
    for matrix, fault in [
        (np.ones((2, 3)), "square"),
        ([[1, 0], [0.5, 1]], "symmetric"),
        ([[1, 2], [2, 1]], "definite"),
    ]:
        with pytest.raises(sp.InputError, match=fault):
            sp.PCA().fit_covariance(matrix, 10)


def test_sea_surface_temperature():
    model = sp.PCA(3, climatology="month", weights="coslat").fit(
        Path(iris_sample_data.path) / "ostia_monthly.nc"
    )
    np.testing.assert_allclose(model.explained_variance_ratio_, [0.658818, 0.139366, 0.045921], atol=1e-6)


def test_eofs_and_xeofs_agree():
    from eofs.xarray import Eof
    from xeofs.single import EOF

    data = field()
    ours = sp.PCA(4, weights="coslat").fit(data)
    scores = ours.transform(data).T
    eofs = Eof(data, weights=np.sqrt(np.cos(np.deg2rad(data.lat.values)))[:, None])
    np.testing.assert_allclose(ours.explained_variance_, eofs.eigenvalues(4), rtol=1e-9)
    assert_same_up_to_sign(ours.components(), eofs.eofs(neofs=4), atol=1e-9)
    assert_same_up_to_sign(scores, eofs.pcs(npcs=4).T, atol=1e-8)
    xeofs = EOF(4, use_coslat=True, solver="full").fit(data, "time")
    np.testing.assert_allclose(ours.explained_variance_, xeofs.explained_variance(), rtol=1e-9)
    assert_same_up_to_sign(ours.components(), xeofs.components().transpose("mode", "lat", "lon"), atol=1e-9)
    assert_same_up_to_sign(scores, xeofs.scores().transpose("mode", ...), atol=1e-8)
    xr.testing.assert_equal(scores.mode, xeofs.scores().mode)


@pytest.mark.parametrize("shape", [(200, 12), (12, 40)])
def test_scikit_learn_s_attributes(shape):
    values = decaying(*shape) + 3
    ours, theirs = sp.PCA(4).fit(values), decomposition.PCA(4, svd_solver="full").fit(values)
    for name in (
        "components_",
        "explained_variance_",
        "explained_variance_ratio_",
        "singular_values_",
        "mean_",
        "noise_variance_",
    ):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-10)
    np.testing.assert_allclose(ours.get_covariance(), theirs.get_covariance(), atol=1e-10)
    np.testing.assert_allclose(ours.get_precision(), theirs.get_precision(), atol=1e-8)
    assert list(ours.get_feature_names_out()) == list(theirs.get_feature_names_out())


@pytest.mark.filterwarnings("ignore:Estimator PCA does not inherit")
def test_scikit_learn_s_estimator_checks():
    results = check_estimator(sp.PCA(), on_fail=None, on_skip=None)
    assert len(results) > 40
    assert {
        result["check_name"]: str(result["exception"])[:300]
        for result in results
        if result["status"] == "failed"
    } == {}


def test_pipelines_searches_clones_and_pickles():
    values, species = load_iris(return_X_y=True, as_frame=True)
    search = GridSearchCV(
        make_pipeline(sp.PCA(), LogisticRegression(max_iter=500)), {"pca__n_components": [1, 3]}
    )
    assert search.fit(values, species).best_params_ == {"pca__n_components": 3}
    model = sp.PCA(2, whiten=True).fit(values)
    assert not hasattr(clone(model), "components_")
    pd.testing.assert_frame_equal(
        pickle.loads(pickle.dumps(model)).transform(values), model.transform(values)
    )
