"""How real columns stand for complex ones.

Each complex column is `B @ x`, for a cheap linear map B and a real vector x that is made of one or two
columns of the data. So the complex Gram matrix is `B @ G @ B.conj().T`, where G is that of the real vectors.
All the methods take and return vectors as rows.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, ClassVar, TypeAlias

import numpy as np
from scipy import fft

from streampca.typing import Array

_DECAY = 0.2  # of the record's length, over which the padding falls by a factor of e
_VALUES_AT_ONCE = 1 << 16
_VALUE_BYTES = 128  # of temporaries, for each of those
_STEP_BYTES = 256  # for each step of a series: the kernel, the padding and the FFT's own tables
_RETAINED_BYTES = 12 << 20  # of freed temporaries, which the allocator of another thread may keep


@dataclass(frozen=True, eq=False)
class AnalyticSignal:
    """The analytic signal `x + 1j * H @ x`, where H is the Hilbert transform of each series, less its mean.

    With padding, a series is continued for its own length at each end: by its least-squares line, plus the
    end's distance from that line, which decays. That depends on only four sums of the series. So H is a
    convolution plus a matrix of rank four, and its transpose is as cheap as itself.

    Attributes
    ----------
    shape : tuple of int
        That of the samples.
    axis : int
        The one along which the series run.
    padded : bool
        Whether to pad them.
    """

    shape: tuple[int, ...]
    axis: int
    padded: bool

    columns: ClassVar[int] = 1  # of the data, for each complex one

    def __getstate__(self) -> dict[str, Any]:
        return {"shape": self.shape, "axis": self.axis, "padded": self.padded}

    @property
    def work_bytes(self) -> int:
        """The memory that a thread needs to apply the map."""
        values, steps = prod(self.shape), self.shape[self.axis]
        temporaries = _VALUE_BYTES * max(_VALUES_AT_ONCE, values) + _STEP_BYTES * steps
        return temporaries + min(_VALUE_BYTES * values, _RETAINED_BYTES)

    def apply(self, rows: Array) -> Array:
        """Multiply by B."""
        return self._with_quadrature(rows, self._transform, 1j)

    def adjoint(self, rows: Array) -> Array:
        """Multiply by the conjugate transpose of B."""
        return self._with_quadrature(rows, self._transposed, -1j)

    def _with_quadrature(self, rows: Array, transform: Callable[[Array], Array], unit: complex) -> Array:
        result, step = np.array(rows, complex, order="C"), max(1, _VALUES_AT_ONCE // rows.shape[1])
        for start in range(0, len(rows), step):
            series = np.moveaxis(result[start : start + step].reshape(-1, *self.shape), 1 + self.axis, -1)
            quadrature = transform(series.real)
            series += unit * (
                quadrature + 1j * transform(series.imag) if np.iscomplexobj(rows) else quadrature
            )
        return result

    def _transform(self, series: Array) -> Array:
        sums, responses = self._padding
        result = self._convolve(series) + series @ sums.T @ responses
        return np.asarray(result - result.mean(axis=-1, keepdims=True))

    def _transposed(self, series: Array) -> Array:
        (sums, responses), series = self._padding, series - series.mean(axis=-1, keepdims=True)
        return np.asarray(series @ responses.T @ sums - self._convolve(series))  # the kernel is odd

    def _convolve(self, series: Array) -> Array:
        size, spectrum = self._kernel
        return np.asarray(fft.irfft(fft.rfft(series, size) * spectrum, size)[..., : series.shape[-1]])

    @cached_property
    def _kernel(self) -> tuple[int, Array]:
        """A length that is quick for the FFT, and at that length the spectrum of H's convolution."""
        n = self.shape[self.axis]
        kernel = _periodic_transform(np.eye(1, 3 * n if self.padded else n)[0])
        wrapped, lags = np.zeros(fft.next_fast_len(2 * n, real=True)), np.arange(1 - n, n)
        wrapped[lags] = kernel[lags]
        return len(wrapped), fft.rfft(wrapped)

    @cached_property
    def _padding(self) -> tuple[Array, Array]:
        """The weights of the four sums that set the padding, and what each adds to the transform."""
        n = self.shape[self.axis]
        if not self.padded:
            return np.empty((0, n)), np.empty((0, n))
        centre = (n - 1) / 2
        times, decay = np.arange(n) - centre, np.exp(-np.arange(n) / (_DECAY * n))
        mean, slope = np.full(n, 1 / n), times / (times @ times)
        sums = np.stack([mean, slope, -mean + centre * slope, -mean - centre * slope])
        sums[2, 0] += 1
        sums[3, -1] += 1
        responses, pad = np.empty((4, n)), np.zeros(3 * n)
        ends: list[tuple[Any, Any]] = [(1, 1), (times - n, times + n), (decay[::-1], 0), (0, decay)]
        for (pad[:n], pad[2 * n :]), response in zip(ends, responses, strict=True):
            response[:] = _periodic_transform(pad)[n : 2 * n]
        return sums, responses


def _periodic_transform(series: Array) -> Array:
    """Return the Hilbert transform of a periodic series. `irfft` drops its mean and its Nyquist term."""
    return np.asarray(fft.irfft(-1j * fft.rfft(series), len(series)))


class ComplexSignal:
    """Complex data, whose real vectors are a column of real parts followed by one of imaginary parts."""

    columns: ClassVar[int] = 2
    work_bytes = 0

    def apply(self, rows: Array) -> Array:
        """Multiply by B."""
        real, imaginary = np.split(rows, 2, axis=1)
        return np.asarray(real + 1j * imaginary)

    def adjoint(self, rows: Array) -> Array:
        """Multiply by the conjugate transpose of B."""
        return np.concatenate([rows, -1j * rows], axis=1)


Signal: TypeAlias = AnalyticSignal | ComplexSignal
