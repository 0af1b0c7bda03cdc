"""MCA and CCA against their definitions, computed densely in float64."""

import pickle
import re
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from reference import decaying, field, seasons_and_trend

import streampca as sp
from streampca.models.coupled.pairs import merge_options, split_options
from streampca.readers import label_columns, read

SOLVERS = ["gram", "covariance", "randomized"]
KINDS = [sp.MCA, sp.CCA]


def pair(n, p, q, seed=0):
    values = decaying(n, p + q, seed, noise=0.03)
    return values[:, :p] + 5, values[:, p:] - 2


def grids(n=120):
    """Two fields that share signals, with other grids, masks and units."""
    x = field(n, 8, 10)
    other = field(n, 6, 12, seed=1)
    shared = 0.7 * np.nan_to_num(x.values.reshape(n, -1) - 285)[:, :72].reshape(other.shape)
    return x, (100 * (other + shared)).rename("slp").assign_attrs(units="Pa")


def matrix(data):
    values = np.asarray(data, float).reshape(len(data), -1)
    return values[:, ~np.isnan(values).all(axis=0)]


def anomalies(data, design=None, coslat=False, standardize=False):
    values = matrix(data)
    columns = np.ones((len(values), 1)) if design is None else np.c_[np.ones(len(values)), design]
    values = values - columns @ np.linalg.lstsq(columns, values)[0]
    values /= values.std(axis=0, ddof=1) if standardize else 1
    return values * matrix(0 * data[:1] + np.sqrt(np.cos(np.radians(data.lat)))) if coslat else values


def new(kind, k=3, n_pca=(6, 5), **options):
    return kind(k, **options, **({"n_pca": n_pca} if kind is sp.CCA else {}))


def definition(model, x, y):
    """The weights and all the singular values, from the anomalies."""
    white = [np.eye(x.shape[1]), np.eye(y.shape[1])]
    if isinstance(model, sp.CCA):
        for number, (values, count) in enumerate(zip((x, y), np.broadcast_to(model.n_pca, 2), strict=True)):
            _, singular, rows = np.linalg.svd(values / np.sqrt(len(x) - 1), full_matrices=False)
            white[number] = rows[:count].T / singular[:count]
    left, singular, right = np.linalg.svd(white[0].T @ x.T @ y @ white[1] / (len(x) - 1))
    return white[0] @ left[:, : model.n_components], white[1] @ right.T[:, : model.n_components], singular


def correlation(scores, values):
    return np.corrcoef(scores.T, values.T)[: scores.shape[1], scores.shape[1] :]


def check(model, x, y):
    """Compare all that a model holds with the definition, and return the true scores with its signs."""
    u, v, singular = definition(model, x, y)
    k, spectrum = model.n_components, model.spectrum()
    error = np.abs(model.singular_values_ - singular[:k]) / (1 if isinstance(model, sp.CCA) else singular[:k])
    assert (error <= spectrum["solver_error"] + 1e-12).all() and (spectrum["solver_error"] <= 1e-6).all()
    slack = 1e-6 + 5 * float(spectrum["fraction_error"][0])
    np.testing.assert_allclose(
        model.squared_covariance_fraction_, (singular**2)[:k] / (singular @ singular), slack
    )
    signs = np.sign(np.vecdot(matrix(model.components_[0]), u.T))
    u, v = u * signs, v * signs
    for found, true in zip(model.components(), (u, v), strict=True):
        np.testing.assert_allclose(matrix(found), (true / np.linalg.norm(true, axis=0)).T, atol=1e-6)
    a, b = x @ u, y @ v
    np.testing.assert_allclose(model.correlations_, correlation(a, b).diagonal(), atol=1e-6)
    for which, scores in (("homogeneous", (a, b)), ("heterogeneous", (b, a))):
        for found, own, values in zip(model.patterns(which), scores, (x, y), strict=True):
            np.testing.assert_allclose(matrix(found), correlation(own, values), atol=1e-6)
    return a, b


def close(found, true, tol=1e-6):
    np.testing.assert_allclose(found, true, rtol=0, atol=tol * float(np.nanmax(np.abs(true))))


