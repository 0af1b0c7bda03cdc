"""The two things that a pass can do to blocks: reduce them to one state, or map each row to a result."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from streampca.block import Block
from streampca.engine.memory import Footprint
from streampca.engine.panels import Panel
from streampca.typing import Array

State = TypeVar("State")


def merge_states(first: Any, second: Any) -> Any:
    """Combine two states by their own `merge` method."""
    return first.merge(second)


@dataclass(frozen=True, eq=False)
class Reduction(Generic[State]):
    """How to fold blocks into a state, and how to join the states of different blocks.

    A task may run twice, and in another process. So the functions must be picklable, and must change nothing
    but the state that they are given.

    Attributes
    ----------
    name : str
        Names the progress bar and the Dask tasks.
    update : callable
        `update(state, block)` returns the state with the block added, and may change it in place.
        Over a partition of panels, it is given each `Panel` instead.
    combine : callable
        `combine(first, second)` returns the state of both, and changes neither. The default calls their
        method `merge`.
    init : callable, optional
        Makes an empty state. Without it the state is None until `update` makes one, which suits a state whose
        shape depends on the mask of the first block.
    footprint : Footprint
        The memory that it needs, from which the blocks are sized.
    consecutive : bool
        Whether each task takes a run of neighbouring blocks, and not every so many. Only neighbouring runs
        are combined, so a state may hold what it needs of its first and last blocks.
    """

    name: str
    update: Callable[[Any, Any], State | None]
    combine: Callable[[State, State], State] = merge_states
    init: Callable[[], State] | None = None
    footprint: Footprint = Footprint()  # noqa: RUF009  # it is immutable
    consecutive: bool = False

    def start(self) -> State | None:
        """Return the state before any block."""
        return None if self.init is None else self.init()

    def join(self, first: State | None, second: State | None) -> State | None:
        """Combine two states, of which either may be None."""
        if first is None or second is None:
            return second if first is None else first
        return self.combine(first, second)


def _update_both(
    reduction: Reduction[Any], add: Callable[..., Array], pair: tuple[Any, Array] | None, block: Block | Panel
) -> tuple[Any, Any]:
    state, total = pair or (reduction.start(), None)
    if not isinstance(block, Panel):
        total = add(total, block)
        return reduction.update(state, block), total
    block.observe = partial(add, None)
    state = reduction.update(state, block)
    return state, sum(block.observed, 0 if total is None else total)


def _combine_both(reduction: Reduction[Any], first: tuple[Any, Array], second: tuple[Any, Array]) -> Any:
    return reduction.join(first[0], second[0]), first[1] + second[1]


@dataclass(eq=False)
class FusedSum:
    """A sum over every value that is taken during another reduction's pass, and so costs no read.

    Attributes
    ----------
    add : callable
        `add(kept, total, block)` returns the new total, which starts as None.
    total : ndarray or None
        The sum so far.
    kept : ndarray of bool or None
        The rows that a gap policy leaves in the pass. None stands for all.
    complete : bool
        Whether a pass has read everything, so that no later one need add to `total`.
    """

    add: Callable[[Array | None, Array | None, Block], Array]
    total: Array | None = None
    kept: Array | None = None
    complete: bool = False

    def fused_with(self, reduction: Reduction[Any]) -> Reduction[tuple[Any, Array]]:
        """Return a reduction to the pair of the given one's state and this sum."""
        update = partial(_update_both, reduction, partial(self.add, self.kept))
        return replace(reduction, update=update, combine=partial(_combine_both, reduction), init=None)

    def take(self, pair: tuple[State, Array] | None) -> State | None:
        """Keep the sum of such a pair, and return the other state."""
        if pair is None:
            return None
        self.total = pair[1] if self.total is None else self.total + pair[1]
        return pair[0]


class RowMap(Protocol):
    """A function of each sample, such as its scores.

    A map may also have a method `fill(block, out)`, which does `step` and `finish` into the array `out`.
    If its attribute `takes_sparse` is true, these are given each `SparseBlock` of a sparse source as it is.
    """

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of each sample's result."""

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the result."""

    @property
    def additive(self) -> bool:
        """Whether `step` takes blocks of only some columns, into states that have a `merge` method."""

    @property
    def part_bytes(self) -> int:
        """The bytes that those states hold for each sample, besides its result."""

    def step(self, state: Any, block: Block) -> Any:
        """Add a block to the state of its rows, which starts as None."""

    def finish(self, state: Any) -> Array:
        """Return the results of the state's rows, with shape (rows, *shape) or flat."""


@dataclass(frozen=True, eq=False)
class WholeRowMap:
    """The base of a `RowMap` whose `step` needs whole rows, and returns their results."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    additive = False
    part_bytes = 0

    def finish(self, state: Array) -> Array:
        """Return the results, which are the state."""
        return state
