"""PCA with `lags`, against a float64 SVD of a lagged matrix that is written out."""

import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import streampca as sp
from streampca.models.lags import gram


def field(n=72, shape=(4, 5), members=None, seed=0):
    """Monthly red noise with a mean, a seasonal cycle and one masked cell."""
    rng = np.random.default_rng(seed)
    noise = rng.normal(size=(members or 1, n + 1, 8)) * 0.8 ** np.arange(8)
    values = (noise[:, 1:] + 0.7 * noise[:, :-1]) @ rng.normal(size=(8, np.prod(shape)))
    values += 0.1 * rng.normal(size=values.shape) + 20 + np.cos(np.arange(n) * np.pi / 6)[:, None]
    values[..., 1] = np.nan
    coords = {
        "member": np.arange(members or 1),
        "time": pd.date_range("2000", periods=n, freq="MS"),
        "lat": np.linspace(-60, 60, shape[0]),
        "lon": np.linspace(0, 100, shape[1]),
    }
    data = xr.DataArray(values.reshape(-1, n, *shape), coords, name="t")
    return data if members else data.isel(member=0, drop=True)


def windows(data, lags, standardize=False, weights=None, climatology=None, base_period=None):
    """The definition: (member, time, lag, lat, lon) preprocessed values, NaN if a step before is lacking."""
    data = data if "member" in data.dims else data.expand_dims("member")
    data = data.compute().astype(float).reindex(time=pd.date_range(*data.time.values[[0, -1]], freq="MS"))
    base, samples = data.sel(time=slice(*base_period)) if base_period else data, ("member", "time")
    if climatology:
        data = (data.groupby("time.month") - base.groupby("time.month").mean(samples)).drop_vars("month")
    else:
        data = data - base.mean(samples)
    if standardize:
        data = data / data.std(samples, ddof=1)
    if weights:
        data = data * np.sqrt(np.cos(np.deg2rad(data.lat)))
    present = data.notnull().any(("lat", "lon")).rolling(time=lags[-1] + 1).sum() == lags[-1] + 1
    lagged = xr.concat([data.shift(time=lag) for lag in lags], pd.Index(lags, name="lag"))
    return lagged.where(present).transpose("member", "time", "lag", "lat", "lon")


def check(pca, data, lags, scores=True, **options):
    lagged = windows(data, lags, **options)
    matrix = lagged.values.reshape(np.prod(lagged.shape[:2]), -1)
    rows, columns = ~np.isnan(matrix).all(axis=1), ~np.isnan(matrix).all(axis=0)
    kept, k = matrix[rows][:, columns], pca.n_components_
    _, singular, vectors = np.linalg.svd(kept - kept.mean(axis=0), full_matrices=False)
    values = singular**2 / (len(kept) - 1)
    assert pca.n_samples_seen_ == len(kept)
    assert_allclose(pca.explained_variance_, values[:k], rtol=1e-6)
    assert_allclose(pca.explained_variance_ratio_, values[:k] / values.sum(), rtol=1e-6)
    found = pca.components().transpose("mode", "lag", "lat", "lon").values.reshape(k, -1)
    assert_array_equal(np.isnan(found[0]), ~columns)
    vectors = vectors[:k] * np.sign(np.vecdot(vectors[:k], found[:, columns]))[:, None]
    assert_allclose(found[:, columns], vectors, atol=1e-4 if pca.report_.solver == "randomized" else 1e-6)
    if scores:
        centred = matrix[:, columns] - (0 if "base_period" in options else kept.mean(axis=0))
        expected = (centred @ found[:, columns].T).reshape(*lagged.shape[:2], k)
        expected = expected[:, lagged.time.isin(data.time)]
        given = pca.transform(data).transpose(..., "time", "mode").values.reshape(expected.shape)
        # A window that skips an empty sample has a score, although it is not fitted.
        if len(lags) <= lags[-1]:
            given[:, data.get_index("time").get_loc(pd.Timestamp("2004-05"))] = np.nan
        assert_allclose(given, expected, atol=1e-5 * singular[0])
        covariance = np.cov(kept.T, vectors @ kept.T)[kept.shape[1] :, : kept.shape[1]]
        correlation = covariance / np.sqrt(values[:k, None]) / kept.std(axis=0, ddof=1)
        assert_allclose(pca.loadings().values.reshape(k, -1)[:, columns], correlation, atol=1e-3)