@pytest.mark.parametrize(
    "shape", [(400, 12, 7), (40, 300, 200), (150, 400, 5), (150, 5, 400), (200, 180, 190)]
)
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_shape_by_every_solver(kind, solver, shape):
    x, y = pair(*shape)
    model = new(kind, solver=solver).fit(x, y)
    assert model.report_.solver == solver
    a, b = check(model, anomalies(x), anomalies(y))
    for found, true in zip(model.transform(x, y), (a, b), strict=True):
        close(found, true)
    close(model.predict(x) - y.mean(0), a @ np.linalg.lstsq(a, anomalies(y))[0])
    close(model.predict(y=y) - x.mean(0), b @ np.linalg.lstsq(b, anomalies(x))[0])


@pytest.mark.parametrize("chunks", [{"time": 17}, {"time": 70, "lat": 3, "lon": 7}], ids=str)
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("kind", KINDS)
def test_each_field_has_its_own_preprocessing_in_any_chunks(kind, solver, chunks, tmp_path):
    x, y = grids()
    y.chunk(chunks).to_zarr(path := tmp_path / "y.zarr", consolidated=False)
    model = new(
        kind, weights="coslat", climatology="month", detrend=(1, 0), standardize=(False, True), solver=solver
    )
    model.fit(x.chunk(time=31), path)
    check(model, anomalies(x, seasons_and_trend(x), True), anomalies(y, seasons_and_trend(y, 0), True, True))


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_base_period_and_the_prediction_s_baseline(kind, solver):
    x, y = grids()
    period = ("2001", "2004")
    model = new(kind, climatology="month", base_period=period, solver=solver).fit(x, y)
    own = [d.groupby("time.month") - d.sel(time=slice(*period)).groupby("time.month").mean() for d in (x, y)]
    a, _ = check(model, *map(anomalies, own))
    residuals = anomalies(own[1]) - a @ np.linalg.lstsq(a, anomalies(own[1]))[0]
    prediction = model.predict(x)
    close(matrix(y - prediction), residuals)
    assert (prediction.name, prediction.attrs["units"]) == ("slp", "Pa")


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_sample_that_one_field_lacks_is_left_out_of_both(solver):
    x, y = pair(90, 40, 30)
    x[3], y[10:12], y[50, 4], x[60, 2] = np.nan, np.nan, np.nan, np.nan
    model = sp.MCA(3, missing=("drop_features", "drop_samples"), solver=solver).fit(x, y)
    kept = np.setdiff1d(np.arange(90), [3, 10, 11, 50])
    check(model, anomalies(np.delete(x, 2, 1)[kept]), anomalies(y[kept]))
    assert (model.n_samples_seen_, model.report_.skipped_samples) == (86, 4)
    with pytest.raises(sp.InputError, match=r"in y, the data has 1 gap"):
        sp.MCA(3, missing=("mean", "raise"), solver=solver).fit(x, y)


@pytest.mark.parametrize("solver", SOLVERS[:2])
def test_fields_are_joined_by_month_whatever_their_stamps(solver):
    x, y = grids()
    late = y.assign_coords(time=y.time + np.timedelta64(14, "D")).rename(time="valid_time")
    model = sp.MCA(3, solver=solver).fit(x[:100], late.drop_isel(valid_time=[*range(12), 40]))
    kept = np.setdiff1d(np.arange(12, 100), 40)
    check(model, anomalies(x[kept]), anomalies(y[kept]))
    assert model.report_.skipped_samples == 13 + 20


def test_equal_stamps_with_other_bounds_are_other_months():
    x, y = grids()
    edges = pd.date_range("2000-01-01", periods=121, freq="MS").values

    def stamped(data, rows, end):
        bounds = np.c_[edges[:-1], edges[1:]][rows]
        time = ("time", bounds[:, end], {"bounds": "bounds"})
        return data[rows].to_dataset().assign_coords(time=time, bounds=(("time", "ends"), bounds))

    model = sp.MCA(3).fit(stamped(x, slice(0, 119), 1), stamped(y, slice(1, 120), 0))
    check(model, anomalies(x[1:119]), anomalies(y[1:119]))


@pytest.mark.parametrize("widths", [(8, 5), (5, 8)])
def test_tables_are_joined_by_label_in_any_order(widths):
    x, y = pair(200, *widths)
    names = [f"plot {number}" for number in range(200)]
    model = sp.CCA(3).fit(
        pd.DataFrame(x, names)[:190], pd.DataFrame(y, names)[5:].sample(frac=1, random_state=0)
    )
    check(model, anomalies(x[5:190]), anomalies(y[5:190]))


