"""Teams of threads, the cache of decoded blocks, and the plans that use them."""

import gc
import pickle
import threading
import time

import dask
import dask.array as da
import numpy as np
import pytest
from cluster.probes import Watched
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_within, decaying, eigenvalues

import streampca as sp
from streampca.engine import BlockCache
from streampca.engine.team import thread_team

GRID = (721, 1440)


@pytest.fixture
def scratch(tmp_path):
    with dask.config.set({"temporary-directory": str(tmp_path / "scratch")}):
        yield tmp_path / "scratch"


def test_a_team_sums_in_order_whichever_thread_ends_first():
    terms = np.random.default_rng(0).normal(size=(40, 3)) * 10.0 ** np.arange(40)[:, None] % 1e17

    def slowly(number):
        time.sleep(0.002 * (number % 4 == 0))
        return terms[number]

    with thread_team(4) as team:
        assert_array_equal(team.sum(slowly, range(40)), np.cumsum(terms, axis=0)[-1])
        assert_array_equal(team.map(slowly, range(40)), terms)


@pytest.mark.parametrize("threads", [2, 16, 64])
def test_every_thread_of_a_team_gets_a_part_of_a_map(threads):
    everyone = threading.Barrier(threads, timeout=30)
    with thread_team(threads) as team:
        tiles = team.tiles((32, np.prod(GRID)))
        places = team.map(lambda _: everyone.wait(), tiles[:threads])
    assert sorted(places) == list(range(threads))


def test_a_failure_stops_a_team_before_it_is_raised():
    started, before = [], threading.active_count()

    def fail_once(number):
        started.append(number)
        time.sleep(0.002)
        return 1 / number

    with pytest.raises(ZeroDivisionError), thread_team(3, 2) as team:
        team.map(fail_once, range(10_000))
    assert len(started) < 5000 and threading.active_count() <= before


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_cache_keeps_copies_until_it_is_full(scratch, on_disk):
    cache, values = BlockCache(2000, on_disk=on_disk), np.arange(200.0).reshape(10, 20)
    for key in range(3):
        cache.put(key, f"label {key}", [values[:, :4], values[:, 4:10]])
        values += 1
    assert [key in cache for key in range(3)] == [True, True, False]
    label, parts = cache.get(1)
    assert label == "label 1"
    assert_array_equal(np.hstack(parts), values[:, :10] - 2)
    assert pickle.loads(pickle.dumps(cache)) is cache and len(pickle.dumps(cache)) < 400
    assert scratch.exists() == on_disk
    del cache, parts
    gc.collect()
    assert not list(scratch.glob("*"))


def test_a_disk_that_fills_up_only_costs_reads(tmp_path, scratch, monkeypatch):
    values = decaying(1500, 4000, rank=30, noise=0.001)
    data, model = Watched(tmp_path, values, (20, 4000)), sp.PCA(3, solver="randomized", memory="30MB")
    assert model.plan(data.source).scratch == values.nbytes
    assert model.fit(data.source).report_.passes == 1 and data.passes < 1.3
    whole = model.explained_variance_
    monkeypatch.setattr("streampca.engine.cache.scratch_space", lambda: values.nbytes // 2)
    assert_array_equal(model.fit(data.source).explained_variance_, whole)
    assert model.report_.passes > 1 and not list(scratch.glob("*"))
    assert_within(model, eigenvalues(values))


@pytest.mark.parametrize(("memory", "least", "most"), [("1GB", 1, 1), ("75MB", 1.05, 1.75), ("12MB", 2, 2)])
def test_tall_data_is_scored_from_the_blocks_that_there_is_room_for(tmp_path, memory, least, most):
    values = decaying(100_000, 60) + 280
    data = Watched(tmp_path, values, (2000, 60))
    with dask.config.set(num_workers=1):
        scores = np.asarray(sp.PCA(3, memory=memory, whiten=True).fit_transform(data.source))
    assert least <= data.passes <= most
    left = np.linalg.svd(values - values.mean(axis=0), full_matrices=False).U[:, :3]
    assert_allclose(np.abs(scores), np.abs(left) * np.sqrt(len(values) - 1), atol=1e-8)


@pytest.mark.parametrize(("steps", "memory"), [(31_000, 2e9), (700_000, 4e9)])
def test_decades_of_a_million_cells_are_planned_on_any_number_of_threads(steps, memory):
    data = da.zeros((steps, *GRID), chunks=(1, *GRID), dtype="f4")
    for threads in 2, 16, 64:
        with dask.config.set(num_workers=threads):
            plan = sp.PCA(20, memory=memory).plan(data)
        assert (plan.solver, plan.scratch, plan.threads) == ("randomized", 0, threads)
        assert plan.memory <= memory and plan.blocks.readers >= min(threads, 32)


def test_a_refusal_names_the_disk_that_would_do(monkeypatch):
    data, model = (
        da.zeros((2000, *GRID), chunks=(1, *GRID), dtype="f4"),
        sp.PCA(10, solver="gram", memory="2GB"),
    )
    monkeypatch.setattr("streampca.engine.memory.scratch_space", lambda: 1e9)
    with pytest.raises(sp.InputError, match=r"`temporary-directory` to a disk with 8\.59 GiB"):
        model.plan(data)
    monkeypatch.setattr("streampca.engine.memory.scratch_space", lambda: 8.6 * 2**30)
    assert model.plan(data).scratch == data.nbytes
    with pytest.raises(sp.InputError, match="ask for fewer modes"):
        model.set_params(memory="20MB").plan(data)
