import datetime as dt
import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from layout.sources import along, curvilinear, field, matrix, source

from streampca.layout import Layout, describe_sample, label_samples, scores_like
from streampca.model_file.container import RootArray, read_tree, write_tree
from streampca.model_file.records import Node
from streampca.models.schema import SCHEMA
from streampca.writers import write


def objects(*items):
    return np.fromiter(items, dtype=object)


def mapped():
    crs = ((), 0, {"grid_mapping_name": "latitude_longitude", "axes": np.array([1.0, 2.0])})
    return field().assign_coords(crs=crs, height=1.5).assign_attrs(grid_mapping="crs")


CASES = {
    "grid": mapped(),
    "curvilinear": curvilinear(),
    "bare": np.arange(24.0).reshape(3, 2, 4),
    "no coordinates": field().drop_vars(["lat", "lon"]),
    "accents": along(["Montréal", "", "Ålesund"]),
    "bytes": along(np.array([b"a", b"\xff"])),
    "mixed": along(objects(1, "1", 2.5, ("a", 1), dt.date(2000, 1, 1), None)),
    "integers": pd.DataFrame(np.eye(3)),
    "cftime": along(xr.date_range("2000-02-29", periods=3, calendar="360_day")),
    "standard cftime": along(xr.date_range("2000", periods=3, use_cftime=True)),
    "dates": along(pd.date_range("2000", periods=3, unit="s")),
    "leads": along(pd.to_timedelta([1, 2], "h")),
    "bins": along(pd.interval_range(0, 3)),
    "undecodable": along([1.0, 2.0]).assign_coords(age=("station", [0, 1], {"units": "months since 0-0"})),
    "multiindex": field().stack(cell=("lat", "lon")),
    "odd names": field("a/b").rename(lat="components", lon="x/y ").assign_coords({"x_y_": 1, "": 2}),
    "mode": along([1, 2, 3], "mode"),
    "several": xr.merge(
        [
            field("a/b"),
            field("a_b", lat=(1, 2)).rename(lat="é" * 200),
            field()[:, 0, 0].reset_coords(drop=True),
        ]
    ),
}


def through_a_file(layout, values, path):
    """The layout as a model file gives it back, beside (3, p) values that must come back too."""
    components = layout.store("components", values, "mode")
    shown = [RootArray(labels, [name]) for name, labels in layout.unaltered_labels().items()]
    shown.append(RootArray(values, list(components), np.arange(layout.n_features)))
    tree = Node("model", {"estimator": "PCA", "layout": SCHEMA.encode(layout), "values": values})
    write_tree(tree, layout.to_dataset().assign(components).assign_coords(mode=[1, 2, 3]), shown, path, None)
    found = read_tree(path, None, SCHEMA)[0].fields
    np.testing.assert_array_equal(found["values"], values)
    return SCHEMA.decode(found["layout"])


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
@pytest.mark.parametrize("case", CASES)
def test_a_layout_survives_a_file(case, suffix, tmp_path):
    data = source(CASES[case])
    layout, values, path = Layout.of(data), matrix(data), tmp_path / f"model{suffix}"
    loaded = pickle.loads(pickle.dumps(through_a_file(layout, values, path)))
    assert loaded.match(data) is None
    for name, label in layout.labels.items():
        assert loaded.labels[name].values.dtype == label.values.dtype
        assert loaded.labels[name].values.tolist() == label.values.tolist()
    before, after = (
        side.unflatten(values, {"mode": [1, 2, 3]}, keep_units=True) for side in (layout, loaded)
    )
    xr.testing.assert_identical(before, after)


def test_a_model_file_shows_its_components(tmp_path):
    layout = Layout.of(source(curvilinear()))
    write(layout.to_dataset().assign(layout.store("components", np.ones((2, 16)), "mode")), tmp_path / "m.nc")
    components = xr.load_dataset(tmp_path / "m.nc").components
    assert components.dims == ("mode", "y", "x")
    np.testing.assert_array_equal(components.nav_lat, curvilinear().nav_lat)


@pytest.mark.parametrize("case", ["grid", "curvilinear", "multiindex", "several", "mode"])
def test_fields_come_back_as_they_were_given(case):
    data = source(CASES[case])
    layout = Layout.of(data)
    scores = source(scores_like(data, np.ones((3, 2))))
    xr.testing.assert_equal(layout.fields_like(scores, layout.split(matrix(data))), CASES[case])


def test_fields_keep_units_and_mapping_but_no_packing():
    data = source(mapped().assign_attrs(scale_factor=0.1, valid_range=[0, 9], cell_measures="area: gone"))
    back = Layout.of(data).fields_like(data, [da.ones((3, 4, 4))])
    assert back.attrs == {"units": "K", "grid_mapping": "crs"}
    assert back.chunks is not None


def test_each_kind_comes_back_as_itself():
    frame = pd.DataFrame(np.eye(2), index=["x", "y"], columns=["b", "a"])
    table, bare = source(frame), source(np.eye(2))
    pd.testing.assert_frame_equal(Layout.of(table).fields_like(table, [np.eye(2)]), frame)
    scores = scores_like(table, np.eye(2))
    assert (scores.index.tolist(), scores.columns.tolist()) == (["x", "y"], [1, 2])
    assert type(scores_like(bare, da.ones((2, 2)))) is np.ndarray
    assert Layout.of(table).fields_like(bare, [np.eye(2)], as_kind=False).feature.values.tolist() == [
        "b",
        "a",
    ]
    several = Layout.of(source(CASES["several"]))
    flat = matrix(source(CASES["several"]))
    np.testing.assert_array_equal(several.fields_like(source(np.ones((3, 1))), several.split(flat)), flat)


def test_a_layout_shares_no_memory_with_inputs_or_results():
    data = curvilinear()
    layout = Layout.of(source(data))
    data.nav_lat.values[:] = 0
    layout.unflatten(np.ones(16), {}).nav_lat.values[:] = 0
    assert layout.match(source(curvilinear())) is None


def test_sample_labels():
    data = field().expand_dims(member=["a", "b"])
    several = source(data, ("member", "time"))
    assert scores_like(several, np.ones((2, 3, 1))).dims == ("member", "time", "mode")
    assert describe_sample(several, 4) == "member=b, time=2000-02-01"
    stacked = data.stack(run=("member", "time"))
    t2 = label_samples(source(stacked, ("run",)), np.arange(6), {}, "t2")
    assert t2.unstack().sel(member="b", time="2000-01-01") == 3
    step = source(field()[1], ())
    assert scores_like(step, np.ones(2)).time == np.datetime64("2000-02-01")
    assert describe_sample(step, 0) == "time=2000-02-01"
    clash = source(field().rename(time="mode"), ("mode",))
    assert scores_like(clash, np.ones((3, 2))).dims == ("sample_mode", "mode")
