"""What a pass of the randomized solver does to each panel of rows: `Y = X @ V.T`, and then `Z += Y.T @ X`.

X is the data less a provisional baseline, which the caller corrects for afterwards. A team of threads splits
the rows to decode them and the columns to multiply them, so V and Z exist once for any number of threads.
"""

from __future__ import annotations

import zlib
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from streampca.block import Block, Index, as_slice, positions
from streampca.engine import SMALL, Panel
from streampca.moments import PanelSums
from streampca.moments.product import FLOAT32_ROWS
from streampca.moments.statistics import runs
from streampca.preprocess import BlockPreprocessor, GapsFound, GapTreatment, SampleMetadata, drop_missing
from streampca.preprocess.missing import refuse_infinity
from streampca.preprocess.regression import FLOAT32_RANGE, column_squares
from streampca.readers.lazy import new_buffer
from streampca.solvers.solver import NotConverged
from streampca.typing import Array

_AVERAGED_VALUES = 1 << 20
_TINY = float(np.finfo(np.float64).tiny)


def first_means(
    samples: SampleMetadata, treatment: GapTreatment | None, found: list[tuple[Array, Array]], panel: Panel
) -> list[tuple[Array, Array]]:
    """Add the unmasked columns of each block of a panel, with their means over its first rows."""

    def average(block: Block) -> None:
        for part in block.split_rows(_AVERAGED_VALUES):
            if (values := (part := drop_missing(part, samples, treatment)).values).size:
                first = values[0].astype(np.float64)  # measured from here, a constant is its own mean
                means[positions(part.rows)[0], positions(part.columns)[0]] = (
                    positions(part.columns),
                    first + (values - first).mean(axis=0),
                )
                return

    means: dict[tuple[int, int], tuple[Array, Array]] = {}
    panel.for_each_block(average)
    return found + [means[place] for place in sorted(means)]


def weighted_design(preprocessor: BlockPreprocessor, rows: Array) -> Array:
    """Return the design matrix of these rows, times the square roots of their weights."""
    design, weights = preprocessor.regressors(rows, len(rows)), preprocessor.samples.weights_at(rows)
    return design if weights is None else design * np.sqrt(weights)[:, None]


