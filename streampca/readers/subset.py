"""Some of a source's samples, still unread."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from streampca.errors import InputError
from streampca.readers.lazy import Array, Span, Taken, along, as_lazy, lengths, swap
from streampca.readers.source import Field, Source, is_dask


def check_selection(source: Source, *, samples: bool = False) -> None:
    """Refuse an empty dimension of the features, or with `samples` of the samples too, and name it."""
    for field in source.fields:
        for dim, size in field.sizes.items():
            if size or (dim in source.sample_dims and not samples):
                continue
            found = "no samples (n_samples=0)" if dim in source.sample_dims else "0 feature(s)"
            causes = "a slice must run in the order of the coordinate and lie within its range"
            if dim in source.sample_dims:
                causes += ", and variables that are combined must share some of its values"
            raise InputError(f"{dim!r} of {field.name!r} is empty, which leaves {found}: {causes}")


def take_along(source: Source, dim: str, positions: Array | slice) -> Source:
    """The samples at ascending positions of a sample dimension. A slice costs no memory for each."""
    index: Any = positions
    if not isinstance(index, slice) and (not index.size or index[-1] - index[0] < index.size):
        index = slice(int(index[0]), int(index[-1]) + 1) if index.size else slice(0, 0)
    parts = source.parts
    if dim == source.sample_dims[0]:
        spans = _count_before(index, np.array([(part.start, part.stop) for part in parts], int)).tolist()
        parts = tuple(
            replace(p, start=start, stop=stop) for p, (start, stop) in zip(parts, spans, strict=True)
        )
    return replace(
        source,
        fields=tuple(_take_field(field, field.dims.index(dim), index) for field in source.fields),
        labels=None if source.labels is None else source.labels.isel({dim: index}, missing_dims="ignore"),
        parts=parts,
    )


def _count_before(index: Array | slice, ends: Array) -> Array:
    if isinstance(index, slice):
        return np.asarray(np.clip(ends, index.start, index.stop) - index.start)
    return np.searchsorted(index, ends)


def _take_field(field: Field, axis: int, index: Array | slice) -> Field:
    chunk_sizes = field.chunk_sizes[axis]
    if is_dask(field.array):
        array = field.array[along(axis, index)]
        return replace(field, array=array, chunk_sizes=array.chunks)
    if not isinstance(index, slice):
        array = Taken(as_lazy(field.array), axis, index, chunk_sizes)
    elif isinstance(field.array, np.ndarray):
        array = field.array[along(axis, index)]
    else:
        array = Span(as_lazy(field.array), axis, index)
    if chunk_sizes != 1:
        ends = _count_before(index, np.cumsum((0, *lengths(chunk_sizes, field.array.shape[axis]))))
        chunk_sizes = tuple(count for count in np.diff(ends).tolist() if count) or 1
    return replace(field, array=array, chunk_sizes=swap(field.chunk_sizes, axis, chunk_sizes))
