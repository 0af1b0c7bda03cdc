"""What every estimator offers, and that a result or a state is never seen half changed."""

import copy
import inspect
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import streampca as sp

DATA = np.random.default_rng(0).normal(size=(120, 6)) * [6, 4, 2, 1, 1, 1]

SHARED = """fit fit_transform transform spectrum save get_params set_params set_output get_feature_names_out
    explained_variance_ explained_variance_ratio_ mean_ scale_ n_components_ n_features_in_ feature_names_in_
    n_samples_seen_ eigensystem_ report_"""
LINEAR = f"{SHARED} anomalies inverse_transform components components_"
PUBLIC = {
    sp.PCA: f"""{LINEAR} partial_fit fit_covariance plan update refine loadings select uncertainty monitor
        calibrate
        score score_samples truncate rotate shrink get_covariance get_precision singular_values_
        orient flip from_components annotate contributions cos2
        noise_variance_ derivation_ score_correlation_""",
    sp.SparsePCA: f"{LINEAR} partial_fit fit_covariance n_nonzero_ n_iter_",
    sp.ProbabilisticPCA: f"""{LINEAR} impute sample score score_samples loadings_ noise_variance_
        log_likelihoods_ n_iter_ monitor calibrate""",
    sp.HilbertPCA: f"{LINEAR} amplitude phase rotate truncate derivation_",
    sp.POP: f"{LINEAR} amplitude phase periods damping_times eigenvalues_ derivation_",
    sp.RobustPCA: f"{LINEAR} decompose singular_values_ monitor calibrate",
    sp.KernelPCA: f"{SHARED} inverse_transform gamma_ monitor calibrate",
}


@pytest.mark.parametrize("estimator", PUBLIC)
def test_the_public_members_are_these_and_are_documented(estimator):
    names = [name for name in dir(estimator) if not name.startswith("_")]
    if estimator is sp.KernelPCA:  # these two only raise, to say why it has none
        names = [name for name in names if name not in ("components", "components_")]
    assert names == sorted(PUBLIC[estimator].split())
    for name in names:
        member = getattr(estimator, name)
        if isinstance(member, property):
            assert member.__doc__ and name in estimator.__doc__
        else:
            assert "Examples" in member.__doc__
    for option in inspect.signature(estimator).parameters:
        assert f"\n{option} : " in inspect.getdoc(estimator)


@pytest.mark.parametrize(
    "model",
    [sp.PCA(2), sp.SparsePCA(2, n_nonzero=2), sp.ProbabilisticPCA(2), sp.KernelPCA(2), sp.RobustPCA()],
    ids=repr,
)
def test_a_model_survives_a_failed_fit_a_copy_and_a_pickle(model):
    scores = model.fit_transform(DATA)
    with pytest.raises(sp.InputError):
        model.fit(np.where(DATA > 3, np.inf, DATA))
    for same in (model, copy.copy(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_array_equal(same.transform(DATA), scores)


def test_a_refused_first_batch_leaves_the_model_unfitted():
    model = sp.PCA(2)
    with pytest.raises(sp.InputError):
        model.partial_fit(np.where(DATA > 3, np.nan, DATA))
    with pytest.raises(sp.NotFittedError):
        model.transform(DATA)
    assert pickle.loads(pickle.dumps(model)).partial_fit(DATA[:, :3]).n_features_in_ == 3


@pytest.mark.parametrize("estimator", [sp.PCA, lambda k: sp.SparsePCA(k, n_nonzero=2)])
def test_threads_that_all_bring_a_first_batch_lose_none(estimator):
    model, together = estimator(2), Barrier(6)

    def add(batch):
        together.wait()
        model.partial_fit(batch)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(add, np.split(DATA, 6)))
    assert model.n_samples_seen_ == len(DATA)
    assert_allclose(model.mean_, DATA.mean(axis=0))


def test_a_fit_that_ends_during_the_first_batch_replaces_it():
    model = sp.PCA(2)

    class FitsWhenRead:
        def __array__(self, dtype=None, copy=None):
            model.fit(DATA)
            return np.ones(10)

    assert model.partial_fit(DATA[:10], sample_weight=FitsWhenRead()).n_samples_seen_ == len(DATA)


def test_a_call_works_on_the_result_that_it_started_with():
    model = sp.KernelPCA(2).fit(DATA)
    expected, score_map = model.transform(DATA), model._score_map

    def refit_first(result, rows):
        model.set_params(n_components=3).fit(DATA[:50, :4])
        return score_map(result, rows)

    model._score_map = refit_first
    assert_array_equal(model.transform(DATA), expected)


def test_warnings_point_at_the_caller():
    wide = np.random.default_rng(0).normal(size=(900, 3000))
    model = sp.PCA(2, memory="10MB")
    for batch in np.split(wide, 30):
        model.partial_fit(batch)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert len(model.explained_variance_) == 2
        sp.PCA().fit(DATA).monitor(DATA)
    assert [warning.filename for warning in caught] == [__file__] * 2


def test_a_fit_of_batches_keeps_what_a_subclass_learns_from_them():
    class Counting(sp.PCA):
        def partial_fit(self, batch, y=None, **options):
            self.n_batches_ = getattr(self, "n_batches_", 0) + 1
            return super().partial_fit(batch, y, **options)

    model = Counting(2).fit(iter([DATA[:20], DATA[20:]]))
    assert (model.n_batches_, model.n_samples_seen_) == (2, len(DATA))
    with pytest.raises(sp.InputError):
        model.fit(iter([DATA[:20], DATA[20:, :2]]))
    assert (model.n_batches_, model.n_samples_seen_) == (2, len(DATA))
