"""Contenders on worker processes, and against an S3 server."""

import contextlib
from types import SimpleNamespace

import dask.array as da
import numpy as np

import streampca as sp
from benchmarks import s3

_IMPORTS = "import dask.array, xarray, zarr, streampca.models, streampca.readers.zarr"


def on_cluster(contender, workers=2, peer=None, limit="1GB"):
    """The scheduler shares the client's process. A `peer`, named by its module, may lose workers."""

    def clustered(job):
        from distributed import Client

        run = contender(job)
        client = Client(
            n_workers=workers,
            threads_per_worker=1,
            memory_limit=limit,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        )
        client.run(exec, _IMPORTS + (f", {peer}" if peer else ""), {})
        started = set(client.nthreads())

        def timed():
            with client.as_current():
                result = run()
            if peer is None and set(client.nthreads()) != started:
                raise RuntimeError("a worker was restarted")
            return result

        return timed

    return clustered


def from_s3(delay):
    def contender(job):
        server = s3.Server()
        url = server.upload(job.path)
        server.behave(delay=delay)
        return lambda: sp.PCA(**job.options).fit(url, storage_options=server.options)

    return contender


class Started(Exception):
    pass


def _announce(block):
    raise Started


def first_work(chunks):
    """The time until a worker has made the first of so many chunks of 40 MB, which ends the fit."""

    def contender(job):
        lazy = da.zeros((20_000 * chunks, 512), chunks=(20_000, 512), dtype="f4")
        lazy = lazy.map_blocks(_announce, meta=np.empty((0, 0), "f4"))

        def run():
            with contextlib.suppress(Started):
                sp.PCA(job.k, progress=False).fit(lazy)

        return run

    return contender


def small_chunks(chunks):
    """A whole fit of chunks so small that only their number costs time."""

    def contender(job):
        def noise(block_id):
            return np.random.default_rng(block_id).random((8, 32))

        lazy = da.map_blocks(noise, chunks=((8,) * chunks, (32,)), meta=np.empty((0, 0)))
        return lambda: SimpleNamespace(report_=sp.PCA(job.k, progress=False).fit(lazy).report_)

    return contender
