"""Some of a source's samples, still unread."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from streampca.errors import InputError
from streampca.readers.lazy import Array, Taken, along, as_lazy, grain_counts, swap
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


def take_along(source: Source, dim: str, positions: Array) -> Source:
    """The samples at ascending positions of a sample dimension."""
    index: Any = positions
    if np.all(np.diff(positions) == 1):
        index = slice(int(positions[0]), int(positions[-1]) + 1) if positions.size else slice(0, 0)
    parts = source.parts
    if dim == source.sample_dims[0]:
        spans = np.searchsorted(positions, [(part.start, part.stop) for part in parts]).tolist()
        parts = tuple(
            replace(p, start=start, stop=stop) for p, (start, stop) in zip(parts, spans, strict=True)
        )
    return replace(
        source,
        fields=tuple(_take_field(field, field.dims.index(dim), positions, index) for field in source.fields),
        labels=None if source.labels is None else source.labels.isel({dim: index}, missing_dims="ignore"),
        parts=parts,
    )


def _take_field(field: Field, axis: int, positions: Array, index: Any) -> Field:
    grain = field.grain[axis]
    if is_dask(field.array):
        array = field.array[along(axis, index)]
        return replace(field, array=array, grain=array.chunks)
    if isinstance(field.array, np.ndarray) and isinstance(index, slice):
        array = field.array[along(axis, index)]
    else:
        array = Taken(as_lazy(field.array), axis, positions, grain)
    grain = 1 if grain == 1 or not positions.size else grain_counts(positions, grain)
    return replace(field, array=array, grain=swap(field.grain, axis, grain))
