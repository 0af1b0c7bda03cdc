import numpy as np
import pandas as pd
import pytest
import xarray as xr
from reference import decaying, field

import streampca as sp
from streampca.model_file.container import GROUP, read_tree, write_tree
from streampca.model_file.records import Node
from streampca.models.schema import SCHEMA
from streampca.readers import read_attributes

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


def test_the_root_holds_only_results(tmp_path):
    sp.PCA(3, climatology="month").fit(KINDS["strings"]).save(tmp_path / "model.nc")
    stored = xr.load_dataset(tmp_path / "model.nc")
    assert set(stored.data_vars) == {"components", *sp.load(tmp_path / "model.nc").spectrum().data_vars}
    assert set(stored.dims) == {"mode", "city", "lon"}
    assert max(len(str(value)) for value in stored.attrs.values()) <= 64


@pytest.mark.parametrize("door", [str, xr.load_dataset, sp.open])
def test_no_folder_is_stored(tmp_path, door):
    data = DATA.assign_attrs(
        history=f"cdo -remapbil,{tmp_path}/grid.txt '{tmp_path}/in.nc'", units="kg /day/m2"
    )
    notes = {"source": f"file://{tmp_path}/grid.nc", "files": [f"{tmp_path}/a", rf"C:\{tmp_path.name}\b"]}
    data["lat"] = data.lat.assign_attrs(notes, references="https://example.org/grids/one")
    data.to_netcdf(tmp_path / "data.nc")
    sp.PCA(2).fit(door(tmp_path / "data.nc")).save(tmp_path / "model.nc", state=False)
    assert tmp_path.name.encode() not in (tmp_path / "model.nc").read_bytes()
    layout = sp.load(tmp_path / "model.nc")._fitted.layout
    assert layout.grids[0].attrs == {"history": "cdo -remapbil,grid.txt 'in.nc'", "units": "kg /day/m2"}
    expected = {"source": "grid.nc", "files": ["a", "b"], "references": "https://example.org/grids/one"}
    assert layout.labels["lat"].attrs == expected == xr.load_dataset(tmp_path / "model.nc").lat.attrs


def test_the_checksum_attribute_follows_the_contents(tmp_path):
    def checksum(data):
        sp.PCA(2).fit(data).save(tmp_path / "model.nc", state=False)
        return read_attributes(tmp_path / "model.nc")["streampca_checksum"]

    others = DATA + 1, DATA.assign_coords(lat=DATA.lat + 1)
    assert checksum(DATA) == checksum(DATA) not in map(checksum, others)


def test_a_subclass_adds_attributes_and_loads_as_its_estimator(tmp_path):
    class Mine(sp.PCA):
        def __init__(self, n_components=2, colour="red"):
            super().__init__(n_components)
            self.colour = colour

        def _file_attributes(self, state):
            return {"colour": self.colour}

    Mine().fit(DATA).save(tmp_path / "model.nc")
    assert read_attributes(tmp_path / "model.nc")["colour"] == "red"
    assert type(sp.load(tmp_path / "model.nc")) is sp.PCA


def through_a_file(values, path):
    write_tree(Node("model", {"estimator": "PCA", "values": values}), xr.Dataset(), [], path, None)
    return read_tree(path, None, SCHEMA)[0].fields["values"]


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_every_kind_of_value_survives(tmp_path, suffix):
    large = np.asfortranarray(decaying(400, 400))
    arrays = [large, large[::2, 1::3], np.empty((0, 3)), np.array(2.5), np.arange(3, dtype=">i2")]
    arrays += [
        np.arange(3).astype(dtype) for dtype in ("?", "f2", "c16", "M8[s]", "m8[ns]", "U3", "S2", "u8")
    ]
    plain = [None, True, 2**70, -np.inf, "é", (1, [2, (3,)]), {"$array": 1}, {1: 2, (3, 4): 5}, {"a": None}]
    found, again, same = through_a_file([arrays, large, plain], tmp_path / f"model{suffix}")
    assert same == plain and again is found[0] and again.flags.f_contiguous
    for one, other in zip(found, arrays, strict=True):
        np.testing.assert_array_equal(one, other.astype(other.dtype.newbyteorder("=")), strict=True)
        assert one.flags.writeable and one.flags.aligned


def test_small_arrays_share_one_variable(tmp_path):
    records = [Node("entry", {"ids": np.arange(3) + number}) for number in range(3000)]
    found = through_a_file(records, tmp_path / "model.nc")
    np.testing.assert_array_equal(found[-1].fields["ids"], [2999, 3000, 3001])
    assert set(xr.load_dataset(tmp_path / "model.nc", group=GROUP)) == {"description", "small_arrays"}
    assert (tmp_path / "model.nc").stat().st_size < 150 * len(records)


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
