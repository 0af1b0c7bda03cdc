"""The anomalies of new data, in its own units: the values less the mean, climatology and trend."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from streampca.block import Block
from streampca.engine import WholeRowMap
from streampca.layout.labels import Grid
from streampca.models.result import FitResult
from streampca.models.transforms.mapper import RowMapper
from streampca.preprocess import BlockPreprocessor
from streampca.preprocess.preprocessor import sub_blocks
from streampca.typing import Array

_SUB_BLOCK_VALUES = 1 << 18  # so few stay in the cache over several sweeps
_OF_THE_VALUES = ("standard_name", "valid_range", "valid_min", "valid_max")  # and untrue of their anomalies


@dataclass(frozen=True, eq=False)
class Anomalies(WholeRowMap):
    """The row map that gives one variable's anomalies, from a preprocessor of all the cells of its grid."""

    preprocessor: BlockPreprocessor

    def step(self, state: None, block: Block) -> Array:
        return self.fill(block, np.empty((len(block.values), prod(self.shape)), self.dtype))

    def fill(self, block: Block, out: Array) -> Array:
        for part, sub_block in sub_blocks(block, max(1, _SUB_BLOCK_VALUES // block.values.shape[1])):
            with np.errstate(invalid="ignore"):
                self.preprocessor.apply(sub_block, out=out[part])
        return out


def anomalies(result: FitResult, rows: RowMapper) -> Any:
    """Return or write the anomalies of the rows. Each variable reads only the field that holds it."""
    source, layout = rows.source, result.layout
    whole = result.preprocessor.for_blocks(result.samples(source), rows.dtype, scale=False)
    assert whole.coefficients is not None
    # A baseline of NaN masks a cell, which spares each block two copies.
    shift, coefficients = result.unmask(whole.shift), result.unmask(whole.coefficients)
    columns = np.arange(layout.n_features) if rows.order is None else np.argsort(rows.order)
    edges = [0, *accumulate(prod(source.feature_sizes(field).values()) for field in source.fields)]
    arrays = []
    for grid, segment in zip(layout.grids, layout.column_slices, strict=True):
        number = int(np.searchsorted(edges, columns[segment.start], "right")) - 1
        preprocessor = replace(
            whole,
            columns=columns[segment] - edges[number],
            reorders=rows.order is not None,
            shift=shift[segment],
            coefficients=np.ascontiguousarray(coefficients[:, segment]),
        )
        row_map = Anomalies(grid.shape, rows.dtype, preprocessor)
        field = replace(source, fields=source.fields[number : number + 1])
        arrays.append(replace(rows, source=field).map(row_map, "anomalies"))
    layout = replace(layout, grids=tuple(map(_as_anomaly, layout.grids)))
    output = layout.fields_like(source, arrays, as_kind=rows.out is None)
    if rows.out is None:
        return output
    rows.write(output, replace(row_map, shape=(layout.n_features,)))  # the variables are written together
    return None


def _as_anomaly(grid: Grid) -> Grid:
    """Return the variable with attributes that are true of its anomalies."""
    attrs = {key: value for key, value in grid.attrs.items() if key not in _OF_THE_VALUES}
    if name := grid.attrs.get("long_name", grid.attrs.get("standard_name")):
        attrs["long_name"] = f"{name} anomaly"
    return replace(grid, attrs=attrs)
