"""Sparse counts, as of cells by genes and documents by words: modes and scores, beside ARPACK and scanpy."""

import json
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import scipy.sparse
from scipy.optimize import brentq
from scipy.sparse.linalg import LinearOperator, eigsh

from benchmarks import ours
from benchmarks.race import Race, with_scores

SLAB = 10_000


@dataclass(frozen=True)
class Counts:
    """log(1 + count) in float32 CSR. Each row is drawn from one of some profiles, to a depth of its own.

    There are fewer profiles than modes, so the last modes are noise and their eigenvalues nearly equal.

    Attributes:
        density: the share of the values that are stored.
        zipf: whether the columns' rates fall as one over their rank, as words do. Else they are log-normal.
        format: "npz", or "h5ad", "gzip.h5ad" or "zarr" as anndata writes them.
    """

    shape: tuple[int, int]
    density: float
    profiles: int
    format: str = "npz"
    zipf: bool = False

    def scaled(self, scale):
        return replace(self, shape=(max(round(self.shape[0] * scale), 500), self.shape[1]))

    def generate(self):
        (n, p), rng = self.shape, np.random.default_rng(0)
        rates = rng.permutation(1 / np.arange(3, p + 3)) if self.zipf else rng.lognormal(0, 1, p)
        markers = rng.random((self.profiles, p)) < 0.1
        rates = rates * np.exp(markers * rng.normal(0, 1.2, markers.shape))
        rates /= rates.sum(axis=1, keepdims=True)
        depth = brentq(lambda depth: -np.expm1(-depth * rates).mean() - self.density, 1, 1e9)
        ends, shares, slabs = rates.cumsum(axis=1), rng.dirichlet(np.full(self.profiles, 3.0)), []
        for count in np.diff([*range(0, n, SLAB), n]):
            draws = rng.poisson(depth * rng.lognormal(-0.02, 0.2, count))
            rows, profile = np.repeat(np.arange(count), draws), rng.choice(self.profiles, count, p=shares)
            columns = np.empty(len(rows), np.int32)
            for number, end in enumerate(ends):
                own = profile[rows] == number
                columns[own] = np.searchsorted(end[:-1], rng.random(own.sum()))
            places = rows.astype(np.int32), columns
            slabs.append(
                scipy.sparse.csr_matrix((np.ones(len(rows), np.float32), places), (count, p)).log1p()
            )
        return scipy.sparse.vstack(slabs, format="csr")

    def make(self, folder):
        name = f"counts-{self.shape[0]}x{self.shape[1]}-{self.density}-{self.profiles}.{self.format}"
        if not (path := Path(folder) / name).exists():
            with tempfile.TemporaryDirectory(prefix="unfinished-", dir=folder) as unfinished:
                _write(self.generate(), Path(unfinished, name))
                Path(unfinished, name).rename(path)
        return path


def _write(matrix, path):
    import anndata

    if path.suffix == ".npz":
        scipy.sparse.save_npz(path, matrix, compressed=False)
    elif path.suffix == ".zarr":
        anndata.AnnData(matrix).write_zarr(path)
    else:
        anndata.AnnData(matrix).write_h5ad(path, compression="gzip" if "gzip" in path.name else None)


def matrix(path):
    import anndata

    if path.suffix == ".npz":
        return scipy.sparse.load_npz(path)
    return (anndata.read_zarr if path.suffix == ".zarr" else anndata.read_h5ad)(path).X


def eigenvalues(path, k):
    cache = path.with_name(f"{path.name}.centred-{k}.json")
    if not cache.exists():
        values = matrix(path).astype(np.float64)
        (n, p), mean = values.shape, np.asarray(values.mean(axis=0)).ravel()
        scatter = LinearOperator(
            (p, p), lambda v: values.T @ (values @ v) - n * mean * (mean @ v), dtype=float
        )
        found = eigsh(scatter, k, ncv=4 * k, tol=1e-10, v0=np.ones(p), return_eigenvectors=False)
        cache.write_text(json.dumps((np.sort(found)[::-1] / (n - 1)).tolist()))
    return np.array(json.loads(cache.read_text()))


def scikit_learn(job):
    from sklearn.decomposition import PCA

    values, pca = matrix(job.path), PCA(job.k, svd_solver="arpack", random_state=0)
    return lambda: with_scores(pca, pca.fit_transform(values))


def _lazily(path):
    import anndata
    import h5py
    import zarr

    store = zarr.open_group(path, mode="r") if path.suffix == ".zarr" else h5py.File(path)
    return anndata.experimental.read_elem_lazy(store["X"], chunks=(2 * SLAB, -1))


def scanpy(solver, job, *, lazy=False):
    import anndata
    import scanpy

    def run(values):
        scanpy.pp.pca(data := anndata.AnnData(values), job.k, svd_solver=solver)
        return with_scores(
            SimpleNamespace(explained_variance_=data.uns["pca"]["variance"]), data.obsm["X_pca"]
        )

    return (lambda: run(_lazily(job.path))) if lazy else partial(run, matrix(job.path))


IN_MEMORY = {
    "streampca": ours.fit(matrix, preload=True, scores=True),
    "scikit-learn": scikit_learn,
    "scanpy, ARPACK": partial(scanpy, "arpack"),
}
# It holds a matrix of features by features, so it runs only where those are few.
COVARIANCE = {"scanpy, covariance": partial(scanpy, "covariance_eigh")}
FROM_FILE = {
    "streampca": ours.fit(scores=True),
    "scanpy, Dask": partial(scanpy, "covariance_eigh", lazy=True),
}
CELLS = Counts((100_000, 2000), 0.07, 40)
MILLION = replace(CELLS, shape=(1_000_000, 2000))
RACES = [
    Race(f"sparse/{name}", workload, contenders, {"n_components": modes}, reference=eigenvalues)
    for name, workload, modes, contenders in (
        ("cells", CELLS, 50, IN_MEMORY | COVARIANCE),
        ("genes", Counts((30_000, 20_000), 0.05, 40), 50, IN_MEMORY),
        ("words", Counts((100_000, 50_000), 0.002, 80, zipf=True), 100, IN_MEMORY),
        ("ratings", Counts((400_000, 8000), 0.004, 30, zipf=True), 16, IN_MEMORY),
        ("cells-h5ad", replace(CELLS, format="h5ad"), 50, FROM_FILE),
        ("million-h5ad", replace(MILLION, format="h5ad"), 50, FROM_FILE),
        ("million-zarr", replace(MILLION, format="zarr"), 50, FROM_FILE),
    )
]
