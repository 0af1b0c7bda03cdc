"""Pre-images: the rows whose images in a kernel's space lie near the points that scores stand for.

Such a point is a weighted sum of the landmarks' images, and is seldom the image of any row. The weights are
``mean_weights + coefficients @ scores``, so no data is needed but the landmarks.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

import numpy as np

from streampca.block import Block
from streampca.engine import WholeRowMap
from streampca.models.kernel.kernels import Expansion
from streampca.preprocess import Preprocessor
from streampca.preprocess.preprocessor import sub_blocks
from streampca.typing import Array

_LANDMARK_VALUES = 1 << 17  # of the landmarks' kernel matrix, at a time
_MAX_STEPS = 200
_STEP_TOL = 1e-5  # as a share of the RBF kernel's width


@dataclass(frozen=True, eq=False)
class PreImages:
    """The map from scores to preprocessed rows. Its matrices multiply a one followed by the scores.

    Attributes
    ----------
    expansion : Expansion
        The fitted modes.
    weights : ndarray of shape (1 + k, m)
        Gives the weight of each landmark in the point.
    readout : ndarray of shape (1 + k, m) or (1 + k, p)
        For the RBF kernel, gives the point's inner product with each landmark's image. The other kernels'
        spaces hold a copy of the features, and it gives the point's coordinates along those.
    """

    expansion: Expansion
    weights: Array
    readout: Array

    @classmethod
    def of(cls, expansion: Expansion) -> PreImages:
        """Prepare the map for an expansion that has its `mean_weights`."""
        assert expansion.mean_weights is not None
        kernel, landmarks, norm_terms = expansion.kernel, expansion.landmarks, expansion.norm_terms
        weights = np.vstack([expansion.mean_weights, expansion.coefficients.T])
        if kernel.name == "rbf":
            parts = np.array_split(landmarks, 1 + len(landmarks) ** 2 // _LANDMARK_VALUES)
            readout = np.hstack([weights @ kernel.matrix(part, landmarks, norm_terms).T for part in parts])
        elif kernel.name == "cosine":
            # Its images have unit length, so the landmarks' mean length stands in for the one that is lost.
            length = np.sqrt(np.vecdot(landmarks, landmarks)).mean()
            readout = (weights * (norm_terms * length)) @ landmarks
        else:
            readout = weights @ landmarks
        return cls(expansion, weights, readout)

    def __call__(self, scores: Array, modes: Array) -> Array:
        """Return the (rows, p) pre-images of finite scores of these modes (from 0)."""
        factors, used = np.column_stack([np.ones(len(scores)), scores]), np.append(0, modes + 1)
        read = factors @ self.readout[used]
        if self.expansion.kernel.name != "rbf":
            return np.asarray(read)
        nearest = read.argmax(axis=1)
        del read
        return self._climb(self.expansion.landmarks[nearest], factors @ self.weights[used])

    def _climb(self, rows: Array, weights: Array) -> Array:
        """Move rows, in place, to maxima of their images' inner products with the points of `weights`.

        RBF images all have unit length, so those are the nearest. This is the fixed-point iteration of Mika
        and others. Negative weights can make it diverge, so a step that loses is halved.
        """
        heights, steps = self._mean_shift(rows, weights)
        active, gamma = np.arange(len(rows)), self.expansion.kernel.gamma
        for _ in range(_MAX_STEPS):
            if not (moving := gamma * np.vecdot(steps, steps) > _STEP_TOL**2).all():
                active, heights, steps, weights = (part[moving] for part in (active, heights, steps, weights))
            if not len(active):
                break
            trial = rows[active] + steps
            new_heights, new_steps = self._mean_shift(trial, weights)
            gains = new_heights >= heights
            rows[active[gains]], heights[gains] = trial[gains], new_heights[gains]
            steps /= 2
            steps[gains] = new_steps[gains]
        return rows

    def _mean_shift(self, rows: Array, weights: Array) -> tuple[Array, Array]:
        """Return those inner products, and each row's step to the mean of the landmarks as it weighs them."""
        expansion = self.expansion
        values = expansion.kernel.matrix(rows, expansion.landmarks, expansion.norm_terms)
        values *= weights
        heights, steps = values.sum(axis=1), values @ expansion.landmarks
        steps -= heights[:, None] * rows
        # Scores that no sample could have may leave nothing to climb.
        steps /= np.where(heights > 0, heights, np.inf)[:, None]
        return heights, steps


@dataclass(frozen=True, eq=False)
class PreImageMap(WholeRowMap):
    """The row map from scores to one variable's values, with NaN where it is masked or a score is not finite.

    Attributes
    ----------
    modes : ndarray
        The mode (from 0) of each column of the scores.
    features : slice
        The variable's place among all the features.
    max_rows : int
        How many rows to work on at a time.
    """

    pre_images: PreImages
    modes: Array
    preprocessor: Preprocessor
    features: slice
    max_rows: int

    def step(self, state: None, block: Block) -> Array:
        pre, (start, stop) = self.preprocessor, (self.features.start, self.features.stop)
        own = slice(*np.searchsorted(pre.columns, [start, stop]))
        factors, places = pre.inverse_multiplier()[own], pre.columns[own] - start
        # Not every kernel sees centred data. A feature that it does not see at all comes back as its mean.
        shift = np.where(pre.multiplier > 0, pre.origin + pre.coefficients[0], pre.mean)[own]
        result = np.full((len(block.values), prod(self.shape)), np.nan, self.dtype)
        for part, scores in sub_blocks(block, self.max_rows):
            finite = np.isfinite(scores.values).all(axis=1)
            anomalies = self.pre_images(scores.values[finite], self.modes)[:, own]
            result[part][np.ix_(finite, places)] = anomalies * factors + shift
        return result
