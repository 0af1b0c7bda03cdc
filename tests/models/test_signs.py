"""`orient` and `flip`: which sign is chosen, and that it lasts."""

import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import streampca as sp

AZORES, ICELAND = {"lat": 38, "lon": -25}, {"lat": 65, "lon": -20}


def pressure(seed=0):
    """A see-saw across 50N, and a weaker one across 20W, in a box that spans Greenwich."""
    rng = np.random.default_rng(seed)
    lat, lon = np.arange(80, 19, -5.0), np.arange(-90, 41, 10.0)
    patterns = np.broadcast_arrays(np.sin((lat[:, None] - 50) / 20), 0.3 * np.sin((lon + 20) / 40))
    scores = np.linalg.qr(rng.normal(size=(120, 2)))[0] * 11
    values = np.tensordot(scores, patterns, 1) + 0.01 * rng.normal(size=(120, len(lat), len(lon)))
    coords = {"time": xr.date_range("2000", periods=120, freq="MS"), "lat": lat, "lon": lon}
    return xr.DataArray(1000 + values, coords, name="slp")


def curvilinear(data):
    lat, lon = xr.broadcast(data["lat"], data["lon"])
    coords = {"nav_lat": (("y", "x"), lat.values), "nav_lon": (("y", "x"), lon.values % 360)}
    return xr.DataArray(data.values, coords | {"time": data["time"]}, ("time", "y", "x"), "slp")


def unstructured(data):
    cells = data.stack(cell=("lat", "lon")).reset_index("cell")
    return cells.assign_coords(
        {name: np.deg2rad(cells[name]).assign_attrs(units="radian") for name in ("lat", "lon")}
    )


GRIDS = {
    "plain": lambda data: data,
    "to 360": lambda data: data.assign_coords(lon=data["lon"] % 360).sortby("lon"),
    "long names": lambda data: data.rename(lat="latitude", lon="longitude"),
    "curvilinear": curvilinear,
    "unstructured": unstructured,
    "stacked": lambda data: data.stack(cell=("lat", "lon")),
}


@pytest.fixture(scope="module")
def data():
    return pressure()


@pytest.fixture(scope="module")
def pca(data):
    return sp.PCA(2).fit(data)


def agreement(first, second):
    return np.nansum(first.components_ * second.components_, axis=1).round().tolist()


@pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
def test_the_index_rises_with_the_anomaly_at_the_point(data, grid):
    model = sp.PCA(2, weights="coslat").fit(grid(data))
    for point in (AZORES, ICELAND, {"latitude": 38, "longitude": 335}, {"lat": 72.4, "lon": 4.9}):
        lat, lon = point.values()
        anomaly = data.sel(lat=lat, lon=(lon + 180) % 360 - 180, method="nearest")
        index = model.orient(1, positive=point).transform(grid(data)).sel(mode=1)
        assert np.corrcoef(index, anomaly)[0, 1] > 0.8
    for point in ({"lat": 38, "lon": 100}, {"lat": -38, "lon": -25}, {"lat": 38, "lon": 180}):
        with pytest.raises(sp.InputError, match="outside the model's grid"):
            model.orient(1, positive=point)


@given(st.floats(-89, 89), st.floats(-360, 360))
def test_any_point_of_a_global_grid_finds_the_cell_that_xarray_does(lat, lon):
    grid = {"lat": np.arange(-75.0, 90, 30), "lon": np.arange(0.0, 360, 45)}
    pattern = xr.DataArray(np.random.default_rng(0).choice([-1.0, 1.0], (6, 8)), grid)
    if min(abs((lat + 15) % 30 - 15), abs(lon % 45 - 22.5)) < 1e-3:  # between two cells
        lat, lon = 15, 0
    oriented = sp.PCA.from_components(pattern, 1).orient(positive={"lat": lat, "lon": lon})
    assert oriented.components().sel(lat=lat, lon=(lon + 22.5) % 360 - 22.5, method="nearest") > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mode": 1, "positive": {"lat": 50, "lon": -20}}, "near zero in slp at lat=50"),
        ({"mode": 1, "positive": {"lon": -20}}, "opposite signs"),
        ({"mode": 1, "positive": {"lat": 138, "lon": 0}}, "no latitude"),
        ({"mode": 1, "positive": {"depth": 3}}, "no one coordinate 'depth'"),
        ({"mode": 1, "positive": {"lat": np.nan}}, "one number"),
        ({"mode": 1, "positive": {"variable": "t", **AZORES}}, "no variable 't'"),
        ({"mode": 1, "positive": {}}, "no coordinates"),
        ({"mode": 1, "positive": (38, -25)}, "names no point"),
        ({"mode": 0, "positive": AZORES}, "no mode 0"),
        ({"mode": [1, 1], "positive": AZORES}, "repeat"),
        ({"positive": AZORES}, "needs a mode"),
        ({"mode": 1}, "one rule"),
        ({"like": np.ones(3)}, "has shape"),
    ],
)
def test_an_arbitrary_sign_is_refused(pca, arguments, message):
    with pytest.raises(sp.InputError, match=message):
        pca.orient(**arguments)