@pytest.mark.parametrize("long", [False, True], ids=["loaded keys", "streamed keys"])
def test_tables_are_joined_by_a_key_and_never_against_it(long, tmp_path, monkeypatch):
    if long:
        monkeypatch.setattr(label_columns, "LOADED_BYTES", 0)
    x, y = pair(60, 5, 4)
    keys = [f"plot {number}" for number in range(60)]
    first, second = (pd.DataFrame(values).add_prefix("v").assign(id=keys) for values in (x, y))
    paths = tmp_path / "x.parquet", tmp_path / "y.parquet"
    first.to_parquet(paths[0], index=False)
    second.sample(frac=1, random_state=0).to_parquet(paths[1], index=False)
    assert label_columns.is_streamed(read(paths[0], dim="id").labels.variables["id"]) == long
    check(sp.MCA(3, dim="id").fit(*paths), anomalies(x), anomalies(y))
    for model in sp.MCA(3), sp.MCA(3, labels="id"):
        with pytest.raises(sp.InputError, match="with dim='id'"):
            model.fit(*paths)
    second.assign(id=[f"parcelle {number}" for number in range(60)]).to_parquet(paths[1], index=False)
    check(sp.MCA(3).fit(*paths), anomalies(x), anomalies(y))


def test_label_columns_are_carried_and_keys_are_not_analysed(tmp_path):
    x, y = pair(60, 5, 4)
    first, second = (pd.DataFrame(values).add_prefix("v").assign(id=range(60)) for values in (x, y))
    sp.MCA(3, labels=(["id"], ["id", "v3"])).fit(first, second).save(tmp_path / "model.nc")
    check(model := sp.load(tmp_path / "model.nc"), anomalies(x), anomalies(y[:, :3]))
    assert list(model.transform(y=second)) == ["id", "v3", 1, 2, 3]
    assert list(model.predict(first)) == ["v0", "v1", "v2"]
    first.to_csv(path := tmp_path / "x.csv", index=False)
    with pytest.raises(sp.InputError, match="in x, the column 'id' looks like a key"):
        sp.MCA().fit(path, y)


def series(values, times, **attrs):
    return xr.DataArray(values, {"time": ("time", times, attrs)}, ("time", "cell"))


def test_equal_stamps_with_other_units_or_leads_are_other_times():
    x, y = pair(60, 5, 4)
    days = pd.date_range("2000-01-01", periods=60)
    counted = [series(v, range(60), units=f"days since 2000-01-{day}") for v, day in ((x, "01"), (y, "11"))]
    forecast = series(x, days), series(y, days).assign_coords(step=np.timedelta64(10, "D"))
    for fields in counted, forecast:
        check(sp.MCA(3).fit(*fields), anomalies(x[10:]), anomalies(y[:50]))


def dates(freq, days=0, calendar="standard", start="2000-01-01"):
    return xr.date_range(start, periods=72, freq=freq, calendar=calendar) + timedelta(days)


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (dates("MS"), dates("MS", 14), {"harmonics": 1}),
        (dates("MS"), dates("ME"), {"harmonics": 2}),
        (dates("ME"), dates("MS", 15, "360_day"), {"climatology": "month"}),
        (dates("QS"), dates("QE"), {"climatology": "season"}),
        (dates("D", start="2001-01-01"), dates("D", 0.5, "noleap", "2001-01-01"), {"climatology": "month"}),
    ],
)
def test_a_prediction_has_the_baseline_of_its_own_field_s_dates(ours, theirs, options, tmp_path):
    x, y = pair(72, 5, 4)
    x, y = series(x, ours), series(y + 9 * np.sin(np.arange(72) * np.pi / 6)[:, None], theirs)
    sp.MCA(2, detrend=1, **options).fit(x, y).save(tmp_path / "model.nc")
    model = sp.load(tmp_path / "model.nc")
    for name, given, other in (("x", x, y), ("y", y, x)):
        scores = model.transform(**{name: given}).values
        own = sp.PCA(1, detrend=1, **options).fit(other).anomalies(other).values
        expected = other.values - own + scores @ np.linalg.lstsq(scores, own)[0]
        close(model.predict(**{name: given}), expected)
        close(model.predict(**{name: given[7:8]}), expected[7:8])