def holed(data):
    """The data with two months cut out, and an empty one."""
    return data.where(data.time != data.time[50]).drop_isel(time=[20, 21])


def every(data, step):
    return data.assign_coords(time=pd.date_range("2000", periods=len(data), freq=step))


def no_times(data):
    return xr.DataArray(data.values, dims=("run", "t", "x"))


OPTIONS = [
    {},
    {"standardize": True, "weights": "coslat"},
    {"standardize": True, "weights": "coslat", "climatology": "month"},
    {"climatology": "month", "base_period": ("2001", "2003")},
]


@pytest.mark.parametrize(
    ("options", "shape", "solver", "chunks"),
    [
        *((options, (2, 3), "auto", None) for options in OPTIONS),
        (OPTIONS[2], (2, 3), "tsqr", {"time": 25, "member": 1}),
        (OPTIONS[1], (9, 11), "gram", {"lat": 5}),
        (OPTIONS[2], (9, 11), "randomized", None),
        (OPTIONS[3], (9, 11), "randomized", None),
    ],
)
def test_the_definition(options, shape, solver, chunks):
    data = holed(field(shape=shape, members=2)).transpose("time", "lat", "member", "lon")
    data = data.chunk(chunks) if chunks else data
    pca = sp.PCA(3, dim=["member", "time"], lags=[0, 1, 3], solver=solver, **options).fit(data)
    check(pca, data, [0, 1, 3], **options)


@pytest.mark.parametrize(("options", "dtype"), list(zip(OPTIONS, ["f4", "f8", "f4", "f8"], strict=True)))
def test_the_plain_gram_matrix_gives_the_same_fit(options, dtype, monkeypatch, tmp_path):
    data = holed(field(shape=(12, 13), members=2)).astype(dtype)
    data.drop_encoding().to_netcdf(tmp_path / "t.nc", encoding={"t": {"chunksizes": (1, 35, 12, 7)}})
    pca = sp.PCA(3, dim=["member", "time"], lags=2, **options)
    scores, viewed = pca.fit_transform(data), pca.report_.passes
    monkeypatch.setattr(gram, "exact_rows_fit", lambda *_: False)
    check(pca.fit(tmp_path / "t.nc"), data, [0, 1, 2], scores=False, **options)
    assert pca.report_.passes < viewed
    assert_allclose(pca.transform(data), scores, atol=1e-3)


def test_a_truncated_state_bounds_its_error(monkeypatch):
    monkeypatch.setattr(gram, "exact_rows_fit", lambda *_: False)
    data, options = field(shape=(12, 13)), {"lags": 2, "standardize": True}
    pca = sp.PCA(3, **options).fit(data[:60]).partial_fit(data[60:])
    with pytest.warns(sp.AccuracyWarning, match="`fit"):
        found = pca.spectrum()
    exact = sp.PCA(3, solver="tsqr", **options).fit(data).explained_variance_
    assert (abs(found.explained_variance / exact - 1) <= found.solver_error).all()
    assert_allclose(found.explained_variance, exact, rtol=0.02)


def test_a_far_sample_in_no_window_costs_no_accuracy(monkeypatch):
    monkeypatch.setattr(gram, "exact_rows_fit", lambda *_: False)
    data = field(shape=(9, 11)).drop_isel(time=1)
    data[0] *= 1e7
    assert_allclose(*(sp.PCA(3, lags=2).fit(part).explained_variance_ for part in (data, data[1:])), 1e-6)


