"""Sparse matrices of every format stay sparse on their way to a source, and have the right values."""

import pickle
import tracemalloc

import dask
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_within, eigenvalues

import streampca as sp
from streampca.readers import read, sparse_formats
from streampca.readers.sparse import CsrArray, SparseArray, SparseSubset
from streampca.readers.subset import take


def counts(n=60, p=11, seed=0):
    rng = np.random.default_rng(seed)
    return rng.poisson(3 * np.arange(1, p + 1), (n, p)) * (rng.random((n, p)) < 0.3)


def values_of(source):
    (field,) = source.fields
    assert isinstance(field.array, SparseArray)
    return field.array.rows(0, field.array.shape[0]).toarray()


@pytest.fixture(autouse=True)
def _small_pages(monkeypatch):
    for name, size in ("CONVERTED_AT_ONCE", 50), ("PAGE", 16), ("_BUCKET_ROWS", 7):
        monkeypatch.setattr(sparse_formats, name, size)


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "lil", "dok", "bsr", "dia"])
def test_scipy_formats(layout, kind):
    dense = counts()
    matrix = getattr(scipy.sparse, f"{layout}_{kind}")(dense)
    np.testing.assert_array_equal(values_of(read(matrix)), dense)
    assert_within(sp.PCA(3).fit(matrix), eigenvalues(dense))


