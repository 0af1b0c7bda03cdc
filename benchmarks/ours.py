"""streampca's contenders."""

import contextlib
import io
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import streampca as sp
from benchmarks import loading
from benchmarks.workloads import VARIABLE


def fit(source=str, *, preload=False, **options):
    """Fit `source(path)`, which is timed too unless it is preloaded."""

    def contender(job):
        model, settings = sp.PCA, {**job.options, **options}
        if preload:
            data = source(job.path)
            return lambda: model(**settings).fit(data)
        return lambda: model(**settings).fit(source(job.path))

    return contender


def command(job):
    from streampca.cli import main

    load, output = sp.load, job.scratch / "model.nc"
    flags = ["-o", output, "-k", job.k, "--memory", job.options["memory"], "--var", VARIABLE, "--json"]

    def run():
        with contextlib.redirect_stdout(io.StringIO()):
            main(["fit", str(job.path), *map(str, flags)], standalone_mode=False)
        return load(output)

    return run


def stream(rows, source=loading.matrix):
    def contender(job):
        pca, batches = sp.PCA(**job.options), loading.split(source(job.path), rows)

        def run():
            for batch in batches:
                pca.partial_fit(batch)
            return pca

        return run

    return contender


def _fit_and_save(job, samples, output):
    data = job.path
    if samples is not None:
        data = sp.open(job.path)[VARIABLE][samples]
    sp.PCA(**job.options).fit(data).save(output)


def saved_model(job, samples=None, name="model.nc"):
    """Fit in another process, so that this one holds no freed memory for the timed call to reuse."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(_fit_and_save, job, samples, job.scratch / name).result()
    return job.scratch / name


def update(steps):
    def contender(job):
        load, path = sp.load, saved_model(job, slice(-steps))

        def run():
            pca = load(path)
            pca.update(job.path)
            pca.save(path)
            return pca

        return run

    return contender


def refit(job):
    pca = sp.PCA(**job.options)

    def run():
        pca.fit(job.path).save(job.scratch / "model.nc")
        return pca

    return run


def merge(job):
    half = len(loading.labelled(job.path)) // 2
    halves = [saved_model(job, slice(half), "a.nc"), saved_model(job, slice(half, None), "b.nc")]
    models = [sp.load(path) for path in halves]
    return lambda: sp.merge(models)


def fitted(operation):
    """Time `operation(pca, job)` on a model of the job's data."""

    def contender(job):
        pca = sp.load(saved_model(job))
        return lambda: operation(pca, job)

    return contender


def inverse_transform(job):
    pca, scores = sp.load(saved_model(job)), job.scratch / "scores.zarr"
    pca.transform(job.path, out=scores)
    return lambda: pca.inverse_transform(scores, out=job.scratch / "rebuilt.zarr")


def transform_row(job):
    values = loading.matrix(job.path)
    pca, row = sp.PCA(job.k).fit(values), values[:1]
    return lambda: pca.transform(row)
