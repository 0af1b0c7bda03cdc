import numpy as np
import pandas as pd
import pytest
import xarray as xr
from layout.sources import along, curvilinear, field, source

from streampca.errors import InputError
from streampca.layout import feature_weights, sample_weights


def with_area():
    area = (("y", "x"), np.arange(1.0, 17).reshape(4, 4), {"standard_name": "cell_area"})
    return curvilinear().assign_coords(areacello=area)


def test_coslat_on_every_kind_of_grid():
    regular = field(lat=(0, 60), lon=(1, 2, 3)).transpose("lon", "time", "lat")
    np.testing.assert_allclose(feature_weights("coslat", source(regular)) ** 2, [1, 0.5] * 3)
    cells = along([0, 1], clat=("station", [0, np.pi / 3], {"units": "radian"}))
    np.testing.assert_allclose(feature_weights("coslat", source(cells)) ** 2, [1, 0.5])
    expected = np.cos(np.deg2rad(np.arange(16) * 5.1))
    np.testing.assert_allclose(feature_weights("coslat", source(curvilinear())) ** 2, expected)
    assert (feature_weights("coslat", source(field(lat=np.float32([-90, 90])))) >= 0).all()


def test_area_is_the_root_of_the_cell_measure():
    data = with_area()
    for spec in ("area", np.sqrt(data.areacello)):
        np.testing.assert_allclose(feature_weights(spec, source(data)) ** 2, np.arange(1, 17))
    for spec, where in [
        (data.areacello, data),
        (data.areacello.values, data),
        (data.areacello, curvilinear()),
    ]:
        with pytest.raises(InputError, match="weights='area'"):
            feature_weights(spec, source(where))


def test_labelled_weights_are_aligned_and_may_cover_more():
    weights = xr.DataArray([4, 3, 9, 2, np.nan], {"lat": np.float32([30.1, 10.1, 0, -10.1, -30.1])})
    np.testing.assert_array_equal(feature_weights(weights, source(field())), np.repeat([np.nan, 2, 3, 4], 4))
    table = source(pd.DataFrame({"a": [1.0], "b": [1.0]}))
    for spec in ({"b": 2, "a": 3}, pd.Series({"b": 2, "a": 3})):
        assert feature_weights(spec, table).tolist() == [3, 2]


def test_weights_for_each_variable():
    data = source(xr.merge([field(lat=(60,)), field("u", lat=(60,))]))
    np.testing.assert_allclose(feature_weights({"u": 2, "sst": "coslat"}, data) ** 2, [0.5] * 4 + [4] * 4)
    assert feature_weights(xr.Dataset({"u": 2, "sst": 3}), data).tolist() == [3] * 4 + [2] * 4
    with pytest.raises(InputError, match="no entry for 'sst'"):
        feature_weights({"u": 1}, data)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("cos", "unknown"),
        ("area", "cell measure"),
        (np.ones(4), "every axis"),
        (-np.ones(16), "not negative"),
        (np.full((4, 1), np.inf), "finite"),
        (np.zeros(16), "above zero"),
        (["a"] * 16, "real numbers"),
        (field(), "'time'"),
        (xr.DataArray([1, 1], {"lat": [-30.1, -10.1]}), "lat=10.1 is not in weights"),
    ],
)
def test_refusals(spec, message):
    with pytest.raises(InputError, match=message):
        feature_weights(spec, source(field()))


def test_sample_weights():
    data = source(field().expand_dims(member=2), ("member", "time"))
    backwards = xr.DataArray([3, 2, 1], {"time": field().time.values[::-1]})
    assert sample_weights(backwards, data).tolist() == [1, 2, 3] * 2
    assert sample_weights([[1], [2]], data).tolist() == [1, 1, 1, 2, 2, 2]
    with pytest.raises(InputError, match="missing values"):
        sample_weights(np.full(6, np.nan), data)
    with pytest.raises(InputError, match="shape"):
        sample_weights(np.ones(5), data)
