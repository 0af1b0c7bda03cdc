"""A result as a table: a row for each sample, with its labels first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from dask.array.core import normalize_chunks
from numpy.typing import NDArray

from streampca.errors import InputError
from streampca.layout.labels import Label
from streampca.layout.samples import UNNAMED
from streampca.readers.conventions import holds_dates
from streampca.readers.lazy import Box
from streampca.writers.blocks import boxes, slab_shape, stream
from streampca.writers.prepare import data_variables, flat_coords

_MOST_COLUMNS = 100_000
_PIECE_CELLS = 2**20


def _row_dims(variables: Sequence[xr.Variable]) -> tuple[Any, ...]:
    """The leading dimensions that all variables share, less a last one that makes better columns."""
    shared = []
    for dims in zip(*(variable.dims for variable in variables if variable.ndim), strict=False):
        if len(set(dims)) > 1:
            break
        shared.append(dims[0])
    if shared[-1:] == ["mode"] and (len(shared) > 1 or len(variables) == 1):
        return tuple(shared[:-1])
    return tuple(shared[:1] if len(variables) == 1 and len(shared) == 2 else shared)


def _headers(name: Any, variable: xr.Variable, table: Table, alone: bool) -> list[str]:
    dims = [dim for dim in variable.dims if dim not in table.sizes]
    axes = []
    for dim in dims:
        labels = table.result.get_index(dim)
        axes.append([label if isinstance(label, str) else f"{dim}_{_joined(label)}" for label in labels])
    prefix = () if alone and dims else (str(name),)
    return ["_".join((*prefix, *parts)) for parts in product(*axes)]


def _repeated(scalar: xr.Variable, sizes: dict[Any, int]) -> xr.Variable:
    return xr.Variable(tuple(sizes), np.broadcast_to(scalar.values, tuple(sizes.values())))


def _joined(label: Any) -> str:
    return "_".join(map(str, label)) if isinstance(label, tuple) else str(label)


def _distinct(headers: Sequence[str]) -> list[str]:
    seen: dict[str, None] = {}
    repeats: dict[str, int] = {}
    for header in headers:
        name = header
        while name in seen:
            repeats[header] = repeats.get(header, 1) + 1
            name = f"{header}_{repeats[header]}"
        seen[name] = None
    return list(seen)


def _merged(lengths: Sequence[int], limit: int) -> tuple[int, ...]:
    """Join neighbouring chunks up to a limit, splitting none."""
    merged = [0]
    for length in lengths:
        if merged[-1] and length and merged[-1] + length > limit:
            merged.append(0)
        merged[-1] += length
    return tuple(merged)


class Table:
    """A result seen as rows and columns."""

    def __init__(self, result: xr.DataArray | xr.Dataset) -> None:
        self.result = result
        variables = data_variables(result)
        self.sizes = {dim: result.sizes[dim] for dim in _row_dims(list(variables.values()))}
        self.variables = [
            variable if variable.ndim else _repeated(variable, self.sizes) for variable in variables.values()
        ]
        self.width = sum(prod(variable.shape[len(self.sizes) :]) for variable in self.variables)
        if self.width > _MOST_COLUMNS:
            raise InputError(
                f"this result needs {self.width:,} columns, and a table may have {_MOST_COLUMNS:,}: "
                "write .zarr or .nc"
            )
        self.labels = self._labels()
        headers = [str(name) for name in self.labels]
        for name, variable in variables.items():
            headers += _headers(name, variable, self, alone=len(variables) == 1)
        self.headers = _distinct(headers)

    def _labels(self) -> dict[Any, xr.Variable]:
        coords = flat_coords(self.result)
        labels = {}
        for dim, size in self.sizes.items():
            if dim in coords:
                if (
                    dim != UNNAMED
                    or len(self.sizes) > 1
                    or not coords[dim].to_index().equals(pd.RangeIndex(size))
                ):
                    labels[dim] = coords[dim]
            elif len(self.sizes) > 1 and dim not in self.result.coords:
                labels[dim] = xr.Variable(dim, np.arange(size))
        for name, coord in coords.items():
            along_rows = name not in self.sizes and set(coord.dims) <= self.sizes.keys()
            if along_rows and (coord.ndim or holds_dates(coord)):
                labels[name] = coord
        return {name: label.compute() for name, label in labels.items()}

    def _row_chunks(self, lazy: Sequence[Any]) -> tuple[tuple[int, ...], ...]:
        """Runs of whole rows, cut where the lazy arrays are already cut."""
        shape = tuple(self.sizes.values())
        cells = max(_PIECE_CELLS, *(prod(map(max, array.chunks)) for array in lazy))
        slab = slab_shape(shape, cells // self.width)
        chunks = list(normalize_chunks(slab, shape))
        axis = next((axis for axis, size in enumerate(shape) if slab[axis + 1 :] == shape[axis + 1 :]), None)
        if axis is not None and max(lazy[0].chunks[axis]) <= 2 * len(lazy) * slab[axis]:
            chunks[axis] = _merged(lazy[0].chunks[axis], slab[axis])
        return tuple(chunks)

    def _slabs(self) -> Iterator[tuple[Box, list[NDArray[Any]]]]:
        rank = len(self.sizes)
        lazy = {at: each.data for at, each in enumerate(self.variables) if each.chunks and each.size}
        if not lazy:
            yield tuple(slice(0, size) for size in self.sizes.values()), [v.values for v in self.variables]
            return
        rows = self._row_chunks(list(lazy.values()))
        blocks = stream([array.rechunk(rows + (-1,) * (array.ndim - rank)) for array in lazy.values()])
        places = list(lazy)
        for _, box in boxes(rows):
            computed = {places[which]: block for which, _, block in (next(blocks) for _ in places)}
            yield box, [computed[at] if at in lazy else v.values[box] for at, v in enumerate(self.variables)]

    def _frame(self, box: Box, blocks: Sequence[NDArray[Any]], columns: Sequence[pd.Series]) -> pd.DataFrame:
        spans = dict(zip(self.sizes, box, strict=True))
        sizes = {dim: span.stop - span.start for dim, span in spans.items()}
        parts: list[Any] = []
        for label, column in zip(self.labels.values(), columns, strict=True):
            within = np.ix_(*(np.arange(spans[dim].start, spans[dim].stop) for dim in label.dims))
            places = np.ravel_multi_index(within, label.shape) if label.dims else 0
            rows = Label(tuple(map(str, label.dims)), np.asarray(places)).spread(sizes)
            parts.append(column.take(rows).reset_index(drop=True))
        for block in blocks:
            values = block.reshape(prod(sizes.values()), prod(block.shape[len(box) :]))
            parts.append(pd.DataFrame(values, copy=False))
        return pd.concat(parts, axis=1).set_axis(self.headers, axis=1)

    def frames(self, columns: Sequence[pd.Series]) -> Iterator[pd.DataFrame]:
        """The rows, a piece at a time. `columns` holds each of `labels` flattened, in the type to write."""
        for box, blocks in self._slabs():
            shape = tuple(span.stop - span.start for span in box)
            pieces = (
                normalize_chunks(slab_shape(shape, _PIECE_CELLS // max(1, self.width)), shape) if box else ()
            )
            for _, inner in boxes(pieces):
                within = tuple(
                    slice(a.start + b.start, a.start + b.stop) for a, b in zip(box, inner, strict=True)
                )
                yield self._frame(within, [np.asarray(block[inner]) for block in blocks], columns)
