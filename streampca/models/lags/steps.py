"""The rule of `lags` for a `Series`: samples of one member follow each other if about one step apart."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from dask.utils import format_bytes

from streampca.engine import enough_memory
from streampca.errors import InputError
from streampca.layout import sample_times
from streampca.layout.labels import Coordinate, sample_sizes
from streampca.layout.timeline import Series
from streampca.layout.times import time_of
from streampca.manifest.keys import hash_labels, is_member
from streampca.readers import Source
from streampca.solvers.state import SMALL_BATCH
from streampca.typing import Array

SLACK = 1 / 4  # of a step, which allows for unequal months and for a logger's jitter
_BYTES_PER_SAMPLE = 64


def follows(counts: Array) -> Array:
    """Mark the samples that `count_steps` finds one step after the one before. A longer one is a hole."""
    if (least := counts.min(initial=np.inf)) <= 0:
        raise InputError(
            "`lags` needs times in ascending order, and these repeat or go back: sort the data by time, "
            "and give ensemble members a dimension of their own"
        )
    if least <= 1 - SLACK:
        raise InputError(
            f"`lags` counts even steps, but some samples are only {least:.2g} of the "
            "model's step apart: resample the data to one step, or use `average`"
        )
    return counts < 1 + SLACK


def unbroken(linked: Array, span: int) -> Array:
    """Mark along the last axis the samples that end a run of `span` links."""
    if not span:
        return np.ones(linked.shape, bool)
    breaks, found = np.cumsum(~linked, axis=-1), np.zeros(linked.shape, bool)
    found[..., span:] = breaks[..., span:] == breaks[..., :-span]
    return found


def _members(source: Source, dim: str | None, sample_dims: Collection[str]) -> Array:
    """Hash each sample's member, and its place along the other sample dimensions, which may be scalars."""
    sizes = sample_sizes(source)
    labels = {name: Coordinate((name,), np.arange(size)) for name, size in sizes.items() if name != dim}
    named = {*sizes, *(sample_dims if len(sample_dims) > 1 else ())}
    time = dim or (None if (found := time_of(source)) is None else found.name)
    for name, label in () if source.labels is None else source.labels.variables.items():
        if name != time and sizes.keys() >= set(label.dims) and (name in named or is_member(name, label)):
            labels[str(name)] = Coordinate.of(label)
    return hash_labels(labels, sizes)


def _check_row_numbers(source: Source, dim: str | None, members: Array) -> None:
    """Refuse a table with no times whose index shows that rows were dropped, shuffled or stacked."""
    label = None if source.labels is None else source.labels.variables.get(dim)
    if label is not None and label.dtype.kind in "iu":
        steps = np.diff(label.values.astype(np.int64))[members[1:] == members[:-1]]
        if steps.size and not 0 < steps.min() == steps.max():
            raise InputError(
                "`lags` cannot tell which rows follow each other, as their index skips or goes back: name it "
                "'time' if it counts the steps; or if each row follows the one before, reset it"
            )


@dataclass(frozen=True, eq=False)
class LagSeries(Series):
    """Series whose times and members can be compared between batches.

    Attributes
    ----------
    calendar : str or None
        Of the times; "" for plain numbers, and None where they are the samples' positions.
    """

    calendar: str | None = None

    @classmethod
    def read(cls, source: Source, sample_dims: Collection[str], memory: int, first: int = 0) -> LagSeries:
        """Read the labels. `sample_dims` are the model's. Samples with no times count from `first`."""
        if (needed := _BYTES_PER_SAMPLE * source.n_samples) > max(memory, SMALL_BATCH):
            raise InputError(
                f"`lags` takes {format_bytes(needed)} to order {source.n_samples:,} samples: set "
                f"memory={enough_memory(needed)}, or give them in parts"
            )
        dims, shape = source.sample_dims, source.sample_shape
        time, found = time_of(source), sample_times(source, months_as_dates=True)
        along = list(dims)
        if time is not None:
            along = [dim for dim in dims if dim in time.valid.dims]
            along = [dim for dim in along if shape[dims.index(dim)] > 1] or along[:1]
        if len(along) > 1:
            raise InputError(
                f"`lags` needs a time coordinate along just one of {tuple(along)}: add one, or select from "
                "the others"
            )
        dim, axis = (along[0], dims.index(along[0])) if along else (None, len(shape))
        times = first + np.arange(source.n_samples, dtype=float) if found is None else found.values
        members = np.broadcast_to(_members(source, dim, sample_dims), shape).ravel()
        if found is None and along:
            _check_row_numbers(source, dim, members)
        calendar = None if found is None else found.calendar
        return cls(sample_sizes(source), axis, times, members, calendar=calendar)

    def windows(self, span: int, step: float, present: Array | None = None) -> tuple[Array, float]:
        """Mark the samples that have the `span` steps before them, all `present`. Return the step too."""
        counts, step = self.steps(1.0 if self.calendar is None else step)
        linked = follows(counts)
        if present is not None:
            held = self.by_time(present)
            linked[..., 1:] &= held[..., 1:] & held[..., :-1]
        return self.by_sample(unbroken(linked, span)), step
