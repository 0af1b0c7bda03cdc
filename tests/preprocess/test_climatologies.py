"""Base periods, harmonics, members and given climatologies, against anomalies made by xarray and NumPy."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner
from raw_archives import BOX, in_box, pressure, winters
from reference import decaying

import streampca as sp
from streampca.cli import main
from streampca.solvers import conclude, operators

BASE = ("2003", "2008")
PDO = {"climatology": "month", "base_period": BASE, "detrend": 1, "weights": "coslat"}


def field(count=144, freq="MS", calendar="standard", shape=(4, 5), seed=0):
    """A field with modes, a seasonal cycle that changes after 2008, a trend, and a cell of land."""
    time = xr.date_range("2000", periods=count, freq=freq, calendar=calendar)
    random, size = np.random.default_rng(seed), shape[0] * shape[1]
    month, year = np.asarray(time.month), np.asarray(time.year)[:, None]
    cycles = random.normal(size=(2, 13, size))
    values = 280 + 8 * decaying(count, size, rank=8, seed=seed) + 0.02 * random.normal(size=(count, size))
    values += 3 * cycles[0, month] + 0.3 * cycles[1, month] * (year > 2008)
    values += np.linspace(0, 2, count)[:, None] * random.normal(size=size)
    values[:, 1] = np.nan
    coords = {"time": time, "lat": np.linspace(20, 60, shape[0]), "lon": np.linspace(120, 250, shape[1])}
    return xr.DataArray(values.reshape(count, *shape), coords, name="sst")


def ensemble(names="abc", **options):
    members = [field(seed=ord(name), **options) + ord(name) for name in names]
    return xr.concat(members, pd.Index(list(names), name="model"))


def matrix(data):
    """The samples by the unmasked features."""
    if isinstance(data, xr.Dataset):
        return np.hstack([matrix(variable) for variable in data.values()])
    values = data.transpose(..., "lat", "lon").values.reshape(-1, data.lat.size * data.lon.size)
    return values[:, ~np.isnan(values).all(axis=0)]


def anomalies(data, climatology=(), harmonics=0, base_period=(None, None), detrend=0, sample_weight=1, **_):
    """The trend from a joint fit, and then the cycle from the detrended base period, by least squares."""
    samples = data.isel(lat=0, lon=0, drop=True)
    samples = samples.to_dataarray()[0] if isinstance(samples, xr.Dataset) else samples
    time = data.time.dt

    def flat(label):
        return label.broadcast_like(samples).transpose(*samples.dims).values.ravel()

    def indicators(names):
        keys = [flat(data[name] if name in data.dims else getattr(time, name)) for name in names]
        codes = pd.MultiIndex.from_arrays(keys).factorize()[0] if keys else np.zeros(samples.size, int)
        return np.eye(codes.max() + 1)[codes]

    names = [climatology] if isinstance(climatology, str) else climatology
    angles = 2 * np.pi * flat((time.dayofyear - 1 + time.hour / 24) / time.days_in_year)[:, None]
    members = indicators([name for name in names if name in data.dims])
    waves = [members * f(k * angles) for k in range(1, harmonics + 1) for f in (np.cos, np.sin)]
    cycle, values = np.hstack([indicators(names), *waves]), matrix(data)
    seconds = flat((data.time - data.time[0]).astype("m8[s]").astype(float))
    trend = (seconds[:, None] / seconds.max()) ** np.arange(1, detrend + 1)
    root = np.sqrt(sample_weight * np.ones(len(values)))[:, None]
    slopes = np.linalg.lstsq(root * np.hstack([cycle, trend]), root * values)[0][cycle.shape[1] :]
    values = values - trend @ slopes
    base = flat(data.time.isin(data.time.sel(time=slice(*base_period))))
    return values - cycle @ np.linalg.lstsq((root * cycle)[base], (root * values)[base])[0]


def coslat(data):
    return matrix(np.sqrt(np.cos(np.radians(data.lat))) + 0 * data)[0]


def check(model, data, expected, scores=None, sample_weight=None):
    """Compare a model's variances, modes and scores with those of the anomalies' covariance."""
    centred = expected - np.average(expected, 0, sample_weight)
    weights = np.ones(len(expected)) if sample_weight is None else sample_weight
    _, singular, vectors = np.linalg.svd(centred * np.sqrt(weights)[:, None], full_matrices=False)
    variances, k = singular**2 / (weights.sum() - 1), model.n_components_
    np.testing.assert_allclose(model.explained_variance_, variances[:k], rtol=1e-6)
    np.testing.assert_allclose(model.explained_variance_ratio_, variances[:k] / variances.sum(), rtol=1e-6)
    assert (
        np.abs(model.explained_variance_ / variances[:k] - 1) <= model.eigensystem_.errors[:k] + 1e-10
    ).all()
    ours = model.eigensystem_.vectors
    signed = vectors[:k] * np.sign(np.vecdot(vectors[:k], ours))[:, None]
    slack = 1e-3 if model.report_.solver == "randomized" else 1e-6
    np.testing.assert_allclose(ours, signed, atol=slack)
    for found in [model.transform(data), *([] if scores is None else [scores])]:
        np.testing.assert_allclose(
            found.values.reshape(-1, k), expected @ ours.T, atol=slack * variances[0] ** 0.5
        )


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day"])
def test_pdo(calendar):
    data = field(calendar=calendar)
    model = sp.PCA(3, **PDO)
    scores = model.fit_transform(data)
    check(model, data, anomalies(data, **PDO) * coslat(data), scores)
    assert np.abs(scores.sel(time=slice(*BASE)).groupby("time.month").mean()).max() < 1e-10
    assert (model.report_.passes, model.eigensystem_.n_regressors) == (1, 13)


def test_a_base_period_gives_xarrays_anomalies_and_mean():
    data = field()
    base = data.sel(time=slice(*BASE))
    model = sp.PCA(climatology="month", base_period=(2003, 2008), standardize=True).fit(data)
    expected = matrix(data.groupby("time.month") - base.groupby("time.month").mean())
    check(model, data, expected / expected.std(axis=0, ddof=1))
    np.testing.assert_allclose(matrix(model.anomalies(data)), expected, atol=1e-10)
    np.testing.assert_allclose(model.mean_, base.mean("time").values.ravel())
    np.testing.assert_allclose(model.inverse_transform(model.transform(data)), data)


def test_a_base_period_alone_moves_only_the_scores():
    data = pressure("MS", years=14)
    options = {"sel": BOX, "months": "DJF", "average": "season"}
    model = sp.PCA(2, base_period=BASE, **options).fit(data)
    means = winters(in_box(data)).astype(float)
    expected = matrix(means - means.sel(time=slice("2002", "2007")).mean("time"))  # by their Januaries
    np.testing.assert_allclose(model.transform(data), expected @ model.components_.T, atol=0.05)
    np.testing.assert_allclose(model.components_, sp.PCA(2, **options).fit(data).components_, atol=1e-9)


def test_a_base_period_of_everything_changes_nothing():
    data = field()
    with_base, without = (sp.PCA(3, **PDO | {"base_period": base}) for base in (("1900", "2100"), None))
    np.testing.assert_allclose(with_base.fit_transform(data), without.fit_transform(data), atol=1e-10)


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_mjo(calendar):
    names = ("olr", "u850", "u200")
    data = xr.Dataset({name: 10**n * field(800, "D", calendar, (1, 9), n) for n, name in enumerate(names)})
    options = {"harmonics": 3, "base_period": ("2000", "2001")}
    parts = np.split(anomalies(data, **options), 3, axis=1)
    expected = np.hstack([part / np.sqrt(part.var(axis=0, ddof=1).sum()) for part in parts])
    for solver in ("auto", "gram") if calendar == "standard" else ("auto",):
        check(sp.PCA(2, standardize="variable", solver=solver, **options).fit(data), data, expected)


@pytest.mark.parametrize(
    "options",
    [
        {"climatology": ("month", "hour")},
        {"climatology": ["hour"], "harmonics": 2, "detrend": 2},
        {"harmonics": 2},
    ],
)
def test_combinations_of_groups(options):
    data = field(800, "36h")
    model = sp.PCA(**options).fit(data)
    check(model, data, anomalies(data, **options))
    np.testing.assert_allclose(model.inverse_transform(model.transform(data)), data)


@pytest.mark.parametrize(
    "options",
    [
        {"climatology": "model"},
        {"climatology": ("month", "model"), "base_period": BASE, "detrend": 1},
        {"climatology": "model", "harmonics": 2, "base_period": BASE},
    ],
)
def test_common_eofs_in_one_shot_by_updates_and_by_merging(options, tmp_path):
    data = ensemble()
    expected = anomalies(data, **options)

    def new():
        return sp.PCA(3, dim=["model", "time"], **options)

    check(new().fit(data), data, expected)
    new().update(data.sel(model=["c"])).save(tmp_path / "model.nc")
    updated = sp.load(tmp_path / "model.nc").update(data.sel(model=["b", "c"])).update(data)
    check(updated, data, expected)
    check(updated.refine(data), data, expected)
    early, late = data.isel(time=slice(70)), data.isel(time=slice(70, None))
    parts = [late.sel(model=["b"]), early.sel(model=["c", "a", "b"]), late.sel(model=["a", "c"])]
    check(sp.merge([new().partial_fit(part) for part in parts]), data, expected)


def test_members_are_matched_by_label():
    data, model = ensemble(), sp.PCA(3, climatology=("model", "season"))
    for name in "cab":
        model.update(data.sel(model=name))
    check(model, data, anomalies(data, ("model", "season")))
    with pytest.raises(sp.InputError, match="no sample of model=d, DJF"):
        model.transform(ensemble("ad"))
    with pytest.raises(sp.InputError, match="no such coordinate"):
        model.transform(field())
    with pytest.raises(sp.InputError, match="mask changed"):
        model.partial_fit(ensemble("e").fillna(1))
    other = sp.PCA(3, climatology=("season", "model")).fit(ensemble("d").squeeze())
    check(sp.merge([other, model]), ensemble("abcd"), anomalies(ensemble("abcd"), ("model", "season")))


ROUTES = [
    *((solver, None, False) for solver in ("covariance", "tsqr", "incremental", "gram")),
    *(("gram", None, True), ("randomized", "rows", False), ("randomized", "rows", True)),
    ("randomized", "columns", True),
]


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize(("solver", "axis", "truncated"), ROUTES)
def test_every_solver_fits_and_leaves_a_state_for_updates(solver, axis, given, truncated, monkeypatch):
    if axis:
        monkeypatch.setattr("streampca.solvers.solver.FitShape.axes", (axis,))
    for module in (conclude, operators) if truncated else ():
        monkeypatch.setattr(module, "keeps_residuals", lambda *_: False)
    data = field(150, shape=(8, 12))
    first, weights = data[:132], np.random.default_rng(0).uniform(0.5, 2, 150)
    means = data[:60].groupby("time.month").mean()

    def expected(part):
        w = weights[: len(part)]
        if given:
            found = matrix(part.groupby("time.month") - means)
        else:
            found = anomalies(part, **PDO, sample_weight=w)
        return found / np.sqrt(
            np.average((found - np.average(found, 0, w)) ** 2, 0, w) * w.sum() / (w.sum() - 1)
        )

    options = {"climatology": means} if given else PDO | {"weights": None}
    model = sp.PCA(6, solver=solver, standardize=True, **options)
    scores = model.fit_transform(first, sample_weight=weights[:132])
    check(model, first, expected(first), scores, weights[:132])
    if not truncated:
        check(model.partial_fit(data[132:], sample_weight=weights[132:]), data, expected(data), None, weights)
        return
    with pytest.warns(sp.AccuracyWarning):
        found = model.partial_fit(data[132:], sample_weight=weights[132:]).spectrum()
    exact = np.linalg.eigvalsh(np.cov(expected(data).T, aweights=weights, ddof=0))[::-1][:6]
    error = np.abs(found.explained_variance / exact * (1 - 1 / weights.sum()) - 1)
    assert (error <= found.solver_error).all() and found.solver_error.max() < 0.05


def test_a_stream_waits_for_its_base_period(tmp_path):
    data, path = field(), tmp_path / "model.nc"
    years = [year for _, year in data.groupby("time.year")]
    sp.PCA(3, **PDO).update(data[:30]).save(path)
    assert sp.load(path).report_.awaits_base_period
    with pytest.raises(sp.InputError, match="no anomalies yet"):
        sp.load(path).update(data[:42]).transform(data)
    model = sp.load(path)
    for year in years:
        model.update(year)
    assert not model.report_.awaits_base_period
    check(model, data, anomalies(data, **PDO) * coslat(data))


def test_small_batches_keep_their_phases():
    data, model = field(), sp.PCA(3, harmonics=2, base_period=BASE)
    for start in range(0, 144, 4):
        model.partial_fit(data[start : start + 4])
    check(model, data, anomalies(data, harmonics=2, base_period=BASE))


@pytest.mark.parametrize("group", ["month", "season", "dayofyear", "hour", None])
def test_given_climatologies(group, tmp_path):
    data = field(1500, "30h")
    means = data[:1200].groupby(f"time.{group}").mean() if group else data[:1200].mean("time")
    inside = {"lat": slice(30, 60)}
    expected = matrix((data.groupby(f"time.{group}") - means if group else data - means).sel(inside))
    shuffled = means.isel({dim: slice(None, None, -1) for dim in means.dims}).T
    shuffled.to_netcdf(tmp_path / "means.nc")
    for option in (shuffled, str(tmp_path / "means.nc")) if group in ("season", None) else (shuffled,):
        sp.PCA(3, climatology=option, sel=inside).fit(data[:300]).save(tmp_path / "model.nc")
        model = sp.load(tmp_path / "model.nc").update(data)
        check(model, data, expected)
    assert model.eigensystem_.n_regressors == 1


def test_given_means_of_members_variables_and_curvilinear_grids():
    data = xr.Dataset({"a": ensemble("ba"), "b": ensemble("ba") ** 2 / 300})
    means = data.groupby("time.month").mean()
    model = sp.PCA(3, dim=["model", "time"], climatology=means[["b", "a"]] - 1).fit(data.sel(model=["b"]))
    check(model.update(data), data, matrix((data.groupby("time.month") - means + 1).transpose("model", ...)))
    data = pressure("MS", curvilinear=True).astype(float)
    means = data[:24].groupby("time.month").mean()
    scores = sp.PCA(2, climatology=means, sel=BOX).fit_transform(data)
    expected = sp.PCA(2, climatology=0 * means[0], sel=BOX).fit_transform(data.groupby("time.month") - means)
    np.testing.assert_allclose(scores, expected, atol=1e-6)
    dated = means.rename(month="time").assign_coords(time=data.time[:12])
    np.testing.assert_allclose(sp.PCA(2, climatology=dated, sel=BOX).fit_transform(data), expected, atol=1e-6)


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_a_file_of_daily_means_with_dates_is_kept_in_the_model(calendar, tmp_path):
    data = field(500, "D", calendar, (1, 4))
    means = data.sel(time="2000").roll(lon=2).fillna(0)
    means.to_netcdf(tmp_path / "means.nc")
    data.to_netcdf(tmp_path / "data.nc")
    paths = [str(tmp_path / name) for name in ("data.nc", "means.nc", "model.nc")]
    ran = CliRunner().invoke(main, ["fit", paths[0], "-k", "2", "--climatology", paths[1], "-o", paths[2]])
    assert ran.exit_code == 0, ran.output
    (tmp_path / "means.nc").unlink()
    days = [(part.time.dt.month * 100 + part.time.dt.day).values for part in (means, data)]
    expected = matrix(data - means.values[np.searchsorted(*days)])
    check(sp.load(paths[2]).update(data), data, expected)
    check(sp.load(paths[2]).fit(data), data, expected)


@pytest.mark.parametrize("seed", range(4))
def test_any_split_merges_to_the_one_shot_fit(seed):
    random, data = np.random.default_rng(seed), ensemble("ab", count=132, shape=(2, 3))
    groups = [("model",), ("model", "season"), ("quarter",), ()][seed]
    options = {"climatology": groups, "harmonics": 1 + seed % 2, "detrend": seed % 3, "base_period": BASE}
    times = np.split(random.permutation(132), np.sort(random.choice(range(1, 132), 3, replace=False)))
    parts = [data.isel(time=np.sort(rows), model=random.permutation(2)) for rows in times]
    merged = sp.merge([sp.PCA(2, dim=["model", "time"], **options).partial_fit(part) for part in parts])
    check(merged, data, anomalies(data, **options))


def test_a_given_climatology_with_a_trend_gaps_or_forgetting():
    data = field()
    means = data[:60].groupby("time.month").mean()
    left = (data.groupby("time.month") - means).drop_vars("month")
    check(
        sp.PCA(3, climatology=means, detrend=2).fit(data),
        data,
        anomalies(left, detrend=2) + matrix(left).mean(0),
    )
    gappy = np.random.default_rng(0).random(data.shape) > 0.05
    for options, keep in ({"missing": "mean"}, gappy), ({"window": 50}, True), ({"half_life": 30}, True):
        ours = sp.PCA(3, climatology=means, **options).fit(data.where(keep))
        theirs = sp.PCA(3, **options).fit(left.where(keep))
        np.testing.assert_allclose(ours.explained_variance_, theirs.explained_variance_)


def test_gaps_are_filled_from_the_harmonics():
    data = field()
    filled, gappy = data.copy(), data.copy()
    gappy[7, 2, 2] = np.nan
    for _ in range(6):  # the value that has no residual
        filled[7, 2, 2] -= anomalies(filled, harmonics=2)[7, 11]
    check(sp.PCA(3, harmonics=2, missing="mean").fit(gappy), filled, anomalies(filled, harmonics=2))


def test_statistics_are_about_the_mean_of_all_samples():
    data = field(shape=(2, 4))
    model = sp.PCA(3, climatology="month", base_period=BASE).fit(data)
    expected = anomalies(data, "month", base_period=BASE)
    plain = sp.PCA(3).fit(expected)
    ours, theirs = model.monitor(data), plain.monitor(expected)
    np.testing.assert_allclose([ours.t2, ours.q], [theirs.t2, theirs.q])
    np.testing.assert_allclose(model.score_samples(data), plain.score_samples(expected))
    np.testing.assert_allclose(matrix(model.loadings("correlation")), plain.loadings("correlation"))
    assert model.uncertainty("bootstrap", data).standard_error.min() > 0


@pytest.mark.parametrize("shape", [(2, 4), (12, 14)])
def test_sparse_pca(shape):
    data, options = field(shape=shape), {"harmonics": 2, "base_period": BASE}
    ours = sp.SparsePCA(2, n_nonzero=4, **options).fit(data)
    theirs = sp.SparsePCA(2, n_nonzero=4).fit(anomalies(data, **options))
    np.testing.assert_allclose(ours.eigensystem_.vectors, theirs.components_, atol=1e-6)


def test_probabilistic_pca():
    data, options = ensemble("ab", count=48), {"climatology": "model", "harmonics": 1}
    expected = sp.ProbabilisticPCA(2).fit(anomalies(data, **options)).explained_variance_
    for algorithm in ("auto", "em"):
        model = sp.ProbabilisticPCA(2, dim=["model", "time"], algorithm=algorithm, **options).fit(data)
        np.testing.assert_allclose(model.explained_variance_, expected, rtol=1e-3)
    with pytest.raises(sp.InputError, match="takes no given"):
        sp.ProbabilisticPCA(2, climatology=data.mean(["model", "time"])).fit(data)


MEANS = field().groupby("time.month").mean()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"base_period": ("1961", "1990")}, "holds none of the samples, which run from time=2000"),
        ({"base_period": ("2003-01", "2003-11"), "climatology": "month"}, "group of time=2000-12"),
        ({"base_period": ("2003-01", "2003-07"), "harmonics": 3}, "too little of a year"),
        ({"base_period": "1991-2020"}, "give the first and the last date"),
        ({"base_period": ("then", "now")}, "not a date"),
        ({"base_period": BASE, "half_life": 10}, "would forget"),
        ({"base_period": BASE, "center": False}, "leave center=True"),
        ({"harmonics": 1.5}, "a count from 0"),
        ({"climatology": "lat"}, r"dim=\['lat', 'time'\]"),
        ({"climatology": ("month", "weather")}, "'weather' is unknown"),
        ({"climatology": ("month", "season")}, "keep one"),
        ({"climatology": MEANS.values}, "as a DataArray"),
        ({"climatology": MEANS[:11]}, "no mean for December"),
        ({"climatology": MEANS[:, 1:]}, "lat=20 is not in the given"),
        ({"climatology": MEANS.where(MEANS.lat > 20)}, "NaN or infinite for features that have data"),
        ({"climatology": MEANS.assign_coords(month=range(12))}, "has month=0"),
        ({"climatology": MEANS.rename(lat="y")}, "for each 'y'"),
        ({"climatology": MEANS.to_dataset(name="tas")}, "rename it to 'sst'"),
        ({"climatology": field()}, "average it first"),
        ({"climatology": MEANS, "harmonics": 2}, "subtracted as it is"),
        ({"climatology": MEANS, "average": "season"}, "means over a season"),
        ({"climatology": ("dayofyear", "hour", "dayofweek"), "memory": "100MB"}, "take fewer groups"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(sp.InputError, match=message):
        sp.PCA(2, **options).fit(field())


def test_the_baseline_cannot_change_between_batches():
    data = field()
    with pytest.raises(sp.InputError, match="`base_period` has no values"):
        sp.PCA(2, base_period=BASE).fit(iter([data[:12], data[12:24]]))
    changes = [
        ("climatology", MEANS, MEANS + 1),
        ("harmonics", 1, 2),
        ("base_period", BASE, ("2000", "2008")),
    ]
    for name, old, new in changes:
        model = sp.PCA(2, **{name: old}).fit(data[:72])
        with pytest.raises(sp.InputError, match=name):
            sp.merge([model, sp.PCA(2, **{name: new}).fit(data[72:])])
        with pytest.raises(sp.InputError, match=f"`{name}` was changed"):
            model.set_params(**{name: new}).partial_fit(data[72:])
        with pytest.raises(sp.InputError, match="needs the samples"):
            model.fit_covariance(np.eye(3), 10)


def test_a_base_period_goes_by_the_middles_of_bounds():
    data = field()
    ends = xr.date_range("2000-02", periods=144, freq="MS")
    bounded = data.assign_coords(time=("time", ends, {"bounds": "bounds"})).to_dataset()
    bounded.coords["bounds"] = ("time", "side"), np.column_stack([data.time, ends])
    options = {"climatology": "month", "base_period": BASE}
    check(sp.PCA(3, **options).fit(bounded), bounded, anomalies(data, **options))
    with pytest.raises(sp.InputError, match="`base_period` cannot place"):
        sp.PCA(3, **options).fit(bounded.sst)
    with pytest.raises(sp.InputError, match="may follow either"):
        sp.PCA(3, climatology=MEANS).fit(bounded)


def test_scores_from_a_truncated_gram_fit_have_the_signs_of_the_components(monkeypatch):
    monkeypatch.setattr(conclude, "keeps_residuals", lambda *_: False)
    data, model = decaying(100, 150), sp.PCA(6, solver="gram")
    np.testing.assert_allclose(model.fit_transform(data), model.transform(data), atol=1e-9)
