import anndata
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from reference import assert_within, eigenvalues

import streampca as sp
from streampca.solvers import fit
from streampca.solvers.sparse_krylov import SparseKrylovSolver

MATRIX = (
    scipy.sparse.random_array((3000, 400), density=0.05, rng=np.random.default_rng(0))
    * np.arange(1, 401) ** -0.5
).tocsr()


@pytest.fixture(autouse=True)
def only_sparse(monkeypatch):
    monkeypatch.setattr(fit, "SOLVERS", [SparseKrylovSolver])


@pytest.fixture
def path(tmp_path):
    anndata.AnnData(scipy.sparse.csr_matrix(MATRIX)).write_h5ad(path := tmp_path / "cells.h5ad")
    return path


@pytest.mark.parametrize("door", ["path", "dask", "persisted"])
def test_sparse_rows_on_workers(client, path, door):
    data = path if door == "path" else da.from_array(MATRIX, (700, -1), asarray=False, name=False)
    data = client.persist(data) if door == "persisted" else data
    model = sp.PCA(5).fit(data)
    assert_within(model, truth := eigenvalues(MATRIX.toarray()))
    np.testing.assert_allclose(np.asarray(model.transform(data)).var(axis=0, ddof=1), truth[:5], 1e-6)


def test_a_sparse_fit_resumes(path, tmp_path, stopped_at_the_end):
    stopped_at_the_end(model := sp.PCA(5), path, kept := tmp_path / "kept")
    assert_within(model.fit(path, checkpoint=kept), eigenvalues(MATRIX.toarray()))
