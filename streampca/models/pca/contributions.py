"""Contributions and squared cosines (cos2), of the features and of the samples."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from streampca.block import Block
from streampca.errors import InputError
from streampca.layout import label_samples, scores_like
from streampca.models.pca.result import PCAResult
from streampca.models.transforms.gaps import with_gap_counts
from streampca.models.transforms.mapper import RowMapper
from streampca.models.transforms.projection import Project, Projections
from streampca.models.transforms.tables import as_table
from streampca.typing import Array

CONTRIBUTIONS, COS2 = "contributions", "cos2"
_ATTRS = {
    CONTRIBUTIONS: {"long_name": "contribution to the mode's variance", "units": "percent"},
    COS2: {"long_name": "squared cosine of the angle with the mode", "units": "1"},
}


def of_features(result: PCAResult, name: str, out: object) -> xr.DataArray | xr.Dataset:
    """Return the features' contributions or cos2, shaped like the components."""
    if out is not None:
        raise InputError(f"`out` is for the samples' {name}: pass their data, or save what is returned")
    if name == CONTRIBUTIONS:
        values = 100 * result.components**2
    else:
        values = result.require_fit("the features' cos2").loading_values("correlation") ** 2
    fields = result.layout.unflatten(values, result.mode_coords, name=name)
    for field in fields.values() if isinstance(fields, xr.Dataset) else [fields]:
        field.attrs.update(_ATTRS[name])
    return fields


def of_samples(result: PCAResult, name: str, rows: RowMapper) -> Any:
    """Return or write the samples' contributions or cos2, in the form that scores have."""
    row_map, values, counts = rows.map_scores(_SquaredScores.of(result, name, rows), name, result.missing)
    is_arrow = rows.source.library != "pandas"
    if rows.out is None and not is_arrow:
        shares = scores_like(rows.source, values)
    else:
        shares = label_samples(rows.source, values, result.mode_coords, name)
    if isinstance(shares, xr.DataArray):
        shares = shares.rename(name).assign_attrs(_ATTRS[name])
    shares = with_gap_counts(shares, counts)
    if rows.out is None:
        return as_table(shares, rows.source, None, rows.executor) if is_arrow else shares
    rows.write(shares, row_map)
    return None


@dataclass(eq=False)
class _Sums:
    """The projections of some rows, and their squared lengths, over the columns seen so far."""

    projections: Projections
    squares: Array

    @property
    def gap_counts(self) -> Array:
        return self.projections.gap_counts

    def merge(self, other: _Sums) -> _Sums:
        return _Sums(self.projections.merge(other.projections), self.squares + other.squares)


@dataclass(frozen=True, eq=False)
class _SquaredScores:
    """The row map that divides squared scores by `divisors`, or else by the sample's squared length."""

    project: Project
    divisors: Array | None
    dtype: np.dtype[Any]
    additive = True

    @classmethod
    def of(cls, result: PCAResult, name: str, rows: RowMapper) -> _SquaredScores:
        if result.rotation_matrix is not None:
            result.require_principal(f"`{name}` of samples")
        divisors = None
        if name == CONTRIBUTIONS:
            system = result.require_fit("`contributions` of samples").principal.eigensystem
            divisors = system.values[: system.n_modes] * (system.n_samples - system.ddof) / 100
        # Variances are about the fitted samples' mean, which a base period's is not.
        anomalies = result.preprocessor.centred().for_blocks(result.samples(rows.source), order=rows.order)
        matrix = np.ascontiguousarray(result.eigensystem.vectors.T, np.float64)
        return cls(Project.of_anomalies(result, anomalies, matrix), divisors, rows.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.project.shape

    @property
    def part_bytes(self) -> int:
        return self.project.part_bytes + 32 * self.shape[0]  # the float64 temporaries of `finish`

    def step(self, state: _Sums | None, block: Block) -> _Sums:
        squares = np.empty(len(block.values))

        def add_squares(part: slice, anomalies: Array, matrix: Array, product: Array) -> None:
            squares[part] = np.vecdot(anomalies, anomalies)

        sums = _Sums(self.project.project(block, observe=add_squares), squares)
        return sums if state is None else state.merge(sums)

    def finish(self, state: _Sums) -> Array:
        scores, divisors = self.project.finish(state.projections), self.divisors
        if divisors is None:
            # The second term is the squared length of what least squares puts in a sample's gaps.
            divisors = (state.squares + np.vecdot(scores, scores - state.projections.values))[:, None]
        return np.asarray(scores**2 / np.where(divisors > 0, divisors, np.nan), self.dtype)
