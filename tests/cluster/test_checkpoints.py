"""Fits that are stopped, and taken up again."""

import multiprocessing
import zipfile

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from cluster.probes import Interrupted, Watched, fit_with_checkpoint
from reference import assert_within, decaying, eigenvalues, field

import streampca as sp

TALL, WIDE = decaying(30_000, 40), decaying(120, 8000)


def stop(pca, data, checkpoint, after, **options):
    data.order("raise", after)
    with pytest.raises(Interrupted):
        pca.fit(data.source, checkpoint=checkpoint, **options)
    data.order()


@pytest.mark.parametrize(
    ("values", "chunks", "options"),
    [
        (TALL, (250, 40), {"solver": "covariance", "standardize": True}),
        (TALL, (250, 40), {"solver": "covariance", "missing": "mean"}),
        (TALL, (250, 40), {"solver": "tsqr"}),
        (TALL, (250, 40), {"solver": "incremental"}),
        (WIDE, (120, 100), {"solver": "gram"}),
        (WIDE, (120, 100), {"solver": "randomized"}),
        (decaying(3000, 300).astype("f4"), (25, 300), {"solver": "randomized", "standardize": True}),
    ],
)
def test_every_solver_resumes_near_where_it_stopped(tmp_path, monkeypatch, values, chunks, options):
    share = 0.7
    monkeypatch.setattr("streampca.engine.memory.scratch_space", lambda: 0)  # a cache would hide the passes
    data, kept = Watched(tmp_path, values, chunks), tmp_path / "kept"
    streamed = options["solver"] == "incremental"
    pca = sp.PCA(5, memory="5MB" if values.shape[1] > 40 or streamed else "1MB", **options)
    with dask.config.set(num_workers=1 if streamed else 2):
        whole = pca.fit(data.source, checkpoint=kept).components_
        reads, passes = len(data.reads), data.passes
        stop(pca, data, kept, int(share * reads))
        pca.fit(data.source, checkpoint=kept)
    assert data.passes <= (1 - share) * passes + 0.3
    assert_within(pca, eigenvalues(values, standardize=options.get("standardize", False)))
    np.testing.assert_allclose(pca.components_, whole, atol=1e-5)
    assert not kept.exists()


def test_a_rechunked_copy_is_made_again(tmp_path, stopped_at_the_end):
    data, pca = Watched(tmp_path, WIDE, (4, 8000)), sp.PCA(5, solver="gram", memory="5MB")
    assert pca.plan(data.source).turn == "disk"
    stopped_at_the_end(pca, data.source, kept := tmp_path / "kept")
    assert_within(pca.fit(data.source, checkpoint=kept), eigenvalues(WIDE))


def test_a_killed_process_resumes(tmp_path):
    data, kept = Watched(tmp_path, TALL, (250, 40)), tmp_path / "kept"
    fit_with_checkpoint(data, kept)
    data.order("die", after=len(data.reads) * 3 // 4)
    process = multiprocessing.get_context("spawn").Process(target=fit_with_checkpoint, args=(data, kept))
    process.start()
    process.join()
    assert process.exitcode == -9
    for file in kept.glob("*.npz"):
        with np.load(file, allow_pickle=False) as arrays:
            assert all(array.dtype.kind in "fiub" for array in arrays.values())
    data.order()
    assert_within(fit_with_checkpoint(data, kept), eigenvalues(TALL))
    assert data.passes < 0.45


def test_a_fit_on_workers_resumes(client, tmp_path):
    data, kept, pca = Watched(tmp_path, TALL, (250, 40)), tmp_path / "kept", sp.PCA(5, memory="1MB")
    pca.fit(data.source)
    stop(pca, data, kept, len(data.reads) - 1)
    assert_within(pca.fit(data.source, checkpoint=kept), eigenvalues(TALL))
    assert data.passes < 1


def test_other_options_are_refused(tmp_path, stopped_at_the_end):
    stopped_at_the_end(sp.PCA(5), TALL, kept := tmp_path / "kept")
    before = sorted(kept.iterdir())
    for options in {"n_components": 4}, {"standardize": True}, {"tol": 1e-4}, {"half_life": 100}:
        with pytest.raises(sp.InputError, match="other options"):
            sp.PCA(5).set_params(**options).fit(TALL, checkpoint=kept)
    with pytest.raises(sp.InputError, match="other options"):
        sp.PCA(5).fit(TALL, sample_weight=np.arange(len(TALL)), checkpoint=kept)
    assert sorted(kept.iterdir()) == before
    assert_within(sp.PCA(5, progress=False, memory="9MB").fit(TALL, checkpoint=kept), eigenvalues(TALL))


@pytest.mark.parametrize("kind", ["numpy", "frame", "dask", "zarr", "xarray"])
def test_one_changed_value_is_other_data(tmp_path, stopped_at_the_end, kind):
    data, store, kept = field(land=False), tmp_path / "sst.zarr", tmp_path / "kept"
    data.to_zarr(store, encoding={"sst": {"chunks": (5, 6, 8)}}, consolidated=False)
    given = {
        "numpy": lambda: data.values,
        "frame": lambda: pd.DataFrame(data.values.reshape(len(data), -1)).add_prefix("x"),
        "dask": lambda: da.from_array(data.values.copy(), 10),
        "zarr": lambda: store,
        "xarray": lambda: xr.open_zarr(store, consolidated=False).isel(lat=slice(4)),
    }[kind]
    for _ in range(2):
        stopped_at_the_end(sp.PCA(3), given(), kept)
    data[17, 2, 2] += 1
    data[15:20].drop_vars(["time", "lat", "lon"]).to_zarr(
        store, region={"time": slice(15, 20)}, consolidated=False
    )
    with pytest.raises(sp.InputError, match="other data"):
        sp.PCA(3).fit(given(), checkpoint=kept)


def test_a_damaged_pass_is_made_again(tmp_path, stopped_at_the_end):
    stopped_at_the_end(sp.PCA(5), TALL, kept := tmp_path / "kept")
    (file,) = kept.glob("*.npz")
    assert zipfile.is_zipfile(file)
    whole = file.read_bytes()
    for damaged in whole[:5000], whole[:5000] + bytes(8) + whole[5008:], b"":
        file.write_bytes(damaged)
        assert_within(stopped_at_the_end(sp.PCA(5), TALL, kept), eigenvalues(TALL))


def test_nothing_else_is_touched(tmp_path):
    np.save(tmp_path / "data.npy", TALL)
    (notes := tmp_path / "notes.txt").write_text("mine")
    for path, message in (tmp_path, "holds the input"), (notes, "not a checkpoint"):
        with pytest.raises(sp.InputError, match=message):
            sp.PCA(5).fit(tmp_path / "data.npy", checkpoint=path)
    with pytest.raises(sp.InputError, match="not a checkpoint"):
        sp.PCA(5).fit(TALL, checkpoint=tmp_path)
    with pytest.raises(sp.InputError, match="pass the path"):
        sp.PCA(5).fit(sp.open(tmp_path / "data.npy") * 2, checkpoint=tmp_path / "kept")
    with pytest.raises(sp.InputError, match="cannot resume"):
        sp.PCA(5).fit(iter([TALL]), checkpoint=tmp_path / "kept")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.npy", "notes.txt"]