@given(
    st.integers(1, 90),
    st.integers(1, 40),
    st.integers(0, 5000),
    st.sampled_from(["coo", "csc"]),
    st.sampled_from(["i4", "i8"]),
    st.sampled_from(["i2", "f4", "f8"]),
)
def test_entries_in_any_order_with_repeats(n, p, count, layout, index_type, dtype):
    rng = np.random.default_rng(count)
    rows, columns = (rng.random(count) ** 3 * n).astype(index_type), rng.integers(0, p, count, index_type)
    data, dense = rng.integers(0, 4, count).astype(dtype), np.zeros((n, p))
    np.add.at(dense, (rows, columns), data)
    if layout == "coo":
        matrix = scipy.sparse.coo_array((data, (rows, columns)), (n, p))
    else:
        indptr = np.append(0, np.bincount(columns, minlength=p).cumsum()).astype(index_type)
        order = np.argsort(columns)
        matrix = scipy.sparse.csc_array((data[order], rows[order], indptr), (n, p))
    before, source = matrix.data.copy(), read(matrix)
    np.testing.assert_array_equal(values_of(source), dense)
    np.testing.assert_array_equal(matrix.data, before)
    kept = [np.flatnonzero(rng.random(size) < 0.6) for size in (n, p)]
    subset = take(source, dict(zip(("sample", "feature"), kept, strict=True)))
    np.testing.assert_array_equal(values_of(subset), dense[np.ix_(*kept)])
    np.testing.assert_array_equal(values_of(take(source, {"sample": slice(n // 2, n)})), dense[n // 2 :])


def test_pydata_sparse():
    sparse, dense = pytest.importorskip("sparse"), counts().astype(float)
    csr, csc = scipy.sparse.csr_array(dense), scipy.sparse.csc_array(dense)
    coo = sparse.COO.from_numpy(dense)
    for matrix in coo, sparse.GCXS.from_scipy_sparse(csr), sparse.GCXS.from_scipy_sparse(csc):
        np.testing.assert_array_equal(values_of(read(matrix)), dense)
    np.testing.assert_array_equal(values_of(read(xr.DataArray(coo, dims=("cell", "gene")))), dense)
    assert_within(sp.PCA(3, dim="gene").fit(xr.DataArray(coo, dims=("cell", "gene"))), eigenvalues(dense.T))
    filled = sparse.COO(coo.coords, coo.data, coo.shape, fill_value=7.0)
    assert_within(sp.PCA(3).fit(filled), eigenvalues(np.where(dense, dense, 7)))


def test_a_frame_of_sparse_columns():
    dense = counts().astype(float)
    frame = pd.DataFrame(dense).add_prefix("w")
    zeros = frame.astype(pd.SparseDtype(float, 0)).assign(title="text")
    np.testing.assert_array_equal(values_of(read(zeros)), dense)
    model = sp.PCA(3).fit(zeros)
    np.testing.assert_allclose(model.transform(zeros.iloc[:, ::-1]), model.transform(dense), atol=1e-9)
    with pytest.raises(sp.InputError, match="missing"):
        sp.PCA(3).fit(frame.where(frame > 0).astype(pd.SparseDtype(float)))


@pytest.mark.parametrize("compressed", [True, False])
def test_npz_files(tmp_path, compressed):
    parts = [counts(seed=seed) for seed in range(3)]
    for number, (part, layout) in enumerate(zip(parts, ("csr", "csc", "coo"), strict=True)):
        scipy.sparse.save_npz(
            tmp_path / f"{number}.npz", scipy.sparse.coo_array(part).asformat(layout), compressed
        )
    dense, source = np.concatenate(parts), read(tmp_path)
    np.testing.assert_array_equal(values_of(source), dense)
    np.testing.assert_array_equal(values_of(pickle.loads(pickle.dumps(source))), dense)
    model = sp.PCA(3).fit(tmp_path / "0.npz").update(tmp_path / "*.npz").update(tmp_path)
    assert model.n_samples_seen_ == len(dense)
    assert_within(model, eigenvalues(dense))
    np.testing.assert_allclose(model.transform(tmp_path / "1.npz"), model.transform(parts[1]), atol=1e-9)


def test_many_files_share_the_runs_of_one(tmp_path, monkeypatch):
    monkeypatch.setattr(SparseArray, "most_runs", 20)
    parts = [scipy.sparse.csr_array(counts(seed=seed)) for seed in range(5)]
    for number, part in enumerate(parts):
        scipy.sparse.save_npz(tmp_path / f"{number}.npz", part.tocsc() if number % 2 else part)
    edges, before = read(tmp_path).fields[0].array.runs
    assert 20 <= len(edges) - 1 <= 25
    np.testing.assert_array_equal(before, scipy.sparse.vstack(parts, "csr").indptr[edges])


def test_faulty_npz_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matrix = scipy.sparse.csc_array(counts())
    scipy.sparse.save_npz("a.npz", matrix), scipy.sparse.save_npz("narrow.npz", matrix[:, :5])
    scipy.sparse.save_npz("blocks.npz", matrix.tobsr()), np.save("dense.npy", counts())
    (tmp_path / "cut.npz").write_bytes((tmp_path / "a.npz").read_bytes()[:-200])
    matrix.indices[3] = 60
    scipy.sparse.save_npz("wrong.npz", matrix)
    for data, message in [
        (["a.npz", "narrow.npz"], "narrow.npz has 5 columns"),
        (["a.npz", "dense.npy"], "dense.npy is not a sparse"),
        (["dense.npy", "a.npz"], "a.npz holds a sparse matrix"),
        ("blocks.npz", "BSR format.*load_npz"),
        ("cut.npz", "cannot read .*cut.npz"),
        ("wrong.npz", "wrong.npz .* damaged"),
    ]:
        with pytest.raises(sp.InputError, match=message):
            sp.PCA(2).fit(data)
    with dask.config.set({"temporary-directory": "dense.npy"}), pytest.raises(sp.InputError, match="scratch"):
        values_of(read("a.npz"))


@pytest.mark.parametrize("wanted", ["a strip", "columns", "rows"])
def test_a_small_part_is_read_without_holding_the_rest(wanted):
    dense = np.random.default_rng(0).integers(1, 100, (4000, 1000), np.int8)  # 32 MB as floats
    matrix = scipy.sparse.csr_array(dense)
    array = CsrArray(matrix.data, matrix.indices, matrix.indptr, matrix.shape, "the matrix")
    tracemalloc.start()
    try:
        if wanted == "a strip":
            found, expected = array[3:3990, 5:9], dense[3:3990, 5:9]
        elif wanted == "columns":
            found, expected = SparseSubset(array, None, np.array([7, 2]))[:], dense[:, [7, 2]]
        else:
            found = SparseSubset(array, np.arange(0, 4000, 100), None).rows(0, 40).toarray()
            expected = dense[::100]
        assert tracemalloc.get_traced_memory()[1] < 8e6
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(found, expected)
