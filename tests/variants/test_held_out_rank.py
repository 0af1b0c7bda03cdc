import json

import numpy as np
import pytest
import scipy.sparse
import xarray as xr
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

import streampca as sp
from streampca.cli import main
from streampca.models.probabilistic import rank as rank_module
from streampca.models.probabilistic.holdout import N_FOLDS, Fold
from streampca.readers import read


def planted(n, p, rank, gaps=0.3, noise=0.5):
    random = np.random.default_rng(rank)
    data = 5 + random.normal(size=(n, rank)) @ random.normal(size=(rank, p)) + random.normal(0, noise, (n, p))
    data[random.random(data.shape) < gaps] = np.nan
    return data


@pytest.mark.parametrize(("gaps", "prior"), [(0, True), (0.3, True), (0.3, False)])
@pytest.mark.parametrize(("n", "p", "rank"), [(1000, 30, 7), (40, 700, 3), (1500, 8, 2)])
def test_planted_ranks_are_found(n, p, rank, gaps, prior):
    data = planted(n, p, rank, gaps)
    model, given = (sp.ProbabilisticPCA(k, prior=prior).fit(data) for k in ("cv", rank))
    assert model.n_components_ == rank
    assert_allclose(model.loadings_, given.loadings_, atol=1e-6)
    assert model.report_.passes > given.report_.passes


def test_noise_alone_gets_one_mode():
    assert sp.ProbabilisticPCA("cv").fit(planted(1000, 30, 0)).n_components_ == 1


def test_only_features_that_count_limit_the_rank():
    data = np.column_stack([planted(8000, 3, 2, 0.1, 0.01), np.full((8000, 3), [1, 2, np.nan])])
    assert sp.ProbabilisticPCA("cv", standardize=True).fit(data).n_components_ == 2


def test_the_highest_rank_comes_with_a_warning(monkeypatch):
    monkeypatch.setattr(rank_module, "_MAX_RANK", 4)
    with pytest.warns(sp.AccuracyWarning, match="at most 4 modes"):
        assert sp.ProbabilisticPCA("cv").fit(planted(1000, 30, 7)).n_components_ == 4


def test_each_value_is_in_one_fold_however_it_is_stored():
    matrix = np.arange(1, 1 + 600 * 70).reshape(600, 70)
    first = xr.DataArray(matrix[:, :60].reshape(20, 30, 6, 10), dims=("run", "step", "y", "x"))
    second = xr.DataArray(matrix[:, 60:].reshape(20, 30, 10), dims=("run", "step", "z"))
    dataset = xr.Dataset({"a": first.transpose("y", "step", "x", "run"), "b": second})
    rows, columns = np.ogrid[:600, :70]
    folds = [Fold(number, 0) for number in range(N_FOLDS)]
    masks = np.array([fold.holds(fold.keys(rows, columns)) for fold in folds])
    assert (masks.sum(axis=0) == 1).all()
    assert_allclose(masks.mean(axis=(1, 2)), 0.1, atol=0.01)
    sources = [read(matrix), read(scipy.sparse.csr_array(matrix))]
    sources += [read(each, dim=["run", "step"]) for each in (dataset, dataset.chunk(step=7, x=4))]
    for source in sources:
        left = np.concatenate(
            [np.asarray(field.array).ravel() for field in folds[3].hidden_in(source).fields]
        )
        assert_array_equal(np.sort(left[~np.isnan(left)]), matrix[~masks[3]])


@pytest.mark.parametrize("gaps", [0, 0.3])
def test_from_the_shell(tmp_path, monkeypatch, gaps):
    monkeypatch.chdir(tmp_path)
    data = xr.DataArray(planted(600, 48, 3, gaps).reshape(600, 6, 8), dims=("time", "y", "x"), name="v")
    data.to_netcdf("in.nc")
    words = "fit in.nc -o model.nc -k cv --method probabilistic --json"
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert len(json.loads(result.stdout)["explained_variance"]) == 3
    lazy = sp.ProbabilisticPCA("cv").fit(data.chunk(time=300, x=4))
    assert_allclose(sp.load("model.nc").impute(data), lazy.impute(data), atol=1e-5)


def test_the_budget_that_a_refusal_names_will_do():
    data = planted(12, 5000, 5)
    with pytest.raises(sp.InputError, match=r"has to try .* memory='\d+MB'") as refusal:
        sp.ProbabilisticPCA("cv", algorithm="em", memory="1MB").fit(data)
    budget = str(refusal.value).split("'")[3]
    assert sp.ProbabilisticPCA("cv", memory=budget).fit(data).n_components_ == 5


def test_a_cloudy_record(shared):
    data = xr.load_dataset(shared / "alboranSST_small.nc").SST
    hidden = np.random.default_rng(0).random(data.shape) < 0.1
    rest = data.where(~hidden)
    chosen, *others = (
        float(((sp.ProbabilisticPCA(k).fit(rest).impute(rest) - data).where(hidden) ** 2).mean() ** 0.5)
        for k in ("cv", 1, 2, 4, 6)
    )
    assert chosen < min(others[:2]) and chosen < 1.01 * min(others)
