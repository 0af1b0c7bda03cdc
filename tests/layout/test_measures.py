"""Cell areas and volumes as CMIP keeps them, against the eigenvalues of the weighted matrix."""

import os
import pickle
import shutil
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner
from numpy.testing import assert_allclose
from reference import eigenvalues

import streampca as sp
from streampca.cli import main

RNG = np.random.default_rng(0)
J, I = np.mgrid[:4, :5]  # noqa: E741
GRID = {"latitude": (("j", "i"), 10.0 * J + I / 4), "longitude": (("j", "i"), 20.0 * I + J / 4)}
LEVELS = {"lev": ("lev", [5.0, 60, 610], {"axis": "Z", "bounds": "lev_bnds"})}
AREA = xr.DataArray(
    1 + 9 * RNG.random((4, 5)), GRID, ("j", "i"), "areacello", {"standard_name": "cell_area", "units": "m2"}
)
DEPTHS = xr.DataArray([10.0, 100, 1000], {"lev": LEVELS["lev"][1]}, "lev")
THICKNESS = (DEPTHS * AREA**0.1).drop_attrs().rename("thkcello").assign_attrs(standard_name="cell_thickness")
VOLUME = (THICKNESS * AREA).drop_attrs().rename("volcello").assign_attrs(standard_name="ocean_volume")
MEASURES = {"cell_measures": "area: areacello volume: volcello"}
OCEAN = xr.Dataset(
    {
        "thetao": (("time", "lev", "j", "i"), RNG.normal(size=(20, 3, 4, 5)), MEASURES),
        "lev_bnds": (("lev", "bnds"), [[0.0, 10], [10, 110], [110, 1110]]),
    },
    {"time": pd.date_range("2000", periods=20), **LEVELS, **GRID},
)


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cmip")
    OCEAN.isel(time=slice(12)).to_netcdf(folder / "thetao_1.nc")
    OCEAN.isel(time=slice(12, None)).to_netcdf(folder / "thetao_2.nc")
    for measure in AREA, THICKNESS, VOLUME:
        measure.to_netcdf(folder / f"{measure.name}.nc")
    return folder


@pytest.fixture(autouse=True)
def _here(archive, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(archive, tmp_path / "copy"))


def check(pca, measure, **part):
    data = OCEAN.thetao.isel(part)
    measure = measure.isel(part, missing_dims="ignore").broadcast_like(data[0]).transpose(*data.dims[1:])
    truth = eigenvalues(data.values, multiplier=np.sqrt(measure.values).ravel())
    assert_allclose(pca.explained_variance_, truth[:2], 1e-6)


@pytest.mark.parametrize(
    ("weights", "others", "measure"),
    [
        ("areacello.nc", [], AREA),
        (Path("volcello.nc"), [], VOLUME),
        ({"thetao": "volc*.nc"}, [], VOLUME),
        ("area", ["areacello.nc"], AREA),
        ("area", ["*.nc"], AREA),
        ("volume", ["*.nc"], VOLUME),
        ("volume", ["areacello.nc", "thkcello.nc"], VOLUME),
        ("volume", ["areacello.nc"], AREA * DEPTHS),
    ],
)
def test_measures_in_files_of_their_own(weights, others, measure):
    check(sp.PCA(2, weights=weights).fit([*others, "thetao*.nc"]), measure)


def test_measures_in_a_dataset():
    check(sp.PCA(2, weights="volume").fit(OCEAN.assign(areacello=AREA, thkcello=THICKNESS)), VOLUME)
    repeated = xr.concat(
        [OCEAN.assign(areacello=AREA).isel(time=[n]) for n in range(20)], "time", data_vars="all"
    )
    check(sp.PCA(2, weights="volume", variables="thetao").fit(repeated), AREA * DEPTHS)
    check(sp.PCA(2, weights="area").fit(sp.open("*.nc", "thetao").thetao), AREA)


def test_units_mark_a_measure_only_in_a_file_of_its_own():
    area = AREA.drop_attrs().assign_attrs(units="cm^2").rename("TAREA")
    area.to_netcdf("grid.nc")
    check(sp.PCA(2, weights="grid.nc").fit(OCEAN), AREA)
    check(sp.PCA(2, weights="area").fit(["thetao*.nc", "grid.nc"]), AREA)
    with pytest.raises(sp.InputError, match="needs the cell measure"):
        sp.PCA(2, weights="area").fit(OCEAN.assign_coords(lakes=area))


def test_a_model_needs_the_file_only_once(tmp_path):
    url = f"memory://user:secret@{tmp_path.name}/areacello.nc"
    fsspec.filesystem("memory").put_file("areacello.nc", url)
    pca = sp.PCA(2, weights=url).fit("thetao_1.nc")
    fsspec.filesystem("memory").rm(url)
    pca.save("model.h5"), pca.save("small.h5", state=False)
    assert b"secret" not in Path("model.h5").read_bytes()
    for model in pickle.loads(pickle.dumps(pca)), sp.load("model.h5"), pca:
        check(model.update("thetao*.nc"), AREA)
    check(sp.load("small.h5").fit(OCEAN), AREA)


