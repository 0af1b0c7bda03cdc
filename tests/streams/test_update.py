"""`update` on stores and folders that grow, fill late, move and change."""

import os
import shutil

import netCDF4
import numpy as np
import pandas as pd
import pytest
import reference
import xarray as xr
import zarr

import streampca as sp
from streampca.readers.lazy import LazyArray

DATA = reference.field()


def assert_holds(model, data):
    assert model.n_samples_seen_ == len(data)
    assert model.report_.skipped_samples == 0
    reference.assert_within(model, reference.eigenvalues(data), 1e-9)


def reloaded(model, folder):
    model.save(folder / "model.nc")
    return sp.load(folder / "model.nc")


def write_store(data, path, fill=np.nan, chunks=(10, 3, 4), **options):
    fills = (
        {"_FillValue": fill} if options.get("zarr_format") == 2 else {"fill_value": fill, "_FillValue": None}
    )
    encoding = {"sst": {"chunks": chunks, **fills}}
    data.to_zarr(path, mode="w", encoding=encoding, consolidated=False, **options)


def append(data, path):
    data.to_zarr(path, append_dim="time", consolidated=False)


@pytest.fixture
def values_read(monkeypatch):
    """The number of values in each read of a file's data."""
    sizes, read = [], LazyArray.read

    def counted(self, box):
        values = read(self, box)
        sizes.extend([values.size] * (values.ndim == 3))
        return values

    monkeypatch.setattr(LazyArray, "read", counted)
    return sizes


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "sst").mkdir()
    for start in (30, 60):
        DATA[start : start + 30].to_netcdf(tmp_path / "sst" / f"{start}.nc", unlimited_dims=["time"])
    return tmp_path / "sst"


def started(how, source, **options):
    return getattr(sp.PCA(3, **options), how)(source)


def test_record_of_a_regular_axis_stays_small(tmp_path):
    sizes = []
    for count in (100, 100_000):
        index = pd.date_range("2000", periods=count, freq="h")
        sp.PCA(2).fit(pd.DataFrame(reference.decaying(count, 3), index)).save(tmp_path / "model.nc")
        sizes.append((tmp_path / "model.nc").stat().st_size)
    assert sizes[1] < sizes[0] + 2000


@pytest.mark.parametrize("how", ["fit", "update", "partial_fit"])
def test_growing_store_is_read_only_where_new(tmp_path, values_read, how):
    store = tmp_path / "sst.zarr"
    write_store(DATA[:55], store)
    model = reloaded(started(how, store), tmp_path)
    for start, stop in ((55, 56), (56, 120)):
        append(DATA[start:stop], store)
        values_read.clear()
        model = reloaded(model.update(store), tmp_path)
        # The new steps twice, and once the old ones in the chunk that the append rewrote.
        assert sum(values_read) == 2 * DATA[start:stop].size + DATA[50:start].size
        values_read.clear()
        assert_holds(model.update(store), DATA[:stop])
        assert not values_read


@pytest.mark.parametrize("how", ["fit", "update"])
def test_folder_with_late_and_deleted_files(tmp_path, folder, values_read, how):
    model = reloaded(started(how, folder), tmp_path)
    DATA[:30].to_netcdf(folder / "late.nc")
    values_read.clear()
    model = reloaded(model.update(folder), tmp_path)
    assert sum(values_read) <= 2 * DATA[:30].size
    values_read.clear()
    assert_holds(model.update(folder).update(folder / "30.nc"), DATA[:90])
    assert not values_read
    (folder / "30.nc").unlink()
    DATA[80:].to_netcdf(folder / "overlapping.nc")
    assert_holds(model.update(folder).update(folder), DATA)


@pytest.mark.parametrize(("fill", "zarr_format"), [(np.nan, 2), (np.nan, 3), (0.0, 3)])
def test_announced_steps_wait(tmp_path, fill, zarr_format):
    store = tmp_path / "sst.zarr"
    write_store(DATA[:40], store, fill, zarr_format=zarr_format)
    model = sp.PCA(3).fit(store)
    append(xr.full_like(DATA[40:], fill), store)
    array, filled = zarr.open_array(store / "sst", mode="r+"), np.arange(120) < 40
    for region, complete in (
        (np.s_[0:0], np.s_[:0]),
        (np.s_[40:44], np.s_[40:44]),
        (np.s_[44:60, :3], np.s_[:0]),
        (np.s_[80:90], np.s_[80:90]),
        (np.s_[44:60, 3:], np.s_[44:60]),
        (np.s_[60:80], np.s_[60:80]),
        (np.s_[90:], np.s_[90:]),
    ):
        array[region], filled[complete] = DATA.values[region], True
        model = reloaded(model.update(store), tmp_path)
        assert_holds(model, DATA[filled])
        assert model.report_.notes.get("waiting_samples", 0) == (~filled).sum()
        if filled.sum() == 54:
            assert_holds(model.refine(store), DATA[filled])


