"""The option `missing_values`, through every door."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import streampca as sp
from streampca.readers import read
from streampca.readers.sparse import SparseArray

_random = np.random.default_rng(0)
CALLS = _random.binomial(2, np.repeat(_random.uniform(size=(3, 12)), 20, axis=0)).astype(np.int8)
CALLS[_random.uniform(size=CALLS.shape) < 0.1] = -1
GAPS = np.where(CALLS == -1, np.nan, CALLS)
FRAME = pd.DataFrame(CALLS, columns=list("abcdefghijkl"))


def saved(path, save):
    save(path)
    return path


DOORS = {
    "array": lambda _: CALLS,
    "dask": lambda _: da.from_array(CALLS, (25, 5)),
    "csr": lambda _: scipy.sparse.csr_array(CALLS.astype(float)),
    "csc": lambda _: scipy.sparse.csc_array(CALLS),
    "frame": lambda _: FRAME,
    "xarray": lambda _: xr.DataArray(CALLS, dims=("sample", "feature")),
    "npy": lambda folder: saved(folder / "g.npy", lambda path: np.save(path, CALLS)),
    "csv": lambda folder: saved(folder / "g.csv", lambda path: FRAME.to_csv(path, index=False)),
    "zarr": lambda folder: saved(folder / "g.zarr", xr.DataArray(CALLS, name="calls").to_zarr),
}


@pytest.mark.parametrize("door", DOORS)
def test_genotypes_with_minus_one(tmp_path, door):
    data = DOORS[door](tmp_path)
    sp.PCA(2, missing="mean").fit(sp.open(data, missing_values=-1)).save(tmp_path / "model.nc")
    model, filled = sp.load(tmp_path / "model.nc"), np.nan_to_num(GAPS - np.nanmean(GAPS, axis=0))
    _, values, modes = np.linalg.svd(filled, full_matrices=False)
    assert_allclose(model.singular_values_, values[:2], rtol=1e-5)
    scores = [
        np.linalg.lstsq(modes[:2, has].T, row[has])[0] for row, has in zip(filled, CALLS >= 0, strict=True)
    ]
    assert_allclose(np.abs(np.asarray(model.transform(data))), np.abs(scores), atol=1e-4)
    assert np.count_nonzero(CALLS == -1) == np.isnan(GAPS).sum()


def test_probabilistic_pca_fills_the_marked_values():
    model = sp.ProbabilisticPCA(2, random_state=0).fit(sp.open(CALLS, missing_values=-1))
    expected = sp.ProbabilisticPCA(2, random_state=0).fit(GAPS)
    assert_allclose(model.impute(CALLS), expected.impute(GAPS), atol=1e-3)


def test_a_small_batch_like_the_last_is_masked_too():
    rows = _random.normal(size=(20, 3))
    model = sp.PCA(2).fit(sp.open(rows, missing_values=-999)).partial_fit(rows[:1]).partial_fit(rows[1:2])
    with pytest.raises(sp.InputError, match="missing"):
        model.partial_fit(np.array([[1.0, -999, 2]]))


def test_a_selection_keeps_the_markers_and_arithmetic_drops_them():
    data = sp.open(CALLS, missing_values=-1)["data"]
    for part in data[:50], data[:50].compute():
        model = sp.PCA(2, missing="mean").fit(part)
        assert_allclose(model.transform(CALLS), model.transform(GAPS), atol=1e-5)
    scores = (model := sp.PCA(2, missing="mean")).fit_transform(data - 1)  # now -1 is a genotype
    assert_allclose(model.transform(GAPS - 1), scores, atol=1e-4)


def test_a_sparse_matrix_stays_sparse_unless_zero_is_missing():
    repeated = scipy.sparse.csr_array(([-1.0, 3, -1], [0, 0, 1], [0, 2, 3]), (2, 2))
    array = read(repeated, missing_values=-1).fields[0].array
    assert isinstance(array, SparseArray)
    assert_array_equal(array[...], [[2, 0], [0, np.nan]])
    assert_array_equal(repeated.data, [-1, 3, -1])
    assert_array_equal(sp.open(repeated, missing_values=0)["data"], [[2, np.nan], [np.nan, -1]])


def test_markers_that_were_rounded(tmp_path):
    rounded = np.float32([[-99.9, -99.8], [1e20, 5]]).astype(float)
    assert_array_equal(np.isnan(sp.open(rounded, missing_values=[-99.9, 1e20])["data"]), [[1, 0], [1, 0]])
    packed = xr.DataArray(np.int16([[-9900, -9901]]), name="t", attrs={"scale_factor": np.float32(0.01)})
    packed.to_netcdf(tmp_path / "t.nc")
    assert_array_equal(np.isnan(sp.open(tmp_path / "t.nc", missing_values=-99)["t"]), [[1, 0]])


def test_words_in_a_text_file(tmp_path):
    (path := tmp_path / "t.csv").write_text("a,b\n1,2\n?,-9.0\nNA,3\n")
    with pytest.raises(sp.InputError, match=r"'\?'.*missing_values="):
        sp.open(path)
    assert_array_equal(np.isnan(sp.open(path, missing_values=["?", "-9"])["data"]), [[0, 0], [1, 1], [1, 0]])


@pytest.mark.parametrize("value", [True, {"a": 1}, [[1]], 1j, b"1"])
def test_what_is_no_marker(value):
    with pytest.raises(sp.InputError, match="missing_values"):
        sp.open(CALLS, missing_values=value)
