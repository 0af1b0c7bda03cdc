"""The one pass over a field that regresses each of its features."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from typing import cast

import numpy as np

from streampca.block import Block, Index, positions
from streampca.engine import BlockPlan, Executor, Footprint, Partition, Reduction, enough_memory
from streampca.engine.partition import RegionRead, smallest_block
from streampca.errors import InputError, infinite_value
from streampca.preprocess.regression import check_range
from streampca.readers import Source
from streampca.readers.lazy import new_buffer
from streampca.stats.regression import FINISHING_BYTES, Maps, Predictors, RegressionSums
from streampca.typing import Array

_SUB_BLOCK = 1 << 19
_MOST_SMALL_BLOCKS = 100
_BYTES_PER_VALUE = 36  # as differences, the rows that they are taken from, and the marks of their gaps


@dataclass(eq=False)
class _Tiles:
    """The state of the pass. A tile is the features that blocks share, and is known by the first of them.

    Attributes
    ----------
    open : dict
        The columns of each tile that more samples may come for, and its sums for each `Predictors`.
    finished : list
        The columns of each of the others, and its maps for each `Predictors`.
    """

    open: dict[int, tuple[Index, list[RegressionSums]]] = field(default_factory=dict)
    finished: list[tuple[Index, list[Array]]] = field(default_factory=list)


class _InfiniteValue(InputError):
    """Carries the column of an infinite value to the process that has its labels."""


@dataclass(frozen=True, eq=False)
class GivenMeans:
    """A given climatology: the (n_groups, n_features) `means`, and each sample's group."""

    means: Array
    groups: Array

    def anomalies(self, block: Block) -> Array:
        means = self.means[np.ix_(self.groups[block.rows], positions(block.columns))]
        if (~np.isfinite(means) & ~np.isnan(block.values)).any():
            raise InputError("the given `climatology` is NaN or infinite where the data has values: fill it")
        return np.asarray(np.subtract(block.values, means, out=means))


def _finished(predictors: Sequence[Predictors], sums: Sequence[RegressionSums]) -> list[Array]:
    return [part.maps(own) for part, own in zip(sums, predictors, strict=True)]


def _update(
    predictors: Sequence[Predictors], given: GivenMeans | None, sub_block: int, tiles: _Tiles, block: Block
) -> _Tiles:
    if not block.values.size:
        return tiles
    first = int(block.columns.start if isinstance(block.columns, slice) else block.columns[0])
    if first not in tiles.open:
        tiles.open[first] = (
            block.columns,
            [RegressionSums.empty(p, block.values.shape[1]) for p in predictors],
        )
    for sums, own in zip(tiles.open[first][1], predictors, strict=True):
        # Few features take less room than their samples' regressors.
        rows = sub_block * _BYTES_PER_VALUE // (block.values.shape[1] * _BYTES_PER_VALUE + own.sample_bytes)
        with np.errstate(invalid="ignore", over="ignore"):
            for part in block.split_rows(max(rows, 1) * block.values.shape[1]):
                values = part.values if given is None else given.anomalies(part)
                sums.add(values, part.rows, own, new_buffer(values.shape, np.dtype(float), temporary=True))
        infinite = np.isinf(sums.origin) | ~np.isfinite(sums.levels.squares)
        if infinite.any() and np.isinf(block.values[:, infinite.argmax()]).any():
            raise _InfiniteValue(int(positions(block.columns)[infinite.argmax()]))
        check_range(sums.levels.squares, 1, sums.levels.sums.any)
    if len(block.values) == len(predictors[0].place):
        columns, complete = tiles.open.pop(first)
        tiles.finished.append((columns, _finished(predictors, complete)))
    return tiles


def _combine(predictors: Sequence[Predictors], first: _Tiles, second: _Tiles) -> _Tiles:
    tiles = _Tiles(first.open | second.open, first.finished + second.finished)
    for key in first.open.keys() & second.open.keys():
        (columns, ours), (_, theirs) = first.open[key], second.open[key]
        tiles.open[key] = columns, list(map(RegressionSums.merge, ours, theirs, predictors))
    return tiles


