"""A model file that is not as it was saved gives the same answers, or an InputError."""

import hashlib
import json
import shutil
from pathlib import Path

import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from reference import field
from released_cases import FOLDER

import streampca as sp
from streampca.model_file.container import CHECKSUM, GROUP, RawFile

DATA = field(48, 3, 4).assign_coords(city=("lat", ["a", "b", "c"]))
MODEL = sp.PCA(2, climatology="season", detrend=1).fit(DATA[:40])


@pytest.fixture(autouse=True)
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    MODEL.save("model.nc"), MODEL.save("model.zarr")


def answers(path):
    model = sp.load(path)
    return model.components(), model.transform(DATA), model.update(DATA).spectrum()


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        xr.testing.assert_identical(ours, theirs)


def test_any_changed_bytes_of_a_netcdf_model_are_refused():
    whole, random = Path("model.nc").read_bytes(), np.random.default_rng(0)
    last = len(whole) - 64
    for start in (0, 8, 28, last - 24, last - 10, last, *random.integers(last, size=150)):
        changed = np.frombuffer(whole, np.uint8).copy()
        changed[start : start + 64] ^= random.integers(1, 256, 64, np.uint8)
        Path("changed.nc").write_bytes(changed)
        with pytest.raises(sp.InputError, match=r"changed\.nc"):
            sp.load("changed.nc")


@pytest.mark.parametrize("length", [0, 8, 40, 5000, -25])
def test_a_truncated_model_is_refused(length):
    Path("model.nc").write_bytes(Path("model.nc").read_bytes()[:length])
    with pytest.raises(sp.InputError):
        sp.load("model.nc")


def test_a_zarr_model_without_any_one_file():
    expected, unused = answers("model.zarr"), set()
    for file in [path for path in Path("model.zarr").rglob("*") if path.is_file()]:
        file.rename("aside")
        try:
            assert_same(answers("model.zarr"), expected)
            unused.add(file.parts[1])
        except sp.InputError:
            pass
        Path("aside").rename(file)
    assert unused <= {"city", "mode", GROUP}  # copies for other tools, and the group's empty metadata


@pytest.mark.parametrize(
    "name", ["components", "solver_error", "lat", f"{GROUP}/small_arrays", f"{GROUP}/description"]
)
def test_edited_values_are_refused(name):
    zarr.open_array(f"model.zarr/{name}", mode="r+")[1] = 7
    with netCDF4.Dataset("model.nc", "a") as file:
        file[name][1] = 7
    for path in ("model.nc", "model.zarr"):
        with pytest.raises(sp.InputError, match=r"damaged .*fails its checksum"):
            sp.load(path)


@pytest.mark.parametrize("note", ["short", "long " * 5000])
def test_an_added_attribute_does_no_harm(note):
    expected = answers("model.nc")
    with netCDF4.Dataset("model.nc", "a") as file:
        file.history = note
    assert_same(answers("model.nc"), expected)


def test_a_store_that_is_replaced_while_it_is_read_is_not_damaged(monkeypatch):
    read, newer = RawFile.read, [sp.PCA(3).fit(DATA)]

    def replacing(self, name):
        if name == "components" and newer:
            newer.pop().save("model.zarr")
        return read(self, name)

    monkeypatch.setattr(RawFile, "read", replacing)
    assert sp.load("model.zarr").n_components_ == 3


def test_a_copy_without_the_group_is_refused():
    xr.load_dataset("model.nc").to_netcdf("copy.nc")
    with pytest.raises(sp.InputError, match=f"lacks the variable '{GROUP}"):
        sp.load("copy.nc")


@pytest.mark.parametrize(
    ("version", "message"), [(99, "upgrade"), (1, "damaged"), ([1, 2], "damaged"), ("2", "damaged")]
)
def test_another_version_is_refused(version, message):
    with netCDF4.Dataset("model.nc", "a") as file:
        file.format_version = version
    with pytest.raises(sp.InputError, match=message):
        sp.load("model.nc")


