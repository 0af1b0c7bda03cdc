"""streampca's contenders."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import cloudpickle

import streampca as sp
from benchmarks import loading
from benchmarks.race import with_scores
from benchmarks.workloads import VARIABLE


def fit(source=str, *, preload=False, scores=False, **options):
    """Fit `source(path)`, which is timed too unless it is preloaded."""

    def contender(job):
        model, settings = sp.PCA, {**job.options, **options}

        def run(data):
            pca = model(**settings)
            return with_scores(pca, pca.fit_transform(data)) if scores else pca.fit(data)

        return partial(run, source(job.path)) if preload else lambda: run(source(job.path))

    return contender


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


def _call(pickled):
    return cloudpickle.loads(pickled)()


def apart(prepare):
    """Call it in another process, so that this one holds no freed memory for the timed call to reuse.

    That process is forked, so this comes before any work that starts threads.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_call, cloudpickle.dumps(prepare)).result()


def saved_model(job, samples=None):
    apart(partial(_fit_and_save, job, samples, job.scratch / "model.nc"))
    return job.scratch / "model.nc"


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


def transform_rows(count):
    def contender(job):
        values = loading.matrix(job.path)
        pca, rows = sp.PCA(job.k).fit(values), values[:count]
        return lambda: pca.transform(rows)

    return contender
