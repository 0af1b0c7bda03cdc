import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from reference import anomalies, assert_within, decaying, eigenvalues, field, seasons_and_trend

import streampca as sp

SOLVERS = ["covariance", "gram", "tsqr", "randomized", "incremental"]
DATA = field(96, 10, 14)
SEA = DATA.notnull().all("time").values.ravel()
COSLAT = np.repeat(np.sqrt(np.cos(np.deg2rad(DATA.lat.values))), 14)[SEA]
REPEATS = np.random.default_rng(0).integers(0, 4, 96)

OPTIONS = {
    "plain": ({}, {}),
    "standardize": ({"standardize": True}, {"standardize": True}),
    "coslat": ({"weights": "coslat", "ddof": 0}, {"multiplier": COSLAT, "ddof": 0}),
    "everything": (
        {"standardize": True, "weights": "coslat", "climatology": "month", "detrend": 2, "whiten": True},
        {"standardize": True, "multiplier": COSLAT, "design": seasons_and_trend(DATA, 2)},
    ),
}


@pytest.fixture(scope="module", params=["memory", "dask by time", "dask by space", "zarr", "netcdf"])
def data(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    if request.param == "zarr":
        DATA.chunk(time=20, lat=4).to_zarr(folder / "a.zarr", consolidated=False)
        return folder / "a.zarr"
    if request.param == "netcdf":
        DATA.transpose("lat", "time", "lon").to_netcdf(folder / "a.nc")
        return folder / "a.nc"
    return {"memory": DATA, "dask by time": DATA.chunk(time=7), "dask by space": DATA.chunk(lon=3)}[
        request.param
    ]


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("weights", [None, REPEATS])
def test_every_solver_with_every_option_and_input(data, name, solver, weights):
    options, reference = OPTIONS[name]
    model = sp.PCA(5, solver=solver, **options)
    scores = model.fit_transform(data, sample_weight=weights).values
    truth = eigenvalues(DATA.values, weights=weights, **reference)
    assert_within(model, truth)
    covariance = np.cov(scores.T, fweights=weights, ddof=model.ddof)
    np.testing.assert_allclose(
        covariance, np.diag(np.ones(5) if model.whiten else truth[:5]), atol=1e-5 * truth[0]
    )
    np.testing.assert_allclose(np.average(scores, axis=0, weights=weights), 0, atol=1e-9)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_all_modes_reconstruct_the_data(name, dtype):
    data = DATA.astype(dtype)
    model = sp.PCA(**OPTIONS[name][0]).fit(data)
    back = model.inverse_transform(model.transform(data))
    assert back.dtype == dtype and back.attrs["units"] == "K"
    xr.testing.assert_allclose(back, data, rtol=1e-6 if dtype == "f4" else 1e-12)


def test_labelled_scores_may_leave_modes_out():
    model = sp.PCA(4).fit(DATA)
    scores = model.transform(DATA)
    xr.testing.assert_allclose(
        model.inverse_transform(scores.sel(mode=[3, 1])), model.inverse_transform(scores * [1, 0, 1, 0])
    )


@pytest.mark.parametrize("solver", SOLVERS)
def test_without_centring(solver):
    values = decaying(200, 90) + 1
    assert_within(sp.PCA(4, center=False, solver=solver).fit(values), np.linalg.svd(values)[1] ** 2 / 199)


@pytest.mark.parametrize("solver", SOLVERS)
def test_variables_on_different_grids_get_equal_shares(solver):
    other = 1e4 * field(96, 5, 9, seed=1, land=False).rename(lat="y", lon="x").transpose("y", "x", "time")
    both = xr.Dataset({"sst": DATA, "slp": other.chunk(time=11)})
    model = sp.PCA(4, variables=["sst", "slp"], standardize="variable", solver=solver).fit(both)
    parts = [anomalies(part.transpose("time", ...).values) for part in (DATA, other)]
    assert_within(
        model, eigenvalues(np.hstack([part / np.sqrt(part.var(axis=0, ddof=1).sum()) for part in parts]))
    )
    assert model.components().slp.dims == ("mode", "y", "x")
    np.testing.assert_allclose(
        model.transform(both[["slp", "sst"]]).var("time", ddof=1), model.explained_variance_, 1e-6
    )


@pytest.mark.parametrize("solver", SOLVERS)
def test_several_sample_dimensions(solver):
    members = xr.concat([field(48, seed=seed) for seed in range(3)], "member")
    model = sp.PCA(4, dim=["member", "time"], climatology="month", solver=solver).fit(members.chunk(time=10))
    months = np.tile(seasons_and_trend(members, 0), (3, 1))
    assert_within(model, eigenvalues(members.values.reshape(144, -1), design=months))
    assert model.transform(members.chunk(time=10)).dims == ("member", "time", "mode")


def test_new_data_is_matched_by_label():
    model = sp.PCA(4, weights="coslat", climatology="month", detrend=1).fit(DATA)
    scores = model.transform(DATA)
    shifted = DATA.assign_coords(lon=(DATA.lon + 180) % 360 - 180).sortby("lon")
    for other in (
        DATA.transpose("lon", "time", "lat"),
        DATA.isel(lat=slice(None, None, -1)).chunk(lat=3),
        shifted,
        DATA.assign_coords(lat=DATA.lat.astype("f4")),
        DATA.to_dataset(),
    ):
        xr.testing.assert_allclose(model.transform(other), scores)
        grown = sp.PCA(4).partial_fit(DATA[:50]).partial_fit(other.isel(time=slice(50, None)))
        assert_within(grown, eigenvalues(DATA.values))
    xr.testing.assert_allclose(model.transform(DATA.isel(time=7)), scores.isel(time=7))
    xr.testing.assert_allclose(model.transform(DATA.expand_dims(member=2)).isel(member=1), scores)
    with pytest.raises(sp.InputError, match="lat"):
        model.transform(DATA.assign_coords(lat=DATA.lat + 1))


def test_a_group_never_seen_is_an_error_except_the_leap_day():
    with pytest.raises(sp.InputError, match="December"):
        sp.PCA(2, climatology="month").fit(DATA[DATA.time.dt.month < 12]).transform(DATA)
    days = field(366 + 3 * 365, 2, 3, freq="D")
    model = sp.PCA(2, climatology="dayofyear").fit(days.sel(time=slice("2001", None)))
    leap = days.sel(time=["2000-02-29"])
    np.testing.assert_allclose(
        model.transform(leap), model.transform(leap.assign_coords(time=pd.to_datetime(["2000-02-28"])))
    )
    with pytest.raises(sp.InputError, match="degrees of freedom"):
        sp.PCA(2, climatology="month").fit(DATA[:12])


@pytest.fixture
def gappy():
    values = DATA.values.reshape(96, -1).copy()
    values[[3, 40, 40, 77], np.flatnonzero(SEA)[[5, 5, 20, 60]]] = np.nan
    values[10] = np.nan
    return DATA.copy(data=values.reshape(DATA.shape))


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("policy", ["drop_features", "drop_samples", "mean"])
def test_gap_policies(gappy, policy, solver):
    model = sp.PCA(4, missing=policy, solver=solver, climatology="month", detrend=1).fit(
        gappy.chunk(time=30, lat=4)
    )
    values = np.delete(gappy.values.reshape(96, -1)[:, SEA], 10, axis=0)
    design, absent = np.delete(seasons_and_trend(DATA), 10, axis=0), np.isnan(values)
    if policy == "drop_features":
        values = values[:, ~absent.any(axis=0)]
    elif policy == "drop_samples":
        values, design = values[~absent.any(axis=1)], design[~absent.any(axis=1)]
    else:
        full = np.column_stack([np.ones(95), design])
        for column, lacks in zip(values.T, absent.T, strict=True):
            column[lacks] = full[lacks] @ np.linalg.lstsq(full[~lacks], column[~lacks])[0]
    assert_within(model, eigenvalues(values, design=design))
    assert model.report_.skipped_samples == 96 - len(values)
    assert model.report_.masked_features == 140 - values.shape[1]


@pytest.mark.parametrize("memory", [None, "300kB"])
def test_gappy_samples_are_scored_on_what_they_have(gappy, memory):
    model = sp.PCA(4, missing="mean").fit(DATA).set_params(memory=memory)
    scores = model.transform(gappy.chunk(lat=2)).values
    assert np.isnan(scores[10]).all()
    sample = gappy.values[40].ravel() - model.mean_
    present = ~np.isnan(sample)
    np.testing.assert_allclose(scores[40], np.linalg.lstsq(model.components_.T[present], sample[present])[0])


@pytest.mark.parametrize("solver", SOLVERS)
def test_gaps_are_counted_and_shown(gappy, solver):
    with pytest.raises(sp.InputError, match=r"4 gaps.*lat=.*time=2000-04-01.*drop_features"):
        sp.PCA(2, solver=solver).fit(gappy.chunk(time=8))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (np.where(np.eye(5, 3, 1), np.inf, 1), {}, "infinite.*column 1, row 0"),
        (np.empty((0, 3)), {}, "no samples"),
        (np.full((4, 3), np.nan), {}, "no samples"),
        (np.ones((4, 3), complex), {}, "Complex"),
        (np.ones((1, 3)), {}, "single sample"),
        (np.eye(4) * 1e200, {}, "units"),
        (DATA, {"variables": "rain"}, "rain"),
        (DATA, {"dim": "step"}, "step"),
        (DATA, {"n_components": 97}, "at most 96 modes"),
        (DATA[:, :2, :2], {"n_components": 4}, "too many"),
        (DATA, {"memory": "10kB"}, r"memory='\d+kB'"),
        (DATA, {"memory": "lots"}, "not a size"),
        (DATA, {"n_components": 1.5}, "fraction"),
        (DATA, {"solver": "best"}, "one of"),
        (DATA, {"half_life": "soon"}, "duration"),
        (np.eye(4), {"window": "30D"}, "no dates"),
    ],
)
def test_bad_input_is_named(data, options, message):
    with pytest.raises(sp.InputError, match=message):
        sp.PCA(**options).fit(data)


