"""`transform(append=True)` adds each sample once, and changes nothing that is published."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import streampca as sp

each_format = pytest.mark.parametrize("out", ["index.csv", "index.parquet", "index.nc", "index.zarr"])
table_and_grid = pytest.mark.parametrize("out", ["index.csv", "index.nc"])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def field(times=None, **members):
    times = pd.date_range("2000", periods=12) if times is None else times
    coords = {**members, "time": times, "x": np.arange(8.0)}
    values = np.random.default_rng(0).normal(size=[len(labels) for labels in coords.values()])
    return xr.DataArray(10 + values * np.arange(1, 9), coords, name="slp")


def projected(pca, data):
    return (np.asarray(data) - pca.mean_) @ pca.components_.T


def table(out):
    """Read an output as a table, without the library."""
    if out.endswith((".nc", ".zarr")):
        with xr.open_dataarray(out) as scores:
            labels = scores.isel(mode=0, drop=True).to_dataframe().reset_index().drop(columns="scores")
            return labels.assign(
                **{f"mode_{m}": scores.sel(mode=m).values.ravel() for m in scores.mode.values}
            )
    if out.endswith(".parquet"):
        return pd.read_parquet(out)
    return pd.read_csv(out, sep="\t" if out.endswith(".tsv") else ",")


def values(out):
    return table(out).filter(like="mode_").to_numpy()


def stamps(out):
    paths = Path(out).rglob("*") if os.path.isdir(out) else [Path(out)]
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}


@each_format
def test_files_one_at_a_time_give_the_one_shot_file(out):
    data = field()
    pca = sp.PCA(2).fit(data)
    for number, part in enumerate([slice(0, 1), slice(1, 7), slice(5, 12)]):
        data[part].to_netcdf(f"slp{number}.nc")
        pca.transform(f"slp{number}.nc" if number < 2 else "slp*.nc", out=out, append=True)
    pca.transform("slp*.nc", out=f"once{out}")
    pd.testing.assert_frame_equal(table(out), table(f"once{out}"))
    assert_allclose(values(out), projected(pca, data))
    before = stamps(out)
    pca.transform("slp*.nc", out=out, append=True)
    assert stamps(out) == before


@each_format
def test_published_values_survive_a_new_model_revised_data_and_a_late_time(out):
    data, early = field(), [0, 1, 3, 4]
    pca = sp.PCA(2).fit(data[:6])
    pca.transform(data[early], out=out)
    published, text = values(out), Path(out).read_bytes() if out == "index.csv" else b""
    pca.update(data).transform(data + 1, out=out, append=True)
    expected = projected(pca, data + 1)
    expected[early] = published
    found = table(out)
    assert found["time"].is_monotonic_increasing != bool(text)
    assert not text or Path(out).read_bytes().startswith(text)
    scores = found.sort_values("time").filter(like="mode_").to_numpy()
    assert_array_equal(scores[early], published)
    assert_allclose(scores, expected)


TIMES = {
    "hours": pd.date_range("2000", periods=6, freq="12h"),
    "milliseconds": pd.date_range("2000", periods=6, freq="250ms"),
    "nanoseconds": pd.date_range("2000", periods=6, freq="7ns"),
    "zone": pd.date_range("2020-10-25 00:30", periods=6, freq="h", tz="Europe/Paris"),
    "360_day": xr.date_range("0001-02-28", periods=6, freq="18h", calendar="360_day"),
    "numbers": np.arange(6, dtype="f4") / 10 + 1990,
}


@pytest.mark.parametrize("out", ["index.tsv", "index.parquet", "index.nc"])
@pytest.mark.parametrize("kind", TIMES)
def test_times_of_every_kind_are_recognised(kind, out):
    data = field(TIMES[kind])
    pca = sp.PCA(2).fit(data)
    for stop in (1, 4, 6):
        pca.transform(data[:stop], out=out, append=True)
    pca.transform(data, out=f"once{out}")
    assert_allclose(values(out), projected(pca, data))
    if kind != "nanoseconds" or out != "index.tsv":
        assert table(out)["time"].tolist() == table(f"once{out}")["time"].tolist()


def test_times_are_equal_within_their_rounding():
    data = field(pd.date_range("2000-01-01 00:10", periods=12, freq="h"))
    pca = sp.PCA(2).fit(data)
    pca.transform(data[:8], out="index.csv")
    data.to_netcdf("slp.nc", encoding={"time": {"dtype": "f4", "units": "days since 1990-01-01"}})
    pca.transform("slp.nc", out="index.csv", append=True)
    assert_allclose(values("index.csv"), projected(pca, data))


@table_and_grid
def test_a_single_step_and_a_table_are_appended(out):
    data = field()
    pca = sp.PCA(2).fit(data)
    for step in (0, 1, 1):
        pca.transform(data[step], out=out, append=True)
    pca.transform(data.to_pandas(), out=out, append=True)
    assert_allclose(values(out), projected(pca, data))


@pytest.mark.parametrize("out", ["index.csv", "index.parquet", "index.nc"])
def test_members_and_times_may_arrive_in_any_order(out):
    data, random = field(member=["=a", "01", "c"]), np.random.default_rng(1)
    pca = sp.PCA(2, dim=("member", "time")).fit(data)
    unfinished = data[:2, :3].copy()
    unfinished[1, 1:] = np.nan
    pca.transform(unfinished, out=out, append=True)
    assert table(out)["mode_1"].count() == 4
    for _ in range(3):
        part = data[random.permutation(3)[:2], np.sort(random.permutation(12)[:5])]
        pca.transform(part, out=out, append=True)
    pca.transform(data[2], out=out, append=True)
    pca.transform(data, out=out, append=True)
    found = table(out).replace({"'=a": "=a"}).astype({"time": "M8[ns]"}).set_index(["member", "time"])
    assert len(found) == 36
    assert_allclose(found.loc[data[..., 0].to_series().index], projected(pca, data).reshape(36, 2))


@table_and_grid
def test_leads_and_the_levels_of_an_index_tell_samples_apart(out):
    data = field(step=pd.to_timedelta([0, 6, 48], "h"))
    pca = sp.PCA(2, dim=("step", "time")).fit(data)
    panel = data.assign_coords(step=list("abc")).stack(sample=("time", "step")).T.to_pandas()
    for name, parts in {out: (data[:2, :3], data), f"panel{out}": (panel[:4], panel)}.items():
        for part in parts:
            pca.transform(part, out=name, append=True)
        assert_allclose(np.sort(values(name), axis=0), np.sort(projected(pca, panel), axis=0))


def test_another_member_is_not_taken_for_a_published_one():
    data = field(member=[1, 2])
    pca = sp.PCA(2).fit(data[0])
    for out in ("index.csv", "index.nc"):
        pca.transform(data[0], out=out, append=True)
        with pytest.raises(sp.InputError, match="member"):
            pca.transform(data[1], out=out, append=True)
    for member in (1, 0):
        pca.transform(data[member], out="both.csv", append=True)
    assert_allclose(values("both.csv"), projected(pca, data[::-1]).reshape(24, 2))


@pytest.mark.parametrize("fill", [np.nan, 0.0])
@pytest.mark.parametrize("missing", [None, "project"])
def test_steps_that_are_announced_but_unwritten_wait(fill, missing):
    data = field()
    pca = sp.PCA(2).fit(data)
    encoding = {"slp": {"chunks": (1, 4), "fill_value": fill, "_FillValue": None}}
    data.chunk().to_dataset().to_zarr(
        "slp.zarr", compute=False, encoding=encoding, consolidated=False, safe_chunks=False
    )
    array = zarr.open_array("slp.zarr/slp")
    pca.transform("slp.zarr", out="index.csv", append=True, missing=missing)
    assert not os.path.exists("index.csv")
    array[:5], array[5, :4] = data.values[:5], data.values[5, :4]
    pca.transform("slp.zarr", out="index.csv", append=True, missing=missing)
    assert_allclose(values("index.csv"), projected(pca, data[:5]))
    array[5:] = data.values[5:]
    pca.transform("slp.zarr", out="index.csv", append=True, missing=missing)
    assert_allclose(values("index.csv"), projected(pca, data))


def test_an_empty_step_and_an_unended_line_wait():
    frame = field().to_pandas().rename(columns="x{:g}".format)
    pca = sp.PCA(2).fit(frame)
    Path("log.csv").write_text(frame.drop(frame.index[3]).reindex(frame.index).to_csv()[:-5])
    pca.transform("log.csv", out="index.csv", append=True)
    assert len(table("index.csv")) == 10
    frame.to_csv("log.csv")
    pca.transform("log.csv", out="index.csv", append=True)
    assert_allclose(values("index.csv"), projected(pca, frame)[[0, 1, 2, *range(4, 11), 3, 11]])


def test_only_the_new_chunks_are_read():
    data = field()
    pca = sp.PCA(2).fit(data)
    pca.transform(data[:8], out="index.csv")
    data.chunk(time=4).to_dataset().to_zarr("slp.zarr", consolidated=False)
    Path("slp.zarr/slp/c/0/0").write_bytes(b"damaged")
    Path("slp.zarr/slp/c/1/0").write_bytes(b"damaged")
    pca.transform("slp.zarr", out="index.csv", append=True)
    assert_allclose(values("index.csv"), projected(pca, data))


@pytest.mark.parametrize("out", ["index.csv", "index.zarr"])
def test_writers_at_once_lose_nothing(out):
    data = field()
    pca = sp.PCA(2).fit(data)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda at: pca.transform(data[at : at + 6], out=out, append=True), (0, 3, 6)))
    assert_allclose(table(out).sort_values("time").filter(like="mode_"), projected(pca, data))


@each_format
def test_an_interruption_leaves_the_earlier_file(out, monkeypatch):
    data = field()
    pca = sp.PCA(2).fit(data)
    pca.transform(data[:4], out=out)
    before = stamps(out)

    def interrupt(descriptor):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        pca.transform(data, out=out, append=True)
    assert stamps(out) == before
    assert set(os.listdir()) <= {out, f".{out}.lock", f".{out}.state"}


@pytest.mark.parametrize("out", ["index.csv", "index.parquet", "index.nc"])
def test_other_scores_are_refused(out):
    data = field()
    pca = sp.PCA(2).fit(data)
    pca.transform(data[:4], out=out)
    before = stamps(out)
    cases = [
        (sp.PCA(3).fit(data), data, "2 mode"),
        (pca, data.rename(time="date"), "'time'"),
        (pca, field(member=[1, 2]), "'member'"),
        (pca, data.assign_coords(time=np.arange(12)), "cannot be compared"),
        (pca, data.values, "have none"),
        (pca, data[[4, 5, 5]], "time=2000-01-06"),
    ]
    if out != "index.csv":
        cases += [(sp.PCA(2, whiten=True).fit(data), data, "scaling")]
        cases += [(pca, data.convert_calendar("noleap"), "calendar")]
    if out != "index.nc":
        cases += [(pca, field(pd.date_range("2000", periods=12, tz="Asia/Tokyo")), "time zone")]
    for model, new, message in cases:
        with pytest.raises(sp.InputError, match=message):
            model.transform(new, out=out, append=True)
    assert stamps(out) == before


def test_other_files_are_refused():
    data = field()
    pca = sp.PCA(2).fit(data)
    data.to_netcdf("slp.nc")
    shutil.copy("slp.nc", "copy.nc")
    pca.save("model.nc")
    pca.monitor(data, out="alarms.csv")
    Path("cut.csv").write_text("time,mode_1,mode_2\n2000-01-01,1.5,2.")
    Path("junk.parquet").write_text("junk")
    messages = {
        "slp.nc": "is also the input",
        "copy.nc": "not a file of scores",
        "model.nc": "not a file of scores",
        "alarms.csv": "not a table of scores",
        "cut.csv": "no line end",
        "junk.parquet": "junk.parquet",
    }
    for out, message in messages.items():
        before = Path(out).read_bytes()
        with pytest.raises(sp.InputError, match=message):
            pca.transform("slp.nc", out=out, append=True)
        assert Path(out).read_bytes() == before
    for options, message in [
        ({}, "give `out`"),
        ({"out": "a.csv", "overwrite": True}, "only one"),
        ({"out": "memory://index.zarr"}, "one step"),
    ]:
        with pytest.raises(sp.InputError, match=message):
            pca.transform(data, append=True, **options)


@table_and_grid
def test_gaps_are_counted_where_the_file_has_a_place_for_that(out):
    data = field()
    pca = sp.PCA(2).fit(data)
    data[5, 0] = np.nan
    pca.transform(data[:3], out=f"plain{out}", append=True)
    with pytest.raises(sp.InputError, match=r"time=2000-01-06 has 1 gap.*missing='project'"):
        pca.transform(data, out=f"plain{out}", append=True)
    with pytest.warns(UserWarning, match="1 at time=2000-01-06"):
        pca.transform(data, out=f"plain{out}", append=True, missing="project")
    pca.transform(data[:6], out=out, append=True, missing="project")
    pca.transform(data, out=out, append=True)
    assert table(out)["n_gaps"].tolist() == [0] * 5 + [1] + [0] * 6
    assert_allclose(values(out), values(f"plain{out}"))


@table_and_grid
def test_a_climatology_follows_the_bounds_of_the_new_times(out):
    edges = pd.date_range("2000", periods=37, freq="MS")
    data = field(edges[1:]).to_dataset().assign(bounds=(("time", "end"), np.c_[edges[:-1], edges[1:]]))
    data["time"].attrs["bounds"] = "bounds"
    pca = sp.PCA(2, climatology="month", detrend=True, variables="slp").fit(data)
    for stop in (1, 36):
        pca.transform(data.isel(time=slice(stop)), out=out, append=True)
    pca.transform(data, out=f"once{out}")
    pd.testing.assert_frame_equal(table(out), table(f"once{out}"))


@table_and_grid
def test_a_season_waits_until_all_its_days_are_written(out):
    data = field(pd.date_range("2000-12-01", "2004-03-31"))
    pca = sp.PCA(2, months="DJF", average="season", sel={"x": slice(1, 6)}).fit(data)
    pca.transform(data[:40], out=out, append=True)
    assert not os.path.exists(out)
    winter = data.sel(time=slice("2002-02-28"))
    pca.transform(winter.where(winter["time"] < winter["time"][-1]), out=out, append=True)
    assert len(table(out)) == 1
    pca.transform(data, out=out, append=True)
    pca.transform(data, out=f"once{out}")
    pd.testing.assert_frame_equal(table(out), table(f"once{out}"))
    assert_allclose(values(out), projected(pca, data[:, 1:7].resample(time="QS-DEC").mean()[::4]))
