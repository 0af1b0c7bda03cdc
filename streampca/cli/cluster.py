"""`--scheduler` and `--workers`: a command inside a `distributed.Client`."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import click

from streampca.errors import InputError, require


@contextmanager
def _local_cluster(workers: int) -> Iterator[None]:
    from dask.system import CPU_COUNT

    distributed = require("distributed", "cluster")
    with (
        distributed.LocalCluster(
            n_workers=workers,
            threads_per_worker=max(1, CPU_COUNT // workers),
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # else its health page wants a fixed port
            silence_logs=logging.CRITICAL,  # a task's failure reaches the user as one line
        ) as cluster,
        distributed.Client(cluster),
    ):
        yield


def _connect(address: str) -> Any:
    try:
        return require("distributed", "cluster").Client(address)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach the scheduler ({error}): check --scheduler") from None


def clustered(command: Callable[..., Any]) -> Callable[..., Any]:
    @click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster, such as tcp://host:8786.")
    @click.option("--workers", type=click.IntRange(1), metavar="N", help="Run on N local worker processes.")
    @wraps(command)
    def run(scheduler: str | None, workers: int | None, **settings: Any) -> Any:
        if scheduler is not None and workers is not None:
            raise click.UsageError("give --scheduler or --workers, not both.")
        if scheduler is None and workers is None:
            return command(**settings)
        with _local_cluster(workers) if workers else _connect(str(scheduler)):
            return command(**settings)

    return run
