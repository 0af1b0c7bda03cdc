"""Knowing the fitted samples again, where a trend was fitted to their positions for want of times."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

import numpy as np

from streampca.errors import InputError
from streampca.readers import Source
from streampca.readers.lazy import along, lengths
from streampca.solvers.batches import SMALL_BATCH
from streampca.typing import Array

_ROWS = 5
_CHEAP_SHARE = 1 / 8  # of the data, which a fit will read for the sake of a fingerprint


def _hashed(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def _origin(source: Source) -> str:
    """What names the values without reading them; "" where nothing does."""
    if source.parts:
        names = [(part.path, part.size, part.stamp, part.stop) for part in source.parts]
        return _hashed(repr(names).encode())
    arrays = [field.array for field in source.fields]
    return _hashed(repr([getattr(each, "name", "") for each in arrays]).encode()) if source.from_dask else ""


def _digest(source: Source, order: Array | None, row: int) -> str:
    """Of one sample, in float32 and in the model's order, so that it is the same in any format."""
    parts = []
    for field in source.fields:
        box = (
            along(field.dims.index(source.sample_dims[0]), slice(row, row + 1)) if source.sample_dims else ()
        )
        parts.append(np.ravel(np.asarray(field.array[box])))
    with np.errstate(over="ignore"):
        values = np.concatenate(parts).astype(np.float32) + np.float32(0)  # the sum turns -0 into 0
    values = values if order is None else values[np.argsort(order)]
    return _hashed(np.where(np.isnan(values), np.float32(np.inf), values).tobytes())


def _is_cheap(source: Source) -> bool:
    """A Dask graph may compute anything, and chunks that span many samples are read whole."""
    if source.from_dask:
        return False
    if source.in_memory or source.n_samples * source.n_features <= SMALL_BATCH or not source.sample_dims:
        return True
    grains = (field.chunk_sizes[field.dims.index(source.sample_dims[0])] for field in source.fields)
    longest = max(
        max(lengths(chunk_sizes, source.n_samples)) if chunk_sizes != 1 else 1 for chunk_sizes in grains
    )
    return _ROWS * longest <= max(_ROWS, _CHEAP_SHARE * source.n_samples)


def _refusal(what: str) -> InputError:
    return InputError(
        f"`detrend` was fitted on samples with no time coordinate, so it cannot place {what}: pass all the "
        "fitted samples, in their order; or fit and score with times, such as a DataFrame whose index is "
        "named 'time', or xarray.DataArray(values, {'time': times}, ('time', 'feature'))"
    )


@dataclass(frozen=True)
class Fingerprint:
    """The number of the fitted samples, and what tells them from as many others.

    Attributes:
        origin: a digest of the names of their files or Dask arrays, or "".
        rows, digests: a few of the samples, and a digest of each. There are none where they are dear to read.
    """

    count: int
    origin: str = ""
    rows: tuple[int, ...] = ()
    digests: tuple[str, ...] = ()

    @classmethod
    def of(cls, source: Source, order: Array | None = None, most: int = _ROWS) -> Fingerprint:
        count, origin = source.n_samples, _origin(source)
        if not count or (origin and not _is_cheap(source)):
            return cls(count, origin)
        rows = tuple(sorted({count - 1 - (count - 1) * i // max(1, most - 1) for i in range(most)}))
        return cls(count, origin, rows, tuple(_digest(source, order, row) for row in rows))

    def extended(self, source: Source, order: Array | None) -> Fingerprint:
        """Once these samples follow the others. The first few rows and the last are kept."""
        last = self.of(source, order, most=1)
        rows = (*self.rows[:_ROWS], *(self.count + row for row in last.rows))
        return Fingerprint(self.count + last.count, "", rows, (*self.digests[:_ROWS], *last.digests))

    def check_count(self, source: Source) -> None:
        if source.n_samples not in (0, self.count):
            raise _refusal(f"{source.n_samples} samples among its {self.count}")

    def check(self, source: Source, order: Array | None) -> None:
        self.check_count(source)
        if not source.n_samples or (self.origin and self.origin == _origin(source)):
            return
        if not self.rows:
            raise _refusal("samples from elsewhere than the files or Dask array that it was given")
        if any(
            _digest(source, order, row) != digest for row, digest in zip(self.rows, self.digests, strict=True)
        ):
            raise _refusal("other samples than those")
