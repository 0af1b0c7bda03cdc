"""Times that appear more than once."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np
import pandas as pd

from streampca.errors import InputError
from streampca.readers.conventions import tells_dates
from streampca.readers.lazy import SCRATCH_BYTES, Array, along
from streampca.readers.source import Source
from streampca.readers.subset import take_along
from streampca.readers.times import SampleTime


def drop_repeats(source: Source, time: SampleTime, dim: str, edges: Sequence[int], duplicates: str) -> Source:
    """Apply the `duplicates` policy. File `i` of the source supplies `edges[i]:edges[i + 1]` of `dim`."""
    assert source.labels is not None
    label, axis = time.valid, source.labels.variables.get(dim)
    if label.dtype.kind in "Mmiuf" and (label.values[1:] > label.values[:-1]).all():
        return source  # a hash table of the times would take several times their size
    codes, distinct = pd.factorize(label.values)
    codes = np.where(codes < 0, len(distinct) + np.cumsum(codes < 0) - 1, codes)  # unknown times all differ
    firsts = np.unique(codes, return_index=True)[1]
    repeats = np.flatnonzero(firsts[codes] != np.arange(len(codes)))
    if not repeats.size:
        return source
    originals = firsts[codes[repeats]]
    within_a_file = np.searchsorted(edges, repeats, "right") == np.searchsorted(edges, originals, "right")
    if within_a_file.any():
        inside = repeats[within_a_file], originals[within_a_file]
        if axis is None or not tells_dates(axis) or (axis.values[inside[0]] != axis.values[inside[1]]).any():
            return source  # observations that share a time, or a placeholder: it does not name the samples
    source = replace(source, notes={**source.notes, "repeated_times": len(repeats)})
    if duplicates == "keep":
        return source
    if duplicates == "raise" and (clash := _first_clash(source, dim, originals, repeats)):
        one, other = (source.paths[bisect_right(edges, position) - 1] for position in clash)
        where = f"twice in {one}" if one == other else f"in both {one} and {other}"
        raise InputError(
            f"{time.name} {pd.Index(label.values)[clash[0]]} is {where}, with different values: "
            "choose with duplicates='first', 'last' or 'keep'"
        )
    if duplicates == "last":
        firsts = len(codes) - 1 - np.unique(codes[::-1], return_index=True)[1]
    return take_along(source, dim, np.sort(firsts))


def _first_clash(source: Source, dim: str, originals: Array, repeats: Array) -> tuple[int, int] | None:
    """The first pair of steps whose values differ. Neighbouring steps are read together."""
    breaks = np.flatnonzero((np.diff(originals) != 1) | (np.diff(repeats) != 1)) + 1
    for field in source.fields:
        axis = field.dims.index(dim)
        step_bytes = prod(field.array.shape) // field.sizes[dim] * field.array.dtype.itemsize
        batch = max(1, 2 * SCRATCH_BYTES // max(1, step_bytes))
        for run in np.split(np.stack([originals, repeats], axis=1), breaks):
            for pairs in np.split(run, range(batch, len(run), batch)):
                ours, theirs = (field.array[along(axis, slice(i, i + len(pairs)))] for i in pairs[0].tolist())
                differs = np.nonzero((ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs)))[axis]
                if differs.size:
                    return int(pairs[differs.min(), 0]), int(pairs[differs.min(), 1])
    return None
