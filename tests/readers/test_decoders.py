"""Every reader of raw bytes against the format's own library, on random layouts and regions."""

import gzip
import pickle
import weakref
from contextlib import nullcontext

import h5py
import netCDF4
import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from zarr import codecs

from streampca.errors import InputError
from streampca.readers import contiguous, lazy, read
from streampca.readers.subset import take_along

DTYPES = ["<f4", ">f4", "<f8", ">f8", "<f2", "<i2", ">i4", "u1"]
V3_LAYOUTS = [
    {},
    {"compressors": None},
    {"compressors": codecs.BloscCodec()},
    {"compressors": codecs.GzipCodec()},
    {"compressors": [codecs.ZstdCodec(), codecs.Crc32cCodec()]},
    {"serializer": codecs.BytesCodec(endian="big")},
    {"chunk_key_encoding": {"name": "v2", "separator": "."}},
]
V2_LAYOUTS = [
    {},
    {"compressors": numcodecs.Blosc("lz4")},
    {"compressors": numcodecs.Zlib()},
    {"compressors": numcodecs.LZ4()},
    {"order": "F"},
    {"filters": [numcodecs.Shuffle(1)]},
]


@st.composite
def cases(draw, dtypes=DTYPES):
    shape = draw(st.lists(st.integers(1, 7), min_size=2, max_size=3))
    chunks = tuple(draw(st.integers((size + 2) // 3, size)) for size in shape)
    starts = [draw(st.integers(0, size - 1)) for size in shape]
    region = tuple(slice(a, draw(st.integers(a + 1, size))) for a, size in zip(starts, shape, strict=True))
    data = np.random.default_rng(draw(st.integers(0, 9))).uniform(1, 200, shape)
    return data.astype(draw(st.sampled_from(dtypes))), chunks, region


def check(source, expected, region):
    array = pickle.loads(pickle.dumps(source.fields[0].array))
    assert array.dtype.isnative and array.dtype != np.float16
    assert array[region].dtype == array.dtype
    assert_array_equal(array[region], expected[region])
    assert_array_equal(array[...], expected)


@pytest.mark.parametrize("version, sharded", [(2, False), (3, False), (3, True)])
@given(case=cases(), data=st.data())
def test_zarr(tmp_path_factory, version, sharded, case, data):
    values, chunks, region = case
    layout = dict(data.draw(st.sampled_from(V2_LAYOUTS if version == 2 else V3_LAYOUTS)))
    if sharded:
        shape = tuple(2 * size for size in chunks)
        layout["shards"] = {"shape": shape, "index_location": data.draw(st.sampled_from(["start", "end"]))}
    path = tmp_path_factory.mktemp("zarr") / "a"
    dtype = values.dtype if version == 2 else values.dtype.newbyteorder("=")
    array = zarr.create_array(
        path, shape=values.shape, dtype=dtype, chunks=chunks, zarr_format=version, fill_value=7, **layout
    )
    first = data.draw(st.integers(0, len(values) - 1))
    array[first:] = values[first:]
    check(read(path, absent_chunks="fill"), array[...], region)
    assert read(array).fields[0].chunk_sizes == chunks
    absent = first // chunks[0] * np.prod(np.ceil(np.divide(values.shape, chunks))[1:])
    assert read(path).notes.get("absent_chunks", 0) >= absent


@pytest.mark.parametrize("compression", [None, "gzip", "lzf"])
@given(
    case=cases(),
    chunked=st.booleans(),
    shuffle=st.booleans(),
    checksum=st.booleans(),
    first=st.integers(0, 3),
    unlimited=st.sets(st.integers(0, 2)),
    libver=st.sampled_from(["earliest", "latest"]),
)
def test_hdf5(tmp_path_factory, compression, case, chunked, shuffle, checksum, first, unlimited, libver):
    values, chunks, region = case
    path = tmp_path_factory.mktemp("h5") / "a"
    layout = {"chunks": chunks, "shuffle": shuffle, "fletcher32": checksum, "compression": compression}
    layout["maxshape"] = [None if axis in unlimited else size for axis, size in enumerate(values.shape)]
    with h5py.File(path, "w", libver=libver) as file:
        dataset = file.create_dataset(
            "a", values.shape, values.dtype, fillvalue=7, **(layout if chunked else {})
        )
        dataset[first:] = values[first:]
        expected = dataset[...]
    check(read(path, absent_chunks="fill"), expected, region)


@pytest.mark.parametrize(
    "model", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA", "NETCDF4"]
)
@given(case=cases(["f4", "f8", "i2", "i4"]), unlimited=st.booleans(), neighbour=st.booleans())
def test_netcdf(tmp_path_factory, model, case, unlimited, neighbour):
    values, chunks, region = case
    path = tmp_path_factory.mktemp("nc") / "a"
    dims = ("step", "y", "x")[: values.ndim]
    with netCDF4.Dataset(path, "w", format=model) as file:
        for dim, size in zip(dims, values.shape, strict=True):
            file.createDimension(dim, None if unlimited and dim == "step" else size)
        if neighbour:
            file.createVariable("flag", "i1", "step")[: len(values)] = 1
        layout = {"zlib": True, "chunksizes": chunks} if model == "NETCDF4" else {}
        file.createVariable("a", values.dtype, dims, **layout)[:] = values
    assert read(path).fields[0].dims == dims
    check(read(path), values, region)


@given(case=cases(), order=st.sampled_from("CF"), scratch=st.sampled_from([8, 64, 1 << 20]))
def test_npy(tmp_path_factory, case, order, scratch):
    values, _, region = case
    path = tmp_path_factory.mktemp("npy") / "a.npy"
    np.save(path, np.asarray(values, order=order))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(contiguous, "SCRATCH_BYTES", scratch)
        check(read(path), values, region)


def test_chunks_larger_than_the_cache(tmp_path):
    values = np.random.default_rng(0).normal(size=(2, 700, 401)).astype("f4")
    values[:, ::7] = -999
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("a", data=values, chunks=(1, 700, 401), shuffle=True, compression=1)
        dataset.attrs["_FillValue"] = -999
    check(read(tmp_path / "a.h5"), np.where(values == -999, np.nan, values), (slice(1, 2), slice(3, 90)))


@given(case=cases(["f4"]), data=st.data())
def test_take_keeps_values_and_chunks(tmp_path_factory, case, data):
    values, chunks, _ = case
    array = zarr.create_array(tmp_path_factory.mktemp("take") / "a", data=values, chunks=chunks)
    index = np.array(sorted(data.draw(st.sets(st.integers(0, len(values) - 1), min_size=1))))
    for source in read(values), read(array):
        assert_array_equal(take_along(source, "sample", index).fields[0].array[...], values[index])
        assert_array_equal(
            take_along(source, "sample", np.arange(1, len(values))).fields[0].array[...], values[1:]
        )
    if chunks[0] > 1:
        counts = np.bincount(index // chunks[0])
        assert take_along(read(array), "sample", index).fields[0].chunk_sizes[0] == tuple(counts[counts > 0])


def test_a_buffer_is_used_again_only_when_no_view_of_it_is_left():
    shape, kind = (lazy._REUSED_BYTES // 8, 2), np.dtype("f4")
    with lazy.reusing_buffers():
        first = lazy.new_buffer(shape, kind)
        address, view = first.ctypes.data, first[3:5].T[1].view("i4")
        del first
        second = lazy.new_buffer(shape, kind)
        assert not np.shares_memory(second, view)
        del view
        assert lazy.new_buffer(shape, kind).ctypes.data == address


def test_only_a_temporary_borrows_a_buffer_that_is_far_too_large():
    kind = np.dtype("u1")
    with lazy.reusing_buffers():
        large = lazy.new_buffer((4 * lazy._REUSED_BYTES,), kind).base.base
        assert np.shares_memory(lazy.new_buffer((lazy._REUSED_BYTES,), kind, temporary=True), large)
        assert not np.shares_memory(lazy.new_buffer((lazy._REUSED_BYTES,), kind), large)


def test_a_buffer_that_outlives_the_reuse_keeps_no_other_alive():
    with lazy.reusing_buffers():
        buffers = [lazy.new_buffer((lazy._REUSED_BYTES,), np.dtype("u1")) for _ in range(2)]
    memory = weakref.ref(buffers.pop().base.base.obj)
    assert memory() is None


@pytest.mark.parametrize("context", [nullcontext, lazy.reusing_buffers])
def test_large_buffers_start_on_a_cache_line(context):
    with context():
        assert lazy.new_buffer((lazy._REUSED_BYTES, 3), np.dtype("f4")).ctypes.data % 64 == 0


def test_a_chunk_of_two_gzip_streams(tmp_path):
    values = np.random.default_rng(0).normal(size=(4, 6))
    zarr.create_array(tmp_path / "a", data=values, chunks=(4, 6), compressors=codecs.GzipCodec())
    halves = (gzip.compress(half.tobytes()) for half in np.split(values, 2))
    (tmp_path / "a/c/0/0").write_bytes(b"".join(halves))
    assert_array_equal(read(tmp_path / "a").fields[0].array[...], values)


@pytest.mark.parametrize("codec", [numcodecs.GZip(), numcodecs.Zlib()], ids=["gzip", "zlib"])
@pytest.mark.parametrize("fault", ["empty", "cut", "changed", "short", "long"])
def test_a_damaged_deflated_chunk_is_refused(tmp_path, codec, fault):
    values = np.random.default_rng(0).normal(size=(4, 6))
    zarr.create_array(tmp_path / "a", data=values, chunks=(2, 6), compressors=codec, zarr_format=2)
    good = codec.encode(values[:2])
    damaged = {
        "empty": b"",
        "cut": good[:-3],
        "changed": good[:40] + bytes([good[40] ^ 1]) + good[41:],
        "short": codec.encode(values[:1]),
        "long": codec.encode(values),
    }
    (tmp_path / "a/0.0").write_bytes(damaged[fault])
    with pytest.raises(InputError, match=r"chunk 0\.0"):
        read(tmp_path / "a").fields[0].array[...]


def test_reused_buffers_give_the_same_values(tmp_path, monkeypatch):
    monkeypatch.setattr(lazy, "_REUSED_BYTES", 0)
    values = np.random.default_rng(0).normal(size=(40, 6))
    zarr.create_array(tmp_path / "a", data=values, chunks=(7, 4))
    array, starts = read(tmp_path / "a").fields[0].array, range(0, 40, 9)
    fresh = [array[start : start + 9] for start in starts]
    with lazy.reusing_buffers():
        reused = [array[start : start + 9].copy() for start in starts]
    assert_array_equal(np.concatenate(reused), np.concatenate(fresh))
    assert_array_equal(np.concatenate(fresh), values)
