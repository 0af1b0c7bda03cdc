"""The sums from which each feature is regressed by least squares, over the samples that it has."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.sparse import csc_array

from streampca.block import Index, as_slice
from streampca.typing import Array


class Regressors(NamedTuple):
    """A constant for each group of samples, then columns that are fitted jointly, then indices.

    Each index makes a regression of its own, so the products of two indices are never needed.

    Attributes
    ----------
    groups : ndarray of shape (n_samples,)
        Each sample's group, below `n_groups`.
    columns : ndarray of shape (n_samples, width)
        The `n_joint` joint columns, and then the indices.
    """

    groups: Array
    n_groups: int
    columns: Array
    n_joint: int

    @property
    def width(self) -> int:
        return int(self.columns.shape[1])

    @property
    def n_grouped(self) -> int:
        """The number of entries of a `Gram` that belong to groups."""
        return self.n_groups * (1 + self.width)

    @property
    def n_entries(self) -> int:
        """The number of entries of a `Gram`."""
        return self.n_grouped + self.n_joint * self.width + self.width - self.n_joint

    def take(self, rows: Index) -> Regressors:
        return self._replace(groups=self.groups[rows], columns=self.columns[rows])

    def by_group(self, factors: Array, values: Array) -> tuple[Index, Array]:
        """Sum each column of `factors` times `values` within each group that occurs.

        Returns the sums, and their places among the (n_groups, n_factors) of all groups.
        """
        count, width = factors.shape
        if self.n_groups == 1:
            return slice(0, width), factors.T @ values
        present, numbers = np.unique(self.groups, return_inverse=True)
        places = (numbers[:, None] * width + np.arange(width)).ravel()
        shape = (len(present) * width, count)
        matrix = csc_array((factors.ravel(), places, np.arange(count + 1) * width), shape)
        return as_slice((present[:, None] * width + np.arange(width)).ravel()), matrix @ values

    def add_gram(self, total: Array, features: Array, marks: Array) -> None:
        """Add the regressors' products, over the samples that each column of `marks` has a 1 for."""
        count, joint, indices = len(self.groups), *np.hsplit(self.columns, [self.n_joint])
        places, sums = self.by_group(np.hstack([np.ones((count, 1)), self.columns]), marks)
        total[(places, features) if isinstance(places, slice) else np.ix_(places, features)] += sums
        products = (joint[:, :, None] * self.columns[:, None]).reshape(count, -1)
        total[self.n_grouped :, features] += np.hstack([products, indices**2]).T @ marks


class Gram(NamedTuple):
    """The sums of the regressors' products. The last axis is for features, or has length 1 if they agree.

    Attributes
    ----------
    counts : ndarray of shape (n_groups, n_features)
    sums : ndarray of shape (n_groups, width, n_features)
    products : ndarray of shape (n_joint, width, n_features)
    squares : ndarray of shape (n_indices, n_features)
    """

    counts: Array
    sums: Array
    products: Array
    squares: Array

    @classmethod
    def of(cls, entries: Array, regressors: Regressors) -> Gram:
        """Name the parts of an array of shape (n_entries, n_features)."""
        width, joint, count = regressors.width, regressors.n_joint, entries.shape[1]
        grouped, products, squares = np.split(entries, np.cumsum([regressors.n_grouped, joint * width]))
        grouped = grouped.reshape(regressors.n_groups, 1 + width, count)
        return cls(grouped[:, 0], grouped[:, 1:], products.reshape(joint, width, count), squares)


@dataclass(eq=False)
class FeatureSums:
    """The sums of some features' values, times the regressors and times themselves.

    Attributes
    ----------
    sums : ndarray of shape (n_groups, n_features)
    products : ndarray of shape (width, n_features)
    squares : ndarray of shape (n_features,)
    seen : ndarray of bool
        The features that have had a value. The others, such as land, cost nothing in `lacking`.
    entries : ndarray of shape (n_entries, 1)
        The `Gram` of all the samples so far.
    lacking : ndarray of shape (n_entries, n_features), or None
        The part of that which comes from each feature's gaps. None until there is a gap.
    """

    sums: Array
    products: Array
    squares: Array
    seen: Array
    entries: Array
    lacking: Array | None = None

    @classmethod
    def empty(cls, regressors: Regressors, count: int) -> FeatureSums:
        sums, products = np.zeros((regressors.n_groups, count)), np.zeros((regressors.width, count))
        entries = np.zeros((regressors.n_entries, 1))
        return cls(sums, products, np.zeros(count), np.zeros(count, bool), entries)

    def _lacking(self) -> Array:
        if self.lacking is None:
            self.lacking = np.zeros((len(self.entries), len(self.seen)))
        return self.lacking

    def _missed(self, features: Array, entries: Array) -> None:
        """Record that the marked features had none of the samples behind `entries`."""
        if entries.any() and features.any():
            self._lacking()[:, features] += entries

    def add(self, values: Array, regressors: Regressors) -> None:
        """Add samples, whose float64 `values` may be overwritten."""
        if not (count := len(values)):
            return
        squares = np.einsum("ij,ij->j", values, values)
        present = ~(incomplete := np.isnan(squares))
        gaps = np.isnan(values) if incomplete.any() else None
        if gaps is not None:
            present = ~gaps.all(axis=0)
        self._missed(present & ~self.seen, self.entries)
        self.seen |= present
        if gaps is not None:
            if len(gappy := np.flatnonzero(incomplete & self.seen)):
                regressors.add_gram(self._lacking(), gappy, gaps.take(gappy, axis=1).astype(float))
            np.copyto(values, 0, where=gaps)
            squares = np.einsum("ij,ij->j", values, values)
        places, sums = regressors.by_group(ones := np.ones((count, 1)), values)
        self.sums[places] += sums
        self.products += regressors.columns.T @ values
        self.squares += squares
        regressors.add_gram(self.entries, np.zeros(1, int), ones)

    def merge(self, other: FeatureSums) -> FeatureSums:
        merged = FeatureSums(
            self.sums + other.sums,
            self.products + other.products,
            self.squares + other.squares,
            self.seen | other.seen,
            self.entries + other.entries,
        )
        for part in (self, other):
            if part.lacking is not None:
                merged._lacking()[...] += part.lacking
            merged._missed(merged.seen & ~part.seen, part.entries)
        return merged

    def take(self, features: Index) -> FeatureSums:
        """Return the sums of these features alone."""
        lacking = None if self.lacking is None else self.lacking[:, features]
        sums, products = self.sums[:, features], self.products[:, features]
        return FeatureSums(sums, products, self.squares[features], self.seen[features], self.entries, lacking)

    def gram(self, regressors: Regressors) -> Gram:
        """Return the `Gram` of each feature that has been seen."""
        return Gram.of(self.entries if self.lacking is None else self.entries - self.lacking, regressors)

    def shifted(self, shift: Array, regressors: Regressors) -> FeatureSums:
        """Return the sums of the values plus `shift`, which is zero for a feature that has not been seen."""
        gram = self.gram(regressors)
        return replace(
            self,
            sums=self.sums + shift * gram.counts,
            products=self.products + shift * gram.sums.sum(axis=0),
            squares=self.squares + shift * (2 * self.sums.sum(axis=0) + shift * gram.counts.sum(axis=0)),
        )
