"""One graph on every scheduler, and every way of cutting a source, against plain NumPy."""

import operator
import re
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from dask.callbacks import Callback
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_within, decaying, eigenvalues

import streampca as sp
from streampca.block import positions
from streampca.engine import Executor, Footprint, Reduction, block_plans, stored_iterates
from streampca.engine import executor as executor_module
from streampca.engine.partition import tiling
from streampca.engine.spill import spill_store
from streampca.readers import read
from streampca.solvers.exact import GramSolver
from streampca.solvers.solver import NotConverged

TALL, WIDE = decaying(30_000, 40), decaying(120, 8000)


def stored(folder, values, chunks):
    zarr.create_array(folder / "x.zarr", data=values, chunks=chunks)
    return folder / "x.zarr"


def collect(blocks, block):
    return [*blocks, block]


def counting_scheduler(calls):
    def get(graph, keys, **options):
        calls.append(keys)
        return dask.get(graph, keys)

    return get


@pytest.mark.parametrize("seed", range(12))
def test_every_plan_gives_every_value_once(tmp_path, seed):
    random = np.random.default_rng(seed)
    values = random.normal(size=random.integers(20, 90, 2))
    values[random.integers(len(values))] = values[:, random.integers(values.shape[1])] = np.nan
    chunks = tuple(int(random.integers(1, size + 1)) for size in values.shape)
    source = read(da.from_array(values, chunks) if seed % 2 else stored(tmp_path, values, chunks))
    executor, tried = Executor(1, 2, 2, False), set()
    for axis in "rows", "columns", None:
        for plan in block_plans(source, Footprint(axis), executor.resources):
            plan = replace(plan, block=int(random.integers(1, 900)), threads=int(random.integers(1, 3)))
            with executor.partition(source, plan) as partition:
                blocks = executor.following(plan).reduce(
                    Reduction("collect", collect, operator.add, list), partition
                )
            found, counts = np.full(values.shape, np.nan), np.zeros(values.shape)
            for block in blocks:
                place = np.ix_(positions(block.rows), positions(block.columns))
                found[place], counts[place] = block.values, counts[place] + 1
                if axis is not None:
                    assert block.values.shape[axis == "rows"] == values.shape[axis == "rows"]
            assert_array_equal(found, values)
            assert counts.max() == 1
            tried.add(plan.rechunk)
    assert tried >= {None, "memory", "disk"}


@pytest.mark.parametrize("axis", ["rows", "columns", None])
@pytest.mark.parametrize("reserve", [0, 0.5])
def test_a_plan_that_does_not_fit_names_a_budget_that_does(axis, reserve):
    source = read(da.empty((5000, 3000), chunks=(500, 3000)))
    footprint = Footprint(axis, state=2e6, shared=1e6, reserve=reserve)
    needed = Executor(1000, 2, 2).plan(source, footprint).memory
    assert 1000 < Executor(needed, 2, 2).plan(source, footprint).memory <= needed


@pytest.mark.parametrize(("values", "chunks"), [(TALL, (500, 40)), (WIDE, (4, 8000))])
@pytest.mark.parametrize("lazy", [False, True])
def test_a_scheduler_that_the_user_has_set_runs_the_whole_job(tmp_path, values, chunks, lazy):
    data, calls = da.from_array(values, chunks) + 1 if lazy else stored(tmp_path, values, chunks), []
    with dask.config.set(scheduler=counting_scheduler(calls)):
        pca = sp.PCA(5, memory="6MB").fit(data)
        assert calls
        for name in "scores.zarr", "scores.nc", "scores.csv":
            calls.clear()
            pca.transform(data, out=tmp_path / name)
            assert calls
    assert_within(pca, eigenvalues(values))
    assert_allclose(
        sp.open(tmp_path / "scores.nc").scores.var("sample", ddof=1), pca.explained_variance_, rtol=1e-6
    )


