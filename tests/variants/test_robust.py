import json

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner
from growth import growth_of
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import field

import streampca as sp
from streampca.cli import main


def corrupted(n, p, rank, share, seed=0, size=10.0):
    random = np.random.default_rng(seed)
    low = random.normal(size=(n, rank)) @ random.normal(size=(rank, p))
    return low, (random.random((n, p)) < share) * random.choice([-size, size], (n, p))


def distance(found, truth):
    return np.linalg.norm(found - truth) / np.linalg.norm(truth)


def objective(low, data):
    return np.linalg.svd(low, compute_uv=False).sum() + np.abs(data - low).sum() / max(data.shape) ** 0.5


def optimum(data):
    """Candès and others' iteration with full SVDs and a fixed step: slow, and sure to converge."""
    step, penalty = 4 * np.abs(data).mean() / 10, max(data.shape) ** -0.5
    sparse, dual = np.zeros_like(data), np.zeros_like(data)
    for _ in range(1500):
        left, singular, right = np.linalg.svd(data - sparse + dual, full_matrices=False)
        low = left * np.maximum(singular - step, 0) @ right
        rest = data - low + dual
        dual = rest.clip(-penalty * step, penalty * step)
        sparse = rest - dual
    return low


def spoiled_field():
    low, sparse = corrupted(150, 120, 2, 0.03)
    clean = field(150, 10, 12) * 0 + low.reshape(150, 10, 12)
    clean[9] = np.nan
    return clean, (clean + sparse.reshape(clean.shape)).rename("sst").assign_attrs(units="K")


