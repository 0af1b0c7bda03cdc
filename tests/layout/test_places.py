"""Attributes outrank names, all that identifies a feature is compared, and results say what they are."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from reference import eigenvalues

import streampca as sp

VALUES = np.random.default_rng(0).normal(size=(20, 4, 5)) * np.arange(1, 6)
TIME = pd.date_range("2000", periods=20)
RLAT = np.array([-20.0, -5, 10, 25])
TRUE = RLAT[:, None] + np.arange(50, 55)
POLE = {"grid_mapping_name": "rotated_latitude_longitude", "grid_north_pole_latitude": 39.25}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def grid(**coords):
    return xr.DataArray(VALUES, {"time": TIME, **coords}, ("time", "y", "x"), "v")


def doors(data):
    data.to_netcdf("a.nc")
    return "a.nc", sp.open("a.nc"), xr.load_dataset("a.nc")


def halves(first, second):
    first.isel(time=slice(10)).to_netcdf("a.nc")
    second.isel(time=slice(10, None)).to_netcdf("b.nc")
    return ["a.nc", "b.nc"]


@pytest.mark.parametrize(
    "coords",
    [
        {"y": ("y", RLAT, {"standard_name": "grid_latitude"}), "lat": (("y", "x"), TRUE)},
        {"rlat": ("y", RLAT), "lat": (("y", "x"), TRUE, {"standard_name": "latitude"})},
        {"y": ("y", RLAT, {"axis": "Y"}), "lat": (("y", "x"), TRUE), "pole": ((), 0, POLE)},
        {
            "lat": ("y", RLAT, {"standard_name": "grid_latitude", "units": "degrees_north"}),
            "true": (("y", "x"), TRUE, {"standard_name": "latitude"}),
        },
        {"lat": ("y", np.arange(4)), "phi": ("y", RLAT, {"units": "degrees_north"})},
        {"lat": ("x", np.arange(5), {"units": "degrees_east"}), "lon": ("y", RLAT, {"units": "degrees_N"})},
        {"XLAT": (("time", "y", "x"), np.broadcast_to(RLAT[:, None], VALUES.shape))},
    ],
)
@pytest.mark.parametrize("linked", [True, False])
def test_coslat_weights_by_area(coords, linked):
    wanted = eigenvalues(VALUES, multiplier=np.repeat(np.sqrt(np.cos(np.deg2rad(RLAT))), 5))[:3]
    data = grid(**coords).to_dataset()
    loose = [name for name in coords if name not in ("y", "pole") and not linked]
    for given in doors(data.reset_coords(loose)):
        assert_allclose(sp.PCA(3, weights="coslat").fit(given).explained_variance_, wanted, 1e-6)


@pytest.mark.parametrize(
    "data, dim, message",
    [
        (grid(lat=("y", RLAT, {"units": "km"})), None, "attributes of 'lat'"),
        (grid(lat=("y", RLAT, {"standard_name": "projection_y_coordinate"})), None, "attributes of 'lat'"),
        (grid(lat=(("y", "x"), TRUE), pole=((), 0, POLE)), None, "rotated latitude"),
        (grid(lat=("y", RLAT)), ["y", "x"], "labels its samples"),
        (grid().rename(y="lat"), None, "'lat' has no values"),
        (VALUES, None, "bare array"),
    ],
)
def test_coslat_names_what_it_lacks(data, dim, message):
    with pytest.raises(sp.InputError, match=message):
        sp.PCA(2, weights="coslat", dim=dim).fit(data)


def test_a_model_of_wrf_keeps_positions_that_drift_a_little(shared):
    data = xr.load_dataset(shared / "wrf_cropped.nc").T2
    pca = sp.PCA(2).fit(data)
    assert_allclose(pca.components().XLONG, data.XLONG[0])
    for later in slice(1, None), 3:
        assert_allclose(pca.transform(data[later]), pca.transform(data)[later], 1e-5)
    with pytest.raises(sp.InputError, match="'XLAT' is"):
        pca.transform(data.assign_coords(XLAT=data.XLAT + 0.1))


def test_the_advice_for_a_latitude_that_varies_works(shared):
    data, pca = sp.open(shared / "wrf_cropped.nc", "T2"), sp.PCA(2, weights="coslat")
    data = data.assign_coords(XLAT=data.XLAT + np.arange(4)[:, None, None])  # a nest that moves
    with pytest.raises(sp.InputError, match="'XLAT' varies along 'Time'") as error:
        pca.fit(data)
    pca.fit(eval(str(error.value).partition("as with ")[2].rpartition(", or")[0], {"data": data}))
    weights = np.sqrt(np.cos(np.deg2rad(data.XLAT.values[0].ravel().astype(float))))
    assert_allclose(pca.explained_variance_, eigenvalues(data.T2.values, multiplier=weights)[:2], 1e-6)


def test_attributes_choose_the_time_axis_and_the_data():
    data = grid().rename(time="when", y="time").assign_coords(time=np.arange(4)).rename("lat")
    for given in doors(data.assign_attrs(units="W m-2").transpose("time", ...).to_dataset()):
        assert_allclose(sp.PCA(2).fit(given).explained_variance_, eigenvalues(VALUES)[:2], 1e-6)


def repeated(values):
    return ("time", "x"), np.broadcast_to(values, (20, 5))


NAMES, OTHERS = np.array(list("abcdé")), np.array(list("bacdé"))
DIFFERING = {
    "names": [{"x": np.arange(5), "name": ("x", names)} for names in (NAMES, OTHERS)],
    "names beside ids": [{"x": [3, 9, 4, 1, 7], "name": ("x", names)} for names in (NAMES, OTHERS)],
    "wavelengths": [{"x": np.arange(1, 6), "nm": ("x", np.arange(5.0) + first)} for first in (400, 500)],
    "repeated names": [{"name": repeated(names)} for names in (NAMES, OTHERS)],
    "repeated depths": [{"depth": repeated(np.arange(5.0) * step)} for step in (1, 2)],
    "repeated latitudes": [{"lat": repeated(np.arange(5.0) + south)} for south in (10, 11)],
    "poles": [{"pole": ((), 0, POLE | {"grid_north_pole_latitude": north})} for north in (39.25, 6.5)],
    "levels": [{"level": level} for level in (500, 850)],
}


@pytest.mark.parametrize("case", DIFFERING)
def test_whatever_identifies_a_feature_is_compared(case):
    ours, theirs = (grid(**coords).to_dataset() for coords in DIFFERING[case])
    ours.v.attrs = theirs.v.attrs = {"grid_mapping": "pole"} if case == "poles" else {}
    pca = sp.PCA(2).fit(halves(ours, ours))
    assert_allclose(pca.explained_variance_, eigenvalues(VALUES)[:2], 1e-6)
    pca.save("model.nc")
    pca = sp.load("model.nc")
    pca.transform(ours)
    pca.transform(ours.isel(time=[3]))
    with pytest.raises(sp.InputError, match=r"differs between .*a\.nc and .*b\.nc"):
        sp.open(halves(ours, theirs))
    for given in "b.nc", theirs:
        with pytest.raises(sp.InputError, match="model"):
            pca.transform(given)


def test_a_grid_that_moves_and_comes_back():
    lat = np.broadcast_to(np.arange(5.0), (20, 5)).copy()
    pca = sp.PCA(2).fit(grid(x=np.arange(5), lat=(("time", "x"), lat.copy())))
    lat[7] += 30
    with pytest.raises(sp.InputError, match="'lat' varies along"):
        pca.transform(grid(x=np.arange(5), lat=(("time", "x"), lat)))


def test_names_match_as_text_or_bytes_and_the_advice_for_another_order_works():
    data = grid(x=np.arange(5), name=("x", np.char.encode(NAMES, "utf-8")), count=("x", [1, 1, 2, 2, 2]))
    path, _, loaded = doors(data)
    pca = sp.PCA(2).fit(path)
    wanted = pca.transform(loaded.assign_coords(count=loaded["count"] + 1))
    turned = data.isel(x=slice(None, None, -1)).assign_coords(x=np.arange(5))
    with pytest.raises(sp.InputError, match=r"swap_dims\(x='name'\)"):
        pca.transform(turned)
    assert_allclose(sp.PCA(2).fit(data.swap_dims(x="name")).transform(turned.swap_dims(x="name")), wanted)


@pytest.mark.parametrize("out", [None, "s.nc", "s.zarr"])
def test_score_images_keep_their_own_mapping(out):
    def scene(meridian):
        crs = {"grid_mapping_name": "transverse_mercator", "longitude_of_central_meridian": meridian}
        return grid(crs=((), 0, crs)).rename(time="band").drop_vars("band").assign_attrs(grid_mapping="crs")

    pca = sp.PCA(2, dim=["y", "x"]).fit(scene(3))
    scores = pca.transform(scene(9), out=out)
    scores = xr.load_dataset(out).scores if out else scores
    for result in scores, pca.inverse_transform(scores), pca.monitor(scene(9)).t2:
        assert result[result.attrs["grid_mapping"]].attrs["longitude_of_central_meridian"] == 9
    assert "crs" not in sp.PCA(2).fit_transform(scene(3)).coords


@pytest.mark.parametrize("whiten", [False, True])
def test_results_state_their_scaling(whiten):
    data = grid(lat=("y", RLAT))
    pca = sp.PCA(2, weights="coslat", standardize=True, whiten=whiten).fit(data)
    pca.save("model.nc")
    for modes in pca.components(), xr.load_dataset("model.nc").components, sp.load("model.nc").components():
        assert_allclose((modes**2).sum(["y", "x"]), 1)
        assert all(word in modes.scaling for word in ("unit length", "standardised", "cos(latitude)"))
    for model in pca, pca.rotate():
        scores = model.transform(data)
        assert scores.scaling.startswith("unit variance" if whiten else "not normalised")
        assert_allclose(scores.var("time", ddof=1), 1 if whiten else model.explained_variance_)
    for out, load in {
        "s.nc": xr.load_dataarray,
        "s.zarr": xr.load_dataarray,
        "s.pq": pd.read_parquet,
    }.items():
        pca.transform(data, out=out)
        assert load(out).attrs["scaling"] == pca.transform(data).scaling
    assert pca.loadings("correlation").scaling.startswith("correlation")
    assert pca.loadings("covariance").scaling.startswith("covariance")
    assert "scaling" not in pca.inverse_transform(pca.transform(data)).attrs
    several = sp.PCA(2).fit(xr.Dataset({"a": data, "b": -data})).components()
    assert "unweighted" in several.a.scaling
    assert "latent" in sp.ProbabilisticPCA(2).fit_transform(data).scaling


def test_empty_selections_are_named():
    data = grid(y=RLAT[::-1])
    with pytest.raises(sp.InputError, match=r"'y' of 'v' is empty.*order of the coordinate"):
        sp.PCA(2).fit(data.sel(y=slice(-10, 30)))
    with pytest.raises(sp.InputError, match="'time' of 'v' is empty"):
        sp.PCA(2, climatology="month").fit(data.sel(time=slice("2030", None)))


@pytest.mark.parametrize("missing", ["raise", "drop_samples", "drop_features"])
def test_variables_that_share_no_time(missing):
    early, late = grid(), grid(time=TIME + pd.Timedelta(hours=12)).rename("w")
    with pytest.raises(sp.InputError, match="'v' and 'w' share no time"):
        sp.PCA(2, missing=missing).fit(xr.merge([early, late], join="outer"))
    with pytest.raises(sp.InputError, match="must share"):
        sp.PCA(2).fit(xr.merge([early, late], join="inner"))
    with pytest.raises(sp.InputError, match="share no samples"):
        sp.PCA(2, variables=["v", "w"]).fit(xr.merge([early, late.rename(time="valid_time")]))
    sp.PCA(2).fit(xr.merge([early, late.assign_coords(time=TIME)]))


def test_a_field_on_another_time_axis_is_not_left_out(tmp_path):
    values = np.random.default_rng(0).normal(size=(12, 3))
    first = xr.DataArray(values, {"time": pd.date_range("2000", periods=12)}, ("time", "x"))
    data = xr.Dataset(
        {"a": first, "b": first.rename(time="valid_time"), "height": first[0].drop_vars("time")}
    )
    with pytest.raises(sp.InputError, match="share no samples"):
        sp.PCA(2).fit(data)
    data.to_netcdf(tmp_path / "a.nc")
    with pytest.raises(sp.InputError, match="choose from 'a', 'b' with"):
        sp.PCA(2).fit(tmp_path / "a.nc")
    assert sp.PCA(2, dim="time").fit(data).n_features_in_ == 3
    assert sp.PCA(2).fit(data.assign(b=data.b.rename(valid_time="time"))).n_features_in_ == 6