@pytest.mark.parametrize(
    ("how", "options"),
    [
        *(("fit", {"solver": solver}) for solver in ("covariance", "gram", "randomized", "incremental")),
        ("partial_fit", {}),
        ("fit", {"window": 100}),
    ],
)
def test_steps_that_a_fit_skipped_are_added_once_filled(tmp_path, how, options):
    store, data = tmp_path / "sst.zarr", DATA[:40].copy()
    data[10:13] = data[35:] = np.nan
    write_store(data, store)
    model = getattr(sp.PCA(20, **options), how)(store).update(store)
    for rows in (slice(10, 13), slice(35, 40)):
        zarr.open_array(store / "sst", mode="r+")[rows] = DATA.values[rows]
    assert_holds(model.update(store), DATA[:40])


def test_zeros_that_are_data_wait_only_for_a_later_step(tmp_path):
    store, rain = tmp_path / "rain.zarr", np.maximum(reference.field(land=False) - 285, 0)
    rain[[70, 99]] = 0
    write_store(rain[:60], store, 0.0)
    model = sp.PCA(3).fit(store)
    append(rain[60:100], store)
    assert_holds(model.update(store), rain[:99])
    append(rain[100:], store)
    assert_holds(model.update(store), rain)


def test_packed_store_with_absent_chunks(tmp_path):
    store = tmp_path / "sst.zarr"
    packing = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 285.0, "_FillValue": -32768}
    DATA.to_zarr(store, encoding={"sst": {"chunks": (10, 6, 8), **packing}}, consolidated=False)
    stored, array = (
        xr.open_zarr(store, consolidated=False).sst.values,
        zarr.open_array(store / "sst", mode="r+"),
    )
    raw = array[:]
    model = sp.PCA(3).fit(sp.open(store).sst[:60])
    array[75:] = array.fill_value
    assert_holds(model.update(store), stored[:75])
    array[75:] = raw[75:]
    assert_holds(model.update(store), stored)


@pytest.mark.parametrize("how", ["fit", "update"])
@pytest.mark.parametrize("options", [{}, {"window": 200}])
def test_files_may_be_touched_copied_moved_and_appended_to(tmp_path, folder, how, options):
    model = started(how, folder, **options)
    os.utime(folder / "30.nc", (1, 1))
    assert_holds(model.update(folder), DATA[30:90])
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy)
    (copy / "30.nc").rename(copy / "renamed.nc")
    assert_holds(model.update(copy), DATA[30:90])
    for stop in (100, 120):
        DATA[60:stop].to_netcdf(copy / "60.nc")
        assert_holds(model.update(copy), DATA[30:stop])
        (copy / "renamed.nc").unlink(missing_ok=True)


@pytest.mark.parametrize("how", ["fit", "update"])
@pytest.mark.parametrize("change", ["one value", "shorter", "revised and longer", "another member"])
def test_changed_file_is_an_error(folder, how, change):
    model, source = started(how, folder), folder
    if change == "one value":
        with netCDF4.Dataset(folder / "60.nc", "a") as file:
            file["sst"][(7, *np.argwhere(DATA[0].notnull().values)[0])] += 0.1
    elif change == "another member":
        reference.field(seed=1)[30:90].to_netcdf(source := folder.parent / "other.nc")
    else:
        (DATA[60:80] if change == "shorter" else DATA[60:] + 0.1).to_netcdf(folder / "60.nc")
    with pytest.raises(sp.InputError, match=r"(60|other)\.nc.* changed"):
        model.update(source)
    assert_holds(model, DATA[30:90])


@pytest.mark.parametrize("row", [3, 53])
def test_store_may_be_copied_but_not_changed(tmp_path, row):
    write_store(DATA[:55], tmp_path / "sst.zarr")
    model = sp.PCA(3).fit(tmp_path / "sst.zarr")
    copy = shutil.copytree(tmp_path / "sst.zarr", tmp_path / "copy.zarr", copy_function=shutil.copy)
    assert_holds(model.update(copy), DATA[:55])
    zarr.open_array(copy / "sst", mode="r+")[row] += 1
    with pytest.raises(sp.InputError, match="changed"):
        model.update(copy)


