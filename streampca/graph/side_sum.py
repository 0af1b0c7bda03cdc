"""A sum over every value that rides on a pass which reads them all anyway."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from streampca.block import Block
from streampca.graph.tasks import Step, merge
from streampca.typing import Array


@dataclass(frozen=True, eq=False)
class Paired:
    """The state of a pass, and the side sum over the same blocks."""

    state: Any
    total: Array

    def merge(self, other: Paired) -> Paired:
        return Paired(merge(self.state, other.state), self.total + other.total)


def _both(step: Step[Any], add: Callable[..., Array], pair: Paired | None, block: Block) -> Paired:
    state, total = (None, None) if pair is None else (pair.state, pair.total)
    total = add(total, block)
    return Paired(step(state, block), total)


@dataclass(eq=False)
class SideSum:
    """Collects the sum.

    Attributes:
        add: `add(kept, total, block)` gives the new total, where `total` starts as None.
        kept: the rows that a gap policy leaves in the pass; None for all.
        complete: whether a pass has read everything, so that no later one need add to `total`.
    """

    add: Callable[[Array | None, Array | None, Block], Array]
    total: Array | None = None
    kept: Array | None = None
    complete: bool = False

    def around(self, step: Step[Any]) -> Step[Paired]:
        return partial(_both, step, partial(self.add, self.kept))

    def take(self, pair: Paired | None) -> Any:
        """Keep the sum, and give the state of the pass itself."""
        if pair is None:
            return None
        self.total = pair.total if self.total is None else self.total + pair.total
        return pair.state
