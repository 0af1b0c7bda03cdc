"""streampca's operations through any interface. Each is a contender once it is given its `way`.

A model that one needs is fitted in another process first, so that the trial's own is still unused.
"""

import contextlib
import io
import json
from functools import partial
from types import SimpleNamespace

import numpy as np
import xarray as xr

import streampca as sp
from benchmarks import loading
from benchmarks.interfaces import write_scores
from benchmarks.ours import apart
from benchmarks.workloads import VARIABLE

METHODS = {
    "probabilistic": "ProbabilisticPCA",
    "sparse": "SparsePCA",
    "kernel": "KernelPCA",
    "robust": "RobustPCA",
}


def _sliceable(data):
    return sp.open(data)[VARIABLE] if isinstance(data, str) else data


def _fit_and_save(opener, job, name, quarters, with_scores):
    data = opener(job.path)
    if quarters:
        data = _sliceable(data)
        data = data[loading.quarters(data, *quarters)]
    pca = sp.PCA(**job.options).fit(data)
    pca.save(job.scratch / name)
    if with_scores:
        scores = pca.transform(data)
        if not isinstance(scores, xr.DataArray):
            scores = xr.DataArray(np.asarray(scores), dims=("sample", "mode"), name="scores")
            scores = scores.chunk(sample=20_000)
        write_scores(scores, job.scratch)


def model_file(way, job, name="model.nc", quarters=None, with_scores=False):
    apart(partial(_fit_and_save, way.open, job, name, quarters, with_scores))
    return job.scratch / name


def _halves(way, job):
    return [model_file(way, job, "a.nc", (0, 2)), model_file(way, job, "b.nc", (2, 4))]


def _options(job, method):
    # Robust PCA finds its own rank.
    return {
        name: value for name, value in job.options.items() if (method, name) != ("robust", "n_components")
    }


def fit(way, job, method="pca"):
    model, data = getattr(sp, METHODS.get(method, "PCA")), way.supply(way.open, job.path)
    return lambda: model(**_options(job, method)).fit(data())


def partial_fit(way, job):
    data = way.supply(way.open, job.path)

    def run():
        pca = sp.PCA(**job.options)
        for batch in loading.split(_sliceable(data()), 120 if way.gridded else 20_000):
            pca.partial_fit(batch)
        return pca

    return run


def update(way, job):
    pca, data = sp.load(model_file(way, job, quarters=(0, 3))), way.supply(way.open, job.path)
    return lambda: pca.update(data())


def apply(way, job, method):
    call, data = getattr(sp.load(model_file(way, job)), method), way.supply(way.open, job.path)
    return lambda: call(data(), out=way.out(job))


def inverse_transform(way, job):
    pca, scores = sp.load(model_file(way, job, with_scores=True)), way.supply(way.open_scores, job.scratch)
    return lambda: pca.inverse_transform(scores(), out=way.out(job))


def cross_validate(way, job):
    pca, data = sp.load(model_file(way, job)), way.supply(way.open, job.path)
    return lambda: pca.select("cv", data())


def select(way, job):
    return partial(sp.load(model_file(way, job)).select, "mle")


def merge(way, job):
    return partial(sp.merge, [sp.load(path) for path in _halves(way, job)])


def save(way, job):
    return partial(sp.load(model_file(way, job)).save, job.scratch / "copy.nc")


def load(way, job):
    return partial(sp.load, model_file(way, job))


def read_model(way, job):
    return model_file(way, job).read_bytes


def command(*arguments):
    """Runs in this process, as imports are left out of every time."""
    from streampca.cli import main

    def run():
        with contextlib.redirect_stdout(io.StringIO()) as output:
            main([*map(str, arguments), "--json"], standalone_mode=False)
        said = json.loads(output.getvalue())
        return SimpleNamespace(
            explained_variance_=said.get("explained_variance"),
            report_=SimpleNamespace(solver=said.get("solver"), passes=said.get("passes")),
        )

    return run


def fit_command(way, job, method="pca"):
    options = {**_options(job, method), "method": method}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items() if name != "progress"]
    return command("fit", job.path, "-o", job.scratch / "model.nc", *flags)


def update_command(way, job):
    return command("update", model_file(way, job, quarters=(0, 3)), job.path)


def apply_command(way, job, method):
    return command(method, model_file(way, job), job.path, "-o", way.out(job))


def reconstruct_command(way, job):
    model = model_file(way, job, with_scores=True)
    return command("reconstruct", model, way.open_scores(job.scratch), "-o", way.out(job))


def merge_command(way, job):
    return command("merge", *_halves(way, job), "-o", job.scratch / "merged.nc")


def info_command(way, job, flags=()):
    return command("info", model_file(way, job), *flags)
