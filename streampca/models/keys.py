"""A number for each sample that is the same whenever, and from wherever, the sample is read."""

from __future__ import annotations

import base64
import hashlib
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
import pandas as pd

from streampca.eigensystem import Array
from streampca.errors import InputError
from streampca.layout.labels import Label
from streampca.layout.samples import sample_sizes
from streampca.layout.times import find_time, sample_stamps
from streampca.readers import Source
from streampca.readers.conventions import is_time, tells_dates

_MEMBER_NAMES = {"member", "member_id", "realization", "number", "ensemble", "ens", "run", "variant_label"}
_TICKS = 1e6  # in a second, or in a unit of plain time
_EPOCH, _SECOND = np.datetime64(0, "s"), np.timedelta64(1, "s")


def tag(text: str) -> int:
    """Where the keys of one series start. Series lie so far apart that their keys do not meet."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little", signed=True) >> 3


TURN = tag("turn")  # from a key to that of the next sample with the same time


@dataclass(frozen=True)
class Keys:
    """A set of keys as text: the steps between them, run-length coded, so a regular axis takes bytes."""

    text: str = ""
    count: int = 0

    @classmethod
    def _of_runs(cls, steps: Array, repeats: Array) -> Keys:
        starts = np.flatnonzero(np.append(True, steps[1:] != steps[:-1]))
        runs = np.concatenate([steps[starts], np.add.reduceat(repeats, starts)]).astype("<i8")
        return cls(base64.b64encode(zlib.compress(runs.tobytes(), 1)).decode(), int(repeats.sum()))

    @classmethod
    def of(cls, keys: Array) -> Keys:
        return cls().with_keys(keys)

    @classmethod
    def span(cls, first: int, count: int) -> Keys:
        return cls._of_runs(np.array([first, 1]), np.array([1, count - 1])) if count else cls()

    def _runs(self) -> Array:
        return np.frombuffer(
            zlib.decompress(base64.b64decode(self.text)) if self.text else b"", "<i8"
        ).reshape(2, -1)

    def array(self) -> Array:
        return np.cumsum(np.repeat(*self._runs()))

    def with_keys(self, keys: Array) -> Keys:
        if not len(keys):
            return self
        steps, repeats = self._runs()
        last = steps @ repeats
        if not (keys[1:] > keys[:-1]).all() or (self.count and keys[0] <= last):
            keys = np.sort(np.concatenate([self.array(), keys]), kind="stable")
            return Keys.of(keys[np.append(True, keys[1:] != keys[:-1])])
        new = np.diff(keys, prepend=last)
        return self._of_runs(np.concatenate([steps, new]), np.concatenate([repeats, np.ones_like(new)]))

    @classmethod
    def union(cls, sets: Iterable[Keys]) -> Keys:
        return cls.of(np.concatenate([np.empty(0, np.int64), *(keys.array() for keys in sets)]))

    def holds(self, keys: Array) -> Array:
        own = self.array()
        return (
            np.asarray(own[np.searchsorted(own[:-1], keys)] == keys)
            if self.count
            else np.zeros(len(keys), bool)
        )


@dataclass(frozen=True, eq=False)
class Dated:
    """The keys of samples that have times.

    Attributes:
        axis: the sample dimension along which time runs.
        table: whether the samples are the rows of a table, of which any number may share a time.
        naming: whether a time is meant to name one sample, as a count or a table's column is not.
    """

    keys: Array
    calendar: str
    axis: int
    table: bool
    naming: bool


def _ticks(times: Array) -> Array:
    return np.asarray(np.fmod(np.rint(times * _TICKS), 2.0**62), np.int64)


def date_keys(dates: Array) -> Array | None:
    """None unless these are NumPy dates that ascend."""
    if dates.dtype.kind != "M" or dates.ndim != 1:
        return None
    seconds = (dates - _EPOCH) / _SECOND
    ascending = seconds[0] == seconds[0] if len(seconds) == 1 else (seconds[1:] > seconds[:-1]).all()
    return _ticks(seconds) if ascending else None


def _series(source: Source, timed: set[str]) -> Array | int:
    """What tells apart samples of one time: the member, and the place on the other sample dimensions."""
    assert source.labels is not None
    sizes, variables, total = sample_sizes(source), source.labels.variables, 0
    labels = {
        str(name): Label.of(variable)
        for name, variable in variables.items()
        if name not in timed
        and sizes.keys() >= set(variable.dims)
        and (
            (name in sizes and len(sizes) > 1)
            or name in _MEMBER_NAMES
            or variable.attrs.get("standard_name") == "realization"
        )
    }
    spanned = {dim for name in (*labels, *timed) for dim in variables[name].dims}
    labels |= {dim: Label((dim,), np.arange(size)) for dim, size in sizes.items() if dim not in spanned}
    for name, label in labels.items():
        codes, distinct = pd.factorize(label.values.ravel(), use_na_sentinel=False)
        tags = np.array([tag(f"{name}={value}") for value in pd.Index(distinct, tupleize_cols=False)])
        total = total + Label(label.dims, tags[codes].reshape(label.values.shape)).spread(sizes)
    return total


def dated(source: Source) -> Dated | None:
    """None where the samples have no usable times."""
    if source.labels is None or not source.n_samples:
        return None
    dims = set(source.sample_dims)
    timed = {
        str(name)
        for name, variable in source.labels.variables.items()
        if dims.issuperset(variable.dims)
        and (variable.dims or source.n_samples == 1)
        and is_time(name, variable)
    }
    try:
        times = sample_stamps(source) if timed else None
    except InputError:
        return None
    if times is None:
        return None
    ticks = _ticks(times.values)
    axis, shape = 0, source.sample_shape
    if len(shape) > 1:
        grid = ticks.reshape(shape)
        axis = next((axis for axis in range(len(shape)) if np.diff(grid, axis=axis).any()), 0)
    table = source.kind in ("path", "dataframe") and source.fields[0].dims[1:] == ("feature",)
    names, time = timed & dims if table else timed, find_time(source)
    naming = any(tells_dates(source.labels.variables[name]) for name in names)
    naming |= time is not None and time.converted and time.name in names
    return Dated(ticks + _series(source, timed), times.calendar, axis, table, naming)


def numbered(keys: Array, later: Array | None = None) -> Array:
    """Keys that repeat are told apart by their turn, in which those marked `later` come last."""
    if (keys[1:] > keys[:-1]).all():
        return keys
    order = np.argsort(keys, kind="stable") if later is None else np.lexsort((later, keys))
    ranked, turns = keys[order], np.empty_like(keys)
    turns[order] = np.arange(len(keys)) - np.searchsorted(ranked, ranked)
    return np.asarray(keys + turns * TURN)


def part_rows(source: Source) -> Sequence[slice]:
    """The samples that each part supplies."""
    inner = prod(source.sample_shape[1:])
    return [slice(part.start * inner, part.stop * inner) for part in source.parts]
