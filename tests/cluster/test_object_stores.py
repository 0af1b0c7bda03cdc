"""Whole jobs against an S3 server on the loopback interface, with faults."""

import logging
import traceback
from threading import Event

import numpy as np
import pytest
import xarray as xr
from cluster.probes import Watched, count_rows
from numpy.testing import assert_allclose
from reference import assert_within, eigenvalues, field

import streampca as sp
from streampca.engine import Executor, Reduction
from streampca.engine.partition import tiling

DATA = field(240, 12, 20)


@pytest.fixture(scope="module")
def urls(_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    DATA.to_zarr(folder / "sst.zarr", encoding={"sst": {"chunks": (20, 12, 20)}}, consolidated=False)
    DATA.to_netcdf(folder / "sst.nc", encoding={"sst": {"chunksizes": (20, 12, 20), "zlib": True}})
    return {kind: _server.upload(folder / f"sst.{kind}") for kind in ("zarr", "nc")}


def secrets_in(s3, text):
    return [name for name in ("key", "secret") if s3.options[name] in text]


@pytest.mark.parametrize("kind", ["zarr", "nc"])
def test_a_whole_job_on_workers(client, s3, urls, kind, caplog):
    options = {"storage_options": s3.options}
    model, scores, back = (
        f"s3://data/{kind}/{name}" for name in (f"model.{kind}", "scores.zarr", "back.zarr")
    )
    with caplog.at_level(logging.INFO):
        sp.PCA().fit(urls[kind], checkpoint=f"s3://data/{kind}/kept", **options).save(model, **options)
        pca = sp.load(model, **options)
        pca.transform(urls[kind], out=scores, **options)
        pca.inverse_transform(scores, out=back, **options)
    assert_allclose(pca.explained_variance_[:20], eigenvalues(DATA)[:20], rtol=1e-6)
    assert_allclose(xr.open_zarr(back, chunks=None, **options).sst, DATA)
    s3.fs.invalidate_cache()
    assert not s3.fs.find(f"data/{kind}/kept")
    written = b"".join(s3.fs.cat(s3.fs.find(model)).values()).decode("latin1")
    assert not secrets_in(s3, written + caplog.text + repr(client.get_worker_logs()))


@pytest.mark.parametrize("where", ["threads", "workers"])
def test_503_replies_change_nothing(request, s3, urls, where):
    if where == "workers":
        request.getfixturevalue("client")
    source = sp.open(urls["zarr"], storage_options=s3.options)
    s3.behave(busy=3)
    assert_within(sp.PCA(5).fit(source), eigenvalues(DATA))
    assert sum(fault == 503 for _, _, fault in s3.behave()) >= 3


def test_a_refused_read_is_an_error_and_the_fit_resumes(client, s3, urls, tmp_path):
    pca, options = sp.PCA(5, solver="tsqr", memory="8MB"), {"storage_options": s3.options}
    s3.behave(denied="sst/c/7/")
    with pytest.raises(sp.InputError, match=r"chunk c/7/0/0 of s3://data/sst\.zarr.*Permission") as error:
        pca.fit(urls["zarr"], checkpoint=tmp_path / "kept", **options)
    assert not secrets_in(
        s3, "".join(traceback.format_exception(error.value)) + repr(client.get_worker_logs())
    )
    s3.behave()
    assert_within(pca.fit(urls["zarr"], checkpoint=tmp_path / "kept", **options), eigenvalues(DATA))


def test_a_checkpoint_holds_no_credentials(s3, urls, tmp_path, monkeypatch):
    monkeypatch.setattr("streampca.solvers.checkpoint.Checkpoint.remove", lambda self: None)
    sp.PCA(5).fit(urls["zarr"], checkpoint=tmp_path, storage_options=s3.options)
    files = [file.read_text("latin1") for file in tmp_path.iterdir()]
    assert len(files) > 1
    assert not secrets_in(s3, "".join(files))


def test_an_output_that_fails_does_not_open(client, s3, urls):
    pca, out = sp.PCA(5, memory="1MB").fit(DATA), "s3://data/failed.zarr"
    s3.behave(denied="sst/c/11/")
    with pytest.raises(sp.InputError, match="chunk c/11"):
        pca.transform(urls["zarr"], out=out, storage_options=s3.options)
    s3.fs.invalidate_cache()
    assert not [key for key in s3.fs.find(out) if key.endswith("zarr.json")]


def test_each_chunk_costs_one_request(s3, tmp_path):
    # A store of its own, as workers may still be reading the other for a job that failed.
    DATA.to_zarr(tmp_path / "own.zarr", encoding={"sst": {"chunks": (20, 12, 20)}}, consolidated=False)
    url = s3.upload(tmp_path / "own.zarr")
    s3.behave()
    sp.PCA(5, solver="covariance").fit(url, storage_options=s3.options)
    assert sum("own.zarr/sst/c/" in path for _, path, _ in s3.behave()) == 12


@pytest.mark.parametrize("spare", [0, 1 << 20])
def test_the_next_block_is_read_during_this_one_where_there_is_room(tmp_path, spare):
    data = Watched(tmp_path, np.ones((100, 4)), (10, 4))
    data.remote, second_read, read_into, ahead = True, Event(), data.read_into, []

    def read_and_tell(box, out):
        read_into(box, out)
        if box[0].start == 10:
            second_read.set()

    def step(state, block):
        if state is None:
            ahead.append(second_read.wait(60 if spare else 0.05))
        return count_rows(state, block)

    data.read_into = read_and_tell
    executor = Executor(1 << 30, 1, 1, False, spare=spare)
    assert sum(executor.reduce(Reduction("count", step), tiling(data.source, "rows", 40).joined())) == 100
    assert ahead == [bool(spare)]
