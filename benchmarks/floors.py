"""The parts of the work that any method has to do."""

import numpy as np

from benchmarks import loading

TILE_ROWS = 4096


def read(job, source=loading.labelled, quarters=(0, 4)):
    """One ordinary read that keeps nothing: through xarray and Dask, or the format's own reader."""

    def run():
        if job.path.suffix == ".parquet":
            for _ in loading.batches(job.path):
                pass
        elif job.path.suffix in (".npy", ".csv"):
            loading.matrix(job.path)
        else:
            data = source(job.path).data
            data = data[loading.quarters(data, *quarters)]
            data.map_blocks(lambda block: block[:0].copy(), chunks=(0, *data.chunks[1:])).compute()

    return run


def _tiles(values):
    return loading.split(values, max(TILE_ROWS, 2**21 // values.shape[1]))


def _tall(values):
    return values if len(values) >= values.shape[1] else values.T


def _each(tiles, product):
    def run():
        for tile in tiles:
            product(tile)

    return run


def _gram(values):
    return _each(_tiles(_tall(values)), lambda tile: tile.T @ tile)


def gram(job, source=loading.matrix):
    return _gram(source(job.path))


def products(job, source=loading.matrix, quarters=(0, 4), scores=False):
    """The matrix products of the cheaper method, in memory: one Gram matrix, or three block Krylov passes.

    The `scores` cost a projection after the Gram matrix of tall data, and otherwise nothing.
    """
    values = source(job.path)
    values = values if values.dtype.kind == "f" else values.astype(np.float32)
    tall = _tall(values[loading.quarters(values, *quarters)])
    block = np.ones((tall.shape[1], 2 * job.k + 8), tall.dtype)
    if len(block) <= 12 * block.shape[1]:
        steps = [_gram(tall)]
        if scores and len(values) >= values.shape[1]:
            steps.append(projection(job, lambda _: values))
        return lambda: [step() for step in steps]
    return _each(3 * _tiles(tall), lambda tile: tile.T @ (tile @ block))


def projection(job, source=loading.matrix):
    values = source(job.path)
    modes = np.ones((values.shape[1], job.k), values.dtype)
    return _each(_tiles(values), lambda tile: tile @ modes)


def reconstruction(job, source=loading.matrix):
    """Into memory that has been touched already."""
    values = source(job.path)
    modes = np.ones((job.k, values.shape[1]), values.dtype)
    scores = np.ones((len(values), job.k), values.dtype)
    return lambda: np.matmul(scores, modes, out=values)


def kernel(job, source=loading.matrix):
    """Each sample against the landmarks, and the Gram matrix of that."""
    values = source(job.path)
    landmarks = values[: job.options["n_landmarks"]].T.copy()
    return _each(_tiles(values), lambda tile: (near := tile @ landmarks).T @ near)
