"""The numbers that opening a text file has parsed, kept on disk so that no pass parses them again."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import pandas as pd

from streampca.errors import InputError
from streampca.readers.scratch import ScratchFile, ScratchVector, free_scratch
from streampca.typing import Array

MOST_TEXT = 2 << 30  # bytes of all the files; it also limits how many scratch files are open
_GROWTH = 8  # bytes of a value for each byte of text, at the most


class ParsedBlocks:
    """A cache of the numeric columns of each block of lines, in float64.

    It keeps nothing unless `text_bytes` is positive and the disk has ample room. It is empty in any other
    process, and once a write has failed.
    """

    def __init__(self, text_bytes: int = 0) -> None:
        has_room = 0 < text_bytes <= MOST_TEXT and _GROWTH * text_bytes <= free_scratch()
        self._scratch, self._owner = ScratchFile() if has_room else None, os.getpid()
        self._blocks: dict[int, tuple[pd.Index[Any], ScratchVector]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ParsedBlocks, ()

    def __contains__(self, number: int) -> bool:
        return number in self._blocks and os.getpid() == self._owner  # a fork shares the file's position

    def put(self, number: int, numbers: pd.DataFrame) -> None:
        if self._scratch is None or numbers.empty:
            return
        vector = self._scratch.allocate(numbers.size, np.dtype(np.float64))
        try:
            vector.write(0, numbers.to_numpy(np.float64).T.ravel())
        except InputError:
            self._scratch, self._blocks = None, {}
        else:
            self._blocks[number] = numbers.columns, vector

    def get(self, number: int, names: list[str]) -> Array:
        """Return these columns of a block. One that had no value yet is NaN."""
        columns, vector = self._blocks[number]
        values = vector.read((slice(0, vector.shape[0]),)).reshape(len(columns), -1)
        return np.asarray(pd.DataFrame(values.T, columns=columns, copy=False).reindex(columns=names))
