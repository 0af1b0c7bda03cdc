"""The passes of kernel PCA, and the memory that they need.

The first pass draws the landmarks at random and finds the mask, mean and scale. If the landmarks are all the
samples, the modes come from their kernel matrix. Otherwise a second pass accumulates Nyström's features.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from dask.utils import format_bytes

from streampca.block import Block, positions
from streampca.eigensystem import Eigensystem, orientation
from streampca.engine import COPIES, BlockPlan, Cost, Executor, Footprint, Reduction, enough_memory
from streampca.errors import AccuracyError, InputError
from streampca.models.hashing import random_keys
from streampca.models.kernel.kernels import (
    HELD_OUT,
    Expansion,
    FeatureStatistics,
    Kernel,
    KernelModes,
    Nystroem,
    exact_modes,
    few_modes,
    median_gamma,
)
from streampca.moments import NoScatter, SufficientStatistics
from streampca.preprocess import Preprocessor, SampleMetadata, drop_missing
from streampca.readers import Source
from streampca.solvers.gaps import FILL_FIRST, explaining_faults
from streampca.solvers.problem import Data, Problem
from streampca.solvers.spectrum import check_counts
from streampca.typing import Array

_DEFAULT_LANDMARKS = 1000
_EXACT_SAMPLES = 4000  # their kernel matrix fits the default budget of a 1 GB worker
_EXTRA_SAMPLES = 1000
_SUB_BLOCK = 1 << 20  # the most kernel values, or values of the data, to work on at a time


class KernelFit(NamedTuple):
    """What a fit of kernel PCA found, and the figures for its `KernelReport`."""

    eigensystem: Eigensystem
    preprocessor: Preprocessor
    expansion: Expansion
    solver: str
    precision: str
    passes: int
    constant_features: int
    approximation_error: float


# Planning


@dataclass(frozen=True)
class _KernelPlan:
    """How many samples to draw, and how to read the source.

    Attributes
    ----------
    n_landmarks : int
        The samples to draw as landmarks.
    n_extra : int
        Further samples to draw, on which the approximation is tested. As many give the median distance.
    blocks : BlockPlan
        For both passes.
    sub_block_rows : int
        The samples whose kernel values are computed at a time.
    """

    n_landmarks: int
    n_extra: int
    blocks: BlockPlan
    sub_block_rows: int


def _footprint(source: Source, n_modes: int, m: int, n_extra: int, *, remote: bool) -> Footprint:
    """Count the bytes of a fit with `m` landmarks."""
    n, p = source.n_samples, source.n_features
    n_drawn, width = min(n, m + n_extra), max(m, p)
    sample = 3 * source.item_size * p * n_drawn  # a `RowSample`, with the copies made while it is trimmed
    preprocessed = 8 * p * (n_drawn + 16)
    distances = 14 * n_extra**2
    if m == n:
        scatter = whitener = 0
        eigensolver = 8 * n * (n + 3 * n_modes + 96) if few_modes(n_modes, n) else 32 * n * n
    else:
        scatter, whitener = 12 * m * m, 8 * m * m
        eigensolver = max(m * m * (32 if few_modes(n_modes, m) else 48), 24 * min(n_extra, HELD_OUT) * m)
    # Each thread draws a sample of its own, unless every row is drawn and they share the rows between them.
    # The allocator keeps the threads' memory, so the copy that the extra rows need cannot then reuse it.
    per_thread, shared = (sample, 8 * p * n_extra) if n_drawn < n else (0, sample)
    if remote and m < n:  # in the second pass each worker holds the `Nystroem` instead
        per_thread = max(per_thread, whitener + 12 * m * p)
    return Footprint(
        "rows",
        sub_block=p * max(1, _SUB_BLOCK // width),
        per_value=0,
        per_line=width * (40 if m == n else 32),
        per_thread=per_thread,
        state=scatter,
        shared=shared + preprocessed + whitener,
        final=max(eigensolver, distances),
        collected=sample,
        rechunk=COPIES,
        cost=Cost(per_value=width * m / p / 1e11 if m < n else 0),
    )


def _plan(source: Source, n_modes: int, n_landmarks: int | None, executor: Executor) -> _KernelPlan:
    """Plan a fit, or refuse it. The budget never changes the number of landmarks, and so never the model."""
    n, p = source.n_samples, source.n_features
    if n_landmarks is None:
        n_landmarks = n if n <= _EXACT_SAMPLES else max(_DEFAULT_LANDMARKS, 2 * n_modes)
    m, n_extra = min(n, n_landmarks), min(n, _EXTRA_SAMPLES, max(32, (1 << 22) // p))
    blocks = executor.plan(source, _footprint(source, n_modes, m, n_extra, remote=executor.resources.remote))
    if blocks.memory > executor.memory:
        raise InputError(
            f"a kernel on {m} samples of {p} features does not fit a budget of "
            f"{format_bytes(executor.memory)}: set memory={enough_memory(blocks.memory)}, "
            "or give a smaller `n_landmarks`"
        )
    return _KernelPlan(m, n_extra, blocks, blocks.sub_block // p)


# The passes


@dataclass(eq=False)
class RowSample:
    """A uniform random sample of rows: those with the smallest random keys.

    A row's key is a hash of its number, so the sample depends on neither the chunks nor the order of reading.

    Attributes
    ----------
    size : int
        The number of rows to draw.
    seed : int
        Of the hash.
    candidates : list of tuple of ndarray
        For each block, the keys, numbers and values of the rows that may yet be drawn.
    max_key : uint64
        No row with a larger key can be drawn.
    """

    size: int
    seed: int
    candidates: list[tuple[Array, Array, Array]] = field(default_factory=list)
    max_key: np.uint64 = ~np.uint64(0)

    def update(self, block: Block) -> None:
        """Add a block of whole rows, in place."""
        rows = positions(block.rows)
        keys = random_keys(rows, self.seed)
        self._trim(keys[keys <= self.max_key])
        if (keep := keys <= self.max_key).any():
            self.candidates.append((keys[keep], rows[keep], block.values[keep]))

    def merge(self, other: RowSample) -> RowSample:
        """Return the sample of the rows of both."""
        candidates, max_key = self.candidates + other.candidates, min(self.max_key, other.max_key)
        merged = RowSample(self.size, self.seed, candidates, max_key)
        merged._trim(np.empty(0, np.uint64))
        return merged

    def _trim(self, new_keys: Array) -> None:
        """Drop the candidates that cannot be drawn, once `new_keys` would make a quarter too many."""
        all_keys = [new_keys, *(keys for keys, _, _ in self.candidates)]
        if sum(map(len, all_keys)) <= 1.25 * self.size:
            return
        self.max_key = np.partition(np.concatenate(all_keys), self.size - 1)[self.size - 1]
        self.candidates = [
            (keys[keep], rows[keep], values[keep])
            for keys, rows, values in self.candidates
            if (keep := keys <= self.max_key).any()
        ]

    def drawn(self) -> tuple[Array, Array]:
        """Return the numbers and the values of the rows that are drawn, in random order."""
        keys, rows, values = (np.concatenate(parts) for parts in zip(*self.candidates, strict=True))
        order = np.argsort(keys)[: self.size]
        return rows[order], values[order]


class _SampledRows(NamedTuple):
    """The state of the first pass: the statistics of all the rows so far, and a sample of them."""

    statistics: SufficientStatistics[NoScatter]
    sample: RowSample

    def merge(self, other: _SampledRows) -> _SampledRows:
        return _SampledRows(self.statistics.merge(other.statistics), self.sample.merge(other.sample))


def _sub_blocks(block: Block, n_rows: int) -> Iterator[Block]:
    """Yield at most `n_rows` rows at a time, without masked features and wholly missing samples."""
    for sub_block in block.split_rows(n_rows * block.values.shape[1]):
        if (present := drop_missing(sub_block, SampleMetadata())).values.size:
            yield present


def _sample_block(
    problem: Problem, plan: _KernelPlan, state: _SampledRows | None, block: Block
) -> _SampledRows | None:
    statistics, sample = state or (None, RowSample(plan.n_landmarks + plan.n_extra, problem.seed))
    # This pass computes no kernel values, so their memory holds more rows of narrow data.
    n_rows = plan.sub_block_rows * max(1, plan.n_landmarks // (block.values.shape[1] + 2))
    for sub_block in _sub_blocks(block, n_rows):
        statistics = SufficientStatistics.absorb(
            statistics, [sub_block], problem.design, SampleMetadata(), NoScatter.over
        )
        sample.update(sub_block)
    return None if statistics is None else _SampledRows(statistics, sample)


def _absorb_features(
    nystroem: Nystroem, preprocessor: Preprocessor, n_rows: int, state: FeatureStatistics | None, block: Block
) -> FeatureStatistics | None:
    preprocessed = (
        replace(sub_block, values=preprocessor.forward(sub_block.values, SampleMetadata(), nystroem.dtype))
        for sub_block in _sub_blocks(block, n_rows)
    )
    return nystroem.absorb(state, preprocessed)


# The fit


def _check_counts(problem: Problem, n_modes: int, n_samples: int, n_features: int) -> None:
    """Refuse too few samples. Unlike PCA's, the modes may outnumber the features."""
    check_counts(replace(problem, n_components=None), n_samples, n_samples, n_features, 0)
    if n_modes > n_samples:
        raise InputError(
            f"n_components={n_modes} is too many: "
            f"with n_samples={n_samples} there are at most {n_samples} modes"
        )


