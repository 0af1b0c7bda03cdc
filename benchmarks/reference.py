"""Eigenvalues of the stored values in float64, computed without streampca and kept beside the data."""

import json

import numpy as np
from scipy.sparse.linalg import LinearOperator, eigsh

from benchmarks import loading

SLAB = 8192


def anomalies(values, path):
    """Remove a monthly climatology and a linear trend, then weight by the root of cos(latitude)."""
    data = loading.labelled(path)
    days = (data.time - data.time[0]).values / np.timedelta64(1, "D")
    design = np.linalg.qr(np.c_[np.eye(12)[data.time.dt.month - 1], days / days[-1]]).Q
    values -= design @ (design.T @ values)
    first = data[0].compute()
    weights = np.sqrt(np.cos(np.radians(first.lat))).broadcast_like(first)
    values *= weights.values[first.notnull().values]


def eigenvalues(path, k, source=loading.matrix, prepare=None):
    variant = prepare.__name__ if prepare else "centred" if source is loading.matrix else source.__name__
    cache = path.with_name(f"{path.name}.{variant}-{k}.json")
    if not cache.exists():
        values = source(path)
        if prepare:
            values = values.astype(np.float64)
            prepare(values, path)
        cache.write_text(json.dumps((_leading(values, k) / (len(values) - 1)).tolist()))
    return np.array(json.loads(cache.read_text()))


def gram(values, wide):
    """The centred Gram matrix of the rows if `wide`, else of the columns, by slabs of float64."""
    mean = np.broadcast_to(values.mean(axis=0, dtype=np.float64), values.shape)
    tall, mean = (values.T, mean.T) if wide else (values, mean)
    total = np.zeros((tall.shape[1],) * 2)
    for slab, centre in zip(loading.split(tall, SLAB), loading.split(mean, SLAB), strict=True):
        centred = slab - centre
        total += centred.T @ centred
    return total


def _leading(values, k):
    wide, side = len(values) < values.shape[1], min(values.shape)
    if side <= 4096:
        return np.linalg.eigvalsh(gram(values, wide))[::-1][:k]
    centred = values - values.mean(axis=0, dtype=np.float64)
    tall = centred.T if wide else centred
    operator = LinearOperator((side, side), lambda vector: (tall @ vector) @ tall, dtype=np.float64)
    return np.sort(eigsh(operator, k, tol=1e-11, v0=np.ones(side), return_eigenvectors=False))[::-1]
