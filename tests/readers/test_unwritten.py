"""Lost and unwritten chunks are never fitted as the fill value."""

import shutil

import dask.array as da
import h5py
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal
from reference import assert_within, eigenvalues
from zarr.codecs import BytesCodec, ShardingCodec

import streampca as sp
from streampca.readers import read

RANDOM = np.random.default_rng(0)
WARM = RANDOM.normal(280, 1, (200, 20))
RAIN = np.maximum(RANDOM.normal(size=(200, 20)), 0)
RAIN[100:150] = 0


def store(path, values, written=np.s_[:], chunks=(50, 10), **options):
    array = zarr.open_group(path).create_array(
        "v", shape=values.shape, dtype=values.dtype, chunks=chunks, dimension_names=["time", "x"], **options
    )
    array[written] = values[written]
    return array


def opened(path, **options):
    return xr.open_zarr(path, consolidated=False, **options).v


AS_STORED = {
    "path": lambda path: path,
    "sp.open": lambda path: sp.open(path).v[:],
    "handle": lambda path: zarr.open_array(path, path="v", mode="r"),
    "xarray": opened,
    "lazily indexed": lambda path: opened(path, chunks=None),
    "larger blocks": lambda path: opened(path).chunk(-1),
    "engine": lambda path: xr.open_dataset(path, engine="streampca", chunks={}).v + 0,
}
DOORS = AS_STORED | {"computed": lambda path: opened(path) + 1, "dask": lambda path: da.from_zarr(path, "v")}


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("fault", ["lost rows", "lost tile", "unwritten end"])
def test_what_was_never_data_is_refused(tmp_path, door, fault):
    store(tmp_path, WARM, np.s_[:197] if fault == "unwritten end" else np.s_[:])
    if fault == "lost rows":
        shutil.rmtree(tmp_path / "v/c/1")
    elif fault == "lost tile":
        (tmp_path / "v/c/1/1").unlink()
    for call in sp.PCA(2).fit, lambda data: np.asarray(sp.PCA(2).fit(WARM).transform(data)):
        with pytest.raises(sp.InputError, match=r"would read as 0.*absent_chunks='missing'"):
            call(DOORS[door](tmp_path))


@pytest.mark.parametrize("door", DOORS)
def test_a_fill_value_amid_the_data_is_data(tmp_path, door):
    assert store(tmp_path, RAIN).nchunks_initialized == 6
    assert_within(sp.PCA(2).fit(DOORS[door](tmp_path)), eigenvalues(RAIN))


@pytest.mark.parametrize("door", ["path", "handle", "xarray", "lazily indexed"])
@pytest.mark.parametrize("dtype", ["f4", "i2"])
def test_the_advice_works(tmp_path, door, dtype):
    values, written = (10 * WARM).astype(dtype), np.r_[:50, 100:130, 131:190]
    array = store(tmp_path, values, np.s_[:0])
    array.oindex[written] = values[written]
    for choice, truth in ("missing", values[written]), ("fill", array[:]):
        model = sp.PCA(2).fit(sp.open(DOORS[door](tmp_path), absent_chunks=choice))
        assert_within(model, eigenvalues(truth))


def test_a_selection_that_avoids_the_unwritten_part_is_fitted(tmp_path):
    store(tmp_path, WARM, np.s_[:130])
    for data in opened(tmp_path, chunks=None), opened(tmp_path):
        assert_within(sp.PCA(2).fit(data[:130]), eigenvalues(WARM[:130]))


def test_missing_leaves_out_absent_chunks_but_not_stored_zeros(tmp_path):
    store(tmp_path, RAIN)
    model = sp.PCA(2).fit(sp.open(tmp_path, absent_chunks="missing"))
    assert_within(model, eigenvalues(np.delete(RAIN, np.s_[100:150], 0)))


def test_a_chance_zero_neither_excuses_a_lost_chunk_nor_is_refused(tmp_path):
    values = RANDOM.normal(size=(2000, 20))
    values[[5, 900], [0, 19]] = 0
    store(tmp_path, values, chunks=(1000, 10))
    assert_within(sp.PCA(2).fit(tmp_path), eigenvalues(values))
    values[900, 19] = 1
    store(tmp_path, values, chunks=(1000, 10), overwrite=True)
    (tmp_path / "v/c/1/0").unlink()
    with pytest.raises(sp.InputError, match="1 chunk"):
        sp.PCA(2).fit(tmp_path)


@pytest.mark.parametrize("chunks", [(50, 1), (1, 20), (1, 2)])
def test_narrow_chunks(tmp_path, chunks):
    store(tmp_path / "rain", RAIN[90:110], chunks=chunks)
    assert_within(sp.PCA(2).fit(tmp_path / "rain"), eigenvalues(RAIN[90:110]))
    store(tmp_path / "warm", WARM[:60], np.s_[:49], chunks)
    with pytest.raises(sp.InputError, match="would read as 0"):
        sp.PCA(2).fit(tmp_path / "warm")


