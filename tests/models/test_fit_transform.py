"""`fit_transform` opens its data once, and gives a solver's scores in the form that `transform` would."""

import json
import weakref
from dataclasses import replace

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner
from cluster.probes import Watched
from models.test_randomized import as_if_large, only_plans
from numpy.testing import assert_allclose
from reference import decaying
from streams.test_wide import dated
from threadpoolctl import threadpool_limits

import streampca as sp
from streampca import readers
from streampca.cli import main
from streampca.models.pca import fit as pca_fit
from streampca.models.transforms import mapper
from streampca.models.transforms.projection import Project

DATA = np.random.default_rng(0).normal(size=(24, 6)) * [9, 6, 4, 1, 1, 1]
TIMES = pd.date_range("2000", periods=24, freq="MS", name="time")
FIELD = xr.DataArray(DATA.reshape(24, 2, 3), {"time": TIMES, "lat": [0, 30]}, ("time", "lat", "lon"), "x")


def assert_true_scores(scores):
    left, values, _ = np.linalg.svd(DATA - DATA.mean(axis=0), full_matrices=False)
    assert_allclose(abs(np.asarray(scores)), abs(left * values)[:, :2], atol=1e-8)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FIELD.to_netcdf("x.nc")
    return "x.nc"


@pytest.fixture
def handed(monkeypatch):
    """Makes each solver hand over scores of DATA if asked. Lists a weak reference to them, or None."""
    calls, solve = [], pca_fit.solve

    def with_scores(data, **options):
        solution = solve(replace(data, scores=False), **options)
        scores = (DATA - DATA.mean(axis=0)) @ solution.eigensystem.vectors.T if data.scores else None
        calls.append(weakref.ref(scores) if data.scores else None)
        return replace(solution, scores=scores)

    monkeypatch.setattr(pca_fit, "solve", with_scores)
    return calls


def forbid(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail(f"{name} was called"))