def test_a_prediction_has_its_own_level_and_no_trend_that_it_cannot_place():
    x, y = (data.expand_dims(level=[500, 850]).assign_coords(member=1) for data in grids(40))
    model = sp.MCA(sel=({"level": 500}, {"level": 850})).fit(x, y)
    prediction = model.predict(x.assign_coords(member=2))
    assert (prediction.level, prediction.member) == (850, 2)
    x, y = pair(40, 5, 4)
    with pytest.raises(sp.InputError, match="trend of y was fitted to the positions"):
        sp.MCA(detrend=(0, 1)).fit(x, y).predict(x[::-1])


@pytest.mark.parametrize("solver", SOLVERS)
def test_samples_that_do_not_count_neither_fill_gaps_nor_drop_features(solver):
    x, y = pair(60, 8, 6)
    x[30:] += 50
    y[30:], x[40, 1] = np.nan, np.nan
    check(sp.MCA(3, missing="drop_features", solver=solver).fit(x, y), anomalies(x[:30]), anomalies(y[:30]))
    x[7, 1] = np.nan
    model = sp.MCA(3, missing="mean", solver=solver).fit(x, y)
    x[7, 1] = np.nanmean(x[:30, 1])
    check(model, anomalies(x[:30]), anomalies(y[:30]))
    assert model.report_.filled_gaps == 1


@pytest.mark.parametrize("solver", SOLVERS[:2])
def test_members_are_joined_too(solver):
    x, y = pair(120, 9, 7)
    coords = {"member": list("abc"), "time": pd.date_range("2000-01-01", periods=40)}
    first, second = (xr.DataArray(v.reshape(3, 40, -1), coords, (*coords, "cell")) for v in (x, y))
    model = sp.MCA(3, dim=(["member", "time"], ["time", "member"]), solver=solver)
    model.fit(first, second[[2, 0], 10:].transpose("cell", "time", "member"))
    check(model, *(anomalies(data[[0, 2], 10:].values.reshape(60, -1)) for data in (first, second)))


@pytest.mark.parametrize("solver", SOLVERS)
def test_sparse_integer_and_several_variables(solver):
    x, y = pair(120, 30, 20)
    counts = (x > 5.1).astype(np.int16)
    both = xr.Dataset({"u": (("time", "a"), y[:, :12].astype("f4")), "v": (("b", "time"), y[:, 12:].T)})
    truth = definition(
        model := sp.MCA(3, solver=solver), anomalies(counts), anomalies(np.c_[both.u, both.v.T])
    )
    close(model.fit(scipy.sparse.csr_array(counts), both).singular_values_, truth[2][:3])
    assert model.predict(scipy.sparse.csr_array(counts)).shape == (120, 20)
    assert list(model.components()[1]) == ["u", "v"]


@pytest.mark.parametrize("kind", KINDS)
def test_patterns_are_those_of_regress(kind):
    x, y = grids()
    model = new(kind, weights="coslat", climatology="month", standardize=True).fit(x, y)
    maps = sp.regress(y, model.transform(x), climatology="month")
    close(model.patterns("heterogeneous")[1], maps["correlation"])
    close(model.patterns("heterogeneous", "covariance")[1], maps["slope"])


@pytest.mark.parametrize("kind", KINDS)
def test_rotation_keeps_the_prediction_and_stays_consistent(kind):
    x, y = pair(200, 30, 20)
    model = new(kind).fit(x, y)
    rotated = model.rotate()
    a, b = rotated.transform(x, y)
    close(rotated.predict(x), model.predict(x))
    close(np.cov(a.T, b.T).diagonal(3), rotated.singular_values_)
    close(correlation(a, b).diagonal(), rotated.correlations_)
    close(rotated.patterns("heterogeneous")[1], correlation(a, y))
    assert (np.diff(rotated.singular_values_) < 0).all()
    assert not np.allclose(rotated.singular_values_, model.singular_values_, rtol=1e-3)
    with pytest.raises(sp.InputError, match="rotated already"):
        rotated.rotate()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["MCA", "CCA", "MCARotator"])
