"""A Zarr store larger than this machine's memory, whose eigenvalues are known: one tile, repeated."""

import shutil
from dataclasses import replace
from math import ceil

import numpy as np
import psutil
import zarr

from benchmarks.workloads import VARIABLE, Workload, require_disk

TILE = Workload((100_000, 512), (20_000,))
CHUNK_BYTES = np.prod(TILE.full_chunks) * 4
CHUNKS_PER_TILE = TILE.shape[0] // TILE.chunks[0]


class Oversized(Workload):
    @classmethod
    def for_this_machine(cls):
        # A quarter more than memory, so that the compressed files are larger too.
        rows = 1.25 * psutil.virtual_memory().total / CHUNK_BYTES * TILE.chunks[0]
        return cls((rows, TILE.shape[1]), TILE.chunks, "repeated.zarr").scaled(1)

    def scaled(self, scale):
        return replace(
            self, shape=(ceil(self.shape[0] * scale / TILE.shape[0]) * TILE.shape[0], self.shape[1])
        )

    def make(self, folder):
        path, n_chunks = folder / self.filename, self.shape[0] // self.chunks[0]
        require_disk(folder, n_chunks * CHUNK_BYTES)
        TILE.make(folder).rename(path)
        chunks = path / VARIABLE / "c"
        for index in range(CHUNKS_PER_TILE, n_chunks):
            shutil.copytree(chunks / str(index % CHUNKS_PER_TILE), chunks / str(index))
        zarr.open_array(path / VARIABLE, mode="r+").resize(self.shape)
        return path


def eigenvalues(path, k):
    """Repeating the rows keeps their mean and multiplies their scatter matrix."""
    array = zarr.open_array(path / VARIABLE, mode="r")
    covariance = np.cov(array[: TILE.shape[0]], rowvar=False, ddof=0, dtype=np.float64)
    return np.linalg.eigvalsh(covariance)[::-1][:k] * array.shape[0] / (array.shape[0] - 1)