def test_the_synchronous_scheduler_and_a_pool_give_the_same_fit(tmp_path):
    path = stored(tmp_path, WIDE, (4, 8000))
    with ThreadPoolExecutor(3) as pool:
        for setting in {"scheduler": "sync"}, {"scheduler": pool}, {"pool": pool}:
            with dask.config.set(setting):
                assert_within(sp.PCA(5, memory="6MB").fit(path), eigenvalues(WIDE))


@pytest.mark.external
def test_the_process_scheduler_fits_and_names_faults(tmp_path):
    values = WIDE.copy()
    with dask.config.set(scheduler="processes"):
        assert_within(sp.PCA(5, memory="6MB").fit(stored(tmp_path, values, (4, 8000))), eigenvalues(values))
        values[7, 11] = np.inf
        with pytest.raises(sp.InputError, match=r"infinite value.*11.*7"):
            sp.PCA(5).fit(da.from_array(values, (120, 4000)))


def test_one_block_gives_the_same_with_and_without_a_graph():
    """A progress bar needs the graph."""
    direct, through_graph = (sp.PCA(3, progress=shown).fit(TALL[:200]) for shown in (False, True))
    assert_array_equal(direct.components_, through_graph.components_)
    assert_allclose(direct.transform(TALL[:200]), direct.transform(da.from_array(TALL[:200], 50)), atol=1e-12)


def test_inlined_chunks_give_the_same_as_shared_ones():
    lazy = da.from_array(TALL, (1000, 40))
    inlined, shared = (sp.PCA(3, memory="4MB").fit(data) for data in (lazy + 1, lazy - lazy.mean()))
    assert_allclose(inlined.components_, shared.components_, atol=1e-10)


@pytest.mark.parametrize("on_disk", [False, True])
def test_the_spill_store_keeps_and_replaces_arrays(on_disk):
    arrays = [np.arange(6.0).reshape(2, 3), np.empty((0, 3), "f4"), np.arange(4, dtype="i2")]
    with spill_store(on_disk=on_disk) as store:
        other, spilled = store.put([np.ones(5)]), store.put(arrays)
        spilled.replace(0, -arrays[0])
        for number, array in enumerate([-arrays[0], *arrays[1:]]):
            assert_array_equal(spilled.load(number, array.shape, array.dtype), array)
        assert_array_equal(other.view(0, (5,), float), np.ones(5))
    assert not on_disk or not store.folder.exists()


def add_values(factor, total, block, iterate):
    iterate += factor * block.values
    return (total or 0) + iterate.sum()


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("own_scheduler", [False, True])
def test_iterates_keep_their_changes(on_disk, own_scheduler):
    source = read(da.from_array(TALL[:100], 7))
    with dask.config.set(scheduler=counting_scheduler([]) if own_scheduler else None):
        executor = Executor.detect(None, False, source)
    with stored_iterates(executor, on_disk=on_disk) as iterates:
        iterates.fill(lambda state, block: (state, block), tiling(source, "rows", 280).joined())
        totals = [iterates.sweep(partial(add_values, factor), operator.add) for factor in (1, 3)]
    assert_allclose(totals, np.array([2, 5]) * TALL[:100].sum())


def test_data_in_memory_needs_no_client_although_dask_is_set_to_use_one():
    """So it is on a worker, or beside an asynchronous client."""
    with dask.config.set(scheduler="dask.distributed"):
        assert sp.PCA(2).fit(TALL[:100]).transform(TALL[:100]).shape == (100, 2)
    for serial in "sync", "single-threaded", dask.get:
        with dask.config.set(scheduler=serial):
            assert Executor.detect(None, False, local=True).cores == 1


@pytest.mark.parametrize("failing", ["fill", "sweep"])
def test_a_failure_among_the_iterates_stops_the_other_thread(failing):
    source, seen = read(TALL[:400]), []

    def visit(stage, state, block, iterate=None):
        if stage == failing:
            if positions(block.rows)[0] == 0:
                raise ZeroDivisionError
            seen.append(time.sleep(0.01))
        return (state, block) if stage == "fill" else 0

    def run():
        with stored_iterates(Executor(10**8, 2, 2, False), on_disk=False) as iterates:
            iterates.fill(partial(visit, "fill"), tiling(source, "rows", 80).joined())
            iterates.sweep(partial(visit, "sweep"), operator.add)

    with pytest.raises(ZeroDivisionError):
        run()
    assert len(seen) < 50  # of the other thread's 100


