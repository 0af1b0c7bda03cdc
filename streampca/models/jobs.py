"""What `transform` and `inverse_transform` do to each block."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.block import Block, Index, positions
from streampca.errors import InputError, infinite_value
from streampca.graph.rowmap import WholeRowJob
from streampca.layout import Layout
from streampca.models.fitted import FitResult
from streampca.preprocess import Design, SampleMetadata
from streampca.preprocess.regression import subtract_row
from streampca.typing import Array

_TILE = 1 << 19


def result_dtype(dtypes: list[np.dtype[Any]]) -> np.dtype[Any]:
    """float32 in gives float32 out."""
    float32 = all(dtype.kind == "f" and dtype.itemsize <= 4 for dtype in dtypes)
    return np.dtype(np.float32 if float32 else np.float64)


def model_places(fitted: FitResult, order: Array | None) -> Array | None:
    """Each new column's place among the unmasked features, or -1. None where every place is its own."""
    columns, count = fitted.preprocessor.columns, fitted.layout.n_features
    if order is None and len(columns) == count:
        return None
    places = np.full(count, -1)
    places[columns] = np.arange(len(columns))
    return places if order is None else places[order]


def locate(places: Array | None, columns: Index) -> tuple[Index, Array | None]:
    """The model's places for the unmasked of these columns, and which those are; None for all."""
    if places is None:
        return columns, None
    used = np.flatnonzero((found := places[columns]) >= 0)
    own: Index = (kept := found[used])
    if len(kept) and (np.diff(kept) == 1).all():  # a slice spares each block a copy of the modes
        own = slice(int(kept[0]), int(kept[-1]) + 1)
    return own, None if len(used) == len(found) else used


def _overlap(vectors: Array, missing: Array) -> Array:
    """(rows, k, k): `V @ V.T` over the features that each row lacks."""
    some = missing.any(axis=0)
    vectors, lacks = vectors[:, some], missing[:, some].astype(np.float64)
    return np.stack([lacks @ (vectors * vector).T for vector in vectors], axis=1)