def test_agreement_with_xeofs(name):
    cross = pytest.importorskip("xeofs.cross")
    x, y = grids(400)
    exact = {"use_coslat": True, "solver": "full", "use_pca": False}
    if name == "CCA":
        theirs = cross.CCA(3, **exact).fit(x, y, "time")
        ours = sp.CCA(3, weights="coslat").fit(x, y)
    else:
        theirs = cross.MCA(3, **exact).fit(x, y, "time")
        ours = sp.MCA(3, weights="coslat").fit(x, y)
    if name == "MCARotator":
        theirs, ours = cross.MCARotator(3, rtol=1e-15, max_iter=10_000).fit(theirs), ours.rotate()
    scores = [each.transpose("time", "mode").values for each in theirs.scores()]
    signs = np.sign(np.vecdot(scores[0].T, ours.transform(x).values.T))
    factor = np.sqrt(399 / 400) if name == "CCA" else 1
    tol = 1e-5 if name == "MCARotator" else 1e-6  # its varimax stops on the criterion, and so early
    for found, true in zip(ours.transform(x, y), scores, strict=True):
        close(found, true * signs * factor, tol)
    close(ours.correlations_, correlation(*scores).diagonal(), tol)
    if name != "CCA":
        close(
            ours.squared_covariance_fraction_,
            theirs.data["squared_covariance"] / theirs.data["total_squared_covariance"],
            tol,
        )
        for found, true in zip(ours.components(), theirs.components(), strict=True):
            close(found, true.transpose(*found.dims).reindex_like(found) * signs[:, None, None], tol)


