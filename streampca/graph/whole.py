"""Strips of whole rows or whole columns within a budget, for work that cannot take a part of a line."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from streampca.graph.executor import Executor
from streampca.graph.scratch import scratch_space
from streampca.graph.shuffle import shuffled
from streampca.graph.tiling import Cut, Side, cut, smallest_strip
from streampca.graph.turn import turned
from streampca.readers import Source

_READ_COPIES = 3  # encoded, decoded, and joined or transposed
_TURNED_LINES = 8  # the thinnest strip that turning makes


@dataclass(frozen=True)
class WholeStrips:
    """Attributes:
    turn: whether the data goes through a scratch folder or a shuffle first, as its chunks are too thick.
    lane: the bytes that one strip in work takes.
    """

    side: Side
    elements: int
    turn: bool
    lane: int

    @classmethod
    def within(
        cls, room: float, source: Source, side: Side, elements: int, work: int, executor: Executor
    ) -> WholeStrips:
        """The direct way if one strip fits in `room`, or else the way that needs least.

        Args:
            elements: the values wanted in a strip.
            work: the caller's bytes for each value of a strip.
        """
        item, total = source.item_size, source.n_samples * source.n_features
        read = 0 if source.in_memory else _READ_COPIES * item
        elements = min(elements, total)
        direct = cls(side, elements, False, max(elements, smallest_strip(source, side)) * (read + work))
        if direct.lane <= room or not read or (executor.client is None and total * item > scratch_space()):
            return direct
        line = source.n_features if side == "rows" else source.n_samples
        lane = max(
            max(elements, smallest_strip(source, None)) * read,
            max(elements, _TURNED_LINES * line) * (2 * item + work),
        )
        return replace(direct, turn=True, lane=lane) if lane < direct.lane else direct

    @contextmanager
    def of(self, source: Source, executor: Executor) -> Iterator[Cut]:
        if not self.turn:
            yield cut(source, self.side, self.elements)
        elif executor.client is not None:
            yield shuffled(source, self.side, self.elements)
        else:
            with turned(source, self.side, self.elements, executor, on_disk=True) as tiling:
                yield tiling