def _tile_rows(width: int) -> int:
    return max(_TILE // width, min(32, 16 * _TILE // width), 1)


@dataclass(eq=False)
class Projections:
    """Sums over some columns, for some rows.

    Attributes:
        absent: how many of those columns each row lacks.
        example: for each row with a gap, one feature that it lacks.
        gaps: for whole rows, where their gaps are, in the model's order.
        overlap: for parts of rows, the `_overlap` of their gaps, which adds up.
    """

    rows: Index
    values: Array
    absent: Array | None = None
    example: Array | None = None
    gaps: Array | None = None
    overlap: Array | None = None

    def merge(self, other: Projections) -> Projections:
        def joined(first: Array | None, second: Array | None, how: Any = np.add) -> Array | None:
            return second if first is None else first if second is None else how(first, second)

        return Projections(
            self.rows,
            self.values + other.values,
            joined(self.absent, other.absent),
            joined(self.example, other.example, np.maximum),
            joined(self.gaps, other.gaps),
            joined(self.overlap, other.overlap),
        )


@dataclass(frozen=True, eq=False)
class Project:
    """Scores. Mean, climatology and trend are mostly taken off afterwards, where there are only k columns.

    Attributes:
        matrix: (p, k) multipliers times eigenvectors, in the dtype of the work.
        baseline: (design width, p) what `origin` leaves to be taken off, and `offsets` its projection.
    """

    layout: Layout
    columns: Array
    places: Array | None
    origin: Array
    matrix: Array
    vectors: Array
    baseline: Array
    offsets: Array
    scale: Array | None
    design: Design
    samples: SampleMetadata
    missing: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    shifted: bool
    additive: bool = True

    @classmethod
    def of(
        cls, fitted: FitResult, order: Array | None, samples: SampleMetadata, dtype: np.dtype[Any]
    ) -> Project:
        if (job := fitted.cache.get((cls, dtype))) is None:
            job = fitted.cache[cls, dtype] = cls._build(fitted, dtype)
        if order is None and not (job.design.n_groups or job.design.degree):
            return job
        return replace(job, places=model_places(fitted, order), samples=samples)

    @classmethod
    def _build(cls, fitted: FitResult, dtype: np.dtype[Any]) -> Project:
        pre, system = fitted.preprocessor, fitted.eigensystem
        matrix = (system.vectors * pre.multiplier).T
        kept = system.values[: system.n_modes]
        # float32 sums carry the rounding of the largest mode into the smallest.
        spread_out = len(kept) > 0 and kept[0] > 1e6 * kept[kept > 0].min(initial=np.inf)
        work = np.dtype(np.float64) if spread_out else dtype
        # A mean no larger than the spread costs no digits, so the blocks need not be swept for it.
        shifted = bool(np.sum((pre.mean * pre.multiplier) ** 2) > system.total_variance)
        origin, baseline = (pre.mean * shifted).astype(work), pre.coefficients.copy()
        baseline[:1] += pre.origin - origin
        return cls(
            fitted.layout, pre.columns, model_places(fitted, None), origin,
            np.ascontiguousarray(matrix, work), system.vectors, baseline, baseline @ matrix,
            fitted.score_scale if fitted.whiten else None,
            pre.design, SampleMetadata(), fitted.missing, (system.n_modes,), dtype, shifted,
        )  # fmt: skip

    @property
    def part_bytes(self) -> int:
        """Three overlaps, as a merge holds, where samples with gaps are scored by least squares."""
        return 24 * self.shape[0] ** 2 if self.missing in ("mean", "drop_features") else 0

    def step(self, state: Projections | None, block: Block) -> Projections:
        places, used = (block.columns, None) if self.places is None else locate(self.places, block.columns)
        origin, matrix = self.origin[places], self.matrix[places]
        result = Projections(block.rows, np.empty((len(block.values), matrix.shape[1]), matrix.dtype))
        count = _tile_rows(len(origin) or 1)
        for start in range(0, len(block.values), count):
            part = slice(start, start + count)
            values = (
                block.values[part] if used is None else block.values[part].take(used, axis=1, mode="wrap")
            )
            if self.shifted:
                copied = used is not None and values.dtype == origin.dtype
                anomalies = subtract_row(values, origin, "K", out=values if copied else None)
            else:
                anomalies = values.astype(origin.dtype, copy=False)
            with np.errstate(invalid="ignore", over="ignore"):
                scores = np.matmul(anomalies, matrix, out=result.values[part])
            if not np.isfinite(scores).all():
                self.mend(result, part, anomalies if self.shifted else anomalies.copy(), positions(places))
        return result if state is None else state.merge(result)

    def mend(self, result: Projections, part: slice, anomalies: Array, places: Array) -> None:
        """Project again with each gap at its baseline, and record the gaps."""
        if (infinite := np.isinf(anomalies).any(axis=0)).any():
            raise infinite_value(self.layout.describe(int(self.columns[places[infinite.argmax()]])))
        count, modes = result.values.shape
        if result.absent is None or result.example is None:
            result.absent, result.example = np.zeros(count, int), np.zeros(count, int)
        missing = np.isnan(anomalies)
        result.absent[part] = missing.sum(axis=1)
        result.example[part] = places[missing.argmax(axis=1)] * missing.any(axis=1)
        design = self.design.columns(self.samples.take(positions(result.rows)[part]), len(missing))
        np.copyto(anomalies, design @ self.baseline[:, places], where=missing, casting="same_kind")
        result.values[part] = anomalies @ self.matrix[places]
        if not self.part_bytes:
            return
        if len(places) == len(self.columns):
            if result.gaps is None:
                result.gaps = np.zeros((count, len(places)), bool)
            result.gaps[part, places] = missing
        else:
            if result.overlap is None:
                result.overlap = np.zeros((count, modes, modes))
            result.overlap[part] = _overlap(self.vectors[:, places], missing)

    def finish(self, state: Projections) -> Array:
        scores = state.values
        if self.design.width > 1:
            scores = scores - self.design.columns(self.samples.take(state.rows), len(scores)) @ self.offsets
        elif self.design.width:
            scores = subtract_row(scores, self.offsets[0].astype(scores.dtype))
        if state.absent is not None:
            scores = self._with_gaps(scores.astype(np.float64), state)
        if self.scale is not None:
            scores = scores * self.scale
        return scores.astype(self.dtype, copy=False)

    def _with_gaps(self, scores: Array, state: Projections) -> Array:
        assert state.absent is not None and state.example is not None
        gappy = (state.absent > 0) & (state.absent < len(self.columns))
        if self.part_bytes:
            rows = np.flatnonzero(gappy)
            count = max(1, min(_tile_rows(len(self.columns)), _TILE // self.part_bytes))
            for start in range(0, len(rows), count):
                some = rows[start : start + count]
                scores[some] = self._least_squares(scores[some], state, some)
        elif gappy.any() and self.missing == "raise":
            row = int(gappy.argmax())
            raise InputError(
                f"sample {positions(state.rows)[row]} has {state.absent[row]} gap(s) (NaN), such as "
                f"{self.layout.describe(int(self.columns[state.example[row]]))}: fill them, or fit with "
                "missing='mean' to score such samples on the values that they have"
            )
        else:
            scores[gappy] = np.nan
        scores[state.absent == len(self.columns)] = np.nan
        return scores

    def _least_squares(self, scores: Array, state: Projections, rows: Array) -> Array:
        if state.overlap is None:
            assert state.gaps is not None
            overlap = _overlap(self.vectors, state.gaps[rows])
        else:
            overlap = state.overlap[rows]
        strengths, directions = np.linalg.eigh(np.eye(scores.shape[1]) - overlap)
        inverse = np.divide(1, strengths, out=np.zeros_like(strengths), where=strengths > 1e-9)
        along = np.einsum("nij,ni->nj", directions, scores) * inverse
        return np.asarray(np.einsum("nij,nj->ni", directions, along))


@dataclass(frozen=True, eq=False)
class Reconstruct(WholeRowJob):
    """One variable's values from scores: `origin + [scores, design columns] @ matrix`, NaN where masked."""

    origin: Array
    matrix: Array
    design: Design
    samples: SampleMetadata

    @classmethod
    def each(
        cls, fitted: FitResult, modes: Array, samples: SampleMetadata, dtype: np.dtype[Any]
    ) -> list[Reconstruct]:
        """One job for each variable, for scores of the given modes (from 0)."""
        pre, system = fitted.preprocessor, fitted.eigensystem
        patterns = system.vectors[modes] * pre.divisor()
        if fitted.whiten:
            patterns *= np.sqrt(system.values[modes])[:, None]
        origin, baseline = pre.mean.astype(dtype), pre.coefficients.copy()
        baseline[:1] += pre.origin - origin
        matrix, origin = (
            fitted.unmask(np.concatenate([patterns, baseline], dtype=dtype)),
            fitted.unmask(origin),
        )
        return [
            cls(grid.shape, dtype, origin[part], np.ascontiguousarray(matrix[:, part]), pre.design, samples)
            for part, grid in zip(fitted.layout.segments, fitted.layout.grids, strict=True)
        ]

    def step(self, state: None, block: Block) -> Array:
        return self.fill(block, np.empty((len(block.values), len(self.origin)), self.dtype))

    def fill(self, block: Block, out: Array) -> Array:
        design = self.design.columns(self.samples.take(block.rows), len(out))
        factors, count = (
            np.concatenate([block.values, design], axis=1, dtype=self.dtype),
            _tile_rows(out.shape[1]),
        )
        for start in range(0, len(out), count):
            part = np.matmul(factors[start : start + count], self.matrix, out=out[start : start + count])
            subtract_row(part, -self.origin, out=part)
        return out