def test_results_are_the_kind_that_was_given():
    values = decaying(50, 6).astype("f4")
    before = values.copy()
    model = sp.PCA(2).fit(values)
    assert model.transform(values).dtype == np.float32
    lazy = model.transform(da.from_array(values, 20))
    assert isinstance(lazy, da.Array) and isinstance(model.inverse_transform(lazy), da.Array)
    np.testing.assert_allclose(lazy, model.transform(values), atol=1e-6)
    frame = pd.DataFrame(values, index=[f"r{row}" for row in range(50)], columns=list("abcdef"))
    model = sp.PCA().fit(frame)
    pd.testing.assert_frame_equal(
        model.inverse_transform(model.transform(frame[list("fedcba")])), frame, atol=1e-5
    )
    np.testing.assert_array_equal(values, before)
    assert model.transform(values[:0]).shape == (0, 6)


def test_largest_entry_is_positive_and_constant_data_has_no_variance():
    components = sp.PCA(5).fit(decaying(40, 9)).components_
    assert (components[np.arange(5), np.abs(components).argmax(axis=1)] > 0).all()
    flat = sp.PCA(2, whiten=True).fit(np.full((5, 3), 0.1))
    assert not flat.explained_variance_ratio_.any() and not flat.transform(np.ones((1, 3))).any()
