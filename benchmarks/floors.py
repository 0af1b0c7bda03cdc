"""The parts of the work that any method has to do."""

import numpy as np

from benchmarks import loading

TILE_ROWS = 4096


def read(job):
    """One ordinary read that keeps nothing: through xarray and Dask, or NumPy's or Arrow's own reader."""

    def run():
        if job.path.suffix == ".parquet":
            for _ in loading.batches(job.path):
                pass
        elif job.path.suffix == ".npy":
            np.load(job.path)
        else:
            data = loading.labelled(job.path).data
            data.map_blocks(lambda block: block[:0].copy(), chunks=(0, *data.chunks[1:])).compute()

    return run


def products(job):
    """The matrix products of the cheaper method, in memory: one Gram matrix, or three block Krylov passes."""
    values = loading.matrix(job.path)
    tall = values if len(values) >= values.shape[1] else values.T
    tiles = loading.split(tall, max(TILE_ROWS, 2**21 // tall.shape[1]))
    block = np.ones((tall.shape[1], 2 * job.k + 8), tall.dtype)

    def gram():
        for tile in tiles:
            tile.T @ tile

    def krylov():
        for tile in 3 * tiles:
            tile.T @ (tile @ block)

    return gram if len(block) <= 12 * block.shape[1] else krylov


def read_and_write(job):
    """Read the input, and write as many of its columns as there are modes."""

    def run():
        data = loading.labelled(job.path).data
        scores = data.map_blocks(lambda block: block[:, : job.k].copy(), chunks=(data.chunks[0], job.k))
        scores.to_zarr(job.scratch / "scores.zarr")

    return run