@pytest.mark.parametrize("suffix", ["nc", "zarr"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_model_scores_predicts_and_fits_again_alike(kind, suffix, tmp_path):
    x, y = grids()
    model = new(
        kind,
        weights=("coslat", 1 + abs(y.lat)),
        sel=(None, {"lon": slice(30, 300)}),
        climatology=("month", y.groupby("time.month").mean()),
        base_period=(("2001", "2005"), None),
    )
    model = model.fit(x, y).rotate()
    model.save(path := tmp_path / f"model.{suffix}")
    for loaded in (sp.load(path), pickle.loads(pickle.dumps(model))):
        assert type(loaded) is kind
        xr.testing.assert_identical(loaded.spectrum(), model.spectrum())
        xr.testing.assert_identical(loaded.transform(y=y), model.transform(y=y))
        xr.testing.assert_identical(loaded.predict(x), model.predict(x))
        close(loaded.fit(x, y).rotate().singular_values_, model.singular_values_)


def test_outputs_go_to_files_and_replace_no_input(tmp_path):
    x, y = grids()
    x.chunk(lon=3).to_zarr(first := tmp_path / "x.zarr", consolidated=False)
    y.to_netcdf(second := tmp_path / "y.nc")
    model = sp.MCA(2, climatology="month")
    model.fit_transform(first, second, out=(tmp_path / "a.nc", tmp_path / "b.nc"))
    model.predict(first, out=tmp_path / "predicted.nc")
    close(xr.load_dataarray(tmp_path / "b.nc"), model.transform(y=y))
    close(xr.load_dataarray(tmp_path / "predicted.nc"), model.predict(x))
    with pytest.raises(sp.InputError, match="input"):
        model.transform(first, second, out=(second, tmp_path / "c.nc"), overwrite=True)
    with pytest.raises(sp.InputError, match="a path of its own"):
        model.transform(x, y, out=tmp_path / "d.nc")


@pytest.mark.parametrize("shape", [(3000, 30, 20), (50, 1000, 700), (150, 170, 160)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_refusal_names_a_budget_that_does(kind, shape):
    x, y = pair(*shape)
    with pytest.raises(sp.InputError, match="do not fit a budget") as refusal:
        new(kind, memory="50kB").fit(x, y)
    model = new(kind, memory=re.search(r"memory='(\w+)'", str(refusal.value))[1]).fit(x, y)
    close(model.singular_values_, new(kind).fit(x, y).singular_values_)


@pytest.mark.parametrize("scale", [1e-60, 1e60])
@pytest.mark.parametrize("solver", SOLVERS)
def test_units_do_not_matter(solver, scale):
    x, y = pair(60, 50, 40)
    found = sp.MCA(3, solver=solver).fit(x * scale, y * scale).singular_values_
    close(found / scale**2, definition(sp.MCA(3), anomalies(x), anomalies(y))[2][:3])


def test_weak_modes_pass_from_gram_matrices_to_another_solver():
    x, y = pair(30, 400, 3)
    y *= [1, 1e-3, 1e-6]
    with pytest.raises(sp.AccuracyError, match="set n_components=2"):
        sp.MCA(3, solver="gram").fit(x, y)
    np.testing.assert_allclose(
        sp.MCA(3).fit(x, y).singular_values_, definition(sp.MCA(3), anomalies(x), anomalies(y))[2], 1e-6
    )


def test_pairs_of_options_survive_merging():
    x = {"climatology": ("month", "hour"), "dim": "time", "base_period": ("1991", "2020"), "months": 1}
    y = {"climatology": "month", "dim": "step", "base_period": None, "months": 2}
    assert split_options(merge_options(x, y)) == [
        {"climatology": ["month", "hour"], "dim": ["time"], "base_period": ("1991", "2020"), "months": [1]},
        {"climatology": "month", "dim": ["step"], "base_period": None, "months": [2]},
    ]


X, Y = pair(40, 30, 20)
SST, SLP = grids(48)


@pytest.mark.parametrize(
    ("model", "x", "y", "message"),
    [
        (sp.MCA(), X, None, "two fields"),
        (sp.MCA(), X, Y[1:], "must be as many"),
        (sp.MCA(), X, iter([Y]), "in y, an iterator"),
        (sp.MCA(21), X, Y, "in y, n_components=21 is too many"),
        (sp.MCA(0.9), X, Y, "a count"),
        (sp.MCA(), X, 0 * Y, "check that both fields vary"),
        (sp.MCA(), X, Y[:, [0, 0, 0]], "set n_components=1"),
        (sp.MCA(solver="randomized"), X, Y[:, [0, 0, 0]], "set n_components=1"),
        (sp.MCA(solver="gram"), 0 * X, Y, "check that both fields vary"),
        (sp.MCA(climatology=("month", "hour")), SST, SLP, "may be for both fields"),
        (sp.MCA(), SST[:24], SLP[24:], "cannot be joined: y, from 2002-01-01"),
        (sp.MCA(average=(None, "year")), SST, SLP, "y has a step of 36"),
        (sp.MCA(), pd.DataFrame(X), pd.DataFrame(Y[5:]), "must be as many"),
        (sp.MCA(center=[True, False]), X, Y, "or a tuple of two"),
        (sp.CCA(), X, Y, "would correlate perfectly"),
        (sp.CCA(memory="50kB"), X, Y, "would correlate perfectly"),
        (sp.CCA(3, n_pca=2), X, Y, "raise `n_pca`"),
        (sp.CCA(n_pca=(3, 0)), X, Y, "n_pca=0"),
        (sp.CCA(n_pca=3), X, Y[:, [0, 1, 1]], "principal component 3 of y"),
    ],
)
def test_refusals(model, x, y, message):
    with pytest.raises(sp.InputError, match=message):
        model.fit(x, y)


@pytest.mark.parametrize("kind", KINDS)
def test_temperature_and_rain_at_five_cities(kind, shared):
    path = shared / "daily_surface_cancities_1990-1993.nc"
    model = new(kind, n_pca=5, variables=("tas", "pr"), climatology="month").fit(path, path)
    data = xr.load_dataset(path).transpose("time", ...)
    check(model, *(anomalies(data[name], seasons_and_trend(data, 0)) for name in ("tas", "pr")))


@pytest.mark.parametrize("lazy", [False, True])
def test_a_narrow_field_in_one_chunk_leaves_the_other_s_blocks_thin(lazy, tmp_path):
    x, y = pair(1500, 2500, 4)
    for name, values, rows in (("x", x, 50), ("y", y, 1500)):
        data = xr.DataArray(values, dims=("time", "cell"), name=name).chunk(time=rows)
        data.to_zarr(tmp_path / f"{name}.zarr", consolidated=False)
    model = sp.MCA(2, memory="20MB").fit(tmp_path / "x.zarr", data if lazy else tmp_path / "y.zarr")
    close(model.singular_values_, np.linalg.svd(anomalies(x).T @ anomalies(y) / 1499, compute_uv=False)[:2])


def test_equal_labels_give_what_matching_them_gives(monkeypatch):
    rng, times = np.random.default_rng(0), pd.date_range("2000", periods=40, name="time")
    x, y = (pd.DataFrame(rng.normal(size=(40, width)), times) for width in (3, 4))
    expected = sp.MCA(2).fit(x, y).singular_values_
    monkeypatch.setattr("streampca.models.coupled.join._same_labels", lambda x, y: False)
    np.testing.assert_allclose(sp.MCA(2).fit(x, y).singular_values_, expected)
