"""Streams on worker processes, and from an S3 server on the loopback interface."""

import os

import dask
import dask.array as da
import pytest
import xarray as xr
from cluster.probes import Watched
from numpy.testing import assert_allclose
from reference import assert_within, decaying, eigenvalues, field

import streampca as sp
from streampca.readers.lazy import LazyArray

DATA = field(60)


@pytest.fixture
def read_here(monkeypatch):
    """The shapes of the data that this process reads from files."""
    shapes, read = [], LazyArray.read

    def noted(self, box):
        values = read(self, box)
        shapes.extend([values.shape] * (values.ndim == 3))
        return values

    monkeypatch.setattr(LazyArray, "read", noted)
    return shapes


@pytest.mark.parametrize("options", [{}, {"window": 100}, {"missing": "drop_samples"}])
def test_a_small_lazy_batch_is_read_by_a_worker(client, tmp_path, options):
    values = decaying(90, 8)
    batch = Watched(tmp_path, values[60:], (10, 8))
    model = sp.PCA(3, **options).partial_fit(values[:60]).partial_fit(batch.source)
    assert_within(model, eigenvalues(values), 1e-9)
    assert {read["pid"] for read in batch.reads} <= set(client.run(os.getpid).values())


def test_update_and_refine_read_nothing_on_the_client(client, tmp_path, read_here):
    store = tmp_path / "sst.zarr"
    DATA[:45].to_zarr(store, encoding={"sst": {"chunks": (10, 6, 8)}}, consolidated=False)
    model = sp.PCA(3).update(store)
    DATA[45:].to_zarr(store, append_dim="time", consolidated=False)
    assert_within(model.update(store), eigenvalues(DATA), 1e-9)
    os.utime(store / "sst/c/0/0/0", (1, 1))  # so that all the samples are compared
    assert_within(model.update(store).refine(store), eigenvalues(DATA), 1e-9)
    assert not read_here


@pytest.mark.parametrize("where", ["threads", "workers"])
@pytest.mark.parametrize("kind", ["zarr", "nc"])
def test_updates_from_an_object_store(request, s3, tmp_path, read_here, kind, where):
    if where == "workers":
        request.getfixturevalue("client")
    options, url = {"storage_options": s3.options}, f"s3://data/growing-{where}-{kind}"
    source, local = f"{url}/sst.zarr" if kind == "zarr" else f"{url}/*.nc", tmp_path / f"sst.{kind}"

    def publish(data, start):
        """Through another connection, as a writer elsewhere would."""
        if kind == "nc":
            data[start:].to_netcdf(local)
            s3.fs.put(str(local), f"{url}/{start}.nc")
            return
        data.to_zarr(local, mode="w", encoding={"sst": {"chunks": (20, 6, 8)}}, consolidated=False)
        files = [file for file in local.rglob("*") if file.is_file()]
        s3.fs.pipe({f"{source}/{file.relative_to(local)}": file.read_bytes() for file in files})

    publish(DATA[:25], 0)
    sp.PCA(3).fit(source, **options).save(tmp_path / "model.nc")
    publish(DATA[:50], 25)
    model = sp.load(tmp_path / "model.nc").update(source, **options)
    assert_within(model.update(source, **options), eigenvalues(DATA[:50]), 1e-9)
    assert_within(model.refine(source, **options), eigenvalues(DATA[:50]), 1e-9)
    publish(DATA.where(DATA.time != DATA.time[45], DATA + 1), 25)
    with pytest.raises(sp.InputError, match="has changed"):
        model.update(source, **options)
    assert bool(read_here) == (where == "threads")


def test_no_task_gathers_all_the_column_chunks_of_a_transform(client, tmp_path):
    values = decaying(4000, 60)
    model = sp.KernelPCA(2, n_landmarks=20).fit(values[:100]).set_params(memory="3MB")
    lazy = da.from_array(values, (-1, 15))
    scores = model.transform(lazy)
    graph = dict(scores.__dask_graph__())
    read = [key for key in graph if key[0] == f"read-{scores.name}"]
    operands = [key for key in dask.core.get_dependencies(graph, read[0]) if isinstance(key, tuple)]
    assert 0 < sum(part.nbytes for part in dask.core.get(graph, operands)) < values.nbytes / 3
    model.transform(lazy, out=tmp_path / "scores.nc")
    assert_allclose(xr.load_dataarray(tmp_path / "scores.nc"), model.transform(values), atol=1e-9)