@pytest.mark.parametrize("n", [500, 1000])
@pytest.mark.parametrize("share", [0.05, 0.1])
def test_exact_recovery(n, share):
    low, sparse = corrupted(n, n, n // 20, share, size=n)
    low, sparse = low / n, sparse / n  # the scale of the paper's first table
    model = sp.RobustPCA().fit(low + sparse)
    assert model.n_components_ == n // 20 and model.report_.penalty == n**-0.5
    np.testing.assert_allclose(model.singular_values_, np.linalg.svd(low, compute_uv=False)[: n // 20], 1e-5)
    parts = model.decompose(low + sparse)
    assert distance(parts.low_rank, low) < 1e-5 and distance(parts.sparse, sparse) < 1e-5
    np.testing.assert_array_equal(np.abs(parts.sparse) > 1e-5, sparse != 0)


@settings(max_examples=12)
@given(
    st.sampled_from([(90, 90), (400, 80), (80, 400)]),
    st.integers(-30, 30),
    st.integers(0, 20),
    st.integers(0, 99),
)
def test_recovery_in_any_units_from_errors_of_any_size(shape, unit, size, seed):
    low, sparse = (part * 10.0**unit for part in corrupted(*shape, 2, 0.03, seed, 10.0**size))
    data = low + sparse
    data.flags.writeable = False
    model = sp.RobustPCA().fit(data)
    assert model.n_components_ == 2
    assert distance(model.decompose(data).low_rank, low) < 1e-5


@pytest.mark.parametrize("shape", [(90, 30), (30, 90)])
def test_noisy_data_comes_near_the_optimum(shape):
    data = sum(corrupted(*shape, 2, 0.05)) + np.random.default_rng(1).normal(0, 0.1, shape)
    best, model = optimum(data), sp.RobustPCA().fit(data)
    low, sparse = model.decompose(data)
    assert objective(low, data) < objective(best, data) * (1 + 1e-4)
    assert distance(low, best) < 5e-3 and distance(low + sparse, data) < 1e-6
    truth = np.linalg.svd(best, compute_uv=False)[:2] ** 2 / (len(data) - 1)
    assert (np.abs(model.explained_variance_[:2] / truth - 1) < model.spectrum().solver_error[:2]).all()


def test_new_samples_are_split_and_scored():
    low, sparse = corrupted(400, 150, 3, 0.05)
    model, new = sp.RobustPCA().fit((low + sparse)[:300]), (low + sparse)[300:]
    assert distance(model.decompose(new).low_rank, low[300:]) < 1e-5
    assert distance(model.inverse_transform(model.transform(new)), low[300:]) < 1e-5
    assert model.decompose(new.astype("f4")).sparse.dtype == "f4"


@pytest.mark.parametrize("chunks", [{"time": 17}, {"lat": 3, "lon": 5}])
@pytest.mark.parametrize(("length", "weights"), [(150, None), (70, None), (150, "coslat")])
def test_labels_masks_and_chunks(chunks, length, weights):
    clean, data = (array[:length] for array in spoiled_field())
    model = sp.RobustPCA(weights=weights).fit(data.chunk(chunks))
    assert (model.report_.skipped_samples, model.report_.masked_features) == (1, data[0].isnull().sum())
    assert model.components().isnull().equals(data[0].drop_vars("time").isnull().expand_dims(mode=[1, 2]))
    low, sparse = model.decompose(data.isel(lat=slice(None, None, -1)).chunk(chunks))
    assert low.chunks and low.units == "K"
    xr.testing.assert_allclose(low, clean, atol=1e-4)
    xr.testing.assert_allclose(sparse, data - clean, atol=1e-4)


@pytest.mark.parametrize("suffix", ["nc", "zarr"])
def test_several_variables_are_saved_loaded_and_written(tmp_path, suffix):
    clean, data = (
        xr.Dataset({"a": array, "b": array.isel(lat=0, drop=True), "c": array.mean(["lat", "lon"]) * 0})
        for array in spoiled_field()
    )
    model = sp.RobustPCA(variables=list("abc")).fit(data)
    model.save(tmp_path / f"model.{suffix}")
    loaded = sp.load(tmp_path / f"model.{suffix}")
    assert loaded.report_ == model.report_
    assert loaded.decompose(data, out=tmp_path / f"parts.{suffix}") is None
    with xr.open_dataset(tmp_path / f"parts.{suffix}") as parts:
        for name in "abc":
            np.testing.assert_allclose(parts[f"low_rank_{name}"], clean[name], atol=1e-4)
            np.testing.assert_allclose(parts[f"sparse_{name}"], (data - clean)[name], atol=1e-4)


def test_tables_stay_tables(tmp_path):
    low, sparse = corrupted(100, 60, 1, 0.02)
    table = pd.DataFrame(low + sparse, index=np.arange(100) * 2).add_prefix("x")
    model = sp.RobustPCA().fit(table)
    parts = model.decompose(table)
    pd.testing.assert_frame_equal(parts.low_rank, table - sparse, atol=1e-4)
    model.decompose(table, out=tmp_path / "parts.csv")
    assert len(pd.read_csv(tmp_path / "parts.csv")) >= 100


@pytest.mark.parametrize("shape", [(40, 30), (30, 40)])
def test_a_purely_sparse_matrix_has_rank_zero(tmp_path, shape):
    data = np.eye(*shape) * 5
    sp.RobustPCA().fit(data).save(tmp_path / "model.nc")
    model = sp.load(tmp_path / "model.nc")
    assert model.n_components_ == 0 and model.transform(data).shape == (len(data), 0)
    np.testing.assert_array_equal(model.decompose(data), [0 * data, data])


@pytest.mark.parametrize(
    ("shape", "chunks"), [((2500, 300), (20, 300)), ((2500, 300), (2500, 3)), ((300, 2500), (3, 2500))]
)
def test_four_times_the_budget_gives_the_same_answer(tmp_path, shape, chunks):
    data = sum(corrupted(*shape, 3, 0.05))
    xr.DataArray(data, name="x").to_zarr(tmp_path / "x.zarr", encoding={"x": {"chunks": chunks}})
    expected = sp.RobustPCA().fit(data)
    with dask.config.set({"temporary-directory": tmp_path / "scratch"}):
        model = sp.RobustPCA(memory=data.nbytes // 4).fit(tmp_path / "x.zarr")
    assert not list((tmp_path / "scratch").iterdir())
    np.testing.assert_allclose(model.singular_values_, expected.singular_values_, rtol=1e-8)
    np.testing.assert_allclose(model.components_, expected.components_, atol=1e-8)


def test_growth_stays_inside_the_budget(tmp_path):
    data = sum(corrupted(10_000, 400, 3, 0.02))
    xr.DataArray(data, name="x").to_zarr(tmp_path / "x.zarr", encoding={"x": {"chunks": (200, 400)}})
    call = "assert sp.RobustPCA(memory=memory, tol=1e-2).fit(path).n_components_ == 3"
    assert growth_of(call, tmp_path / "x.zarr", data.nbytes / 4) < data.nbytes / 4


def test_no_convergence_raises_and_leaves_nothing(tmp_path):
    data, model = sum(corrupted(2000, 100, 3, 0.05)), sp.RobustPCA(max_iter=3, memory="2MB")
    with dask.config.set({"temporary-directory": tmp_path / "scratch"}), pytest.raises(sp.AccuracyError):
        model.fit(data)
    assert not list((tmp_path / "scratch").iterdir()) and not hasattr(model, "components_")
    with pytest.raises(sp.AccuracyError, match="max_iter"):
        sp.RobustPCA().fit(data[:100]).set_params(max_iter=2).decompose(data)


def test_refusals():
    def unreadable(block):
        raise AssertionError("read")

    data = da.from_array(sum(corrupted(300, 200, 2, 0.02)), (50, 200))
    with pytest.raises(sp.InputError, match="set memory=") as refusal:
        sp.RobustPCA(memory="100kB").fit(data.map_blocks(unreadable, meta=data._meta))
    assert sp.RobustPCA(memory=str(refusal.value).split("'")[1]).fit(data).n_components_ == 2
    with pytest.raises(sp.InputError, match=r"rank near.*set memory="):
        sp.RobustPCA(memory="3MB").fit(np.random.default_rng(0).normal(size=(400, 400)))
    for bad, message in [
        (np.zeros((9, 9)), "all zero"),
        (iter([data]), "iterator"),
        (np.ones((1, 9)), "single"),
    ]:
        with pytest.raises(sp.InputError, match=message):
            sp.RobustPCA().fit(bad)
    with pytest.raises(sp.InputError, match="penalty"):
        sp.RobustPCA(penalty=0).fit(data)


@pytest.mark.parametrize("memory", ["100kB", "2MB"])
def test_without_scratch_the_refusal_names_a_budget_that_does(monkeypatch, memory):
    monkeypatch.setattr("streampca.models.robust.fit.scratch_space", lambda: 0)
    data = sum(corrupted(2000, 100, 3, 0.02))
    with pytest.raises(sp.InputError, match=r"scratch.*set memory=") as refusal:
        sp.RobustPCA(memory=memory).fit(data)
    assert sp.RobustPCA(memory=str(refusal.value).split("'")[-2], tol=1e-3).fit(data).n_components_ == 3


@pytest.mark.parametrize("shape", [(40, 30), (30, 40)])
@pytest.mark.parametrize(
    ("value", "message"), [(np.nan, "gap.*column 2.*impute"), (np.inf, "infinite.*column 2")]
)
def test_bad_values(shape, value, message):
    data = sum(corrupted(*shape, 1, 0.02))
    model = sp.RobustPCA().fit(data)
    data[7, 2] = value
    for call in (model.fit, model.decompose):
        with pytest.raises(sp.InputError, match=message):
            call(data)


def test_on_a_cluster_the_iterates_stay_on_the_workers(tmp_path):
    distributed = pytest.importorskip("distributed")
    low, sparse = corrupted(1200, 200, 2, 0.03)
    expected = sp.RobustPCA(tol=1e-4).fit(low + sparse)
    with (
        distributed.Client(n_workers=2, threads_per_worker=1, dashboard_address=None) as client,
        dask.config.set({"temporary-directory": tmp_path / "scratch"}),
    ):
        for chunks in [(150, 200), (1200, 20)]:
            data = da.from_array(low + sparse, chunks)
            with distributed.get_task_stream(client) as stream:
                model = sp.RobustPCA(memory="8MB", tol=1e-4).fit(data)
            assert len({task["worker"] for task in stream.data if "sweep" in str(task["key"])}) == 2
            np.testing.assert_allclose(model.components_, expected.components_, atol=1e-8)
        assert distance(model.decompose(data).low_rank.compute(), low) < 1e-3
        with pytest.raises(sp.AccuracyError):
            sp.RobustPCA(max_iter=2).fit(data)
    assert not (tmp_path / "scratch").exists()


def test_command_line(tmp_path):
    clean, data = spoiled_field()
    source, model, scores, parts = (
        str(tmp_path / f"{name}.nc") for name in ("x", "model", "scores", "parts")
    )
    data.to_netcdf(source)
    for arguments in (
        ["fit", source, "-o", model, "--method", "robust", "--max-iter", "200"],
        ["transform", model, source, "-o", scores],
        ["decompose", model, source, "-o", parts],
        ["info", model],
        ["info", model, "--json"],
    ):
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
    assert json.loads(result.stdout)["n_components"] == xr.load_dataarray(scores).sizes["mode"] == 2
    np.testing.assert_allclose(xr.load_dataset(parts).low_rank, clean, atol=1e-4)
    sp.PCA(2).fit(data).save(model)
    result = CliRunner().invoke(main, ["decompose", model, source, "-o", parts, "--overwrite"])
    assert result.exit_code and "--method robust" in result.output
