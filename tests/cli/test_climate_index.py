"""The shell lines of docs/climate.md, against xarray and NumPy."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from raw_archives import in_box, pressure, winters, write_years

import streampca as sp

MANUAL = (Path(__file__).parents[2] / "docs" / "climate.md").read_text()
LINES = re.search(r"```sh\n(.*?)```", MANUAL, re.DOTALL)[1].replace("\\\n", "").splitlines()
FIT, ORIENT, APPEND, *MAPS = (shlex.split(line)[1:] for line in LINES)


def reference(data):
    """The winters' anomalies, the variances of three modes, and the first one's index."""
    means = winters(in_box(data))
    anomalies = means - means[means.time.dt.year >= 1990].mean("time")
    weighted = (anomalies * np.sqrt(np.cos(np.radians(anomalies.lat)))).values.reshape(len(means), -1)
    weighted = weighted[:, ~np.isnan(weighted[0])]
    _, singular, vectors = np.linalg.svd(weighted - weighted.mean(axis=0), full_matrices=False)
    variances = singular[:3] ** 2 / (len(means) - 1)
    index = xr.DataArray(weighted @ vectors[0] / np.sqrt(variances[0]), {"time": means.time})
    pattern = xr.cov(anomalies, index, "time")
    lat, lon = np.radians(pattern.lat), np.radians(pattern.lon + 25)
    nearness = np.sin(lat) * np.sin(np.radians(38)) + np.cos(lat) * np.cos(np.radians(38)) * np.cos(lon)
    sign = np.sign(pattern[nearness.argmax(...)].item())
    return variances, sign * index, sign * pattern


@pytest.mark.parametrize(
    "archive",
    [{"freq": "D"}, {"freq": "MS", "west": -180}, {"freq": "D", "calendar": "360_day", "curvilinear": True}],
    ids=str,
)
def test_from_raw_files_to_the_index_and_its_maps(cli, archive):
    data = pressure(years=9, start="1987", **archive)
    other = (data.shift(time=3).fillna(1e5) / 350).rename("t2m").assign_attrs(units="K")
    write_years(data, Path("slp"))
    write_years(other, Path("t2m"))
    for line in FIT, ORIENT, APPEND, *MAPS:
        cli(*line)
    variances, index, pattern = reference(data)
    assert_allclose(sp.load("nao.nc").explained_variance_, variances, rtol=1e-6)
    assert_allclose(pd.read_csv("index.csv").iloc[:, 1], index, atol=1e-6)
    found = xr.load_dataarray("pattern.nc").sel(mode=1)
    assert_allclose(found, pattern, atol=1e-6 * abs(pattern).max().item())
    maps, field = xr.load_dataset("map.nc").sel(mode=1), winters(other)
    assert_allclose(maps["slope"], xr.cov(field, index, "time"), atol=1e-6 * field.std("time").max().item())
    assert_allclose(maps["correlation"], xr.corr(field, index, "time"), atol=1e-6)
    cli("rotate", "nao.nc", "-o", "rotated.nc")
    cli("refine", "nao.nc", "slp/*.nc")
    assert_allclose(sp.load("nao.nc").transform("slp/*.nc").sel(mode=1), index, atol=1e-6)


@pytest.mark.parametrize("alone", [True, False], ids=["the new file", "all so far"])
def test_files_that_arrive_one_at_a_time(cli, alone):
    paths = write_years(pressure("MS", 9, start="1987"), Path("slp"))
    cli(*FIT)
    cli(*APPEND)
    Path("arrived").mkdir()
    for number, path in enumerate(paths):
        path = shutil.copy(path, "arrived")
        cli("transform", "nao.nc", path if alone else "arrived", "-o", "bulletin.csv", "--append")
        if number == 5:
            cli("fit", "arrived", "-o", "growing.nc", *FIT[4:])
        elif number > 5:
            said = cli.json("update", "growing.nc", path if alone else "arrived")["last_update"]
            assert said == f"added 1 sample, to {1987 + number}-01-15; 1 waits"
    expected, found = pd.read_csv("index.csv", index_col=0), pd.read_csv("bulletin.csv", index_col=0)
    pd.testing.assert_frame_equal(found, expected, atol=1e-9)
    grown, whole = sp.load("growing.nc"), sp.load("nao.nc")
    assert_allclose(abs(grown.transform("slp")), abs(whole.transform("slp")), atol=1e-6)


def test_a_fit_with_no_output_only_prints(cli, field):
    printed = cli.json(
        "fit", "sst.nc", "-k", "2", "--sel", "lon=0,90", "--sel", "time=2001:", "--months", "1,2"
    )
    assert (printed["n_samples"], printed["n_features"]) == (6, 6)
    assert [path.name for path in Path().iterdir()] == ["sst.nc"]


def test_padded_ends_open_ends_and_times_of_day(cli, field):
    printed = cli.json("fit", "sst.nc", "-k", "2", "--sel", "lon=000:090", "--base-period", "2001:")
    assert printed["n_features"] == field[0].sel(lon=slice(0, 90)).size
    assert "finds no time of 2001-01-01 06:00" in cli.error("fit", "sst.nc", "--sel", "time=2001-01-01 06:00")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sel depth=5", "--sel names 'depth'"),
        ("--average day", "--average day cannot be taken"),
        ("--no-center --detrend 1", "--climatology"),
        ("--var months=3", "'months=3'"),
    ],
)
def test_messages_speak_of_flags(cli, field, flags, message):
    assert message in cli.error("fit", "sst.nc", *flags.split())
