"""A sliding window. It keeps its rows and fits them afresh, so no rounding builds up however long it runs."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from streampca.block import Block, positions
from streampca.engine import Executor, Footprint, Reduction, enough_memory
from streampca.errors import InputError
from streampca.layout import Times
from streampca.moments.statistics import runs
from streampca.preprocess import SampleMetadata, drop_missing
from streampca.preprocess.missing import refuse_infinity
from streampca.readers import read
from streampca.readers.times import in_blocks
from streampca.solvers.fit import solve
from streampca.solvers.gaps import explaining_faults
from streampca.solvers.problem import Data, Problem, Solution
from streampca.solvers.state import SMALL_BATCH, in_model_order
from streampca.solvers.stream import MaskChanged, Stream
from streampca.typing import Array

_COPIES = 5  # three for the rows, those about to be dropped and their joined copy; two for the fit


def _collect(wanted: Array, blocks: list[Block], block: Block) -> list[Block]:
    blocks.append(block.keep_rows(wanted[block.rows]))
    return blocks


def _read_rows(data: Data, wanted: Array, executor: Executor) -> Block:
    """Read the rows that are marked into one block."""
    source, rows = data.source, np.flatnonzero(wanted)
    if (block := executor.small_block(source, SMALL_BATCH)) is not None:
        return block.keep_rows(wanted)
    footprint = Footprint(per_value=0, reserve=3 / 4, rechunk=["reread"])
    collecting = Reduction("update", partial(_collect, wanted), operator.add, list, footprint)
    blocks = executor.reduce(collecting, source, wanted) or []
    values = np.empty((len(rows), source.n_features), np.result_type(*(f.array.dtype for f in source.fields)))
    for block in blocks:
        values[np.searchsorted(rows, positions(block.rows))] = block.values
    return Block(values, rows, slice(0, source.n_features))


@dataclass(eq=False)
class Window:
    """The state of a model of the latest samples. It has the methods of a `Stream` that do not merge.

    Attributes
    ----------
    problem : Problem
        The options.
    length : float
        In samples, or in the unit of the samples' times if `timed`.
    timed : bool
        Whether samples leave by their times, and not by their order.
    offered : int
        The samples that have been given, empty ones included.
    now : float or None
        The time or position at which the window ends.
    columns : ndarray or None
        The unmasked features, unless a gap policy decides them afresh for each fit.
    pieces : list of tuple
        Rows over all the features, their metadata, and their times or positions. Some may have left already.
    held, held_after_trim : int
        The rows in `pieces`, now and after the last `flush`.
    """

    problem: Problem
    length: float
    timed: bool
    offered: int = 0
    now: float | None = None
    columns: Array | None = None
    pieces: list[tuple[Array, SampleMetadata, Array]] = field(default_factory=list)
    held: int = 0
    held_after_trim: int = 0

    def add(self, data: Data, order: Array | None, executor: Executor) -> list[Array] | None:
        """Add a batch, as `Stream.add` does. Rows that are too old to enter count as taken."""
        source = data.source
        if not source.n_samples:
            return None
        times = data.samples.times if self.timed else Times(self.offered, (source.n_samples,))
        assert times is not None
        latest = times.extremes[1] if isinstance(times, Times) else float(times.max())
        now = latest if self.now is None else max(latest, self.now)
        wanted = in_blocks(lambda block: np.asarray(block) > now - self.length, times)
        self._check_room(data, int(wanted.sum()), now, executor)
        np.asarray(self.problem.scaling.weights)  # built now, before the caller can change their source
        block = in_model_order(_read_rows(data, wanted, executor), order)
        with explaining_faults(data, executor, order):
            self._check_gaps(block, data.samples)
        self.problem = self.problem.holding(data.samples)
        values = np.array(block.values, np.result_type(block.values, np.float32))
        self.pieces.append((values, data.samples.take(block.rows), times[block.rows]))
        self.offered, self.now, self.held = self.offered + source.n_samples, now, self.held + len(values)
        if self.held > 1.25 * self.held_after_trim + 16:
            self.flush(executor)
        if not np.isnan(values[:, -1]).any() or not (empty := np.isnan(values).all(axis=1)).any():
            return None
        taken = np.delete(np.arange(source.n_samples), positions(block.rows)[empty])
        return [runs(taken)] if len(taken) else []

    def _check_room(self, data: Data, new: int, now: float, executor: Executor) -> None:
        source = data.source
        row = _COPIES * (source.n_features * max(4, source.fields[0].array.dtype.itemsize) + 32)
        rows = self.held + new if self.timed else int(self.length)
        if self.timed and rows * row > executor.memory:
            rows = new + sum(int((times > now - self.length).sum()) for *_, times in self.pieces)
        if rows * row > executor.memory:
            raise InputError(
                f"a window of {rows} samples by {source.n_features} features does not fit the budget: "
                f"set memory={enough_memory(rows * row)}, shorten `window`, or forget with `half_life`"
            )

    def _check_gaps(self, block: Block, samples: SampleMetadata) -> None:
        if self.problem.missing != "raise":
            refuse_infinity(block)
            return
        block = drop_missing(block, samples)
        if block.values.size:
            columns = positions(block.columns)
            MaskChanged.check(self.columns, columns)
            self.columns = columns

    def flush(self, executor: Executor) -> None:
        """Drop the rows that have left, and join the rest."""
        if not self.pieces or self.now is None:
            return
        arrays, samples, times = zip(*self.pieces, strict=True)
        joined = np.concatenate(times)
        inside = joined > self.now - self.length
        ends = np.cumsum([len(array) for array in arrays])
        kept = [
            array if keep.all() else array[keep]
            for array, keep in zip(arrays, np.split(inside, ends[:-1]), strict=True)
        ]
        described = SampleMetadata.join(samples, [len(array) for array in arrays]).take(inside)
        self.pieces = [(kept[0] if len(kept) == 1 else np.concatenate(kept), described, joined[inside])]
        self.held = self.held_after_trim = int(inside.sum())

    def for_saving(self, executor: Executor) -> Window:
        """Return the window to store, which unlike a stream holds its samples."""
        self.flush(executor)
        return self

    def solution(self, executor: Executor) -> Solution | None:
        """Fit the rows in the window. Return None if none has values."""
        self.flush(executor)
        if not self.pieces or np.isnan(self.pieces[0][0]).all():
            return None
        values, samples, _ = self.pieces[0]
        data, problem = Data(read(values), samples), self.problem
        if problem.design.degree and samples.times is not None:
            # A window drifts away from any fixed origin, where powers of time would lose their digits.
            problem = replace(problem, design=replace(problem.design, origin=float(samples.times.mean())))
        executor = replace(executor.local(), memory=executor.memory - 3 * values.nbytes)
        present = int(np.count_nonzero(~np.isnan(values).all(axis=1)))
        modes = problem.n_components if isinstance(problem.n_components, int) else 1
        if present > modes + problem.design.width + problem.ddof:
            return solve(data, problem, executor)
        # A window that is still filling offers the modes that it has.
        stream = Stream(problem)
        stream.add(data, None, executor)
        return stream.solution(executor)
