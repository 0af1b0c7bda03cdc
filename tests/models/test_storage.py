import numpy as np
import pandas as pd
import pytest
import xarray as xr
from reference import decaying, field

import streampca as sp

DATA = field(48)
CURVED = DATA.drop_vars(["lat", "lon"]).rename(lat="y", lon="x")
KINDS = {
    "plain": DATA,
    "cftime": DATA.assign_coords(time=xr.date_range("2000", periods=48, freq="MS", calendar="360_day")),
    "2-D coordinates": CURVED.assign_coords(
        lat=(("y", "x"), decaying(6, 8)), lon=(("y", "x"), decaying(6, 8, 1))
    ),
    "strings": DATA.assign_coords(lat=["Montréal", "b", "=c", "d", "e", "f"]).rename(lat="city"),
    "MultiIndex": DATA.stack(cell=["lat", "lon"]),
    "no coordinates": xr.DataArray(DATA.values),
    "two variables": xr.Dataset({"a": DATA, "b": DATA.isel(lon=2, drop=True) * 3}),
    "array": DATA.values.astype("f4"),
    "table": pd.DataFrame(decaying(30, 5), columns=list("abcde")),
}


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_model_transforms_identically(tmp_path, kind, suffix):
    data = KINDS[kind]
    dated = {"climatology": "month", "detrend": 1} if "time" in getattr(data, "coords", ()) else {}
    model = sp.PCA(3, standardize=True, whiten=True, **dated).fit(data)
    model.save(tmp_path / f"model{suffix}")
    loaded = sp.load(tmp_path / f"model{suffix}")
    assert loaded.get_params() == model.get_params() and loaded.report_ == model.report_
    assert repr(loaded) == repr(model)
    xr.testing.assert_identical(loaded.components(), model.components())
    xr.testing.assert_identical(loaded.spectrum(), model.spectrum())
    scores = model.transform(data)
    np.testing.assert_array_equal(loaded.transform(data), scores)
    backs = [each.inverse_transform(scores) for each in (loaded, model)]
    np.testing.assert_array_equal(*(back.a if kind == "two variables" else back for back in backs))


def test_xarray_alone_reads_the_file(tmp_path):
    weights = 1 + DATA.lat**2
    model = sp.PCA(3, weights=weights).fit(DATA)
    model.save(tmp_path / "model.nc", state=False)
    stored = xr.load_dataset(tmp_path / "model.nc")
    assert stored.attrs["format_version"] == 2
    xr.testing.assert_equal(stored.components, model.components())
    np.testing.assert_array_equal(stored.explained_variance, model.explained_variance_)
    refitted = sp.load(tmp_path / "model.nc").fit(DATA)
    np.testing.assert_allclose(refitted.explained_variance_, model.explained_variance_)


def test_save_replaces_only_a_model(tmp_path):
    model = sp.PCA(2).fit(DATA)
    DATA.to_netcdf(tmp_path / "data.nc")
    (tmp_path / "notes.nc").write_text("mine")
    for name in ("data.nc", "notes.nc"):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(sp.InputError, match="not a streampca model"):
            model.save(tmp_path / name)
        assert (tmp_path / name).read_bytes() == before
    model.save(tmp_path / "model.nc")
    sp.PCA(4).fit(DATA).save(tmp_path / "model.nc")
    assert sp.load(tmp_path / "model.nc").n_components_ == 4


@pytest.mark.parametrize("suffix", [".nc", ".zarr", ".csv", ".parquet"])
def test_scores_go_to_a_file_and_back(tmp_path, suffix):
    DATA.to_netcdf(tmp_path / "data.nc")
    model, scores = sp.PCA(3, climatology="month").fit(tmp_path / "data.nc"), tmp_path / f"scores{suffix}"
    model.transform(tmp_path / "data.nc", out=scores)
    back = model.inverse_transform(scores)
    np.testing.assert_allclose(back, model.inverse_transform(model.transform(DATA)))
    with pytest.raises(sp.InputError, match="overwrite"):
        model.transform(DATA, out=scores)
    with pytest.raises(sp.InputError, match="input"):
        model.transform(tmp_path / "data.nc", out=tmp_path / "data.nc", overwrite=True)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_a_failed_transform_leaves_no_output(tmp_path, suffix, bad):
    data = field(48, land=False)
    model = sp.PCA(2).fit(data)
    data[40, 1, 1] = bad
    with pytest.raises(sp.InputError, match="lat=-42, lon=45"):
        model.transform(data.chunk(time=5), out=tmp_path / f"scores{suffix}")
    assert not list(tmp_path.iterdir())
