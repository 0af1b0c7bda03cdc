from functools import partial

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from known_spectra import passes_over

from streampca.stats.sums import GroupSums


def scatter(group, samples):
    return samples.T @ samples


@given(st.integers(1, 120), st.integers(1, 40), st.integers(1, 6))
def test_sums_do_not_depend_on_the_blocks(size, run, n_groups):
    rng = np.random.default_rng(0)
    data, weights = rng.standard_normal((100, 3)), rng.random(100)
    state = passes_over(data, size, weights)(partial(GroupSums, scatter, (3, 3), n_groups, run))
    groups = np.arange(100) // run % n_groups
    assert state.count == 100
    assert set(state.sums) == set(groups)
    assert sum(total.nbytes for total in state.sums.values()) <= state.nbytes
    for group, total in state.sums.items():
        np.testing.assert_allclose(total, data.T * (weights * (groups == group)) @ data, atol=1e-12)


def test_merging_changes_neither_state():
    state = passes_over(np.ones((4, 2)), 4)(partial(GroupSums, scatter, (2, 2)))
    assert state.merge(state).sums[0][0, 0] == 8
    assert (state.sums[0][0, 0], state.count) == (4, 4)
