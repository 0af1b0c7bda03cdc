"""Control limits from the distances of held-out normal samples, with no assumption about their distribution.

Of n independent samples, the r-th largest is exceeded by a fresh one at the rate r / (n + 1). Serially
correlated samples exceed a level in clusters, so a record has seen less of the tail than its length suggests.
With clusters of size c, the rate is (r + (c - 1) / 2) / (n + c), by the overshoot of a renewal process.
c is the variance of the counts of large values in stretches of the record, over their mean (batch means).
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from streampca.stats.control import Limits, check_alpha
from streampca.typing import Array

MIN_SAMPLES = 50
_STRETCH_BITS = 4
_STRETCHES = 1 << _STRETCH_BITS
_MAX_CELLS = 1 << 15
HISTOGRAM_BYTES = 16 * _MAX_CELLS
_TAIL_SHARE = 0.1  # of the samples: those from which clusters, and the tail's exponent, are measured
_MAX_TAIL = 1000
_RANKS = 512


@dataclass(frozen=True, eq=False)
class Histogram:
    """The counts of non-negative values in each stretch of a record, in bins of equal relative width.

    A bin is the leading bits of a float64. It keeps as many as leave a bounded number of cells occupied, so
    a short record is kept whole, and the result does not depend on the order of the blocks.

    Attributes
    ----------
    cells : ndarray of int64
        The occupied cells, ascending: a value's bits, with its stretch in place of the last few.
    counts : ndarray of int64
        The values in each.
    dropped : int
        How many trailing bits of a value are ignored.
    """

    cells: Array
    counts: Array
    dropped: int = _STRETCH_BITS

    @classmethod
    def of(cls, values: Array, rows: Array, n_rows: int) -> Histogram:
        """Count the values of these rows, of a record that has `n_rows`."""
        cells = np.abs(values).view(np.int64) & -_STRETCHES | rows * _STRETCHES // n_rows
        return cls._binned(cells, np.ones(len(cells), np.int64), _STRETCH_BITS)

    @classmethod
    def _binned(cls, cells: Array, counts: Array, dropped: int) -> Histogram:
        while True:
            cells, where = np.unique(cells & (-(1 << dropped) | _STRETCHES - 1), return_inverse=True)
            counts = np.bincount(where, counts).astype(np.int64)
            if len(cells) <= _MAX_CELLS:
                return cls(cells, counts, dropped)
            dropped += 1

    def merge(self, other: Histogram) -> Histogram:
        """Return the histogram of the values of both."""
        cells, counts = np.append(self.cells, other.cells), np.append(self.counts, other.counts)
        return self._binned(cells, counts, max(self.dropped, other.dropped))

    @property
    def total(self) -> int:
        return int(self.counts.sum())

    def largest(self, ranks: Array) -> Array:
        """Return the r-th largest value for each rank r, from 1, rounded up to the end of its bin."""
        cells = self.cells[::-1][np.searchsorted(np.cumsum(self.counts[::-1]), ranks)]
        return np.asarray((cells | (1 << self.dropped) - 1).view(np.float64))

    def cluster_size(self) -> float:
        """Estimate how many large values come together: 1 if the samples are independent."""
        stretches, counts = self.cells[::-1] % _STRETCHES, self.counts[::-1]
        top = np.searchsorted(np.cumsum(counts), _TAIL_SHARE * self.total) + 1
        sizes, large = np.bincount(stretches, counts), np.bincount(stretches[:top], counts[:top], _STRETCHES)
        used, share = np.flatnonzero(sizes), large.sum() / self.total
        if len(used) < 2 or share == 1:
            return 1.0
        expected = share * sizes[used]
        dispersion = np.sum((large[used] - expected) ** 2 / expected) / (1 - share) / (len(used) - 1)
        return max(float(dispersion), 1.0)


@dataclass(frozen=True, eq=False)
class Tail:
    """The values of one statistic that fresh samples exceed at given rates.

    Attributes
    ----------
    rates : ndarray of shape (m,)
        Ascending.
    values : ndarray of shape (m,)
        Descending, from the largest that was seen.
    exponent : float
        Beyond that one, values grow as the rate to minus this power (Hill's estimate). A power law errs
        towards fewer alarms if the tail is in fact lighter.
    """

    rates: Array
    values: Array
    exponent: float

    @classmethod
    def of(cls, histogram: Histogram) -> Tail:
        """Tabulate the tail of the values in a histogram."""
        count, cluster = histogram.total, histogram.cluster_size()
        ranks = np.unique(np.geomspace(1, count, _RANKS).round())
        top = histogram.largest(np.arange(1, min(int(_TAIL_SHARE * count), _MAX_TAIL) + 2))
        exponent = float(np.mean(np.log(top[:-1]) - np.log(top[-1])))
        return cls((ranks + (cluster - 1) / 2) / (count + cluster), histogram.largest(ranks), exponent)

    def limit(self, alpha: float) -> float:
        """Return the value that is exceeded at the rate `alpha`."""
        if alpha < self.rates[0]:
            return float(self.values[0] * (self.rates[0] / alpha) ** self.exponent)
        return float(np.interp(alpha, self.rates, self.values))


@dataclass(frozen=True, eq=False)
class Calibration:
    """The tails of T² and Q on normal data.

    Attributes
    ----------
    t2, q : Tail
        That of Q is None where the modes hold all of the variance.
    n_samples : int
        The normal samples that had both statistics.
    n_modes, n_features : int
        Those of the model then. With other numbers the statistics are others, and the tails do not apply.
    """

    t2: Tail
    q: Tail | None
    n_samples: int
    n_modes: int
    n_features: int

    def limits(self, alpha: float) -> Limits:
        """Return the values that fresh normal samples exceed at the rate `alpha`."""
        check_alpha(alpha)
        reach = max(tail.rates[0] for tail in (self.t2, self.q) if tail is not None)
        reason = ""
        if self.q is None:
            reason = "the kept modes hold all of the variance, so Q has no limit: keep fewer modes"
        elif alpha < reach:
            reason = (
                f"the limits for alpha={alpha:g} are extrapolated, as the {self.n_samples:,} normal samples "
                f"show rates down to {reach:.2g}: raise `alpha`, or calibrate on a longer record"
            )
        return Limits(self.t2.limit(alpha), np.nan if self.q is None else self.q.limit(alpha), reason)