def test_a_store_that_grows_along_its_last_axis(tmp_path):
    array = zarr.create_array(
        tmp_path, shape=(20, 200), chunks=(10, 50), dtype="f8", dimension_names=["x", "time"]
    )
    array[:, :180] = WARM.T[:, :180]
    with pytest.raises(sp.InputError, match="seems unwritten"):
        sp.PCA(2).fit(tmp_path)
    assert_within(sp.PCA(2).fit(sp.open(tmp_path, absent_chunks="missing")), eigenvalues(WARM[:180]))


def test_packed_data_behind_xarray(tmp_path):
    packing = {"dtype": "i2", "scale_factor": 0.05, "add_offset": 280, "_FillValue": -999, "chunks": (50, 20)}
    xr.Dataset({"v": (("time", "x"), WARM)}).to_zarr(tmp_path, consolidated=False, encoding={"v": packing})
    assert_within(sp.PCA(2).fit(opened(tmp_path)), eigenvalues(opened(tmp_path).values))
    shutil.rmtree(tmp_path / "v/c/1")
    with pytest.raises(sp.InputError, match="would read as 280, which is not its missing value"):
        sp.PCA(2).fit(opened(tmp_path))


def test_a_shard_whose_index_has_no_checksum(tmp_path, values):
    codec = ShardingCodec(chunk_shape=(50, 20), index_codecs=[BytesCodec()])
    array = zarr.create(WARM.shape, store=tmp_path, dtype="f8", chunks=(100, 20), codecs=[codec])
    array[:150] = WARM[:150]
    with pytest.raises(sp.InputError, match="would read as 0"):
        sp.PCA(2).fit(tmp_path)
    assert_array_equal(np.isnan(values(read(tmp_path, absent_chunks="missing"))), array[:] == 0)


def test_unwritten_hdf5_chunks(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", WARM.shape, "f8", chunks=(50, 20))[:130] = WARM[:130]
        with pytest.raises(sp.InputError, match="1 chunk"):
            sp.PCA(2).fit(file["v"])
    with pytest.raises(sp.InputError, match="1 chunk"):
        sp.PCA(2).fit(tmp_path / "a.h5")
    assert_within(sp.PCA(2).fit(sp.open(tmp_path / "a.h5", absent_chunks="missing")), eigenvalues(WARM[:130]))


def test_a_tile_of_counts_may_be_zero_but_whole_samples_may_not(tmp_path):
    counts = RANDOM.integers(1, 50, WARM.shape)
    counts[50:100, 10:] = 0
    store(tmp_path, counts)
    assert_within(sp.PCA(2).fit(tmp_path), eigenvalues(counts))
    shutil.rmtree(tmp_path / "v/c/1")
    with pytest.raises(sp.InputError, match="2 chunk"):
        sp.PCA(2).fit(tmp_path)


def test_a_store_of_one_sample_may_hold_zeros(tmp_path, values):
    rain = RAIN[:1].copy()
    rain[0, :9] = 0
    store(tmp_path, rain, chunks=(1, 20))
    assert_array_equal(values(read(tmp_path)), rain)


def test_rows_lost_within_a_chunk_are_refused_behind_dask(tmp_path):
    array = store(tmp_path, WARM)
    clipped = da.where(da.from_zarr(array) > 281, da.from_zarr(array), 0)
    assert_within(sp.PCA(2).fit(clipped), eigenvalues(clipped.compute()))
    array[60:70] = 0
    for data in da.from_zarr(array), opened(tmp_path) * 2:
        with pytest.raises(sp.InputError, match="seems unwritten"):
            sp.PCA(2).fit(data)
        assert_within(sp.PCA(2).fit(sp.open(data, absent_chunks="fill")), eigenvalues(np.asarray(data)))


@pytest.mark.parametrize("layout", ["contiguous", "in the last chunk", "absent chunks", "virtual"])
def test_room_that_an_hdf5_writer_never_filled(tmp_path, layout):
    path, chunks = tmp_path / "a.h5", {"in the last chunk": (100, 10), "absent chunks": (10, 20)}.get(layout)
    with h5py.File(path, "w") as file:
        if layout == "virtual":
            with h5py.File(tmp_path / "part.h5", "w") as part:
                mapping = h5py.VirtualLayout(WARM.shape, "f8")
                mapping[:170] = h5py.VirtualSource(part.create_dataset("v", data=WARM[:170]))
            file.create_virtual_dataset("v", mapping)
        else:
            file.create_dataset("v", WARM.shape, "f8", chunks=chunks)[:170] = WARM[:170]
    with h5py.File(path) as file:
        for data in path, file["v"], da.from_array(file["v"], chunks=(50, 20)):
            with pytest.raises(sp.InputError, match="would read as 0"):
                sp.PCA(2).fit(data)
    assert_within(sp.PCA(2).fit(sp.open(path, absent_chunks="missing")), eigenvalues(WARM[:170]))


@pytest.mark.parametrize("chunks", [None, (50, 10)])
def test_zeros_that_hdf5_stores_are_data(tmp_path, chunks):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("padded", data=WARM * (np.arange(200) != 7)[:, None], chunks=chunks)
        file.create_dataset("dry", data=RAIN[:150], chunks=chunks)
        for name in file:
            assert_within(sp.PCA(2).fit(file[name]), eigenvalues(file[name][:]))