def test_a_point_on_land_is_refused_with_a_cell_that_works(data):
    model = sp.PCA(2).fit(data.where((data["lat"] != 40) | (data["lon"] != -30)))
    with pytest.raises(sp.InputError, match=r"lat=40, lon=-30 is masked.*such as slp at lat=45, lon=-30"):
        model.orient(1, positive={"lat": 40, "lon": -30})
    assert model.orient(1, positive={"lat": 45, "lon": -30}).components().sel(mode=1, lat=45, lon=-30) > 0


def test_variables_levels_and_columns_are_named(data):
    both = sp.PCA(1).fit(xr.Dataset({"slp": data, "rain": -1e-6 * data}))
    assert both.orient(positive={"variable": "rain", **AZORES}).components()["rain"].sel(lat=40, lon=0) > 0
    with pytest.raises(sp.InputError, match="as 'variable'"):
        both.orient(positive=AZORES)
    levels = sp.PCA(1).fit(xr.concat([data, -data], pd.Index([850, 200], name="level")))
    assert levels.orient(positive={"level": 200, **AZORES}).components().sel(level=200, lat=40, lon=0) > 0
    plev = sp.PCA(1).fit(xr.concat([data, -data], pd.Index([850, 200], name="plev")))
    assert plev.orient(positive={"level": 850, **AZORES}).components().sel(plev=850, lat=40, lon=0) > 0
    with pytest.raises(sp.InputError, match="no level 500"):
        levels.orient(positive={"level": 500, **AZORES})
    table = pd.DataFrame({"north": data[:, 2, 7], "south": data[:, 9, 7]})
    for position, name in enumerate(table):
        assert sp.PCA(1).fit(table).orient(1, positive=name).components_[0, position] > 0
        assert sp.PCA(1).fit(table.to_numpy()).orient(1, positive=position).components_[0, position] > 0


def test_like_takes_a_model_or_patterns_on_a_larger_grid_in_any_order(data, pca):
    box = sp.PCA(2).fit(GRIDS["to 360"](data.sel(lat=slice(75, 25), lon=slice(-70, 30))))
    reference = pca.flip(1)
    patterns = reference.components()
    cropped = patterns.sel(lat=slice(75, 25), lon=slice(-70, 30))
    wanted = GRIDS["to 360"](cropped).values.reshape(2, -1)
    others = [reference, patterns[::-1], patterns.rename(lat="latitude").to_dataset(), wanted]
    for like in [*others, reference.loadings("covariance").where(patterns["lat"] != 30)]:
        for start in (box, box.flip([1, 2])):
            assert (np.vecdot(start.orient(like=like).components_, wanted) > 0.5).all()
    assert agreement(pca.orient(like=-pca.components().sel(mode=2)), pca) == [1, -1]
    assert agreement(pca.orient(1, like=-pca.components()), pca) == [-1, 1]
    with pytest.raises(sp.InputError, match="must hold all the model's features"):
        pca.orient(like=box)


@pytest.mark.parametrize("grid", [curvilinear, unstructured])
def test_a_selected_region_is_oriented_like_the_whole_of_an_irregular_grid(data, grid):
    whole = sp.PCA(1).fit(grid(data))
    box = sp.PCA(1, sel={"lat": slice(30, 70), "lon": slice(-50, 20)}).fit(grid(data))
    for reference in (whole, whole.flip(1)):
        index = box.orient(like=reference).transform(grid(data))
        assert np.corrcoef(index[:, 0], reference.transform(grid(data))[:, 0])[0, 1] > 0.9


def test_signs_last_while_a_season_waits(data, tmp_path):
    whole = sp.PCA(1, months="DJF", average="season").fit(data)
    sp.PCA(1, months="DJF", average="season").fit(data[:96]).orient(like=whole.flip(1)).save(
        tmp_path / "m.nc"
    )
    for part in (data[96:97], data[97:]):
        sp.load(tmp_path / "m.nc").update(part).save(tmp_path / "m.nc")
    assert_allclose(sp.load(tmp_path / "m.nc").components_, -whole.components_, atol=1e-8)