@pytest.mark.parametrize("how", ["fit", "update", "partial_fit", "window"])
def test_change_in_the_last_chunk_is_seen_despite_an_append(tmp_path, how):
    store = tmp_path / "sst.zarr"
    write_store(DATA[:53], store)
    model = started(how if hasattr(sp.PCA, how) else "fit", store, window=200 if how == "window" else None)
    for start, stop in ((53, 56), (56, 64), (64, 66)):
        append(DATA[start:stop], store)
        array = zarr.open_array(store / "sst", mode="r+")
        array[start - 2] += 0.1
        with pytest.raises(sp.InputError, match=r"sst\.zarr has changed"):
            model.update(store)
        array[start - 2] = DATA.values[start - 2]
        assert_holds(model := reloaded(model.update(store), tmp_path), DATA[:stop])


@pytest.mark.parametrize("suffix", ["npy", "csv", "parquet"])
def test_files_without_times_are_known_by_file_and_row(tmp_path, suffix):
    values, parts = reference.decaying(120, 5), tmp_path / "parts"
    parts.mkdir()

    def write(name, rows):
        frame, path = pd.DataFrame(values[rows], columns=list("abcde")), parts / f"{name}.{suffix}"
        np.save(path, values[rows]) if suffix == "npy" else getattr(frame, f"to_{suffix}")(path, index=False)

    write("b", slice(40))
    model = sp.PCA(3).fit(parts)
    write("a", slice(40, 80))
    assert_holds(model.update(parts).update(parts), values[:80])
    write("a", slice(40, 120))
    assert_holds(model.update(parts), values)
    assert_holds(model.update(shutil.copytree(parts, tmp_path / "copy", copy_function=shutil.copy)), values)


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_one_map_a_file(tmp_path, calendar):
    data = DATA[:12].assign_coords(time=xr.date_range("2000", periods=12, freq="MS", calendar=calendar))
    paths = [tmp_path / f"{step}.nc" for step in range(12)]
    for path, step in zip(paths, data, strict=True):
        step.to_netcdf(path)
    model = sp.PCA(3).fit(paths[:8]).update(paths[9]).update(paths[9]).update(paths[2]).update(data[10])
    assert_holds(model.update(paths), data)


def test_store_at_a_url(tmp_path):
    store, model = f"memory://{tmp_path.name}/sst.zarr", f"memory://{tmp_path.name}/model.nc"
    write_store(DATA[:55], store)
    sp.PCA(3).fit(store).save(model)
    append(DATA[55:], store)
    assert_holds(updated := sp.load(model).update(store).update(store), DATA)
    zarr.open_array(f"{store}/sst", mode="r+")[3] += 1
    with pytest.raises(sp.InputError, match="changed"):
        updated.update(store)


def test_several_variables_wait_for_each_other(tmp_path):
    data = xr.Dataset({"sst": DATA, "ice": reference.field(seed=1)})
    data.assign(ice=data.ice.where(data.time < data.time[100])).to_zarr(
        tmp_path / "both.zarr", consolidated=False
    )
    values = np.concatenate([data.sst, data.ice], axis=1)
    model = sp.PCA(3, variables=["sst", "ice"]).fit(data.isel(time=slice(60)))
    assert_holds(model.update(tmp_path / "both.zarr"), values[:100])
    data.to_zarr(tmp_path / "both.zarr", mode="w", consolidated=False)
    assert_holds(model.update(tmp_path / "both.zarr"), values)


def test_table_whose_rows_share_times(tmp_path):
    values, times = reference.decaying(90, 4), pd.date_range("2000", periods=30).repeat(3).rename("time")
    frame = pd.DataFrame(values, times, list("abcd"))
    frame[40:70].to_csv(tmp_path / "b.csv")
    model = sp.PCA(3).fit(tmp_path)
    frame[:40].to_csv(tmp_path / "a.csv")
    frame[70:].to_csv(tmp_path / "c.csv")
    assert_holds(model.update(tmp_path).update(tmp_path), values)


def test_file_that_revises_absorbed_times_is_an_error(folder):
    model = sp.PCA(3).fit(sp.open(folder, duplicates="last"))
    (DATA[80:] + 1).to_netcdf(folder / "90.nc")
    with pytest.raises(sp.InputError, match="changed"):
        model.update(folder)


