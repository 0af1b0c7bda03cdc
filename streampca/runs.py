"""A compressed sequence of integers, which takes a few bytes where its steps are regular."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from streampca.typing import Array

PAGE = 1 << 18  # values that are decoded at a time


def _encode(values: Array) -> Array:
    steps = np.diff(values, prepend=0)
    starts = np.flatnonzero(np.append(True, steps[1:] != steps[:-1]))
    runs = np.concatenate([steps[starts], np.diff(starts, append=len(steps))]).astype("<i8")
    return np.frombuffer(zlib.compress(runs.tobytes(), 1), np.uint8)


def decode_page(page: Array) -> Array:
    steps, repeats = np.frombuffer(zlib.decompress(page.tobytes()), "<i8").reshape(2, -1)
    return np.cumsum(np.repeat(steps, repeats))


@dataclass(frozen=True, eq=False)
class Runs:
    """Integers as pages of run-length coded differences, compressed by zlib."""

    pages: tuple[Array, ...] = ()
    count: int = 0

    @classmethod
    def of(cls, values: Array) -> Runs:
        return cls(tuple(_encode(values[at : at + PAGE]) for at in range(0, len(values), PAGE)), len(values))

    def extended(self, values: Array) -> Runs:
        whole = self.count // PAGE
        room = -self.count % PAGE
        last = Runs.of(np.concatenate([*map(decode_page, self.pages[whole:]), values[:room]]))
        pages = (*self.pages[:whole], *last.pages, *Runs.of(values[room:]).pages)
        return Runs(pages, self.count + len(values))

    def __iter__(self) -> Iterator[Array]:
        return map(decode_page, self.pages)

    def between(self, start: int, stop: int) -> Array:
        first = start // PAGE
        pages = map(decode_page, self.pages[first : -(-stop // PAGE)])
        return np.concatenate([np.empty(0, np.int64), *pages])[start - first * PAGE : stop - first * PAGE]

    def array(self) -> Array:
        return self.between(0, self.count)
