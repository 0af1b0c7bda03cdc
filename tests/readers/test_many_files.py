import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

from streampca import InputError
from streampca.readers import read
from streampca.readers.subset import take_along


def test_ordered_by_time_and_unpacked_per_file(cube, tmp_path, values):
    early, late = cube(4), cube(3, "2001", seed=1) + 50
    late.to_netcdf(
        tmp_path / "a.nc",
        encoding={"sst": {"dtype": "i2", "scale_factor": 0.01, "add_offset": 330, "_FillValue": -9999}},
    )
    early.to_netcdf(tmp_path / "b.nc", format="NETCDF3_CLASSIC")
    (tmp_path / "notes.txt").write_text("about these files")
    whole = xr.concat([early, late], "time")
    for given in tmp_path, tmp_path / "*.nc", [tmp_path / "a.nc", tmp_path / "b.nc"]:
        source = read(given)
        assert_allclose(values(source), whole.sst, atol=0.006)
        assert_array_equal(source.labels.time, whole.time)
        assert [(p.path[-4:], p.start, p.stop) for p in source.files] == [("b.nc", 0, 4), ("a.nc", 4, 7)]
    assert source.fields[0].chunk_sizes == (1, 3, 4)
    tail = take_along(source, "time", np.arange(5, 7))
    assert [(p.path[-4:], p.start, p.stop) for p in tail.files] == [("b.nc", 0, 0), ("a.nc", 0, 2)]
    assert_array_equal(tail.labels.time, whole.time[5:])


def test_natural_order_without_time(tmp_path, values):
    for number in 10, 2, 1:
        np.save(tmp_path / f"f{number}.npy", np.full((2, 3), number))
    source = read(tmp_path)
    assert_array_equal(values(source)[::2, 0], [1, 2, 10])
    assert source.labels is None


def test_grain_follows_each_file(cube, tmp_path):
    for year in "2000", "2001":
        cube(5, year).to_netcdf(tmp_path / f"{year}.nc", encoding={"sst": {"chunksizes": (2, 3, 2)}})
    assert read(tmp_path).fields[0].chunk_sizes == ((2, 2, 1, 2, 2, 1), 3, 2)


def test_repeated_times(cube, tmp_path, values):
    whole = cube()
    whole.isel(time=slice(4)).to_netcdf(tmp_path / "a.nc")
    whole.isel(time=slice(2, None)).to_netcdf(tmp_path / "b.nc")
    source = read(tmp_path)
    assert_array_equal(values(source), whole.sst)
    assert source.notes == {"repeated_times": 2}
    assert [(part.start, part.stop) for part in source.files] == [(0, 4), (4, 6)]

    changed = whole.copy(deep=True)
    changed.sst[3] += 1
    changed.isel(time=slice(2, None)).to_netcdf(tmp_path / "b.nc")
    with pytest.raises(InputError, match=r"2000-01-04.*a\.nc and .*b\.nc.*duplicates="):
        read(tmp_path)
    assert_array_equal(values(read(tmp_path, duplicates="first")), whole.sst)
    assert_array_equal(values(read(tmp_path, duplicates="last")), changed.sst)
    assert read(tmp_path, duplicates="keep").n_samples == 8
    with pytest.raises(InputError, match="'first'"):
        read(tmp_path, duplicates="mean")


def test_a_counter_that_is_always_zero(cube, tmp_path, values):
    whole = cube(3)
    for name, step in zip("cba", range(3), strict=True):
        one = whole.isel(time=[step]).rename(time="counter")
        one = one.assign_coords(
            centre=("counter", one.counter.values), counter=("counter", [0.0], {"axis": "T"})
        )
        one.to_netcdf(tmp_path / f"{name}.nc")
    assert_array_equal(values(read(tmp_path)), whole.sst)


def test_one_step_a_file_without_its_dimension(cube, tmp_path, values):
    whole = cube(3)
    for name, step in zip("cba", range(3), strict=True):
        whole.isel(time=step).to_netcdf(tmp_path / f"{name}.nc")
    for options in {}, {"dim": "time"}, {"feature_dims": ("lat", "lon")}:
        source = read(tmp_path, **options)
        assert source.sample_dims == ("time",)
        assert_array_equal(values(source), whole.sst)
    assert read(tmp_path / "a.nc", dim="time", feature_dims=("lat", "lon")).sample_dims == ()


def test_one_member_a_file(cube, tmp_path, values):
    for seed in range(2):
        cube(seed=seed).to_netcdf(tmp_path / f"r{seed}.nc")
    source = read(tmp_path, dim=["member", "time"])
    assert source.sample_shape == (2, 6)
    assert_array_equal(values(source)[1], cube(seed=1).sst)


def test_maps_are_not_joined_along_latitude(cube, tmp_path):
    for step in range(2):
        cube().isel(time=step, drop=True).to_netcdf(tmp_path / f"{step}.nc")
    with pytest.raises(InputError, match="no time axis"):
        read(tmp_path)
    assert read(tmp_path, dim="case").sample_shape == (2,)


def test_grids_may_differ_by_rounding(cube, tmp_path):
    cube().to_netcdf(tmp_path / "a.nc")
    cube(start="2001").to_netcdf(tmp_path / "b.nc", encoding={"lat": {"dtype": "f4"}})
    assert read(tmp_path).fields[0].array.shape == (12, 3, 4)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda d: d.assign_coords(lat=d.lat + 0.01), "coordinate 'lat'"),
        (lambda d: d.isel(lat=slice(None, None, -1)), "coordinate 'lat'"),
        (lambda d: d.isel(lon=slice(3)), "grid of 'sst'"),
        (lambda d: d.assign(sst=d.sst.assign_attrs(units="degC")), "unit of 'sst'"),
        (lambda d: d.rename(sst="tos"), "no variable 'sst'"),
        (lambda d: d.convert_calendar("noleap"), "one calendar"),
    ],
)
def test_files_that_do_not_belong_together(cube, tmp_path, change, message):
    cube().to_netcdf(tmp_path / "a.nc")
    change(cube(start="2001")).to_netcdf(tmp_path / "b.nc")
    with pytest.raises(InputError, match=message) as error:
        read(tmp_path)
    assert "b.nc" in str(error.value)


def test_an_empty_file_among_the_rest_is_refused(cube, tmp_path):
    cube().to_netcdf(tmp_path / "a.nc")
    (tmp_path / "b.nc").touch()
    with pytest.raises(InputError, match=r"b\.nc"):
        read(tmp_path)
