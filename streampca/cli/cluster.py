"""`--scheduler` and `--workers`: a command on a cluster."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click


def clustered(command: Callable[..., Any]) -> Callable[..., Any]:
    """Give a command the two options."""

    @click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster, such as tcp://host:8786.")
    @click.option("--workers", type=click.IntRange(1), metavar="N", help="Run on N local worker processes.")
    @wraps(command)
    def run(scheduler: str | None, workers: int | None, **settings: Any) -> Any:
        if scheduler is not None and workers is not None:
            raise click.UsageError("give --scheduler or --workers, not both.")
        if scheduler is None and workers is None:
            return command(**settings)
        from streampca.engine import connect, local_cluster

        with local_cluster(workers) if workers else connect(str(scheduler)):
            return command(**settings)

    return run