def test_labelled_data_in_memory():
    model = sp.PCA(3).fit(DATA[:50]).partial_fit(DATA[50:60])
    assert_holds(model.update(DATA[40:100]).update(DATA).update(DATA.chunk()), DATA)
    with pytest.raises(sp.InputError, match="changed"):
        model.update(reference.field(seed=1))
    with pytest.raises(sp.InputError, match="partial_fit"):
        sp.PCA(2).update(np.ones((4, 3)))


@pytest.mark.parametrize("dims", [("member", "time"), ("time", "member")])
def test_ensemble_grows_in_time_and_in_members(dims):
    data = xr.concat(
        [reference.field(40, seed=seed) for seed in range(3)], pd.Index(list("abc"), name="member")
    )
    model = sp.PCA(3, dim=dims).fit(data[:2, :20]).update(data[:2, :30]).update(data).update(data)
    assert_holds(model, data.values.reshape(120, -1))


@pytest.mark.parametrize("option", ["window", "half_life"])
def test_late_member_needs_forgetting_by_time(option):
    data = xr.concat(
        [reference.field(30, seed=seed) for seed in range(3)], pd.Index(list("abc"), name="member")
    )
    model = sp.PCA(3, dim=("time", "member"), **{option: 60}).fit(data[:2, :20]).update(data[:2])
    with pytest.raises(sp.InputError, match="use a duration"):
        model.update(data)
    model.set_params(**{option: "300D"})
    expected = model.fit(data).explained_variance_
    np.testing.assert_allclose(model.fit(data[:2]).update(data).explained_variance_, expected)


def test_reader_options_are_kept(tmp_path, folder):
    data = DATA.assign_attrs(valid_range=[0.0, 285.0])
    for name, rows in (("30", slice(60)), ("60", slice(60, 120))):
        data[rows].to_netcdf(folder / f"{name}.nc")
    model = reloaded(sp.PCA(3).fit(sp.open(folder / "30.nc", valid_range=False)), tmp_path)
    assert_holds(model.update(folder), DATA)


def test_modes_keep_their_orientation(tmp_path):
    angles = np.radians(np.linspace(-20, -110, 10))
    random, times = np.random.default_rng(0), pd.date_range("2000", periods=2000)
    rows = [np.outer(random.normal(size=200), [np.cos(angle), np.sin(angle)]) for angle in angles]
    data = pd.DataFrame(np.concatenate(rows), times)
    model = sp.PCA(1, half_life=50).fit(data[:200])
    for stop in range(400, 2001, 200):
        before = model.components_[0]
        model = reloaded(model.update(data[:stop]), tmp_path)
        assert before @ model.components_[0] > 0.9
    assert model.refine(data).components_[0, 1] < -0.9


def test_saving_over_another_update_is_refused(tmp_path):
    first, second = reloaded(sp.PCA(3).fit(DATA[:40]), tmp_path), sp.load(tmp_path / "model.nc")
    first.update(DATA[40:80]).save(tmp_path / "model.nc")
    with pytest.raises(sp.InputError, match="replaced since"):
        second.update(DATA[80:]).save(tmp_path / "model.nc")
    assert_holds(sp.load(tmp_path / "model.nc"), DATA[:80])


@pytest.mark.parametrize("chunks", [None, {}])
@pytest.mark.parametrize("packing", [{}, {"scale_factor": 0.5, "add_offset": 10.0}])
def test_unwritten_steps_of_a_store_that_xarray_opened_wait(tmp_path, chunks, packing):
    stored = np.random.default_rng(0).integers(1, 999, (40, 6)).astype("i2" if packing else "f4")
    path = tmp_path / "x.zarr"
    xr.Dataset(coords={"time": xr.date_range("2000", periods=40)}).to_zarr(path, consolidated=False)
    layout = {"chunks": (10, 6), "dimension_names": ("time", "x"), "attributes": packing, "fill_value": 0}
    array = zarr.open_group(path).create_array("v", shape=stored.shape, dtype=stored.dtype, **layout)
    model = sp.PCA(3)
    for end in (15, 30, 40):
        array[:end] = stored[:end]
        model.update(xr.open_zarr(path, chunks=chunks, consolidated=False).v)
        assert model.n_samples_seen_ == end
    reference.assert_within(model, reference.eigenvalues(stored * packing.get("scale_factor", 1.0)))
