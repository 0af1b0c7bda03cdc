import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from layout.sources import along, curvilinear, field, matrix, source

from streampca.errors import InputError
from streampca.layout import Layout


def assert_aligns(fitted, new):
    """`new` holds the values of `fitted`, arranged otherwise."""
    fitted, new = source(fitted), source(new)
    layout = Layout.of(fitted)
    order = layout.match(new)
    np.testing.assert_array_equal(matrix(fitted)[:, slice(None) if order is None else order], matrix(new))
    np.testing.assert_array_equal(layout.match_layout(Layout.of(new)), order)


def westward(data, name="lon"):
    return data.assign_coords({name: (data[name] + 180) % 360 - 180})


@given(
    st.permutations(range(4)),
    st.permutations(range(4)),
    st.permutations(field().dims),
    st.booleans(),
    st.booleans(),
)
def test_any_rearrangement_of_a_grid(rows, columns, dims, single, west):
    new = field().isel(lat=rows, lon=columns).transpose(*dims)
    if single:
        new = new.assign_coords(lat=new.lat.astype("f4"), lon=new.lon.astype("f4"))
    assert_aligns(field(), (westward(new) if west else new).rename("other"))


def test_the_same_grid_needs_no_reordering():
    for data in (field(), curvilinear(), np.ones((3, 4)), field(lon=(0, 120, 240, 360)), along(["a", "a"])):
        assert Layout.of(source(data)).match(source(data.copy())) is None


def test_whole_number_longitudes_wrap():
    data = field(lon=(0, 90, 180, 270))
    assert_aligns(data, westward(data).sortby("lon"))


def test_variables_on_their_own_grids():
    data = xr.merge([field(), field("u", lat=(1, 2), seed=1).rename(lat="lat_u")])
    assert_aligns(data, data[["u", "sst"]])
    assert_aligns(data, data[["u", "sst"]].isel(lat=slice(None, None, -1)))
    with pytest.raises(InputError, match="variables"):
        Layout.of(source(data)).match(source(data.rename(u="v")))


def test_text_dates_and_multiindex():
    for labels in (["Montréal", "b", "a"], xr.date_range("2000", periods=3, calendar="360_day")):
        assert_aligns(along(labels), along(labels)[:, [2, 0, 1]])
    stacked = field().stack(cell=("lat", "lon"))
    assert_aligns(stacked, stacked[:, ::-1])
    other = westward(field()).assign_coords(lat=field().lat.astype("f4")).stack(cell=("lon", "lat"))
    assert_aligns(stacked, other)


def test_columns_of_a_table():
    frame = pd.DataFrame(np.arange(9.0).reshape(3, 3), columns=[3, 1, 2])
    assert_aligns(frame, frame[[1, 2, 3]])
    assert_aligns(frame.rename(columns=str), frame[[1, 2, 3]])
    layout = Layout.of(source(frame.set_axis(["a", "b", "c"], axis=1)))
    assert layout.feature_names().tolist() == ["a", "b", "c"]
    assert layout.describe(1) == "column 'b'"
    with pytest.raises(InputError, match="b is missing"):
        layout.match(source(pd.DataFrame({"a": [1.0], "c": [1.0]})))
    with pytest.raises(InputError, match="a more than once"):
        layout.match(source(frame.set_axis(["a", "a", "c"], axis=1)))


def test_curvilinear_coordinates_must_agree():
    data = curvilinear()
    assert_aligns(data, westward(data, "nav_lon").transpose("x", "time", "y"))
    with pytest.raises(InputError, match="nav_lat"):
        Layout.of(source(data)).match(source(data[:, ::-1]))


def test_positions_repeated_for_every_sample_count():
    data = curvilinear()
    data = data.assign_coords(nav_lat=data.nav_lat.expand_dims(time=data.time)).drop_vars("nav_lon")
    with pytest.raises(InputError, match="nav_lat"):
        Layout.of(source(data)).match(source(data[:, ::-1]))


def test_a_level_of_length_one_may_be_a_scalar():
    data = field().expand_dims(level=[500], axis=1)
    assert_aligns(data, data.squeeze("level"))
    with pytest.raises(InputError, match="level=850"):
        Layout.of(source(data)).match(source(field().assign_coords(level=850)))


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (field(lat=(-30, -10, 10, 30)), "lat=-30 is not in the model"),
        (field(lon=(0, 90.1, 180)), "'lon' has length 3"),
        (field().drop_vars("lat"), "lacks the model's coordinate 'lat'"),
        (field().rename(lat="y"), "dimensions"),
        (field().assign_attrs(units="degC"), "units 'degC'"),
        (np.ones((2, 3)), "X has 3 features, but PCA is expecting 16 features as input"),
        (np.ones((2, 2, 8)), r"shape \(2, 8\)"),
    ],
)
def test_refusals(new, message):
    with pytest.raises(InputError, match=message):
        Layout.of(source(field())).match(source(new))


def test_a_fine_grid_far_from_the_origin_is_not_confused_with_its_neighbour():
    northing = 5e6 + np.arange(4.0)
    with pytest.raises(InputError, match="y="):
        Layout.of(source(along(northing, "y"))).match(source(along(northing + 0.2, "y")))


def test_bare_arrays_match_by_shape():
    layout = Layout.of(source(field()))
    assert layout.match(source(np.ones((2, 16)))) is None
    assert layout.match(source(np.ones((2, 4, 4)))) is None
    assert layout.describe(6) == "sst at lat=-10.1, lon=180"
