"""Fits and transforms on worker processes, against float64 answers."""

import json
import os
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from click.testing import CliRunner
from cluster.probes import Watched, blas_threads, count_caches, count_rows, local_client, observe, wait_until
from numpy.testing import assert_allclose
from reference import assert_within, decaying, eigenvalues, field, seasons_and_trend

import streampca as sp
from streampca.cli import main
from streampca.engine import Executor, Reduction, stored_iterates
from streampca.engine.ordered import blocks_in_order
from streampca.engine.partition import tiling
from streampca.readers import read
from streampca.solvers.lanczos import LanczosBasis

TALL, WIDE = decaying(30_000, 40), decaying(120, 8000)
LARGE = decaying(900, 9000, rank=30, noise=0.001)


@pytest.mark.parametrize(
    ("solver", "values", "chunks", "rechunk"),
    [
        ("covariance", TALL, (500, 40), None),
        ("covariance", TALL, (30_000, 1), "workers"),
        ("tsqr", TALL, (500, 40), None),
        ("tsqr", WIDE, (4, 8000), "workers"),
        ("gram", WIDE, (120, 200), None),
        ("gram", WIDE, (4, 8000), "workers"),
        ("randomized", TALL, (500, 40), None),
        ("randomized", WIDE, (120, 200), None),
        ("incremental", TALL, (2000, 40), None),
    ],
)
def test_every_solver_reads_on_the_workers_alone(client, tmp_path, solver, values, chunks, rechunk):
    data, pca = Watched(tmp_path, values, chunks), sp.PCA(5, solver=solver, memory="6MB")
    assert (plan := pca.plan(data.source)).turn == rechunk
    assert rechunk is None or plan.scratch == values.nbytes
    assert_within(pca.fit(data.source), eigenvalues(values))
    assert {read["pid"] for read in data.reads} <= set(client.run(os.getpid).values())
    assert pca.report_.passes <= data.passes < pca.report_.passes + 0.5
    vectors = np.linalg.svd(values - values.mean(axis=0), full_matrices=False)[2][:5]
    assert_allclose(np.abs(np.vecdot(pca.components_, vectors)), 1, atol=1e-5)


@pytest.mark.parametrize("solver", ["gram", "randomized"])
def test_anomalies_of_two_masked_variables(client, solver):
    first, second = field(240, 24, 40), 3 * field(240, 24, 40, seed=1)
    data = xr.Dataset({"first": first, "second": second}).chunk(time=10)
    pca = sp.PCA(4, solver=solver, climatology="month", detrend=1, memory="4MB").fit(data)
    assert_within(pca, eigenvalues(np.hstack([first, second]), design=seasons_and_trend(first)))


@pytest.mark.parametrize(
    "derive", [lambda x: x + 1, lambda x: x - x.mean(), lambda x: x.persist(), lambda x: x.persist() + 1]
)
def test_dask_arrays(client, derive):
    lazy = derive(da.from_array(TALL, (5000, 20)))
    pca = sp.PCA(5, memory="10MB").fit(lazy)
    assert_within(pca, eigenvalues(TALL))
    assert_allclose(pca.transform(lazy).compute(), pca.transform(lazy.compute()), atol=1e-10)


@pytest.mark.parametrize(
    ("value", "message"), [(np.nan, "has 1 gap.*missing="), (np.inf, "infinite value.*7.*20000")]
)
def test_faults_in_the_data_are_named(client, tmp_path, value, message):
    values = TALL.copy()
    values[20_000, 7] = value
    with pytest.raises(sp.InputError, match=message):
        sp.PCA(5, memory="6MB").fit(Watched(tmp_path, values, (500, 40)).source)
    wait_until(lambda: not any(client.processing().values()))


def test_a_gap_policy(client, tmp_path):
    values = TALL.copy()
    values[[3, 20_000], 7] = np.nan
    pca = sp.PCA(5, missing="drop_samples", memory="6MB").fit(Watched(tmp_path, values, (500, 40)).source)
    assert_within(pca, eigenvalues(np.delete(values, [3, 20_000], axis=0)))


def test_transforms_are_written_by_the_workers(client, tmp_path, capsys):
    data = Watched(tmp_path, TALL, (500, 40))
    pca = sp.PCA(memory="2MB", progress=False).fit(TALL).set_params(progress=True)
    pca.transform(data.source, out=tmp_path / "scores.zarr")
    assert "100%" in capsys.readouterr().err
    assert os.getpid() not in {read["pid"] for read in data.reads}
    assert_allclose(xr.load_dataset(tmp_path / "scores.zarr").scores, pca.transform(TALL), atol=1e-10)
    for name in "back.zarr", "back.nc":
        pca.inverse_transform(tmp_path / "scores.zarr", out=tmp_path / name)
        assert_allclose(xr.load_dataarray(tmp_path / name), TALL, atol=1e-10)


