"""Models that are made from published EOFs."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import streampca as sp


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    values = 280 + np.tensordot(rng.normal(size=(48, 4)) * [4, 3, 2, 1], rng.normal(size=(4, 5, 6)), 1)
    values[:, 0, 0] = np.nan
    coords = {
        "time": xr.date_range("2000", periods=48, freq="MS"),
        "lat": np.arange(0.0, 90, 20),
        "lon": np.arange(0.0, 360, 60),
    }
    return xr.DataArray(values, coords, name="sst", attrs={"units": "K"})


@pytest.fixture(scope="module")
def fitted(data):
    return sp.PCA(3, weights="coslat").fit(data)


def published(fitted, patterns=None, **options):
    patterns = fitted.components() if patterns is None else patterns
    options = {"mean": fitted.mean_, "weights": "coslat"} | options
    return sp.PCA.from_components(patterns, fitted.explained_variance_, **options)


@pytest.mark.parametrize("scaling", [0, 1, 2])
def test_the_patterns_of_the_eofs_package_give_its_answers(shared, scaling):
    sst = xr.load_dataset(shared / "sst_ndjfm_anom.nc")["sst"].astype(float)
    weights = np.sqrt(np.cos(np.deg2rad(sst["latitude"].values.astype(float))))[:, None]
    solver = pytest.importorskip("eofs.xarray").Eof(sst, weights=weights)
    patterns = solver.eofs(neofs=3, eofscaling=scaling)
    model = sp.PCA.from_components(
        patterns, solver.eigenvalues(), mean=sst.mean("time"), weights="coslat", whiten=True
    )
    scores = model.transform(shared / "sst_ndjfm_anom.nc").compute()
    assert_allclose(scores, solver.pcs(npcs=3, pcscaling=1), atol=1e-6)
    assert_allclose(model.loadings("covariance"), solver.eofsAsCovariance(neofs=3), atol=1e-6)
    assert_allclose(
        model.inverse_transform(scores) - sst.mean("time"), solver.reconstructedField(3), atol=1e-6
    )


def test_a_saved_model_scores_files_as_the_fitted_one_does(data, fitted, tmp_path):
    mean = data.mean("time", keep_attrs=True).sortby("lat", ascending=False)
    model = published(fitted, -7 * fitted.components().transpose(..., "mode"), mean=mean, variables="sst")
    model.orient(like=fitted).save(tmp_path / "model.nc")
    xr.Dataset({"sst": data, "other": -data}).to_netcdf(tmp_path / "data.nc")
    loaded = sp.load(tmp_path / "model.nc")
    loaded.transform(tmp_path / "data.nc", out=tmp_path / "scores.csv")
    rebuilt = loaded.inverse_transform(tmp_path / "scores.csv")
    xr.testing.assert_allclose(rebuilt, fitted.inverse_transform(fitted.transform(data)))
    assert_allclose(loaded.transform(data), fitted.transform(data), atol=1e-10)
    with pytest.raises(sp.InputError, match="units"):
        loaded.transform(data.assign_attrs(units="degC"))


def test_raw_files_are_selected_and_averaged(data, tmp_path):
    raw = xr.concat([data, data**2], pd.Index([500, 850], name="level")).transpose("time", ...)
    raw.to_netcdf(tmp_path / "raw.nc")
    options = {"months": "JJA", "average": "season", "whiten": True}
    box = {"level": 500, "lat": slice(20, 60), "lon": slice(-120, 60)}
    fit = sp.PCA(2, sel=box, weights="coslat", **options).fit(raw)
    masked = fit.components().reindex(lat=data["lat"], lon=data["lon"])
    for patterns, sel in ((fit.components(), box), (fit.components(), {"level": 500}), (masked, box)):
        mean = fit.inverse_transform(0 * fit.transform(raw))[0]
        published(fit, patterns, mean=mean, sel=sel, **options).save(tmp_path / "model.nc")
        scores = sp.load(tmp_path / "model.nc").transform(tmp_path / "raw.nc")
        xr.testing.assert_allclose(scores, fit.transform(raw))


def test_arrays_tables_datasets_and_single_patterns(data):
    matrix = data[:, 1].to_numpy()
    for samples in (
        matrix,
        pd.DataFrame(matrix, columns=list("abcdef")),
        xr.Dataset({"u": data, "v": data[:, 1] ** 2}),
    ):
        fit = sp.PCA(2).fit(samples)
        forms = [fit.components_] if samples is matrix else [fit.components()]
        if isinstance(samples, pd.DataFrame):
            forms += [forms[0].to_pandas(), forms[0].to_pandas().T]
            forms += [pd.DataFrame(fit.components_.T, samples.columns, ["PC1", "PC2"])]
        mean = samples.mean("time") if isinstance(samples, xr.Dataset) else samples.mean(axis=0)
        for patterns in forms:
            model = sp.PCA.from_components(patterns, fit.explained_variance_, mean=mean)
            assert_allclose(model.transform(samples), fit.transform(samples), atol=1e-7)
    fit = sp.PCA(2).fit(data)
    single = sp.PCA.from_components(fit.components().sel(mode=2), fit.spectrum()["explained_variance"][1])
    assert_allclose(single.transform(data - data.mean("time"))[:, 0], fit.transform(data)[:, 1], atol=1e-9)


def test_rounded_patterns_are_kept_and_scored_by_least_squares(data, fitted, tmp_path):
    patterns = fitted.components().round(2)
    published(fitted, patterns).save(tmp_path / "model.nc")
    model = sp.load(tmp_path / "model.nc")
    vectors = patterns.values.reshape(3, -1)[:, 1:]
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    anomalies = ((data - data.mean("time")) * np.sqrt(np.cos(np.deg2rad(data["lat"])))).values.reshape(48, -1)
    assert_allclose(model.components_[:, 1:], vectors)
    for k, each in ((3, model), (2, model.truncate(2)), (1, model.truncate(1))):
        assert_allclose(
            each.transform(data), np.linalg.lstsq(vectors[:k].T, anomalies[:, 1:].T)[0].T, atol=1e-9
        )
    rebuilt, rotated = model.inverse_transform(model.transform(data)), model.rotate()
    assert_allclose(model.transform(rebuilt), model.transform(data), atol=1e-9)
    assert_allclose(rotated.inverse_transform(rotated.transform(data)), rebuilt)


def test_a_regression_map_serves_once_it_is_weighted(data, fitted):
    pattern, variance = fitted.loadings("covariance")[0], fitted.explained_variance_[0]
    with pytest.raises(sp.InputError, match="correlation map"):
        sp.PCA.from_components(fitted.loadings("correlation").sel(mode=1), 1, weights="coslat")
    with pytest.raises(sp.InputError, match="regression map"):
        sp.PCA.from_components(pattern, variance, weights="coslat")
    weighted = (pattern * np.sqrt(np.cos(np.deg2rad(pattern["lat"])))).drop_attrs(deep=False)
    model = sp.PCA.from_components(weighted, variance, mean=fitted.mean_, weights="coslat")
    assert_allclose(model.transform(data), fitted.transform(data)[:, :1], atol=1e-9)


def test_what_only_the_samples_could_tell_is_not_invented(data, fitted):
    model = published(fitted)
    names = ("explained_variance_ratio_", "n_samples_seen_", "noise_variance_", "singular_values_")
    assert all(np.isnan(getattr(model, name)).all() for name in names)
    assert "3 given modes of 29 features" in repr(model)
    assert "nan" not in model._repr_html_()
    calls = dict.fromkeys(("monitor", "score", "partial_fit", "update", "refine"), (data,))
    calls |= {"select": ("elbow",), "uncertainty": ("north",), "shrink": ("oas",)}
    for name, arguments in (
        calls | dict.fromkeys(("loadings", "get_covariance", "get_precision"), ())
    ).items():
        with pytest.raises(sp.InputError, match="from_components"):
            getattr(model, name)(*arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda fit: {"patterns": fit.loadings("covariance")}, "multiply them by the weights"),
        (lambda fit: {"patterns": fit.components().cumsum("mode", skipna=False)}, "not orthogonal"),
        (lambda fit: {"patterns": fit.components().where(lambda it: it > -0.3)}, "mask all alike"),
        (lambda fit: {"patterns": fit.components() * 0}, "zero or NaN everywhere"),
        (lambda fit: {"patterns": fit.components()[:2]}, "2 patterns and 3 values"),
        (lambda fit: {"patterns": fit.components().rename(mode="n")}, "rename it to 'mode'"),
        (lambda fit: {"weights": None}, "give the same `weights`"),
        (lambda fit: {"mean": fit.mean_[::-1]}, "`mean` is NaN"),
        (lambda fit: {"mean": fit.components()}, "holds 3 fields"),
        (lambda fit: {"sel": {"lat": slice(20, 60)}}, "leaves out part of the patterns"),
        (lambda fit: {"detrend": 1}, "does not take `detrend`"),
    ],
)
def test_what_would_give_wrong_scores_is_refused(fitted, change, message):
    with pytest.raises(sp.InputError, match=message):
        published(fitted, **change(fitted))
