"""The incremental SVD: rows that stand in for all the rows, exactly until some are discarded."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from streampca.eigensystem import Array
from streampca.updaters.accumulator import (
    SINGLE_EPSILON,
    Decomposition,
    orthonormalize,
    singular_decomposition,
    symmetric_decomposition,
)
from streampca.updaters.leakage import carried, shifts

_PANEL = 1 << 19  # values scaled at a time


@dataclass(eq=False)
class LowRank:
    """Unscaled rows whose cross-product falls short of the true one by a positive semidefinite part.

    Attributes:
        parts: the rows, in any number of arrays, which are never changed in place.
        lost: an upper bound on the largest eigenvalue of the discarded part, under `multiplier`.
        lost_sum, lost_squares: the sum of its eigenvalues, and an estimate of the sum of their squares.
        rounded: whether some rows were computed in float32.
        leak: a bound on the discarded part within the directions of the first rows, where one is known.
    """

    parts: list[Array] = field(default_factory=list)
    multiplier: Array | None = None
    lost: float = 0.0
    lost_sum: float = 0.0
    lost_squares: float = 0.0
    rounded: bool = False
    leak: Array | None = None

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def add(self, rows: Array, squares: Array | None = None) -> None:
        if len(rows):
            self.parts.append(rows)
            self.rounded |= rows.dtype == np.float32

    def merge(self, other: LowRank) -> LowRank:
        merged = replace(self, parts=self.parts + other.parts, rounded=self.rounded or other.rounded)
        if other.multiplier is not None:
            merged._lose(other.multiplier, other.lost, other.lost_sum, other.lost_squares)
            merged.leak = None
        return merged

    def rescale(self, factor: float) -> None:
        if factor == 1:
            return
        self.parts = [np.multiply(part, factor, dtype=np.float64) for part in self.parts]
        self.leak = None if self.leak is None else self.leak * factor**2
        self.lost *= factor**2
        self.lost_sum *= factor**2
        self.lost_squares *= factor**4

    def select(self, columns: Array) -> LowRank:
        multiplier = None if self.multiplier is None else self.multiplier[columns]
        return replace(
            self, parts=[part[:, columns] for part in self.parts], multiplier=multiplier, leak=None
        )

    def _stretch(self, multiplier: Array) -> tuple[float, float]:
        """The greatest and the typical growth of a variance, from the stored multiplier to this one."""
        if self.multiplier is None or not (used := self.multiplier > 0).any():
            return 1.0, 1.0
        ratios = (multiplier[used] / self.multiplier[used]) ** 2
        return float(ratios.max()), float(ratios.mean())

    def _lose(self, multiplier: Array, largest: float, total: float, squares: float) -> None:
        greatest, typical = self._stretch(multiplier)
        earlier = self.lost_sum * typical
        # Parts discarded at different times overlap as random directions would.
        self.lost_squares = self.lost_squares * typical**2 + squares + 2 * earlier * total / len(multiplier)
        self.lost, self.lost_sum, self.multiplier = (
            self.lost * greatest + largest,
            earlier + total,
            multiplier,
        )

    def _panels(self, dtype: type[np.floating]) -> Iterator[tuple[slice, Array]]:
        """Runs of columns, in one buffer that stays in the cache."""
        count, size = len(self), self.parts[0].shape[1]
        step = max(256, _PANEL // count)
        buffer = np.empty(count * min(step, size), dtype)
        for start in range(0, size, step):
            columns = slice(start, min(start + step, size))
            panel = buffer[: count * (columns.stop - start)].reshape(count, -1)
            yield columns, np.concatenate([part[:, columns] for part in self.parts], out=panel)

    def _gram(self, multiplier: Array, dtype: type[np.floating] = np.float64) -> Decomposition:
        gram, scaled = np.zeros((len(self), len(self))), (multiplier != 1).any()
        for columns, panel in self._panels(dtype):
            if scaled:
                panel *= multiplier[columns].astype(dtype)
            gram += panel @ panel.T
        return symmetric_decomposition(gram)

    def _mix(self, mixing: Array, dtype: type[np.floating] = np.float64) -> Array:
        rows, mixing = np.empty((len(mixing), self.parts[0].shape[1]), dtype), mixing.astype(dtype)
        for columns, panel in self._panels(dtype):
            np.matmul(mixing, panel, out=rows[:, columns])
        return rows

    def note_orthogonal(self, largest: float) -> None:
        """The rows are leading principal directions, of which the first has the variance `largest`."""
        self.leak = 32 * SINGLE_EPSILON * largest * np.eye(len(self))

    def _leak_in(self, gram: Decomposition, multiplier: Array) -> Array:
        """The leak in the principal directions of all the rows."""
        size = len(gram.values)
        if self.leak is None or not self.lost or not np.array_equal(multiplier, self.multiplier):  # type: ignore[arg-type]
            return self.lost * self._stretch(multiplier)[0] * np.eye(size)
        return carried(self.leak, self.lost, gram.values, gram.vectors(size))

    def truncate(self, rank: int, multiplier: Array, *, single: bool = False) -> None:
        """Keep the `rank` directions of most variance under `multiplier`. `single` works in float32."""
        dtype = np.float32 if single else np.float64
        gram = self._gram(multiplier, dtype)
        rest = gram.values[rank:]
        slack = float(gram.errors(rest[:0])[0] + single * 8 * SINGLE_EPSILON * gram.values[0])
        self.leak = self._leak_in(gram, multiplier)[:rank, :rank] + 2 * slack * np.eye(rank)
        self.parts, self.rounded = [self._mix(gram.vectors(rank), dtype)], self.rounded or single
        self._lose(multiplier, float(rest[0]) + slack, float(rest.sum()), float(rest @ rest))

    def decompose(self, multiplier: Array, precise: bool = False) -> Decomposition:
        if precise:
            result = singular_decomposition(np.concatenate(self.parts) * multiplier)
        else:
            gram = self._gram(multiplier)

            def vectors(count: int) -> Array:
                rows = self._mix(gram.vectors(count))
                rows *= multiplier
                return orthonormalize(rows)

            result = gram._replace(vectors=vectors)
        greatest, typical = self._stretch(multiplier)
        lost = self.lost * greatest
        rounding = self.rounded * 2 * SINGLE_EPSILON * np.sqrt(result.values[0] * result.values)
        leaks = None if precise or not lost else np.minimum(self._leak_in(gram, multiplier).diagonal(), lost)

        def errors(vectors: Array) -> Array:
            raised = lost if leaks is None else shifts(result.values, leaks, lost, len(vectors))
            return np.asarray(result.errors(vectors) + raised + rounding)

        return result._replace(errors=errors, tail_squares=self.lost_squares * typical**2 if lost else None)
