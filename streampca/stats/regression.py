"""The regression of each feature on indices, from blocks of any shape, and its significance."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import betainc

from streampca.block import Index, as_slice
from streampca.errors import InputError
from streampca.linalg.eigen import svd
from streampca.preprocess.regression import Basis, subtract_row
from streampca.stats.feature_sums import FeatureSums, Regressors
from streampca.stats.serial import RedNoise, consecutive_pairs, lag_one
from streampca.typing import Array

_ROUNDING = 1e-13  # the share of a sum of squares below which what is left of it is no variation
_DEPENDENT = 1e-10  # the same for regressors, whose sums of squares are 1
_SAMPLED_GROUPS = 12  # which stand for all groups in the tables of `RedNoise`
_FINISHED_BYTES = 1 << 20  # of sums that are turned into statistics at once
FINISHING_BYTES = 6 * _FINISHED_BYTES  # with the temporaries


class Maps(NamedTuple):
    """Statistics of shape (n_indices, n_features)."""

    slope: Array
    correlation: Array
    n_effective: Array
    p_value: Array


def _less_group_means(columns: Array, groups: Array) -> Array:
    anomalies, counts = columns - columns[:1], np.bincount(groups)
    for column in anomalies.T:
        column -= (np.bincount(groups, column) / counts)[groups]
    return np.asarray(anomalies)


def _anomalies(groups: Array, joint: Array, series: Array) -> Array:
    """Remove the groups' means, and orthonormal columns that have none."""
    anomalies = _less_group_means(series, groups)
    return np.asarray(anomalies - joint @ (joint.T @ anomalies))


@dataclass(frozen=True, eq=False)
class Predictors:
    """Indices that have values for the same samples, and all else that is regressed out with them.

    Attributes
    ----------
    place : ndarray of int
        For each row of the data, its number among those samples, or -1.
    levels : Regressors
        For each sample. The indices are anomalies with a standard deviation of 1.
    changes : Regressors
        For each sample, the change of the joint columns since the one before. Its groups are `transitions`.
    transitions : ndarray of shape (2, n_transitions)
        The group of the earlier and of the later sample, for each kind of consecutive pair.
    previous, following : ndarray of int
        Each sample's consecutive neighbours, or -1.
    std : ndarray of shape (n_indices,)
        The standard deviation of each index's anomalies.
    """

    place: Array
    levels: Regressors
    changes: Regressors
    transitions: Array
    previous: Array
    following: Array
    std: Array
    noise: RedNoise

    @classmethod
    def of(cls, used: Array, indices: Array, groups: Array, columns: Array, ticks: Array) -> Predictors:
        """Prepare for the rows that are `used`. The other arguments hold only those rows."""
        if not len(groups):
            raise InputError(
                "the index has a series with no value for any sample of the data: check its labels"
            )
        count, groups = len(groups), np.unique(groups, return_inverse=True)[1]
        sizes, joint = np.bincount(groups), _less_group_means(Basis.of(columns).vectors, groups)
        if joint.size:
            joint, singular, _ = svd(joint)
            joint = joint[:, singular**2 > _DEPENDENT]
        anomalies = (remove := partial(_anomalies, groups, joint))(indices)
        squares = (anomalies**2).sum(axis=0)
        if count - (rank := len(sizes) + joint.shape[1]) < 2:
            raise InputError(
                f"the index and the data have {count} samples in common, and this regression needs "
                f"{rank + 2}: give a longer record"
                + (", or leave out the climatology or the trend" if rank > 1 else "")
            )
        if not (squares > _ROUNDING * ((indices - indices[:1]) ** 2).sum(axis=0)).all():
            removed = " once the climatology and trend are removed" if rank > 1 else ""
            raise InputError(
                f"the index has a series that is constant{removed}, which explains nothing: leave it out"
            )
        anomalies /= (std := np.sqrt(squares / (count - 1)))

        earlier, later = consecutive_pairs(ticks)
        previous, following = np.full((2, count), -1)
        previous[later], following[earlier] = earlier, later
        before = np.where(previous < 0, np.arange(count), previous)
        kinds, kind = np.unique(groups[before] * len(sizes) + groups, return_inverse=True)

        sampled = np.unique(np.linspace(0, len(sizes) - 1, _SAMPLED_GROUPS).round().astype(int))
        basis = np.hstack([(groups[:, None] == sampled) / np.sqrt(sizes[sampled]), joint])
        shares = np.append(np.full(len(sampled), len(sizes) / len(sampled)), np.ones(joint.shape[1]))
        return cls(
            np.where(used, np.cumsum(used) - 1, -1),
            Regressors(groups, len(sizes), np.hstack([joint, anomalies]), joint.shape[1]),
            Regressors(kind, len(kinds), joint - joint[before], joint.shape[1]),
            np.array(np.divmod(kinds, len(sizes))),
            previous,
            following,
            std,
            RedNoise.of(ticks, basis, shares, anomalies, remove),
        )

    @property
    def feature_bytes(self) -> int:
        """The most that `RegressionSums` holds for one feature of one series, which is if it has gaps."""
        return 8 * (4 + sum(r.n_groups + r.width + 2 + r.n_entries for r in (self.levels, self.changes)))

    @property
    def sample_bytes(self) -> int:
        """The temporaries for each sample that is added."""
        return 8 * (12 + 2 * (3 + self.levels.n_joint) * self.levels.width)

    @property
    def nbytes(self) -> int:
        return self.place.nbytes + 8 * len(self.previous) * (4 + self.levels.width + self.changes.width)

    def pairs(self, earlier: Array, later: Array) -> tuple[Array, Array]:
        """Find the consecutive pairs of one of the samples `earlier` and one of `later`, by position."""
        wanted = self.previous[later]
        if not len(earlier):
            return earlier, earlier
        order = np.argsort(earlier, kind="stable")
        found = order[np.searchsorted(earlier, wanted, sorter=order).clip(max=len(earlier) - 1)]
        paired = earlier[found] == wanted
        return found[paired], np.flatnonzero(paired)