def describe(change):
    """Rewrite the description of the Zarr model, with a checksum that fits."""
    root = zarr.open_group("model.zarr", mode="r+", use_consolidated=False)
    text = change(root[f"{GROUP}/description"][...].tobytes().decode()).encode()
    root.create_array(f"{GROUP}/description", data=np.frombuffer(text, np.uint8), overwrite=True)
    root.attrs[CHECKSUM] = hashlib.sha256(text).hexdigest()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"$record":"design"', '"$record":"Popen"', "record 'Popen', which this version does not know"),
        ('"estimator":"PCA"', '"estimator":"open"', "does not know"),
        ('"n_groups"', '"n_harmonics"', "field 'n_harmonics' of 'design', which this version does not know"),
        ('"n_groups":4', '"n_groups":"4"', "damaged .*design.n_groups"),
        ('"n_groups":4,', "", "damaged .*design.n_groups"),
        ('{"$array":{"dtype":"<f8"', '{"$array":{"dtype":"O"', "damaged"),
        ('{"$array":{"dtype":"<f8","shape":[', '{"$array":{"dtype":"<f8","shape":[1000000000000,', "damaged"),
        ('"options":', '"options":' + "[" * 100_000, "damaged"),
    ],
    ids=lambda text: text[:30],
)
def test_a_description_that_breaks_the_schema_is_refused(old, new, message):
    describe(lambda text: text.replace(old, new))
    with pytest.raises(sp.InputError, match=message):
        sp.load("model.zarr")


def released_store():
    shutil.unpack_archive(FOLDER / "v1-zarr.zip", "released.zarr")
    return "released.zarr"


@pytest.mark.parametrize(("shape", "chunks"), [(2**33, 2**33), (10**7, 1)])
@pytest.mark.parametrize("name", ["lat", f"{GROUP}/description", "released"])
def test_a_small_store_that_declares_vast_arrays_is_refused(name, shape, chunks):
    store, name = (released_store(), "lat") if name == "released" else ("model.zarr", name)
    metadata = json.loads((file := Path(store, name, "zarr.json")).read_text())
    metadata["shape"], metadata["chunk_grid"]["configuration"]["chunk_shape"] = [shape], [chunks]
    file.write_text(json.dumps(metadata))
    with pytest.raises(sp.InputError, match="more than it can hold"):
        sp.load(store)


@pytest.mark.parametrize("version", [1, 2])
def test_a_small_netcdf_file_that_declares_vast_arrays_is_refused(version):
    with netCDF4.Dataset("vast.nc", "w") as file:
        file.setncatts({"streampca_model": "PCA", "format_version": version})
        file.createDimension("x", 2**31)
        file.createVariable("x" if version == 1 else f"{GROUP}/description", "u1", ["x"], zlib=True)
    with pytest.raises(sp.InputError, match="more than it can hold"):
        sp.load("vast.nc")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("{", "damaged"),
        ("[" * 100_000 + "]" * 100_000, "damaged"),
        ('{"contents": {"_result": {"Popen": {"args": "true"}}}}', "does not know"),
        ('{"contents": {"_result": {"empty": [[1000000, 1000000], "float64"]}}}', "damaged"),
    ],
    ids=["cut", "deep", "unknown", "vast"],
)
def test_a_released_file_with_a_bad_description_is_refused(contents, message):
    with netCDF4.Dataset(shutil.copy(FOLDER / "v1-table.nc", "released.nc"), "a") as file:
        file.streampca_contents = contents
    with pytest.raises(sp.InputError, match=message):
        sp.load("released.nc")


def test_a_released_store_that_lost_a_chunk_is_refused():
    chunks = list(Path(released_store()).glob("*/c.*"))
    assert chunks
    for chunk in chunks[::4]:
        chunk.rename("aside")
        with pytest.raises(sp.InputError, match="lost a chunk"):
            sp.load("released.zarr")
        Path("aside").rename(chunk)
