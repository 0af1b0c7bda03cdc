"""A season whose steps arrive in several files counts once, when it is complete."""

import shutil
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose
from raw_archives import BOX, pressure, write_years

import streampca as sp

WINTER = {"sel": BOX, "months": "DJF", "average": "season"}


def assert_same(model, expected):
    assert model.n_samples_seen_ == expected.n_samples_seen_
    assert_allclose(model.explained_variance_, expected.explained_variance_, rtol=1e-9)
    assert_allclose(model.mean_, expected.mean_, rtol=1e-12)


@pytest.mark.parametrize("feed", ["new file", "folder", "backwards", "twice"])
@pytest.mark.parametrize(("freq", "calendar"), [("D", "standard"), ("MS", "360_day")])
def test_files_one_at_a_time(feed, freq, calendar, tmp_path):
    paths = write_years(pressure(freq, 7, calendar), tmp_path / "all")
    paths, folder = paths[::-1] if feed == "backwards" else paths, tmp_path / "arrived"
    folder.mkdir()
    model = sp.PCA(2, detrend=1, **WINTER)
    for number, path in enumerate(paths):
        path = shutil.copy(path, folder)
        for _ in range(1 + (feed == "twice")):
            model.update(folder if feed == "folder" else path)
        if number == 5:
            model.save(tmp_path / "model.nc")
            model = sp.load(tmp_path / "model.nc")
    assert_same(model, sp.PCA(2, detrend=1, **WINTER).fit(folder))
    assert model.update(folder).report_.last_update.endswith(" 1 waits")
    assert model.report_.added_samples == 0


@pytest.mark.parametrize("seed", range(4))
def test_overlapping_pieces_of_an_ensemble(seed):
    data, random = pressure("D", 4), np.random.default_rng(seed)
    data = xr.concat([data, data[::-1].assign_coords(time=data.time)], pd.Index(["a", "b"], name="run"))
    options = {"dim": ["run", "time"], "sel": BOX, "average": "season"}
    model, edges = (
        sp.PCA(2, **options).fit(data[:, :400]),
        [400, *np.sort(random.integers(401, 1400, 6)), 1461],
    )
    for start, stop in pairwise(edges):
        piece = data[:, start - random.integers(0, 60) : stop]
        piece = piece[::-1, :, ::-1] if random.random() < 0.5 else piece.chunk(time=40)
        for part in [piece] if seed % 2 else [piece[:1], piece[1:]]:
            model.update(part)
    assert_same(model, sp.PCA(2, **options).fit(data))


def test_single_steps_and_batches():
    data = pressure("MS", 5)
    expected, model = sp.PCA(2, **WINTER).fit(data), sp.PCA(2, **WINTER).fit(data[:40])
    for step in data[40:]:
        model.partial_fit(step)
    assert_same(model, expected)
    assert_same(sp.PCA(2, **WINTER).fit(data[start : start + 5] for start in range(0, 60, 5)), expected)


@pytest.mark.parametrize("fill", [np.nan, 0.0])
def test_steps_that_are_announced_wait(fill, tmp_path):
    data, path = pressure("MS", 6)[:62], tmp_path / "slp.zarr"
    encoding = {"slp": {"chunks": (1, 9, 12), "fill_value": fill, "_FillValue": None}}
    data.to_zarr(path, consolidated=False, encoding=encoding)
    shutil.rmtree(path / "slp/c/61")
    model = sp.PCA(2, **WINTER).update(path)
    assert_same(model, sp.PCA(2, **WINTER).fit(data[:61]))
    zarr.open_array(path / "slp")[61] = data[61].values
    assert_same(model.update(path), sp.PCA(2, **WINTER).fit(data))


def test_a_revised_december_is_noticed(tmp_path):
    data = pressure("MS", 5)
    paths = write_years(data, tmp_path / "slp")
    model = sp.PCA(2, **WINTER).fit(paths)
    (data[12:24] + 50).to_netcdf(paths[1])
    with pytest.raises(sp.InputError, match="2 sample"):
        model.update(paths)


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
def test_merging_completes_the_winters_between_models(calendar):
    data = pressure("MS", 9, calendar)
    parts = [sp.PCA(1, **WINTER).fit(part) for part in (data[:36], data[36:73, ::-1], data[73:])]
    assert_same(sp.merge(parts), sp.PCA(1, **WINTER).fit(data))
    assert sp.merge(parts).report_.notes == {"incomplete_periods": 2}
    with pytest.raises(sp.InputError, match="differ in `months`"):
        sp.merge([parts[0], sp.PCA(1, **WINTER | {"months": "JJA"}).fit(data)])


@pytest.mark.parametrize("out", ["index.csv", "index.nc"])
def test_appending_single_months(out, tmp_path):
    data, out = pressure("MS", 6), tmp_path / out
    model = sp.PCA(2, **WINTER).fit(data)
    for start in range(44, 72, 2):
        model.transform(data[start : start + 2], out=out, append=True)
    found = pd.read_csv(out, index_col=0) if out.suffix == ".csv" else xr.load_dataarray(out)
    assert_allclose(found, model.transform(data)[-2:])


