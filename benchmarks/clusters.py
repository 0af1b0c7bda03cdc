"""Contenders on worker processes."""

_IMPORTS = "import dask.array, xarray, zarr, streampca.models, streampca.readers.zarr"


def on_cluster(contender, peer=None):
    """The scheduler shares the client's process. A `peer`, named by its module, may lose workers."""

    def clustered(job):
        from distributed import Client

        run = contender(job)
        client = Client(
            n_workers=2,
            threads_per_worker=1,
            memory_limit="1GB",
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
