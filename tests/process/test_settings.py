"""Calls that overlap in threads leave the process's settings as they were."""

import copy
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from dask.callbacks import Callback
from threadpoolctl import threadpool_info, threadpool_limits

import streampca as sp
from streampca.engine import Executor

VALUES = np.random.default_rng(0).normal(size=(60, 5))


def blas():
    return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}


def settings():
    options = dict(xr.get_options())
    return blas(), copy.deepcopy(dask.config.config), options, list(warnings.filters), set(Callback.active)


@pytest.fixture(autouse=True)
def two_blas_threads():
    """Set by a thread that has ended, since threadpoolctl heeds no other while it lives."""
    with ThreadPoolExecutor(1) as pool:
        limits = pool.submit(threadpool_limits, 2, "blas").result()
    yield
    with limits:
        pass


def overlap(first, second):
    """Each is given a call that pauses it. The first to start is also the first to end."""
    started, joined, ended = (threading.Event() for _ in range(3))

    def pause(reached, awaited):
        reached.set()
        assert awaited.wait(60)

    with ThreadPoolExecutor(2) as pool:
        early = pool.submit(first, lambda: pause(started, joined))
        assert started.wait(60)
        late = pool.submit(second, lambda: pause(joined, ended))
        try:
            early.result()
        finally:
            ended.set()
        late.result()


def pausing(pause):
    def block(values):
        with warnings.catch_warnings():  # as pandas, xarray and Dask do
            warnings.simplefilter("ignore")
            pause()
        return values

    return da.from_array(VALUES, -1).map_blocks(block, meta=VALUES[:0], name=f"pausing-{id(pause)}")


CALLS = {
    "fit": lambda model, data, path: sp.PCA(2).fit(data),
    "score": lambda model, data, path: model.score(data),
    "netcdf": lambda model, data, path: model.transform(data, out=f"{path}.nc"),
    "zarr": lambda model, data, path: model.monitor(data, out=f"{path}.zarr"),
}


@pytest.mark.parametrize("name", CALLS)
def test_overlapping_calls_change_no_setting(tmp_path, name):
    model, call = sp.PCA(2, progress=True).fit(VALUES), CALLS[name]
    call(model, pausing(lambda: None), tmp_path / "imports")
    with Callback(posttask=lambda *_: None):
        before = settings()
        overlap(
            lambda pause: call(model, pausing(pause), tmp_path / "first"),
            lambda pause: call(model, pausing(pause), tmp_path / "second"),
        )
        assert settings() == before


def test_a_call_keeps_its_settings_when_an_earlier_one_ends():
    executor = replace(Executor.detect(None, False), cores=2, threads=2, open_files=3)
    before = settings()

    def call(pause):
        with executor.running():
            pause()
            assert (blas(), xr.get_options()["file_cache_maxsize"]) == ({1}, 3)
            assert dask.config.get("num_workers", None) == before[1].get("num_workers")

    overlap(call, call)
    assert settings() == before


def test_a_thread_inside_its_own_blas_limit_may_end_first():
    executor = replace(Executor.detect(None, False), cores=2, threads=2)
    later = executor.running()
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as pool:
        with executor.running():
            pool.submit(later.__enter__).result()
        assert blas() == {1}
        pool.submit(later.__exit__, None, None, None).result()
        assert blas() == {2}


def test_the_users_callbacks_still_see_the_tasks(tmp_path):
    seen = []
    with Callback(posttask=lambda key, *_: seen.append(key)):
        model = sp.PCA(2).fit(da.from_array(VALUES, (20, 5)))
        fitting = len(seen)
        model.transform(VALUES, out=tmp_path / "scores.nc")
    assert 0 < fitting < len(seen)
