"""Data that records who reads it, and can make something happen at a chosen read."""

import gc
import json
import os
import signal
import time
from contextlib import contextmanager
from pathlib import Path
from threading import Lock

import numpy as np
import pytest
from threadpoolctl import threadpool_info

import streampca as sp
from streampca.engine import BlockCache
from streampca.readers import Field, Source
from streampca.readers.lazy import LazyArray


class Interrupted(Exception):
    pass


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


class Watched(LazyArray):
    """An .npy file. Its reads and its orders are files too, so that any process takes part."""

    def __init__(self, folder, values, chunks):
        self.path, self.log, self.orders = (Path(folder, name) for name in ("data.npy", "log", "orders"))
        self.shape, self.dtype, self.chunks = values.shape, values.dtype, chunks
        np.save(self.path, values)

    @property
    def source(self):
        field = Field("data", ("sample", "feature"), self, self.chunks)
        return Source((field,), ("sample",), None, "dask", (str(self.path),))

    @property
    def reads(self):
        return [json.loads(line) for line in self.log.read_text().splitlines()] if self.log.exists() else []

    def order(self, action=None, after=0):
        """Start a new log. The first read after `after` others does `action`: "die", "raise" or "hold"."""
        self.log.write_text("")
        self.orders.write_text(json.dumps([action, after]))

    def read_into(self, box, out):
        action, after = json.loads(self.orders.read_text()) if self.orders.exists() else (None, 0)
        if action and self.log.read_text().count("\n") >= after:
            self._act(action)
        with self.log.open("a") as log:
            log.write(json.dumps({"pid": os.getpid(), "values": out.size}) + "\n")
        out[...] = np.load(self.path, mmap_mode="r")[box]

    def _act(self, action):
        if action == "raise":
            raise Interrupted
        taken = self.orders.with_name("taken")
        if action == "hold":  # until a process other than the first has come this far
            with taken.open("a") as file:
                file.write(f"{os.getpid()}\n")
            wait_until(lambda: len(set(taken.read_text().split())) > 1)
            return
        try:
            taken.touch(exist_ok=False)
        except FileExistsError:
            return
        os.kill(os.getpid(), signal.SIGKILL)

    @property
    def passes(self):
        return sum(read["values"] for read in self.reads) / np.prod(self.shape)


def blas_threads():
    return max(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")


@contextmanager
def local_client(workers, **options):
    """A client that only `as_current` makes active."""
    distributed = pytest.importorskip("distributed")
    options = {"threads_per_worker": 1, "memory_limit": "1GB", **options}
    with (
        distributed.LocalCluster(
            n_workers=workers,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            **options,
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


class Seen(list):
    lock, inside = Lock(), 0

    def merge(self, other):
        return Seen(self + other)


def observe(state, block):
    with Seen.lock:
        Seen.inside += 1
    seen = blas_threads(), Seen.inside
    with Seen.lock:
        Seen.inside -= 1
    return Seen([*(state or ()), seen])


def count_caches():
    gc.collect()
    return sum(type(thing) is BlockCache for thing in gc.get_objects())


def count_rows(state, block):
    return Seen([*(state or ()), len(block.values)])


def fit_with_checkpoint(data, checkpoint):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("streampca.solvers.checkpoint._WORK_PER_SAVE", 0)  # save after every round
        return sp.PCA(5, memory="1MB").fit(data.source, checkpoint=checkpoint)