def test_filling_the_iterates_shows_progress(capsys):
    with stored_iterates(Executor(10**8, 2, 2, True), on_disk=False) as iterates:
        iterates.fill(lambda state, block: (state, block), tiling(read(TALL[:400]), "rows", 4000).joined())
        assert re.search(r"read.*100%", capsys.readouterr().err)
        iterates.sweep(partial(add_values, 1), operator.add)
        assert not capsys.readouterr().err


def test_a_fallback_frees_the_rechunked_copy_before_it_makes_another(tmp_path, monkeypatch):
    source, copies, alive = read(stored(tmp_path, WIDE, (4, 8000))), [], []
    spilled, can_solve = executor_module.spilled, iter([False, True])
    solve = GramSolver.solve

    def watched(*arguments):
        alive.append(sum(copy() is not None for copy in copies))
        copies.append(weakref.ref(partition := spilled(*arguments)))
        return partition

    def fail_once(self, passes):
        if not next(can_solve):
            raise NotConverged(1.0)
        return solve(self, passes)

    plan = sp.PCA(5, solver="gram").plan(source)
    first, second = (
        replace(plan, blocks=replace(plan.blocks, rechunk=rechunk)) for rechunk in ("memory", "disk")
    )
    monkeypatch.setattr(executor_module, "spilled", watched)
    monkeypatch.setattr(GramSolver, "solve", fail_once)
    monkeypatch.setattr("streampca.solvers.fit.first_plan", lambda *_: first)
    monkeypatch.setattr("streampca.solvers.fit._Attempts._next_plan", lambda _: second)
    assert_within(sp.PCA(5).fit(source), eigenvalues(WIDE))
    assert alive == [0, 0]


def test_the_budget_that_an_incremental_fit_asks_for_holds_its_state_too():
    values = WIDE[:60, :3] @ WIDE[:3]
    with pytest.raises(sp.InputError, match="set memory") as refusal:
        sp.PCA(3, solver="incremental", memory="100kB").fit(lazy := da.from_array(values, (2, 8000)))
    memory = re.search(r"memory='(\w+)'", str(refusal.value))[1]
    assert_within(sp.PCA(3, solver="incremental", memory=memory).fit(lazy), eigenvalues(values))


def test_a_result_with_uneven_chunks_is_written_a_few_chunks_at_a_time(tmp_path):
    """Zarr's chunks are even, so each needs two neighbours, which must be computed close together."""
    path = stored(tmp_path, TALL, (2000, 10))
    model, held = sp.ProbabilisticPCA(2).fit(TALL[:200]).set_params(memory="2MB"), []

    def measure(key, graph, state):
        held.append(sum(getattr(value, "nbytes", 0) for value in state["cache"].values()))

    with Callback(pretask=measure), dask.config.set(scheduler="sync"):
        model.impute(path, out=tmp_path / "filled.zarr")
    assert 0 < max(held) < TALL.nbytes / 6


def test_a_truncated_state_takes_narrow_rows_a_few_at_a_time():
    """Truncating them all at once would need a matrix of their number squared."""
    tracemalloc.start()
    try:
        pca = sp.PCA(3, solver="incremental").fit(TALL[:3000])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20e6
    assert_within(pca, eigenvalues(TALL[:3000]))


def test_a_pass_that_may_not_rechunk_does_not_hold_every_thick_dask_chunk(tmp_path):
    source = read(da.from_zarr(stored(tmp_path, TALL, (len(TALL), 1))))

    def add(total, block):
        assert block.values.shape[1] == TALL.shape[1]
        return total + block.values.sum()

    reduction = Reduction("sum", add, operator.add, float, Footprint(rechunk=["reread"]))
    tracemalloc.start()
    try:
        total = Executor(4_000_000, 2, 2, False).reduce(reduction, source)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_allclose(total, TALL.sum())
    assert peak < TALL.nbytes / 2
