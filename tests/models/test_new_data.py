"""New data must mean what the fitted data meant: the same variable, zone and count of time."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from reference import decaying, field

import streampca as sp

DATA = field(24, 2, 3, land=False)
EARLY, LATE = DATA[:12], DATA[12:]


def unnamed(data):
    return xr.DataArray(data.variable, data.coords)


@pytest.mark.parametrize(
    "other, message",
    [(LATE.rename("tos"), "'tos'.*'sst'"), (LATE.assign_coords(level=850), "level=850.*level=500")],
)
def test_another_variable_is_scored_only_if_picked_and_never_added(tmp_path, other, message):
    early = EARLY.assign_coords(level=500)
    early.to_netcdf(tmp_path / "early.nc")
    other.to_netcdf(tmp_path / "other.nc")
    for model in (sp.PCA(2).fit(tmp_path / "early.nc"), sp.PCA(2).partial_fit(early)):
        for data in (tmp_path / "other.nc", other.to_dataset()):
            with pytest.raises(sp.InputError, match=f"{message}.*DataArray.*--var"):
                model.transform(data)
        assert_allclose(model.transform(other), model.transform(LATE))
        for add in (model.partial_fit, model.update):
            for data in (tmp_path / "other.nc", other):
                with pytest.raises(sp.InputError, match=message):
                    add(data)
        with pytest.raises(sp.InputError, match=message):
            sp.merge([sp.PCA(2).fit(unnamed(field(36, 2, 3, land=False)[24:])), model, sp.PCA(2).fit(other)])
        assert model.n_samples_seen_ == 12


def test_data_without_a_name_matches_any_variable(tmp_path):
    data = DATA.isel(lat=0, drop=True)
    data.to_netcdf(tmp_path / "named.nc")
    unnamed(data).to_netcdf(tmp_path / "unnamed.nc")
    np.save(tmp_path / "bare.npy", data)
    forms = [unnamed(data), data.to_pandas(), *sorted(tmp_path.iterdir())]
    scores = sp.PCA(2).fit(data.values).transform(data.values)
    for fitted in ("named.nc", "unnamed.nc", "bare.npy"):
        model = sp.PCA(2).fit(tmp_path / fitted)
        for form in (*forms, data.values.tolist()):
            assert_allclose(model.transform(form), scores)
    members = [EARLY.assign_coords(m=1), unnamed(LATE).assign_coords(m=2)]
    assert sp.PCA(2).fit(iter(members)).n_samples_seen_ == 24


@pytest.mark.parametrize("zone", ["Europe/Paris", "dateutil/Europe/Paris", "+05:30"])
def test_a_climatology_keeps_the_zone_of_its_fit(tmp_path, zone):
    index = pd.date_range("2020-03-27", periods=120, freq="h", tz=zone, name="time")
    frame = pd.DataFrame(decaying(120, 3) + index.hour.values[:, None], index, list("abc"))
    sp.PCA(climatology="hour").fit(frame).save(tmp_path / "model.nc")
    model, utc = sp.load(tmp_path / "model.nc"), frame.tz_convert("UTC")
    anomalies = frame - frame.groupby(index.hour).transform("mean")
    assert_allclose(model.transform(utc), anomalies @ model.components_.T, atol=1e-9)
    for name in ("scores.nc", "scores.csv"):
        model.transform(frame, out=tmp_path / name)
        assert_allclose(model.inverse_transform(tmp_path / name), frame)
    with pytest.raises(sp.InputError, match="tz_localize"):
        model.transform(frame.tz_localize(None))
    with pytest.raises(sp.InputError, match="zone"):
        sp.merge([model, sp.PCA(climatology="hour").fit((utc * 2).shift(30, "D"))])


def test_times_that_stay_numbers_keep_their_units(tmp_path):
    for year, data in ((2000, EARLY), (2010, LATE)):
        time = ("time", np.arange(12), {"units": f"months since {year}-01"})
        data.assign_coords(time=time).to_netcdf(tmp_path / f"{year}.nc")
    first, second = tmp_path / "2000.nc", tmp_path / "2010.nc"
    trend, plain = sp.PCA(2, detrend=1).fit(first), sp.PCA(2).fit(first)
    for refused in (
        lambda: trend.transform(second),
        lambda: trend.partial_fit(second),
        lambda: sp.merge([trend, sp.PCA(2, detrend=1).fit(second)]),
        lambda: plain.update(second),
    ):
        with pytest.raises(sp.InputError, match=r"months since 2010-01.*months since 2000-01"):
            refused()
    assert_allclose(plain.transform(second), plain.transform(LATE.values))


def test_forgetting_by_date_needs_no_dates_to_score():
    model = sp.PCA(2, half_life="300D").fit(DATA)
    assert_allclose(model.transform(DATA.values), model.transform(DATA))
    with pytest.raises(sp.InputError, match="dates"):
        sp.PCA(2, half_life="300D", detrend=1).fit(DATA).transform(DATA.values)


def test_a_model_saved_without_its_state_names_no_input(tmp_path):
    DATA.to_netcdf(tmp_path / "private.nc")
    sp.PCA(2).fit(tmp_path / "private.nc").save(tmp_path / "model.nc", state=False)
    assert b"private.nc" not in (tmp_path / "model.nc").read_bytes()