class _Ends(NamedTuple):
    """Samples that have `waiting` consecutive neighbours in blocks that are yet to come."""

    samples: Array
    values: Array
    waiting: Array

    def join(self, other: _Ends, changes: FeatureSums, predictors: Predictors) -> _Ends:
        """Add to `changes` the pairs that the two make, and return the samples that still wait."""
        parts, waiting = (self, other), [self.waiting.copy(), other.waiting.copy()]
        for first, second in ((0, 1), (1, 0)):
            earlier, later = predictors.pairs(parts[first].samples, parts[second].samples)
            regressors = predictors.changes.take(parts[second].samples[later])
            changes.add(_differences(parts[second].values, later, parts[first].values, earlier), regressors)
            waiting[first][earlier] -= 1
            waiting[second][later] -= 1
        kept = [
            (part.samples[left > 0], part.values[left > 0], left[left > 0])
            for part, left in zip(parts, waiting, strict=True)
        ]
        return _Ends(*map(np.concatenate, zip(*kept, strict=True)))


def _differences(
    values: Array, rows: Array, others: Array, other_rows: Array, out: Array | None = None
) -> Array:
    return np.asarray(np.subtract(values[as_slice(rows)], others[as_slice(other_rows)], out, dtype=float))


@dataclass(eq=False)
class RegressionSums:
    """All that the regression of some features needs to know of the samples so far.

    Attributes
    ----------
    origin : ndarray of shape (n_features,)
        A value of each feature, or NaN. The sums are measured from it, so that a large mean costs no digits.
    levels, changes : FeatureSums
        Of the values, and of their changes from one sample to the next, which give the serial correlation.
    """

    origin: Array
    levels: FeatureSums
    changes: FeatureSums
    ends: _Ends

    @classmethod
    def empty(cls, predictors: Predictors, count: int) -> RegressionSums:
        sums = (FeatureSums.empty(part, count) for part in (predictors.levels, predictors.changes))
        ends = _Ends(np.empty(0, int), np.empty((0, count), np.float32), np.empty(0, int))
        return cls(np.full(count, np.nan), next(sums), next(sums), ends)

    def add(self, values: Array, rows: Index, predictors: Predictors, work: Array) -> None:
        """Add these rows of the data. `work` is room for at least as many rows, in float64."""
        samples = predictors.place[rows]
        if not len(used := np.flatnonzero(samples >= 0)):
            return
        values, samples = values[as_slice(used)], samples[used]
        if (unknown := np.isnan(self.origin)).any():
            np.copyto(self.origin, np.fmax.reduce(values, axis=0), where=unknown)
        self.levels.add(
            subtract_row(values, self.origin, out=work[: len(values)]), predictors.levels.take(samples)
        )
        earlier, later = predictors.pairs(samples, samples)
        changes = _differences(values, later, values, earlier, work[: len(later)])
        self.changes.add(changes, predictors.changes.take(samples[later]))
        waiting = (predictors.previous[samples] >= 0).astype(int) + (predictors.following[samples] >= 0)
        waiting[earlier] -= 1
        waiting[later] -= 1
        ends = _Ends(samples[waiting > 0], values[waiting > 0], waiting[waiting > 0])
        self.ends = self.ends.join(ends, self.changes, predictors)

    def merge(self, other: RegressionSums, predictors: Predictors) -> RegressionSums:
        origin = np.where(np.isnan(self.origin), other.origin, self.origin)
        moved = other.levels.shifted(np.nan_to_num(other.origin - origin), predictors.levels)
        changes = self.changes.merge(other.changes)
        ends = self.ends.join(other.ends, changes, predictors)
        return RegressionSums(origin, self.levels.merge(moved), changes, ends)

    def maps(self, predictors: Predictors) -> Array:
        """Return the `Maps` as one array, once all samples have been added."""
        count, step = len(self.origin), max(1, _FINISHED_BYTES // predictors.feature_bytes)
        maps = np.full((len(Maps._fields), len(predictors.std), count), np.nan)
        seen = np.flatnonzero(self.levels.seen)
        for start in range(0, len(seen), step):
            features = as_slice(seen[start : start + step])
            with np.errstate(divide="ignore", invalid="ignore"):
                maps[..., features] = _solve(
                    self.levels.take(features), self.changes.take(features), predictors
                )
        return maps


def _solve(levels: FeatureSums, changes: FeatureSums, predictors: Predictors) -> Maps:
    """Remove the groups' means and then the joint columns from features and indices, and relate the rest."""
    gram, joint = levels.gram(predictors.levels), predictors.levels.n_joint
    inverse_counts = np.where(gram.counts > 0, 1 / gram.counts, 0)
    means = gram.sums * inverse_counts[:, None]
    cross = gram.products - np.einsum("gi...,gj...->ij...", gram.sums[:, :joint], means)
    products = levels.products - np.einsum("gj...,g...->j...", means, levels.sums)

    values, vectors = np.linalg.eigh(np.moveaxis(cross[:, :joint], -1, 0))
    inverse = (vectors / np.where(values > _DEPENDENT, values, np.inf)[:, None]) @ vectors.mT
    slopes = np.einsum("...ij,j...->i...", inverse, products[:joint])
    shared = cross[:, joint:]
    xx = gram.squares - (gram.sums * means)[:, joint:].sum(axis=0)
    xx -= (shared * np.einsum("...ij,jk...->ik...", inverse, shared)).sum(axis=0)
    xy = products[joint:] - np.einsum("ik...,i...->k...", shared, slopes)
    yy = (
        levels.squares
        - (levels.sums**2 * inverse_counts).sum(axis=0)
        - (slopes * products[:joint]).sum(axis=0)
    )

    count = gram.counts.sum(axis=0)
    rank = np.count_nonzero(gram.counts, axis=0) + np.count_nonzero(values > _DEPENDENT, axis=1)
    known = (count - rank > 1) & (xx > _DEPENDENT * predictors.noise.count)
    varies = yy > _ROUNDING * levels.squares
    correlation = np.where(known & varies, np.clip(xy / np.sqrt(xx) / np.sqrt(yy), -1, 1), np.nan)

    constants = levels.sums * inverse_counts - np.einsum("gi...,i...->g...", means[:, :joint], slopes)
    differences, pairs = _residual_changes(changes, constants, slopes, predictors)
    size = predictors.noise.effective_size(lag_one(differences, pairs, yy, count), count, pairs, rank)
    # This is Student's two-sided test with size - 2 degrees of freedom. With none, nothing is significant.
    p_value = np.where(size > 2, betainc(size / 2 - 1, 0.5, (1 - correlation) * (1 + correlation)), 1)
    undefined = np.where(np.isnan(correlation), np.nan, 0)
    slope = np.where(known, np.where(varies, xy / xx, 0), np.nan)
    return Maps(slope, correlation, size + undefined, p_value + undefined)


def _residual_changes(
    changes: FeatureSums, constants: Array, slopes: Array, predictors: Predictors
) -> tuple[Array, Array]:
    """Return the summed squares of the anomalies' changes, given what was fitted, and their number."""
    gram, (earlier, later) = changes.gram(predictors.changes), predictors.transitions
    jumps = constants[later] - constants[earlier]
    drifts = np.einsum("gi...,i...->g...", gram.sums, slopes)
    squares = changes.squares + (jumps * (gram.counts * jumps + 2 * drifts - 2 * changes.sums)).sum(axis=0)
    squares += (slopes * (np.einsum("ij...,j...->i...", gram.products, slopes) - 2 * changes.products)).sum(0)
    return squares, gram.counts.sum(axis=0) * changes.seen


def discoveries(p_values: Array, alpha: float) -> Array:
    """Mark the p-values that pass Benjamini and Hochberg's test, for a false discovery rate of `alpha`."""
    ordered = np.sort(p_values[~np.isnan(p_values)])
    passing = ordered[ordered * len(ordered) <= alpha * np.arange(1, len(ordered) + 1)]
    return np.asarray(p_values <= passing.max(initial=-1))
