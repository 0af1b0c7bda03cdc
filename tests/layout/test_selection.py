"""`sel`, `months` and `average` against xarray."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from raw_archives import BOX, in_box, means, pressure, winters, write_years
from reference import eigenvalues

import streampca as sp
from streampca.readers import read
from streampca.readers.averaged import average_field
from streampca.readers.subset import take

WINTER = {"sel": BOX, "months": "DJF", "average": "season"}


def assert_fits(model, expected):
    assert model.n_samples_seen_ == len(expected)
    assert_allclose(model.explained_variance_, eigenvalues(expected.values)[:2], rtol=1e-6)
    assert_allclose(np.nansum(model.mean_), np.nansum(expected.values.astype(float).mean(0)), rtol=1e-9)


@pytest.mark.parametrize("seed", range(25))
def test_any_subset_and_mean_of_any_chunking(seed):
    import zarr

    random = np.random.default_rng(seed)
    values = random.normal(size=random.integers(2, 12, 3))
    stored = zarr.array(values, chunks=[int(random.integers(1, size + 1)) for size in values.shape])
    wanted = [np.union1d(np.flatnonzero(random.random(size) < 0.6), [1]) for size in values.shape]
    expected, axis = values[np.ix_(*wanted)], seed % 3
    edges = np.union1d(random.integers(0, expected.shape[axis], 3), [0, expected.shape[axis]])
    weights = random.random(expected.shape[axis]) + 0.1
    parts = zip(np.split(expected, edges[1:-1], axis), np.split(weights, edges[1:-1]), strict=True)
    averaged = np.stack([np.average(part, axis, some) for part, some in parts], axis)
    for data in values, stored, xr.DataArray(values).chunk(stored.chunks[0]).data:
        source = read(data)
        dims = source.fields[0].dims
        (field,) = take(source, dict(zip(dims, wanted, strict=True))).fields
        assert_array_equal(np.asarray(field.array), expected)
        assert_allclose(np.asarray(average_field(field, dims[axis], edges, weights).array), averaged)


@pytest.mark.parametrize("door", ["files", "open", "memory", "dask", "zarr", "transposed"])
def test_every_door_gives_the_winters(door, tmp_path):
    data = given = pressure()
    if door in ("files", "open"):
        write_years(data, tmp_path / "slp")
        given = tmp_path / "slp" if door == "files" else sp.open(tmp_path / "slp")
    elif door == "zarr":
        data.chunk(time=100, lon=5).to_zarr(given := tmp_path / "slp.zarr", consolidated=False)
    elif door != "memory":
        given = data.chunk(time=50, lat=4) if door == "dask" else data.transpose("lon", "time", "lat")
    model, expected = sp.PCA(2, **WINTER), winters(in_box(data))
    scores = model.fit_transform(given)
    assert_fits(model, expected)
    assert_allclose(scores, model.transform(given), atol=1e-6)
    assert_allclose(scores.var("time", ddof=1), model.explained_variance_, rtol=1e-6)
    assert scores.time.dt.strftime("%Y-%m-%d").values.tolist() == [f"{y}-01-15" for y in range(2001, 2006)]
    assert model.report_.notes == {"incomplete_periods": 2}


@pytest.mark.parametrize("calendar", ["standard", "360_day", "noleap"])
@pytest.mark.parametrize(
    ("freq", "average", "rule"),
    [("MS", "season", "QS-DEC"), ("MS", "year", "YS"), ("D", "month", "MS"), ("6h", "day", "D")],
)
def test_steps_are_weighted_by_their_length(calendar, freq, average, rule):
    data = pressure(freq, 5 if freq == "MS" else 1, calendar)[:, :2, :3][:400]
    expected = means(data, rule) if average != "day" else data.astype(float).resample(time="D").mean()
    assert_fits(sp.PCA(2, average=average).fit(data), expected.dropna("time"))


def test_each_run_of_months_is_a_season():
    data = pressure("MS")[:, :2, :3]
    model = sp.PCA(2, months=[11, 12, 1, 2, 3, 7], average="season").fit(data)
    runs = [data[s : s + n] for y in range(6) for s, n in ((12 * y + 6, 1), (12 * y + 10, 5))][:-1]
    expected = [run.astype(float).weighted(run.time.dt.days_in_month).mean("time") for run in runs]
    assert_fits(model, xr.concat(expected, "time"))
    assert_fits(sp.PCA(2, months="ndjfm").fit(data), data[data.time.dt.month.isin([11, 12, 1, 2, 3])])


def stamped_at_the_end(data):
    ends = data.time.to_index().shift(1, "MS")
    stamped = data.assign_coords(time=("time", ends, {"bounds": "time_bnds"})).to_dataset()
    return stamped.assign(time_bnds=(("time", "nv"), np.column_stack([data.time, ends])))


def test_bounds_place_steps_that_are_stamped_at_their_end():
    data = pressure("MS")
    stamped = stamped_at_the_end(data)
    assert_fits(sp.PCA(2, **WINTER).fit(stamped), winters(in_box(data)))
    with pytest.raises(sp.InputError, match="time_bnds"):
        sp.PCA(2, **WINTER).fit(stamped.slp)


@pytest.mark.parametrize("blank", [False, True])
def test_a_period_that_lacks_a_step_is_left_out(blank):
    data = pressure()
    lacking = data.where(data.time != np.datetime64("2003-01-20"), drop=not blank)
    assert_fits(sp.PCA(2, **WINTER).fit(lacking), winters(in_box(data)).drop_sel(time="2002-12-01"))


def test_days_follow_the_clocks_of_a_table():
    index = pd.date_range(
        "2024-03-25", "2024-04-05", freq="h", tz="Europe/Paris", inclusive="left", name="time"
    )
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(len(index), 3)), index, list("abc"))
    model = sp.PCA(2, average="day").fit(table)
    assert_fits(model, table.resample("D").mean())
    assert model.transform(table).index.day.tolist() == table.resample("D").mean().index.day.tolist()


@pytest.mark.parametrize("grid", [{}, {"west": -180}, {"curvilinear": True}, "cells", "radians"], ids=str)
def test_a_box_across_greenwich_on_any_grid(grid):
    data = pressure("MS", **(grid if isinstance(grid, dict) else {"curvilinear": True}))
    if isinstance(grid, str):
        data = data.stack(cell=("j", "i"), create_index=False)
    expected = in_box(data)
    if grid == "radians":
        turned = {name: np.radians(data[name]).assign_attrs(units="radian") for name in ("lat", "lon")}
        data = data.assign_coords(turned).rename(lat="clat", lon="longitude")
    model = sp.PCA(2, sel={"lat": slice(80, 20), "lon": slice(270, 40)}).fit(data)
    assert_fits(model, expected)
    assert model.components().shape[1:] == expected.shape[1:]
    assert_allclose(
        model.transform(model.inverse_transform(model.transform(data))), model.transform(data), atol=0.1
    )


@pytest.mark.parametrize("curvilinear", [False, True])
def test_a_model_scores_a_larger_grid(curvilinear):
    data = pressure("MS", curvilinear=curvilinear)
    part = data[:, 1:5, 2:9]
    model = sp.PCA(2).fit(part)
    larger = pressure("MS", west=-180, curvilinear=True) if curvilinear else pressure("MS", west=-180)
    assert_allclose(model.transform(data), model.transform(part))
    assert curvilinear or np.allclose(model.transform(larger), model.transform(part), atol=0.01)
    with pytest.raises(sp.InputError, match="length"):
        model.transform(data[:, 2:])
    with pytest.raises(sp.InputError, match="length"):  # adding it would lose its other cells
        model.partial_fit(data)


def test_a_level_a_mask_and_a_range_of_time(tmp_path):
    data = pressure("MS")
    levels = xr.concat([data * 2, data], pd.Index([850.0, 500.0], name="plev")).transpose("time", ...)
    levels.to_netcdf(path := tmp_path / "z.nc")
    sel = {"level": 500, "lat": data.lat > 0, "lon": data.lon.values < 100, "time": slice(2001, "2003-06")}
    model = sp.PCA(2, sel=sel)
    scores = model.fit_transform(path)
    assert_fits(model, data.sel(time=slice("2001", "2003-06"))[:, :5, :4])
    assert (scores.dims, len(scores)) == (("time", "mode"), len(data))
    model.save(tmp_path / "model.nc")
    loaded = sp.load(tmp_path / "model.nc")
    for same in path, levels, levels.sel(plev=500), data[:, ::-1]:
        assert_allclose(loaded.transform(same), scores, atol=0.01)
    assert loaded.update(path).report_.added_samples == 0
    with pytest.raises(sp.InputError, match="500"):
        loaded.transform(levels.sel(plev=850))
    with pytest.raises(sp.InputError, match="`sel` was changed"):
        loaded.set_params(sel={"level": 850}).update(path)


def test_only_the_chunks_that_are_needed_are_read(tmp_path):
    data = pressure("MS")
    data.chunk(time=1, lon=2).to_zarr(path := tmp_path / "slp.zarr", consolidated=False)
    for chunk in path.glob("slp/c/*/0/*"):
        if int(chunk.parts[-3]) % 12 not in (11, 0, 1) or chunk.name in "123":
            chunk.write_bytes(b"damaged")
    assert_fits(sp.PCA(2, **WINTER).fit(path), winters(in_box(data)))


@pytest.mark.parametrize("model", [sp.SparsePCA, sp.KernelPCA, sp.ProbabilisticPCA, sp.RobustPCA])
def test_the_other_models_select_too(model):
    data = pressure("MS")
    options = {sp.RobustPCA: {}, sp.SparsePCA: {"n_components": 2, "n_nonzero": 4}}.get(
        model, {"n_components": 2}
    )
    plain = in_box(data)[data.time.dt.month.isin([12, 1, 2])]
    expected = model(**options).fit_transform(plain)
    assert_allclose(model(sel=BOX, months="DJF", **options).fit_transform(data), expected, atol=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sel": {"depth": 5}}, "coordinates are 'time', 'lat', 'lon'"),
        ({"sel": {"lat": 12}}, "values from -75 to 85"),
        ({"sel": {"lat": slice(86, 90)}}, "finds no lat of 86 to 90"),
        ({"sel": {"lat": slice("a", "b")}}, "ends of that kind"),
        ({"sel": {"lat": [True, False]}}, "length 2"),
        ({"sel": {"time": slice("1950", "1960")}}, "values from 2000-01-01"),
        ({"sel": {"time": slice("2001-13", None)}}, "not a date"),
        ({"sel": "lat"}, "give a dict"),
        ({"months": "J"}, "which months"),
        ({"months": [0, 1]}, "which months"),
        ({"average": "week"}, "one of 'day'"),
        ({"average": "day"}, "too long"),
        ({"average": "year", "sel": {"time": slice("2001-03", "2002-02")}}, "no period that is complete"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(sp.InputError, match=message):
        sp.PCA(1, **options).fit(pressure("MS", 3))


def test_times_that_cannot_be_averaged_are_refused():
    data = pressure("6h", 1)[:, :1, :2]
    mixed = xr.concat([data[: 4 * 300 : 4], data[4 * 300 : 4 * 310]], "time")
    for given, message in (data[::-1], "ascending"), (mixed, "unusually close"), (data.values, "needs dates"):
        with pytest.raises(sp.InputError, match=message):
            sp.PCA(1, average="month").fit(given)


@pytest.mark.parametrize("dtype", ["u2", "i4", "f4"])
@pytest.mark.parametrize("step", [1, -1])
def test_ranges_go_by_value_whatever_the_type_and_order(dtype, step):
    data = pressure("MS", 1)[:, :4, ::step]
    data = data.assign_coords(lat=data.lat.astype(dtype), lon=data.lon.astype(dtype))
    modes = sp.PCA(1, sel={"lat": slice(-10, 50), "lon": slice(160, -120)}).fit(data).components()
    assert (modes.lat.values.tolist(), sorted(modes.lon.values)) == ([45, 25], [180, 210, 240])


def test_a_mask_of_any_coordinate_marks_its_own_cells():
    data = pressure("MS", 1)[:, 0, :6].drop_vars("lat").rename(lon="station")
    data = data.assign_coords(station=[1, 2, 3, 4, 5, 6], height=("station", [6, 5, 4, 3, 2, 1]))
    model = sp.PCA(1, sel={"height": data.height > 4}).fit(data[:, ::-1])
    assert sorted(model.components().station.values) == [1, 2]
    with pytest.raises(sp.InputError, match="along 'station' twice"):
        sp.PCA(1, sel={"height": data.height > 4, "station": [1, 3]}).fit(data)


def test_selecting_times_that_have_bounds():
    data = pressure("MS", 3)
    stamped = stamped_at_the_end(data)
    assert_fits(sp.PCA(2, sel={"time": slice(None, "2001")}).fit(stamped), data[:24])
    for given in stamped, stamped.slp:
        assert_fits(sp.PCA(2, sel={"time": stamped.time.dt.year == 2001}).fit(given), data[11:23])
    with pytest.raises(sp.InputError, match="`sel` cannot place"):
        sp.PCA(2, sel={"time": slice(None, "2001")}).fit(stamped.slp)


def test_an_end_with_a_time_zone_is_that_instant():
    index = pd.date_range("2024", periods=48, freq="h", tz="Europe/Paris", name="time")
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(48, 3)), index)
    span = slice(pd.Timestamp("2024-01-01T12:00Z"), None)
    assert_fits(sp.PCA(2, sel={"time": span}).fit(table), table.loc[span])


def test_winters_from_the_first_year_of_a_calendar():
    data = pressure("MS", 5, "julian", start="2001")[:, :2, :3]
    early = data.assign_coords(time=xr.date_range("0001", periods=60, freq="MS", calendar="julian"))
    assert_fits(sp.PCA(2, months="DJF", average="season").fit(early), winters(data))


def test_one_day_is_not_taken_for_a_month():
    model = sp.PCA(1, average="month").fit(pressure("MS", 1))
    with pytest.raises(sp.InputError, match="single step"):
        model.transform(pressure("D", 1)[40:41])
