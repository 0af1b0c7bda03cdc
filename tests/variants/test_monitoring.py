"""The probabilistic, kernel and robust models monitor and are drawn."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.decomposition import KernelPCA as Peer
from sklearn.metrics.pairwise import rbf_kernel

import streampca as sp

RANDOM = np.random.default_rng(0)
DATA = RANDOM.normal(size=(9000, 2)) @ RANDOM.normal(size=(2, 10)) + 0.3 * RANDOM.normal(size=(9000, 10))
TRAIN, NORMAL, FRESH = np.split(DATA, [300, 3000])
MODELS = [sp.ProbabilisticPCA(2), sp.KernelPCA(4), sp.RobustPCA(tol=1e-4)]


@pytest.mark.parametrize("gaps", [0, 0.15])
def test_probabilistic_limits_hold_with_gaps(gaps):
    data = np.where(np.random.default_rng(1).random(DATA.shape) < gaps, np.nan, DATA)
    result = sp.ProbabilisticPCA(2).fit(data[:3000]).monitor(data[3000:], alpha=0.02, contributions=True)
    assert_allclose(
        [(result.t2 > result.t2_limit).mean(), (result.q > result.q_limit).mean()], 0.02, atol=0.008
    )
    assert_allclose(result.q_contribution.sum("feature"), result.q, atol=1e-9)


def test_kernel_distances_match_the_kernel_matrix():
    model, new = sp.KernelPCA(4, gamma=0.05).fit(TRAIN).calibrate(NORMAL), FRESH[:20]
    peer = Peer(4, kernel="rbf", gamma=0.05).fit(TRAIN)
    squares = peer.transform(new) ** 2
    from_mean = 1 - 2 * rbf_kernel(new, TRAIN, 0.05).mean(axis=1) + rbf_kernel(TRAIN, gamma=0.05).mean()
    result = model.monitor(new)
    assert_allclose(result.t2, squares @ (299 / peer.eigenvalues_))
    assert_allclose(result.q, from_mean - squares.sum(axis=1))


def test_a_linear_kernel_on_landmarks_monitors_as_pca():
    kernel = sp.KernelPCA(2, kernel="linear", n_landmarks=50).fit(TRAIN).calibrate(NORMAL).monitor(FRESH)
    for name, values in sp.PCA(2).fit(TRAIN).calibrate(NORMAL).monitor(FRESH).items():
        assert_allclose(kernel[name], values, rtol=1e-6)


def test_robust_q_is_the_size_of_the_sparse_part():
    model = sp.RobustPCA().fit(TRAIN).calibrate(NORMAL[:300])
    sparse = model.decompose(FRESH[:50]).sparse
    assert_allclose(model.monitor(FRESH[:50]).q, (sparse**2).sum(axis=1), atol=1e-5)


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_a_saved_model_finds_faults_and_is_drawn(model, tmp_path):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    model.fit(TRAIN).calibrate(NORMAL).save(tmp_path / "model.nc")
    loaded, faulty = sp.load(tmp_path / "model.nc"), FRESH[:50] + 9 * np.eye(10)[3]
    faulty[7] = np.nan
    assert 0.008 < loaded.monitor(FRESH).alarm.mean() < 0.03
    assert (result := loaded.monitor(faulty)).alarm.all()
    assert "1 not scored" in sp.plot.control_chart(result).axes[0].get_title("right")
    summary = sp.plot.summary(loaded, loaded.transform(TRAIN))
    assert "300 samples of 10 features" in summary.get_suptitle()
    pyplot.close("all")


@pytest.mark.parametrize("model", MODELS[1:], ids=repr)
def test_what_has_no_meaning_is_refused(model):
    with pytest.raises(sp.InputError, match="calibrate"):
        model.fit(TRAIN).monitor(FRESH)
    with pytest.raises(sp.InputError, match="contributions"):
        model.calibrate(NORMAL[:200]).monitor(FRESH, contributions=True)