@dataclass(frozen=True, eq=False)
class PanelProduct:
    """The `update` of a pass over panels, whose state is a `PanelSums`.

    Attributes
    ----------
    preprocessor : BlockPreprocessor
        Subtracts the provisional baseline, and weights the rows.
    dtype : dtype
        That of the products.
    vectors : ndarray of shape (k, p)
        V, but for the `multiplier` of its columns.
    sketch_rows : int
        The Gaussian columns to set beside Y, whose rows of Z are a sketch of X.
    measures : bool
        Whether to check the mask, and to take the sums from which the regression follows.
    scored : int
        The columns of Y to keep.
    keeps_rows, caches : bool
        Whether to keep X in the state, or to offer it to the cache.
    projects : bool
        Whether to stop at Y, which is then in float64, and take all of `Y.T @ Y` as its `energy`.
    """

    preprocessor: BlockPreprocessor
    treatment: GapTreatment | None
    dtype: np.dtype[Any]
    vectors: Array
    multiplier: Array | None
    seed: int
    sketch_rows: int = 0
    measures: bool = False
    scored: int = 0
    keeps_rows: bool = False
    caches: bool = False
    projects: bool = False
    _selections: dict[int, BlockPreprocessor] = field(default_factory=dict)  # by a block's first column

    @property
    def image_shape(self) -> tuple[int, int]:
        """The shape of Z."""
        return 0 if self.projects else len(self.vectors) + self.sketch_rows, self.vectors.shape[1]

    def start(self, image: Array | None = None) -> PanelSums:
        """Return the sums of no rows, with Z in `image` if that is given. It must be zero."""
        count, size = len(self.vectors) + self.sketch_rows, self.vectors.shape[1]
        regressors, measured = self.preprocessor.design.width, size * self.measures
        return PanelSums(
            # Pages of np.zeros would fault twice, once to be read and once to be written.
            np.full(self.image_shape, 0, self.dtype) if image is None else image,
            np.zeros((len(self.vectors),) * (1 + self.projects)),
            np.zeros((regressors, count)),
            np.zeros((regressors * (1 + self.preprocessor.design.has_base), measured)),
            np.zeros(measured),
        )

    def __call__(self, sums: PanelSums, panel: Panel) -> PanelSums:
        team = panel.team
        if (cached := panel.cached() if self.caches else None) is None:
            rows, values = self._read(panel)
            sums.panels_read += 1
            tiles, parts, left = self._split_and_multiply(panel, values)
            if (
                not np.isfinite(left).all()
                and not (present := _rows_with_values(values, rows, self.preprocessor.columns)).all()
            ):
                rows, values = rows[present], _compacted(values, present)
                tiles, parts, left = self._split_and_multiply(panel, values)
            if self.caches:
                panel.keep((rows, tiles), parts)
            if self.keeps_rows:
                sums.rows.append((rows, values.copy()))
        else:
            team.free_buffer()  # a panel from scratch files takes its room
            (rows, tiles), parts = cached
            left = team.sum(self._left_product, zip(tiles, parts, strict=True))
        if not len(rows):
            return sums
        left, used, design = self.left_factors(sums, rows, left)
        if self.projects:
            return sums
        factors = np.ascontiguousarray(left.T), used, np.ascontiguousarray(design.T, self.dtype)
        team.map(partial(self._right_product, sums, *factors), zip(tiles, parts, strict=True))
        if self.measures:
            sums.row_ranges.append(runs(rows))
        return sums

    def left_factors(self, sums: PanelSums, rows: Array, left: Array) -> tuple[Array, Index, Array]:
        """Add the sums of some rows' Y. Return Y with any Gaussian columns, the regressors in use, and D."""
        if self.scored:
            sums.scores.append((rows, left[:, : self.scored].astype(self.vectors.dtype)))
        design = weighted_design(self.preprocessor, rows)
        with np.errstate(all="ignore"):  # the caller finds any overflow
            if self.sketch_rows:
                # The seed depends on the values, as the sketches of two fits must be independent to add up.
                random = np.random.default_rng([self.seed, rows[0], zlib.crc32(left.tobytes())])
                left = np.concatenate(
                    [left, random.standard_normal((len(rows), self.sketch_rows))], axis=1, dtype=self.dtype
                )
            left = left if self.projects else left.astype(self.dtype, copy=False)
            exact = left.astype(np.float64, copy=False)
            sums.energy += exact.T @ exact if self.projects else column_squares(exact[:, : len(self.vectors)])
            sums.design_left += design.T @ exact
        if self.measures and (inside := self.preprocessor.samples.in_base) is not None:
            design = np.concatenate([design, design * inside[rows, None]], axis=1)
        used = as_slice(np.flatnonzero(design.any(axis=0)))
        return left, used, np.ascontiguousarray(design[:, used])

    def _split_and_multiply(self, panel: Panel, values: Array) -> tuple[list[slice], list[Array], Array]:
        tiles = panel.team.tiles((max(len(values), len(self.vectors)), values.shape[1]))
        parts = [values[:, tile] for tile in tiles]
        with np.errstate(invalid="ignore"):
            return tiles, parts, panel.team.sum(self._left_product, zip(tiles, parts, strict=True))

    def _left_product(self, piece: tuple[slice, Array]) -> Array:
        tile, values = piece
        vectors = self.vectors[:, tile]
        with np.errstate(all="ignore"):
            if self.projects:
                return np.asarray(
                    values
                    @ (vectors * (np.float64(1) if self.multiplier is None else self.multiplier[tile])).T
                )
            if self.multiplier is not None:
                scaled = new_buffer(vectors.shape, self.dtype, temporary=True)
                vectors = np.multiply(vectors, self.multiplier[tile], out=scaled)
            return values @ vectors.T

    def _right_product(
        self, sums: PanelSums, left: Array, used: Index, design: Array, piece: tuple[slice, Array]
    ) -> None:
        tile, values = piece
        with np.errstate(all="ignore"):
            sums.image[:, tile] += _long_product(left, values)
            if not self.measures:
                return
            sums.design_values[used, tile] += _long_product(design, values)
            squares, (low, high) = column_squares(values), FLOAT32_RANGE
            if not (low < squares.min() and squares.max() < high):
                beyond = ~((low < squares) & (squares < high))
                exact = values[:, beyond].astype(np.float64)
                # Only a column of zeros has no squares, so that the caller can tell an underflow.
                squares[beyond] = np.maximum(column_squares(exact), _TINY * exact.any(axis=0))
            sums.squares[tile] += squares

    def _read(self, panel: Panel) -> tuple[Array, Array]:
        """Return the rows that count, and their X in the team's buffer."""
        rows, samples = panel.rows, self.preprocessor.samples
        if self.treatment is not None:
            rows = rows[self.treatment.rows[rows]]
        if (weights := samples.weights_at(rows)) is not None:
            rows = rows[weights > 0]
        values = panel.team.buffer((len(rows), self.vectors.shape[1]), self.dtype)
        panel.for_each_block(partial(self._place, rows, values))
        return rows, values

    def _place(self, rows: Array, values: Array, block: Block) -> None:
        """Put the X of a block in its place among `values`, a few rows at a time."""
        for part in block.split_rows(SMALL):
            part = self.preprocessor.samples.drop_zero_weight(part)
            if self.treatment is not None:
                part = self.treatment.apply(part, self.preprocessor.samples)
            if not part.values.size:
                continue
            key = part.columns.start if isinstance(part.columns, slice) else part.columns[0]
            if (selected := self._selections.get(key)) is None:
                selected = self._selections[key] = self.preprocessor.select(part.columns)
            if self.measures:
                _check_mask(part, selected.columns)
            slots, features = as_slice(np.searchsorted(rows, positions(part.rows))), selected.features
            with overflow_falls_back():
                if isinstance(slots, slice) and isinstance(features, slice):
                    selected.apply(part, out=values[slots, features])
                else:
                    values[np.ix_(positions(slots), positions(features))] = selected.apply(part)


