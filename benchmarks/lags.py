"""The race of extended EOFs."""

import json
from types import SimpleNamespace

import numpy as np

from benchmarks import loading, ours, reference
from benchmarks.race import Race, unchecked
from benchmarks.workloads import WIDE_ZARR

LAGS = 2


def lagged_eigenvalues(path, k):
    """Those of the windows, from the samples' float64 Gram matrix. They are kept beside the data."""
    cache = path.with_name(f"{path.name}.lagged-{LAGS}-{k}.json")
    if not cache.exists():
        gram = reference.gram(loading.matrix(path), wide=True)
        count = len(gram) - LAGS
        summed = sum(gram[lag : lag + count, lag : lag + count] for lag in range(LAGS + 1))
        centring = np.eye(count) - 1 / count
        values = np.linalg.eigvalsh(centring @ summed @ centring)[::-1]
        cache.write_text(json.dumps((values[:k] / (count - 1)).tolist()))
    return np.array(json.loads(cache.read_text()))


def xeofs_extended(job):
    from xeofs.single import ExtendedEOF

    def run():
        model = ExtendedEOF(job.k, tau=1, embedding=LAGS + 1, random_state=0)
        model.fit(loading.labelled(job.path).load(), "time")
        return SimpleNamespace(explained_variance_=model.explained_variance())

    return run


RACES = [
    Race(
        "lags/wide",
        WIDE_ZARR,
        {"streampca": ours.fit(lags=LAGS), "plain fit": unchecked(ours.fit()), "xeofs": xeofs_extended},
        reference=lagged_eigenvalues,
    )
]