def test_update_and_refine(client, tmp_path):
    data, store = field(240, 24, 40), tmp_path / "sst.zarr"
    data[:120].to_zarr(store, encoding={"sst": {"chunks": (10, 24, 40)}}, consolidated=False)
    pca = sp.PCA(4, memory="100MB").fit(store)
    data[120:].to_zarr(store, append_dim="time", consolidated=False)
    for method in pca.update, pca.refine:
        before = client.run(lambda dask_worker: dask_worker.state.executed_count)
        assert_within(method(store), eigenvalues(data))
        assert client.run(lambda dask_worker: dask_worker.state.executed_count) != before


def test_the_budget_comes_from_the_workers(client):
    """The shapes of the headline workloads, which are never read."""
    assert Executor.detect(None, None, read(da.ones((2, 2)))).memory == 250e6
    for shape, rows in ((1_000_000, 512), 20_000), ((1800, 360, 720), 30), ((24_000, 20_000), 800):
        lazy = da.empty(shape, chunks=(rows, *shape[1:]), dtype="f4")
        assert sp.PCA(20).plan(lazy).memory <= 250e6
    with pytest.raises(sp.InputError, match="set memory="):
        sp.PCA(20, memory="20MB").plan(lazy)


def test_tasks_have_readable_names_and_progress_shows(client, tmp_path, capsys):
    sp.PCA(5, memory="6MB", progress=True).fit(Watched(tmp_path, TALL, (500, 40)).source)
    assert "covariance" in capsys.readouterr().err
    names = client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.task_prefixes))
    assert {"covariance", "merge-covariance", "operands-covariance"} <= set(names)


def test_the_command_line(client, tmp_path):
    np.save(data := tmp_path / "data.npy", TALL)
    fit = ["fit", str(data), "-k", "3", "--json", "--overwrite", "-o", str(tmp_path / "model.nc")]
    with dask.config.set(scheduler=None):
        for where in ["--scheduler", client.scheduler.address], ["--workers", "1"]:
            result = CliRunner().invoke(main, [*fit, *where, "--checkpoint", str(tmp_path / "kept")])
            assert result.exit_code == 0, result.output
            assert json.loads(result.stdout)
            assert_within(sp.load(tmp_path / "model.nc"), eigenvalues(TALL))
        result = CliRunner().invoke(main, [*fit, "--scheduler", "nonsense://127.0.0.1:1"])
    assert result.exit_code == 1
    assert "check --scheduler" in result.stderr


def test_a_worker_is_killed(client, tmp_path):
    data, before = Watched(tmp_path, TALL, (500, 40)), set(client.run(os.getpid).values())
    data.order("die", after=30)
    assert_within(sp.PCA(5, solver="randomized", memory="2MB").fit(data.source), eigenvalues(TALL))
    client.wait_for_workers(2)
    assert set(client.run(os.getpid).values()) != before


@pytest.mark.parametrize(("memory", "on_disk"), [("30MB", True), ("300MB", False)])
def test_workers_keep_their_panels_of_wide_data(client, tmp_path, memory, on_disk):
    data, pca = Watched(tmp_path, LARGE, (10, 9000)), sp.PCA(3, solver="randomized", memory=memory)
    plan = pca.plan(data.source)
    assert (plan.turn, plan.scratch) == (None, LARGE.nbytes * on_disk)
    scores = np.asarray(pca.fit_transform(data.source))
    assert data.passes < 2
    assert_within(pca, eigenvalues(LARGE))
    assert_allclose(scores, (LARGE - LARGE.mean(axis=0)) @ pca.components_.T, atol=1e-4 * scores.std())
    wait_until(lambda: not any(client.run(count_caches).values()))


def test_a_worker_is_killed_with_its_panels(client, tmp_path, monkeypatch):
    data, extend = Watched(tmp_path, LARGE, (10, 9000)), LanczosBasis.extend
    victims = list(client.run(os.getpid).values())[:1]

    def kill_first(*arguments):
        while victims:
            os.kill(victims.pop(), signal.SIGKILL)
        return extend(*arguments)

    monkeypatch.setattr(LanczosBasis, "extend", kill_first)
    assert_within(sp.PCA(3, solver="randomized", memory="300MB").fit(data.source), eigenvalues(LARGE))
    assert data.passes > 1.4


def test_a_worker_is_killed_while_turning(client, tmp_path):
    data = Watched(tmp_path, WIDE, (4, 8000))
    data.order("die", after=10)
    assert_within(sp.PCA(5, solver="gram", memory="6MB").fit(data.source), eigenvalues(WIDE))
    assert (tmp_path / "taken").exists()


