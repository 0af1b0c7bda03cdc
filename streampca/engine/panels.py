"""Panels: runs of whole rows that all the threads of a process read, and work on, together.

In an ordinary pass each thread has blocks and a state of its own. A pass over panels has one task in each
process, whose team of threads shares one state, so that a state of a million features exists only once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from math import ceil
from typing import Any

import numpy as np
from dask.typing import Key

from streampca.block import Block, Index, positions
from streampca.engine.partition import Inputs, Partition, Read, Tiling, inlined
from streampca.engine.team import ONE_THREAD, Team
from streampca.typing import Array

# Among the inputs of a task: its team, the partition's cache, and an iterator over batches of Dask chunks.
TEAM, CACHE, CHUNKS = "team", "cache", "chunks"


@dataclass(frozen=True, eq=False)
class PanelRead:
    """Makes a `Panel` of the `regions`, which together cover the `rows`."""

    rows: list[Index]
    regions: Sequence[Read]
    place: Any
    fed: bool = False

    first_column = 0

    @property
    def keys(self) -> list[Key]:
        return [] if self.fed else [key for region in self.regions for key in region.keys]

    @property
    def n_rows(self) -> int:
        return sum(len(positions(run)) for run in self.rows)

    def __call__(self, inputs: Inputs, *chunks: Array) -> Any:
        return Panel(self, inputs, chunks)


@dataclass(eq=False)
class Panel:
    """Some whole rows that are yet to be read.

    Attributes
    ----------
    observe : callable, optional
        Is given each block too. Its results are collected in `observed`.
    """

    read: PanelRead
    inputs: Inputs
    chunks: Sequence[Array]
    observe: Callable[[Block], Any] | None = None
    observed: list[Any] = field(default_factory=list)

    @property
    def rows(self) -> Array:
        """Their positions in the whole matrix, ascending."""
        return np.sort(np.concatenate([positions(run) for run in self.read.rows]))

    @property
    def team(self) -> Team:
        """The threads that are to work on it. A sparse panel has only the one that was given it."""
        team: Team = self.inputs.get(TEAM, ONE_THREAD)
        return team

    def _batches(self) -> Iterator[tuple[Sequence[Read], Sequence[Array]]]:
        regions = self.read.regions
        if not self.read.fed:
            yield regions, self.chunks
            return
        while regions:
            count, chunks = next(self.inputs[CHUNKS])
            yield regions[:count], chunks
            regions = regions[count:]
            del chunks

    def for_each_block(self, function: Callable[[Any], None]) -> None:
        """Read the blocks, which may be of any shape, and call the function on each, in several threads."""

        def visit(job: tuple[Read, list[Array]]) -> Any:
            function(block := job[0](self.inputs, *job[1]))
            return self.observe and self.observe(block)

        for regions, chunks in self._batches():
            remaining = iter(chunks)
            self.observed += self.team.read(
                visit, [(region, [next(remaining) for _ in region.keys]) for region in regions]
            )
            del chunks, remaining

    def cached(self) -> tuple[Any, list[Array]] | None:
        """Return what an earlier pass gave to `keep`, if there was room for it."""
        cache = self.inputs.get(CACHE)
        return cache.get(self.read.place) if cache is not None and self.read.place in cache else None

    def keep(self, label: Any, arrays: Sequence[Array]) -> None:
        """Offer the arrays that were made of this panel to the cache, if there is one."""
        if (cache := self.inputs.get(CACHE)) is not None:
            cache.put(self.read.place, label, arrays, self.team.map)


def thin_panels(cut: Tiling) -> Partition:
    """Return a panel for each run of rows in a tiling. `joined_panels` makes thicker ones of any of them."""
    partition = inlined(cut.regions()) if cut.empty.graph else cut.regions()
    regions = iter(partition.reads)
    return partition.select(
        PanelRead([group[0].rows], [next(regions) for _ in group], (number,))
        for number, group in enumerate(cut.groups)
    )


def joined_panels(
    partition: Partition, max_rows: int, growth: float = 1, readers: int = 1, workers: int = 1
) -> Partition:
    """Join consecutive panels into ones of at most `max_rows` rows. A thicker one stands alone.

    They may be up to `growth` times as thick, where that gives each of the `readers` as many more. They are
    thinner if that lets so many `workers` have equal shares.
    """
    groups: list[list[PanelRead]] = []
    reads = [read for read in partition.reads if isinstance(read, PanelRead)]
    step = readers * reads[0].n_rows
    max_rows += int(max_rows * (growth - 1)) // step * step
    total, thin = sum(read.n_rows for read in reads), reads[0].n_rows
    if workers > 1 and thin <= max_rows:
        count = workers * ceil(total / (max_rows // thin * thin * workers))
        max_rows = thin * ceil(total / (count * thin))
    room = 0
    for read in reads:
        if (count := read.n_rows) > room:
            groups.append([])
            room = max_rows
        groups[-1].append(read)
        room -= count
    return partition.select(
        PanelRead(
            [run for read in group for run in read.rows],
            [region for read in group for region in read.regions],
            tuple(chain(*(read.place for read in group))),
        )
        for group in groups
    )


def fed_panels(
    partition: Partition, readers: int, compute: Callable[[list[list[Key]]], Iterator[list[Array]]]
) -> Partition:
    """Let panels fetch their Dask chunks as they need them, from `compute`, which takes the keys in batches.

    As arguments of a task they would all be held at once, and each panel would need a state of its own.
    """
    panels = [read for read in partition.reads if isinstance(read, PanelRead)]
    cached = partition.inputs.get(CACHE, ())
    batches = [
        panel.regions[start : start + readers]
        for panel in panels
        if panel.place not in cached
        for start in range(0, len(panel.regions), readers)
    ]
    chunks = compute([[key for region in batch for key in region.keys] for batch in batches])
    inputs = {**partition.inputs, CHUNKS: map(lambda batch, values: (len(batch), values), batches, chunks)}
    return Partition([replace(panel, fed=True) for panel in panels], inputs, {}, partition.over_network)