def test_an_index_cannot_change_its_sign_halfway(tmp_path):
    data, out = pressure("MS", 3), tmp_path / "index.csv"
    model = sp.PCA(2).fit(data)
    model.transform(data[:20], out=out, append=True)
    with pytest.raises(sp.InputError, match="mode 2 have the other sign"):
        model.flip(2).transform(data, out=out, append=True)
    model.flip(2).transform(data[:20], out=out, overwrite=True)
    model.flip(2).transform(data, out=out, append=True)
    assert_allclose(pd.read_csv(out, index_col=0), model.transform(data) * [1, -1], rtol=1e-5)


def test_years_in_any_order():
    data, model = pressure("MS", 20)[:, :3], sp.PCA(2, **WINTER)
    for year in [*range(0, 20, 2), *range(1, 20, 2)]:
        model.update(data[12 * year : 12 * year + 12])
    assert_same(model, sp.PCA(2, **WINTER).fit(data))


def test_steps_that_can_wait_no_longer_are_reported():
    times = pd.date_range("2000", periods=2400, freq="6h", name="time")
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(2400, 2)), times)
    model = sp.PCA(1, average="day").fit(table[:14])
    with pytest.warns(UserWarning, match="only 512 runs .* 2000-01-04 is let go"):
        model.update(table[16:][times.hour[16:] > 0])


def test_members_that_arrive_unevenly_lose_no_winter():
    data = pressure("MS", 5)
    data = xr.concat([data, 2 * data], pd.Index(["a", "b"], name="member"))
    model = sp.PCA(2, dim=["member", "time"], **WINTER).fit(data[:, :36]).update(data[:1, 36:37])
    with pytest.raises(sp.InputError, match="one member at a time"):
        model.update(data[:, 37:])
    model.update(data[:1, 37:]).update(data[1:, 37:]).update(data[1:, 36:37])
    assert_same(model, sp.PCA(2, dim=["member", "time"], **WINTER).fit(data))


@pytest.mark.parametrize("time", ["time", "valid_time"])
def test_merging_ranges_of_time_of_one_member(time, tmp_path):
    data = pressure("MS", 8).rename(time=time).assign_coords(member="r1")
    parts = [
        sp.PCA(1, sel={**BOX, time: span}, months=months, average="season").fit(data)
        for span, months in ((slice(2000, 2003), "DJF"), (slice(2004, 2007), [1, 2, 12]))
    ]
    sp.merge(parts).save(tmp_path / "model.nc")
    merged = sp.load(tmp_path / "model.nc")
    assert (merged.sel, parts[0].sel[time]) == (BOX, slice(2000, 2003))
    assert_same(merged.refine(data), sp.PCA(1, **WINTER).fit(data))


def test_a_winter_with_no_score_does_not_make_the_state_grow(tmp_path):
    data, out, sizes = pressure("MS", 6), tmp_path / "index.csv", set()
    data[12] = np.nan
    model = sp.PCA(2, **WINTER).fit(data)
    for stop in 36, 48, 48, 60, 72:
        model.transform(data[:stop], out=out, append=True)
        sizes.add((tmp_path / ".index.csv.state").stat().st_size)
    assert max(sizes) < 1.3 * min(sizes)
    assert_allclose(pd.read_csv(out, index_col=0), model.transform(data).dropna("time"))


def test_a_winter_that_lag_holds_back_keeps_its_december():
    data = pressure("MS", 6)
    model = sp.PCA(2, **WINTER).fit(data[:48]).update(data[48:60], lag=1)
    assert model.report_.added_samples == 0
    assert_same(model.update(data[48:]), sp.PCA(2, **WINTER).fit(data))


def test_the_first_files_may_lie_before_the_range_of_time():
    data, model = pressure("MS", 3), sp.PCA(2, sel={"time": slice("2001", None)})
    for start in 0, 12, 24:
        model.update(data[start : start + 12])
    assert_same(model, sp.PCA(2).fit(data[12:]))


def test_winters_are_not_appended_to_months(tmp_path):
    data, out = pressure("MS", 4), tmp_path / "index.csv"
    sp.PCA(2).fit(data).transform(data[:20], out=out, append=True)
    with pytest.raises(sp.InputError, match="of single steps, and the model's of means by season"):
        sp.PCA(2, **WINTER).fit(data).transform(data, out=out, append=True)


@pytest.mark.parametrize("out", ["index.csv", "index.zarr"])
def test_appending_completes_the_last_winter_of_a_fit(out, tmp_path):
    data, model, out = pressure("MS", 6), sp.PCA(2, **WINTER), tmp_path / out
    model.fit_transform(data[:48], out=out)
    model.transform(data[48:], out=out, append=True)
    found = pd.read_csv(out, index_col=0) if out.suffix == ".csv" else sp.open(out)["scores"]
    assert_allclose(found, model.transform(data), rtol=1e-6)


def test_the_first_batch_may_have_none_of_the_months():
    data = pressure("MS", 4)
    model = sp.PCA(2, months="JJA").fit(data[start : start + 4] for start in range(0, 48, 4))
    assert_same(model, sp.PCA(2).fit(data[data.time.dt.season == "JJA"]))
    model = sp.PCA(2, **WINTER).fit(data[start : start + 12] for start in range(0, 48, 12))
    assert model.report_.notes == {"incomplete_periods": 2}