def _preprocessor(
    problem: Problem, kernel: Kernel, statistics: SufficientStatistics[NoScatter]
) -> Preprocessor:
    """Return what prepares rows for the kernel.

    A shift changes neither the linear nor the RBF kernel's modes, so for them centring only saves digits. The
    other kernels see centred data only if it is to be standardised.
    """
    centring = problem.preprocessor(statistics)
    if kernel.name in ("linear", "rbf") or problem.scaling.standardize:
        return centring
    origin, coefficients = np.zeros_like(centring.origin), np.zeros_like(centring.coefficients)
    return replace(centring, origin=origin, coefficients=coefficients)


def _oriented(modes: KernelModes) -> Expansion:
    """Make each mode's largest score positive. The linear kernel has components, and follows PCA's rule."""
    expansion = modes.expansion
    if expansion.kernel.name == "linear":
        signs = orientation(expansion.coefficients.T @ expansion.landmarks)
    else:
        signs = orientation(modes.landmark_scores.T)
    return replace(expansion, coefficients=expansion.coefficients * signs, offsets=expansion.offsets * signs)


def _eigensystem(modes: KernelModes, n: int) -> Eigensystem:
    """Describe the modes. The kernel's space has no features, so one entry holds all of its variance."""
    values, total = modes.values / (n - 1), modes.total / (n - 1)
    errors = np.divide(modes.error, modes.values, out=np.zeros(len(values)), where=values > 0)
    tail_sum = max(total - values.sum(), 0.0)
    return Eigensystem(values, errors, np.empty((len(values), 0)), np.array([total]), n, n, tail_sum=tail_sum)


