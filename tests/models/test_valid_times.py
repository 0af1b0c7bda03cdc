"""A sample's time is the one that it is valid for, however that is spelled and the data is opened."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from reference import eigenvalues
from released_cases import FOLDER

import streampca as sp

N = 48
EDGES = pd.date_range("2000-01-01", periods=N + 1, freq="MS")
MIDDLES = EDGES[:-1] + (EDGES[1:] - EDGES[:-1]) / 2
NOISE = np.random.default_rng(0).normal(size=(N, 4))
VALUES = 10 * np.cos(np.arange(N) * np.pi / 6)[:, None] + 0.5 * np.arange(N)[:, None] + 0.1 * NOISE
BOTH = {"climatology": "month", "detrend": 1}
DOORS = {
    "path": lambda path: path,
    "open": sp.open,
    "picked": lambda path: sp.open(path)["v"],
    "dataset": xr.load_dataset,
    "chunked": lambda path: xr.load_dataset(path).chunk(),
    "coordinates": lambda path: xr.load_dataset(path, decode_coords="all"),
    "undecoded": lambda path: xr.load_dataset(path, decode_times=False),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def days(dates):
    return np.asarray((dates - EDGES[0]) / pd.Timedelta(days=1))


def truth(dates, values=VALUES, trend=True):
    return eigenvalues(values, design=np.c_[np.eye(12)[dates.month - 1], days(dates) * trend])[:4]


def series(dim="time", **coords):
    return xr.Dataset({"v": ((dim, "x"), VALUES)}, coords)


def bounded(stamps, name="time_bnds"):
    data = series(time=("time", stamps, {"bounds": name}))
    data[name] = ("time", "nb"), np.c_[EDGES[:-1], EDGES[1:]]
    data.time.encoding = {"units": "days since 2000-01-01", "dtype": "f8"}
    return data


def saved(data, path="a.nc"):
    data.to_netcdf(path)
    return path


LEAD = pd.Timedelta(days=40)
TENTHS = EDGES[:-1] + pd.Timedelta(days=9)
SPELLINGS = {
    "ends": (bounded(EDGES[1:]), MIDDLES),
    "starts": (bounded(EDGES[:-1]), MIDDLES),
    "digits": (series("date", date=TENTHS.strftime("%Y%m%d").astype(int)), TENTHS),
    "months in digits": (series(time=TENTHS.strftime("%Y%m").astype(int)), EDGES[:-1]),
    "minutes in digits": (
        series(time=TENTHS.strftime("%Y%m%d0130").astype(int)),
        TENTHS + pd.Timedelta("90min"),
    ),
    "seconds in digits": (
        series(time=("time", TENTHS.strftime("%Y%m%d000030").astype(int), {"units": "YYYYMMDDhhmmss"})),
        TENTHS + pd.Timedelta("30s"),
    ),
    "noon in digits": (
        series(time=TENTHS.strftime("%Y%m%d").astype(int) + 0.5),
        TENTHS + pd.Timedelta("12h"),
    ),
    "cdo": (
        series(time=("time", TENTHS.strftime("%Y%m%d").astype(int) + 0.5, {"units": "day as %Y%m%d.%f"})),
        TENTHS + pd.Timedelta(hours=12),
    ),
    "wrf": (series("Time").assign(Times=("Time", np.array(TENTHS.strftime("%F_%T"), "S"))), TENTHS),
    "lead": (series(time=TENTHS - LEAD, step=LEAD), TENTHS),
    "cf lead": (
        series(
            "run",
            run=("run", TENTHS - LEAD, {"standard_name": "forecast_reference_time"}),
            ahead=((), 960, {"standard_name": "forecast_period", "units": "hours"}),
        ),
        TENTHS,
    ),
    "one start": (series("step", reftime=EDGES[0], step=("step", days(TENTHS), {"units": "days"})), TENTHS),
    "valid beside start": (series(time=TENTHS - LEAD, step=LEAD, valid_time=("time", TENTHS)), TENTHS),
}


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_door_gives_the_valid_time(spelling, door):
    data, dates = SPELLINGS[spelling]
    given = DOORS[door](saved(data))
    pca = sp.PCA(4, **BOTH).fit(given)
    assert_allclose(pca.explained_variance_, truth(dates), 1e-6)
    assert_allclose(pca.transform(series(time=dates)), pca.transform(given), atol=1e-8)
    weights = 0.5 ** ((days(dates)[-1] - days(dates)) / 300)
    recent = sp.PCA(2, half_life="300D").fit(given)
    assert_allclose(recent.explained_variance_, eigenvalues(VALUES, weights=weights)[:2], 1e-6)


@pytest.mark.parametrize("out", [None, "s.nc", "s.zarr", "s.csv", "s.parquet"])
@pytest.mark.parametrize("door", ["path", "undecoded"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_scores_restore_the_climatology_and_trend(spelling, door, out):
    given = DOORS[door](saved(SPELLINGS[spelling][0]))
    pca = sp.PCA(4, **BOTH).fit(given)
    scores = pca.transform(given, out=out)
    rebuilt = pca.inverse_transform(out or scores)
    assert_allclose(rebuilt["v"] if isinstance(rebuilt, xr.Dataset) else rebuilt, VALUES, atol=1e-8)
    assert_allclose(pca.transform(rebuilt), pca.transform(given), atol=1e-7)


def test_labels_keep_their_values_and_gain_a_valid_time_only_where_needed():
    ends, starts = saved(bounded(EDGES[1:]), "ends.nc"), saved(bounded(EDGES[:-1]), "starts.nc")
    scores = sp.PCA(2, climatology="month").fit_transform(ends)
    assert_array_equal(scores.time, EDGES[1:])
    assert_array_equal(scores.valid_time, MIDDLES)
    assert set(sp.PCA(2).fit_transform(ends).coords) == {"time", "mode"}
    assert set(sp.PCA(2, climatology="month").fit_transform(starts).coords) == {"time", "mode"}
    assert_array_equal(sp.PCA(2, **BOTH).fit_transform(DOORS["undecoded"](ends)).time, days(EDGES[1:]))


@pytest.mark.parametrize("calendar", ["360", "360_day", "standard", "noleap"])
@pytest.mark.parametrize("options", [{"climatology": "month"}, {"detrend": 1}, BOTH])
def test_months_since(calendar, options):
    attrs = {"units": "months since 1999-12-01", "calendar": calendar, "bounds": "edges"}
    data = series("T", T=("T", np.arange(N) + 2.0, attrs))
    path = saved(data.assign(edges=(("T", "nb"), np.arange(N)[:, None] + [1.0, 2.0])))
    pca = sp.PCA(4, **options).fit(path)
    assert_allclose(pca.transform(DOORS["undecoded"](path)), pca.transform(path), atol=1e-8)
    pca.transform(path, out="s.csv")
    assert_allclose(pca.inverse_transform("s.csv"), VALUES, atol=1e-8)
    if "detrend" not in options:
        assert_allclose(pca.transform(series(time=MIDDLES)), pca.transform(path), atol=1e-8)
    elif "climatology" not in options:
        assert_allclose(pca.explained_variance_, eigenvalues(VALUES, design=np.arange(N))[:4], 1e-6)


def test_digits_in_another_calendar():
    digits = 20000030 + np.arange(N) // 12 * 10000 + (np.arange(N) % 12 + 1) * 100
    with pytest.raises(sp.InputError, match=r"20000230.*'calendar' attribute"):
        sp.PCA(2, detrend=1).fit(series(time=digits))
    pca = sp.PCA(2, detrend=1).fit(series(time=("time", digits, {"calendar": "360_day"})))
    assert_allclose(pca.explained_variance_, eigenvalues(VALUES, design=np.arange(N))[:2], 1e-6)


def test_a_counter_does_not_turn_into_dates():
    data, pca = series(time=199965 + np.arange(N)), sp.PCA(2, detrend=1)
    for batch in range(0, N, 12):
        pca.partial_fit(data.isel(time=slice(batch, batch + 12)))
    assert_allclose(pca.explained_variance_, eigenvalues(VALUES, design=np.arange(N))[:2], 1e-6)


def test_each_start_with_each_lead():
    starts, leads = EDGES[:12], pd.to_timedelta([0, 20, 45, 70], "D")
    data = xr.DataArray(VALUES.reshape(12, 4, 4), {"time": starts, "step": leads}, ("time", "step", "x"), "v")
    wanted = truth(pd.DatetimeIndex(np.add.outer(starts.values, leads.values).ravel()))
    for month in range(12):
        one = data.isel(time=month)
        one.to_netcdf(f"start{12 - month}.nc")
        one.assign_coords(valid_time=one.time + one.step).to_netcdf(f"valid{month}.nc")
        for lead in range(4):
            one.isel(step=lead).to_netcdf(f"step{lead}-{month}.nc")
    both = ["time", "step"]
    for given, dim in [(data, both), ("start*.nc", both), ("valid*.nc", both), ("step*.nc", None)]:
        pca = sp.PCA(4, dim=dim, **BOTH).fit(sp.open(given, dim=dim, duplicates="keep"))
        assert_allclose(pca.explained_variance_, wanted, 1e-6)


def test_a_dataarray_that_lost_bounds_which_matter():
    data = xr.load_dataset(saved(bounded(EDGES[1:])))
    pca = sp.PCA(4, climatology="month").fit(data)
    for refused in (lambda: pca.transform(data.v), lambda: sp.PCA(2, detrend=1).fit(data.v)):
        with pytest.raises(sp.InputError, match=r"'time_bnds', which this data lacks"):
            refused()
    middles = data.v.assign_coords(time=data.time_bnds.mean("nb"))
    assert_allclose(pca.transform(middles), pca.transform(data), atol=1e-8)
    for own in data.v.copy(), DOORS["coordinates"]("a.nc").v:
        with pytest.raises(sp.InputError, match=r"data\['time'\]\.(\w+)\.pop\('bounds'\)") as error:
            sp.PCA(4, **BOTH).fit(own)
        exec(str(error.value).rpartition(": ")[2], {"data": own})
        assert_allclose(sp.PCA(4, **BOTH).fit(own).explained_variance_, truth(EDGES[1:]), 1e-6)
    daily = data.v.assign_coords(time=("time", pd.date_range("2000", periods=N), data.time.attrs))
    with pytest.raises(sp.InputError, match="lacks"):
        sp.PCA(2, climatology="month").fit(daily)
    sp.PCA(2, detrend=1).fit(daily)


def test_a_dataarray_that_lost_bounds_which_do_not_matter():
    ends, middles = bounded(EDGES[1:]), bounded(MIDDLES)
    assert_allclose(sp.PCA(4, **BOTH).fit(middles.v).explained_variance_, truth(MIDDLES), 1e-6)
    assert sp.PCA(2).fit(ends).transform(ends.v).shape == (N, 2)
    # Every month moves to the next, so the fit is the same. It says nothing of which month is which.
    pca = sp.PCA(4, climatology="month").fit(ends.v)
    assert_allclose(pca.explained_variance_, truth(MIDDLES, trend=False), 1e-6)
    assert_allclose(pca.inverse_transform(pca.transform(ends.v[5:6])), VALUES[5:6], atol=1e-8)
    for other in ends, middles, middles.v:
        with pytest.raises(sp.InputError, match="had lost their bounds"):
            pca.transform(other)


def test_bounds_that_do_not_hold_their_stamps_are_passed_over():
    later = EDGES[:-1] + pd.Timedelta(days=100)
    assert_allclose(sp.PCA(4, **BOTH).fit(bounded(later)).explained_variance_, truth(later), 1e-6)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    "other",
    [
        bounded(EDGES[:-1], "time_bounds"),
        series(time=MIDDLES),
        series("valid_time", valid_time=MIDDLES),
        bounded(MIDDLES).rename(time="valid_time"),
    ],
)
def test_files_are_ordered_and_compared_by_valid_time(other, reverse):
    dim = other.v.dims[0]
    paths = [
        saved(bounded(EDGES[1:]).isel(time=slice(30))),
        saved(other.isel({dim: slice(28, None)}), "b.nc"),
    ]
    paths = paths[:: -1 if reverse else 1]
    assert_array_equal(sp.open(paths).v, VALUES)
    assert_allclose(sp.PCA(4, **BOTH).fit(paths).explained_variance_, truth(MIDDLES), 1e-6)


def test_a_start_is_not_joined_to_a_valid_time():
    paths = [saved(series("valid_time", valid_time=MIDDLES)), saved(SPELLINGS["lead"][0], "b.nc")]
    for order in paths, paths[::-1]:
        with pytest.raises(sp.InputError, match="same names"):
            sp.open(order)


def test_real_wrf_output(shared):
    whole = xr.load_dataset(shared / "wrf_cropped.nc")[["T2", "Times"]]
    paths = [saved(whole.isel(Time=slice(2, 4))), saved(whole.isel(Time=slice(3)), "b.nc")]
    steps = [saved(whole.isel(Time=[step]), f"{step}.nc") for step in (2, 0, 3, 1)]
    dates = pd.to_datetime(whole.Times.values.astype(str), format="%Y-%m-%d_%H:%M:%S")
    wanted = eigenvalues(whole.T2.values, design=days(dates) - days(dates)[0])[:2]
    for given in paths, steps, whole, shared / "wrf_cropped.nc":
        pca = sp.PCA(2, variables="T2", detrend=1).fit(given)
        assert_allclose(pca.explained_variance_, wanted, 1e-6)
        assert_array_equal(sp.PCA(1, variables="T2").fit_transform(given).valid_time, dates)
        assert pca.update(whole).n_samples_seen_ == 4


@pytest.mark.parametrize("first", [EDGES[1:], MIDDLES])
def test_update_knows_samples_through_any_door_and_stamp(first):
    pca = sp.PCA(2).fit(saved(bounded(first).isel(time=slice(30))))
    assert pca.update(bounded(first).v[:40]).n_samples_seen_ == 40
    for stamps in EDGES[1:], EDGES[:-1], MIDDLES:
        assert pca.update(bounded(stamps)).n_samples_seen_ == N
    assert_allclose(pca.explained_variance_, eigenvalues(VALUES)[:2], 1e-6)


def as_released(pca):
    """The model, with the clock that one of release 0.1.0 is given on loading."""
    released = sp.load(FOLDER / "v1-covariance.nc")._fitted.inputs.time_settings
    kept = ("climatology", "purpose", "calendar", "zone", "units")
    inputs = pca._fitted.inputs
    clock = replace(released, **{name: getattr(inputs.time_settings, name) for name in kept})
    pca._state.result = replace(pca._fitted, inputs=replace(inputs, time_settings=clock, trend_samples=None))
    pca.save("model.nc")
    return sp.load("model.nc")


@pytest.mark.parametrize("spelling", ["ends", "lead"])
def test_a_released_model_keeps_its_reading_of_times(spelling):
    data = SPELLINGS[spelling][0]
    stamps = series(time=data.time.values)
    fitted = sp.PCA(4, **BOTH).fit(stamps.isel(time=slice(30)))
    pca = as_released(fitted)
    assert_allclose(pca.transform(saved(data)), fitted.transform(stamps), atol=1e-10)
    with pytest.raises(sp.InputError, match="as it stands"):
        sp.merge([pca, sp.PCA(4, **BOTH).fit(data.isel(time=slice(30, None)))])
    assert_allclose(pca.update("a.nc").explained_variance_, truth(data.indexes["time"]), 1e-6)
    assert pca.n_samples_seen_ == N


UNDATED = {
    "array": lambda values: values,
    "frame": pd.DataFrame,
    "dask": lambda values: xr.DataArray(values).chunk(dim_0=7).data,
    "path": lambda values: saved(
        xr.Dataset({"v": (("n", "x"), values)}), f"{values.sum()}-{values[0, 0]}.nc"
    ),
}


@pytest.mark.parametrize("kind", UNDATED)
def test_a_trend_without_times_places_only_the_fitted_samples(kind):
    make, pca = UNDATED[kind], sp.PCA(4, detrend=1)
    data = make(VALUES[:24])
    scores = pca.fit_transform(data, sample_weight=np.arange(24) + 1.0)
    pca.save("model.nc")
    pca = sp.load("model.nc")
    assert_allclose(pca.transform(data), scores)
    assert_allclose(pca.inverse_transform(scores), VALUES[:24])
    for other in VALUES[24:], VALUES[5:24], VALUES[23::-1], VALUES:
        for call in pca.transform, pca.monitor:
            with pytest.raises(sp.InputError, match="cannot place"):
                call(make(other))
    with pytest.raises(sp.InputError, match="cannot place"):
        pca.inverse_transform(scores[5:])
    if kind != "dask":
        assert_allclose(pca.transform(VALUES[:24].astype("f4")), scores, atol=1e-4)


def test_a_trend_without_times_follows_a_stream():
    pca, frame = sp.PCA(4, detrend=1), pd.DataFrame(VALUES, columns=list("abcd"))
    for start in range(0, N, 4):
        pca.partial_fit(frame[start : start + 4])
    wanted = sp.PCA(4, detrend=1).fit_transform(frame)
    assert_allclose(pca.transform(frame[list("dacb")]), wanted, atol=1e-8)
    with pytest.raises(sp.InputError, match="index is named 'time'"):
        pca.transform(frame[24:])
    for timed in frame.rename_axis("time"), xr.DataArray(VALUES, {"time": np.arange(N)}, ("time", "feature")):
        assert_allclose(sp.PCA(4, detrend=1).fit(timed).transform(timed[24:]), wanted[24:], atol=1e-8)


@pytest.mark.parametrize(
    "times, message",
    [
        (np.append(np.arange(N - 1), np.inf), "1 missing"),
        (np.array([*EDGES[: N - 1].as_unit("ns"), "soon"], object), "mixed with other values"),
        (np.array([*xr.date_range("2000", periods=N - 1, calendar="noleap"), EDGES[0]], object), "calendars"),
    ],
)
def test_times_that_cannot_be_read_matter_only_to_options_that_use_them(times, message):
    sp.PCA(2).fit(series(time=times))
    with pytest.raises(sp.InputError, match=message):
        sp.PCA(2, detrend=1).fit(series(time=times))


def test_digits_of_another_century():
    pca = sp.PCA(2, **BOTH).fit(series(time=TENTHS.strftime("%Y%m%d").astype(int) + 400 * 10_000))
    assert_allclose(pca.explained_variance_, truth(TENTHS)[:2], 1e-6)


def test_calendar_months():
    data = series(time=("time", np.arange(N), {"units": "calendar_months since 2000-01-01"}))
    assert_allclose(sp.PCA(2, **BOTH).fit(data).explained_variance_, truth(EDGES[:-1])[:2], 1e-6)


def test_bounds_that_end_on_the_day_before_their_stamp():
    data, pca = bounded(EDGES[1:]), sp.PCA(2, climatology="month").fit(series(time=MIDDLES))
    data["time_bnds"] = data.time_bnds - np.array([0, 1], "m8[D]")
    assert_allclose(pca.transform(data), pca.transform(series(time=MIDDLES)), atol=1e-9)


def test_digits_across_the_gregorian_reform():
    digits = TENTHS.strftime("%Y%m01").astype(int) - 420 * 10_000
    pca = sp.PCA(2, climatology="month").fit(series(time=digits))
    assert_allclose(pca.explained_variance_, truth(TENTHS, trend=False)[:2], 1e-6)
