"""The other libraries, each with the settings that suit it best."""

from types import SimpleNamespace

from benchmarks import loading


def scikit_learn(source=loading.matrix, *, preload=False):
    def contender(job):
        from sklearn.decomposition import PCA

        if preload:
            values = source(job.path)
            return lambda: PCA(job.k, random_state=0).fit(values)
        return lambda: PCA(job.k, copy=False, random_state=0).fit(source(job.path))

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


def streamed(new_model):
    def contender(job):
        model = new_model(job.k)
        return lambda: feed(model, loading.batches(job.path))

    return contender


def incremental_stream(rows):
    def contender(job):
        from sklearn.decomposition import IncrementalPCA

        # It refuses a first batch with fewer rows than modes.
        values, first = loading.matrix(job.path), max(rows, job.k)
        batches = [values[:first], *loading.split(values[first:], rows)]
        return lambda: feed(IncrementalPCA(job.k, copy=False), batches)

    return contender


def dask_ml(solver="randomized", source=loading.lazy_matrix):
    def contender(job):
        from dask_ml.decomposition import PCA

        return lambda: PCA(job.k, svd_solver=solver, iterated_power=4, random_state=0).fit(source(job.path))

    return contender


def dask_ml_rescaled(job, source=loading.lazy_matrix):
    """Its power iterations overflow float32 on the larger workloads, unless the values are shrunk first."""
    from dask_ml.decomposition import PCA

    def run():
        values = source(job.path)
        pca = PCA(job.k, svd_solver="randomized", iterated_power=4, random_state=0)
        pca.fit(values * values.size**-0.5)
        return SimpleNamespace(explained_variance_=pca.explained_variance_ * values.size)

    return run


def dask_ml_transform(job):
    # The time to transform does not depend on how much data the model saw.
    from dask_ml.decomposition import PCA

    pca = PCA(job.k, svd_solver="full").fit(loading.lazy_matrix(job.path)[:2000])
    return lambda: pca.transform(loading.lazy_matrix(job.path)).to_zarr(job.scratch / "scores.zarr")


def xeofs(job):
    from xeofs.single import EOF

    def run():
        data = loading.labelled(job.path)
        data = data.assign_coords({dim: data[dim] for dim in data.dims})  # It needs an index on every axis.
        model = EOF(job.k, random_state=0).fit(data, dim=data.dims[0])
        return SimpleNamespace(explained_variance_=model.explained_variance().values)

    return run


def scikit_learn_rows(count):
    def contender(job):
        from sklearn.decomposition import PCA

        values = loading.matrix(job.path)
        pca, rows = PCA(job.k).fit(values), values[:count]
        return lambda: pca.transform(rows)

    return contender