MEMBERS = xr.DataArray(DATA.reshape(4, 6, 6), {"member": list("abcd")}, ("member", "time", "x"))
KINDS = {
    "array": (DATA, {}),
    "float32": (DATA.astype("f4"), {}),
    "frame": (pd.DataFrame(DATA, TIMES, list("abcdef")), {}),
    "dask": (da.from_array(DATA, (5, -1)), {}),
    "field": (FIELD, {}),
    "lazy field": (FIELD.chunk(time=5), {}),
    "path": ("x.nc", {}),
    "two sample dimensions": (MEMBERS.chunk(), {"dim": ["member", "time"]}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_solvers_scores_take_the_form_of_transforms(kind, path, handed, monkeypatch):
    monkeypatch.setattr(mapper, "_CHUNK_BYTES", 100)
    data, options = KINDS[kind]
    expected = sp.PCA(2, whiten=True, **options).fit(data).transform(data)
    with monkeypatch.context() as patch:
        forbid(patch, Project, "of")
        scores = sp.PCA(2, whiten=True, **options).fit_transform(data)
    assert type(scores) is type(expected) and np.asarray(scores).dtype == np.asarray(expected).dtype
    assert_allclose(scores, expected, atol=1e-5 if kind == "float32" else 1e-12)
    if isinstance(scores, xr.DataArray):
        assert (scores.chunks is None) == (expected.chunks is None)
        xr.testing.assert_identical(scores.compute().copy(data=expected.values), expected.compute())
    elif kind == "frame":
        pd.testing.assert_frame_equal(scores, expected)


@pytest.mark.parametrize("suffix", ["nc", "zarr", "csv"])
def test_they_are_written_as_transform_writes(suffix, path, handed, monkeypatch):
    monkeypatch.setattr(mapper, "_CHUNK_BYTES", 100)
    pca = sp.PCA(2)
    with monkeypatch.context() as patch:
        forbid(patch, Project, "of")
        assert pca.fit_transform(path, out=f"ours.{suffix}") is None
    pca.transform(path, out=f"theirs.{suffix}")
    if suffix == "csv":
        pd.testing.assert_frame_equal(pd.read_csv("ours.csv"), pd.read_csv("theirs.csv"))
    else:
        ours, theirs = (xr.load_dataarray(f"{name}.{suffix}") for name in ("ours", "theirs"))
        assert_true_scores(ours)
        xr.testing.assert_identical(ours.copy(data=theirs.values), theirs)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    "options",
    [{"whiten": True}, {"standardize": True, "climatology": "month", "detrend": 1}],
    ids=["white", "anomalies"],
)
@pytest.mark.parametrize(
    ("solver", "side", "basis_blocks"),
    [
        ("gram", "columns", 8),
        ("randomized", "columns", 8),
        ("randomized", "rows", 8),
        ("randomized", "rows", 3),
    ],
)
def test_a_solvers_own_scores_are_those_of_transform(monkeypatch, solver, side, basis_blocks, options, dtype):
    as_if_large(monkeypatch, side, basis_blocks=basis_blocks)
    values = (280 + decaying(200, 300, noise=0.03)).astype(dtype)
    values[:, ::5] = values[:12] = values[77] = np.nan
    data, pca = dated(values, "10D"), sp.PCA(8, solver=solver, **options)
    with monkeypatch.context() as patch, threadpool_limits(1, "blas"):
        forbid(patch, Project, "of")
        scores = pca.fit_transform(data, sample_weight=1 + np.arange(200) % 4)
    expected = pca.transform(data)
    assert scores.dtype == expected.dtype and (scores.isnull() == expected.isnull()).all()
    # Eigenvalues within `tol` go with vectors within its root.
    assert (((scores - expected) ** 2).sum("time") < 1e-6 * (expected**2).sum("time")).all()


@pytest.mark.parametrize("options", [{"sample_weight": np.arange(200) % 3}, {"missing": "mean"}])
def test_samples_that_are_not_fitted_as_they_are_scored_take_a_transform(monkeypatch, options):
    as_if_large(monkeypatch)
    values, pca = decaying(200, 300), sp.PCA(3, solver="randomized", missing=options.get("missing", "raise"))
    values[5, 5] = np.nan if "missing" in options else 0
    scores = pca.fit_transform(values, sample_weight=options.get("sample_weight"))
    assert_allclose(scores, pca.transform(values), atol=1e-12)


@pytest.mark.parametrize(("solver", "shape"), [("covariance", (6000, 30)), ("randomized", (200, 300))])
def test_scores_cost_no_read(monkeypatch, tmp_path, solver, shape):
    values = decaying(*shape).astype("f4") + 5
    values[:, 3] = values[9] = np.nan
    data, pca = Watched(tmp_path, values, (shape[0] // 10, shape[1])), sp.PCA(3, solver=solver, whiten=True)
    if solver == "randomized":
        as_if_large(monkeypatch)
        only_plans(monkeypatch, lambda blocks: not blocks.cache)
    pca.fit(data.source)
    reads = len(data.reads)
    data.order()
    scores = np.asarray(pca.fit_transform(data.source))
    assert len(data.reads) == reads and scores.dtype == np.float32
    anomalies = np.delete(values - np.float64(pca.mean_), 3, axis=1)
    expected = anomalies @ np.delete(pca.components_, 3, axis=1).T / np.sqrt(pca.explained_variance_)
    assert_allclose(scores, expected, atol=3e-3 if solver == "randomized" else 1e-5)


def test_they_are_neither_copied_nor_kept(handed):
    pca = sp.PCA(2)
    scores = pca.fit_transform(DATA)
    assert np.shares_memory(scores, handed[0]())
    del scores
    assert handed[0]() is None


def test_changing_computed_scores_leaves_the_lazy_ones(path, handed):
    lazy = sp.PCA(2).fit_transform(path)
    lazy.compute().values[:] = 0
    assert_true_scores(lazy)


def test_only_the_last_fit_of_fit_transform_asks(handed):
    sp.PCA(2).fit(DATA)
    pca = sp.PCA("cv")
    assert_allclose(pca.fit_transform(DATA), pca.transform(DATA), atol=1e-12)
    assert [call is not None for call in handed] == [False, False, True]


def test_a_window_scores_all_the_samples():
    assert_allclose(sp.PCA(2, window=10).fit_transform(DATA), sp.PCA(2).fit(DATA[-10:]).transform(DATA))


def test_the_options_of_fit_apply(path):
    assert_true_scores(sp.PCA(2).fit_transform(path, checkpoint="saved", sample_weight=np.full(24, 2)))
    with pytest.raises(sp.InputError, match="cannot resume"):
        sp.PCA(2, window=10).fit_transform(path, checkpoint="saved")


MODELS = {
    "pca": lambda: sp.PCA(2),
    "sparse": lambda: sp.SparsePCA(2, n_nonzero=2),
    "kernel": lambda: sp.KernelPCA(2),
    "probabilistic": lambda: sp.ProbabilisticPCA(2),
    "robust": lambda: sp.RobustPCA(tol=1e-3),
}


@pytest.mark.parametrize("name", MODELS)
def test_every_model_opens_its_data_once_and_writes(name, path, monkeypatch):
    opened, read_files = [], readers.read_files
    monkeypatch.setattr(readers, "read_files", lambda *given: opened.append(1) or read_files(*given))
    (model := MODELS[name]()).fit_transform(path, out="scores.nc")
    assert len(opened) == 1
    assert_allclose(xr.load_dataarray("scores.nc"), model.transform(FIELD), atol=1e-9)


@pytest.mark.parametrize(
    ("out", "overwrite", "message"),
    [
        ("old.csv", False, "exists"),
        ("x.nc", True, "is also the input"),
        ("scores.txt", False, "cannot tell the format"),
        ("absent/scores.nc", False, "no folder"),
    ],
)
def test_a_bad_output_is_refused_before_the_fit(out, overwrite, message, path, tmp_path, monkeypatch):
    (tmp_path / "old.csv").write_text("kept")
    forbid(monkeypatch, pca_fit, "solve")
    with pytest.raises(sp.InputError, match=message):
        sp.PCA(2).fit_transform(path, out=out, overwrite=overwrite)


def test_so_is_one_that_a_lazy_input_may_read(path, monkeypatch):
    forbid(monkeypatch, pca_fit, "solve")
    with pytest.raises(sp.InputError, match="no telling"):
        sp.PCA(2).fit_transform(da.from_array(DATA).map_blocks(lambda block: block), out=path, overwrite=True)


def test_a_subclass_has_its_own_methods_called_with_the_data_as_given(path):
    class Logged(sp.PCA):
        def fit(self, data, y=None, **options):
            return super().fit(np.log(data), **options)

        def transform(self, data, **options):
            return super().transform(np.log(data), **options)

    class Negated(sp.PCA):
        def transform(self, data, storage_options=None):
            return -super().transform(data)

    assert_true_scores(Logged(2).fit_transform(np.exp(DATA)))
    Logged(2).fit_transform(np.exp(DATA), out="scores.nc")
    assert_true_scores(xr.load_dataarray("scores.nc"))
    assert_allclose(Negated(2).fit_transform(DATA), -sp.PCA(2).fit_transform(DATA))
    for model, out, error in (Logged(2), "scores.nc", sp.InputError), (Negated(2), "new.nc", TypeError):
        with pytest.raises(error):
            model.fit_transform(DATA, out=out)
        assert not model.__sklearn_is_fitted__()


def command(*flags):
    return CliRunner().invoke(main, ["fit", "x.nc", "-k", "2", *flags])


def test_the_command_writes_the_model_and_the_scores(path):
    shown = json.loads(command("-o", "model.nc", "--scores", "scores.csv", "--json").stdout)
    assert (shown["model"], shown["scores"]) == ("model.nc", "scores.csv")
    assert_true_scores(pd.read_csv("scores.csv", index_col="time"))
    assert_true_scores(sp.load("model.nc").transform(FIELD))


@pytest.mark.parametrize(
    ("model", "scores", "message"),
    [
        ("a.nc", "./a.nc", "a path each"),
        ("a.zarr", "a.zarr/b.nc", "a path each"),
        ("a.nc", "x.nc", "the input"),
    ],
)
def test_the_command_refuses_a_clash_before_the_fit(model, scores, message, path, monkeypatch):
    forbid(monkeypatch, pca_fit, "solve")
    result = command("-o", model, "--scores", scores, "--overwrite")
    assert result.exit_code and message in result.stderr


def test_a_failed_write_keeps_the_model(path, monkeypatch):
    def full_disk(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(mapper, "write", full_disk)
    with pytest.raises(OSError, match="No space"):
        (pca := sp.PCA(2)).fit_transform(path, out="scores.nc")
    assert_true_scores(pca.transform(FIELD))
    result = command("-o", "model.nc", "--scores", "scores.nc")
    assert result.exit_code and "The model is saved in model.nc" in result.stderr
    assert_true_scores(sp.load("model.nc").transform(FIELD))