def test_a_worker_joins(client, tmp_path):
    data = Watched(tmp_path, TALL, (500, 40))
    data.order("hold", after=3)
    client.cluster.scale(1)
    wait_until(lambda: len(client.nthreads()) == 1)
    with ThreadPoolExecutor(1) as pool:
        grown = pool.submit(lambda: (wait_until((tmp_path / "taken").exists), client.cluster.scale(2)))
        assert_within(sp.PCA(5, memory="2MB").fit(data.source), eigenvalues(TALL))
        grown.result()
    assert len({read["pid"] for read in data.reads}) == 2


@pytest.mark.parametrize(("threads", "helpers"), [(1, 2), (2, 1)])
def test_tasks_and_blas_share_a_workers_threads(threads, helpers):
    source, before = read(da.from_array(TALL, 500)), blas_threads()
    partition = tiling(source, "rows", 40 * 500).joined()
    with (  # a worker in this process would count the tests' memory as its own
        local_client(1, threads_per_worker=2, processes=False, protocol="tcp", memory_limit=None) as client,
        client.as_current(),
    ):
        executor = replace(Executor.detect(None, False, source), threads=threads)
        seen = executor.reduce(Reduction("observe", observe), partition)
    assert len(seen) == len(partition.reads)
    assert {count for count, _ in seen} == {helpers}
    assert max(inside for _, inside in seen) <= threads
    assert blas_threads() == before


def test_the_scheduler_holds_a_few_tasks_however_many_chunks(client):
    lazy = da.random.default_rng(0).normal(size=(4000, 4), chunks=(2, 4))
    partition, peak = tiling(read(lazy), "rows", 8).joined(), []
    plugins = client.cluster.scheduler.plugins  # the scheduler runs in this process

    class Watcher(pytest.importorskip("distributed").SchedulerPlugin):
        def update_graph(self, scheduler, **_):
            peak.append(len(scheduler.tasks))

    plugins["counter"] = Watcher()
    try:
        seen = Executor.detect(None, False, read(lazy)).reduce(Reduction("count", count_rows), partition)
    finally:
        del plugins["counter"]
    assert sum(seen) == 4000
    assert len(partition.reads) == 2000
    assert 0 < max(peak) < 100


def test_a_short_pass_is_shared_evenly(client, tmp_path):
    data = Watched(tmp_path, TALL, (2500, 40))
    sp.PCA(5, memory="6MB").fit(data.source)
    counts = Counter(read["pid"] for read in data.reads)
    assert len(counts) == 2
    assert min(counts.values()) >= len(data.reads) / 4


def test_a_lazy_result_of_one_block_is_fitted_on_one_thread():
    """The fit's task computes that block itself, and must not wait for the slot that it holds."""
    scores = sp.PCA(5).fit(TALL[:300]).transform
    with (
        local_client(1, processes=False, protocol="tcp", memory_limit=None) as client,
        client.as_current(),
    ):
        pca = sp.PCA(2).fit(scores(da.from_array(TALL[:300], 300)))
    assert_within(pca, eigenvalues(TALL[:300]))


def test_workers_know_the_size_of_the_iterates(client):
    """By that they spill them, and the scheduler leaves them where they are."""
    source = read(da.from_array(TALL, 10_000))
    with stored_iterates(Executor.detect(None, False, source), on_disk=False) as iterates:
        iterates.fill(lambda state, block: (state, block), tiling(source, "rows", 400_000).joined())
        assert sum(client.nbytes(summary=False).values()) >= 2 * TALL.nbytes


@pytest.mark.parametrize("job", ["reduce", "compute", "in order", "iterates"])
def test_an_interrupt_leaves_nothing_on_the_cluster(client, monkeypatch, job):
    """Not even while its traceback is kept, as a notebook keeps it."""

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    source = read(lazy := da.from_array(TALL, 10_000) + 1)
    executor, partition = Executor.detect(None, False, source), tiling(source, "rows", 400_000).joined()

    def fill():
        with stored_iterates(executor, on_disk=False) as iterates:
            iterates.fill(lambda state, block: (state, block), partition)

    jobs = {
        "reduce": lambda: executor.reduce(Reduction("count", count_rows), partition),
        "compute": lambda: executor.compute([lazy], "compute"),
        "in order": lambda: list(blocks_in_order(executor, [lazy], "write")),
        "iterates": fill,
    }
    before = set(client.futures)
    monkeypatch.setattr("distributed.Future.result", interrupt)
    monkeypatch.setattr("distributed.as_completed.__next__", interrupt)
    with pytest.raises(KeyboardInterrupt) as caught:
        jobs[job]()
    wait_until(lambda: set(client.futures) <= before)
    assert caught.traceback