def _fall_back(*_: object) -> None:
    raise NotConverged(np.inf)


def overflow_falls_back() -> np.errstate:
    """Leave the fit to another solver at an overflow, which would be taken for an infinity in the data."""
    return np.errstate(all="ignore", over="call", call=_fall_back)


def _long_product(left: Array, values: Array) -> Array:
    """Return `left @ values`, with long float32 sums taken in runs that are added in float64."""
    if len(values) <= 2 * FLOAT32_ROWS or values.dtype != np.float32:
        return np.matmul(
            left, values, out=new_buffer((len(left), values.shape[1]), values.dtype, temporary=True)
        )
    total = np.zeros((len(left), values.shape[1]))
    for start in range(0, len(values), FLOAT32_ROWS):
        total += left[:, start : start + FLOAT32_ROWS] @ values[start : start + FLOAT32_ROWS]
    return total


def _check_mask(block: Block, unmasked: Array) -> None:
    """Raise if a masked column has a value. A gap in another shows in the products."""
    values = block.values
    masked = (values.shape[1] - len(unmasked)) * len(values)
    if not masked:
        return
    missing = np.isnan(values, out=new_buffer(values.shape, np.dtype(bool), temporary=True))
    # The NaN of an empty sample could make up the count.
    if np.count_nonzero(missing) != masked or missing[:, unmasked[:1]].any():
        missing[:, unmasked] = True
        if not missing.all():
            refuse_infinity(block)
            raise GapsFound


def _rows_with_values(values: Array, rows: Array, columns: Array) -> Array:
    """Mark the rows that are not empty. Raise for a gap or an infinity."""
    present = np.ones(len(rows), bool)
    for part in Block(values, slice(0, len(rows)), columns).split_rows(SMALL):
        missing = np.isnan(part.values)
        refuse_infinity(Block(part.values, rows[part.rows], part.columns))
        present[part.rows] = ~missing.all(axis=1)
        if (missing.any(axis=1) & present[part.rows]).any():
            raise GapsFound
    return present


def _compacted(values: Array, present: Array) -> Array:
    """Move the rows that are `present` to the top, in place."""
    for target, source in enumerate(np.flatnonzero(present)):
        values[target] = values[source]
    return values[: np.count_nonzero(present)]