@pytest.mark.parametrize(("dtype", "expected"), [("f4", "f4"), ("i2", "f8")])
def test_scores_have_the_dtype_that_they_have_without_lags(dtype, expected):
    data = field().fillna(0).astype(dtype)
    for options in {}, {"detrend": 1}:
        assert sp.PCA(2, lags=1, **options).fit_transform(data).dtype == expected


def test_a_member_may_come_as_a_scalar_label():
    data = field(members=2).rename(member="model")
    pca = sp.PCA(3, dim=["model", "time"], lags=2).fit(data[:, :30])
    check(
        pca.partial_fit(data[1, 30:]).partial_fit(data[0, 30:]),
        data.rename(model="member"),
        [0, 1, 2],
        scores=False,
    )


def test_months_and_averages_come_before_the_lags(tmp_path):
    means = field(n=60, shape=(2, 3))
    daily = means.reindex(time=pd.date_range("2000", "2004-12-31"), method="ffill")
    pca = sp.PCA(3, lags=2, average="month").fit(daily[:400]).update(daily[:777]).update(daily[777:])
    check(pca, means, [0, 1, 2], scores=False)
    winters = means.where(means.time.dt.month.isin([12, 1, 2]))
    check(sp.PCA(2, lags=1, months="DJF").fit(means), winters, [0, 1], scores=False)

    # An output keeps the days of an unfinished month, whatever the order of the features.
    both = xr.Dataset({"a": daily, "b": daily**2})
    pca, turned = pca.fit(both), both.isel(lat=[1, 0])
    pca.transform(turned.isel(time=slice(0, 400)), out=tmp_path / "scores.nc")
    pca.transform(turned, out=tmp_path / "scores.nc", append=True)
    assert_allclose(xr.load_dataarray(tmp_path / "scores.nc"), pca.transform(both), atol=1e-8)


def test_appending_waits_for_the_steps_before(tmp_path):
    data, out = field(), tmp_path / "scores.nc"
    pca = sp.PCA(2, lags=2, climatology="month").fit(data)
    pca.transform(data[:30], out=out, append=True)
    pca.transform(data[30:40], out=out, append=True)
    assert xr.load_dataarray(out).sizes["time"] == 28 + 8
    pca.transform(data, out=out, append=True)
    assert_allclose(xr.load_dataarray(out).sortby("time"), pca.transform(data)[2:], atol=1e-10)


def test_resampling_skips_the_windows_of_an_empty_sample():
    data = field()
    data[30] = np.nan
    pca = sp.PCA(2, lags=2).fit(data)
    plain = sp.PCA(2).fit(lagged := windows(data, [0, 1, 2])[0].dropna("time", how="all"))
    shrunk = pca.shrink("ledoit_wolf", data), plain.shrink("ledoit_wolf", lagged)
    assert_allclose(*(model.explained_variance_ for model in shrunk))


def test_a_column_is_oriented_at_lag_zero_and_drawn_at_each():
    table = field()[:, 1].to_pandas().set_axis(list("abcde"), axis=1)
    pca = sp.PCA(2, lags=1).fit(table)
    for model in pca, pca.flip(1):
        assert model.orient(1, positive="a").components().sel(mode=1, lag=0, feature="a") > 0
    pytest.importorskip("matplotlib")
    names = [text.get_text() for text in sp.plot.biplot(pca, pca.transform(table)).axes[0].texts]
    assert any("lag=1" in name for name in names)


def test_xeofs_agrees():
    xeofs = pytest.importorskip("xeofs")
    data = field()
    theirs = xeofs.single.ExtendedEOF(3, tau=2, embedding=3, use_coslat=True, solver="full").fit(data, "time")
    pca = sp.PCA(3, lags=[0, 2, 4], weights="coslat").fit(data)
    assert_allclose(pca.explained_variance_, theirs.explained_variance(), rtol=1e-9)
    patterns = theirs.components().transpose("mode", "embedding", "lat", "lon")[:, ::-1]
    assert_allclose(abs(pca.components()), abs(patterns), atol=1e-8)
    assert_allclose(abs(pca.transform(data)[4:]), abs(theirs.scores().T.dropna("time")), atol=1e-8)