def test_the_shell():
    def run(words):
        return CliRunner().invoke(main, words.split(), catch_exceptions=False)

    for words in "thetao_1.nc --weights areacello.nc", "thetao_1.nc areacello.nc --weights area":
        assert "is also the input" in run(f"fit {words} -o areacello.nc --overwrite").output
        run(f"fit {words} -k 2 -o model.h5 --overwrite"), run("update model.h5 *.nc")
        check(sp.load("model.h5"), AREA)
    assert "areacello_*.nc" in run("fit thetao_1.nc --weights area -o other.h5").output


def test_a_file_of_multipliers_is_not_rooted():
    (
        np.sqrt(AREA).drop_attrs().to_netcdf("roots.nc"),
        np.sqrt(AREA).assign_attrs(AREA.attrs).to_netcdf("stale.nc"),
    )
    np.save("roots.npy", np.sqrt(VOLUME.values))
    check(sp.PCA(2, weights="roots.nc").fit(OCEAN), AREA)
    check(sp.PCA(2, weights="roots.npy").fit(OCEAN), VOLUME)
    check(sp.PCA(2, weights="stale.nc").fit(OCEAN.assign(areacello=AREA)), AREA)


@pytest.mark.parametrize(
    "part", [{"j": slice(1, 3), "i": [3, 4, 0]}, {"lev": 1}, {"lev": [0, 2], "i": slice(2)}]
)
def test_weights_on_a_larger_grid_are_cut_by_coordinate(part):
    check(sp.PCA(2, weights="volcello.nc").fit(OCEAN.isel(part)), VOLUME, **part)


@pytest.mark.parametrize(
    ("sel", "part"),
    [
        ({"latitude": slice(9, 25)}, {"j": slice(1, 3)}),
        ({"lev": 60, "longitude": slice(39, 70)}, {"lev": 1, "i": slice(2, 4)}),
    ],
)
def test_weights_follow_sel(sel, part):
    roots = np.sqrt(VOLUME).drop_attrs()
    for weights in "volcello.nc", "volume", roots, roots.reset_coords(drop=True), roots.values:
        pca = sp.PCA(2, weights=weights, sel=sel).fit(["thetao_1.nc", "volcello.nc"])
        pca.save("model.h5")
        check(sp.load("model.h5").update("thetao*.nc"), VOLUME, **part)
    check(sp.PCA(2, weights="volume", sel=sel).fit(["thetao*.nc", "areacello.nc"]), AREA * DEPTHS, **part)


def test_the_advice_for_a_volume_gives_the_volume_weighted_modes():
    with_area = OCEAN.assign(areacello=AREA)
    for data in OCEAN, with_area, with_area.assign(volcello=VOLUME):
        with pytest.raises(sp.InputError, match=r"count twice.*weights='volume'"):
            sp.PCA(2, weights=VOLUME).fit(data)
        check(sp.PCA(2, weights=np.sqrt(VOLUME).drop_attrs()).fit(data), VOLUME)
        check(sp.PCA(2, weights="volume").fit(data.assign_coords(volcello=VOLUME)), VOLUME)


def test_refusals():
    os.mkdir("odd")
    AREA.assign_coords(latitude=AREA.latitude + 1).to_netcdf("odd/moved.nc")
    (2 * AREA).assign_attrs(AREA.attrs).to_netcdf("odd/double.nc")
    VOLUME.expand_dims(time=OCEAN.time).to_netcdf("odd/changing.nc")
    changing = OCEAN.assign(volcello=VOLUME * OCEAN.time.dt.day)
    for weights, data, message in [
        ("volume", "thetao*.nc", r"volcello_\*\.nc.*the file of areacello"),
        ("volume", OCEAN.thetao.assign_coords(areacello=AREA), "a DataArray loses"),
        ("volume", changing, "changes along"),
        ("thkcello.nc", OCEAN, "use weights='volume'"),
        ("odd/changing.nc", OCEAN, "changes in time"),
        ("odd/moved.nc", OCEAN, "'latitude' is 0 in the data where it is 1"),
        ("odd/moved.nc", OCEAN.isel(j=[1, 2]), "'j' has length 2"),
        ("odd/*.nc", OCEAN, "names 3 files"),
        ("area", ["thetao*.nc", "odd/moved.nc"], "not on the grid"),
        ("area", ["*.nc", "odd/double.nc"], "differs from another"),
    ]:
        with pytest.raises(sp.InputError, match=message):
            sp.PCA(2, weights=weights).fit(data)
