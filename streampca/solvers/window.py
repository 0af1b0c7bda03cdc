"""A sliding window. It keeps its rows and fits them afresh, so no rounding builds up however long it runs."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from streampca.block import Block, positions
from streampca.errors import InputError
from streampca.graph import Executor, fold
from streampca.moments.statistics import runs
from streampca.preprocess import GapsFound, SampleMetadata, drop_missing
from streampca.preprocess.gaps import refuse_infinity
from streampca.readers import read
from streampca.solvers.batches import MaskChanged, reorder, row_strips, small_block
from streampca.solvers.costs import enough_memory
from streampca.solvers.fitting import solve
from streampca.solvers.gaps import gap_error, naming_infinities
from streampca.solvers.problem import Data, Problem, Solution
from streampca.solvers.stream import Stream
from streampca.typing import Array

_COPIES = 5  # three for the rows, those about to be dropped and their joined copy; two for the fit


@dataclass(frozen=True)
class _Collected:
    blocks: list[Block]

    def merge(self, other: _Collected) -> _Collected:
        return _Collected(self.blocks + other.blocks)


def _collect(wanted: Array, state: _Collected | None, block: Block) -> _Collected:
    return _Collected([*(state.blocks if state else ()), block.keep_rows(wanted[block.rows])])


@dataclass(eq=False)
class Window:
    """Attributes:
    length: in samples, or in the unit of the samples' times if `timed`.
    pieces: rows over all the features, with their moments. Some may have left the window already.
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
        """As `Stream.add`. Rows that are too old to enter count as taken."""
        source = data.source
        if not source.n_samples:
            return None
        moments = (
            data.samples.times if self.timed else self.offered + np.arange(source.n_samples, dtype=float)
        )
        assert moments is not None
        now = float(moments.max(initial=-np.inf if self.now is None else self.now))
        wanted = moments > now - self.length
        self._check_room(data, int(wanted.sum()), now, executor)
        block = small_block(source, executor)
        block = reorder(
            self._read(data, wanted, executor) if block is None else block.keep_rows(wanted), order
        )
        with naming_infinities(source, order):
            try:
                self._check_gaps(block, data.samples)
            except GapsFound:
                raise gap_error(data, executor) from None
        values = np.array(block.values, np.result_type(block.values, np.float32))
        self.pieces.append((values, data.samples.take(block.rows), moments[block.rows]))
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
            rows = new + sum(int((moments > now - self.length).sum()) for *_, moments in self.pieces)
        if rows * row > executor.memory:
            raise InputError(
                f"a window of {rows} samples by {source.n_features} features does not fit the budget: "
                f"set memory={enough_memory(rows * row)}, shorten `window`, or forget with `half_life`"
            )

    @staticmethod
    def _read(data: Data, wanted: Array, executor: Executor) -> Block:
        features, executor = data.source.n_features, replace(executor, lanes=1)
        tiling = row_strips(data.source, executor)
        strips = [strip for strip in tiling.strips if wanted[strip.tiles[0].rows].any()]
        found = fold(strips, tiling.graph, partial(_collect, wanted), executor, "update")
        rows = np.flatnonzero(wanted)
        values = np.empty(
            (len(rows), features), np.result_type(*(field.array.dtype for field in data.source.fields))
        )
        for block in found.blocks if found else ():
            values[np.searchsorted(rows, positions(block.rows))] = block.values
        return Block(values, rows, slice(0, features))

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
        arrays, samples, moments = zip(*self.pieces, strict=True)
        joined = np.concatenate(moments)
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
        """Unlike a stream, a window must store its rows."""
        self.flush(executor)
        return self

    def solution(self, executor: Executor) -> Solution | None:
        self.flush(executor)
        if not self.pieces or np.isnan(self.pieces[0][0]).all():
            return None
        values, samples, _ = self.pieces[0]
        data, problem = Data(read(values), samples), self.problem
        if problem.design.degree and samples.times is not None:
            # A window drifts away from any fixed origin, where powers of time would lose their digits.
            problem = replace(problem, design=replace(problem.design, origin=float(samples.times.mean())))
        executor = replace(executor, memory=executor.memory - 3 * values.nbytes, client=None)
        present = int(np.count_nonzero(~np.isnan(values).all(axis=1)))
        modes = problem.n_components if isinstance(problem.n_components, int) else 1
        if present > modes + problem.design.width + problem.ddof:
            return solve(data, problem, executor)
        # A window that is still filling offers the modes that it has.
        stream = Stream(problem)
        stream.add(data, None, executor)
        return stream.solution(executor)