def test_a_pattern_that_resembles_no_mode_gives_no_sign(pca):
    patterns = -pca.components()
    patterns[1] = np.random.default_rng(0).normal(size=patterns.shape[1:])
    with pytest.warns(UserWarning, match="resembles mode 2"):
        assert agreement(pca.orient(like=patterns), pca) == [-1, 1]
    with pytest.raises(sp.InputError, match="no pattern for mode 2"):
        pca.orient(2, like=patterns)


def one_by_one(model, data):
    for row in range(110, 120):
        model.partial_fit(data[row : row + 1])
    return model


ADDING = {
    "update": lambda model, data: model.update(data),
    "partial_fit": one_by_one,
    "refine": lambda model, data: model.partial_fit(data[110:]).refine(data),
    "merge": lambda model, data: sp.merge([model, sp.PCA(2).fit(data[110:])]),
    "merge last": lambda model, data: sp.merge([sp.PCA(2).fit(data[110:]), model]),
}


@pytest.mark.parametrize("add", ADDING.values(), ids=ADDING)
def test_signs_last_through_saving_and_new_samples(data, pca, add, tmp_path):
    original = sp.PCA(2).fit(data[:110])
    before, flipped = original.components_.copy(), original.orient(like=pca.flip(1))
    flipped.save(tmp_path / "model.nc")
    for model in (sp.load(tmp_path / "model.nc"), pickle.loads(pickle.dumps(flipped)), flipped):
        assert_allclose(add(model, data).components_, pca.components_ * [[-1], [1]], atol=1e-8)
    assert original.n_samples_seen_ == 110
    assert_array_equal(original.components_, before)


def test_signs_last_through_many_solves_a_window_and_a_merge_in_another_order(data, pca):
    reference = pca.flip([1, 2])
    for options in ({}, {"window": 60}):
        model = sp.PCA(2, **options).fit(data[:60]).orient(like=reference)
        for start in (60, 80, 100):
            assert agreement(model.partial_fit(data[start : start + 20]), pca) == [-1, -1]
    backwards = sp.PCA(2).fit(data[60:, ::-1, ::-1]).orient(like=reference)
    assert agreement(sp.merge([sp.PCA(2).fit(data[:60]), backwards]), pca) == [-1, -1]
    assert agreement(reference.fit(data), pca) == [1, 1]


def test_other_signs_may_replace_a_saved_model_but_fewer_samples_may_not(data, tmp_path):
    model, path = sp.PCA(2).fit(data[:110]), tmp_path / "model.nc"
    model.flip(1).save(path)
    model.flip(2).save(path)
    assert agreement(sp.load(path), model) == [1, -1]
    sp.load(path).update(data).save(path)
    with pytest.raises(sp.InputError, match="has been replaced"):
        model.flip(1).save(path)


DERIVED = {
    "plain": lambda model: model,
    "truncated": lambda model: model.truncate(2),
    "shrunk": lambda model: model.shrink("oas"),
    "varimax": lambda model: model.truncate(2).rotate(),
    "promax": lambda model: model.truncate(2).rotate("promax"),
}


@pytest.mark.parametrize("derive", DERIVED.values(), ids=DERIVED)
def test_a_flip_reverses_scores_and_loadings_and_leaves_the_reconstruction(data, derive, tmp_path):
    model = derive(sp.PCA(3, whiten=True, weights="coslat").fit(data))
    model.flip(2).save(tmp_path / "model.nc")
    flipped, scores = sp.load(tmp_path / "model.nc"), model.transform(data)
    signs = xr.where(scores["mode"] == 2, -1, 1)
    assert_allclose(flipped.transform(data), scores * signs, atol=1e-9)
    assert_allclose(flipped.components(), model.components() * signs)
    assert_allclose(flipped.loadings(), xr.corr(scores * signs, data, "time"), atol=1e-9)
    assert_allclose(flipped.inverse_transform(scores * signs), model.inverse_transform(scores))


def test_truncation_and_shrinkage_keep_signs(pca):
    assert agreement(pca.flip(1).truncate(2).shrink("oas"), pca) == [-1, 1]


def test_a_real_curvilinear_grid(shared):
    ice = sp.open(str(next(shared.glob("sic_SImon_*.nc"))), "siconc")["siconc"][:12].compute()
    model = sp.PCA(1).fit(ice)
    cell = ice.isel(abs(model.loadings()[0]).fillna(0).argmax(...))
    point = {"lat": float(cell["latitude"]), "lon": float(cell["longitude"]) - 360}
    for start in (model, model.flip(1)):
        assert np.corrcoef(start.orient(positive=point).transform(ice)[:, 0], cell)[0, 1] > 0.9