def test_a_travelling_wave_is_one_pair_of_modes():
    time, x = np.arange(600)[:, None], np.arange(40)
    data = np.cos(2 * np.pi * (x / 10 - time / 24)) + np.random.default_rng(0).normal(size=(600, 40))
    pca = sp.PCA(4, lags=11).fit(data)
    first, second, third, _ = pca.explained_variance_
    assert second > 0.95 * first > 10 * third
    wave = pca.components()[0].values + 1j * pca.components()[1].values
    in_time, in_space = np.angle(np.vdot(wave[:-1], wave[1:])), np.angle(np.vdot(wave[:, :-1], wave[:, 1:]))
    assert_allclose(2 * np.pi / np.abs([in_time, in_space]), [24, 10], rtol=0.02)
    assert in_time * in_space > 0  # further back in time is further along


@pytest.mark.parametrize("seed", range(2))
def test_any_batches_give_the_fit(seed, tmp_path):
    rng, data = np.random.default_rng(seed), holed(field(members=2))
    options = {"dim": ["member", "time"], "lags": [0, 1, 3], **OPTIONS[1]}
    cuts = np.sort([1, 2, *rng.choice(np.arange(3, 70), 7, replace=False)])
    batches = [data.isel(time=part) for part in np.split(np.arange(70), cuts)]
    pca = sp.PCA(3, **options)
    for number, batch in enumerate(batches):
        for member in batch.isel(member=[1]), batch.isel(member=[0], lat=slice(None, None, -1)):
            pca.partial_fit(member)
        if number == 6:
            pca.save(tmp_path / "model.nc")
            pca = sp.load(tmp_path / "model.nc")
    check(pca, data, [0, 1, 3], **OPTIONS[1])
    parts = [sp.PCA(3, **options).partial_fit(batch) for batch in batches]
    check(sp.merge([parts[n] for n in rng.permutation(len(parts))]), data, [0, 1, 3], **OPTIONS[1])


def test_update_joins_files_and_counts_each_window_once(tmp_path):
    data = field()
    for number, part in enumerate([slice(10, 40), slice(40, 41), slice(41, 72)]):
        data[part].to_netcdf(tmp_path / f"{number}.nc")
    pca = sp.PCA(3, lags=2, standardize=True).fit(tmp_path / "0.nc").update(tmp_path / "1.nc")
    assert pca.update(str(tmp_path / "*.nc")).report_.added_samples == 31
    assert pca.update(data).report_.added_samples == 10
    assert pca.update(data).report_.added_samples == 0
    check(pca, data, [0, 1, 2], standardize=True)
    with pytest.raises(sp.InputError, match="must all come after"):
        pca.partial_fit(data[30:35])
    check(pca, data, [0, 1, 2], standardize=True)


def test_samples_with_no_times_follow_each_other_but_merged_records_do_not():
    data = np.random.default_rng(0).integers(0, 99, (60, 3))
    lagged = np.hstack([data[2:], data[1:-1], data[:-2]])
    streamed = sp.PCA(5, lags=2).fit(iter(np.split(data, 60)))
    assert_allclose(streamed.explained_variance_, np.linalg.eigvalsh(np.cov(lagged.T))[:3:-1])
    merged = sp.merge([sp.PCA(5, lags=2).fit(part) for part in (data[:20], data[20:40])]).partial_fit(
        data[40:]
    )
    expected = np.linalg.eigvalsh(np.cov(np.delete(lagged, [18, 19], axis=0).T))[:3:-1]
    assert_allclose(merged.explained_variance_, expected)
    uncentred = sp.PCA(2, lags=2, center=False).fit(data)
    assert_allclose(uncentred.singular_values_, np.linalg.svdvals(lagged)[:2])