def fit_kernel(
    source: Source,
    problem: Problem,
    kernel: Kernel,
    n_modes: int,
    n_landmarks: int | None,
    executor: Executor,
) -> KernelFit:
    """Fit kernel PCA.

    A kernel's `gamma` of zero is chosen from the data. With no `n_landmarks`, the number of samples decides.
    """
    _check_counts(problem, n_modes, source.n_samples, source.n_features)
    plan = _plan(source, n_modes, n_landmarks, executor)
    m, reduce = plan.n_landmarks, executor.following(plan.blocks).reduce
    with (
        explaining_faults(Data(source, SampleMetadata()), executor, remedy=FILL_FIRST),
        executor.dense_algebra(m),
        executor.partition(source, plan.blocks) as partition,
    ):
        sampled = reduce(Reduction("draw landmarks", partial(_sample_block, problem, plan)), partition)
        n = 0 if sampled is None else sampled.statistics.counts.rows
        _check_counts(problem, n_modes, n, source.n_features)
        assert sampled is not None
        preprocessor = _preprocessor(problem, kernel, sampled.statistics)
        n_varying = int(np.count_nonzero(sampled.statistics.squares))
        row_numbers, drawn = sampled.sample.drawn()
        del sampled
        drawn = preprocessor.forward(drawn, SampleMetadata())
        if not kernel.gamma:
            kernel = replace(kernel, gamma=median_gamma(drawn[: plan.n_extra]))

        if n <= m:
            modes = exact_modes(kernel, drawn, n_modes, plan.sub_block_rows)
            # In the order of the data, so that the seed does not decide a tie for the largest score.
            modes = modes._replace(landmark_scores=modes.landmark_scores[np.argsort(row_numbers)])
            solver, precision, passes = "exact", "float64", 1
        else:
            float32 = all(variable.array.dtype == np.float32 for variable in source.fields)
            nystroem = Nystroem.of(kernel, drawn[:m], drawn[m:], allow_float32=float32)
            del drawn
            absorb = partial(_absorb_features, nystroem, preprocessor, plan.sub_block_rows)
            statistics = reduce(Reduction("kernel features", absorb), partition)
            assert statistics is not None
            modes = nystroem.modes(statistics, n_modes)
            solver, precision, passes = "nystroem", nystroem.dtype.name, 1 if plan.blocks.copies else 2

        if n_varying and modes.rounding > problem.tol * modes.values[0] and modes.rounding >= modes.error / 2:
            raise AccuracyError(
                f"the {kernel.name} kernel is constant on this data, or so nearly that rounding hides its "
                "modes: set standardize=True, or change `gamma`"
            )
        return KernelFit(
            _eigensystem(modes, n),
            preprocessor,
            _oriented(modes),
            solver,
            precision,
            passes,
            constant_features=len(preprocessor.columns) - n_varying,
            approximation_error=modes.approximation_error,
        )
