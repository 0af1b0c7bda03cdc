"""The other libraries, each with the settings that suit it best."""

from functools import partial
from types import SimpleNamespace

import numpy as np

from benchmarks import loading
from benchmarks.race import with_scores


def scikit_learn(source=loading.matrix, *, preload=False, scores=False):
    def contender(job):
        from sklearn.decomposition import PCA

        def run(values):
            pca = PCA(job.k, copy=preload, random_state=0)  # It may overwrite what it loaded itself.
            return with_scores(pca, pca.fit_transform(values)) if scores else pca.fit(values)

        return partial(run, source(job.path)) if preload else lambda: run(source(job.path))

    return contender


def feed(model, batches):
    for batch in batches:
        model.partial_fit(batch)
    return model


def new_incremental(k):
    from sklearn.decomposition import IncrementalPCA

    return IncrementalPCA(k)


def new_onedal(k):
    from sklearnex.preview.decomposition import IncrementalPCA

    return IncrementalPCA(k)


def streamed(new_model, scores=False):
    def contender(job):
        model = new_model(job.k)

        def run():
            feed(model, loading.batches(job.path))
            if not scores:
                return model
            return with_scores(model, np.concatenate(list(map(model.transform, loading.batches(job.path)))))

        return run

    return contender


def incremental_stream(rows):
    def contender(job):
        from sklearn.decomposition import IncrementalPCA

        # It refuses a first batch with fewer rows than modes.
        values, first = loading.matrix(job.path), max(rows, job.k)
        batches = [values[:first], *loading.split(values[first:], rows)]
        return lambda: feed(IncrementalPCA(job.k, copy=False), batches)

    return contender


def _fit_dask_ml(kind, k, solver, values):
    pca = kind(k, svd_solver=solver, iterated_power=4, random_state=0)
    pca.power_iteration_normalizer = "auto"  # scikit-learn's tags read this, so `transform` fails without it.
    return pca.fit(values)


def dask_ml(solver="randomized", source=loading.lazy_matrix, scores=False):
    def contender(job):
        from dask_ml.decomposition import PCA

        def run():
            values = source(job.path)
            pca = _fit_dask_ml(PCA, job.k, solver, values)
            # One more pass. The lazy result of its `fit_transform` would repeat every pass of the fit.
            return with_scores(pca, pca.transform(values)) if scores else pca

        return run

    return contender


def dask_ml_rescaled(job, source=loading.lazy_matrix, scores=False):
    """Its power iterations overflow float32 on the larger workloads, unless the values are shrunk first."""
    from dask_ml.decomposition import PCA

    def run():
        values = source(job.path)
        pca = _fit_dask_ml(PCA, job.k, "randomized", shrunk := values * values.size**-0.5)
        if scores:
            return with_scores(pca, pca.transform(shrunk), values.size**0.5)
        return SimpleNamespace(explained_variance_=pca.explained_variance_ * values.size)

    return run


def scikit_learn_rows(count):
    def contender(job):
        from sklearn.decomposition import PCA

        values = loading.matrix(job.path)
        pca, rows = PCA(job.k).fit(values), values[:count]
        return lambda: pca.transform(rows)

    return contender
