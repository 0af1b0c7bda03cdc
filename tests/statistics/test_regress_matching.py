"""Which value of an index `regress` pairs with each sample."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import streampca as sp


def series(time, seed=0):
    return xr.DataArray(np.random.default_rng(seed).normal(size=len(time)), {"time": time})


def noise(time):
    values = np.random.default_rng(1).normal(size=(len(time), 4))
    return xr.DataArray(values, {"time": time}, ("time", "x"), "t")


def dates(start, count, freq="MS", days=0, calendar="standard"):
    return xr.date_range(start, periods=count, freq=freq, calendar=calendar) + pd.Timedelta(days, "D")


def assert_paired(maps, values, index):
    """Check that the maps are those of these rows, in this order."""
    assert maps["n_samples"] == len(index) == len(values)
    np.testing.assert_allclose(maps["correlation"], np.corrcoef(index, np.asarray(values).T)[0, 1:])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (dates("2000", 30), dates("2000", 30, days=14)),
        (dates("2000", 30, "ME"), dates("2000", 30)),
        (dates("2000", 30, days=15, calendar="360_day"), dates("2000", 30, "ME")),
        (dates("2000", 30), dates("2000", 30, "ME", calendar="360_day")),
        (dates("2000", 30), pd.date_range("2000", periods=30, freq="MS", tz="Asia/Tokyo")),
        (dates("2000", 30, days=14), pd.period_range("2000", periods=30, freq="M")),
        (dates("1999-12", 30, "QS-DEC"), dates("2000-01", 30, "3MS", 14)),
        (dates("1999-12", 30, "QS-DEC"), dates("2000-02", 30, "3ME")),
        (dates("2000", 30, "QS"), dates("2000", 30, "QE")),
        (dates("1999-12", 30, "12MS"), dates("2000-01", 30, "12MS", 14)),
        (dates("2000", 30, "YS"), dates("2000", 30, "YE")),
        (dates("2000-07", 30, "12MS", 1), dates("2000", 30, "YS")),
        (dates("2000-07", 30, "12MS", 1), np.arange(2000, 2030)),
        (dates("2000-01-01 12:00", 30, "D"), dates("2000", 30, "D")),
        (dates("2000-01-01 00:30", 30, "h"), dates("2000", 30, "h")),
        (dates("2000", 30, "10ms"), dates("2000", 30, "10ms")),
        (dates("2000", 30, "7D"), dates("2000-01-01 12:00", 30, "7D")),
        (dates("2000-02-20", 30, "D", calendar="noleap"), dates("2000-02-20", 31, "D").delete(9)),
        (1990 + np.arange(30) / 12, np.float32(1990 + np.arange(30) / 12)),
    ],
)
def test_stamps_of_the_same_step_match(ours, theirs):
    data, index = noise(ours), series(theirs)
    assert_paired(sp.regress(data[:25], index[3:][::-1]), data[3:25], index[3:25])
    assert_paired(sp.regress(data[:19], index, lag=-2), data[:19], index[2:21])


def test_a_lag_follows_the_calendar_across_gaps():
    data, index = noise(dates("2000", 120)), series(dates("1999", 132, days=14))
    winter = data["time"].dt.month.isin([12, 1, 2]).values
    for lag in (1, "1 month", "1M", np.timedelta64(1, "M")):
        assert_paired(sp.regress(data, index, lag=lag, months="DJF"), data[winter], index[11:-1][winter])
    # An index of winters has no November, and the February before is no stand-in.
    later = np.flatnonzero(data["time"].dt.month.isin([1, 2]))[1:]
    assert_paired(sp.regress(data[winter], index[12:][winter], lag=1), data[later], index[12:][later - 1])
    assert_paired(
        sp.regress(data[winter], index[12:][winter].values, lag=1), data[later], index[12:][later - 1]
    )
    assert_paired(sp.regress(data, index, lag=1, months=[1]), data[::12], index[11:-1:12])
    assert_paired(sp.regress(data, index, lag="1 year"), data, index[:120])


def test_lags_of_days_and_of_unlabelled_rows():
    data, index = noise(dates("2000", 50, "D")), series(dates("2000", 50, "D"))
    for lag in (3, "3D", pd.Timedelta(hours=72)):
        assert_paired(sp.regress(data, index, lag=lag), data[3:], index[:-3])
    assert_paired(sp.regress(data.values, index.values.tolist(), lag=-3), data[:-3], index[3:])
    assert_paired(sp.regress(data.values, index.to_series()), data, index)


def test_rows_with_no_times_match_by_label():
    table = pd.DataFrame(noise(range(8)).values, list("abcdefgh"))
    index = pd.Series(np.arange(6.0) ** 2, list("hgfedz"))
    assert_paired(sp.regress(table, index), table.loc[list("hgfed")], index[:5])


def seasons(values, first, length=3):
    """The means of so many months from the month `first`, weighted by their days, for each year from 2000."""
    time, means = values["time"].dt, []
    for year in range(2000, 2008):
        months = time.year * 12 + time.month - 1 - (year * 12 + first - 1)
        weights = time.days_in_month if len(values) < 500 else xr.ones_like(time.day)
        means.append(values.weighted(weights * ((months >= 0) & (months < length))).mean("time"))
    return np.array(means)


@pytest.mark.parametrize(("freq", "count"), [("MS", 120), ("D", 3653)])
def test_a_finer_index_is_averaged_as_the_field_is(freq, count):
    data, index = noise(dates("2000", 100)), series(dates("1999", count, freq))
    winters, options = seasons(data, 12), {"months": "DJF", "average": "season"}
    for lag, first in ((0, 12), (1, 0), ("3 months", 9), ("-1 month", 13)):
        assert_paired(sp.regress(data, index, lag=lag, **options), winters, seasons(index, first))
    assert_paired(
        sp.regress(data, index, average="year", lag="2 months"), seasons(data, 1, 12), seasons(index, -1, 12)
    )
    holed = index.where(index["time"] != np.datetime64("2001-01-01"))
    for each in (holed, holed.dropna("time")):
        assert_paired(sp.regress(data, each, **options), winters[1:], seasons(index, 12)[1:])


@pytest.mark.parametrize(
    "time",
    [dates("2000-12", 8, "12MS"), dates("2001-02", 8, "12ME"), dates("2001", 8, "YE"), np.arange(2001, 2009)],
)
def test_an_index_of_winters_may_have_any_stamp(time):
    data, index = noise(dates("2000", 100)), series(time)
    assert_paired(sp.regress(data, index, months="DJF", average="season"), seasons(data, 12), index)


def test_an_index_of_all_seasons_or_of_another():
    data, index = noise(dates("2000", 100)), series(dates("2000-03", 32, "QS-DEC"))
    winters, options = seasons(data, 12), {"months": "DJF", "average": "season"}
    assert_paired(sp.regress(data, index, **options), winters, index[3::4])
    assert_paired(sp.regress(data, index[1::4], lag="6 months", **options), winters, index[1::4])
    with pytest.raises(sp.InputError, match="no time in common"):
        sp.regress(data, index[1::4], **options)
    with pytest.raises(sp.InputError, match="cannot lead by 1"):
        sp.regress(data, index, lag="1 month", **options)


def test_hours_are_averaged_to_days():
    data, index = noise(dates("2000", 80, "6h")), series(dates("2000", 480, "h"))
    days = [each.resample(time="D").mean() for each in (data, index)]
    assert_paired(sp.regress(data, index, average="day", lag=2), days[0][2:], days[1][:-2])


def test_stamps_at_the_end_of_their_month(tmp_path):
    ends = dates("2000", 41)
    data = noise(ends[1:]).to_dataset().assign_coords(bounds=(("time", "two"), np.c_[ends[:-1], ends[1:]]))
    data["time"].attrs["bounds"] = "bounds"
    values, index = data["t"].values, series(dates("2000", 40, days=14))
    assert_paired(sp.regress(data, index), values, index)
    assert_paired(sp.regress(data, own := index.assign_coords(time=ends[1:])), values, index)
    assert_paired(sp.regress(data["t"], own), values, index)
    with pytest.raises(sp.InputError, match="middle of each step"):
        sp.regress(data, series(ends[:-1]))
    with pytest.raises(sp.InputError, match="refers to the bounds"):
        sp.regress(data["t"], index)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "parquet", "nc", "zarr"])
@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_scores_in_every_format_with_members(suffix, calendar, tmp_path):
    values = np.random.default_rng(2).normal(size=(2, 70, 4))
    coords = {"member": [7, 3], "time": dates("2000", 70, "D", calendar=calendar)}
    data = xr.DataArray(values, coords, ("member", "time", "x"))
    pca = sp.PCA(2, dim=("member", "time")).fit(data)
    pca.transform(data, out=(path := tmp_path / f"index.{suffix}"))
    maps = sp.regress(data[::-1, 5:], path, dim=("time", "member"), lag=1)
    assert maps["slope"].dims == ("mode", "x")
    assert_paired(
        maps.sel(mode=2), values[:, 5:].reshape(-1, 4), pca.transform(data).values[:, 4:-1, 1].ravel()
    )
    with pytest.raises(sp.InputError, match=r"several values|besides its samples"):
        sp.regress(data[0], path)


def test_tables_from_elsewhere(tmp_path):
    data, index = noise(dates("2000", 12, "YS")), series(range(12)).values
    for name, column in (("year", range(2000, 2012)), ("date", range(20000701, 20120701, 10000))):
        pd.DataFrame({name: column, "nao": index}).to_csv(path := tmp_path / f"{name}.csv", index=False)
        assert_paired(sp.regress(data, path), data, index)
    data, table = noise(dates("2000", 12)), pd.DataFrame({"Year": 2000, "Month": range(1, 13), "nao": index})
    for given in table, table.set_index("Year"), table.set_index(["Year", "Month"])["nao"]:
        assert_paired(sp.regress(data, given), data, index)


def test_an_area_mean_may_keep_its_axes():
    data, index = noise(time := dates("2000", 12)), series(time)
    maps = sp.regress(data, index.expand_dims(lat=[0.0], lon=[0.0]))
    assert maps["slope"].dims == ("x",)
    assert_paired(maps, data, index)


def test_a_count_of_gaps_is_no_index(tmp_path):
    data = noise(dates("2000", 12))
    pca, gappy = sp.PCA(2).fit(table := data.to_pandas()), table.mask(table == table.iloc[3, 1])
    pca.transform(gappy, out=(path := tmp_path / "index.csv"), missing="project", append=True)
    for given in (scores := pca.transform(gappy, missing="project")), path, sp.open(path):
        maps = sp.regress(data, given)
        assert maps["mode"].values.tolist() == [1, 2]
        assert_paired(maps.sel(mode=2), data, scores[2])


@pytest.mark.parametrize("timed", [True, False])
def test_members_go_by_label_if_both_have_one_and_else_by_position(timed):
    values = np.random.default_rng(2).normal(size=(3, 12, 5))
    coords = {"member": [1, 2, 3]} | ({"time": dates("2000", 12)} if timed else {})
    data = xr.DataArray(values, coords, ("member", "time", "x"))
    index, rows, dim = data[..., 4], values.reshape(-1, 5), ("member", "time")
    bare_data, bare_index = data.drop_vars("member"), index.drop_vars("member")
    for field, given in (data, index[::-1].T), (data, bare_index), (bare_data, index):
        assert_paired(sp.regress(field, given, dim=dim), rows, rows[:, 4])
    with pytest.raises(sp.InputError, match="give both the coordinate 'member'"):
        sp.regress(data, bare_index[1:], dim=dim)
    if timed:
        with pytest.raises(sp.InputError, match="give both the coordinate 'member'"):
            sp.regress(bare_data, index.to_series(), dim=dim)
        assert_paired(sp.regress(bare_data, bare_index.to_series(), dim=dim), rows, rows[:, 4])


@pytest.mark.parametrize(
    ("index", "options", "message"),
    [
        (series(dates("2000", 900, "D")), {}, "average the index"),
        (series(dates("2000", 9, "QS")), {}, "bring the data"),
        (series(dates("1900", 40)), {}, "from 1900-01-01 to 1903-04-01, has no time in common"),
        (series(dates("2000", 40).repeat(2)), {}, "several values for time=2000-01-01"),
        (series(np.arange(40) / 2), {}, "plain numbers"),
        (pd.Series(np.arange(40.0)), {}, "index has none"),
        (np.arange(39), {}, "39 values and the data 40"),
        (np.arange(40), {"lag": "30D"}, "not equally long"),
        (np.arange(40), {"lag": 1.5}, "whole number of steps"),
        (np.arange(40), {"lag": "3"}, "whole number of steps"),
    ],
)
def test_what_is_unclear_is_refused(index, options, message):
    with pytest.raises(sp.InputError, match=message):
        sp.regress(noise(dates("2000", 40)), index, **options)


def test_days_that_do_not_correspond_are_refused():
    data = noise(dates("2000", 90, "D"))
    with pytest.raises(sp.InputError, match="360-day"):
        sp.regress(data, series(dates("2000", 90, "D", calendar="360_day")))
    with pytest.raises(sp.InputError, match="not a multiple"):
        sp.regress(data, data[:, 0], lag="36h")