def test_a_table_of_runs_is_not_lagged_across_them():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 2)), columns=["a", "b"])
    pca = sp.PCA(2, lags=2, labels="run").fit(table.assign(run=np.repeat(["x", "y"], 20)))
    assert pca.n_samples_seen_ == 36
    assert pca.feature_names_in_.tolist() == ["a", "b"]
    assert_allclose(pca.mean_, table.mean())


@pytest.mark.parametrize(("missing", "count", "masked"), [("drop_samples", 67, 1), ("drop_features", 70, 2)])
def test_gaps(missing, count, masked):
    data = field()
    data[30, 2, 2] = np.nan
    with pytest.raises(sp.InputError, match="1 gap"):
        sp.PCA(2, lags=2).fit(data)
    pca = sp.PCA(2, lags=2, missing=missing).fit(data)
    assert (pca.n_samples_seen_, pca.report_.masked_features) == (count, masked)
    if missing == "drop_samples":
        streamed = sp.PCA(2, lags=2, missing=missing).fit(iter([data[:31], data[31:]]))
        assert_allclose(streamed.explained_variance_, pca.explained_variance_)
    data[30 if missing == "drop_samples" else (slice(None), 2, 2)] = np.nan
    check(pca, data, [0, 1, 2])


@pytest.mark.parametrize("options", [*OPTIONS[1::2], {"detrend": 1, "whiten": True}])
def test_all_the_modes_give_the_data_back(options, tmp_path):
    data = holed(field(shape=(2, 3), members=2))
    data = xr.Dataset({"a": data, "b": data.isel(lat=1, drop=True) ** 2})
    pca = sp.PCA(dim=["member", "time"], lags=2, **options | {"weights": None}).fit(data)
    pca.save(tmp_path / "model.zarr", state=False)
    pca = pickle.loads(pickle.dumps(sp.load(tmp_path / "model.zarr")))
    pca.transform(data[["b", "a"]].isel(lon=[2, 1, 0]).chunk(time=30), out=tmp_path / "scores.nc")
    xr.testing.assert_allclose(pca.inverse_transform(tmp_path / "scores.nc").compute(), data)
    plain = sp.PCA(1, dim=["member", "time"], **options | {"weights": None}).fit(data)
    xr.testing.assert_allclose(pca.anomalies(data), plain.anomalies(data))


def test_the_inverse_averages_the_overlaps():
    data = np.random.default_rng(0).normal(size=(30, 2)).cumsum(axis=0)
    pca = sp.PCA(2, lags=[0, 3]).fit(data)
    scores = pca.fit_transform(data)
    rebuilt = scores[3:] @ pca.components_ + np.hstack([data[3:], data[:-3]]).mean(axis=0)
    parts = np.full((2, 30, 2), np.nan)
    parts[0, 3:], parts[1, :-3] = rebuilt[:, :2], rebuilt[:, 2:]
    assert_allclose(pca.inverse_transform(scores), np.nanmean(parts, axis=0))


def test_monitoring_and_rotation_are_those_of_the_lagged_matrix():
    data = np.random.default_rng(0).normal(size=(401, 4)) * [4, 3, 2, 1]
    lagged = np.hstack([data[1:], data[:-1]])
    ours, plain = sp.PCA(3, lags=1).fit(data[:201]), sp.PCA(3).fit(lagged[:200])
    assert_allclose(ours.rotate().transform(data)[1:], plain.rotate().transform(lagged), atol=1e-8)
    assert_allclose(ours.cos2(data)[1:], plain.cos2(lagged))
    assert ours.contributions().dims == ("mode", "lag", "feature")
    assert ours.select("cv", data[:201]) >= 0
    ours, plain = ours.calibrate(data[200:]), plain.calibrate(lagged[200:])
    found, expected = ours.monitor(data, contributions=True), plain.monitor(lagged, contributions=True)
    for name in "t2", "q", "alarm", "q_contribution":
        assert_allclose(found[name].values[1:].reshape(expected[name].shape), expected[name], atol=1e-8)
    assert_allclose(found.q_limit, expected.q_limit, rtol=0.05)
    assert np.isnan(found.t2[0]) and not found.alarm[0]