def _plan(
    source: Source, dim: str, predictors: Sequence[Predictors], given: GivenMeans | None, executor: Executor
) -> BlockPlan:
    """Plan to sum the blocks as they are stored or, if all those sums do not fit, to take whole series."""
    sums, count = sum(own.feature_bytes for own in predictors), source.n_features
    maps = 8 * len(Maps._fields) * count * sum(len(own.std) for own in predictors)
    members = prod(n for name, n in zip(source.sample_dims, source.sample_shape, strict=True) if name != dim)
    means = 0 if given is None else given.means.nbytes
    regressors = means + sum(own.nbytes for own in predictors)
    common = Footprint(
        sub_block=_SUB_BLOCK,
        per_value=_BYTES_PER_VALUE + 12 * bool(given),
        per_thread=min(FINISHING_BYTES, 8 * sums * count),
        shared=means + _sample_bytes(source.n_samples, sum(own.levels.width for own in predictors)),
        final=2.5 * maps,
    )
    stored = common._replace(
        axis=None,
        # No less than a row of a chunk is worked on at once.
        per_thread=max(
            common.per_thread, _BYTES_PER_VALUE * smallest_block(source, "columns") / source.n_samples
        ),
        state=sums * count + regressors * executor.scheduler.remote,
        # The first and last sample of each member of a block wait for their neighbours.
        per_block_value=4 * source.item_size * (members > 1),
        final=sums * count + common.per_thread + common.final,
    )
    whole = common._replace(
        axis="columns",
        per_block_value=2 * sums / source.n_samples,
        shared=common.shared + maps,
        collected=2 * maps,
    )

    def within(memory: int) -> BlockPlan | None:
        plans = (replace(executor, memory=memory).plan(source, footprint) for footprint in (stored, whole))
        # A copy that is cut into small blocks has so many pieces that it is slow, and their list is large.
        least = min(_SUB_BLOCK, source.n_samples * count // _MOST_SMALL_BLOCKS)
        return next((p for p in plans if p.memory <= memory and (not p.copies or p.sub_block >= least)), None)

    needed = executor.memory
    while (plan := within(needed)) is None:
        needed += needed // 4 + 1
    if needed > executor.memory:
        raise _too_large(needed, "select a smaller region")
    return plan


def _too_large(needed: float, remedy: str) -> InputError:
    return InputError(f"these maps do not fit the budget: give memory={enough_memory(needed)}, or {remedy}")


def _sample_bytes(n_samples: int, n_columns: int) -> int:
    """What it takes to match samples and to prepare their regressors, and what is kept of that."""
    return n_samples * (192 + 80 * n_columns)


def check_samples_fit(n_samples: int, n_columns: int, executor: Executor) -> None:
    """Refuse a record whose indices, harmonics and trend alone are beyond the budget."""
    if (needed := _sample_bytes(n_samples, n_columns)) > executor.resources.own_memory:
        raise _too_large(2 * needed, "take fewer samples or indices")


def _in_series(partition: Partition, dim: str) -> Partition:
    """Order regions so that those which follow each other along `dim` are neighbours."""

    def place(read: RegionRead) -> tuple[int, ...]:
        starts = {name: extent.start for name, extent in read.extent.items()}
        along = starts.pop(dim)
        return read.first_column, *starts.values(), along

    return partition.select(sorted(cast(list[RegionRead], partition.reads), key=place))


def regression_maps(
    source: Source,
    dim: str,
    predictors: Sequence[Predictors],
    modes: Sequence[Array],
    given: GivenMeans | None,
    executor: Executor,
    describe: Callable[[int], str],
) -> Maps:
    """Read the field, whose series run along `dim`. `modes` has the results' rows for each `Predictors`."""
    plan, used = (
        _plan(source, dim, predictors, given, executor),
        np.any([p.place >= 0 for p in predictors], axis=0),
    )
    update, combine = partial(_update, predictors, given, plan.sub_block), partial(_combine, predictors)
    reduction = Reduction("regress", update, combine, _Tiles, consecutive=True)
    try:
        with executor.partition(source, plan, used) as partition:
            ordered = partition if plan.axis else _in_series(partition, dim)
            tiles = executor.following(plan).reduce(reduction, ordered)
    except _InfiniteValue as error:
        raise infinite_value(describe(error.args[0])) from None
    assert tiles is not None
    maps = np.full((len(Maps._fields), sum(map(len, modes)), source.n_features), np.nan)
    while tiles.open or tiles.finished:
        if not tiles.finished:
            columns, sums = tiles.open.popitem()[1]
            tiles.finished.append((columns, _finished(predictors, sums)))
        columns, parts = tiles.finished.pop()
        for rows, part in zip(modes, parts, strict=True):
            maps[:, rows[:, None], positions(columns)] = part
    return Maps(*maps)
