import numpy as np
import pandas as pd
import pytest
import xarray as xr
from layout.sources import field, source

from streampca.errors import InputError
from streampca.layout import group_label, sample_groups, sample_times, substitute_groups


def series(times):
    return source(xr.DataArray(np.ones((len(times), 2)), {"time": times}, ("time", "x")))


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day"])
def test_groups_agree_with_the_calendar(calendar):
    times = xr.date_range("1999-01-01", periods=800, freq="25h", calendar=calendar)
    expected = {
        "month": [time.strftime("%B") for time in times],
        "dayofyear": [f"{time.day} {time.strftime('%B')}" for time in times],
        "hour": [f"hour {time.hour}" for time in times],
        "season": xr.DataArray(times).dt.season.values.tolist(),
    }
    for climatology, labels in expected.items():
        groups, count = sample_groups(series(times), climatology)
        assert [group_label(climatology, group) for group in groups] == labels
        assert groups.max() < count


def test_the_leap_day_takes_the_day_before():
    (before, leap), _ = sample_groups(series(pd.date_range("2000-02-28", periods=2)), "dayofyear")
    assert substitute_groups("dayofyear") == {leap: before}


def test_dates_count_seconds_from_1970():
    for cftime in (False, True):
        data = series(xr.date_range("1970-01-02", periods=2, use_cftime=cftime))
        times = sample_times(data)
        assert (times.values.tolist(), times.calendar) == ([86400, 172800], "standard")
        assert group_label("dayofweek", sample_groups(data, "dayofweek")[0][0]) == "Friday"
    times = sample_times(series(xr.date_range("1971-01-01", periods=1, calendar="360_day")))
    assert (times.values.tolist(), times.calendar) == ([360 * 86400], "360_day")
    times = sample_times(series([3, 5]))
    assert (times.values.tolist(), times.calendar) == ([3, 5], "")
    assert sample_times(source(np.ones((2, 2)))) is None


def test_zoned_times_group_by_the_local_clock():
    data = series(pd.date_range("1970-01-01 09:00", periods=2, freq="h", tz="Asia/Tokyo"))
    assert sample_groups(data, "hour")[0].tolist() == [9, 10]
    assert sample_times(data).values.tolist() == [0, 3600]
    assert sample_groups(series(pd.period_range("2000-03", periods=2, freq="M")), "month")[0].tolist() == [
        2,
        3,
    ]


def test_wherever_the_time_is_kept():
    data = field().assign_coords(reference=np.datetime64("1990-07-01"))
    auxiliary = data.rename(time="counter").assign_coords(
        counter=[0, 0, 0], centred=("counter", data.time.data)
    )
    for given, months in [
        (source(data.expand_dims(member=2), ("time", "member")), [0, 0, 1, 1, 2, 2]),
        (source(auxiliary, ("counter",)), [0, 1, 2]),
        (source(data[2], ()), [2]),
    ]:
        assert sample_groups(given, "month")[0].tolist() == months


def test_refusals():
    dates = ("row", field().time.data)
    two = field().drop_vars("time").rename(time="row").assign_coords(start=dates, end=dates)
    for data, climatology, message in [
        (series([1, 2]), "month", "plain numbers"),
        (series(pd.to_datetime(["2000", None])), "month", "1 missing"),
        (source(field()), "fortnight", "unknown"),
        (source(two, ("row",)), "month", "'start' and 'end'"),
    ]:
        with pytest.raises(InputError, match=message):
            sample_groups(data, climatology)
