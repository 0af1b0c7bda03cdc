"""The peers' side of the grid. Each function gives the contenders that suit an interface, by name."""

from functools import partial

import dask.array as da
import numpy as np
import zarr

from benchmarks import loading, peers
from benchmarks.gaps_and_sparsity import fill_by_em, sparse_pca
from benchmarks.kernel_robust import nystroem_then_pca
from benchmarks.ours import apart


def _rows(way, path, start=0, stop=4):
    """Batches of these quarters of the samples, read when they are asked for unless they are held."""
    values = way.open(path) if way.held else way.lazy_matrix(path)
    values = values[loading.quarters(values, start, stop)]
    return loading.split(values, 20_000) if way.held else loading.blocks(values)


def _streamed(way, job, new_model, seen=0):
    model = new_model(job.k)
    if seen:
        peers.feed(model, _rows(way, job.path, 0, seen))
    batches = way.supply(partial(_rows, way, start=seen), job.path)
    return lambda: peers.feed(model, batches())


def _onedal(way, seen=0):
    # It forms the covariance of the features, which wide data has no room for.
    return {} if way.gridded else {"oneDAL": partial(_streamed, way, new_model=peers.new_onedal, seen=seen)}


def _refit(way):
    return {"scikit-learn": peers.scikit_learn(way.matrix, preload=way.held)}


def fit(way):
    lazy = {} if way.held else {"dask-ml, rescaled": partial(peers.dask_ml_rescaled, source=way.lazy_matrix)}
    return _refit(way) | _onedal(way) | lazy


def partial_fit(way, seen=0):
    incremental = partial(_streamed, way, new_model=peers.new_incremental, seen=seen)
    return {"IncrementalPCA": incremental} | _onedal(way, seen)


def update(way):
    """They are told which rows are new."""
    return partial_fit(way, seen=3) | _refit(way)


def select(way):
    return {} if way.gridded else _refit(way)  # Its rule refuses wide data.


def transform(pca, values):
    return pca.transform(values)


def inverse_transform(pca, scores):
    return pca.inverse_transform(scores)


def monitor(pca, values):
    scores = pca.transform(values)
    residuals = values - pca.inverse_transform(scores)
    return np.stack([(scores**2 / pca.explained_variance_).sum(axis=1), (residuals**2).sum(axis=1)], axis=1)


def _model(opener, job, lazy, with_scores):
    # The time to apply a model does not depend on how much data it saw.
    if lazy:
        from dask_ml.decomposition import PCA

        values = opener(job.path)
        pca = PCA(job.k, svd_solver="full").fit(values[: 2 * job.k].rechunk(-1))
        return pca, pca.transform(values).persist() if with_scores else None
    from sklearn.decomposition import PCA

    values = opener(job.path)
    pca = PCA(job.k, random_state=0).fit(values[: 2 * job.k])
    return pca, pca.transform(values) if with_scores else None


def _applied(way, job, step, lazy):
    opener = way.lazy_matrix if lazy else way.matrix
    prepare = partial(_model, opener, job, lazy, step is inverse_transform)
    pca, scores = prepare() if lazy else apart(prepare)
    data = way.supply(opener, job.path)

    def run():
        result = step(pca, data() if scores is None else scores)
        if lazy:
            da.to_zarr(result.rechunk({1: -1}), way.out(job))
        elif not way.held:
            zarr.create_array(way.out(job), data=result)

    return run


def apply(step):
    def contenders(way):
        names = {"scikit-learn": False} | ({} if way.held else {"dask-ml": True})
        return {name: partial(_applied, way, step=step, lazy=lazy) for name, lazy in names.items()}

    return contenders


def _in_memory(name, prepare):
    """`prepare(job)` gives a function of the whole matrix."""

    def contender(way, job):
        call, data = prepare(job), way.supply(way.matrix, job.path)
        return lambda: call(np.asarray(data()))

    return lambda way: {name: partial(contender, way)}


probabilistic = _in_memory("statsmodels", fill_by_em)
sparse = _in_memory("scikit-learn", lambda job: lambda values: sparse_pca(job.k, len(values)).fit(values))
kernel = _in_memory("scikit-learn", nystroem_then_pca)
