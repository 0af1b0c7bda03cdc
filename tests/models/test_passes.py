"""Reads, plans, scratch files and the budget."""

import threading
import tracemalloc
from collections import Counter

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from reference import assert_within, decaying, eigenvalues, field

import streampca as sp


def counted(values, chunks, fail_at=None, error=OSError):
    reads, lock = Counter(), threading.Lock()

    def read(block, block_id=None):
        with lock:
            reads[block_id] += 1
            if reads.total() == fail_at:
                raise error("the read failed")
        return block.copy()

    return da.from_array(values, chunks).map_blocks(read, meta=values[:0, :0]), reads


@pytest.fixture
def scratch(tmp_path):
    with dask.config.set({"temporary-directory": str(tmp_path / "scratch")}):
        yield tmp_path / "scratch"


@pytest.mark.parametrize(
    ("shape", "chunks", "most"),
    [
        ((40_000, 60), (1000, 60), 1),
        ((40_000, 60), (40_000, 2), 1),
        ((40_000, 60), (7001, 13), 1),
        ((100, 24_000), (3, 24_000), 2),
        ((100, 24_000), (100, 700), 2),
        ((100, 24_000), (33, 5001), 2),
    ],
)
@pytest.mark.parametrize("memory", ["16MB", "1GB"])
def test_tall_data_is_read_once_and_wide_at_most_twice(shape, chunks, most, memory, scratch):
    values = decaying(*shape) + 280
    values[:, 5:20] = values[6:12] = np.nan
    lazy, reads = counted(values, chunks)
    model = sp.PCA(5, standardize=True, detrend=1, memory=memory)
    plan = model.plan(lazy)
    assert not reads and plan.memory <= dask.utils.parse_bytes(memory)
    model.fit(lazy)
    assert set(reads.values()) == {model.report_.passes} == {plan.passes} and plan.passes <= most
    rows = ~np.isnan(values).all(axis=1)
    assert_within(model, eigenvalues(values[rows], standardize=True, design=np.flatnonzero(rows)))
    assert not scratch.exists() or not list(scratch.iterdir())


def test_data_that_is_large_both_ways_takes_about_four_passes():
    values = decaying(3000, 2500, rank=200, noise=0.004).astype("f4")
    lazy, reads = counted(values, (100, -1))
    model = sp.PCA(10, memory="40MB").fit(lazy)
    assert model.report_.solver == "randomized" and min(reads.values()) == model.report_.passes <= 4
    assert_within(model, eigenvalues(values))


def test_a_mode_that_the_first_look_misses_is_found():
    values = np.hstack([decaying(4000, 900, rank=40, noise=0), np.zeros((4000, 100))])
    values[:100] = 0
    values[:100, 900:] = np.outer(np.tile([1, -1], 50), np.full(100, 0.3))
    model = sp.PCA(6, solver="randomized", memory="14MB").fit(da.from_array(values, (100, -1)))
    assert_within(model, eigenvalues(values))


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_scratch_is_removed_after_a_failure(scratch, error):
    lazy, _ = counted(decaying(100, 24_000), (3, -1), fail_at=25, error=error)
    model = sp.PCA(5, memory="16MB")
    assert model.plan(lazy).scratch == lazy.nbytes
    with pytest.raises(error, match="the read failed"):
        model.fit(lazy)
    assert not list(scratch.iterdir())


def test_with_no_room_on_disk_wide_data_is_iterated(monkeypatch):
    monkeypatch.setattr("streampca.engine.memory.scratch_space", lambda: 0)
    values = decaying(1800, 6000, rank=20, noise=0.001)
    model = sp.PCA(3, memory="80MB").fit(da.from_array(values, (20, -1)))
    assert model.report_.solver == "randomized"
    assert_within(model, eigenvalues(values))


def test_a_refusal_reads_nothing_and_its_figure_is_enough():
    lazy, reads = counted(decaying(500, 4000), (50, -1))
    with pytest.raises(sp.InputError, match="memory=") as refusal:
        sp.PCA(20, memory="1MB").fit(lazy)
    assert not reads
    assert sp.PCA(20, memory=str(refusal.value).split("'")[1]).fit(lazy).n_components_ == 20


@pytest.mark.parametrize("solver", ["auto", "tsqr", "randomized"])
@pytest.mark.parametrize(("n", "lat", "lon", "steps"), [(400, 100, 200, 10), (40_000, 10, 20, 1000)])
def test_allocations_stay_inside_the_budget(tmp_path, scratch, solver, n, lat, lon, steps):
    field(n, lat, lon, freq="D").chunk(time=steps).to_zarr(tmp_path / "a.zarr", consolidated=False)
    model = sp.PCA(4, solver=solver, memory="40MB", weights="coslat", climatology="season")
    model.plan(tmp_path / "a.zarr")
    tracemalloc.start()
    try:
        model.fit(tmp_path / "a.zarr").transform(tmp_path / "a.zarr", out=tmp_path / "scores.zarr")
        model.inverse_transform(tmp_path / "scores.zarr", out=tmp_path / "back.zarr")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 40e6 < 8 * n * lat * lon
    scores = xr.open_zarr(tmp_path / "scores.zarr", consolidated=False).scores
    np.testing.assert_allclose(scores.var("time", ddof=1), model.explained_variance_, rtol=1e-6)


def test_a_fit_holds_nothing_for_each_of_many_samples(tmp_path):
    values = np.random.default_rng(0).integers(0, 99, (4_001_000, 2), np.int8)
    zarr.create_array(tmp_path / "x.zarr", data=values, chunks=(50_000, 2))
    tracemalloc.start()
    try:
        sp.PCA(1, memory="16MB").fit(tmp_path / "x.zarr")
        assert tracemalloc.get_traced_memory()[1] < 16e6
    finally:
        tracemalloc.stop()