def test_two_lags_detect_fault_19_of_the_tennessee_eastman_plant(shared):
    runs = {path.stem: np.loadtxt(path) for path in (shared / "tennessee").glob("*.dat")}
    train, normal, rates = runs.pop("d00").T, runs.pop("d00_te"), []
    for modes, lags in (11, 0), (29, 2):
        pca = sp.PCA(modes, standardize=True, lags=lags).fit(train).calibrate(normal)
        alarms = {name: pca.monitor(run).alarm.values for name, run in runs.items()}
        assert np.mean([found[lags:160] for found in alarms.values()]) <= 0.03
        rates.append(alarms["d19_te"][160:].mean())
    assert rates[1] >= 1.5 * rates[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: sp.PCA(2, lags=-1).fit(x), "not valid"),
        (lambda x: sp.PCA(2, lags=[1, 2]).fit(x), "includes 0"),
        (lambda x: sp.PCA(2, lags=True).fit(x), "not valid"),
        (lambda x: sp.PCA(2, lags=72).fit(x), "73 samples in a row"),
        (lambda x: sp.PCA(2, lags=2).fit(x).monitor(x[:2]), "3 samples in a row"),
        (lambda x: sp.PCA(2, lags=2).fit(x).transform(x[::2]), "one step apart"),
        (lambda x: sp.PCA(2, lags=2).fit(x[::3]).transform(x), "even steps"),
        (lambda x: sp.PCA(2, lags=2).fit(x[::-1]), "ascending"),
        (lambda x: sp.PCA(2, lags=2).fit(x.rename(lon="lag")), "rename"),
        (lambda x: sp.PCA(2, lags=2, window=9).fit(x), "does not go"),
        (lambda x: sp.PCA(2, lags=2, missing="mean").fit(x), "does not go"),
        (lambda x: sp.PCA("cv", lags=2).fit(x), "does not go"),
        (lambda x: sp.PCA(2, lags=2).fit(x, sample_weight=np.ones(72)), "does not go"),
        (lambda x: sp.PCA(2, lags=2).partial_fit(x, sample_weight=np.ones(72)), "does not go"),
        (lambda x: sp.PCA(2, lags=2).fit(x).refine(x), "does not go"),
        (lambda x: sp.PCA(2, lags=2).fit(every(x, "6h")).transform(every(x, "4h")), "even steps"),
        (lambda x: sp.PCA(2, lags=2).fit(x[:, 1].to_pandas().reset_index(drop=True).drop(5)), "index skips"),
        (lambda x: sp.PCA(2, dim=["run", "t"], lags=1).fit(no_times(x[:, 1:2])), "time coordinate"),
        (lambda x: sp.PCA(1, lags=1).fit(x[:, 1, :2]).transform(x[:, 1, :2] * [1, np.nan]), "2 gap"),
        (lambda x: sp.PCA(2, lags=2).fit_covariance(np.eye(3), 9), "does not go"),
        (lambda x: sp.PCA(2, lags=2, detrend=1).fit(x[:50]).update(x), "in batches"),
        (lambda x: sp.PCA(2, lags=2).fit(x[:50]).partial_fit(x[50:].values), "one kind"),
        (lambda x: sp.PCA(2, lags=2).fit(x[:50]).set_params(lags=1).partial_fit(x[50:]), "was changed"),
        (lambda x: sp.merge([sp.PCA(2, lags=2).fit(x[:50]), sp.PCA(2).fit(x[50:])]), "differ in `lags`"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(sp.InputError, match=message):
        call(field())
